"""What a layer hands to all later layers of a pass, such as keys and values that they share.

An entry of `output_cross_layer` normally reaches only the next layer. One whose name starts with `for_later_layers_`
reaches all of them, also past a layer that a hook skips, until one removes it from its own `output_cross_layer`.
"""

from typing import Any

from torch import Tensor

from sat.errors import MixinError

FOR_LATER_LAYERS = "for_later_layers_"


def passed_on(received: dict[str, Any]) -> dict[str, Any]:
    """Return a layer's initial `output_cross_layer`: those of the entries it received that are for all later layers."""
    return {name: value for name, value in received.items() if name.startswith(FOR_LATER_LAYERS)}


def shared_names(source: int) -> tuple[str, str]:
    """Return the keywords under which later layers get the keys and the values of the layer `source`."""
    return f"{FOR_LATER_LAYERS}keys_{source}", f"{FOR_LATER_LAYERS}values_{source}"


def shared_keys(source: int, kw_args: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the keys and values [batch, heads, new positions, head size] that the layer `source` has shared."""
    keys, values = shared_names(source)
    if keys not in kw_args:
        raise MixinError(
            f"Layer {kw_args.get('layer_id')} attends to the keys and values of layer {source}, but did not get them. "
            f"A hook must not skip the attention of layer {source}, and must pass its **kw_args on."
        )
    return kw_args[keys], kw_args[values]


def exchange_keys(key: Tensor, value: Tensor, source: int, kw_args: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """In the layer `source`, share `key` and `value` and return them. In a later layer, return the shared ones."""
    if kw_args["layer_id"] != source:
        return shared_keys(source, kw_args)
    keys, values = shared_names(source)
    kw_args["output_cross_layer"][keys], kw_args["output_cross_layer"][values] = key, value
    return key, value
