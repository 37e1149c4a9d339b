"""Implements `from_pretrained`: reads its options, finds the checkpoint, and adds its tokenizer and adapter."""

import argparse
import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from sat.checkpoint.folders import chosen_iteration, is_adapter_alone, open_folder
from sat.errors import CheckpointError, ConfigError, ModelNotFoundError, listing, warn
from sat.model import settings
from sat.model.core import HookedModel
from sat.model.mixin import BaseMixin
from sat.model.pretrained import adapters, companion_files
from sat.model.pretrained.base_diff import has_task_head
from sat.model.pretrained.deferred import DeferredWeights
from sat.model.pretrained.reader import ADAPTER_NAME, StoredCheckpoint, open_checkpoint
from sat.model.pretrained.recipes import ModelBuilder, without_weights
from sat.model.pretrained.restoring import build_and_load
from sat.model.provenance import Companions
from sat.model.registry import mixin_registry, model_registry
from sat.mpu.groups import SINGLE_RANK, current_group, group_of_size, initialize_model_parallel, using_group
from sat.mpu.random import forked_rng
from sat.resources import locate

_LOCATION_OPTIONS = ("home_path", "url", "sha256", "revision", "token", "cache_dir", "local_files_only")

#: A `dtype` for training, which runs under autocast: each loaded weight keeps its own, and new ones are in fp32.
AS_STORED = "stored"

#: The name of the mixin that the option `quantize` adds.
QUANTIZE_NAME = "quantize"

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
        quantize: int | BaseMixin | None = None,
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
            quantize: 8 or 4 bits, or a `QuantizeMixin`. The result is that of adding it afterwards as "quantize", but
                the floats are never held in memory.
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
            quantize=quantize,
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
    quantize: int | BaseMixin | None = None,
    strict: bool | None = None,
    mixins: Mapping[str, BaseMixin | None] | None = None,
    _into: str = "",
    _renews_head: bool = False,
    _new: tuple[str, ...] | None = None,
    **kwargs: Any,
) -> tuple[Any, argparse.Namespace]:
    """Load a checkpoint as the class `cls`, or as the class that it names if `cls` is None.

    `AutoModel.from_pretrained` describes the public options. These are for sat's own training tasks, and start with an
    underscore so that they cannot clash with a constructor's keywords:

    Args:
        _into: load the checkpoint into the part of the model whose keys start with this.
        _renews_head: give the model a new task head, even if the stored one has the right size.
        _new: prefixes of the keys that the checkpoint may lack. The caller then reports the new weights itself.
    """
    location = {key: kwargs.pop(key) for key in _LOCATION_OPTIONS if key in kwargs}
    if "torch_dtype" in kwargs:
        raise ConfigError("from_pretrained has no option 'torch_dtype'. Use dtype.")
    quantizer = _checked_quantizer(quantize)
    stored, adapter = open_with_adapter(name, specific_iteration, not build_only, location)
    mixins = _checked_mixins(mixins)
    stored.wanted_class = cls
    cls = cls.class_for(stored.settings) if cls else stored.model_class()
    if adapter is not None and adapter != stored.adapter:  # the adapter may bring a task head that its base lacks
        overwrite_args = adapters.base_settings(adapter, cls) | dict(overwrite_args or {})
        _new = _new or ()
    adapter_name = ADAPTER_NAME if adapter is None else adapters.name_on_base(adapter, stored)
    # The caller asked for the base model without its adapter.
    if adapter is not None and adapter_name in mixins and mixins[adapter_name] is None:
        del mixins[adapter_name]
        adapter = None

    builder = ModelBuilder(cls, stored, args, kwargs, dict(overwrite_args or {}), mixins, prefix, _into, _renews_head)
    asked = argparse.Namespace(**builder.values)
    device = settings.device_from_args(asked) if device is None else settings.as_device(device)
    if device is not None and device.type == "meta" and not build_only:
        raise ConfigError("The meta device cannot hold weights. Pass build_only=True, or a real device.")
    dtype = dtype or kwargs.get("params_dtype") or settings.dtype_from_args(asked) or torch.float32
    keeps_each_dtype = dtype == AS_STORED
    dtype = None if dtype in ("auto", AS_STORED) else settings.as_dtype(dtype)
    if dtype is None:
        stored.keep_stored_dtype()
    companions = companion_files.load(stored, adapter)

    size = builder.values["model_parallel_size"]
    if size not in (1, current_group().size):
        initialize_model_parallel(size)
    deferred = None if quantizer is None else DeferredWeights()
    with deferred.watching() if deferred else nullcontext():
        with forked_rng(builder.build_device), using_group(group_of_size(size)):
            if build_only:
                model, args = builder.build()
            else:
                model, args = build_and_load(builder, dtype, device, strict, _new, keeps_each_dtype, deferred)
        if not builder.is_partial:
            _check_family(model, stored)
        _attach_companions(model, companions)
        if build_only:
            model.to(device=device, dtype=dtype)
        else:
            stored.warn_about_left_out()
            if adapter is not None:
                _load_adapter(model, adapter_name, adapter)
        if deferred:
            model.add_mixin(QUANTIZE_NAME, quantizer)
            deferred.finish(model)
    if not build_only and getattr(args, "mode", "inference") == "inference":
        model.eval()
    return model, args


def open_with_adapter(
    name: str | os.PathLike[str], iteration: int | str | None, weights: bool, location: Mapping[str, Any]
) -> tuple[StoredCheckpoint, Path | None]:
    """Open the checkpoint that `name` stands for, and return it with the folder of an adapter to put on it, if any.

    If `name` is an adapter's own folder, the checkpoint is the base that the adapter names.
    """
    folder = locate(name, weights=weights, tag=None if iteration is None else str(iteration), **location)
    base = adapters.base_of(folder) if is_adapter_alone(folder) else None
    if base is None:
        stored = StoredCheckpoint(open_folder(folder, chosen_iteration(folder, iteration)), weights)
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


def _checked_quantizer(quantize: Any) -> BaseMixin | None:
    """Validate the option `quantize`, and return the mixin that it stands for."""
    if quantize is None:
        return None
    cls = mixin_registry.get("QuantizeMixin", "sat")
    if type(quantize) is int and quantize in (4, 8):
        quantize = cls(quantize)
    if not isinstance(quantize, cls):
        raise ConfigError(f"quantize is {quantize!r}. Use 8 or 4 for that many bits, a QuantizeMixin, or None.")
    return quantize


def _attach_companions(model: HookedModel, companions: Companions) -> None:
    """Give the model the checkpoint's tokenizer and image processor, unless its constructor has set its own."""
    model.provenance.companions = companions
    if model.tokenizer is None:
        model.tokenizer = companions.tokenizer
    if model.image_processor is None:
        model.image_processor = companions.image_processor


def _load_adapter(model: Any, name: str, folder: Path) -> None:
    """Load the mixin in `folder` into the model. If it is an adapter, freeze everything but it and the task head."""
    before = set(model.named_mixins())
    model.load_mixin(name, folder)
    if model.get_mixin(name).is_adapter:
        head = [model.head_prefix.rstrip(".")] if has_task_head(model) else []
        model.train_only(*(model.named_mixins().keys() - before), name, *head)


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
