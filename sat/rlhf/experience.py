"""The store of a round's episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.model import loss as scoring
from sat.model.base_model import BaseModel
from sat.rlhf.roles import VALUE
from sat.tokenization.tokenizer import pad_rows

Batch = dict[str, Any]
_LISTS = ("prompts", "queries", "texts")


@dataclass(frozen=True)
class Experience:
    """On the CPU, and the same on every rank. Each of `columns` has a row for each episode.

    [episodes, tokens]: response, mask, log_probs, reference_log_probs, entropy, values, rewards, advantages, returns.
    [episodes]: score, and ended.
    """

    prompts: list[Any]
    queries: list[list[int]]
    texts: list[str]
    columns: dict[str, Tensor]

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, column: str) -> Tensor:
        return self.columns[column]

    def rows(self, chosen: Sequence[int]) -> Self:
        prompts, queries, texts = ([getattr(self, key)[row] for row in chosen] for key in _LISTS)
        return type(self)(prompts, queries, texts, {key: column[list(chosen)] for key, column in self.columns.items()})

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        prompts, queries, texts = ([item for part in parts for item in getattr(part, key)] for key in _LISTS)
        return cls(prompts, queries, texts, {key: torch.cat([part[key] for part in parts]) for key in parts[0].columns})

    def summary(self) -> dict[str, float]:
        """`kl` is for a whole response, and `entropy` for a token. Both are in nats."""
        mask, tokens = self["mask"], self["mask"].sum()
        totals = {key: self[key][mask].double().sum() for key in ("log_probs", "reference_log_probs", "entropy")}
        figures = {
            "reward": self["score"].double().mean(),
            "kl": (totals["log_probs"] - totals["reference_log_probs"]) / len(self),
            "entropy": totals["entropy"] / tokens,
            "length": tokens / len(self),
            "ended": self["ended"].double().mean(),
        }
        return {key: float(value) for key, value in figures.items()}


def sequences(queries: list[list[int]], response: Tensor, mask: Tensor, width: int | None = None) -> Batch:
    """A model's inputs: the queries padded on the left, to `width` if that is given, and then the responses."""
    ids, real = (F.pad(x, ((width or x.size(1)) - x.size(1), 0)) for x in pad_rows(queries, 0, left=True))
    labels = torch.cat([torch.full_like(ids, scoring.IGNORED), response.masked_fill(~mask, scoring.IGNORED)], 1)
    input_ids = torch.cat([ids, response * mask], 1)
    return {"input_ids": input_ids, "attention_mask": torch.cat([real, mask], 1), "labels": labels, "mask": mask}


def log_probs_of(model: BaseModel, batch: Batch, temperature: float, with_values: bool) -> tuple[Tensor, Tensor | None]:
    """Of each response token, and from the same pass the value before it."""
    inputs = (batch["input_ids"], batch["labels"], None, batch["attention_mask"])
    result = scoring.log_probs(model, *inputs, {}, with_values, temperature)
    length = batch["mask"].size(1)
    return (result[0][:, -length:], _before_each(result[1], length)) if with_values else (result[:, -length:], None)


def values_of(model: BaseModel, batch: Batch) -> Tensor:
    heads = model.side_heads(batch["input_ids"], attention_mask=batch["attention_mask"])
    return _before_each(heads, batch["mask"].size(1))


def _before_each(heads: dict[str, Any], length: int) -> Tensor:
    return heads[VALUE][:, -length - 1 : -1].float()
