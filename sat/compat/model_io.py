"""SwissArmyTransformer's functions for saving and loading the weights of a model that is already built."""

import os
from pathlib import Path
from typing import Any

from sat.checkpoint.folders import open_folder
from sat.errors import ConfigError, ModelNotFoundError, warn
from sat.model import loading, saving, weights
from sat.model.base_model import BaseModel
from sat.model.stored import Stored
from sat.mpu.initialize import current_group, world_group


def save_checkpoint(iteration: int, model: Any, optimizer: Any, lr_scheduler: Any, args: Any) -> None:
    """Write the weights to `<args.save>/<iteration>` and point `latest` there. Every rank must call this."""
    if not getattr(args, "save", None):
        raise ConfigError("args.save is not set. Set it to the folder for checkpoints.")
    if type(iteration) is not int or iteration < 0:
        raise ConfigError(f"The iteration must be a whole number, but it is {iteration!r}.")
    if optimizer is not None or lr_scheduler is not None:
        warn("save_checkpoint writes the model alone. The state of the optimizer and the scheduler is not saved.")
    folder, model = Path(args.save).expanduser(), _unwrapped(model)
    if not isinstance(model, BaseModel):
        raise ConfigError(
            f"save_checkpoint takes a BaseModel, not a {type(model).__name__}. Put other modules in a mixin."
        )
    world_group().together(lambda: saving.save(model, folder, "pt", True, str(iteration), {"iteration": iteration}))


def load_checkpoint(
    model: Any,
    args: Any,
    load_path: str | os.PathLike[str] | None = None,
    prefix: str = "",
    specific_iteration: int | str | None = None,
) -> int:
    """Copy the weights at `load_path` or `args.load` into `model`. Returns the iteration, or 0 when fine-tuning."""
    path = load_path or getattr(args, "load", None)
    if not path:
        raise ConfigError("There is nothing to load. Pass load_path, or set args.load.")
    if not Path(path).expanduser().is_dir():
        raise ModelNotFoundError(f"{path} is not a folder. Pass the folder that holds `latest` or config.json.")
    model, mode = _unwrapped(model), getattr(args, "mode", "inference")
    stored = Stored(open_folder(Path(path).expanduser(), specific_iteration))
    group = model.transformer.parallel_group if isinstance(model, BaseModel) else current_group()
    match = weights.match(model, group, stored, prefix)
    loading.refuse_mismatch(match, args, None, allow_extra=True)
    match.copy()
    loading.finish_partial_load(model, match, args)
    if mode == "inference":
        model.eval()
    tag = getattr(stored.folder, "tag", "")
    return int(tag) if mode != "finetune" and tag.isdecimal() else 0


def _unwrapped(model: Any) -> Any:
    """The model inside DistributedDataParallel, a DeepSpeed engine or torch.compile."""
    while not isinstance(model, BaseModel) and (
        inner := getattr(model, "_orig_mod", None) or getattr(model, "module", None)
    ):
        model = inner
    return model
