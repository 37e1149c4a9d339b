"""Checks of `async_save` on two ranks, in each layout."""

import errno
import os
import threading
from unittest import mock

import pytest
import torch.distributed as dist

import sat
from held_writer import Witness, assert_same_files, held
from ranks.harness import on_first_rank, run_checks
from runs import BASE, DROPOUT, figures
from sat.mpu.failures import RankError
from sat.training import savers, step_writer
from sat.training.logging import Metrics
from sat.training.run_folder import steps_in

RUN = BASE | {"model": DROPOUT | {"num_layers": 2}, "freeze": "transformer.layers.0.mlp", "train_iters": 5}
RUN |= {"save_interval": 2, "keep_last": 2, "distributed_timeout": 60}
TENSOR = {"model_parallel_size": 2}


def compare_with_a_run_that_waits(folder, layout):
    settings, witness = RUN | layout | {"save": folder / "run"}, Witness()
    sat.train(settings, callbacks=[Witness()])
    on_first_rank(lambda: (folder / "run").rename(folder / "reference"))
    with held():
        sat.train(settings | {"async_save": True}, callbacks=[witness])
    assert witness.saves == [(2, 4), (4, 5), (5, 5)]
    assert_same_files(folder / "run", folder / "reference")
    assert figures(folder / "run") == figures(folder / "reference")


def check_data_parallelism(folder):
    compare_with_a_run_that_waits(folder, {})


def check_tensor_parallelism(folder):
    compare_with_a_run_that_waits(folder, TENSOR)


def check_a_pipeline(folder):
    compare_with_a_run_that_waits(folder, {"pipeline_parallel_size": 2})


def check_sequence_parallelism(folder):
    compare_with_a_run_that_waits(folder, {"sequence_parallel_size": 2, "model": BASE["model"]})


def check_fsdp_with_muon(folder):
    compare_with_a_run_that_waits(folder, {"fsdp": True, "optimizer": "muon"})


def check_zero_3_in_half_precision(folder):
    compare_with_a_run_that_waits(folder, {"zero_stage": 3, "bf16": True})


def check_the_writer_has_no_collective_on_a_group_of_the_training(folder):
    groups = {True: set(), False: set()}

    def recording(collective):
        def record(*arguments, group=None, **options):
            groups[threading.current_thread() is threading.main_thread()].add(group or dist.group.WORLD)
            return collective(*arguments, group=group, **options)

        return record

    recorded = {name: recording(getattr(dist, name)) for name in ("all_reduce", "all_gather_object", "all_gather")}
    with mock.patch.multiple(dist, **recorded):
        sat.train(RUN | TENSOR | {"save": folder, "async_save": True})
    assert len(groups[False]) == 1 and not groups[False] & groups[True]


def check_all_ranks_announce_a_commit_at_the_step_when_the_slowest_has_ended(folder):
    def is_done(job):
        return job._done.is_set() and witness.steps[-1] >= (7 if dist.get_rank() else 5)

    with held() as writer, mock.patch.object(savers._Job, "is_done", property(is_done)):
        witness = Witness(lambda state: state.step == 5 and writer.finish())
        settings = {"save": folder, "async_save": True, "train_iters": 8, "save_interval": 4}
        sat.train(RUN | TENSOR | settings, callbacks=[witness])
    assert witness.saves == [(4, 7), (8, 8)]


def check_one_ranks_full_disk_stops_both_with_its_cause(folder):
    write = step_writer.write_safetensors

    def write_or_fail(tensors, path):
        if path.parent.name == "4" and dist.get_rank() == 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(tensors, path)

    failure = pytest.raises(OSError if dist.get_rank() else RankError, match=f"No space .* while writing {folder}")
    with mock.patch.object(step_writer, "write_safetensors", write_or_fail), failure:
        sat.train(RUN | TENSOR | {"save": folder, "async_save": True, "keep_last": 1})
    assert steps_in(folder) == ["2"] and not list(folder.glob(".sat-*"))


if __name__ == "__main__":
    Metrics.plot = lambda *_: None
    run_checks(globals())
