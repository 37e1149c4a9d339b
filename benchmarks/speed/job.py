"""What one fresh process is asked to do, and how several take turns."""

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

#: One side of a comparison. It yields before each timed run, and returns its figures.
Turns = Generator[None, None, Any]


@dataclass(frozen=True)
class Job:
    #: A function of `work.py`.
    kind: str
    side: str = "sat"
    model: str = "gpt2"
    device: str = "cpu"
    #: None leaves it to the library.
    dtype: str | None = "float32"
    batch: int = 1
    length: int = 32
    new_tokens: int = 64
    #: Timed runs, after one that is not.
    repeats: int = 5
    lora: bool = False
    compile: bool = False
    bits: int = 0
    #: For sat: a user's hook runs in every layer.
    hooked: bool = True
    #: For sat: the hidden size to give the model, whose weights are then random.
    width: int | None = None
    #: For sat: the folder of another checkout, to run in place of this one.
    checkout: str | None = None
    #: A file that the work reads.
    data: str | None = None

    def but(self, **changes: Any) -> "Job":
        return dataclasses.replace(self, **changes)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def run(self) -> Any:
        return in_turn({"alone": self.turns()})["alone"]

    def turns(self) -> Turns:
        """Start the process now, so that the sides load and compile side by side, and return its turns."""
        env = dict(ENV)
        if self.side != "sat" or self.kind == "train":  # huge pages, which `sat train` asks for itself
            env["THP_MEM_ALLOC_ENABLE"] = "1"
        command = [sys.executable, "-m", "benchmarks.speed.work", self.to_json()]
        errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=errors, text=True, env=os.environ | env)
        return self._follow(process, errors)

    def _follow(self, process, errors) -> Turns:
        with errors, process:
            for line in process.stdout:
                if line.strip() == WAITING:
                    yield
                    print(file=process.stdin, flush=True)
            if process.wait():
                errors.seek(0)
                raise SystemExit(f"{self} failed:\n{errors.read()}")
            return json.loads(line)


def in_turn(sides: dict[str, Turns]) -> dict[str, Any]:
    """Take one timed run from each side, round and round, since a shared machine's speed drifts within a minute.

    Nothing is timed before every side is ready.
    """
    results = {}
    while len(results) < len(sides):
        for name in [name for name in sides if name not in results]:
            try:
                next(sides[name])
            except StopIteration as end:
                results[name] = end.value
    return results
