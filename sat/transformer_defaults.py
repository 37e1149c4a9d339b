"""What each hook point does when nothing overrides it.

A default's first argument is any object with a `transformer`, such as a mixin. The work itself is a method of the
module concerned, so that a hook and the unhooked path run the same code.
"""

from collections.abc import Callable
from typing import Any

import torch

from sat.config import TransformerConfig
from sat.ops.attention import attention

__all__ = [
    "ARGS_DEFAULT",
    "HOOKS_DEFAULT",
    "attention_fn_default",
    "attention_forward_default",
    "cross_attention_forward_default",
    "embedding_forward_default",
    "final_forward_default",
    "layer_forward_default",
    "mlp_forward_default",
    "position_embedding_forward_default",
    "position_ids_forward_default",
    "routing_forward_default",
    "standard_attention",
    "word_embedding_forward_default",
]

attention_fn_default = standard_attention = attention


def position_ids_forward_default(self: Any, position_ids: torch.Tensor, **kw_args: Any) -> torch.Tensor:
    return position_ids


def word_embedding_forward_default(self: Any, input_ids: torch.Tensor | None, *_: Any, **kw_args: Any) -> torch.Tensor:
    if input_ids is None and kw_args.get("inputs_embeds") is not None:
        return kw_args["inputs_embeds"]
    return self.transformer.embed_words(input_ids)


def position_embedding_forward_default(
    self: Any, position_ids: torch.Tensor, *_: Any, **kw_args: Any
) -> torch.Tensor | None:
    return self.transformer.embed_positions(position_ids)


def embedding_forward_default(self: Any, hidden_states: torch.Tensor, **kw_args: Any) -> torch.Tensor:
    return hidden_states


def layer_forward_default(self: Any, hidden_states: torch.Tensor, mask: torch.Tensor, **kw_args: Any) -> torch.Tensor:
    return _layer(self, kw_args)(hidden_states, mask, **kw_args)


def attention_forward_default(
    self: Any, hidden_states: torch.Tensor, mask: torch.Tensor, **kw_args: Any
) -> torch.Tensor:
    return stock_part(_layer(self, kw_args), "attention").compute(hidden_states, mask, **kw_args)


def cross_attention_forward_default(
    self: Any, hidden_states: torch.Tensor, cross_attention_mask: torch.Tensor, encoder_outputs: Any, **kw_args: Any
) -> torch.Tensor:
    return stock_part(_layer(self, kw_args), "cross_attention").compute(
        hidden_states, cross_attention_mask, encoder_outputs, **kw_args
    )


def routing_forward_default(
    self: Any, hidden_states: torch.Tensor, **kw_args: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    return stock_part(_layer(self, kw_args), "mlp").route_at_random(hidden_states)


def mlp_forward_default(self: Any, hidden_states: torch.Tensor, expert_id: int = 0, **kw_args: Any) -> torch.Tensor:
    chosen = {"expert_id": expert_id} if expert_id else {}
    return stock_part(_layer(self, kw_args), "mlp").compute(hidden_states, **chosen, **kw_args)


def final_forward_default(self: Any, logits: torch.Tensor, **kw_args: Any) -> torch.Tensor:
    """`logits` is SwissArmyTransformer's name for the hidden states that arrive here."""
    return self.transformer.project(logits, kw_args.get("parallel_output", False))


def stock_part(layer: Any, name: str) -> Any:
    """A layer's attention, cross attention or MLP, from inside any wrappers around it or the layer."""
    part = layer._modules.get(name)  # attribute lookups on a module are slow, and this runs in every hooked layer
    if hasattr(type(part), "hook_point"):
        return part
    return _inside(getattr(_inside(layer, name), name, None), "hook_point")


def _inside(module: Any, attribute: str) -> Any:
    if module is None or hasattr(module, attribute):
        return module
    return next((inner for inner in module.modules() if hasattr(inner, attribute)), None)


def _layer(owner: Any, kw_args: dict[str, Any]) -> Any:
    if "layer_id" not in kw_args:
        raise TypeError("layer_id did not reach the default. A hook must pass its **kw_args on, and any it named.")
    return layer_at(owner.transformer, kw_args["layer_id"])


def layer_at(transformer: Any, layer_id: Any) -> Any:
    layers = transformer._modules["layers"]
    found = layers._modules.get(str(layer_id)) if type(layer_id) is int and not torch.compiler.is_compiling() else None
    return layers[layer_id] if found is None else found


HOOKS_DEFAULT: dict[str, Callable[..., Any]] = {
    "position_ids_forward": position_ids_forward_default,
    "word_embedding_forward": word_embedding_forward_default,
    "position_embedding_forward": position_embedding_forward_default,
    "embedding_forward": embedding_forward_default,
    "layer_forward": layer_forward_default,
    "attention_forward": attention_forward_default,
    "attention_fn": attention_fn_default,
    "cross_attention_forward": cross_attention_forward_default,
    "routing_forward": routing_forward_default,
    "mlp_forward": mlp_forward_default,
    "final_forward": final_forward_default,
}

#: Each keyword of a transformer's constructor, with the config field behind it and that field's default.
ARGS_DEFAULT: dict[str, tuple[str, Any]] = {
    **{name: (name, default) for name, default in vars(TransformerConfig()).items()},
    "embedding_dropout_prob": ("hidden_dropout", 0),
    "attention_dropout_prob": ("attention_dropout", 0),
    "output_dropout_prob": ("hidden_dropout", 0),
}
