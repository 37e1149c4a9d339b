"""Samples from documents that have a loss mask, such as chats. Each answer is learnt once, after its prompt.

An answer is a run of tokens that are learnt, and its prompt is everything before it, earlier answers included.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sat.data_utils.corpus import Corpus, CorpusSamples, Windowing
from sat.data_utils.samples import IGNORED, LISTED_PLACES, Omission, checked_index, counted, images_between
from sat.data_utils.storage.cache import Cache, digest_of
from sat.errors import DataError

#: What can happen to a document, each with the noun that is counted and the phrase for the log.
_OMISSIONS = {
    "prompt": ("answer", "cut the start off the prompt of {}"),
    "answer": ("answer", "cut the end off {}"),
    "images": ("answer", "left out {} whose images do not fit into seq_length"),
    "unlabelled": ("document", "left out {} with nothing to learn"),
}


class Piece(NamedTuple):
    """The part of a document that makes one sample, as positions in that document."""

    start: int
    stop: int
    #: Labels before this position are dropped, because another sample learns them.
    learn_from: int
    #: The keys of `_OMISSIONS` for what was cut.
    cuts: tuple[str, ...] = ()


def cut_at_answers(is_learnt: np.ndarray, length: int) -> Iterator[Piece]:
    """Cut a document whose loss mask is `is_learnt` [tokens] into samples of at most `length` tokens.

    The first sample has all the answers that fit after their whole prompt. Each later answer gets a sample of its own,
    with as much of its prompt as fits. If that would be under a quarter of the sample, the answer is too long: then the
    prompt gets up to half of the sample, and the answer loses its end, and so its end token.
    """
    # A first token has nothing to be predicted from, so it counts as prompt.
    edges = np.flatnonzero(np.diff(is_learnt[1:], prepend=False, append=False)) + 1
    answers = edges.reshape(-1, 2).tolist()
    fitting = [end for _, end in answers if end <= length]
    if fitting:
        yield Piece(0, len(is_learnt) if len(is_learnt) <= length else fitting[-1], 0)
    for begin, end in answers[len(fitting) :]:
        kept = length - (end - begin)  # of the prompt's tokens
        if kept < min(begin, length / 4):
            kept = min(begin, length // 2)
        start = begin - kept
        cuts = []
        if start > 0:
            cuts.append("prompt")
        if start + length < end:
            cuts.append("answer")
        yield Piece(start, min(start + length, end), begin, tuple(cuts))


def keep_images(piece: Piece, first_image: int, length: int) -> Piece | None:
    """Move a piece back until it has all of its prompt's images, or return None if its answer then has no room.

    An answer that was learnt without an image would teach the model to make things up. `first_image` is the position at
    which the document's first image starts.
    """
    start = max(first_image - 1, 0)  # the start token may take the first position
    if piece.start <= start:
        return piece
    stop = min(start + length, piece.stop)
    if stop <= piece.learn_from:
        return None
    cuts = ["prompt"] if start > 0 else []
    if stop < piece.stop or "answer" in piece.cuts:
        cuts.append("answer")
    return Piece(start, stop, piece.learn_from, tuple(cuts))


class AnswerSamples(CorpusSamples):
    """A language-modelling dataset of documents with a loss mask. A document that fits is one sample.

    A longer one is cut by `cut_at_answers`. If it begins with `start_id`, so does each of its samples, since a model
    that expects a start token reads badly without one. A document that has no prompt is plain text, and goes into the
    windows of `windowing`. An image is never cut, and an answer is never learnt without the images before it.
    """

    def __init__(
        self,
        name: str,
        corpus: Corpus,
        windowing: Windowing,
        share: tuple[float, float],
        start_id: int | None,
        cache: Cache,
    ) -> None:
        super().__init__(name, corpus, windowing, share)
        self._start_id = start_id
        entry = cache.entry("answers", self._key, self._write_pieces)
        self._table, self._omitted = entry.array("pieces"), entry.metadata["omitted"]
        self._count = len(self._table) // 3
        #: What `fingerprint` was in the releases that cut every long document into plain windows.
        self.windows_fingerprint = self.fingerprint
        if entry.metadata["has_long_prompted"]:
            self.fingerprint = digest_of(self._key, "cut at answers", start_id)[:16]
        if not self._count and (unfit := self._omitted.get("images", {}).get("documents")):
            raise DataError(
                f"{name} gives no sample, because its images take all of seq_length, {windowing.length}: those of "
                f"{corpus.place(unfit[0])} end at token {corpus.images(unfit[0])[-1].stop:,}. Raise seq_length, or let "
                "the image_processor make fewer tiles."
            )
        self._check_not_empty()

    def _each_document(self) -> Iterator[tuple[int, int, int]]:
        """Yield the number of each document in the share, and the positions at which it starts and stops."""
        for first, edges in self._document_edges():
            for document, (begin, end) in enumerate(itertools.pairwise(edges.tolist()), first):
                yield document, begin, end

    def _write_pieces(self, folder: Path) -> dict[str, Any]:
        """Write each sample's `Piece`, as positions in the corpus, into a cache entry, and count what was cut."""
        omitted: dict[str, Any] = {kind: {"count": 0, "documents": []} for kind in _OMISSIONS}
        has_long_prompted = False
        with open(folder / "pieces", "wb") as output:
            for document, begin, end in self._each_document():
                is_learnt = self._corpus.loss_mask(document)
                if is_learnt[1:].all():
                    numbers = np.arange(self._windowing.count(end - begin))
                    windows = zip(*self._windowing.window(0, end - begin, numbers), strict=True)
                    pieces = [Piece(start, stop, 0) for start, stop in windows]
                else:
                    pieces = list(cut_at_answers(is_learnt, self._windowing.length))
                    has_long_prompted |= bool(pieces) and end - begin > self._windowing.length
                left_out = [] if pieces else ["unlabelled"]
                if end - begin > self._windowing.length and (images := self._corpus.images(document)):
                    moved = [keep_images(piece, images[0].start, self._windowing.length) for piece in pieces]
                    pieces = [piece for piece in moved if piece is not None]
                    left_out += ["images"] * moved.count(None)
                output.write((begin + np.array([piece[:3] for piece in pieces], "<i8")).tobytes())
                for kind in [*(cut for piece in pieces for cut in piece.cuts), *left_out]:
                    omitted[kind]["count"] += 1
                    examples = omitted[kind]["documents"]
                    if len(examples) < LISTED_PLACES and document not in examples:
                        examples.append(document)
        return {"omitted": omitted, "has_long_prompted": has_long_prompted}

    def _span(self, index: int) -> tuple[int, int]:
        start, stop = self._table[3 * index : 3 * index + 2].tolist()
        return start, stop

    def lengths(self, start: int, stop: int) -> np.ndarray:
        pieces = self._table.read(3 * start, 3 * stop).reshape(-1, 3)
        return pieces[:, 1] - pieces[:, 0]

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = checked_index(self._count, index)
        start, stop, learn_from = self._table[3 * index : 3 * index + 3].tolist()
        ids, labels = self._corpus.read(start, stop)
        prompt_length = max(learn_from - start, 0)
        labels[:prompt_length] = IGNORED
        document = self._corpus.document_at(start)
        begin = int(self._corpus.starts[document])
        if prompt_length > 1 and self._corpus.read(begin, begin + 1)[0][0] == self._start_id:
            ids[0] = self._start_id
        sample: dict[str, Any] = {"input_ids": ids, "labels": labels}
        if images := images_between(self._corpus.images(document), start - begin, stop - begin):
            sample["images"] = images
        return sample

    def omissions(self) -> list[Omission]:
        found = []
        for kind, (noun, phrase) in _OMISSIONS.items():
            if count := self._omitted.get(kind, {}).get("count"):
                places = [self._corpus.place(document) for document in self._omitted[kind]["documents"]]
                found.append(Omission(phrase.format(counted(count, noun)), count, places))
        return found

    def _manner(self) -> str:
        return ", trained on the responses"
