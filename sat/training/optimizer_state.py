"""Turns the state of a user's optimizer into tensors and JSON for a checkpoint, and back.

As for the built-in optimizers, the state is stored by parameter name, so a run can resume in another layout. But its
form is not known in advance. So trainer.json has a description of it, in which each tensor stands as its name.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from sat.errors import CheckpointError, ConfigError
from sat.training.custom_optimizer import has_own_state_dict
from sat.training.engines.base import Engine

#: The keys of a parameter group that the trainer sets.
_TRAINERS_KEYS = ("params", "param_names", "lr", "lr_scale", "weight_decay")


@dataclass
class OptimizerState:
    """This rank's part of an optimizer's state."""

    #: For each parameter's name, the description of its "state" and of what has changed in its "group".
    parameters: dict[str, Any] = field(default_factory=dict)
    #: In place of that, the description of the whole `state_dict`, if the optimizer writes its own.
    whole: Any = None
    #: The tensors by the parameter's name and a key. None stands for one that must be read with `Engine.read`.
    tensors: dict[tuple[str, str], torch.Tensor | None] = field(default_factory=dict)

    def describe(self, value: Any, name: str, key: str, holder: torch.Tensor | None = None) -> Any:
        """Return `value` as JSON, and collect its tensors. Those in the shape of `holder` go with its elements."""
        if isinstance(value, torch.Tensor):
            self.tensors[name, key] = value.detach()
            is_elementwise = holder is not None and value.shape == holder.shape and key != "step"
            dtype = str(value.dtype).removeprefix("torch.")
            return {"tensor": key, "dtype": dtype, "on_cpu": value.is_cpu, "elementwise": is_elementwise}
        if isinstance(value, list | tuple):
            items = [self.describe(item, name, f"{key}/{number}", holder) for number, item in enumerate(value)]
            return {"tuple" if isinstance(value, tuple) else "list": items}
        if isinstance(value, Mapping) and all(isinstance(inner, str | int) for inner in value):
            prefix = f"{key}/" if key else ""
            return {"dict": [[k, self.describe(item, name, f"{prefix}{k}", holder)] for k, item in value.items()]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise ConfigError(
            f"The optimizer keeps a {type(value).__name__} as its state {key!r}, which a checkpoint cannot hold. "
            "Keep only tensors, numbers and text, or lists and dicts of them."
        )


def class_name(engine: Engine) -> str:
    return type(engine.optimizer).__qualname__


def collect(engine: Engine) -> OptimizerState:
    """Return the state of the parameters that this rank saves. It copies no tensor, and needs no other rank."""
    found, optimizer = OptimizerState(), engine.optimizer
    if has_own_state_dict(optimizer):
        found.whole = found.describe(optimizer.state_dict(), "", "")
        return found
    engine.link_optimizer_state()
    for name in filter(engine.owns, engine.trained):
        holder = engine.state_holders(name)[0]
        state = found.describe(optimizer.state.get(holder, {}), name, "", holder)
        if holder is not engine.trained[name]:
            for key in elementwise_keys(state):
                found.tensors[name, key] = None
        changed = {
            key: value
            for key, value in engine.optimizer_groups[name].items()
            if key not in _TRAINERS_KEYS and (key not in optimizer.defaults or value is not optimizer.defaults[key])
        }
        found.parameters[name] = {"state": state, "group": found.describe(changed, name, "(group)")}
    return found


def elementwise_keys(description: Any) -> list[str]:
    """Return the keys of the described tensors that have a value for each element of their parameter."""
    keys: list[str] = []
    _rebuilt(description, lambda tensor: keys.append(tensor["tensor"]) if tensor["elementwise"] else None)
    return keys


def _rebuilt(description: Any, make_tensor: Callable[[dict[str, Any]], Any]) -> Any:
    """Undo `OptimizerState.describe`, with `make_tensor(description)` in the place of each tensor."""
    if not isinstance(description, dict):
        return description
    if "tensor" in description:
        return make_tensor(description)
    if "dict" in description:
        return {key: _rebuilt(item, make_tensor) for key, item in description["dict"]}
    if "tuple" in description:
        return tuple(_rebuilt(item, make_tensor) for item in description["tuple"])
    return [_rebuilt(item, make_tensor) for item in description["list"]]


def restore(engine: Engine, stored: Mapping[str, Any], read: Callable[[str, str, bool], torch.Tensor]) -> None:
    """Give the engine's optimizer the state that `stored` describes.

    `read(name, key, is_elementwise)` returns a stored tensor, and of an elementwise one this rank's shard.
    """
    optimizer = engine.optimizer
    if stored["class"] != class_name(engine):
        raise CheckpointError(
            f"The run began with the optimizer {stored['class']}, and cannot resume with {class_name(engine)}. "
            "Set save to another folder."
        )

    def tensor_maker(name: str, holder: torch.Tensor | None = None) -> Callable[[dict[str, Any]], torch.Tensor]:
        def make(tensor: dict[str, Any]) -> torch.Tensor:
            dtype, is_elementwise = getattr(torch, tensor["dtype"]), tensor["elementwise"]
            if is_elementwise and holder is not None and holder is not engine.trained[name]:
                return torch.zeros_like(holder, dtype=dtype)  # several parameters share it, and each fills its part
            device = engine.layout.device if holder is None else holder.device
            is_on_cpu = tensor["on_cpu"] and not is_elementwise
            return read(name, tensor["tensor"], is_elementwise).to("cpu" if is_on_cpu else device, dtype, copy=True)

        return make

    if stored["whole"] is not None:
        optimizer.load_state_dict(_rebuilt(stored["whole"], tensor_maker("")))
        return
    filled = set()
    for name in engine.trained:
        described = stored["parameters"][name]
        engine.optimizer_groups[name].update(_rebuilt(described["group"], tensor_maker(name)))
        for holder in engine.state_holders(name):
            if described["state"]["dict"] and holder not in filled:
                filled.add(holder)
                optimizer.state[holder] = _rebuilt(described["state"], tensor_maker(name, holder))
    engine.link_optimizer_state()
    for name, parameter in engine.trained.items():
        if engine.state_holders(name)[0] is not parameter:
            for key in elementwise_keys(stored["parameters"][name]["state"]):
                engine.write(name, key, read(name, key, True))
