"""Wrappers of `attention_fn`.

All stand before the cache. What they add to the mask or the scores is then there for any later mixin, such as a
prefix, to extend.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sat.config import TransformerConfig
from sat.errors import ConfigError, MixinError
from sat.hooks import pre_cache
from sat.model.edits import Editor
from sat.model.layers import head_shapes
from sat.model.mixin import BaseMixin
from sat.mpu.mappings import copy_to_model_parallel_region
from sat.mpu.sharded import shape_of
from sat.ops import alibi_bias, with_bias, with_window
from sat.ops.layernorm import RMSNorm, rms_norm
from sat.ops.rotary import RotaryEmbedding, rotary_settings

Inner = Callable[..., Tensor]


class RotaryMixin(BaseMixin):
    """Rotary positions by the config's `rotary_*` settings. Unlike `is_rotary_emb`, it lets a mixin run first."""

    is_backbone = cacheable = ignores_weights = True

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.rotary_emb = RotaryEmbedding.from_config(config)

    def attach(self, edit: Editor) -> None:
        """A layer whose spec has other rotary settings than the model gets frequencies of its own."""
        layers, usual = self.transformer.layers, rotary_settings(self.transformer.config)
        own = {
            i: layers[i].config for i in self.transformer.varied_layers if rotary_settings(layers[i].config) != usual
        }
        if own:
            self.by_layer = nn.ModuleDict({str(i): RotaryEmbedding.from_config(config) for i, config in own.items()})

    @pre_cache
    def attention_fn(self, q: Tensor, k: Tensor, *args: Any, old_impl: Inner, **kw_args: Any) -> Tensor:
        if not kw_args.get("cross_attention"):
            own = getattr(self._modules.get("by_layer"), str(int(kw_args["layer_id"])), self.rotary_emb)
            q, k = own(q, k, kw_args["position_ids"])
        return old_impl(q, k, *args, **kw_args)


class QKNormMixin(BaseMixin):
    """An RMS norm over each head of the queries and of the keys."""

    is_backbone = cacheable = supports_parallelism = ignores_weights = True

    def __init__(self, num_layers: int, head_size: int | Sequence[int], eps: float = 1e-6) -> None:
        super().__init__()
        sizes = head_size if isinstance(head_size, Sequence) else [head_size] * num_layers
        self.query = nn.ModuleList(RMSNorm(size, eps) for size in sizes)
        self.key = nn.ModuleList(RMSNorm(size, eps) for size in sizes)

    def attach(self, edit: Editor) -> None:
        for layer_id, (size, _) in head_shapes(self.transformer).items():
            if layer_id >= len(self.query) or size != shape_of(self.query.get_parameter(f"{layer_id}.weight"))[0]:
                raise MixinError(f"Layer {layer_id} has heads of size {size}. Give QKNormMixin each layer's head size.")

    @pre_cache
    def attention_fn(self, q: Tensor, k: Tensor, *args: Any, old_impl: Inner, **kw_args: Any) -> Tensor:
        if not kw_args.get("cross_attention"):
            q, k = self._normed(q, self.query[kw_args["layer_id"]]), self._normed(k, self.key[kw_args["layer_id"]])
        return old_impl(q, k, *args, **kw_args)

    def _normed(self, x: Tensor, norm: Any) -> Tensor:
        if self.parallel_group.size == 1:
            return norm(x)
        # Each rank has the whole gain but only some heads, so the gain's gradient needs summing.
        return rms_norm(x, copy_to_model_parallel_region(norm.weight, self.parallel_group), norm.eps)


class SlidingWindowMixin(BaseMixin):
    """In `layers`, or in all, a query sees only the last `window` keys, its own among them."""

    is_backbone = cacheable = True

    def __init__(self, window: int, layers: Iterable[int] | None = None) -> None:
        super().__init__()
        if type(window) is not int or window < 1:
            raise ConfigError(f"The window must be a whole number from 1, but it is {window!r}.")
        self.window, self.layers = window, None if layers is None else tuple(layers)

    @pre_cache
    def attention_fn(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *args: Any, old_impl: Inner, **kw_args: Any
    ) -> Tensor:
        keys, queries = kw_args["key_positions"].size(1), q.size(2)
        applies = not kw_args.get("cross_attention") and (self.layers is None or kw_args["layer_id"] in self.layers)
        if applies:
            mask = with_window(mask, self.window, queries, keys)
        return old_impl(q, k, v, mask, *args, **kw_args)


class ALiBiMixin(BaseMixin):
    """Lowers each score by the distance to the key, at a slope of each head's own."""

    is_backbone = cacheable = True

    @pre_cache
    def attention_fn(self, q: Tensor, *args: Any, old_impl: Inner, **kw_args: Any) -> Tensor:
        if kw_args.get("cross_attention"):
            return old_impl(q, *args, **kw_args)
        group = self.parallel_group
        slopes = _slopes(q.size(1) * group.size, q.device).chunk(group.size)[group.rank]
        return old_impl(q, *args, **with_bias(kw_args, alibi_bias(slopes, kw_args["key_positions"], q.size(2))))


class UnscaledAttentionMixin(BaseMixin):
    """Scores are not divided by the root of the head size."""

    is_backbone = cacheable = True

    @pre_cache
    def attention_fn(self, *args: Any, old_impl: Inner, **kw_args: Any) -> Tensor:
        return old_impl(*args, **kw_args | {"scaling_attention_score": False})


def _slopes(heads: int, device: torch.device) -> Tensor:
    """Geometric for a power of two. Further heads fall between those."""
    power = 1 << (heads.bit_length() - 1)
    head = torch.arange(heads, device=device)
    return torch.exp2(-8 / power * torch.where(head < power, head + 1, head - power + 0.5))
