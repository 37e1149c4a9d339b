"""Builds or loads the model that a config describes, adds its mixins, and freezes what is not to train."""

import argparse
import dataclasses
import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from sat.checkpoint.folders import PEFT_CONFIG
from sat.checkpoint.manifest import Manifest
from sat.companions import companions_in, kind_of
from sat.errors import CheckpointError, ConfigError, DownloadError, MixinError, ModelNotFoundError, did_you_mean
from sat.model import ownership, settings
from sat.model.base_model import BaseModel
from sat.model.edits import Snapshot
from sat.model.mixin import BaseMixin
from sat.model.mixins import MLPHeadMixin, RecomputeMixin, ScoreHeadMixin, ValueHeadMixin
from sat.model.mixins.targets import checked_layers
from sat.model.pretrained import adapters, lineage, loading
from sat.model.pretrained.reader import ADAPTER_NAME, StoredCheckpoint
from sat.model.pretrained.recipes import without_weights
from sat.model.pretrained.restoring import restore_frozen
from sat.model.registry import mixin_registry, model_registry
from sat.resources import locate
from sat.tokenization import Tokenizer
from sat.training import chat_tokens
from sat.training.config import TrainConfig
from sat.training.fingerprint import mixin_facts, unique_tensors
from sat.training.layer_weights import layer_finder
from sat.training.optim import half_dtype
from sat.training.task import Task, task_class

#: The keys under `model` that say where to find a checkpoint, and how to load it. All others are model settings.
_LOCATION_KEYS = ("revision", "url", "sha256", "home_path", "cache_dir", "local_files_only")
_LOADING_KEYS = ("dtype", "strict", "specific_iteration")
_GPT2_VOCAB_SIZE = 50257
_HEAD_MIXINS = (MLPHeadMixin, ScoreHeadMixin, ValueHeadMixin)


# Reading the config's `model` and `mixins`


def check_config(config: TrainConfig, has_model: bool) -> None:
    """Raise for any mistake in `model` or `mixins` that shows without loading anything.

    With `has_model` the caller has passed a model, so the config need not name one.
    """
    spec = _model_spec(config)
    if not has_model and ("name" in spec) == ("model_class" in spec):
        raise ConfigError(
            "model must be a name or folder, {name: ..., settings}, or {model_class: GPT2Model, num_layers: ...} "
            f"for a new one. It is {config.model!r}."
        )
    for key in ("name", "revision", "sha256"):
        value = spec.get(key, "")
        if not isinstance(value, str) and (value is not None or key == "name"):
            raise ConfigError(f"model: {key} is {value!r}, but must be text. Put it in quotes.")
    if "model_class" in spec:
        cls = _registered_class(model_registry, spec["model_class"], "model")
        known = ["model_class", *_setting_names(cls)]
        for key in spec:
            if key not in known:
                raise ConfigError(f"model: {cls.__name__} has no setting {key!r}.{did_you_mean(str(key), known)}")
    if "model_parallel_size" in spec:
        raise ConfigError("Set model_parallel_size beside model, not inside it.")
    _mixin_calls(config)


def is_new_model(config: TrainConfig) -> bool:
    """Return whether the config builds a model with random weights, and does not name a checkpoint."""
    return "name" not in _model_spec(config)


def sources_are_on_disk(config: TrainConfig) -> bool:
    """Return whether the config's model and tokenizer can be opened without a download."""
    spec = _model_spec(config)
    if config.tokenizer_type is not None and not _is_tokenizer_on_disk(config.tokenizer_type):
        return False
    if "name" not in spec:
        return True
    location = {key: spec[key] for key in _LOCATION_KEYS if key in spec} | {"local_files_only": True}
    try:
        stored, _ = loading.open_with_adapter(spec["name"], spec.get("specific_iteration"), True, location)
        return bool(stored.shards)
    except (ModelNotFoundError, DownloadError, CheckpointError):
        return False


def names_an_adapter(config: TrainConfig) -> bool:
    """Return whether the config's model is an adapter's folder, or a checkpoint that has an adapter beside it."""
    spec = _model_spec(config)
    if "name" not in spec:
        return False
    location = {key: spec[key] for key in _LOCATION_KEYS if key in spec}
    return loading.open_with_adapter(spec["name"], spec.get("specific_iteration"), False, location)[1] is not None


def _model_spec(config: TrainConfig) -> dict[str, Any]:
    """Return the config's `model` as a new dict. A plain name becomes `{"name": ...}`."""
    if isinstance(config.model, str):
        return {"name": config.model}
    return dict(config.model) if isinstance(config.model, Mapping) else {}


def _setting_names(cls: type[BaseModel]) -> list[str]:
    return [*cls.config_class.field_names(), *settings.declared_defaults(cls)]


def _registered_class(registry: Any, name: object, setting: str) -> Any:
    try:
        return registry.get(str(name))
    except CheckpointError as error:
        raise ConfigError(f"{setting}: {error}") from None


def _mixin_calls(config: TrainConfig) -> dict[str, tuple[type[BaseMixin], dict[str, Any]]]:
    """Return the class and the constructor's arguments of each mixin in the config, having checked that they fit."""
    recipes = config.mixins or {}
    if not isinstance(recipes, Mapping) or not all(isinstance(r, Mapping) and "class" in r for r in recipes.values()):
        raise ConfigError(f"mixins must be like {{lora: {{class: LoraMixin, r: 8}}}}, but it is {recipes!r}.")
    calls = {}
    for name, recipe in recipes.items():
        cls = _registered_class(mixin_registry, recipe["class"], f"mixins.{name}")
        arguments = {key: value for key, value in recipe.items() if key != "class"}
        signature = inspect.signature(cls.__init__)
        try:
            signature.bind(None, **arguments)
        except TypeError as error:
            unknown = [key for key in arguments if key not in signature.parameters]
            hint = did_you_mean(str(unknown[0]), signature.parameters) if unknown else ""
            raise ConfigError(f"mixins.{name}: {cls.__name__}: {error}.{hint}") from None
        calls[name] = cls, arguments
    return calls


# Building and loading


def build_model(
    config: TrainConfig, task: Task, ranks: int, *, offline: bool = False, weights: bool = True
) -> BaseModel:
    """Load or build the config's model, without its mixins, sharded over `ranks` tensor-parallel ranks.

    Without `weights`, those of a checkpoint are neither downloaded nor read.
    """
    spec = _model_spec(config)
    if "name" not in spec:
        return _new_model(spec, config, task, ranks)
    if offline:
        spec["local_files_only"] = True
    return _load_model(spec, task, ranks, weights)


def build_structure(config: TrainConfig) -> tuple[Task, BaseModel]:
    """Return the config's task, and its model as prepared for training. It has no weights, unless it is an adapter."""
    # An adapter may bring a head or added tokens, and only loading it shows that.
    needs_weights = names_an_adapter(config)

    def build() -> tuple[Task, BaseModel]:
        task = task_class(config.task).for_config(config)
        model = build_model(config, task, 1, weights=needs_weights)
        prepare(model, config, task, adapters_train_alone=not is_new_model(config))
        return task, model

    return build() if needs_weights else without_weights(build)


def _load_model(spec: dict[str, Any], task: Task, ranks: int, weights: bool) -> BaseModel:
    name = str(spec.pop("name"))
    location = {key: spec.pop(key) for key in _LOCATION_KEYS if key in spec}
    options = {key: spec.pop(key) for key in _LOADING_KEYS if key in spec}
    # It is located only once, since that may ask the hub.
    folder = locate(name, weights=weights, tag=options.get("specific_iteration"), **location)
    # An adapter's folder names its base model, which has yet to be found.
    base_location = {key: value for key, value in location.items() if key not in ("revision", "url", "sha256")}
    stored, adapter = loading.open_with_adapter(folder, options.get("specific_iteration"), weights, base_location)
    if adapter is not None and task.version_1_step is not None:  # version 1 ignored an adapter beside the weights
        options["mixins"], adapter = {ADAPTER_NAME: None}, None
    if adapter is not None and adapter != stored.adapter:  # the task must know of a head that the adapter brings
        spec = adapters.base_settings(adapter, stored.model_class()) | spec

    if "dtype" not in options and _keeps_half_weights(task, stored, adapter is not None):
        options["dtype"] = loading.AS_STORED if weights else half_dtype(task.config)

    def load(cls: type[BaseModel], changes: Mapping[str, Any], **more: Any) -> BaseModel:
        known = [*_setting_names(cls), *stored.settings]
        for key in changes:
            if key not in known:
                hint = did_you_mean(str(key), [*known, "name", *_LOADING_KEYS, *_LOCATION_KEYS])
                raise ConfigError(f"model: {name} has no setting {key!r}.{hint}")
        overrides = {**changes, **task.model_settings(cls, {**stored.settings, **changes})}
        overrides["model_parallel_size"] = ranks
        more = {"_new": (), "build_only": not weights, **base_location, **options, **more}
        model = loading.from_pretrained(cls, folder, overwrite_args=overrides, **more)[0]
        if not weights:  # loading them would have done this
            restore_frozen(model, stored)
            lineage.note_loaded(model, stored)
        return model

    model = task.load_stored_model(stored, spec, load)
    if adapter is not None:  # its weights count as loaded, like those of the base
        origin = model.provenance.origin
        assert origin is not None
        adapter_name = adapters.name_on_base(adapter, stored)
        names = {ownership.plain_path(name) for name in ownership.owned_tensors(model, adapter_name)}
        model.provenance.origin = dataclasses.replace(origin, loaded=origin.loaded | names)
    return model


def _keeps_half_weights(task: Task, stored: StoredCheckpoint, has_adapter: bool) -> bool:
    """Return whether the checkpoint is in the run's half precision, and the run may freeze some of it.

    Then it is loaded as it is stored, and only what trains is cast to fp32 later. Format version 1 cast everything.
    """
    config, half = task.config, half_dtype(task.config)
    if half is None or task.version_1_step is not None:
        return False
    freezes = config.mixins or config.chooses_what_trains or getattr(config, "lora_rank", None)
    return bool(freezes or has_adapter or stored.frozen) and _main_dtype(stored) == half


def _main_dtype(stored: StoredCheckpoint) -> torch.dtype | None:
    """Return the dtype of a checkpoint's largest weight. If the weights are not on disk, its config may say it."""
    if stored.folder.has_weights:
        with suppress(CheckpointError):  # there may be only the index of their files
            tensors = stored.shards[0].values()
            return max(tensors, key=lambda tensor: tensor.nbytes * tensor.dtype.is_floating_point).dtype
    config = stored.folder.config
    return getattr(torch, str(config.get("dtype") or config.get("torch_dtype")), None)


def _new_model(spec: dict[str, Any], config: TrainConfig, task: Task, ranks: int) -> BaseModel:
    """Build a model with random weights. Unless `spec` says otherwise, it fits the tokenizer and `seq_length`."""
    tokenizer = _tokenizer_for_new_model(spec, config)
    cls = _registered_class(model_registry, spec.pop("model_class"), "model")
    fields = settings.config_fields(cls, spec)
    values = {key: value for key, value in settings.declared_defaults(cls).items() if key not in fields}
    if (config.seq_length or 0) > 512:
        values["max_sequence_length"] = config.seq_length
    if tokenizer is not None:
        values["vocab_size"] = len(tokenizer)
        for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            if getattr(tokenizer, key) is not None:
                values[key] = getattr(tokenizer, key)
    values |= spec | task.model_settings(cls, spec) | {"model_parallel_size": ranks}
    model = cls(argparse.Namespace(**values))
    model.tokenizer = tokenizer
    return model


def load_step(folder: Path, tag: str, ranks: int) -> BaseModel:
    """Load the model from one step of a run, in its stored dtypes, sharded over `ranks` tensor-parallel ranks."""
    overrides = {"model_parallel_size": ranks}
    dtype = loading.AS_STORED
    return loading.from_pretrained(None, folder, specific_iteration=tag, dtype=dtype, overwrite_args=overrides)[0]


def revert_to_version_1_loading(model: BaseModel, step: Manifest) -> None:
    """Unfreeze the model and drop an automatically loaded adapter, to resume a run in format version 1.

    When such a run began, `from_pretrained` neither froze weights nor loaded adapters. `step` is the run's manifest.
    """
    has_adapter_beside = model.provenance.source is not None and (model.provenance.source / PEFT_CONFIG).is_file()
    run_has_adapter = any(recipe["name"] == ADAPTER_NAME for recipe in step.mixins)
    if has_adapter_beside and ADAPTER_NAME in model.mixins and not run_has_adapter:
        model.del_mixin(ADAPTER_NAME)
    model.requires_grad_(True)


def _tokenizer_for_new_model(spec: Mapping[str, Any], config: TrainConfig) -> Tokenizer | None:
    """Return the config's tokenizer. Without one, a GPT-2 with GPT-2's vocabulary gets gpt2's, to read text files."""
    if config.tokenizer_type is not None:
        return _load_tokenizer(config.tokenizer_type)
    has_text = any(source.lower().endswith((".txt", ".raw", ".md")) for source in config.train_data)
    padding = spec.get("vocab_size", _GPT2_VOCAB_SIZE) - _GPT2_VOCAB_SIZE
    if has_text and spec["model_class"] == "GPT2Model" and 0 <= padding < 128:
        return _load_tokenizer("gpt2")
    return None


def _is_tokenizer_on_disk(name: str) -> bool:
    try:
        files = companions_in(locate(name, weights=False, local_files_only=True))
        return any(kind_of(file) == "tokenizer" for file in files)
    except (ModelNotFoundError, DownloadError, CheckpointError):
        return False


def _load_tokenizer(name: str) -> Tokenizer:
    tokenizer = Tokenizer.from_folder(locate(name, weights=False))
    if tokenizer is None:
        raise ConfigError(f"tokenizer is {name!r}, which has no tokenizer files.")
    return tokenizer


# Adding mixins, and freezing


def prepare(model: BaseModel, config: TrainConfig, task: Task, *, adapters_train_alone: bool = True) -> None:
    """Give the model the config's tokenizer and mixins, let the task prepare it, and freeze what is not to train.

    With `adapters_train_alone`, an adapter among the mixins freezes the backbone, unless the config says what trains.
    """
    if config.tokenizer_type is not None:
        model.tokenizer = _load_tokenizer(config.tokenizer_type)
    added = set()
    for name, (cls, arguments) in _mixin_calls(config).items():
        mixin, present = cls(**arguments), model.named_mixins().get(name)
        # A model that has this very mixin already, such as an earlier run's, keeps its own.
        if type(present).__qualname__ != cls.__qualname__ or mixin_facts(name, present) != mixin_facts(name, mixin):
            _add_mixin(model, name, mixin)
            added.add(name)
    chat_tokens.add_configured_tokens(model, config)
    if task.trains_on_chats(model):
        chat_tokens.learn_end_of_turn(model, trains_rows=task.version_1_step is None)
    came_partly_frozen = has_frozen_weights(model, task)
    must_train = _prepare_for_task(model, config, task)

    adapter_names = {name for name in config.mixins or () if getattr(model.get_mixin(name), "is_adapter", False)}
    # A model that came with these adapters, and partly frozen, goes on training what it did.
    keeps_frozen_set = came_partly_frozen and not adapter_names & added
    if adapter_names and adapters_train_alone and not config.chooses_what_trains and not keeps_frozen_set:
        _freeze_backbone(model, config.mixins)
    _freeze_as_configured(model, config, task, must_train)
    chat_tokens.unfreeze_new_tokens(model, config)


def prepare_resumed(model: BaseModel, config: TrainConfig, task: Task, trained: Collection[str]) -> None:
    """Prepare a model that was loaded from the run's own checkpoint. The parameters named in `trained` train."""
    extends_tokenizer = config.add_tokens or config.add_special_tokens or config.chat_template
    if config.tokenizer_type is not None and not extends_tokenizer and _is_tokenizer_on_disk(config.tokenizer_type):
        model.tokenizer = _load_tokenizer(config.tokenizer_type)
    if task.trains_on_chats(model):  # a run in format version 1 has not stored its end of turn
        chat_tokens.learn_end_of_turn(model, trains_rows=False)
    for name, (cls, arguments) in _mixin_calls(config).items():
        if name not in model.named_mixins():  # a mixin that only saves memory may join a run
            _add_mixin(model, name, cls(**arguments))
    _prepare_for_task(model, config, task)
    train_exactly(model, trained)


def train_exactly(model: BaseModel, trained: Collection[str]) -> None:
    """Unfreeze the parameters with these names, and freeze all others."""
    names = set(trained)
    for name, tensor in unique_tensors(model).items():
        if isinstance(tensor, torch.nn.Parameter):
            tensor.requires_grad_(name in names)


def has_frozen_weights(model: BaseModel, task: Task) -> bool:
    """Return whether any parameter is frozen, apart from the task's `never_trained`."""
    frozen = {id(parameter) for parameter in model.parameters() if not parameter.requires_grad}
    try:
        return bool(frozen - ownership.select(model, task.never_trained))
    except MixinError:  # the model does not fit the task, which `prepare_model` will report
        return bool(frozen)


@contextmanager
def restored_on_error(model: BaseModel | None) -> Iterator[None]:
    """If the block raises, give a model that the caller passed its mixins, tokenizer, dtypes and frozen set back."""
    if model is None:
        yield
        return
    snapshot = Snapshot(model)
    values = [(parameter, parameter.data) for parameter in model.parameters()]
    try:
        yield
    except BaseException:
        snapshot.restore()
        for parameter, data in values:
            parameter.data = data
        raise


def _add_mixin(model: BaseModel, name: str, mixin: BaseMixin) -> None:
    model.add_mixin(name, mixin, reinit=mixin.overrides("reinit"))


def _prepare_for_task(model: BaseModel, config: TrainConfig, task: Task) -> list[str]:
    """Turn on recomputing if the config asks, and call `Task.prepare_model`, whose result this returns."""
    if config.checkpoint_activations and not any(isinstance(m, RecomputeMixin) for m in model.mixins.values()):
        for leaf in model.leaf_models():  # on the transformer and not in its config, so that no checkpoint keeps it
            leaf.transformer.checkpoint_activations = True
    return task.prepare_model(model)


def _freeze_backbone(model: BaseModel, mixins: Collection[str]) -> None:
    """Freeze all but these mixins, the heads, and weights that the checkpoint lacked. Unfreeze nothing."""
    heads = [name for name, mixin in model.named_mixins().items() if isinstance(mixin, _HEAD_MIXINS)]
    spared, origin = ownership.select(model, [*mixins, *heads]), model.provenance.origin
    for name, parameter in model.named_parameters():
        is_new = origin is not None and ownership.plain_path(name) not in origin.loaded
        if not is_new and id(parameter) not in spared:
            parameter.requires_grad_(False)


def _freeze_as_configured(model: BaseModel, config: TrainConfig, task: Task, must_train: list[str]) -> None:
    """Apply `train_only`, `freeze` and `freeze_layers`. What `must_train` names trains whatever they say."""
    if config.train_only:
        model.train_only(*config.train_only, *must_train)
    frozen = ownership.select(model, [*config.freeze, *task.never_trained])
    unfrozen = ownership.select(model, must_train)
    depth = max(len(leaf.transformer.layers) for leaf in model.leaf_models())
    chosen = range(config.freeze_layers) if isinstance(config.freeze_layers, int) else config.freeze_layers
    frozen_layers = checked_layers(chosen, depth, "freeze_layers")
    layer_of = layer_finder(model)
    for name, parameter in model.named_parameters():
        if id(parameter) in unfrozen:
            parameter.requires_grad_(True)
        elif id(parameter) in frozen or layer_of(name) in frozen_layers:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfigError("Every parameter is frozen. Check train_only, freeze and freeze_layers.")
