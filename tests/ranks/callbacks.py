"""Callbacks on two ranks, of which only one asks for something or fails."""

import pytest
import torch
import torch.distributed as dist

import sat
from ranks.harness import run_checks
from runs import BASE, lines
from sat.errors import ConfigError
from sat.training import Callback

TOKENS = torch.tensor([[5, 6, 7]])


class OnSecondRank(Callback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, state):
        state.log({"rank": dist.get_rank(), "seen_loss": state.metrics["loss"]})
        if state.step == 2 and not state.is_first:
            self.action(state)


def check_a_stop_or_an_error_on_one_rank_saves_and_ends_all(folder):
    whole = sat.train(BASE)
    stopped, failed = BASE | {"save": folder / "stopped"}, BASE | {"save": folder / "failed"}
    sat.train(stopped, callbacks=[OnSecondRank(lambda state: state.stop())])
    with pytest.raises(Exception, match="division by zero"):
        sat.train(failed, callbacks=[OnSecondRank(lambda state: 1 / 0)])
    for line in lines(folder / "stopped"):
        assert (line["rank"], line["seen_loss"]) == (0.5, pytest.approx(line["loss"]))
    for settings in (stopped, failed):
        assert (settings["save"] / "latest").read_text() == "2"
        dist.barrier()
        torch.testing.assert_close(sat.train(settings).state_dict(), whole.state_dict(), atol=0, rtol=0)


class Looker(Callback):
    def on_evaluate(self, state):
        self.logits = state.infer(lambda model, tokens: model(tokens)[0], TOKENS)
        if state.config.model_parallel_size:
            text = state.model.generate(TOKENS, max_new_tokens=3, temperature=1.0)
            assert torch.equal(*state.model.transformer.parallel_group.all_gather(text))
        else:
            with pytest.raises(ConfigError, match=r"state\.infer"):
                state.model(TOKENS)

    def on_train_end(self, state):
        torch.testing.assert_close(state.infer(lambda model, tokens: model(tokens)[0], TOKENS), self.logits)


def check_a_callback_runs_a_sharded_model_without_disturbing_it(folder):
    for layout in ({"zero_stage": 3}, {"pipeline_parallel_size": 2}, {"model_parallel_size": 2}):
        watched, plain = sat.train(BASE | layout, callbacks=[Looker()]), sat.train(BASE | layout)
        torch.testing.assert_close(watched.state_dict(), plain.state_dict(), atol=0, rtol=0)


class PrefersStepTwo(Callback):
    def on_evaluate(self, state):
        state.log({"val_error": abs(state.step - 2)})


def check_the_test_metrics_are_the_best_steps_in_a_sharded_model(folder):
    settings = BASE | {"test_data": "generated:6", "lr_decay_style": "constant", "eval_interval": 1}
    for name, layout in {"zero": {"zero_stage": 3}, "pipeline": {"pipeline_parallel_size": 2}}.items():
        short, kept = folder / f"short-{name}", folder / f"kept-{name}"
        sat.train(settings | layout | {"train_iters": 2, "save": short})
        sat.train(settings | layout | {"keep_best": "val_error", "save": kept}, callbacks=[PrefersStepTwo()])
        assert lines(kept)[-1]["test_loss"] == lines(short)[-1]["test_loss"]


if __name__ == "__main__":
    run_checks(globals())
