"""The model that a config describes: built or loaded, with its mixins, and with only the right parts training."""

import argparse
import dataclasses
import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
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
from sat.model.mixins import MLPHeadMixin, RecomputeMixin, ScoreHeadMixin, ValueHeadMixin
from sat.model.mixins.targets import checked_layers, layer_number
from sat.model.pretrained import adapters, loading
from sat.model.pretrained.reader import ADAPTER_NAME
from sat.model.registry import mixin_registry, model_registry
from sat.resources import locate
from sat.tokenization import Tokenizer
from sat.training.config import TrainConfig
from sat.training.fingerprint import mixin_facts, unique_tensors
from sat.training.tasks.task import Task

_FINDING = ("revision", "url", "sha256", "home_path", "cache_dir", "local_files_only")
_LOADING = ("name", "dtype", "strict", "specific_iteration", *_FINDING)
_GPT2_VOCABULARY = 50257
_HEADS = (MLPHeadMixin, ScoreHeadMixin, ValueHeadMixin)


def check_recipes(config: TrainConfig, has_model: bool) -> None:
    """Everything about `model` and `mixins` that can be known before anything loads."""
    spec = _model_spec(config)
    if not has_model and ("name" in spec) == ("model_class" in spec):
        raise ConfigError(
            "model must be a name or folder, {name: ..., settings}, or {model_class: GPT2Model, num_layers: ...} "
            f"for a new one. It is {config.model!r}."
        )
    for option in ("name", "revision", "sha256"):
        if option in spec and not (isinstance(spec[option], str) or (spec[option] is None and option != "name")):
            raise ConfigError(f"model: {option} is {spec[option]!r}, but must be text. Put it in quotes.")
    if "model_class" in spec:
        cls = _known(model_registry, spec["model_class"], "model")
        known = ["model_class", *cls.config_class.field_names(), *settings.declared_defaults(cls)]
        for key in (key for key in spec if key not in known):
            raise ConfigError(f"model: {cls.__name__} has no setting {key!r}.{did_you_mean(str(key), known)}")
    if "model_parallel_size" in spec:
        raise ConfigError("Set model_parallel_size beside model, not inside it.")
    _mixin_calls(config)


def is_new_model(config: TrainConfig) -> bool:
    return "name" not in _model_spec(config)


def sources_are_on_disk(config: TrainConfig) -> bool:
    """Whether the config's model and tokenizer can be opened without a download."""
    spec = _model_spec(config)
    if config.tokenizer_type is not None and not _is_tokenizer_on_disk(config.tokenizer_type):
        return False
    if "name" not in spec:
        return True
    finding = {key: spec[key] for key in _FINDING if key in spec} | {"local_files_only": True}
    try:
        return bool(loading.open_with_adapter(spec["name"], spec.get("specific_iteration"), True, finding)[0].shards)
    except (ModelNotFoundError, DownloadError, CheckpointError):
        return False


def build_model(config: TrainConfig, task: Task, ranks: int, *, offline: bool = False) -> BaseModel:
    spec = _model_spec(config)
    if "name" in spec:
        options = {key: spec.pop(key) for key in _LOADING if key in spec}
        name, finding = str(options.pop("name")), {key: options.pop(key) for key in _FINDING if key in options}
        if offline:
            finding["local_files_only"] = True
        folder = locate(name, tag=options.get("specific_iteration"), **finding)  # once, since it may ask the hub
        # An adapter's folder leads to a base, which has yet to be found.
        for_base = {key: value for key, value in finding.items() if key not in ("revision", "url", "sha256")}
        stored, adapter = loading.open_with_adapter(folder, options.get("specific_iteration"), True, for_base)
        if adapter is not None and task.version_1_step is not None:  # version 1 ignored one beside the weights
            options["mixins"], adapter = {ADAPTER_NAME: None}, None
        if adapter is not None and adapter != stored.adapter:  # the task must know of a head that it brings
            spec = adapters.base_settings(adapter, stored.model_class()) | spec

        def load(cls: type[BaseModel], changes: Mapping[str, Any], **more: Any) -> BaseModel:
            known = [*cls.config_class.field_names(), *settings.declared_defaults(cls), *stored.settings]
            for key in (key for key in changes if key not in known):
                hint = did_you_mean(str(key), [*known, *_LOADING])
                raise ConfigError(f"model: {name} has no setting {key!r}.{hint}")
            values = {
                **changes,
                **task.model_settings(cls, {**stored.settings, **changes}),
                "model_parallel_size": ranks,
            }
            more = {"_new": (), **for_base, **options, **more}
            return loading.from_pretrained(cls, folder, overwrite_args=values, **more)[0]

        model = task.load_stored_model(stored, spec, load)
        if adapter is not None:
            _note_adapter_loaded(model)
        return model
    cls, tokenizer = _known(model_registry, spec.pop("model_class"), "model"), _tokenizer_for_new(config, spec)
    fitted: dict[str, Any] = {"max_sequence_length": config.seq_length} if (config.seq_length or 0) > 512 else {}
    if tokenizer is not None:
        tokens = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
        fitted |= {"vocab_size": len(tokenizer)} | {key: token for key, token in tokens.items() if token is not None}
    values = fitted | spec | task.model_settings(cls, spec) | {"model_parallel_size": ranks}
    own_flags = {
        key: v for key, v in settings.declared_defaults(cls).items() if key not in cls.config_class.field_names()
    }
    model = cls(argparse.Namespace(**own_flags | values))
    model.tokenizer = tokenizer
    return model


def _note_adapter_loaded(model: BaseModel) -> None:
    assert model.provenance.origin is not None
    names = map(ownership.plain_path, ownership.owned_tensors(model, ADAPTER_NAME))
    model.provenance.origin = dataclasses.replace(
        model.provenance.origin, loaded=model.provenance.origin.loaded | set(names)
    )


def as_version_1_loaded(model: BaseModel, step: Manifest) -> None:
    """Take back what `from_pretrained` did not do when the run of `step` began: freezing, and an adjacent adapter."""
    has_adjacent = model.provenance.source is not None and (model.provenance.source / PEFT_CONFIG).is_file()
    if has_adjacent and ADAPTER_NAME in model.mixins and all(recipe["name"] != ADAPTER_NAME for recipe in step.mixins):
        model.del_mixin(ADAPTER_NAME)
    model.requires_grad_(True)


def load_run(folder: Path, tag: str, ranks: int) -> BaseModel:
    split = {"model_parallel_size": ranks}
    return loading.from_pretrained(None, folder, specific_iteration=tag, dtype="auto", overwrite_args=split)[0]


def prepare(model: BaseModel, config: TrainConfig, task: Task, *, adapters_train_alone: bool = True) -> None:
    """Give the model the config's tokenizer and mixins, and freeze what is not to train."""
    if config.tokenizer_type is not None:
        model.tokenizer = _load_tokenizer(config.tokenizer_type)
    added = []
    for name, (cls, arguments) in _mixin_calls(config).items():
        mixin, present = cls(**arguments), model.named_mixins().get(name)
        if type(present).__qualname__ != cls.__qualname__ or mixin_facts(name, present) != mixin_facts(name, mixin):
            _add_mixin(model, name, mixin)
            added.append(name)
    was_chosen = has_frozen_weights(model, task)
    needed = _prepare_for_task(model, config, task)
    adapters = [name for name in config.mixins or () if getattr(model.get_mixin(name), "is_adapter", False)]
    # A model that came with these adapters, and partly frozen, goes on training what it did.
    is_settled = was_chosen and not set(adapters) & set(added)
    if adapters and adapters_train_alone and not config.chooses_what_trains and not is_settled:
        _train_adapters_alone(model, config.mixins)
    _freeze(model, config, task, needed)


def prepare_resumed(model: BaseModel, config: TrainConfig, task: Task, trained: Collection[str]) -> None:
    """`prepare` for the model that the run itself gave. It has its mixins and tokenizer, and trains what it did."""
    if config.tokenizer_type is not None and _is_tokenizer_on_disk(config.tokenizer_type):
        model.tokenizer = _load_tokenizer(config.tokenizer_type)
    for name, (cls, arguments) in _mixin_calls(config).items():
        if name not in model.named_mixins():  # one that only saves memory may join a run
            _add_mixin(model, name, cls(**arguments))
    _prepare_for_task(model, config, task)
    train_exactly(model, trained)


def train_exactly(model: BaseModel, trained: Collection[str]) -> None:
    names = set(trained)
    for name, tensor in unique_tensors(model).items():
        if isinstance(tensor, torch.nn.Parameter):
            tensor.requires_grad_(name in names)


def has_frozen_weights(model: BaseModel, task: Task) -> bool:
    """Besides those that never train in this task."""
    frozen = {id(parameter) for parameter in model.parameters() if not parameter.requires_grad}
    try:
        return bool(frozen - ownership.select(model, task.never_trained))
    except MixinError:  # it is not this task's kind of model, as the task will say
        return bool(frozen)


@contextmanager
def undone_on_error(model: BaseModel | None) -> Iterator[None]:
    """If the block fails, the caller's model gets back its mixins, tokenizer, types and frozen set."""
    if model is None:
        yield
        return
    snapshot, values = Snapshot(model), [(parameter, parameter.data) for parameter in model.parameters()]
    try:
        yield
    except BaseException:
        snapshot.restore()
        for parameter, data in values:
            parameter.data = data
        raise


def _add_mixin(model: BaseModel, name: str, mixin: Any) -> None:
    model.add_mixin(name, mixin, reinit=mixin.overrides("reinit"))


def _prepare_for_task(model: BaseModel, config: TrainConfig, task: Task) -> list[str]:
    """Returns what the task needs to train."""
    if config.checkpoint_activations and not any(isinstance(m, RecomputeMixin) for m in model.mixins.values()):
        for runner in model.leaf_models():  # a setting of this run, which the checkpoint does not keep
            runner.transformer.checkpoint_activations = True
    return task.prepare_model(model)


def _train_adapters_alone(model: BaseModel, mixins: Collection[str]) -> None:
    """Freeze all but the config's mixins, the heads, and weights that the checkpoint lacked. Unfreeze nothing."""
    heads = [name for name, mixin in model.named_mixins().items() if isinstance(mixin, _HEADS)]
    spared = ownership.select(model, [*mixins, *heads])
    for name, parameter in model.named_parameters():
        is_new = (
            model.provenance.origin is not None and ownership.plain_path(name) not in model.provenance.origin.loaded
        )
        if not is_new and id(parameter) not in spared:
            parameter.requires_grad_(False)


def _freeze(model: BaseModel, config: TrainConfig, task: Task, needed: list[str]) -> None:
    if config.train_only:
        model.train_only(*config.train_only, *needed)
    frozen = ownership.select(model, [*config.freeze, *task.never_trained])
    kept = ownership.select(model, needed)
    depth = max(len(runner.transformer.layers) for runner in model.leaf_models())
    chosen = range(config.freeze_layers) if isinstance(config.freeze_layers, int) else config.freeze_layers
    layers = checked_layers(chosen, depth, "freeze_layers")
    for name, parameter in model.named_parameters():
        if id(parameter) in kept:
            parameter.requires_grad_(True)
        elif id(parameter) in frozen or layer_number(name) in layers:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfigError("Every parameter is frozen. Check train_only, freeze and freeze_layers.")


def set_precision(model: BaseModel, config: TrainConfig) -> None:
    """What trains is kept in fp32, or small steps would round away. What is frozen may stay in a half type."""
    half = torch.bfloat16 if config.bf16 else torch.float16 if config.fp16 else None
    for parameter in model.parameters():
        if parameter.dtype in (torch.float16, torch.bfloat16) and (parameter.requires_grad or parameter.dtype != half):
            parameter.data = parameter.data.float()


def _model_spec(config: TrainConfig) -> dict[str, Any]:
    spec = config.model
    return {"name": spec} if isinstance(spec, str) else dict(spec) if isinstance(spec, Mapping) else {}


def _known(registry: Any, name: Any, place: str) -> Any:
    try:
        return registry.get(str(name))
    except CheckpointError as error:
        raise ConfigError(f"{place}: {error}") from None


def _mixin_calls(config: TrainConfig) -> dict[str, tuple[Any, dict[str, Any]]]:
    recipes, calls = config.mixins or {}, {}
    if not isinstance(recipes, Mapping) or not all(isinstance(r, Mapping) and "class" in r for r in recipes.values()):
        raise ConfigError(f"mixins must be like {{lora: {{class: LoraMixin, r: 8}}}}, but it is {recipes!r}.")
    for name, recipe in recipes.items():
        cls = _known(mixin_registry, recipe["class"], f"mixins.{name}")
        arguments, signature = {key: v for key, v in recipe.items() if key != "class"}, inspect.signature(cls.__init__)
        try:
            signature.bind(None, **arguments)
        except TypeError as error:
            hints = [
                did_you_mean(str(key), signature.parameters) for key in arguments if key not in signature.parameters
            ]
            raise ConfigError(f"mixins.{name}: {cls.__name__}: {error}.{''.join(hints[:1])}") from None
        calls[name] = cls, arguments
    return calls


def _tokenizer_for_new(config: TrainConfig, spec: Mapping[str, Any]) -> Tokenizer | None:
    """A new GPT-2 with GPT-2's vocabulary has its tokenizer, if there is text to read."""
    if config.tokenizer_type is not None:
        return _load_tokenizer(config.tokenizer_type)
    has_text = any(source.lower().endswith((".txt", ".raw", ".md")) for source in config.train_data)
    is_gpt2 = _model_spec(config)["model_class"] == "GPT2Model"
    fits = 0 <= spec.get("vocab_size", _GPT2_VOCABULARY) - _GPT2_VOCABULARY < 128
    return _load_tokenizer("gpt2") if has_text and is_gpt2 and fits else None


def _is_tokenizer_on_disk(name: str) -> bool:
    try:
        return any(
            kind_of(file) == "tokenizer" for file in companions_in(locate(name, weights=False, local_files_only=True))
        )
    except (ModelNotFoundError, DownloadError, CheckpointError):
        return False


def _load_tokenizer(name: str) -> Tokenizer:
    tokenizer = Tokenizer.from_folder(locate(name, weights=False))
    if tokenizer is None:
        raise ConfigError(f"tokenizer is {name!r}, which has no tokenizer files.")
    return tokenizer
