"""The transformer that every model runs: embeddings, a stack of layers and a head, each step through a hook point."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Self, TypeVar

import torch
import torch.utils.checkpoint
from torch import nn

from sat.config import TransformerConfig
from sat.errors import ConfigError, InputError, MixinError
from sat.hooks.chain import HookPlan
from sat.kernels import linear
from sat.model.binding import Binding, Frame, Hooks, bind, running, running_frames
from sat.model.inputs import Keywords, PassInputs, in_range, token_marks, tokens_of
from sat.model.layer_spec import LayerBuilder, LayerSpec
from sat.model.layers import BaseTransformerLayer
from sat.model.output import ModelOutput
from sat.model.weak_refs import Token, copy_with_references
from sat.mpu.collectives import sum_gradient_if_partial
from sat.mpu.eval_mode import Dropout
from sat.mpu.groups import current_accelerator, current_group, group_of_size, set_override, using_group
from sat.mpu.layers import InitMethod, VocabParallelEmbedding, VocabParallelHead, normal_init
from sat.mpu.random import shared_rng
from sat.mpu.sharded import ShardedModule, is_skipping_init
from sat.ops import masks
from sat.ops.cross_layer import passed_on
from sat.ops.layer_state import LayerStates
from sat.ops.layernorm import get_norm
from sat.ops.mask_arguments import ParsedMask
from sat.ops.rotary import RotaryEmbedding
from sat.ops.sequence_share import SHARE, SequenceShare
from sat.transfers import send
from sat.transformer_defaults import layer_at, standard_attention

__all__ = ["BaseTransformer", "standard_attention"]

#: Maps two of SwissArmyTransformer's constructor keywords to the config fields that they set.
FIELD_ALIASES = {"attention_dropout_prob": "attention_dropout", "output_dropout_prob": "hidden_dropout"}

_T = TypeVar("_T")


class BaseTransformer(ShardedModule):
    """The embeddings, layers and final norm of a model, which run under the hooks of the model that calls them.

    Build it from a `TransformerConfig`, from config fields as keywords, or from both. Each field is also an attribute.
    """

    word_embeddings: Any
    position_embeddings: Any
    #: The default head's own matrix, if it does not use the word embeddings.
    lm_head: Any
    is_rotary_emb: bool
    use_final_layernorm: bool
    parallel_output: bool
    checkpoint_activations: bool
    checkpoint_num_layers: int
    checkpoint_skip_layers: int
    cacheable = supports_packing = True

    def __init__(
        self,
        config: TransformerConfig | None = None,
        *,
        params_dtype: torch.dtype = torch.float,
        device: torch.device | str | int | None = None,
        layernorm: Callable[..., nn.Module] | None = None,
        activation_func: Callable[[torch.Tensor], torch.Tensor] | None = None,
        init_method: InitMethod | None = None,
        hooks: Hooks | None = None,
        layer_spec: Callable[[LayerSpec], LayerSpec] | None = None,
        **fields: Any,
    ) -> None:
        super().__init__()
        fields = {FIELD_ALIASES.get(name, name): value for name, value in fields.items()}
        config = config or TransformerConfig(model_parallel_size=current_group().size)
        self.config = config = type(config).from_args(config, **fields) if fields else config
        vars(self).update({name: getattr(config, name) for name in TransformerConfig.field_names()})
        self.parallel_group = group_of_size(config.model_parallel_size)
        binding = bind(HookPlan({}), self, bool(config.is_causal), Token())
        self._installed = Frame(dataclasses.replace(binding, table=binding.table | (hooks or {})))
        #: Whether several models share this transformer, each with its own hooks.
        self.is_shared = False
        #: The `Journal` of edits of each mixin, from all the models that share this transformer.
        self.journals: tuple[Any, ...] = ()
        if device is None and config.use_gpu_initialization:
            device = current_accelerator()
        norm = get_norm(config.layernorm_type or "layer")
        functions = {"activation_func": activation_func, "layernorm": None if layernorm is norm else layernorm}
        #: The functions that the constructor was given, which the config cannot record.
        self.given_functions = {name: function for name, function in functions.items() if function is not None}
        plain = [LayerSpec(layer_id, config) for layer_id in range(config.num_layers)]
        specs = plain if layer_spec is None else [_checked_spec(layer_spec(spec)) for spec in plain]
        #: The indices of the layers that `layer_spec` has changed.
        self.varied_layers = tuple(spec.layer_id for spec, usual in zip(specs, plain, strict=True) if spec != usual)
        with using_group(self.parallel_group):
            builder = LayerBuilder(self, plain[0], params_dtype, device, layernorm, activation_func, init_method)
            self._build(builder, specs)

    def _build(self, build: LayerBuilder, specs: list[LayerSpec]) -> None:
        config = build.config
        init = partial(normal_init, std=config.init_method_std)
        dropout = config.embedding_dropout_prob
        self.embedding_dropout = Dropout(config.hidden_dropout if dropout is None else dropout)
        self.word_embeddings = VocabParallelEmbedding(
            config.vocab_size, config.hidden_size, build.dtype, init, config.skip_init, build.device
        )
        if config.is_rotary_emb:
            self.position_embeddings = RotaryEmbedding.from_config(config, build.device)
        elif config.use_position_table is False:
            self.register_module("position_embeddings", None)
        else:
            table = torch.empty(config.max_sequence_length, config.hidden_size, dtype=build.dtype, device=build.device)
            if not (config.skip_init or is_skipping_init()):
                init(table)
            self.position_embeddings = nn.Embedding.from_pretrained(table, freeze=False)
        self.layers = nn.ModuleList(_build_layer(dataclasses.replace(build, spec=spec)) for spec in specs)
        if config.use_final_layernorm:
            self.final_layernorm = build.norm()
        self.register_module("lm_head", None)
        if config.untied_head:
            options: dict[str, Any] = {
                "params_dtype": build.dtype,
                "skip_init": config.skip_init,
                "device": build.device,
            }
            self.lm_head = VocabParallelHead(config.hidden_size, config.vocab_size, init_method=init, **options)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Self:
        return copy_with_references(self, memo)

    @property
    def transformer(self) -> "BaseTransformer":
        """The transformer itself, so that it can be passed as `self` to the functions in `HOOKS_DEFAULT`."""
        return self

    @property
    def hooks(self) -> Hooks:
        """The running model's hooks by point. `attention_fn` is always present, because the KV cache is part of it."""
        return self.frame.hooks

    @property
    def frame(self) -> Frame:
        """The hooks of this thread's current call on this transformer, or outside a call, those installed last."""
        frame = running.frame
        while frame is not None and frame.transformer is not self:
            frame = frame.outer
        return self._installed if frame is None else frame

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        attention_mask: Any = masks.OMITTED,
        *,
        output_hidden_states: bool = False,
        **kw_args: Any,
    ) -> ModelOutput:
        """Run the embeddings, the layers and the heads. `BaseModel.forward` describes the arguments."""
        hidden, layer_outputs, mask_spec = self.encode(
            input_ids, position_ids, attention_mask, kw_args, output_hidden_states
        )
        heads = self.side_heads(hidden, layer_outputs, mask_spec, kw_args)
        token_keywords = token_marks(mask_spec, hidden, kw_args) if self.frame.binding.pools else {}
        return ModelOutput([self.head(hidden, kw_args | token_keywords), *layer_outputs], heads)

    def encode(
        self,
        input_ids: torch.Tensor | None,
        position_ids: torch.Tensor | None,
        attention_mask: Any,
        extra: Keywords,
        output_hidden_states: bool = False,
    ) -> tuple[torch.Tensor, list[Keywords], ParsedMask]:
        """Run everything before the heads: the embeddings, the layers and the final norm.

        Returns the hidden states [batch, length, hidden], each layer's `output_this_layer`, and the mask spec. `extra`
        holds the call's keywords.
        """
        hidden, outputs, mask_spec, share = self.encode_share(
            input_ids, position_ids, attention_mask, extra, output_hidden_states
        )
        if share is not None:
            hidden, outputs = share.gather(hidden), share.whole_outputs(outputs, len(hidden))
        return hidden, outputs, mask_spec

    def encode_share(
        self,
        input_ids: torch.Tensor | None,
        position_ids: torch.Tensor | None,
        attention_mask: Any,
        extra: Keywords,
        output_hidden_states: bool = False,
    ) -> tuple[torch.Tensor, list[Keywords], ParsedMask, SequenceShare | None]:
        """Do `encode`, but if a mixin splits the positions among ranks, return only this rank's, and their share."""
        frame = self.frame
        inputs = PassInputs(frame.binding, frame.hooks, input_ids, position_ids, attention_mask, extra)
        inputs.check_context(getattr(self, "position_embeddings", None))
        hidden, carried = self.embed(input_ids, inputs.position_ids, extra, inputs.for_tokens)
        mask, shared = inputs.for_layers(hidden)
        share = self.position_share(hidden.size(1), extra)
        if share is not None:
            hidden, carried = share.cut(hidden), share.cut_keywords(carried, len(hidden))
            shared = share.cut_keywords(shared, len(hidden)) | {SHARE: share}
        layers = range(len(self.layers))
        hidden, _, outputs = self.run_layers(layers, hidden, mask, shared, carried, output_hidden_states)
        inputs.end()
        if self.use_final_layernorm:
            hidden = self.final_layernorm(hidden)
        return hidden, outputs, inputs.mask_spec, share

    def position_share(self, length: int, extra: Keywords) -> SequenceShare | None:
        """Return this rank's share of `length` positions in a call with these keywords, or None if it has them all."""
        choose = self.frame.binding.position_share
        return None if choose is None else choose(length, extra)

    def embed(
        self,
        input_ids: torch.Tensor | None,
        position_ids: torch.Tensor,
        extra: Keywords,
        marks: Callable[[torch.Tensor], Keywords],
    ) -> tuple[torch.Tensor, Keywords]:
        """Return the first layer's input [batch, length, hidden], and the keywords that embedding hooks left for it.

        `marks(x)` gives the keywords `real_tokens` and `document_ids` for `x`, whose length a hook may have changed.
        """
        hooks = self.hooks
        carried: Keywords = {}
        keywords = extra | {"output_cross_layer": carried}
        words, positions = hooks.get("word_embedding_forward"), hooks.get("position_embedding_forward")
        if words is None:
            hidden = extra["inputs_embeds"] if input_ids is None else self.embed_words(input_ids)
        else:
            hidden = words(input_ids, **keywords | marks(tokens_of(input_ids, extra)))
        if positions is None:
            added = self.embed_positions(position_ids)
        else:
            added = positions(position_ids, **keywords | marks(hidden))
        if added is not None:
            if added.dim() > 1 and added.size(-2) not in (1, hidden.size(1)):
                raise InputError(
                    f"There are {added.size(-2)} positions for {hidden.size(1)} embedded tokens. Check position_ids; "
                    "a hook that adds tokens must also supply their positions."
                )
            hidden = hidden + added
        if "embedding_forward" in hooks:
            hidden = hooks["embedding_forward"](hidden, **keywords | marks(hidden) | {"position_ids": position_ids})
        if self.training:
            hidden = self.embedding_dropout(hidden)
        return hidden, carried

    def embed_words(self, input_ids: torch.Tensor | None) -> torch.Tensor:
        """Look `input_ids` up in the word embeddings, without running any hook."""
        if input_ids is None:
            raise InputError("A hook embeds input_ids, but this call has none. It should use kw_args['inputs_embeds'].")
        try:
            return self.word_embeddings(in_range(input_ids, self.word_embeddings))
        except IndexError as error:
            raise InputError(
                f"input_ids run from {int(input_ids.min())} to {int(input_ids.max())}, but the vocabulary has "
                f"{self.config.vocab_size} tokens. Use the model's own tokenizer."
            ) from error

    def embed_positions(self, position_ids: torch.Tensor) -> torch.Tensor | None:
        """Look `position_ids` up in the position table, without running any hook. Return None if there is no table."""
        if self.is_rotary_emb or self.position_embeddings is None:
            return None
        try:
            return self.position_embeddings(in_range(position_ids, self.position_embeddings))
        except IndexError as error:
            raise InputError(
                f"Positions run from {int(position_ids.min())} to {int(position_ids.max())}, but the context length "
                f"is {self.config.max_sequence_length} (max_sequence_length). Shorten the input."
            ) from error

    def run_layers(
        self,
        layers: range,
        hidden: torch.Tensor,
        mask: torch.Tensor,
        shared: Keywords,
        carried: Keywords,
        keep_hidden: bool,
    ) -> tuple[torch.Tensor, Keywords, list[Keywords]]:
        """Run a range of layers, with activation checkpointing for those that ask for it.

        Every layer gets the keywords `shared`, and the first also gets `carried`. Returns the hidden states, the last
        layer's `output_cross_layer`, and each layer's `output_this_layer`.
        """
        may_recompute = shared.get("kv_cache") is None and torch.is_grad_enabled()
        outputs: list[Keywords] = []
        blocks = self.blocks(layers) if may_recompute else [(layers, False)]
        if may_recompute and shared.get("recompute_layers"):  # as a model asks of one inside it, such as its tower
            blocks = [(range(i, i + 1), True) for i in layers]
        for block, is_recomputed in blocks:
            run = self._recompute_block if is_recomputed else self._run_block
            hidden, carried, more = run(block, hidden, mask, shared, carried, keep_hidden)
            outputs += more
        return hidden, carried, outputs

    def _recompute_block(self, *arguments: Any) -> Any:
        # By the backward pass other hooks may be in effect, so the binding is captured.
        block = partial(self.running, self.frame.binding, self._run_block)
        return torch.utils.checkpoint.checkpoint(block, *arguments, use_reentrant=False)

    def _run_block(
        self,
        layers: range,
        hidden: torch.Tensor,
        mask: torch.Tensor,
        shared: Keywords,
        carried: Keywords,
        keep_hidden: bool,
    ) -> tuple[torch.Tensor, Keywords, list[Keywords]]:
        hook, cache, outputs = self.hooks.get("layer_forward"), shared.get("kv_cache"), []
        for layer_id in layers:
            own: Keywords = {}
            onward: Keywords = passed_on(carried) if carried else {}
            keywords = shared | carried | {"layer_id": layer_id, "output_this_layer": own, "output_cross_layer": onward}
            keywords["layer_states"] = LayerStates((layer_id,))  # a recomputation of the layer gets fresh states too
            layer = layer_at(self, layer_id) if hook is None else hook
            hidden, carried = layer(hidden, mask, **keywords), onward
            if isinstance(hidden, tuple):
                hidden = hidden[0]
            if hidden is None:
                raise MixinError(f"layer_forward returned None in layer {layer_id}. It must return the hidden states.")
            if cache is not None:
                cache.end_layer(layer_id, self.frame.binding.may_skip_attention)
            outputs.append(own | {"hidden_states": hidden} if keep_hidden else own)
        return hidden, carried, outputs

    def head(self, hidden: torch.Tensor, extra: Keywords) -> Any:
        """Run `final_forward` on the final hidden states, or the default projection if no mixin provides it."""
        keywords, hook = {"parallel_output": self.parallel_output} | extra, self.hooks.get("final_forward")
        if isinstance(extra.get("document_ids"), torch.Tensor):
            keywords["document_ids"] = send(extra["document_ids"], hidden.device)
        if hook is None:
            return self.project(hidden, keywords["parallel_output"])
        if self.frame.binding.head_needs_reduction:
            hidden = sum_gradient_if_partial(hidden, self.parallel_group)
        return hook(hidden, **keywords)

    def project(self, hidden: torch.Tensor, parallel_output: bool = False) -> torch.Tensor:
        """Project hidden states to logits with `lm_head`, or with the word embedding matrix if there is none."""
        if self.lm_head is not None:
            return self.lm_head(hidden, parallel_output)
        table = self.word_embeddings
        return table.project(hidden, parallel_output) if hasattr(table, "project") else linear(hidden, table.weight)

    def side_heads(
        self, hidden: torch.Tensor, layer_outputs: list[Keywords], mask: ParsedMask, extra: Keywords
    ) -> Keywords:
        """Run every `head_forward` hook, and return the results by mixin name. A returned dict keeps its own keys."""
        heads: Keywords = {}
        links = self.frame.binding.plan.heads
        token_keywords = token_marks(mask, hidden, extra) | {"layer_outputs": layer_outputs} if links else {}
        for link in links:
            result = link.function(hidden, **extra | token_keywords)
            if not isinstance(result, dict):
                result = {link.owner: result}
            for name, value in result.items():
                if name in heads:
                    raise MixinError(
                        f"{link.owner!r} returns a side head {name!r}, and so does another mixin. Rename one."
                    )
                heads[name] = value
        return heads

    def blocks(self, layers: range) -> list[tuple[range, bool]]:
        """Group `layers` into consecutive blocks, each paired with whether the backward pass recomputes it."""
        count, chosen, size = len(self.layers), self.frame.binding.recomputed, 1
        if self.checkpoint_activations:
            chosen, size = chosen | frozenset(range(count - self.checkpoint_skip_layers)), self.checkpoint_num_layers
        if not chosen:
            return [(layers, False)]
        blocks: list[tuple[range, bool]] = []
        for i in layers:
            if blocks and blocks[-1][1] == (i in chosen) and len(blocks[-1][0]) < size:
                blocks[-1] = (range(blocks[-1][0].start, i + 1), i in chosen)
            else:
                blocks.append((range(i, i + 1), i in chosen))
        return blocks

    def run_pass(self, binding: Binding, function: Callable[[], _T]) -> _T:
        """Call `function`, one forward pass, with a model's hooks in effect and the same dropout on all ranks."""
        if self.parallel_group.size == 1:
            return self.running(binding, function)
        with self._same_randomness():
            return self.running(binding, function)

    def _same_randomness(self) -> AbstractContextManager[None]:
        """Return a context in which dropout on replicated tensors is the same on all ranks, whatever their seeds."""
        config = self.config
        drops = config.hidden_dropout or config.embedding_dropout_prob or config.attention_dropout or config.drop_path
        drops = drops or config.activation_dropout or len(self.varied_layers)
        if not self.training or (torch.compiler.is_compiling() and not drops):
            return nullcontext()
        return shared_rng(self.parallel_group, next(self.parameters()).device)

    def running(self, binding: Binding, function: Callable[..., _T], *arguments: Any) -> _T:
        """Call `function` with the hooks of `binding` and this transformer's process group current in this thread."""
        frame = self.frame
        is_in_effect = frame.binding is binding and current_group() is self.parallel_group
        is_pushed = frame is not self._installed
        if is_in_effect and (is_pushed or (torch.compiler.is_compiling() and not self.is_shared)):
            return function(*arguments)
        inner, group = Frame(binding, self, running.frame), set_override(self.parallel_group)
        if not self.is_shared and binding is self._installed.binding:
            inner.hooks = self._installed.hooks  # these include any entries that the user put into `transformer.hooks`
        running.frame = inner
        try:
            return function(*arguments)
        finally:
            running.frame = inner.outer
            set_override(group)
            # Leave these hooks installed, for activation checkpoints that recompute after the call.
            if self.is_shared and not is_pushed:
                self._installed.binding, self._installed.hooks = inner.binding, inner.hooks

    def install(self, binding: Binding) -> None:
        """Put a model's changed hooks into effect, for later calls and for any call of it that this thread is in."""
        self._installed = Frame(binding)
        for frame in running_frames():
            if frame.binding.owner is binding.owner:
                frame.binding, frame.hooks = binding, dict(binding.table)


def _build_layer(build: LayerBuilder) -> nn.Module:
    if build.spec.layer is None:
        return BaseTransformerLayer(build)
    layer = build.spec.layer(build)
    if not isinstance(layer, BaseTransformerLayer):
        raise ConfigError(
            f"Layer {build.spec.layer_id} is a {type(layer).__name__}. Derive it from BaseTransformerLayer, so that "
            "hooks reach its parts."
        )
    return build.place(layer)


def _checked_spec(spec: object) -> LayerSpec:
    if not isinstance(spec, LayerSpec):
        raise ConfigError(f"layer_spec returned {spec!r}. It must return its spec, or spec.replace(...).")
    return spec
