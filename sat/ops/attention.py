"""The default attention function, which `attention_fn` runs when no hook replaces it.

A short input takes one call of the kernel. A long one whose mask or bias is lazy, or that has a soft cap or sinks, is
computed in pieces, a document or a block of queries at a time, so that memory stays linear in the length.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sat.errors import InputError
from sat.mpu.collectives import gather_from_model_parallel_region
from sat.mpu.eval_mode import Dropout
from sat.mpu.random import per_rank_rng
from sat.ops.biases import described_bias, is_short, slice_block
from sat.ops.lazy_tensor import can_defer, materialize
from sat.ops.masks import EVERY_ROW, DescribedMask, KernelForm, KnownMask, described_mask, kernel_form
from sat.ops.scores import Scoring, grouped_matmul
from sat.torch_private import is_in_func_transform

__all__ = ["attention"]

#: Neighbouring segments share one call, under a mask, up to this length. A call for each would cost more.
MAX_JOINED_LENGTH = 128
#: The most elements in a block's mask and bias. A GPU needs larger blocks to be kept busy.
CPU_BLOCK_VALUES, DEVICE_BLOCK_VALUES = 1 << 21, 1 << 26
MIN_BLOCK_QUERIES, MAX_BLOCK_QUERIES = 32, 256


#: A mask as `_read_mask` returns it. None means that every query sees every key.
_Mask = DescribedMask | KernelForm | None


def attention(
    query_layer: Tensor,
    key_layer: Tensor,
    value_layer: Tensor,
    attention_mask: Tensor | None,
    attention_dropout: Callable[[Tensor], Tensor] | None = None,
    log_attention_weights: Tensor | None = None,
    scaling_attention_score: bool = True,
    known_masks: Sequence[KnownMask] = (),
    *,
    attention_scale: float | None = None,
    default_attention_scale: float | None = None,
    attention_score_cap: float | None = None,
    attention_sinks: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """Attend from queries [b, n, s, d] to keys and values [b, g, t, d], giving [b, n, s, d].

    In the mask 1 attends and 0 blocks; a wholly blocked query attends evenly. `log_attention_weights` is added to
    the scores. Query head h reads key/value head h // (n / g). With `output_attentions`, the attention weights
    [b, n, s, t] are stored in `output_this_layer`.

    `attention_scale` multiplies the scores in place of 1 / sqrt(d). A token mixer passes `default_attention_scale`
    instead, so that hooks can still replace it or turn it off. `attention_score_cap` is a soft cap on the scaled
    scores. `attention_sinks` [n] gives each head one more logit in its softmax, which has no value.
    """
    query, key, value, bias = query_layer, key_layer, value_layer, log_attention_weights
    mask = _read_mask(attention_mask, known_masks, query.size(2), key.size(2))
    if attention_scale is None:
        attention_scale = (default_attention_scale or query.size(-1) ** -0.5) if scaling_attention_score else 1.0
    scoring = Scoring(attention_scale, attention_score_cap, attention_sinks)
    dropout = attention_dropout
    is_reported = kwargs.get("output_attentions") and "output_this_layer" in kwargs
    if is_reported or not (dropout is None or type(dropout) in (nn.Dropout, Dropout)):
        # SDPA takes only a dropout probability, and gives no weights.
        weights = _attention_weights(query, key, mask, bias, scoring, dropout)
        if is_reported:
            name = "cross_attentions" if kwargs.get("cross_attention") else "attentions"
            kwargs["output_this_layer"][name] = gather_from_model_parallel_region(weights.movedim(1, -1)).movedim(-1, 1)
        return grouped_matmul(weights, value)
    if not isinstance(dropout, nn.Dropout) or not (dropout.training and dropout.p):
        return _attend(query, key, value, mask, bias, scoring)
    with per_rank_rng(query.device):
        return _attend(
            query, key, value, mask, bias, Scoring(attention_scale, attention_score_cap, attention_sinks, dropout.p)
        )


def _read_mask(mask: Tensor | None, known_masks: Sequence[KnownMask], queries: int, keys: int) -> _Mask:
    """Return the cheapest form of the mask that a hook passed: nothing, its description, or its values."""
    if mask is None:
        return None
    described = described_mask(mask, known_masks)
    if described is not None and described.queries == queries and described.keys + described.spec.prefix == keys:
        if described.hides_nothing:
            return None
        return described.kernel_form() if described.is_per_key else described
    _check_fit("A mask", mask, queries, keys)
    if described is not None and described.hides_nothing:
        return None
    for known in known_masks:
        if known.kernel_form is not None and known.describes(mask):
            return known.kernel_form
    return kernel_form(materialize(mask))


def _check_fit(name: str, x: Tensor, queries: int, keys: int) -> None:
    rows, columns = (1, 1, *x.shape)[-2:]
    if columns not in (1, keys) or rows not in (1, queries):
        raise InputError(
            f"{name} of shape {list(x.shape)} does not fit {queries} queries and {keys} keys. "
            "A hook that adds keys or positions must extend it too."
        )


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: _Mask, bias: Tensor | None, scoring: Scoring) -> Tensor:
    """Choose between one call of the kernel, a call for each document, and a call for each block of queries."""
    described = mask if isinstance(mask, DescribedMask) else None
    if not scoring.is_fused and query.size(2) > MAX_JOINED_LENGTH and can_defer():
        return _attend_by_blocks(query, key, value, mask, bias, scoring)
    if bias is None and mask is None:
        return scoring.attend(query, key, value, None)
    if bias is None and described is not None and described.is_plain_causal:
        return scoring.attend(query, key, value, None, causal=True)
    is_lazy = described is not None or described_bias(bias) is not None
    has_segments = bias is None and described is not None and _has_simple_segments(described)
    # On a CPU, a call for each document already pays in a row that is otherwise too short to be cut.
    is_packed = has_segments and described is not None and described.spec.documents is not None
    splits_early = is_packed and query.is_cpu and query.size(2) > 2 * MAX_JOINED_LENGTH
    if not (is_lazy and can_defer()) or (is_short(query.size(2), key.size(2)) and not splits_early):
        query, sdpa_mask = _sdpa_inputs(query, mask, bias)
        return scoring.attend(query, key, value, sdpa_mask)
    if has_segments and described is not None:
        return _attend_by_segments(query, key, value, described, scoring)
    return _attend_by_blocks(query, key, value, mask, bias, scoring)


def _attend_by_blocks(
    query: Tensor, key: Tensor, value: Tensor, mask: _Mask, bias: Tensor | None, scoring: Scoring
) -> Tensor:
    """Attend from one block of queries at a time, building only that block of the mask and of the bias."""
    described = mask if isinstance(mask, DescribedMask) else None
    lazy = described_bias(bias)
    prefix = 0 if described is None else described.spec.prefix
    keys = key.size(2) - prefix
    if lazy is not None and described is not None and lazy.prefix != prefix:
        lazy = None
    if bias is not None:
        _check_fit("log_attention_weights", bias, query.size(2), key.size(2))

    def bias_block(query_span: slice, key_span: slice) -> Tensor | None:
        if lazy is not None:
            return lazy.block(query_span, slice(key_span.start, min(key_span.stop, lazy.keys)))
        if bias is None:
            return None
        block = slice_block(materialize(bias), query_span, key_span)
        if prefix and bias.size(-1) > 1:
            return torch.cat([block, slice_block(materialize(bias), query_span, slice(keys, None))], -1)
        return block

    def attend(query: Tensor, key: Tensor, value: Tensor, query_span: slice, key_span: slice) -> Tensor:
        if isinstance(mask, DescribedMask):
            part: _Mask = mask.block(query_span, key_span), None
        elif mask is not None:
            allowed, sees_any_key = mask
            if sees_any_key is not None:
                sees_any_key = slice_block(sees_any_key, query_span, key_span)
            part = slice_block(allowed, query_span, key_span), sees_any_key
        else:
            part = None
        query, sdpa_mask = _sdpa_inputs(query, part, bias_block(query_span, key_span))
        return scoring.attend(query, key, value, sdpa_mask)

    whole_mask = mask[0] if isinstance(mask, tuple) else mask
    shapes = [x.shape[:-2] for x in (bias, whole_mask) if x is not None]
    if not scoring.is_fused:  # the scores are stored too
        shapes.append(query.shape[:2])
    blocks = _plan_blocks(query, keys, described, math.prod(torch.broadcast_shapes(*shapes)))
    return _run_blocks(query, key, value, blocks, prefix, attend, scoring.dropout_p > 0)


def _sdpa_inputs(query: Tensor, mask: _Mask, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the queries for SDPA, and the mask and the bias combined into the one tensor that it takes."""
    if isinstance(mask, DescribedMask):
        mask = mask.kernel_form()
    allowed, sees_any_key = mask or (None, None)
    if sees_any_key is not None:
        query = query * sees_any_key  # zero scores attend evenly, with exact gradients on every backend
    if bias is None:
        return query, allowed
    bias = torch.atleast_2d(materialize(bias).to(query.dtype))
    if sees_any_key is not None:
        bias = bias * sees_any_key
    return query, bias if allowed is None else torch.where(allowed, bias, -torch.inf)


def _attention_weights(
    query: Tensor,
    key: Tensor,
    mask: _Mask,
    bias: Tensor | None,
    scoring: Scoring,
    edit: Callable[[Tensor], Tensor] | None,
) -> Tensor:
    """Return the attention weights [b, n, s, t] after `edit`, which is dropout or a hook's own function."""
    query, sdpa_mask = _sdpa_inputs(query, mask, bias)
    weights = scoring.weights(query, key, sdpa_mask).to(query.dtype)
    if edit is None:
        return weights
    if type(edit) not in (nn.Dropout, Dropout):
        return edit(weights)
    with per_rank_rng(query.device):
        return edit(weights)


# Long inputs, in pieces


def _has_simple_segments(mask: DescribedMask) -> bool:
    """Whether the mask is block-diagonal, and each block is causal or full."""
    layout = mask.spec.layout
    if layout is None or layout.has_gaps or mask.spec.prefix or mask.queries != mask.keys:
        return False
    return mask.window is None or mask.window >= max(map(max, layout.segments))


def _attend_by_segments(query: Tensor, key: Tensor, value: Tensor, mask: DescribedMask, scoring: Scoring) -> Tensor:
    """Attend within each packed document and each run of padding separately, which needs no mask."""
    assert mask.spec.layout is not None
    segments = mask.spec.layout.segments

    def attend_row(tensors: tuple[Tensor, ...], lengths: tuple[int, ...], rows: slice) -> list[Tensor]:
        runs, outputs, start = _join_short_segments(lengths), [], 0
        # One split, unlike a slice for each segment, has a backward pass that is linear in the length.
        pieces = (x.split([sum(run) for run in runs], 2) for x in tensors)
        for run, q, k, v in zip(runs, *pieces, strict=True):
            span = slice(start, start + sum(run))
            if len(run) == 1:
                output = scoring.attend(q, k, v, None, mask.spec.causal)
            else:
                output = scoring.attend(q, k, v, mask.block(span, span, rows))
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


def _join_short_segments(lengths: tuple[int, ...]) -> list[list[int]]:
    """Group neighbouring segment lengths into runs of up to `MAX_JOINED_LENGTH`. A longer segment is a run alone."""
    runs: list[list[int]] = []
    for length in lengths:
        if runs and sum(runs[-1]) + length <= MAX_JOINED_LENGTH:
            runs[-1].append(length)
        else:
            runs.append([length])
    return runs


def _plan_blocks(query: Tensor, keys: int, mask: DescribedMask | None, planes: int) -> list[tuple[slice, slice]]:
    """Cut the queries into blocks, and return each block's slice with the slice of the keys that it can see.

    `planes` is the number of [queries, keys] matrices in a block's mask and bias, which limits the block's size.
    """
    queries, past = query.size(2), keys - query.size(2)
    causal = mask is not None and mask.spec.causal
    window = None if mask is None else mask.window
    ahead = None if mask is None else mask.spec.window_ahead
    if causal:
        ahead = 1
    layout = None if mask is None or mask.is_per_key else mask.spec.layout
    # For each row, the positions at which its segments start, followed by its length.
    edges = [[0, *accumulate(row)] for row in layout.segments] if layout else [[0, keys]]
    reach = min(keys, window + ahead - 1 + MAX_BLOCK_QUERIES) if window and ahead else keys
    if layout is not None and len(edges) == 1:  # a block reaches no further than the documents at its two ends
        reach = min(reach, MAX_BLOCK_QUERIES + (1 if causal else 2) * max(layout.segments[0]))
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
        if ahead:
            last = min(last, past + stop + ahead - 1)
        blocks.append((slice(start, stop), slice(first, last)))
    return blocks


def _run_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: list[tuple[slice, slice]],
    prefix: int,
    attend: Callable[[Tensor, Tensor, Tensor, slice, slice], Tensor],
    is_random: bool,
) -> Tensor:
    """Call `attend(query, key, value, queries, keys)` on each block, and join the results.

    Every block also sees the last `prefix` keys. Each is recomputed in the backward pass, since torch's kernels would
    save their mask for it, and some their attention weights.
    """
    # The gradient of a slice is as large as the tensor sliced. So keys are sliced from chunks, two at most.
    chunk = max(key_span.stop - key_span.start for _, key_span in blocks)
    keys = key.size(2) - prefix
    sizes = [min(chunk, keys - start) for start in range(0, keys, chunk)] + [prefix]
    key_chunks, value_chunks = key.split(sizes, 2), value.split(sizes, 2)

    def gather(chunks: tuple[Tensor, ...], key_span: slice) -> Tensor:
        touched = range(key_span.start // chunk, (key_span.stop - 1) // chunk + 1)
        parts = [chunks[i][:, :, max(key_span.start - i * chunk, 0) : key_span.stop - i * chunk] for i in touched]
        if prefix:
            parts.append(chunks[-1])
        return parts[0] if len(parts) == 1 else torch.cat(parts, 2)

    def run(block_query: Tensor, query_span: slice, key_span: slice) -> Tensor:
        block_key, block_value = gather(key_chunks, key_span), gather(value_chunks, key_span)
        return attend(block_query, block_key, block_value, query_span, key_span).transpose(1, 2)

    # torch.func allows no recomputation.
    recompute = torch.is_grad_enabled() and not is_in_func_transform()
    pieces = query.split([query_span.stop - query_span.start for query_span, _ in blocks], 2)
    outputs = []
    # The widest block goes first, so that the others fit into the memory that it frees.
    for block_query, spans in zip(reversed(pieces), reversed(blocks), strict=True):
        if recompute:
            outputs.append(checkpoint(run, block_query, *spans, use_reentrant=False, preserve_rng_state=is_random))
        else:
            outputs.append(run(block_query, *spans))
    return torch.cat(outputs[::-1], 1).transpose(1, 2)
