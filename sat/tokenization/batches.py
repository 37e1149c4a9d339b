"""Rows of ids: cut to a length, and padded into a batch."""

from collections.abc import Sequence
from typing import Any

import torch

from sat.errors import InputError


def pad_rows(rows: Sequence[Sequence[int]], filler: int, *, left: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids [batch, longest], and which of them are real."""
    longest = max(map(len, rows), default=0)
    ids, real = torch.full((len(rows), longest), filler), torch.zeros(len(rows), longest, dtype=torch.bool)
    for i, row in enumerate(rows):
        span = slice(longest - len(row), longest) if left else slice(0, len(row))
        ids[i, span], real[i, span] = torch.tensor(row, dtype=torch.long), True
    return ids, real


def kept_positions(encoding: Any, limit: int, *, left: bool) -> list[int]:
    """The positions that stay when an encoded text or pair is cut to `limit`. The added special tokens all stay.

    The library's own truncation is a setting of the backend, so it would also cut the texts of other threads.
    """
    owners = encoding.sequence_ids
    special, first, second = ([i for i, owner in enumerate(owners) if owner == part] for part in (None, 0, 1))
    room = limit - len(special)
    if room < bool(first) + bool(second):
        raise InputError(f"max_length is {limit}, which leaves no room for text beside {len(special)} special tokens.")
    # The longer text gives way first, and keeps the odd token when both must.
    shorter, longer = sorted((first, second), key=len)
    share = min(len(shorter), room // 2)
    kept = special
    for positions, count in ((shorter, share), (longer, room - share)):
        kept += positions[max(len(positions) - count, 0) :] if left else positions[:count]
    return sorted(kept)
