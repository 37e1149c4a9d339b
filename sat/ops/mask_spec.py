"""An attention mask as a description, whose size is linear in the length: causal, padding, documents, a window."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.ops.lazy import Description, LazyTensor

EVERY_ROW = slice(None)
#: A mask as bools in which no row is empty, and which rows [..., queries, 1] were not empty at first (None: all).
KernelForm = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class Layout:
    """Where padding and documents lie, as Python values, so that no layer has to wait for the device."""

    has_padding: bool
    is_packed: bool
    #: For each row, the lengths of the runs of positions that attend only among themselves.
    segments: tuple[tuple[int, ...], ...]
    #: Whether padding lies between the real tokens of a segment, which then needs a mask of its own.
    has_gaps: bool


@dataclass(frozen=True, eq=False)
class MaskSpec:
    """Which keys each query sees. The queries are the last of the keys.

    A real token sees only real tokens of its own document. What a pad sees changes no real token, so it is whatever
    costs least: under a causal mask, all that precedes it back to the padding on the left. A batch that is padded on
    the right then has the plain causal mask.
    """

    #: [batch or 1, keys], bool: which keys are not padding. None if all are real.
    real: Tensor | None = None
    causal: bool = True
    #: [batch or 1, keys]: the number of each key's document, counted from 0 along the row.
    documents: Tensor | None = None
    #: A query sees no further back than this many keys, its own among them.
    window: int | None = None
    #: The number of further keys, after all others, that every query sees.
    prefix: int = 0
    #: Set by `with_layout`.
    layout: Layout | None = None

    def to(self, device: torch.device) -> "MaskSpec":
        real, documents = (None if x is None else x.to(device) for x in (self.real, self.documents))
        return (
            self if real is self.real and documents is self.documents else replace(self, real=real, documents=documents)
        )


def to_host(*tensors: Tensor | None) -> list[Tensor | None]:
    """The tensors on the CPU, for one wait for the device and not one each."""
    remote = [x for x in tensors if x is not None and not x.is_cpu]
    if not remote:
        return list(tensors)
    joined = torch.cat([x.detach().flatten().to(remote[0].device) for x in remote]).cpu()
    parts = iter(joined.split([x.numel() for x in remote]))
    return [x if x is None or x.is_cpu else next(parts).view(x.shape).to(x.dtype) for x in tensors]


def with_layout(spec: MaskSpec, on_host: MaskSpec | None = None) -> MaskSpec:
    """`spec` with its `layout`. This waits for the device, unless `on_host` is a copy of `spec` on the CPU."""
    source = on_host or spec
    real, documents = to_host(source.real, source.documents)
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
    return replace(spec, layout=Layout(has_padding, is_packed, segments, has_gaps))


def simplified(spec: MaskSpec) -> MaskSpec:
    """Without a padding mask that pads nothing, or documents that fill their rows, if the layout shows so."""
    if spec.layout is None:
        return spec
    real = spec.real if spec.layout.has_padding else None
    return replace(spec, real=real, documents=spec.documents if spec.layout.is_packed else None)


def _groups(real: Tensor | None, documents: Tensor | None) -> Tensor | None:
    """[batch, keys]: attention stays among equal numbers. Each document has one, and so has the padding on the left."""
    if real is None:
        return documents
    has_begun = real.cumsum(-1).clamp(max=1)
    return has_begun if documents is None else 2 * documents + has_begun


def kernel_form(mask: Tensor) -> KernelForm:
    """Open the rows that are wholly blocked, since kernels differ in what they give for those."""
    allowed = mask if mask.dtype is torch.bool else mask != 0
    sees = allowed.any(-1, keepdim=True)
    return allowed | ~sees, sees


class DescribedMask(Description):
    """A `MaskSpec` for so many queries and keys. `keys` does not count the prefix."""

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
        """All of the mask as the kernel takes it, made once for the layers of a pass."""
        if self._whole is not None:
            return self._whole
        allowed = self.block(slice(0, self.queries), slice(0, self.keys))
        whole = kernel_form(allowed) if self.is_per_key else (allowed, None)  # otherwise each query sees itself
        if not torch.compiler.is_compiling():
            self._whole = whole
        return whole

    def block(self, queries: slice, keys: slice, rows: slice | None = None) -> Tensor:
        """[rows or 1, 1, queries or 1, keys + prefix], bool: whether each of `queries` sees each of `keys`."""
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
