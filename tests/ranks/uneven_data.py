"""Runs on two ranks whose data differ: in length, or in that one's cannot be read."""

import contextlib
import json

import pytest
import torch
import torch.distributed as dist

import sat
from ranks.harness import on_first_rank, run_checks
from ranks.training import PAIRS, PPO
from runs import BASE, figures, lines, write_preferences
from sat.errors import DataError, SatError
from sat.training.task import task_class
from support import close, ids, tiny


def check_zero3_validates_streams_of_unequal_length(folder):
    class Rows(torch.utils.data.IterableDataset):
        def __init__(self, path, args):
            self.rows = ids(4, seed=args.rank)[: json.loads(path)[args.rank]]

        def __iter__(self):
            return iter(self.rows)

    def step(data, model, args, timers):
        return model.loss(next(data)), {}

    flags = "--train-iters 2 --eval-interval 1 --batch-size 1 --num-workers 0 --zero-stage 3 --iterable-dataset"
    args = sat.get_args(f"{flags} --train-data [4,4] --valid-data [3,1] --test-data [1,2] --save {folder}".split())
    model = sat.training_main(args, tiny(), step, Rows)
    dist.barrier()
    last = lines(folder / args.experiment_name)[-1]
    valid, test = (torch.cat([ids(4, seed=0)[:a], ids(4, seed=1)[:b]]) for a, b in ((3, 1), (1, 2)))
    close([last["val_loss"], last["test_loss"]], [model.loss(valid).item(), model.loss(test).item()])


def fails_saves_and_resumes(folder, settings, part, step):
    """The second rank cannot read `part` once `step` is done."""
    state = {"is_broken": dist.get_rank() == 1}

    class Unreadable:
        def __init__(self, stream):
            self.stream = stream

        def __getattr__(self, name):
            return getattr(self.stream, name)

        def __getitem__(self, position):
            if state["is_broken"] and state["step"] == step:
                raise DataError("unreadable")
            return self.stream[position]

    class Flaky(task_class(settings.get("task", "lm"))):
        name = "flaky"

        def open_data(self, model):
            super().open_data(model)
            self.streams[part] = Unreadable(self.streams[part])

        def reached(self, step):
            state["step"] = step

    config = BASE | settings | {"task": "flaky"}
    on_first_rank(lambda: write_preferences(folder))
    with contextlib.chdir(folder):
        with pytest.raises(SatError, match="unreadable"):
            sat.train(config | {"save": "run"})
        assert (folder / "run/latest").read_text() == str(step)
        state["is_broken"] = False
        resumed, whole = (sat.train(config | {"save": name}) for name in ("run", "whole"))
    close(resumed.state_dict(), whole.state_dict(), 0)
    assert figures(folder / "run") == figures(folder / "whole")


def check_bad_validation_data_under_a_pipeline(folder):
    fails_saves_and_resumes(folder, {"pipeline_parallel_size": 2, "split": "3,1", "eval_interval": 2}, "valid", 2)


def check_bad_validation_data_for_a_reference_under_zero3(folder):
    fails_saves_and_resumes(folder, {"task": "dpo", "zero_stage": 3, **PAIRS}, "valid", 4)


def check_bad_prompts(folder):
    fails_saves_and_resumes(folder, PPO, "train", 1)


if __name__ == "__main__":
    run_checks(globals())
