"""Attention over a long input in pieces, so that neither a mask nor a bias is ever held whole."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sat.ops.mask_spec import EVERY_ROW, DescribedMask

#: Neighbouring segments share one call, under a mask, up to this length. A call for each would cost more.
JOINED_LENGTH = 128
#: The values of mask and bias that a block may hold. A GPU needs larger blocks to be kept busy.
CPU_BLOCK_VALUES, DEVICE_BLOCK_VALUES = 1 << 21, 1 << 26
MIN_BLOCK_QUERIES, MAX_BLOCK_QUERIES = 32, 256


class Kernel(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> Tensor: ...


def has_plain_segments(mask: DescribedMask) -> bool:
    """Whether the mask falls into squares along the diagonal, each of them causal or full."""
    layout = mask.spec.layout
    if layout is None or layout.has_gaps or mask.spec.prefix or mask.queries != mask.keys:
        return False
    return mask.window is None or mask.window >= max(map(max, layout.segments))


def by_segments(query: Tensor, key: Tensor, value: Tensor, mask: DescribedMask, kernel: Kernel) -> Tensor:
    """Attend within each document, and within the padding beside it, by the kernels that need no mask."""
    assert mask.spec.layout is not None
    segments = mask.spec.layout.segments

    def attend_row(tensors: tuple[Tensor, ...], lengths: tuple[int, ...], rows: slice) -> list[Tensor]:
        runs, outputs, start = _joined(lengths), [], 0
        # One split, unlike a slice for each segment, has a backward pass that is linear in the length.
        pieces = (x.split([sum(run) for run in runs], 2) for x in tensors)
        for run, q, k, v in zip(runs, *pieces, strict=True):
            span = slice(start, start + sum(run))
            if len(run) == 1:
                output = kernel(q, k, v, None, mask.spec.causal)
            else:
                output = kernel(q, k, v, mask.block(span, span, rows), False)
            outputs.append(output.transpose(1, 2))
            start = span.stop
        return outputs

    if len(segments) == 1:
        return torch.cat(attend_row((query, key, value), segments[0], EVERY_ROW), 1).transpose(1, 2)
    outputs = []
    each_row = zip(*(x.expand(len(segments), -1, -1, -1).split(1) for x in (query, key, value)), strict=True)
    for row, tensors in enumerate(each_row):
        outputs += attend_row(tensors, segments[row], slice(row, row + 1))
    return torch.cat(outputs, 1)[0].unflatten(0, (len(segments), -1)).transpose(1, 2)


def _joined(lengths: tuple[int, ...]) -> list[list[int]]:
    runs: list[list[int]] = []
    for length in lengths:
        if runs and sum(runs[-1]) + length <= JOINED_LENGTH:
            runs[-1].append(length)
        else:
            runs.append([length])
    return runs


def plan_blocks(query: Tensor, keys: int, mask: DescribedMask | None, planes: int) -> list[tuple[slice, slice]]:
    """Blocks of queries, each with the keys that any of them sees. A block's mask and bias have `planes` matrices."""
    queries, past = query.size(2), keys - query.size(2)
    causal, window = mask is not None and mask.spec.causal, None if mask is None else mask.window
    layout = None if mask is None or mask.is_per_key else mask.spec.layout
    edges = [[0, *accumulate(row)] for row in layout.segments] if layout else [[0, keys]]
    reach = min(keys, window + MAX_BLOCK_QUERIES) if window and causal else keys
    room = CPU_BLOCK_VALUES if query.is_cpu else DEVICE_BLOCK_VALUES
    size = min(max(room // (planes * reach), MIN_BLOCK_QUERIES), MAX_BLOCK_QUERIES)
    blocks = []
    for start in range(0, queries, size):
        stop = min(start + size, queries)
        if mask is None or mask.is_per_key:
            blocks.append((slice(start, stop), slice(0, keys)))
            continue
        first = min(row[bisect_right(row, past + start) - 1] for row in edges)
        if window:
            first = max(first, past + start - window + 1)
        last = past + stop if causal else max(row[bisect_right(row, past + stop - 1)] for row in edges)
        blocks.append((slice(start, stop), slice(first, last)))
    return blocks


def by_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: list[tuple[slice, slice]],
    prefix: int,
    attend: Callable[[Tensor, Tensor, Tensor, slice, slice], Tensor],
    is_random: bool,
) -> Tensor:
    """Call `attend(query, key, value, queries, keys)` on each block. All see the last `prefix` keys as well.

    torch's kernels save their mask for the backward pass, and some their weights, so each block is recomputed there.
    """
    # The gradient of a slice is as large as the tensor sliced. So keys are sliced from chunks, two at most.
    chunk = max(seen.stop - seen.start for _, seen in blocks)
    keys = key.size(2) - prefix
    sizes = [min(chunk, keys - start) for start in range(0, keys, chunk)] + [prefix]
    key_chunks, value_chunks = key.split(sizes, 2), value.split(sizes, 2)

    def gather(chunks: tuple[Tensor, ...], seen: slice) -> Tensor:
        touched = range(seen.start // chunk, (seen.stop - 1) // chunk + 1)
        parts = [chunks[i][:, :, max(seen.start - i * chunk, 0) : seen.stop - i * chunk] for i in touched]
        if prefix:
            parts.append(chunks[-1])
        return parts[0] if len(parts) == 1 else torch.cat(parts, 2)

    def run(own: Tensor, asking: slice, seen: slice) -> Tensor:
        return attend(own, gather(key_chunks, seen), gather(value_chunks, seen), asking, seen).transpose(1, 2)

    # torch.func allows no recomputation.
    recompute = torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active()
    pieces, outputs = query.split([asking.stop - asking.start for asking, _ in blocks], 2), []
    # The widest block goes first, so that the others fit into the memory that it frees.
    for own, block in zip(reversed(pieces), reversed(blocks), strict=True):
        if recompute:
            outputs.append(checkpoint(run, own, *block, use_reentrant=False, preserve_rng_state=is_random))
        else:
            outputs.append(run(own, *block))
    return torch.cat(outputs[::-1], 1).transpose(1, 2)
