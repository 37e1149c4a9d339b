"""`HookedModel`: a config, a transformer and its mixins. The loss, generation and loading code all work on this."""

import argparse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import nn

from sat.checkpoint.hf_config import HuggingFaceFormat
from sat.config import TransformerConfig
from sat.errors import InputError, MixinError, did_you_mean, listing
from sat.model.binding import Binding
from sat.model.inputs import Call, default_positions, to_device
from sat.model.mixin import BaseMixin
from sat.model.mixin_stack import MixinStack, finish_open_calls
from sat.model.output import ModelOutput
from sat.model.provenance import Provenance
from sat.model.transformer import BaseTransformer
from sat.model.weak_refs import copy_with_references
from sat.mpu.eval_mode import ThreadModeModule
from sat.ops.masks import OMITTED, MaskSpec

__all__ = ["HookedModel"]

_F = TypeVar("_F", bound=Callable[..., Any])


def only_translates(forward: _F) -> _F:
    """Declare that a model's own `forward` gives the same logits as the usual one, and only takes other arguments.

    The loss and generation may then bypass it, and so keep their fast paths. An override does not inherit this.
    """
    vars(forward)["only_translates"] = True
    return forward


class UnknownMixinError(MixinError, KeyError):
    """The model has no mixin of that name. It is also a KeyError, which is what SwissArmyTransformer raises."""

    __str__ = MixinError.__str__


class HookedModel(ThreadModeModule):
    """Runs a transformer under the hooks of its mixins, and adds and deletes those mixins.

    Users work with its subclass `BaseModel`, which adds construction, the loss, generation and checkpoints.
    """

    config_class: ClassVar[type[TransformerConfig]] = TransformerConfig
    #: This architecture's values for the config fields that are left as None.
    architecture_defaults: ClassVar[Mapping[str, Any]] = {}
    hugging_face: ClassVar[HuggingFaceFormat | None] = None
    #: The settings that choose the task head, and the prefix of that head's state-dict keys.
    head_settings: ClassVar[tuple[str, ...]] = ()
    head_prefix: ClassVar[str] = ""
    #: For a composite, the names of the attributes that hold its parts.
    part_names: ClassVar[tuple[str, ...]] = ()
    #: Whether it is a language model. A decoder that was built with another task head sets it to False.
    predicts_tokens: bool = True
    #: The same trait as `BaseMixin.cacheable`, for the model's own hooks and its `forward`.
    cacheable: ClassVar[bool | None] = None
    #: Whether a boolean mask pattern from the caller is true where it blocks, and not where it attends.
    true_blocks: ClassVar[bool] = False
    #: Whether this is a prefix language model, whose loss must skip the tokens that a position already sees.
    is_prefix_lm: ClassVar[bool] = False
    transformer: BaseTransformer

    def __init__(self, config: TransformerConfig, args: Any) -> None:
        super().__init__()
        self.config = config
        self.tokenizer: Any = None
        self.image_processor: Any = None
        self.mixins = nn.ModuleDict()
        self.mixin_stack = MixinStack()
        self.provenance = Provenance(args)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Self:
        return copy_with_references(self, memo)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        finish_open_calls(self)  # a stream, or logits that are yet to be read, need the weights as they are
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        finish_open_calls(self)
        super()._load_from_state_dict(*args, **kwargs)

    # Running

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.transformer.is_shared:  # a subclass's forward may call the transformer itself
            return self.transformer.running(self.binding, partial(super().__call__, *args, **kwargs))
        return super().__call__(*args, **kwargs)

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        attention_mask: Any = OMITTED,
        *,
        output_hidden_states: bool = False,
        **kw_args: Any,
    ) -> ModelOutput:
        """Run the model on `input_ids` [batch, length], and return a list of the logits and one dict for each layer.

        `attention_mask` is [batch, keys] for padding, four-dimensional for any pattern, or -1 for causal. Without one
        the architecture's default applies, and `position_ids` that start again begin a new packed document.

        Pass `inputs_embeds` [batch, length, hidden] in place of the ids, or `labels` to get `out.loss`. The hooks get
        these two and every other keyword.
        """
        input_ids, position_ids, kw_args = self.on_device(input_ids, position_ids, kw_args)
        position_ids, mask = self.complete_inputs(input_ids, position_ids, self.plain_mask(attention_mask), kw_args)
        call = Call(input_ids, position_ids, mask, kw_args, output_hidden_states)
        return self.run_call(call) if kw_args.get("labels") is None else self.run_with_labels(call)

    def plain_mask(self, mask: Any) -> Any:
        """Return a caller's mask in the form where 1 attends, if this model takes it in another."""
        if self.true_blocks and isinstance(mask, torch.Tensor) and mask.dtype is torch.bool and mask.dim() == 4:
            return (~mask).to(self.dtype)
        return mask

    def complete_inputs(
        self, input_ids: torch.Tensor | None, position_ids: Any, mask: Any, keywords: dict[str, Any]
    ) -> tuple[Any, Any]:
        """Return the positions and the mask of a pass. Override this if an architecture has defaults of its own.

        A call, the loss and generation all come through here, the last two with a causal `MaskSpec` as the mask. It
        may run again on its own result, which it must then leave as it is.
        """
        return position_ids, mask

    def run_call(self, call: Call) -> ModelOutput:
        """Run one pass of the transformer under this model's hooks."""
        inputs = (call.input_ids, call.position_ids, call.attention_mask)
        run = partial(self.transformer, *inputs, output_hidden_states=call.output_hidden_states, **call.keywords)
        return self.transformer.run_pass(self.binding, run)

    def run_with_labels(self, call: Call) -> ModelOutput:
        """Run one pass, and add the loss for `call.keywords["labels"]` to its output. Subclasses define that loss."""
        raise NotImplementedError

    def on_device(self, *inputs: Any) -> list[Any]:
        """Return `inputs` with their CPU tensors moved to the weights' device. A dict is read as a call's keywords."""
        for weight in self.transformer.parameters():  # FSDP may have taken them all away
            if weight.device.type in ("cpu", "meta"):
                break
            return [to_device(value, weight.device) for value in inputs]
        return list(inputs)

    @property
    def binding(self) -> Binding:
        """The model's resolved hooks. Inside a call of this model, they are those that the call began with."""
        latest, frame = self.mixin_stack.binding, self.transformer.frame
        is_in_own_call = frame.transformer is not None and frame.binding.owner is latest.owner
        return frame.binding if is_in_own_call else latest

    @property
    def device(self) -> Any:
        """The device of the transformer's weights."""
        return vars(self)["device"] if "device" in vars(self) else self.first_weight().device

    @device.setter
    def device(self, value: Any) -> None:
        vars(self)["device"] = value  # models written for SwissArmyTransformer assign `self.device`

    @property
    def dtype(self) -> Any:
        """The dtype of the transformer's weights."""
        return vars(self)["dtype"] if "dtype" in vars(self) else self.first_weight().dtype

    @dtype.setter
    def dtype(self, value: Any) -> None:
        vars(self)["dtype"] = value

    def first_weight(self) -> torch.Tensor:
        """Return the transformer's first parameter, which shows the model's device and dtype."""
        return next(self.transformer.parameters())

    def current_config(self) -> TransformerConfig:
        """Return the config as the model now stands. Subclasses override this if they can change after construction."""
        return self.config

    def longest_input(self) -> int:
        """Return the most tokens that one sequence can have, or 0 if there is no limit."""
        table: Any = getattr(self.transformer, "position_embeddings", None)
        if "position_ids_forward" not in self.hooks or not isinstance(table, nn.Embedding):
            return self.config.max_sequence_length
        # Ask the hook for a first token's position, which may be above 0, as in RoBERTa.
        token = torch.full((1, 1), self.config.vocab_size - 1)
        return table.num_embeddings - int(default_positions(self.binding.table, token, MaskSpec(), 0, {}))

    def check_predicts_tokens(self) -> None:
        """Raise unless this is a language model that predicts the next token, as generation and its loss need."""
        if not self.predicts_tokens:
            raise InputError(f"{type(self).__name__} does not predict the next token. Call the model for its output.")

    @classmethod
    def class_for(cls, config: Mapping[str, Any]) -> Any:
        """Return the class that loads a checkpoint with this config, which is in sat's format or Hugging Face's.

        Override this if the config chooses a subclass, as LLaVA's does by naming the family of its text model.
        """
        return cls

    @classmethod
    def add_model_specific_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Add this class's own command-line flags to `parser`. Checkpoints store the settings declared here."""
        return cls.config_class.add_flags(parser, skip=TransformerConfig.flag_names())

    # The model and its parts

    def submodels(self) -> dict[str, Any]:
        """Return a composite's parts and then the model itself, each under the prefix of its state-dict keys."""
        return {f"{name}.": getattr(self, name) for name in self.part_names} | {"": self}

    def leaf_models(self) -> list[Any]:
        """Return the models that have a transformer of their own: a composite's parts, or else this model alone."""
        return [getattr(self, name) for name in self.part_names] or [self]

    def holder_of(self, name: str) -> tuple[Any, str]:
        """Split a name such as "encoder.lora" into the part that it leads to and the rest. Others stay with `self`."""
        if isinstance(name, str):  # `add_mixin` explains any other type
            part, _, rest = name.partition(".")
            if rest and part in self.part_names:
                return getattr(self, part), rest
        return self, name

    # Mixins

    def named_mixins(self) -> dict[str, Any]:
        """Return all mixins by name, in the order that they were added. A part's are named like "encoder.lora"."""
        if not self.part_names:
            return dict(self.mixins.items())
        found = {}
        for prefix, model in self.submodels().items():
            for name, mixin in model.mixins.items():
                found[prefix + name] = mixin
        order = {name: entry.order for name, entry in self.mixin_stack.all_entries().items()}
        return {name: found[name] for name in sorted(found, key=lambda name: order.get(name, 0))}

    def get_mixin(self, name: str) -> Any:
        """Return the mixin that was added under this name."""
        known = self.named_mixins()
        if name not in known:
            raise UnknownMixinError(
                f"The model has no mixin {name!r}.{did_you_mean(name, known)} It has: {listing(known) or 'none'}."
            )
        return known[name]

    def add_mixin(
        self, name: str, new_mixin: BaseMixin, reinit: bool = False, *, replaces: str | Sequence[str] = ()
    ) -> None:
        """Add a mixin under `name`. If that fails, the model is left as it was.

        `reinit=True` also runs the mixin's `reinit`. `replaces` names the mixins whose hooks the new one may replace,
        where two providers of one point would otherwise be a conflict.
        """
        holder, own = self.holder_of(name)
        holder.mixin_stack.add(holder, own, new_mixin, reinit, replaces)

    def del_mixin(self, name: str) -> None:
        """Remove a mixin and its hooks, and undo the edits that it made in `attach`."""
        self.get_mixin(name)
        holder, own = self.holder_of(name)
        holder.mixin_stack.delete(holder, own)

    @contextmanager
    def using(self, **mixins: BaseMixin) -> Iterator[Self]:
        """Add the mixins, each under its keyword, for the length of a `with` block."""
        with ExitStack() as cleanup:
            for name, mixin in mixins.items():
                if name in self.named_mixins():
                    raise MixinError(f"The model already has a mixin {name!r}. Use another name.")
                self.add_mixin(name, mixin)
                cleanup.callback(self.del_mixin, name)
            yield self

    def reinit(self, mixin_names: Iterable[str] | str | None = None) -> None:
        """Call the `reinit` method of the named mixins, or of all mixins."""
        chosen = self.named_mixins() if mixin_names is None else mixin_names
        names = [chosen] if isinstance(chosen, str) else list(chosen)
        for name in names:
            self.get_mixin(name)
        for holder, own in map(self.holder_of, names):
            holder.mixin_stack.reinit(holder, own)
        self.mixin_stack.resolve(self)

    def collect_hooks_(self) -> Mapping[str, Callable[..., Any]]:
        """Collect the hooks again, and return them. This is needed only after changing a mixin's hook by hand."""
        self.mixin_stack.resolve(self)
        return self.hooks

    @property
    def hooks(self) -> Mapping[str, Callable[..., Any]]:
        """The resolved chain of hooks, as one callable, for each point that a mixin or the model overrides."""
        binding = self.binding
        return MappingProxyType({point: binding.table[point] for point in binding.plan.chains})

    @property
    def hook_origins(self) -> dict[str, str]:
        """For each overridden point, the owners of its hooks from the outermost in, such as "b -> a -> default"."""
        return {point: chain.origin for point, chain in self.binding.plan.chains.items()}
