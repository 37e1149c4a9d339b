"""One row's new tokens: when it stops, and its text as that becomes final."""

from collections.abc import Sequence
from dataclasses import dataclass

from sat.generation.protocol import TextCodec

_INCOMPLETE = "\ufffd"
# How a token reads can depend on those before it, as with a leading space.
_CONTEXT = 6


@dataclass(frozen=True)
class Stops:
    #: An end token is a sequence of one.
    sequences: tuple[tuple[int, ...], ...]
    strings: tuple[str, ...]
    min_new_tokens: int

    @property
    def tokens(self) -> list[int]:
        return [sequence[0] for sequence in self.sequences if len(sequence) == 1]


class Row:
    """Without a tokenizer, a row only tracks whether it has stopped."""

    def __init__(self, stops: Stops, tokenizer: TextCodec | None, prompt: Sequence[int]) -> None:
        self.done = False
        self._stops, self._tokenizer = stops, tokenizer
        self._new: list[int] = []
        self._decoded = 0
        self._context = list(prompt[-_CONTEXT:])
        self._held = ""

    def __copy__(self) -> "Row":
        twin = Row(self._stops, self._tokenizer, ())
        vars(twin).update(vars(self), _new=list(self._new))
        return twin

    def push(self, token: int) -> str:
        """Take the next token. Returns the text that no later token can change or cut."""
        if self.done:
            return ""
        self._new.append(token)
        may_stop = len(self._new) > self._stops.min_new_tokens
        for sequence in self._stops.sequences if may_stop else ():
            if tuple(self._new[-len(sequence) :]) == sequence:
                del self._new[-len(sequence) :]
                return self.finish()
        undecided = max((_overlap(self._new, sequence) for sequence in self._stops.sequences), default=0)
        return self._release(self._decode(len(self._new) - undecided, final=False), may_stop)

    def finish(self) -> str:
        """Stop, and return the text that was held back."""
        if self.done:
            return ""
        text = self._release(self._decode(len(self._new), final=True), len(self._new) > self._stops.min_new_tokens)
        self.done, held, self._held = True, self._held, ""
        return text + held

    def _decode(self, end: int, final: bool) -> str:
        pending = self._new[self._decoded : end]
        if self._tokenizer is None or not pending:
            return ""
        before, text = self._tokenizer.decode(self._context), self._tokenizer.decode(self._context + pending)
        # The rest of a character's bytes may follow, or a mark that swallows a space.
        if not final and (text.endswith(_INCOMPLETE) or getattr(self._tokenizer, "is_unsettled", _never)(text)):
            return ""
        self._decoded, self._context = end, pending
        return text[len(before) :] if text.startswith(before) else self._tokenizer.decode(pending)

    def _release(self, text: str, may_stop: bool) -> str:
        text = self._held + text
        found = [at for string in self._stops.strings if (at := text.find(string)) >= 0]
        if found and may_stop:
            self.done, self._held = True, ""
            return text[: min(found)]
        safe = len(text) - max((_overlap(text, string) for string in self._stops.strings), default=0)
        self._held = text[safe:]
        return text[:safe]


def _never(text: str) -> bool:
    return False


def _overlap(items: Sequence[object], stop: Sequence[object]) -> int:
    """The length of the longest end of `items` that could still grow into `stop`."""
    lengths = range(min(len(items), len(stop) - 1), 0, -1)
    return next((n for n in lengths if tuple(items[-n:]) == tuple(stop[:n])), 0)
