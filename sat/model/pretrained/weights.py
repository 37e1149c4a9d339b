"""Matches a checkpoint's tensors with a model's by name, and copies each rank's slices in."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from sat import copy_on_write
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.checkpoint.reshard import shard_of
from sat.errors import CheckpointError, listing
from sat.kernels.memory import empty_weight
from sat.model.ownership import is_head_weight, plain_path
from sat.model.pretrained.stored import Stored
from sat.mpu.groups import Group
from sat.mpu.layers import ColumnParallelLinear, RowParallelLinear
from sat.mpu.sharded import shard_specs, weight_settler
from sat.ops.quantized import quantized_buffers


def live_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    state = model.state_dict(keep_vars=True)
    if odd := [name for name, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise CheckpointError(
            f"A checkpoint holds only tensors, but {listing(odd)} are not. Keep such state in buffers."
        )
    return dict(state)


def find_ties(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Map each further name of a tensor to its main one, which is the transformer's where there is a choice."""
    main: dict[int, str] = {}
    for name in sorted(tensors, key=lambda name: not name.startswith("transformer.")):
        main.setdefault(id(tensors[name]), name)
    return {name: main[id(tensor)] for name, tensor in tensors.items() if main[id(tensor)] != name}


def restore_ties(model: nn.Module, stored: Stored) -> None:
    """Tie and untie parameters as they were when saved, which the user may have done by hand.

    The head follows `tie_word_embeddings` where the config has that, so that editing or overwriting it counts.
    """
    assert stored.manifest is not None
    live, saved = dict(model.named_parameters(remove_duplicate=False)), stored.manifest.ties
    changes = {
        alias: nn.Parameter(torch.empty_like(live[main]), live[main].requires_grad)
        for alias, main in find_ties(live).items()
        if alias in stored.shards[0] and main in stored.shards[0]
    }
    live |= changes
    changes |= {a: live[b] for a, b in saved.items() if a in live and b in live and live[a].shape == live[b].shape}
    for name, parameter in changes.items():
        if "tie_word_embeddings" in stored.settings and is_head_weight(name):
            continue
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, parameter)


@dataclass
class Match:
    """The stored tensor for each of a model's, already cut to this rank's slice."""

    stored: Stored
    pairs: list[tuple[torch.Tensor, LazyTensor]]
    missing: list[str]
    unexpected: list[str]
    #: The ids of the parallel linear layers' weights.
    linear: frozenset[int] = frozenset()
    #: The ids of the buffers that hold quantised weights. They take their type as parameters do.
    quantized: frozenset[int] = frozenset()

    def report(self) -> str:
        parts = []
        if self.missing:
            parts.append(
                f"lacks {len(self.missing)} of the model's weights: {listing(map(self.stored.describe, self.missing))}"
            )
        if self.unexpected:
            parts.append(
                f"has {len(self.unexpected)} that the model does not: "
                f"{listing(map(self.stored.describe, self.unexpected))}"
            )
        return f"The checkpoint {self.stored.place} {'; and it '.join(parts)}." if parts else ""

    def stored_dtype(self) -> torch.dtype:
        """The floating-point type of most of the weights."""
        sizes: dict[torch.dtype, int] = {}
        for _, source in self.pairs:
            sizes[source.dtype] = sizes.get(source.dtype, 0) + source.numel
        return max((dtype for dtype in sizes if dtype.is_floating_point), key=sizes.__getitem__, default=torch.float32)

    def copy(self, dtype: torch.dtype | Literal["stored"] | None = None, device: torch.device | None = None) -> None:
        """With `dtype`, each parameter gets new storage of that type on `device`, so none is ever held twice."""
        jobs, settle = [], weight_settler()
        for target, source in self.pairs:
            is_weight = isinstance(target, nn.Parameter) or id(target) in self.quantized
            if is_weight and dtype is not None and target.is_floating_point():
                target.data = empty_weight(
                    target.shape, source.dtype if dtype == "stored" else dtype, device or target.device
                )
            if copy_on_write.is_shared(target):  # with a fork, which must not change
                copy_on_write.overwrite(target, source.copy_to(torch.empty_like(target)))
            elif settle is not None and isinstance(target, nn.Parameter) and id(target) in self.linear:
                source.copy_to(target.detach())
                settle(target)
            elif is_weight or not _is_rounded(target, source):
                jobs.append((source, target.detach()))
        if not all(target.is_cpu and not target.is_inference() for _, target in jobs):
            for source, target in jobs:  # streams and inference mode belong to the caller's thread
                source.copy_to(target)
            return
        # torch transposes on one thread, and a slow disk serves several reads at once.
        with ThreadPoolExecutor(min(4, torch.get_num_threads())) as pool:
            list(pool.map(lambda job: job[0].copy_to(job[1]), jobs))


def match(
    model: nn.Module, group: Group, stored: Stored, prefix: str = "", unread: tuple[str, ...] = (), into: str = ""
) -> Match:
    """Raises for any tensor of the wrong shape. `prefix` keeps the stored names that start with it, and is cut off.

    `into` is put before them instead. The model's names that start with one of `unread` count as missing.
    """
    live, all_specs, specs = live_tensors(model), shard_specs(model), shard_specs(model, group.size)
    ties = stored.ties
    available = {name for name in (*stored.shards[0], *ties) if name.startswith(prefix)}
    if prefix and not available:
        raise CheckpointError(
            f"No weight in {stored.place} starts with the prefix {prefix!r}. They are {listing(stored.shards[0], 3)}."
        )
    wanted = {name: prefix + name.removeprefix(into) for name in live if name.startswith(into)}
    keys = {name: key for name in wanted if (key := _stored_key(wanted[name], available)) is not None}
    keys = {name: key for name, key in keys.items() if not name.startswith(unread)}
    stored_specs = {key: all_specs[name] for name, key in keys.items() if name in all_specs}
    # Under a launcher each rank reads its own slices only, so copies are compared just where a guess could hide.
    compared = set(keys.values()) if group.size == 1 or stored.manifest is None else set()
    whole = stored.whole_tensors(stored_specs, compared)
    if absent := [main for main in ties.values() if main not in whole]:
        raise CheckpointError(f"{stored.place} lacks {listing(absent)}, which its manifest ties other weights to.")
    whole |= {alias: whole[main] for alias, main in ties.items()}

    pairs: dict[int, tuple[torch.Tensor, LazyTensor]] = {}
    first_key: dict[int, str] = {}
    misshapen = []
    for name, key in keys.items():
        target, source, spec = live[name], whole[key], specs.get(name)
        shape = spec.whole_shape(target.shape) if spec else tuple(target.shape)
        if source.shape != shape or source.dtype.is_floating_point != target.is_floating_point():
            kinds = ("", "") if source.shape != shape else (f" of {source.dtype}", f" of {target.dtype}")
            misshapen.append(f"{stored.describe(name)} is {list(source.shape)}{kinds[0]}, not {list(shape)}{kinds[1]}")
        elif not source.equals(whole[first_key.setdefault(id(target), key)]):
            raise CheckpointError(
                f"The model ties {name} to {first_key[id(target)]}, but they differ in {stored.place}. "
                "Load it with overwrite_args={'tie_word_embeddings': False}, or untie them."
            )
        else:
            pairs[id(target)] = target, shard_of(source, spec, group.rank, group.size)
    if misshapen:
        raise CheckpointError(
            f"The checkpoint {stored.place} does not fit the model: {listing(misshapen, 6)}. "
            f"Check {stored.config_file.name} and any settings that you overwrote."
        )
    missing = [name for name, target in live.items() if id(target) not in pairs]
    used = {ties.get(key, key) for key in keys.values()}
    unexpected = [key for key in stored.shards[0] if key in available and key not in used and not stored.is_spare(key)]
    linear = (module for module in model.modules() if isinstance(module, ColumnParallelLinear | RowParallelLinear))
    known = frozenset(id(module.weight) for module in linear), frozenset(map(id, quantized_buffers(model)))
    return Match(stored, list(pairs.values()), missing, unexpected, *known)


def preload(model: nn.Module, group: Group, stored: Stored) -> None:
    """Fill in what the model has so far, before mixins that read its weights are added."""
    if stored.manifest is not None:
        whole, specs = stored.whole_tensors({}, set()), shard_specs(model, group.size)
        whole = {plain_path(name): whole[stored.ties.get(name, name)] for name in (*whole, *stored.ties)}
        for name, target in live_tensors(model).items():
            source = whole.get(plain_path(name))
            if source and source.shape == (specs[name].whole_shape(target.shape) if name in specs else target.shape):
                shard_of(source, specs.get(name), group.rank, group.size).copy_to(target.detach())


def _stored_key(name: str, available: set[str]) -> str | None:
    """A wrapper keeps its layer under `original`, and so also takes that layer's plain keys."""
    while name not in available and ".original." in name:
        name = name.replace(".original.", ".", 1)
    return name if name in available else None


def _is_rounded(buffer: torch.Tensor, source: LazyTensor) -> bool:
    """Whether the stored buffer is the computed one in a narrower type, as rotary frequencies often are."""
    narrower = source.dtype.is_floating_point and source.dtype.itemsize < buffer.dtype.itemsize
    return narrower and torch.equal(buffer.to("cpu", source.dtype), source.read())
