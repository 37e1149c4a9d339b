"""What one fresh process is asked to do."""

import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

#: Lets a child find this package, wherever the command was started.
ENV = {"PYTHONPATH": str(Path(__file__).parents[2])}
WAITING = "waiting for my turn"
PROMPT = "The history of natural language processing generally started in the 1950s, although earlier work exists."


@dataclass(frozen=True)
class Job:
    #: A function of `work.py`.
    kind: str
    side: str = "sat"
    model: str = "gpt2"
    device: str = "cpu"
    dtype: str = "float32"
    batch: int = 1
    length: int = 32
    new_tokens: int = 64
    #: Timed runs, after one that is not.
    repeats: int = 3
    lora: bool = False
    dropout: bool = False
    compile: bool = False
    bits: int = 0
    draft: str | None = None
    #: For sat: a user's wrapper runs in every layer.
    hooked: bool = True
    #: For sat: its own choice of kernels. For a peer: torch's GELU in place of the one in Python, and huge pages.
    tuned: bool = True
    #: A file that the work reads.
    data: str | None = None

    def but(self, **changes: Any) -> "Job":
        return dataclasses.replace(self, **changes)

    def run(self) -> Any:
        return in_turn({"alone": self.turns()})["alone"]

    def turns(self) -> Generator[None, None, Any]:
        """Runs the process, which waits before each timed run until this is resumed. Returns its figures."""
        env = dict(ENV)
        if self.side == "sat" and not self.tuned:
            env["SAT_MATMUL"] = "torch"
        if self.kind == "train" if self.side == "sat" else self.tuned:  # `sat train` asks for them itself
            env["THP_MEM_ALLOC_ENABLE"] = "1"
        command = [sys.executable, "-m", "benchmarks.speed.work", json.dumps(dataclasses.asdict(self))]
        with (
            tempfile.TemporaryFile("w+") as errors,
            Popen(command, stdin=PIPE, stdout=PIPE, stderr=errors, text=True, env=os.environ | env) as process,
        ):
            for line in process.stdout:
                if line.strip() == WAITING:
                    yield
                    print(file=process.stdin, flush=True)
            if process.wait():
                errors.seek(0)
                raise SystemExit(f"{self} failed:\n{errors.read()}")
            return json.loads(line)


def in_turn(sides: dict[str, Generator[None, None, Any]]) -> dict[str, Any]:
    """One timed run from each side, round and round, since a shared machine's speed drifts within a minute."""
    results = {}
    while len(results) < len(sides):
        for name in [name for name in sides if name not in results]:
            try:
                next(sides[name])
            except StopIteration as end:
                results[name] = end.value
    return results
