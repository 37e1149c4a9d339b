"""`task: seq2seq`, which trains an encoder-decoder such as T5 to write the answers in prompts or conversations."""

import math
from typing import Any

from sat.data_utils.seq2seq import collate_pairs, seq2seq_samples, with_chat_template
from sat.errors import ConfigError
from sat.model.base_model import BaseModel
from sat.model.loss import IGNORED
from sat.model.official.encoder_decoder_model import EncoderDecoderConfig, EncoderDecoderModel
from sat.training.config import Seq2SeqConfig
from sat.training.passages import Passage
from sat.training.tasks.language import Batch, TextTask


class Seq2SeqTask(TextTask):
    """The encoder reads a prompt, and the decoder learns its answer. Every token of an answer has the same weight."""

    name = "seq2seq"
    takes_tokens_on_host = True
    config_class = Seq2SeqConfig
    model_config_class = EncoderDecoderConfig

    def prepare_model(self, model: BaseModel) -> list[str]:
        if not isinstance(model, EncoderDecoderModel):
            raise ConfigError(
                f"task: seq2seq trains an encoder-decoder such as T5, and {type(model).__name__} is none. "
                "For a model that continues text, set task: lm."
            )
        if model.tokenizer is not None:  # saved with the model, so that generation renders a chat as training did
            model.tokenizer = with_chat_template(model.tokenizer)
        return []

    def dataset(self, source: str, share: tuple[float, float], model: Any) -> Any:
        length, context = self.config.target_length or self.seq_length, model.decoder.longest_input()
        if context and length >= context:  # the decoder's start token takes one position
            if self.config.target_length:
                raise ConfigError(f"target_length is {length}, but the decoder takes {context - 1}. Lower it.")
            length = context - 1
        return seq2seq_samples(
            source,
            tokenizer=model.tokenizer,
            seq_length=self.seq_length,
            target_length=length,
            eos_token_id=self.eos_token_id,
            key=self.config.data_key,
            share=share,
        )

    def passages(self, sample: Any) -> list[Passage]:
        return [Passage(sample["input_ids"], title="encoder"), Passage(sample["labels"], sample["labels"], "decoder")]

    def collate(self, samples: list[Any], count: int) -> Batch:
        batch = collate_pairs(samples, self.pad_token_id)
        batch["labels"][count:] = IGNORED
        return batch

    def tokens(self, batch: Batch) -> int:
        return super().tokens(batch) + int(self.weight(batch))

    def weight(self, batch: Batch) -> float:
        return int((batch["labels"] != IGNORED).sum())

    def loss(self, model: BaseModel, batch: Batch) -> tuple[Any, dict[str, Any]]:
        mean = model.loss(batch["input_ids"], batch["labels"], attention_mask=batch["attention_mask"])
        return mean * (batch["labels"] != IGNORED).sum(), {}

    def evaluate(self, model: BaseModel, batch: Batch) -> dict[str, Any]:
        log_probs = model.log_probs(batch["input_ids"], batch["labels"], attention_mask=batch["attention_mask"])
        return {"weight": self.weight(batch), "loss": -float(log_probs.sum())}

    def summarise(self, results: list[dict[str, Any]]) -> dict[str, float]:
        metrics = super().summarise(results)
        if metrics:
            metrics["perplexity"] = math.exp(min(metrics["loss"], 700))  # `exp` overflows a little above 700
        return metrics
