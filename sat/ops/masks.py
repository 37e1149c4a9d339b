"""Attention masks that take memory linear in the length, and the functions that change one without building it.

A `MaskSpec` says what a mask does: causal or not, padding, packed documents, a sliding window. A `DescribedMask` adds
the numbers of queries and keys, and can compute any block of the mask. Hooks get it as a `LazyTensor`, in which 1
attends and 0 blocks. Compiled code needs ordinary tensors, and so does a mask that the caller built. For those the
description travels beside the tensor as a `KnownMask`, in the keyword `known_masks`.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.errors import InputError
from sat.ops.biases import DescribedBias, described_bias, is_short, lazy_bias
from sat.ops.lazy_tensor import Description, LazyTensor, can_defer, can_read, description_of
from sat.torch_private import edit_count
from sat.transfers import send

EVERY_ROW = slice(None)
#: A mask ready for SDPA: a bool mask in which every query sees some key, and a bool tensor [..., queries, 1] that
#: is false for the queries that originally saw none. The second is None if there can be no such query.
KernelForm = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class SegmentLayout:
    """Where a batch's padding and documents lie, as Python values, so that no layer needs a host sync to find out."""

    has_padding: bool
    is_packed: bool
    #: For each row, the lengths of the runs of positions that attend only among themselves.
    segments: tuple[tuple[int, ...], ...]
    #: Whether padding lies between the real tokens of a segment, which then needs a mask of its own.
    has_gaps: bool


@dataclass(frozen=True, eq=False)
class MaskSpec:
    """A compact description of an attention mask: which keys each query sees. The queries are the last of the keys.

    A real token sees only the real tokens of its own document. What a pad sees affects no real token, so it is
    whatever costs least: under a causal mask, everything before it except the padding on the left. A batch that is
    padded on the right therefore has the ordinary causal mask.
    """

    #: [batch or 1, keys], bool: which keys are not padding. None if all are real.
    real: Tensor | None = None
    causal: bool = True
    #: [batch or 1, keys]: the number of each key's document, counted from 0 along the row.
    documents: Tensor | None = None
    #: A query sees no further back than this many keys, its own among them.
    window: int | None = None
    #: With a window, a query also sees no further ahead than this many keys, its own among them.
    window_ahead: int | None = None
    #: The number of further keys, after all others, that every query sees.
    prefix: int = 0
    #: Set by `with_layout`.
    layout: SegmentLayout | None = None

    def to(self, device: torch.device) -> "MaskSpec":
        real, documents = (None if x is None else send(x, device) for x in (self.real, self.documents))
        if real is self.real and documents is self.documents:
            return self
        return replace(self, real=real, documents=documents)


def _to_host(*tensors: Tensor | None) -> list[Tensor | None]:
    """Copy the tensors to the CPU with one host sync in all, and not one for each."""
    remote = [x for x in tensors if x is not None and not x.is_cpu]
    if not remote:
        return list(tensors)
    joined = torch.cat([x.detach().flatten().to(remote[0].device) for x in remote]).cpu()
    parts = iter(joined.split([x.numel() for x in remote]))
    return [x if x is None or x.is_cpu else next(parts).view(x.shape).to(x.dtype) for x in tensors]


def with_layout(spec: MaskSpec, on_host: MaskSpec | None = None) -> MaskSpec:
    """Return `spec` with its `layout` filled in. This is a host sync, unless `on_host` is a CPU copy of `spec`."""
    source = on_host or spec
    real, documents = _to_host(source.real, source.documents)
    groups = _groups(real, documents)
    if groups is None or groups.size(1) == 0:
        return spec
    starts, has_gaps = groups.diff() != 0, False
    if real is not None:
        has_gaps = bool((real[:, 1:] & ~real[:, :-1] & ~starts).any())
        if not (spec.causal or has_gaps):
            starts = starts | real.diff()
    edges = F.pad(starts, (1, 1), value=True)
    if starts.any():
        segments = tuple(tuple(row.nonzero()[:, 0].diff().tolist()) for row in edges)
    else:
        segments = ((groups.size(1),),)
    has_padding = real is not None and not bool(real.all())
    is_packed = documents is not None and bool(documents.diff().any())
    return replace(spec, layout=SegmentLayout(has_padding, is_packed, segments, has_gaps))


def simplified(spec: MaskSpec) -> MaskSpec:
    """Return `spec` without `real` if its layout shows no padding, and without `documents` if it shows no packing."""
    if spec.layout is None:
        return spec
    real = spec.real if spec.layout.has_padding else None
    return replace(spec, real=real, documents=spec.documents if spec.layout.is_packed else None)


def _groups(real: Tensor | None, documents: Tensor | None) -> Tensor | None:
    """Number the keys [batch, keys] so that only equal numbers attend to each other: documents and left padding."""
    if real is None:
        return documents
    has_begun = real.cumsum(-1).clamp(max=1)
    return has_begun if documents is None else 2 * documents + has_begun


def kernel_form(mask: Tensor) -> KernelForm:
    """Convert a mask to a `KernelForm`, which unblocks queries that see no key, since kernels disagree about those."""
    allowed = mask if mask.dtype is torch.bool else mask != 0
    sees = allowed.any(-1, keepdim=True)
    return allowed | ~sees, sees


class DescribedMask(Description):
    """A `MaskSpec` with its numbers of queries and keys, from which any block of the mask can be computed.

    `keys` does not count the spec's prefix.
    """

    def __init__(self, spec: MaskSpec, queries: int, keys: int, dtype: torch.dtype, device: torch.device) -> None:
        self.spec, self.queries, self.keys = spec, queries, keys
        #: The window, if it hides anything.
        self.window = spec.window if spec.window is not None and spec.window < keys else None
        #: Whether all queries see the same keys.
        self.is_per_key = not spec.causal and spec.documents is None and self.window is None
        #: Masks made from this one, such as with a window, which the layers of a pass share.
        self.derived: dict[tuple[str, int], LazyTensor] = {}
        self._groups = None if self.is_per_key else _groups(spec.real, spec.documents)
        self._whole: KernelForm | None = None
        if self._groups is not None:
            shape: tuple[int, ...] = (len(self._groups), 1, queries, keys + spec.prefix)
        elif not self.is_per_key:
            shape = (1, 1, queries, keys + spec.prefix)
        elif spec.real is not None:
            shape = (len(spec.real), 1, 1, keys + spec.prefix)
        else:
            shape = (1, 1)
        super().__init__(shape, dtype, device)

    @property
    def hides_nothing(self) -> bool:
        """Whether every query sees every key, so that attention needs no mask."""
        spec = self.spec
        if spec.real is not None or spec.documents is not None or self.window is not None:
            return False
        return not spec.causal or self.queries == 1

    @property
    def is_plain_causal(self) -> bool:
        """Whether this is the square lower triangle, for which the kernels need no mask."""
        spec, layout = self.spec, self.spec.layout
        if not spec.causal or self.queries != self.keys or self.window is not None or spec.prefix:
            return False
        if self._groups is None:
            return True
        return layout is not None and not layout.has_gaps and all(len(row) == 1 for row in layout.segments)

    def build(self) -> Tensor:
        return self.block(slice(0, self.queries), slice(0, self.keys)).to(self.dtype)

    def kernel_form(self) -> KernelForm:
        """Return the whole mask as a `KernelForm`. It is built once, and all the layers of a pass share it."""
        if self._whole is not None:
            return self._whole
        allowed = self.block(slice(0, self.queries), slice(0, self.keys))
        # Only a per-key mask can block a whole row: under any other, each query sees itself.
        whole = kernel_form(allowed) if self.is_per_key else (allowed, None)
        if not torch.compiler.is_compiling():
            self._whole = whole
        return whole

    def block(self, queries: slice, keys: slice, rows: slice | None = None) -> Tensor:
        """Return whether each of `queries` sees each of `keys`: bools [rows or 1, 1, queries or 1, keys + prefix]."""
        spec, past = self.spec, self.keys - self.queries
        if self.is_per_key and spec.real is None:
            return torch.ones(1, 1, dtype=torch.bool, device=self.device)
        if self.is_per_key and spec.real is not None:
            allowed = _rows(spec.real, rows)[:, None, None, keys]
        else:
            size = (1, 1, queries.stop - queries.start, keys.stop - keys.start)
            diagonal = past + queries.start - keys.start
            allowed = torch.ones(size, dtype=torch.bool, device=self.device)
            if spec.causal:
                allowed = allowed.tril_(diagonal)
            if self.window is not None:
                allowed = allowed.triu_(diagonal - self.window + 1)
                if spec.window_ahead is not None:
                    allowed = allowed.tril_(diagonal + spec.window_ahead - 1)
            own = slice(past + queries.start, past + queries.stop)
            if self._groups is not None:
                groups = _rows(self._groups, rows)
                allowed = allowed & (groups[:, None, own, None] == groups[:, None, None, keys])
            if spec.real is not None:
                real = _rows(spec.real, rows)
                is_real_query, is_real_key = real[:, None, own, None], real[:, None, None, keys]
                allowed = allowed & (is_real_key >= is_real_query if spec.causal else is_real_key == is_real_query)
        return F.pad(allowed, (0, spec.prefix), value=True) if spec.prefix else allowed


def _rows(x: Tensor, rows: slice | None) -> Tensor:
    return x if rows is None or len(x) == 1 else x[rows]


class Omitted(enum.Enum):
    """The type of `OMITTED`, the default of `attention_mask`. None cannot be, because it may mean full attention."""

    OMITTED = enum.auto()

    def __repr__(self) -> str:
        return "<omitted>"


OMITTED = Omitted.OMITTED


class KnownMask:
    """A mask tensor that hooks get, together with its description or its `KernelForm`, worked out once for a pass.

    Attention looks its mask up in the keyword `known_masks`, a list of these, to avoid reading it again in each layer.
    """

    def __init__(self, tensor: Tensor, description: DescribedMask | None) -> None:
        self._edits = 0
        if not (isinstance(tensor, LazyTensor) or torch.compiler.is_compiling()):
            if tensor.is_inference():
                with torch.inference_mode(False):  # inference tensors do not count their edits
                    tensor = tensor.clone()
            self._edits = edit_count(tensor)
        self.tensor, self.description = tensor, description
        self.kernel_form = kernel_form(tensor) if description is None else None

    def describes(self, mask: object) -> bool:
        """Whether `mask` is this very tensor, and no hook has edited it."""
        if mask is not self.tensor:
            return False
        if isinstance(mask, LazyTensor):
            return mask.description.is_current
        return torch.compiler.is_compiling() or edit_count(self.tensor) == self._edits


def described_mask(mask: object, known_masks: Sequence[KnownMask] = ()) -> DescribedMask | None:
    """Return the description of `mask` if it is lazy or among `known_masks`, and unedited. Otherwise return None."""
    if isinstance(mask, LazyTensor):
        description = description_of(mask)
        return description if isinstance(description, DescribedMask) else None
    for known in known_masks:
        if known.describes(mask):
            return known.description
    return None


def with_window(mask: Tensor, window: int, queries: int, keys: int, *, two_sided: bool = False) -> Tensor:
    """Return `mask` with a sliding window: each query sees at most the last `window` keys, including its own.

    A lazy mask stays lazy. `keys` counts the cached keys too, as `kw_args["key_positions"].size(1)` does. A window
    that is `two_sided` reaches as far ahead as it does back, and no further, as an encoder needs.
    """
    if window < 1:
        raise InputError(f"The window is {window}, but must hold at least the query's own key.")
    known = described_mask(mask)
    if known is not None and (known.queries, known.keys) == (queries, keys):
        narrowest = min(window, known.spec.window or window)
        ahead = min(window, known.spec.window_ahead or window) if two_sided else known.spec.window_ahead
        name = ("two-sided window" if two_sided else "window", window)
        return _derived(known, name, keys, lambda spec: replace(spec, window=narrowest, window_ahead=ahead))
    if keys <= window:
        return mask
    band = mask.new_ones(queries, keys).triu_(keys - queries - window + 1)
    return mask * (band.tril_(keys - queries + window - 1) if two_sided else band)


def window_of(mask: Tensor | None, kw_args: Mapping[str, Any]) -> int | None:
    """Return the sliding window that `with_window` gave `mask`, even if the text is still shorter than that.

    It is None if there is no window, if a hook has changed the mask in another way, and in compiled code.
    """
    known = described_mask(mask, kw_args.get("known_masks", ()))
    return None if known is None or known.spec.prefix else known.spec.window


def with_prefix(mask: Tensor, bias: Tensor | None, count: int, keys: int) -> tuple[Tensor, Tensor | None]:
    """Extend `mask` and `bias` (`log_attention_weights`) by `count` keys that every query sees, as for prefix tuning.

    The new keys come after the `keys` that there are, and have the bias 0. A lazy mask or bias stays lazy.
    """
    known = described_mask(mask)
    if known is not None and known.keys + known.spec.prefix == keys:
        mask = _derived(known, ("prefix", count), known.keys, lambda spec: replace(spec, prefix=spec.prefix + count))
    else:
        mask = F.pad(mask.expand(*mask.shape[:-1], keys), (0, count), value=1)
    lazy = described_bias(bias)
    if lazy is not None:
        bias = DescribedBias(lazy.function, lazy.tensors, lazy.queries, lazy.keys, lazy.prefix + count).tensor()
    elif bias is not None:
        bias = F.pad(bias.expand(*bias.shape[:-1], keys), (0, count))
    return mask, bias


def last_keys(x: Any, count: int) -> Any:
    """Cut a mask, a bias or `key_positions` to its last `count` keys. A lazy one stays lazy, and None stays None."""
    mask = described_mask(x)
    if mask is not None and not mask.spec.prefix and count >= mask.queries:
        if count >= mask.keys:
            return x
        return _derived(mask, ("last", count), count, lambda spec: _last_of_spec(spec, count))
    if x is None or x.dim() == 0 or x.size(-1) <= count:
        return x
    bias = described_bias(x)
    if bias is None or bias.prefix:
        return x[..., -count:]
    function, dropped = bias.function, bias.keys - count

    def block(queries: slice, keys: slice, *tensors: Tensor) -> Tensor:
        return function(queries, slice(keys.start + dropped, keys.stop + dropped), *tensors)

    return lazy_bias(block, bias.queries, count, *bias.tensors)


def last_queries(mask: Tensor, count: int) -> Tensor:
    """Cut a mask to its last `count` queries. A lazy one stays lazy."""
    known = described_mask(mask)
    if known is None:
        return mask[..., -count:, :]
    return LazyTensor(DescribedMask(known.spec, count, known.keys, known.dtype, known.device))


def _last_of_spec(spec: MaskSpec, count: int) -> MaskSpec:
    real, documents = (None if x is None else x[:, -count:] for x in (spec.real, spec.documents))
    return replace(spec, real=real, documents=documents, layout=None)


def _derived(mask: DescribedMask, name: tuple[str, int], keys: int, change: Callable[[MaskSpec], MaskSpec]) -> Tensor:
    """Return a lazy mask with `change` applied to the spec. The layers of a pass share it, unless one edits it."""
    found = mask.derived.get(name)
    if found is None or not found.description.is_current:
        found = LazyTensor(DescribedMask(change(mask.spec), mask.queries, keys, mask.dtype, mask.device))
        mask.derived[name] = found
    return found


def needs_layout(spec: MaskSpec, queries: int, keys: int) -> bool:
    """Whether to call `with_layout` on `spec`. For a few new tokens over a cache, its host sync is not worth it."""
    if spec.layout is not None or queries == 1 or (queries < keys and is_short(queries, keys)):
        return False
    marks = [x for x in (spec.real, spec.documents) if x is not None]
    return len(marks) > 0 and all(map(can_read, marks))


def mask_from(spec: MaskSpec, queries: int, keys: int, dtype: torch.dtype, device: torch.device) -> KnownMask:
    """Return the mask that `spec` describes, as a lazy tensor where possible. This makes at most one host sync."""
    if needs_layout(spec, queries, keys):
        spec = with_layout(spec)
    spec = simplified(spec).to(device)
    description = DescribedMask(spec, queries, keys, dtype, device)
    return KnownMask(LazyTensor(description) if can_defer() else description.build(), description)


def mask_from_tensor(mask: Tensor, queries: int, keys: int) -> KnownMask:
    """Wrap a mask that the caller built. If it is full or causal it gets a description, so attention can skip it."""
    if not can_read(mask):
        return KnownMask(mask, None)
    is_full = mask.all()
    if mask.shape[-2:] == (queries, keys):
        is_causal = (mask == mask.new_ones(queries, keys).tril_(keys - queries)).all()
    else:
        is_causal = torch.zeros_like(is_full)
    full, causal = torch.stack([is_full, is_causal]).tolist()
    if not (full or causal) or mask.size(-1) not in (1, keys) or mask.size(-2) not in (1, queries):
        return KnownMask(mask, None)
    return KnownMask(mask, DescribedMask(MaskSpec(causal=not full), queries, keys, mask.dtype, mask.device))
