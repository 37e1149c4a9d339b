"""The mixins of BERT and its kin."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sat.config import TransformerConfig
from sat.errors import InputError
from sat.hooks import non_conflict, replacable, tokenwise
from sat.model.call import tokens_of
from sat.model.mixin import BaseMixin
from sat.model.mixins.heads import new_linear
from sat.mpu.layers import VocabParallelHead, normal_init
from sat.ops.activations import get_activation
from sat.ops.layernorm import LayerNorm


class BertTypeMixin(BaseMixin):
    """Adds an embedding of the keyword `token_type_ids`, which is all zeros if it is left out."""

    is_backbone = cacheable = True

    def __init__(self, num_types: int, hidden_size: int) -> None:
        super().__init__()
        self.type_embeddings = nn.Embedding.from_pretrained(0.02 * torch.randn(num_types, hidden_size), freeze=False)

    @non_conflict
    @tokenwise
    def word_embedding_forward(
        self, input_ids: Tensor | None, old_impl: Callable[..., Tensor], **kw_args: Any
    ) -> Tensor:
        types, table = kw_args.get("token_type_ids"), self.type_embeddings
        if types is None:
            return old_impl(input_ids, **kw_args) + table.weight[0]
        shape = tokens_of(input_ids, kw_args).shape[:2]
        if not isinstance(types, Tensor) or types.is_floating_point() or types.shape[-1:] != shape[-1:]:
            found = f"{types.dtype} {list(types.shape)}" if isinstance(types, Tensor) else f"a {type(types).__name__}"
            raise InputError(f"token_type_ids must be integers like input_ids, {list(shape)}, not {found}.")
        if not torch.compiler.is_compiling() and bool(((types < 0) | (types >= len(table.weight))).any()):
            raise InputError(
                f"token_type_ids run from {int(types.min())} to {int(types.max())}, but the model has "
                f"{len(table.weight)} types (num_types)."
            )
        return old_impl(input_ids, **kw_args) + table(types.long())


class BertPositionsMixin(BaseMixin):
    """Positions count from the first real token, and go on through later padding as they do in transformers."""

    is_backbone = True

    @replacable
    def position_ids_forward(self, position_ids: Tensor, real_tokens: Tensor | None, **kw_args: Any) -> Tensor:
        if real_tokens is None:
            return position_ids
        index = torch.arange(real_tokens.size(1), device=position_ids.device)
        return position_ids[:, :1] + (index - real_tokens.int().argmax(-1, keepdim=True)).clamp(min=0)


class RobertaPositionsMixin(BaseMixin):
    """Padding has the position `pad_token_id`, and real tokens count on from there."""

    is_backbone = True

    def __init__(self, pad_token_id: int) -> None:
        super().__init__()
        self.pad_token_id = pad_token_id

    @replacable
    def position_ids_forward(
        self, position_ids: Tensor, input_ids: Tensor | None, real_tokens: Tensor | None, **kw_args: Any
    ) -> Tensor:
        real = torch.ones_like(position_ids, dtype=torch.bool) if input_ids is None else input_ids != self.pad_token_id
        real = real if real_tokens is None else real & real_tokens
        return (position_ids[:, :1] + real.cumsum(-1)) * real + self.pad_token_id


class BertFinalMixin(BaseMixin):
    """The masked-LM head: `lm_head.dense`, an activation, `lm_head.layer_norm` and `lm_head.decoder`."""

    is_backbone = cacheable = supports_parallelism = True

    def __init__(self, config: TransformerConfig, activation: str, eps: float, tied: bool) -> None:
        super().__init__()
        width, std = config.hidden_size, config.init_method_std
        decoder = VocabParallelHead(
            width,
            config.vocab_size,
            bias=True,
            init_method=lambda weight: normal_init(weight, std),
            skip_init=config.skip_init or tied,
            whole_in_pt=True,
        )
        self.activation = get_activation(activation)
        self.lm_head: Any = nn.ModuleDict(
            {"dense": new_linear(width, width, std=std), "layer_norm": LayerNorm(width, eps=eps), "decoder": decoder}
        )

    @tokenwise
    def final_forward(self, hidden_states: Tensor, **kw_args: Any) -> Tensor:
        head = self.lm_head
        x = head.layer_norm(self.activation(head.dense(hidden_states)))
        return head.decoder(x, parallel_output=True) if kw_args.get("parallel_output") else head.decoder(x)
