"""Which shortcuts a model's hooks allow: the fused loss, projecting only the last position, the KV cache."""

from typing import TYPE_CHECKING, Any

from sat.hooks.links import Link
from sat.kernels import linear
from sat.model.assembly.binding import unmarked_behind_cache
from sat.model.modes import is_watched
from sat.mpu.layers import VocabParallelEmbedding, VocabParallelHead
from sat.ops.log_probs import Projection
from sat.ops.rotary import RotaryEmbedding
from sat.ops.serialized import SlicedProduct

if TYPE_CHECKING:
    from sat.model.base_model import BaseModel


def own_forward(model: "BaseModel", trusted: tuple[str, ...] = ("sat.model.base_model",)) -> str | None:
    """What, if anything, stands between a call of the model and its transformer, and so must not be bypassed."""
    if not str(getattr(model.forward, "__module__", None)).startswith(trusted):
        return f"{type(model).__name__} overrides forward"
    if (
        model._forward_hooks
        or model._forward_pre_hooks
        or model.transformer._forward_hooks
        or model.transformer._forward_pre_hooks
    ):
        return "torch forward hooks are registered on the model"
    if type(model.transformer).forward.__module__ != "sat.model.transformer":
        return f"{type(model.transformer).__name__} overrides forward"
    return None


def embeds_for_itself(model: "BaseModel") -> bool:
    """Whether a hook could turn the ids into another number of positions."""
    plan = model._binding.plan
    links = [link for point in ("word_embedding_forward", "embedding_forward") for link in plan.chain(point).links]
    return any(not (link.builtin and link.marks.tokenwise) for link in links)


def needs_all_positions(model: "BaseModel") -> str | None:
    """Why the head cannot run on a few positions at a time, if it cannot."""
    for link in model._binding.plan.chain("final_forward").links:
        if not link.marks.tokenwise:
            return f"final_forward of {link.owner!r} is not marked @tokenwise"
    return own_forward(model)


def bare_projection(model: "BaseModel") -> Projection | None:
    """The head's matrix, if the head is nothing but a product with it."""
    chain = model._binding.plan.chain("final_forward")
    module: Any = model.transformer.lm_head or getattr(model.transformer, "word_embeddings", None)
    if chain.provider is not None:
        name, attribute = chain.provider.owner, chain.provider.marks.projection
        module = getattr(model.mixins[name], attribute) if attribute and name in model.mixins else None
    if chain.wrappers or type(module) not in (VocabParallelEmbedding, VocabParallelHead) or is_watched(module):
        return None
    if module.product is not linear and not isinstance(module.product, SlicedProduct):
        return None
    (start, stop), slices = module.vocab_range, getattr(module.product, "factor", 1)
    return Projection(
        module.weight,
        module.bias,
        start,
        stop,
        module.vocab_size if module.group_of("weight").size > 1 else stop,
        module.group_of("weight"),
        slices,
    )


def cache_refusal(model: "BaseModel") -> str | None:
    names = [name for name, mixin in model.mixins.items() if getattr(mixin, "cacheable", None) is False]
    return f"The mixin {names[0]!r} is not cacheable." if names else None


def _follows_length(model: "BaseModel") -> str | None:
    tables = [module for module in model.modules() if isinstance(module, RotaryEmbedding)]
    if any(table.follows_length(model.config.max_sequence_length) for table in tables):
        return "dynamic rotary scaling follows the furthest position of each pass"
    return None


def _watcher(model: "BaseModel", trusts_cacheable: bool = False) -> str | None:
    """What, if anything, could count on getting every row of a batch, a token at a time."""
    owners: dict[str, Any] = {"model": model, **dict(model.mixins.items())}
    for link in model._binding.plan.links:
        is_vouched = trusts_cacheable and getattr(owners.get(link.owner), "cacheable", None)
        if not is_vouched and (not link.builtin or getattr(owners.get(link.owner), "_watches", False)):
            return f"{link.owner!r} has hooks"
    if any(map(is_watched, model.modules())):
        return "torch forward hooks are registered"
    for module in () if trusts_cacheable else model.transformer.modules():
        if not type(module).__module__.startswith(("sat.", "torch.")):
            return f"a {type(module).__name__} runs code of yours"
    return None if trusts_cacheable and getattr(model, "cacheable", None) else own_forward(model)


def draft_refusal(model: "BaseModel") -> str | None:
    if reason := _watcher(model, trusts_cacheable=True):
        return (
            f"{reason}, and would see guesses that are then taken back. "
            "If a mixin keeps no state and treats every position alike, set cacheable = True on it"
        )
    return _follows_length(model)


def needs_all_rows(model: "BaseModel") -> str | None:
    """Why generation cannot drop or share rows, if it cannot."""
    return _watcher(model) or _follows_length(model)


def cache_suspects(model: "BaseModel") -> dict[str, list[Link]]:
    """The hooks that could be wrong with the cache, under what they would have to be seen doing ("" for nothing)."""
    plan, trusted = (
        model._binding.plan,
        [name for name, mixin in model.mixins.items() if getattr(mixin, "cacheable", None)],
    )
    behind = unmarked_behind_cache(plan)
    suspects = {
        "": [link for link in behind if not link.marks.wrapper],
        "attention": behind,
        "mask": [link for point in ("layer_forward", "attention_forward") for link in plan.chain(point).links],
    }
    suspects = {
        sign: [link for link in links if not link.builtin and link.owner not in trusted]
        for sign, links in suspects.items()
    }
    return {sign: links for sign, links in suspects.items() if links}
