"""Training a reward model on comparisons."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from sat.config import setting
from sat.data_utils import Stream
from sat.errors import ConfigError
from sat.model.base_model import BaseModel
from sat.model.mixins import RewardHeadMixin
from sat.rlhf.maths import pairwise_loss
from sat.rlhf.pairs import PairsConfig, PairsTask
from sat.training.batches import micro_batches
from sat.training.tasks.text import Batch


@dataclass(frozen=True, kw_only=True)
class RewardConfig(PairsConfig):
    normalize: bool = setting(True, "give the reference answers a mean of 0 and a deviation of 1, before and after")
    reference_data: str | None = setting(None, "pairs that hold the reference answers (default: train_data)")
    reference_answers: Literal["both", "chosen"] = setting("both", "which of a pair's")
    reference_pairs: int = setting(128, "how many pairs, at most", low=1)


class RewardTask(PairsTask):
    name, config_class = "reward", RewardConfig
    #: The head's gain while it trains. The loss keeps it when a finished run, whose gain is another, is extended.
    _gain: float | None = None
    _has_begun = False

    def model_settings(self, cls: type[BaseModel], stored: Mapping[str, Any]) -> dict[str, Any]:
        return {"task_head": "none"} if "num_labels" in cls.head_settings else {}

    def prepare_model(self, model: BaseModel) -> list[str]:
        is_text = model.predicts_tokens or "num_labels" in model.head_settings
        if model.part_names or model.config.is_decoder or not is_text:
            raise ConfigError(f"task: reward reads text with one transformer, which {type(model).__name__} does not.")
        if "score" not in model.mixins:
            pooling = "last" if model.config.is_causal else "first"
            model.add_mixin("score", RewardHeadMixin(model.config.hidden_size, pooling))
        if not isinstance(head := model.mixins["score"], RewardHeadMixin):
            raise ConfigError(
                f"The model's head 'score' is a {type(head).__name__}, not a RewardHeadMixin. "
                "Call model.del_mixin('score') to get a new head."
            )
        if self._response_prefix:
            head.set_argument("response_prefix", self._response_prefix)
        self._head, self._response_prefix = head, head.response_prefix
        return ["score"]

    def open_data(self, model: BaseModel) -> None:
        super().open_data(model)
        own = self.config.reference_data
        sources = self.datasets["train"] if own is None else [self.dataset(own, (0.0, 1.0), model)]
        self._reference = Stream(sources, seed=self.config.seed)

    def loss(self, model: BaseModel, batch: Batch) -> tuple[torch.Tensor, dict[str, Any]]:
        scores = _scores(model, batch) * ((self._gain or 1.0) / self._head.gain.float())
        losses = pairwise_loss(scores[0], scores[1], self.config.label_smoothing)
        return (losses * batch["real"]).sum(), self._judged(scores, batch)

    def reached(self, step: int) -> None:
        is_first = self._gain is None
        # A run that is finished when it begins keeps the scale that it saved.
        if self.config.normalize and (is_first or (self._has_begun and step == self.run.steps)):
            self._normalize()
        self._has_begun = True
        self._gain = float(self._head.gain) if is_first else self._gain

    def _normalize(self) -> None:
        config, layout, head, scores = self.config, self.run.layout, self._head, []
        positions, sides = (
            range(min(config.reference_pairs, self._reference.epoch_size)),
            1 + (config.reference_answers == "both"),
        )
        head.gain.fill_(1)
        head.offset.zero_()
        size = config.eval_batch_size or config.batch_size
        for batch in micro_batches(self._reference, positions, size, 1, self.collate, config, layout):
            scores += self.run.infer(_scores, batch.data)[:sides, : batch.count].flatten().tolist()
        pooled = torch.tensor(
            sorted(x for part in layout.data.gather_objects(scores) for x in part), dtype=torch.float64
        )
        deviation, mean = torch.std_mean(pooled, correction=0)
        if not deviation > 1e-6 * pooled.abs().max():
            self.run.say(f"The {len(pooled)} reference answers do not differ in score, so only their mean is set.")
            deviation = torch.ones_like(mean)
        head.gain.fill_(1 / deviation)
        head.offset.fill_(-mean / deviation)

    def state_dict(self) -> dict[str, Any]:
        return {"gain": self._gain}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._gain = state["gain"]


def _scores(model: BaseModel, batch: Batch) -> torch.Tensor:
    """[2, pairs]."""
    return model.side_heads(batch["input_ids"], attention_mask=batch["attention_mask"])["score"].view(2, -1)
