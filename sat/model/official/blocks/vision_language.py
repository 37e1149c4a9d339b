"""The base of LLaVA, Idefics3 and their like: a decoder of any family, with a mixin that holds an image tower.

Such a model is a subclass of its text model's class, so it has that family's settings, layers and hooks unchanged. The
subclass is made when a config first asks for it.
"""

import argparse
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch

from sat.checkpoint import Derived, Field, HuggingFaceFormat, NameMap, Options, under
from sat.config import Config, setting
from sat.errors import CheckpointError, ConfigError
from sat.hooks.marks import Traits
from sat.model.base_model import BaseModel
from sat.model.image_tokens import ImageTokensMixin
from sat.model.official.blocks.hf_fields import size_fields
from sat.model.registry import class_for_model_type, model_registry

#: The prefix of sat's names in the mixin that holds the tower.
VISION = "mixins.vision."
_DEFAULT_TEXT_MODEL = "llama"
#: Options that belong to the text family's own head, each with its value for "off". The whole model has a plain head.
_HEAD_OPTIONS = {"architectures": None, "final_logit_softcapping": None, "logits_scaling": 1.0}
_HEADS = ("lm_head", "embed_out")
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True, kw_only=True)
class VisionConfig(Config):
    """The settings of an image tower. A model's config has these beside all those of its text model."""

    text_model_type: str = setting(_DEFAULT_TEXT_MODEL, "the family of the text model, by its model_type")
    image_token_id: int = setting(0, "the token that stands for a part of an image", low=0)
    image_size: int = setting(224, "side of an image or a tile", low=1)
    patch_size: int = setting(16, "side of a patch", low=1)
    in_channels: int = setting(3, "channels of an image", low=1)
    vision_num_layers: int = setting(12, "layers of the tower", low=1)
    vision_hidden_size: int = setting(768, "width of the tower", low=1)
    vision_num_attention_heads: int = setting(12, "heads of the tower", low=1)
    vision_inner_hidden_size: int = setting(3072, "width of its MLP", low=1)
    vision_hidden_act: str = setting("gelu_tanh", "activation of its MLP", flag=False)
    vision_layernorm_epsilon: float = setting(1e-6, "epsilon of its norms", flag=False, low=0)
    vision_attention_dropout: float = setting(0.0, "dropout on its attention weights", flag=False, low=0, high=1)

    @property
    def patches_per_side(self) -> int:
        """The patches along each side of a tile. Pixels that are left over are not read."""
        return self.image_size // self.patch_size

    def tower_settings(self) -> dict[str, Any]:
        """Return the settings of the tower, under the names that a ViT has for them."""
        names = [name for name in VisionConfig.field_names() if name.startswith("vision_")]
        names += ["image_size", "patch_size", "in_channels", "model_parallel_size", "init_method_std", "skip_init"]
        names += ["use_gpu_initialization"]
        return {name.removeprefix("vision_"): getattr(self, name) for name in names}


def tower_fields(
    layers: int, width: int, heads: int, inner: int, activation: str, image: int, patch: int, eps: float
) -> list[Field]:
    """Return the fields of `VisionConfig`'s tower, with its defaults in transformers."""
    return [
        *size_fields(layers, width, heads, inner, activation, sat_prefix="vision_", hf_prefix="vision_config."),
        Field("image_size", "vision_config.image_size", image),
        Field("patch_size", "vision_config.patch_size", patch),
        Field("in_channels", "vision_config.num_channels", 3),
        Field("vision_layernorm_epsilon", "vision_config.layer_norm_eps", eps),
        Field("vision_attention_dropout", "vision_config.attention_dropout", 0.0),
    ]


@dataclass(frozen=True)
class VisionLanguageFormat:
    """The Hugging Face format of a vision-language family, apart from that of the text model inside it."""

    model_type: str
    architecture: str
    #: The subclass of `VisionConfig` with the settings of the tower and the connector.
    config_class: Any
    fields: Sequence[Field | Derived]
    #: Returns the map of the tower's and the connector's tensors. Its sat names are those within the mixin.
    names: Callable[[Any], NameMap]
    #: Where the files keep the text model's backbone and its output matrix.
    backbone: str
    head: str
    #: Whether `tie_word_embeddings` counts in the text model's config too, and not only in the outer one.
    text_config_may_tie: bool = False

    def settings_with(self, text: type[BaseModel]) -> Any:
        """Return the config class of a model with this text model."""
        return _joined_config(self.config_class, text)

    def with_text_model(self, text: type[BaseModel]) -> HuggingFaceFormat:
        """Return the format of the whole model."""
        inner = text.hugging_face
        assert inner is not None
        renames = {theirs: ours for entry in inner.fields for theirs, ours in entry.renames.items()}
        text_field = Derived(
            functools.partial(self._read_text, inner), functools.partial(self._write_text, inner), renames
        )

        def names(config: Any) -> NameMap:
            return _joined_names(self._moved(inner.names(config)), self.names(config))

        return HuggingFaceFormat(self.model_type, self.architecture, [text_field, *self.fields], names, free=inner.free)

    def _read_text(self, inner: HuggingFaceFormat, options: Options) -> dict[str, Any]:
        content = dict(options.get("text_config") or {})
        content |= _HEAD_OPTIONS
        outer = {key: options.get(key) for key in _TOKENS if options.get(key) is not None}
        if outer.get("pad_token_id", 0) >= content.get("vocab_size", math.inf):  # SmolVLM2 has kept Idefics3's
            del outer["pad_token_id"]
        content |= outer
        is_tied = bool(options.get("tie_word_embeddings"))
        if is_tied or not self.text_config_may_tie:
            content["tie_word_embeddings"] = is_tied
        try:
            return inner.read_config(content, "text_config") | {"text_model_type": inner.model_type}
        except CheckpointError as error:
            raise ConfigError(str(error)) from None

    def _write_text(self, inner: HuggingFaceFormat, config: Any) -> dict[str, Any]:
        if getattr(config, "task_head", "causal_lm") != "causal_lm":
            raise CheckpointError(f"transformers' {self.architecture} has no other task_head. Use another format.")
        content = inner.write_config(config)
        del content["architectures"]
        outer = {key: content[key] for key in _TOKENS if content.get(key) is not None}
        return outer | {"tie_word_embeddings": content.get("tie_word_embeddings", True), "text_config": content}

    def _moved(self, names: NameMap) -> NameMap:
        """Return the text model's map, with each Hugging Face name as the whole model's files have it."""

        def move(name: str) -> str:
            if name.startswith(names.prefix):
                return f"{self.backbone}.{name.removeprefix(names.prefix)}"
            module, dot, rest = name.partition(".")
            return self.head + dot + rest if module in _HEADS else name

        return dataclasses.replace(
            names,
            rules={
                ours: move(rule) if isinstance(rule, str) else rule.renamed(move) for ours, rule in names.rules.items()
            },
            prefix="",
            ignored=[*map(move, names.ignored)],
            copies={move(copy): move(original) for copy, original in names.copies.items()},
            stacks={move(stack): tuple(map(move, parts)) for stack, parts in names.stacks.items()},
            neutral={move(name): value for name, value in names.neutral.items()},
        )


def _joined_names(text: NameMap, vision: NameMap) -> NameMap:
    return dataclasses.replace(
        text,
        rules={**text.rules, **under(VISION, "", vision.rules)},
        ignored=[*text.ignored, *vision.ignored],
        spellings={**text.spellings, **vision.spellings},
        live={**text.live, **vision.live},
    )


@functools.cache
def _joined_config(vision: Any, text: Any) -> Any:
    """Make the config class that has the settings of both a tower and a text model."""
    model_type = text.hugging_face.model_type
    only_this_type = ("text_model_type", Literal[model_type], setting(model_type, "the family of the text model"))
    namespace = {"__reduce__": lambda config: (_rebuilt_config, (vision, text, vars(config)))}
    bases = (vision, text.config_class)
    return dataclasses.make_dataclass(
        vision.__name__, [only_this_type], bases=bases, namespace=namespace, frozen=True, kw_only=True
    )


def _rebuilt_config(vision: Any, text: Any, values: dict[str, Any]) -> Any:
    """Unpickle a config, whose class cannot be found by its name."""
    config = object.__new__(_joined_config(vision, text))
    config.force_fields(**values)
    return config


class VisionLanguageModel(BaseModel):
    """A decoder that reads images through the mixin "vision". The setting `text_model_type` chooses its family.

    A family sets `vision_format` and defines `vision_mixin`.
    """

    vision_format: ClassVar[VisionLanguageFormat]
    #: In a class that has been joined with a text model: the class as it was written, and that model's `model_type`.
    joined_from: ClassVar[tuple[type, str] | None] = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "vision_format" in vars(cls):  # until a config says otherwise, the family describes its usual text model
            text = _text_class(_DEFAULT_TEXT_MODEL)
            cls.config_class = cls.vision_format.settings_with(text)
            cls.hugging_face = cls.vision_format.with_text_model(text)

    def __new__(cls, args: Any = None, *_: Any, **kwargs: Any) -> Any:
        given = args if isinstance(args, Mapping) else vars(args or argparse.Namespace())
        return super().__new__(cls if cls.joined_from else cls.class_for({**given, **kwargs}))

    def __init__(
        self, args: Any, transformer: Any = None, params_dtype: torch.dtype = torch.float, **kwargs: Any
    ) -> None:
        super().__init__(args, transformer, params_dtype, **kwargs)
        self.add_mixin("vision", self.vision_mixin(params_dtype=params_dtype, device=kwargs.get("device")))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _empty_model, self.joined_from, self.__getstate__()

    def vision_mixin(self, **tower_options: Any) -> ImageTokensMixin:
        """Build the mixin with the tower and the connector. `tower_options` are for the tower's constructor."""
        raise NotImplementedError

    @classmethod
    def class_for(cls, config: Mapping[str, Any]) -> Any:
        """Return this class joined with the text model that a checkpoint's config names."""
        inner = config.get("text_config")
        named = inner.get("model_type") if isinstance(inner, Mapping) else config.get("text_model_type")
        written: type = cls.joined_from[0] if cls.joined_from else cls
        return _joined_class(written, str(named or _DEFAULT_TEXT_MODEL))


def _text_class(model_type: str) -> Any:
    text = class_for_model_type(model_type, "The text model")
    is_decoder = text.predicts_tokens and text.architecture_defaults.get("is_causal") and not text.part_names
    if not is_decoder or text.hugging_face.model_type != model_type:
        raise CheckpointError(f"The text model has the model_type {model_type!r}, but it must be a plain decoder.")
    return text


@functools.cache
def _joined_class(written: Any, model_type: str) -> Any:
    """Make the subclass of a vision-language class and of a text family. It has the name of the first."""
    text = _text_class(model_type)
    namespace = {"__module__": written.__module__, "__qualname__": written.__qualname__, "__doc__": written.__doc__}
    namespace["joined_from"] = written, model_type
    family = next(cls for cls in written.__mro__ if "vision_format" in vars(cls))
    if written is family:
        bases = (written, text)
        namespace["config_class"] = written.vision_format.settings_with(text)
        namespace["hugging_face"] = written.vision_format.with_text_model(text)
        # What the text family declares of its own hooks still holds, though this class adds methods.
        traits = [field.name for field in dataclasses.fields(Traits)]
        namespace |= {trait: True for trait in traits if getattr(text, trait, None) is True}
    else:  # a user's subclass, which an export must still be able to tell from the family
        bases = (written, _joined_class(family, model_type))
    joined = type(written)(written.__name__, bases, namespace)
    if "hugging_face" in namespace:  # the text family's base class has added its classifiers, which this one lacks
        joined.hugging_face = namespace["hugging_face"]
    model_registry.register(written)  # making the subclass has registered that under the same name
    return joined


def _empty_model(written: type, model_type: str) -> Any:
    """Unpickle a model, whose class cannot be found by its name."""
    return object.__new__(_joined_class(written, model_type))
