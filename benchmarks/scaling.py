"""The memory of each layout on two ranks, beside the arithmetic of docs/scaling.md.

python benchmarks/scaling.py

It counts the bytes of all tensors that are alive just before the optimizer's step, on the fuller rank.
"""

import gc
import json
import os
import sys

import torch
import torch.distributed as dist

import sat
from measure import machine, peak_bytes, run_python
from sat.helpers import get_free_port
from sat.training.engines.base import Engine

RANKS, WIDTH = 2, 512
MODEL = {
    "model_class": "GPT2Model",
    "num_layers": 8,
    "hidden_size": WIDTH,
    "num_attention_heads": 8,
    "vocab_size": 1000,
}
CONFIG = {"model": MODEL, "train_data": "generated", "seq_length": 8, "batch_size": 1, "train_iters": 2}
SMALL_BUCKETS = {"deepspeed_config": {"zero_optimization": {"reduce_bucket_size": 1 << 18}}}
#: Settings, and the bytes for each parameter that the arithmetic gives.
LAYOUTS = {
    "data parallel": ({}, 16),
    "tensor": ({"model_parallel_size": RANKS}, 16 / RANKS),
    "pipeline": ({"pipeline_parallel_size": RANKS}, 16 / RANKS),
    "ZeRO-1, bf16": ({"zero_stage": 1, "bf16": True, **SMALL_BUCKETS}, 4 + 12 / RANKS),
    "ZeRO-2, bf16": ({"zero_stage": 2, "bf16": True, **SMALL_BUCKETS}, 2 + 16 / RANKS),
    "ZeRO-3, bf16": ({"zero_stage": 3, "bf16": True, **SMALL_BUCKETS}, 18 / RANKS),
    "FSDP, bf16": ({"fsdp": True, "bf16": True}, 16 / RANKS),
}


def live_bytes():
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
    tensors += [x.grad for x in tensors if x.is_leaf and x.grad is not None]
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())


def on_a_rank():
    step, seen = Engine.step, []
    Engine.step = lambda engine, *args: seen.append(live_bytes()) or step(engine, *args)
    with torch.device("meta"):
        count = sum(
            p.numel() for p in sat.model.GPT2Model({k: v for k, v in MODEL.items() if k != "model_class"}).parameters()
        )
    before = live_bytes()
    sat.train(CONFIG | json.loads(sys.argv[1]))
    figures = sat.mpu.groups.world_group().gather_objects(((seen[-1] - before) / count, peak_bytes()))
    if dist.get_rank() == 0:
        print(json.dumps([count, *map(max, zip(*figures, strict=True))]))


def saved_per_token(recompute):
    """The values that one more layer keeps for the backward pass, in widths for each token."""
    sizes = []
    for depth in (2, 3):
        model, kept = (
            sat.model.GPT2Model({"num_layers": depth, "hidden_size": WIDTH, "checkpoint_activations": recompute}),
            {},
        )
        weights = {p.untyped_storage().data_ptr() for p in model.parameters()}

        def keep(x, kept=kept):
            kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            output = model(torch.zeros(1, 256, dtype=torch.long))
        sizes.append(sum(size for at, size in kept.items() if at not in weights))
        del output
    return (sizes[1] - sizes[0]) / (256 * WIDTH * 4)


def main():
    print(machine("deepspeed"))
    for name, (settings, expected) in LAYOUTS.items():
        launch = ["--master-addr", "127.0.0.1", "--master-port", get_free_port(), "--nproc-per-node", RANKS]
        count, measured, peak = run_python(
            "-m", "torch.distributed.run", *launch, __file__, json.dumps(settings)
        ).result
        print(
            f"{name}: {measured:.1f} bytes for each of {count / 1e6:.1f}M parameters, {expected:.1f} by arithmetic; "
            f"peak resident {peak / 1e6:.0f} MB",
            flush=True,
        )
    print(f"A layer keeps {saved_per_token(False):.1f} widths a token, or {saved_per_token(True):.1f} under recompute.")


if __name__ == "__main__":
    on_a_rank() if "RANK" in os.environ else main()
