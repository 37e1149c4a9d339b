"""Upgrades, in memory, the manifest of a training step that was saved in version 1 of the run format.

Such a manifest records neither the frozen parameters nor a score head's label names. Both are recovered from the
step's other files.
"""

import dataclasses
from typing import Any

from sat.checkpoint.folders import SatFolder
from sat.checkpoint.manifest import Manifest
from sat.checkpoint.tensor_files import read_safetensors
from sat.errors import CheckpointError
from sat.files import read_json

FIRST_OPTIMIZER_FILE = "mp_rank_00_optimizer_states.safetensors"


def upgrade_manifest(manifest: Manifest, step: SatFolder) -> Manifest:
    """Return the manifest of a version 1 step with its missing fields filled in. Return any other unchanged."""
    if not (step.place / "trainer.json").is_file():
        return manifest
    try:
        state = read_json(step.place / "trainer.json")
        if state.get("version") != 1:
            return manifest
        mixins = [_with_head_arguments(recipe, state) for recipe in manifest.mixins]
        manifest = dataclasses.replace(manifest, mixins=mixins)
        trained = trained_in(step)
    except CheckpointError:  # a run whose trainer's files are damaged can still give its weights
        return manifest
    if trained is None or manifest.frozen:
        return manifest
    names = [*step.shards[0], *manifest.ties]
    return dataclasses.replace(manifest, frozen=[key for key in names if manifest.ties.get(key, key) not in trained])


def trained_in(step: SatFolder) -> set[str] | None:
    """Return the names of the parameters that have optimizer state in a step, or None if it saved no optimizer."""
    path = step.place / FIRST_OPTIMIZER_FILE
    if not path.is_file():
        return None
    return {key.rpartition("/")[0] for key in read_safetensors(path)} & step.shards[0].keys()


def _with_head_arguments(recipe: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    """Add to a score head's recipe the label names or response prefix, which version 1 kept in `trainer.json`."""
    config, task, kwargs = state.get("config"), state.get("task"), dict(recipe.get("kwargs", {}))
    if recipe["name"] != "score" or not isinstance(config, dict) or not isinstance(task, dict):
        return recipe
    if (config.get("task"), recipe["class"]) == ("classify", "ScoreHeadMixin") and task.get("label_names"):
        kwargs.setdefault("label_names", task["label_names"])
    if (config.get("task"), recipe["class"]) == ("reward", "RewardHeadMixin") and config.get("response_prefix"):
        kwargs.setdefault("response_prefix", config["response_prefix"])
    return recipe | {"kwargs": kwargs}
