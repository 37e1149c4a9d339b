"""Decides what happens to the files in a folder when a model is saved over another one.

A save deletes only the weights that it replaces, with their config and manifest. Every other file is kept. If a kept
file, such as the old tokenizer's, could be mistaken for the new model's, it is renamed to `NAME.old` or listed in the
new checkpoint as a "leftover".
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
from sat.files import read_json, read_json_or_empty, write_json

_HF_WEIGHTS = re.compile(r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?")
#: The kinds of companion file that work only as a complete set, and only with their own model.
_SETS = ("tokenizer", "processor", "sentence-transformers")


def hugging_face_weights(folder: Path) -> list[str]:
    """Return the names of the Hugging Face weights files and indexes in a folder."""
    return sorted(path.name for path in folder.iterdir() if _HF_WEIGHTS.fullmatch(path.name))


def refuse_run(destination: Path, new_iteration: str | None = None) -> None:
    """Raise if `destination` is a training run or one of its steps, since saving there would break resuming.

    The exception is a script that adds a `new_iteration` of its own beside the run's steps.
    """
    candidates = [destination]
    if shard_names(destination):
        candidates.append(destination.parent)
    for folder in candidates:
        is_run = read_json_or_empty(folder / RUN_FILE).get("format") == "sat-run"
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
    """Return the checksums, by name, of the old model's companion files that a save into `folder` will not replace.

    `kinds` are the kinds of companion that the new model has. Files of the other kinds stay on disk, since they may be
    the user's only copy, and the new checkpoint lists them so that it does not load them as its own.
    """
    if not folder.is_dir():
        return {}
    try:
        old = open_folder(folder)
        if not old.has_weights:
            return {}
        if isinstance(old, SatFolder):
            names = [*checksums.written_beside(old.place), *old.leftovers]
        else:
            names = companions_in(folder)
        last = _written_last(old)
    except CheckpointError:  # the folder holds no model, or one that cannot be opened
        return {}
    lacking = {*_SETS, "generation"} - set(kinds)
    names = [name for name in companions_in(folder) if name in names and kind_of(name) in lacking]
    return {name: _digest(folder / name) for name in names if not _is_newer(folder / name, last)}


def own_companions(folder: Folder) -> list[str]:
    """Return the names of the tokenizer and other companion files that belong to this checkpoint.

    A kind is left out if all its files are leftovers of an earlier model, and none has been written since.
    """
    root, listed, names = folder.root, folder.leftovers, companions_in(folder.root)

    def is_left_over(name: str) -> bool:
        if name not in listed or _is_newer(root / name, _written_last(folder)):
            return False
        return listed[name] == _digest(root / name)

    kinds = {kind_of(name) for name in names if not is_left_over(name)}
    return [name for name in names if kind_of(name) in kinds]


def with_tokens(generation: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `generation` settings with their special token ids replaced by those in `config`.

    Readers prefer the ids in `generation_config.json` to those in the config, so the two files must agree.
    """
    updated = dict(generation)
    for key in GENERATION_TOKENS:
        if generation.get(key) is not None and key in config:
            updated[key] = list(config[key]) if isinstance(config[key], tuple) else config[key]
    return updated


def prepare_overwrite(folder: Path, stage: Path) -> list[str]:
    """Return the files in `folder` to delete when the checkpoint in `stage` is committed over them.

    It also adds to `stage` whatever must be kept in another form, such as `.old` copies and older iterations' configs.
    """
    outdated = [*_replaced_iterations(folder, stage), *set_companions_aside(folder, stage)]
    _update_generation_tokens(folder, stage)
    if (folder / HF_CONFIG).is_file() and hugging_face_weights(folder):
        outdated += [*hugging_face_weights(folder), HF_CONFIG]
    if (stage / HF_CONFIG).is_file() and (folder / PEFT_CONFIG).is_file():
        # Readers would apply the old adapter to the new model, even if it is already merged into it.
        outdated.append(_set_aside(folder, stage, PEFT_CONFIG))
    if (folder / SAT_CONFIG).is_file():
        outdated += [SAT_CONFIG, LATEST]
    return outdated


def set_companions_aside(folder: Path, stage: Path) -> list[str]:
    """Stage `NAME.old` copies of the files of an old tokenizer or processor that the new one does not overwrite.

    Returns their original names, which the commit must delete. If the folder has a README or a licence, the staged one
    is dropped.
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
    """Return the files of the iterations that the stage replaces.

    Other iterations stay. If their shared config is about to change, each gets its own copy of the old one.
    """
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
    """If the folder's `generation_config.json` is kept, stage a copy with the exported model's special token ids."""
    kept, staged = folder / GENERATION_CONFIG, stage / GENERATION_CONFIG
    if kept.is_file() and not staged.exists() and (stage / HF_CONFIG).is_file():
        settings = read_json(kept)
        updated = with_tokens(settings, read_json(stage / HF_CONFIG))
        if updated != settings:
            write_json(updated, staged)


def _set_aside(folder: Path, stage: Path, name: str) -> str:
    """Stage a copy of `folder / name` under the first free name of `NAME.old`, `NAME.old1`, ... Returns `name`."""
    choices = (f"{name}.old{number or ''}" for number in itertools.count())
    target = stage / next(choice for choice in choices if not (folder / choice).exists())
    target.parent.mkdir(exist_ok=True)
    shutil.copyfile(folder / name, target)
    return name


def _written_last(folder: Folder) -> Path:
    """Return the file that a save writes last. Any file that is newer was written after the save."""
    return folder.place / checksums.FILE_NAME if isinstance(folder, SatFolder) else folder.config_file


def _is_newer(path: Path, other: Path) -> bool:
    return other.is_file() and path.stat().st_mtime_ns > other.stat().st_mtime_ns


def _digest(path: Path) -> str:
    return xxhash.xxh3_64_hexdigest(path.read_bytes())
