"""Chooses the matrix kernel behind every linear layer, and the memory that it reads."""

import ctypes
import mmap
import os
import sys
from typing import Any

import torch
import torch.nn.functional as F

from sat.errors import ConfigError

__all__ = ["linear"]

# Below this many weights, a special kernel's cost per call outweighs its gain.
_MIN_WEIGHTS = 1 << 18
_INT8_ROWS = 16
_CHOICE = os.environ.get("SAT_MATMUL", "auto").lower()
_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_HUGE_PAGE = 2 << 20
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def _choose() -> bool:
    if _CHOICE not in ("auto", "torch", "onednn"):
        raise ConfigError(f"SAT_MATMUL is {_CHOICE!r}. Set it to auto, torch or onednn.")
    available = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    if _CHOICE == "onednn" and not available:
        raise ConfigError("SAT_MATMUL is onednn, but this build of torch lacks that kernel. Unset it.")
    # torch's default, MKL, takes a slow path on AMD. A rule, unlike a timing probe, repeats from run to run.
    on_amd = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name", ""))
    return available and (_CHOICE == "onednn" or (_CHOICE == "auto" and on_amd))


USE_ONEDNN = _choose()


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear`, through oneDNN where that is faster and no gradient is being recorded."""
    if USE_ONEDNN and not torch.compiler.is_compiling() and _onednn_fits(x, weight, bias):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def has_int8_kernel(codes: torch.Tensor) -> bool:
    is_large = codes.numel() >= _MIN_WEIGHTS and codes.size(1) % 32 == 0
    is_offered = codes.device.type in ("cpu", "cuda") and hasattr(torch, "_weight_int8pack_mm")
    return codes.dtype is torch.int8 and is_large and is_offered and _CHOICE != "torch"


def int8_fits(x: torch.Tensor, codes: torch.Tensor) -> bool:
    """Whether `int8_linear` beats making floats of the weights: for a few rows against a large matrix."""
    return (
        not torch.is_grad_enabled()
        and x.dtype in (torch.float32, torch.bfloat16)
        and 0 < x.numel() <= _INT8_ROWS * codes.size(1)
        and has_int8_kernel(codes)
    )


def int8_linear(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """`x @ (codes * scales[:, None]).T`, with the input and the sums rounded to bf16, the kernel's fast type."""
    rows = x.reshape(-1, x.size(-1)).bfloat16().contiguous()
    if scales.dtype is torch.bfloat16:
        y = torch._weight_int8pack_mm(rows, codes, scales)
    else:
        y = torch._weight_int8pack_mm(rows, codes, rows.new_ones(len(codes))) * scales
    return y.to(x.dtype).view(*x.shape[:-1], -1)


def empty_weight(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, asking Linux for huge pages: faulting in small ones is most of the time that loading takes."""
    weight = torch.empty(shape, dtype=dtype, device=device)
    if weight.is_cpu and weight.nbytes >= _HUGE_PAGE and _LIBC and hasattr(mmap, "MADV_HUGEPAGE"):
        start = weight.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(weight.nbytes), mmap.MADV_HUGEPAGE)
    return weight


def release_freed_memory(activation: torch.Tensor, layer: torch.nn.Module | None = None) -> None:
    """In training through a frozen layer on large activations, hand freed pages back to the system.

    Temporaries leave holes between the saved activations, and glibc's heap keeps those: a third of a LoRA step's peak.
    Where the weights train, their gradients fill the holes, and would only have to fault the pages in again.
    """
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        is_large = activation.is_cpu and activation.numel() >= 1 << 18
        if (
            is_large
            and hasattr(_LIBC, "malloc_trim")
            and not (layer and all(p.requires_grad for p in layer.parameters()))
        ):
            _LIBC.malloc_trim(0)


def _onednn_fits(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    # The op has no autograd, autocast or transform rules, and reports a bad shape poorly.
    return (
        not torch.is_grad_enabled()
        and weight.numel() >= _MIN_WEIGHTS
        and all(
            t is None or (type(t) in _PLAIN_TYPES and t.is_cpu and t.dtype is torch.float32) for t in (x, weight, bias)
        )
        and x.dim() >= 2
        and x.numel() > 0
        and x.shape[-1] == weight.shape[-1]
        and weight.is_contiguous()
        and (bias is None or bias.is_contiguous())
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
        and not torch.jit.is_tracing()
    )
