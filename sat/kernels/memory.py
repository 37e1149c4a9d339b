"""Allocates large CPU tensors on Linux's huge pages, and returns freed memory to the system."""

import ctypes
import math
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import torch

from sat.kernels import cpu

_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_HUGE_PAGE = 2 << 20
_SPARE_ELEMENTS = 512


def empty_weight(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Like `torch.empty`, but asks Linux for huge pages, since page faults are most of the time that loading takes."""
    weight = torch.empty(shape, dtype=dtype, device=device)
    if weight.is_cpu and weight.nbytes >= _HUGE_PAGE and _LIBC and hasattr(mmap, "MADV_HUGEPAGE"):
        start = weight.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(weight.nbytes), mmap.MADV_HUGEPAGE)
    return weight


def zeros_like(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Like `torch.zeros_like`, but a large CPU tensor is allocated on huge pages."""
    if torch.compiler.is_compiling() or not cpu.are_ordinary_tensors(like):
        return torch.zeros_like(like, dtype=dtype)
    return empty_weight(like.shape, dtype, like.device).zero_()


def empty_result(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """Like `like.new_empty(shape)`, but on huge pages and with a little room to spare.

    glibc needs more than a tensor's size to align it. Without the spare room, the hole that a freed tensor leaves could
    not take the next one of the same size.
    """
    return empty_weight((math.prod(shape) + _SPARE_ELEMENTS,), like.dtype, like.device).resize_(shape)


def release_freed_memory(activation: torch.Tensor, layer: torch.nn.Module | None = None) -> None:
    """Return freed heap memory to the system, if a large CPU `activation` is being trained through a frozen `layer`.

    Temporaries leave holes between the saved activations, and glibc's heap keeps those: a third of a LoRA step's peak.
    Where the weights train, their gradients fill the holes, and would only have to fault the pages in again.
    """
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return
    if not (activation.is_cpu and activation.numel() >= 1 << 18 and hasattr(_LIBC, "malloc_trim")):
        return
    if layer is None or not all(parameter.requires_grad for parameter in layer.parameters()):
        _LIBC.malloc_trim(0)
