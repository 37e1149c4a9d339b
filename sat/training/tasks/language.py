"""`task: lm`, which trains a model to predict the next token, and the base class of every task on token ids."""

import math
from typing import Any

import torch

from sat.data_utils import collate, language_samples
from sat.errors import ConfigError
from sat.model.base_model import BaseModel
from sat.model.loss import IGNORED, log_probs_and_hits, loss_terms
from sat.training.config import LanguageConfig
from sat.training.task import Task

#: `input_ids` and `attention_mask` [batch, length], padded on the right, and `labels`.
Batch = dict[str, torch.Tensor]
_DEFAULT_SEQ_LENGTH = 1024


class TextTask(Task):
    """A task whose samples are dicts with `input_ids` and `labels`. It pads them into batches, and counts tokens.

    By the time that `dataset` is called, `seq_length`, `eos_token_id` and `pad_token_id` are set.
    """

    def open_data(self, model: BaseModel) -> None:
        context = model.longest_input()
        self.seq_length = self.config.seq_length or min(context or _DEFAULT_SEQ_LENGTH, _DEFAULT_SEQ_LENGTH)
        if context and self.seq_length > context:
            raise ConfigError(
                f"seq_length is {self.seq_length}, but the model takes at most {context} tokens. Lower it."
            )
        eos = model.config.eos_token_id
        if eos is None:
            eos = getattr(model.tokenizer, "eos_token_id", None)
        self.eos_token_id = eos[0] if isinstance(eos, tuple) else eos
        pads = (model.config.pad_token_id, getattr(model.tokenizer, "pad_token_id", None), 0)
        self.pad_token_id = next(pad for pad in pads if pad is not None and 0 <= pad < model.config.vocab_size)
        super().open_data(model)

    def collate(self, samples: list[Any], count: int) -> Batch:
        length = self.seq_length if self.config.stages > 1 else None  # a pipeline needs one shape for all batches
        batch = collate(samples, self.pad_token_id, length)
        batch["labels"][count:] = IGNORED
        return batch

    def tokens(self, batch: Batch) -> int:
        is_real = (batch["labels"] != IGNORED).view(len(batch["labels"]), -1).any(1)
        return int(batch["attention_mask"][is_real].sum())


class LanguageTask(TextTask):
    """Next-token prediction, on plain text or on prompts with responses. Every labelled token has the same weight."""

    name = "lm"
    config_class = LanguageConfig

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
        # Padding is on the right and has no labels, so a causal model needs no mask. A router's balancing loss does.
        mask = batch["attention_mask"] if loss_terms(model) or not model.config.is_causal else None
        mean = model.loss(batch["input_ids"], batch["labels"], attention_mask=mask)
        return mean * (batch["labels"][:, 1:] != IGNORED).sum(), {}

    def evaluate(self, model: BaseModel, batch: Batch) -> dict[str, Any]:
        log_probs, hits = log_probs_and_hits(model, batch["input_ids"], batch["labels"], batch["attention_mask"])
        return {"weight": self.weight(batch), "loss": -float(log_probs.sum()), "accuracy": float(hits.sum())}

    def summarise(self, results: list[dict[str, Any]]) -> dict[str, float]:
        metrics = super().summarise(results)
        if metrics:
            metrics["perplexity"] = math.exp(min(metrics["loss"], 700))  # `exp` overflows a little above 700
        return metrics
