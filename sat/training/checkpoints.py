"""Which tensors a run's checkpoint holds, in one format for every engine, and how they are restored.

Weights and optimizer state are stored by parameter name, in one safetensors file of each kind for each tensor-parallel
rank. The kinds are "model", "optimizer", and "role" for the task's extra models. Frozen weights go into the run's
`frozen` folder, once for all steps. Nothing in the files depends on ZeRO or on the pipeline, so any layout can resume.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from sat.checkpoint.folders import SatFolder
from sat.checkpoint.lazy_tensor import Box, LazyTensor
from sat.checkpoint.reshard import merge_shards, shard_of
from sat.errors import CheckpointError, listing
from sat.model.base_model import BaseModel
from sat.model.pretrained import weights
from sat.model.pretrained.deferred import load_into
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.pretrained.weights import find_ties
from sat.mpu.groups import Group
from sat.ops.quantized import quantized_buffers
from sat.training import optimizer_state, run_attributes
from sat.training.engines.base import Engine, ModelSet
from sat.training.optim import MOMENTS
from sat.training.run_folder import Resumption
from sat.training.step_writer import OpenTensors, file_name


class _Entry(NamedTuple):
    """One tensor in a checkpoint: a parameter or a buffer, or with `key` one part of a parameter's optimizer state."""

    name: str
    key: str | None = None
    #: The values, for a part of a user's optimizer state that the engine need not gather.
    tensor: torch.Tensor | None = None

    def read(self, engine: Engine) -> torch.Tensor:
        return engine.read(self.name, self.key) if self.tensor is None else self.tensor

    def dtype(self, engine: Engine) -> torch.dtype:
        return engine.dtype_of(self.name, self.key) if self.tensor is None else self.tensor.dtype

    def shape(self, engine: Engine) -> tuple[int, ...]:
        if self.tensor is not None:
            return tuple(self.tensor.shape)
        return () if self.key == "step" else engine.shapes[self.name]

    @property
    def stored_name(self) -> str:
        return self.name if self.key is None else f"{self.name}/{self.key}"


# Saving


def tensors_to_save(engine: Engine) -> tuple[dict[str, OpenTensors], dict[str, OpenTensors], dict[str, Any] | None]:
    """Return this rank's live tensors by the kind of their file: those to save with each step, and the frozen ones.

    The third result describes the state of a user's optimizer, or is None. Every rank must call this.
    """
    engine.refresh_buffers()
    per_step, frozen = _entries_by_kind(engine)
    description = None
    if engine.config.has_custom_optimizer:
        per_step["optimizer"], description = _custom_optimizer_entries(engine)
    return (
        {kind: partial(_streamed, engine, entries) for kind, entries in per_step.items()},
        {kind: partial(_streamed, engine, entries) for kind, entries in frozen.items()},
        description,
    )


def _entries_by_kind(engine: Engine) -> tuple[dict[str, list[_Entry]], dict[str, list[_Entry]]]:
    """Return this rank's entries by the kind of their file: those to save with each step, and the frozen ones.

    Buffers are saved with each step, since a pass may change them, except those that hold quantised weights.
    """
    model_set = engine.module.model_set
    quantized = {id(buffer) for buffer in quantized_buffers(engine.module)}
    per_step: dict[str, list[_Entry]] = {"model": [], "optimizer": []}
    frozen: dict[str, list[_Entry]] = {"model": []}
    if model_set.saved_prefixes:
        per_step["role"], frozen["role"] = [], []
    for name, tensor in engine.tensors.items():
        if not engine.owns(name):
            continue
        if name in engine.trained:
            per_step["optimizer"] += [_Entry(name, key) for key in engine.state_keys(name)]
        prefix = model_set.prefix_of(name)
        if prefix and prefix not in model_set.saved_prefixes:
            continue
        kind = "role" if prefix else "model"
        if name not in engine.trained and (isinstance(tensor, nn.Parameter) or id(tensor) in quantized):
            frozen[kind].append(_Entry(name))
        else:
            per_step[kind].append(_Entry(name))
    return per_step, frozen


def _custom_optimizer_entries(engine: Engine) -> tuple[list[_Entry], dict[str, Any]]:
    """Return this rank's entries for a user's optimizer, and the description of all stages' for trainer.json."""
    found = engine.layout.world.together(lambda: optimizer_state.collect(engine))
    parameters: dict[str, Any] = {}
    for of_stage in engine.layout.pipe.gather_objects(found.parameters):
        parameters |= of_stage
    description = {"class": optimizer_state.class_name(engine), "parameters": parameters, "whole": found.whole}
    return [_Entry(name, key, tensor) for (name, key), tensor in found.tensors.items()], description


@contextmanager
def _streamed(engine: Engine, entries: list[_Entry]) -> Iterator[dict[str, LazyTensor]]:
    """Yield the entries as lazy tensors, of which only one is in memory at a time. Read them in the order given.

    Under ZeRO each read is a collective, so all ranks must read every entry in the same order. Those that the block
    leaves unread are therefore read when it ends.
    """
    entries = sorted(entries, key=lambda entry: -entry.dtype(engine).itemsize)  # as a safetensors file orders them
    unread = ((entry, entry.read(engine)) for entry in entries)
    current: dict[_Entry, torch.Tensor] = {}

    def fetch(entry: _Entry, box: Box) -> torch.Tensor:
        while entry not in current:
            current.clear()
            current.update([next(unread)])
        return current[entry][box]

    def read_the_rest() -> None:
        for _ in unread:
            pass

    tensors = {}
    for entry in entries:
        tensors[entry.stored_name] = LazyTensor(entry.shape(engine), entry.dtype(engine), partial(fetch, entry))
    try:
        yield tensors
    except Exception:  # the other ranks are waiting; but do not delay a KeyboardInterrupt
        read_the_rest()
        raise
    read_the_rest()


# Restoring


def load_weights(model: BaseModel, folder: Path, tag: str, *, with_attributes: bool = True) -> None:
    """Give a model the weights of one step of its run, and the attributes that its mixins had at that step."""
    stored = StoredCheckpoint(SatFolder(folder, tag))
    match = weights.match(model, model.transformer.parallel_group, stored)
    if report := match.report():
        raise CheckpointError(f"{report} So it is a run of another model. Set save to another folder.")
    if stored.manifest is not None and with_attributes:
        run_attributes.restore_from_step(model, stored.manifest, stored.place)
    match.copy()


def restore_extra_models(model_set: ModelSet, resumption: Resumption, group: Group) -> None:
    """Load the saved extra models' weights, resharded for the tensor-parallel `group`. Call it before the engine."""
    if not model_set.saved_prefixes:
        return
    stored = _open_tensors("role", StoredCheckpoint(SatFolder(resumption.folder, resumption.tag)), model_set)
    live, specs = model_set.tensors(), model_set.specs(group.size)
    ties = find_ties(live)
    for name, tensor in live.items():
        if not name.startswith(model_set.saved_prefixes) or name in ties:
            continue
        shard = shard_of(stored[name], specs.get(name), group.rank, group.size) if name in stored else None
        if shard is None or shard.shape != tensor.shape:
            raise CheckpointError(
                f"{resumption.folder / resumption.tag} has no {name} of this shape, so it is a run of other models. "
                "Save to another folder."
            )
        load_into(tensor, shard)


def restore_optimizer(engine: Engine, resumption: Resumption) -> None:
    """Load the optimizer's state, and the engine's master weights if it has any, from a checkpoint of any layout."""
    checkpoint = StoredCheckpoint(SatFolder(resumption.folder, resumption.tag))
    model_set, group = engine.module.model_set, engine.layout.tensor
    custom = resumption.state.get("optimizer") if engine.config.has_custom_optimizer else None
    elementwise = None
    if custom is not None:
        described = custom["parameters"].items()
        elementwise = {name: optimizer_state.elementwise_keys(parts["state"]) for name, parts in described}
    stored = _open_tensors("optimizer", checkpoint, model_set, elementwise) | checkpoint.unsharded_tensors({}, set())
    if model_set.saved_prefixes:
        stored |= _open_tensors("role", checkpoint, model_set)

    def read(name: str, key: str | None, is_elementwise: bool) -> torch.Tensor:
        whole = stored.get(_Entry(name, key).stored_name)
        if whole is None:
            raise CheckpointError(
                f"{resumption.folder / resumption.tag} has no optimizer state for {name}, which did not train in "
                "that run."
            )
        return shard_of(whole, engine.specs.get(name) if is_elementwise else None, group.rank, group.size).read()

    if custom is not None:
        optimizer_state.restore(engine, custom, read)
    for name in engine.trained:
        keys: list[str | None] = list(engine.state_keys(name)) if custom is None else []
        if engine.has_master_weights:
            keys.append(None)
        for key in keys:
            engine.write(name, key, read(name, key, key != "step"))


def _open_tensors(
    kind: str, checkpoint: StoredCheckpoint, model_set: ModelSet, elementwise: Mapping[str, list[str]] | None = None
) -> dict[str, LazyTensor]:
    """Return the tensors in a step's files of one kind, as lazy tensors that join the tensor-parallel shards.

    `elementwise` has the keys of each parameter's optimizer state that are sharded as it is, if they are not Adam's.
    """
    assert checkpoint.manifest is not None and isinstance(checkpoint.folder, SatFolder)
    place = checkpoint.folder.root / checkpoint.folder.tag
    paths = [place / file_name(kind, rank) for rank in range(checkpoint.manifest.model_parallel_size)]
    missing = [path.name for path in paths if not path.is_file()]
    if missing:
        raise CheckpointError(
            f"{place} lacks {listing(missing)}, so the run cannot resume. To go on from its weights alone, "
            "name it as the model of a new run."
        )
    specs = model_set.specs() | checkpoint.manifest.specs
    for name, spec in list(specs.items()):
        for key in MOMENTS if elementwise is None else elementwise.get(name, ()):
            specs[_Entry(name, key).stored_name] = spec
    return merge_shards(
        [checkpoint.folder.read(path, rank, kind) for rank, path in enumerate(paths)], specs, str(place)
    )
