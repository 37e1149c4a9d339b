"""The table of hook points."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HookPoint:
    """A place where a method of this `name` takes over, called with `positional` and then keywords."""

    name: str
    positional: tuple[str, ...]
    per_layer: bool = False
    #: Older mixins may have a helper of this name, so a method counts only when it is decorated.
    needs_mark: bool = False
    #: Every owner's hook runs side by side, instead of forming a chain.
    coexists: bool = False


#: In the order that a forward pass meets them.
HOOK_POINTS = {
    point.name: point
    for point in (
        HookPoint("position_ids_forward", ("position_ids",), needs_mark=True),
        HookPoint("word_embedding_forward", ("input_ids",)),
        HookPoint("position_embedding_forward", ("position_ids",)),
        HookPoint("embedding_forward", ("hidden_states",), needs_mark=True),
        HookPoint("layer_forward", ("hidden_states", "mask"), per_layer=True),
        HookPoint("attention_forward", ("hidden_states", "mask"), per_layer=True),
        HookPoint("attention_fn", ("query", "key", "value", "mask", "dropout_fn"), per_layer=True),
        HookPoint(
            "cross_attention_forward", ("hidden_states", "cross_attention_mask", "encoder_outputs"), per_layer=True
        ),
        HookPoint("routing_forward", ("hidden_states",), per_layer=True),
        HookPoint("mlp_forward", ("hidden_states",), per_layer=True),
        HookPoint("final_forward", ("hidden_states",)),
        HookPoint("head_forward", ("hidden_states",), needs_mark=True, coexists=True),
    )
}
