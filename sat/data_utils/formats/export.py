"""Text and JSONL to a Megatron `.bin` and `.idx`."""

import os
import shutil
import stat
import struct
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from sat.data_utils.formats.dialogue import is_dialogue
from sat.data_utils.formats.encoding import Encoder, Split, jsonl_texts, plain_texts
from sat.data_utils.formats.megatron import DTYPES, MAGIC
from sat.data_utils.formats.sources import Source, detect, find_files
from sat.data_utils.storage import pairs
from sat.data_utils.storage.reading import first_record
from sat.data_utils.storage.store import Piece
from sat.errors import ConfigError, DataError, DestinationExistsError, listing, named_if_full

if TYPE_CHECKING:
    from sat.tokenization import Tokenizer


_UINT16, _INT32 = 8, 4
_UINT16_BELOW = 65_500  # Megatron's rule
# A sequence's length has 32 bits, so a longer document is several sequences.
_LONGEST_SEQUENCE = 1 << 30


class Written(NamedTuple):
    documents: int
    tokens: int
    dtype: str


class Export:
    """Checks what it can when it is made, so that a mistake shows before a tokenizer is fetched."""

    def __init__(
        self,
        sources: Sequence[Source],
        prefix: Source,
        *,
        key: str | None = None,
        split: Split | None = None,
        overwrite: bool = False,
    ) -> None:
        name = os.path.expanduser(prefix)
        if os.path.basename(name) in ("", ".", ".."):
            raise ConfigError(f"--out {prefix} is a folder. Add a name for the two files: {Path(name, 'corpus')}")
        name = name[:-4] if name.endswith((".bin", ".idx")) else name
        self.bin, self.index = Path(f"{name}.bin"), Path(f"{name}.idx")
        self._key, self._split, self._overwrite = key, split, overwrite
        pairs.finish_interrupted(self.bin.parent)
        self._check_destination()
        paths = [path for source in sources for path in find_files(source)]
        # The folder that is read may hold the output of an earlier run.
        self._inputs = [(path, detect(path)) for path in paths if path.resolve() != self.index.resolve()]
        if paths and not self._inputs:
            raise DestinationExistsError(f"{self.bin} is both the input and the output. Give text or JSONL.")
        for path, form in self._inputs:
            self._check_input(path, form)

    def _check_input(self, path: Path, form: str) -> None:
        if form not in ("text", "jsonl"):
            raise DataError(f"{path} holds token ids already, and can be trained on as it is. Give text or JSONL.")
        if path.resolve() == self.bin.resolve():
            raise DestinationExistsError(f"{path} is both an input and the output. Choose another --out.")
        if form == "text" and self._key is not None:
            raise ConfigError(f"--key names a field of JSONL, but {path} is plain text. Leave it out.")
        if form == "jsonl" and self._split is not None:
            raise ConfigError(f"--split is for plain text, but {path} is JSONL, a document to a line. Leave it out.")
        if form == "jsonl" and self._key is None and is_dialogue(first_record(path)[1]):
            raise DataError(
                f"{path} holds prompts and responses, and Megatron's format cannot mark which is which. "
                "Train on the file as it is, or name one field with --key."
            )

    def _check_destination(self) -> None:
        present = [path for path in (self.bin, self.index) if os.path.lexists(path)]
        if folders := [path for path in present if path.is_dir()]:
            raise DestinationExistsError(f"{folders[0]} is a folder. Choose another --out.")
        if present and not self._overwrite:
            raise DestinationExistsError(
                f"This would replace {listing(present)}. Choose another --out, or --overwrite."
            )

    def write(self, tokenizer: "Tokenizer", end: int | None) -> Written:
        """Each document is closed with `end`, if that is given."""
        code = _UINT16 if max(tokenizer.backend.get_vocab().values()) + 1 < _UINT16_BELOW else _INT32
        stage = pairs.stage_for(self.bin)
        stage.mkdir(parents=True, exist_ok=True)  # that of a run that was killed is used again
        lock = FileLock(stage / "lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise DestinationExistsError(f"Another process is writing {self.bin}. Wait for it to end.") from None
        try:
            self._create_files(stage)
            written = _write_pair(stage, self._pieces(Encoder(tokenizer), end), code)
            if not written.tokens:
                raise DataError(f"There is no text in {listing(path for path, _ in self._inputs) or 'the input'}.")
            self._check_destination()
            pairs.commit(stage)
            return written
        except OSError as error:
            raise named_if_full(error, self.bin)  # noqa: B904
        finally:
            lock.release()
            if not (stage / "commit").exists():
                shutil.rmtree(stage, ignore_errors=True)

    def _create_files(self, stage: Path) -> None:
        """Ids give away the text, so from the start they are closed to anyone who cannot read every input."""
        mode = 0o666
        for path, _ in self._inputs:
            mode &= _mode_for_copy(path, stage)
        for name in ("bin", "idx"):
            (stage / name).unlink(missing_ok=True)
            (stage / name).touch(mode)

    def _pieces(self, encoder: Encoder, end: int | None) -> Iterator[Piece]:
        for path, form in self._inputs:
            is_plain = form == "text"
            texts = plain_texts(path, self._split or "file") if is_plain else jsonl_texts(path, self._key or "text")
            yield from encoder.pieces(texts, path, end)


def _mode_for_copy(source: Path, folder: Path) -> int:
    """The widest mode for a new file in `folder` that shows it to nobody from whom `source` is hidden."""
    source, folder = source.resolve(), folder.resolve()
    # A closed folder hides the source too, but says nothing if the new file is also inside it.
    needs = {source: stat.S_IROTH} | {above: stat.S_IXOTH for above in source.parents if above not in folder.parents}
    mode = 0o666
    for path, for_others in needs.items():
        status = path.stat()
        others_may = status.st_mode & for_others
        group_may = status.st_mode & (for_others << 3)
        if not others_may:
            mode &= ~stat.S_IRWXO
        if not group_may or (not others_may and status.st_gid != folder.stat().st_gid):
            mode &= ~stat.S_IRWXG
    return mode


def _write_pair(folder: Path, pieces: Iterable[Piece], code: int) -> Written:
    dtype = np.dtype(DTYPES[code])
    documents = sequences = total = length = 0
    with ExitStack() as stack:
        tokens, index = (stack.enter_context(open(folder / name, "wb")) for name in ("bin", "idx"))
        # The header needs the counts, so the index's three arrays wait in files.
        lengths, offsets, boundaries = (stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(3))
        boundaries.write(struct.pack("<q", 0))
        for piece in pieces:
            tokens.write(np.asarray(piece.ids, dtype).tobytes())
            length += len(piece.ids)
            if piece.is_last or length >= _LONGEST_SEQUENCE:
                lengths.write(struct.pack("<i", length))
                offsets.write(struct.pack("<q", total * dtype.itemsize))
                sequences, total, length = sequences + 1, total + length, 0
            if piece.is_last:
                boundaries.write(struct.pack("<q", sequences))
                documents += 1
        index.write(MAGIC + struct.pack("<QBQQ", 1, code, sequences, documents + 1))
        for array in (lengths, offsets, boundaries):
            array.seek(0)
            shutil.copyfileobj(array, index)
        for file in (tokens, index):
            file.flush()
            os.fsync(file.fileno())
    return Written(documents, total, dtype.name)
