"""Widens the FP8 and MXFP4 weights of Hugging Face files to ordinary floats, lazily, as they are read.

A widened tensor reads only the codes and scales of the part that is asked for, so a tensor-parallel rank or
`sat-split-mp` holds no more than it does for a bf16 file. Activations are never quantised.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from sat.checkpoint.lazy_tensor import Box, LazyTensor, TensorSource
from sat.errors import CheckpointError

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_HALF = (torch.bfloat16, torch.float16)
#: The options that only say how the file was made, or what its tensors show anyway.
_NOTES = {
    *("quant_method", "modules_to_not_convert", "modules_to_convert", "ignored_layers", "ignore", "dequantize"),
    *("activation_scheme", "weight_per_tensor", "act_per_tensor", "global_compression_ratio", "version"),
}
#: For each `quant_method`, the other options that it may set, with their allowed values. None allows any.
_OPTIONS: dict[str, dict[str, tuple[Any, ...] | None]] = {
    "fp8": {
        "fmt": ("e4m3", "e5m2"),
        "scale_fmt": ("float", "ue8m0"),
        "expert_dtype": ("fp8",),
        "weight_block_size": None,
    },
    "compressed-tensors": {
        "format": ("float-quantized", "naive-quantized"),
        "quantization_status": ("compressed", "frozen"),
        "config_groups": None,
    },
    "mxfp4": {},
}
#: The scales of activations, which are not needed since those stay in floating point.
_ACTIVATION_SCALES = (".input_scale", ".activation_scale")
#: The number of values that share a scale in MXFP4.
_GROUP = 32


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint's weights are quantised, as far as reading them needs to know."""

    method: str
    #: The rows and columns that share a scale in FP8. Without it, a row or a whole tensor does.
    block: tuple[int, int] | None = None

    @classmethod
    def from_config(cls, option: Any, place: str) -> "Quantization":
        """Read a `quantization_config`, or refuse it by the name of the option that sat lacks."""
        if not isinstance(option, dict) or "quant_method" not in option:
            _refuse(place, "", option)
        method = option["quant_method"]
        if not isinstance(method, str) or method not in _OPTIONS:
            _refuse(place, ".quant_method", method)
        for key, value in option.items():
            allowed = _OPTIONS[method].get(key, ())
            if value and key not in _NOTES and allowed is not None and value not in allowed:
                _refuse(place, f".{key}", value)
        if method == "compressed-tensors":
            return cls(method, _block_of_groups(option.get("config_groups"), place))
        return cls(method, _checked_block(option.get("weight_block_size"), ".weight_block_size", place))

    def widened(self, tensors: TensorSource, dtype: torch.dtype | None) -> dict[str, LazyTensor]:
        """Return the state dict with each quantised weight and its scales replaced by one tensor of `dtype`.

        None stands for the type of the weights that are not quantised. Those in half precision take `dtype` too, so
        that a name map can still join them with quantised ones.
        """
        dtype = dtype or _plain_dtype(tensors)
        result = {name: t.cast(dtype) if t.dtype in _HALF and t.dtype != dtype else t for name, t in tensors.items()}
        for name, tensor in tensors.items():
            try:
                if self.method == "mxfp4" and name.endswith("_blocks"):
                    weight = name.removesuffix("_blocks")
                    scales = _take(result, tensors, f"{weight}_scales")
                    result[weight] = _from_mxfp4(result.pop(name), scales).cast(dtype)
                elif tensor.dtype in _FP8:
                    scales = _take(result, tensors, f"{name}_scale_inv", f"{name}_scale")
                    result[name] = _from_fp8(tensor, scales, self.block).cast(dtype)
            except ValueError as error:
                raise CheckpointError(f"Cannot read {name} {list(tensor.shape)}: {error}.") from None
        return {name: tensor for name, tensor in result.items() if not name.endswith(_ACTIVATION_SCALES)}


def refuse_scales(tensors: TensorSource) -> None:
    """Raise if a checkpoint that does not say how it is quantised has FP8 weights with scales."""
    for name, tensor in tensors.items():
        for scales in (f"{name}_scale_inv", f"{name}_scale") if tensor.dtype in _FP8 else ():
            if scales in tensors:
                raise CheckpointError(
                    f"It has {scales}, but its config has no quantization_config. Restore that option."
                )


def _refuse(place: str, key: str, value: Any) -> NoReturn:
    raise CheckpointError(
        f"{place} sets quantization_config{key}={value!r:.200}, which sat does not implement. It reads FP8 and MXFP4 "
        "weights. Load the model's unquantised files, and add a QuantizeMixin to make it small."
    )


def _checked_block(block: Any, key: str, place: str) -> tuple[int, int] | None:
    if block is None:
        return None
    if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
        _refuse(place, key, block)
    return block[0], block[1]


def _block_of_groups(groups: Any, place: str) -> tuple[int, int] | None:
    """Check that all of compressed-tensors' `config_groups` are FP8, and return their block size if they have one."""
    if not (isinstance(groups, dict) and all(isinstance(group, dict) for group in groups.values())):
        _refuse(place, ".config_groups", groups)
    allowed: dict[str, tuple[Any, ...]] = {
        "type": ("float",),
        "num_bits": (8,),
        "symmetric": (True, None),
        "strategy": ("tensor", "channel", "block"),
    }
    blocks = set()
    for name, group in groups.items():
        path, weights = f".config_groups.{name}.weights", group.get("weights")
        if not isinstance(weights, dict):
            _refuse(place, path, weights)
        for key, values in allowed.items():
            if weights.get(key) not in values:
                _refuse(place, f"{path}.{key}", weights.get(key))
        blocks.add(_checked_block(weights.get("block_structure"), f"{path}.block_structure", place))
    if len(blocks) > 1:
        _refuse(place, ".config_groups", groups)
    return next(iter(blocks), None)


def _plain_dtype(tensors: TensorSource) -> torch.dtype:
    """Return the type of the largest tensor that is not quantised, which is usually the word embedding."""
    plain = [tensor for tensor in tensors.values() if tensor.dtype in (*_HALF, torch.float32)]
    return max(plain, key=lambda tensor: tensor.numel).dtype if plain else torch.bfloat16


def _take(result: dict[str, LazyTensor], stored: Mapping[str, LazyTensor], *names: str) -> LazyTensor:
    """Remove from `result` the first of `names` that it has, and return that tensor as it is stored."""
    for name in names:
        if result.pop(name, None) is not None:
            return stored[name]
    raise ValueError(f"it is quantised, but the files lack its scales, {' or '.join(names)}")


def _as_factors(scales: torch.Tensor) -> torch.Tensor:
    """Convert stored scales to fp32. A scale of one byte (E8M0) is an exponent of two, with a bias of 127."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype is torch.uint8 else scales).float()


def _from_fp8(codes: LazyTensor, scales: LazyTensor, block: tuple[int, int] | None) -> LazyTensor:
    """Multiply each block of the last two dimensions by its scale. The blocks at the far edges may be partial."""
    if len(codes.shape) < 2:
        raise ValueError("only matrices can be in FP8")
    *stack, rows, columns = codes.shape
    if block is None:
        block = (rows, columns) if scales.numel == math.prod(stack) else (1, columns)
    sizes = (*[1] * len(stack), *block)
    grid = tuple(math.ceil(length / size) for length, size in zip(codes.shape, sizes, strict=True))
    if [length for length in scales.shape if length != 1] != [length for length in grid if length != 1]:
        raise ValueError(f"with blocks of {list(block)}, its scales should be {list(grid)}, not {list(scales.shape)}")

    def fetch(box: Box) -> torch.Tensor:
        factors = scales.read().reshape(grid)[box[:-2]]
        factors = _as_factors(factors)
        for dim in (-2, -1):  # look up the scale of each row, and then of each column
            indices = torch.arange(box[dim].start, box[dim].stop, device="cpu") // sizes[dim]
            if grid[dim] > 1:
                factors = factors.index_select(dim, indices)
        return codes.fetch(box).float().mul_(factors)

    return LazyTensor(codes.shape, torch.float32, fetch)


def _from_mxfp4(blocks: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """Unpack `blocks` [experts, outputs, groups, 16] to [experts, inputs, outputs], as a bf16 file has the weight.

    Each byte holds two inputs, the first in its low half. Each group of 32 inputs has a power of two as its scale.
    """
    if len(blocks.shape) != 4 or blocks.shape[-1] != _GROUP // 2 or blocks.dtype is not torch.uint8:
        raise ValueError("MXFP4 blocks should be bytes of the shape [experts, outputs, groups, 16]")
    if scales.shape != blocks.shape[:-1] or scales.dtype.itemsize != 1:
        raise ValueError(f"its scales should be bytes of the shape {list(blocks.shape[:-1])}")
    experts, outputs, groups = scales.shape

    def fetch(box: Box) -> torch.Tensor:
        chosen, inputs, rows = box
        first = inputs.start // _GROUP
        stored = (chosen, rows, slice(first, math.ceil(inputs.stop / _GROUP)))
        packed = blocks.fetch((*stored, slice(0, _GROUP // 2)))
        values = torch.nn.functional.embedding(packed.int(), _byte_values()).flatten(-2)
        values = values.mul_(_as_factors(scales.fetch(stored))[..., None]).flatten(-2)
        return values[..., inputs.start - first * _GROUP : inputs.stop - first * _GROUP].mT

    return LazyTensor((experts, groups * _GROUP, outputs), torch.float32, fetch)


def _byte_values() -> torch.Tensor:
    """Return the two numbers that each byte stands for, as [256, 2]. The top bit of each half is its sign."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device="cpu")
    values = torch.cat([magnitudes, -magnitudes])
    return torch.cartesian_prod(values, values).flip(1)
