"""Converts LoRA on experts to and from PEFT's format, where it is listed under `target_parameters`.

transformers fuses a layer's experts into the parameters `gate_up_proj` and `down_proj`. For each, PEFT stores an A of
[experts * rank, inputs] and a B of [outputs, rank * experts]. It wraps the module once for each parameter, so the keys
of the first have a further `base_layer`. Adapters from transformers 4 have a pair of matrices for each expert instead.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sat.checkpoint.hf_experts import STACKS, Stacked
from sat.checkpoint.hf_names import NameMap
from sat.errors import CheckpointError
from sat.model.core import HookedModel
from sat.model.pretrained.peft_format import LoraUpdate, module_of, name_in_memory, name_map, stacked

#: Returns the rank and the scaling that an adapter's config gives to the module or parameter of this name.
Sizes = Callable[[str], tuple[int, float]]
#: Matches the module of a LoRA matrix on fused experts, or on one expert of a family that sat stacks.
EXPERT_MODULE = re.compile(r".*\.experts(\.base_layer|\.\d+\.(gate|up|down)_proj)?")
_ROUTERS = "mixins.router.gates."


@dataclass(frozen=True)
class _Stack:
    """One fused parameter of transformers, with the layers that hold its parts in sat."""

    hf_name: str
    experts: int
    #: For each part, such as the gate, the path of sat's stacked layer, or else the paths of one layer for each expert.
    parts: list[list[str]]
    interleaved: bool = False


def to_peft(model: HookedModel, layers: dict[str, Any]) -> tuple[dict[str, LoraUpdate], dict[str, torch.Tensor]]:
    """Convert the LoRA layers on experts and routers, and take them out of `layers`, which is keyed by weight.

    Returns the first expert's update for each fused parameter, which gives its rank and scaling, and PEFT's tensors.
    """
    fused: dict[str, list[LoraUpdate]] = {}
    for stack in _stacks(model):
        if any(f"{path}.weight" in layers for paths in stack.parts for path in paths):
            fused[stack.hf_name] = _fused(stack, layers)
    tensors = {}
    for name, updates in fused.items():
        module = _wrapper_of(name, [other for other in _siblings(name) if other in fused])
        tensors[f"{module}.lora_A.weight"] = torch.cat([update.lora_a for update in updates])
        tensors[f"{module}.lora_B.weight"] = torch.stack([update.lora_b for update in updates], -1).flatten(1)
    firsts = {name: updates[0] for name, updates in fused.items()}
    names = name_map(model)
    for weight in [weight for weight in layers if weight.startswith(_ROUTERS)]:
        if found := names.match_sat_name(weight):  # in transformers a router is no linear layer either
            name, update = name_in_memory(names, found.hf_names[0]), LoraUpdate.of(layers.pop(weight))
            firsts[name] = update
            tensors[f"{module_of(name)}.lora_A.weight"] = update.lora_a
            tensors[f"{module_of(name)}.lora_B.weight"] = update.lora_b
    return firsts, tensors


def from_peft(
    model: HookedModel, matrices: dict[str, dict[str, torch.Tensor]], targets: list[str], sizes: Sizes, folder: Path
) -> dict[str, LoraUpdate]:
    """Convert PEFT's `matrices` on experts, by module, to updates by the paths of sat's layers.

    `targets` is the config's `target_parameters`.
    """
    updates: dict[str, LoraUpdate] = {}
    left = dict(matrices)
    for stack in _stacks(model):
        adapted = [name for name in _siblings(stack.hf_name) if is_targeted(name, targets)]
        if stack.hf_name in adapted and (module := _wrapper_of(stack.hf_name, adapted)) in left:
            parts = _unfused(stack, left.pop(module), *sizes(stack.hf_name), f"{module} in {folder}")
        else:
            parts = _single_experts(stack, left, sizes, folder)
        for paths, by_expert in zip(stack.parts, parts, strict=True):
            if any(by_expert):
                filled = _alike(by_expert)
                updates |= zip(paths, [_joined(filled)] if len(paths) == 1 else filled, strict=True)
    if left:
        raise CheckpointError(f"{folder} holds LoRA on {next(iter(left))}, which are not experts of this model.")
    return updates


def is_targeted(parameter: str, targets: list[str]) -> bool:
    """Return whether PEFT's `target_parameters` names this parameter, in full or by its end."""
    return any(f".{parameter}".endswith(f".{target}") for target in targets)


def _stacks(model: HookedModel) -> list[_Stack]:
    """List the fused parameters that the family's name map gives to each layer, dense layers included."""
    names = name_map(model)
    rules = [(ours, layout) for ours, layout in names.rules.items() if isinstance(layout, Stacked)]
    stacks = []
    for i in range(len(model.transformer.layers) if rules or names.stacks else 0):
        for ours, layout in rules:
            if ours[0].endswith(".weight"):
                parts = [[module_of(name.format(i=i))] for name in ours]
                name = names.live_name(layout.names[0].format(i=i))
                stacks.append(_Stack(name, layout.experts, parts, layout.interleaved))
        for name, patterns in names.stacks.items():
            count = model.config.num_experts
            parts = [[_sat_layer(names, pattern.format(i=i, e=e)) for e in range(count)] for pattern in patterns]
            stacks.append(_Stack(name.format(i=i), count, parts))
    return stacks


def _sat_layer(names: NameMap, hf_weight: str) -> str:
    found = names.match_hf_name(hf_weight)
    assert found is not None
    return module_of(found[0].sat_names[0])


def _siblings(parameter: str) -> list[str]:
    """List the fused parameters of this one's module, in the order in which PEFT wraps them."""
    return [f"{module_of(parameter)}.{name}" for name in STACKS]


def _wrapper_of(parameter: str, adapted: list[str]) -> str:
    """Return the path of PEFT's wrapper for one of a module's `adapted` parameters. The last one's is outermost."""
    return module_of(parameter) + ".base_layer" * (len(adapted) - 1 - adapted.index(parameter))


def _fused(stack: _Stack, layers: dict[str, Any]) -> list[LoraUpdate]:
    """Return each expert's update of a fused parameter, all of one rank and scaling."""
    parts: list[list[LoraUpdate | None]] = []
    for paths in stack.parts:
        own = [LoraUpdate.of(layers.pop(key)) if (key := f"{path}.weight") in layers else None for path in paths]
        parts.append(own if len(own) == stack.experts else _by_expert(own[0], stack.experts))
    updates = _alike([stacked(list(own)) if any(own) else None for own in zip(*parts, strict=True)])
    if not stack.interleaved:
        return updates
    return [_with_b(one, torch.stack(one.lora_b.chunk(len(parts)), 1).flatten(0, 1)) for one in updates]


def _unfused(
    stack: _Stack, stored: dict[str, torch.Tensor], rank: int, scaling: float, place: str
) -> list[list[LoraUpdate | None]]:
    """Split PEFT's matrices for a fused parameter into an update for each part and each expert."""
    count = len(stack.parts)
    lora_a, lora_b = _checked_pair(stored, rank * stack.experts, place)
    if len(lora_b) % count:
        raise CheckpointError(f"lora_B of {place} has {len(lora_b)} rows, which do not make {count} equal parts.")
    lora_b = lora_b.unflatten(1, (rank, stack.experts))
    parts = [lora_b[part::count] for part in range(count)] if stack.interleaved else lora_b.chunk(count)
    return [[LoraUpdate(a, rows[..., e], None, scaling) for e, a in enumerate(lora_a.split(rank))] for rows in parts]


def _single_experts(
    stack: _Stack, matrices: dict[str, dict[str, torch.Tensor]], sizes: Sizes, folder: Path
) -> list[list[LoraUpdate | None]]:
    """Take the pairs of single experts out of `matrices`, as an update or None for each part and each expert."""

    def update_of(module: str) -> LoraUpdate | None:
        if module not in matrices:
            return None
        rank, scaling = sizes(module)
        return LoraUpdate(*_checked_pair(matrices.pop(module), rank, f"{module} in {folder}"), None, scaling)

    prefix, _, name = stack.hf_name.rpartition(".")
    parts = [[update_of(f"{prefix}.{e}.{part}") for e in range(stack.experts)] for part in STACKS[name]]
    for updates in parts:
        if len({(len(one.lora_b), one.lora_a.size(1)) for one in updates if one is not None}) > 1:
            raise CheckpointError(f"The LoRA matrices on {prefix} in {folder} are for experts of different sizes.")
    return parts


def _checked_pair(stored: dict[str, torch.Tensor], rank: int, place: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return A and B, or raise unless those two are all there is, and have this rank."""
    is_pair = stored.keys() == {"lora_A", "lora_B"}
    if is_pair and rank and (stored["lora_A"].shape[:-1], stored["lora_B"].shape[1:]) == ((rank,), (rank,)):
        return stored["lora_A"], stored["lora_B"]
    shapes = ", ".join(f"{kind} {list(tensor.shape)}" for kind, tensor in stored.items())
    raise CheckpointError(f"By its config, {place} needs only a lora_A and a lora_B of rank {rank}, but has {shapes}.")


def _alike(updates: list[LoraUpdate | None]) -> list[LoraUpdate]:
    """Give all the updates one rank and one scaling. An expert without one gets an update of zero."""
    given = [update for update in updates if update is not None]
    rank, first = max(update.rank for update in given), given[0]
    zero = _with_b(first, torch.zeros_like(first.lora_b))
    return [(update or zero).padded_to(rank, first.scaling) for update in updates]


def _by_expert(update: LoraUpdate | None, experts: int) -> list[LoraUpdate | None]:
    """Split the update of a stacked layer into its experts'."""
    if update is None:
        return [None] * experts
    pairs = zip(update.lora_a.chunk(experts), update.lora_b.chunk(experts), strict=True)
    return [LoraUpdate(lora_a, lora_b, None, update.scaling) for lora_a, lora_b in pairs]


def _joined(updates: list[LoraUpdate]) -> LoraUpdate:
    """Stack the experts' updates into that of one stacked layer."""
    lora_a, lora_b = torch.cat([one.lora_a for one in updates]), torch.cat([one.lora_b for one in updates])
    return LoraUpdate(lora_a, lora_b, None, updates[0].scaling)


def _with_b(update: LoraUpdate, lora_b: torch.Tensor) -> LoraUpdate:
    return LoraUpdate(update.lora_a, lora_b, None, update.scaling)
