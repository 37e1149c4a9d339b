"""Tokenises a chat so that only its template can write control tokens, and what a caller has typed stays text.

Searching the messages for such tokens would not be enough. A template joins, trims and edits what it is given, and a
normalizer folds characters, so a token can appear that no message holds. It is the template's own tokens that are
marked instead: in each of its strings, a mark takes the place of a token's first character. After rendering, a control
token without its mark is text, however it came about. The marks are lone surrogates, which no valid text has.
"""

import re
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sat.errors import ConfigError, InputError, SatError
from sat.tokenization import sandbox
from sat.tokenization.chat_format import THINK_END, THINK_START
from sat.tokenization.plain_text import PlainText
from sat.tokenization.tokenizer import Tokenizer
from sat.tokenization.turn_end import sample_chats

_SURROGATES = range(0xD800, 0xE000)
_MARK = re.compile("[\ud800-\udfff]")
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
#: What may follow the start of a token in a string that the template then completes: nothing, or a field of a format.
_OPEN_END = r"(?=\Z|%s|\{)"
#: For each tokenizer, what it was like when it was last asked, and the answer.
_FOUND: "weakref.WeakKeyDictionary[Tokenizer, tuple[Any, ControlTokens]]" = weakref.WeakKeyDictionary()


def control_tokens(tokenizer: Any, image_token: str = "") -> "ControlTokens":
    """Return the control tokens of a tokenizer under its present template. They are found once, and then shared."""
    if not isinstance(tokenizer, Tokenizer):
        raise InputError(
            f"escape_special_tokens needs a sat Tokenizer, but the model's is a {type(tokenizer).__name__}. "
            "Set model.tokenizer = Tokenizer.from_folder(FOLDER)."
        )
    template = tokenizer.chat_template
    sources = tuple(template.values()) if isinstance(template, dict) else (template or "",)
    state = (sources, tokenizer.backend, len(tokenizer), tokenizer.special_tokens_map, image_token)
    found = _FOUND.get(tokenizer)
    if found is None or found[0] != state:
        found = _FOUND[tokenizer] = state, ControlTokens(tokenizer, sources, image_token)
    return found[1]


def refuse_marks(value: Any) -> None:
    """Raise if a string at any depth of `value`, a dict's key included, has a character that serves as a mark."""
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            if not item.isascii() and (found := _MARK.search(item)):
                raise InputError(f"The chat is not valid Unicode: it has the lone surrogate {found[0]!r}. Remove it.")
        elif isinstance(item, Mapping | list | tuple | set | frozenset) and id(item) not in seen:
            seen.add(id(item))
            pending += item
            if isinstance(item, Mapping):
                pending += item.values()


class _Marks:
    """Puts a mark of its own on each of the `whole` tokens, and on each of the `starts` that a string leaves open.

    `starts` maps a piece such as "<|" to the tokens that a template builds from it, as in `'<|' + role + '|>'`.
    """

    def __init__(self, whole: Iterable[str], starts: Mapping[str, list[str]]) -> None:
        groups = {token: [token] for token in whole} | dict(starts)
        if len(groups) > len(_SURROGATES):
            raise ConfigError(
                f"The chat template writes over {len(_SURROGATES):,} different special tokens, too many for "
                "escape_special_tokens. Set tokenizer.chat_template."
            )
        self._marks = {text: chr(code) for text, code in zip(groups, _SURROGATES, strict=False)}
        #: The tokens that may start at each mark.
        self.tokens = {mark: groups[text] for text, mark in self._marks.items()}
        longest_first = sorted(groups, key=len, reverse=True)
        choices = [re.escape(text) + (_OPEN_END if text in starts else "") for text in longest_first]
        self._pattern = re.compile("|".join(choices) or "(?!)")

    def __call__(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._marks[found[0]] + found[0][1:], text)

    def removed(self, text: str) -> str:
        """Return `text` with each token's first character back in the place of its mark."""
        return _MARK.sub(lambda found: self.tokens.get(found[0], [found[0]])[0][0], text)


class ControlTokens:
    """The tokens that a caller may not type: the special ones, and the other added tokens that a template marks with.

    It does not change after it is built, so threads may share it. It keeps no reference to `tokenizer`.
    """

    def __init__(self, tokenizer: Tokenizer, sources: Iterable[str], image_token: str = "") -> None:
        self._backend, sources = tokenizer.backend, list(sources)
        strings = [text for source in sources for text in sandbox.strings_in(source)]
        named = {
            name: token
            for name, token in tokenizer.special_tokens_map.items()
            if isinstance(token, str) and any(name in source for source in sources)
        }
        in_strings = "\n".join([*strings, *named.values(), image_token])
        in_samples = sample_chats(tokenizer)
        self._tokens = {
            number: token
            for number, token in self._backend.get_added_tokens_decoder().items()
            if (token.special and token.content.strip())
            or (_is_marker(token.content) and (token.content in in_strings or token.content in in_samples))
        }
        texts = {token.content for token in self._tokens.values()}
        whole = sorted(text for text in texts if text in in_strings or text in (THINK_START, THINK_END))
        with sandbox.rewriting_strings(_Marks(whole, {})):
            unmarked = sample_chats(tokenizer)
        built = {text for text in texts if text in unmarked and text not in named.values()}
        built |= texts & {text.replace(role, other) for text in built for role in _ROLES for other in _ROLES}
        self._marks = _Marks(whole, _starts_of(built, strings))
        #: The template's variables for special tokens, such as `eos_token`, with their marks.
        self.variables = {name: self._marks(token) for name, token in named.items()}
        self._plain = PlainText(tokenizer, self._tokens)

    def marked(self, text: str) -> str:
        """Return `text`, which must not come from a caller, with its control tokens marked as the template's are."""
        return self._marks(text)

    @contextmanager
    def marking(self) -> Iterator[None]:
        """Make a template mark its control tokens inside the `with` block."""
        try:
            with sandbox.rewriting_strings(self._marks):
                yield
        except SatError as error:  # a template may quote a token when it refuses a chat
            raise type(error)(self._marks.removed(str(error))) from None

    def encode(self, marked: str) -> list[int]:
        """Return the ids of a chat that was rendered with marks. Only the marked control tokens get their ids.

        The text is encoded as usual first. A stretch between two marked tokens is encoded again only if it has turned
        out to hold a typed one, so all other text keeps its usual ids.
        """
        text = self._marks.removed(marked)
        encoding = self._backend.encode(text, add_special_tokens=False)
        usual: list[int] = encoding.ids
        ids: list[int] = []
        first_token, first_character, has_typed, strips = 0, 0, False, False
        for index in [index for index, number in enumerate(usual) if number in self._tokens]:
            token, (start, stop) = self._tokens[usual[index]], encoding.token_to_chars(index) or (0, 0)
            mark = _MARK.search(marked, start, stop)
            if mark is None or token.content not in self._marks.tokens[mark[0]]:
                has_typed = has_typed or not self._plain.is_unknown(usual[index], text[start:stop])
                continue
            if has_typed:
                ids += self._as_text(text, first_character, mark.start(), strips, token.lstrip)
            else:
                ids += usual[first_token:index]
            ids.append(usual[index])
            first_token, first_character = index + 1, mark.start() + len(token.content)
            has_typed, strips = False, token.rstrip
        if has_typed:
            return ids + self._as_text(text, first_character, len(text), strips, False)
        return ids + usual[first_token:]

    def _as_text(self, text: str, start: int, stop: int, strips_start: bool, strips_end: bool) -> list[int]:
        """Encode the text between two control tokens, each of which may swallow the white space beside it."""
        stretch = text[start:stop]
        if strips_start:
            stretch = stretch.lstrip()
        if strips_end:
            stretch = stretch.rstrip()
        return self._plain.encode(stretch, is_start=start == 0)


def _is_marker(text: str) -> bool:
    """Return whether an added token is like "<think>" or "[INST]". A word or a run of newlines is ordinary text."""
    return any(map(str.isalpha, text)) and any(not (c.isalnum() or c.isspace() or c == "▁") for c in text)


def _starts_of(built: Iterable[str], strings: list[str]) -> dict[str, list[str]]:
    """Group the tokens that a template builds from parts by the longest start of each that its strings leave open."""
    starts: dict[str, list[str]] = {}
    for token in sorted(built):
        for length in range(len(token) - 1, 0, -1):
            pattern = re.compile(re.escape(token[:length]) + _OPEN_END)
            if any(map(pattern.search, strings)):
                starts.setdefault(token[:length], []).append(token)
                break
    return starts
