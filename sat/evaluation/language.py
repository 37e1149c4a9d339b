"""The metrics of a causal language model: perplexity and LAMBADA.

Both rest on `score_spans`, which gives the log-probability of the last tokens of a sequence, given the earlier ones.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch

from sat.data_utils.samples import SampleImage, image_keywords, images_between
from sat.errors import ConfigError, DataError, InputError
from sat.evaluation.results import LambadaResult, PerplexityResult
from sat.evaluation.running import (
    RunOptions,
    check_causal,
    check_no_nan,
    check_positive,
    check_vocabulary,
    device_of,
    run_batches,
    tokenizer_of,
    window_for,
)
from sat.model import fast_paths
from sat.model.base_model import BaseModel
from sat.model.head_scores import check_targets, checked_logits
from sat.model.loss import full_pass
from sat.model.settings import live_config
from sat.ops.log_probs import chunk_spans
from sat.ops.masks import MaskSpec
from sat.ops.precision import at_least_fp32
from sat.tokenization.tokenizer import pad_rows

#: Pairs of a name for error messages, such as "a.jsonl, line 3", and a document, which is text, token ids or `Answers`.
NamedDocuments = Iterable[tuple[str, Any]]


class Span(NamedTuple):
    """A sequence of token ids whose last `scored` tokens are to be predicted. The model reads all but the last one."""

    ids: Sequence[int]
    scored: int
    images: Sequence[SampleImage] = ()


class Answers(NamedTuple):
    """A document of which only some tokens are scored, such as the answers in a conversation."""

    ids: np.ndarray
    #: For each id, whether it is scored.
    mask: np.ndarray
    images: Sequence[SampleImage] = ()


class Score(NamedTuple):
    """How well a model predicted the scored tokens of a `Span`."""

    #: The sum of the scored tokens' log-probabilities.
    log_prob: float
    #: Whether every scored token is the model's most likely one.
    is_greedy: bool


def perplexity(
    model: BaseModel,
    documents: str | Iterable[Any],
    *,
    window: int | None = None,
    stride: int | None = None,
    limit: int | None = None,
    **running: Unpack[RunOptions],
) -> PerplexityResult:
    """Return a model's perplexity per token on a text, or on documents that are each a text or a row of token ids.

    Each document is scored on its own, in windows of `window` tokens that start `stride` apart. The window defaults to
    the model's context length, and the stride to the window. `limit` scores only that many windows.
    """
    documents = [documents] if isinstance(documents, str) else documents
    named = ((f"documents[{i}]", document) for i, document in enumerate(documents))
    return perplexity_of_named(model, named, "documents", window, stride, limit, running)


def lambada(
    model: BaseModel,
    passages: Iterable[str],
    *,
    window: int | None = None,
    limit: int | None = None,
    **running: Unpack[RunOptions],
) -> LambadaResult:
    """Return how often a model predicts each passage's last word, as lm-eval-harness's `lambada_openai` measures it."""
    passages = [passages] if isinstance(passages, str) else passages
    named = ((f"passages[{i}]", passage) for i, passage in enumerate(passages))
    return lambada_of_named(model, named, "passages", window, limit, running)


def perplexity_of_named(
    model: BaseModel,
    documents: NamedDocuments,
    source: str,
    window: int | None,
    stride: int | None,
    limit: int | None,
    running: RunOptions,
) -> PerplexityResult:
    """Compute `perplexity` on documents that come with names for error messages. `source` names them all."""
    check_causal(model)
    check_positive("stride", stride)
    check_positive("limit", limit)
    window = window_for(model, window)
    stride = stride or window
    if stride > window:
        raise ConfigError(f"stride is {stride}, so a window of {window} would skip tokens. Use at most {window}.")
    spans: list[Span] = []
    tokens, count, partial = 0, 0, False
    for place, (ids, mask, images) in _token_rows(model, documents):
        room = None if limit is None else limit - len(spans)
        if mask is None or mask.all():
            windows = sliding_windows(ids, window, stride)
        else:
            windows = _answer_windows(Answers(ids, mask, images), window, stride, place)
        spans += islice(windows, room)
        if room != 0:
            tokens, count = tokens + len(ids), count + 1
        partial = next(windows, None) is not None
        if partial:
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


def lambada_of_named(
    model: BaseModel, passages: NamedDocuments, source: str, window: int | None, limit: int | None, running: RunOptions
) -> LambadaResult:
    """Compute `lambada` on passages that come with names for error messages. `source` names them all."""
    check_causal(model)
    check_positive("limit", limit)
    window, tokenizer, size = window_for(model, window), tokenizer_of(model), live_config(model).vocab_size
    spans, truncated, rest = [], 0, iter(passages)
    for place, passage in islice(rest, limit):
        # Without rstrip, a trailing space or newline would be taken as the word to predict.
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


def _token_rows(model: BaseModel, documents: NamedDocuments) -> Iterator[tuple[str, tuple[Any, Any, Any]]]:
    """Yield each document's place, and its ids as int32 with any mask and images. Tokenise text, and check the ids."""
    size = live_config(model).vocab_size
    for place, document in documents:
        mask: Any = None
        images: Sequence[SampleImage] = ()
        if isinstance(document, Answers):
            document, mask, images = document
        elif isinstance(document, str):
            document = _encode(tokenizer_of(model), document)
        ids = np.asarray(document.cpu() if isinstance(document, torch.Tensor) else document)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise DataError(f"{place} is neither a text nor a row of token ids. Give a single row as [ids].")
        check_vocabulary(ids, size, place)
        yield place, (ids.astype(np.int32), mask, images)


def _encode(tokenizer: Any, text: str) -> list[int]:
    """Tokenise a text, with one start token even if a chat template has already put one in it."""
    ids: list[int] = tokenizer.encode(text)
    is_doubled = ids[:2] == [getattr(tokenizer, "bos_token_id", None)] * 2 and ids[:1] == tokenizer.encode("")[:1]
    return ids[1:] if is_doubled else ids


def _exp(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf


def score_spans(model: BaseModel, spans: Sequence[Span], **running: Unpack[RunOptions]) -> list[Score]:
    """Return the score of each span, in order. The spans are run in batches of similar length."""
    check_causal(model)
    return run_batches(
        model, spans, [len(span.ids) - 1 for span in spans], functools.partial(_score_batch, model), **running
    )


def sliding_windows(ids: Sequence[int], window: int, stride: int) -> Iterator[Span]:
    """Yield windows of `window` tokens that start every `stride` tokens, so that no token is scored twice.

    Each window scores the tokens that no earlier one held. Its first token has no context, and is never scored.
    """
    done = 0
    for start in range(0, len(ids), stride):
        end = min(start + window, len(ids))
        scored = end - max(done, start + 1)
        if scored:
            yield Span(ids[start:end], scored)
        if end == len(ids):
            return
        done = end


def _answer_windows(document: Answers, window: int, stride: int, place: str) -> Iterator[Span]:
    """Yield a span for each run of tokens in `mask`, with as much of the text before it as fits in `window` tokens.

    A run that is too long for that is scored in parts, each of `stride` tokens or half a window, whichever is less.
    No answer is scored without the images before it.
    """
    ids: Any = document.ids
    mask, images = document.mask, document.images
    edges = np.flatnonzero(np.diff(np.concatenate([[0, 0], mask[1:], [0]]))).tolist()  # no token predicts the first
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        step = stop - start if stop - start < window else min(stride, max(window // 2, 1))
        for begin in range(start, stop, step):
            end = min(begin + step, stop)
            first = max(end - window, 0)
            if images and images[0].start < first:
                raise DataError(
                    f"{place}: an answer and the images before it take {stop - images[0].start:,} tokens, but the "
                    f"window holds {window:,}. Widen it, or remove the record."
                )
            yield Span(ids[first:end], end - begin, images_between(images, first, end))


def encode_pair(encode: Callable[[str], list[int]], context: str, continuation: str) -> tuple[list[int], list[int]]:
    """Return the ids of a context and of its continuation, split as lm-eval-harness splits them.

    Tokenizers attach a space to the word after it, and some add one at the start of a text. So trailing spaces of the
    context go to the continuation, which is tokenised together with the context and not on its own.
    """
    start = encode(context.rstrip())
    return start, encode(context + continuation)[len(start) :]


def continuation_span(context: list[int], continuation: list[int], window: int) -> Span:
    """Return a span that scores `continuation`, dropping the start of `context` to fit in `window` tokens."""
    if len(continuation) > window:
        raise InputError(f"{len(continuation)} tokens are to be predicted, but the window holds {window}. Widen it.")
    return Span((context + continuation)[-window - 1 :], len(continuation))


def _score_batch(model: BaseModel, spans: list[Span]) -> list[Score]:
    ids, real = (x.to(device_of(model)) for x in pad_rows([span.ids for span in spans], 0, left=False))
    counts = [span.scored for span in spans]
    reads = real[:, 1:]  # [batch, length - 1]: the positions that have a next token
    left_to_read = reads.flip(1).cumsum(1).flip(1)
    scored = reads & (left_to_read <= ids.new_tensor(counts)[:, None])
    padding = MaskSpec(None if reads.all() else reads, causal=True)
    keywords = image_keywords(ids[:, :-1], [span.images for span in spans])
    values, hits = _predict(model, ids[:, :-1], padding, scored, ids[:, 1:][scored], keywords)
    check_no_nan(model, values)
    rows = zip(values.cpu().double().split(counts), hits.cpu().split(counts), strict=True)
    return [Score(float(row.sum()), bool(right.all())) for row, right in rows]


def _predict(
    model: BaseModel,
    ids: torch.Tensor,
    padding: MaskSpec,
    scored: torch.Tensor,
    targets: torch.Tensor,
    keywords: dict[str, Any],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each target's log-probability, and whether it is the model's most likely token, both [targets].

    `ids` and the boolean `scored` are [batch, length]. Only the scored positions are projected onto the vocabulary.
    `model.log_probs` is not used because it gives no argmax, and would spend a position of the context on the last
    target.
    """
    transformer = model.transformer

    def pick(states: torch.Tensor, head: Callable[[torch.Tensor], torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        if states.size(1) != ids.size(1):
            raise InputError(f"The model gives {states.size(1)} positions for {ids.size(1)} tokens, not one for each.")
        states, values, hits = states[scored], [], []
        for rows in chunk_spans(len(states), model.config.vocab_size, states.device) or [slice(0)]:
            logits, wanted = at_least_fp32(head(states[rows])), targets[rows]
            check_targets(wanted, logits.size(-1))
            values.append(logits.log_softmax(-1).gather(1, wanted[:, None])[:, 0])
            hits.append(logits.argmax(-1) == wanted)
        return torch.cat(values), torch.cat(hits)

    def project(hidden: torch.Tensor) -> torch.Tensor:
        return checked_logits(model, transformer.head(hidden[None], {"parallel_output": False}))[0]

    if fast_paths.needs_all_positions(model):
        return pick(full_pass(model, ids, None, padding, keywords)[0], lambda logits: logits)
    return transformer.run_pass(
        model.mixin_stack.binding, lambda: pick(transformer.encode(ids, None, padding, keywords)[0], project)
    )
