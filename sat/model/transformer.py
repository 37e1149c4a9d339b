"""The one transformer: embed, run the layers, project. Every step passes through a hook point."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import nn

from sat.config import TransformerConfig
from sat.errors import InputError, MixinError
from sat.hooks.plan import HookPlan
from sat.kernels import linear
from sat.kernels.memory import release_freed_memory
from sat.model.assembly.binding import Binding, Hooks, bind
from sat.model.keywords import FIELD_ALIASES, Keywords, warn_of_slips
from sat.model.layers import BaseTransformerLayer, Parts
from sat.model.output import ModelOutput
from sat.mpu.group import WHOLE, current_accelerator
from sat.mpu.initialize import current_group, group_of_size, set_override, using_group
from sat.mpu.layers import InitMethod, VocabParallelEmbedding, VocabParallelHead, normal_init
from sat.mpu.mappings import sum_gradient_if_partial
from sat.mpu.random import shared_rng
from sat.mpu.sharded import ShardedModule, is_skipping_init, shape_of
from sat.ops import masks
from sat.ops.activations import get_activation
from sat.ops.layernorm import LayerNorm, RMSNorm
from sat.ops.rotary import RotaryEmbedding
from sat.transformer_defaults import layer_at, standard_attention

__all__ = ["BaseTransformer", "standard_attention"]

_T = TypeVar("_T")


class _Active:
    """The binding that a transformer is running under."""

    def __init__(self, binding: Binding) -> None:
        self.binding, self.hooks = binding, dict(binding.table)
        self.shared, self.depth = False, 0
        #: The edits of every mixin, whichever of the sharing models has it.
        self.journals: list[Any] = []


@dataclasses.dataclass
class Stage:
    """The layers that this rank runs in a pipeline."""

    layers: range
    #: The hidden states and `output_cross_layer` of the stage before, in place of the embeddings.
    received: tuple[torch.Tensor, Keywords] | None = None
    passes: int = 0


class HandOver(BaseException):
    """Ends a pass on a stage that is not the last, from under whatever code called the model."""

    def __init__(self, hidden: torch.Tensor, carried: Keywords) -> None:
        self.hidden, self.carried = hidden, carried


class BaseTransformer(ShardedModule):
    """Built from a `TransformerConfig`, from its fields as keywords, or from both. The fields are also attributes."""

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
    _stage: Stage | None = None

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
        **fields: Any,
    ) -> None:
        super().__init__()
        fields = {FIELD_ALIASES.get(name, name): value for name, value in fields.items()}
        config = config or TransformerConfig(model_parallel_size=current_group().size)
        self.config = config = type(config).from_args(config, **fields) if fields else config
        vars(self).update({name: getattr(config, name) for name in TransformerConfig.field_names()})
        self.parallel_group = group_of_size(config.model_parallel_size)
        binding = bind(HookPlan({}), self, bool(config.is_causal))
        self._active = _Active(dataclasses.replace(binding, table=binding.table | (hooks or {})))
        if device is None and config.use_gpu_initialization:
            device = current_accelerator()
        norm = RMSNorm if config.layernorm_type == "rms" else LayerNorm
        functions = {"activation_func": activation_func, "layernorm": None if layernorm is norm else layernorm}
        self._functions = {name: function for name, function in functions.items() if function is not None}
        activation = activation_func or get_activation(config.hidden_act or "gelu_tanh")
        with using_group(self.parallel_group):
            self._build(Parts(config, params_dtype, device, layernorm or norm, activation, init_method))

    def _build(self, parts: Parts) -> None:
        config = parts.config
        init = partial(normal_init, std=config.init_method_std)
        dropout = config.embedding_dropout_prob
        self.embedding_dropout = nn.Dropout(config.hidden_dropout if dropout is None else dropout)
        self.word_embeddings = VocabParallelEmbedding(
            config.vocab_size, config.hidden_size, parts.dtype, init, config.skip_init, parts.device
        )
        if config.is_rotary_emb:
            self.position_embeddings = RotaryEmbedding.from_config(config, parts.device)
        elif config.use_position_table is False:
            self.register_module("position_embeddings", None)
        else:
            table = torch.empty(config.max_sequence_length, config.hidden_size, dtype=parts.dtype, device=parts.device)
            if not (config.skip_init or is_skipping_init()):
                init(table)
            self.position_embeddings = nn.Embedding.from_pretrained(table, freeze=False)
        self.layers = nn.ModuleList(BaseTransformerLayer(self, i, parts) for i in range(config.num_layers))
        if config.use_final_layernorm:
            self.final_layernorm = parts.norm()
        self.register_module("lm_head", None)
        if config.untied_head:
            options = {"params_dtype": parts.dtype, "skip_init": config.skip_init, "device": parts.device}
            self.lm_head = VocabParallelHead(config.hidden_size, config.vocab_size, init_method=init, **options)

    @property
    def transformer(self) -> "BaseTransformer":
        """Itself, so that it can be the first argument of a default."""
        return self

    @property
    def hooks(self) -> Hooks:
        """The running model's hooks by point. `attention_fn` is always there, because the cache is a link of it."""
        return self._active.hooks

    def forward(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor | None = None,
        attention_mask: Any = masks.OMITTED,
        *,
        output_hidden_states: bool = False,
        **kw_args: Any,
    ) -> ModelOutput:
        """See `BaseModel.forward`."""
        hidden, layer_outputs, meaning = self.encode(
            input_ids, position_ids, attention_mask, kw_args, output_hidden_states
        )
        heads = self.side_heads(hidden, layer_outputs, meaning, kw_args)
        told = {"real_tokens": masks.real_tokens(meaning, hidden)} if self._active.binding.pools else {}
        return ModelOutput([self.head(hidden, kw_args | told), *layer_outputs], heads)

    def encode(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor | None,
        attention_mask: Any,
        extra: Keywords,
        output_hidden_states: bool = False,
    ) -> tuple[torch.Tensor, list[Keywords], masks.Padding | torch.Tensor]:
        """The hidden states [batch, length, hidden] after the final norm, each layer's side outputs, and the mask."""
        if not isinstance(input_ids, torch.Tensor) or input_ids.dim() < 2 or input_ids.size(0) == 0:
            found = (
                f"has shape {list(input_ids.shape)}"
                if isinstance(input_ids, torch.Tensor)
                else f"is a {type(input_ids).__name__}"
            )
            raise InputError(f"input_ids must be a tensor of shape [batch, length], but it {found}.")
        batch, length = input_ids.shape[:2]
        if extra and not torch.compiler.is_compiling():
            warn_of_slips(tuple(extra), self._active.binding.foreign)
        cache = extra.get("kv_cache")
        past = 0 if cache is None else cache.length
        if cache is None and self._active.binding.reads_mems and extra.get("mems") is not None:
            past = extra["mems"].size(2)
        causal, meaning = self._active.binding.causal, None
        if position_ids is None:
            meaning = masks.read_mask(
                attention_mask, positions_given=False, causal=causal, batch=batch, queries=length, past=past
            )
            position_ids = default_positions(self.hooks, input_ids, meaning, past, extra)
            self._check_context(position_ids, past + length)
        if cache is not None:
            cache._begin(length)

        stage = self._stage
        hidden, carried = (stage and stage.received) or self.embed(input_ids, position_ids, extra)
        if hidden.size(1) == 0:
            raise InputError(f"input_ids has shape {list(input_ids.shape)}. Give it at least one token.")
        if meaning is None:  # only now is it known how many positions the embedding hooks made
            meaning = masks.read_mask(
                attention_mask,
                positions_given=True,
                causal=causal,
                batch=hidden.size(0),
                queries=hidden.size(1),
                past=past,
            )
        mask = masks.build_mask(meaning, hidden.size(1), past, hidden)
        key_positions = masks.default_positions(meaning, past + hidden.size(1), 0, hidden.device)
        shared = extra | {"position_ids": position_ids, "key_positions": key_positions, "known_masks": (mask,)}
        if extra.get("cross_attention_mask") is not None:
            cross = masks.build_cross_mask(extra["cross_attention_mask"], hidden.size(0), hidden.size(1), hidden)
            shared |= {"cross_attention_mask": cross.tensor, "known_masks": (mask, cross)}

        outputs: list[Keywords] = []
        for layers, recompute in self._blocks(cache is None and torch.is_grad_enabled()):
            run = partial(self._recomputed, self._active.binding) if recompute else self.run_layers
            hidden, carried, more = run(layers, hidden, mask.tensor, shared, carried, output_hidden_states)
            outputs += more
        if cache is not None:
            cache._commit()
        if stage is not None:
            stage.passes += 1
            if stage.layers.stop < len(self.layers):
                raise HandOver(hidden, carried)
        return self.final_layernorm(hidden) if self.use_final_layernorm else hidden, outputs, meaning

    def _check_context(self, position_ids: torch.Tensor, keys: int) -> None:
        """On an accelerator a bad index is no exception but the end of the process, so look before it happens."""
        table: Any = getattr(self, "position_embeddings", None)
        is_stock = isinstance(table, nn.Embedding) and "position_embedding_forward" not in self.hooks
        is_stock = is_stock and table.weight.numel() > 0  # another stage, or ZeRO-3, may hold it
        if (
            is_stock
            and (keys > len(table.weight) or "position_ids_forward" in self.hooks)
            and not torch.compiler.is_compiling()
            and int(position_ids.max()) >= len(table.weight)
        ):
            raise InputError(
                f"The input has {keys} positions, numbered up to {int(position_ids.max())}, but the context length "
                f"is {len(table.weight)} (max_sequence_length). Shorten it."
            )

    def embed(
        self, input_ids: torch.Tensor, position_ids: torch.Tensor, extra: Keywords
    ) -> tuple[torch.Tensor, Keywords]:
        """The first layer's input, and the keywords that the embedding hooks left for it."""
        hooks = self.hooks
        carried: Keywords = {}
        keywords = extra | {"output_cross_layer": carried}
        words, positions = hooks.get("word_embedding_forward"), hooks.get("position_embedding_forward")
        hidden = self.embed_words(input_ids) if words is None else words(input_ids, **keywords)
        added = self.embed_positions(position_ids) if positions is None else positions(position_ids, **keywords)
        if added is not None:
            if added.dim() > 1 and added.size(-2) not in (1, hidden.size(1)):
                raise InputError(
                    f"There are {added.size(-2)} positions for {hidden.size(1)} embedded tokens. Check position_ids; "
                    "a hook that adds tokens must also supply their positions."
                )
            hidden = hidden + added
        if "embedding_forward" in hooks:
            hidden = hooks["embedding_forward"](hidden, **keywords | {"position_ids": position_ids})
        return self.embedding_dropout(hidden) if self.training else hidden, carried

    def embed_words(self, input_ids: torch.Tensor) -> torch.Tensor:
        try:
            return self.word_embeddings(_in_range(input_ids, self.word_embeddings))
        except IndexError as error:
            raise InputError(
                f"input_ids run from {int(input_ids.min())} to {int(input_ids.max())}, but the vocabulary has "
                f"{self.config.vocab_size} tokens. Use the model's own tokenizer."
            ) from error

    def embed_positions(self, position_ids: torch.Tensor) -> torch.Tensor | None:
        if self.is_rotary_emb or self.position_embeddings is None:
            return None
        try:
            return self.position_embeddings(_in_range(position_ids, self.position_embeddings))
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
        """The hidden states after `layers`, the keywords for the next layer, and each layer's side outputs."""
        hook, cache, outputs = self.hooks.get("layer_forward"), shared.get("kv_cache"), []
        for layer_id in layers:
            if layer_id % 4 == 3 and cache is None:  # not every layer, since released pages must be faulted in again
                release_freed_memory(hidden, self.layers[layer_id])
            own: Keywords = {}
            onward: Keywords = {}
            keywords = shared | carried | {"layer_id": layer_id, "output_this_layer": own, "output_cross_layer": onward}
            result = (layer_at(self, layer_id) if hook is None else hook)(hidden, mask, **keywords)
            hidden, carried = result[0] if isinstance(result, tuple) else result, onward
            if hidden is None:
                raise MixinError(f"layer_forward returned None in layer {layer_id}. It must return the hidden states.")
            if cache is not None:
                cache._end_layer(layer_id)
            outputs.append(own | {"hidden_states": hidden} if keep_hidden else own)
        return hidden, carried, outputs

    def head(self, hidden: torch.Tensor, extra: Keywords) -> Any:
        """The result of `final_forward`."""
        keywords, hook = {"parallel_output": self.parallel_output} | extra, self.hooks.get("final_forward")
        if hook is None:
            return self.project(hidden, keywords["parallel_output"])
        if self._active.binding.foreign_head:
            hidden = sum_gradient_if_partial(hidden, self.parallel_group)
        return hook(hidden, **keywords)

    def project(self, hidden: torch.Tensor, parallel_output: bool = False) -> torch.Tensor:
        """The default head's logits."""
        if self.lm_head is not None:
            return self.lm_head(hidden, parallel_output)
        table = self.word_embeddings
        return table.project(hidden, parallel_output) if hasattr(table, "project") else linear(hidden, table.weight)

    def side_heads(
        self, hidden: torch.Tensor, layer_outputs: list[Keywords], mask: masks.Padding | torch.Tensor, extra: Keywords
    ) -> Keywords:
        """Each `head_forward`'s output, under its owner's name or under the keys of the dict that it returns."""
        heads: Keywords = {}
        links = self._active.binding.plan.heads
        told = {"real_tokens": masks.real_tokens(mask, hidden), "layer_outputs": layer_outputs} if links else {}
        for link in links:
            result = link.function(hidden, **extra | told)
            for name, value in (result if isinstance(result, dict) else {link.owner: result}).items():
                if name in heads:
                    raise MixinError(
                        f"{link.owner!r} returns a side head {name!r}, and so does another mixin. Rename one."
                    )
                heads[name] = value
        return heads

    def _blocks(self, may_recompute: bool) -> list[tuple[range, bool]]:
        """Runs of layers, each with whether it is recomputed."""
        count, chosen, size = len(self.layers), self._active.binding.recomputed, 1
        if self.checkpoint_activations:
            chosen, size = chosen | frozenset(range(count - self.checkpoint_skip_layers)), self.checkpoint_num_layers
        own = range(count) if self._stage is None else self._stage.layers
        if not (may_recompute and chosen):
            return [(own, False)]
        blocks: list[tuple[range, bool]] = []
        for i in own:
            if blocks and blocks[-1][1] == (i in chosen) and len(blocks[-1][0]) < size:
                blocks[-1] = (range(blocks[-1][0].start, i + 1), i in chosen)
            else:
                blocks.append((range(i, i + 1), i in chosen))
        return blocks

    def _recomputed(self, binding: Binding, *arguments: Any) -> Any:
        # By the backward pass another model may hold a shared transformer, so the binding is captured.
        return torch.utils.checkpoint.checkpoint(self._under, binding, self.run_layers, *arguments, use_reentrant=False)

    def _call_as(self, binding: Binding, function: Callable[[], _T]) -> _T:
        """Run a whole pass for the model that `binding` belongs to."""
        if self.parallel_group.size == 1:
            return self._under(binding, function)
        with self._same_randomness():
            return self._under(binding, function)

    def _same_randomness(self) -> AbstractContextManager[None]:
        """Dropout on whole tensors must agree across ranks, whatever each has drawn or been seeded with."""
        config = self.config
        drops = config.hidden_dropout or config.embedding_dropout_prob or config.attention_dropout or config.drop_path
        drops = drops or config.activation_dropout
        if not self.training or (torch.compiler.is_compiling() and not drops):
            return nullcontext()
        return shared_rng(self.parallel_group, next(self.parameters()).device)

    def _under(self, binding: Binding, function: Callable[..., _T], *arguments: Any) -> _T:
        active = self._active
        is_current = active.binding is binding and current_group() is self.parallel_group
        if is_current and (not active.shared or (active.depth and torch.compiler.is_compiling())):
            return function(*arguments)
        previous, group = (active.binding, active.hooks), set_override(self.parallel_group)
        active.binding, active.hooks, active.depth = binding, dict(binding.table), active.depth + 1
        try:
            return function(*arguments)
        finally:
            set_override(group)
            active.depth -= 1
            # The last caller's hooks stay on a shared transformer, for checkpoints that hooks took themselves.
            if active.depth or not active.shared:
                active.binding, active.hooks = previous

    def _install(self, binding: Binding) -> None:
        self._active.binding, self._active.hooks = binding, dict(binding.table)


def _in_range(ids: torch.Tensor, table: Any) -> torch.Tensor:
    """Raise as the CPU does. On an accelerator a bad index would end the process, before anything could be saved."""
    is_stock = type(table) in (nn.Embedding, VocabParallelEmbedding)
    if is_stock and not (ids.is_cpu or ids.is_meta or torch.compiler.is_compiling()):
        rows = table.num_embeddings if getattr(table, "parallel_group", WHOLE).size > 1 else shape_of(table.weight)[0]
        if bool(((ids < 0) | (ids >= rows)).any()):
            raise IndexError
    return ids


def default_positions(
    hooks: Hooks, input_ids: torch.Tensor, meaning: masks.Padding | torch.Tensor, past: int, extra: Keywords
) -> torch.Tensor:
    """The `position_ids` of a call that gives none."""
    position_ids = masks.default_positions(meaning, input_ids.size(1), past, input_ids.device)
    if "position_ids_forward" not in hooks:
        return position_ids
    told = {"input_ids": input_ids, "real_tokens": masks.real_tokens(meaning, input_ids)}
    return hooks["position_ids_forward"](position_ids, **extra | told)
