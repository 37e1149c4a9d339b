"""What one fresh process is asked to do."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.measure import Run, run_python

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
    repeats: int = 2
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

    def run(self, **options: Any) -> Run:
        env = {"PYTHONPATH": str(Path(__file__).parents[2])}
        if self.side == "sat" and not self.tuned:
            env["SAT_MATMUL"] = "torch"
        elif self.side != "sat" and self.tuned:
            env["THP_MEM_ALLOC_ENABLE"] = "1"
        return run_python("-m", "benchmarks.speed.work", json.dumps(dataclasses.asdict(self)), env=env, **options)
