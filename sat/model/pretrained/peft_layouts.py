"""One LoRA update, carried between our fused layers and those of transformers."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from sat.checkpoint.hf_names import Concat, Layout, Split, Transpose
from sat.checkpoint.lazy_tensor import LazyTensor


@dataclass(frozen=True)
class Update:
    """`scaling * second @ first`, with DoRA's length for each row."""

    first: torch.Tensor
    second: torch.Tensor
    lengths: torch.Tensor | None
    scaling: float

    @classmethod
    def of(cls, layer: Any) -> "Update":
        """That of a `LoraLinear`, whole."""
        first, second, *lengths = layer.whole_matrices()
        return cls(first, second, lengths[0] if lengths else None, layer.scaling)

    @property
    def rank(self) -> int:
        return len(self.first)

    def narrowed(self, start: int, rank: int) -> "Update":
        span = slice(start, start + rank)
        return Update(self.first[span], self.second[:, span], self.lengths, self.scaling)

    def restated(self, rank: int, scaling: float) -> "Update":
        """The same update at a rank that is no lower, and another scaling."""
        second = self.second if scaling == self.scaling else self.second * (self.scaling / scaling)
        more = rank - self.rank
        return Update(F.pad(self.first, (0, 0, 0, more)), F.pad(second, (0, more)), self.lengths, scaling)


def rearranged(update: Update, layout: Layout, *, to_ours: bool) -> list[Update]:
    """The rows of B and the lengths go where those of the weight go. Every piece reads the same A."""
    if isinstance(layout, (Transpose, Concat if to_ours else Split)):
        return [update]
    move = layout.to_ours if to_ours else layout.to_theirs
    seconds = [piece.read() for piece in move([LazyTensor.of(update.second)])]
    lengths = (
        [None] * len(seconds) if update.lengths is None else [p.read() for p in move([LazyTensor.of(update.lengths)])]
    )
    return [Update(update.first, *rows, update.scaling) for rows in zip(seconds, lengths, strict=True)]


def stacked(halves: list[Update | None]) -> Update:
    """One update for a layer whose equal parts each have their own, or none."""
    known = [half for half in halves if half is not None]
    rows, scaling = len(known[0].second), known[0].scaling
    blocks = [known[0].second.new_zeros(rows, 0) if h is None else h.restated(h.rank, scaling).second for h in halves]
    lengths = [half.lengths for half in known if half.lengths is not None]
    first = torch.cat([half.first for half in known])
    return Update(first, torch.block_diag(*blocks), torch.cat(lengths) if lengths else None, scaling)
