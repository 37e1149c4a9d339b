"""Imports DeepSpeed, and gives it a run's settings and process groups in the forms that it takes."""

import logging
import os
import sys
import warnings
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from sat.errors import ConfigError
from sat.training.config import TrainConfig
from sat.training.engines import deepspeed_json
from sat.training.layout import Layout
from sat.training.optim import half_dtype

#: DeepSpeed's default size for its buffer of gradients, which it allocates however few parameters train.
_DEFAULT_BUCKET_SIZE = 500_000_000


def import_deepspeed(config: TrainConfig, device: torch.device) -> Any:
    """Import DeepSpeed so that it compiles nothing and stays quiet. Raises if it cannot run `config` on `device`."""
    if device.type == "cpu" and "deepspeed" not in sys.modules:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    try:
        import deepspeed
    except ImportError:
        raise ConfigError(
            "zero_stage needs DeepSpeed: pip install 'deepspeed>=0.20.3,<0.21'. Or set it to 0."
        ) from None
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # building this op takes minutes, and may fail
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


def deepspeed_config(config: TrainConfig, layout: Layout, num_trained: int = _DEFAULT_BUCKET_SIZE) -> dict[str, Any]:
    """Return the JSON for DeepSpeed: the user's own, under the keys that the trainer decides.

    `num_trained` is the number of values that train on this rank, which bounds the buffer of gradients.
    """
    own = config.deepspeed_config or {}
    overlaps = config.zero_stage > 1 and bool(deepspeed_json.value_of(own, "zero_optimization.overlap_comm"))
    decided: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": config.batch_size,
        "train_batch_size": config.batch_size * layout.copies.size,
        "gradient_accumulation_steps": 1,
        # Stage 3 overlaps only if DeepSpeed manages the accumulation, and so is told which backward pass is the last.
        "managed_gradient_accumulation": overlaps and config.zero_stage == 3,
        "zero_optimization.overlap_comm": overlaps,
        "data_types.grad_accum_dtype": "fp32" if config.zero_stage > 1 and sums_in_fp32(config) else None,
        "gradient_clipping": config.clip_grad,  # always set it: DeepSpeed's default is 1
        "steps_per_print": 1 << 60,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization.stage": config.zero_stage,
        "bf16.enabled": config.bf16,
        "bf16.check_grad_overflow": True,
        "fp16.enabled": config.fp16,
        "fp16.loss_scale": 1.0,
    }
    if config.offload_optimizer:
        decided["zero_optimization.offload_optimizer.device"] = "cpu"
    content = deepspeed_json.with_overrides(own, decided)
    content["zero_optimization"].setdefault("reduce_bucket_size", min(_DEFAULT_BUCKET_SIZE, 2 * num_trained))
    return content


def sums_in_fp32(config: TrainConfig) -> bool:
    """Return whether half-precision gradients add up in fp32, as they do unless the user's JSON says otherwise."""
    asked = deepspeed_json.value_of(config.deepspeed_config or {}, "data_types.grad_accum_dtype")
    return half_dtype(config) is not None and asked in (None, "fp32")


def deepspeed_mpu(layout: Layout) -> SimpleNamespace:
    """Return the object with `get_data_parallel_group()` and so on, from which DeepSpeed takes its process groups.

    It sums gradient norms over the "model" group, so that group must span the pipeline's stages too.
    """
    getters = {}
    for name, group in {"data": layout.copies, "model": layout.parts, "tensor_model": layout.tensor}.items():
        getters[f"get_{name}_parallel_group"] = partial(getattr, group, "handle")
        getters[f"get_{name}_parallel_rank"] = partial(getattr, group, "rank")
        getters[f"get_{name}_parallel_world_size"] = partial(getattr, group, "size")
    return SimpleNamespace(**getters)
