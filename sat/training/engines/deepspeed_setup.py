"""Importing and configuring DeepSpeed so that it needs no compiler and decides nothing silently."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from sat.errors import ConfigError, MixinError, listing
from sat.model.base_model import BaseModel
from sat.mpu.sharded import settling_weights
from sat.training.config import TrainConfig
from sat.training.engines import deepspeed_json, unrounded
from sat.training.layout import Layout

# DeepSpeed's own size for the buffer of gradients, which it allocates however little trains.
_BUCKET = 500_000_000


def import_deepspeed(config: TrainConfig, device: torch.device) -> Any:
    """This raises for what DeepSpeed cannot do here, so call it before any work."""
    if device.type == "cpu" and "deepspeed" not in sys.modules:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    try:
        import deepspeed
    except ImportError:
        raise ConfigError(
            "zero_stage needs DeepSpeed: pip install 'deepspeed>=0.20.3,<0.21'. Or set it to 0."
        ) from None
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile for minutes, or fail to
    deepspeed.utils.logger.setLevel(max(deepspeed.utils.logger.level, logging.WARNING))
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed|deepspeed")
    accelerator = deepspeed.get_accelerator()
    if accelerator.device_name() != device.type:
        raise ConfigError(
            f"DeepSpeed runs on {accelerator.device_name()} here, but device is {device.type}. Set DS_ACCELERATOR."
        )
    # DeepSpeed takes its device from this variable, which only a launcher sets.
    local_rank = int(os.environ.setdefault("LOCAL_RANK", str(device.index or 0)))
    if device.index not in (None, local_rank):
        raise ConfigError(f"DeepSpeed runs on the device of LOCAL_RANK {local_rank}, not {device}. Leave device out.")
    if config.fp16 and not accelerator.is_fp16_supported():
        raise ConfigError(f"DeepSpeed has no fp16 on this {device.type}. Use bf16, or zero_stage 0.")
    return deepspeed


def engine_config(config: TrainConfig, layout: Layout, trained: int = _BUCKET) -> dict[str, Any]:
    """The trainer accumulates, schedules the rate and moves the loss scale. `trained` counts this rank's weights."""
    ours: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": config.batch_size,
        "train_batch_size": config.batch_size * layout.data.size,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.clip_grad,  # left out, it would be 1
        "steps_per_print": 1 << 60,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization.stage": config.zero_stage,
        "bf16.enabled": config.bf16,
        "bf16.check_grad_overflow": True,
        "fp16.enabled": config.fp16,
        "fp16.loss_scale": 1.0,
    }
    if config.zero_stage != 2:  # without managed accumulation it overlaps only there
        ours["zero_optimization.overlap_comm"] = False
    if config.offload_optimizer:
        ours["zero_optimization.offload_optimizer.device"] = "cpu"
    content = deepspeed_json.merged(config.deepspeed_config, ours)
    content["zero_optimization"].setdefault("reduce_bucket_size", min(_BUCKET, 2 * trained))
    return content


def groups_for(layout: Layout) -> Any:
    """DeepSpeed's `mpu`. It sums gradient norms over the "model" group, so that spans the stages too."""
    groups = {"data": layout.data, "model": layout.replica, "tensor_model": layout.tensor}
    fields = {"group": "handle", "rank": "rank", "world_size": "size"}
    pairs = ((name, group, theirs, ours) for name, group in groups.items() for theirs, ours in fields.items())
    return SimpleNamespace(
        **{f"get_{name}_parallel_{theirs}": partial(getattr, group, ours) for name, group, theirs, ours in pairs}
    )


class ZeroInit:
    """`zero.Init`, on each parallel linear layer's weight once that has its values. They are the bulk of a model.

    DeepSpeed's own context divides a module as soon as it is made, and so loses what its parent then sets.
    """

    def __init__(self, config: TrainConfig, layout: Layout) -> None:
        self._deepspeed, self._config, self._layout = import_deepspeed(config, layout.device), config, layout
        self._versions: dict[int, int] = {}
        self._divider: Any = None

    @contextmanager
    def building(self) -> Iterator[None]:
        try:
            with settling_weights(self._divide):
                yield
        except RuntimeError as error:
            error.add_note(
                "With zero_init, the layers' weights are divided at once, and code that reads them finds them empty."
            )
            raise

    def check(self, model: BaseModel) -> None:
        if lost := [
            name for name, p in model.named_parameters() if self._versions.get(id(p), p._version) != p._version
        ]:
            raise MixinError(
                f"{listing(lost, 3)} were set after zero_init had divided them, which is lost. Turn zero_init off."
            )
        for parameter in model.parameters():
            if not hasattr(parameter, "ds_id"):
                self._divide(parameter)
            parameter.data = parameter.data.to(parameter.ds_tensor.dtype)  # type: ignore[attr-defined]

    def _divide(self, weight: nn.Parameter) -> None:
        config = self._config
        dtype = torch.bfloat16 if config.bf16 else torch.float16 if config.fp16 else torch.float32
        unrounded.keep(weight, weight.data, dtype, self._layout.data)
        weight.data = weight.data.to(dtype)
        if self._divider is None:
            self._divider = self._deepspeed.zero.Init(
                module=nn.Module(),
                data_parallel_group=self._layout.data.handle,
                config_dict_or_path=engine_config(config, self._layout),
                dtype=weight.dtype,
                mpu=groups_for(self._layout),
            )
        weight.data = weight.data.to(self._layout.device)
        self._divider._zero_init_param(weight)
        self._versions[id(weight)] = weight._version
