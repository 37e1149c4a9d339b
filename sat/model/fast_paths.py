"""Decides which optimisations a model can use, such as the KV cache and the fused loss.

The decisions follow only from what the model's hooks and modules declare, so a user's class is treated like a built-in
one.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from sat.hooks.chain import Link
from sat.hooks.marks import promises
from sat.kernels import linear
from sat.model.core import HookedModel
from sat.model.layers import MLP, BaseTransformerLayer, SelfAttention
from sat.model.transformer import BaseTransformer
from sat.mpu.layers import VocabParallelEmbedding, VocabParallelHead
from sat.ops.activations import ACTIVATIONS
from sat.ops.log_probs import Projection
from sat.ops.rotary import RotaryEmbedding
from sat.ops.serialized import SlicedProduct, SlicedRun
from sat.torch_private import forward_hooks, has_torch_hooks, must_be_called

#: torch's modules that treat each position alone. They cannot declare it themselves.
_TOKENWISE_MODULES = (
    *(nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity, nn.Sequential),
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Mish, nn.ELU, nn.Tanh, nn.Sigmoid, nn.Softplus),
)


@dataclass(frozen=True)
class FastPaths:
    """Which optimisations a model can use. A `str | None` field is None if one is on, and otherwise says why not."""

    #: The hooks, modules and `forward` that are not declared cacheable, so that generation must verify them.
    undeclared: tuple[str, ...]
    #: The names of the mixins that record activations.
    observers: tuple[str, ...]
    #: Why generation cannot use the KV cache.
    cache_refusal: str | None
    #: Why generation can neither drop finished rows nor read a repeated prompt once.
    needs_all_rows: str | None
    #: Why generation cannot use speculative decoding.
    draft_refusal: str | None
    #: Why a server cannot decode different requests in one batch.
    batch_refusal: str | None
    #: Why the head cannot run on a few positions at a time.
    needs_all_positions: str | None
    #: Whether only the architecture's own code runs. Otherwise the first compiled step is checked.
    is_architecture_only: bool
    #: The lengths past which rotary frequencies change for all positions, so that the cache must be filled again.
    refill_lengths: tuple[int, ...]


def of(model: HookedModel) -> FastPaths:
    """Work out a model's fast paths. This visits every module, so call it once for each generation, not each step."""
    links = model.binding.plan.links
    observers = tuple(dict.fromkeys(link.owner for link in links if link.traits.observes))
    # Side heads do not count: they do not affect the logits, and generation does not run them.
    hooks = [link for link in links if not link.is_declared and link.point != "head_forward"]
    others = list(dict.fromkeys(_undeclared_besides_hooks(model, "cacheable")))
    # Verification cannot check what an observer records, or a tokenwise head that differs by row, such as one with a
    # bias for each prompt. So both keep all their rows.
    heads = [link for link in model.binding.plan.chain("final_forward").links if not link.traits.cacheable]
    row_reasons = [*(f"{name!r} has hooks" for name in (*observers, *(link.owner for link in heads))), *others]
    sees_drafts = f"{observers[0]!r} observes, and would see guesses that are then taken back" if observers else None
    return FastPaths(
        undeclared=(*(f"{link.owner!r} ({link.place})" for link in hooks), *others),
        observers=observers,
        cache_refusal=cache_refusal(model),
        needs_all_rows=row_reasons[0] if row_reasons else _follows_length(model),
        draft_refusal=sees_drafts or _follows_length(model),
        batch_refusal=_batch_refusal(model, observers),
        needs_all_positions=needs_all_positions(model),
        is_architecture_only=not (hooks or row_reasons or model.binding.has_added_hooks),
        refill_lengths=tuple(sorted({table.switch_length for table in _rotaries(model) if table.switch_length})),
    )


def own_forward(model: HookedModel, like: type[HookedModel] = HookedModel) -> str | None:
    """Describe any custom code that a call of the model runs around its transformer, or return None if there is none.

    That is a `forward` other than that of the class `like`, or a torch hook. Shortcuts that bypass `forward` need None.
    """
    assigned, defined = model.__dict__.get("forward"), type(model).forward
    is_usual = defined is like.forward or getattr(defined, "only_translates", False)
    if not is_usual or (assigned is not None and _unwrapped(assigned) is not defined):
        return f"{type(model).__name__} overrides forward"
    if any(forward_hooks(model)) or any(forward_hooks(model.transformer)):
        return "torch forward hooks are registered on the model"
    if type(model.transformer).forward is not BaseTransformer.forward:
        return f"{type(model.transformer).__name__} overrides forward"
    return None


def embeds_for_itself(model: HookedModel) -> bool:
    """Return whether an embedding hook might produce a different number of positions than there are input ids."""
    plan = model.binding.plan
    links = [link for point in ("word_embedding_forward", "embedding_forward") for link in plan.chain(point).links]
    return any(not link.marks.tokenwise for link in links)


def needs_all_positions(model: HookedModel) -> str | None:
    """Say why the head must see all positions at once, or return None if it can run on a few at a time."""
    for link in model.binding.plan.chain("final_forward").links:
        if not link.marks.tokenwise:
            return f"final_forward of {link.owner!r} is not marked @tokenwise"
    return own_forward(model)


def bare_projection(model: HookedModel) -> Projection | None:
    """Return the output matrix for the fused loss, or None if the head does more than one matmul with it.

    Hooks that are marked `@rescales_logits` become the projection's scale and cap.
    """
    chain = model.binding.plan.chain("final_forward")
    module: Any = model.transformer.lm_head or getattr(model.transformer, "word_embeddings", None)
    if chain.provider is not None:
        name, attribute = chain.provider.owner, chain.provider.marks.projection
        module = getattr(model.mixins[name], attribute) if attribute and name in model.mixins else None
    if any(not (link.marks.logit_scale or link.marks.logit_cap) for _, link in chain.wrappers):
        return None
    if type(module) not in (VocabParallelEmbedding, VocabParallelHead) or must_be_called(module):
        return None
    if module.product is not linear and not isinstance(module.product, SlicedProduct):
        return None
    (start, stop), slices = module.vocab_range, getattr(module.product, "factor", 1)
    group = module.group_of("weight")
    size = module.vocab_size if group.size > 1 else stop
    rows, row_indices = module.local_token_rows() if module.token_rows else (None, None)
    projection = Projection(module.weight, module.bias, start, stop, size, group, slices, rows, row_indices)
    return _with_rescaling(projection, model, chain.links[::-1])


def _with_rescaling(projection: Projection, model: HookedModel, links: list[Link]) -> Projection | None:
    """Apply the logit scales and caps that `links` declare, in order. Return None if the fused loss cannot."""
    for link in links:
        owner = model.named_mixins().get(link.owner, model)
        scale = getattr(owner, link.marks.logit_scale) if link.marks.logit_scale else 1.0
        cap = getattr(owner, link.marks.logit_cap) if link.marks.logit_cap else None
        if not _is_positive_number(scale):
            return None
        projection = projection.scaled(scale)
        if cap is not None:
            if projection.cap is not None or not _is_positive_number(cap):
                return None
            projection = replace(projection, cap=cap)
    return projection


def _is_positive_number(value: object) -> bool:
    return isinstance(value, (int, float)) and value > 0  # a tuple: torch 2.8 cannot compile `int | float`


def cache_refusal(model: HookedModel) -> str | None:
    """Say which mixin or model has `cacheable = False`, or return None if none has."""
    names = [name for name, mixin in model.mixins.items() if getattr(mixin, "cacheable", None) is False]
    if names:
        return f"The mixin {names[0]!r} is not cacheable."
    return f"{type(model).__name__} is not cacheable." if model.cacheable is False else None


def _batch_refusal(model: HookedModel, observers: tuple[str, ...]) -> str | None:
    if observers:
        return f"The mixin {observers[0]!r} observes, and would see other requests' rows."
    if model.config.is_decoder:
        return "Each request has an encoder's output of its own."
    if model.is_prefix_lm:
        return "A prefix language model reads its prompt as a whole."
    if _follows_length(model):
        return "Dynamic rotary scaling follows the longest row of a batch."
    return cache_refusal(model)


def undeclared_for_packing(model: HookedModel) -> list[str]:
    """Describe the code that runs in a next-token loss and is not declared to keep packed documents apart."""
    found = []
    for link in model.binding.plan.links:
        if link.point == "head_forward":
            # A side head counts only if it is a loss. Even a tokenwise one then ends in a mean, perhaps over each row.
            if getattr(model.named_mixins().get(link.owner), "loss_weights", None) and not link.traits.supports_packing:
                found.append(f"{link.owner!r} ({link.place})")
        elif not (link.marks.tokenwise or link.traits.supports_packing):
            found.append(f"{link.owner!r} ({link.place})")
    return [*found, *dict.fromkeys(_undeclared_besides_hooks(model, "supports_packing"))]


def follows_any_mask(model: HookedModel) -> bool:
    """Return whether positions meet only in plain attention, so that a mask and positions can lay out any sequences.

    That takes more than `supports_packing`, under which a hook may look at its neighbours within a document.
    """
    if any(not link.marks.tokenwise for link in model.binding.plan.links if link.point != "head_forward"):
        return False
    if model.true_blocks or model.is_prefix_lm or _follows_length(model) or undeclared_for_packing(model):
        return False
    for name, entry in model.mixin_stack.entries.items():
        has_edits = entry.journal.added_modules() or entry.journal.settings
        if has_edits and not (name in model.mixins and promises(model.mixins[name], "edits_tokenwise")):
            return False
    layers = model.transformer.layers
    is_plain = all(type(layer) is BaseTransformerLayer and type(layer.attention) is SelfAttention for layer in layers)
    return is_plain and not any(table.switch_length for table in _rotaries(model))


def _undeclared_besides_hooks(model: HookedModel, trait: str) -> Iterator[str]:
    """Describe the code other than hooks that runs in a pass and has not declared `trait`, such as "cacheable"."""
    reason = own_forward(model)
    if reason and not promises(model, trait):
        yield reason
    if any(map(has_torch_hooks, model.modules())):
        yield "torch forward hooks are registered"
    if has_edited_hooks(model):
        yield "transformer.hooks was edited by hand"
    modules, declared_by_mixin = list(model.transformer.modules()), set[nn.Module]()
    for name, entry in model.mixin_stack.entries.items():
        added = entry.journal.added_modules()
        if name in model.mixins and promises(model.mixins[name], trait):
            declared_by_mixin.update(added, (setting.module for setting in entry.journal.settings))
            continue
        modules += added
        for setting in entry.journal.settings:
            if callable(getattr(setting.module, setting.attribute, None)):
                yield f"{name!r} sets {setting.attribute} to code of its own"
    for module in modules:
        if module not in declared_by_mixin and not is_declared(module, trait):
            yield f"a {type(module).__name__} runs code of its own"


def has_edited_hooks(model: HookedModel) -> bool:
    """Return whether `transformer.hooks` was edited by hand, as code for SwissArmyTransformer may do."""
    frame, table = model.transformer.frame, model.binding.table
    return frame.binding is model.binding and any(table.get(point) is not hook for point, hook in frame.hooks.items())


def is_declared(module: nn.Module, trait: str) -> bool:
    """Return whether a module's own code is known to treat each position alone, or declares `trait`."""
    if isinstance(module, MLP):  # an activation that is an `nn.Module` is checked separately, as a module
        is_known = isinstance(module.activation_func, nn.Module) or module.activation_func in ACTIVATIONS.values()
        if not (is_known and (module.runner is None or isinstance(module.runner, SlicedRun))):
            return False
    is_container = type(module).forward is nn.Module.forward
    return is_container or type(module) in _TOKENWISE_MODULES or promises(module, trait)


def _rotaries(model: HookedModel) -> list[RotaryEmbedding]:
    return [module for module in model.modules() if isinstance(module, RotaryEmbedding)]


def _follows_length(model: HookedModel) -> str | None:
    """Say so if the rotary frequencies depend on the longest sequence in a pass. Otherwise return None."""
    if any(table.follows_length(model.config.max_sequence_length) for table in _rotaries(model)):
        return "dynamic rotary scaling follows the furthest position of each pass"
    return None


def _unwrapped(method: Any) -> Any:
    """Return the function behind a method, without wrappers such as those of torch.compile and autocast."""
    inner = inspect.unwrap(getattr(method, "__func__", method))
    return getattr(inner, "__func__", inner)
