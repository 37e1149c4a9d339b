"""What the tasks on a chosen and a rejected answer share."""

from dataclasses import dataclass
from typing import Any

import torch

from sat.config import setting
from sat.data_utils import preference_samples
from sat.errors import ConfigError
from sat.model.base_model import BaseModel
from sat.training.config import TrainConfig
from sat.training.tasks.text import Batch, TextTask


@dataclass(frozen=True, kw_only=True)
class PairsConfig(TrainConfig):
    lr_decay_ratio: float = setting(0.0, "the end rate, as a share of lr", low=0, high=1)
    dropout: bool = setting(False, "apply the model's dropout")
    label_smoothing: float = setting(0.0, "the chance that a pair is labelled the wrong way round", low=0, high=0.5)
    response_prefix: str = setting("", "goes before an answer that starts without white space")


class PairsTask(TextTask):
    """A batch has every chosen answer, and then every rejected one."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.uses_dropout = config.dropout
        self._response_prefix = config.response_prefix

    def dataset(self, source: str, share: tuple[float, float], model: BaseModel) -> Any:
        if model.tokenizer is None:
            raise ConfigError(f"task: {self.name} reads text, but the model has no tokenizer. Set tokenizer.")
        options = {"seq_length": self.seq_length, "response_prefix": self._response_prefix}
        return preference_samples(source, tokenizer=model.tokenizer, share=share, **options)

    def collate(self, samples: list[Any], count: int) -> Batch:
        rows = [sample[side] for side in ("chosen", "rejected") for sample in samples]
        return super().collate(rows, len(rows)) | {"real": torch.arange(len(samples)) < count}

    def weight(self, batch: Batch) -> float:
        return int(batch["real"].sum())

    def tokens(self, batch: Batch) -> int:
        return int(batch["attention_mask"][batch["real"].repeat(2)].sum())

    def _judged(self, rewards: torch.Tensor, batch: Batch) -> dict[str, Any]:
        """The metrics of the rewards [2, pairs]. A tie counts as half right."""
        margin, real = (rewards[0] - rewards[1]).detach(), batch["real"]
        means = {"accuracy": (margin.sign() + 1) / 2, "margin": margin}
        return {key: (value * real).sum() / real.sum().clamp(min=1) for key, value in means.items()}

    def evaluate(self, model: BaseModel, batch: Batch) -> dict[str, Any]:
        """`longer_accuracy` is that of picking the answer with more tokens."""
        longer = self._judged(batch["attention_mask"].sum(1).view(2, -1).float(), batch)["accuracy"]
        return super().evaluate(model, batch) | {"longer_accuracy": float(longer) * self.weight(batch)}
