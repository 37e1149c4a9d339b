"""Which files of a hub repository a model needs."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

from sat.companions import GENERATION_CONFIG, TOKENIZER_FILES, kind_of
from sat.errors import ConfigError, DownloadError, ModelNotFoundError, listing
from sat.files import read_json_or_empty

CONFIGS = ("model_config.json", "config.json", "adapter_config.json")
# In order of preference: only the first that exists is fetched.
_MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_WEIGHTS = (
    "adapter_model.safetensors",
    "adapter_model.safetensors.index.json",
    "adapter_model.bin",
    "adapter_model.bin.index.json",
)
# Without one of these, a model that has it would silently read other inputs or generate otherwise.
_NEEDED_COMPANIONS = (GENERATION_CONFIG, "preprocessor_config.json", *TOKENIZER_FILES)
_BESIDE_SHARDS = ("manifest.json", "model_config.json", "checksums.json")
_RANK_FILE = re.compile(r"(\w[\w.-]*)/mp_rank_\d+_model_states\.(safetensors|pt)")
_FROZEN_FILE = re.compile(r"frozen/\w[\w.-]*\.safetensors")

Fetch = Callable[[str], Path]


class NoCheckpointError(ModelNotFoundError):
    """The files are not those of a model, or not all of them."""


def carried_files(files: Collection[str]) -> list[str]:
    """The companion files that a download brings, though a cached copy opens without them."""
    return [name for name in sorted(files) if kind_of(name) and name not in _NEEDED_COMPANIONS]


def needed_files(
    files: Collection[str], fetch: Fetch, *, label: str, weights: bool, tag: str | None = None
) -> list[str]:
    """The names to have on disk, small ones first. `fetch` is called for those that name others."""
    ranks = [match for name in sorted(files) if (match := _RANK_FILE.fullmatch(name))]
    needed = [name for name in _NEEDED_COMPANIONS if name in files]
    if "model_config.json" in files and (ranks or "latest" in files or "config.json" not in files):
        return [*needed, "model_config.json", *_sat_files(files, ranks, fetch, label, weights, tag)]
    if tag is not None:
        raise ConfigError(f"{label} has no iteration folders, so {tag!r} cannot be chosen. Did you mean revision=?")
    configs = [name for name in ("config.json", "adapter_config.json") if name in files]
    if not configs and (weights or not needed):  # a tokenizer alone will do when no weights are wanted
        raise NoCheckpointError(f"{label} has none of {listing(CONFIGS)} at its root")
    needed += configs
    if "sat_adapter.json" in files:  # what sat knows of an adapter beyond PEFT's config
        needed.append("sat_adapter.json")
    if weights:
        found = [name for kind in (_MODEL_WEIGHTS, _ADAPTER_WEIGHTS) for name in _weights(kind, files, fetch, label)]
        if not found:
            raise NoCheckpointError(f"{label} has no model.safetensors, pytorch_model.bin or other PyTorch weights")
        needed += found
    return needed


def _weights(choices: tuple[str, ...], files: Collection[str], fetch: Fetch, label: str) -> list[str]:
    name = next((name for name in choices if name in files), None)
    if name is None or not name.endswith(".index.json"):
        return [name] if name else []
    weight_map = read_json_or_empty(fetch(name)).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise DownloadError(f"{name} in {label} is damaged: it has no weight_map. Try another revision=.")
    shards = sorted({str(shard) for shard in weight_map.values()})
    suffix = Path(name.removesuffix(".index.json")).suffix
    if odd := [repr(shard) for shard in shards if re.search(r"[/\\:]", shard) or not shard.endswith(suffix)]:
        raise DownloadError(
            f"{name} in {label} names {listing(odd)}, but shards must be {suffix} files beside it. "
            "Try another revision=."
        )
    if absent := [shard for shard in shards if shard not in files]:
        raise NoCheckpointError(f"{label} lacks {listing(absent)}, which {name} names")
    return [name, *shards]


def _sat_files(
    files: Collection[str], ranks: list[re.Match[str]], fetch: Fetch, label: str, weights: bool, tag: str | None
) -> list[str]:
    needed = ["latest"] if "latest" in files else []
    tags = sorted({match[1] for match in ranks})
    if tag is None and needed:
        tag = fetch("latest").read_text(encoding="utf-8-sig", errors="replace").strip()
    elif tag is None and len(tags) == 1:
        tag = tags[0]
    if tag not in tags:  # also keeps a hostile `latest` from naming a path
        if not weights:
            return needed
        lack = "has no `latest` file" if tag is None else f"has no weights for iteration {tag[:40]!r}"
        raise NoCheckpointError(f"{label} {lack} (iterations to choose from: {listing(tags) or 'none'})")
    needed += [f"{tag}/{name}" for name in _BESIDE_SHARDS if f"{tag}/{name}" in files]
    if weights:
        shards = [match for match in ranks if match[1] == tag]
        needed += [match[0] for match in [match for match in shards if match[2] == "safetensors"] or shards]
        needed += _frozen_files(f"{tag}/manifest.json", files, fetch, label)
    return needed


def _frozen_files(manifest: str, files: Collection[str], fetch: Fetch, label: str) -> list[str]:
    """The files of frozen weights that an iteration shares with the others of its run."""
    if manifest not in files:
        return []
    names = read_json_or_empty(fetch(manifest)).get("frozen_files", [])
    if not isinstance(names, list) or not all(_FROZEN_FILE.fullmatch(str(name)) for name in names):
        raise DownloadError(
            f"{manifest} in {label} is damaged: frozen_files must list frozen/*.safetensors. Try another revision=."
        )
    if absent := [name for name in names if name not in files]:
        raise NoCheckpointError(f"{label} lacks {listing(absent)}, which {manifest} names")
    return names
