"""Builds an optimizer that the user chose, one of torch's or their own, and checks that it can run in the layout."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from sat.errors import ConfigError, did_you_mean, listing
from sat.training.config import TORCH_OPTIMIZERS, OptimizerFactory, TrainConfig

Groups = list[dict[str, Any]]

#: The shape of a matrix in the trial. Some optimizers treat only matrices with 128 rows and columns or more as such.
_TRIAL_SHAPE = (136, 130)


def find_factory(config: TrainConfig) -> Callable[..., Optimizer]:
    """Return the class or function that builds the config's optimizer. A name is looked up in `torch.optim` alone."""
    if isinstance(config.optimizer, OptimizerFactory):
        return config.optimizer.build
    known = {
        TORCH_OPTIMIZERS + name: value
        for name, value in vars(torch.optim).items()
        if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
    }
    if config.optimizer not in known:
        raise ConfigError(f"torch has no optimizer {config.optimizer}.{did_you_mean(config.optimizer, known)}")
    return known[config.optimizer]


def build(groups: Groups, config: TrainConfig) -> Optimizer:
    """Return the config's optimizer over parameter groups that each have a `weight_decay` and an `lr_scale`."""
    factory, arguments = find_factory(config), dict(config.optimizer_args or {})
    wanted = [parameter for group in groups for parameter in group["params"]]
    parameters = inspect.signature(factory).parameters
    if "lr" in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments["lr"] = config.lr
    try:
        optimizer = factory(groups, **arguments)
    except (TypeError, ValueError) as error:
        unknown = [key for key in arguments if key not in parameters]
        hint = did_you_mean(unknown[0], parameters) if unknown else ""
        raise ConfigError(f"The optimizer {config.optimizer} cannot be built: {error}.{hint}") from error
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"{config.optimizer} must return a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if held != {id(parameter) for parameter in wanted}:
        raise ConfigError(
            f"{config.optimizer} must optimize exactly the parameter groups that it is given. "
            "To leave parameters out, use freeze or train_only."
        )
    _check_usage(optimizer, config)
    for group in optimizer.param_groups:  # a group with a learning rate of its own keeps its ratio to the schedule's
        if "lr" not in group:
            raise ConfigError(f"{config.optimizer} has no lr in its parameter groups, so it cannot follow a schedule.")
        own_ratio = float(group["lr"]) / config.lr if config.lr and group["lr"] != optimizer.defaults.get("lr") else 1
        group["lr_scale"] = group.get("lr_scale", 1.0) * own_ratio
    return optimizer


def _check_usage(optimizer: Optimizer, config: TrainConfig) -> None:
    """Raise if the optimizer cannot take a plain step, or if it sets a value that the config would hide."""
    name, defaults = type(optimizer).__name__, optimizer.defaults
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if isinstance(optimizer, torch.optim.SparseAdam) or (closure is not None and closure.default is closure.empty):
        raise ConfigError(f"{name} needs a closure or sparse gradients, and the trainer has neither. Choose another.")
    constructor = inspect.signature(type(optimizer)).parameters
    for key in ("lr", "weight_decay"):
        value = getattr(config, key)
        if key in constructor and defaults.get(key, value) not in (value, constructor[key].default):
            raise ConfigError(
                f"{config.optimizer} builds {name} with {key}={defaults[key]}, but the config's {key} of {value} is "
                f"what the run uses. Set {key} in the config, and not in the optimizer."
            )
    if "weight_decay" not in defaults and config.weight_decay not in (0, TrainConfig.weight_decay):
        raise ConfigError(f"{name} has no weight decay. Leave weight_decay out.")


def has_own_state_dict(optimizer: Optimizer) -> bool:
    return type(optimizer).state_dict is not Optimizer.state_dict


def check_layout(groups: Groups, config: TrainConfig, tensor_size: int) -> None:
    """Raise unless the optimizer gives the same result when the layout hands it only pieces of the model.

    ZeRO, FSDP and tensor parallelism cut the tensors, so they need an optimizer that updates each element on its own.
    A pipeline needs one that updates each tensor on its own. A few steps on small tensors, whole and cut, test that.
    """
    layouts = {"ZeRO": config.zero_stage > 0, "tensor parallelism": tensor_size > 1, "a pipeline": config.stages > 1}
    layouts["FSDP"] = config.fsdp
    in_use = [name for name, is_used in layouts.items() if is_used]
    if not in_use:
        return
    examples: dict[str, int] = {}  # one parameter of each kind, with its number of dimensions
    for group in groups:
        for name, parameter in zip(group["param_names"], group["params"], strict=True):
            examples[re.sub(r"\d+", "0", name)] = len(getattr(parameter, "ds_shape", parameter.shape))
    if not examples:
        return
    generator = torch.Generator().manual_seed(0)
    # For each parameter: its starting values, and its gradient in each of three steps. The rows differ in scale.
    tensors = {}
    for name, dimensions in examples.items():
        values = torch.randn(4, *_TRIAL_SHAPE, generator=generator) * torch.linspace(0.1, 2, _TRIAL_SHAPE[0])[:, None]
        tensors[name] = values if dimensions > 1 else values[:, :, 0]

    whole = _trial(tensors, config, as_zero=False)
    cuts_tensors = layouts["ZeRO"] or layouts["FSDP"] or layouts["tensor parallelism"]
    as_zero = layouts["ZeRO"] or layouts["FSDP"]
    for name, values in tensors.items():
        pieces = values.flatten(1).chunk(2, 1) if cuts_tensors else [values]
        try:
            moves = [_trial({name: piece}, config, as_zero)[name].flatten() for piece in pieces]
            is_same = torch.allclose(torch.cat(moves), whole[name].flatten(), rtol=1e-3, atol=1e-6)
        except Exception:  # it has just worked on whole tensors, so it is their pieces that it cannot take
            is_same = False
        if not is_same:
            unit = "element" if cuts_tensors else "tensor"
            raise ConfigError(
                f"The optimizer {config.optimizer} cannot run with {listing(in_use)}, where a rank has only part of "
                f"the model. That needs one which updates each {unit} on its own, as SGD and Adam do, and keeps "
                "its state in `optimizer.state`. Use plain data parallelism, or another optimizer."
            )


def _trial(tensors: Mapping[str, torch.Tensor], config: TrainConfig, as_zero: bool) -> dict[str, torch.Tensor]:
    """Optimize new parameters from `tensors` [1 + steps, ...], a start and then gradients. Returns how each moved."""
    parameters = {name: torch.nn.Parameter(values[0].clone()) for name, values in tensors.items()}
    group = {"params": list(parameters.values()), "param_names": list(parameters), "weight_decay": 0.1}
    optimizer = build([group], config)
    for group in optimizer.param_groups:
        group["lr"] = 0.1
    for step in range(1, 4):
        for name, parameter in parameters.items():
            parameter.grad = tensors[name][step].clone()
        optimizer.step()
        if as_zero:  # ZeRO calls `step` once for each group, with the other groups emptied
            held = [group["params"] for group in optimizer.param_groups]
            for group in optimizer.param_groups:
                group["params"] = []
            optimizer.step()
            for group, params in zip(optimizer.param_groups, held, strict=True):
                group["params"] = params

    is_flat = all(not isinstance(v, list | tuple | dict) for state in optimizer.state.values() for v in state.values())
    if has_own_state_dict(optimizer) or (as_zero and not is_flat):
        raise ConfigError(
            f"The optimizer {config.optimizer} has a state_dict of its own, which cannot be joined from the ranks' "
            "parts of the model. Use plain data parallelism, or another optimizer."
        )
    return {name: parameter.detach() - tensors[name][0] for name, parameter in parameters.items()}
