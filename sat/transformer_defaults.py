"""The default implementation of each hook point, which runs when no mixin provides that point.

A hook may call one itself, passing its mixin (or anything else with a `transformer` attribute) as `self`. Each default
only calls a method of the module concerned, so hooked and unhooked models run the same code.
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
    """Return the position ids unchanged."""
    return position_ids


def word_embedding_forward_default(self: Any, input_ids: torch.Tensor | None, *_: Any, **kw_args: Any) -> torch.Tensor:
    """Look `input_ids` up in the word embeddings, or return the keyword `inputs_embeds` if there are no ids."""
    if input_ids is None and kw_args.get("inputs_embeds") is not None:
        return kw_args["inputs_embeds"]
    return self.transformer.embed_words(input_ids)


def position_embedding_forward_default(
    self: Any, position_ids: torch.Tensor, *_: Any, **kw_args: Any
) -> torch.Tensor | None:
    """Look `position_ids` up in the position table. Return None if the model has no such table."""
    return self.transformer.embed_positions(position_ids)


def embedding_forward_default(self: Any, hidden_states: torch.Tensor, **kw_args: Any) -> torch.Tensor:
    """Return the sum of the word and position embeddings unchanged."""
    return hidden_states


def layer_forward_default(self: Any, hidden_states: torch.Tensor, mask: torch.Tensor, **kw_args: Any) -> torch.Tensor:
    """Run the layer `kw_args["layer_id"]` on hidden states [batch, length, hidden]."""
    return _layer(self, kw_args)(hidden_states, mask, **kw_args)


def attention_forward_default(
    self: Any, hidden_states: torch.Tensor, mask: torch.Tensor, **kw_args: Any
) -> torch.Tensor:
    """Run the self attention, or other token mixer, of the layer `kw_args["layer_id"]`."""
    return unwrapped_part(_layer(self, kw_args), "attention").compute(hidden_states, mask, **kw_args)


def cross_attention_forward_default(
    self: Any, hidden_states: torch.Tensor, cross_attention_mask: torch.Tensor, encoder_outputs: Any, **kw_args: Any
) -> torch.Tensor:
    """Run the cross attention of the layer `kw_args["layer_id"]` over `encoder_outputs`."""
    return unwrapped_part(_layer(self, kw_args), "cross_attention").compute(
        hidden_states, cross_attention_mask, encoder_outputs, **kw_args
    )


def routing_forward_default(
    self: Any, hidden_states: torch.Tensor, **kw_args: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """Send each token to two random experts. Return their weights and their indices, each [tokens, 2]."""
    return unwrapped_part(_layer(self, kw_args), "mlp").route_at_random(hidden_states)


def mlp_forward_default(self: Any, hidden_states: torch.Tensor, expert_id: int = 0, **kw_args: Any) -> torch.Tensor:
    """Run the MLP of the layer `kw_args["layer_id"]`, or its expert `expert_id`."""
    chosen = {"expert_id": expert_id} if expert_id else {}
    return unwrapped_part(_layer(self, kw_args), "mlp").compute(hidden_states, **chosen, **kw_args)


def final_forward_default(self: Any, logits: torch.Tensor, **kw_args: Any) -> torch.Tensor:
    """Project the final hidden states to the vocabulary. SwissArmyTransformer calls that argument `logits`."""
    return self.transformer.project(logits, kw_args.get("parallel_output", False))


def unwrapped_part(layer: Any, name: str) -> Any:
    """Return a layer's "attention", "cross_attention" or "mlp" module, looking inside any mixin's wrappers."""
    part = layer._modules.get(name)  # attribute lookups on a module are slow, and this runs in every hooked layer
    if hasattr(type(part), "hook_point"):
        return part
    return _inside(getattr(_inside(layer, name), name, None), "hook_point")


def _inside(module: Any, attribute: str) -> Any:
    """Return `module`, or else the first module inside it that has this attribute."""
    if module is None or hasattr(module, attribute):
        return module
    return next((inner for inner in module.modules() if hasattr(inner, attribute)), None)


def _layer(owner: Any, kw_args: dict[str, Any]) -> Any:
    if "layer_id" not in kw_args:
        raise TypeError("layer_id did not reach the default. A hook must pass its **kw_args on, and any it named.")
    return layer_at(owner.transformer, kw_args["layer_id"])


def layer_at(transformer: Any, layer_id: Any) -> Any:
    """Return `transformer.layers[layer_id]`, faster than `nn.ModuleList` does. This runs for every layer of a pass."""
    layers = transformer._modules["layers"]
    if type(layer_id) is int and not torch.compiler.is_dynamo_compiling():
        layer = layers._modules.get(str(layer_id))
        if layer is not None:
            return layer
    return layers[layer_id]


#: Maps each hook point to its default.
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

#: Maps each keyword of the transformer's constructor to its config field and that field's default.
ARGS_DEFAULT: dict[str, tuple[str, Any]] = {
    **{name: (name, default) for name, default in vars(TransformerConfig()).items()},
    "embedding_dropout_prob": ("hidden_dropout", 0),
    "attention_dropout_prob": ("attention_dropout", 0),
    "output_dropout_prob": ("hidden_dropout", 0),
}
