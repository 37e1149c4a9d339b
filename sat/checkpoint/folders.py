"""Opens and verifies a checkpoint folder, in SwissArmyTransformer's layout (which sat writes too) or Hugging Face's.

`open_folder` tells the two apart. The object that it returns reads the config and the weights on first use.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sat.checkpoint import checksums
from sat.checkpoint.lazy_tensor import LazyTensor, TensorSource
from sat.checkpoint.manifest import FILE_NAME, Manifest
from sat.checkpoint.staging import finish_interrupted_commit
from sat.checkpoint.tensor_files import read_safetensors, read_torch
from sat.companions import GENERATION_CONFIG
from sat.errors import CheckpointError, listing, refuse_newer
from sat.files import read_json, read_optional_json, read_text

SAT_CONFIG, HF_CONFIG, LATEST = "model_config.json", "config.json", "latest"
#: The file that marks a folder as a training run.
RUN_FILE = "run.json"
#: The file in which a run with `keep_best` names its best step.
BEST_FILE = "best.json"
#: The key under which an exported `config.json` stores `Manifest.leftovers`.
HF_LEFTOVERS = "sat_leftovers"
#: The config of a saved mixin, in sat's format and in PEFT's.
MIXIN_CONFIG, PEFT_CONFIG = "mixin.json", "adapter_config.json"
#: The settings that sat reads from `generation_config.json`.
GENERATION_TOKENS = ("eos_token_id", "pad_token_id", "decoder_start_token_id")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_SHARD = re.compile(r"mp_rank_(\d+)_model_states\.(pt|safetensors)")


def shard_name(rank: int, weights_format: str) -> str:
    """Return the name of one tensor-parallel rank's weights file. `weights_format` is "safetensors" or "pt"."""
    return f"mp_rank_{rank:02d}_model_states.{weights_format}"


def frozen_prefix(rank: int, kind: str) -> str:
    """Return the start of the names of one rank's files in a run's `frozen` folder. `kind` is, say, "model"."""
    return f"mp_rank_{rank:02d}_{kind}_"


@dataclass
class SatFolder:
    """One iteration of a checkpoint in SwissArmyTransformer's layout.

    `root` holds `model_config.json`, a file `latest`, and a folder for each iteration with one weights file for each
    tensor-parallel rank. If `iteration` is None, the one that `latest` names is opened.
    """

    root: Path
    iteration: str | None = None

    @cached_property
    def config_file(self) -> Path:
        """The path of the config: the iteration's own copy if it has one, or else the shared one in `root`.

        An iteration gets its own copy when a later save changes the shared config.
        """
        if self.has_weights and (self.place / SAT_CONFIG).is_file():
            return self.place / SAT_CONFIG
        return self.root / SAT_CONFIG

    @cached_property
    def config(self) -> dict[str, Any]:
        if not self.config_file.is_file():
            raise CheckpointError(f"{self.root} has weights but no {SAT_CONFIG}. Copy that file from the same run.")
        return read_json(self.config_file)

    @cached_property
    def tag(self) -> str:
        """The name of the iteration's folder, or "." if the weights files lie directly in `root`."""
        tags, latest = iteration_names(self.root), self.root / LATEST
        options = f"It has {listing(tags)}." if tags else "It has no folder with mp_rank_NN_model_states files."
        tag = self.iteration
        if tag is None and latest.is_file():
            tag = read_text(latest).strip()
            if tag not in tags:
                tag = {known.lower(): known for known in tags}.get(tag.lower(), tag)
        elif tag is None and len(tags) == 1:
            tag = tags[0]
        if tag in tags or (tag == "." and shard_names(self.root)):
            return tag
        if not tags:
            _refuse_zero3_partitions(self.root)
        if tag is None:
            cause = f"{self.root} has no `latest` file to say which iteration to load."
        elif self.iteration is None:
            cause = f"{latest} names the iteration {tag[:80]!r}, which {self.root} does not have."
        else:
            cause = f"{self.root} has no iteration {tag!r}."
        fix = " Pass specific_iteration= (--iteration), or the path of the iteration's folder." if tags else ""
        raise CheckpointError(f"{cause} {options}{fix}")

    @property
    def has_weights(self) -> bool:
        return bool(iteration_names(self.root) or shard_names(self.root))

    @property
    def place(self) -> Path:
        """The folder that holds the iteration's weights files."""
        return self.root / self.tag

    @cached_property
    def manifest(self) -> Manifest | None:
        """The iteration's manifest, or None for a checkpoint that SwissArmyTransformer wrote."""
        if self.has_weights and (self.place / FILE_NAME).is_file():
            return Manifest.read(self.place)
        return None

    @property
    def leftovers(self) -> dict[str, str]:
        """The checksums, by name, of tokenizer and other companion files that an earlier model left in `root`."""
        return self.manifest.leftovers if self.manifest else {}

    @cached_property
    def shard_files(self) -> list[Path]:
        """The weights file of each tensor-parallel rank, in order. A missing or surplus file is an error."""
        found = set(shard_names(self.place))
        if self.manifest is not None:
            size, kind, told_by = self.manifest.model_parallel_size, self.manifest.weights_format, FILE_NAME
        elif not any(name.endswith(".pt") for name in found):
            raise CheckpointError(f"{self.place / FILE_NAME} is missing. Copy it from where the shards came from.")
        elif self.config_file.is_file():
            size, kind, told_by = self.config.get("model_parallel_size", 1), "pt", SAT_CONFIG
        else:
            size, kind, told_by = len(found), "pt", "the number of files"
        if type(size) is not int or not 1 <= size <= 1 << 16:
            raise CheckpointError(f"{self.root}: {told_by} gives {size!r} as model_parallel_size, which is no count.")
        names = [shard_name(rank, kind) for rank in range(size)]
        said = f"{told_by} says that model_parallel_size is {size}"
        if missing := [name for name in names if name not in found]:
            raise CheckpointError(f"{self.place} lacks {listing(missing)}: {said}. Copy what is missing into it.")
        if extra := sorted(name for name in found if name not in names and name.endswith(kind)):
            raise CheckpointError(f"{self.place} also has {listing(extra)}, but {said}. Correct one or the other.")
        return [self.place / name for name in names]

    @cached_property
    def shards(self) -> list[TensorSource]:
        """The model's tensors, as one state dict for each tensor-parallel rank."""
        return [self.read(path, rank, "model") for rank, path in enumerate(self.shard_files)]

    def read(self, path: Path, rank: int, kind: str) -> dict[str, LazyTensor]:
        """Open one of this iteration's tensor files, and add the frozen tensors that belong with it.

        A training run stores frozen tensors once for all steps, in files that are named by `rank` and `kind`.
        """
        frozen = self.manifest.frozen_files if self.manifest else []
        paths = [self.place.parent / name for name in frozen if Path(name).name.startswith(frozen_prefix(rank, kind))]
        if absent := [path for path in paths if not path.is_file()]:
            raise CheckpointError(
                f"{self.place} needs {listing(absent)}, where its run stores the weights that do not train. "
                f"Copy the run's folder {checksums.FROZEN_FOLDER} too."
            )
        if self.manifest is None:  # SwissArmyTransformer's files have no checksums
            return read_torch(path, "module")
        tensors: dict[str, LazyTensor] = {}
        for file in (*paths, path):
            tensors |= checksums.read_weights(file, self.place / checksums.FILE_NAME, self.place / FILE_NAME)
        return tensors


@dataclass
class HuggingFaceFolder:
    """A checkpoint in Hugging Face's layout: `config.json`, with the weights in one file or under an index."""

    root: Path

    @property
    def config_file(self) -> Path:
        return self.root / HF_CONFIG

    @cached_property
    def config(self) -> dict[str, Any]:
        """The content of `config.json`, with the special token ids of `generation_config.json` laid over it."""
        config = read_json(self.config_file)
        generation = read_optional_json(self.root / GENERATION_CONFIG)  # transformers generates with these ids too
        return config | {key: generation[key] for key in GENERATION_TOKENS if generation.get(key) is not None}

    @property
    def place(self) -> Path:
        """The folder that holds the weights files."""
        return self.root

    @property
    def leftovers(self) -> dict[str, str]:
        """The checksums, by name, of tokenizer and other companion files that an earlier model left in `root`."""
        listed = self.config.get(HF_LEFTOVERS)
        return listed if isinstance(listed, dict) else {}

    @property
    def has_weights(self) -> bool:
        return any((self.root / f"{name}{end}").is_file() for name in _WEIGHTS for end in ("", ".index.json"))

    @cached_property
    def tensors(self) -> dict[str, LazyTensor]:
        """The tensors under their Hugging Face names. Safetensors files are preferred to `.bin` files."""
        for name in _WEIGHTS:
            if (self.root / name).is_file():
                return _read_weights(self.root / name)
            if (self.root / f"{name}.index.json").is_file():
                return _read_indexed(self.root / f"{name}.index.json")
        raise CheckpointError(
            f"{self.root} has {HF_CONFIG} but no model.safetensors or pytorch_model.bin, nor an index of their "
            f"parts. It holds {_contents(self.root)}."
        )


Folder = SatFolder | HuggingFaceFolder


def open_folder(path: Path, iteration: int | str | None = None) -> Folder:
    """Open the checkpoint at `path` in whichever layout it has. `path` may also be the folder of one iteration.

    If a save into the folder was interrupted after its commit point, it is finished first.
    """
    finish_interrupted_commit(path)
    tag = None if iteration is None else str(iteration)
    if shard_names(path):
        path = path.resolve()
        if tag not in (None, path.name):
            raise CheckpointError(f"{path} is iteration {path.name}, but {tag} was asked for. Pass {path.parent}.")
        if (path / SAT_CONFIG).is_file() and not _has_config(path.parent):
            return SatFolder(path, ".")  # the shards lie beside their config
        return SatFolder(path.parent, path.name)
    is_sat = (path / SAT_CONFIG).is_file()
    is_hf = (path / HF_CONFIG).is_file()
    if (is_sat and iteration_names(path)) or (not is_hf and (is_sat or iteration_names(path))):
        return SatFolder(path, tag)
    if is_hf:
        if tag is not None:
            raise CheckpointError(
                f"{path} is a Hugging Face folder, which has no iterations. For a branch, use revision=."
            )
        return HuggingFaceFolder(path)
    _refuse_zero3_partitions(path)
    inner = [child for child in sorted(path.iterdir()) if _has_config(child)]
    if is_adapter(path):
        hint = (
            " It holds an adapter: load its base, and call load_mixin(name, folder) on that. If it names its base, "
            "`sat export FOLDER DST --format safetensors` writes both as one checkpoint."
        )
    elif inner:
        hint = f" These look like checkpoints: {listing(inner)}."
    else:
        hint = f" It holds {_contents(path)}."
    raise CheckpointError(f"{path} is not a checkpoint: it has neither {SAT_CONFIG} nor {HF_CONFIG}.{hint}")


def has_best_file(folder: Path) -> bool:
    """Return whether the folder has a best.json that a run wrote, and not a user's own file of that name."""
    if not (folder / BEST_FILE).is_file():
        return False
    with open(folder / BEST_FILE, "rb") as file:
        return b'"sat-best"' in file.read(1024)


def chosen_iteration(path: Path, iteration: int | str | None) -> int | str | None:
    """Return the iteration to load a model from: `iteration` if it is given, or else the best step of a run.

    None stands for the one that `latest` names. That is also the choice once `latest` has changed since the run wrote
    its best step down, because someone then chose or saved another iteration.
    """
    finish_interrupted_commit(path)
    if iteration is not None or not (has_best_file(path) and (path / LATEST).is_file()):
        return iteration
    best = read_json(path / BEST_FILE)
    refuse_newer(path / BEST_FILE, best.get("version"), 1)
    if type(best.get("step")) is not int:
        raise CheckpointError(f"{path / BEST_FILE} is damaged. Restore it, or delete it to open the last step.")
    return best["step"] if str(best.get("latest")) == read_text(path / LATEST).strip() else None


def is_adapter(folder: Path) -> bool:
    """Return whether the folder holds a saved mixin, in sat's format or PEFT's."""
    return any((folder / name).is_file() for name in (MIXIN_CONFIG, PEFT_CONFIG))


def is_adapter_alone(folder: Path) -> bool:
    """Return whether the folder holds a saved mixin and no model, so that it has to be loaded onto a base."""
    return is_adapter(folder) and not _has_config(folder)


def shard_names(folder: Path) -> list[str]:
    """Return the names of the `mp_rank_NN_model_states` files in a folder, or [] if it cannot be listed."""
    try:
        return [path.name for path in folder.iterdir() if _SHARD.fullmatch(path.name)]
    except (NotADirectoryError, PermissionError, FileNotFoundError):
        return []


def iteration_names(root: Path) -> list[str]:
    """Return the names of the subfolders of `root` that hold weights, with numbers in ascending order."""
    names = [child.name for child in root.iterdir() if not child.name.startswith(".") and shard_names(child)]
    return sorted(names, key=lambda name: (len(name), name))


def _has_config(folder: Path) -> bool:
    return (folder / SAT_CONFIG).is_file() or (folder / HF_CONFIG).is_file()


def _refuse_zero3_partitions(folder: Path) -> None:
    if any(folder.glob("*/z3_rank_*")) or any(folder.glob("z3_rank_*")):
        raise CheckpointError(
            f"{folder} holds only ZeRO-3 partitions (z3_rank_*), which sat cannot open. "
            "Gather the weights in the program that wrote them, and save them whole."
        )


def _contents(folder: Path) -> str:
    return listing(sorted(child.name for child in folder.iterdir())) or "nothing"


def _read_weights(path: Path) -> dict[str, LazyTensor]:
    return read_safetensors(path) if path.suffix == ".safetensors" else read_torch(path)


def _read_indexed(index: Path) -> dict[str, LazyTensor]:
    """Open all the weights files that a Hugging Face `*.index.json` lists, as one state dict."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(f"{index} has no weight_map from tensor names to file names. Download it again.")
    tensors: dict[str, LazyTensor] = {}
    for name in sorted(set(weight_map.values())):
        if Path(name).name != name or "\\" in name:
            raise CheckpointError(f"{index} names {name!r}, which is not a file beside it.")
        if not (index.parent / name).is_file():
            raise CheckpointError(f"{index.parent} lacks {name}, which {index.name} lists. Download it again.")
        part = _read_weights(index.parent / name)
        if repeated := sorted(part.keys() & tensors.keys()):
            raise CheckpointError(f"{index.parent / name} repeats {listing(repeated)} from another file of the index.")
        tensors |= part
    return tensors


def verify(path: Path, iteration: int | str | None = None) -> Path:
    """Read every file of a checkpoint or saved mixin, and raise unless each matches its recorded checksum.

    Returns the folder that was verified, which for a checkpoint is that of the iteration.
    """
    finish_interrupted_commit(path)
    has_mixin = (path / checksums.MIXIN_FILE_NAME).is_file()
    if has_mixin:
        _raise_for_faults(checksums.faults(path, name=checksums.MIXIN_FILE_NAME), "restore it")
    has_model = iteration_names(path) or shard_names(path) or (path / HF_CONFIG).is_file()
    if iteration is None and not has_model:
        if has_mixin:
            return path
        if is_adapter(path):
            raise _unverifiable(path, checksums.MIXIN_FILE_NAME)
    folder = open_folder(path, iteration)
    if not (isinstance(folder, SatFolder) and checksums.has_checksums(folder.place)):
        raise _unverifiable(folder.place, checksums.FILE_NAME)
    # The shared config and tokenizer are verified for the latest iteration only: a later save may have replaced them.
    is_latest = folder.iteration is None or (
        (folder.root / LATEST).is_file() and SatFolder(folder.root).tag == folder.tag
    )
    _raise_for_faults(checksums.faults(folder.place, shared=is_latest), "restore it or use another iteration")
    return folder.place


def _raise_for_faults(faults: list[str], fix: str) -> None:
    if faults:
        raise CheckpointError(f"{listing(faults)}. Unless you edited it yourself, {fix}.")


def _unverifiable(folder: Path, name: str) -> CheckpointError:
    return CheckpointError(f"{folder} has no {name}, so it cannot be verified. Only sat's own formats have one.")
