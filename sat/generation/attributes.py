"""A record of objects' attributes, for taking back what hooks did to them in passes that do not count."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

#: What torch keeps in every module, apart from the buffers.
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module())) - {"_buffers"}
#: A larger tensor is taken to be a table that no pass edits in place.
_MOST_ELEMENTS_COPIED = 1 << 20
#: For each mixin, the thread that last assigned each of its attributes.
_WRITERS: "weakref.WeakKeyDictionary[nn.Module, dict[str, int]]" = weakref.WeakKeyDictionary()


def note_writer(module: nn.Module, name: str) -> None:
    """Call when assigning an attribute, so that one thread does not take back what another has set."""
    _WRITERS.setdefault(module, {})[name] = threading.get_ident()


class SavedAttributes:
    """The attributes of `owners` as they are now, with the contents of their lists, dicts, sets and tensors.

    A hook may count its calls or record what it sees. Verifying it takes a further pass, and a mismatch takes back
    steps. With this record the hook ends up as if neither had happened.
    """

    def __init__(self, owners: Iterable[object]) -> None:
        self._owners = [(owner, _attributes_of(owner)) for owner in owners]
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        for owner, attributes in self._owners:
            buffers = owner.buffers(recurse=False) if isinstance(owner, nn.Module) else ()
            for value in (*attributes.values(), *buffers):
                self._save_containers(value)
                if type(value) is torch.Tensor and _is_worth_copying(value):
                    self._tensors.append((value, value.detach().clone()))

    def have_changed(self) -> bool:
        return (
            any(not _are_same(_contents(_attributes_of(owner)), _contents(saved)) for owner, saved in self._owners)
            or any(not _are_same(_contents(container), saved) for container, saved in self._containers.values())
            or any(not torch.equal(tensor, saved) for tensor, saved in self._tensors)
        )

    def restore(self) -> None:
        """It writes only what has changed, since other threads may be using the rest."""
        for owner, saved in self._owners:
            writers = _WRITERS.get(owner, {}) if isinstance(owner, nn.Module) else {}
            now, thread = _attributes_of(owner), threading.get_ident()
            for name in now.keys() | saved.keys():
                if writers.get(name, thread) != thread:
                    continue
                if name not in saved:
                    del vars(owner)[name]
                elif name not in now or now[name] is not saved[name]:
                    vars(owner)[name] = saved[name]
        for container, contents in self._containers.values():
            if not _are_same(_contents(container), contents):
                _refill(container, contents)
        for tensor, values in self._tensors:
            if not torch.equal(tensor, values):
                tensor.data = values.clone()

    def _save_containers(self, value: Any) -> None:
        if isinstance(value, list | dict | set | deque) and id(value) not in self._containers:
            contents = _contents(value)
            self._containers[id(value)] = (value, contents)
            for item in contents:
                self._save_containers(item)


def _attributes_of(owner: object) -> dict[str, Any]:
    skipped = _TORCH_ATTRIBUTES if isinstance(owner, nn.Module) else ()
    return {name: value for name, value in getattr(owner, "__dict__", {}).copy().items() if name not in skipped}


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
