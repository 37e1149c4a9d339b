"""The table of hook points: the steps of a forward pass that a mixin can replace or wrap."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HookPoint:
    """One step of the forward pass. A mixin's method called `name` runs there, with `positional` and then keywords."""

    name: str
    positional: tuple[str, ...]
    per_layer: bool = False
    #: Whether a method counts only if it is decorated. SwissArmyTransformer lacks the point, so a mixin written for
    #: it may have an ordinary method of this name.
    needs_mark: bool = False
    #: Whether the hooks of all mixins run independently, instead of forming a chain.
    coexists: bool = False


#: The points by name, in the order that a forward pass reaches them.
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
