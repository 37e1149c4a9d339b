"""`sat train --dry-run`, which estimates each rank's memory, and finds the simplest layout that fits."""

import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Any

import torch

from sat.errors import ConfigError, ShardingError
from sat.model import settings
from sat.model.base_model import BaseModel
from sat.model.mixins.sequence_parallel import check_can_split
from sat.mpu.groups import launch_size
from sat.training import model_setup
from sat.training.activation_sizes import measure_layers
from sat.training.config import TrainConfig
from sat.training.memory_plan import Memory, Workload
from sat.training.optim import half_dtype, set_precision
from sat.training.parameter_counts import count_parameters, describe_parameters
from sat.training.tasks.language import seq_length_for

#: A layout fits if it leaves a tenth of the memory for the runtime, the allocator's gaps and the estimate's error.
_USABLE_SHARE = 0.9
#: Tensor parallelism needs the fast links within a node.
_TENSOR_SIZES = (1, 2, 4, 8)
#: The settings that make a layout, with the values that mean plain data parallelism.
_PLAIN_LAYOUT: dict[str, Any] = {
    "zero_stage": 0,
    "zero_init": False,
    "offload_optimizer": False,
    "fsdp": False,
    "fsdp_shard_size": None,
    "fsdp_keep_gathered": False,
    "checkpoint_activations": False,
    "sequence_parallel_size": 1,
    "model_parallel_size": None,
    "pipeline_parallel_size": None,
    "layers_per_stage": None,
}


class Planner:
    """Estimates the memory of a config's run on `ranks` ranks. It reads no data, and no weights unless an adapter's."""

    def __init__(self, config: TrainConfig, ranks: int) -> None:
        model_setup.check_config(config, has_model=False)
        self.config, self.ranks, self.device = config, ranks, settings.as_device(config.device)
        self.model = self._build()
        #: Whether the model is one transformer that reads tokens, whose activations can be measured.
        self.reads_tokens = not self.model.part_names and config.task != "mae" and self.model.image_processor is None
        self.reads_tokens |= config.task == "lm"
        self.length = seq_length_for(self.model, config) if self.reads_tokens else 0
        self._workloads: dict[bool, Workload] = {}

    def memory(self, config: TrainConfig) -> Memory:
        """Return the fullest rank's memory under this variant of the config. Raises if that could not run."""
        check_can_split(self.model, config.sequence_parallel_size)
        replica = config.replica_size()
        if self.ranks % replica:
            raise ShardingError(f"This layout needs a multiple of {replica} ranks, but --ranks is {self.ranks}.")
        autocast = not config.zero_stage
        if autocast not in self._workloads:
            layers = measure_layers(self._build(), half_dtype(config), autocast) if self.reads_tokens else None
            sequences = config.batch_size * (2 if config.task in ("dpo", "reward") else 1)
            self._workloads[autocast] = Workload(self.model, layers, sequences * self.length, self.device)
        return self._workloads[autocast].memory(config, self.ranks)

    def layouts(self) -> Iterator[tuple[dict[str, Any], Memory]]:
        """Yield the settings and the memory of each layout that could run, from the least communication to the most."""
        recompute = {"checkpoint_activations": True}
        candidates: list[dict[str, Any]] = [{}, recompute]
        if self.ranks > 1:
            candidates = [{}, {"zero_stage": 1}, {"fsdp": True}, {"fsdp": True} | recompute]
        heads = self.model.config.num_attention_heads
        for tensor_size in _TENSOR_SIZES:
            for sequence_size in range(1, min(self.ranks, heads) // tensor_size + 1):
                split = {"sequence_parallel_size": sequence_size, "model_parallel_size": tensor_size}
                split = {name: size for name, size in split.items() if size > 1}
                if split and heads % (tensor_size * sequence_size) == 0:
                    candidates.append({"fsdp": True} | recompute | split)
        for changes in candidates:
            try:
                memory = self.memory(dataclasses.replace(self.config, **_PLAIN_LAYOUT | changes))
            except (ConfigError, ShardingError):  # the other settings, the ranks or the model's sizes rule it out
                continue
            yield changes, memory

    def _build(self) -> BaseModel:
        """Build the model with the dtypes and the frozen weights that it will train with, and without recompute."""
        config = dataclasses.replace(self.config, **_PLAIN_LAYOUT)
        _, model = model_setup.build_structure(config)
        set_precision(model, config)
        return model


def report(config: TrainConfig, ranks: int | None = None, memory_gb: float | None = None) -> Iterator[str]:
    """Yield the lines of a dry run for `ranks` ranks of `memory_gb` each. By default those are this machine's."""
    if (ranks is not None and ranks < 1) or (memory_gb is not None and not memory_gb > 0):
        raise ConfigError("--ranks and --memory-gb must be above 0.")
    planner = Planner(config, ranks or _default_ranks(config))
    model, memory = planner.model, planner.memory(config)
    limit = _device_memory(planner.device, planner.ranks) if memory_gb is None else memory_gb * 1e9
    yield f"{describe_parameters(model)}."
    sizes = f" for micro-batches of {config.batch_size} x {planner.length:,} tokens" if planner.reads_tokens else ""
    where = "one rank" if planner.ranks == 1 else f"each of {planner.ranks} ranks"
    yield f"The tensors on {where}{sizes}, by estimate:"
    for name, size in memory._asdict().items():
        yield f"  {name:<12}{_gigabytes(size):>12}"
    if not planner.reads_tokens:
        yield "Activations are not counted, since this model has several transformers or reads images."
    if config.task in ("dpo", "ppo", "grpo", "distill"):
        yield "Any further model, such as a reference or a teacher, and a KV cache for sampling come on top."
    if config.async_save:
        trained, total = count_parameters(model)
        state = 4 * total + 8 * trained
        yield f"async_save needs up to {_gigabytes(state)} of host memory, divided among the ranks that write."
    if config.has_custom_optimizer:
        yield f"The state of {config.optimizer} is taken to be as large as Adam's."

    usable = _USABLE_SHARE * limit
    yield f"That {'fits' if memory.peak <= usable else 'does not fit'} into {_USABLE_SHARE:.0%} of {_gigabytes(limit)}."
    least = memory.peak
    for changes, needed in planner.layouts():
        least = min(least, needed.peak)
        if needed.peak <= usable:
            yield f"The first layout that fits, with {_gigabytes(needed.peak)}: {_describe_layout(changes, config)}"
            return
    yield (
        f"None of the usual layouts fits. The least is {_gigabytes(least)}. "
        "Use more ranks, bf16, a smaller batch_size or seq_length, or train a LoRA."
    )


def _describe_layout(changes: dict[str, Any], config: TrainConfig) -> str:
    """Return the `key=value` words of a layout, followed by those that undo the rest of the config's own layout."""
    values = dict(changes)
    for key, plain in _PLAIN_LAYOUT.items():
        if getattr(config, key) != plain:
            values.setdefault(key, plain)
    return " ".join(f"{key}={json.dumps(value)}" for key, value in values.items()) or "the plain one"


def _default_ranks(config: TrainConfig) -> int:
    """Return the launcher's ranks, or else this machine's accelerators, but at least what the layout needs."""
    if "WORLD_SIZE" in os.environ:
        return launch_size()
    devices = 1 if settings.as_device(config.device).type == "cpu" else torch.accelerator.device_count()
    replica = config.replica_size()
    return max(replica, devices // replica * replica)


def _device_memory(device: torch.device, ranks: int) -> float:
    """Return the memory of one rank: a GPU's, or its share of the machine's."""
    if device.type in ("cuda", "xpu"):
        return float(torch.get_device_module(device).get_device_properties(device).total_memory)
    if not hasattr(os, "sysconf"):
        raise ConfigError("This system does not tell the size of its memory. Give it as --memory-gb.")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / ranks


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
