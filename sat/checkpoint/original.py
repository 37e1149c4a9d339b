"""What SwissArmyTransformer would make of a checkpoint of ours."""

from typing import Any

from sat.checkpoint.writer import Checkpoint

#: Our config fields that it would ignore, with the values that it computes by.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": (None, "gelu_tanh"),
    "layernorm_type": (None, "layer"),
    "use_position_table": (None, True),
    "rotary_base": (10000,),
    "rotary_dim": (None,),
    "rotary_interleaved": (False,),
    "rotary_scaling": (None,),
    "biased_layers": (None,),
    "untied_head": (False,),
}
_BERT = {"hidden_act": ("gelu",), "task_head": ("masked_lm",), "head_layernorm_epsilon": (1e-5,)}
#: The built-in classes that it can build with our keys, and how each departs from `_FIXED`.
_CLASSES: dict[str, dict[str, tuple[Any, ...]]] = {
    "BaseModel": {},
    "CachedAutoregressiveModel": {},
    "GPT2Model": {},
    "LLaMAModel": {
        "hidden_act": ("silu",),
        "layernorm_type": ("rms",),
        "use_position_table": (False,),
        "sliding_window": (None,),
    },
    "BertModel": _BERT,
    "RobertaModel": _BERT | {"use_token_types": (False,)},
    "ViTModel": {"hidden_act": ("gelu",), "task_head": ("classification",), "patch_bias": (True,)},
}


def lost_on_original(checkpoint: Checkpoint) -> list[str]:
    """What it would ignore in this checkpoint, and so compute other results."""
    name, recipe = str(checkpoint.config.get("model_class")), checkpoint.manifest.model
    if name not in _CLASSES and str(recipe.get("module")).startswith("sat."):
        return [f"the class {name}"]
    # A user's class most likely extends the built-in one that its settings are nearest to.
    candidates = [_CLASSES[name]] if name in _CLASSES else _CLASSES.values()
    lost = (
        [key for key, values in (_FIXED | own).items() if checkpoint.config.get(key, values[0]) not in values]
        for own in candidates
    )
    return [*min(lost, key=len), *(f"{key}=" for key in recipe.get("kwargs", ()))]
