"""What SwissArmyTransformer's four ChatGLM classes share: their call, their attention and their head.

Their call differs from that of other models. A boolean mask is true where it blocks, each layer reports its keys and
values, and `past_key_values` takes them back.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from sat.config import TransformerConfig, setting
from sat.errors import ConfigError, InputError
from sat.hooks.marks import projects_with
from sat.model.core import only_translates
from sat.model.inputs import tokens_of
from sat.model.mixin import BaseMixin
from sat.model.official.blocks.family import FamilyModel
from sat.model.official.blocks.heads import LMHeadMixin
from sat.model.official.blocks.mlp import OuterGateMixin
from sat.model.output import ModelOutput
from sat.ops.kv_cache import KVCache
from sat.ops.mask_arguments import read_mask
from sat.ops.masks import OMITTED, MaskSpec
from sat.ops.rotary import RotaryEmbedding
from sat.ops.sequence_share import share_in
from sat.transformer_defaults import layer_at, unwrapped_part


@dataclass(frozen=True, kw_only=True)
class ChatGLMBaseConfig(TransformerConfig):
    """The settings of every ChatGLM. A mixin does the rotation, which spans half a head unless `rotary_dim` is set."""

    def __post_init__(self) -> None:
        self.force_fields(is_rotary_emb=False)
        super().__post_init__()
        self._check_rotary()

    @property
    def rotary_size(self) -> int:
        return self.rotary_dim or self.hidden_size // self.num_attention_heads // 2


class ChatGLMFinalMixin(LMHeadMixin):
    """ChatGLM's output matrix. Under tensor parallelism it gathers the logits, even with `parallel_output`."""

    is_backbone = cacheable = supports_packing = supports_parallelism = True

    @projects_with("lm_head")
    def final_forward(self, hidden_states: Tensor, **kw_args: Any) -> Tensor:
        return self.lm_head(hidden_states)


class ChatGLMAttentionBase(BaseMixin):
    """Self attention with the rotation that a subclass defines. Hooks at `attention_fn` see rotated queries and keys.

    The keyword `output_past_key_values` makes a layer report its new keys and values. `pads_see_all` lets padding
    attend to every key, which changes only the results at the padding.
    """

    is_backbone = cacheable = supports_packing = supports_sequence_parallelism = True

    def rotate(self, query: Tensor, key: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Rotate the queries and the keys [batch, heads, length, head size]."""
        raise NotImplementedError

    def attention_forward(self, hidden_states: Tensor, mask: Tensor, **kw_args: Any) -> Tensor:
        attention = unwrapped_part(layer_at(self.transformer, kw_args["layer_id"]), "attention")
        heads = attention.num_attention_heads_per_partition
        key_heads = attention.num_multi_query_heads_per_partition or heads
        fused = attention.query_key_value(hidden_states).unflatten(-1, (heads + 2 * key_heads, -1))
        query, key, value = (part.transpose(1, 2) for part in fused.split([heads, key_heads, key_heads], 2))
        query, key = self.rotate(query, key, kw_args["position_ids"])
        if kw_args.get("output_past_key_values"):
            kw_args["output_this_layer"]["past_key_values"] = (key, value)
        real, share = kw_args.get("real_tokens"), share_in(kw_args)
        if kw_args.get("pads_see_all") and real is not None:
            real = real if share is None else share.gather(real)
            mask = torch.maximum(mask, (~real)[:, None, :, None].to(mask.dtype))
        dropout = attention.attention_dropout if attention.training else None
        context = self.transformer.hooks["attention_fn"](query, key, value, mask, dropout, **kw_args)
        return attention.output_dropout(attention.dense(context.transpose(1, 2).flatten(2)))


class ChatGLMBase(FamilyModel):
    """The base class of the four ChatGLM models, with their call."""

    true_blocks = True
    #: The order in which `past_key_values` has the dimensions [batch, heads, length, head size].
    past_order: ClassVar[tuple[int, ...]] = (0, 1, 2, 3)

    @only_translates
    def forward(
        self,
        input_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        attention_mask: Any = OMITTED,
        past_key_values: Sequence[Sequence[Tensor]] | None = None,
        **kw_args: Any,
    ) -> ModelOutput:
        """Run the model as `BaseModel.forward` does, but with ChatGLM's masks and defaults.

        Each layer's dict has `past_key_values`: its rotated keys and its values. Given a list of those with the whole
        sequence, only the last token runs.
        """
        input_ids, position_ids, kw_args = self.on_device(input_ids, position_ids, kw_args)
        kw_args.setdefault("output_past_key_values", kw_args.get("kv_cache") is None)
        if past_key_values:
            input_ids, position_ids, attention_mask, kw_args = self._after(
                past_key_values, input_ids, position_ids, attention_mask, kw_args
            )
        output = super().forward(input_ids, position_ids, attention_mask, **self._keywords(attention_mask, kw_args))
        for layer_id, layer in enumerate(output[1:]):
            if "past_key_values" in layer:
                pair = [x.permute(self.past_order) for x in layer["past_key_values"]]
                if past_key_values:
                    pair = [
                        torch.cat([old, new], self.past_order.index(2))
                        for old, new in zip(past_key_values[layer_id], pair, strict=True)
                    ]
                layer["past_key_values"] = tuple(pair)
        return output

    def _keywords(self, attention_mask: Any, kw_args: dict[str, Any]) -> dict[str, Any]:
        """Return the keywords that the hooks get in a call with this mask."""
        return kw_args

    def _after(
        self,
        past: Sequence[Sequence[Tensor]],
        input_ids: Any,
        position_ids: Any,
        mask: Any,
        kw_args: dict[str, Any],
    ) -> tuple[Any, Any, Any, dict[str, Any]]:
        """Cut a call's inputs to their last token, and give it a `KVCache` that holds the keys and values `past`."""
        if kw_args.get("kv_cache") is not None or kw_args.get("mems") is not None:
            raise InputError("past_key_values, kv_cache and mems each hold the earlier positions. Pass only one.")
        layers = len(self.transformer.layers)
        if len(past) != layers or any(len(pair) != 2 for pair in past):
            raise InputError(f"past_key_values needs the keys and values of {layers} layers, from their dicts.")
        as_cached = [self.past_order.index(dim) for dim in range(4)]
        cache = KVCache.holding([(key.permute(as_cached), value.permute(as_cached)) for key, value in past])
        length = tokens_of(input_ids, kw_args).size(1)
        if length not in (1, cache.length + 1):
            raise InputError(
                f"past_key_values holds {cache.length} positions, and the input has {length}. Pass the whole "
                "sequence, with one new token. For more at a time, use kv_cache=."
            )
        if length > 1:
            position_ids, mask = self._for_whole_sequence(input_ids, position_ids, self.plain_mask(mask), kw_args)
        if input_ids is not None:
            input_ids = input_ids[:, -1:]
        if kw_args.get("inputs_embeds") is not None:
            kw_args["inputs_embeds"] = kw_args["inputs_embeds"][:, -1:]
        if position_ids is not None:
            position_ids = position_ids[..., -1:]
        if isinstance(mask, Tensor) and mask.dim() == 4:
            mask = mask[:, :, -1:]
        return input_ids, position_ids, mask, kw_args | {"kv_cache": cache}

    def _for_whole_sequence(self, input_ids: Any, position_ids: Any, mask: Any, kw_args: dict[str, Any]) -> Any:
        """Return the positions and the mask, with those defaults filled in that one token alone would not give."""
        return position_ids, mask


def cached_length(keywords: Mapping[str, Any]) -> int:
    """Return the number of earlier positions in a call's `kv_cache` or `mems`."""
    if keywords.get("kv_cache") is not None:
        return int(keywords["kv_cache"].length)
    return 0 if keywords.get("mems") is None else int(keywords["mems"].size(2))


def is_padding(mask: Any) -> bool:
    """Return whether a caller's mask is [batch, keys] padding. For a ChatGLM it is never [queries, keys]."""
    return isinstance(mask, Tensor) and mask.dim() == 2 and mask.shape != (1, 1)


def causal_spec(mask: Any, input_ids: Any, keywords: dict[str, Any]) -> Any:
    """Turn padding, or no mask, into the `MaskSpec` of a causal mask."""
    (batch, length), past = tokens_of(input_ids, keywords).shape[:2], cached_length(keywords)
    return read_mask(mask, None, causal=True, batch=batch, queries=length, past=past, is_cached=past > 0)


# Versions 2 to 4


@dataclass(frozen=True, kw_only=True)
class ChatGLM2Config(ChatGLMBaseConfig):
    """ChatGLM2's settings. With `is_gated_mlp` the gates are in the layers, and otherwise in the mixin "mlp"."""

    rotary_interleaved: bool = setting(True, "pair neighbours, not the two halves", flag=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts > 1 and self.has_outer_gate:
            raise ConfigError("This ChatGLM keeps one gate for each layer, in its mixin 'mlp', so it has no experts.")

    @property
    def has_outer_gate(self) -> bool:
        """Whether the MLP's second projection is `w2` in the mixin "mlp"."""
        return not self.is_gated_mlp

    @property
    def rotary_stretch(self) -> float:
        """What `rotary_base` is multiplied by."""
        return 1.0


class ChatGLM2AttnMixin(ChatGLMAttentionBase):
    """The attention of ChatGLM2 to ChatGLM4, which rotates the first half of each head.

    In fp32 it uses the frequencies that a checkpoint stores. In any other type it uses the computed ones, since those
    of a half-precision checkpoint are rounded.
    """

    is_backbone = cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(self, config: ChatGLM2Config) -> None:
        super().__init__()
        arguments = (config.rotary_size, config.rotary_base * config.rotary_stretch, config.rotary_interleaved)
        self.rotary_pos_emb = RotaryEmbedding(*arguments, scaling=config.rotary_scaling)
        self.computed_rotary = RotaryEmbedding(*arguments, scaling=config.rotary_scaling, persistent=False)

    def rotate(self, query: Tensor, key: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        rotary = self.rotary_pos_emb if query.dtype == torch.float32 else self.computed_rotary
        return rotary(query, key, position_ids)


class LaterChatGLM(ChatGLMBase):
    """The base class of ChatGLM2 to ChatGLM4: causal decoders with RMS norms and a gated MLP."""

    config: ChatGLM2Config
    architecture_defaults: ClassVar[Mapping[str, Any]] = {
        "is_causal": True,
        "hidden_act": "silu",
        "layernorm_type": "rms",
        "use_position_table": False,
    }
    #: Whether the activation applies to `w2`, and not to the MLP's own `dense_h_to_4h`.
    activates_w2: ClassVar[bool] = False

    def _add_mixins(self, config: ChatGLM2Config) -> None:
        self.add_mixin("chatglm-final", ChatGLMFinalMixin.for_model(config))
        self.add_mixin("attn", ChatGLM2AttnMixin(config))
        if config.has_outer_gate:
            bias = config.has_bias("dense_h_to_4h")
            self.add_mixin("mlp", OuterGateMixin(config, "w2", activated=self.activates_w2, bias=bias))

    def complete_inputs(
        self, input_ids: Tensor | None, position_ids: Any, mask: Any, keywords: dict[str, Any]
    ) -> tuple[Any, Any]:
        """Read None as causal, and a [batch, keys] mask as padding, which the default positions count too."""
        if mask is None:
            return position_ids, MaskSpec(causal=True)
        if not is_padding(mask):
            return position_ids, mask
        if position_ids is None:
            tokens, past = tokens_of(input_ids, keywords), cached_length(keywords)
            position_ids = torch.arange(past, past + tokens.size(1), device=tokens.device)[None]
        return position_ids, causal_spec(mask, input_ids, keywords)

    def _keywords(self, attention_mask: Any, kw_args: dict[str, Any]) -> dict[str, Any]:
        return {"pads_see_all": is_padding(attention_mask)} | kw_args
