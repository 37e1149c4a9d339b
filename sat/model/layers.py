"""One transformer layer, and its self and cross attention. `mlp.py` has its MLP.

Each part's `forward` runs the hook at its hook point, if there is one. Its `compute` does the default work.
"""

from typing import Any

import torch
from torch import nn

from sat.errors import ConfigError, InputError
from sat.kernels.memory import release_freed_memory
from sat.model.layer_parts import FeedForward, LayerPart, TokenMixer, Transformer
from sat.model.layer_spec import LayerBuilder
from sat.model.mlp import MLP
from sat.mpu.eval_mode import Dropout
from sat.mpu.layers import RowParallelLinear
from sat.ops.layer_state import run_with_own_state
from sat.ops.layernorm import apply_norm
from sat.ops.rotary import RotaryEmbedding, rotary_settings
from sat.ops.sequence_share import sequence_group
from sat.torch_private import callee
from sat.transformer_defaults import unwrapped_part

__all__ = ["MLP", "BaseTransformerLayer", "CrossAttention", "FeedForward", "SelfAttention", "TokenMixer"]

#: The parts of each fused projection, one letter for each.
PART_NAMES = {"query_key_value": "qkv", "key_value": "kv"}


class _Attention(LayerPart):
    """What self and cross attention share: the head counts, the `attention_fn` chain and the output projection."""

    dense: RowParallelLinear

    def __init__(self, build: LayerBuilder, head_size: int, key_heads: int) -> None:
        super().__init__(build)
        config = build.config
        self.hidden_size, self.num_attention_heads = config.hidden_size, config.num_attention_heads
        self.hidden_size_per_attention_head, self.num_multi_query_heads = head_size, key_heads
        self.inner_hidden_size = self.num_attention_heads * head_size
        self.attention_dropout = Dropout(config.attention_dropout)
        self.output_dropout = Dropout(config.hidden_dropout)

    @property
    def num_attention_heads_per_partition(self) -> int:
        return self.num_attention_heads // self.parallel_group.size

    @property
    def num_multi_query_heads_per_partition(self) -> int:
        return self.num_multi_query_heads // self.parallel_group.size

    @property
    def hidden_size_per_partition(self) -> int:
        return self.inner_hidden_size // self.parallel_group.size

    def _transpose_for_scores(self, x: torch.Tensor) -> torch.Tensor:
        """Reshape [batch, length, heads * head size] to [batch, heads, length, head size]."""
        return x.view(*x.shape[:-1], -1, self.hidden_size_per_attention_head).transpose(1, 2)

    def _attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor,
        kw_args: dict[str, Any],
        gate: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Run `attention_fn`, multiply by any `gate` [batch, length, heads * head size], and project back."""
        kw_args.setdefault("layer_id", self.layer_id)
        attention_fn = self.hooks.get("attention_fn")
        if attention_fn is None:  # not `or`: torch 2.8 cannot compile the truth of a partial
            attention_fn = self.transformer.frame.binding.table["attention_fn"]
        context = attention_fn(query, key, value, mask, self.attention_dropout if self.training else None, **kw_args)
        context = context.transpose(1, 2).flatten(2)
        output = callee(self, "dense")(context if gate is None else context * gate)
        return self.output_dropout(output) if self.training else output


class SelfAttention(_Attention, TokenMixer):
    """Multi-head or grouped-query self attention, with a fused QKV projection and optional rotary positions.

    A subclass that gets its values, or also its keys, in another way passes the `parts` "qk" or "q".
    """

    cacheable = supports_packing = supports_sequence_parallelism = True
    #: How many vectors the fused projection makes for each query head. A subclass may add one, such as a gate.
    vectors_per_query = 1

    def __init__(self, build: LayerBuilder, parts: str = "qkv") -> None:
        config = build.config
        super().__init__(build, config.head_size, config.num_multi_query_heads)
        heads, size = self.num_attention_heads, config.head_size
        key_heads = self.num_multi_query_heads or heads
        stride = [self.vectors_per_query * heads, key_heads, key_heads][: len(parts)]
        self.query_key_value = build.column(
            self, "query_key_value", config.hidden_size, sum(stride) * size, stride=stride, unit=size
        )
        self.dense = build.row(self, "dense", self.inner_hidden_size, unit=size)
        model = build.transformer.config
        #: Whether this layer has the model's rotary settings, and so can use the model's rotary module.
        self._follows_model = config.is_rotary_emb == model.is_rotary_emb and rotary_settings(
            config
        ) == rotary_settings(model)
        if config.is_rotary_emb and not self._follows_model:
            self.rotary_emb = RotaryEmbedding.from_config(config, build.device, persistent=False)

    @property
    def stride(self) -> int | list[int]:
        """How the fused projection splits into Q, K and V: 3 for equal parts, or else this rank's three head counts."""
        key_heads = self.num_multi_query_heads_per_partition
        return [self.num_attention_heads_per_partition, key_heads, key_heads] if key_heads else 3

    def compute(self, hidden_states: torch.Tensor, mask: torch.Tensor, **kw_args: Any) -> torch.Tensor:
        """Project [batch, length, hidden] to Q, K and V, rotate Q and K, run `attention_fn`, and project back."""
        heads = self.num_attention_heads_per_partition
        key_heads = self.num_multi_query_heads_per_partition or heads
        fused, sizes = callee(self, "query_key_value")(hidden_states), (heads, key_heads, key_heads)
        fused = fused.view(*fused.shape[:-1], -1, self.hidden_size_per_attention_head)
        if fused.requires_grad:  # split first, so that backward joins the gradients in the projection's own layout
            query, key, value = (part.transpose(1, 2) for part in fused.split_with_sizes(sizes, 2))
        else:
            query, key, value = fused.transpose(1, 2).split_with_sizes(sizes, 1)
        rotary = self._rotary()
        if rotary is not None:
            query, key = rotary(query, key, kw_args["position_ids"])
        return self._attend(query, key, value, mask, kw_args)

    def _rotary(self) -> Any:
        if not self._follows_model:
            return self._modules.get("rotary_emb")
        transformer = self.transformer
        return callee(transformer, "position_embeddings") if transformer.is_rotary_emb else None


class CrossAttention(_Attention):
    """Attention from a decoder's hidden states to an encoder's output."""

    hook_point = "cross_attention_forward"
    cacheable = supports_packing = True

    def __init__(self, build: LayerBuilder) -> None:
        config = build.config
        size = config.cross_hidden_size_per_attention_head or config.hidden_size // config.num_attention_heads
        super().__init__(build, size, config.cross_num_multi_query_heads)
        keys = (self.num_multi_query_heads or self.num_attention_heads) * size
        width = config.cross_attn_hidden_size or config.hidden_size
        self.query = build.column(self, "query", config.hidden_size, self.inner_hidden_size, unit=size)
        self.key_value = build.column(self, "key_value", width, 2 * keys, stride=2, unit=size)
        self.dense = build.row(self, "dense", self.inner_hidden_size, unit=size)

    def forward(
        self,
        hidden_states: torch.Tensor,
        cross_attention_mask: torch.Tensor | None = None,
        encoder_outputs: Any = None,
        **kw_args: Any,
    ) -> torch.Tensor:
        """Run the `cross_attention_forward` hook if there is one, and otherwise `compute`. No mask means all keys."""
        mask = hidden_states.new_ones(1, 1) if cross_attention_mask is None else cross_attention_mask
        hook = self.hooks.get("cross_attention_forward")
        if hook is None:
            return self.compute(hidden_states, mask, encoder_outputs, **kw_args)
        self._set_layer_id("cross_attention", kw_args)
        return hook(hidden_states, mask, encoder_outputs, **kw_args)

    def compute(
        self, hidden_states: torch.Tensor, mask: torch.Tensor, encoder_outputs: Any, **kw_args: Any
    ) -> torch.Tensor:
        """Attend to `encoder_outputs`: a tensor [batch, keys, width], or a projected (keys, values) pair per layer."""
        if isinstance(encoder_outputs, torch.Tensor):
            key, value = self.keys_and_values(encoder_outputs)
        else:
            key, value = encoder_outputs[kw_args.get("layer_id", self.layer_id)]
        query = self._transpose_for_scores(self.query(hidden_states))
        return self._attend(query, key, value, mask, kw_args | {"cross_attention": True, "mem_cross": (key, value)})

    def keys_and_values(self, encoder_outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Project the encoder's output to keys and values, each [batch, heads, keys, head size]."""
        key, value = (self._transpose_for_scores(x) for x in self.key_value(encoder_outputs).chunk(2, dim=-1))
        return key, value


class BaseTransformerLayer(LayerPart):
    """One transformer layer: attention, optional cross attention and an MLP, each with a norm and a residual.

    Calling a layer does not run the `layer_forward` hook, so that hook can call the layer itself.
    """

    cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(build)
        config = build.config
        self.layernorm_order, self.drop_path = config.layernorm_order, config.drop_path
        self.is_decoder = (
            config.is_decoder[self.layer_id] if isinstance(config.is_decoder, tuple) else config.is_decoder
        )
        #: The model's config, with this layer's own values.
        self.config = config
        self.input_layernorm = build.norm("input_layernorm")
        self.attention = _build_custom_part(build, "mixer", TokenMixer) if build.spec.mixer else SelfAttention(build)
        self.post_attention_layernorm = build.norm("post_attention_layernorm")
        if config.layernorm_order == "sandwich":
            self.third_layernorm, self.fourth_layernorm = build.norm("third_layernorm"), build.norm("fourth_layernorm")
        if self.is_decoder:
            self.cross_attention = CrossAttention(build)
            self.post_cross_attention_layernorm = build.norm("post_cross_attention_layernorm")
        self.mlp = _build_custom_part(build, "mlp", FeedForward) if build.spec.mlp else MLP(build)

    def forward(self, hidden_states: torch.Tensor, mask: torch.Tensor, **kw_args: Any) -> torch.Tensor:
        """Map hidden states [batch, length, hidden] to new ones of the same shape."""
        return run_with_own_state("layer", self._compute, None, hidden_states, mask, **kw_args)

    def _compute(self, hidden_states: torch.Tensor, mask: torch.Tensor, **kw_args: Any) -> torch.Tensor:
        if self.layer_id % 4 == 3 and kw_args.get("kv_cache") is None:
            release_freed_memory(hidden_states, self)  # not in every layer: released pages must be faulted in again
        if self.layernorm_order == "parallel":
            return self._side_by_side(hidden_states, mask, kw_args)
        post, sandwich = self.layernorm_order == "post", self.layernorm_order == "sandwich"
        normed = apply_norm(self, "input_layernorm", hidden_states)
        branch = callee(self, "attention")(normed, mask, **kw_args)
        if sandwich:
            branch = self.third_layernorm(branch)
        if post:
            x = self.post_attention_layernorm(normed + self._dropped(branch))
        else:
            x = hidden_states + self._dropped(branch)
        if self.is_decoder and _has_encoder_outputs(kw_args):
            norm = self.post_cross_attention_layernorm
            if post:
                x = norm(x + self._dropped(self.cross_attention(x, **kw_args)))
            else:
                x = x + self._dropped(self.cross_attention(norm(x), **kw_args))
        branch = callee(self, "mlp")(x if post else apply_norm(self, "post_attention_layernorm", x), **kw_args)
        if sandwich:
            branch = self.fourth_layernorm(branch)
        return x + self._dropped(branch)

    def _side_by_side(self, x: torch.Tensor, mask: torch.Tensor, kw_args: dict[str, Any]) -> torch.Tensor:
        """Run every branch on the layer's input. They are summed before it is added, which rounds as GPT-NeoX does."""
        update = self._dropped(self.attention(self.input_layernorm(x), mask, **kw_args))
        if self.is_decoder and _has_encoder_outputs(kw_args):
            update = update + self._dropped(self.cross_attention(self.post_cross_attention_layernorm(x), **kw_args))
        return x + (update + self._dropped(self.mlp(self.post_attention_layernorm(x), **kw_args)))

    def _dropped(self, branch: torch.Tensor) -> torch.Tensor:
        """Apply stochastic depth: in training, drop the residual branch of each row with probability `drop_path`."""
        if not (self.drop_path and self.training):
            return branch
        keep = 1 - self.drop_path
        is_kept = branch.new_empty(len(branch), 1, 1).bernoulli_(keep)
        return branch * (sequence_group().broadcast(is_kept) / keep)  # all shares of a row are dropped together


def head_shapes(transformer: Transformer) -> dict[int, tuple[int, int]]:
    """Map the index of each self-attention layer to its head size and its number of key/value heads over all ranks."""
    mixers = {i: unwrapped_part(layer, "attention") for i, layer in enumerate(transformer.layers)}
    return {
        i: (mixer.hidden_size_per_attention_head, mixer.num_multi_query_heads or mixer.num_attention_heads)
        for i, mixer in mixers.items()
        if isinstance(mixer, SelfAttention)
    }


def attending_layers(transformer: Transformer) -> list[int]:
    """Return the indices of the layers that may call `attention_fn`, unlike those that only have a recurrence."""
    return [
        i
        for i, layer in enumerate(transformer.layers)
        if getattr(unwrapped_part(layer, "attention"), "has_attention", True)
        or unwrapped_part(layer, "cross_attention") is not None
    ]


def _build_custom_part(build: LayerBuilder, part: str, base: type[nn.Module]) -> Any:
    """Build the "mixer" or "mlp" that the layer's spec names, and move it to the model's device and dtype."""
    module = getattr(build.spec, part)(build)
    if not isinstance(module, base):
        raise ConfigError(
            f"The {part} of layer {build.spec.layer_id} is a {type(module).__name__}. Derive it from {base.__name__}, "
            "so that hooks reach it."
        )
    return build.place(module)


def _has_encoder_outputs(kw_args: dict[str, Any]) -> bool:
    if "encoder_outputs" not in kw_args:
        raise InputError("This model has cross attention (is_decoder). Pass encoder_outputs=, or None to skip it.")
    return kw_args["encoder_outputs"] is not None
