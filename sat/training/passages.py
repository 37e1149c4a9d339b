"""`Passage`, which is what a task shows of a sample, and its formatting as text with the trained tokens marked."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sat.data_utils.samples import IGNORED, counted, images_between, images_of_sample
from sat.tokenization import Tokenizer

_TRAINED, _READ = "TRAINED", "read"
_GREEN, _PLAIN = "\x1b[32m", "\x1b[0m"
#: A token's text can depend on those before it, as a leading space does, so this many are decoded along with it.
_CONTEXT_TOKENS = 6
#: A shortened passage keeps this many lines at each end, and this many characters at each end of a line.
_KEPT_LINES, _KEPT_CHARACTERS = 5, 50
#: A special token that is repeated, as an image's token is.
_REPEATED = re.compile(r"(<[^<>\s]+>|\[\w+\])\1+")


@dataclass(frozen=True)
class Passage:
    """One sequence of tokens that the model reads, such as a chat, one side of a pair, or an encoder's input."""

    input_ids: Sequence[int]
    #: One for each id, and -100 where the token is not trained. None if the model only reads the passage.
    labels: Sequence[int] | None = None
    #: What the passage is, such as "chosen".
    title: str = ""
    #: The names of its images.
    images: Sequence[str] = ()

    @property
    def trained(self) -> list[bool]:
        """Whether each token is trained."""
        if self.labels is None:
            return [False] * len(self.input_ids)
        return list((np.asarray(self.labels) != IGNORED).tolist())


def next_token_passages(sample: Mapping[str, Any], title: str = "") -> list[Passage]:
    """Return the passages of a sample that has `input_ids`, and perhaps `labels` for predicting the next token.

    A packed row gives one for each place where its `position_ids` start again. The first token of a passage is never
    trained, since nothing comes before it.
    """
    ids = np.asarray(sample["input_ids"]).tolist()
    if np.shape(sample.get("labels", ())) != (len(ids),):
        return [Passage(ids, title=title)]
    labels = np.asarray(sample["labels"]).tolist()
    restarts = np.flatnonzero(np.asarray(sample.get("position_ids", ())) == 0).tolist()
    edges = sorted({0, *restarts, len(ids)})
    images, passages = images_of_sample(sample), []
    for start, stop in itertools.pairwise(edges):
        names = tuple(image.name for image in images_between(images, start, stop))
        passages.append(Passage(ids[start:stop], [IGNORED, *labels[start + 1 : stop]], title, names))
    return passages


def format_passage(
    passage: Passage,
    tokenizer: Tokenizer | None,
    place: str = "",
    *,
    each_token: bool = False,
    shorten: bool = False,
    colour: bool = False,
) -> list[str]:
    """Return a heading and the lines of a passage. Each line is in quotes, after the word "read" or "TRAINED".

    A line ends at a newline, and wherever training starts or stops. The marks are in the margin so that no text can be
    mistaken for one. With `each_token` every token has a line, with its id. Without a tokenizer there are only ids.
    """
    ids, trained = [int(token) for token in passage.input_ids], passage.trained
    size = counted(len(ids), "token")
    if passage.labels is not None:
        size += f", {sum(trained):,} trained"
    name = ", ".join(_escaped(part) for part in (place, passage.title) if part)

    if tokenizer is not None and max(ids, default=0) >= len(tokenizer):
        tokenizer = None  # decoding would skip the ids that have no text
    edges = [i for i in range(len(ids)) if each_token or i == 0 or trained[i] != trained[i - 1]]
    lines = []
    for start, stop in itertools.pairwise([*edges, len(ids)]):
        margin = f"{_TRAINED if trained[start] else _READ:<8}"
        if each_token:
            margin += f"{ids[start]:>7} "
        text = _decode(tokenizer, ids, start, stop)
        if passage.images:
            text = _REPEATED.sub(lambda run: f"{run[1]}(x{len(run[0]) // len(run[1])})", text)
        pieces = [text] if each_token else text.splitlines(keepends=True) or [""]
        for piece in pieces:
            line = f"    {margin}{_quoted(piece, shorten)}"
            lines.append(f"{_GREEN}{line}{_PLAIN}" if colour and trained[start] else line)
    if shorten and len(lines) > 2 * _KEPT_LINES + 1:
        lines[_KEPT_LINES:-_KEPT_LINES] = [f"    ({len(lines) - 2 * _KEPT_LINES:,} more lines)"]
    images = [f"    {'image':<8}{_escaped(image)}" for image in passage.images]
    return [f"  {name}: {size}" if name else f"  {size}", *images, *lines]


def _decode(tokenizer: Tokenizer | None, ids: list[int], start: int, stop: int) -> str:
    """Return the text of `ids[start:stop]` with its special tokens, or without a tokenizer the ids themselves."""
    if tokenizer is None:
        return " ".join(map(str, ids[start:stop]))
    context = ids[max(start - _CONTEXT_TOKENS, 0) : start]
    before, text, alone = tokenizer.backend.decode_batch(
        [context, context + ids[start:stop], ids[start:stop]], skip_special_tokens=False
    )
    return str(text[len(before) :] if text.startswith(before) else alone)


def _quoted(text: str, shorten: bool) -> str:
    if shorten and len(text) > 2 * _KEPT_CHARACTERS + 10:
        return f'"{_escaped(text[:_KEPT_CHARACTERS])}" ... "{_escaped(text[-_KEPT_CHARACTERS:])}"'
    return f'"{_escaped(text)}"'


def _escaped(text: str) -> str:
    r"""Write backslashes and all invisible characters as Python does, such as `\n` and `\x1b`."""
    return "".join(c if c.isprintable() and c != "\\" else ascii(c)[1:-1] for c in text)
