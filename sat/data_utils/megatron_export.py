"""Tokenises text files into a Megatron `.bin` and `.idx`. This is what `sat tokenize` runs."""

import dataclasses
import os
import shutil
import stat
import struct
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from sat.data_utils.documents import Split, content_of, find_documents, read_texts
from sat.data_utils.formats import megatron
from sat.data_utils.sources import RECORD_FORMATS, DataFile, Source
from sat.data_utils.storage.token_store import Chunk
from sat.data_utils.tokenizing import TextEncoder
from sat.errors import ConfigError, DataError, DestinationExistsError, listing, named_if_full
from sat.tokenization import Tokenizer

_UINT16, _INT32 = 8, 4  # Megatron's dtype codes
_UINT16_BELOW = 65_500  # Megatron stores ids as uint16 for a vocabulary smaller than this
# The index stores a sequence's length in 32 bits, so a longer document is written as several sequences.
_LONGEST_SEQUENCE = 1 << 30


class ExportSummary(NamedTuple):
    """What an export wrote: the numbers of documents and tokens, and the NumPy type of the ids."""

    documents: int
    tokens: int
    dtype: str


class MegatronExport:
    """A job that tokenises `sources` into `PREFIX.bin` and `PREFIX.idx`. Call `write` to run it.

    The constructor checks the inputs and the destination, so that a mistake shows before a tokenizer is downloaded.
    `key` names the field of a record that holds the text, and `split` divides plain text into documents.
    """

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
        if name.endswith((".bin", ".idx")):
            name = name[:-4]
        self.bin, self.index = Path(f"{name}.bin"), Path(f"{name}.idx")
        self._key, self._split, self._overwrite = key, split, overwrite
        megatron.finish_interrupted(self.bin.parent)
        self._check_destination()
        files = [file for source in sources for file in find_documents(source, key)]
        # The folder that is read may hold the output of an earlier run.
        self._inputs = [self._checked_input(file) for file in files if file.path.resolve() != self.index.resolve()]
        if files and not self._inputs:
            raise DestinationExistsError(f"{self.bin} is both the input and the output. Give text or JSONL.")

    def _checked_input(self, file: DataFile) -> DataFile:
        """Return the file in the format in which it will be read, or raise if the options do not fit it."""
        path = file.path
        if file.format not in ("text", *RECORD_FORMATS):
            raise DataError(f"{path} holds token ids already, and can be trained on as it is. Give text or JSONL.")
        if path.resolve() == self.bin.resolve():
            raise DestinationExistsError(f"{path} is both an input and the output. Choose another --out.")
        if self._split is not None and file.format in ("csv", "tsv"):  # --split asks for the lines as they are
            file = dataclasses.replace(file, format="text", is_explicit=True)
        if file.format == "text" and self._key is not None:
            raise ConfigError(
                f"--key names a field of JSONL or a table, but {path} is read as plain text. Leave it out."
            )
        if file.format != "text" and self._split is not None:
            raise ConfigError(f"--split is for plain text, but each {file.unit} of {path} is a document. Leave it out.")
        if content_of(file, self._key) == "prompts and responses":
            raise DataError(
                f"{path} holds prompts and responses, and Megatron's format cannot mark which is which. "
                "Train on the file as it is, or name one field with --key."
            )
        return file

    def _check_destination(self) -> None:
        present = [path for path in (self.bin, self.index) if os.path.lexists(path)]
        for path in present:
            if path.is_dir():
                raise DestinationExistsError(f"{path} is a folder. Choose another --out.")
        if present and not self._overwrite:
            raise DestinationExistsError(
                f"This would replace {listing(present)}. Choose another --out, or --overwrite."
            )

    def write(self, tokenizer: Tokenizer, eos_id: int | None) -> ExportSummary:
        """Tokenise the inputs, and put both files in place atomically. `eos_id`, if given, ends each document."""
        code = _UINT16 if max(tokenizer.backend.get_vocab().values()) + 1 < _UINT16_BELOW else _INT32
        stage = megatron.stage_for(self.bin)
        stage.mkdir(parents=True, exist_ok=True)  # a killed run may have left it behind
        lock = FileLock(stage / "lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise DestinationExistsError(f"Another process is writing {self.bin}. Wait for it to end.") from None
        try:
            self._create_files(stage)
            written = _write_pair(stage, self._chunks(TextEncoder(tokenizer), eos_id), code)
            if not written.tokens:
                raise DataError(f"There is no text in {listing(file.path for file in self._inputs) or 'the input'}.")
            self._check_destination()
            megatron.commit(stage)
            return written
        except OSError as error:
            raise named_if_full(error, self.bin)  # noqa: B904
        finally:
            lock.release()
            if not (stage / "commit").exists():
                shutil.rmtree(stage, ignore_errors=True)

    def _create_files(self, stage: Path) -> None:
        """Create the empty staged files, readable only by those who can read every input: ids give away the text."""
        mode = 0o666
        for file in self._inputs:
            mode &= _mode_for_copy(file.path, stage) if file.in_memory is None else 0o600
        for name in ("bin", "idx"):
            (stage / name).unlink(missing_ok=True)
            (stage / name).touch(mode)

    def _chunks(self, encoder: TextEncoder, eos_id: int | None) -> Iterator[Chunk]:
        for file in self._inputs:
            yield from encoder.encode_documents(read_texts(file, self._key, self._split or "file"), file.path, eos_id)


def _mode_for_copy(source: Path, folder: Path) -> int:
    """Return the widest permissions for a new file in `folder` that let nobody read it who cannot read `source`."""
    source, folder = source.resolve(), folder.resolve()
    # A private parent folder hides the source too. One that also holds the new file hides that as well, and is skipped.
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


def _write_pair(folder: Path, chunks: Iterable[Chunk], code: int) -> ExportSummary:
    """Write documents as the files `bin` and `idx` in `folder`. `code` is Megatron's number for the ids' type."""
    dtype = np.dtype(megatron.DTYPES[code])
    documents = sequences = total = length = 0
    with ExitStack() as stack:
        tokens, index = (stack.enter_context(open(folder / name, "wb")) for name in ("bin", "idx"))
        # The header needs the final counts, so the index's three arrays are collected in temporary files first.
        lengths, offsets, boundaries = (stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(3))
        boundaries.write(struct.pack("<q", 0))
        for chunk in chunks:
            tokens.write(np.asarray(chunk.ids, dtype).tobytes())
            length += len(chunk.ids)
            if chunk.is_last or length >= _LONGEST_SEQUENCE:
                lengths.write(struct.pack("<i", length))
                offsets.write(struct.pack("<q", total * dtype.itemsize))
                sequences, total, length = sequences + 1, total + length, 0
            if chunk.is_last:
                boundaries.write(struct.pack("<q", sequences))
                documents += 1
        index.write(megatron.MAGIC + struct.pack("<QBQQ", 1, code, sequences, documents + 1))
        for array in (lengths, offsets, boundaries):
            array.seek(0)
            shutil.copyfileobj(array, index)
        for file in (tokens, index):
            file.flush()
            os.fsync(file.fileno())
    return ExportSummary(documents, total, dtype.name)
