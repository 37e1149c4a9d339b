"""Implements `from_pretrained`: finds a checkpoint, builds its model and mixins, and loads the weights."""

import argparse
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from sat.checkpoint.folders import HF_CONFIG, SAT_CONFIG, is_adapter, open_folder
from sat.errors import CheckpointError, ConfigError, MixinError, ModelNotFoundError, listing, warn
from sat.model import settings
from sat.model.core import HookedModel
from sat.model.mixin import BaseMixin
from sat.model.mixin_stack import key_prefix
from sat.model.pretrained import adapters, companion_files, lineage, weights
from sat.model.pretrained.base_diff import has_task_head
from sat.model.pretrained.reader import ADAPTER_NAME, StoredCheckpoint, open_checkpoint
from sat.model.pretrained.recipes import ROTARY_SETTINGS, ModelBuilder, check_size, without_weights
from sat.model.pretrained.weights import finish_partial_load, origin_of, refuse_mismatch
from sat.model.provenance import Companions
from sat.model.recording import attributes
from sat.model.registry import mixin_registry, model_registry
from sat.mpu.groups import SINGLE_RANK, current_group, group_of_size, initialize_model_parallel, using_group
from sat.mpu.random import forked_rng
from sat.mpu.sharded import skipping_init
from sat.ops.rotary import RotaryEmbedding
from sat.resources import locate

_LOCATION_OPTIONS = ("home_path", "url", "sha256", "revision", "token", "cache_dir", "local_files_only")

#: The built-in classes that belong to no family, and so certainly lack every family's mixins.
_WITHOUT_ARCHITECTURE = ("BaseModel", "CachedAutoregressiveModel", "EncoderDecoderModel")


class AutoModel:
    """Loads a checkpoint as whichever model class it names."""

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        args: Any = None,
        *,
        home_path: str | os.PathLike[str] | None = None,
        url: str | None = None,
        prefix: str = "",
        build_only: bool = False,
        use_node_group: bool = True,
        overwrite_args: Mapping[str, Any] | None = None,
        specific_iteration: int | str | None = None,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | int | None = None,
        strict: bool | None = None,
        mixins: Mapping[str, BaseMixin | None] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, argparse.Namespace]:
        """Load a model with its mixins and tokenizer, and return it in eval mode, together with its settings.

        Args:
            name: a folder, a name in SAT_HOME or `MODEL_URLS`, or a Hugging Face repository.
            args: default settings. The checkpoint beats them, `kwargs` beat that, and `overwrite_args` beats all.
            home_path: the folder of downloaded models, in place of SAT_HOME.
            url: a zip archive to download as `name`.
            prefix: load only the weights whose names start with this, and cut it off.
            build_only: build the model with newly initialised weights, and load none.
            use_node_group: accepted for SwissArmyTransformer's scripts, and ignored. Every rank reads its own shards.
            overwrite_args: settings to change. Under a launcher, `model_parallel_size` splits the model.
            specific_iteration: the save to load, in place of the one that the file `latest` names.
            dtype: fp32 unless given; "auto" keeps the stored type.
            device: the CPU unless given; "auto" takes this process's accelerator if it has one.
            strict: False turns missing and extra weights from an error into a warning.
            mixins: objects to use for these recorded mixins, or None to leave one out.
            kwargs: `sha256`, `revision`, `token`, `cache_dir` and `local_files_only` say where to look. The rest go to
                the model's constructor.
        """
        return from_pretrained(
            None,
            name,
            args,
            home_path=home_path,
            url=url,
            prefix=prefix,
            build_only=build_only,
            use_node_group=use_node_group,
            overwrite_args=overwrite_args,
            specific_iteration=specific_iteration,
            dtype=dtype,
            device=device,
            strict=strict,
            mixins=mixins,
            **kwargs,
        )

    from_pretrained_base = from_pretrained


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
    """Load a checkpoint as the class `cls`, or as the class that it names if `cls` is None.

    `AutoModel.from_pretrained` describes the public options. These are for sat's own training tasks, and start with an
    underscore so that they cannot clash with a constructor's keywords:

    Args:
        _into: load the checkpoint into the part of the model whose keys start with this.
        _renews_head: give the model a new task head, even if the stored one has the right size.
        _new: prefixes of the keys that the checkpoint may lack. The caller then reports the new weights itself.
        _elsewhere: prefixes of stored keys that the caller reads itself, so that they are not unexpected.
    """
    location = {key: kwargs.pop(key) for key in _LOCATION_OPTIONS if key in kwargs}
    if "torch_dtype" in kwargs:
        raise ConfigError("from_pretrained has no option 'torch_dtype'. Use dtype.")
    stored, adapter = open_with_adapter(name, specific_iteration, not build_only, location)
    mixins = _checked_mixins(mixins)
    cls = cls or stored.model_class()
    if adapter is not None and adapter != stored.adapter:  # the adapter may bring a task head that its base lacks
        overwrite_args = adapters.base_settings(adapter, cls) | dict(overwrite_args or {})
        _new = _new or ()
    # The caller asked for the base model without its adapter.
    if adapter is not None and ADAPTER_NAME in mixins and mixins[ADAPTER_NAME] is None:
        del mixins[ADAPTER_NAME]
        adapter = None

    builder = ModelBuilder(cls, stored, args, kwargs, dict(overwrite_args or {}), mixins, prefix, _into, _renews_head)
    asked = argparse.Namespace(**builder.values)
    device = settings.device_from_args(asked) if device is None else settings.as_device(device)
    if device is not None and device.type == "meta" and not build_only:
        raise ConfigError("The meta device cannot hold weights. Pass build_only=True, or a real device.")
    dtype = dtype or kwargs.get("params_dtype") or settings.dtype_from_args(asked) or torch.float32
    dtype = None if dtype == "auto" else settings.as_dtype(dtype)
    companions = companion_files.load(stored, adapter)

    size = builder.values["model_parallel_size"]
    if size not in (1, current_group().size):
        initialize_model_parallel(size)
    with forked_rng(builder.build_device), using_group(group_of_size(size)):
        if build_only:
            model, args = builder.build()
        else:
            model, args = _build_and_load(builder, dtype, device, strict, _new, _elsewhere)
    if not builder.is_partial:
        _check_family(model, stored)
    _attach_companions(model, companions)
    if build_only:
        model.to(device=device, dtype=dtype)
        return model, args
    if adapter is not None:
        _load_adapter(model, adapter)
    if getattr(args, "mode", "inference") == "inference":
        model.eval()
    return model, args


def open_with_adapter(
    name: str | os.PathLike[str], iteration: int | str | None, weights: bool, location: Mapping[str, Any]
) -> tuple[StoredCheckpoint, Path | None]:
    """Open the checkpoint that `name` stands for, and return it with the folder of an adapter to put on it, if any.

    If `name` is an adapter's own folder, the checkpoint is the base that the adapter names.
    """
    folder = locate(name, weights=weights, tag=None if iteration is None else str(iteration), **location)
    has_model = any((folder / config).is_file() for config in (SAT_CONFIG, HF_CONFIG))
    base = adapters.base_of(folder) if is_adapter(folder) and not has_model else None
    if base is None:
        stored = StoredCheckpoint(open_folder(folder, iteration), weights)
        return stored, stored.adapter
    shared = {key: location[key] for key in ("home_path", "token", "cache_dir", "local_files_only") if key in location}
    try:
        return open_checkpoint(base.name, base.iteration, weights, revision=base.revision, **shared), folder
    except ModelNotFoundError as error:
        raise ModelNotFoundError(
            f"{folder} holds an adapter, whose base {base} is not there. Load the base from where it is now, "
            f"and call load_mixin(name, folder) on that. {error}"
        ) from None


def _checked_mixins(mixins: Any) -> dict[str, BaseMixin | None]:
    """Validate the option `mixins`, and return a copy of it."""
    given = mixins or {}
    if not isinstance(given, Mapping) or not all(m is None or isinstance(m, BaseMixin) for m in given.values()):
        raise ConfigError(
            f"mixins is {mixins!r}, but should map the names of a checkpoint's mixins to objects that take their "
            "place, or to None to leave them out: mixins={'lora': None}."
        )
    return dict(given)


def _attach_companions(model: HookedModel, companions: Companions) -> None:
    """Give the model the checkpoint's tokenizer and image processor, unless its constructor has set its own."""
    model.provenance.companions = companions
    if model.tokenizer is None:
        model.tokenizer = companions.tokenizer
    if model.image_processor is None:
        model.image_processor = companions.image_processor


def _load_adapter(model: Any, folder: Path) -> None:
    """Load the mixin in `folder` into the model. If it is an adapter, freeze everything but it and the task head."""
    before = set(model.named_mixins())
    model.load_mixin(ADAPTER_NAME, folder)
    if model.get_mixin(ADAPTER_NAME).is_adapter:
        head = [model.head_prefix.rstrip(".")] if has_task_head(model) else []
        model.train_only(*(model.named_mixins().keys() - before), ADAPTER_NAME, *head)


def _build_and_load(
    builder: ModelBuilder,
    dtype: torch.dtype | None,
    device: torch.device | None,
    strict: bool | None,
    new: tuple[str, ...] | None,
    elsewhere: tuple[str, ...],
) -> tuple[Any, argparse.Namespace]:
    """Build the model and restore its weights, frozen flags and attributes. A `dtype` of None keeps the stored one."""
    stored = builder.stored
    check_size(builder)
    # Skipping initialisation is much faster. Only if the checkpoint lacks weights is the model built again with it.
    for skips_init in (True, False):
        with skipping_init(skips_init):
            model, args = _build(builder)
        if stored.manifest and not builder.is_partial:
            weights.restore_ties(model, stored)
        match, lacking = _checked_match(model, builder, args, strict, new or (), elsewhere)
        if not match.missing:
            break

    _reconcile_rotary(model, match, builder)
    if dtype is None and stored.manifest is not None and not match.missing:  # the model ran with this mix of dtypes
        match.copy("stored", device)
    else:
        dtype = dtype or match.stored_dtype()
        match.copy(dtype, device)
    model.to(device=device, dtype=dtype)
    _widen_loras(model, match)
    if lacking or match.unexpected:
        finish_partial_load(model, match, args)
    elif match.missing and new is None:
        warn(f"The task head is new, and needs training: {listing(match.missing)}.")

    if not builder.is_partial:
        _restore_frozen(model, stored)
        _restore_attributes(model, builder, strict is False or getattr(args, "force_inference", False))
        lineage.note_loaded(model, stored)
    _delete_left_out(model, builder)
    if None in builder.mixins.values() and not any(p.requires_grad for p in model.parameters()):
        model.requires_grad_(True)  # the only mixin that trained was left out
    return model, args


def _build(builder: ModelBuilder) -> tuple[HookedModel, argparse.Namespace]:
    """Build the model. If it is too large even to allocate, report the stored tensor that contradicts its size."""
    try:
        return builder.build(with_weights=True)
    except RuntimeError as error:
        if "allocate" in str(error):
            with torch.device("meta"), skipping_init():
                _match(builder.build()[0], builder, ())
        raise


def _checked_match(
    model: HookedModel,
    builder: ModelBuilder,
    args: argparse.Namespace,
    strict: bool | None,
    new: tuple[str, ...],
    elsewhere: tuple[str, ...],
) -> tuple[weights.WeightMatch, list[str]]:
    """Match the model's weights with the stored ones, and raise for a mismatch that the caller has not allowed.

    Return the match, and those of its missing keys that neither a new task head nor `new` explains.
    """
    new_head = (builder.cls.head_prefix,) if builder.has_new_head else ()
    # Even a classifier of the same shape is not loaded, since its rows stood for other classes.
    unread = tuple(prefix + name for prefix in new_head for name in ("classifier.", "distillation_classifier."))
    match = _match(model, builder, unread)
    model.provenance.origin = origin_of(model, match, builder.prefix)

    ignored = [key_prefix(name) for name, mixin in builder.mixins.items() if mixin is None]
    ignored += [*new_head, *elsewhere]
    if builder.into and (stored_head := builder.stored.model_class().head_prefix):
        ignored.append(stored_head)
    match.unexpected = [name for name in match.unexpected if not name.startswith(tuple(ignored))]
    lacking = [name for name in match.missing if strict or not name.startswith((*new_head, *new))]
    try:
        refuse_mismatch(model, dataclasses.replace(match, missing=lacking), args, strict)
    except CheckpointError:
        if lacking and match.unexpected:
            _refuse_renamed(builder, lacking)
        raise
    return match, lacking


def _match(model: HookedModel, builder: ModelBuilder, unread: tuple[str, ...]) -> weights.WeightMatch:
    """Match the model's weights with the stored ones, with a hint if the caller changed `image_size`."""
    try:
        group = model.transformer.parallel_group
        return weights.match(model, group, builder.stored, builder.prefix, unread, builder.into)
    except CheckpointError as error:
        if "image_size" not in builder.asked or "position_embeddings" not in str(error):
            raise
        raise CheckpointError(
            f"{error} Leave image_size out: the model takes images of any size, and "
            "the reinit(property=...) of its mixin 'pos_embedding' resizes the table for training."
        ) from None


def _refuse_renamed(builder: ModelBuilder, lacking: list[str]) -> None:
    """Explain missing weights if the likely cause is a left-out mixin that had wrapped modules, and so renamed them."""
    left_out = [name for name, mixin in builder.mixins.items() if mixin is None]
    if names := [name for name in left_out if name not in builder.deleted_after_loading]:
        raise CheckpointError(
            f"Without {listing(map(repr, names))}, {builder.stored.place} has nothing for {listing(lacking, 3)}. "
            "A mixin that wraps modules renames their weights: set renames_weights = True on its class, "
            "or load with it, and then call del_mixin."
        ) from None


def _reconcile_rotary(model: HookedModel, match: weights.WeightMatch, builder: ModelBuilder) -> None:
    """Choose between the stored rotary frequencies and those that the model computed from its settings.

    The computed ones win if the user changed the settings, in the call or in the config file. Otherwise the stored ones
    do, with a warning if they differ.
    """
    table = getattr(model.transformer, "position_embeddings", None)
    mixin = dict(model.mixins.items()).get("rotary")
    modules = [module for module in (table, getattr(mixin, "rotary_emb", None)) if type(module) is RotaryEmbedding]
    frequencies = {id(module.inv_freq) for module in modules}
    configured = [model.config.to_dict().get(key) for key in ROTARY_SETTINGS]
    was_edited = builder.manifest.model.get("rotary", configured) != configured
    if was_edited or any(key in builder.asked for key in ROTARY_SETTINGS):
        match.pairs = [(target, source) for target, source in match.pairs if id(target) not in frequencies]
    elif "rotary_base" in builder.stored.settings:
        for target, source in match.pairs:
            if id(target) in frequencies and not torch.allclose(source.read().float(), target.cpu(), 1e-2, 1e-7):
                warn(
                    f"{builder.stored.place} stores rotary frequencies that differ from its rotary_base or "
                    "rotary_scaling, and they are used. To use the settings, pass them in overwrite_args."
                )


def _widen_loras(model: HookedModel, match: weights.WeightMatch) -> None:
    """Read LoRA's matrices again in fp32 after the model was cast to half precision, so that a merge rounds once."""
    sources = {id(target): source for target, source in match.pairs}
    for mixin in model.named_mixins().values():
        if isinstance(mixin, mixin_registry.get("LoraMixin", "sat")):
            for layer in mixin.layers().values():
                layer.widen()
                for parameter in layer.own_parameters():
                    if id(parameter) in sources:
                        sources[id(parameter)].copy_to(parameter.detach())


def _restore_frozen(model: HookedModel, stored: StoredCheckpoint) -> None:
    """Freeze the parameters that were frozen when the checkpoint was saved. Those that it lacks are left as built."""
    if not stored.frozen:
        return
    saved = {*stored.shards[0], *stored.ties}
    for name, parameter in model.named_parameters():
        if name in saved and parameter.is_floating_point():
            parameter.requires_grad_(name not in stored.frozen)


def _restore_attributes(model: HookedModel, builder: ModelBuilder, is_forced: bool) -> None:
    """Restore the attributes that were changed by hand before saving, except in the mixins that the caller passed.

    A change that the checkpoint could not record is an error, or a warning if `is_forced`.
    """
    manifest, place = builder.manifest, builder.stored.place
    given = tuple(key_prefix(name) for name in builder.mixins)
    values = {key: value for key, value in manifest.attributes.items() if not key.startswith(given)}
    # Under other settings, the constructor may rightly compute other tensors.
    if "tensors" in manifest.model and manifest.model.get("built_from") == settings.digest(model):
        attributes.restore_initial(model, manifest.model["tensors"], place)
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


def _delete_left_out(model: HookedModel, builder: ModelBuilder) -> None:
    """Delete the mixins that the caller left out, but that were needed to load the weights that they rename."""
    for name in reversed(builder.deleted_after_loading):
        try:
            model.del_mixin(name)
        except MixinError as error:
            raise MixinError(
                f"{name!r} cannot be left out of {builder.stored.place} alone. {error} "
                "To do that, leave it out too: None in mixins=, or --without."
            ) from None


def _check_family(model: HookedModel, stored: StoredCheckpoint) -> None:
    """Report a checkpoint that was loaded as a class which lacks the weightless mixins of the checkpoint's family.

    The weights can fit perfectly, and then nothing else shows that, say, a sliding window is missing.
    """
    if (stored.manifest is None and stored.hugging_face is None) or not stored.class_is_known:
        return
    family, cls = stored.model_class(), type(model)
    if _declared_model_type(family) is None or family.hugging_face is cls.hugging_face:
        return
    try:
        config = family.config_class.from_args(argparse.Namespace(**stored.settings), model_parallel_size=1)
        with using_group(SINGLE_RANK):
            reference = without_weights(lambda: family(config))
    except (TypeError, AttributeError, RuntimeError):  # its constructor needs more than the settings
        return
    present, deleted = model.named_mixins().values(), stored.manifest.removed_mixins if stored.manifest else ()
    lost = [
        repr(name)
        for name, mixin in reference.named_mixins().items()
        if not (mixin.state_dict() or name in deleted or hasattr(mixin, "head_forward"))
        and not any(isinstance(other, type(mixin)) for other in present)
    ]
    if not lost:
        return
    message = (
        f"{stored.place} holds a {family.__name__}, and {cls.__name__} lacks what its mixins {listing(lost)} do. "
        f"For that model's results, use AutoModel or {family.__name__}."
    )
    is_another_family = _declared_model_type(cls) not in (None, _declared_model_type(family))
    if is_another_family or any(cls is model_registry.get(name, "sat") for name in _WITHOUT_ARCHITECTURE):
        raise CheckpointError(message)
    warn(message)  # only warn, because a user's class may implement the architecture in another way


def _declared_model_type(cls: type) -> str | None:
    """Return the Hugging Face `model_type` that the class declares itself, which makes it a family, or None."""
    declared = vars(cls).get("hugging_face")
    return declared.model_type if declared else None
