"""Runs a model in evaluation mode for one thread, while another thread may go on training it.

`model.eval()` flips a flag that all threads share, so generation uses `Evaluation` instead.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import nn


class _Thread(threading.local):
    def __init__(self) -> None:
        #: How many `Evaluation.mode()` blocks this thread is inside.
        self.evaluations = 0


this_thread = _Thread()


class ThreadModeModule(nn.Module):
    """A module whose `training` reads as False in a thread that is inside `Evaluation.mode()`."""

    #: What `train()` has set. It needs another name, since torch 2.8 compiles `__dict__["training"]` as the property.
    _is_training: bool

    @property
    def training(self) -> bool:
        return self._is_training and not this_thread.evaluations

    @training.setter
    def training(self, mode: bool) -> None:
        self.__dict__["training"] = self.__dict__["_is_training"] = mode


class Dropout(ThreadModeModule, nn.Dropout):
    """An `nn.Dropout` that is also off in a thread that is inside `Evaluation.mode()`."""

    cacheable = supports_packing = supports_sequence_parallelism = True


#: torch's modules that compute the same in both modes.
_SAME_IN_BOTH_MODES = (
    nn.ModuleList,
    nn.ModuleDict,
    nn.ParameterList,
    nn.Sequential,
    nn.Linear,
    nn.Embedding,
    nn.LayerNorm,
)
#: For each module whose `training` flag was turned off here, the number of blocks that still need it off.
_switched_off: Counter[nn.Module] = Counter()
_lock = threading.Lock()


class Evaluation:
    """Runs a model without dropout. Create one for each call, and enter `mode()` for each of the call's steps.

    sat's modules and all mixins change mode in this thread only. Any other module, such as an `nn.Dropout` in a mixin,
    has just one flag, which stays off from the first thread's entry until the last thread's exit.
    """

    def __init__(self, model: nn.Module) -> None:
        self._flagged = [
            module
            for module in model.modules()
            if not isinstance(module, ThreadModeModule) and type(module) not in _SAME_IN_BOTH_MODES
        ]

    @contextmanager
    def mode(self) -> Iterator[None]:
        """Keep the model in evaluation mode for the length of a `with` block."""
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
    """Run `model` without dropout in this thread, for the length of one `with` block."""
    return Evaluation(model).mode()


@contextmanager
def switched_to_eval(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode for all threads during a `with` block, and then restore each module's own mode."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
