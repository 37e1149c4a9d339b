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

    @property
    def training(self) -> bool:
        return self.__dict__["training"] and not this_thread.evaluations

    @training.setter
    def training(self, mode: bool) -> None:
        self.__dict__["training"] = mode


class Dropout(ThreadModeModule, nn.Dropout):
    """torch's dropout, which is also off in a thread that is evaluating."""

    cacheable = True
