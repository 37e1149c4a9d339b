"""The model that a config describes: built or loaded, with its mixins, and with only the right parts training."""

import argparse
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from sat.errors import CheckpointError, ConfigError, did_you_mean
from sat.model.assembly import ownership, parts
from sat.model.base_model import BaseModel
from sat.model.mixins import RecomputeMixin
from sat.model.mixins.targets import checked_layers, layer_number
from sat.model.registry import mixin_registry, model_registry
from sat.model.storage import loading, settings
from sat.model.storage.recipes import same_construction
from sat.resources import locate
from sat.tokenization import Tokenizer
from sat.training.config import TrainConfig
from sat.training.tasks.task import Task

_FINDING = ("revision", "url", "sha256", "home_path", "cache_dir", "local_files_only")
_LOADING = ("name", "dtype", "strict", "specific_iteration", *_FINDING)
_GPT2_VOCABULARY = 50257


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


def build_model(config: TrainConfig, task: Task, ranks: int) -> BaseModel:
    spec = _model_spec(config)
    if "name" in spec:
        options = {key: spec.pop(key) for key in _LOADING if key in spec}
        name, finding = str(options.pop("name")), {key: options.pop(key) for key in _FINDING if key in options}
        folder = locate(name, tag=options.get("specific_iteration"), **finding)  # once, since it may ask the hub
        stored = loading.open_stored(folder, options.get("specific_iteration"))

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
            more = {"_new": (), **options, **more}
            return loading.from_pretrained(cls, folder, overwrite_args=values, **more)[0]

        return task._load_model(stored, spec, load)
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


def load_run(folder: Path, tag: str, ranks: int) -> BaseModel:
    split = {"model_parallel_size": ranks}
    return loading.from_pretrained(None, folder, specific_iteration=tag, dtype="auto", overwrite_args=split)[0]


def prepare(model: BaseModel, config: TrainConfig, task: Task) -> None:
    """Give the model the config's tokenizer and mixins, and freeze what is not to train."""
    if config.tokenizer_type is not None:
        model.tokenizer = _load_tokenizer(config.tokenizer_type)
    for name, (cls, arguments) in _mixin_calls(config).items():
        mixin, present = cls(**arguments), parts.mixins(model).get(name)
        if present is None or not same_construction(present, mixin):
            model.add_mixin(name, mixin, reinit=cls.__module__.partition(".")[0] != "sat")
    if config.checkpoint_activations and not any(isinstance(m, RecomputeMixin) for m in model.mixins.values()):
        for runner in parts.runners(model):  # a setting of this run, which the checkpoint does not keep
            runner.transformer.checkpoint_activations = True
    needed = task.prepare_model(model)
    if config.train_only:
        model.train_only(*config.train_only, *needed)
    frozen = ownership.select(model, [*config.freeze, *task._fixed])
    kept = ownership.select(model, needed)
    depth = max(len(runner.transformer.layers) for runner in parts.runners(model))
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


def _load_tokenizer(name: str) -> Tokenizer:
    tokenizer = Tokenizer.from_folder(locate(name, weights=False))
    if tokenizer is None:
        raise ConfigError(f"tokenizer is {name!r}, which has no tokenizer files.")
    return tokenizer
