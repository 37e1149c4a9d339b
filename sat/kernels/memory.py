"""Allocates large CPU tensors on Linux's huge pages, fills them, and returns freed memory to the system."""

import ctypes
import math
import mmap
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F

from sat.kernels import cpu

_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_HUGE_PAGE = 2 << 20
_SPARE_ELEMENTS = 512
#: A `WeightPool` takes address space in regions of this size, and leaves tensors below the other size to torch.
_REGION_BYTES, _MIN_POOLED_BYTES = 256 << 20, 64 << 10
#: How many rows of a matrix are transposed together. They stay in a core's cache.
_BAND = 64


class WeightPool:
    """Allocates a model's CPU weights side by side, so that even those smaller than a huge page lie on huge pages.

    Page faults are most of the time that loading takes, and this has 512 times fewer. Each tensor has a storage of its
    own, whose memory goes back to the system when it is freed.
    """

    def __init__(self) -> None:
        self._region: mmap.mmap | None = None
        self._used = 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Like `torch.empty`."""
        size = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or _LIBC is None or not _MIN_POOLED_BYTES <= size <= _REGION_BYTES // 4:
            return empty_weight(shape, dtype, device)
        if self._region is None or self._used + size > _REGION_BYTES:
            self._region, self._used = mmap.mmap(-1, _REGION_BYTES, mmap.MAP_PRIVATE), 0
            with suppress(OSError):  # Linux may be built without huge pages
                self._region.madvise(mmap.MADV_HUGEPAGE)
        start = self._used
        self._used += math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE
        pages = memoryview(self._region)[start : start + size]
        weakref.finalize(pages, self._region.madvise, mmap.MADV_DONTNEED, start, size).atexit = False
        return torch.frombuffer(pages, dtype=dtype).view(shape).detach()


def copy_into(target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Like `target.copy_(values)`, but about three times faster if `values` is a transposed matrix on the CPU."""
    is_transposed = values.dim() == 2 and values.stride(0) == 1 and values.numel() >= _BAND * _BAND
    if not (is_transposed and values.size(1) % _BAND == 0 and values.is_cpu and target.is_cpu):
        return target.copy_(values)
    if values.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return target.copy_(values)
    # `copy_` would move one number at a time. Shuffling a pixel's channels is a transpose, and that is vectorised.
    rows = len(values)
    pixels = values.T.contiguous().view(1, -1, 1, _BAND * rows).permute(0, 3, 1, 2)
    bands = F.channel_shuffle(pixels, _BAND).permute(0, 2, 3, 1).reshape(-1, rows, _BAND)
    target.unflatten(1, (-1, _BAND)).copy_(bands.transpose(0, 1))
    return target


def empty_weight(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Like `torch.empty`, but asks Linux for huge pages, which take far fewer page faults to fill."""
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

    Temporaries leave holes between the saved activations, and glibc's heap keeps those: a tenth of a LoRA step's peak.
    Where the weights train, their gradients fill the holes, and would only have to fault the pages in again.
    """
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return
    if not (activation.is_cpu and activation.numel() >= 1 << 18):
        return
    if layer is None or not all(parameter.requires_grad for parameter in layer.parameters()):
        trim_heap()


def trim_heap() -> None:
    """Return the free pages of glibc's heap to the system. With another allocator, do nothing."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
