"""Multi-head latent attention (MLA), from DeepSeek-V2: all heads' keys and values come from one small vector."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sat.errors import ConfigError
from sat.kernels import linear
from sat.model.layer_spec import LayerBuilder
from sat.model.layers import TokenMixer
from sat.model.mixins.lora_layer import LoraLinear
from sat.mpu.collectives import copy_to_model_parallel_region
from sat.mpu.eval_mode import Dropout
from sat.mpu.layers import ColumnParallelLinear
from sat.ops import quantized
from sat.ops.attention import attention
from sat.ops.kv_cache import cache_link
from sat.ops.layernorm import RMSNorm
from sat.ops.rotary import RotaryEmbedding, rotary_settings
from sat.ops.scores import checked_positive
from sat.torch_private import has_torch_hooks

#: Up to this many new tokens, it is cheaper to project the queries onto the latent than to expand the cached latents.
_MAX_ABSORBED_QUERIES = 64


class LatentAttention(TokenMixer):
    """Self attention whose KV cache holds, for each token, only a latent vector and one rotary key for all heads.

    A head of the queries and keys has the config's head size. Its last `rotary_dim` elements are the rotary part, and
    the others, like the values, are projected from the latent. Use it as `spec.replace(mixer=partial(LatentAttention,
    rank=512))`.

    `attention_fn` hooks get ordinary keys and values for each head. So if the model has such a hook, the cache holds
    those in place of the latent.

    Args:
        rank: the size of the latent.
        query_rank: the size of a like bottleneck for the queries, or None to project them directly.
        value_size: the size of a head of the values. By default, that of a key without its rotary part.
        scale: multiplies the attention scores. By default, 1 / sqrt(head size).
        eps: the epsilon of the RMS norms on the two bottlenecks.
    """

    cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(
        self,
        build: LayerBuilder,
        rank: int,
        query_rank: int | None = None,
        value_size: int | None = None,
        scale: float | None = None,
        eps: float = 1e-6,
    ) -> None:
        super().__init__(build)
        config = build.config
        width, heads, head_size = config.hidden_size, config.num_attention_heads, config.head_size
        if config.rotary_size >= head_size:
            raise ConfigError(f"Latent attention needs a rotary_dim that is smaller than the head size, {head_size}.")
        if rank < 1 or (query_rank is not None and query_rank < 1):
            raise ConfigError(f"rank and query_rank must be at least 1, but they are {rank} and {query_rank}.")
        self.rank, self.rotary_size, self.content_size = rank, config.rotary_size, head_size - config.rotary_size
        self.value_size = value_size or self.content_size
        self.scale = head_size**-0.5 if scale is None else checked_positive("scale", scale)

        self.has_query_bottleneck = query_rank is not None
        if query_rank is None:
            self.query = self._by_head(build, "query", width, head_size)
        else:
            self.query_down = self._down(build, "query_down", query_rank)
            self.query_norm = RMSNorm(query_rank, eps=eps)
            self.query_up = self._by_head(build, "query_up", query_rank, head_size)
        self.key_value_down = self._down(build, "key_value_down", rank + self.rotary_size)
        self.key_value_norm = RMSNorm(rank, eps=eps)
        self.key_value_up = self._by_head(build, "key_value_up", rank, self.content_size + self.value_size)
        self.dense = build.row(self, "dense", heads * self.value_size, unit=self.value_size)
        self.attention_dropout = Dropout(config.attention_dropout)
        self.output_dropout = Dropout(config.hidden_dropout)

        model = build.transformer.config
        self._is_rotary, self.rotary_emb = config.is_rotary_emb, None
        if config.is_rotary_emb and not (model.is_rotary_emb and rotary_settings(config) == rotary_settings(model)):
            self.rotary_emb = RotaryEmbedding.from_config(config, build.device, persistent=False)

    def _down(self, build: LayerBuilder, name: str, outputs: int) -> ColumnParallelLinear:
        """Create a projection into a bottleneck. Its weight is sharded, but every rank gets its whole output."""
        layer = build.column(
            self, name, build.config.hidden_size, outputs, bias=build.config.has_bias("query_key_value")
        )
        layer.gather_output = True
        return layer

    def _by_head(self, build: LayerBuilder, name: str, inputs: int, size: int) -> ColumnParallelLinear:
        """Create a projection to `size` outputs for each head, of which each rank has its own heads."""
        return build.column(self, name, inputs, build.config.num_attention_heads * size, bias=False, unit=size)

    def compute(self, hidden_states: Tensor, mask: Tensor, **kw_args: Any) -> Tensor:
        """Project [batch, length, hidden] to queries and a latent, attend, and project back."""
        query, latent = self._project(hidden_states, kw_args["position_ids"])
        dropout = self.attention_dropout if self.training else None
        kw_args = {"layer_id": self.layer_id, "default_attention_scale": self.scale} | kw_args
        chain = self.hooks.get("attention_fn")
        if chain is None or _has_no_hooks(chain):  # the cache stores the latent as its keys, and values of no width
            context = cache_link(query, latent, latent[..., :0], mask, dropout, old_impl=self._attend, **kw_args)
        else:
            context = chain(query, *self._expand(latent), mask, dropout, **kw_args)
        output = self.dense(context.transpose(1, 2).flatten(2))
        return self.output_dropout(output) if self.training else output

    def describe_fast_paths(self, hooks: dict[str, Any]) -> list[str]:
        if _has_no_hooks(hooks["attention_fn"]):
            return ["latent cache: on"]
        return ["latent cache: LOST, holds the full keys and values, which the attention_fn hooks need"]

    def _project(self, hidden_states: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the queries [b, heads, s, head size], and the latent with the rotary key [b, 1, s, rank + rotary]."""
        if self.has_query_bottleneck:
            query = self.query_up(self.query_norm(self.query_down(hidden_states)))
        else:
            query = self.query(hidden_states)
        query = query.unflatten(-1, (-1, self.content_size + self.rotary_size)).transpose(1, 2)
        content, rotary_query = query.split([self.content_size, self.rotary_size], -1)
        latent, rotary_key = self.key_value_down(hidden_states)[:, None].split([self.rank, self.rotary_size], -1)
        if self._is_rotary:
            rotary = self.transformer.position_embeddings if self.rotary_emb is None else self.rotary_emb
            rotary_query, rotary_key = rotary(rotary_query, rotary_key, position_ids)
        latent = self.key_value_norm(latent).to(rotary_key.dtype)
        return torch.cat([content, rotary_query], -1), torch.cat([latent, rotary_key], -1)

    def _expand(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and the values of this rank's heads, each [b, heads, t, size], from what `_project` gave."""
        latent, rotary_key = latent.split([self.rank, self.rotary_size], -1)
        both = self.key_value_up(latent[:, 0]).unflatten(-1, (-1, self.content_size + self.value_size)).transpose(1, 2)
        content, value = both.split([self.content_size, self.value_size], -1)
        # Every rank's heads use the one rotary key, so its gradient needs summing.
        rotary_key = copy_to_model_parallel_region(rotary_key, self.parallel_group)
        return torch.cat([content, rotary_key.expand(-1, content.size(1), -1, -1)], -1), value

    def _attend(self, query: Tensor, latent: Tensor, _: Tensor, *args: Any, **kw_args: Any) -> Tensor:
        """Attend to the latents of all positions, cached ones too, and return [b, heads, s, value size].

        A decoding step does not expand them. As q.(W c) = (q W).c, it projects its queries onto the latent, attends to
        that as one key and value for all heads, and applies the values' projection to the result.
        """
        is_decoding = query.size(2) <= _MAX_ABSORBED_QUERIES and query.size(2) < latent.size(2)
        # Gradients go through the layer itself, which sums them over the ranks where that is needed.
        weight = _matrix_of(self.key_value_up) if is_decoding and not torch.is_grad_enabled() else None
        if weight is None:
            return attention(query, *self._expand(latent), *args, **kw_args)
        by_head = weight.to(query.dtype).unflatten(0, (query.size(1), -1))
        to_keys, to_values = by_head.split([self.content_size, self.value_size], 1)
        content, rotary_query = query.split([self.content_size, self.rotary_size], -1)
        query = torch.cat([_times_each_head(content, to_keys), rotary_query], -1)
        # Values as wide as the keys suit the fused kernels, and need no copy. The rotary part is dropped afterwards.
        mixed = attention(query, latent, latent, *args, **kw_args)[..., : self.rank]
        return _times_each_head(mixed, to_values.mT)


def _has_no_hooks(chain: Any) -> bool:
    """Return whether the `attention_fn` chain is just the KV cache around the default attention."""
    return isinstance(chain, partial) and chain.func is cache_link and chain.keywords["old_impl"] is attention


def _times_each_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply [b, heads, s, i] by [heads, i, j], without copying the matrices for each row as broadcasting would."""
    return torch.bmm(x.transpose(0, 1).flatten(1, 2), matrices).unflatten(1, (len(x), -1)).transpose(0, 1)


def _matrix_of(layer: Any) -> Tensor | None:
    """Return the matrix that a linear layer multiplies by, with any LoRA in it. None if it may do more than that."""
    inner: nn.Module = layer
    while type(inner) is LoraLinear and not (inner.training or has_torch_hooks(inner)):
        inner = inner.original
    if type(inner) is not ColumnParallelLinear or has_torch_hooks(inner) or inner.bias is not None:
        return None
    if inner.product is not linear and inner.product is not quantized.product:
        return None
    weight = layer.weight
    return weight.dense() if isinstance(weight, quantized.QuantizedWeight) else weight
