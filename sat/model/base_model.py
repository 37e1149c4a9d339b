"""The model: a transformer and its mixins. Its methods are the front door to the modules that do the work."""

import argparse
import dataclasses
import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import nn

from sat._lazy import lazy_exports
from sat.checkpoint.hf_config import HuggingFaceFormat
from sat.config import TransformerConfig, warn_of_misspellings
from sat.errors import ConfigError
from sat.generation.request import Prompts, Request
from sat.helpers import print_parser
from sat.hooks.links import check_names
from sat.hooks.marks import non_conflict, replacable
from sat.model import explain, labelled, ownership
from sat.model import loss as scoring
from sat.model.call import Call
from sat.model.core import HookedModel
from sat.model.keywords import split_constructor_keywords
from sat.model.layer_spec import LayerSpec
from sat.model.mixin import BaseMixin
from sat.model.output import ModelOutput
from sat.model.pretrained import loading, mixin_files, placement, saving, settings
from sat.model.recording import attributes
from sat.model.registry import MetaModel
from sat.model.stepper import Stepper
from sat.model.transformer import BaseTransformer
from sat.mpu.initialize import current_group, set_override
from sat.ops.masks import OMITTED

__all__ = ["BaseMixin", "BaseModel", "get_model", "non_conflict", "replacable"]

_M = TypeVar("_M", bound=nn.Module)

#: What models on one shared transformer may still set for themselves.
_PER_MODEL_FIELDS = ("is_causal", "bos_token_id", "eos_token_id", "pad_token_id")
#: A transformer does not refer to its models, so that copying one does not copy them.
_MODELS: "weakref.WeakSet[BaseModel]" = weakref.WeakSet()


class BaseModel(HookedModel, metaclass=MetaModel):
    """`args` is a Namespace with any of the config's fields, or a config. A field given as a keyword wins.

    The other keywords are `activation_func`, `layernorm`, `init_method` and `device`. With `transformer=`, the model
    shares another's transformer, and each call runs under the hooks of the model that was called.
    """

    #: A subclass that transformers also has says here how to read and write its checkpoints.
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
        self.provenance.constructor_kwargs |= transformer.given_functions if transformer.is_shared else {}
        set_override(transformer.parallel_group)  # until `MetaModel.__call__` returns
        check_names(self)
        self.mixin_stack.resolve(self)

    def layer_spec(self, spec: LayerSpec) -> LayerSpec:
        """What one layer is made of. An architecture whose layers differ returns `spec.replace(...)` for some."""
        return spec

    def _begin(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Set up all but the transformer, and return the keywords that are meant for that."""
        args = argparse.Namespace(**args) if isinstance(args, Mapping) else args
        fields, options = split_constructor_keywords(kwargs, self.config_class.field_names())
        super().__init__(settings.make_config(type(self), args, fields, current_group().size), args)
        _MODELS.add(self)
        return options

    def finish_construction(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Runs when the outermost constructor has returned, with the arguments that it was given."""
        self.provenance.constructor_args, named = settings.arguments_to_record(self, args, kwargs)
        self.provenance.constructor_kwargs |= named
        self.mixin_stack.finish_construction(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _MODELS.add(self)

    # Running

    def run_with_labels(self, call: Call) -> ModelOutput:
        return labelled.with_token_loss(self, call)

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
        """The mean next-token loss, without building the full logits.

        `labels` line up with `input_ids`, which they default to. Padding and labels of -100 are skipped.
        `with_heads` gives a pair, here and in `log_probs`: the result, and the side heads from the same pass.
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
        """The log-probability [batch, length - 1] of each token after the first; 0 wherever `loss` skips."""
        self.check_predicts_tokens()
        return scoring.log_probs(self, input_ids, labels, position_ids, attention_mask, kw_args, with_heads)

    def side_heads(
        self,
        input_ids: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        attention_mask: Any = OMITTED,
        **kw_args: Any,
    ) -> dict[str, Any]:
        """`model(...).heads`, without computing any logits."""
        return scoring.side_heads(self, input_ids, position_ids, attention_mask, kw_args)

    def generate(self, input_ids: Prompts, *, attention_mask: torch.Tensor | None = None, **options: Any) -> Any:
        """Continue text or chat messages (giving the new text), a list of either, or ids (the prompt and the new ids).

        `options` are the fields of `sat.generation.GenerationOptions`. Other keywords go to the hooks.
        """
        return Request(self.make_stepper(), input_ids, attention_mask, options).generate()

    def stream(
        self, input_ids: Prompts, *, attention_mask: torch.Tensor | None = None, **options: Any
    ) -> Iterator[Any]:
        """`generate`, yielding as it goes: pieces of text, a list of pieces for a list, or each step's ids [batch]."""
        return Request(self.make_stepper(), input_ids, attention_mask, options).stream()

    # Mixins

    def train_only(self, *names: str) -> Self:
        """Freeze everything but these mixins, and the parameters under these paths or globs."""
        ownership.train_only(self, names)
        return self

    def trainable_summary(self) -> str:
        """How many parameters train, in the backbone and in each mixin."""
        return ownership.summary(self)

    def fork(self, copy: Iterable[str] = ()) -> Self:
        """A separate model over the same backbone storage, with its own mixins and its own of what `copy` names."""
        return ownership.fork(self, [copy] if isinstance(copy, str) else copy)

    def explain(self) -> str:
        """The hook chains and their owners, the module edits, and which fast paths are on or lost."""
        return explain.explain(self)

    def disable_untrainable_params(self) -> None:
        """A place for a subclass to freeze parameters before training. It does nothing here."""

    def make_stepper(self) -> Stepper:
        self.check_predicts_tokens()
        return Stepper(self)

    # Settings

    @classmethod
    def get_args(cls, **overrides: Any) -> argparse.Namespace:
        """The default settings, as a parser would give them, with `overrides`. Unknown keys are kept."""
        defaults = cls.config_class.flag_defaults() | settings.declared_defaults(cls)
        for key in overrides:
            warn_of_misspellings([key], defaults)
        return argparse.Namespace(**settings.as_dict(defaults) | overrides)

    @classmethod
    def list_avail_args(cls, print: bool = True) -> argparse.ArgumentParser:
        """A parser with this class's flags."""
        parser = settings.parser_for(cls)
        if print:
            print_parser(parser)
        return parser

    # Checkpoints

    @classmethod
    def from_pretrained(
        cls, name: str | os.PathLike[str], args: Any = None, **options: Any
    ) -> tuple[Any, argparse.Namespace]:
        """`AutoModel.from_pretrained`, building this class whichever the checkpoint names."""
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
        """Write the config, weights, mixin recipes and companion files, all at once or not at all.

        `format` is "safetensors", "pt" for SwissArmyTransformer, or "hf". The last two refuse a model that their reader
        would compute differently. For "pt", `script_adds` names the mixins that the reading script adds itself.
        Every rank of a split model must call this.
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
        """Write one mixin, with the weights that differ from its base's. `format="peft"` writes a LoRA as PEFT does.

        `base` names the checkpoint to compare with. By default it is one that the model was loaded from or saved to.
        """
        mixin_files.save_mixin(self, name, folder, format, overwrite, base)

    def load_mixin(self, name: str, folder: str | os.PathLike[str], *, strict: bool = True, **location: Any) -> None:
        """Load what `save_mixin` or PEFT wrote, adding the mixin if it is absent. A hub name finds a PEFT adapter.

        With `strict=False`, the model need not have the weights and settings of the base that the files describe.
        """
        mixin_files.load_mixin(self, name, folder, location, strict)


def models_on(transformer: BaseTransformer) -> list[BaseModel]:
    return [model for model in _MODELS if model._modules.get("transformer") is transformer]


def get_model(args: Any, model_cls: Callable[..., _M], **kwargs: Any) -> _M:
    """Build `model_cls(args)`, cast it as `args.fp16` or `args.bf16` says, and move it to `args.device`."""
    dtype = placement.dtype_from_args(args)
    parameters = inspect.signature(getattr(model_cls, "__init__")).parameters  # noqa: B009
    if dtype is not None and "params_dtype" in parameters:
        kwargs.setdefault("params_dtype", dtype)
    return model_cls(args, **kwargs).to(device=placement.device_from_args(args), dtype=dtype)


# Users copy SwissArmyTransformer's base_model.py, and import from it what that file imports.
__getattr__ = lazy_exports(
    __name__,
    {
        "sat.model.auto": ["AutoModel"],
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
