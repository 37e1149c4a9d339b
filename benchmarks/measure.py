"""Shared by the benchmarks: fresh processes, their time and memory, and a description of the machine."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil


@dataclass
class Run:
    seconds: float
    #: Peak bytes that are not backed by a file.
    private: int
    resident: int
    output: str
    errors: str

    @property
    def result(self) -> Any:
        return json.loads(self.output.splitlines()[-1])


def run_python(*arguments: object, python: str = sys.executable, **options: Any) -> Run:
    """Run a fresh interpreter."""
    return run_program(python, *arguments, **options)


def run_program(*command: object, watch_memory: bool = False, env: dict[str, str] | None = None) -> Run:
    """Watching memory takes a little of the CPU, so timed runs leave it off."""
    private = resident = 0
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = psutil.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=out, stderr=errors, env=os.environ | (env or {})
        )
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
        return Run(seconds, private, resident, out.read(), errors.read())


def peak_bytes(device: str = "cpu") -> int:
    """This process's peak: resident memory with mapped pages, or the tensors on an accelerator."""
    import torch

    if device != "cpu":
        return torch.get_device_module(device).max_memory_allocated()
    if sys.platform == "linux":  # getrusage would count the parent's peak too
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def spread(values: list[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def machine(*packages: str) -> str:
    import torch

    from sat.kernels.cpu import cpu_capabilities

    cpu = f"{cpu_capabilities().get('cpu_name')} ({torch.backends.cpu.get_cpu_capability()})"
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", *packages))
    return f"{cpu}, {torch.get_num_threads()} threads; {versions}"
