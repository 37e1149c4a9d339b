"""Splits an assistant's reply into reasoning, content and tool calls while its text is still arriving.

Text is held back for as long as it could be the start of markup. However the text is cut into pieces, the results add
up to the same reply.
"""

import functools
import re
from typing import NamedTuple

from sat.tokenization.chat_format import THINK_END, THINK_START
from sat.tokenization.tool_calls import SYNTAXES

#: In a regular expression: an operator, or else one thing that matches a character.
_PATTERN_PART = re.compile(r"\(\?[:=!]|\{\d*,?\d*\}|[()|?*+]|(?P<atom>\\.|\[(?:\\.|[^\]])*\]|.)")


class ReasoningTags(NamedTuple):
    """The markup around a reply's reasoning, and any with which its answer begins."""

    start: str
    end: str
    answer: str = ""


#: Those of most families, of Gemma 4, and of gpt-oss.
_TAGS = (
    ReasoningTags(THINK_START, THINK_END),
    ReasoningTags("<|channel>thought", "<channel|>"),
    ReasoningTags("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),
)


def reasoning_tags(template: str) -> ReasoningTags | None:
    """Return the tags that a chat template's source mentions, or None if its model does not reason."""
    return next((tags for tags in _TAGS if tags.start in template or tags.answer + tags.end in template), None)


class ReasoningSplitter:
    """Separates the reasoning with which a reply starts from its answer. The prompt may have opened it already."""

    def __init__(self, tags: ReasoningTags, is_open: bool) -> None:
        self._tags = tags
        self._state = "reasoning" if is_open else "start"
        self._held = ""
        #: Whether the part has had no text yet, so that white space is only the gap after a tag.
        self._is_after_tag = is_open

    def push(self, text: str, is_last: bool) -> tuple[str, str]:
        """Take the next piece, and return the further reasoning and answer that are now certain."""
        self._held += text
        reasoning = ""
        if self._state == "start":
            if self._skip(self._tags.start):
                self._state = "reasoning"
            elif is_last or not self._may_become(self._tags.start):
                self._state = "before answer"
        if self._state == "reasoning":
            reasoning = self._reasoning(is_last)
        if self._state == "before answer":
            has_tag = self._tags.answer and self._skip(self._tags.answer)
            if has_tag or is_last or not self._may_become(self._tags.answer):
                self._state = "answer"
        if self._state != "answer":
            return reasoning, ""
        return reasoning, self._release(len(self._held))

    def _reasoning(self, is_last: bool) -> str:
        before, end, after = self._held.partition(self._tags.end)
        if not end and not is_last:
            before = before[: _start_or_beginning(re.escape(self._tags.end), before, 0)]
        text = self._release(len(before.rstrip()))
        if end:
            self._state, self._held, self._is_after_tag = "before answer", after, True
        return text

    def _may_become(self, tag: str) -> bool:
        return tag.startswith(self._held.lstrip())

    def _skip(self, tag: str) -> bool:
        """If the held text starts with `tag`, drop that and return True."""
        text = self._held.lstrip()
        if text.startswith(tag):
            self._held, self._is_after_tag = text[len(tag) :], True
        return text.startswith(tag)

    def _release(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        if self._is_after_tag:
            text = text.lstrip()
            self._is_after_tag = not text
        return text


class CallSplitter:
    """Separates the content of an answer from the tool calls after it. `syntax` is one of `SYNTAXES`.

    With `only_at_start`, a reply is either content or calls, and a marker in the middle of the content is text.
    """

    def __init__(self, syntax: str, only_at_start: bool = False) -> None:
        self._marker = SYNTAXES[syntax][0]
        if only_at_start:
            self._marker = rf"\A\s*(?:{self._marker})"
        self._text = ""
        #: No call starts before `_clear`. The white space between `_released` and that is dropped if one follows.
        self._released = self._clear = 0
        #: After the last piece: the text from the start of the first call, or "" if there is none.
        self.calls = ""

    def push(self, text: str, is_last: bool) -> str:
        """Take the next piece, and return the further content that is now certain."""
        self._text += text
        if not is_last:
            self._clear = _start_or_beginning(self._marker, self._text, self._clear)
        elif match := re.compile(self._marker).search(self._text, self._clear):
            self._clear, self.calls = match.start(), self._text[match.start() :]
        else:
            return self._text[self._released :]
        content = self._text[self._released : self._clear].rstrip()
        self._released += len(content)
        return content


def _start_or_beginning(pattern: str, text: str, position: int) -> int:
    """Return the first place from `position` at which `pattern` matches, or could match if more text followed."""
    match = _partial_pattern(pattern).search(text, position)
    return len(text) if match is None else match.start()


@functools.cache
def _partial_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a pattern so that the text may end anywhere inside a match. `re` has no partial matching of its own."""
    return re.compile(_PATTERN_PART.sub(lambda part: rf"(?:{part[0]}|\Z)" if part["atom"] else part[0], pattern))
