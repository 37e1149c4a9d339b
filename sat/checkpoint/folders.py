"""Recognises a checkpoint folder, in SwissArmyTransformer's layout (ours too) or Hugging Face's."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sat.checkpoint import checksums
from sat.checkpoint.manifest import FILE_NAME, Manifest
from sat.checkpoint.safetensors_io import read_safetensors
from sat.checkpoint.source import LazyTensor, TensorSource
from sat.checkpoint.staging import finish_interrupted_commit
from sat.checkpoint.torch_io import read_torch
from sat.errors import CheckpointError, listing
from sat.files import read_json, read_text

SAT_CONFIG, HF_CONFIG, LATEST = "model_config.json", "config.json", "latest"
#: What marks the folder of a training run.
RUN_FILE = "run.json"
#: The key of `config.json` for what a manifest keeps as `leftovers`.
HF_LEFTOVERS = "sat_leftovers"
#: What describes a saved mixin, in our format and in PEFT's.
MIXIN_CONFIG, PEFT_CONFIG = "mixin.json", "adapter_config.json"
#: What is taken from `generation_config.json`.
GENERATION_TOKENS = ("eos_token_id", "pad_token_id", "decoder_start_token_id")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_SHARD = re.compile(r"mp_rank_(\d+)_model_states\.(pt|safetensors)")


def shard_name(rank: int, weights_format: str) -> str:
    return f"mp_rank_{rank:02d}_model_states.{weights_format}"


def frozen_prefix(rank: int, kind: str) -> str:
    """What the names of a rank's files in a run's folder of frozen weights start with."""
    return f"mp_rank_{rank:02d}_{kind}_"


@dataclass
class SatFolder:
    """`model_config.json`, `latest`, and a folder of shards for each iteration."""

    root: Path
    iteration: str | None = None

    @cached_property
    def config_file(self) -> Path:
        """An iteration's own config, if a later save changed the shared one."""
        own = self.place / SAT_CONFIG if self.has_weights else None
        return own if own is not None and own.is_file() else self.root / SAT_CONFIG

    @cached_property
    def config(self) -> dict[str, Any]:
        if not self.config_file.is_file():
            raise CheckpointError(f"{self.root} has weights but no {SAT_CONFIG}. Copy that file from the same run.")
        return read_json(self.config_file)

    @cached_property
    def tag(self) -> str:
        """The name of the folder of shards."""
        tags, latest = iteration_names(self.root), self.root / LATEST
        options = f"It has {listing(tags)}." if tags else "It has no folder with mp_rank_NN_model_states files."
        tag = self.iteration
        if tag is None and latest.is_file():
            tag = read_text(latest).strip()
            tag = next((known for known in tags if known.lower() == tag.lower()), tag) if tag not in tags else tag
        elif tag is None and len(tags) == 1:
            tag = tags[0]
        if tag in tags or (tag == "." and shard_names(self.root)):
            return tag
        if not tags:
            _refuse_partitions(self.root)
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
        return self.root / self.tag

    @cached_property
    def manifest(self) -> Manifest | None:
        """None for a checkpoint that SwissArmyTransformer wrote."""
        return Manifest.read(self.place) if self.has_weights and (self.place / FILE_NAME).is_file() else None

    @property
    def leftovers(self) -> dict[str, str]:
        """The companion files in the folder that are an earlier model's, with their checksums."""
        return self.manifest.leftovers if self.manifest else {}

    @cached_property
    def shard_files(self) -> list[Path]:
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
        return [self.read(path, rank, "model") for rank, path in enumerate(self.shard_files)]

    def read(self, path: Path, rank: int, kind: str) -> dict[str, LazyTensor]:
        """The tensors of one of this iteration's files, with those of the same rank and kind that a run stores once."""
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
    """`config.json`, and weights in one file or in several under an index."""

    root: Path

    @property
    def config_file(self) -> Path:
        return self.root / HF_CONFIG

    @cached_property
    def config(self) -> dict[str, Any]:
        config, generation = read_json(self.config_file), self.root / "generation_config.json"
        if generation.is_file():  # transformers generates with these, not with those of config.json
            tokens = read_json(generation)
            config |= {key: tokens[key] for key in GENERATION_TOKENS if tokens.get(key) is not None}
        return config

    @property
    def place(self) -> Path:
        return self.root

    @property
    def leftovers(self) -> dict[str, str]:
        listed = self.config.get(HF_LEFTOVERS)
        return listed if isinstance(listed, dict) else {}

    @property
    def has_weights(self) -> bool:
        return any((self.root / f"{name}{end}").is_file() for name in _WEIGHTS for end in ("", ".index.json"))

    @cached_property
    def tensors(self) -> dict[str, LazyTensor]:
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
    """`path` is a checkpoint, or the folder of one of its iterations."""
    finish_interrupted_commit(path)
    tag = None if iteration is None else str(iteration)
    if shard_names(path):
        path = path.resolve()
        if tag not in (None, path.name):
            raise CheckpointError(f"{path} is iteration {path.name}, but {tag} was asked for. Pass {path.parent}.")
        if (path / SAT_CONFIG).is_file() and not any(
            (path.parent / name).is_file() for name in (SAT_CONFIG, HF_CONFIG)
        ):
            return SatFolder(path, ".")  # the shards lie beside their config
        return SatFolder(path.parent, path.name)
    is_sat, is_hf = ((path / name).is_file() for name in (SAT_CONFIG, HF_CONFIG))
    if (is_sat and iteration_names(path)) or (not is_hf and (is_sat or iteration_names(path))):
        return SatFolder(path, tag)
    if is_hf:
        if tag is not None:
            raise CheckpointError(
                f"{path} is a Hugging Face folder, which has no iterations. For a branch, use revision=."
            )
        return HuggingFaceFolder(path)
    inner = [
        child for child in sorted(path.iterdir()) if any((child / name).is_file() for name in (SAT_CONFIG, HF_CONFIG))
    ]
    hint = f" These look like checkpoints: {listing(inner)}." if inner else f" It holds {_contents(path)}."
    _refuse_partitions(path)
    if is_adapter(path):
        hint = " It holds an adapter: load its base, and call load_mixin(name, folder) on that."
    raise CheckpointError(f"{path} is not a checkpoint: it has neither {SAT_CONFIG} nor {HF_CONFIG}.{hint}")


def is_adapter(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (MIXIN_CONFIG, PEFT_CONFIG))


def shard_names(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir() if _SHARD.fullmatch(path.name)]
    except (NotADirectoryError, PermissionError, FileNotFoundError):
        return []


def iteration_names(root: Path) -> list[str]:
    names = [child.name for child in root.iterdir() if not child.name.startswith(".") and shard_names(child)]
    return sorted(names, key=lambda name: (len(name), name))


def _refuse_partitions(folder: Path) -> None:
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
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(name, str) for name in homes.values()):
        raise CheckpointError(f"{index} has no weight_map from tensor names to file names. Download it again.")
    tensors: dict[str, LazyTensor] = {}
    for name in sorted(set(homes.values())):
        if Path(name).name != name or "\\" in name:
            raise CheckpointError(f"{index} names {name!r}, which is not a file beside it.")
        if not (index.parent / name).is_file():
            raise CheckpointError(f"{index.parent} lacks {name}, which {index.name} lists. Download it again.")
        part = _read_weights(index.parent / name)
        if repeated := sorted(part.keys() & tensors.keys()):
            raise CheckpointError(f"{index.parent / name} repeats {listing(repeated)} from another file of the index.")
        tensors |= part
    return tensors
