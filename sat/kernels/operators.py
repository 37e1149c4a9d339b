"""sat's C kernels as torch operators, which is how compiled code calls them. Eager code calls them directly.

Those in `torch.ops.sat` are implemented in `csrc/operators.c`, so that a graph in C++ never returns to Python. For
tensors that its kernel does not take, each runs its twin in `torch.ops.sat_torch`, which computes the same in torch.
"""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from sat import torch_private
from sat.kernels import cpu, native
from sat.kernels.codes import CPU_SLICE, dequantize

#: The attention kernel takes heads whose size is a multiple of this.
_VECTOR = 16


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *scales_and_offsets: Tensor) -> Tensor | None:
    """Trace `F.linear` as sat's operator, or return None if the compiler's own matmul should do it.

    The weight is quantized codes if it comes with scales, and for 4 bits with offsets.
    """
    # Imported here because it takes a second, which the compiler has already spent.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    floats = [x, *(scales_and_offsets or [weight]), *([] if bias is None else [bias])]
    if not _may_trace(floats) or x.dim() == 0 or weight.dim() != 2:
        return None
    if x.size(-1) != weight.size(1) * (2 if len(scales_and_offsets) == 2 else 1):
        return None  # torch explains it
    # If the number of rows varies, the operator looks at it in each call, and one graph serves them all.
    max_rows = native.MAX_QUANTIZED_ROWS if scales_and_offsets else native.MAX_ROWS
    if statically_known_true(x.numel() > max_rows * x.size(-1)):
        return None
    y = torch.ops.sat.linear(x.contiguous(), weight, *scales_and_offsets)
    return y if bias is None else y + bias


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor | None:
    """Trace `native.attend` as sat's operator, or return None if the compiler's own attention should do it.

    Unlike that, it reads no key that `mask` hides, as it does the unused room in a compiled step's cache.
    """
    if mask is None or mask.dtype is not torch.bool or mask.dim() != 4 or not _may_trace([query, key, value]):
        return None
    has_whole_vectors = key.size(3) % _VECTOR == 0 and value.size(3) % _VECTOR == 0
    if not has_whole_vectors or mask.shape[1:] != (1, 1, key.size(2)) or query.size(0) != key.size(0):
        return None
    return torch.ops.sat.attend(query, key, value, mask, scale)


def _may_trace(floats: list[Tensor]) -> bool:
    """Whether the operators suit these tensors here. They have no gradient, and an export must run without sat."""
    if not (IS_REGISTERED and cpu.RULES.enabled) or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    if torch.compiler.is_exporting() or torch_private.is_transformed():
        return False
    dtype = floats[0].dtype
    are_plain = all(type(x) in cpu.PLAIN_TYPES and x.is_cpu and x.dtype == dtype for x in floats)
    return are_plain and dtype in (torch.float32, torch.bfloat16)


def _linear_in_torch(x: Tensor, weight: Tensor, scales: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
    if scales is None:
        return F.linear(x, weight).contiguous()
    parts, step = [], max(1, CPU_SLICE // max(1, x.size(-1)))
    for start in range(0, max(1, len(weight)), step):
        rows = slice(start, start + step)
        parts.append(F.linear(x, dequantize(weight[rows], scales[rows], None if offsets is None else offsets[rows])))
    return torch.cat(parts, -1)


def _empty_linear(x: Tensor, weight: Tensor, *_: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.size(0))


def _attend_in_torch(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True).contiguous()


def _empty_attend(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:-1], value.size(-1))


#: For each operator's schema, its computation in plain torch, and its result's shape for the compiler. No argument is
#: optional, since C cannot free the box that torch passes one in. The compiler adds a bias along with its other work.
_OPERATORS = {
    "linear(Tensor x, Tensor weight)": (_linear_in_torch, _empty_linear),
    "linear.int8(Tensor x, Tensor codes, Tensor scales)": (_linear_in_torch, _empty_linear),
    "linear.int4(Tensor x, Tensor codes, Tensor scales, Tensor offsets)": (_linear_in_torch, _empty_linear),
    "attend(Tensor query, Tensor key, Tensor value, Tensor mask, float scale)": (_attend_in_torch, _empty_attend),
}


def _define(namespace: str) -> torch.library.Library:
    library = torch.library.Library(namespace, "DEF")
    for schema, (in_torch, empty) in _OPERATORS.items():
        library.define(f"{schema} -> Tensor")
        name = schema.partition("(")[0]
        library.impl(name, in_torch, "CompositeExplicitAutograd")
        library.impl(name, empty, "Meta")
    return library


def _register_kernels() -> bool:
    if native.EXTENSION is None or not torch_private.AVAILABLE:
        return False
    handle = vars(ctypes.CDLL(torch_private.library_path()))["_handle"]
    return bool(native.EXTENSION.register_operators(handle, native.MAX_ROWS, native.MAX_QUANTIZED_ROWS))


#: The operators exist as long as these do.
_LIBRARIES = [_define("sat"), _define("sat_torch")]
#: Whether the C kernels implement the operators. That needs the extension, and torch 2.10 or later.
IS_REGISTERED = _register_kernels()
