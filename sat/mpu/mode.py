"""Modules that one thread can run in evaluation mode while another goes on training them."""

import threading

from torch import nn


class _Thread(threading.local):
    def __init__(self) -> None:
        #: How many evaluating blocks this thread is inside.
        self.evaluations = 0


this_thread = _Thread()


class ThreadModeModule(nn.Module):
    """Its `training` reads as False in a thread that is evaluating, whatever `train()` has set."""

    #: What `train()` has set. Under its own name, since torch 2.8 compiles `__dict__["training"]` as the property.
    _is_training: bool

    @property
    def training(self) -> bool:
        return self._is_training and not this_thread.evaluations

    @training.setter
    def training(self, mode: bool) -> None:
        self.__dict__["training"] = self.__dict__["_is_training"] = mode


class Dropout(ThreadModeModule, nn.Dropout):
    """torch's dropout, which is also off in a thread that is evaluating."""

    cacheable = True
