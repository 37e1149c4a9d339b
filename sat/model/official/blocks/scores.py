"""Mixins that change how attention scores become weights: a scale, a soft cap, and sinks.

Each only passes a keyword to the default attention, so a sliding window still keeps only its last keys in the cache.
Of two scales or two caps, the one that was added later holds, so a user's replaces an architecture's. Cross attention
is left alone.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sat.errors import MixinError
from sat.hooks import pre_cache
from sat.model.edits import Editor
from sat.model.layers import attending_layers, head_shapes
from sat.model.mixin import BaseMixin
from sat.mpu.sharded import ShardedList
from sat.ops.scores import checked_positive
from sat.sharding import ShardSpec

AttentionFn = Callable[..., Tensor]


class AttentionScaleMixin(BaseMixin):
    """Multiplies the attention scores by `scale`, in place of dividing them by the square root of the head size."""

    is_backbone = cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = checked_positive("The scale of the attention scores", scale)

    @pre_cache
    def attention_fn(self, *args: Any, old_impl: AttentionFn, **kw_args: Any) -> Tensor:
        if not kw_args.get("cross_attention") and kw_args.get("scaling_attention_score", True):
            kw_args.setdefault("attention_scale", self.scale)
        return old_impl(*args, **kw_args)


class AttentionCapMixin(BaseMixin):
    """Applies a soft cap to the scaled attention scores: each becomes `cap * tanh(score / cap)`, as in Gemma 2."""

    is_backbone = cacheable = supports_packing = supports_sequence_parallelism = True
    #: It tells `explain()` that no fused kernel can do this.
    needs_attention_scores = True

    def __init__(self, cap: float) -> None:
        super().__init__()
        self.cap = checked_positive("The cap on the attention scores", cap)

    @pre_cache
    def attention_fn(self, *args: Any, old_impl: AttentionFn, **kw_args: Any) -> Tensor:
        if not kw_args.get("cross_attention"):
            kw_args.setdefault("attention_score_cap", self.cap)
        return old_impl(*args, **kw_args)


class AttentionSinkMixin(BaseMixin):
    """Gives each head a learnt logit that joins its softmax but has no value, so that the head can attend to nothing.

    `sinks[i]` holds the logits [heads] of layer i, which start at `initial`. `num_attention_heads` is the number of
    query heads over all tensor-parallel ranks. A layer without attention gets no sinks.
    """

    is_backbone = cacheable = supports_packing = supports_parallelism = ignores_weights = True
    supports_sequence_parallelism = True
    needs_attention_scores = True

    def __init__(self, num_layers: int, num_attention_heads: int, initial: float = 0.0) -> None:
        super().__init__()
        self.num_layers, self.num_attention_heads, self.sinks = num_layers, num_attention_heads, ShardedList()
        for layer_id in range(num_layers):
            logits = torch.full((num_attention_heads,), float(initial))
            self.sinks.register_sharded(str(layer_id), logits, ShardSpec(0, (num_attention_heads,)))

    def attach(self, edit: Editor) -> None:
        layers = self.transformer.layers
        for layer_id in head_shapes(self.transformer):
            heads = layers[layer_id].config.num_attention_heads
            if (self.num_layers, self.num_attention_heads) != (len(layers), heads):
                raise MixinError(
                    f"The sinks are for {self.num_layers} layers of {self.num_attention_heads} heads, but the model "
                    f"has {len(layers)} layers, and {heads} heads in layer {layer_id}."
                )
        wanted = attending_layers(self.transformer)
        if not wanted:
            raise MixinError("Sinks need attention, and no layer of this model has any.")
        if not self.sinks.keep_only(wanted):  # the others would never get a gradient
            raise MixinError("These sinks lack some of the layers in which this model attends. Make new ones.")

    @pre_cache
    def attention_fn(self, *args: Any, old_impl: AttentionFn, **kw_args: Any) -> Tensor:
        if not kw_args.get("cross_attention"):
            sinks, earlier = self.sinks[kw_args["layer_id"]], kw_args.get("attention_sinks")
            # Two sinks in one softmax take the same share as one whose exponential is the sum of theirs.
            kw_args["attention_sinks"] = sinks if earlier is None else torch.logaddexp(sinks, earlier)
        return old_impl(*args, **kw_args)
