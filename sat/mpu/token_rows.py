"""`TokenRows`, which lets a few tokens train while the rest of an embedding table or output matrix is frozen."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn

from sat.mpu.collectives import copy_to_model_parallel_region
from sat.mpu.groups import Group


class TokenRows(nn.Module):
    """Holds a parameter [tokens, hidden] whose rows are used in place of a table's rows for the ascending `token_ids`.

    It is separate from the table, so that the other tokens need no gradient and no optimizer state. Under tensor
    parallelism it is replicated.
    """

    ids: torch.Tensor
    #: Small updates would round away in half precision, so adding it to such a model does not cast it.
    keeps_dtype = True

    def __init__(self, token_ids: Sequence[int], values: torch.Tensor) -> None:
        super().__init__()
        self.token_ids = tuple(token_ids)
        self.weight = nn.Parameter(values)
        self.register_buffer("ids", torch.tensor(self.token_ids, device=values.device), persistent=False)

    def replace_embeddings(self, input_ids: torch.Tensor, embeddings: torch.Tensor) -> torch.Tensor:
        """Return the `embeddings` [..., hidden] of `input_ids` [...], with these rows wherever their tokens occur."""
        nearest = torch.bucketize(input_ids.long().contiguous(), self.ids).clamp(max=len(self.token_ids) - 1)
        rows = F.embedding(nearest, self.weight).to(embeddings.dtype)
        return torch.where((self.ids[nearest] == input_ids)[..., None], rows, embeddings)

    def in_shard(self, start: int, stop: int, group: Group) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the rows for the tokens `start:stop`, which are this rank's, and their indices in its shard.

        The backward pass sums the gradient over `group`, so every rank must use the result, even if it is empty.
        """
        if group.size == 1:
            return self.weight, self.ids
        first, last = (sum([token < bound for token in self.token_ids]) for bound in (start, stop))
        return copy_to_model_parallel_region(self.weight, group)[first:last], self.ids[first:last] - start
