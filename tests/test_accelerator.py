"""Runs where there is a GPU."""

import pytest
import torch

from families import FAMILIES
from ranks.training import MAE, PAIRS, PPO
from runs import BASE, lines, write_photos, write_preferences
from sat import AutoModel, train
from support import close, gradients, ids, same_weights, tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
MASK = torch.tensor([[0] * 4 + [1] * 5, [1] * 9])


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
    "settings", [{}, {"bf16": True}, {"fp16": True, "loss_scale": 128}, {"optimizer": "lamb"}], ids=str
)
def test_a_run_follows_the_cpus_and_resumes(settings, tmp_path):
    train(BASE | {"optimizer": settings.get("optimizer", "adamw"), "device": "cpu", "save": tmp_path / "cpu"})
    for stop in (2, None):
        model = train(BASE | settings | {"device": "cuda", "save": tmp_path / "gpu", "exit_interval": stop})
    losses, expected = ([line["loss"] for line in lines(tmp_path / name)] for name in ("gpu", "cpu"))
    assert losses == pytest.approx(expected, rel=1e-2) and next(model.parameters()).is_cuda


@pytest.mark.parametrize("settings", [MAE, PPO, PAIRS | {"task": "reward"}, PAIRS | {"task": "dpo"}], ids=str)
def test_each_task_follows_the_cpus_run(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(write_preferences(tmp_path))
    write_photos(tmp_path / "photos")
    for device in ("cpu", "cuda"):
        train(BASE | settings | {"device": device, "save": device})
    losses, expected = ([line["loss"] for line in lines(tmp_path / name)] for name in ("cuda", "cpu"))
    assert losses == pytest.approx(expected, rel=1e-2, abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "seed": 0}])
def test_cuda_graphs_and_drafts_change_no_token(options):
    model, options = tiny().cuda(), options | {"attention_mask": MASK, "max_new_tokens": 20}
    expected = model.generate(ids(), **options)
    for more in ({"compile": True}, {"compile": True}, {"draft": "prompt"}, {"draft": tiny(seed=1).cuda()}):
        assert torch.equal(model.generate(ids(), **options, **more), expected)
