"""The work that a server hands to the scheduler, and the updates that come back."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from sat.errors import ContextLengthError, InputError
from sat.generation.batching.batcher import Batcher, Call
from sat.generation.request import Request
from sat.generation.results import Delta, TokenLogprob
from sat.model import sentence_embeddings
from sat.model.base_model import BaseModel

#: The most tokens in an answer that names no maximum, if the model has no context length to set one.
_DEFAULT_NEW_TOKENS = 4096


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


def generation_job(order: GenerationOrder, batcher: Batcher) -> Job:
    """Check and tokenize an order. One without a seed gets one, so that all ranks draw the same tokens."""
    options = order.options | {"details": True}
    if options.get("seed") is None:
        options["seed"] = secrets.randbits(62)
    prompt: Any = order.prompt
    if isinstance(prompt, list) and all(isinstance(item, int) for item in prompt):
        if not all(0 <= token < 2**31 for token in prompt):
            raise InputError("The prompt holds a number that is no token id.")
        prompt = torch.tensor(prompt, dtype=torch.long)
    most = batcher.model.config.max_sequence_length or _DEFAULT_NEW_TOKENS
    request = Request(batcher.model, prompt, None, options, default_new_tokens=most)
    if order.score_prompt:
        batcher.check_can_score(request)
    ids, call = request.prompts[0], Call(request, order.stream, order.score_prompt)
    return Job(order._replace(options=options), len(ids), prompt_ids=ids, rows=len(request.prompts), call=call)


def embedding_job(order: EmbeddingOrder, model: BaseModel) -> Job:
    """Check an order. A text that `model.embed` would cut is refused, since a client would not see the warning."""
    lengths, limit = sentence_embeddings.token_counts(model, order.texts)
    for number, length in enumerate(lengths):
        if limit is not None and length > limit:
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
