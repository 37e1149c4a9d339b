"""`checksums.json`: the size and CRC-32C of each file of an iteration or a saved mixin, as it was written."""

from pathlib import Path
from typing import Any

import google_crc32c

from sat.errors import CheckpointError, refuse_newer
from sat.textfiles import read_json, write_json

FILE_NAME, VERSION = "checksums.json", 1
#: A mixin may be saved into a folder that has other checksums.
MIXIN_FILE_NAME = "mixin_checksums.json"
_NOTE = ".crc32c"


def extend(checksum: int, data: Any) -> int:
    """`data` is bytes, or a NumPy array of them."""
    return int(google_crc32c.extend(checksum, data))


def note(path: Path, checksum: int) -> None:
    """Leave word for `seal`, so that a large file, perhaps another rank's, need not be read back."""
    path.with_name(path.name + _NOTE).write_text(str(checksum))


def seal(stage: Path, tag: str) -> None:
    """Record the files of the iteration `tag`, and those beside its folder. Call it once they are all there."""
    _write(stage / tag / FILE_NAME, _entries(stage / tag), _entries(stage))


def seal_mixin(stage: Path) -> None:
    _write(stage / MIXIN_FILE_NAME, _entries(stage), {})


def has_checksums(place: Path) -> bool:
    return (place / FILE_NAME).is_file()


def faults(place: Path, shared: bool = False, name: str = FILE_NAME) -> list[str]:
    """How the folder differs from what was written. `shared` adds an iteration's config and the tokenizer."""
    path = place / name
    if not path.is_file():
        return []
    try:
        content = read_json(path)
    except CheckpointError:
        content = {}
    version = content.get("version")
    if content.get("format") == "sat-checksums":
        refuse_newer(path, version, VERSION)
    is_sound = all(isinstance(content.get(key), dict) for key in ("files", "shared"))
    if (content.get("format"), version) != ("sat-checksums", VERSION) or not is_sound:
        return [f"{path} is damaged"]
    found = [_fault(place, *item) for item in content["files"].items()]
    found += [_fault(place.parent, *item) for item in content["shared"].items() if shared]
    return [fault for fault in found if fault]


def _write(path: Path, files: dict[str, Any], shared: dict[str, Any]) -> None:
    write_json({"format": "sat-checksums", "version": VERSION, "files": files, "shared": shared}, path)


def _entries(folder: Path) -> dict[str, Any]:
    paths = [path for path in sorted(folder.iterdir()) if path.is_file() and path.suffix != _NOTE]
    return {path.name: _entry(path, _noted(path)) for path in paths if path.name != "latest"}


def _fault(folder: Path, name: str, entry: Any) -> str | None:
    if name not in {path.name for path in folder.iterdir() if path.is_file()}:  # so no name leads outside
        return f"{folder} lacks {name:.200}"
    path = folder / name
    if isinstance(entry, dict) and entry.get("bytes") != (size := path.stat().st_size):
        return f"{path} has {size} bytes, not {entry.get('bytes')}"
    return None if entry == _entry(path, None) else f"{path} fails its checksum"


def _noted(path: Path) -> int | None:
    word = path.with_name(path.name + _NOTE)
    if not word.is_file():
        return None
    checksum = int(word.read_text())
    word.unlink()
    return checksum


def _entry(path: Path, checksum: int | None) -> dict[str, Any]:
    if checksum is None:
        checksum = 0
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                checksum = extend(checksum, block)
    return {"bytes": path.stat().st_size, "crc32c": f"{checksum:08x}"}
