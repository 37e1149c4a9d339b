"""Makes a `pt` export loadable by the original SwissArmyTransformer (SAT), and refuses one that SAT would misread.

SAT reads only the config and the weights. It ignores the manifest and any config field that it does not know, so
without these checks it could load an export and silently compute something else.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from sat.checkpoint.reshard import CHATGLM_HEAD, LLAMA_HEAD
from sat.checkpoint.writer import Checkpoint
from sat.errors import CheckpointError, did_you_mean, listing, warn
from sat.sharding import ShardSpec

#: The config fields that SAT ignores, each with the values that match what SAT computes.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": (None, "gelu_tanh"),
    "layernorm_order": ("post", "sandwich", "pre"),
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
_DECODER: dict[str, tuple[Any, ...]] = {"task_head": ("causal_lm",)}
_CHATGLM = _DECODER | {"use_position_table": (False,)}
_CHATGLM4 = _CHATGLM | {"hidden_act": ("silu",), "layernorm_type": ("rms",)}
_CHATGLM2 = _CHATGLM4 | {"rotary_interleaved": (True,)}
#: The built-in classes that SAT has too, and how each departs from `_FIXED`.
_CLASSES: dict[str, dict[str, tuple[Any, ...]]] = {
    "BaseModel": {},
    "CachedAutoregressiveModel": {},
    "ChatGLMModel": _CHATGLM,
    "ChatGLM2Model": _CHATGLM2,
    "ChatGLM3Model": _CHATGLM2,
    "ChatGLM4Model": _CHATGLM4,
    "GPT2Model": _DECODER,
    "PlainModule": {},
    "LLaMAModel": {
        **_DECODER,
        "hidden_act": ("silu",),
        "layernorm_type": ("rms",),
        "use_position_table": (False,),
        "sliding_window": (None,),
    },
    "BertModel": _BERT | {"use_token_types": (True,)},
    "RobertaModel": _BERT | {"use_token_types": (False,)},
    "ViTModel": {"hidden_act": ("gelu",), "task_head": ("classification",), "patch_bias": (True,)},
}
#: Built-in mixins without which the model computes the same.
_NEUTRAL_MIXINS = ("CachedAutoregressiveMixin", "RecomputeMixin", "SerializedEmbeddingMixin", "SerializedLinearMixin")
#: Built-in mixins that SAT has too.
_SHARED_MIXINS = ("AdapterMixin", "LoraMixin", "MLPHeadMixin", "PrefixTuningMixin")
#: The arguments of LoraMixin that SAT's has too. The others must be off, or as in `_LORA_DEFAULTS`.
_LORA_ARGUMENTS = ("layer_num", "r", "lora_alpha", "lora_dropout", "layer_range", "cross_attention")
_LORA_DEFAULTS = {"split_fused": True}


def for_original(checkpoint: Checkpoint, world: int, is_export: bool = True) -> Checkpoint:
    """Return the checkpoint with its config and shard specs adjusted to what SAT expects of `world` shards.

    With `is_export=False`, an LM head whose rows do not divide by `world` stays replicated. Only sat can open that.
    """
    # SAT treats every `*_path` setting as a file name, and fails on a number such as `drop_path`, or on None.
    no_paths = {k: v for k, v in checkpoint.config.items() if k.endswith("_path") and not isinstance(v, str)}
    config = {key: value for key, value in checkpoint.config.items() if key not in no_paths}
    specs = dict(checkpoint.manifest.specs)
    is_chatglm = CHATGLM_HEAD in checkpoint.tensors
    if is_chatglm and config.get("inner_hidden_size") is None:  # SAT's later ChatGLMs have no default for it
        config["inner_hidden_size"] = 4 * config["hidden_size"]
    name = CHATGLM_HEAD if is_chatglm else LLAMA_HEAD
    head = checkpoint.tensors.get(checkpoint.manifest.ties.get(name, name))
    if head is not None and (is_chatglm or _nearest_class(checkpoint) == "LLaMAModel") and name not in specs:
        rows = head.shape[0]  # SAT shards this head even when it replicates a small embedding
        if world > 1 and (is_export or rows % world == 0):
            specs[name] = ShardSpec(0, (rows,), pad=True)
    manifest = dataclasses.replace(checkpoint.manifest, specs=specs, settings=no_paths)
    return dataclasses.replace(checkpoint, config=config, manifest=manifest)


def check_export(checkpoint: Checkpoint, script_adds: Collection[str], more: Collection[str] = ()) -> None:
    """Raise unless SAT would compute the same model from this checkpoint.

    SAT's scripts add their own mixins and pass their own constructor keywords before they load weights.
    `script_adds` names those that the user's script supplies. One that is not named is an error, or only a warning if
    SAT would notice its absence from the weights. `more` lists further differences that the caller found in the model.
    """
    needed = _left_to_the_script(checkpoint)
    for name in script_adds:
        known = [*needed, *(recipe["name"] for recipe in checkpoint.manifest.mixins)]
        if name not in known:
            raise CheckpointError(
                f"script_adds names {name!r}, which the model does not have.{did_you_mean(name, known)}"
            )
    lost_mixins = _lost_mixins(checkpoint)
    if lost := [*lost_on_original(checkpoint), *lost_mixins, *more]:
        fix = "Use the safetensors or hf format."
        if lost_mixins:
            fix = "Call del_mixin (--without NAME) or merge_lora (--merge-lora) first, or use the safetensors format."
        raise CheckpointError(
            f"SwissArmyTransformer would not compute this model: it would not restore {listing(lost)}. {fix}"
        )
    unnamed = [name for name in needed if name not in script_adds]
    if unseen := [name for name in unnamed if not _shows_in_weights(name, checkpoint)]:
        raise CheckpointError(
            f"SwissArmyTransformer would not compute this model: it would not restore "
            f"{listing(needed[name] for name in unseen)}. If your script does that before it loads the weights, say so "
            f"with script_adds={unseen} (--script-adds NAME). Otherwise use the safetensors format."
        )
    if unnamed:
        warn(
            f"SwissArmyTransformer would not restore {listing(needed[name] for name in unnamed)} by itself, so its "
            f"script must, before load_checkpoint. To say that it does, pass script_adds={unnamed} (--script-adds)."
        )


def lost_on_original(checkpoint: Checkpoint) -> list[str]:
    """Describe each thing that SAT would silently ignore: the model's class, a setting or a changed attribute."""
    config, manifest = checkpoint.config, checkpoint.manifest
    name = str(config.get("model_class"))
    if name not in _CLASSES and _is_builtin(manifest.model):
        return [f"the class {name}"]
    nearest = _nearest_class(checkpoint)
    fixed = _FIXED | _CLASSES[nearest]
    lost = [f"{key}={config[key]!r} (it has {fixed[key][-1]!r})" for key in _ignored_settings(config, nearest)]
    is_rotary = config.get("is_rotary_emb") or nearest == "LLaMAModel" or nearest.startswith("ChatGLM")
    if is_rotary and _has_own_head_size(config):  # it rotates hidden_size / heads elements
        lost.append(f"hidden_size_per_attention_head={config['hidden_size_per_attention_head']} with rotary positions")
    if manifest.model.get("varies_layers"):
        lost.append(f"the layer_spec of {name}")
    changed = [key for key in (*manifest.attributes, *manifest.unrecorded) if not key.endswith("dropout.p")]
    return [*lost, *(f"the changed {key}" for key in changed)]


def adapter_differs(config: Mapping[str, Any]) -> str | None:
    """Name the setting under which SAT's AdapterMixin computes something other than sat's, or return None.

    SAT's replaces the whole layer with a post-norm one, whatever the model's own layers are.
    """
    if config.get("layernorm_order", "pre") != "post":
        return f"layernorm_order={config.get('layernorm_order', 'pre')!r}"
    return "cross attention (is_decoder)" if config.get("is_decoder") else None


def _left_to_the_script(checkpoint: Checkpoint) -> dict[str, str]:
    """Describe, by name, the keywords and mixin changes that a SAT script must repeat before it loads the weights."""
    manifest = checkpoint.manifest
    keywords = [*manifest.model.get("kwargs", ()), *manifest.model.get("unrecorded", ())]
    needed = {name: f"the keyword {name}=" for name in keywords}
    for name in manifest.removed_mixins:
        needed[name] = f"the deletion of the mixin {name!r}"
    for recipe in manifest.mixins:
        if not (_is_builtin(recipe) and recipe["class"] in _NEUTRAL_MIXINS):
            needed[recipe["name"]] = f"the mixin {recipe['name']!r}{_lora_call(recipe, checkpoint)}"
    return needed


def _shows_in_weights(name: str, checkpoint: Checkpoint) -> bool:
    """Return whether SAT would report missing or extra weights if a script forgot to add or delete this mixin."""
    is_lora = any(_is_lora(recipe) and recipe["name"] == name for recipe in checkpoint.manifest.mixins)
    has_weights = any(key.startswith(f"mixins.{name}.") for key in checkpoint.tensors)
    return is_lora or has_weights or name in checkpoint.manifest.removed_mixins


def _lost_mixins(checkpoint: Checkpoint) -> list[str]:
    """Describe the model's mixins that no SAT script could reproduce, each with the reason."""
    lost = []
    for recipe in checkpoint.manifest.mixins:
        if reason := _why_unsupported(recipe, checkpoint.config):
            lost.append(f"the mixin {recipe['name']!r} ({reason})")
    return lost


def _why_unsupported(recipe: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
    """Return the reason why SAT cannot reproduce the mixin in `recipe`, or None if it can."""
    kind = recipe["class"]
    if recipe.get("state"):
        return f"with the changed {listing(recipe['state'])}"
    if not _is_builtin(recipe) or kind in _NEUTRAL_MIXINS:
        return None
    if kind not in _SHARED_MIXINS:
        return f"it has no {kind}"
    if kind == "AdapterMixin" and (setting := adapter_differs(config)):
        return f"its AdapterMixin is another function with {setting}"
    if kind == "LoraMixin":
        arguments = {key: value for key, value in recipe["kwargs"].items() if key not in _LORA_ARGUMENTS}
        if own := [key for key, value in arguments.items() if _is_set(value) != _LORA_DEFAULTS.get(key, False)]:
            return f"its LoraMixin has no {listing(own)}"
        if _has_own_head_size(config):
            return "its LoraMixin needs heads that add up to hidden_size"
    return None


def _is_set(value: Any) -> bool:
    """Return whether a recorded argument is truthy. An empty tuple is recorded as `{"$tuple": []}`."""
    return bool(value) and value != {"$tuple": []}


def _lora_call(recipe: Mapping[str, Any], checkpoint: Checkpoint) -> str:
    """For a LoRA mixin, spell out the call that a SAT script needs, since a wrong alpha would raise no error."""
    if not _is_lora(recipe):
        return ""
    given = {key: value for key, value in recipe["kwargs"].items() if key in _LORA_ARGUMENTS and value is not None}
    arguments = {"layer_num": checkpoint.config.get("num_layers"), "r": 8} | given
    return f" as LoraMixin({', '.join(f'{key}={value}' for key, value in arguments.items())}) with reinit=True"


def _nearest_class(checkpoint: Checkpoint) -> str:
    """Return the name of the SAT class that the model is, or for a user's class the one whose settings fit best."""
    name = str(checkpoint.config.get("model_class"))
    recipe = checkpoint.manifest.model
    # Users wrote their own ChatGLMs before sat had one, so there the name alone says nothing about the settings.
    is_users_chatglm = name.startswith("ChatGLM") and bool(recipe) and not _is_builtin(recipe)
    if name in _CLASSES and not is_users_chatglm:
        return name
    candidates = [other for other in _CLASSES if CHATGLM_HEAD in checkpoint.tensors or not other.startswith("ChatGLM")]
    return min(candidates, key=lambda other: len(_ignored_settings(checkpoint.config, other)))


def _ignored_settings(config: Mapping[str, Any], class_name: str) -> list[str]:
    """Return the config fields that SAT's class would ignore, and whose values differ from what it assumes."""
    return [key for key, values in (_FIXED | _CLASSES[class_name]).items() if config.get(key, values[0]) not in values]


def _has_own_head_size(config: Mapping[str, Any]) -> bool:
    size = config.get("hidden_size_per_attention_head")
    return size is not None and size * config["num_attention_heads"] != config["hidden_size"]


def _is_builtin(recipe: Mapping[str, Any]) -> bool:
    return str(recipe.get("module")).startswith("sat.")


def _is_lora(recipe: Mapping[str, Any]) -> bool:
    return _is_builtin(recipe) and recipe["class"] == "LoraMixin"
