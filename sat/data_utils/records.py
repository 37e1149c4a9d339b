"""Samples that are kept in the cache as two documents each."""

import bisect
from collections.abc import Callable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sat.data_utils.formats.encoding import tokenizer_digest
from sat.data_utils.formats.sources import Source, find_files, name_of
from sat.data_utils.samples import Samples, check_share, position_in, span_of
from sat.data_utils.storage.cache import Cache, digest_of
from sat.data_utils.storage.store import Piece, Stored, write_pieces
from sat.errors import DataError

if TYPE_CHECKING:
    from sat.tokenization import Tokenizer

#: Yields two pieces for each record of a file, and notes what it likes in the dict.
Reader = Callable[[Path, dict[str, int]], Iterator[Piece]]


class Records(Samples):
    """`share` takes a run of neighbours, so that records with one prompt seldom land on both sides of a split."""

    def __init__(
        self, source: Source, read: Reader, tokenizer: "Tokenizer", key: Any, share: tuple[float, float], cache: Cache
    ) -> None:
        paths, share = find_files(source), check_share(share)
        key = [
            key,
            tokenizer_digest(tokenizer),
            tokenizer.chat_template,
            tokenizer.bos_token_id,
            tokenizer.eos_token_id,
        ]
        self._name, self._files, self._notes = name_of(source, paths), list[Stored](), list[dict[str, int]]()
        for path in paths:

            def write(folder: Path, path: Path = path) -> dict[str, Any]:
                notes: dict[str, int] = {}
                return write_pieces(folder, read(path, notes)) | {"notes": notes}

            entry = cache.entry("records", [cache.digest(path), path.suffixes, key], write)
            self._files.append(Stored(path, entry, "line"))
            self._notes.append(entry.facts["notes"])
        self._firsts = [0, *accumulate(len(file) // 2 for file in self._files)]
        self._span = span_of(share, self._firsts[-1])
        if not self._span:
            fix = "Take a larger share" if self._firsts[-1] else "Add some"
            raise DataError(f"{self._name} has {self._firsts[-1]} records, and so none between {share}. {fix}.")
        self.fingerprint = digest_of([file.digest(cache) for file in self._files], share)[:16]

    def __len__(self) -> int:
        return len(self._span)

    def _locate(self, index: int) -> tuple[Stored, int]:
        """The file, and the number of the first of the two documents."""
        at = self._span[position_in(len(self), index)]
        file = bisect.bisect_right(self._firsts, at) - 1
        return self._files[file], 2 * (at - self._firsts[file])
