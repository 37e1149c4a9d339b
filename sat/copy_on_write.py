"""Copy-on-write for tensors, which lets forks of a model share their weights' storage until one of them writes.

Before a shared tensor is written to, it moves to a storage of its own. sat's own writes ask for that through `unshare`
or `overwrite`, and hooks do it for gradients, optimizer steps and `load_state_dict`.

torch has a copy-on-write of its own, which would also catch a user's edit in place. It is not used because it copies as
soon as anything takes the data's address, as some matmul kernels do only to read, and it refuses mapped files.
"""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

#: Maps each tensor that `alias` has seen to all that have shared a storage with it, itself included, by id.
_ALIASES: Any = WeakIdKeyDictionary()
_GUARDED: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def alias(tensor: Tensor, requires_grad: bool | None = None) -> Any:
    """Return a new tensor or parameter that shares `tensor`'s storage until either is written to.

    Freezing, casting or training one of the two leaves the other as it is.
    """
    # A weight that is a slice of an optimizer's flat buffer is written through the buffer, and could not leave it.
    is_slice = tensor.requires_grad and tensor.untyped_storage().nbytes() > tensor.nbytes
    twin = tensor.data.clone() if is_slice else tensor.data
    if isinstance(tensor, nn.Parameter):
        twin = nn.Parameter(twin, tensor.requires_grad if requires_grad is None else requires_grad)
    aliases = _ALIASES.get(tensor, weakref.WeakValueDictionary())
    for member in (tensor, twin):
        if member not in _ALIASES:
            _ALIASES[member], aliases[id(member)] = aliases, member
            _unshare_on_gradient(member)
    _guard_optimizers()
    return twin


def is_shared(tensor: Tensor) -> bool:
    """Return whether `tensor` still shares its storage with an alias."""
    others = [other for other in _ALIASES.get(tensor, {}).values() if other is not tensor]
    return any(other.untyped_storage() is tensor.untyped_storage() for other in others)


def unshare(tensor: Tensor) -> None:
    """Move `tensor` to a copy of its storage if an alias shares it. Call this before writing to the tensor."""
    if is_shared(tensor):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.data.clone()


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Copy `values` into `tensor` without changing its aliases. If the values are the same, it stays shared."""
    if _would_change_others(tensor, values):
        unshare(tensor)
    if not is_shared(tensor):
        tensor.detach().copy_(values.detach())


def guard_loading(model: nn.Module) -> None:
    """Make `load_state_dict` unshare what it changes, whether it is called on `model` or on a module within."""
    for module in model.modules():
        if module not in _GUARDED and (module is model or _tensors_of(module, recurse=False)):
            _GUARDED.add(module)
            module.register_load_state_dict_pre_hook(_before_loading)


def _would_change_others(tensor: Tensor, values: Any) -> bool:
    if not (isinstance(values, Tensor) and is_shared(tensor)):
        return False
    return values.is_meta or values.shape != tensor.shape or not torch.equal(tensor, values.to(tensor))


def _tensors_of(module: nn.Module, recurse: bool) -> list[tuple[str, Tensor]]:
    options: dict[str, Any] = {"recurse": recurse, "remove_duplicate": False}
    return [*module.named_parameters(**options), *module.named_buffers(**options)]


def _before_loading(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Unshare each of the module's tensors that `load_state_dict` is about to change."""
    # The module that was called looks at all its tensors, since one added after the fork may be tied to a shared one.
    for name, tensor in _tensors_of(module, recurse=not prefix):
        if _would_change_others(tensor, state.get(prefix + name)):
            unshare(tensor)


def _unshare_on_gradient(tensor: Tensor) -> None:
    """Unshare a parameter when it first gets a gradient, so that even a hand-written update spares its aliases."""
    if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and not tensor.is_inference():
        trains = tensor.requires_grad
        tensor.requires_grad_(True).register_post_accumulate_grad_hook(unshare)  # a frozen weight may train later
        tensor.requires_grad_(trains)


@functools.cache
def _guard_optimizers() -> None:
    """Make every optimizer unshare its parameters before a step, in case a gradient was assigned and not accumulated.

    The cache makes this register its global hook only once, at the first fork.
    """

    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if _ALIASES:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        unshare(parameter)

    register_optimizer_step_pre_hook(torch.compiler.disable(before_step))
