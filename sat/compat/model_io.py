"""SwissArmyTransformer's `save_checkpoint` and `load_checkpoint`, for a model that is already built."""

import os
from pathlib import Path
from typing import Any

import torch

from sat.checkpoint import overwriting
from sat.checkpoint.folders import open_folder
from sat.compat.plain_module import as_model
from sat.compat.wrapped import unwrap
from sat.errors import CheckpointError, ConfigError, DestinationExistsError, ModelNotFoundError, listing, warn
from sat.files import atomic_write, user_path
from sat.model.base_model import BaseModel
from sat.model.pretrained import lineage, saving, weights
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.pretrained.recipes import differing_arguments
from sat.model.recording import attributes
from sat.mpu.groups import current_group, global_rank, world_group

#: Settings that nobody changes on purpose once the weights are trained.
_FIXED_SETTINGS = ("num_attention_heads", "layernorm_order")
#: Settings that change the results but no tensor's shape, so that loading the weights would not reveal a difference.
_SHAPELESS_SETTINGS = (*_FIXED_SETTINGS, "layernorm_epsilon", "hidden_act", "sliding_window", "rotary_interleaved")


def save_checkpoint(iteration: int, model: Any, optimizer: Any, lr_scheduler: Any, args: Any) -> None:
    """Write the weights to `<args.save>/<iteration>` and point `latest` there. Every rank must call this.

    The state of an optimizer and a scheduler goes to `optimizer_rank_NN.pt` beside the weights.
    """
    if not getattr(args, "save", None):
        raise ConfigError("args.save is not set. Set it to the folder for checkpoints.")
    if type(iteration) is not int or iteration < 0:
        raise ConfigError(f"The iteration must be a whole number, but it is {iteration!r}.")
    folder = user_path(args.save)
    model = as_model(unwrap(model), "save_checkpoint")
    state = _optimizer_state(optimizer, lr_scheduler)
    world_group().together(
        lambda: saving.save(
            model, folder, "pt", True, str(iteration), {"iteration": iteration}, _only_this_iteration, None
        )
    )
    ranks = model.transformer.parallel_group.size
    world_group().together(lambda: _write_optimizer_state(state, optimizer, folder / str(iteration), ranks))


def load_checkpoint(
    model: Any,
    args: Any,
    load_path: str | os.PathLike[str] | None = None,
    prefix: str = "",
    specific_iteration: int | str | None = None,
) -> int:
    """Copy the weights of the checkpoint at `load_path`, or else at `args.load`, into `model`.

    Returns the checkpoint's iteration, or 0 if `args.mode` is "finetune". With a `prefix`, only the weights whose names
    start with it are read. `specific_iteration` chooses another iteration than the one that `latest` names.
    """
    path = load_path or getattr(args, "load", None)
    if not path:
        raise ConfigError("There is nothing to load. Pass load_path, or set args.load.")
    if not user_path(path).is_dir():
        raise ModelNotFoundError(f"{path} is not a folder. Pass the folder that holds `latest` or config.json.")
    model, mode = unwrap(model), getattr(args, "mode", "inference")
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
    """Let a save replace only the config, `latest` and this iteration's shards, and never a Hugging Face model."""
    hf_weights = overwriting.hugging_face_weights(folder)
    if hf_weights:
        raise DestinationExistsError(
            f"{folder} holds a Hugging Face model ({listing(hf_weights, 3)}). Set args.save to another folder."
        )
    return overwriting.prepare_overwrite(folder, stage)


def _restore_attributes(model: BaseModel, stored: StoredCheckpoint) -> None:
    """Set the attributes that the checkpoint recorded on the model and on those of its mixins that it has."""
    if stored.manifest is None:
        return
    mixins = model.named_mixins()
    for recipe in stored.manifest.mixins:
        if recipe["name"] in mixins:
            attributes.restore_recipe(mixins[recipe["name"]], recipe, stored.place)
    attributes.restore(model, stored.manifest.attributes, stored.place, model.first_weight().device)


def _check_differences(model: BaseModel, stored: StoredCheckpoint, force: str, args: Any) -> None:
    """Raise or warn if the checkpoint was saved with other settings or mixins, even though its weights fit `model`.

    `force` names the flag in `args` that turns the error into a warning.
    """
    errors: list[str] = []
    warnings: list[str] = []
    for key in _SHAPELESS_SETTINGS:
        saved, current = stored.settings.get(key), vars(model.config).get(key)
        if saved is not None and current is not None and saved != current:
            found = errors if key in _FIXED_SETTINGS else warnings
            found.append(f"{key}={saved!r}")
    saved_mixins = stored.manifest.mixins if stored.manifest else []
    for recipe in saved_mixins:
        mixin = model.named_mixins().get(recipe["name"])
        if mixin is None:
            warnings.append(f"the mixin {recipe['name']!r}")
        elif arguments := differing_arguments(mixin, recipe):
            errors.append(f"{listing(arguments)} for the mixin {recipe['name']!r}")
    if stored.manifest and stored.manifest.unrecorded:
        own = saving.manifest_of(model).unrecorded
        lost = [key for key in stored.manifest.unrecorded if key not in own and not attributes.is_transient(model, key)]
        errors += [f"a changed {key}" for key in lost]
    message = f"{stored.place} was saved with {listing([*errors, *warnings])}, unlike this model. Build it alike."
    if errors and not getattr(args, force, False):
        raise CheckpointError(f"{message} To load the weights all the same, set args.{force}.")
    if errors or warnings:
        warn(message)


def _optimizer_state(optimizer: Any, lr_scheduler: Any) -> dict[str, Any]:
    """Return the state dicts of the optimizer and the scheduler, leaving out either if it is None."""
    state = {}
    for name, holder in {"optimizer": optimizer, "lr_scheduler": lr_scheduler}.items():
        if holder is None:
            continue
        if not hasattr(holder, "state_dict"):
            raise ConfigError(f"The {name} has no state_dict(), so it cannot be saved. Pass None in its place.")
        state[name] = holder.state_dict()
    return state


def _write_optimizer_state(state: dict[str, Any], optimizer: Any, folder: Path, model_parallel_size: int) -> None:
    """Write this rank's `optimizer_rank_NN.pt` into `folder`.

    torch's own optimizers are the same in every data-parallel replica, so only the first replica writes them. Any
    other kind may be sharded, so every rank writes it.
    """
    is_replicated = optimizer is None or type(optimizer) is getattr(torch.optim, type(optimizer).__name__, None)
    if not state or (is_replicated and global_rank() >= model_parallel_size):
        return
    with atomic_write(folder / f"optimizer_rank_{global_rank():02d}.pt") as file:
        torch.save(state, file)
