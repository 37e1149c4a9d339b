"""The work that a server hands to the scheduler, and the updates that come back."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch

from sat.errors import ContextLengthError, InputError
from sat.generation.batching.batcher import Batcher, Call
from sat.generation.request import Request
from sat.generation.results import Delta, TokenLogprob
from sat.model import sentence_embeddings
from sat.model.base_model import BaseModel
from sat.model.settings import live_config


class InputLimits(NamedTuple):
    """What a model can read. `generate` leaves some of these checks to the pass, where a fault would be a 500."""

    #: The most tokens in one text. For an encoder-decoder, that is the prompt.
    context: int
    vocab_size: int
    #: Every id in a prompt is below this. A hook may embed those that only the tokenizer has.
    id_count: int

    @classmethod
    def of(cls, model: BaseModel, fallback_context: int) -> Self:
        reader: Any = model.encoder if "encoder" in model.part_names else model
        vocab_size = live_config(reader).vocab_size
        return cls(reader.longest_input() or fallback_context, vocab_size, max(vocab_size, len(model.tokenizer or ())))


class Update(NamedTuple):
    """What has become of a job since its last update."""

    deltas: Sequence[Delta] = ()
    #: Of the prompt's tokens after the first. They come no later than the first delta.
    prompt_logprobs: Sequence[TokenLogprob] | None = None
    embeddings: list[list[float]] | None = None
    error: Exception | None = None
    is_last: bool = False


class GenerationOrder(NamedTuple):
    """A prompt to continue, in a form that can be sent to other ranks. `options` are those of `generate`."""

    model: str
    prompt: str | list[dict[str, Any]] | list[int]
    options: dict[str, Any]
    stream: bool
    score_prompt: bool


class EmbeddingOrder(NamedTuple):
    """Texts to embed, in a form that can be sent to other ranks."""

    model: str
    texts: list[str]


def _ignore(update: Update) -> None:
    """Be the listener of a job that has none, as on every rank but the first."""


@dataclass(eq=False)
class Job:
    """An order that has been checked and tokenized. Set its `listener` before it is submitted."""

    order: GenerationOrder | EmbeddingOrder
    #: The number of tokens in the prompt, or in all the texts to embed.
    prompt_tokens: int
    #: How many of those an earlier prompt had read. It is final by the first update.
    cached_tokens: int = 0
    prompt_ids: list[int] = field(default_factory=list)
    #: Called in the scheduler's thread, so it must not block.
    listener: Callable[[Update], None] = _ignore
    #: The rows that it takes of the scheduler's `max_rows`.
    rows: int = 1
    #: For a generation, its call.
    call: Call | None = None
    #: For an embedding, the number of tokens in each text, and the embeddings so far.
    lengths: list[int] = field(default_factory=list)
    embeddings: list[list[float]] = field(default_factory=list)

    @property
    def model(self) -> str:
        return self.order.model


def generation_job(order: GenerationOrder, batcher: Batcher, limits: InputLimits) -> Job:
    """Check and tokenize an order. One without a seed gets one, so that all ranks draw the same tokens."""
    options = order.options | {"details": True}
    if options.get("seed") is None:
        options["seed"] = secrets.randbits(62)
    prompt: Any = order.prompt
    if isinstance(prompt, list) and all(isinstance(item, int) for item in prompt):
        if not all(0 <= token < limits.id_count for token in prompt):
            raise InputError(f"The prompt holds a number that is no token id. Use 0 to {limits.id_count - 1}.")
        prompt = torch.tensor(prompt, dtype=torch.long)
    request = Request(batcher.model, prompt, None, options, default_new_tokens=batcher.model.config.max_sequence_length)
    ids = request.prompts[0]
    if len(ids) > limits.context:
        raise ContextLengthError(
            f"A prompt of {len(ids)} tokens exceeds the context length of {limits.context}. Shorten it."
        )
    if order.score_prompt:
        batcher.check_can_score(request)
    call = Call(request, order.stream, order.score_prompt)
    return Job(order._replace(options=options), len(ids), prompt_ids=ids, rows=len(request.prompts), call=call)


def embedding_job(order: EmbeddingOrder, model: BaseModel, limits: InputLimits) -> Job:
    """Check an order. A text that `model.embed` would cut is refused, since a client would not see the warning."""
    lengths, limit = sentence_embeddings.token_counts(model, order.texts)
    limit = min(limit or limits.context, limits.context)
    for number, length in enumerate(lengths):
        if length > limit:
            raise ContextLengthError(f"Text {number} has {length} tokens, but the model embeds at most {limit}.")
    return Job(order, sum(lengths), lengths=lengths)


def embed_some(job: Job, model: BaseModel, tokens: int) -> bool:
    """Embed a job's next texts, of about this many `tokens` with their padding, and return whether that was all."""
    assert isinstance(job.order, EmbeddingOrder)
    start = len(job.embeddings)
    end = start + 1
    while end < len(job.lengths) and (end + 1 - start) * max(job.lengths[start : end + 1]) <= tokens:
        end += 1
    job.embeddings += model.embed(job.order.texts[start:end]).tolist()
    return end >= len(job.lengths)
