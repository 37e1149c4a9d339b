"""SwissArmyTransformer's ChatGLM, the first version: a prefix language model with two positions for each token.

The text before the BOS token is the context, whose tokens all see each other. A mask token marks its blank.
From BOS on, attention is causal. A token's first position is its place in the context, or after it that of the blank.
Its second is 0 in the context, and counts from 1 at BOS.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from sat.config import setting
from sat.errors import ConfigError, InputError
from sat.model.mixin import BaseMixin
from sat.model.official.blocks.chatglm import (
    ChatGLMAttentionBase,
    ChatGLMBase,
    ChatGLMBaseConfig,
    ChatGLMFinalMixin,
    cached_length,
    causal_spec,
    is_padding,
)
from sat.ops.layer_state import layer_state
from sat.ops.lazy_tensor import can_read
from sat.ops.mask_arguments import count_positions, numbered_documents
from sat.ops.masks import OMITTED, MaskSpec
from sat.ops.rotary import RotaryEmbedding
from sat.transformer_defaults import layer_at

__all__ = ["ChatGLMConfig", "ChatGLMModel"]


@dataclass(frozen=True, kw_only=True)
class ChatGLMConfig(ChatGLMBaseConfig):
    """ChatGLM's settings: the tokens from which the default mask and positions follow."""

    bos_token_id: int | None = setting(None, "token that ends the context")
    mask_token_id: int | None = setting(None, "token that stands for a short blank")
    gmask_token_id: int | None = setting(None, "token that stands for the rest of the text")
    pad_token_id: int | None = setting(None, "token that pads a row on the left")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layernorm_order == "post" and (self.is_decoder or self.drop_path):
            raise ConfigError("ChatGLM's post-norm layers have neither cross attention (is_decoder) nor drop_path.")


class ChatGLMAttnMixin(ChatGLMAttentionBase):
    """Rotates the first half of each head by a token's first position, and the second half by its second.

    Checkpoints hold the frequencies `rotary_emb.inv_freq`, but may have rounded them, so the computed ones are used.
    """

    is_backbone = cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        self.rotary_emb = RotaryEmbedding.from_config(config)
        self.computed_rotary = RotaryEmbedding.from_config(config, persistent=False)

    def rotate(self, query: Tensor, key: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        if position_ids.dim() != 3 or position_ids.size(1) != 2:
            raise InputError(
                f"ChatGLMModel needs position_ids [batch or 1, 2, length], but they are {list(position_ids.shape)}. "
                "Leave them out to have them derived from the tokens."
            )
        halves = zip(query.chunk(2, -1), key.chunk(2, -1), position_ids.unbind(1), strict=True)
        queries, keys = zip(*(self.computed_rotary(*half) for half in halves), strict=True)
        return torch.cat(queries, -1), torch.cat(keys, -1)


class ChatGLMLayerMixin(BaseMixin):
    """Gives post-norm layers DeepNorm's residuals, which are multiplied by sqrt(2 * layers). Others are unchanged."""

    is_backbone = cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(self, num_layers: int) -> None:
        super().__init__()
        self.alpha = math.sqrt(2 * num_layers)

    def layer_forward(self, hidden_states: Tensor, mask: Tensor, **kw_args: Any) -> Tensor:
        layer = layer_at(self.transformer, kw_args["layer_id"])
        if layer.layernorm_order != "post":
            return layer(hidden_states, mask, **kw_args)
        x = layer.input_layernorm(hidden_states)
        x = layer.post_attention_layernorm(self.alpha * x + layer.attention(x, mask, **kw_args))
        return self.alpha * x + layer.mlp(x, **kw_args)


class _Landmarks(NamedTuple):
    """Places [batch, 1] in each row, counted over the tokens that no padding mask hides."""

    #: The first token after the leading pads.
    start: Tensor
    blank: Tensor
    bos: Tensor


class ChatGLMModel(ChatGLMBase):
    """The first ChatGLM language model, with the mixins "chatglm-final", "chatglm-attn" and "chatglm-layer"."""

    config: ChatGLMConfig
    config_class = ChatGLMConfig
    architecture_defaults: ClassVar[Mapping[str, Any]] = {"is_causal": True, "use_position_table": False}
    is_prefix_lm = True
    past_order = (2, 0, 1, 3)

    def _add_mixins(self, config: ChatGLMConfig) -> None:
        self.bos_token_id, self.pad_token_id = config.bos_token_id, config.pad_token_id
        self.mask_token_id, self.gmask_token_id = config.mask_token_id, config.gmask_token_id
        self.add_mixin("chatglm-final", ChatGLMFinalMixin.for_model(config))
        self.add_mixin("chatglm-attn", ChatGLMAttnMixin(config))
        self.add_mixin("chatglm-layer", ChatGLMLayerMixin(config.num_layers))

    def get_inputs(self, input_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the default mask [batch, 1, length, length], true where it blocks, and positions [batch, 2, length].

        Each row needs a BOS token, and a gMASK token or, if the whole batch has none, a MASK token.
        """
        position_ids, mask = self.complete_inputs(input_ids, None, OMITTED, {})
        return mask == 0, position_ids

    def complete_inputs(
        self, input_ids: Tensor | None, position_ids: Any, mask: Any, keywords: dict[str, Any]
    ) -> tuple[Any, Any]:
        """Derive the positions and the prefix mask from the tokens. Positions without a mask mean full attention."""
        if position_ids is not None and (mask is None or mask is OMITTED):
            return position_ids, MaskSpec(causal=False)
        if mask is None or mask is OMITTED or is_padding(mask) or (position_ids is None and isinstance(mask, int)):
            mask = causal_spec(mask, input_ids, keywords)
        needs_mask = isinstance(mask, MaskSpec) and mask.causal
        past = cached_length(keywords)
        if position_ids is not None and (past or not needs_mask):
            return position_ids, mask
        if input_ids is None:
            raise InputError("ChatGLMModel derives its positions and its mask from input_ids. Without them, pass both.")
        if numbered_documents(keywords.get("document_ids")) is not None:
            raise InputError("ChatGLMModel has one context in each row, so it cannot pack documents. Turn packing off.")
        length = input_ids.size(1)
        spec = mask.to(input_ids.device) if needs_mask else MaskSpec()
        if spec.real is not None and spec.real.size(1) != past + length:
            raise InputError(f"attention_mask covers {spec.real.size(1)} positions, but there are {past + length}.")
        places = count_positions(spec, past + length, 0, input_ids.device)
        real = torch.ones_like(places, dtype=torch.bool) if spec.real is None else spec.real

        state = layer_state(self, keywords)
        if not past:
            state.update(self._landmarks(input_ids, real, places)._asdict())
        marks = _Landmarks(**state)
        if position_ids is None:
            position_ids = _positions(places[:, past:], marks)
        if not needs_mask:
            return position_ids, mask
        visible = real & (places >= marks.start)
        if past:  # the whole context is in the cache, so what is left is causal
            return position_ids, MaskSpec(visible)
        return position_ids, _prefix_mask(visible, places < marks.bos).to(self.dtype)

    def _for_whole_sequence(self, input_ids: Any, position_ids: Any, mask: Any, kw_args: dict[str, Any]) -> Any:
        return self.complete_inputs(input_ids, position_ids, mask, kw_args)

    def _landmarks(self, input_ids: Tensor, real: Tensor, places: Tensor) -> _Landmarks:
        """Find each row's start, blank and BOS token, or raise if one lacks the last two."""

        def where(token: int | None) -> Tensor:
            return torch.zeros_like(input_ids, dtype=torch.bool) if token is None else (input_ids == token) & real

        is_bos, is_gmask = where(self.bos_token_id), where(self.gmask_token_id)
        is_blank = torch.where(is_gmask.any(), is_gmask, where(self.mask_token_id))
        if can_read(input_ids) and not bool((is_bos.any(1) & is_blank.any(1)).all()):
            raise InputError(
                f"Each row of input_ids needs the BOS token ({self.bos_token_id}), and the gMASK token "
                f"({self.gmask_token_id}) or, if no row has that, the MASK token ({self.mask_token_id}). "
                "Add them, or pass position_ids and attention_mask."
            )
        found = (real & ~where(self.pad_token_id), is_blank, is_bos)
        return _Landmarks(*(places.expand_as(x).gather(1, x.int().argmax(1, keepdim=True)) for x in found))


def _positions(places: Tensor, marks: _Landmarks) -> Tensor:
    """Return the two positions [batch, 2, length] of the tokens at `places`."""
    first = torch.where(places < marks.bos, places, marks.blank) - marks.start
    return torch.stack([first, places - marks.bos + 1], 1).clamp(min=0)


def _prefix_mask(visible: Tensor, is_context: Tensor) -> Tensor:
    """Return whether each token sees each other [batch, 1, length, length]: those before it, and the whole context."""
    order = torch.arange(visible.size(1), device=visible.device)
    sees = (order <= order[:, None]) | is_context[:, None]
    return (sees & visible[:, None] & visible[:, :, None])[:, None]
