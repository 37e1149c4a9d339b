"""`SequenceShare`: the positions of a pass that one rank runs, and the ways to exchange them with the other ranks.

All ranks get the same inputs and compute the same loss. Each exchange sends its gradient back the way that it came, so
the ranks' gradients add up to that of the sum of their losses, and their mean is the true one. That holds whether a
weight is used on a share or on the whole sequence, so an engine averages over these ranks as it does over any others.
"""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from sat.errors import MixinError
from sat.mpu.groups import SINGLE_RANK, Group
from sat.mpu.random import per_rank_rng
from sat.ops.lazy_tensor import LazyTensor
from sat.transfers import send

__all__ = ["SequenceShare", "share_in", "whole_length"]

#: The keyword under which the layers and their hooks get the share. Code that runs on all positions does not get it.
SHARE = "sequence_share"
#: The keywords that have their positions last. Any other has them second.
_POSITIONS_LAST = ("position_ids", "real_tokens", "document_ids")

Keywords = dict[str, Any]


class SequenceShare:
    """This rank's run of consecutive positions, out of `length`. The ranks' shares differ in size by at most 1.

    Every method that communicates must be called by all ranks of `group`, in the same order.
    """

    def __init__(self, group: Group, length: int) -> None:
        self.group, self.length = group, length
        self._spans = _even_spans(length, group.size)
        self.start, self.size = self._spans[group.rank].start, len(self._spans[group.rank])
        #: For each keyword that `cut_keywords` has cut and that needs no gradient: the share, and the whole tensor.
        self._originals: dict[str, tuple[Tensor, Tensor]] = {}
        #: The tensors among the keywords that were never cut. A name would not do, as each layer may change its shape.
        self._uncut = WeakTensorKeyDictionary()
        #: The (layer, name) of what layers have reported from the whole sequence.
        self._whole_reports: set[tuple[int, str]] = set()

    # Positions

    def cut(self, x: Tensor, dim: int = 1) -> Tensor:
        """Return this rank's positions of `x`, as a copy, since a view would keep all of them in memory."""
        return x.narrow(dim, self.start, self.size).clone(memory_format=torch.contiguous_format)

    def gather(self, x: Tensor, dim: int = 1) -> Tensor:
        """Join the ranks' shares along `dim`, and return the whole sequence."""
        shapes = [_resized(x.shape, dim, len(span)) for span in self._spans]
        return torch.cat(_exchange([x] * self.group.size, shapes, self.group), dim)

    def sum(self, x: Tensor) -> Tensor:
        """Return the sum of `x` over the ranks."""
        return torch.stack(_exchange([x] * self.group.size, [x.shape] * self.group.size, self.group)).sum(0)

    # Heads

    def own_heads(self, x: Tensor, dim: int) -> Tensor:
        """Return the part of `x`, such as a weight or a bias for each head, that goes with the result of `to_heads`."""
        span = self._head_spans(x.size(dim))[self.group.rank]
        return x.narrow(dim, span.start, len(span))

    def to_heads(self, x: Tensor, head_dim: int, position_dim: int, query_heads: int | None = None) -> Tensor:
        """Exchange all heads of this rank's positions for all positions of its own heads.

        For grouped keys and values, pass the number of `query_heads`. A rank then gets those that its queries read,
        repeated as far as is needed for each to serve as many.
        """
        spans = self._head_spans(query_heads or x.size(head_dim))
        per_key = (query_heads or x.size(head_dim)) // x.size(head_dim)
        step = math.gcd(per_key, *(span.stop for span in spans))
        picks = [[head // per_key for head in span[::step]] for span in spans]
        order = [head for pick in picks for head in pick]
        if order != list(range(x.size(head_dim))):
            x = x.index_select(head_dim, send(torch.tensor(order), x.device))
        own_shape = _resized(x.shape, head_dim, len(picks[self.group.rank]))
        shapes = [_resized(own_shape, position_dim, len(span)) for span in self._spans]
        pieces = x.split_with_sizes([len(pick) for pick in picks], head_dim)
        return torch.cat(_exchange(pieces, shapes, self.group), position_dim)

    def from_heads(self, x: Tensor, head_dim: int, position_dim: int, heads: int) -> Tensor:
        """Undo `to_heads`: return all `heads` of this rank's positions."""
        counts = [len(span) for span in _even_spans(heads, self.group.size)]
        x = x.narrow(head_dim, 0, counts[self.group.rank])
        shapes = [_resized(_resized(x.shape, position_dim, self.size), head_dim, count) for count in counts]
        pieces = x.split_with_sizes([len(span) for span in self._spans], position_dim)
        return torch.cat(_exchange(pieces, shapes, self.group), head_dim)

    def _head_spans(self, heads: int) -> list[range]:
        """Divide the heads. With fewer heads than ranks, a spare rank repeats the first, which `from_heads` drops."""
        return [span or range(1) for span in _even_spans(heads, self.group.size)]

    # A layer's keywords

    def cut_keywords(self, keywords: Keywords, batch: int) -> Keywords:
        """Cut the keywords that have an entry for each position, but not `key_positions`, nor any mask of pairs."""
        result = dict(keywords)
        for name, value in keywords.items():
            if name != "key_positions" and _has_positions(name, value, batch, self.length):
                result[name] = self.cut(value, _position_dim(name))
                if not value.requires_grad:
                    self._originals[name] = (result[name], value)
            elif isinstance(value, Tensor):
                self._uncut[value] = True
        return result

    def whole_keywords(self, kw_args: Mapping[str, Any], batch: int) -> Keywords:
        """Undo `cut_keywords`, for code that is to run on the whole sequence. That includes what hooks have added."""
        result = {name: value for name, value in kw_args.items() if name != SHARE}
        unknown = []
        for name, value in result.items():
            if name in self._originals and value is self._originals[name][0]:
                result[name] = self._originals[name][1]
            elif isinstance(value, Tensor) and value not in self._uncut:
                unknown.append(name)
        if unknown:  # a size may equal one rank's share by chance, so all ranks are asked
            fitting = [name for name in unknown if _has_positions(name, result[name], batch, self.size)]
            for name in sorted(set(fitting).intersection(*self.group.gather_objects(fitting))):
                result[name] = self.gather(result[name], _position_dim(name))
        return result

    def whole_marks(self, kw_args: Mapping[str, Any]) -> Keywords:
        """Return `kw_args` without the share, and with the `real_tokens` and `document_ids` of the whole sequence."""
        result = {name: value for name, value in kw_args.items() if name != SHARE}
        for name in ("real_tokens", "document_ids"):
            value = result.get(name)
            if isinstance(value, Tensor):
                own, whole = self._originals.get(name, (None, None))
                result[name] = whole if value is own else self.gather(value)
        return result

    def run_whole(
        self, function: Callable[..., Any], hidden_states: Tensor, mask: Tensor, kw_args: Mapping[str, Any]
    ) -> Tensor:
        """Run a layer or its token mixer on the whole sequence, and return this rank's share of the result."""
        batch, onward, reported = len(hidden_states), kw_args["output_cross_layer"], kw_args["output_this_layer"]
        onward_before, reported_before, keywords = dict(onward), dict(reported), self.whole_keywords(kw_args, batch)
        # What is passed on from earlier layers is in `output_cross_layer` already, where the code may read it too.
        for name in onward.keys() & keywords.keys():
            if onward[name] is kw_args[name]:
                onward[name] = keywords[name]
        onward_whole = dict(onward)
        output = function(self.gather(hidden_states), mask, **keywords)
        output, layer_id = output[0] if isinstance(output, tuple) else output, int(kw_args["layer_id"])
        if output.size(1) != self.length:
            raise MixinError(
                f"Layer {layer_id} turns {self.length} positions into {output.size(1)}, so the ranks' shares no longer "
                "fit. Change the length in a hook at the embeddings, or leave sequence_parallel_size out."
            )
        for name, value in list(onward.items()):
            if name in onward_whole and value is onward_whole[name]:
                onward[name] = onward_before[name]
            elif _has_positions(name, value, batch, self.length):
                onward[name] = self.cut(value, _position_dim(name))
            elif isinstance(value, Tensor):
                self._uncut[value] = True
        new_reports = [name for name, value in reported.items() if value is not reported_before.get(name)]
        self._whole_reports.update((layer_id, name) for name in new_reports)
        return self.cut(output)

    def whole_outputs(self, layer_outputs: list[Keywords], batch: int) -> list[Keywords]:
        """Gather the tensors that the layers have put into `output_this_layer`."""
        return [
            {name: self._whole_output(layer_id, name, value, batch) for name, value in output.items()}
            for layer_id, output in enumerate(layer_outputs)
        ]

    def _whole_output(self, layer_id: int, name: str, value: Any, batch: int) -> Any:
        if (layer_id, name) in self._whole_reports or isinstance(value, int | str | None):
            return value
        if isinstance(value, Tensor) and value.shape[:2] == (batch, self.size):
            return self.gather(value)
        if isinstance(value, Tensor) and value.shape[:1] == (batch * self.size,):
            return self.gather(value.unflatten(0, (batch, self.size))).flatten(0, 1)
        found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
        raise MixinError(
            f"Layer {layer_id} reports {name!r} from one rank's share of the positions. It {found}, so the shares "
            "cannot be joined. Report a tensor [batch, length, ...], and reduce it in head_forward. Or take @tokenwise "
            "and supports_sequence_parallelism off the code that reports it, which then gets the whole sequence."
        )

    # Code that has no keywords

    @contextmanager
    def running(self, device: torch.device) -> Iterator[None]:
        """Run a block on this share: with random numbers of its own, and with `sequence_group` giving its ranks."""
        previous, _running.group = _running.group, self.group
        try:
            with per_rank_rng(device, self.group):
                yield
        finally:
            _running.group = previous


def share_in(kw_args: Mapping[str, Any]) -> SequenceShare | None:
    """Return the share of the positions that a hook with these keywords has got, or None if it has them all."""
    return kw_args.get(SHARE)


def whole_length(length: int, kw_args: Mapping[str, Any]) -> int:
    """Return the number of queries that the mask and any bias are for, in a hook that has got `length` positions."""
    share = kw_args.get(SHARE)
    return length if share is None else share.length


class _Running(threading.local):
    def __init__(self) -> None:
        self.group = SINGLE_RANK


_running = _Running()


def sequence_group() -> Group:
    """Return the ranks that share the positions of the layer that this thread is running."""
    return _running.group


def _even_spans(count: int, ranks: int) -> list[range]:
    return [range(count * rank // ranks, count * (rank + 1) // ranks) for rank in range(ranks)]


def _resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    resized = list(shape)
    resized[dim] = size
    return resized


def _position_dim(name: str) -> int:
    return -1 if name in _POSITIONS_LAST else 1


def _has_positions(name: str, value: object, batch: int, length: int) -> bool:
    """Return whether a keyword is a tensor with an entry for each of `length` positions."""
    if not isinstance(value, Tensor) or isinstance(value, LazyTensor):
        return False
    if name in _POSITIONS_LAST:
        return value.shape[-1:] == (length,)
    return value.shape[:2] in ((batch, length), (1, length))


def _exchange(pieces: Sequence[Tensor], shapes: Sequence[Sequence[int]], group: Group) -> list[Tensor]:
    """Send one of `pieces` to each rank, and return what each has sent here, which has one of these `shapes`."""
    sent, received = [piece.numel() for piece in pieces], [math.prod(shape) for shape in shapes]
    flat = _AllToAll.apply(torch.cat([piece.flatten() for piece in pieces]), sent, received, group)
    return [part.view(shape) for part, shape in zip(flat.split_with_sizes(received), shapes, strict=True)]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
        ctx.reverse = (received, sent, group)
        result = x.new_empty(sum(received))
        dist.all_to_all_single(result, x.contiguous(), received, sent, group=group.handle)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, *ctx.reverse), None, None, None
