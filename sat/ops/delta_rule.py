"""The gated delta rule: linear attention whose memory is one matrix for each head, whatever the length.

At each position the state S [key size, value size] decays, and what it holds for the key is moved towards the value:

    S = exp(log_decay) * S
    S = S + beta * outer(key, value - key @ S)
    output = query @ S

`delta_rule_step` does that for one position. `chunked_delta_rule` gives the same results for many, with matmuls. The
rule is that of Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2024).
"""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.errors import InputError

__all__ = ["chunked_delta_rule", "delta_rule_step"]


def delta_rule_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    *,
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run the rule for one position, and return the output, which is like `value`, and the new state.

    The arguments are those of `chunked_delta_rule`, with a length of 1. With `in_place`, the new state may overwrite
    `state`, which is faster but allows no gradients.
    """
    _check_shapes(query, key, value, log_decay, beta, state)
    if value.size(1) != 1:
        raise InputError(f"delta_rule_step takes one position, but got {value.size(1)}. Use chunked_delta_rule.")
    like, count = value, len(value) * value.size(2)
    *inputs, state = _prepared(query, key, value, log_decay, beta, state)
    query, key, value, log_decay, beta = (x.reshape(count, 1, -1) for x in inputs)
    with _without_autocast(value):
        matrices, decay = state.flatten(0, 1), log_decay.exp()
        matrices = matrices.mul_(decay) if in_place else matrices * decay
        change = beta * torch.baddbmm(value, key, matrices, alpha=-1)
        matrices = matrices.addcmul_(key.mT, change) if in_place else matrices.addcmul(key.mT, change)
        return torch.bmm(query, matrices).view_as(like).to(like.dtype), matrices.view_as(state)


def chunked_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    chunk_size: int = 64,
) -> tuple[Tensor, Tensor]:
    """Run the rule over a sequence, and return the outputs, which are like `value`, and the last state.

    The positions of a chunk are computed together, so only the state passes through a loop. Time and memory are linear
    in the length. The sums and the state are in at least fp32.

    Args:
        query, key: [batch, length, key heads, key size]. No key should be longer than 1, or the state may diverge.
        value: [batch, length, heads, value size]. Head h reads key head h // (heads / key heads).
        log_decay: [batch, length, heads], at most 0. -inf empties the state, as at the start of a document.
        beta: [batch, length, heads], from 0 to 1. A position whose `beta` and `log_decay` are 0 leaves the state as it
            is, as padding must.
        state: [batch, heads, key size, value size], as an earlier call returned it. None stands for zeros.
    """
    _check_shapes(query, key, value, log_decay, beta, state)
    if chunk_size < 1 or value.size(1) < 1:
        raise InputError(
            f"The length and chunk_size must be at least 1, but they are {value.size(1)} and {chunk_size}."
        )
    run = _chunked_operator if torch.compiler.is_compiling() else _chunked
    output, last_state = run(_prepared(query, key, value, log_decay, beta, state), chunk_size)
    return output.to(value.dtype), last_state


def _chunked(inputs: list[Tensor], chunk_size: int) -> tuple[Tensor, Tensor]:
    """Do `chunked_delta_rule` on what `_prepared` returns."""
    *sequences, state = inputs
    batch, length, heads, _ = sequences[0].shape
    query, key, value, log_decay, beta = (_in_chunks(x, min(chunk_size, length)) for x in sequences)
    with _without_autocast(value):
        between, from_start = _decays(log_decay)
        # Each position's change to the state depends on the earlier changes in its chunk: a triangular system. Its
        # inverse can take the decay afterwards, since every chain of positions from j to i decays by between[i, j].
        identity = torch.eye(between.size(-1), dtype=between.dtype, device=between.device)
        overlaps = beta[..., None] * (key @ key.mT)
        inverse = torch.linalg.solve_triangular(overlaps, identity * beta[..., None], upper=False, unitriangular=True)
        writes, reads = inverse * between, (query @ key.mT) * between

        state, outputs = state.flatten(0, 1), []
        chunks = (query, key, value, writes, reads, from_start[..., None], between[..., -1, :, None])
        for q, k, v, write, read, since_start, until_end in zip(*(x.unbind() for x in chunks), strict=True):
            changes = write @ torch.addcmul(v, k @ state, -since_start)
            outputs.append(torch.baddbmm((q @ state) * since_start, read, changes))
            state = torch.baddbmm(state * since_start[:, -1:], k.mT, changes * until_end)
    output = torch.cat([x.unflatten(0, (batch, heads)).transpose(1, 2) for x in outputs], 1)
    return output[:, :length], state.unflatten(0, (batch, heads))


# To the compiler the chunked form is one operator. It would unroll the loop, and start again for each number of chunks.


@torch.library.custom_op("sat::chunked_delta_rule", mutates_args=())
def _chunked_operator(inputs: list[Tensor], chunk_size: int) -> tuple[Tensor, Tensor]:
    output, state = _chunked(inputs, chunk_size)
    return output.clone(memory_format=torch.contiguous_format), state.contiguous()


@torch.library.custom_op("sat::chunked_delta_rule_backward", mutates_args=())
def _gradients_operator(inputs: list[Tensor], chunk_size: int, grad_output: Tensor, grad_state: Tensor) -> list[Tensor]:
    """Run the forward pass again, and return the gradients of the `inputs`."""
    with _without_autocast(grad_output):
        backward = torch.func.vjp(partial(_chunked, chunk_size=chunk_size), inputs)[1]
        return [x.clone(memory_format=torch.contiguous_format) for x in backward((grad_output, grad_state))[0]]


def _save_inputs(ctx: Any, inputs: tuple[list[Tensor], int], output: object) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.chunk_size = inputs[1]


def _backward(ctx: Any, grad_output: Tensor, grad_state: Tensor) -> tuple[list[Tensor], None]:
    return _gradients_operator(list(ctx.saved_tensors), ctx.chunk_size, grad_output, grad_state), None


_chunked_operator.register_autograd(_backward, setup_context=_save_inputs)
_chunked_operator.register_fake(lambda inputs, _: tuple(x.new_empty(x.shape) for x in (inputs[2], inputs[5])))
_gradients_operator.register_fake(lambda inputs, *_: [x.new_empty(x.shape) for x in inputs])


def _decays(log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """Return the decay [..., i, j] from position j to position i of a chunk, and the decay [..., i] from its start.

    Each span is summed by itself. A difference of running sums would lose a weak decay that follows a strong one, and
    would turn -inf into NaN.
    """
    size = log_decay.size(-1)
    is_before = torch.ones(size, size, dtype=torch.bool, device=log_decay.device).tril(-1)
    spans = torch.where(is_before, log_decay[..., None], 0).cumsum(-2)
    return _flushed_exp(spans).tril(), _flushed_exp(log_decay.cumsum(-1))


def _flushed_exp(x: Tensor) -> Tensor:
    """Return exp(x), or 0 where that is far below the rounding error. Denormal numbers make a CPU's matmuls crawl."""
    floor = 1.5 * math.log(torch.finfo(x.dtype).eps)
    return x.clamp(min=floor).exp() * (x > floor)


def _in_chunks(x: Tensor, size: int) -> Tensor:
    """Turn [batch, length, heads, ...] into [chunks, batch * heads, size, ...]. Zeros fill the last chunk."""
    if x.size(1) % size:
        x = F.pad(x, (0, 0) * (x.dim() - 2) + (0, -x.size(1) % size))
    return x.unflatten(1, (-1, size)).transpose(2, 3).transpose(0, 1).contiguous().flatten(1, 2)


def _prepared(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
) -> list[Tensor]:
    """Return the arguments in at least fp32, with a query and a key for every head, and with a state."""
    dtype, group = torch.promote_types(value.dtype, torch.float32), value.size(-2) // key.size(-2)
    if group > 1:
        query, key = query.repeat_interleave(group, -2), key.repeat_interleave(group, -2)
    if state is None:
        state = value.new_zeros(len(value), value.size(-2), key.size(-1), value.size(-1), dtype=dtype)
    return [x if x.dtype is dtype else x.to(dtype) for x in (query, key, value, log_decay, beta, state)]


def _without_autocast(x: Tensor) -> AbstractContextManager[object]:
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return nullcontext()
    return torch.autocast(x.device.type, enabled=False)


def _check_shapes(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
) -> None:
    """Raise unless the shapes fit, since many wrong ones would broadcast."""
    fits = (
        value.dim() == 4
        and query.shape == key.shape
        and key.shape[:-2] == value.shape[:-2]
        and value.size(-2) % key.size(-2) == 0
        and log_decay.shape == beta.shape == value.shape[:-1]
        and (state is None or state.shape == (len(value), value.size(-2), key.size(-1), value.size(-1)))
    )
    if not fits:
        given = {"query": query, "key": key, "value": value, "log_decay": log_decay, "beta": beta, "state": state}
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in given.items() if x is not None)
        raise InputError(
            f"The delta rule got {shapes}. It needs query and key as [batch, length, key heads, key size], value as "
            "[batch, length, heads, value size], log_decay and beta as [batch, length, heads], and state as "
            "[batch, heads, key size, value size]. The key heads must divide the heads."
        )
