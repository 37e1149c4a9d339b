"""Run as a script in an empty folder, with the stand-in device on the path: what an accelerator or its backend lacks.

Each `check_` function runs, and the failures are printed.
"""

import sys
import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import fake_cuda
import pytest
import torch
import torch.distributed as dist

import sat
from ranks.training import DISTILL, GRPO, MAE, MIXED, ON_POLICY, PAIRS, VIT
from runs import BASE, lines, write_photos, write_preferences, write_ragged
from sat.errors import SatWarning
from sat.generation import compiled_step
from sat.model.mixins import LoraMixin, QuantizeMixin
from sat.mpu import groups
from sat.testing import check_mixin
from sat.training.logging import Metrics
from support import close, ids, tiny

# The log asks for these, which the stand-in lacks.
torch.cuda.get_device_name, torch.cuda.max_memory_allocated = lambda *_: "NVIDIA H100", lambda *_: 1 << 30

fake_cuda.NO_FP64 = True  # as on Apple's GPUs


def check_the_device_refuses_float64():
    with pytest.raises(TypeError, match="float64"):
        torch.ones(1).cuda().double()


def check_quantizing_gives_the_cpus_weights():
    for bits in (8, 4):
        models = [tiny(hidden_size=64), tiny(hidden_size=64).cuda()]
        for model in models:
            model.add_mixin("quantize", QuantizeMixin(bits))
        assert any(name.endswith("means") for name in models[0].state_dict())
        close({name: x.cpu() for name, x in models[1].state_dict().items()}, models[0].state_dict(), 0)
        close(models[1](ids())[0].cpu(), models[0](ids())[0], 1e-3)


def check_check_mixin():
    check_mixin(lambda: LoraMixin(r=2), tiny().cuda(), skip=["compile"])


def check_each_task_trains():
    write_preferences(Path())
    write_photos(Path("photos"))
    write_ragged(Path("ragged.jsonl"))
    teacher = {"teacher": "policy"}
    tasks = {"ppo": MIXED, "grpo": GRPO, "distill": DISTILL | teacher, "own": ON_POLICY | teacher, "vit": VIT}
    tasks |= {"dpo": PAIRS | {"task": "dpo"}, "reward": PAIRS | {"task": "reward"}, "mae": MAE}
    for name, settings in tasks.items():
        sat.train(BASE | settings | {"train_iters": 1, "epochs": None, "device": "cuda", "save": name})
    sat.train(BASE | MIXED | {"train_iters": 1, "device": "cpu", "save": "on-cpu"})
    perplexities = [lines(Path(name))[-1]["val_reference_perplexity"] for name in ("ppo", "on-cpu")]
    assert perplexities[0] == pytest.approx(perplexities[1], rel=1e-4)


def check_async_save_copies_from_the_device():
    model = sat.train(BASE | {"device": "cuda", "save": "async", "async_save": True, "save_interval": 1})
    stored = sat.AutoModel.from_pretrained("async", device="cpu")[0]
    close(stored.state_dict(), {name: x.cpu() for name, x in model.state_dict().items()}, 0)


@contextmanager
def two_equal_ranks(backend, device_type):
    """Yield a group whose backend takes tensors of one device only. The other rank has the same values."""

    def all_reduce(tensor, op, group):
        assert tensor.device.type == device_type, f"No backend type associated with device type {tensor.device.type}"
        tensor.mul_(2 if op == dist.ReduceOp.SUM else 1)

    def all_gather(parts, tensor, group):
        assert {x.device.type for x in (*parts, tensor)} == {device_type}
        for part in parts:
            part.copy_(tensor)

    names = {"get_backend": lambda _: backend, "get_backend_config": lambda _: f"{device_type}:{backend}"}
    others = {"all_gather_object": mock.Mock(), "broadcast": mock.Mock()}
    with mock.patch.multiple(dist, all_reduce=all_reduce, all_gather=all_gather, **names, **others):
        yield groups.Group(0, 2, handle=object())


def check_collectives_take_tensors_that_the_backend_does_not():
    for backend, device_type, other in (("nccl", "cuda", "cpu"), ("gloo", "cpu", "cuda")):
        with two_equal_ranks(backend, device_type) as group:
            x = torch.arange(3.0).to(other)
            results = [group.all_reduce(x), *group.all_gather(x), group.broadcast(x)]
        assert {result.device for result in results} == {x.device}
        assert [result.tolist() for result in results] == [[0, 2, 4], *[[0, 1, 2]] * 3] and x.tolist() == [0, 1, 2]


def check_dora_is_added_to_a_model_on_the_cpu_under_nccl_alone():
    with two_equal_ranks("nccl", "cuda") as group, groups.using_group(group):
        model = tiny(model_parallel_size=2)
        model.add_mixin("lora", LoraMixin(r=2, use_dora=True))
    layer = model.transformer.layers[0].attention.dense
    assert layer.magnitude[0].is_cpu
    close(layer.magnitude[0], (2 * layer.original.weight.square().sum(1)).sqrt())


def check_cuda_graphs_do_not_pile_up():
    """torch records a graph for each new shape or address of the KV buffers, and keeps them all."""
    graphs, model, options = set(), tiny(num_layers=1).cuda(), {"max_new_tokens": 3, "eos_token_id": []}

    def compile_(function, mode):
        def run(*inputs):
            if mode == "reduce-overhead":
                graphs.add(tuple((x.data_ptr(), x.shape) for slot in inputs[-3].values() for x in slot[:2]))
            return function(*inputs)

        return run

    def generate(rows, **more):
        expected = model.generate(ids(rows), **options | more)
        assert torch.equal(model.generate(ids(rows), compile=True, **options | more), expected)

    with mock.patch.object(torch, "compile", compile_), mock.patch("sat.generation.decoder._CAPACITY_STEP", 4):
        counts = []
        for _ in range(3):
            for rows, more in (
                (2, {}),
                (3, {"max_new_tokens": 6}),
                (1, {}),
                (2, {"num_beams": 2, "max_new_tokens": 6}),
            ):
                generate(rows, **more)
            counts.append(len(graphs))
        assert counts[1] == counts[2] <= 8, counts

        with (
            mock.patch.object(compiled_step, "MAX_CUDA_GRAPHS", counts[2] + 2),
            pytest.warns(SatWarning, match="graphs"),
        ):
            for _ in range(5):
                compiled_step._KEPT.clear()  # as a pause between the calls does
                generate(2)
        assert len(graphs) == counts[2] + 2


Metrics.plot, failures = lambda *_: None, []
for name, check in list(globals().items()):
    if name.startswith("check_") and check.__module__ == __name__:
        try:
            check()
        except BaseException:
            failures.append(f"{name}: {traceback.format_exc(-4)}")
sys.exit("\n".join(failures) or None)
