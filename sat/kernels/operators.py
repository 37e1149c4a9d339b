"""sat's C kernels as torch operators, which is how compiled code calls them. Eager code calls them directly.

`torch.ops.sat.linear` is implemented in `csrc/operators.c`, so that a graph in C++ never returns to Python. For
tensors that the kernel does not take, it runs `torch.ops.sat_torch.linear`, which computes the same in plain torch.
"""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from sat import torch_private
from sat.kernels import cpu, native
from sat.kernels.codes import CPU_SLICE, dequantize

# No argument is optional, since C cannot free the box that torch passes one in. The compiler fuses a bias elsewhere.
_LINEAR_SCHEMAS = (
    "linear(Tensor x, Tensor weight) -> Tensor",
    "linear.int8(Tensor x, Tensor codes, Tensor scales) -> Tensor",
    "linear.int4(Tensor x, Tensor codes, Tensor scales, Tensor offsets) -> Tensor",
)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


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


def _may_trace(floats: list[Tensor]) -> bool:
    """Whether the operators suit these tensors here. They have no gradient, and an export must run without sat."""
    if not (IS_REGISTERED and cpu.RULES.enabled) or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    if torch.compiler.is_exporting() or torch_private.is_transformed():
        return False
    dtype = floats[0].dtype
    are_plain = all(type(x) in _PLAIN_TYPES and x.is_cpu and x.dtype == dtype for x in floats)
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


def _define(namespace: str) -> torch.library.Library:
    library = torch.library.Library(namespace, "DEF")
    for schema in _LINEAR_SCHEMAS:
        library.define(schema)
        name = schema.partition("(")[0]
        library.impl(name, _linear_in_torch, "CompositeExplicitAutograd")
        library.impl(name, _empty_linear, "Meta")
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
