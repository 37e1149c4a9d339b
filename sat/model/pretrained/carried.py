"""Puts the base's tensors that an adapter's files carry into a model, so that `del_mixin` takes them out again."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from sat.checkpoint.lazy_tensor import LazyTensor
from sat.errors import MixinError
from sat.model.core import HookedModel
from sat.model.edits import Journal, Setting
from sat.model.pretrained.base_tensors import DEFAULT_HEAD, Slot, all_slots, differs


class Carried(Setting):
    """A tensor or a config that was replaced by one from a mixin's files."""

    @property
    def old(self) -> Any:
        """What to put back: the old tensor, on the device and in the type that the model has by now."""
        slot = Slot(self.module, self.attribute)
        if slot.is_quantized:
            raise MixinError("A weight that came with this mixin is now quantised. Delete the QuantizeMixin first.")
        if isinstance(self._old, torch.Tensor):
            self._old.data = self._old.data.to(slot.tensor.device, slot.tensor.dtype)
        return self._old

    @old.setter
    def old(self, value: Any) -> None:
        self._old = value


def replaced_names(model: HookedModel, slots: Mapping[str, Slot]) -> list[str]:
    """The names among `slots` whose tensors came with the files of one of the model's mixins."""
    journals = [entry.journal for entry in model.mixin_stack.all_entries().values()]
    replaced = {Slot(s.module, s.attribute) for j in journals for s in j.settings if isinstance(s, Carried)}
    return [name for name, slot in slots.items() if slot in replaced]


def problems(model: HookedModel, tensors: Mapping[str, LazyTensor]) -> list[str]:
    """Why the model cannot take these tensors, if it cannot."""
    slots, found = all_slots(model), []
    for name, tensor in tensors.items():
        if name not in slots:
            is_tied = sum(other is tensor for other in tensors.values()) > 1
            if not (is_tied and name.endswith(DEFAULT_HEAD)):  # another LoRA had given the default head a layer
                found.append(f"{name} has no place")
        elif tensor.shape != slots[name].shape:
            found.append(f"{name} is {list(tensor.shape)}, not {list(slots[name].shape)}")
        elif slots[name].is_quantized and differs(slots[name], tensor):
            found.append(f"{name} is quantised here (load the adapter first)")
    return found


def read(model: HookedModel, tensors: Mapping[str, LazyTensor]) -> dict[Slot, torch.Tensor]:
    """This rank's new tensor for each slot. Names that have the very same `LazyTensor` get one tensor, and so are tied.

    New tensors, because the old ones may be shared with forks.
    """
    slots, made, new = all_slots(model), dict[int, torch.Tensor](), {}
    for name, stored in tensors.items():
        if name not in slots or slots[name].is_quantized:
            continue
        old = slots[name].tensor
        if id(stored) not in made:
            tensor = slots[name].own_part(stored).copy_to(torch.empty_like(old))
            made[id(stored)] = nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor
        new[slots[name]] = made[id(stored)]
    return new


def put(model: HookedModel, name: str, new: Mapping[Slot, torch.Tensor], labels: Mapping[str, Any]) -> None:
    """Replace these tensors, and the config's `labels`, for as long as the model has the mixin `name`."""
    holder, own = model.holder_of(name)
    journal = holder.mixin_stack.entries[own].journal
    _take_back(holder, own)
    values: dict[Slot, Any] = dict(new)
    labels = {key: value for key, value in labels.items() if key in model.config.field_names()}
    if labels:
        values[Slot(model, "config")] = dataclasses.replace(model.config, **labels)
    for slot, value in values.items():
        journal.settings.append(Carried(slot.module, slot.attribute, slot.tensor))
        setattr(slot.module, slot.attribute, value)


def _take_back(model: HookedModel, name: str) -> None:
    """Undo what an earlier file under this name carried."""
    journal, names = model.mixin_stack.entries[name].journal, list(model.mixin_stack.entries)
    later = {other: model.mixin_stack.entries[other].journal for other in names[names.index(name) + 1 :]}
    Journal(settings=[s for s in journal.settings if isinstance(s, Carried)]).undo(model, name, later, [])
    journal.settings[:] = [s for s in journal.settings if not isinstance(s, Carried)]
