"""`sat train`, with a fault on one rank in the third step. The arguments: the fault, its rank, and the command's."""

import os
import signal
import sys
import time
from pathlib import Path

import sat
from sat.cli import main
from sat.errors import DataError
from sat.mpu import failures
from sat.training import step_writer
from sat.training.engines.zero import ZeroEngine
from sat.training.tasks.language import LanguageTask

FAULT, RANK, *SETTINGS = sys.argv[1:]
RANK_PROCESS = os.getpid()


class Failing(LanguageTask):
    name, done = "failing", 0

    def reached(self, step):
        Failing.done = step

    def collate(self, samples, count):
        strike("data", error=DataError)
        if os.getpid() != RANK_PROCESS and FAULT == "kill-with-worker" and os.environ["RANK"] == RANK:
            self.made = getattr(self, "made", 0) + 1
            time.sleep(600 * (self.made > 3))  # a busy worker holds copies of its rank's sockets
        return super().collate(samples, count)

    def loss(self, model, batch):
        strike("step", "kill", "kill-with-worker", "linger", "stall")
        return super().loss(model, batch)


def strike(*faults, error=ValueError):
    if FAULT in faults and os.environ["RANK"] == RANK and Failing.done >= 2:
        Path("struck").touch()
        if FAULT.startswith("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600 * (FAULT == "stall"))
        raise error("the planted fault")


def striking(function, fault):
    return lambda *arguments: (Failing.done > 2 and strike(fault)) or function(*arguments)


step_writer.write_safetensors = striking(step_writer.write_safetensors, "save")
ZeroEngine.read = striking(ZeroEngine.read, "gather")
failures.PATIENCE_SECONDS = 3 if FAULT == "gather" else failures.PATIENCE_SECONDS

if FAULT != "linger":
    sys.exit(main(["train", *SETTINGS]))
try:
    sat.train(SETTINGS[0])
except ValueError:  # as in a debugger: the process stays, and its sockets with it
    while not Path("released").exists():
        time.sleep(0.1)
    raise
