"""Adds up the micro-batches' gradients of half-precision parameters in fp32.

Autograd adds them in the parameter's dtype. bf16 has 8 bits of precision, so in a long sum most of each term is lost.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def summing_in_fp32(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """Sum the gradients of the backward passes inside this block in fp32. At its end, round each sum into `grad`."""
    sums: dict[torch.Tensor, torch.Tensor] = {}

    def collect(parameter: torch.Tensor) -> None:
        grad, parameter.grad = parameter.grad, None
        if grad is not None:
            sums[parameter] = sums[parameter].add_(grad) if parameter in sums else grad.float()

    with ExitStack() as hooks:
        for parameter in parameters:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(collect))
        yield
    while sums:  # one by one, so that both forms of all the gradients are never held together
        parameter, total = sums.popitem()
        parameter.grad = total.to(parameter.dtype)
