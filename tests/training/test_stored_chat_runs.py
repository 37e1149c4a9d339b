"""Runs on chats that the first release stored: all open, and each resumes or says what that release got wrong."""

import json
import shutil
from pathlib import Path

import pytest

import sat
from sat.errors import ConfigError
from stored_chat_runs import RUNS, last_logits
from support import ROOT, tree


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v1/chats", tmp_path / "old"))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", ["plain", "reward"])
def test_a_run_whose_samples_were_right_resumes_to_its_end(name, expected, capsys):
    model = sat.train(RUNS[name] | {"save": name})
    assert "Resuming from step 2" in capsys.readouterr().err
    assert last_logits(model) == pytest.approx(expected[name]["finished"], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("packed", "chats saw each other"),
        ("long", "answers without their prompts. The data has not changed"),
        ("system", "its labels were wrong"),
        ("dpo", "its labels were wrong"),
    ],
)
def test_a_run_with_wrong_labels_says_so_and_its_advice_works(name, fault, expected):
    before = tree(Path(name, "2"))
    with pytest.raises(ConfigError, match=f"from step 2, because an earlier release .*{fault}.* set model to {name}"):
        sat.train(RUNS[name] | {"save": name})
    assert tree(Path(name, "2")) == before
    assert last_logits(sat.AutoModel.from_pretrained(name)[0]) == pytest.approx(expected[name]["stored"], abs=1e-5)
    sat.train(RUNS[name] | {"model": name, "save": "again", "train_iters": 1})
    assert Path("again/1").is_dir()


def test_the_earlier_release_is_not_blamed_for_a_change_of_the_users(expected):
    with pytest.raises(ConfigError, match="other training data"):
        sat.train(RUNS["plain"] | {"save": "plain", "seq_length": 8})
    sat.train(RUNS["plain"] | {"save": "plain"})
    shutil.copy("system.jsonl", "plain.jsonl")
    with pytest.raises(ConfigError, match="other training data"):
        sat.train(RUNS["plain"] | {"save": "plain", "train_iters": 4})
