"""What earlier releases wrote still opens, whole."""

import json
import shutil
from pathlib import Path

import pytest

import sat
from runs import figures, lines
from sat.checkpoint import checksums
from sat.checkpoint.verification import verify
from sat.errors import ConfigError
from sat.resources import locate
from stored_formats import PPO, RUN, URL, logits
from support import ROOT


@pytest.fixture(params=sorted((ROOT / "tests/fixtures").iterdir()), ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "old"))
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


def test_a_download_still_knows_where_it_came_from(expected):
    Path("pt").rename("../downloaded")
    assert locate("downloaded", home_path="..", url=URL).samefile("../downloaded")
    with pytest.raises(ConfigError, match="was downloaded from"):
        locate("downloaded", home_path="..", url=URL + "2")
