"""Activation functions, registered by name so that a checkpoint can refer to one without holding code."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from sat.ops.registry import NameRegistry

__all__ = ["gelu_tanh", "register_activation"]

Activation = Callable[[torch.Tensor], torch.Tensor]


def gelu_tanh(x: torch.Tensor) -> torch.Tensor:
    """GELU in its tanh approximation, as GPT-2 uses it."""
    return F.gelu(x, approximate="tanh")


def quick_gelu(x: torch.Tensor) -> torch.Tensor:
    """GELU in its sigmoid approximation, as CLIP uses it."""
    return x * torch.sigmoid(1.702 * x)


ACTIVATIONS = NameRegistry[Activation](
    "activation",
    {
        "gelu_tanh": gelu_tanh,
        "gelu": F.gelu,
        "quick_gelu": quick_gelu,
        "relu": F.relu,
        "silu": F.silu,
        "tanh": torch.tanh,
        "sigmoid": torch.sigmoid,
    },
)


def is_worth_recomputing(function: Callable[..., torch.Tensor]) -> bool:
    """Whether recomputing this activation, or a gate's product, in the backward pass is safe and saves memory.

    That holds for those that are known to be pure, and for which autograd saves the input and not the result.
    """
    return function in (gelu_tanh, F.gelu, F.silu, quick_gelu, torch.mul)


def register_activation(name: str, function: Activation) -> None:
    """Make `function` available as `hidden_act`, and as a constructor argument that checkpoints can record."""
    ACTIVATIONS.register(name, function)


def get_activation(name: str) -> Activation:
    """Return the activation that is registered as `name`."""
    return ACTIVATIONS.find(name)
