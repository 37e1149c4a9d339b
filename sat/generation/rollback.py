"""Undoes what hooks did in forward passes that do not count, such as a verifying pass or a step that is taken again.

A hook may count its calls, record what it sees or draw random numbers. With a `Savepoint` it ends up as if those passes
had not happened, and a `PassLock` keeps one thread from undoing what another's passes did.
"""

import io
import logging
import random
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from sat.mpu.eval_mode import ThreadModeModule
from sat.ops.kv_cache import KVCache

#: The attributes that torch keeps in every module, apart from the buffers.
_TORCH_ATTRIBUTES = frozenset(vars(ThreadModeModule())) - {"_buffers"}
#: A tensor with more elements is assumed to be a constant table, and is not copied.
_MAX_TENSOR_ELEMENTS = 1 << 20
#: The same limit for all tensors and arrays inside containers and objects together, since records grow with each step.
_MAX_NESTED_ELEMENTS = 1 << 20
#: An object that holds a larger container is assumed to be a constant table too.
_MAX_CONTAINER_ITEMS = 10_000
#: Objects under these attribute names describe the model, and hooks keep no state in them.
_MODEL_METADATA = frozenset({"config", "tokenizer", "image_processor", "mixin_stack", "provenance", "constructor_call"})
#: Objects that are code or belong to the whole program, and the cache, which has its own snapshots.
_NOT_SAVED = (
    nn.Module,
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    logging.Logger,
    io.IOBase,
    KVCache,
)
#: An object that holds one of these, as a queue does, is shared with other threads and must be left alone.
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event)
_LEAF_TYPES = frozenset({int, float, bool, str, type(None), *weakref.ProxyTypes})
_CONTAINERS = (list, dict, set, deque)
#: For each mixin, the thread that last assigned each of its attributes.
_WRITERS: "weakref.WeakKeyDictionary[nn.Module, dict[str, int]]" = weakref.WeakKeyDictionary()


def note_writer(module: nn.Module, name: str) -> None:
    """Record that this thread is assigning `module`'s attribute `name`, so that no other thread rolls that back."""
    _WRITERS.setdefault(module, {})[name] = threading.get_ident()


class Savepoint:
    """A copy of the attributes of `owners`, which `restore` puts back. A `with` block restores them at its end.

    It reaches into the containers, plain objects, small tensors and random generators that the attributes hold. With
    a `random_device` it also saves the global generators: Python's, NumPy's, and torch's for the CPU and that device.
    """

    def __init__(self, owners: Iterable[object], random_device: torch.device | None = None) -> None:
        # Each entry pairs a live object with what it holds now.
        self._objects = [(owner, _attributes_of(owner)) for owner in owners]
        self._containers: list[tuple[Any, list[Any]]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        #: For each random generator, a call that puts it back.
        self._rewinds = [] if random_device is None else _global_rewinds(random_device)
        self._elements_left = _MAX_NESTED_ELEMENTS

        seen = {id(owner) for owner, _ in self._objects}
        waiting: deque[Any] = deque()
        for owner, attributes in self._objects:
            buffers = owner.buffers(recurse=False) if isinstance(owner, nn.Module) else ()
            for value in (*attributes.values(), *buffers):
                if _is_small_tensor(value) and id(value) not in seen:
                    self._tensors.append((value, value.detach().clone()))
                    seen.add(id(value))
            for name, value in attributes.items():
                if name not in _MODEL_METADATA or isinstance(value, _CONTAINERS):
                    waiting.append(value)
        while waiting:
            value = waiting.popleft()
            if id(value) not in seen and type(value) not in _LEAF_TYPES:
                seen.add(id(value))
                waiting += self._save_nested(value)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.restore()

    def has_changes(self) -> bool:
        """Whether any saved attribute, container, tensor or array has changed. Random generators do not count."""
        return (
            any(not _are_same(_contents(_attributes_of(owner)), _contents(saved)) for owner, saved in self._objects)
            or any(not _are_same(_contents(container), saved) for container, saved in self._containers)
            or any(not _is_unchanged(tensor, saved) for tensor, saved in self._tensors)
            or any(array.tobytes() != saved.tobytes() for array, saved in self._arrays)
        )

    def restore(self) -> None:
        """Put everything back in place. Only what has changed is written, since other threads may be using the rest."""
        for owner, saved in self._objects:
            _restore_attributes(owner, saved)
        for container, contents in self._containers:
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

    def _save_nested(self, value: Any) -> Iterable[Any]:
        """Save `value` itself, and return the values inside it, which are yet to be saved."""
        if isinstance(value, _CONTAINERS):
            contents = _contents(value)
            self._containers.append((value, contents))
            return contents
        if isinstance(value, tuple):
            return value
        if isinstance(value, torch.Tensor):
            if _is_small_tensor(value) and self._reserve(value.numel()):
                self._tensors.append((value, value.detach().clone()))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and self._reserve(value.size):
                self._arrays.append((value, value.copy()))
        elif isinstance(value, torch.Generator | np.random.RandomState):
            self._rewinds.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            self._rewinds.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif type(value) is random.Random:
            self._rewinds.append(partial(value.setstate, value.getstate()))
        elif _is_plain_object(value):
            attributes = _attributes_of(value)
            self._objects.append((value, attributes))
            return attributes.values()
        return ()

    def _reserve(self, elements: int) -> bool:
        """Reserve room to copy this many tensor elements from inside containers. Return False if it has run out."""
        if elements > self._elements_left:
            return False
        self._elements_left -= elements
        return True


def _global_rewinds(device: torch.device) -> list[Callable[[], object]]:
    """Return calls that put the global random generators back to where they are now."""
    rewinds: list[Callable[[], object]] = [
        partial(torch.set_rng_state, torch.get_rng_state()),
        partial(np.random.set_state, np.random.get_state()),
        partial(random.setstate, random.getstate()),
    ]
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        rewinds.append(partial(backend.set_rng_state, backend.get_rng_state(device), device))
    return rewinds


def _is_plain_object(value: object) -> bool:
    """Whether `value` is an object in whose attributes a hook might keep state, such as a counter or a dataclass."""
    if isinstance(value, _NOT_SAVED):
        return False
    attributes = _attributes_of(value)
    for item in attributes.values():
        if isinstance(item, _LOCKS) or (isinstance(item, _CONTAINERS) and len(item) > _MAX_CONTAINER_ITEMS):
            return False
    return bool(attributes) or hasattr(value, "__dict__")


def _attributes_of(owner: object) -> dict[str, Any]:
    skipped = _TORCH_ATTRIBUTES if isinstance(owner, nn.Module) else ()
    in_dict = getattr(owner, "__dict__", {}).copy()  # another thread may be assigning to it
    found = {name: value for name, value in in_dict.items() if name not in skipped}
    return found | {name: getattr(owner, name) for name in _slots_of(owner) if hasattr(owner, name)}


def _slots_of(owner: object) -> list[str]:
    names = []
    for cls in type(owner).__mro__:
        if "__slots__" in vars(cls):
            names += [name for name, member in vars(cls).items() if isinstance(member, types.MemberDescriptorType)]
    return names


def _restore_attributes(owner: object, saved: dict[str, Any]) -> None:
    """Give `owner` the `saved` attributes and no others, except for those that another thread assigned last."""
    writers = _WRITERS.get(owner, {}) if isinstance(owner, nn.Module) else {}
    current, slots, thread = _attributes_of(owner), _slots_of(owner), threading.get_ident()
    for name in current.keys() | saved.keys():
        is_unchanged = name in saved and name in current and current[name] is saved[name]
        if is_unchanged or writers.get(name, thread) != thread:
            continue
        if name in slots and name in saved:
            object.__setattr__(owner, name, saved[name])
        elif name in slots:
            object.__delattr__(owner, name)
        elif name in saved:
            vars(owner)[name] = saved[name]
        else:
            del vars(owner)[name]


def _is_unchanged(tensor: torch.Tensor, saved: torch.Tensor) -> bool:
    """Whether the two tensors are equal, counting a NaN as equal to a NaN."""
    if tensor.shape != saved.shape or tensor.device != saved.device:
        return False
    return torch.equal(tensor, saved) or bool(((tensor == saved) | (tensor.isnan() & saved.isnan())).all())


def _is_small_tensor(value: Any) -> bool:
    if type(value) is not torch.Tensor:
        return False
    return value.layout is torch.strided and not value.is_meta and value.numel() <= _MAX_TENSOR_ELEMENTS


def _contents(container: Any) -> list[Any]:
    """Return a container's items as a list. For a dict, that is its keys followed by its values."""
    if isinstance(container, dict):
        return [*container, *container.values()]
    return list(container)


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


class PassLock:
    """A readers-writer lock on a model's forward passes during generation.

    Any number of threads may run passes under `shared`. A thread that may roll its passes back needs `exclusive`: a
    list does not show which thread appended to it, so no other may write between a savepoint and its restoring. The
    two nest in any order, since a hook may itself generate.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        #: The thread that holds the lock exclusively, or is waiting for the others to leave.
        self._owner: int | None = None
        #: A thread's id for each `shared` block that it is in.
        self._sharers: list[int] = []

    @contextmanager
    def shared(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: self._owner in (None, thread) or thread in self._sharers)
            self._sharers.append(thread)
        try:
            yield
        finally:
            with self._changed:
                self._sharers.remove(thread)
                self._changed.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        thread = threading.get_ident()
        if self._owner == thread:
            yield
            return
        # Leave this thread's shared blocks meanwhile, or two threads that both came from one would wait for each other.
        with self._changed:
            own_shares = [thread] * self._sharers.count(thread)
            self._sharers = [other for other in self._sharers if other != thread]
            self._changed.notify_all()
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._owner is None)
                self._owner = thread
                self._changed.wait_for(lambda: not self._sharers)
            yield
        finally:
            with self._changed:
                self._sharers += own_shares
                if self._owner == thread:
                    self._owner = None
                self._changed.notify_all()


_PASS_LOCKS: "weakref.WeakKeyDictionary[nn.Module, PassLock]" = weakref.WeakKeyDictionary()


def pass_lock(hook_owners: Sequence[nn.Module]) -> PassLock:
    """Return the lock that all generation calls on a model share. The model is the first of its `hook_owners`."""
    return _PASS_LOCKS.setdefault(hook_owners[0], PassLock())
