"""The perplexity of an encoder-decoder on the answers in a source of prompts or conversations."""

import math
from dataclasses import dataclass

import numpy as np

from sat.data_utils.samples import counted
from sat.data_utils.seq2seq import collate_pairs, seq2seq_samples
from sat.data_utils.sources import Source
from sat.evaluation.results import PerplexityResult
from sat.evaluation.running import (
    RunOptions,
    check_no_nan,
    check_positive,
    check_vocabulary,
    run_batches,
    tokenizer_of,
    window_for,
)
from sat.model.official.encoder_decoder_model import EncoderDecoderModel

#: The window of a model without a context length, such as T5. Training has the same default.
_DEFAULT_WINDOW = 1024


@dataclass(frozen=True, kw_only=True)
class AnswerPerplexityResult(PerplexityResult):
    """An encoder-decoder's perplexity. Each of its `documents` is one answer with its prompt."""

    @property
    def method(self) -> str:
        return f"exp of the mean loss per token of the answers; prompts and answers are each cut to {self.window}"

    def _counted(self) -> str:
        return f"{self.scored_tokens:,} tokens scored, in {counted(self.documents, 'answer')}"


def answer_perplexity(
    model: EncoderDecoderModel,
    source: Source,
    key: str | None,
    window: int | None,
    limit: int | None,
    running: RunOptions,
) -> AnswerPerplexityResult:
    """Score each answer given its prompt, as the validation of `task: seq2seq` does."""
    check_positive("limit", limit)
    window = window_for(model, window or model.longest_input() or _DEFAULT_WINDOW)
    context, eos = model.decoder.longest_input(), model.config.eos_token_id
    samples = seq2seq_samples(
        source,
        tokenizer=tokenizer_of(model),
        seq_length=window,
        target_length=min(window, context - 1) if context else window,
        eos_token_id=eos[0] if isinstance(eos, tuple) else eos,
        key=key,
    )
    count = min(len(samples), limit or len(samples))
    lengths, scored = [], 0
    for index in range(count):
        sample = samples[index]
        check_vocabulary(np.concatenate(list(sample.values())), model.config.vocab_size, samples.places(index)[0])
        lengths.append(len(sample["input_ids"]) + len(sample["labels"]))
        scored += len(sample["labels"])

    def score(indexes: list[int]) -> list[float]:
        batch = collate_pairs([samples[index] for index in indexes], 0)
        batch = {name: tensor.to(model.device) for name, tensor in batch.items()}
        log_probs = model.log_probs(batch["input_ids"], batch["labels"], attention_mask=batch["attention_mask"])
        check_no_nan(model, log_probs)
        return list(log_probs.sum(1).tolist())

    loss = -math.fsum(run_batches(model, range(count), lengths, score, **running)) / scored
    return AnswerPerplexityResult(
        reading=samples.describe(),
        partial=count < len(samples),
        perplexity=math.exp(min(loss, 700)),
        loss=loss,
        scored_tokens=scored,
        tokens=sum(lengths),
        documents=count,
        windows=count,
        window=window,
        stride=window,
    )
