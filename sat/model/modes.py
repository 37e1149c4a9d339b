"""The state of a module: its mode, and who is watching it."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import nn
from torch.nn.modules import module as torch_modules

from sat.mpu.mode import ThreadModeModule, this_thread

#: torch's modules that compute the same in both modes.
_MODELESS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.Sequential, nn.Linear, nn.Embedding, nn.LayerNorm)
#: The modules whose flag is off for now, each with the number of blocks that need it so.
_switched_off: Counter[nn.Module] = Counter()
_lock = threading.Lock()


class Evaluation:
    """Runs a model without dropout. Make one for a call, and enter `mode()` for each of its steps.

    sat's modules and all mixins evaluate in this thread only. Any other, such as a `nn.Dropout` in a mixin, has only
    its one flag: that is off from the first thread's entry to the last one's exit.
    """

    def __init__(self, model: nn.Module) -> None:
        self._flagged = [m for m in model.modules() if not isinstance(m, ThreadModeModule) and type(m) not in _MODELESS]

    @contextmanager
    def mode(self) -> Iterator[None]:
        with _lock:
            held = [module for module in self._flagged if module.training or module in _switched_off]
            for module in held:
                _switched_off[module] += 1
                module.training = False
        this_thread.evaluations += 1
        try:
            yield
        finally:
            this_thread.evaluations -= 1
            with _lock:
                for module in held:
                    _switched_off[module] -= 1
                    if not _switched_off[module]:
                        del _switched_off[module]
                        module.training = True


def evaluating(model: nn.Module) -> AbstractContextManager[None]:
    """`Evaluation`, for a single block."""
    return Evaluation(model).mode()


@contextmanager
def switched_to_eval(model: nn.Module) -> Iterator[None]:
    """`model.eval()`, for a block that runs a user's own code. Afterwards each module is in the mode that it had."""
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
    return any(hooks) or bool(torch_modules._global_forward_hooks) or "forward" in module.__dict__
