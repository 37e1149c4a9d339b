"""The tensor-parallel check. It starts two processes on the CPU."""

import copy
import dataclasses
import datetime
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

from sat.compat.repartition import mp_split_model
from sat.files import read_text, write_text
from sat.mpu.sharded import shard_specs
from sat.testing.trial import Trial

_TIMEOUT = 300


def tensor_parallel(trial: Trial) -> None:
    """Use register_sharded for what belongs to a rank's heads, or pass it through copy_to_model_parallel_region."""
    keywords = {k: v.cpu() if torch.is_tensor(v) else v for k, v in trial.keywords.items()}
    on_cpu = dataclasses.replace(trial, base=copy.deepcopy(trial.base).cpu(), keywords=keywords)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # By value, so that a class from a notebook or a test function reaches the new processes.
        (folder / "trial").write_bytes(cloudpickle.dumps(on_cpu))
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OMP_NUM_THREADS": "1",
        }
        command = [sys.executable, "-c", f"from {__name__} import _run_rank; _run_rank()", name]
        with open(folder / "log", "w") as log:
            ranks = [
                subprocess.Popen([*command, str(rank)], env=environment, stdout=log, stderr=log) for rank in (0, 1)
            ]
        try:
            deadline = time.monotonic() + _TIMEOUT
            while None in (codes := [rank.poll() for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        if codes != [0, 0]:
            causes = sorted(folder.glob("failure-*"), key=lambda path: path.stat().st_mtime_ns)
            raise AssertionError(
                read_text(causes[0]) if causes else f"the ranks did not finish: {(folder / 'log').read_text()[-500:]}"
            )


def _run_rank() -> None:
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    try:
        store = (folder / "store").as_uri()
        dist.init_process_group("gloo", store, datetime.timedelta(seconds=_TIMEOUT), world_size=2, rank=rank)
        _compare(pickle.loads((folder / "trial").read_bytes()))
        dist.destroy_process_group()
    except Exception as error:
        text = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
        write_text(folder / f"failure-{rank}", f"on rank {rank}, {text}")
        raise


def _compare(trial: Trial) -> None:
    whole, split = trial.build(), copy.deepcopy(trial.base)
    expected = trial.outputs_and_gradients(whole)
    mp_split_model(split, 2)
    trial.add_to(split).eval()
    group, specs, state = split.transformer.parallel_group, shard_specs(split, 2), whole.state_dict()
    split.load_state_dict({key: specs[key].split(x, group.rank, 2) if key in specs else x for key, x in state.items()})
    actual = trial.outputs_and_gradients(split)
    for key, spec in specs.items():
        if (name := f"the gradient of {key}") in actual:
            actual[name] = spec.join(group.all_gather(actual[name]))
    trial.compare(actual, expected)
