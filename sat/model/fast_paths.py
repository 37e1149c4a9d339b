"""Which shortcuts a model's hooks and modules allow. It follows from what they declare, and nothing else."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from sat.hooks.traits import promises
from sat.kernels import linear
from sat.model.core import HookedModel
from sat.model.layers import MLP
from sat.model.modes import is_watched
from sat.model.transformer import BaseTransformer
from sat.mpu.layers import VocabParallelEmbedding, VocabParallelHead
from sat.ops.activations import ACTIVATIONS
from sat.ops.log_probs import Projection
from sat.ops.rotary import RotaryEmbedding
from sat.ops.serialized import SlicedProduct, SlicedRun

#: torch's modules that treat each position alone. They cannot declare it themselves.
_TOKENWISE_MODULES = (
    *(nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity, nn.Sequential),
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Mish, nn.ELU, nn.Tanh, nn.Sigmoid, nn.Softplus),
)


@dataclass(frozen=True)
class FastPaths:
    """A field that is text gives the reason why a shortcut is lost. It is None where the shortcut is on."""

    #: The hooks, modules and `forward` that have not promised to be right with the cache, and so are checked.
    undeclared: tuple[str, ...]
    #: The mixins that record what passes.
    observers: tuple[str, ...]
    cache_refusal: str | None
    #: Why generation can neither drop finished rows nor read a repeated prompt once.
    needs_all_rows: str | None
    draft_refusal: str | None
    #: Why the head cannot run on a few positions at a time.
    needs_all_positions: str | None
    #: Whether only the architecture's own code runs. Otherwise the first compiled step is checked.
    is_architecture_only: bool


def of(model: HookedModel) -> FastPaths:
    """The model's fast paths as it stands. This walks all its modules, so ask once for a call and not for each step."""
    links = model.binding.plan.links
    observers = tuple(dict.fromkeys(link.owner for link in links if link.traits.observes))
    # A side head feeds nothing, and generation does not run it.
    hooks = [link for link in links if not link.is_declared and link.point != "head_forward"]
    others = list(dict.fromkeys(_undeclared_besides_hooks(model)))
    # Verification reaches neither a hook's records nor a head that treats each position alone, which may still differ
    # by row, as one with a bias for each prompt does.
    heads = [link for link in model.binding.plan.chain("final_forward").links if not link.traits.cacheable]
    row_reasons = [*(f"{name!r} has hooks" for name in (*observers, *(link.owner for link in heads))), *others]
    sees_guesses = f"{observers[0]!r} observes, and would see guesses that are then taken back" if observers else None
    return FastPaths(
        undeclared=(*(f"{link.owner!r} ({link.place})" for link in hooks), *others),
        observers=observers,
        cache_refusal=cache_refusal(model),
        needs_all_rows=row_reasons[0] if row_reasons else _follows_length(model),
        draft_refusal=sees_guesses or _follows_length(model),
        needs_all_positions=needs_all_positions(model),
        is_architecture_only=not (hooks or row_reasons or model.binding.has_added_hooks),
    )


def own_forward(model: HookedModel, like: type[HookedModel] = HookedModel) -> str | None:
    """What stands between a call of the model and its transformer, beyond the `forward` of `like`, if anything."""
    assigned = model.__dict__.get("forward")
    if type(model).forward is not like.forward or (assigned is not None and _plain(assigned) is not like.forward):
        return f"{type(model).__name__} overrides forward"
    if any(module._forward_hooks or module._forward_pre_hooks for module in (model, model.transformer)):
        return "torch forward hooks are registered on the model"
    if type(model.transformer).forward is not BaseTransformer.forward:
        return f"{type(model.transformer).__name__} overrides forward"
    return None


def embeds_for_itself(model: HookedModel) -> bool:
    """Whether a hook could turn the ids into another number of positions."""
    plan = model.binding.plan
    links = [link for point in ("word_embedding_forward", "embedding_forward") for link in plan.chain(point).links]
    return any(not link.marks.tokenwise for link in links)


def needs_all_positions(model: HookedModel) -> str | None:
    for link in model.binding.plan.chain("final_forward").links:
        if not link.marks.tokenwise:
            return f"final_forward of {link.owner!r} is not marked @tokenwise"
    return own_forward(model)


def bare_projection(model: HookedModel) -> Projection | None:
    """The head's matrix, if the head is nothing but a product with it."""
    chain = model.binding.plan.chain("final_forward")
    module: Any = model.transformer.lm_head or getattr(model.transformer, "word_embeddings", None)
    if chain.provider is not None:
        name, attribute = chain.provider.owner, chain.provider.marks.projection
        module = getattr(model.mixins[name], attribute) if attribute and name in model.mixins else None
    if chain.wrappers or type(module) not in (VocabParallelEmbedding, VocabParallelHead) or is_watched(module):
        return None
    if module.product is not linear and not isinstance(module.product, SlicedProduct):
        return None
    (start, stop), slices = module.vocab_range, getattr(module.product, "factor", 1)
    group = module.group_of("weight")
    size = module.vocab_size if group.size > 1 else stop
    return Projection(module.weight, module.bias, start, stop, size, group, slices)


def cache_refusal(model: HookedModel) -> str | None:
    names = [name for name, mixin in model.mixins.items() if getattr(mixin, "cacheable", None) is False]
    if names:
        return f"The mixin {names[0]!r} is not cacheable."
    return f"{type(model).__name__} is not cacheable." if model.cacheable is False else None


def _undeclared_besides_hooks(model: HookedModel) -> Iterator[str]:
    if (reason := own_forward(model)) and not promises(model, "cacheable"):
        yield reason
    if any(map(is_watched, model.modules())):
        yield "torch forward hooks are registered"
    frame, table = model.transformer.frame, model.binding.table
    if frame.binding is model.binding and any(table.get(point) is not hook for point, hook in frame.hooks.items()):
        yield "transformer.hooks was edited by hand"
    modules, vouched = list(model.transformer.modules()), set[nn.Module]()
    for name, entry in model.mixin_stack.entries.items():
        added = entry.journal.added_modules()
        if name in model.mixins and promises(model.mixins[name], "cacheable"):
            vouched.update(added, (setting.module for setting in entry.journal.settings))
            continue
        modules += added
        for setting in entry.journal.settings:
            if callable(getattr(setting.module, setting.attribute, None)):
                yield f"{name!r} sets {setting.attribute} to code of its own"
    for module in modules:
        if module not in vouched and not _is_declared(module):
            yield f"a {type(module).__name__} runs code of its own"


def _is_declared(module: nn.Module) -> bool:
    if isinstance(module, MLP):  # an activation that is a module is judged as one
        is_known = isinstance(module.activation_func, nn.Module) or module.activation_func in ACTIVATIONS.values()
        if not (is_known and isinstance(module.runner, SlicedRun | None)):
            return False
    is_container = type(module).forward is nn.Module.forward
    return is_container or type(module) in _TOKENWISE_MODULES or promises(module, "cacheable")


def _follows_length(model: HookedModel) -> str | None:
    tables = [module for module in model.modules() if isinstance(module, RotaryEmbedding)]
    if any(table.follows_length(model.config.max_sequence_length) for table in tables):
        return "dynamic rotary scaling follows the furthest position of each pass"
    return None


def _plain(method: Any) -> Any:
    """The function behind a method, from under wrappers such as torch.compile's and autocast's."""
    inner = inspect.unwrap(getattr(method, "__func__", method))
    return getattr(inner, "__func__", inner)
