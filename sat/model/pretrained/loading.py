"""The one path from a name to a model with its weights."""

import argparse
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from sat.checkpoint.folders import HF_CONFIG, SAT_CONFIG, is_adapter, open_folder
from sat.errors import CheckpointError, ConfigError, MixinError, ModelNotFoundError, listing, warn
from sat.model.core import HookedModel
from sat.model.mixin import BaseMixin
from sat.model.mixin_stack import key_prefix
from sat.model.pretrained import bases, companion_files, mixin_files, placement, settings, weights
from sat.model.pretrained.base_changes import has_task_head
from sat.model.pretrained.blueprint import ROTARY_SETTINGS, Blueprint, check_size
from sat.model.pretrained.mismatch import finish_partial_load, refuse_mismatch
from sat.model.pretrained.origin import origin_of
from sat.model.pretrained.stored import ADAPTER_NAME, Stored
from sat.model.recording import attributes
from sat.model.registry import mixin_registry, model_registry
from sat.mpu.groups import WHOLE, current_group, group_of_size, using_group
from sat.mpu.initialize import initialize_model_parallel
from sat.mpu.random import forked_rng
from sat.mpu.sharded import skipping_init
from sat.ops.rotary import RotaryEmbedding
from sat.resources import locate

_LOCATION_OPTIONS = ("home_path", "url", "sha256", "revision", "token", "cache_dir", "local_files_only")

#: The classes that are known to add nothing of any family's to the plain transformer.
_WITHOUT_ARCHITECTURE = ("BaseModel", "CachedAutoregressiveModel", "EncoderDecoderModel")


def open_stored(
    name: str | os.PathLike[str], iteration: int | str | None = None, weights: bool = True, **location: Any
) -> Stored:
    folder = locate(name, weights=weights, tag=None if iteration is None else str(iteration), **location)
    return Stored(open_folder(folder, iteration), weights)


def from_pretrained(
    cls: type[HookedModel] | None,
    name: str | os.PathLike[str],
    args: Any = None,
    *,
    prefix: str = "",
    build_only: bool = False,
    overwrite_args: Mapping[str, Any] | None = None,
    specific_iteration: int | str | None = None,
    use_node_group: bool = True,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    strict: bool | None = None,
    mixins: Mapping[str, BaseMixin | None] | None = None,
    _into: str = "",
    _renews_head: bool = False,
    _new: tuple[str, ...] | None = None,
    _elsewhere: tuple[str, ...] = (),
    **kwargs: Any,
) -> tuple[Any, argparse.Namespace]:
    """See `AutoModel.from_pretrained`. `use_node_group` has no effect: every rank reads its own slices.

    A caller that itself reports the origin passes `_new`: the starts of the keys that the checkpoint may lack.
    One that reads some tensors itself names them in `_elsewhere`.
    """
    location = {key: kwargs.pop(key) for key in _LOCATION_OPTIONS if key in kwargs}
    if "torch_dtype" in kwargs:
        raise ConfigError("from_pretrained has no option 'torch_dtype'. Use dtype.")
    stored, adapter = open_with_adapter(name, specific_iteration, not build_only, location)
    mixins = _checked_mixins(mixins)
    if adapter is not None and adapter != stored.adapter:  # it may need a head that its base lacks, and bring that
        overwrite_args = mixin_files.base_settings(adapter, cls or stored.model_class()) | dict(overwrite_args or {})
        _new = _new or ()
    if adapter is not None and mixins.get(ADAPTER_NAME, adapter) is None:
        del mixins[ADAPTER_NAME]
        adapter = None
    changes = dict(overwrite_args or {}), mixins
    recipe = Blueprint(cls or stored.model_class(), stored, args, kwargs, *changes, prefix, _into, _renews_head)
    asked = argparse.Namespace(**recipe.values)
    device = placement.device_from_args(asked) if device is None else placement.as_device(device)
    if device is not None and device.type == "meta" and not build_only:
        raise ConfigError("The meta device cannot hold weights. Pass build_only=True, or a real device.")
    dtype = dtype or kwargs.get("params_dtype") or placement.dtype_from_args(asked) or torch.float32
    dtype = None if dtype == "auto" else placement.as_dtype(dtype)
    companions = companion_files.load(stored, adapter)
    size = recipe.values["model_parallel_size"]
    if size not in (1, current_group().size):
        initialize_model_parallel(size)
    with forked_rng(recipe.build_device), using_group(group_of_size(size)):
        model, args = recipe.build() if build_only else _load(recipe, dtype, device, strict, _new, _elsewhere)
    if not recipe.is_partial:
        _check_family(model, stored)
    if build_only:
        model.to(device=device, dtype=dtype)
    model.provenance.companions = companions
    if model.tokenizer is None:
        model.tokenizer = companions.tokenizer
    if model.image_processor is None:
        model.image_processor = companions.image_processor
    if adapter is not None and not build_only:
        _load_adapter(model, adapter)
    if not build_only and getattr(args, "mode", "inference") == "inference":
        model.eval()
    return model, args


def open_with_adapter(
    name: str | os.PathLike[str], iteration: int | str | None, weights: bool, location: Mapping[str, Any]
) -> tuple[Stored, Path | None]:
    """The checkpoint, and the folder of an adapter to put on it. An adapter's own folder leads to its base."""
    folder = locate(name, weights=weights, tag=None if iteration is None else str(iteration), **location)
    has_model = any((folder / config).is_file() for config in (SAT_CONFIG, HF_CONFIG))
    base = mixin_files.base_of(folder) if is_adapter(folder) and not has_model else None
    if base is None:
        stored = Stored(open_folder(folder, iteration), weights)
        return stored, stored.adapter
    shared = {key: location[key] for key in ("home_path", "token", "cache_dir", "local_files_only") if key in location}
    try:
        return open_stored(base.name, base.iteration, weights, revision=base.revision, **shared), folder
    except ModelNotFoundError as error:
        raise ModelNotFoundError(
            f"{folder} holds an adapter, whose base {base} is not there. Load the base from where it is now, "
            f"and call load_mixin(name, folder) on that. {error}"
        ) from None


def _load_adapter(model: Any, folder: Path) -> None:
    """Put the folder's mixin on the model. An adapter then trains alone, with a head, as in the run that made it."""
    before = set(model.named_mixins())
    model.load_mixin(ADAPTER_NAME, folder)
    if model.get_mixin(ADAPTER_NAME).is_adapter:
        head = [model.head_prefix.rstrip(".")] if has_task_head(model) else []
        model.train_only(*(model.named_mixins().keys() - before), ADAPTER_NAME, *head)


def _checked_mixins(mixins: Any) -> dict[str, BaseMixin | None]:
    given = mixins or {}
    if not isinstance(given, Mapping) or not all(m is None or isinstance(m, BaseMixin) for m in given.values()):
        raise ConfigError(
            f"mixins is {mixins!r}, but should map the names of a checkpoint's mixins to objects that take their "
            "place, or to None to leave them out: mixins={'lora': None}."
        )
    return dict(given)


def _load(
    blueprint: Blueprint,
    dtype: torch.dtype | None,
    device: torch.device | None,
    strict: bool | None,
    new: tuple[str, ...] | None,
    elsewhere: tuple[str, ...],
) -> tuple[Any, argparse.Namespace]:
    stored = blueprint.stored
    check_size(blueprint)
    for skip in (True, False):
        with skipping_init(skip):
            model, args = _build(blueprint)
        if stored.manifest and not blueprint.is_partial:
            weights.restore_ties(model, stored)
        head = (blueprint.cls.head_prefix,) if blueprint.has_new_head else ()
        # A classifier's rows stood for other classes.
        unread = tuple(prefix + name for prefix in head for name in ("classifier.", "distillation_classifier."))
        match = _match(model, blueprint, unread)
        model.provenance.origin = origin_of(model, match, blueprint.prefix)
        left_out = tuple(key_prefix(name) for name, mixin in blueprint.mixins.items() if mixin is None)
        match.unexpected = [name for name in match.unexpected if not name.startswith((*left_out, *head, *elsewhere))]
        if blueprint.into and (own_head := stored.model_class().head_prefix):
            match.unexpected = [name for name in match.unexpected if not name.startswith(own_head)]
        lacking = [name for name in match.missing if strict or not name.startswith((*head, *(new or ())))]
        try:
            refuse_mismatch(model, dataclasses.replace(match, missing=lacking), args, strict)
        except CheckpointError:
            if lacking and match.unexpected:
                _refuse_renamed(blueprint, lacking)
            raise
        # What the checkpoint lacks needs a real initialisation, so the model is built again with one.
        if not match.missing:
            break
    _settle_rotary(model, match, blueprint)
    if dtype is None and stored.manifest is not None and not match.missing:  # it ran with this mix of types
        match.copy("stored", device)
    else:
        match.copy(dtype := dtype or match.stored_dtype(), device)
    model.to(device=device, dtype=dtype)
    _widen_loras(model, match)
    if lacking or match.unexpected:
        finish_partial_load(model, match, args)
    elif match.missing and new is None:
        warn(f"The task head is new, and needs training: {listing(match.missing)}.")
    if not blueprint.is_partial:
        _restore_frozen(model, stored)
        _restore_attributes(model, blueprint, strict is False or getattr(args, "force_inference", False))
        bases.note_loaded(model, stored)
    _leave_out(model, blueprint)
    if None in blueprint.mixins.values() and not any(p.requires_grad for p in model.parameters()):
        model.requires_grad_(True)  # all that trained was left out
    return model, args


def _restore_attributes(model: HookedModel, blueprint: Blueprint, is_forced: bool) -> None:
    """Set what was changed by hand before saving. A mixin that the caller passed stays as it was passed."""
    manifest, place = blueprint.manifest, blueprint.stored.place
    given = tuple(key_prefix(name) for name in blueprint.mixins)
    values = {key: value for key, value in manifest.attributes.items() if not key.startswith(given)}
    if "tensors" in manifest.model and manifest.model.get("built_from") == settings.digest(model):
        attributes.restore_initial(model, manifest.model["tensors"], place)  # other settings may rightly give others
    attributes.restore(model, values, place, model.first_weight().device)
    lost = [
        f"{key} (then {what.removeprefix('now ')})"
        for key, what in manifest.unrecorded.items()
        if not key.startswith(given) and not attributes.is_transient(model, key)
    ]
    if lost and not is_forced:
        raise CheckpointError(
            f"{place} could not record {listing(lost)}, so it would open as another model. Load it with strict=False "
            "and set that again. If a mixin only keeps a cache there, name the attribute in its `transient`."
        )
    if lost:
        warn(f"{place} could not record {listing(lost)}. Set that again.")


def _widen_loras(model: HookedModel, match: weights.Match) -> None:
    """Keep LoRA's matrices in fp32 on a half-precision model, so that a merge rounds once."""
    sources = {id(target): source for target, source in match.pairs}
    for mixin in model.named_mixins().values():
        if isinstance(mixin, mixin_registry.get("LoraMixin", "sat")):
            for layer in mixin.layers().values():
                layer.widen()
                for parameter in layer.own_parameters():
                    if id(parameter) in sources:
                        sources[id(parameter)].copy_to(parameter.detach())


def _restore_frozen(model: HookedModel, stored: Stored) -> None:
    """Freeze what was frozen when the checkpoint was saved. A parameter that it lacks is new, and trains."""
    frozen, saved = stored.frozen, {*stored.shards[0], *stored.ties}
    for name, parameter in model.named_parameters() if frozen else ():
        if name in saved and parameter.is_floating_point():
            parameter.requires_grad_(name not in frozen)


def _refuse_renamed(blueprint: Blueprint, lacking: list[str]) -> None:
    """Without `renames_weights`, a mixin that is left out is never built, so what it wrapped has other names."""
    if names := [name for name, mixin in blueprint.mixins.items() if mixin is None and name not in blueprint.leaving]:
        raise CheckpointError(
            f"Without {listing(map(repr, names))}, {blueprint.stored.place} has nothing for {listing(lacking, 3)}. "
            "A mixin that wraps modules renames their weights: set renames_weights = True on its class, "
            "or load with it, and then call del_mixin."
        ) from None


def _leave_out(model: HookedModel, blueprint: Blueprint) -> None:
    for name in reversed(blueprint.leaving):
        try:
            model.del_mixin(name)
        except MixinError as error:
            raise MixinError(
                f"{name!r} cannot be left out of {blueprint.stored.place} alone. {error} "
                "To do that, leave it out too: None in mixins=, or --without."
            ) from None


def _build(blueprint: Blueprint) -> tuple[HookedModel, argparse.Namespace]:
    """Unset weights take addresses but no memory. If even those run out, a wrong size is the likely cause."""
    try:
        return blueprint.build(with_weights=True)
    except RuntimeError as error:
        if "allocate" in str(error):
            with torch.device("meta"), skipping_init():
                _match(blueprint.build()[0], blueprint, ())
        raise


def _match(model: HookedModel, blueprint: Blueprint, unread: tuple[str, ...]) -> weights.Match:
    try:
        group = model.transformer.parallel_group
        return weights.match(model, group, blueprint.stored, blueprint.prefix, unread, blueprint.into)
    except CheckpointError as error:
        if "image_size" not in blueprint.asked or "position_embeddings" not in str(error):
            raise
        raise CheckpointError(
            f"{error} Leave image_size out: the model takes images of any size, and "
            "the reinit(property=...) of its mixin 'pos_embedding' resizes the table for training."
        ) from None


def _check_family(model: HookedModel, stored: Stored) -> None:
    """Another family's weights can fit, and then nothing shows that its mixins without weights are absent."""
    if (stored.manifest is None and stored.hugging_face is None) or not stored.class_is_known:
        return
    family, cls = stored.model_class(), type(model)
    if _own_model_type(family) is None or family.hugging_face is cls.hugging_face:
        return
    try:
        with using_group(WHOLE), skipping_init(), forked_rng(torch.device("cpu")), torch.device("meta"):
            own = family(family.config_class.from_args(argparse.Namespace(**stored.settings), model_parallel_size=1))
    except (TypeError, AttributeError, RuntimeError):  # its constructor needs more than the settings, or reads values
        return
    present, deleted = model.named_mixins().values(), stored.manifest.removed_mixins if stored.manifest else ()
    lost = [
        repr(name)
        for name, mixin in own.named_mixins().items()
        if not (mixin.state_dict() or name in deleted or hasattr(mixin, "head_forward"))
        and not any(isinstance(other, type(mixin)) for other in present)
    ]
    if not lost:
        return
    message = (
        f"{stored.place} holds a {family.__name__}, and {cls.__name__} lacks what its mixins {listing(lost)} do. "
        f"For that model's results, use AutoModel or {family.__name__}."
    )
    is_another_family = _own_model_type(cls) not in (None, _own_model_type(family))
    if is_another_family or any(cls is model_registry.get(name, "sat") for name in _WITHOUT_ARCHITECTURE):
        raise CheckpointError(message)
    warn(message)  # any other class may do the same in its own way


def _own_model_type(cls: type) -> str | None:
    """A family is a class that declares a Hugging Face format itself."""
    declared = vars(cls).get("hugging_face")
    return declared.model_type if declared else None


def _settle_rotary(model: HookedModel, match: weights.Match, blueprint: Blueprint) -> None:
    """Rotary frequencies are both stored and implied by the settings, and the two may disagree."""
    table, mixin = getattr(model.transformer, "position_embeddings", None), dict(model.mixins.items()).get("rotary")
    builtin = [module for module in (table, getattr(mixin, "rotary_emb", None)) if type(module) is RotaryEmbedding]
    configured = [model.config.to_dict().get(key) for key in ROTARY_SETTINGS]
    was_edited = blueprint.manifest.model.get("rotary", configured) != configured
    for computed, stored in [pair for pair in match.pairs if any(pair[0] is module.inv_freq for module in builtin)]:
        if was_edited or any(key in blueprint.asked for key in ROTARY_SETTINGS):
            match.pairs = [pair for pair in match.pairs if pair[0] is not computed]
        elif "rotary_base" in blueprint.stored.settings and not torch.allclose(
            stored.read().float(), computed.cpu(), 1e-2, 1e-7
        ):
            warn(
                f"{blueprint.stored.place} stores rotary frequencies that differ from its rotary_base or "
                "rotary_scaling, and they are used. To use the settings, pass them in overwrite_args."
            )
