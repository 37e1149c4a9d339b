"""Writes and verifies `checksums.json`, which records the size and checksum of each file of a checkpoint or mixin.

Version 2 has an XXH3 of each file. For a safetensors file that covers only the header, which in turn holds the
checksums of the tensors (see `tensor_files`). Version 1 has a CRC-32C of each whole file.
"""

import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import xxhash

from sat.checkpoint.lazy_tensor import Box, LazyTensor, StoredBytes
from sat.checkpoint.tensor_files import read_header, read_safetensors, read_torch
from sat.companions import companions_in, kind_of
from sat.errors import CheckpointError, refuse_newer
from sat.files import read_json, write_json

FILE_NAME = "checksums.json"
VERSION = 2
#: A saved mixin's checksums have their own name, since its folder may also hold a checkpoint.
MIXIN_FILE_NAME = "mixin_checksums.json"
#: The folder of a training run that holds the frozen weights, which all of its steps share.
FROZEN_FOLDER = "frozen"
#: The files that describe how the weights are to be loaded.
_DESCRIPTIONS = ("manifest.json", "mixin.json")
_CODE_NAME = re.compile(r'"(class|module)": "[^"]*"')


def seal(stage: Path, tag: str, frozen: Iterable[Path] = ()) -> None:
    """Write `checksums.json` for the iteration `tag` of a checkpoint that is being saved into `stage`.

    It covers the iteration's own files, the config and tokenizer beside its folder, and the files of `frozen` weights
    that it shares with the other steps of a run.
    """
    beside = [name for name in (*_files_in(stage), *companions_in(stage)) if name != "latest"]
    # The README and the licence are the user's to edit.
    shared = {name: _entry(stage / name) for name in beside if kind_of(name) != "papers"}
    _write_record(stage / tag / FILE_NAME, _entries(stage / tag), shared, {path.name: _entry(path) for path in frozen})


def seal_mixin(stage: Path) -> None:
    """Write `mixin_checksums.json` for the files of a mixin that is being saved into `stage`."""
    _write_record(stage / MIXIN_FILE_NAME, _entries(stage), {}, {})


def has_checksums(place: Path) -> bool:
    return (place / FILE_NAME).is_file()


def faults(place: Path, shared: bool = False, name: str = FILE_NAME) -> list[str]:
    """Read the files that the checksum file `name` in `place` lists, and describe each that is missing or changed.

    With `shared`, the config and tokenizer beside an iteration's folder are checked too. A folder that has no checksum
    file has no faults.
    """
    if not (place / name).is_file():
        return []
    record = _read_record(place / name)
    if record is None:
        return [f"{place / name} is damaged"]
    found = [_fault(place, *item) for item in record["files"].items()]
    found += [_fault(place.parent / FROZEN_FOLDER, *item) for item in record["frozen"].items()]
    if shared:
        found += [_fault(place.parent, *item) for item in record["shared"].items()]
    return [fault for fault in found if fault]


def written_beside(place: Path) -> list[str]:
    """Return the names of the files, such as the tokenizer's, that were saved beside the iteration folder `place`."""
    if not has_checksums(place):
        return []
    record = _read_record(place / FILE_NAME)
    return list(record["shared"]) if record else []


def read_weights(path: Path, record_path: Path, description: Path) -> dict[str, LazyTensor]:
    """Open a weights file that sat wrote, so that its tensors are verified as they are read.

    `record_path` is the checksum file; if it is absent nothing is verified. `description` is the manifest or
    `mixin.json` that goes with the weights. It is verified when the first tensor is read.
    """
    fix = f"Restore it. If you changed it on purpose, delete {record_path}."
    if not record_path.is_file():
        return _open(path, None)
    record = _read_record(record_path)
    if record is None:
        raise CheckpointError(f"{record_path} is damaged. Restore it, or delete it to load the weights unchecked.")
    entries = record["frozen"] | record["files"]
    if path.name not in entries:
        raise CheckpointError(f"{path} is not among the files that {record_path} lists. {fix}")

    def refuse_if_changed() -> None:
        if fault := _fault(path.parent, path.name, entries[path.name], read_tensors=False):
            raise CheckpointError(f"{fault}. {fix}")

    def refuse_other_description() -> None:
        entry = entries.get(description.name)
        if isinstance(entry, dict) and entry.get("content_xxh3") != _content_digest(description):
            raise CheckpointError(f"{description} fails its checksum. {fix}")

    if record["version"] == 1:  # version 1 has checksums of whole files only
        return _check_before_reading(refuse_if_changed, _open(path, None))
    tensors = _open(path, fix)
    if path.suffix == ".safetensors":
        refuse_if_changed()
    return _check_before_reading(refuse_other_description, tensors)


def _open(path: Path, fix: str | None) -> dict[str, LazyTensor]:
    """Open a weights file of either format. `fix` is the advice for a checksum error, or None to verify nothing."""
    if path.suffix == ".pt":
        return read_torch(path, "module", fix=fix)
    return read_safetensors(path, fix=fix)


def _check_before_reading(check: Callable[[], None], tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Wrap the tensors so that `check` runs, and must pass, before the first of them is read."""
    lock, has_passed = threading.Lock(), False

    def check_once() -> None:
        nonlocal has_passed
        with lock:
            if not has_passed:
                check()
                has_passed = True

    def guarded(tensor: LazyTensor) -> LazyTensor:
        stored = tensor.fetch

        def fetch(box: Box) -> torch.Tensor:
            check_once()
            return stored(box)

        if not isinstance(stored, StoredBytes):
            return replace(tensor, fetch=fetch)

        def read_into(buffer: memoryview) -> Iterator[memoryview]:
            check_once()
            return stored.read_into(buffer)

        def mapped() -> torch.Tensor | None:
            check_once()
            return stored.map()

        return replace(tensor, fetch=StoredBytes(fetch, read_into, mapped))

    return {name: guarded(tensor) for name, tensor in tensors.items()}


def _read_record(path: Path) -> dict[str, Any] | None:
    """Return a checksum file's content, upgraded to the current version, or None if the file is damaged."""
    try:
        record = read_json(path)
    except CheckpointError:
        return None
    if record.get("format") != "sat-checksums":
        return None
    refuse_newer(path, record.get("version"), VERSION)
    if record.get("version") == 1:
        record["frozen"] = {}
    elif record.get("version") != VERSION:
        return None
    return record if all(isinstance(record.get(key), dict) for key in ("files", "shared", "frozen")) else None


def _write_record(path: Path, files: dict[str, Any], shared: dict[str, Any], frozen: dict[str, Any]) -> None:
    write_json(
        {"format": "sat-checksums", "version": VERSION, "files": files, "shared": shared, "frozen": frozen}, path
    )


def _files_in(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*") if path.is_file())


def _entries(folder: Path) -> dict[str, Any]:
    return {name: _entry(folder / name) for name in _files_in(folder)}


def _fault(folder: Path, name: str, entry: Any, read_tensors: bool = True) -> str | None:
    """Compare one file with its recorded `entry`. Return a description of the difference, or None if there is none."""
    # A stored name must not lead out of the folder.
    if name not in _files_in(folder) and name not in companions_in(folder):
        return f"{folder} lacks {name:.200}"
    path = folder / name
    if not isinstance(entry, dict):
        return f"{path} fails its checksum"
    if entry.get("bytes") != (size := path.stat().st_size):
        return f"{path} has {size} bytes, not {entry.get('bytes')}"
    if "crc32c" in entry:
        is_sound = entry["crc32c"] == _crc32c(path)
    else:
        is_sound = entry == _entry(path)
        if is_sound and read_tensors and "header_xxh3" in entry:
            is_sound = has_sound_tensors(path)
    return None if is_sound else f"{path} fails its checksum"


def has_sound_tensors(path: Path) -> bool:
    """Read a whole safetensors file, and return whether every tensor passes its checksums."""
    try:
        for tensor in read_safetensors(path).values():
            for box in tensor.blocks():
                tensor.fetch(box)
    except CheckpointError:
        return False
    return True


def _entry(path: Path) -> dict[str, Any]:
    """Compute the record of one file: its size and its checksums."""
    size = path.stat().st_size
    if path.suffix == ".safetensors":
        return {"bytes": size, "header_xxh3": xxhash.xxh3_64_hexdigest(read_header(path))}
    digest = xxhash.xxh3_64()
    _read_through(path, digest.update)
    entry = {"bytes": size, "xxh3": digest.hexdigest()}
    if path.name in _DESCRIPTIONS:
        entry["content_xxh3"] = _content_digest(path)
    return entry


def _content_digest(path: Path) -> str | None:
    """Return a checksum of a JSON file's parsed content, which ignores its encoding and line endings.

    Class and module names are left out, because users edit them when their code moves. A wrong one fails anyway.
    """
    try:
        text = json.dumps(read_json(path))
    except CheckpointError:
        return None
    return xxhash.xxh3_64_hexdigest(_CODE_NAME.sub("", text).encode())


def _crc32c(path: Path) -> str:
    import google_crc32c

    digest = google_crc32c.Checksum()
    _read_through(path, digest.update)
    return str(digest.hexdigest().decode())


def _read_through(path: Path, consume: Callable[[bytes], object]) -> None:
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            consume(block)
