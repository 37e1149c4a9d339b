"""Which kernels suit this CPU. Rules, unlike timing probes, choose alike in every run and on every rank."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from sat.errors import ConfigError

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Rules:
    #: False leaves everything to torch.
    enabled: bool = True
    #: The types and numbers of rows whose products go through oneDNN.
    onednn_rows: Mapping[torch.dtype, range] = field(default_factory=dict)
    onednn_gradients: bool = False
    #: The types and numbers of rows whose products are plain dot products. This comes before oneDNN.
    dotted_rows: Mapping[torch.dtype, range] = field(default_factory=dict)
    #: The half types that the CPU has no instructions for. Their products are several times faster in fp32.
    emulated: frozenset[torch.dtype] = frozenset()

    def takes_onednn(self, dtype: torch.dtype, rows: int) -> bool:
        return rows in self.onednn_rows.get(dtype, ())

    def takes_dots(self, dtype: torch.dtype, rows: int) -> bool:
        return rows in self.dotted_rows.get(dtype, ())


ANY_ROWS = range(1, 1 << 62)
#: From here on, making fp32 of a half-precision matrix costs less than it saves.
WIDENED_ROWS = 8


def cpu_capabilities() -> Mapping[str, Any]:
    """This CPU's name and instruction sets, as `torch.cpu.get_capabilities` gives them.

    An older torch lacks that call. There Linux tells us, and on other systems torch's default kernels run.
    """
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return {}
    return capabilities_from_cpuinfo(cpuinfo.read_text())


def capabilities_from_cpuinfo(text: str) -> dict[str, Any]:
    """The first processor in Linux's /proc/cpuinfo, under torch's names for what `rules_for` reads."""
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
    """`cpu` is what `cpu_capabilities` gives."""
    if choice not in ("auto", "torch", "onednn"):
        raise ConfigError(f"SAT_MATMUL is {choice!r}. Set it to auto, torch or onednn.")
    if choice == "onednn" and not has_onednn:
        raise ConfigError("SAT_MATMUL is onednn, but this build of torch lacks that kernel. Unset it.")
    if choice == "torch":
        return Rules(enabled=False)
    is_x86, is_amd = bool(cpu.get("avx2")), "AMD" in str(cpu.get("cpu_name"))
    has_avx512 = all(cpu.get(f"avx512_{part}") for part in ("bw", "vl", "dq"))
    halves = {torch.bfloat16: "bf16", torch.float16: "fp16"}
    emulated = frozenset(
        dtype for dtype, name in halves.items() if is_x86 and not (cpu.get(f"avx512_{name}") or cpu.get(f"amx_{name}"))
    )
    rows: dict[torch.dtype, range] = {}
    if has_onednn and (is_x86 or choice == "onednn"):
        # torch's default, MKL, takes a slow path on AMD. On Intel it loses only while it repacks for a few rows.
        rows[torch.float32] = ANY_ROWS if is_amd or choice == "onednn" else range(4, 129)
    if has_onednn and has_avx512 and torch.bfloat16 in emulated:
        rows[torch.bfloat16] = range(1, WIDENED_ROWS)
    dotted: dict[torch.dtype, range] = {}
    if is_amd and choice == "auto":  # both libraries read the weights at half the bandwidth there
        dotted[torch.float32] = range(1, 4)
        if cpu.get("avx512_bf16"):
            dotted[torch.bfloat16] = range(1, 3)
    # oneDNN's gradients need reordering, which pays only where MKL leaves half of each register unused.
    return Rules(True, rows, choice == "onednn" or (has_onednn and is_amd and has_avx512), dotted, emulated)


RULES = rules_for(
    cpu_capabilities(),
    os.environ.get("SAT_MATMUL", "auto").strip().lower() or "auto",
    torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise"),
)


def are_plain(*tensors: torch.Tensor | None) -> bool:
    """Whether these are dense CPU tensors, outside the transforms and tracers that our kernels have no rules for."""
    for x in tensors:
        if x is not None and not (type(x) in _PLAIN_TYPES and x.is_cpu and x.layout is torch.strided):
            return False
        if x is not None and torch._C._functorch.is_legacy_batchedtensor(x):
            return False
    return not (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_tracing_state()
    )


def describe() -> str:
    """The rules in force, in words."""
    parts = [
        f"{kernel} for {_name(dtype)}" + ("" if rows == ANY_ROWS else f" at {rows[0]} to {rows[-1]} rows")
        for kernel, table in (("dot products", RULES.dotted_rows), ("oneDNN", RULES.onednn_rows))
        for dtype, rows in table.items()
    ]
    parts += ["oneDNN for gradients"] * RULES.onednn_gradients
    parts += [f"{' and '.join(sorted(map(_name, RULES.emulated)))} summed by the fp32 kernel"] * bool(RULES.emulated)
    return "; ".join([*parts, "otherwise torch"]) if parts else "torch"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
