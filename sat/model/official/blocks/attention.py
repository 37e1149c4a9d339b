"""Mixins that vary attention: rotary positions, QK norm, sliding windows, ALiBi and unscaled scores.

Each wraps `attention_fn` and runs before the KV cache. What it adds to the mask or the scores is then there for a later
mixin, such as prefix tuning, to extend.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sat.config import TransformerConfig
from sat.errors import ConfigError, MixinError
from sat.hooks import pre_cache, tokenwise
from sat.model.edits import Editor
from sat.model.layers import head_shapes
from sat.model.mixin import BaseMixin
from sat.mpu.collectives import copy_to_model_parallel_region
from sat.mpu.sharded import shape_of
from sat.ops import alibi_bias, whole_length, with_bias, with_window
from sat.ops.layernorm import RMSNorm, get_norm
from sat.ops.rotary import RotaryEmbedding, rotary_settings

AttentionFn = Callable[..., Tensor]


class RotaryMixin(BaseMixin):
    """Applies rotary position embeddings to the queries and keys, as the config's `rotary_*` settings say.

    The setting `is_rotary_emb` does the same inside the layers. Use this mixin instead when another hook, such as a QK
    norm, must see the queries and keys before they are rotated. It applies to the given `layers`, or to all.
    """

    is_backbone = cacheable = supports_packing = supports_sequence_parallelism = ignores_weights = True

    def __init__(self, config: TransformerConfig, layers: Iterable[int] | None = None) -> None:
        super().__init__()
        self.rotary_emb = RotaryEmbedding.from_config(config)
        self.layers = None if layers is None else tuple(layers)

    def attach(self, edit: Editor) -> None:
        """Build separate frequencies for each layer whose rotary settings differ from the model's."""
        transformer, by_layer = self.transformer, {}
        for layer_id in transformer.varied_layers:
            config = transformer.layers[layer_id].config
            if rotary_settings(config) != rotary_settings(transformer.config):
                by_layer[str(layer_id)] = RotaryEmbedding.from_config(config, persistent=False)
        if by_layer:
            self.by_layer = nn.ModuleDict(by_layer)

    @tokenwise
    @pre_cache
    def attention_fn(self, q: Tensor, k: Tensor, *args: Any, old_impl: AttentionFn, **kw_args: Any) -> Tensor:
        if not kw_args.get("cross_attention") and (self.layers is None or kw_args["layer_id"] in self.layers):
            rotary = getattr(self._modules.get("by_layer"), str(int(kw_args["layer_id"])), self.rotary_emb)
            if rotary.switch_length is not None:
                cached = kw_args["key_positions"].size(1) - whole_length(q.size(2), kw_args)
                rotary.check_cache(cached, kw_args["position_ids"], is_padded=kw_args.get("real_tokens") is not None)
            q, k = rotary(q, k, kw_args["position_ids"])
        return old_impl(q, k, *args, **kw_args)


class QKNormMixin(BaseMixin):
    """Applies an RMS norm to each head of the queries and of the keys in self attention.

    Each layer has one gain for its queries and one for its keys, shared by all heads. `head_size` is one number, or one
    for each layer, where None means no norms. `norm` is the registered name of an `RMSNorm` or a subclass, such as
    "offset_rms".
    """

    is_backbone = cacheable = supports_packing = supports_parallelism = ignores_weights = True
    supports_sequence_parallelism = True

    def __init__(
        self, num_layers: int, head_size: int | Sequence[int | None], eps: float = 1e-6, norm: str = "rms"
    ) -> None:
        super().__init__()
        sizes = head_size if isinstance(head_size, Sequence) else [head_size] * num_layers
        self.query = nn.ModuleList(nn.Identity() if size is None else get_norm(norm)(size, eps=eps) for size in sizes)
        self.key = nn.ModuleList(nn.Identity() if size is None else get_norm(norm)(size, eps=eps) for size in sizes)
        if not all(isinstance(module, RMSNorm | nn.Identity) for module in self.query):
            raise ConfigError(f"QKNormMixin needs an RMSNorm or a subclass of it, but the norm {norm!r} is neither.")

    def attach(self, edit: Editor) -> None:
        for layer_id, (size, _) in head_shapes(self.transformer).items():
            if layer_id < len(self.query) and isinstance(self.query[layer_id], nn.Identity):
                continue
            if layer_id >= len(self.query) or size != shape_of(self.query.get_parameter(f"{layer_id}.weight"))[0]:
                raise MixinError(f"Layer {layer_id} has heads of size {size}. Give QKNormMixin each layer's head size.")

    @tokenwise
    @pre_cache
    def attention_fn(self, q: Tensor, k: Tensor, *args: Any, old_impl: AttentionFn, **kw_args: Any) -> Tensor:
        if not kw_args.get("cross_attention"):
            q, k = self._normed(q, self.query[kw_args["layer_id"]]), self._normed(k, self.key[kw_args["layer_id"]])
        return old_impl(q, k, *args, **kw_args)

    def _normed(self, x: Tensor, norm: Any) -> Tensor:
        if self.parallel_group.size == 1 or isinstance(norm, nn.Identity):
            return norm(x)
        # Each rank has the whole gain but only some heads, so the gain's gradient needs summing.
        return norm.normalize(x, copy_to_model_parallel_region(norm.weight, self.parallel_group))


class SlidingWindowMixin(BaseMixin):
    """Limits each query to the last `window` keys, counting its own, in the given `layers` or in all of them.

    In an encoder, set `two_sided`. A query then sees as many keys after it as before it, and no more.
    """

    is_backbone = cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(self, window: int, layers: Iterable[int] | None = None, *, two_sided: bool = False) -> None:
        super().__init__()
        if type(window) is not int or window < 1:
            raise ConfigError(f"The window must be a whole number from 1, but it is {window!r}.")
        self.window, self.layers = window, None if layers is None else tuple(layers)
        self.two_sided = two_sided

    @pre_cache
    def attention_fn(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *args: Any, old_impl: AttentionFn, **kw_args: Any
    ) -> Tensor:
        keys, queries = kw_args["key_positions"].size(1), whole_length(q.size(2), kw_args)
        applies = not kw_args.get("cross_attention") and (self.layers is None or kw_args["layer_id"] in self.layers)
        if applies:
            mask = with_window(mask, self.window, queries, keys, two_sided=self.two_sided)
        return old_impl(q, k, v, mask, *args, **kw_args)


class ALiBiMixin(BaseMixin):
    """Adds ALiBi position biases: each attention score falls linearly with the key's distance, at a slope per head."""

    is_backbone = cacheable = supports_packing = supports_sequence_parallelism = True

    @pre_cache
    def attention_fn(self, q: Tensor, *args: Any, old_impl: AttentionFn, **kw_args: Any) -> Tensor:
        if kw_args.get("cross_attention"):
            return old_impl(q, *args, **kw_args)
        group = self.parallel_group
        slopes = _alibi_slopes(q.size(1) * group.size, q.device).chunk(group.size)[group.rank]
        bias = alibi_bias(slopes, kw_args["key_positions"], whole_length(q.size(2), kw_args))
        return old_impl(q, *args, **with_bias(kw_args, bias))


class UnscaledAttentionMixin(BaseMixin):
    """Turns off the division of attention scores by the square root of the head size, as GPT-Neo needs."""

    is_backbone = cacheable = supports_packing = supports_sequence_parallelism = True

    @pre_cache
    def attention_fn(self, *args: Any, old_impl: AttentionFn, **kw_args: Any) -> Tensor:
        return old_impl(*args, **kw_args | {"scaling_attention_score": False})


def _alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """Return ALiBi's slopes [heads]: a geometric series over the largest power of two, then values in between."""
    power = 1 << (heads.bit_length() - 1)
    head = torch.arange(heads, device=device)
    return torch.exp2(-8 / power * torch.where(head < power, head + 1, head - power + 0.5))
