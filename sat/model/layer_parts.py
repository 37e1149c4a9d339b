"""The base classes of a layer's parts, from which users derive their own: `TokenMixer` and `FeedForward`.

Each part's `forward` runs the hook at its hook point, if there is one. Its `compute` does the default work.
"""

from collections.abc import Callable
from typing import Any

import torch

from sat.errors import InputError
from sat.model.binding import running
from sat.model.layer_spec import LayerBuilder
from sat.model.weak_refs import OnTransformer
from sat.mpu.eval_mode import Dropout
from sat.mpu.sharded import ShardedModule
from sat.ops.layer_state import run_with_own_state
from sat.transformer_defaults import layer_at, unwrapped_part

#: Stands for `BaseTransformer`, which is defined further up.
Transformer = Any


class LayerPart(OnTransformer, ShardedModule):
    """A layer or one of its parts. It knows its layer's index, and its transformer, which holds the hooks."""

    def __init__(self, build: LayerBuilder) -> None:
        super().__init__()
        self.layer_id = build.spec.layer_id
        self.set_transformer(build.transformer)

    def find_transformer(self) -> Transformer:
        """Return the running transformer. A layer that was moved out of a deleted model uses that one's hooks."""
        if running.frame is None:
            raise InputError(f"The model of this {type(self).__name__} was deleted. Keep the model to call its layers.")
        return running.frame.transformer

    @property
    def hooks(self) -> dict[str, Callable[..., Any]]:
        """The hooks of the model that is running, by hook point."""
        return self.transformer.frame.hooks

    def _set_layer_id(self, attribute: str, kw_args: dict[str, Any]) -> None:
        """Make `kw_args["layer_id"]` name this layer, even when a hook calls it from another layer.

        The default at the end of a chain finds its module by that id.
        """
        layer_id = kw_args.get("layer_id")
        if layer_id is None or unwrapped_part(layer_at(self.transformer, layer_id), attribute) is not self:
            kw_args["layer_id"] = self.layer_id


class TokenMixer(LayerPart):
    """The base class of the part of a layer that mixes positions: attention, a convolution or a recurrence.

    A subclass takes a `LayerBuilder` in its constructor, and implements `compute`. It becomes `layer.attention`, and
    `attention_forward` hooks wrap it. To work with the cache, it keeps what it needs of earlier positions in
    `layer_state`.
    """

    hook_point = "attention_forward"
    #: False says that it never calls `attention_fn`, so that tools such as prefix tuning leave its layer out.
    has_attention = True

    def forward(self, hidden_states: torch.Tensor, mask: torch.Tensor, **kw_args: Any) -> torch.Tensor:
        """Run the `attention_forward` hook if there is one, and otherwise `compute`."""
        hook = self.hooks.get("attention_forward")
        if hook is None and self.has_attention:
            return self.compute(hidden_states, mask, **kw_args)
        if hook is None:  # a `layer_forward` hook may call it twice, and then each run needs its own state
            return run_with_own_state("attention_forward", self.compute, None, hidden_states, mask, **kw_args)
        self._set_layer_id("attention", kw_args)
        return hook(hidden_states, mask, **kw_args)

    def compute(self, hidden_states: torch.Tensor, mask: torch.Tensor, **kw_args: Any) -> torch.Tensor:
        """Map the normed hidden states [batch, length, hidden] to the update that is added to the residual stream."""
        raise NotImplementedError(f"{type(self).__name__} must define compute(hidden_states, mask, **kw_args).")

    def describe_fast_paths(self, hooks: dict[str, Callable[..., Any]]) -> list[str]:
        """Return lines for `explain()` on any fast path of its own, which a model with these `hooks` has or loses."""
        return []


class FeedForward(LayerPart):
    """The base class of the part of a layer that transforms each position independently, such as an MLP.

    A subclass takes a `LayerBuilder` in its constructor, and implements `compute`. It becomes `layer.mlp`, and
    `mlp_forward` hooks wrap it.
    """

    hook_point = "mlp_forward"

    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(build)
        self.dropout = Dropout(build.config.hidden_dropout)

    def forward(self, hidden_states: torch.Tensor, **kw_args: Any) -> torch.Tensor:
        """Run the block through its hooks, and then apply dropout in training."""
        output = self.through_hooks(hidden_states, kw_args)
        return self.dropout(output) if self.training else output

    def through_hooks(self, hidden_states: torch.Tensor, kw_args: dict[str, Any]) -> torch.Tensor:
        """Run the `mlp_forward` hook if there is one, and otherwise `compute`."""
        hook = self.hooks.get("mlp_forward")
        if hook is None:
            return self.compute(hidden_states, **kw_args)
        self._set_layer_id("mlp", kw_args)
        return hook(hidden_states, **kw_args)

    def compute(self, hidden_states: torch.Tensor, **kw_args: Any) -> torch.Tensor:
        """Map the normed hidden states [batch, length, hidden] to the update that is added to the residual stream."""
        raise NotImplementedError(f"{type(self).__name__} must define compute(hidden_states, **kw_args).")
