"""What a run's folder says of the run stays true, and the folder's other files stay as they are."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

import sat
from runs import BASE, as_version_1, write_photos, write_preferences
from sat.cli.runner import main
from sat.errors import ConfigError, DestinationExistsError, SatError
from sat.rlhf import score
from sat.training.tasks.language import LanguageConfig, LanguageTask
from support import close, same_weights, tiny, tree

RUN = BASE | {"save": "run"}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def wandb(monkeypatch):
    fake = mock.MagicMock(__spec__=mock.Mock())
    monkeypatch.setitem(sys.modules, "wandb", fake)
    return fake


def record(run="run"):
    return {name: content for name, content in tree(Path(run)).items() if not name.startswith("logs")}


def rates(file="run/run.json"):
    return [(part["first_step"], part["config"]["lr"]) for part in json.loads(Path(file).read_text())["stretches"]]


def test_a_readme_does_not_stop_a_run_but_a_tokenizer_that_it_would_replace_does(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    (tmp_path / "spiece.model").write_text("mine too")
    with pytest.raises(DestinationExistsError, match=r"holds spiece\.model, which"):
        sat.train(BASE | {"save": tmp_path, "train_iters": 1})
    (tmp_path / "spiece.model").unlink()
    sat.train(BASE | {"save": tmp_path, "train_iters": 1})
    assert (tmp_path / "README.md").read_text() == "mine"


def test_a_finished_run_that_is_started_with_other_settings_stays_as_it_was(wandb):
    settings = RUN | {"tensorboard": True, "wandb": True}
    sat.train(settings)
    before = record()
    sat.train(settings | {"lr": 0.5})
    assert record() == before and wandb.init.call_count == 1
    log = Path("run/logs/rank_0.log").read_text()
    assert "no effect: lr 0.01 -> 0.5" in log and "rate of 0.5" not in log
    sat.train(settings | {"lr": 0.5, "load": "run", "save": "copy"})
    assert rates("copy/run.json") == rates("copy/4/trainer.json") == [(1, 0.01)]
    assert json.loads(Path("copy/4/trainer.json").read_text())["config"]["lr"] == 0.01


def test_each_stretch_of_steps_keeps_the_settings_that_it_ran_with():
    for lr, steps in ((0.1, 1), (0.1, 1), (0.2, 3), (0.3, 4)):
        sat.train(RUN | {"lr": lr, "train_iters": steps, "keep_last": 2})
    assert rates() == [(1, 0.1), (2, 0.2), (4, 0.3)]
    assert json.loads(Path("run/run.json").read_text())["config"]["lr"] == 0.3
    Path("run/4/trainer.json").write_text("damaged")  # the run goes back, and takes that step again
    sat.train(RUN | {"lr": 0.4})
    assert rates() == rates("run/4/trainer.json") == [(1, 0.1), (2, 0.2), (4, 0.4)]


def test_the_settings_of_a_version_1_run_are_kept_though_not_since_when():
    sat.train(RUN | {"exit_interval": 2})
    as_version_1(Path("run"))
    sat.train(RUN | {"lr": 0.5})
    assert rates() == [(None, 0.01), (3, 0.5)]


def test_settings_with_which_no_step_succeeded_are_not_recorded(monkeypatch):
    sat.train(RUN | {"exit_interval": 2})
    before = record()
    monkeypatch.setattr(LanguageTask, "loss", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sat.train(RUN | {"batch_size": 3})
    assert record() == before


def test_a_start_that_is_refused_leaves_no_run():
    with pytest.raises(ConfigError):
        sat.train(RUN | {"seq_length": 99})
    assert not Path("run/run.json").exists()


def test_the_pictures_of_steps_that_were_lost_go_with_their_metrics():
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    sizes |= {"dec_num_layers": 1, "dec_hidden_size": 16, "dec_num_attention_heads": 2, "model_class": "MAE"}
    settings = RUN | {"task": "mae", "model": sizes, "train_data": write_photos(Path("photos")), "seq_length": None}
    sat.train(settings | {"eval_interval": 1, "save_interval": 2})
    Path("run/4/trainer.json").write_text("damaged")
    sat.train(settings | {"eval_interval": 4})
    assert sorted(path.stem[-1] for path in Path("run/reconstructions").iterdir()) == ["1", "2", "4"]


def test_no_secret_reaches_the_record_the_log_or_wandb(wandb):
    url = "https://me:SECRET@example.com/model.zip?signature=SECRET"

    @dataclass(frozen=True, kw_only=True)
    class RemoteConfig(LanguageConfig):
        hf_token: str = ""
        judge_api_key: str = ""
        stop_token: str = ""

    class Remote(LanguageTask):
        name, config_class = "remote", RemoteConfig

        def reached(self, step):
            if step == 2:
                raise SatError(f"{url} did not answer.")

        def state_dict(self):
            return {"url": "https://example.com/rows?page=2"}

    secrets = {"task": "remote", "model": url, "hf_token": "SECRET", "judge_api_key": "SECRET", "stop_token": "."}
    with pytest.raises(SatError):
        sat.train(RUN | secrets | {"wandb": True, "save_interval": 1}, tiny())
    assert not [name for name, content in tree(Path("run")).items() if b"SECRET" in content]
    told = wandb.init.call_args.kwargs["config"]
    assert "SECRET" not in str(told) and (told["model"], told["stop_token"]) == ("https://example.com/model.zip", ".")
    assert json.loads(Path("run/1/trainer.json").read_text())["task"]["url"].endswith("?page=2")


def test_the_command_keeps_its_run_unless_it_is_told_not_to(capsys):
    Path("tiny.json").write_text(json.dumps(BASE | {"train_iters": 1}))
    assert main(["train", "tiny.json", "save=null"]) == 0 and not Path("runs").exists()
    assert main(["train", "tiny.json"]) == main(["train", "tiny.json"]) == 0
    [run] = Path("runs").glob("tiny-*")
    assert "already finished" in capsys.readouterr().err
    same_weights(sat.AutoModel.from_pretrained(run)[0], sat.train("tiny.json"))
    assert main(["train", "tiny.json", "lr=0.5"]) == 0 and len(list(Path("runs").iterdir())) == 2


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.quick_cases(1)
def test_a_reward_model_reads_a_response_after_the_prefix_that_it_learnt_with(version):
    write_preferences(Path())
    settings = RUN | {"task": "reward", "model": "policy", "train_data": "pairs.jsonl", "train_iters": 1}
    sat.train(settings | {"response_prefix": " "})
    if version == 1:
        as_version_1(Path("run"))
    sat.train(settings | {"model": "run", "save": "second"})
    for name in ("run", "second"):
        assert score(name, ["1:"], ["aa"]) == score(name, ["1:"], [" aa"]) != score(name, ["1:"], ["\taa"])
    sat.train(settings | {"model": "run", "save": "spelt-out", "response_prefix": " "})
    close(score("second", ["1:"], ["aa"]), score("spelt-out", ["1:"], ["aa"]), 0)


def test_a_finished_reward_model_is_returned_as_it_was_saved():
    write_preferences(Path())
    settings = RUN | {"task": "reward", "model": "policy", "train_data": "pairs.jsonl", "train_iters": 1}
    same_weights(sat.train(settings), sat.train(settings | {"reference_answers": "chosen"}))
