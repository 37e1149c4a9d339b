"""LoRA on a half-precision checkpoint keeps the frozen base as it is stored."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import sat
from runs import BASE, figures, lines, weights
from sat import AutoModel
from sat.model import MistralModel
from sat.training import Callback
from support import Operations, close, ids, tiny

LORA = {"class": "LoraMixin", "r": 3, "lora_alpha": 6}
RUN = BASE | {"model": "base", "mixins": {"lora": LORA}, "save": "run"}
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.fixture(params=HALF)
def config(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny(MistralModel, vocab_size=1003).to(HALF[request.param]).save_pretrained("base", "hf")
    return RUN | {request.param: True} | ({"initial_loss_scale": 16} if request.param == "fp16" else {})


def bytes_of(parameters):
    return sum(parameter.nbytes for parameter in parameters)


@pytest.mark.quick_cases(1)
def test_the_base_is_never_widened_and_the_loss_is_that_of_an_fp32_base(config):
    stored = weights("base")
    with Operations() as seen:
        model = sat.train(config | {"save": None, "train_iters": 1})
    table = stored["transformer.word_embeddings.weight"]
    written = [args[0] for name, _, args in seen.seen if "copy_" in name or "normal_" in name]
    assert not any(x.shape == table.shape and x.dtype == torch.float32 for x in written)
    assert bytes_of(p for p in model.parameters() if not p.requires_grad) == bytes_of(
        AutoModel.from_pretrained("base", dtype="auto")[0].parameters()
    )
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    assert model(ids())[0].isfinite().all()

    sat.train(config)
    sat.train(config | {"model": {"name": "base", "dtype": "float32"}, "save": "wide"})
    losses = [torch.tensor([line["loss"] for line in lines(Path(run))]) for run in ("run", "wide")]
    close(*losses, 2e-3)
    saved = {name.replace(".original", ""): tensor for name, tensor in weights("run").items()}
    close(
        {name: saved[name] for name in stored if "inv_freq" not in name},
        {name: stored[name] for name in stored if "inv_freq" not in name},
        0,
    )

    sat.train(config | {"save": "parts", "exit_interval": 2})
    assert sat.train(config | {"save": "parts"}).dtype == table.dtype
    assert figures(Path("parts")) == figures(Path("run"))


@pytest.mark.slow
def test_a_run_that_stored_its_base_in_fp32_still_resumes(config):
    wide = config | {"model": {"name": "base", "dtype": "float32"}, "train_only": "lora"}
    sat.train(wide | {"save": "whole"})
    sat.train(wide | {"exit_interval": 2})
    sat.train(wide | {"model": "base"})
    close(weights("run"), weights("whole"), 0)


@pytest.mark.quick_cases(1)
def test_a_model_whose_own_layers_trained_comes_back_in_one_dtype(config):
    model = sat.train(config | {"mixins": {"lora": LORA | {"modules_to_save": "lm_head"}}})
    assert model(ids())[0].dtype == torch.float32
    assert torch.equal(AutoModel.from_pretrained("run", dtype="auto")[0](ids())[0], model(ids())[0])
    [frozen] = Path("run/frozen").iterdir()
    assert load_file(frozen)["transformer.word_embeddings.weight"].dtype.itemsize == 2


@pytest.mark.quick_cases(1)
def test_a_callback_can_call_a_model_of_which_only_some_layers_train(config):
    class Generates(Callback):
        def on_train_begin(self, state):
            self.logits = state.model(ids())[0]
            state.model.generate(ids(), max_new_tokens=2)

    callback = Generates()
    sat.train(config | {"mixins": None, "freeze_layers": 1, "train_iters": 1, "save": None}, callbacks=[callback])
    close(callback.logits.float(), AutoModel.from_pretrained("base")[0](ids())[0], 0.1)


@pytest.mark.quick_cases(1)
def test_a_lora_run_starts_with_one_short_line_on_its_weights(config, capsys):
    sat.train(config | {"train_iters": 1})
    log = capsys.readouterr().err
    assert "base. New: lora.\n" in log and "train_only" not in log
    sat.train(config | {"train_iters": 1, "model": "run", "mixins": None, "save": None})
    assert "stay frozen. train_only" in capsys.readouterr().err
