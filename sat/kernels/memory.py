"""Asks the system for the pages behind large CPU tensors, and hands them back."""

import ctypes
import math
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import torch

from sat.kernels import machine

_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_HUGE_PAGE = 2 << 20
_SPARE = 512


def empty_weight(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, asking Linux for huge pages: faulting in small ones is most of the time that loading takes."""
    weight = torch.empty(shape, dtype=dtype, device=device)
    if weight.is_cpu and weight.nbytes >= _HUGE_PAGE and _LIBC and hasattr(mmap, "MADV_HUGEPAGE"):
        start = weight.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(weight.nbytes), mmap.MADV_HUGEPAGE)
    return weight


def zeros_like(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`torch.zeros_like`, on huge pages."""
    if torch.compiler.is_compiling() or not machine.are_plain(like):
        return torch.zeros_like(like, dtype=dtype)
    return empty_weight(like.shape, dtype, like.device).zero_()


def empty_result(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """`like.new_empty`, on huge pages and with a little room to spare.

    glibc needs more than a tensor's size to align it, so the hole that one leaves could not take another of that size.
    """
    return empty_weight((math.prod(shape) + _SPARE,), like.dtype, like.device).resize_(shape)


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
