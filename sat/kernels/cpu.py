"""Decides which matmul kernels to use on this CPU, from its vendor and instruction sets.

These are fixed rules and not timing probes, so that every run and every rank chooses alike and rounds alike.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sat.errors import ConfigError
from sat.torch_private import HAS_ONEDNN, is_batched_gradient, is_plain_eager

#: sat's kernels take no other class of tensor, which may hold its values elsewhere. One that does not may add itself.
PLAIN_TYPES: list[type[torch.Tensor]] = [torch.Tensor, torch.nn.Parameter]


@dataclass(frozen=True)
class Rules:
    """Which kernel computes a linear layer, by its dtype and the number of rows in its input."""

    #: False leaves everything to torch.
    enabled: bool = True
    #: The numbers of rows whose fp32 matmuls go through oneDNN.
    onednn_rows: range = range(0)
    #: Whether the fp32 matmuls of the backward pass go through oneDNN too.
    onednn_gradients: bool = False
    #: The half-precision dtypes that the CPU has no instructions for. Their matmuls are several times faster in fp32.
    emulated: frozenset[torch.dtype] = frozenset()
    #: Whether bf16 attention trains faster in blocks of bf16 matmuls than by torch's fused kernel.
    bf16_blocks: bool = False

    def uses_onednn(self, dtype: torch.dtype, rows: int) -> bool:
        return dtype is torch.float32 and rows in self.onednn_rows


ANY_ROWS = range(1, 1 << 62)
#: From this many rows on, upcasting a weight of an emulated dtype to fp32 costs less time than it saves.
MIN_UPCAST_ROWS = 8


def cpu_capabilities() -> Mapping[str, Any]:
    """Return this CPU's name and instruction sets, as `torch.cpu.get_capabilities` gives them.

    An older torch lacks that function. Then Linux's /proc/cpuinfo is read, and other systems get torch's own kernels.
    """
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return {}
    return capabilities_from_cpuinfo(cpuinfo.read_text())


def capabilities_from_cpuinfo(text: str) -> dict[str, Any]:
    """Parse the first processor of Linux's /proc/cpuinfo into the capabilities that `rules_for` reads."""
    fields = {}
    for line in text.partition("\n\n")[0].splitlines():
        name, _, value = line.partition(":")
        fields[name.strip()] = value.strip()
    flags = fields.get("flags", "").split()
    capabilities: dict[str, Any] = {"cpu_name": fields.get("model name", "")}
    for name in ("avx2", "avx512_bf16", "avx512_fp16", "amx_bf16", "amx_fp16"):
        capabilities[name] = name in flags
    for part in ("bw", "vl", "dq"):
        capabilities[f"avx512_{part}"] = f"avx512{part}" in flags
    return capabilities


def rules_for(cpu: Mapping[str, Any], choice: str, has_onednn: bool) -> Rules:
    """Return the rules for a CPU with the `cpu_capabilities` in `cpu`. `choice` is the value of SAT_MATMUL."""
    if choice not in ("auto", "torch", "onednn"):
        raise ConfigError(f"SAT_MATMUL is {choice!r}. Set it to auto, torch or onednn.")
    if choice == "onednn" and not has_onednn:
        raise ConfigError("SAT_MATMUL is onednn, but this build of torch lacks that kernel. Unset it.")
    if choice == "torch":
        return Rules(enabled=False)
    is_x86, is_amd = bool(cpu.get("avx2")), "AMD" in str(cpu.get("cpu_name"))
    has_avx512 = all(cpu.get(f"avx512_{part}") for part in ("bw", "vl", "dq"))
    emulated = set()
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16")):
        if is_x86 and not (cpu.get(f"avx512_{name}") or cpu.get(f"amx_{name}")):
            emulated.add(dtype)
    onednn_rows = range(0)
    if has_onednn and (is_x86 or choice == "onednn"):
        # torch's default, MKL, takes a slow path on AMD. On Intel it loses only while it repacks for a few rows.
        onednn_rows = ANY_ROWS if is_amd or choice == "onednn" else range(4, 129)
    # oneDNN's gradients need reordering, which pays only where MKL leaves half of each register unused.
    onednn_gradients = choice == "onednn" or (has_onednn and is_amd and has_avx512)
    bf16_blocks = has_onednn and is_amd and torch.bfloat16 not in emulated  # the fused kernel uses MKL
    return Rules(True, onednn_rows, onednn_gradients, frozenset(emulated), bf16_blocks)


RULES = rules_for(
    cpu_capabilities(),
    os.environ.get("SAT_MATMUL", "auto").strip().lower() or "auto",
    HAS_ONEDNN,
)


def are_ordinary_tensors(*tensors: torch.Tensor | None) -> bool:
    """Whether these are dense CPU tensors outside `torch.func`, forward AD and tracing, as the special kernels need."""
    for x in tensors:
        if x is not None and not (type(x) in PLAIN_TYPES and x.is_cpu and x.layout is torch.strided):
            return False
        if x is not None and is_batched_gradient(x):
            return False
    return is_plain_eager()


def describe() -> str:
    """Describe the rules in force in one line, for `model.explain()`."""
    parts = []
    if rows := RULES.onednn_rows:
        limits = "" if rows == ANY_ROWS else f" at {rows[0]} to {rows[-1]} rows"
        parts.append(f"oneDNN for float32{limits}")
    if RULES.onednn_gradients:
        parts.append("oneDNN for gradients")
    if RULES.emulated:
        parts.append(f"{' and '.join(sorted(map(_name, RULES.emulated)))} summed by the fp32 kernel")
    return "; ".join([*parts, "otherwise torch"]) if parts else "torch"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
