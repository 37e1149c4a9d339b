"""SwissArmyTransformer's functions for saving and loading the weights of a model that is already built."""

import os
import sys
from pathlib import Path
from typing import Any

from torch import nn

from sat.checkpoint import overwriting
from sat.checkpoint.folders import open_folder
from sat.compat import optimizer_state
from sat.compat.plain_module import as_model
from sat.compat.wrapped import Wrapped
from sat.errors import CheckpointError, ConfigError, DestinationExistsError, ModelNotFoundError, listing, warn
from sat.files import user_path
from sat.model.base_model import BaseModel
from sat.model.pretrained import lineage, saving, weights
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.pretrained.recipes import differing_arguments
from sat.model.recording import attributes
from sat.mpu.groups import current_group, world_group

#: Settings that change results but no tensor's shape. Nobody changes the first two for weights that are trained.
_ARCHITECTURAL = ("num_attention_heads", "layernorm_order")
_SHAPELESS = (*_ARCHITECTURAL, "layernorm_epsilon", "hidden_act", "sliding_window", "rotary_interleaved")
#: Wrappers that are slow to import. A model can be inside one only if somebody has imported it.
_SLOW_WRAPPERS = {
    "torch._dynamo.eval_frame": "OptimizedModule",
    "torch.distributed.fsdp": "FullyShardedDataParallel",
    "deepspeed.runtime.engine": "DeepSpeedEngine",
    "deepspeed.inference.engine": "InferenceEngine",
}


def save_checkpoint(iteration: int, model: Any, optimizer: Any, lr_scheduler: Any, args: Any) -> None:
    """Write the weights to `<args.save>/<iteration>` and point `latest` there. Every rank must call this.

    The state of an optimizer and a scheduler goes to `optimizer_rank_NN.pt` beside the weights.
    """
    if not getattr(args, "save", None):
        raise ConfigError("args.save is not set. Set it to the folder for checkpoints.")
    if type(iteration) is not int or iteration < 0:
        raise ConfigError(f"The iteration must be a whole number, but it is {iteration!r}.")
    folder, model = user_path(args.save), as_model(_unwrapped(model), "save_checkpoint")
    state = optimizer_state.state_of(optimizer, lr_scheduler)
    world_group().together(
        lambda: saving.save(
            model, folder, "pt", True, str(iteration), {"iteration": iteration}, _only_this_iteration, None
        )
    )
    ranks = model.transformer.parallel_group.size
    world_group().together(lambda: optimizer_state.write_state(state, optimizer, folder / str(iteration), ranks))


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
    if not user_path(path).is_dir():
        raise ModelNotFoundError(f"{path} is not a folder. Pass the folder that holds `latest` or config.json.")
    model, mode = _unwrapped(model), getattr(args, "mode", "inference")
    stored = StoredCheckpoint(open_folder(user_path(path), specific_iteration))
    group = model.transformer.parallel_group if isinstance(model, BaseModel) else current_group()
    match = weights.match(model, group, stored, prefix)
    weights.refuse_mismatch(model, match, args, None, allow_extra=True)
    is_whole_model = isinstance(model, BaseModel) and not prefix
    if is_whole_model and stored.config_file.is_file():
        _check_differences(model, stored, "force_inference" if mode == "inference" else "force_train", args)
    match.copy()
    weights.finish_partial_load(model, match, args)
    if is_whole_model:
        _restore_attributes(model, stored)
        lineage.note_loaded(model, stored)
    if mode == "inference":
        model.eval()
    tag = getattr(stored.folder, "tag", "")
    return int(tag) if mode != "finetune" and tag.isdecimal() else 0


def _only_this_iteration(folder: Path, stage: Path) -> list[str]:
    """Nobody asked to overwrite, so only the config, `latest` and this iteration's shards may change."""
    if theirs := overwriting.hugging_face_weights(folder):
        raise DestinationExistsError(
            f"{folder} holds a Hugging Face model ({listing(theirs, 3)}). Set args.save to another folder."
        )
    return overwriting.make_way(folder, stage)


def _restore_attributes(model: BaseModel, stored: StoredCheckpoint) -> None:
    if stored.manifest is None:
        return
    mixins = model.named_mixins()
    for recipe in stored.manifest.mixins:
        if recipe["name"] in mixins:
            attributes.restore_recipe(mixins[recipe["name"]], recipe, stored.place)
    attributes.restore(model, stored.manifest.attributes, stored.place, model.first_weight().device)


def _check_differences(model: BaseModel, stored: StoredCheckpoint, force: str, args: Any) -> None:
    """The weights may fit a model that still computes something else. `args` may have the setting `force`."""
    config, saved = vars(model.config), stored.settings
    settings = [key for key in _SHAPELESS if saved.get(key) is not None and config.get(key) not in (None, saved[key])]
    mistaken = [f"{key}={saved[key]!r}" for key in settings if key in _ARCHITECTURAL]
    others = [f"{key}={saved[key]!r}" for key in settings if key not in _ARCHITECTURAL]
    for recipe in stored.manifest.mixins if stored.manifest else ():
        mixin = model.named_mixins().get(recipe["name"])
        if mixin is None:
            others.append(f"the mixin {recipe['name']!r}")
        elif arguments := differing_arguments(mixin, recipe):
            mistaken.append(f"{listing(arguments)} for the mixin {recipe['name']!r}")
    if stored.manifest and stored.manifest.unrecorded:
        own = saving.manifest_of(model).unrecorded
        lost = [key for key in stored.manifest.unrecorded if key not in own and not attributes.is_transient(model, key)]
        mistaken += [f"a changed {key}" for key in lost]
    message = f"{stored.place} was saved with {listing([*mistaken, *others])}, unlike this model. Build it alike."
    if mistaken and not getattr(args, force, False):
        raise CheckpointError(f"{message} To load the weights all the same, set args.{force}.")
    if mistaken or others:
        warn(message)


def _unwrapped(model: Any) -> Any:
    """The model inside DistributedDataParallel, a DeepSpeed engine or torch.compile.

    A user's module is no such wrapper just because it has a child named `module`.
    """
    wrappers = [Wrapped, nn.DataParallel, nn.parallel.DistributedDataParallel]
    wrappers += [getattr(sys.modules[home], name) for home, name in _SLOW_WRAPPERS.items() if home in sys.modules]
    while isinstance(model, tuple(wrappers)):
        wrapper: Any = model
        compiled = dict(wrapper.named_children()).get("_orig_mod")
        model = wrapper.module if compiled is None else compiled
    return model
