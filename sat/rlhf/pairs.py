"""The base class of the tasks that learn from comparisons: pairs of a chosen and a rejected answer."""

import dataclasses
from typing import Any

import torch

from sat.data_utils import preference_samples
from sat.data_utils.conversations import SIDES
from sat.data_utils.samples import IGNORED
from sat.errors import ConfigError
from sat.model.base_model import BaseModel
from sat.model.image_tokens import image_input_of
from sat.rlhf.config import PairsConfig
from sat.training import Passage, TextTask

#: `input_ids`, `attention_mask` and `labels` [2 x pairs, length], with all chosen answers first; and `real` [pairs].
#: DPO may add further rows: see `DPOTask.collate`.
Batch = dict[str, torch.Tensor]

#: Rewards that differ by less than this count as equal.
_TIE = 1e-5


class PairsTask(TextTask):
    """Reads and batches pairs. Every pair has the same weight in the loss."""

    #: Whether only the last turn of each side has labels, and not every assistant turn after the prompt.
    last_turn_only = False

    def __init__(self, config: PairsConfig) -> None:
        super().__init__(config)
        self.uses_dropout = config.dropout
        self.response_prefix = config.response_prefix

    def dataset(self, source: str, share: tuple[float, float], model: BaseModel) -> Any:
        if model.tokenizer is None:
            raise ConfigError(f"task: {self.name} reads text, but the model has no tokenizer. Set tokenizer.")
        return preference_samples(
            source,
            tokenizer=model.tokenizer,
            share=share,
            seq_length=self.seq_length,
            response_prefix=self.response_prefix,
            last_turn_only=self.last_turn_only,
            starts_chats=image_input_of(model) is not None,
        )

    def collate(self, samples: list[Any], count: int) -> Batch:
        rows = [sample["chosen"] for sample in samples] + [sample["rejected"] for sample in samples]
        return self.collate_rows(rows, len(samples), count)

    def collate_rows(self, rows: list[Any], pairs: int, count: int) -> Batch:
        """Pad the sequences of `pairs` pairs into a batch. The first `count` pairs are real, and the rest padding."""
        return super().collate(rows, len(rows)) | {"real": torch.arange(pairs) < count}

    def passages(self, sample: Any) -> list[Passage]:
        passages = []
        for side in SIDES:
            for sequence in [*sample.get("earlier", {}).get(side, ()), sample[side]]:
                [passage] = super().passages(sequence)
                passages.append(dataclasses.replace(passage, title=side))
        return passages

    def weight(self, batch: Batch) -> float:
        return int(batch["real"].sum())

    def tokens(self, batch: Batch) -> int:
        real = batch["real"].repeat(2)
        if "owners" in batch:
            is_scored = (batch["labels"][len(real) :] != IGNORED).any(1)
            real = torch.cat([real, real[batch["owners"]] & is_scored])
        return int(batch["attention_mask"][real].sum())

    def evaluate(self, model: BaseModel, batch: Batch) -> dict[str, Any]:
        """Add a baseline to the metrics: `longer_accuracy`, the accuracy of always picking the longer answer."""
        lengths = batch["attention_mask"][: 2 * len(batch["real"])].sum(1).view(2, -1).float()
        longer_accuracy = ranking_metrics(lengths, batch["real"].to(lengths.device))["accuracy"]
        return super().evaluate(model, batch) | {"longer_accuracy": float(longer_accuracy) * self.weight(batch)}


def ranking_metrics(rewards: torch.Tensor, real: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the `accuracy` and the mean `margin` of rewards [2, pairs], the chosen first. A tie is half right."""
    margin = (rewards[0] - rewards[1]).detach()
    # At DPO's first step every pair ties, but for rounding: the reference runs other kernels than a pass that trains.
    sign = margin.sign() * (margin.abs() > _TIE)
    return {"accuracy": mean_over_pairs((sign + 1) / 2, real), "margin": mean_over_pairs(margin, real)}


def mean_over_pairs(values: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """Average `values` [pairs] over the pairs that are `real`, and not padding."""
    return (values * real).sum() / real.sum().clamp(min=1)
