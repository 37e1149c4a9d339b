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

from sat.errors import InputError, warn
from sat.ops.biases import DescribedBias, described_bias, is_short, lazy_bias
from sat.ops.lazy import LazyTensor, can_defer, description_of, edit_count
from sat.ops.mask_spec import DescribedMask, MaskSpec, kernel_form, simplified, with_layout

Padding = MaskSpec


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


Mask = KnownMask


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


def mask_from(spec: MaskSpec, queries: int, keys: int, dtype: torch.dtype, device: torch.device) -> KnownMask:
    """The mask that `spec` describes. This waits for the device at most once, and never for a few cached tokens."""
    real, documents = (None if x is None else x.to(device) for x in (spec.real, spec.documents))
    if real is not spec.real or documents is not spec.documents:
        spec = replace(spec, real=real, documents=documents)
    if can_defer() and (real is not None or documents is not None):
        if spec.layout is None and queries > 1 and (queries == keys or not is_short(queries, keys)):
            spec = with_layout(spec)
        spec = simplified(spec)
    description = DescribedMask(spec, queries, keys, dtype, device)
    return KnownMask(LazyTensor(description) if can_defer() else description.build(), description)


def mask_from_tensor(mask: Tensor, queries: int, keys: int) -> KnownMask:
    """A caller's own tensor. If it is full or causal, the kernel is told so and need not read it."""
    if not can_defer():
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


def read_mask(
    mask: Any, *, positions_given: bool, causal: bool, batch: int, queries: int, past: int
) -> Padding | torch.Tensor:
    """Decide what a caller's `attention_mask` means. `causal` is the architecture's default."""
    if isinstance(mask, Padding):
        return mask
    if mask is OMITTED or (mask is None and not positions_given):
        return Padding(None, causal)
    if mask is None:
        if causal and queries > 1 and not torch.compiler.is_compiling():
            warn(
                "attention_mask=None with position_ids means full attention, as in SwissArmyTransformer, but this "
                "architecture is causal. Leave attention_mask out, or pass -1, for a causal mask."
            )
        return Padding(None, False)
    if isinstance(mask, int) and mask < 0:
        return Padding(None, True)
    if not isinstance(mask, torch.Tensor) or mask.dim() not in (2, 4):
        found = f"of shape {list(mask.shape)}" if isinstance(mask, torch.Tensor) else repr(mask)
        raise InputError(
            f"attention_mask is {found}. Pass [batch, keys] for padding, [batch or 1, 1, queries or 1, keys] "
            "for any pattern, or -1 for causal."
        )
    _check_values(mask)
    if mask.dim() == 4 or mask.shape == (1, 1):
        return mask
    padding = Padding(mask != 0, causal)
    fits_padding = mask.shape == (batch, past + queries)
    if not positions_given or mask.size(0) != queries:
        # Embedding hooks may add positions, which such a mask then covers; `build_mask` checks its length.
        if mask.size(0) != batch:
            raise InputError(
                f"attention_mask has shape {list(mask.shape)}, but a padding mask for these inputs is "
                f"{[batch, past + queries]}. For a [queries, keys] pattern, pass mask[None, None]."
            )
        return padding
    if fits_padding and (torch.compiler.is_compiling() or not _agree(mask, padding, queries)):
        raise InputError(
            f"attention_mask of shape {list(mask.shape)} could be [queries, keys] or [batch, keys] padding, and "
            "the two differ. Pass a 4-D mask: mask[None, None] for the first. For padding, leave position_ids out."
        )
    return mask


def build_mask(meaning: Padding | torch.Tensor, queries: int, past: int, like: torch.Tensor) -> Mask:
    """The mask for hooks, with the type and device of `like`."""
    if isinstance(meaning, torch.Tensor):
        return mask_from_tensor(meaning.to(like), queries, past + queries)
    keys, real = past + queries, meaning.real
    if real is not None and real.size(1) != keys:
        raise InputError(
            f"attention_mask covers {real.size(1)} positions, but the model attends over {keys}"
            + (f", of which {past} are in the cache." if past else ".")
            + " If a hook adds positions, the mask must cover them, and generate must take one prompt at a time."
        )
    return mask_from(meaning, queries, keys, like.dtype, like.device)


def build_cross_mask(mask: torch.Tensor, batch: int, queries: int, like: torch.Tensor) -> Mask:
    """The mask for cross attention. In two dimensions it is [queries, keys] or, failing that, [batch, keys]."""
    if not isinstance(mask, torch.Tensor) or mask.dim() not in (2, 4):
        raise InputError("cross_attention_mask must be a tensor of shape [batch or 1, 1, queries or 1, keys].")
    _check_values(mask)
    if mask.dim() == 2 and mask.size(0) == batch > 1:
        if batch == queries and (torch.compiler.is_compiling() or not bool((mask == mask[:1]).all())):
            raise InputError(
                f"cross_attention_mask of shape {list(mask.shape)} could be [queries, keys] or [batch, keys]. "
                "Pass mask[None, None] for the first, or mask[:, None, None] for the second."
            )
        mask = mask[:, None, None]
    full = not torch.compiler.is_compiling() and bool(mask.all())
    described = DescribedMask(MaskSpec(causal=False), queries, mask.size(-1), like.dtype, like.device)
    return KnownMask(mask.to(like), described if full else None)


def padding_pattern(padding: Padding, queries: int) -> torch.Tensor:
    """[batch, 1, queries or 1, keys], bool. Under a causal mask a pad sees itself, so that no row is empty."""
    assert padding.real is not None
    allowed, keys = padding.real[:, None, None, :], padding.real.size(1)
    if not padding.causal:
        return allowed
    key_at = torch.arange(keys, device=allowed.device)
    query_at = key_at[keys - queries :, None]
    return (allowed & (key_at < query_at)) | (key_at == query_at)


def real_tokens(meaning: Padding | torch.Tensor, hidden: torch.Tensor) -> torch.Tensor | None:
    """Which positions [batch or 1, length] are real; None if all. A pad is a key that no query sees."""
    if isinstance(meaning, Padding):
        real = meaning.real
    else:
        real = (meaning != 0).any(2)[:, 0] if meaning.dim() == 4 and meaning.size(-1) > 1 else None
    return None if real is None else real[:, -hidden.size(1) :].to(hidden.device)


def default_positions(meaning: Padding | torch.Tensor, queries: int, past: int, device: torch.device) -> torch.Tensor:
    """[batch or 1, queries]: each token's count of real tokens before it."""
    if isinstance(meaning, Padding) and meaning.real is not None and meaning.real.size(1) >= queries:
        return (meaning.real.cumsum(-1) - 1).clamp_(min=0)[:, -queries:].to(device)
    return torch.arange(past, past + queries, device=device)[None]


def _agree(mask: torch.Tensor, padding: Padding, queries: int) -> bool:
    return bool(((mask != 0) == padding_pattern(padding, queries)).all())


def _check_values(mask: torch.Tensor) -> None:
    if mask.dtype is not torch.bool and not torch.compiler.is_compiling() and bool(((mask != 0) & (mask != 1)).any()):
        raise InputError(
            "A mask must hold 1 to attend and 0 to block, but this one has other values. "
            "For an additive mask pass `mask == 0`; for a bias on the scores pass log_attention_weights=."
        )
