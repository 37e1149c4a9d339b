"""The state of an optimizer and a scheduler that a script's own loop hands to `save_checkpoint`."""

from pathlib import Path
from typing import Any

import torch

from sat.errors import ConfigError
from sat.files import atomic_write
from sat.mpu.groups import global_rank


def state_of(optimizer: Any, lr_scheduler: Any) -> dict[str, Any]:
    state = {}
    for name, holder in {"optimizer": optimizer, "lr_scheduler": lr_scheduler}.items():
        if holder is None:
            continue
        if not hasattr(holder, "state_dict"):
            raise ConfigError(f"The {name} has no state_dict(), so it cannot be saved. Pass None in its place.")
        state[name] = holder.state_dict()
    return state


def write_state(state: dict[str, Any], optimizer: Any, folder: Path, model_parallel_size: int) -> None:
    """Replicas of torch's own optimizers are equal, so only the first writes. Another kind may be sharded."""
    is_replicated = optimizer is None or type(optimizer) is getattr(torch.optim, type(optimizer).__name__, None)
    if not state or (is_replicated and global_rank() >= model_parallel_size):
        return
    with atomic_write(folder / f"optimizer_rank_{global_rank():02d}.pt") as file:
        torch.save(state, file)
