"""The metrics of a causal language model: perplexity and LAMBADA."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Unpack

import numpy as np
import torch

from sat.errors import ConfigError, DataError
from sat.evaluation.batches import Running
from sat.evaluation.checks import check_causal, check_count, check_vocabulary, tokenizer_of, window_for
from sat.evaluation.results import LambadaResult, PerplexityResult
from sat.evaluation.spans import Span, continuation_span, encode_pair, score_spans, sliding_windows
from sat.model.base_model import BaseModel
from sat.model.live_config import live_config

#: Text or token ids, with the words that name it in a message.
Placed = Iterable[tuple[str, Any]]


def perplexity(
    model: BaseModel,
    documents: str | Iterable[Any],
    *,
    window: int | None = None,
    stride: int | None = None,
    limit: int | None = None,
    **running: Unpack[Running],
) -> PerplexityResult:
    """The perplexity per token of a text, or of documents that are each a text or a row of token ids.

    `window` is the model's context length unless given, and `stride` is the window. `limit` counts windows.
    """
    documents = [documents] if isinstance(documents, str) else documents
    placed = ((f"documents[{i}]", document) for i, document in enumerate(documents))
    return placed_perplexity(model, placed, "documents", window, stride, limit, running)


def lambada(
    model: BaseModel,
    passages: Iterable[str],
    *,
    window: int | None = None,
    limit: int | None = None,
    **running: Unpack[Running],
) -> LambadaResult:
    """How well the model predicts each passage's last word, as lm-eval-harness's `lambada_openai` measures it."""
    passages = [passages] if isinstance(passages, str) else passages
    placed = ((f"passages[{i}]", passage) for i, passage in enumerate(passages))
    return placed_lambada(model, placed, "passages", window, limit, running)


def placed_perplexity(
    model: BaseModel,
    documents: Placed,
    source: str,
    window: int | None,
    stride: int | None,
    limit: int | None,
    running: Running,
) -> PerplexityResult:
    check_causal(model)
    check_count("stride", stride)
    check_count("limit", limit)
    window = window_for(model, window)
    stride = stride or window
    if stride > window:
        raise ConfigError(f"stride is {stride}, so a window of {window} would skip tokens. Use at most {window}.")
    spans: list[Span] = []
    tokens, count, partial = 0, 0, False
    for ids in _token_rows(model, documents):
        room = None if limit is None else limit - len(spans)
        windows = sliding_windows(ids, window, stride)
        spans += islice(windows, room)
        if room != 0:
            tokens, count = tokens + len(ids), count + 1
        if partial := next(windows, None) is not None:
            break
    if not spans:
        raise DataError(f"{source}: there is nothing to predict. Give a document of at least two tokens.")
    scored = sum(span.scored for span in spans)
    loss = -math.fsum(score.log_prob for score in score_spans(model, spans, **running)) / scored
    return PerplexityResult(
        perplexity=_exp(loss),
        loss=loss,
        scored_tokens=scored,
        tokens=tokens,
        documents=count,
        windows=len(spans),
        window=window,
        stride=stride,
        partial=partial,
    )


def placed_lambada(
    model: BaseModel, passages: Placed, source: str, window: int | None, limit: int | None, running: Running
) -> LambadaResult:
    check_causal(model)
    check_count("limit", limit)
    window, tokenizer, size = window_for(model, window), tokenizer_of(model), live_config(model).vocab_size
    spans, truncated, rest = [], 0, iter(passages)
    for place, passage in islice(rest, limit):
        # An editor's space or newline at the end would otherwise be the word to predict.
        context, space, word = passage.rstrip().rpartition(" ")
        start, end = encode_pair(tokenizer.encode, context, space + word)
        if not (context.strip() and start and end):
            raise DataError(f"{place}: {passage[:40]!r} has no last word after a space. A passage needs two words.")
        if len(end) > window:
            raise DataError(f"{place}: the last word has {len(end)} tokens, but the window holds {window}. Widen it.")
        check_vocabulary(np.array(start + end), size, place)
        spans.append(continuation_span(start, end, window))
        truncated += len(spans[-1].ids) < len(start) + len(end)
    if not spans:
        raise DataError(f"{source}: there are no passages. Give at least one.")
    partial = next(rest, None) is not None
    scores = score_spans(model, spans, **running)
    correct = sum(score.is_greedy for score in scores)
    return LambadaResult(
        accuracy=correct / len(spans),
        perplexity=_exp(-math.fsum(score.log_prob for score in scores) / len(spans)),
        correct=correct,
        passages=len(spans),
        truncated=truncated,
        window=window,
        partial=partial,
    )


def _token_rows(model: BaseModel, documents: Placed) -> Iterator[Any]:
    size = live_config(model).vocab_size
    for place, document in documents:
        if isinstance(document, str):
            document = tokenizer_of(model).encode(document)
        ids = np.asarray(document.cpu() if isinstance(document, torch.Tensor) else document)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise DataError(f"{place} is neither a text nor a row of token ids. Give a single row as [ids].")
        check_vocabulary(ids, size, place)
        yield ids.astype(np.int32)


def _exp(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf
