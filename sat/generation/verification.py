"""Comparing cached steps with one uncached pass, which gives the output of every step at the price of a prefill."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from sat.errors import listing
from sat.ops.precision import is_tf32_enabled
from sat.ops.quantized import rounds_inputs

_FP32_EPSILON = torch.finfo(torch.float32).eps
#: A logit this low rules its token out, and its exact value means nothing.
_BANNED = -1e4


@dataclass
class _Step:
    #: [batch, width]: what the model gave for the last position.
    output: Tensor
    #: [batch]: false for rows that had finished. None if all count.
    wanted: Tensor | None
    #: Each later selection of rows, as beam search makes.
    selections: list[Tensor] = field(default_factory=list)


class StepLog:
    """The outputs of consecutive cached steps that have not been verified yet."""

    def __init__(self, epsilon: float) -> None:
        self._epsilon = epsilon
        self._steps: list[_Step] = []
        #: The number of tokens at the latest step.
        self.length = 0

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, length: int, output: Tensor, wanted: Tensor | None) -> None:
        self._steps.append(_Step(output.clone(), wanted))  # a view would keep a whole pass's output alive
        self.length = length

    def reorder(self, rows: Tensor) -> None:
        if self._steps:
            self._steps[-1].selections.append(rows)

    def agrees_with(self, expected: Tensor, rows: Tensor) -> bool:
        """`expected` [rows, steps, width] is from an uncached pass over these `rows`, as they are numbered now."""
        if expected.shape[:2] != (len(rows), len(self._steps)):
            return False
        errors, counted = [], []
        for step, uncached in zip(reversed(self._steps), reversed(expected.unbind(1)), strict=True):
            for selection in reversed(step.selections):
                rows = selection[rows]
            errors.append(relative_errors(step.output[rows], uncached, self._epsilon))
            counted.append(torch.ones_like(rows, dtype=torch.bool) if step.wanted is None else step.wanted[rows])
        return are_rounding_errors(torch.cat(errors)[torch.cat(counted)], self._epsilon)


def epsilon_of(model: nn.Module, weight: Tensor) -> float:
    """The relative precision of the coarsest type that a model with this `weight` computes in."""
    types, device = [torch.float32, weight.dtype], weight.device.type
    if rounds_inputs(model):
        types.append(torch.bfloat16)
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        types.append(torch.get_autocast_dtype(device))
    if device != "cpu" and is_tf32_enabled():
        types.append(torch.float16)  # it has as many digits
    return max(torch.finfo(dtype).eps for dtype in types if dtype.is_floating_point)


def relative_errors(output: Tensor, expected: Tensor, epsilon: float) -> Tensor:
    """For hidden states or logits [batch, width]: how far apart each pair of rows is, relative to its size."""
    if output.shape != expected.shape:
        return torch.full((len(expected),), torch.inf, device=expected.device)
    output, expected = output.float(), expected.float()
    is_banned = (output <= _BANNED) & (expected <= _BANNED)
    error, expected = (output - expected).masked_fill(is_banned, 0), expected.masked_fill(expected <= _BANNED, 0)
    if epsilon <= _FP32_EPSILON:
        return error.abs().amax(-1) / expected.abs().amax(-1).clamp(min=1e-30)
    # In half precision a few huge entries would hide the rest, so this goes by the mean. GPT-2's logits sit near -100,
    # which says nothing of how far apart they are, but coarsens their rounding.
    offset = expected.mean(-1, keepdim=True)
    size = (expected - offset).abs().mean(-1) + 0.1 * offset[:, 0].abs()
    return (error - error.mean(-1, keepdim=True)).abs().mean(-1) / size.clamp(min=1e-30)


def are_rounding_errors(errors: Tensor, epsilon: float) -> bool:
    """Whether rounding explains these `relative_errors`.

    On GPT-2, a step and a whole pass differ by up to 2e-6 in fp32. In half precision they differ by 1.3 epsilon on
    average, and by several times that at single steps. The limits leave room for deeper models.
    """
    if epsilon <= _FP32_EPSILON:
        return bool((errors <= 1e-4).all())
    mean_limit, step_limit = 5 * epsilon, 32 * epsilon
    return bool((errors <= step_limit).all() & (errors.sum() <= mean_limit * len(errors) + step_limit))


def fault_of(error: Exception) -> str:
    """How a fast pass failed, in words. An error that no slower pass would avoid is raised again."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError | Warning):
        raise error
    first_line = str(error).strip().partition("\n")[0]
    return f"fails ({type(error).__name__}: {first_line})"


def cache_advice(fault: str, undeclared: Sequence[str]) -> str:
    return (
        f"A cached step {fault} under {listing(undeclared)}. A step shows a hook only the new positions. To be cached, "
        "read earlier ones with sat.last_positions or sat.layer_state, and number them by position_ids, not by a "
        "tensor's shape. Mark an attention_fn wrapper that works on new positions with @pre_cache; any other must "
        "allow for fewer queries than keys, obey the mask, and edit no key or value in place. If the hooks are right "
        "with the cache as they are, set cacheable = True."
    )


def steps_to_next_check(steps_made: int, length: int) -> int:
    """How many more tokens a stream holds back before it verifies them.

    The count doubles, so that all checks together cost a few prefills. It starts higher after a long prompt, whose
    check takes as long as many steps.
    """
    return max(steps_made, length // 8, 1) if steps_made else 1
