"""The units that FSDP gathers one at a time: each layer's parameters, and everything outside the layers.

`fully_shard` is applied to these units, and not to the model's own modules. The model keeps its classes and gets no
torch hooks, so its fast paths stay on. Its parameters become stand-ins, and a unit lends it the gathered values around
a layer's whole chain of hooks.

All ranks must gather and reduce the same tensors in the same order, although their batches may use different
parameters. So one scalar, the anchor, passes through every unit, which puts each into every rank's backward pass.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sat.errors import ShardingError
from sat.model.base_model import BaseModel
from sat.model.inputs import Keywords
from sat.model.transformer import BaseTransformer
from sat.mpu.stand_in import Gathered
from sat.torch_private import gradient_hooks, pytree
from sat.training.engines.layer_places import LayerPatch, Place, modules_with_places


class Weight(NamedTuple):
    """One of the models' parameters, with its name and each module and attribute that holds it."""

    name: str
    parameter: nn.Parameter
    slots: list[tuple[nn.Module, str]]


class Unit(nn.Module):
    """Parameters that are gathered together. Its own parameters, "0", "1" and so on, are the ones that FSDP manages."""

    def __init__(self, weights: list[Weight]) -> None:
        super().__init__()
        self.weights = weights
        for number, (_, parameter, _) in enumerate(weights):
            # FSDP cannot shard a scalar, so that gets one dimension.
            empty = torch.empty(parameter.shape or (1,), dtype=parameter.dtype, device="meta")
            self.register_parameter(str(number), nn.Parameter(empty, parameter.requires_grad))
        #: The names of the parameters that have had a gradient on this rank, since the engine last cleared it.
        self.used: set[str] = set()
        #: How many passes with gradients have run this unit.
        self.num_passes = 0
        self._lent: list[Gathered] | None = None

    def own(self, number: int) -> Any:
        """Return FSDP's parameter for a weight: a sharded DTensor, or while the unit is gathered, a plain one."""
        return self._parameters[str(number)]

    def lent(self, number: int) -> Tensor:
        """Return the gathered values of a weight, for code that uses its stand-in."""
        if self._lent is None:
            raise ShardingError(
                f"{self.weights[number].name} is used while FSDP has it sharded. A layer's weights are gathered only "
                "while that layer runs, and all others only during a pass. Keep a weight that several layers use in "
                "a mixin, or tie it into each of them. Or use zero_stage in place of fsdp."
            )
        return self._lent[number]

    def run(self, function: Callable[[Any, Any], Tensor], anchor: Tensor | None, hidden: Tensor | None) -> Tensor:
        """Call `function(anchor, hidden)` with the weights gathered, and return the next anchor, which it gives."""
        if self._lent is not None:  # a hook is running the model again from within this unit
            return function(anchor, hidden)
        return self(function, anchor, hidden)

    def forward(self, function: Callable[[Any, Any], Tensor], anchor: Tensor | None, hidden: Tensor | None) -> Tensor:
        # Each call lends new leaves. With the same ones, a model that runs twice in a pass would hold the unsharded
        # gradients of its second run until autograd could add those of the first.
        lent = [
            Gathered.of(parameter, self.own(number).data.view(parameter.shape))
            for number, (_, parameter, _) in enumerate(self.weights)
        ]
        if anchor is None:
            anchor = torch.zeros((), device=lent[0].device, requires_grad=True).clone()
        if not (torch.is_grad_enabled() and anchor.requires_grad):
            with self._lending(lent):
                return function(anchor, hidden)

        self.num_passes += 1
        for number, leaf in enumerate(lent):
            if leaf.requires_grad:
                Tensor.register_post_accumulate_grad_hook(leaf, partial(self.take_gradient, number))
        anchor.register_hook(self._end_backward)
        if hidden is not None and hidden.requires_grad:
            hidden = hidden.clone()  # FSDP passes a view, which a hook could not change in place
        with self._lending(lent):
            anchor = function(anchor, hidden).clone()
        anchor.register_hook(lambda _: self._lend(lent))  # recomputing needs the weights in the backward pass
        return anchor

    @contextmanager
    def _lending(self, lent: list[Gathered]) -> Iterator[None]:
        """Lend the models these parameters for a block, and raise if it changes one."""
        self._lend(lent)
        try:
            yield
            self._check_unchanged()
        finally:
            self._lend(None)

    def _check_unchanged(self) -> None:
        for weight, leaf in zip(self.weights, self._lent or (), strict=False):
            is_replaced = any(module._parameters.get(attribute) is not leaf for module, attribute in weight.slots)
            if is_replaced or leaf.is_changed:
                raise ShardingError(
                    f"A pass changes {weight.name} in place, replaces it or sets its requires_grad. That is lost under "
                    "FSDP, since the pass has only a gathered copy. Keep such state in a buffer."
                )

    def has_lent(self, value: Any) -> bool:
        """Return whether `value` is a view of the gathered weights, whose memory is freed when the unit ends."""
        if type(value) not in (Tensor, Gathered) or value.layout != torch.strided:
            return False
        return any(leaf.untyped_storage() is value.untyped_storage() for leaf in self._lent or ())

    def _lend(self, lent: list[Gathered] | None) -> None:
        """Put these parameters into the models, or with None, the stand-ins."""
        self._lent = lent
        for number, weight in enumerate(self.weights):
            for module, attribute in weight.slots:
                module._parameters[attribute] = weight.parameter if lent is None else lent[number]

    def take_gradient(self, number: int, holder: Tensor) -> None:
        """Hand FSDP the gradient that a lent parameter or a stand-in has got, after the model's own hooks for it."""
        if holder.grad is None:
            return
        own, (name, parameter, _) = self.own(number), self.weights[number]
        gradient, holder.grad = holder.grad, None
        if holder is not parameter:  # otherwise autograd has run the hooks
            for hook in gradient_hooks(parameter):
                gradient = gradient.to(parameter.dtype)
                if (replacement := hook(gradient)) is not None:
                    gradient = replacement.clone()  # the hook may keep it
        gradient = gradient.to(own.dtype).reshape(own.shape)
        own.grad = gradient if own.grad is None else own.grad.add_(gradient)
        self.used.add(name)

    def _end_backward(self, _: Tensor) -> None:
        """Give zeros to the parameters that this rank has not used, since FSDP reduces only the gradients it finds."""
        self._check_unchanged()
        self._lend(None)
        for own in self.parameters(recurse=False):
            if own.requires_grad and own.grad is None:
                own.grad = torch.zeros_like(own)


class Anchor:
    """The scalar that passes through the units of the running pass, as the last of them has left it."""

    value: Tensor | None = None

    def refuse_backward_within_pass(self, _: Tensor) -> None:
        """A tensor hook. Only the engine's backward pass, which starts from the anchor too, gathers the layers."""
        if self.value is not None:
            raise ShardingError(
                "Gradients are taken through the layers within a pass, which FSDP cannot do. Leave the backward "
                "pass to the trainer, or train without fsdp."
            )


class GatheringLayers(LayerPatch):
    """Runs each layer of a transformer inside its unit."""

    def __init__(self, transformer: BaseTransformer, units: Mapping[Place, Unit], anchor: Anchor) -> None:
        super().__init__(transformer)
        self._units, self._anchor = units, anchor

    def run_layers(
        self, layers: range, hidden: Tensor, mask: Tensor, shared: Keywords, carried: Keywords, keep_hidden: bool
    ) -> tuple[Tensor, Keywords, list[Keywords]]:
        transformer, anchor = self.transformer, self._anchor
        outputs: list[Keywords] = []

        def run_layer(layer_id: int, before: Any, layer_input: Tensor) -> Any:
            nonlocal hidden, carried
            anchor.value = before
            arguments = (range(layer_id, layer_id + 1), layer_input, mask, shared, carried, keep_hidden)
            hidden, carried, more = type(transformer).run_layers(transformer, *arguments)
            if (unit := self._units.get((transformer, layer_id))) is not None:
                for values in (carried, *more):
                    _copy_views(values, unit)
            outputs.extend(more)
            return anchor.value

        for layer_id in layers:
            unit, before = self._units.get((transformer, layer_id)), anchor.value
            if unit is None:  # all its weights are outside the layers' units
                run_layer(layer_id, before, hidden)
            else:
                after = unit.run(partial(run_layer, layer_id), before, hidden)
                anchor.value = after if after.requires_grad else before
        if hidden.requires_grad:
            hidden.register_hook(anchor.refuse_backward_within_pass)
        return hidden, carried, outputs


def _copy_views(values: Keywords, unit: Unit) -> None:
    """In what a layer hands on or reports, put a copy in place of each view of the `unit`'s weights."""
    for name, value in values.items():
        if pytree.tree_any(unit.has_lent, value):
            values[name] = pytree.tree_map(lambda x: x.clone() if unit.has_lent(x) else x, value)


def make_units(models: Mapping[str, BaseModel], names: Mapping[int, str]) -> dict[Place, Unit]:
    """Divide the models' parameters into units. `names` has the name of each parameter, by its id.

    Layers that share a parameter, as a policy's and its reference's do, get the same unit.
    """
    weights: dict[int, Weight] = {}
    places: dict[int, list[Place]] = {}
    for model in models.values():
        for module, place in modules_with_places(model):
            for attribute, parameter in module._parameters.items():
                if parameter is not None:
                    weight = Weight(names.get(id(parameter), attribute), parameter, [])
                    weights.setdefault(id(parameter), weight).slots.append((module, attribute))
                    places.setdefault(id(parameter), []).append(place)

    leaders: dict[Place, Place] = {}

    def leader_of(place: Place) -> Place:
        while leaders.setdefault(place, place) != place:
            place = leaders[place]
        return place

    for own in places.values():
        if None not in own:
            for place in own[1:]:
                leaders[leader_of(place)] = leader_of(own[0])
    members: dict[Place, list[Weight]] = {}
    for key, own in places.items():
        members.setdefault(leader_of(None if None in own else own[0]), []).append(weights[key])
    units = {leader: Unit(own) for leader, own in members.items()}
    return {place: units[leader_of(place)] for place in list(leaders) if leader_of(place) in units}
