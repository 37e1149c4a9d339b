"""A short causal convolution over positions, with one filter for each channel, that can go on where a pass ended."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.errors import InputError
from sat.ops.precision import at_least_fp32

__all__ = ["causal_conv"]


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    history: Tensor | None = None,
    *,
    real_tokens: Tensor | None = None,
    document_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Filter `x` [batch, length, channels], and return the result, which is like `x`, and the next call's `history`.

    It equals a weighted sum over `last_positions`, but never holds the windows.

    Args:
        weight: [channels, 1, kernel size], as in a depthwise `nn.Conv1d`. The last tap reads a position's own input.
        bias: [channels].
        history: [batch, kernel size - 1, channels], the inputs before `x`. None stands for zeros.
        real_tokens: [batch or 1, length], false at padding, which the filter skips. The outputs there mean nothing.
        document_ids: [batch or 1, length]. The filter sees zeros before each change of id. `history` belongs to the
            first document.
    """
    if x.dim() != 3 or weight.shape[:-1] != (x.size(2), 1):
        raise InputError(
            f"causal_conv needs x as [batch, length, channels] and weight as [channels, 1, kernel size], but they are "
            f"{list(x.shape)} and {list(weight.shape)}."
        )
    (batch, length, channels), kept = x.shape, weight.size(2) - 1
    for name, marks in (("real_tokens", real_tokens), ("document_ids", document_ids)):
        if marks is not None and marks.shape[1:] != (length,):
            raise InputError(f"causal_conv got {length} positions, but {name} has shape {list(marks.shape)}.")
    if history is not None and history.shape != (batch, kept, channels):
        raise InputError(f"causal_conv needs a history of {[batch, kept, channels]}, but it is {list(history.shape)}.")
    history = x.new_zeros(batch, kept, channels) if history is None else history.to(x.dtype)
    if length == 1:
        return _one_position(x, weight, bias, history, real_tokens)
    if real_tokens is None and document_ids is None:
        joined = torch.cat([history, x], 1)
        return _filtered(joined, weight, bias), joined[:, length:].clone()  # a view would keep all positions alive

    documents, order = None if document_ids is None else document_ids.expand(batch, -1), None
    counts = torch.full((batch, 1), length, device=x.device)
    if real_tokens is not None:  # move each row's padding to its end, where no real token sees it
        real = real_tokens.expand(batch, -1)
        order, counts = (~real).int().argsort(dim=1, stable=True), real.sum(1, keepdim=True)
        x = _select_positions(x, order)
        documents = None if documents is None else documents.gather(1, order)
    joined, last = torch.cat([history, x], 1), counts + torch.arange(kept, device=x.device)
    history = _select_positions(joined, last)
    if documents is None:
        output = _filtered(joined, weight, bias)
    else:
        numbers = F.pad((documents[:, 1:] != documents[:, :-1]).cumsum(1), (kept + 1, 0))
        output = _filtered_by_document(joined, weight, bias, numbers)
        numbers = numbers.gather(1, last)
        history = history * (numbers == numbers[:, -1:])[..., None]
    return output if order is None else _select_positions(output, order.argsort(dim=1)), history


def _one_position(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor, real: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Do `causal_conv` for a step of decoding, where a convolution kernel would spend its time on the weights."""
    joined = torch.cat([history, x], 1)
    output = (at_least_fp32(joined) * weight[:, 0].T).sum(1, keepdim=True)
    if bias is not None:
        output = output + bias
    return output.to(x.dtype), joined[:, 1:] if real is None else torch.where(real[..., None], joined[:, 1:], history)


def _filtered(joined: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Filter [batch, kernel size - 1 + length, channels] to [batch, length, channels]."""
    # As an image of one row with its channels last, it needs no copy. On a CPU that is ten times as fast as conv1d.
    filters = weight.reshape(len(weight), 1, 1, -1)  # by indexing, the gradient gets strides that DDP has to copy
    image = F.conv2d(joined[:, None].permute(0, 3, 1, 2), filters, bias, groups=len(weight))
    return image.permute(0, 2, 3, 1).squeeze(1)


def _filtered_by_document(joined: Tensor, weight: Tensor, bias: Tensor | None, numbers: Tensor) -> Tensor:
    """Do `_filtered` tap by tap, and leave out each input whose document has another of the `numbers`."""
    *taps, own = at_least_fp32(weight[:, 0]).T.contiguous()
    kept, length = len(taps), joined.size(1) - len(taps)
    output = joined[:, kept:] * own
    for start, tap in enumerate(taps):
        is_same = numbers[:, start : start + length] == numbers[:, kept:]
        output = torch.addcmul(output, joined[:, start : start + length] * tap, is_same[..., None].to(tap.dtype))
    return (output if bias is None else output + bias).to(joined.dtype)


def _select_positions(x: Tensor, positions: Tensor) -> Tensor:
    """Return the `positions` [batch, count] of each row of `x` [batch, length, channels]."""
    starts = torch.arange(len(x), device=x.device)[:, None] * x.size(1)
    return x.flatten(0, 1).index_select(0, (starts + positions).flatten()).unflatten(0, positions.shape)
