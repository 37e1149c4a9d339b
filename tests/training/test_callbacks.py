"""Callbacks, `keep_best` and early stopping. Each run is compared with a plain one, or with an uninterrupted one."""

import json
import math
import shutil

import pytest
import torch
import transformers

import sat
from ranks.harness import launch
from ranks.training import PPO
from runs import BASE, DROPOUT, MODEL, figures, lines, optimizer_state, weights, write_preferences
from sat.cli.runner import main
from sat.errors import ConfigError, TrainingError
from sat.training import Callback, LanguageTask
from support import ROOT, close, same_weights

SMALL = BASE | {"model": MODEL | {"num_layers": 1}}
VALIDATED = SMALL | {"split": "9,1", "eval_interval": 2}
NAN = math.nan


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sat.training.logging.Metrics.plot", lambda *_: None)


def steps_in(folder):
    return sorted(int(path.parent.name) for path in folder.glob("*/trainer.json"))


def assert_same_runs(first, second):
    assert figures(first) == figures(second)
    results = [[weights(run), optimizer_state(run)] for run in (first, second)]
    torch.testing.assert_close(*results, atol=0, rtol=0)


class Diary(Callback):
    """Notes each event of a step in a state that checkpoints keep, and logs a metric at each."""

    def __init__(self):
        self.seen = []

    def on_step_end(self, state):
        self.seen.append(["step", state.step, state.metrics["loss"]])
        state.log({"double_loss": 2 * state.metrics["loss"], "draw": torch.rand(())})

    def on_evaluate(self, state):
        self.seen.append(["evaluate", state.step, state.metrics["val_loss"]])
        state.log({"val_bits": state.metrics["val_loss"] / math.log(2)})

    def on_log(self, state):
        self.seen.append(["log", state.step, state.metrics["loss"]])
        state.log({"events": len(self.seen)})

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def test_a_callback_sees_the_events_in_order_with_the_logs_numbers_and_adds_its_own(tmp_path):
    class All(Diary):
        def on_train_begin(self, state):
            self.seen.append(["begin", state.step, state.steps])

        def on_save(self, state):
            same_weights(state.model, sat.AutoModel.from_pretrained(state.folder / str(state.step))[0])
            self.seen.append(["save", state.step, None])

        def on_train_end(self, state):
            self.seen.append(["end", state.step, None])

    diary = All()
    sat.train(VALIDATED | {"save": "plain"})
    sat.train(VALIDATED | {"save": "run", "log_interval": 4, "save_interval": 3}, callbacks=[diary])
    order = "begin0 step1 step2 evaluate2 log2 step3 save3 step4 evaluate4 log4 save4 end4"
    assert [f"{event}{step}" for event, step, _ in diary.seen] == order.split()
    losses = [line["loss"] for line in lines(tmp_path / "plain")]
    assert [value for event, _, value in diary.seen if event == "step"] == losses
    for line in lines(tmp_path / "run"):
        assert line["double_loss"] == pytest.approx(2 * line["loss"])
        assert line["val_bits"] == pytest.approx(line["val_loss"] / math.log(2))
    assert [line["events"] for line in lines(tmp_path / "run")] == [5, 10]


def test_a_callback_that_generates_and_flips_modes_leaves_the_training_as_it_was(tmp_path):
    class Meddler(Callback):
        def on_step_end(self, state):
            assert not state.model.training
            with torch.inference_mode():
                state.model.generate(torch.tensor([[1, 2]]), max_new_tokens=3, temperature=1.0)
            torch.manual_seed(0)
            state.model.train().transformer.eval()

    settings = SMALL | {"model": DROPOUT | {"num_layers": 1, "model_class": "LLaMAModel"}}
    sat.train(settings | {"save": "plain"})
    sat.train(settings | {"save": "run"}, callbacks=[Meddler()])
    assert_same_runs(tmp_path / "run", tmp_path / "plain")


@pytest.mark.parametrize("event", ["on_step_end", "on_evaluate", "on_log", "on_save"])
@pytest.mark.parametrize("fails", [True, False])
@pytest.mark.quick_cases(5)
def test_a_run_that_a_callback_stopped_or_broke_resumes_exactly(tmp_path, event, fails):
    def interrupt(self, state):
        if state.step == 2 and fails:
            raise ZeroDivisionError
        if state.step == 2:
            state.stop()

    settings, whole, resumed = VALIDATED | {"log_interval": 3, "save_interval": 2}, Diary(), Diary()
    sat.train(settings | {"save": "whole"}, callbacks=[whole])
    callbacks = [Diary(), type("Interrupt", (Callback,), {event: interrupt})()]
    if fails:
        with pytest.raises(ZeroDivisionError):
            sat.train(settings | {"save": "run"}, callbacks=callbacks)
    else:
        sat.train(settings | {"save": "run"}, callbacks=callbacks)
    assert steps_in(tmp_path / "run") == [2]
    sat.train(settings | {"save": "run"}, callbacks=[resumed])
    assert resumed.seen == whole.seen
    assert_same_runs(tmp_path / "run", tmp_path / "whole")


def test_a_callback_may_ask_for_a_checkpoint_and_a_state_that_is_no_json_costs_no_steps(tmp_path):
    class Saver(Diary):
        def on_step_end(self, state):
            if state.step in (1, 3):
                state.save()
            if state.step == 3:
                self.seen = torch.ones(2)

    with pytest.raises(ConfigError, match=r"Saver\.state_dict must give JSON"):
        sat.train(SMALL | {"save": "run", "log_interval": 9, "eval_interval": 9}, callbacks=[Saver()])
    assert steps_in(tmp_path / "run") == [1, 3]
    with pytest.raises(ConfigError, match="no folder"):
        sat.train(SMALL, callbacks=[Saver()])


def written(**methods):
    return [type("Mine", (Callback,), methods)()]


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (written(on_step_ends=lambda self, state: 0), "never be called. Did you mean 'on_step_end'"),
        (written(on_validation_end=lambda self, state: 0), "Did you mean 'on_evaluate'"),
        (written(on_epoch_end=lambda self, state: 0), "never be called"),
        (written(onStepEnd=lambda self, state: 0), "never be called"),
        (written(on_log=lambda self, args, state, control, **kwargs: 0), r"must take \(self, state\)"),
        (written(state_dict=lambda self: {}), "only one of"),
        ([transformers.TrainerCallback()], "Those of transformers"),
        ([Diary], r"Pass Diary\(\)"),
        (Diary(), "must be a list"),
    ],
)
def test_a_callback_that_would_not_be_called_is_refused(callbacks, message):
    with pytest.raises(ConfigError, match=message):
        sat.train(SMALL, callbacks=callbacks)


@pytest.mark.parametrize("metrics", [{"loss": 1}, {"text": "hello"}, {"row": torch.ones(2)}])
def test_a_metric_that_the_log_cannot_hold_is_refused(metrics):
    with pytest.raises(TrainingError, match="metric"):
        sat.train(SMALL, callbacks=written(on_step_end=lambda self, state: state.log(metrics)))


# The best step


class Killed(BaseException):
    pass


class Scripted(LanguageTask):
    """Validates to the number that `values` gives the step, and dies without saving at the step `dies_at`."""

    name = "scripted"
    values, dies_at = (NAN, 5, 3, 4, 2, 2, NAN, 2.5, 1, 7), None

    def reached(self, step):
        self.step = step
        if step == self.dies_at:
            raise Killed

    def validate(self, part):
        value = self.values[self.step - 1]
        return {"loss": value, "accuracy": -value, "odd": value}


SCRIPTED = SMALL | {"task": "scripted", "train_iters": 10, "eval_interval": 1, "keep_best": "val_loss"}


def test_the_best_step_is_what_the_run_returns_opens_as_and_exports(tmp_path):
    settings = SCRIPTED | {"save": "run", "keep_last": 1, "keep_best": "val_accuracy"}
    expected = sat.train(settings | {"save": "plain", "keep_best": None, "exit_interval": 9})
    same_weights(sat.train(settings), expected)
    assert steps_in(tmp_path / "run") == [9, 10]
    assert json.loads((tmp_path / "run/best.json").read_text())["step"] == 9
    main(["export", "run", "exported"])
    for folder in ("run", "exported"):
        same_weights(sat.AutoModel.from_pretrained(folder)[0], expected)
    last = sat.train(settings | {"save": "plain", "keep_best": None})
    same_weights(sat.AutoModel.from_pretrained("run", specific_iteration=10)[0], last)

    same_weights(sat.train(settings | {"keep_best": None}), expected)  # a start that trains nothing loses nothing
    same_weights(sat.train(settings, expected), sat.AutoModel.from_pretrained("run/9")[0])
    (tmp_path / "run/latest").write_text("9")
    shutil.rmtree(tmp_path / "run/10")
    same_weights(sat.train(settings | {"keep_best": None}), last)
    assert not (tmp_path / "run/best.json").exists()


@pytest.mark.parametrize("dies_at", [4, 7, 8])
@pytest.mark.quick_cases(2)
def test_early_stopping_survives_a_kill_and_is_then_finished(tmp_path, monkeypatch, capsys, dies_at):
    settings = SCRIPTED | {"early_stopping_patience": 3, "save_interval": 6}
    whole = sat.train(settings | {"save": "whole"})
    assert [line["step"] for line in lines(tmp_path / "whole") if "test_loss" in line] == [8]
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Scripted, "dies_at", dies_at)
        sat.train(settings | {"save": "run"})
    for _ in range(2):
        same_weights(sat.train(settings | {"save": "run"}), whole)
        assert steps_in(tmp_path / "run") == steps_in(tmp_path / "whole") == [5, 6, 8]
        assert_same_runs(tmp_path / "run", tmp_path / "whole")
    assert "already finished" in capsys.readouterr().err
    same_weights(whole, sat.AutoModel.from_pretrained("run/5")[0])

    more_patient = sat.train(settings | {"save": "run", "early_stopping_patience": 4})
    same_weights(more_patient, sat.train(SCRIPTED | {"save": "full"}))
    assert steps_in(tmp_path / "run") == [6, 8, 9, 10]


def test_the_test_metrics_are_those_of_the_best_step(tmp_path, capsys):
    settings = VALIDATED | {"test_data": "generated:6", "lr_decay_style": "constant", "eval_interval": 1}
    sat.train(settings | {"train_iters": 2, "save": "two"})
    script = written(on_evaluate=lambda self, state: state.log({"val_error": abs(state.step - 2)}))
    kept = settings | {"keep_best": "val_error", "save": "run"}
    sat.train(kept | {"exit_interval": 3}, callbacks=script)
    sat.train(kept, callbacks=script)
    assert [line["step"] for line in lines(tmp_path / "run") if "test_loss" in line] == [4]
    assert lines(tmp_path / "run")[-1]["test_loss"] == lines(tmp_path / "two")[-1]["test_loss"]
    main(["inspect", "run", "--verify"])
    assert "2 is as it was written" in capsys.readouterr().out

    # Another batch size validates on the same samples, so the best step stays. Other test data has no score yet.
    changes = {"train_iters": 5, "batch_size": 1, "keep_last": 1, "test_data": "generated:7"}
    sat.train(kept | changes, callbacks=script)
    assert steps_in(tmp_path / "run") == [2, 5]
    assert "test_loss" not in lines(tmp_path / "run")[-1] and "sat eval" in capsys.readouterr().err


def test_a_users_own_best_json_is_left_alone(tmp_path):
    (tmp_path / "best.json").write_text("[1]")
    same_weights(sat.train(SMALL | {"save": tmp_path}), sat.AutoModel.from_pretrained(tmp_path)[0])
    with pytest.raises(FileExistsError, match="Rename it"):
        sat.train(VALIDATED | {"save": tmp_path, "keep_best": "val_loss"})
    assert (tmp_path / "best.json").read_text() == "[1]"


def test_a_run_without_a_finite_validation_has_no_best_step(tmp_path, monkeypatch):
    monkeypatch.setattr(Scripted, "values", (NAN, -math.inf, NAN))
    sat.train(SCRIPTED | {"save": "run", "early_stopping_patience": 2})
    assert steps_in(tmp_path / "run") == [2] and not (tmp_path / "run/best.json").exists()


def test_a_callbacks_metric_can_be_the_one_to_keep_and_other_validation_data_starts_the_search_again(tmp_path):
    earlier = written(on_evaluate=lambda self, state: state.log({"val_step": state.step}))
    settings = SMALL | {"valid_data": "generated:4", "save": "run", "keep_best": "val_step", "greater_is_better": False}
    for changes, best in [({"train_iters": 2}, 1), ({"train_iters": 3}, 1), ({"valid_data": "generated:5"}, 4)]:
        sat.train(settings | changes, callbacks=earlier)
        assert json.loads((tmp_path / "run/best.json").read_text())["step"] == best


def test_the_best_step_of_a_reward_model_is_normalised_as_a_last_step_is(tmp_path):
    write_preferences(tmp_path)
    settings = SMALL | {"task": "reward", "model": "policy", "train_data": "pairs.jsonl", "split": "2,1"}
    settings |= {"lr_decay_style": "constant", "eval_interval": 1}
    best = sat.train(settings | {"keep_best": True, "greater_is_better": True, "save": "run"})
    step = json.loads((tmp_path / "run/best.json").read_text())["step"]
    assert step < 4
    close(best.state_dict(), sat.train(settings | {"train_iters": step}).state_dict(), 1e-4)


@pytest.mark.slow
def test_keeping_the_best_reward_does_not_change_what_ppo_does(tmp_path):
    write_preferences(tmp_path)
    sat.train(BASE | PPO | {"save": "plain"})
    sat.train(BASE | PPO | {"save": "run", "keep_best": "val_reward"})
    assert_same_runs(tmp_path / "run", tmp_path / "plain")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep_best": "val_loss", "split": None}, "keep_best needs validation data"),
        ({"early_stopping_patience": 1, "split": None}, "early_stopping_patience needs validation data"),
        ({"keep_best": "val_f1"}, "gives only .*val_accuracy"),
        ({"keep_best": "eval_loss"}, "such as val_loss"),
        ({"keep_best": "val_odd"}, "greater_is_better"),
        ({"keep_best": "val_loss", "save": None}, "Set save"),
        ({"greater_is_better": True}, "direction of keep_best"),
    ],
)
def test_a_metric_that_cannot_be_watched_is_refused_before_the_first_step(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        sat.train(VALIDATED | {"save": "run"} | settings)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.slow
def test_callbacks_on_two_ranks(tmp_path):
    failures = launch(ROOT / "tests/ranks/callbacks.py", 2, tmp_path)
    assert len(failures) == 3 and not any(failures.values()), "\n".join(failures.values())
