"""What a version 1 run knew of its score head, but kept only in the trainer's record."""

from pathlib import Path
from typing import Any

from sat.errors import CheckpointError
from sat.textfiles import read_json


def score_head_arguments(run: Path) -> dict[str, Any]:
    """The `label_names` or `response_prefix` of the mixin "score", if `run` is a version 1 run that records them.

    Every step of a run has the same, so any step that can be read will do.
    """
    for path in sorted(run.glob("*/trainer.json")):
        try:
            state = read_json(path)
        except CheckpointError:
            continue
        config, task = state.get("config"), state.get("task")
        if state.get("version") != 1 or not isinstance(config, dict) or not isinstance(task, dict):
            continue
        if config.get("task") == "classify" and isinstance(task.get("label_names"), list):
            return {"label_names": tuple(map(str, task["label_names"]))}
        if config.get("task") == "reward" and isinstance(config.get("response_prefix"), str):
            return {"response_prefix": config["response_prefix"]}
    return {}
