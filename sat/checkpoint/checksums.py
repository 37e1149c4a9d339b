"""`checksums.json`: the size and checksum of each file of an iteration or a saved mixin, as it was written.

Version 2 has an XXH3 of each file. Of a safetensors file it covers only the header, which in turn has the checksums of
the tensors. Version 1 has a CRC-32C of each whole file.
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

from sat.checkpoint.safetensors_io import read_header, read_safetensors
from sat.checkpoint.source import Box, LazyTensor, StoredBytes
from sat.checkpoint.torch_io import read_torch
from sat.companions import companions_in, kind_of
from sat.errors import CheckpointError, refuse_newer
from sat.files import read_json, write_json

FILE_NAME, VERSION = "checksums.json", 2
#: A mixin may be saved into a folder that has other checksums.
MIXIN_FILE_NAME = "mixin_checksums.json"
#: The folder, beside a run's steps, with the weights that they share because those do not train.
FROZEN_FOLDER = "frozen"
#: The files that say what the weights mean.
_DESCRIPTIONS = ("manifest.json", "mixin.json")
_CODE_NAME = re.compile(r'"(class|module)": "[^"]*"')


def seal(stage: Path, tag: str, frozen: Iterable[Path] = ()) -> None:
    """Record the files of the iteration `tag`, those beside its folder, and the `frozen` ones that it relies on."""
    beside = [name for name in (*_files_in(stage), *companions_in(stage)) if name != "latest"]
    shared = {name: _entry(stage / name) for name in beside if kind_of(name) != "papers"}  # those are the user's
    _write(stage / tag / FILE_NAME, _entries(stage / tag), shared, {path.name: _entry(path) for path in frozen})


def seal_mixin(stage: Path) -> None:
    _write(stage / MIXIN_FILE_NAME, _entries(stage), {}, {})


def has_checksums(place: Path) -> bool:
    return (place / FILE_NAME).is_file()


def faults(place: Path, shared: bool = False, name: str = FILE_NAME) -> list[str]:
    """How the folder differs from what was written. `shared` adds an iteration's config and the tokenizer."""
    if not (place / name).is_file():
        return []
    record = _read(place / name)
    if record is None:
        return [f"{place / name} is damaged"]
    found = [_fault(place, *item) for item in record["files"].items()]
    found += [_fault(place.parent / FROZEN_FOLDER, *item) for item in record["frozen"].items()]
    if shared:
        found += [_fault(place.parent, *item) for item in record["shared"].items()]
    return [fault for fault in found if fault]


def written_beside(place: Path) -> list[str]:
    """The names of the files that were saved together with the iteration at `place`, beside its folder."""
    record = _read(place / FILE_NAME) if has_checksums(place) else None
    return list(record["shared"]) if record else []


def read_weights(path: Path, record_path: Path, description: Path) -> dict[str, LazyTensor]:
    """The tensors of one of our weights files, checked as they are read if `record_path` exists.

    `description` is the file that says what they mean, such as the manifest. It is checked with the first of them.
    """
    fix = f"Restore it. If you changed it on purpose, delete {record_path}."
    if not record_path.is_file():
        return _open(path, None)
    record = _read(record_path)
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

    if record["version"] == 1:  # it has nothing finer than the whole file
        return _after(refuse_if_changed, _open(path, None))
    tensors = _open(path, fix)
    if path.suffix == ".safetensors":
        refuse_if_changed()
    return _after(refuse_other_description, tensors)


def _open(path: Path, fix: str | None) -> dict[str, LazyTensor]:
    """Without a `fix` to suggest for damage, the tensors are not checked."""
    if path.suffix == ".pt":
        return read_torch(path, "module", fix=fix)
    return read_safetensors(path, fix=fix)


def _after(check: Callable[[], None], tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The same tensors, none of which is read until `check` has passed once."""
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

        return replace(tensor, fetch=StoredBytes(fetch, read_into))

    return {name: guarded(tensor) for name, tensor in tensors.items()}


def _read(path: Path) -> dict[str, Any] | None:
    """The record in the form of the present version, or None if it is damaged."""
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


def _write(path: Path, files: dict[str, Any], shared: dict[str, Any], frozen: dict[str, Any]) -> None:
    write_json(
        {"format": "sat-checksums", "version": VERSION, "files": files, "shared": shared, "frozen": frozen}, path
    )


def _files_in(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*") if path.is_file())


def _entries(folder: Path) -> dict[str, Any]:
    return {name: _entry(folder / name) for name in _files_in(folder)}


def _fault(folder: Path, name: str, entry: Any, read_tensors: bool = True) -> str | None:
    """What is wrong with one file, if anything."""
    if name not in _files_in(folder) and name not in companions_in(folder):  # so that no name leads outside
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
    """Read a safetensors file through, and tell whether each tensor passes its checksums."""
    try:
        for tensor in read_safetensors(path).values():
            for box in tensor.blocks():
                tensor.fetch(box)
    except CheckpointError:
        return False
    return True


def _entry(path: Path) -> dict[str, Any]:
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
    """The checksum of what a JSON file says, whatever its encoding and line ends.

    The names of classes and modules do not count: users edit them when their code moves, and a wrong one is an error.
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
