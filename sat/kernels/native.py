"""sat's own CPU kernels, from the C in `csrc/`: matmuls, norms, rotary positions and attention for a few tokens.

They are for decoding, where a step must read every weight once and do little else. None of them has a gradient. Each
returns None for tensors that it does not take, and the caller then uses torch. So does an install without a compiler.
"""

import ctypes
import importlib
from typing import Any

import torch
from torch import Tensor

from sat.kernels import cpu
from sat.torch_private import dispatch_mode_count, is_plain_eager, library_path

#: For more rows, torch's matmul is faster.
MAX_ROWS = 32
#: For more rows, it is faster to dequantize a weight for a matmul of floats.
MAX_QUANTIZED_ROWS = 256
#: `MAX_ROWS` for experts, as the mean number of rows for each.
MAX_GROUP_ROWS = 16
#: For more elements, torch's operators normalise and rotate faster, since they use all the threads.
_MAX_ELEMENTS = 1 << 15
#: The same for a LayerNorm, which torch does in one operator.
_MAX_LAYER_NORM_ELEMENTS = 1 << 12


def _load() -> Any:
    """Return the extension, or None if it was not built or torch's threads are not OpenMP's."""
    try:
        extension = importlib.import_module("sat.kernels._native")
        # Looked up through torch, so that this is the OpenMP library whose threads torch's own operators keep awake.
        parallel = ctypes.CDLL(library_path()).GOMP_parallel
    except (ImportError, AttributeError):
        return None
    dtypes = (torch.float32, torch.bfloat16, torch.int8, torch.uint8, torch.int64)
    extension.start(Tensor, torch.nn.Parameter, dtypes, ctypes.cast(parallel, ctypes.c_void_p).value)
    return extension


EXTENSION = _load()


def is_usable() -> bool:
    """Whether the kernels may run now: not if torch has to record, cast or intercept operators, as it sees none."""
    if torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled() or EXTENSION is None or not cpu.RULES.enabled:
        return False
    return is_plain_eager() and not (torch.is_autocast_enabled("cpu") or dispatch_mode_count())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Return `F.linear(x, weight, bias)` for a contiguous weight in fp32 or bf16, with sums in fp32."""
    if not is_usable():
        return None
    return EXTENSION.linear(x.contiguous(), weight, None, None, bias, torch.get_num_threads())


def quantized_linear(
    x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor | None, bias: Tensor | None
) -> Tensor | None:
    """Return `F.linear` with a weight in 8 bits or, given `offsets`, in 4, as `QuantizedWeight` stores it.

    Each row of `x` is rounded to 16-bit integers with one scale, so that the products are exact integers.
    """
    if not is_usable() or not x.is_cpu or x.dim() == 0 or x.numel() > MAX_QUANTIZED_ROWS * x.shape[-1]:
        return None
    return EXTENSION.linear(x.contiguous(), codes, scales, offsets, bias, torch.get_num_threads())


def indexed_linear(
    x: Tensor, weight: Tensor, count: int, matrices: Tensor, scales: Tensor | None = None, offsets: Tensor | None = None
) -> Tensor | None:
    """Multiply row i of `x` [rows, inputs] by matrix `matrices[i]` of `weight` [count * outputs, inputs].

    Neighbouring rows that have the same matrix read it only once. With `scales`, the weight is quantized codes.
    """
    if not is_usable() or x.size(0) > MAX_GROUP_ROWS * count:
        return None
    return EXTENSION.indexed_linear(x, weight, scales, offsets, count, matrices, torch.get_num_threads())


def rms_norm(x: Tensor, gain: Tensor, eps: float, offset: float = 0.0, rounds_twice: bool = False) -> Tensor | None:
    """Return `F.rms_norm(x) * (gain + offset)`, computed in fp32. `rounds_twice` rounds the first factor to bf16."""
    if not is_usable() or not x.is_cpu or x.numel() > _MAX_ELEMENTS or eps is None:  # torch has a default
        return None
    return EXTENSION.norm(x.contiguous(), gain, None, eps, offset, False, rounds_twice)


def layer_norm(x: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float) -> Tensor | None:
    """Return `F.layer_norm` over the last dimension."""
    if not is_usable() or not x.is_cpu or x.numel() > _MAX_LAYER_NORM_ELEMENTS:
        return None
    return EXTENSION.norm(x.contiguous(), gain, bias, eps, 0.0, True, False)


def rotate(
    query: Tensor, key: Tensor, positions: Tensor, frequencies: Tensor, gain: float, interleaved: bool
) -> tuple[Tensor, Tensor] | None:
    """Rotate `query` and `key` [batch, heads, length, size] by `positions` [batch or 1, length] times `frequencies`."""
    if not query.is_cpu or not is_usable() or query.numel() > _MAX_ELEMENTS:
        return None
    return EXTENSION.rotate(query, key, positions.contiguous(), frequencies, gain, interleaved)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor | None:
    """Return SDPA for one query in each head, under no mask or one of bools [batch or 1, 1, 1, keys]."""
    if not query.is_cpu or not is_usable() or (mask is not None and mask.dtype is not torch.bool):
        return None
    seen = None if mask is None else mask.view(torch.uint8)
    return EXTENSION.attend(query, key, value, seen, scale, torch.get_num_threads())


def store_position(keys: Tensor, values: Tensor, key: Tensor, value: Tensor, at: int) -> bool:
    """Copy the `key` and `value` of one position into a cache's buffers [batch, heads, room, size], or return False."""
    if not key.is_cpu or not is_usable():
        return False
    return bool(EXTENSION.copy_heads(keys, key, at) and EXTENSION.copy_heads(values, value, at))


def describe() -> str:
    """Say in a few words whether the kernels are there, for `model.explain()`."""
    if EXTENSION is None:
        return "no C kernel (it needs a compiler when sat is installed, and a torch with OpenMP)"
    return f"sat's C kernel ({EXTENSION.instruction_sets()[0]}) up to {MAX_ROWS} rows without gradients"
