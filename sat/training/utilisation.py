"""How well a run uses its devices: model FLOP utilisation (MFU), and peak memory."""

import functools
import math
import re
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import nn

from sat.kernels import linear
from sat.model import fast_paths
from sat.model.base_model import BaseModel
from sat.model.mlp import MLP, RoutedFeedForward
from sat.model.official.blocks import Experts, RouterMixin, SlidingWindowMixin
from sat.mpu.sharded import shape_of, shard_specs
from sat.ops.quantized import quantized_size
from sat.training.config import TrainConfig
from sat.training.layer_weights import projections_in_mixins
from sat.training.layout import Layout
from sat.training.optim import half_dtype
from sat.transformer_defaults import unwrapped_part

#: The dense half-precision TFLOPS that makers state, by a part of the device's name. The first match counts.
_STATED_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312}


@dataclass(frozen=True)
class ModelFlops:
    """The floating-point operations that a decoder's forward and backward pass need, without any recompute.

    A weight costs 2 for each token forward, 2 for its input's gradient and, if it trains, 2 for its own.
    """

    per_token: float
    #: Those of the head, which runs only where there is a label.
    per_label: float
    #: For each sliding window, or None for none, those of its layers' attention for one pair of a query and a key.
    per_pair: dict[int | None, float]

    @classmethod
    def of(cls, model: BaseModel) -> Self:
        """Count them. Call this before an engine shards the model."""
        per_token, per_pair = 0.0, dict[int | None, float]()
        routers = [mixin for mixin in model.mixins.values() if isinstance(mixin, RouterMixin)]
        chosen = routers[0].top_k if routers else 2
        per_token += sum(map(_weight_flops, projections_in_mixins(model)))
        for number, layer in enumerate(model.transformer.layers):
            per_token += _weight_flops(layer)
            mlp = unwrapped_part(layer, "mlp")
            if isinstance(mlp, RoutedFeedForward) and mlp.num_experts > chosen:
                experts = [part for part in mlp.modules() if isinstance(part, Experts | MLP)]
                per_token -= sum(map(_weight_flops, experts)) * (1 - chosen / mlp.num_experts)
            attention = unwrapped_part(layer, "attention")
            if getattr(attention, "has_attention", True):
                usual = model.config.num_attention_heads * model.config.head_size
                width = getattr(attention, "inner_hidden_size", usual)
                window = _window_of(model, number)
                per_pair[window] = per_pair.get(window, 0) + 12 * width  # two matmuls, each with two gradients
        head = fast_paths.bare_projection(model)
        head_trains = head is None or head.weight.requires_grad
        return cls(per_token, (6 if head_trains else 4) * model.config.vocab_size * model.config.hidden_size, per_pair)

    def count(self, lengths: Iterable[int], labels: float) -> float:
        """Return the operations for documents of these `lengths`, in which each token sees only earlier ones."""
        total = self.per_label * labels
        for length in lengths:
            total += self.per_token * length
            for window, flops in self.per_pair.items():
                seen = min(length, window or length)
                total += flops * (seen * (seen + 1) / 2 + (length - seen) * seen)
        return total


def _weight_flops(module: nn.Module) -> float:
    """Return a token's operations for all the matrices in `module`, over all tensor-parallel ranks."""
    specs, total = shard_specs(module), 4.0 * quantized_size(module)
    for name, parameter in module.named_parameters():
        shape = specs[name].full_shape(shape_of(parameter)) if name in specs else shape_of(parameter)
        if len(shape) > 1 and not name.endswith("bias"):
            total += math.prod(shape) * (6 if parameter.requires_grad else 4)
    return total


def _window_of(model: BaseModel, layer: int) -> int | None:
    mixins = [mixin for mixin in model.mixins.values() if isinstance(mixin, SlidingWindowMixin)]
    return min((mixin.window for mixin in mixins if mixin.layers is None or layer in mixin.layers), default=None)


def utilisation(config: TrainConfig, layout: Layout, flops: float, seconds: float) -> dict[str, float]:
    """Return a log line's `peak_memory_gb` and, if the task counts `flops`, its `mfu`. Every rank must call this."""
    rate = _peak_flops(config, layout.device) if flops else 0
    rates, peaks = zip(*layout.world.gather_objects((rate, peak_memory(layout.device))), strict=True)
    line = {"mfu": flops / seconds / sum(rates)} if flops else {}
    return line | {"peak_memory_gb": max(peaks) / 1e9} if max(peaks) else line


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that this process has held: of tensors on a GPU, and resident on a CPU. 0 if unknown."""
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        return int(backend.max_memory_allocated(device)) if hasattr(backend, "max_memory_allocated") else 0
    if sys.platform == "linux":  # where getrusage would count the peak of the process that started this one
        found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text("utf-8", "replace"))
        return 1024 * int(found[1]) if found else 0
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 0


def _peak_flops(config: TrainConfig, device: torch.device) -> float:
    """Return a rank's operations a second: the config's, or what the maker states, or else those of a matmul."""
    if config.peak_tflops is not None:
        return config.peak_tflops * 1e12
    half = half_dtype(config)
    if device.type == "cuda" and half is not None:
        for part, tflops in _STATED_TFLOPS.items():
            if part in torch.cuda.get_device_name(device):
                return tflops * 1e12
    return _matmul_flops(device, half or torch.float32, torch.get_num_threads())


@functools.cache
@torch.no_grad()
def _matmul_flops(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    """Time a matmul that is large enough to keep the device busy, and return its best rate."""
    size = 768 if device.type == "cpu" else 4096
    x, best = torch.full((size, size), 1 / size, dtype=dtype, device=device), math.inf
    for _ in range(4):
        began = time.perf_counter()
        linear(x, x)[0, 0].item()  # reading a value waits for the device
        best = min(best, time.perf_counter() - began)
    return 2 * size**3 / best
