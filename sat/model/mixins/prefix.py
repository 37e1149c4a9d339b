"""Prefix tuning, also called P-Tuning v2: learnt keys and values in the attention of every layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sat.errors import ConfigError, MixinError
from sat.hooks import post_cache
from sat.model.edits import Editor
from sat.model.layers import attending_layers, head_shapes
from sat.model.mixin import BaseMixin
from sat.mpu.sharded import ShardedList
from sat.ops import with_prefix
from sat.sharding import ShardSpec


class PrefixTuningMixin(BaseMixin):
    """Gives each layer `prefix_len` learnt keys and values, to which every query can attend.

    `prefix[i]` holds layer i's keys and then its values, as [2, heads, prefix_len, head size]. `num_attention_heads` is
    the number of key/value heads, over all tensor-parallel ranks. Where layers differ, give a list of the head
    sizes and a list of the heads. A layer without attention gets no prefix.
    """

    cacheable = supports_packing = supports_parallelism = ignores_weights = True
    is_adapter = True

    def __init__(
        self,
        num_layers: int,
        hidden_size_per_attention_head: int | Sequence[int],
        num_attention_heads: int | Sequence[int],
        prefix_len: int,
    ) -> None:
        super().__init__()
        sizes, heads = (_by_layer(given, num_layers) for given in (hidden_size_per_attention_head, num_attention_heads))
        self.prefix_len, self._shapes = prefix_len, tuple(zip(sizes, heads, strict=True))
        self.prefix = ShardedList()
        for i, (size, count) in enumerate(self._shapes):
            value = 0.01 * torch.randn(2, count, prefix_len, size)
            self.prefix.register_sharded(str(i), value, ShardSpec(1, (count,)))

    def attach(self, edit: Editor) -> None:
        layers, shapes = len(self.transformer.layers), head_shapes(self.transformer)
        if len(self._shapes) != layers:
            raise MixinError(f"The prefix is for {len(self._shapes)} layers, but the model has {layers}.")
        for layer_id, needed in shapes.items():
            if self._shapes[layer_id] != needed:
                fix = ""
                if len(set(shapes.values())) > 1:
                    sizes, heads = zip(*(shapes.get(i, needed) for i in range(layers)), strict=True)
                    fix = f" Its layers differ, so pass the head sizes {list(sizes)} and the heads {list(heads)}."
                raise MixinError(
                    f"The prefix is for {(layers, *self._shapes[layer_id])} layers, head size and key/value heads, but "
                    f"the model has {(layers, *needed)} in layer {layer_id}.{fix}"
                )
        wanted = attending_layers(self.transformer)
        if not wanted:
            raise MixinError("Prefix tuning needs attention, and no layer of this model has any. Use LoraMixin.")
        if not self.prefix.keep_only(wanted):  # the others would never get a gradient
            raise MixinError("This prefix lacks some of the layers in which this model attends. Make a new one.")

    @post_cache
    def attention_fn(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor,
        dropout_fn: Any,
        old_impl: Callable[..., torch.Tensor],
        **kw_args: Any,
    ) -> torch.Tensor:
        """Append the layer's prefix to `k` and `v` [batch, heads, keys, head size], and widen the mask to match."""
        mask, bias = with_prefix(mask, kw_args.get("log_attention_weights"), self.prefix_len, k.size(2))
        if bias is not None:
            kw_args["log_attention_weights"] = bias
        keys, values = self.prefix[kw_args["layer_id"]].to(k.dtype)[:, None].expand(-1, len(k), -1, -1, -1)
        # `attach` knows the heads of only the standard attention, and not those of another token mixer.
        if not keys.shape[1::2] == k.shape[1::2] == v.shape[1::2]:
            raise MixinError(
                f"The prefix has {keys.size(1)} heads of size {keys.size(3)}, but layer {int(kw_args['layer_id'])} has "
                f"{k.size(1)}, with keys of size {k.size(3)} and values of size {v.size(3)}. Give the prefix those "
                "sizes. If the keys' and the values' differ, use LoraMixin."
            )
        return old_impl(q, torch.cat([k, keys], 2), torch.cat([v, values], 2), mask, dropout_fn, **kw_args)


def _by_layer(given: int | Sequence[int], num_layers: int) -> list[int]:
    numbers = list(given) if isinstance(given, Sequence) else [given] * num_layers
    if len(numbers) != num_layers:
        raise ConfigError(f"The prefix needs one number, or one for each of its {num_layers} layers, but got {given}.")
    return numbers


PTuningV2Mixin = PrefixTuningMixin
