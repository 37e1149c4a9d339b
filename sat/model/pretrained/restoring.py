"""Builds a checkpoint's model and restores its state: the weights, what was frozen, and attributes changed by hand."""

import argparse
import dataclasses
from typing import Any, Literal

import torch

from sat.errors import CheckpointError, MixinError, listing, warn
from sat.model import settings
from sat.model.core import HookedModel
from sat.model.mixin_stack import key_prefix
from sat.model.pretrained import lineage, weights
from sat.model.pretrained.deferred import DeferredWeights
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.pretrained.recipes import ROTARY_SETTINGS, ModelBuilder, check_size
from sat.model.pretrained.weights import finish_partial_load, origin_of, refuse_mismatch
from sat.model.recording import attributes
from sat.model.registry import mixin_registry
from sat.mpu.sharded import skipping_init
from sat.ops.rotary import RotaryEmbedding


def build_and_load(
    builder: ModelBuilder,
    dtype: torch.dtype | None,
    device: torch.device | None,
    strict: bool | None,
    new: tuple[str, ...] | None,
    keeps_each_dtype: bool = False,
    deferred: DeferredWeights | None = None,
) -> tuple[Any, argparse.Namespace]:
    """Build the model and restore its weights, frozen flags and attributes. A `dtype` of None keeps the stored one.

    That is the dtype of most weights, unless sat saved the model with several, or the caller `keeps_each_dtype`.
    With `deferred`, the matrices are not read yet, and are left in its charge.
    """
    stored = builder.stored
    check_size(builder)
    # Skipping initialisation is much faster. Only if the checkpoint lacks weights is the model built again with it.
    for skips_init in (True, False):
        with skipping_init(skips_init):
            model, args = _build(builder)
        if stored.manifest and not builder.is_partial:
            weights.restore_ties(model, stored)
        match, lacking = _checked_match(model, builder, args, strict, new or ())
        if not match.missing:
            break

    _reconcile_rotary(model, match, builder)
    read_as: torch.dtype | Literal["stored"] = "stored"
    if not (keeps_each_dtype or (dtype is None and stored.manifest is not None and not match.missing)):
        dtype = read_as = dtype or match.stored_dtype()
    rest = dataclasses.replace(match)
    matrices = rest.leave_matrices(read_as, device) if deferred else []
    rest.copy(read_as, device)
    model.to(device=device, dtype=dtype)
    if deferred:
        deferred.add(matrices)
    _widen_loras(model, match)
    if lacking or match.unexpected:
        finish_partial_load(model, match, args)
    elif match.missing and new is None:
        warn(f"The task head is new, and needs training: {listing(match.missing)}.")

    if not builder.is_partial:
        restore_frozen(model, stored)
        _restore_attributes(model, builder, strict is False or getattr(args, "force_inference", False))
        lineage.note_loaded(model, stored)
    _delete_left_out(model, builder)
    is_partly_frozen_run = stored.manifest is not None and stored.manifest.frozen_files
    if dtype is None and is_partly_frozen_run and not keeps_each_dtype:
        make_usable_without_autocast(model)
    if None in builder.mixins.values() and not any(p.requires_grad for p in model.parameters()):
        model.requires_grad_(True)  # the only mixin that trained was left out
    return model, args


def make_usable_without_autocast(model: HookedModel) -> None:
    """Cast a trained model to fp32 if it mixes dtypes in a way that runs only under autocast.

    LoRA's matrices and the heads can be in fp32 beside a half-precision base, but other layers cannot.
    """
    heads = tuple(mixin_registry.get(name, "sat") for name in ("MLPHeadMixin", "ScoreHeadMixin", "ValueHeadMixin"))
    exempt: set[int] = set()
    for mixin in model.named_mixins().values():
        if isinstance(mixin, mixin_registry.get("LoraMixin", "sat")):
            exempt.update(map(id, mixin.own_parameters()))
        elif isinstance(mixin, heads):
            exempt.update(map(id, mixin.parameters()))
    if len({p.dtype for p in model.parameters() if id(p) not in exempt and p.is_floating_point()}) > 1:
        model.float()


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
    ignored += new_head
    if builder.into and (stored_head := builder.stored.model_class().head_prefix):
        ignored.append(stored_head)
    match.unexpected = [name for name in match.unexpected if not name.startswith(tuple(ignored))]
    if new_head and not model.predicts_tokens:  # it has replaced the language head
        match.unexpected = [name for name in match.unexpected if ".lm_head." not in name]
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
    mixins = [mixin for name, mixin in model.mixins.items() if name == "rotary" or getattr(mixin, "is_backbone", False)]
    candidates = [table, *(module for mixin in mixins for module in mixin.children())]
    modules = [module for module in candidates if type(module) is RotaryEmbedding]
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
            mixin.token_rows.to(torch.promote_types(model.first_weight().dtype, torch.float32))
            for parameter in mixin.own_parameters():
                if id(parameter) in sources:
                    sources[id(parameter)].copy_to(parameter.detach())


def restore_frozen(model: HookedModel, stored: StoredCheckpoint) -> None:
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
