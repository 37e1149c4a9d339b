"""`BaseModel`, the class that users build, subclass and call. Its methods hand the work to the other modules."""

import argparse
import dataclasses
import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar, cast

import torch
from torch import nn

from sat._lazy import lazy_exports
from sat.checkpoint.hf_config import HuggingFaceFormat
from sat.config import TransformerConfig, warn_of_misspellings
from sat.errors import ConfigError, did_you_mean
from sat.generation.request import Prompts, Request
from sat.helpers import print_parser
from sat.hooks.chain import check_names
from sat.hooks.marks import non_conflict, replacable
from sat.model import explain, forward_loss, ownership, sentence_embeddings, settings, vocabulary
from sat.model import loss as scoring
from sat.model.core import HookedModel
from sat.model.inputs import Call, Keywords
from sat.model.layer_spec import LayerSpec
from sat.model.mixin import BaseMixin
from sat.model.output import ModelOutput
from sat.model.pretrained import adapters, loading, saving
from sat.model.recording import attributes
from sat.model.registry import MetaModel
from sat.model.stepper import Stepper
from sat.model.transformer import FIELD_ALIASES, BaseTransformer
from sat.mpu.groups import current_group, set_override
from sat.ops.masks import OMITTED

__all__ = ["BaseMixin", "BaseModel", "get_model", "non_conflict", "replacable"]

_M = TypeVar("_M", bound=nn.Module)
_F = TypeVar("_F", bound=Callable[..., Any])

#: The settings in which models that share one transformer may still differ.
_PER_MODEL_FIELDS = ("is_causal", "bos_token_id", "eos_token_id", "pad_token_id")
#: All live models, for `models_on`. A transformer does not refer to its models, or copying it would copy them.
_MODELS: "weakref.WeakSet[BaseModel]" = weakref.WeakSet()


class _MethodOrSubmodule:
    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        submodule = None if model is None else vars(model).get("_modules", {}).get(self.method.__name__)
        return self.method.__get__(model, owner) if submodule is None else submodule


def yields_to_submodule(method: _F) -> _F:
    """Mark a method whose name subclasses like to give to a layer, as in `self.embed = nn.Embedding(...)`.

    torch keeps such a layer where the method would hide it. With this mark, the layer wins.
    """
    return cast(_F, _MethodOrSubmodule(method))


class BaseModel(HookedModel, metaclass=MetaModel):
    """A transformer with named mixins, which can be trained, can generate, and can be saved and loaded.

    `args` is a config, or a Namespace or dict with any of its fields. A field given as a keyword overrides it. The
    other keywords are `activation_func`, `layernorm`, `init_method` and `device`.

    With `transformer=`, the model shares another model's transformer. Each call runs under the hooks of the model that
    was called.
    """

    #: How to read and write this architecture's Hugging Face checkpoints, if transformers has it.
    hugging_face: ClassVar[HuggingFaceFormat | None] = None

    def __init__(
        self,
        args: Any,
        transformer: BaseTransformer | None = None,
        params_dtype: torch.dtype = torch.float,
        **kwargs: Any,
    ) -> None:
        options = self._begin(args, kwargs)
        if transformer is None:
            transformer = BaseTransformer(self.config, params_dtype=params_dtype, layer_spec=self.layer_spec, **options)
        elif isinstance(transformer, BaseTransformer):
            shared = [name for name in TransformerConfig.field_names() if name not in _PER_MODEL_FIELDS]
            self.config = dataclasses.replace(
                self.config, **{name: getattr(transformer.config, name) for name in shared}
            )
            transformer.is_shared = True
        else:
            raise ConfigError(
                f"transformer= takes a BaseTransformer, such as model.transformer, not a {type(transformer).__name__}."
            )
        self.transformer = transformer
        attributes.remember_as_built(transformer)
        if transformer.is_shared:
            self.provenance.constructor_kwargs |= transformer.given_functions
        # New layers use the transformer's group until `MetaModel.__call__` returns.
        set_override(transformer.parallel_group)
        check_names(self)
        self.mixin_stack.resolve(self)

    def layer_spec(self, spec: LayerSpec) -> LayerSpec:
        """Override this to make layers differ. It gets each layer's spec, and returns it or `spec.replace(...)`."""
        return spec

    def _begin(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Build the config and everything else but the transformer, and return the keywords for the transformer."""
        args = argparse.Namespace(**args) if isinstance(args, Mapping) else args
        fields, options = _split_constructor_keywords(kwargs, self.config_class.field_names())
        super().__init__(settings.make_config(type(self), args, fields, current_group().size), args)
        _MODELS.add(self)
        return options

    def finish_construction(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Record the constructor's arguments for checkpoints. `MetaModel` calls this after the outermost `__init__`."""
        self.provenance.constructor_args, named = settings.arguments_to_record(self, args, kwargs)
        self.provenance.constructor_kwargs |= named
        self.mixin_stack.finish_construction(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _MODELS.add(self)

    # Running

    def run_with_labels(self, call: Call) -> ModelOutput:
        """Run one pass, and add the next-token loss of the call's `labels` to its output."""
        return forward_loss.with_token_loss(self, call)

    def loss(
        self,
        input_ids: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        *,
        attention_mask: Any = None,
        position_ids: torch.Tensor | None = None,
        with_heads: bool = False,
        **kw_args: Any,
    ) -> Any:
        """Return the mean next-token cross entropy, without holding the logits of the whole batch.

        `labels` [batch, length] line up with `input_ids`, unshifted, and default to them. Padding and labels of -100
        are skipped. With `with_heads`, the result is a pair of the loss and the side heads from the same pass.
        """
        self.check_predicts_tokens()
        return scoring.loss(self, input_ids, labels, position_ids, attention_mask, kw_args, with_heads)

    def log_probs(
        self,
        input_ids: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        *,
        attention_mask: Any = None,
        position_ids: torch.Tensor | None = None,
        with_heads: bool = False,
        **kw_args: Any,
    ) -> Any:
        """Return the log-probability [batch, length - 1] of each token after the first, and 0 where `loss` skips one.

        The arguments are those of `loss`.
        """
        self.check_predicts_tokens()
        return scoring.log_probs(self, input_ids, labels, position_ids, attention_mask, kw_args, with_heads)

    def side_heads(
        self,
        input_ids: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        attention_mask: Any = OMITTED,
        **kw_args: Any,
    ) -> dict[str, Any]:
        """Return the side heads of a call, the same as `model(...).heads`, without computing any logits."""
        return scoring.side_heads(self, input_ids, position_ids, attention_mask, kw_args)

    def generate(self, input_ids: Prompts, *, attention_mask: torch.Tensor | None = None, **options: Any) -> Any:
        """Continue a prompt: a text, a list of chat messages, a batch of either, or token ids [batch, length].

        Text and chats give the new text. Ids give the prompt followed by the new ids. `options` are the fields of
        `sat.generation.GenerationOptions`, and any other keyword goes to the hooks.
        """
        return Request(self.make_stepper(), input_ids, attention_mask, options).generate()

    def stream(
        self, input_ids: Prompts, *, attention_mask: torch.Tensor | None = None, **options: Any
    ) -> Iterator[Any]:
        """Generate like `generate`, but yield the result piece by piece as it is produced.

        Each piece is a string for one text, a list of strings for a batch of texts, or that step's ids [batch] for ids.
        """
        return Request(self.make_stepper(), input_ids, attention_mask, options).stream()

    @yields_to_submodule
    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        pooling: str | None = None,
        normalize: bool | None = None,
        max_length: int | None = None,
        batch_size: int = 32,
    ) -> torch.Tensor:
        """Return an embedding of each text, [texts, width], or [width] for one string. It has no gradient.

        The checkpoint's sentence-transformers files say how. Without them it is the mean of the final hidden states, or
        a decoder's last, and is not normalised.

        Args:
            prompt, prompt_name: a text to put before each text, or the name of one that the checkpoint has.
            pooling: in place of the checkpoint's: "mean", "first", "last", "max", "sqrt_mean" or "weighted_mean".
            normalize: whether the embeddings get length 1, in place of the checkpoint's choice.
            max_length: the most tokens to read of a text, in place of the checkpoint's limit.
            batch_size: the number of texts in a pass. Texts of like length go together.
        """
        return sentence_embeddings.embed(
            self,
            texts,
            prompt=prompt,
            prompt_name=prompt_name,
            pooling=pooling,
            normalize=normalize,
            max_length=max_length,
            batch_size=batch_size,
        )

    def add_tokens(self, tokens: str | Iterable[str], *, special: bool = False) -> int:
        """Add tokens to the tokenizer, the word embeddings and the head, and return how many of them were new.

        A new token takes a spare row if there is one, and starts as the mean of the others. Its rows train with a LoRA,
        added before or after. `special` tokens are left out of generated text. The model gets a new tokenizer object
        and new parameters, so make the optimizer afterwards. Under tensor parallelism, every rank must call this.
        """
        return vocabulary.add_tokens(self, tokens, special)

    # Mixins

    def train_only(self, *names: str) -> Self:
        """Freeze all parameters except those that `names` select, each a mixin's name, a module's path or a glob."""
        ownership.train_only(self, names)
        return self

    def trainable_summary(self) -> str:
        """Return a text that counts the trainable parameters in the backbone and in each mixin."""
        return ownership.summary(self)

    def fork(self, copy: Iterable[str] = ()) -> Self:
        """Return a separate model that shares this one's backbone weights, and has its own copies of the mixins.

        `copy` names further parts that the fork should not share.
        """
        return ownership.fork(self, [copy] if isinstance(copy, str) else copy)

    def explain(self) -> str:
        """Return a text that lists the mixins, hook chains and module edits, and says which fast paths are on."""
        return explain.explain(self)

    def disable_untrainable_params(self) -> None:
        """Override this to freeze parameters before training begins. By default it does nothing."""

    def make_stepper(self) -> Stepper:
        """Return the object through which generation runs this model, one decoding step at a time."""
        self.check_predicts_tokens()
        return Stepper(self)

    # Settings

    @classmethod
    def get_args(cls, **overrides: Any) -> argparse.Namespace:
        """Return this class's default settings as a Namespace, with `overrides` applied. Unknown keys are kept."""
        defaults = cls.config_class.flag_defaults() | settings.declared_defaults(cls)
        for key in overrides:
            warn_of_misspellings([key], defaults)
        return argparse.Namespace(**settings.as_dict(defaults) | overrides)

    @classmethod
    def list_avail_args(cls, print: bool = True) -> argparse.ArgumentParser:
        """Return a parser with this class's command-line flags, and print them unless `print` is False."""
        parser = settings.parser_for(cls)
        if print:
            print_parser(parser)
        return parser

    # Checkpoints

    @classmethod
    def from_pretrained(
        cls, name: str | os.PathLike[str], args: Any = None, **options: Any
    ) -> tuple[Any, argparse.Namespace]:
        """Load a checkpoint as this class, whichever class it names. The options are those of `AutoModel`."""
        return loading.from_pretrained(cls, name, args, **options)

    from_pretrained_base = from_pretrained

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        format: str = "safetensors",
        *,
        overwrite: bool = False,
        script_adds: str | Sequence[str] = (),
    ) -> None:
        """Save the config, weights, mixin recipes and tokenizer files to `folder`, atomically.

        `format` is "safetensors", "pt" for SwissArmyTransformer, or "hf" for transformers. The last two refuse a model
        that their library would compute differently. For "pt", `script_adds` names the mixins that the loading script
        adds itself. Under tensor parallelism, every rank must call this.
        """
        names = [script_adds] if isinstance(script_adds, str) else list(script_adds)
        saving.save(self, folder, format, overwrite, script_adds=names)

    def save_mixin(
        self,
        name: str,
        folder: str | os.PathLike[str],
        format: str = "safetensors",
        *,
        overwrite: bool = False,
        base: str | os.PathLike[str] | None = None,
    ) -> None:
        """Save one mixin, together with any other weights that differ from those of the base checkpoint.

        `base` names that checkpoint. By default it is one that the model was loaded from or saved to. `format="peft"`
        writes a LoRA in PEFT's format.
        """
        adapters.save_mixin(self, name, folder, format, overwrite, base)

    def load_mixin(self, name: str, folder: str | os.PathLike[str], *, strict: bool = True, **location: Any) -> None:
        """Load a mixin that `save_mixin` or PEFT wrote, and add it as `name` if the model does not have it yet.

        `folder` may also be the hub name of a PEFT adapter. With `strict=False`, the model need not have the weights
        and settings of the base that the files describe.
        """
        adapters.load_mixin(self, name, folder, location, strict)


def _split_constructor_keywords(keywords: Keywords, field_names: list[str]) -> tuple[Keywords, Keywords]:
    """Split a model constructor's keywords into config fields and options for `BaseTransformer`."""
    option_names = ["device", "layernorm", "activation_func", "init_method"]
    fields, options = {}, {}
    for given_name, value in keywords.items():
        name = FIELD_ALIASES.get(given_name, given_name)
        if name in field_names:
            fields[name] = value
        elif name in option_names:
            options[name] = value
        else:
            raise ConfigError(f"The model has no setting {name!r}.{did_you_mean(name, [*option_names, *field_names])}")
    return fields, options


def models_on(transformer: BaseTransformer) -> list[BaseModel]:
    """Return all live models that run this transformer."""
    return [model for model in _MODELS if model._modules.get("transformer") is transformer]


def get_model(args: Any, model_cls: Callable[..., _M], **kwargs: Any) -> _M:
    """Build `model_cls(args)`, cast it as `args.fp16` or `args.bf16` says, and move it to `args.device`."""
    dtype = settings.dtype_from_args(args)
    parameters = inspect.signature(getattr(model_cls, "__init__")).parameters  # noqa: B009
    if dtype is not None and "params_dtype" in parameters:
        kwargs.setdefault("params_dtype", dtype)
    return model_cls(args, **kwargs).to(device=settings.device_from_args(args), dtype=dtype)


# Users copy SwissArmyTransformer's base_model.py, and import from it what that file imports.
__getattr__ = lazy_exports(
    __name__,
    {
        "sat.model.pretrained.loading": ["AutoModel"],
        "sat.model.registry": ["model_registry"],
        "sat.transformer_defaults": ["ARGS_DEFAULT", "HOOKS_DEFAULT", "standard_attention"],
        "sat.resources": ["auto_create"],
        "sat.arguments": ["overwrite_args_by_dict", "reset_random_seed", "set_random_seed", "update_args_with_file"],
        "sat.helpers": ["check_if_zero3", "print_all", "print_rank0"],
        "sat.training.model_io": ["load_checkpoint"],
        "sat.mpu.initialize": [
            "destroy_model_parallel",
            "get_model_parallel_rank",
            "get_model_parallel_world_size",
            "get_node_rank",
            "initialize_model_parallel",
        ],
        "sat.mpu.operation": [
            "mp_merge_model_rank0",
            "mp_merge_model_send",
            "mp_split_model_rank0",
            "mp_split_model_receive",
        ],
    },
)
