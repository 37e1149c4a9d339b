"""Attention masks: what a caller's mask means, and what the kernel may assume about it.

Hooks see a tensor in which 1 attends and 0 blocks. What is known about it is worked out once for each
forward pass and travels beside it as a `Mask`, so that no layer looks at its values.
"""

import enum
from dataclasses import dataclass
from typing import Any

import torch

from sat.errors import InputError, warn


class Omitted(enum.Enum):
    """The default of `attention_mask`, because None has a meaning of its own."""

    OMITTED = enum.auto()

    def __repr__(self) -> str:
        return "<omitted>"


OMITTED = Omitted.OMITTED


@dataclass(frozen=True)
class Padding:
    """Which keys are real tokens ([batch, keys], bool; None if all are), under a causal or a full mask."""

    real: torch.Tensor | None
    causal: bool


class Mask:
    """A mask for hooks, with its form for the kernel."""

    def __init__(
        self, tensor: torch.Tensor, *, causal: bool = False, full: bool = False, all_see: bool = False
    ) -> None:
        """`causal` and `full` vouch for the values; `all_see` that every query has a key."""
        compiling = torch.compiler.is_compiling()
        if not compiling and tensor.is_inference():
            with torch.inference_mode(False):  # inference tensors do not count their edits
                tensor = tensor.clone()
        self.tensor, self.causal, self.full = tensor, causal, full
        self._version = 0 if compiling else tensor._version
        self.allowed: torch.Tensor | None = None
        self.sees: torch.Tensor | None = None
        if not (causal or full):
            self.allowed, self.sees = kernel_form(tensor, all_see)

    def describes(self, mask: object) -> bool:
        """Whether a hook passed this very tensor on, unedited."""
        return mask is self.tensor and (torch.compiler.is_compiling() or self.tensor._version == self._version)


def kernel_form(mask: torch.Tensor, all_see: bool = False) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The mask as bools, with wholly blocked rows opened, and which rows [..., queries, 1] were not blocked."""
    allowed = mask if mask.dtype is torch.bool else mask != 0
    if all_see:
        return allowed, None
    sees = allowed.any(-1, keepdim=True)
    return allowed | ~sees, sees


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
        return _classify(meaning.to(like), queries, past)
    keys, real = past + queries, meaning.real
    if real is not None and real.size(1) != keys:
        raise InputError(
            f"attention_mask covers {real.size(1)} positions, but the model attends over {keys}"
            + (f", of which {past} are in the cache." if past else ".")
            + " If a hook adds positions, the mask must cover them, and generate must take one prompt at a time."
        )
    if real is not None and not torch.compiler.is_compiling() and bool(real.all()):
        real = None
    if real is not None:
        allowed = padding_pattern(Padding(real.to(like.device), meaning.causal), queries)
        return Mask(allowed.to(like.dtype), all_see=meaning.causal)
    if not meaning.causal:
        return Mask(like.new_ones(1, 1), full=True)
    return Mask(like.new_ones(1, 1, queries, keys).tril_(past), causal=True)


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
    return Mask(mask.to(like), full=full)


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


def _classify(mask: torch.Tensor, queries: int, past: int) -> Mask:
    if torch.compiler.is_compiling():
        return Mask(mask)
    if bool(mask.all()):
        return Mask(mask, full=True)
    square = mask.shape[-2:] == (queries, past + queries)
    return Mask(mask, causal=square and bool((mask == mask.new_ones(mask.shape[-2:]).tril_(past)).all()))


def _agree(mask: torch.Tensor, padding: Padding, queries: int) -> bool:
    return bool(((mask != 0) == padding_pattern(padding, queries)).all())


def _check_values(mask: torch.Tensor) -> None:
    if mask.dtype is not torch.bool and not torch.compiler.is_compiling() and bool(((mask != 0) & (mask != 1)).any()):
        raise InputError(
            "A mask must hold 1 to attend and 0 to block, but this one has other values. "
            "For an additive mask pass `mask == 0`; for a bias on the scores pass log_attention_weights=."
        )
