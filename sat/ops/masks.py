"""Attention masks as hooks see them, and the functions that change one without writing it out.

A hook's mask is a tensor in which 1 attends and 0 blocks. Unless the caller gave a tensor of their own, it is a
`LazyTensor` that carries its description. Compiled code has plain tensors instead, so there the description travels
beside the mask, in the keyword `known_masks`.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.errors import InputError
from sat.ops.biases import DescribedBias, described_bias, is_short, lazy_bias
from sat.ops.lazy import LazyTensor, can_defer, can_read, description_of, edit_count
from sat.ops.mask_spec import DescribedMask, MaskSpec, kernel_form, simplified, with_layout


class Omitted(enum.Enum):
    """The default of `attention_mask`, because None has a meaning of its own."""

    OMITTED = enum.auto()

    def __repr__(self) -> str:
        return "<omitted>"


OMITTED = Omitted.OMITTED


class KnownMask:
    """An entry of `known_masks`: the tensor that hooks get, with what was worked out about it once for the pass."""

    def __init__(self, tensor: Tensor, description: DescribedMask | None) -> None:
        self._edits = 0
        if not (isinstance(tensor, LazyTensor) or torch.compiler.is_compiling()):
            if tensor.is_inference():
                with torch.inference_mode(False):  # inference tensors do not count their edits
                    tensor = tensor.clone()
            self._edits = edit_count(tensor)
        self.tensor, self.description = tensor, description
        self.kernel_form = kernel_form(tensor) if description is None else None

    def describes(self, mask: object) -> bool:
        """Whether a hook passed this very tensor on, unedited."""
        if mask is not self.tensor:
            return False
        if isinstance(mask, LazyTensor):
            return mask.description.is_current
        return torch.compiler.is_compiling() or edit_count(self.tensor) == self._edits


def described_mask(mask: object, known_masks: Sequence[KnownMask] = ()) -> DescribedMask | None:
    """The description of a mask, if it has one and has not been edited."""
    if isinstance(mask, LazyTensor):
        description = description_of(mask)
        return description if isinstance(description, DescribedMask) else None
    for known in known_masks:
        if known.describes(mask):
            return known.description
    return None


def with_window(mask: Tensor, window: int, queries: int, keys: int) -> Tensor:
    """The mask, with each query seeing no further back than `window` keys, its own among them.

    `keys` counts the cached keys too, as `kw_args["key_positions"].size(1)` does.
    """
    if window < 1:
        raise InputError(f"The window is {window}, but must hold at least the query's own key.")
    known = described_mask(mask)
    if known is not None and (known.queries, known.keys) == (queries, keys):
        narrowest = min(window, known.spec.window or window)
        return _derived(known, ("window", window), keys, lambda spec: replace(spec, window=narrowest))
    if keys <= window:
        return mask
    return mask * mask.new_ones(queries, keys).triu_(keys - queries - window + 1)


def window_of(mask: Tensor | None, kw_args: Mapping[str, Any]) -> int | None:
    """The window that `with_window` gave a mask, even if the text is still shorter.

    None if there is no window, if a hook has changed the mask in another way, and in compiled code.
    """
    known = described_mask(mask, kw_args.get("known_masks", ()))
    return None if known is None or known.spec.prefix else known.spec.window


def with_prefix(mask: Tensor, bias: Tensor | None, count: int, keys: int) -> tuple[Tensor, Tensor | None]:
    """The mask and `log_attention_weights` for `count` more keys after the `keys` there are. All queries see those."""
    known = described_mask(mask)
    if known is not None and known.keys + known.spec.prefix == keys:
        mask = _derived(known, ("prefix", count), known.keys, lambda spec: replace(spec, prefix=spec.prefix + count))
    else:
        mask = F.pad(mask.expand(*mask.shape[:-1], keys), (0, count), value=1)
    if (lazy := described_bias(bias)) is not None:
        bias = DescribedBias(lazy.function, lazy.tensors, lazy.queries, lazy.keys, lazy.prefix + count).tensor()
    elif bias is not None:
        bias = F.pad(bias.expand(*bias.shape[:-1], keys), (0, count))
    return mask, bias


def last_keys(x: Any, count: int) -> Any:
    """A mask, a bias or `key_positions`, cut to its last `count` keys. A lazy one stays lazy, and None stays None."""
    mask = described_mask(x)
    if mask is not None and not mask.spec.prefix and count >= mask.queries:
        if count >= mask.keys:
            return x
        return _derived(mask, ("last", count), count, lambda spec: _last_of_spec(spec, count))
    if x is None or x.dim() == 0 or x.size(-1) <= count:
        return x
    bias = described_bias(x)
    if bias is None or bias.prefix:
        return x[..., -count:]
    function, dropped = bias.function, bias.keys - count

    def block(queries: slice, keys: slice, *tensors: Tensor) -> Tensor:
        return function(queries, slice(keys.start + dropped, keys.stop + dropped), *tensors)

    return lazy_bias(block, bias.queries, count, *bias.tensors)


def _last_of_spec(spec: MaskSpec, count: int) -> MaskSpec:
    real, documents = (None if x is None else x[:, -count:] for x in (spec.real, spec.documents))
    return replace(spec, real=real, documents=documents, layout=None)


def _derived(mask: DescribedMask, name: tuple[str, int], keys: int, change: Callable[[MaskSpec], MaskSpec]) -> Tensor:
    """A lazy mask with a changed spec. The layers of a pass share it, unless one of them edits it."""
    found = mask.derived.get(name)
    if found is None or not found.description.is_current:
        found = LazyTensor(DescribedMask(change(mask.spec), mask.queries, keys, mask.dtype, mask.device))
        mask.derived[name] = found
    return found


def needs_layout(spec: MaskSpec, queries: int, keys: int) -> bool:
    """Whether to look where the padding and the documents lie. For a few cached tokens it is not worth the wait."""
    if spec.layout is not None or queries == 1 or (queries < keys and is_short(queries, keys)):
        return False
    marks = [x for x in (spec.real, spec.documents) if x is not None]
    return len(marks) > 0 and all(map(can_read, marks))


def mask_from(spec: MaskSpec, queries: int, keys: int, dtype: torch.dtype, device: torch.device) -> KnownMask:
    """The mask that `spec` describes. This waits for the device at most once."""
    spec = simplified(with_layout(spec) if needs_layout(spec, queries, keys) else spec).to(device)
    description = DescribedMask(spec, queries, keys, dtype, device)
    return KnownMask(LazyTensor(description) if can_defer() else description.build(), description)


def mask_from_tensor(mask: Tensor, queries: int, keys: int) -> KnownMask:
    """A caller's own tensor. If it is full or causal, the kernel is told so and need not read it."""
    if not can_read(mask):
        return KnownMask(mask, None)
    is_full = mask.all()
    if mask.shape[-2:] == (queries, keys):
        is_causal = (mask == mask.new_ones(queries, keys).tril_(keys - queries)).all()
    else:
        is_causal = torch.zeros_like(is_full)
    full, causal = torch.stack([is_full, is_causal]).tolist()
    if not (full or causal) or mask.size(-1) not in (1, keys) or mask.size(-2) not in (1, queries):
        return KnownMask(mask, None)
    return KnownMask(mask, DescribedMask(MaskSpec(causal=not full), queries, keys, mask.dtype, mask.device))
