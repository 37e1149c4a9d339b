"""From a path, prefix, folder or glob to files, and from a file's first bytes to its format."""

import glob
import os
import re
from pathlib import Path
from typing import Literal

from sat.data_utils.formats import megatron, tfrecord
from sat.data_utils.storage import pairs
from sat.data_utils.storage.reading import open_bytes
from sat.errors import DataError, did_you_mean
from sat.files import encoding_of, split_existing, user_path

Source = str | os.PathLike[str]
Format = Literal["megatron", "tfrecord", "npy", "pickle", "jsonl", "text"]

_PICKLE = re.compile(rb"\x80[\x02-\x05]|\([ld]p\d+\n|[\]}]q[\x00\x01]|cnumpy\.")
_JSON = re.compile(r"""\s*(\[\s*)?\{\s*["'\u201c][^\n]*?["'\u201d]\s*:""")
_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.gz)?$", re.IGNORECASE)
_FOREIGN = {
    rb"PK\x03\x04": "a zip archive (as .xlsx, .npz and torch.save files are)",
    rb"PAR1\x15": "a Parquet file",
    rb"ARROW1\0|\xff\xff\xff\xff": "an Arrow file",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"BZh\d1AY&SY": "compressed with bzip2",
    rb"\xfd7zXZ": "compressed with xz",
    rb"(?s).{257}ustar[\0 ]": "a tar archive",
    rb"%PDF-": "a PDF",
}
_NOT_DATA = re.compile(
    r"\..*|__MACOSX|_SUCCESS|Thumbs\.db|desktop\.ini|~\$.*|(README|LICEN[CS]E)(\..*)?", re.IGNORECASE
)


def find_files(source: Source) -> list[Path]:
    """The data files, sorted. A Megatron pair is listed once, as its index."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise DataError(f"{source!r} is not a data source. Give one path, folder or glob.")
    path = user_path(source)
    for folder in _matches(path.parent):
        pairs.finish_interrupted(folder)
    if path.is_file():
        return [megatron.index_for(path) or path]
    if (index := Path(f"{path}.idx")).is_file():
        return [index]
    if path.is_dir():
        found = _below(path)
    elif path.exists():
        raise DataError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
    elif Path(f"{path}.bin").is_file():
        raise DataError(f"{path}.bin has no {index.name} beside it. Megatron data is the pair: copy the index too.")
    else:
        root, parts = split_existing(path)
        if not any(map(glob.has_magic, parts)):
            hint = did_you_mean(parts[0], os.listdir(root) if root.is_dir() else [])
            raise DataError(f"{path}: there is no such file, folder or Megatron prefix.{hint}")
        found = [file for match in _matches(path) for file in _below(match)]
    files = {megatron.index_for(file) or file for file in found}
    files -= {index for file in files for index in tfrecord.index_names(file) if not megatron.is_index(index)}
    if not files:
        raise DataError(f"{path} matches no data file. Check the path, which starts from {Path.cwd()}.")
    return sorted(files, key=str)


def _matches(path: Path) -> list[Path]:
    root, parts = split_existing(path)
    if not parts:
        return [root]
    return [root / name for name in glob.glob(os.path.join(*parts), root_dir=root, recursive=True)]


def _below(path: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """The files of a folder, or the file itself."""
    if not path.is_dir():
        return [path]
    real = path.resolve()
    if any(earlier.is_relative_to(real) for earlier in above):  # a link back up would repeat every file
        return []
    pairs.finish_interrupted(path)
    children = [child for child in path.iterdir() if not _NOT_DATA.fullmatch(child.name)]
    return [file for child in children for file in _below(child, (*above, real))]


def name_of(source: Source, files: list[Path]) -> str:
    return os.fspath(source) + (f" ({len(files):,} files)" if len(files) > 1 else "")


def detect(path: Path) -> Format:
    with open_bytes(path) as file:
        head = file.read(4096)
    if not head:
        raise DataError(f"{path} is empty. Remove it, or write it again.")
    if megatron.is_index(path):
        return "megatron"
    if tfrecord.is_header(head):
        return "tfrecord"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if _PICKLE.match(head):
        return "pickle"
    for magic, what in _FOREIGN.items():
        if re.match(magic, head):
            raise DataError(f"{path} is {what}, which sat does not read. Unpack it, or export it as JSONL.")
    if path.suffix in tfrecord.INDEX_SUFFIXES:
        raise DataError(f"{path} is not a Megatron index. If it is a TFRecord's, give the TFRecord file instead.")
    text = head.decode(encoding_of(head), "replace")
    has_nul, has_junk = "\0" in text, "\ufffd" in text[:-1]
    # Text with a stray byte goes on to the reader, which names its line.
    if "\0" in text[:16] or (has_nul and has_junk) or (path.suffix == ".bin" and (has_nul or has_junk)):
        raise DataError(_why_unknown(path, head))
    # The name counts only here, so that JSONL with a broken first line is refused, not learnt as prose.
    return "jsonl" if _JSON.match(text) or _JSON_NAME.search(path.name) else "text"


def _why_unknown(path: Path, head: bytes) -> str:
    if head.startswith((b"\x89PNG", b"\xff\xd8\xff")):
        return f"{path} is an image, where text or token ids are wanted. Only the tasks mae and classify read images."
    if path.suffix == ".safetensors":
        return f"{path} holds a model's weights, not data. Check the order of the arguments."
    if path.suffix == ".bin":
        index = path.with_suffix(".idx")
        cause = "is damaged: it does not begin as a Megatron index does" if index.exists() else "is missing"
        return f"{path} is binary, and its index {index.name} {cause}. Copy the index, or save bare ids as .npy."
    if re.match(rb"([\t-~]\0){8}|(\0[\t-~]){8}", head):
        return f"{path} looks like UTF-16 without a byte-order mark, or like bare ids. Save it as UTF-8, or as .npy."
    return (
        f"{path} is binary, and in no format that sat reads: TFRecord, Megatron, .npy, pickle, JSONL or text. "
        "If it is a TFRecord, the header of record 0 fails its CRC: copy the file again."
    )
