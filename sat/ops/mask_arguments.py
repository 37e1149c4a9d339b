"""What a call's `attention_mask` and `position_ids` say: padding, documents, or a pattern of the caller's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.errors import InputError, warn
from sat.ops.lazy import LazyTensor, can_defer, can_read
from sat.ops.mask_spec import DescribedMask, MaskSpec, simplified, with_layout
from sat.ops.masks import OMITTED, KnownMask, described_mask, mask_from, mask_from_tensor, needs_layout

#: A description, or a pattern [queries, keys] that can only be obeyed.
Meaning = MaskSpec | Tensor


def read_mask(
    mask: Any, position_ids: Any, *, causal: bool, batch: int, queries: int, past: int, is_cached: bool
) -> Meaning:
    """Decide what a caller's `attention_mask` means. `causal` is the architecture's default."""
    if isinstance(mask, MaskSpec):
        return mask
    if position_ids is None and (mask is OMITTED or mask is None):
        return MaskSpec(causal=causal)
    if mask is OMITTED:
        return _from_positions(position_ids, causal, batch, past + queries, is_cached)
    if mask is None:
        if causal and queries > 1 and not torch.compiler.is_compiling():
            warn(
                "attention_mask=None with position_ids means full attention, as in SwissArmyTransformer, but this "
                "architecture is causal. Leave attention_mask out, or pass -1, for a causal mask."
            )
        return MaskSpec(causal=False)
    if isinstance(mask, int) and mask < 0:
        return MaskSpec(causal=True)
    if not isinstance(mask, Tensor) or mask.dim() not in (2, 4):
        found = f"of shape {list(mask.shape)}" if isinstance(mask, Tensor) else repr(mask)
        raise InputError(
            f"attention_mask is {found}. Pass [batch, keys] for padding, [batch or 1, 1, queries or 1, keys] "
            "for any pattern, or -1 for causal."
        )
    known = described_mask(mask)
    if known is not None and (known.queries, known.keys, known.spec.prefix) == (queries, past + queries, 0):
        return known.spec
    if mask.dim() == 4 or mask.shape == (1, 1):
        _check_values(mask)
        return mask
    return _from_two_dimensions(mask, position_ids, causal, batch, queries, past)


def depends_on_length(mask: Any, batch: int, keys: int) -> bool:
    """Whether a mask that came with `position_ids` can be read only once the embedding hooks have added any tokens."""
    if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.shape == (1, 1):
        return False
    return mask.shape != (batch, keys)


def _from_positions(position_ids: Any, causal: bool, batch: int, keys: int, is_cached: bool) -> MaskSpec:
    """The architecture's mask, within each of the documents that the positions show."""
    plain = MaskSpec(causal=causal)
    if not isinstance(position_ids, Tensor) or position_ids.dim() not in (2, 4) or position_ids.size(-1) < 2:
        return plain
    may_be_packed = position_ids.dim() == 2 and position_ids.size(0) in (1, batch)
    if not can_read(position_ids):
        return MaskSpec(None, causal, documents_of(position_ids)) if may_be_packed and not is_cached else plain
    on_host = position_ids.cpu()
    refuse_mask_as_positions(on_host, keys)
    if not may_be_packed or not (documents := documents_of(on_host)).any():
        return plain
    if is_cached:
        raise InputError(
            "position_ids start again within a row, which packs several documents into it, but a cache holds one "
            "document in each row. Give each its own row. If this is one document, pass attention_mask=-1."
        )
    return with_layout(MaskSpec(None, causal, documents_of(position_ids)), MaskSpec(documents=documents))


def documents_of(position_ids: Tensor) -> Tensor:
    """[rows, length]: each token's document, counted from 0. One begins wherever the positions start again.

    That is where they go back, or repeat the row's lowest, as after a document of one token. A jump ahead, or a run of
    tokens that share a later position as an image's may, stays in its document.
    """
    before, after = position_ids[:, :-1], position_ids[:, 1:]
    starts = (after < before) | (after == position_ids.amin(1, keepdim=True))
    return F.pad(starts.cumsum(1), (1, 0))


def refuse_mask_as_positions(position_ids: Any, keys: int, real: Tensor | None = None) -> None:
    """transformers' models take the mask second, where ours take positions. In positions, a 1 comes after a 0."""
    fits_mask = isinstance(position_ids, Tensor) and position_ids.dim() in (2, 4) and position_ids.size(-1) == keys > 1
    if not (fits_mask and can_read(position_ids)):
        return
    is_zero, is_one = position_ids == 0, position_ids == 1
    is_misplaced = is_one & ~F.pad(is_zero[..., :-1], (1, 0))
    if real is not None and real.shape == position_ids.shape:  # padding may have any position
        real = real.to(position_ids.device)
        is_misplaced = (is_misplaced & real) | ~real.any()
    if position_ids.dtype is torch.bool or bool((is_zero | is_one).all() & is_misplaced.any()):
        raise InputError(
            "The second argument is position_ids, but this one holds only zeros and ones, as a mask does. "
            "Write model(input_ids, attention_mask=mask). If these are positions, pass a 4-D mask or -1 with them."
        )


def _from_two_dimensions(mask: Tensor, position_ids: Any, causal: bool, batch: int, queries: int, past: int) -> Meaning:
    """[batch, keys] padding or, in a call like SwissArmyTransformer's, a [queries, keys] pattern."""
    keys = past + queries
    if position_ids is None or mask.size(0) != queries:
        # Embedding hooks may add positions, which such a mask then covers; `build_mask` checks its length.
        if mask.size(0) != batch:
            _check_values(mask)
            raise InputError(
                f"attention_mask has shape {list(mask.shape)}, but a padding mask for these inputs is "
                f"{[batch, keys]}. For a [queries, keys] pattern, pass mask[None, None]."
            )
        if position_ids is not None:
            refuse_mask_as_positions(position_ids, keys, mask != 0)
        return _padding(mask, causal, queries, keys)
    _check_values(mask)
    if mask.shape == (batch, keys) and not (can_read(mask) and _is_same_as_padding(mask != 0, causal)):
        raise InputError(
            f"attention_mask of shape {list(mask.shape)} could be [queries, keys] or [batch, keys] padding, and "
            "the two differ. Pass a 4-D mask: mask[None, None] for the first. For padding, leave position_ids out."
        )
    return mask


def _padding(mask: Tensor, causal: bool, queries: int, keys: int) -> MaskSpec:
    spec = MaskSpec(mask != 0, causal)
    if not needs_layout(spec, queries, keys):
        _check_values(mask)
        return spec
    on_host = mask.cpu()  # one wait for the device serves both
    _check_values(on_host)
    return with_layout(spec, MaskSpec(on_host != 0))


def _is_same_as_padding(mask: Tensor, causal: bool) -> bool:
    queries, keys = mask.shape
    return bool((mask == as_pattern(MaskSpec(mask, causal), queries, keys, mask.device)).all())


def _check_values(mask: Tensor) -> None:
    if mask.dtype is not torch.bool and can_read(mask) and bool(((mask != 0) & (mask != 1)).any()):
        raise InputError(
            "A mask must hold 1 to attend and 0 to block, but this one has other values. "
            "For an additive mask pass `mask == 0`; for a bias on the scores pass log_attention_weights=."
        )


def build_mask(meaning: Meaning, queries: int, past: int, like: Tensor) -> KnownMask:
    """The mask for hooks, with the type and device of `like`."""
    keys = past + queries
    if isinstance(meaning, Tensor):
        return mask_from_tensor(meaning.to(like), queries, keys)
    if meaning.real is not None and meaning.real.size(1) != keys:
        raise InputError(
            f"attention_mask covers {meaning.real.size(1)} positions, but the model attends over {keys}"
            + (f", of which {past} are in the cache." if past else ".")
            + " If a hook adds positions, the mask must cover them, and generate must take one prompt at a time."
        )
    return mask_from(meaning, queries, keys, like.dtype, like.device)


def build_cross_mask(mask: Tensor, batch: int, queries: int, like: Tensor) -> KnownMask:
    """The mask for cross attention. In two dimensions it is [queries, keys] or, failing that, [batch, keys]."""
    if not isinstance(mask, Tensor) or mask.dim() not in (2, 4):
        raise InputError("cross_attention_mask must be a tensor of shape [batch or 1, 1, queries or 1, keys].")
    _check_values(mask)
    if mask.dim() == 2 and mask.size(0) == batch > 1:
        if batch == queries and not (can_read(mask) and bool((mask == mask[:1]).all())):
            raise InputError(
                f"cross_attention_mask of shape {list(mask.shape)} could be [queries, keys] or [batch, keys]. "
                "Pass mask[None, None] for the first, or mask[:, None, None] for the second."
            )
        mask = mask[:, None, None]
    is_full = can_read(mask) and bool(mask.all())
    described = DescribedMask(MaskSpec(causal=False), queries, mask.size(-1), like.dtype, like.device)
    return KnownMask(mask.to(like), described if is_full else None)


class _Pattern(DescribedMask):
    """Written out, it hides padding from every query, so that a copy of it still shows which tokens are real."""

    def build(self) -> Tensor:
        real = self.spec.real
        return super().build() if real is None else super().build() & real[:, None, None]


def as_pattern(spec: MaskSpec, queries: int, keys: int, device: torch.device) -> Tensor:
    """`spec` as a 4-D bool tensor, for code that knows nothing else. If it is only passed on, it is never built."""
    pattern = _Pattern(spec.to(device), queries, keys, torch.bool, device)
    return LazyTensor(pattern) if can_defer() else pattern.build()


def token_keywords(meaning: Meaning, x: Tensor) -> dict[str, Tensor | None]:
    """The hooks' `real_tokens` and `document_ids` for `x` [batch, length, ...], which are the last of the keys."""
    if isinstance(meaning, MaskSpec):
        spec = simplified(meaning)
        real, documents = spec.real, spec.documents
    else:
        real, documents = _keys_in_sight(meaning), None
    if real is not None:
        real = real[:, -x.size(1) :].to(x.device)
    if documents is not None:
        documents = documents[:, -x.size(1) :].to(x.device).expand(len(x), -1)
    return {"real_tokens": real, "document_ids": documents}


def _keys_in_sight(pattern: Tensor) -> Tensor | None:
    """[batch or 1, keys]; None if all. In a pattern, a pad is a key that no query sees."""
    if pattern.dim() != 4 or pattern.size(-1) == 1:
        return None
    real = pattern[:, 0].any(1)
    return None if can_read(real) and bool(real.all()) else real


def count_positions(meaning: Meaning, queries: int, past: int, device: torch.device) -> Tensor:
    """[batch or 1, queries]: how many real tokens of its document come before each token."""
    real, documents = (meaning.real, meaning.documents) if isinstance(meaning, MaskSpec) else (None, None)
    if real is not None and real.size(1) < queries:
        real = None  # `build_mask` refuses it
    if documents is not None:
        counted = torch.ones_like(documents) if real is None else real.long()
        total = counted.cumsum(-1)
        starts = F.pad(documents.diff() != 0, (1, 0))
        in_earlier_documents = ((total - counted) * starts).cummax(-1).values
        return (total - in_earlier_documents - 1).clamp(min=0)[:, -queries:].to(device)
    if real is not None:
        return (real.cumsum(-1) - 1).clamp(min=0)[:, -queries:].to(device)
    return torch.arange(past, past + queries, device=device)[None]
