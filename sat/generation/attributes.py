"""A record of objects' attributes, for taking back what hooks did to them in passes that do not count."""

import io
import logging
import random
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from sat.mpu.eval_mode import ThreadModeModule
from sat.ops.kv_cache import KVCache

#: What torch keeps in every module, apart from the buffers.
_TORCH_ATTRIBUTES = frozenset(vars(ThreadModeModule())) - {"_buffers"}
#: A larger tensor is taken to be a table that no pass edits in place.
_MOST_ELEMENTS_COPIED = 1 << 20
#: The same for all the tensors and arrays inside containers and objects together, since records grow with each step.
_MOST_INNER_ELEMENTS_COPIED = 1 << 20
#: An object that holds a larger container is taken to be a table too.
_MOST_ITEMS_IN_OBJECT = 10_000
#: The attributes whose objects describe a model, and are no records of its hooks.
_DESCRIPTIONS = frozenset({"config", "tokenizer", "image_processor", "mixin_stack", "provenance", "constructor_call"})
#: Objects that are code, or belong to the whole program.
_NO_RECORDS = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger, io.IOBase)
#: An object with one of these, such as a queue, is there to talk to other threads.
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event)
_NOTHING_INSIDE = frozenset({int, float, bool, str, type(None), *weakref.ProxyTypes})
_CONTAINERS = (list, dict, set, deque)
#: For each mixin, the thread that last assigned each of its attributes.
_WRITERS: "weakref.WeakKeyDictionary[nn.Module, dict[str, int]]" = weakref.WeakKeyDictionary()


def note_writer(module: nn.Module, name: str) -> None:
    """Call when assigning an attribute, so that one thread does not take back what another has set."""
    _WRITERS.setdefault(module, {})[name] = threading.get_ident()


class SavedRandomState:
    """The global generators of torch, NumPy and Python, from which a hook may draw."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        self._torch, self._numpy, self._python = torch.get_rng_state(), np.random.get_state(), random.getstate()

    def restore(self) -> None:
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)
        torch.set_rng_state(self._torch)
        np.random.set_state(self._numpy)
        random.setstate(self._python)


class SavedAttributes:
    """The attributes of `owners` as they are now, with the containers, objects, tensors and generators in them.

    A hook may count its calls or record what it sees. Verifying it takes a further pass, and a mismatch takes back
    steps. With this record the hook ends up as if neither had happened.
    """

    def __init__(self, owners: Iterable[object]) -> None:
        self._owners = [(owner, _attributes_of(owner)) for owner in owners]
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        #: For each generator, a call that puts it back.
        self._rewinds: list[Callable[[], object]] = []
        self._seen, self._room = {id(owner) for owner, _ in self._owners}, _MOST_INNER_ELEMENTS_COPIED
        waiting: deque[Any] = deque()
        for owner, attributes in self._owners:
            buffers = owner.buffers(recurse=False) if isinstance(owner, nn.Module) else ()
            for value in (*attributes.values(), *buffers):
                if type(value) is torch.Tensor and _is_worth_copying(value) and id(value) not in self._seen:
                    self._tensors.append((value, value.detach().clone()))
                    self._seen.add(id(value))
            waiting += [v for name, v in attributes.items() if name not in _DESCRIPTIONS or isinstance(v, _CONTAINERS)]
        while waiting:
            value = waiting.popleft()
            if id(value) not in self._seen and type(value) not in _NOTHING_INSIDE:
                self._seen.add(id(value))
                waiting += self._save(value)

    def have_changed(self) -> bool:
        return (
            any(not _are_same(_contents(_attributes_of(owner)), _contents(saved)) for owner, saved in self._owners)
            or any(not _are_same(_contents(container), saved) for container, saved in self._containers.values())
            or any(not _is_unchanged(tensor, saved) for tensor, saved in self._tensors)
            or any(array.tobytes() != saved.tobytes() for array, saved in self._arrays)
        )

    def restore(self) -> None:
        """It writes only what has changed, since other threads may be using the rest."""
        for owner, saved in self._owners:
            writers = _WRITERS.get(owner, {}) if isinstance(owner, nn.Module) else {}
            now, thread = _attributes_of(owner), threading.get_ident()
            for name in now.keys() | saved.keys():
                if writers.get(name, thread) != thread:
                    continue
                if name not in saved or name not in now or now[name] is not saved[name]:
                    _put_back(owner, name, saved)
        for container, contents in self._containers.values():
            if not _are_same(_contents(container), contents):
                _refill(container, contents)
        for tensor, values in self._tensors:
            if not _is_unchanged(tensor, values):
                tensor.data = values.clone()
        for array, copy in self._arrays:
            if array.tobytes() != copy.tobytes():
                array[...] = copy
        for rewind in self._rewinds:
            rewind()

    def _save(self, value: Any) -> Iterable[Any]:
        """Record `value` itself. Returns the values inside it."""
        if isinstance(value, _CONTAINERS):
            self._containers[id(value)] = (value, _contents(value))
            return self._containers[id(value)][1]
        if isinstance(value, tuple):
            return value
        if isinstance(value, torch.Tensor):
            if type(value) is torch.Tensor and _is_worth_copying(value) and self._takes_room(value.numel()):
                self._tensors.append((value, value.detach().clone()))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and self._takes_room(value.size):
                self._arrays.append((value, value.copy()))
        elif rewind := _rewind_of(value):
            self._rewinds.append(rewind)
        elif _may_hold_records(value):
            self._owners.append((value, _attributes_of(value)))
            return self._owners[-1][1].values()
        return ()

    def _takes_room(self, elements: int) -> bool:
        fits = elements <= self._room
        self._room -= elements * fits
        return fits


def _rewind_of(value: object) -> Callable[[], object] | None:
    """For a generator of random numbers, a call that puts it back to where it is now."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return partial(value.setstate, value.getstate()) if type(value) is random.Random else None


def _may_hold_records(value: object) -> bool:
    if isinstance(value, (*_NO_RECORDS, KVCache)):  # a cache goes back by its own means
        return False
    inside = _attributes_of(value).values()
    return bool(inside or hasattr(value, "__dict__")) and not any(
        isinstance(item, _LOCKS) or (isinstance(item, _CONTAINERS) and len(item) > _MOST_ITEMS_IN_OBJECT)
        for item in inside
    )


def _attributes_of(owner: object) -> dict[str, Any]:
    skipped = _TORCH_ATTRIBUTES if isinstance(owner, nn.Module) else ()
    found = {name: value for name, value in getattr(owner, "__dict__", {}).copy().items() if name not in skipped}
    return found | {name: getattr(owner, name) for name in _slots_of(owner) if hasattr(owner, name)}


def _slots_of(owner: object) -> list[str]:
    classes = [cls for cls in type(owner).__mro__ if "__slots__" in vars(cls)]
    return [name for cls in classes for name, slot in vars(cls).items() if isinstance(slot, types.MemberDescriptorType)]


def _put_back(owner: object, name: str, saved: dict[str, Any]) -> None:
    if name in _slots_of(owner):
        if name in saved:
            object.__setattr__(owner, name, saved[name])
        else:
            object.__delattr__(owner, name)
    elif name in saved:
        vars(owner)[name] = saved[name]
    else:
        del vars(owner)[name]


def _is_unchanged(tensor: torch.Tensor, saved: torch.Tensor) -> bool:
    """A NaN equals itself here."""
    if tensor.shape != saved.shape or tensor.device != saved.device:
        return False
    return torch.equal(tensor, saved) or bool(((tensor == saved) | (tensor.isnan() & saved.isnan())).all())


def _is_worth_copying(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_meta and tensor.numel() <= _MOST_ELEMENTS_COPIED


def _contents(container: Any) -> list[Any]:
    """The items, or a dict's keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _are_same(items: list[Any], others: list[Any]) -> bool:
    return len(items) == len(others) and all(item is other for item, other in zip(items, others, strict=True))


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
