"""Expands a data source into its files, and decides the format of each.

A source is a path, a folder, a glob, a Megatron prefix, a dataset on the hub (`hf:org/name`), or data in memory. A
file's suffix gives its format, and a prefix on the source, as in `jsonl:dump.txt`, overrides that. The first bytes
decide only where the suffix says nothing.
"""

import dataclasses
import glob
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from sat.data_utils import hub_datasets
from sat.data_utils.formats import megatron, tfrecord
from sat.data_utils.formats.text import open_bytes
from sat.data_utils.in_memory import DESCRIPTION, InMemory
from sat.data_utils.storage.cache import Cache
from sat.data_utils.storage.token_store import CachedDocuments, Chunk, place_in, write_chunks
from sat.errors import DataError, did_you_mean, warn
from sat.files import encoding_of, split_existing, user_path

Source = str | os.PathLike[str]
#: A source, or the data itself: a list of dicts or a `datasets.Dataset`.
DataSource = Source | Iterable[Mapping[str, Any]]
Format = Literal[
    "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "memory", "tfrecord", "npy", "pickle", "megatron"
]

#: The formats whose files are records with named fields. `records.read_records` reads them all.
RECORD_FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "arrow", "memory")
_TEXT_FORMATS = ("text", "jsonl", "json", "csv", "tsv")
#: What messages call one record of a format, where that is not a line.
_UNITS = {"json": "item", "parquet": "row", "arrow": "row", "memory": "row", "tfrecord": "record", "pickle": "document"}
_SUFFIXES: dict[Format, tuple[str, ...]] = {
    "text": (".txt", ".text", ".md", ".rst", ".raw", ".tokens"),
    "jsonl": (".jsonl", ".ndjson"),
    "json": (".json",),
    "parquet": (".parquet", ".parq", ".pq"),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "tfrecord": (".tfrecord", ".tfrecords", ".tfrec"),
    "npy": (".npy",),
    "pickle": (".pkl", ".pickle"),
}
#: The first bytes of files that sat does not read, and what to call them in the error.
_UNSUPPORTED = {
    rb"PK\x03\x04": "a zip archive (as .xlsx, .npz and torch.save files are)",
    rb"FEA1\0": "in version 1 of Feather",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"BZh\d1AY&SY": "compressed with bzip2",
    rb"\xfd7zXZ": "compressed with xz",
    rb"(?s).{257}ustar[\0 ]": "a tar archive",
    rb"%PDF-": "a PDF",
}
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|\([ld]p\d+\n|[\]}]q[\x00\x01]|cnumpy\.")
#: Loose on purpose, so that JSONL with a broken first line is refused, and not trained on as prose.
_JSON_START = re.compile(r"""(\[\s*)?\{\s*["'\u201c][^\n]*?["'\u201d]\s*:""")
_DATA_FIELD = re.compile(r'"(text|input_ids|prompt|messages|chosen|conversations|instruction)"\s*:', re.IGNORECASE)
#: Files in a folder that are never data.
_NOT_DATA = re.compile(
    r"\..*|__MACOSX|_SUCCESS|_(common_)?metadata|Thumbs\.db|desktop\.ini|~\$.*|(README|LICEN[CS]E)(\..*)?"
    r"|dataset_infos\.json",
    re.IGNORECASE,
)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:"


@dataclasses.dataclass(frozen=True)
class DataFile:
    """One file of a data source, and the format in which to read it."""

    #: For data in memory, this is only its description, for messages.
    path: Path
    format: Format
    #: Whether the source named the format with a prefix.
    is_explicit: bool = False
    in_memory: InMemory | None = None

    @property
    def is_table(self) -> bool:
        """Whether the file is CSV or TSV, in which every value is text."""
        return self.format in ("csv", "tsv")

    @property
    def unit(self) -> str:
        """What messages call one record of the file, such as "line" or "row"."""
        return _UNITS.get(self.format, "line")

    def place(self, number: int) -> str:
        """Return the file and one of its lines or records, as the start of an error message."""
        return place_in(self.path, self.unit, number)

    def digest(self, cache: Cache) -> str:
        """Return a hash of the content, for cache keys."""
        return cache.digest(self.path) if self.in_memory is None else self.in_memory.digest()

    def cached_documents(self, cache: Cache, settings: object, read: Callable[[], Iterable[Chunk]]) -> CachedDocuments:
        """Return the documents that `read()` yields for this file, calling it only if they are not in the cache.

        The cache key is the file's content and `settings`, so `read` must depend on nothing else.
        """
        entry = cache.entry("tokens", [self.digest(cache), settings], lambda folder: write_chunks(folder, read()))
        return CachedDocuments(self.path, entry, "file" if self.format == "text" else self.unit)

    def as_records(self) -> "DataFile":
        """Return the file as JSON or a table, for a task that cannot use plain text. Other formats are unchanged.

        Spreadsheets save a tab-separated table as `.txt`, so for such a task that suffix says nothing.
        """
        if self.format != "text":
            return self
        likely = _format_of_text(_decode(_head(self.path)))
        return dataclasses.replace(self, format=likely if likely in ("jsonl", "json") else "tsv")

    def warn_if_misnamed(self) -> None:
        """Warn if the file will be read as plain text because of its suffix, but starts like JSONL or a table."""
        if self.format != "text" or self.is_explicit:
            return
        start = _decode(_head(self.path))
        likely = _format_of_text(start)
        if likely in ("csv", "tsv") or (likely != "text" and _DATA_FIELD.search(start)):
            warn(
                f"{self.path} is read as plain text because of its suffix, but it starts like {likely.upper()}. "
                f"Give it as {likely}:{self.path} to read its fields, or as text:{self.path} to silence this."
            )


def as_source(source: DataSource) -> Source:
    """Return a path as it is, and a list of dicts or a `datasets.Dataset` as a source that prints as a description."""
    return source if isinstance(source, str | os.PathLike) else InMemory.of(source)


def find_files(source: Source) -> list[DataFile]:
    """Return the data files of a source, sorted by path. A Megatron pair is listed once, as its `.idx`."""
    if isinstance(source, InMemory):
        return [DataFile(Path(str(source)), "memory", in_memory=source)]
    if isinstance(source, str) and source.startswith(hub_datasets.PREFIX) and not os.path.lexists(source):
        dataset, paths = hub_datasets.load(source)
        if paths:
            return [DataFile(path, "arrow") for path in paths]
        return [DataFile(Path(source), "memory", in_memory=InMemory.of(dataset))]

    format, path = split_format(source)
    files = [_data_file(file, format) for file in _expand(path)]
    if len(files) == 1:
        return files
    is_repository = path.is_dir() and hub_datasets.is_repository(path)
    if is_repository:  # its scripts and notes are not data
        files = [file for file in files if file.format in RECORD_FORMATS] or files
    # Among other files, a word such as "test" may not mean a split. And a glob may be meant to take every split.
    is_strict = is_repository or (path.is_dir() and any(file.format in ("parquet", "arrow") for file in files))
    records = [file.path for file in files if file.format in RECORD_FORMATS]
    hub_datasets.check_one_split(path, split_existing(path)[0], records, is_strict)
    return files


def _data_file(path: Path, named: Format | None) -> DataFile:
    """Return a file with the format that its source named, or else the one detected."""
    format = named or _detect_format(path)
    if format in ("json", "jsonl"):  # people use both names for both
        format = _kind_of_json(_decode(_head(path)))
    return DataFile(path, format, is_explicit=named is not None)


def _kind_of_json(start: str) -> Format:
    return "json" if start.lstrip().startswith("[") else "jsonl"


def split_format(source: Source) -> tuple[Format | None, Path]:
    """Split a source such as `jsonl:dump.txt` into the format that it names, or None, and its path."""
    if not os.fspath(source):
        raise DataError("'' is not a data source. Give one path, folder or glob.")
    if isinstance(source, str) and not os.path.lexists(source):
        prefix, _, rest = source.partition(":")
        if prefix in _SUFFIXES and rest:
            return prefix, user_path(rest)
    return None, user_path(source)


def source_name(source: Source, files: list[DataFile]) -> str:
    """Return what to call a source in messages: as the user wrote it, with its number of files if it has several."""
    if len(files) > 1:
        return f"{os.fspath(source)} ({len(files):,} files)"
    return str(os.fspath(source))


def _expand(path: Path) -> list[Path]:
    """Return the files that a path, Megatron prefix, folder or glob stands for, without TFRecord indexes."""
    for folder in _glob(path.parent):
        megatron.finish_interrupted(folder)
    if path.is_file():
        return [megatron.index_for(path) or path]
    index = Path(f"{path}.idx")
    if index.is_file():
        return [index]
    if path.is_dir():
        found = _files_below(path)
    elif path.exists():
        raise DataError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
    elif Path(f"{path}.bin").is_file():
        raise DataError(f"{path}.bin has no {index.name} beside it. Megatron data is the pair: copy the index too.")
    else:
        root, parts = split_existing(path)
        if not any(map(glob.has_magic, parts)):
            hint = did_you_mean(parts[0], os.listdir(root) if root.is_dir() else [])
            if DESCRIPTION.fullmatch(str(path)):
                hint = " It describes data that a Python program passed to sat.train. Pass that data again."
            elif not hint and len(parts) == 2 and hub_datasets.NAME.fullmatch(path.as_posix()) and not _by_suffix(path):
                hint = f" For the Hugging Face hub's dataset, give {hub_datasets.PREFIX}{path.as_posix()}"
            raise DataError(f"{path}: there is no such file, folder or Megatron prefix.{hint}")
        found = [file for match in _glob(path) for file in _files_below(match)]
    files = {megatron.index_for(file) or file for file in found if not hub_datasets.is_saved_metadata(file)}
    files -= {index for file in files for index in tfrecord.index_names(file) if not megatron.is_index(index)}
    if not files:
        raise DataError(f"{path} matches no data file. Check the path, which starts from {Path.cwd()}.")
    return sorted(files, key=str)


def _glob(path: Path) -> list[Path]:
    """Return the matches of a glob. The part of it that exists on disk is taken literally."""
    root, parts = split_existing(path)
    if not parts:
        return [root]
    return [root / name for name in glob.glob(os.path.join(*parts), root_dir=root, recursive=True)]


def _files_below(path: Path, ancestors: tuple[Path, ...] = ()) -> list[Path]:
    """Return the data files in a folder and its subfolders, or `[path]` if it is a file."""
    if not path.is_dir():
        return [path]
    real = path.resolve()
    # A symlink to an ancestor folder would repeat every file.
    if any(ancestor.is_relative_to(real) for ancestor in ancestors):
        return []
    saved = hub_datasets.saved_files(path)
    if saved is not None:
        return saved
    megatron.finish_interrupted(path)
    children = [child for child in path.iterdir() if not _NOT_DATA.fullmatch(child.name)]
    return [file for child in children for file in _files_below(child, (*ancestors, real))]


def _detect_format(path: Path) -> Format:
    """Return a file's format from its suffix, ignoring a final `.gz`, or else from its first bytes.

    A binary file's signature also wins over its suffix: a zip archive named `.csv` is refused as what it is.
    """
    head = _head(path)
    if head.startswith(_LFS_POINTER):
        raise DataError(f"{path} is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository.")
    suffix, by_suffix = _suffix(path), _by_suffix(path)
    start = _decode(head)
    has_nul, is_undecodable = "\0" in start, "\ufffd" in start[:-1]  # the last character may be cut in two
    if by_suffix in _TEXT_FORMATS and not (has_nul or is_undecodable):
        return by_suffix

    format = _format_of_signature(path, head) or by_suffix
    if format is not None:
        return format
    # Text with one stray byte goes on to its reader, which names the line.
    if "\0" in start[:16] or (has_nul and is_undecodable) or (suffix == ".bin" and (has_nul or is_undecodable)):
        raise DataError(_why_unreadable(path, head))
    return _format_of_text(start)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _by_suffix(path: Path) -> Format | None:
    return next((format for format, suffixes in _SUFFIXES.items() if _suffix(path) in suffixes), None)


def _format_of_signature(path: Path, head: bytes) -> Format | None:
    """Return the binary format that a file's first bytes identify, and raise for one that sat does not read."""
    if megatron.is_index(path):
        return "megatron"
    if tfrecord.is_header(head):
        return "tfrecord"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if _PICKLE_START.match(head):
        return "pickle"
    for signature, description in _UNSUPPORTED.items():
        if re.match(signature, head):
            raise DataError(f"{path} is {description}, which sat does not read. Unpack it, or export it as JSONL.")
    if path.suffix in tfrecord.INDEX_SUFFIXES:
        raise DataError(f"{path} is not a Megatron index. If it is a TFRecord's, give the TFRecord file instead.")
    return None


def _format_of_text(start: str) -> Format:
    """Return what the start of a text file looks like: JSON, a table of prompts and responses, or plain text."""
    start = start.lstrip()
    first_line = start.splitlines()[0] if start else ""
    if _JSON_START.match(start):
        try:
            _, end = json.JSONDecoder().raw_decode(first_line)
        except (ValueError, RecursionError):
            return _kind_of_json(start)
        is_followed_by_prose = first_line[end:].lstrip(", \t")[:1] not in ("", "{")
        return "text" if is_followed_by_prose else _kind_of_json(start)
    names = {name.strip(' "') for name in re.split("[\t,;|]", first_line.lower())}
    if "prompt" in names and names & {"response", "completion", "chosen"}:
        return "tsv" if "\t" in first_line else "csv"
    return "text"


def _head(path: Path) -> bytes:
    with open_bytes(path) as file:
        head = file.read(4096)
    if not head:
        raise DataError(f"{path} is empty. Remove it, or write it again.")
    return head


def _decode(head: bytes) -> str:
    return head.decode(encoding_of(head), "replace")


def _why_unreadable(path: Path, head: bytes) -> str:
    """Return the error message for a binary file in no known format."""
    if head.startswith((b"\x89PNG", b"\xff\xd8\xff")):
        return f"{path} is an image, where text or token ids are wanted. Only the tasks mae and classify read images."
    if path.suffix == ".safetensors":
        return f"{path} holds a model's weights, not data. Check the order of the arguments."
    if path.suffix == ".bin":
        index = path.with_suffix(".idx")
        cause = "is damaged: it does not begin as a Megatron index does" if index.exists() else "is missing"
        return f"{path} is binary, and its index {index.name} {cause}. Copy the index, or save bare ids as .npy."
    return (
        f"{path} is binary, and in no format that sat reads. If it is UTF-16 without a byte-order mark, save it as "
        "UTF-8. If it is a TFRecord, the header of record 0 fails its CRC: copy the file again."
    )
