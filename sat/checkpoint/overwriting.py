"""What happens to a folder's files when another model is saved over the one there.

A save deletes only weights and the files that describe them, which it replaces. Everything else is kept, though not
always under a name that would be read as the new model's.
"""

import filecmp
import itertools
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import xxhash

from sat.checkpoint import checksums
from sat.checkpoint import manifest as manifest_file
from sat.checkpoint.folders import (
    GENERATION_TOKENS,
    HF_CONFIG,
    LATEST,
    PEFT_CONFIG,
    RUN_FILE,
    SAT_CONFIG,
    Folder,
    SatFolder,
    iteration_names,
    open_folder,
    shard_names,
)
from sat.companions import GENERATION_CONFIG, companions_in, kind_of
from sat.errors import CheckpointError, DestinationExistsError
from sat.files import read_json, write_json

_HF_WEIGHTS = re.compile(r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?")
#: The kinds of companion whose files make sense only together, and only for their own model.
_SETS = ("tokenizer", "processor", "sentence-transformers")


def hugging_face_weights(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if _HF_WEIGHTS.fullmatch(path.name))


def refuse_run(destination: Path, new_iteration: str | None = None) -> None:
    """Only the trainer writes to a run, since another save would replace a step or the files that the steps share.

    A script may add a `new_iteration` of its own beside the steps.
    """
    for folder in (destination, destination.parent) if shard_names(destination) else (destination,):
        try:
            is_run = (folder / RUN_FILE).is_file() and read_json(folder / RUN_FILE).get("format") == "sat-run"
        except CheckpointError:
            is_run = False
        if not (is_run and iteration_names(folder)):
            continue
        if new_iteration is None or folder != destination:
            raise DestinationExistsError(
                f"{folder} is a training run, which could no longer resume after this save. Choose another folder. "
                f"To give up resuming it, delete its {RUN_FILE} first."
            )
        if (folder / new_iteration / "trainer.json").is_file():
            raise DestinationExistsError(
                f"{folder} is a training run, and has saved step {new_iteration} itself, with what it needs to resume. "
                "Pass another iteration, or set args.save to another folder."
            )


def leftovers(folder: Path, kinds: Collection[str]) -> dict[str, str]:
    """The files that came with the model in `folder`, of the kinds that the next model lacks, each with its checksum.

    They stay, since they may be all that the user has of them. The next model's checkpoint lists them as not its own.
    `kinds` are those that it has.
    """
    try:
        old = open_folder(folder) if folder.is_dir() else None
        if old is None or not old.has_weights:
            return {}
        is_ours = isinstance(old, SatFolder)
        names = [*checksums.written_beside(old.place), *old.leftovers] if is_ours else companions_in(folder)
        last = _written_last(old)
    except CheckpointError:  # no model, or none that opens
        return {}
    lacking = {*_SETS, "generation"} - set(kinds)
    names = [name for name in companions_in(folder) if name in names and kind_of(name) in lacking]
    return {name: _digest(folder / name) for name in names if not _is_newer(folder / name, last)}


def own_companions(folder: Folder) -> list[str]:
    """The checkpoint's companion files, less each kind that an earlier model left and nobody has written since."""
    root, listed, names = folder.root, folder.leftovers, companions_in(folder.root)

    def is_left_over(name: str) -> bool:
        if name not in listed or _is_newer(root / name, _written_last(folder)):
            return False
        return listed[name] == _digest(root / name)

    kinds = {kind_of(name) for name in names if not is_left_over(name)}
    return [name for name in names if kind_of(name) in kinds]


def with_tokens(generation: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Generation settings with the special tokens of `config`. Readers prefer theirs, so the two must agree."""
    tokens = [key for key in GENERATION_TOKENS if generation.get(key) is not None and key in config]
    return dict(generation) | {key: list(config[key]) if type(config[key]) is tuple else config[key] for key in tokens}


def make_way(folder: Path, stage: Path) -> list[str]:
    """The files in `folder` that the staged checkpoint replaces under other names.

    It also adds to the stage whatever must be kept in another form.
    """
    outdated = [*_replaced_iterations(folder, stage), *set_companions_aside(folder, stage)]
    _update_generation_tokens(folder, stage)
    if (folder / HF_CONFIG).is_file() and hugging_face_weights(folder):
        outdated += [*hugging_face_weights(folder), HF_CONFIG]
    if (stage / HF_CONFIG).is_file() and (folder / PEFT_CONFIG).is_file():
        outdated += [_set_aside(folder, stage, PEFT_CONFIG)]  # readers would put it on the new model, merged or not
    if (folder / SAT_CONFIG).is_file():
        outdated += [SAT_CONFIG, LATEST]
    return outdated


def set_companions_aside(folder: Path, stage: Path) -> list[str]:
    """Keep the rest of a tokenizer or processor that the stage replaces, as NAME.old. Returns the old names.

    The folder's own README and licence win over the staged ones.
    """
    staged, outdated = companions_in(stage), []
    replaced = {kind_of(name) for name in staged} & set(_SETS)
    for name in companions_in(folder):
        if name in staged and kind_of(name) == "papers":
            (stage / name).unlink()
        elif name not in staged and kind_of(name) in replaced:
            outdated.append(_set_aside(folder, stage, name))
    return outdated


def _replaced_iterations(folder: Path, stage: Path) -> list[str]:
    """Other iterations stay. If the config that they share is about to change, each gets its own copy of it."""
    shared, new, outdated = folder / SAT_CONFIG, stage / SAT_CONFIG, []
    changes = shared.is_file() and not (new.is_file() and filecmp.cmp(shared, new, shallow=False))
    for tag in iteration_names(folder):
        if (stage / tag).is_dir():
            outdated += [f"{tag}/{name}" for name in (*shard_names(folder / tag), SAT_CONFIG, manifest_file.FILE_NAME)]
        elif changes and not (folder / tag / SAT_CONFIG).exists():
            (stage / tag).mkdir()
            shutil.copyfile(shared, stage / tag / SAT_CONFIG)
    return outdated


def _update_generation_tokens(folder: Path, stage: Path) -> None:
    """Generation settings that stay in the folder must not give an export the old model's end token."""
    kept, staged = folder / GENERATION_CONFIG, stage / GENERATION_CONFIG
    if kept.is_file() and not staged.exists() and (stage / HF_CONFIG).is_file():
        settings = read_json(kept)
        if (updated := with_tokens(settings, read_json(stage / HF_CONFIG))) != settings:
            write_json(updated, staged)


def _set_aside(folder: Path, stage: Path, name: str) -> str:
    choices = (f"{name}.old{number or ''}" for number in itertools.count())
    target = stage / next(choice for choice in choices if not (folder / choice).exists())
    target.parent.mkdir(exist_ok=True)
    shutil.copyfile(folder / name, target)
    return name


def _written_last(folder: Folder) -> Path:
    """The file that a save ends with."""
    return folder.place / checksums.FILE_NAME if isinstance(folder, SatFolder) else folder.config_file


def _is_newer(path: Path, other: Path) -> bool:
    return other.is_file() and path.stat().st_mtime_ns > other.stat().st_mtime_ns


def _digest(path: Path) -> str:
    return xxhash.xxh3_64_hexdigest(path.read_bytes())
