"""Decides when each row of a batch stops, and turns its new tokens into text as they arrive."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from sat.generation.results import Delta, FinishReason, TokenLogprob

#: What a tokenizer decodes the first bytes of an unfinished UTF-8 character to.
_REPLACEMENT_CHARACTER = "\ufffd"
#: The prompt's last tokens are decoded with the first new one, whose text can depend on them, as a leading space does.
_CONTEXT_TOKENS = 6
#: Invalid bytes look like an unfinished character however many follow, so a run of them is cut past this many tokens.
_MAX_HELD_TOKENS = 32


class Detokenizer(Protocol):
    """The part of a tokenizer that a row needs."""

    def decode(self, ids: Sequence[int]) -> str: ...


@dataclass(frozen=True)
class StopCriteria:
    """The token sequences and the strings that end a row, once it has more than `min_new_tokens` new tokens."""

    #: An end-of-sequence token is a sequence of length one.
    sequences: tuple[tuple[int, ...], ...]
    strings: tuple[str, ...]
    min_new_tokens: int
    #: Whether the last token that `max_new_tokens` allows is forced, and so is not the model's choice to stop.
    forces_end: bool = False

    @property
    def tokens(self) -> list[int]:
        """The tokens that end a row by themselves."""
        return [sequence[0] for sequence in self.sequences if len(sequence) == 1]


class Row:
    """Follows the new tokens of one prompt: it sets `done` at a stop, and decodes the tokens incrementally.

    Text is held back while it could still be the start of a stop, or part of a character. Without a tokenizer, a row
    gives no text. The token `silent` gives none either.
    """

    def __init__(
        self, stops: StopCriteria, tokenizer: Detokenizer | None, prompt: Sequence[int], silent: int | None = None
    ) -> None:
        self.done = False
        self.finish_reason: FinishReason | None = None
        #: How many tokens the row has been given, with those of its stop.
        self.length = 0
        self._silent = silent
        self._stops = stops
        self._tokenizer = tokenizer
        self._tokens: list[int] = []
        #: How many of the new tokens have been decoded, and the tokens that were decoded last.
        self._decoded_count = 0
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        self._held_text = ""

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _tokens=list(self._tokens))
        return twin

    def allowed_tokens(self, width: int) -> np.ndarray | None:
        """Return bools [width] that say which tokens may come next, or None if any may."""
        return None

    def push(self, token: int) -> str:
        """Add the next token, and return the further text that no later token can change or cut."""
        if self.done:
            return ""
        self._tokens.append(token)
        self.length += 1
        undecided = 0
        for sequence in self._stops.sequences:
            if self._may_stop() and tuple(self._tokens[-len(sequence) :]) == sequence:
                del self._tokens[-len(sequence) :]
                return self.finish()
            undecided = max(undecided, _partial_match(self._tokens, sequence))
        return self._release(self._decode(len(self._tokens) - undecided, is_final=False))

    def finish(self, reason: FinishReason = "stop") -> str:
        """End the row, and return the text that was held back."""
        if self.done:
            return ""
        self.finish_reason = reason
        text = self._release(self._decode(len(self._tokens), is_final=True))
        text += self._held_text
        self.done, self._held_text = True, ""
        return text

    def push_last(self, token: int) -> str:
        """Add the last token that `max_new_tokens` allows, end the row, and return the rest of its text."""
        text = self.push(token) + self.finish("length")
        if self._stops.forces_end:
            self.finish_reason = "length"
        return text

    def _may_stop(self) -> bool:
        return len(self._tokens) > self._stops.min_new_tokens

    def _decode(self, end: int, is_final: bool) -> str:
        """Return the text of the tokens up to `end` that are not decoded yet, unless a later token could change it."""
        pending = [token for token in self._tokens[self._decoded_count : end] if token != self._silent]
        if self._tokenizer is None or not pending:
            return ""
        before = self._tokenizer.decode(self._context)
        text = self._tokenizer.decode(self._context + pending)
        if not is_final and _may_change(self._tokenizer, text):
            return self._decode_settled(end, text) if len(pending) > _MAX_HELD_TOKENS else ""
        self._decoded_count, self._context = end, pending
        if text.startswith(before):
            return text[len(before) :]
        return self._tokenizer.decode(pending)

    def _decode_settled(self, end: int, text: str) -> str:
        """Return the text of a long unfinished run but for its last few tokens, so that no step decodes it all again.

        `text` is that of the context and the run. It is cut where no character spans the cut.
        """
        assert self._tokenizer is not None
        tokens = self._context + self._tokens[self._decoded_count : end]
        for held in range(4, 12):  # a character has at most 4 bytes
            if self._tokenizer.decode(tokens[:-held]) + self._tokenizer.decode(tokens[-held:]) == text:
                return self._decode(end - held, is_final=True)
        return ""

    def _release(self, new_text: str) -> str:
        """Return the text before a stop string, or before an ending that could still grow into one."""
        text = self._held_text + new_text
        starts = [text.index(string) for string in self._stops.strings if string in text]
        if starts and self._may_stop():
            self.done, self.finish_reason, self._held_text = True, "stop", ""
            return text[: min(starts)]
        end = len(text) - max((_partial_match(text, string) for string in self._stops.strings), default=0)
        self._held_text = text[end:]
        return text[:end]


def push_tokens(
    rows: Sequence[Row], tokens: Sequence[int], is_last: bool, logprobs: Sequence[TokenLogprob] | None = None
) -> list[Delta]:
    """Give each unfinished row its token, and return a delta for each of them. The last step ends them all."""
    deltas = []
    for index, row in enumerate(rows):
        if not row.done:
            token = tokens[index]
            text = row.push_last(token) if is_last else row.push(token)
            deltas.append(Delta(index, token, text, logprobs[index] if logprobs else None, row.finish_reason))
    return deltas


def _may_change(tokenizer: Detokenizer, text: str) -> bool:
    """Whether the rest of a character's bytes may follow `text`, or punctuation that removes its last space."""
    if text.endswith(_REPLACEMENT_CHARACTER):
        return True
    is_unsettled = getattr(tokenizer, "is_unsettled", None)
    return is_unsettled is not None and is_unsettled(text)


def _partial_match(items: Sequence[object], stop: Sequence[object]) -> int:
    """Return the length of the longest ending of `items` that is the beginning, but not the whole, of `stop`."""
    for length in range(min(len(items), len(stop) - 1), 0, -1):
        if tuple(items[-length:]) == tuple(stop[:length]):
            return length
    return 0
