"""The state of a module: its mode, and who is watching it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules import module as torch_modules


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each module is in the mode that it had."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def is_watched(module: nn.Module) -> bool:
    """Whether something, such as ZeRO-3 or a parametrisation, counts on the module being called."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, torch_modules._global_forward_pre_hooks)
    return any(hooks) or bool(torch_modules._global_forward_hooks) or "forward" in vars(module)
