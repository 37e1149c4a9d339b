"""Runs where there is a GPU, as the first part of `make check-gpu`. Nothing here downloads."""

import importlib.util
import json

import pytest
import torch

from families import FAMILIES
from ranks.training import DISTILL, GRPO, MAE, PAIRS, PPO
from runs import BASE, DROPOUT, MODEL, lines, write_photos, write_preferences, write_ragged
from sat import AutoModel, train
from sat.errors import InputError
from sat.model.mixins import LoraMixin, QuantizeMixin
from sat.serving.scheduler import Scheduler
from sat.training import Callback
from sat.training.config_files import read_config
from sat.training.dry_run import Planner
from support import ROOT, byte_tokenizer, close, gradients, ids, same_weights, tiny, torchrun
from user_mixins import CausalFilter

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
MASK = torch.tensor([[0] * 4 + [1] * 5, [1] * 9])
MUON = {"optimizer": "muon"}
TASKS = [MAE, PPO, GRPO, PAIRS | {"task": "reward"}, PAIRS | {"task": "dpo"}, DISTILL | {"teacher": "policy"}]


@pytest.mark.parametrize(
    "settings", [{}, {"is_rotary_emb": True, "num_multi_query_heads": 2, "checkpoint_activations": True}]
)
def test_a_gpu_agrees_with_the_cpu(tmp_path, settings):
    model = tiny(**settings)
    model.save_pretrained(tmp_path / "cpu")
    on_gpu = AutoModel.from_pretrained(tmp_path / "cpu", device="cuda")[0]
    grads = gradients(on_gpu, on_gpu.loss(ids().cuda(), attention_mask=MASK.cuda()))
    close(
        {name: grad.cpu() for name, grad in grads.items()},
        gradients(model, model.loss(ids(), attention_mask=MASK)),
        1e-3,
    )
    for options in ({}, {"num_beams": 2}, {"top_k": 1, "seed": 0}):
        options |= {"attention_mask": MASK, "max_new_tokens": 8}
        assert torch.equal(on_gpu.generate(ids(), **options), model.generate(ids(), **options))
    on_gpu.save_pretrained(tmp_path / "gpu")
    same_weights(AutoModel.from_pretrained(tmp_path / "gpu")[0], model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_padding_and_dropout_is_finite(dtype):
    model = tiny(attention_dropout=0.1).cuda().train()
    with torch.autocast("cuda", dtype):
        loss = model.loss(ids().cuda(), attention_mask=MASK.cuda())
    assert all(grad.isfinite().all() for grad in gradients(model, loss * 1024).values())


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_agrees_with_the_cpu(name, published):
    case, inputs = FAMILIES[name], FAMILIES[name].inputs()
    model, on_gpu = (AutoModel.from_pretrained(published(name), device=device)[0] for device in ("cpu", "cuda"))
    output = case.ours(on_gpu, {key: value.cuda() for key, value in inputs.items()})
    close(output.cpu(), case.ours(model, inputs), 1e-2)  # convolutions run in TF32


@pytest.mark.parametrize(
    "settings",
    [{}, {"bf16": True}, {"fp16": True, "loss_scale": 128}, {"optimizer": "lamb"}, MUON, MUON | {"bf16": True}],
    ids=str,
)
def test_a_run_follows_the_cpus_and_resumes(settings, tmp_path):
    train(BASE | {"optimizer": settings.get("optimizer", "adamw"), "device": "cpu", "save": tmp_path / "cpu"})
    for stop in (2, None):
        model = train(BASE | settings | {"device": "cuda", "save": tmp_path / "gpu", "exit_interval": stop})
    losses, expected = ([line["loss"] for line in lines(tmp_path / name)] for name in ("gpu", "cpu"))
    assert losses == pytest.approx(expected, rel=1e-2) and next(model.parameters()).is_cuda


@pytest.mark.parametrize("settings", TASKS, ids=str)
def test_each_task_follows_the_cpus_run(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(write_preferences(tmp_path))
    write_photos(tmp_path / "photos")
    write_ragged(tmp_path / "ragged.jsonl")
    for device in ("cpu", "cuda"):
        train(BASE | settings | {"device": device, "save": device})
    losses, expected = ([line["loss"] for line in lines(tmp_path / name)] for name in ("cuda", "cpu"))
    assert losses == pytest.approx(expected, rel=1e-2, abs=1e-3)


def test_a_bad_index_is_an_error_that_the_process_survives():
    model = tiny().cuda()
    for inputs in ([ids() + 97], [-ids()], [ids(), torch.full((2, 9), 48)]):
        with pytest.raises(InputError):
            model(*(x.cuda() for x in inputs))
    assert model(ids().cuda())[0].isfinite().all()


@pytest.mark.parametrize("bits", [8, 4])
def test_lora_on_quantised_weights_agrees_with_the_cpu(bits):
    model = tiny(hidden_size=512, num_layers=1)  # wide enough for the int8 kernel
    model.add_mixin("quantize", QuantizeMixin(bits))
    model.add_mixin("lora", LoraMixin(r=2))
    expected, grads = model(ids(1))[0].detach(), gradients(model, model.loss(ids()))
    close({key: grad.cpu() for key, grad in gradients(model.cuda(), model.loss(ids().cuda())).items()}, grads, 1e-2)
    with torch.no_grad():
        assert (model(ids(1).cuda())[0].cpu() - expected).abs().max() < 0.1 * expected.abs().max()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rows", [1, 16])
def test_torchs_quantised_kernels_agree_with_floats(bits, rows):
    model = tiny(hidden_size=512, num_layers=1)
    model.add_mixin("quantize", QuantizeMixin(bits))
    layer = model.to("cuda", torch.bfloat16).transformer.layers[0].mlp.dense_h_to_4h
    x = torch.randn(rows, 512).to("cuda", torch.bfloat16)
    expected = x.float() @ layer.weight.dense().float().T + layer.bias
    with torch.no_grad():
        assert (layer(x) - expected).abs().max() < 0.03 * expected.abs().max()


def test_dropout_repeats_under_recompute_and_on_resuming(tmp_path):
    config = BASE | {"model": DROPOUT, "device": "cuda"}
    train(config | {"save": tmp_path / "whole"})
    for stop in (2, None):
        recomputed = DROPOUT | {"checkpoint_activations": True}
        train(config | {"model": recomputed, "save": tmp_path / "parts", "exit_interval": stop})
    losses, expected = ([line["loss"] for line in lines(tmp_path / name)] for name in ("parts", "whole"))
    assert losses == pytest.approx(expected, rel=1e-4)


LAYOUTS = [
    (1, {}),
    (1, {"zero_stage": 2}),
    (1, {"zero_stage": 3, "zero_init": True}),
    (2, {"batch_size": 1}),
    (2, {"batch_size": 1, "zero_stage": 3}),
    (1, {"fsdp": True}),
    (2, {"batch_size": 1, "fsdp": True, "bf16": True}),
    (2, {"batch_size": 1, "fsdp": True, "fsdp_shard_size": 1}),
    (2, {"model_parallel_size": 2}),
    (2, {"model_parallel_size": 2, **MUON}),
    (2, {"batch_size": 1, "fsdp": True, **MUON}),
    (1, {"zero_stage": 1, "bf16": True, "batch_size": 1, "gradient_accumulation_steps": 2}),
    (2, {"batch_size": 1, "deepspeed_config": {"zero_optimization": {"stage": 3, "overlap_comm": True}}}),
    (2, {"sequence_parallel_size": 2}),
    (2, {"sequence_parallel_size": 2, "fsdp": True, "checkpoint_activations": True}),
    (2, {"pipeline_parallel_size": 2, "batch_size": 1, "gradient_accumulation_steps": 2}),
]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("with_zero", [False, True])
def test_each_layout_follows_the_cpus_run_and_resumes(ranks, with_zero, tmp_path):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} CUDA devices")
    if with_zero and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    settings = {key: MODEL[key] for key in MODEL if key != "model_class"}
    tiny(**settings, is_rotary_emb=True).save_pretrained(tmp_path / "m")
    config = BASE | {"model": str(tmp_path / "m")}
    for optimizer in ("adamw", "muon"):
        train(config | {"optimizer": optimizer, "device": "cpu", "save": tmp_path / optimizer})
    layouts = [layout for count, layout in LAYOUTS if count == ranks and ("zero_" in str(layout)) == with_zero]
    runs = [config | layout | {"save": str(tmp_path / str(number))} for number, layout in enumerate(layouts)]
    (tmp_path / "runs.json").write_text(json.dumps(runs))
    result = torchrun(ranks, ROOT / "tests/ranks/on_gpus.py", tmp_path / "runs.json")
    assert result.returncode == 0, result.stderr
    for number, layout in enumerate(layouts):
        names = (str(number), layout.get("optimizer", "adamw"))
        losses, expected = ([line["loss"] for line in lines(tmp_path / name)] for name in names)
        assert losses == pytest.approx(expected, rel=1e-2), layout


def test_the_dry_run_is_near_the_logged_peak(tmp_path):
    model = {"model_class": "LLaMAModel", "num_layers": 8, "hidden_size": 1024, "num_attention_heads": 8}
    config = {"model": model | {"vocab_size": 8000}, "train_data": "generated", "seq_length": 2048, "bf16": True}
    config |= {"train_iters": 2, "save_interval": 0, "device": "cuda"}
    logged = []

    class Keep(Callback):
        def on_log(self, state):
            logged.append(dict(state.metrics))

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    train(config, callbacks=[Keep()])
    checked = read_config(config, saves_by_default=False)
    estimate = Planner(checked, 1).memory(checked).peak
    assert (
        estimate == pytest.approx(logged[-1]["peak_memory_gb"] * 1e9 - before, rel=0.15) and 0 < logged[-1]["mfu"] < 1
    )


@pytest.mark.parametrize("stateful", [False, True])
def test_batched_calls_give_what_each_gives_alone(stateful):
    model = tiny(vocab_size=257, eos_token_id=256).cuda()
    model.tokenizer = byte_tokenizer()
    if stateful:
        model.add_mixin("filter", CausalFilter())
    scheduler, updates = Scheduler({"m": model}), []
    orders = [{}, {"temperature": 1.0, "seed": 0, "min_p": 0.1, "logprobs": 2}, {"presence_penalty": 1.0}]
    if importlib.util.find_spec("llguidance"):
        orders.append({"regex": "[0-9]{3}-[a-z]+"})
    for number, options in enumerate(orders):
        job = scheduler.generation("m", "Hello " * (number + 1), options | {"max_new_tokens": 9}, stream=True)
        job.listener = lambda update, job=job: updates.append((job, update))
        scheduler.submit([job])
    scheduler.stop()
    scheduler.run()
    assert scheduler.notes["m"].startswith("batched") and sum(update.is_last for _, update in updates) == len(orders)
    for job in {job for job, _ in updates}:
        tokens = [delta.token for own, update in updates if own is job for delta in update.deltas]
        assert tokens == model.generate(job.order.prompt, **job.order.options).token_ids


def test_async_save_stores_each_steps_weights_from_pinned_memory(tmp_path):
    config = BASE | {"device": "cuda", "save_interval": 1, "async_save": True, "save": tmp_path}
    at_each_step = {}

    class Keep(Callback):
        def on_step_end(self, state):
            at_each_step[state.step] = {name: x.cpu() for name, x in state.model.state_dict().items()}

    train(config, callbacks=[Keep()])
    for step, expected in at_each_step.items():
        close(AutoModel.from_pretrained(tmp_path / str(step), device="cpu")[0].state_dict(), expected, 0)


# Last, since compiling takes longest: if time runs out, the other tests have run.
@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "seed": 0}])
def test_cuda_graphs_and_drafts_change_no_token(options):
    model, options = tiny().cuda(), options | {"attention_mask": MASK, "max_new_tokens": 20}
    expected = model.generate(ids(), **options)
    for more in ({"compile": True}, {"compile": True}, {"draft": "prompt"}, {"draft": tiny(seed=1).cuda()}):
        assert torch.equal(model.generate(ids(), **options, **more), expected)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
