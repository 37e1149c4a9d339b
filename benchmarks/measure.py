"""Shared by the benchmarks: fresh processes, their time and memory, and a description of the machine."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import psutil


@dataclass
class Run:
    seconds: float
    #: Peak bytes that are not backed by a file.
    private: int
    resident: int
    output: str

    @property
    def result(self) -> Any:
        return json.loads(self.output.splitlines()[-1])


def run_python(*arguments: object, watch_memory: bool = False) -> Run:
    """Run a fresh interpreter. Watching memory takes a little of the CPU, so timed runs leave it off."""
    private = resident = 0
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=out, stderr=errors)
        while watch_memory and process.poll() is None:
            try:
                memory = process.memory_info()
            except psutil.NoSuchProcess:
                break
            private, resident = max(private, memory.rss - getattr(memory, "shared", 0)), max(resident, memory.rss)
            time.sleep(0.002)
        status, seconds = process.wait(), time.perf_counter() - start
        out.seek(0)
        errors.seek(0)
        if status:
            raise subprocess.SubprocessError(errors.read())
        return Run(seconds, private, resident, out.read())


def spread(values: list[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def machine(*packages: str) -> str:
    import torch

    cpu = f"{torch.cpu.get_capabilities().get('cpu_name')} ({torch.backends.cpu.get_cpu_capability()})"
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", *packages))
    return f"{cpu}, {torch.get_num_threads()} threads; {versions}"
