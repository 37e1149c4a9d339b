"""Predicting the next token."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from sat.config import setting
from sat.data_utils import language_samples
from sat.errors import ConfigError
from sat.model.base_model import BaseModel
from sat.model.loss import IGNORED, log_probs_and_hits, loss_terms
from sat.training.config import TrainConfig
from sat.training.tasks.text import Batch, TextTask


@dataclass(frozen=True, kw_only=True)
class LanguageConfig(TrainConfig):
    packing: bool | None = setting(
        None, "join documents and cut windows (default: unless they are prompts and responses)"
    )
    stride: int | None = setting(None, "tokens between the starts of windows (default: seq_length)", low=1)
    data_key: str | None = setting(None, "the field that holds the text or the ids")


class LanguageTask(TextTask):
    name, config_class = "lm", LanguageConfig

    def prepare_model(self, model: BaseModel) -> list[str]:
        if model.part_names or not model.predicts_tokens or model.config.is_decoder:
            raise ConfigError(f"task: lm trains a model that continues text, and {type(model).__name__} is none.")
        return []

    def dataset(self, source: str, share: tuple[float, float], model: BaseModel) -> Any:
        return language_samples(
            source,
            seq_length=self.seq_length,
            vocab_size=model.config.vocab_size,
            tokenizer=model.tokenizer,
            eos_token_id=self.eos_token_id,
            packing=self.config.packing,
            key=self.config.data_key,
            stride=self.config.stride,
            share=share,
        )

    def weight(self, batch: Batch) -> float:
        return int((batch["labels"][:, 1:] != IGNORED).sum())

    def loss(self, model: BaseModel, batch: Batch) -> tuple[torch.Tensor, dict[str, Any]]:
        # Padding is on the right and has no labels, so a causal model needs no mask. A router's statistics do.
        mask = batch["attention_mask"] if loss_terms(model) or not model.config.is_causal else None
        mean = model.loss(batch["input_ids"], batch["labels"], attention_mask=mask)
        return mean * (batch["labels"][:, 1:] != IGNORED).sum(), {}

    def evaluate(self, model: BaseModel, batch: Batch) -> dict[str, Any]:
        log_probs, hits = log_probs_and_hits(model, batch["input_ids"], batch["labels"], batch["attention_mask"])
        return {"weight": self.weight(batch), "loss": -float(log_probs.sum()), "accuracy": float(hits.sum())}

    def summarise(self, results: list[dict[str, Any]]) -> dict[str, float]:
        metrics = super().summarise(results)
        return metrics | ({"perplexity": math.exp(min(metrics["loss"], 700))} if metrics else {})
