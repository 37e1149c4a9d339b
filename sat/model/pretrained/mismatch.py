"""What happens when a checkpoint lacks some of a model's weights, or has more."""

from typing import Any

from sat.checkpoint.original_sat import adapter_differs
from sat.errors import CheckpointError, warn
from sat.model.core import HookedModel
from sat.model.mixin_stack import key_prefix
from sat.model.ownership import owned_tensors
from sat.model.pretrained import weights
from sat.model.pretrained.stored import Stored
from sat.model.registry import mixin_registry


def _new_wrappers(model: Any, match: weights.Match) -> dict[str, set[str]]:
    """The mixins, such as LoRA on a base checkpoint, none of whose wrappers' weights are stored; with those keys."""
    if not match.missing:
        return {}
    live, missing, found = weights.live_tensors(model), set(match.missing), dict[str, set[str]]()
    recorded = [recipe["name"] for recipe in match.stored.manifest.mixins] if match.stored.manifest else []
    for name, entry in (model.mixin_stack.all_entries() if isinstance(model, HookedModel) else {}).items():
        if entry.journal.replacements and name not in recorded:
            owned = {id(tensor) for tensor in owned_tensors(model, name).values()}
            keys = {key for key, tensor in live.items() if id(tensor) in owned}
            found |= {name: keys} if keys and keys <= missing else {}
    return found


def refuse_mismatch(
    model: Any, match: weights.Match, args: Any, strict: bool | None, allow_extra: bool = False
) -> None:
    """Raise for missing or extra weights, unless `strict` or SwissArmyTransformer's settings in `args` allow them."""
    _refuse_other_adapter(model, match.stored)
    mode = getattr(args, "mode", "inference")
    force = "force_inference" if mode == "inference" else "force_train"
    if strict is False or (strict is None and getattr(args, force, False)):
        return
    lacking = set(match.missing).difference(*_new_wrappers(model, match).values())
    lacking = {name for name in lacking if mode != "finetune" or not ("mixins" in name or "cross_attention" in name)}
    refuses_missing = match.missing and (strict or lacking)
    refuses_extra = match.unexpected and (strict or (mode == "inference" and not allow_extra))
    if refuses_missing or refuses_extra:
        fixes = [f"To load the rest all the same, {f'set args.{force}' if allow_extra else 'pass strict=False'}."]
        if match.unexpected and match.stored.manifest is None and not match.stored.hugging_face and not allow_extra:
            fixes.insert(
                0, "If it had mixins that it does not record, use build_only=True, add them, and call load_checkpoint."
            )
        raise CheckpointError(" ".join([match.report(), *_other_head(model, match.stored), *fixes]))


def _refuse_other_adapter(model: Any, stored: Stored) -> None:
    """Raise for an AdapterMixin that SwissArmyTransformer trained with other arithmetic than ours would run it with."""
    if stored.manifest is not None or stored.hugging_face is not None:
        return
    for path, module in model.named_modules():
        if not (hasattr(module, "ff1") and isinstance(module, mixin_registry.get("AdapterMixin", "sat"))):
            continue
        is_stored = any(key.endswith(f"{path}.ff1.0.weight") for key in stored.shards[0])
        if is_stored and (setting := adapter_differs(vars(module.transformer.config))):
            raise CheckpointError(
                f"{stored.place} has an AdapterMixin ({path}) that SwissArmyTransformer ran in post-norm layers of "
                f"its own, although the model has {setting}. sat would compute another model from it. Write such a "
                "layer_forward in a mixin of your own, with the lists ff1 to ff4, and load into that."
            )


def _other_head(model: Any, stored: Stored) -> list[str]:
    """The likeliest cause of a mismatch, if one applies."""
    absent = [
        part for part in getattr(model, "part_names", ()) if not any(k.startswith(part) for k in stored.shards[0])
    ]
    if len(absent) == 1:
        return [f"It has no {absent[0]} at all. Name a checkpoint that was saved with its {absent[0]}."]
    if stored.hugging_face is None:
        return []
    named, built = stored.folder.config.get("architectures"), stored.hugging_face.architecture
    if getattr(model, "head_settings", ()):
        return [] if named else [f"{stored.config_file.name} has no 'architectures', which chooses the head. Add it."]
    if not named or built.lower() in str(named).lower():
        return []
    return [f"It sets architectures={named!r}, but of that family's heads sat implements only {built}."]


def finish_partial_load(model: Any, match: weights.Match, args: Any) -> None:
    """Say what was not loaded. When fine-tuning, each mixin that lacks weights initialises itself from the rest."""
    if report := match.report():
        warn(report + (" The missing ones keep their initial values." if match.missing else ""))
    if match.missing and isinstance(model, HookedModel):
        tuning = getattr(args, "mode", "inference") == "finetune"
        own = [name for name in model.named_mixins() if any(key.startswith(key_prefix(name)) for key in match.missing)]
        model.reinit(dict.fromkeys([*_new_wrappers(model, match), *(own if tuning else [])]))
