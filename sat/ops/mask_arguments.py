"""Interprets a call's `attention_mask` and `position_ids` as padding, packed documents or the caller's own pattern."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.errors import InputError, warn
from sat.ops.lazy_tensor import LazyTensor, can_defer, can_read
from sat.ops.masks import (
    OMITTED,
    DescribedMask,
    KnownMask,
    MaskSpec,
    described_mask,
    mask_from,
    mask_from_tensor,
    needs_layout,
    simplified,
    with_layout,
)
from sat.transfers import send, with_bounds

#: What `read_mask` makes of `attention_mask`: a spec, or the caller's own [..., queries, keys] pattern.
ParsedMask = MaskSpec | Tensor


def read_mask(
    mask: Any, position_ids: Any, *, causal: bool, batch: int, queries: int, past: int, is_cached: bool
) -> ParsedMask:
    """Interpret a caller's `attention_mask`, and raise if it is malformed or could be read in two ways.

    It may be omitted, None, -1 for causal, [batch, keys] padding, or a pattern. `causal` is the architecture's default,
    and `past` is the number of cached positions before the `queries`.
    """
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
    """Whether a mask that came with `position_ids` must wait to be read until the embedding hooks have run.

    A 2-D mask of an unexpected shape may be meant for the longer sequence that those hooks make.
    """
    if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.shape == (1, 1):
        return False
    return mask.shape != (batch, keys)


def _from_positions(position_ids: Any, causal: bool, batch: int, keys: int, is_cached: bool) -> MaskSpec:
    """Return the spec for a call without a mask: the architecture's default, within each packed document."""
    plain = MaskSpec(causal=causal)
    if not isinstance(position_ids, Tensor) or position_ids.dim() not in (2, 4) or position_ids.size(-1) < 2:
        return plain
    may_be_packed = position_ids.dim() == 2 and position_ids.size(0) in (1, batch)
    if not can_read(position_ids):
        return MaskSpec(None, causal, documents_of(position_ids)) if may_be_packed and not is_cached else plain
    on_host = position_ids.cpu()
    refuse_mask_as_positions(on_host, keys)
    if not may_be_packed:
        return plain
    documents = documents_of(on_host)
    if not documents.any():
        return plain
    if is_cached:
        raise InputError(
            "position_ids start again within a row, which packs several documents into it, but a cache holds one "
            "document in each row. Give each its own row. If this is one document, pass attention_mask=-1."
        )
    return with_layout(MaskSpec(None, causal, documents_of(position_ids)), MaskSpec(documents=documents))


def documents_of(position_ids: Tensor) -> Tensor:
    """Return the number of each token's document [rows, length], counted from 0, for rows that pack several.

    A document begins where the positions go back, or repeat the row's lowest, as after a document of one token. A jump
    ahead stays in its document, and so does a run of tokens that share a later position, as an image's may.
    """
    before, after = position_ids[:, :-1], position_ids[:, 1:]
    starts = (after < before) | (after == position_ids.amin(1, keepdim=True))
    return F.pad(starts.cumsum(1), (1, 0))


def numbered_documents(document_ids: Any) -> Tensor | None:
    """Renumber a caller's `document_ids` [batch or 1, length] from 0, with a new document wherever the id changes.

    Anything but a 2-D tensor gives None. It is a keyword of the caller's own, for the hooks.
    """
    if not isinstance(document_ids, Tensor) or document_ids.dim() != 2:
        return None
    return F.pad((document_ids[:, 1:] != document_ids[:, :-1]).cumsum(1), (1, 0))


def with_documents(parsed: ParsedMask, document_ids: Any, batch: int, queries: int, is_cached: bool) -> ParsedMask:
    """Return the result of `read_mask`, changed so that no token sees one of another of the caller's `document_ids`."""
    documents = numbered_documents(document_ids)
    if documents is None:
        return parsed
    if len(documents) not in (1, batch) or documents.size(1) != queries:
        raise InputError(
            f"document_ids has shape {list(documents.shape)}, but the model reads {[batch, queries]} positions. "
            "Give each position the number of its document."
        )
    if is_cached:
        if can_read(documents) and documents.any():
            raise InputError(
                "document_ids packs several documents into a row, but a cache holds one document in each row. "
                "Give each its own row."
            )
        return parsed
    if isinstance(parsed, Tensor):
        documents = documents.to(parsed.device)
        return parsed * (documents[:, None, :, None] == documents[:, None, None, :])
    if parsed.real is not None:
        documents = documents.to(parsed.real.device).expand(batch, -1)
    if parsed.documents is not None and parsed.documents.size(1) == queries:
        # Both numberings rise along a row, so their sum changes wherever either does.
        documents = numbered_documents(documents + parsed.documents.to(documents.device))
    return replace(parsed, documents=documents, layout=None)


def refuse_mask_as_positions(position_ids: Any, keys: int, real: Tensor | None = None) -> None:
    """Raise if `position_ids` looks like an attention mask: only zeros and ones, with a 1 that does not follow a 0.

    The mistake is easy, because transformers' models take the mask as their second argument, and sat's take positions.
    """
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


def _from_two_dimensions(
    mask: Tensor, position_ids: Any, causal: bool, batch: int, queries: int, past: int
) -> ParsedMask:
    """Read a 2-D mask as [batch, keys] padding or, as SwissArmyTransformer's callers mean it, as [queries, keys]."""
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
    on_host = mask.cpu()  # one host sync serves both the check and the layout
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


def build_mask(parsed: ParsedMask, queries: int, past: int, like: Tensor) -> KnownMask:
    """Turn the result of `read_mask` into the mask that hooks get, with the dtype and device of `like`."""
    keys = past + queries
    if isinstance(parsed, Tensor):
        return mask_from_tensor(parsed.to(like), queries, keys)
    if parsed.real is not None and parsed.real.size(1) != keys:
        cached = f", of which {past} are in the cache" if past else ""
        raise InputError(
            f"attention_mask covers {parsed.real.size(1)} positions, but the model attends over {keys}{cached}. "
            "If a hook adds positions, the mask must cover them, and generate must take one prompt at a time."
        )
    return mask_from(parsed, queries, keys, like.dtype, like.device)


def build_cross_mask(mask: Tensor, batch: int, queries: int, like: Tensor) -> KnownMask:
    """Turn `cross_attention_mask` into the mask that hooks get. A 2-D one is [batch, keys] or [queries, keys]."""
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
    return KnownMask(send(mask, like.device).to(like.dtype), described if is_full else None)


class _Pattern(DescribedMask):
    """A mask that hides padding from every query when it is built, so that a copy still shows which tokens are real."""

    def build(self) -> Tensor:
        real = self.spec.real
        return super().build() if real is None else super().build() & real[:, None, None]


def as_pattern(spec: MaskSpec, queries: int, keys: int, device: torch.device) -> Tensor:
    """Return `spec` as a 4-D bool tensor, for a user's `forward`. It is lazy, so merely passing it on is free."""
    pattern = _Pattern(spec.to(device), queries, keys, torch.bool, device)
    return LazyTensor(pattern) if can_defer() else pattern.build()


def token_keywords(parsed: ParsedMask, x: Tensor) -> dict[str, Tensor | None]:
    """Return the hooks' keywords `real_tokens` and `document_ids` for the new tokens `x` [batch, length, ...]."""
    if isinstance(parsed, MaskSpec):
        spec = simplified(parsed)
        real, documents = spec.real, spec.documents
    else:
        real, documents = _keys_in_sight(parsed), None
    if real is not None:
        real = send(real[:, -x.size(1) :], x.device)
    if documents is not None:
        documents = send(documents[:, -x.size(1) :], x.device).expand(len(x), -1)
    return {"real_tokens": real, "document_ids": documents}


def _keys_in_sight(pattern: Tensor) -> Tensor | None:
    """Return which keys [batch or 1, keys] some query sees, since the others are padding. None if all are seen."""
    if pattern.dim() != 4 or pattern.size(-1) == 1:
        return None
    real = pattern[:, 0].any(1)
    return None if can_read(real) and bool(real.all()) else real


def count_positions(parsed: ParsedMask, queries: int, past: int, device: torch.device) -> Tensor:
    """Return the default `position_ids` [batch or 1, queries]: the real tokens before each token in its document."""
    real, documents = (parsed.real, parsed.documents) if isinstance(parsed, MaskSpec) else (None, None)
    if real is not None and real.size(1) < queries:
        real = None  # the mask is too short, which `build_mask` will report
    if documents is not None:
        counted = torch.ones_like(documents) if real is None else real.long()
        total = counted.cumsum(-1)
        starts = F.pad(documents.diff() != 0, (1, 0))
        in_earlier_documents = ((total - counted) * starts).cummax(-1).values
        return send((total - in_earlier_documents - 1).clamp(min=0)[:, -queries:], device)
    if real is not None:
        positions = send((real.cumsum(-1) - 1).clamp(min=0)[:, -queries:], device)
        return positions if real.is_cpu else with_bounds(positions, 0, real.size(1) - 1)
    return with_bounds(torch.arange(past, past + queries, device=device)[None], past, past + queries - 1)
