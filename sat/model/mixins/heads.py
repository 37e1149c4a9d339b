"""Heads on a model's final hidden states: a value for each token, a score or reward for each sequence, and an MLP."""

import inspect
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from sat.errors import ConfigError, MixinError
from sat.hooks import hook, tokenwise
from sat.model.edits import Editor
from sat.model.mixin import BaseMixin
from sat.model.mixins.targets import innermost
from sat.model.recording.arguments import named_arguments
from sat.ops.precision import at_least_fp32


class _Head(BaseMixin):
    """The base class of the head mixins. Adding one checks that its `hidden_size` matches the model's."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size

    def attach(self, edit: Editor) -> None:
        if self.hidden_size != edit.model.config.hidden_size:
            raise MixinError(
                f"{type(self).__name__} has hidden_size {self.hidden_size}, "
                f"but the model's is {edit.model.config.hidden_size}."
            )


class ValueHeadMixin(_Head):
    """Predicts a value [batch, length] for each position, as PPO's critic does. By default it starts at zero.

    The result is in `out.heads`, under the mixin's name.
    """

    cacheable = supports_packing = supports_parallelism = ignores_weights = True

    def __init__(self, hidden_size: int, init_std: float = 0.0) -> None:
        super().__init__(hidden_size)
        self.linear = new_linear(hidden_size, 1, std=init_std)

    @hook
    def head_forward(self, hidden_states: torch.Tensor, **kw_args: Any) -> torch.Tensor:
        return apply_in_own_type(self.linear, hidden_states).squeeze(-1)


class ScoreHeadMixin(_Head):
    """Scores each sequence from the hidden state of its last or first real token, as a sequence classifier does.

    The result is in `out.heads`, under the mixin's name: [batch], or [batch, num_labels] for several labels. The
    attention mask says which tokens are real, so an end token that doubles as padding does no harm. `label_names` names
    the classes in order, and is enough to give their number.
    """

    cacheable = supports_packing = supports_parallelism = ignores_weights = True

    def __init__(
        self,
        hidden_size: int,
        num_labels: int = 1,
        pooling: str = "last",
        bias: bool = True,
        *,
        label_names: Sequence[str] | None = None,
    ) -> None:
        super().__init__(hidden_size)
        if isinstance(label_names, str):
            raise ConfigError(f"label_names is {label_names!r}. Give a list, with a name for each class.")
        self.label_names = None if label_names is None else tuple(map(str, label_names))
        if self.label_names is not None:
            if num_labels not in (1, len(self.label_names)):
                raise ConfigError(f"There are {len(self.label_names)} label_names, but num_labels is {num_labels}.")
            num_labels = len(self.label_names)
        if pooling not in ("last", "first") or num_labels < 1:
            raise ConfigError(
                f"pooling must be 'last' or 'first', and num_labels 1 or more, not {pooling!r} and {num_labels!r}."
            )
        self.pooling = pooling
        self.linear = new_linear(hidden_size, num_labels, std=(hidden_size + 1) ** -0.5, bias=bias)

    def set_argument(self, name: str, value: Any) -> None:
        """Set an attribute and record it as a constructor argument, so that a checkpoint rebuilds the head with it."""
        setattr(self, name, value)
        if name in inspect.signature(type(self).__init__).parameters:
            args, kwargs = named_arguments(type(self), *self.constructor_call)
            self.constructor_call = (tuple(args), kwargs | {name: value})

    @hook
    def head_forward(
        self, hidden_states: torch.Tensor, real_tokens: torch.Tensor | None = None, **kw_args: Any
    ) -> torch.Tensor:
        """Map `hidden_states` [batch, length, hidden] to scores. `real_tokens` [batch, length] is False at padding."""
        batch, length = hidden_states.shape[:2]
        if real_tokens is None:
            pooled = hidden_states[:, -1 if self.pooling == "last" else 0]
        else:
            order = torch.arange(1, length + 1, device=hidden_states.device)
            if self.pooling == "first":
                order = order.flip(0)
            position = (real_tokens * order).argmax(-1)
            pooled = hidden_states[torch.arange(batch, device=position.device), position]
        return apply_in_own_type(self.linear, pooled).squeeze(-1)


class RewardHeadMixin(ScoreHeadMixin):
    """Gives each sequence a reward [batch] in fp32: its score times `gain`, plus `offset`.

    Those two are buffers that set the reward's scale, and do not train. `response_prefix` is the text that training put
    before each response that started without white space, which scoring must put there too.
    """

    cacheable = supports_packing = supports_parallelism = ignores_weights = True
    gain: torch.Tensor
    offset: torch.Tensor

    def __init__(self, hidden_size: int, pooling: str = "last", *, response_prefix: str = "") -> None:
        super().__init__(hidden_size, 1, pooling, bias=False)
        self.response_prefix = response_prefix
        self.register_buffer("gain", torch.ones(()))
        self.register_buffer("offset", torch.zeros(()))

    @hook
    def head_forward(
        self, hidden_states: torch.Tensor, real_tokens: torch.Tensor | None = None, **kw_args: Any
    ) -> torch.Tensor:
        return at_least_fp32(super().head_forward(hidden_states, real_tokens)) * self.gain + self.offset


class MLPHeadMixin(_Head):
    """Replaces the language head by an MLP on every position, which gives [batch, length, output_sizes[-1]].

    There is a linear layer for each of `output_sizes`, with the activation between them but not after the last.
    """

    cacheable = supports_packing = supports_parallelism = ignores_weights = True

    def __init__(
        self,
        hidden_size: int,
        *output_sizes: int,
        bias: bool = True,
        activation_func: Callable[[torch.Tensor], torch.Tensor] = F.relu,
        init_mean: float = 0,
        init_std: float = 0.005,
    ) -> None:
        super().__init__(hidden_size)
        if not output_sizes:
            raise ConfigError("MLPHeadMixin needs at least one output size: MLPHeadMixin(hidden_size, classes).")
        self.activation_func = activation_func
        sizes = pairwise((hidden_size, *output_sizes))
        self.layers = nn.ModuleList(new_linear(*pair, std=init_std, mean=init_mean, bias=bias) for pair in sizes)

    @tokenwise
    def final_forward(self, logits: torch.Tensor, **kw_args: Any) -> torch.Tensor:
        for i, layer in enumerate(self.layers):
            logits = apply_in_own_type(layer, self.activation_func(logits) if i else logits)
        return logits


def apply_in_own_type(layer: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """Cast `x` to the dtype of the layer's weight, and apply the layer. A head may be fp32 on a bf16 backbone."""
    return layer(x.to(innermost(layer).weight.dtype))


def new_linear(inputs: int, outputs: int, std: float, mean: float = 0, bias: bool = True) -> nn.Linear:
    """Create an `nn.Linear` with normally distributed weights and a zero bias."""
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(layer.weight, mean, std)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
