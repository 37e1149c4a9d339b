"""What earlier releases wrote still opens, whole."""

import json
import shutil
from pathlib import Path

import pytest

import sat
from runs import figures, lines
from sat.checkpoint import checksums
from sat.checkpoint.folders import verify
from sat.errors import ConfigError
from sat.resources import locate
from stored_formats import BEST, LORA, PPO, RUN, URL, CountsValidations, logits
from support import ROOT

VERSIONS = sorted(path.name for path in (ROOT / "tests/fixtures").iterdir())
since_version_2 = pytest.mark.parametrize("expected", VERSIONS[1:], indirect=True)


@pytest.fixture(params=VERSIONS)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures" / request.param, tmp_path / "old"))
    return json.loads(Path("expected.json").read_text())


def test_checkpoints_and_adapters_give_their_logits(expected):
    for name in ("split", "int8", "int4", "pt"):
        model = sat.AutoModel.from_pretrained(name)[0]
        assert logits(model) == pytest.approx(expected[name], abs=1e-5)
        assert checksums.has_checksums(Path(name, "1")) and not checksums.faults(Path(name, "1"), shared=True)
    assert verify(Path("adapter")) == Path("adapter")
    Path("adapter", checksums.MIXIN_FILE_NAME).unlink()  # loading does not need it
    model.load_mixin("lora", "adapter")
    assert logits(model) == pytest.approx(expected["split"], abs=1e-5)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_run_resumes_to_the_end_that_it_had(expected, capsys, has_checksums):
    if not has_checksums:  # the first releases wrote none
        Path("run/2/checksums.json").unlink()
    model = sat.train(RUN | {"save": "run"})
    assert "Resuming from step 2" in capsys.readouterr().err
    assert [line["loss"] for line in lines(Path("run"))] == pytest.approx(expected["losses"], abs=1e-5)
    assert logits(model) == pytest.approx(expected["run"], abs=1e-4)


def test_ppo_resumes_with_its_critic_and_its_penalty(expected, capsys):
    model = sat.train(PPO | {"save": "ppo"})
    assert "Resuming from step 2" in capsys.readouterr().err
    assert figures(Path("ppo"))[-1] == pytest.approx(expected["last_round"], abs=1e-4)
    assert logits(model) == pytest.approx(expected["ppo"], abs=1e-4)


@since_version_2
def test_a_lora_run_resumes_on_its_frozen_weights_and_keeps_what_its_base_had(expected, capsys):
    assert verify(Path("lora-run")) == Path("lora-run/2")
    model = sat.train(LORA | {"save": "lora-run"})
    assert "Resuming from step 2" in capsys.readouterr().err
    assert logits(model) == pytest.approx(expected["lora-run"], abs=1e-4)
    assert model.transformer.final_layernorm.eps == 0.5 and not model.transformer.word_embeddings.weight.requires_grad
    assert json.loads(Path("lora-run/generation_config.json").read_text()) == {"temperature": 0.6}


@since_version_2
@pytest.mark.parametrize("name", ["carrying", "peft"])
def test_an_adapter_brings_the_embedding_that_trained_with_it(expected, name):
    model = sat.AutoModel.from_pretrained("hf")[0]
    model.load_mixin("lora", name)
    assert logits(model) == pytest.approx(expected["carrying"], abs=1e-5)


@since_version_2
def test_a_run_keeps_its_best_step_its_callbacks_state_and_its_own_optimizer(expected):
    stored = json.loads(Path("best-run.json").read_text())
    assert logits(sat.AutoModel.from_pretrained("best-run")[0]) == pytest.approx(stored["best"], abs=1e-5)
    model = sat.train(BEST | {"save": "best-run"}, callbacks=[CountsValidations()])
    assert logits(model) == pytest.approx(stored["best"], abs=1e-5)
    assert figures(Path("best-run")) == [pytest.approx(line, abs=1e-4) for line in stored["lines"]]


def test_a_download_still_knows_where_it_came_from(expected):
    Path("pt").rename("../downloaded")
    assert locate("downloaded", home_path="..", url=URL).samefile("../downloaded")
    with pytest.raises(ConfigError, match="was downloaded from"):
        locate("downloaded", home_path="..", url=URL + "2")
