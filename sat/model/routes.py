"""Which shortcuts a model's hooks allow: the fused loss, projecting only the last position, the KV cache."""

from typing import TYPE_CHECKING, Any

from torch import nn
from torch.nn.modules import module as torch_modules

from sat.mpu.layers import VocabParallelEmbedding, VocabParallelHead
from sat.ops.log_probs import Projection

if TYPE_CHECKING:
    from sat.model.base_model import BaseModel


def own_forward(model: "BaseModel") -> str | None:
    """What, if anything, stands between a call of the model and its transformer, and so must not be bypassed."""
    if getattr(model.forward, "__module__", None) != "sat.model.base_model":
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


def needs_all_positions(model: "BaseModel") -> str | None:
    """Why the head cannot run on a few positions at a time, if it cannot."""
    for link in model._binding.plan.chain("final_forward").links:
        if not link.marks.tokenwise:
            return f"final_forward of {link.owner!r} is not marked @tokenwise"
    return own_forward(model)


def bare_projection(model: "BaseModel") -> Projection | None:
    """The head's matrix, if the head is nothing but a product with it."""
    chain = model._binding.plan.chain("final_forward")
    module: Any = getattr(model.transformer, "word_embeddings", None)
    if chain.provider is not None:
        name, attribute = chain.provider.owner, chain.provider.marks.projection
        module = getattr(model.mixins[name], attribute) if attribute and name in model.mixins else None
    if chain.wrappers or type(module) not in (VocabParallelEmbedding, VocabParallelHead) or _is_watched(module):
        return None
    start, stop = module.vocab_range
    return Projection(module.weight, module.bias, start, stop, module.vocab_size, module.group_of("weight"))


def cache_refusal(model: "BaseModel") -> str | None:
    names = [name for name, mixin in model.mixins.items() if not getattr(mixin, "cacheable", True)]
    return f"The mixin {names[0]!r} is not cacheable." if names else None


def _is_watched(module: nn.Module) -> bool:
    """Whether something, such as ZeRO-3 or a parametrisation, counts on the module being called."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, torch_modules._global_forward_pre_hooks)
    return any(hooks) or "forward" in vars(module)
