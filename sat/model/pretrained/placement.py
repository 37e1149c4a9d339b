"""The type and device that a caller asks for."""

from typing import Any

import torch

from sat.errors import ConfigError
from sat.mpu.groups import current_accelerator

_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
    **dict.fromkeys(("float64", "fp64"), torch.float64),
}


def as_dtype(dtype: torch.dtype | str) -> torch.dtype:
    found = _DTYPES.get(str(dtype).lower().removeprefix("torch."))
    if found is None:
        raise ConfigError(f"dtype is {dtype!r}. Use float32, bfloat16, float16 or float64.")
    return found


def as_device(device: torch.device | str | int) -> torch.device:
    """A number is that accelerator, as in a launcher's local rank; it is the CPU on a machine with none."""
    present = current_accelerator()
    if isinstance(device, int):
        return present if present.type == "cpu" or device < 0 else torch.device(present.type, device)
    try:
        wanted = present if device == "auto" else torch.device(device)
    except RuntimeError:
        raise ConfigError(f"device is {device!r}. Use 'cpu', 'auto', or an accelerator such as 'cuda:0'.") from None
    if wanted.type not in ("cpu", "meta", present.type):
        raise ConfigError(f"device is {device!r}, but torch finds no {wanted.type} device here. Use {present.type!r}.")
    return wanted


def dtype_from_args(args: Any) -> torch.dtype | None:
    fp16, bf16 = getattr(args, "fp16", False), getattr(args, "bf16", False)
    if fp16 and bf16:
        raise ConfigError("Both fp16 and bf16 are set. Choose one.")
    return torch.float16 if fp16 else torch.bfloat16 if bf16 else None


def device_from_args(args: Any) -> torch.device | None:
    device = getattr(args, "device", None)
    return None if device is None else as_device(device)
