"""Implements `model.answer`, which finds the span of a text that answers a question."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sat.errors import InputError
from sat.model.core import HookedModel
from sat.mpu.eval_mode import evaluating
from sat.tokenization.tokenizer import Tokenizer, pad_rows

#: The published models were trained on windows of 384 tokens that overlap by a third.
DEFAULT_WINDOW = 384
_BATCH_SIZE = 16


@dataclass(frozen=True)
class Answer:
    """The span `context[start:end]` that answers a question."""

    text: str
    #: The probability of its first token times that of its last, between 0 and 1.
    score: float
    start: int
    end: int


@dataclass(frozen=True)
class _Window:
    """One input of the model: a question with a stretch of its context."""

    #: The number of the question.
    pair: int
    ids: list[int]
    types: list[int]
    #: The position of the context's first token here, and the characters that each of its tokens covers.
    first: int
    offsets: list[tuple[int, int]]


def answer(
    model: HookedModel, question: Any, context: Any, max_answer_tokens: int, max_length: int | None
) -> Answer | list[Answer]:
    """Return the best span of each context. One question or one context may go with a list of the other."""
    if getattr(model.config, "task_head", None) != "question_answering":
        raise InputError(
            f"This {type(model).__name__} has no head for answers. It needs task_head='question_answering'."
        )
    if not isinstance(model.tokenizer, Tokenizer):
        raise InputError(
            "This model has no tokenizer of sat's, so it cannot find a span of text. Set model.tokenizer to "
            "Tokenizer.from_folder(folder)."
        )
    context_length = model.longest_input() or 1 << 30
    if max_length is None:
        max_length = min(DEFAULT_WINDOW, context_length)
    if type(max_answer_tokens) is not int or max_answer_tokens < 1:
        raise InputError(f"max_answer_tokens is {max_answer_tokens!r}. Use a whole number above 0.")
    if type(max_length) is not int or not 1 <= max_length <= context_length:
        raise InputError(f"max_length is {max_length!r}. Use a whole number from 1 to {context_length}.")
    pairs = _pairs(question, context)
    windows = [w for number, pair in enumerate(pairs) for w in _windows(model.tokenizer, number, *pair, max_length)]
    best: dict[int, Answer] = {}
    for start in range(0, len(windows), _BATCH_SIZE):
        batch = windows[start : start + _BATCH_SIZE]
        for window, logits in zip(batch, _logits(model, batch), strict=True):
            found = _best_span(window, logits, pairs[window.pair][1], max_answer_tokens)
            if window.pair not in best or found.score > best[window.pair].score:
                best[window.pair] = found
    return best[0] if isinstance(question, str) and isinstance(context, str) else list(best.values())


def _pairs(question: Any, context: Any) -> list[tuple[str, str]]:
    questions, contexts = ([given] if isinstance(given, str) else given for given in (question, context))
    for texts in (questions, contexts):
        if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
            raise InputError("answer takes a question and a context, each a string or a list of strings.")
    if isinstance(question, str):
        questions = questions * len(contexts)
    elif isinstance(context, str):
        contexts = contexts * len(questions)
    if len(questions) != len(contexts):
        raise InputError(f"There are {len(questions)} questions and {len(contexts)} contexts. Give each its own.")
    return list(zip(questions, contexts, strict=True))


def _windows(tokenizer: Any, number: int, question: str, context: str, max_length: int) -> Iterator[_Window]:
    """Cut a context into overlapping stretches, so that each fits into `max_length` tokens with its question."""
    try:
        encoding = tokenizer.backend.encode(question, context)
    except TypeError:
        raise InputError(f"Question {number} or its context is not valid Unicode. Check its encoding.") from None
    ids, types, offsets = encoding.ids, encoding.type_ids, encoding.offsets
    inside = [position for position, text in enumerate(encoding.sequence_ids) if text == 1]
    if not inside:
        raise InputError(f"Context {number} is empty, so it holds no answer.")
    first, stop = inside[0], inside[-1] + 1
    room = max_length - (len(ids) - len(inside))
    if room < 1:
        raise InputError(f"Question {number} alone fills the {max_length} tokens of max_length. Shorten it.")
    overlap = room // 3
    for start in range(first, max(stop - overlap, first + 1), room - overlap):
        span = slice(start, min(start + room, stop))
        kept = [values[:first] + values[span] + values[stop:] for values in (ids, types)]
        yield _Window(number, kept[0], kept[1], first, offsets[span])


@torch.no_grad()
def _logits(model: HookedModel, windows: list[_Window]) -> Tensor:
    """Return the start and end logits [windows, length, 2] on the CPU."""
    ids, real = pad_rows([window.ids for window in windows], max(model.config.pad_token_id or 0, 0), left=False)
    inputs = {"attention_mask": real.long()}
    if "token_type_ids" in model.tokenizer("", ""):
        inputs["token_type_ids"] = pad_rows([window.types for window in windows], 0, left=False)[0]
    with evaluating(model):
        return model(ids, **inputs)[0].float().cpu()


def _best_span(window: _Window, logits: Tensor, context: str, max_tokens: int) -> Answer:
    """Return the most likely span of at most `max_tokens` in one window, from its `logits` [length, 2]."""
    count = len(window.offsets)
    # The first token takes part in the softmax, since a model points at it when a window holds no answer.
    candidates = torch.cat([logits[:1], logits[window.first : window.first + count]])
    starts, ends = candidates.log_softmax(0)[1:].unbind(-1)
    max_tokens = min(max_tokens, count)
    # [start, length - 1]
    scores = starts[:, None] + torch.cat([ends, ends.new_full((max_tokens - 1,), -torch.inf)]).unfold(0, max_tokens, 1)
    first, further = divmod(int(scores.argmax()), max_tokens)
    start, end = window.offsets[first][0], window.offsets[first + further][1]
    text = context[start:end]
    start += len(text) - len(text.lstrip())  # a token may include the space before it
    return Answer(context[start:end], float(scores.max().exp()), start, end)
