"""Restricts generated text to a JSON schema or a regular expression.

llguidance follows the text byte by byte, and says which tokens may come next. A row's text is then made of exactly
those bytes, since a tokenizer's own `decode` may remove spaces that the grammar has asked for.
"""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from sat.errors import GrammarError
from sat.generation.grammars import MarkupGrammar, regex_rule, schema_rule
from sat.generation.options import GenerationOptions
from sat.generation.stopping import Row, StopCriteria
from sat.generation.vocabulary import Vocabulary, vocabulary_of

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

#: llguidance takes a token that starts with this byte, which is in no UTF-8 text, for a special one.
_SPECIAL = b"\xff"
#: Otherwise llguidance spells out all text that a grammar forces, at each step and however long it is.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_MAX_ERROR_CHARACTERS = 400
#: A matcher at the start of a text, which is only ever copied, and whether the text's first space is dropped.
_Start = tuple["LLMatcher", bool]
#: The last grammars of each vocabulary, by their rule. A server's request has the same one for each of its prompts.
_RECENT_STARTS: "weakref.WeakKeyDictionary[Vocabulary, dict[str, _Start]]" = weakref.WeakKeyDictionary()
_MAX_RECENT_STARTS = 4


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """Return the exact bytes of a token, which may be a part of a character. An id that no token has gives none."""
    pieces = vocabulary_of(tokenizer).pieces
    return pieces[token] if 0 <= token < len(pieces) else b""


class Grammar:
    """The compiled `json_schema` or `regex` of these `options`, whose `max_new_tokens` must be filled in."""

    def __init__(self, tokenizer: Any, options: GenerationOptions) -> None:
        self._option = "json_schema" if options.regex is None else "regex"
        self._has_markup = isinstance(options.json_schema, MarkupGrammar)
        if self._has_markup:
            rule = options.json_schema.rule
        elif options.regex is None:
            rule = schema_rule(options.json_schema)
        else:
            rule = regex_rule(options.regex)
        self._vocabulary = vocabulary = vocabulary_of(tokenizer)
        #: The steps whose token an option forces. The grammar neither restricts nor reads it.
        self.forced_steps = set()
        if options.forced_bos_token_id is not None:
            self.forced_steps.add(0)
        if options.forced_eos_token_id not in (None, ()) and options.max_new_tokens:
            self.forced_steps.add(options.max_new_tokens - 1)

        with _LOCK:
            recent = _RECENT_STARTS.setdefault(vocabulary, {})
            start = recent.get(rule)
        start = start or self._compile_start(rule)
        with _LOCK:
            recent[rule] = recent.pop(rule, start)
            if len(recent) > _MAX_RECENT_STARTS:
                del recent[next(iter(recent))]
        self._start, drops_space = start
        self.text = _ExactText(vocabulary, drops_space, self._has_markup)

    def new_matcher(self) -> "LLMatcher":
        """Return a matcher at the start of the text."""
        return self._start.deep_copy()

    def next_tokens(self, matcher: "LLMatcher") -> np.ndarray:
        """Return bools that say for each of the tokenizer's ids whether its text may come next."""
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(self._vocabulary.pieces)] != 0
        self.check(matcher)
        return allowed

    def check(self, matcher: "LLMatcher") -> None:
        """Raise if the matcher has failed. It raises nothing itself, and would only allow the end of the text."""
        if matcher.is_error():
            self._fail(matcher.get_error())

    def _compile_start(self, rule: str) -> _Start:
        matcher = self._compile(rule)
        # A SentencePiece model has learnt to begin a text with a space that is no part of it, and would be led astray
        # if it could not.
        drops_space = self._vocabulary.adds_first_space and not self._may_start_with_space(matcher)
        if drops_space:
            matcher = self._compile(f'" "? {rule}')
        self.next_tokens(matcher)  # some grammars fail only now
        return matcher, drops_space

    def _compile(self, rule: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)  # those would quote the text so far
        grammar = LLMatcher.grammar_from_lark(f"{_NO_FORCING}\nstart: {rule}")
        matcher = LLMatcher(_token_tree(self._vocabulary, self._has_markup), grammar, log_level=0, limits=limits)
        self.check(matcher)
        if warnings := matcher.get_grammar_warnings():  # each is about a keyword that would be ignored
            self._fail(warnings[0])
        return matcher

    def _may_start_with_space(self, matcher: "LLMatcher") -> bool:
        if self._option == "json_schema":
            return self._has_markup
        pieces = self._vocabulary.pieces
        allowed = np.frombuffer(matcher.deep_copy().compute_logit_bias(), np.uint8)[: len(pieces)]
        return any(pieces[token].startswith(b" ") for token in np.flatnonzero(allowed))

    def _fail(self, error: str) -> NoReturn:
        raise GrammarError(f"{self._option} cannot be enforced: {_plain_cause(error)}")


class GrammarRow(Row):
    """A `Row` whose text follows a grammar. It ends as soon as nothing may follow, without waiting for an end token."""

    def __init__(self, stops: StopCriteria, grammar: Grammar) -> None:
        super().__init__(stops, grammar.text, ())
        self._grammar = grammar
        self._matcher = grammar.new_matcher()
        self._end_tokens = stops.tokens

    def __copy__(self) -> Self:
        twin = super().__copy__()
        twin._matcher = self._matcher.deep_copy()  # noqa: SLF001
        return twin

    def allowed_tokens(self, width: int) -> np.ndarray | None:
        if self.done or self.length in self._grammar.forced_steps:
            return None
        known = self._grammar.next_tokens(self._matcher)[:width]
        allowed = np.zeros(width, dtype=bool)
        allowed[: len(known)] = known
        allowed[[token for token in self._end_tokens if 0 <= token < width]] = self._matcher.is_accepting()
        return allowed

    def push(self, token: int) -> str:
        if self.done or token in self._end_tokens:
            return super().push(token)
        if self.length in self._grammar.forced_steps:
            return super().push(self._grammar.text.no_text)
        self._matcher.consume_token(token)
        self._grammar.check(self._matcher)
        text = super().push(token)
        return text + self.finish() if self._matcher.is_stopped() else text


@dataclass(frozen=True)
class _ExactText:
    """Decodes tokens to the text that the grammar has read."""

    vocabulary: Vocabulary
    drops_first_space: bool
    spells_special: bool

    @property
    def no_text(self) -> int:
        """An id that decodes to nothing."""
        return len(self.vocabulary.pieces)

    def decode(self, ids: Sequence[int]) -> str:
        text = self.vocabulary.join(ids, self.spells_special).decode(errors="replace")
        return text.removeprefix(" ") if self.drops_first_space else text


class _TokenTable:
    """A vocabulary in the form that llguidance reads.

    Its end token is one of its own after the last id, so that one table serves calls with any end tokens, or none.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, spells_special: bool) -> None:
        self.eos_token_id = len(vocabulary.pieces)
        special = () if spells_special else vocabulary.special
        self.tokens = [
            _SPECIAL + f"<{token}>".encode() if token in special or not piece else piece
            for token, piece in enumerate([*vocabulary.pieces, b""])
        ]

    def __call__(self, text: bytes) -> list[int]:
        """Encode nothing: llguidance needs an encoder only for forcing, which is off."""
        return []


_TOKEN_TREES: "weakref.WeakKeyDictionary[Vocabulary, dict[bool, LLTokenizer]]" = weakref.WeakKeyDictionary()
_LOCK = threading.Lock()


def _token_tree(vocabulary: Vocabulary, spells_special: bool) -> "LLTokenizer":
    """Return llguidance's index of a vocabulary. It takes a moment to build, so all calls and threads share it."""
    from llguidance import LLTokenizer, TokenizerWrapper

    with _LOCK:
        trees = _TOKEN_TREES.setdefault(vocabulary, {})
        if spells_special not in trees:
            trees[spells_special] = LLTokenizer(TokenizerWrapper(_TokenTable(vocabulary, spells_special)))
        return trees[spells_special]


def _plain_cause(error: str) -> str:
    """Return the cause in one of llguidance's errors and what to do, without its quotes from the grammar."""
    if error.startswith("NoExtension"):
        return "no token can continue the text. Check that some text fits it, and that the tokenizer can spell it."
    if "oneOf constraints" in error:
        return "the cases of a oneOf may overlap. Use anyOf, or give each case its own type or const."
    if "limits." in error or "too many" in error.lower():
        return "it is too complex. Use smaller counts of repeats, and fewer alternatives."
    lines = error.splitlines()
    cause = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), lines[0])
    if cause.startswith("at "):  # a place in the Lark grammar, which the user has not written
        cause = cause.partition(": ")[2].rpartition("(in regex): ")[2]
    cause = cause.removeprefix("failed to compile JSON schema: ")
    return f"{cause[:_MAX_ERROR_CHARACTERS].rstrip('.')}. Correct that part, simplify it or leave it out."
