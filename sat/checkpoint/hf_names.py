"""Converts tensor names and layouts between Hugging Face (HF) and sat, in both directions from one table.

A `NameMap` holds the table. Where a tensor needs more than a new name, its rule is a `Layout`, such as `Concat` for
separate Q, K and V weights.
"""

import copy
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Self

import torch

from sat.checkpoint.lazy_tensor import Box, LazyTensor, Part, TensorSource, assemble
from sat.errors import CheckpointError

Tensors = list[LazyTensor]


class Layout:
    """The base class for the ways in which HF's tensors `names` can hold the values of sat's tensors.

    The conversions are lazy, and each is the inverse of the other.
    """

    def __init__(self, *names: str) -> None:
        self.names = names

    def to_sat(self, hf_tensors: Tensors) -> Tensors:
        """Convert HF's tensors, in the order of `names`, to sat's. Raises ValueError if their shapes do not fit."""
        return hf_tensors

    def to_hf(self, sat_tensors: Tensors) -> Tensors:
        """Convert sat's tensors to HF's, in the order of `names`."""
        return sat_tensors

    def is_complete(self, stored: int) -> bool:
        """Return whether a file that has `stored` of the tensors in `names` has enough to convert."""
        return stored == len(self.names)

    def renamed(self, rename: Callable[[str], str]) -> Self:
        """Return a copy of this layout with `rename` applied to each HF name."""
        twin = copy.copy(self)
        twin.names = tuple(map(rename, self.names))
        return twin


class Rename(Layout):
    """The HF tensor is sat's tensor under another name. A plain string in a rule means this."""


class Transpose(Layout):
    """HF stores the weight as [in, out], and sat as [out, in]. A bias under the same rule is unchanged."""

    def to_sat(self, hf_tensors: Tensors) -> Tensors:
        return [hf_tensors[0].transposed()]

    def to_hf(self, sat_tensors: Tensors) -> Tensors:
        return [sat_tensors[0].transposed()]


class Either(Layout):
    """HF stores one tensor under any of several names. Loading takes the first that exists; export writes all."""

    def is_complete(self, stored: int) -> bool:
        return stored > 0

    def to_sat(self, hf_tensors: Tensors) -> Tensors:
        return hf_tensors[:1]

    def to_hf(self, sat_tensors: Tensors) -> Tensors:
        return sat_tensors * len(self.names)


class Concat(Layout):
    """Several HF tensors, such as Q, K and V, are concatenated along dimension 0 to make one sat tensor.

    `ratios` are their relative numbers of rows, if those differ.
    """

    def __init__(self, *names: str, ratios: Sequence[int] | None = None) -> None:
        super().__init__(*names)
        self.ratios = ratios or [1] * len(names)

    def to_sat(self, hf_tensors: Tensors) -> Tensors:
        whole = _concatenate(hf_tensors)
        if [part.shape for part in _split_rows(whole, self.ratios)] != [part.shape for part in hf_tensors]:
            raise ValueError(f"by the config, their rows should be in the ratio {':'.join(map(str, self.ratios))}")
        return [whole]

    def to_hf(self, sat_tensors: Tensors) -> Tensors:
        return _split_rows(sat_tensors[0], self.ratios)


class Split(Layout):
    """One HF tensor is split in half along dimension 0 to make two sat tensors, such as an MLP's gate and input."""

    def to_sat(self, hf_tensors: Tensors) -> Tensors:
        return _split_rows(hf_tensors[0], [1, 1])

    def to_hf(self, sat_tensors: Tensors) -> Tensors:
        return [_concatenate(sat_tensors)]


class ByHead(Layout):
    """HF interleaves a fused QKV projection by head, as [heads, 3, head size]. sat orders it [3, heads, head size]."""

    def __init__(self, name: str, *, heads: int) -> None:
        super().__init__(name)
        self.heads = heads

    def to_sat(self, hf_tensors: Tensors) -> Tensors:
        return [_regrouped(hf_tensors[0], self.heads, 3)]

    def to_hf(self, sat_tensors: Tensors) -> Tensors:
        return [_regrouped(sat_tensors[0], 3, self.heads)]


class Rows(Layout):
    """HF tensors of [1, rows, width], such as a class token, are stacked into one sat table of [total rows, width].

    With `dims=1`, each HF tensor is a single row of shape [width].
    """

    def __init__(self, *names: str, dims: int = 3) -> None:
        super().__init__(*names)
        self.dims = dims

    def to_sat(self, hf_tensors: Tensors) -> Tensors:
        if any(len(part.shape) != self.dims or math.prod(part.shape[:-2]) != 1 for part in hf_tensors):
            raise ValueError(f"the shape should be {'[width]' if self.dims == 1 else '[1, rows, width]'}")
        return [_concatenate([_with_dims(part, 2) for part in hf_tensors])]

    def to_hf(self, sat_tensors: Tensors) -> Tensors:
        return [_with_dims(part, self.dims) for part in _split_rows(sat_tensors[0], [1] * len(self.names))]


def unstacked(tensor: LazyTensor, parts: int) -> list[Tensors]:
    """Split a stack of expert weights [experts, rows, width] into `parts` matrices of equal height for each expert."""
    if len(tensor.shape) != 3:
        raise ValueError("the shape should be [experts, rows, width]")
    slabs = _split_rows(tensor, [1] * max(1, tensor.shape[0]))
    return [_split_rows(_with_dims(slab, 2), [1] * parts) for slab in slabs]


def _concatenate(tensors: Tensors) -> LazyTensor:
    """Concatenate lazy tensors along dimension 0."""
    for part in tensors:
        if not part.shape or part.shape[1:] != tensors[0].shape[1:] or part.dtype != tensors[0].dtype:
            raise ValueError("they should have one width and one type")
    ends = list(accumulate(part.shape[0] for part in tensors))
    parts = [Part(part, 0, part.shape[0], end - part.shape[0]) for part, end in zip(tensors, ends, strict=True)]
    return assemble((ends[-1], *tensors[0].shape[1:]), 0, parts)


def _split_rows(tensor: LazyTensor, ratios: Sequence[int]) -> Tensors:
    """Split a lazy tensor along dimension 0 into parts whose heights have the given ratios."""
    unit = _block_height(tensor, sum(ratios))
    return [
        assemble((unit * ratio, *tensor.shape[1:]), 0, [Part(tensor, unit * (end - ratio), unit * ratio, 0)])
        for ratio, end in zip(ratios, accumulate(ratios), strict=True)
    ]


def _regrouped(tensor: LazyTensor, outer: int, inner: int) -> LazyTensor:
    """Treat the rows as a grid of [outer, inner] equal blocks, and reorder them to [inner, outer]."""
    unit = _block_height(tensor, outer * inner)
    parts = [
        Part(tensor, (a * inner + b) * unit, unit, (b * outer + a) * unit) for a in range(outer) for b in range(inner)
    ]
    return assemble(tensor.shape, 0, parts)


def _block_height(tensor: LazyTensor, blocks: int) -> int:
    """Return the height of one of `blocks` equal blocks of rows, or raise ValueError if they do not divide."""
    if not tensor.shape or not tensor.shape[0] or tensor.shape[0] % blocks:
        raise ValueError(f"by the config, the rows should make {blocks} equal blocks")
    return tensor.shape[0] // blocks


def _with_dims(tensor: LazyTensor, dims: int) -> LazyTensor:
    """Add or drop leading dimensions of size 1, until the tensor has `dims` dimensions."""

    def fetch(box: Box) -> torch.Tensor:
        inner = ((slice(0, 1),) * len(tensor.shape) + box)[-len(tensor.shape) :]
        return tensor.fetch(inner).reshape([edge.stop - edge.start for edge in box])

    return LazyTensor(((1,) * dims + tensor.shape)[-dims:], tensor.dtype, fetch)


#: Maps a sat name (for a `Split`, a tuple of two) to an HF name or a `Layout`.
Rules = Mapping[Any, Any]


def under(ours: str, theirs: str, rules: Rules) -> dict[Any, Any]:
    """Return `rules` with the prefix `ours` put before each sat name, and `theirs` before each HF name."""
    return {
        tuple(ours + name for name in _as_tuple(names)): _as_layout(layout).renamed(lambda name: theirs + name)
        for names, layout in rules.items()
    }


@dataclass(frozen=True)
class Counterparts:
    """One rule applied to concrete names: the sat tensors, the HF tensors, and the layout that relates them."""

    sat_names: tuple[str, ...]
    hf_names: tuple[str, ...]
    layout: Layout


@dataclass(frozen=True)
class NameMap:
    """The table that converts a state dict between HF's tensor names and layouts and sat's.

    `rules` maps a sat name to an HF name or a `Layout`, and the first rule that fits applies. A rule for a module
    covers both its weight and its bias. In a name, `{i}` stands for a layer's index, `{next}` for that plus one, and
    `{e}` for an expert's index.
    """

    rules: Rules
    #: The prefix, such as "model.", that HF's names lack in a checkpoint of the backbone without a head.
    prefix: str = ""
    #: Whether an export leaves that prefix off.
    bare: bool = False
    #: HF tensors that the model has no use for, such as stored causal masks.
    ignored: Sequence[str] = ()
    #: HF tensors that duplicate another HF tensor, each mapped to that one. A copy that differs is an error.
    copies: Mapping[str, str] = field(default_factory=dict)
    #: Older spellings of components of HF names, each mapped to the current one.
    spellings: Mapping[str, str] = field(default_factory=dict)
    #: Components of names in HF files, each mapped to its name in a loaded transformers model, which PEFT files use.
    live: Mapping[str, str] = field(default_factory=dict)
    #: HF tensors of [experts, rows, width], each mapped to the per-expert names that its rows are split into.
    stacks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: sat tensors that HF files leave out because they are tied, each mapped to the tensor that it is tied to.
    ties: Mapping[str, str] = field(default_factory=dict)
    #: sat tensors that HF files leave out because the config implies them, each with its value.
    implied: Mapping[str, LazyTensor] = field(default_factory=dict)
    #: HF tensors that sat lacks, each with a value that has no effect, for an export to write.
    neutral: Mapping[str, LazyTensor] = field(default_factory=dict)
    #: sat modules, such as a pooler, that a file may hold although its own task head does not use them.
    spare: tuple[str, ...] = ()

    def to_sat(self, tensors: TensorSource) -> dict[str, LazyTensor]:
        """Convert an HF state dict to sat's. A name that no rule covers is kept, so that the loader reports it."""
        normalised: dict[str, LazyTensor] = {}
        tensors = self._without_stacks(tensors)
        for name, tensor in tensors.items():
            full = self._full_name(name)
            if full != name and (full in tensors or full in normalised):
                normalised[name] = tensor  # it is stored under two spellings: keep both, so that the loader reports one
            else:
                normalised[full] = tensor
        for name, original in self.copies.items():
            if name not in normalised:
                continue
            duplicate = normalised.pop(name)
            if not duplicate.equals(normalised.setdefault(original, duplicate)):
                raise CheckpointError(f"The config ties {name} to {original}, but they differ. Correct the config.")
        result = dict(self.implied)
        for name, tensor in normalised.items():
            if self._is_ignored(name):
                continue
            found = self._find(name, is_hf=True)
            stored = [normalised[other] for other in found.hf_names if other in normalised] if found else []
            if found is None or not found.layout.is_complete(len(stored)):
                result[name] = tensor
            elif found.sat_names[0] not in result:
                result |= zip(found.sat_names, _converted(found, stored), strict=True)
        for alias, main in self.ties.items():  # a file may store a tied pair under either of its names
            if alias in result and main not in result:
                result[main] = result.pop(alias)
        return result

    def to_hf(self, tensors: TensorSource) -> tuple[dict[str, LazyTensor], list[str]]:
        """Convert a sat state dict to HF's. Also return the sat names that HF's format has no place for."""
        result = {self._written(name): tensor for name, tensor in self.neutral.items()}
        uncovered = []
        for name, tensor in tensors.items():
            found = self.match_sat_name(name)
            if name in self.implied:
                if not _is_close(tensor, self.implied[name]):
                    uncovered.append(name)
            elif found is None or any(other not in tensors for other in found.sat_names):
                uncovered.append(name)
            elif name == found.sat_names[0]:
                result |= zip(found.hf_names, found.layout.to_hf([tensors[o] for o in found.sat_names]), strict=True)
        return result, uncovered

    def match_sat_name(self, name: str) -> Counterparts | None:
        """Return the rule that covers a sat tensor or module, with its names filled in, or None."""
        found = self._find(name, is_hf=False)
        if found is None:
            return None
        return Counterparts(found.sat_names, tuple(map(self._written, found.hf_names)), found.layout)

    def match_hf_name(self, name: str) -> tuple[Counterparts, int] | None:
        """Return the rule that covers an HF name in any of its spellings, and the name's index in it. Or None."""
        name = self._full_name(name)
        found = self._find(name, is_hf=True)
        return (found, found.hf_names.index(name)) if found else None

    def live_name(self, hf_name: str) -> str:
        """Convert a name as HF's files spell it to the name of that module in a loaded transformers model."""
        return _replaced(hf_name, self.live.items())

    def _without_stacks(self, tensors: TensorSource) -> dict[str, LazyTensor]:
        """Replace each tensor that stacks all of a layer's experts with one tensor for each expert."""
        result = dict(tensors)
        for (pattern, names), name in itertools.product(self.stacks.items(), tensors):
            match = _compiled(pattern).fullmatch(self.prefix + name.removeprefix(self.prefix))
            if match is None:
                continue
            try:
                experts = unstacked(tensors[name], len(names))
            except ValueError as error:
                raise CheckpointError(f"Cannot read {name} {list(tensors[name].shape)}: {error}.") from None
            separate = {}
            for index, matrices in enumerate(experts):
                for template, matrix in zip(names, matrices, strict=True):
                    separate[template.format(i=match["i"], e=index)] = matrix
            if not separate.keys() & result.keys():  # if a file has both forms, the loader reports the stack
                del result[name]
                result |= separate
        return result

    def _written(self, name: str) -> str:
        """Return an HF name as an export spells it, which for a bare backbone is without the prefix."""
        return name.removeprefix(self.prefix) if self.bare else name

    def _full_name(self, name: str) -> str:
        """Normalise an HF name to the spelling that the rules use. A name that no rule covers is unchanged."""
        normalised = _replaced(name, self.spellings.items())
        stored = _replaced(normalised, [(live, part) for part, live in self.live.items()])
        known = (prefix + one for one in (normalised, stored) for prefix in ("", self.prefix))
        return next((full for full in known if self._is_ignored(full) or self._find(full, is_hf=True)), name)

    def _is_ignored(self, name: str) -> bool:
        return any(_compiled(pattern).fullmatch(name) for pattern in self.ignored)

    def _find(self, name: str, *, is_hf: bool) -> Counterparts | None:
        """Return the first rule that matches `name`, which is an HF name if `is_hf` is set and else a sat name."""
        for sat_side, layout in self._pairs:
            for pattern in layout.names if is_hf else sat_side:
                if match := _compiled(pattern).fullmatch(name):
                    return Counterparts(_filled(sat_side, match), _filled(layout.names, match), layout)
        return None

    @functools.cached_property
    def _pairs(self) -> list[tuple[tuple[str, ...], Layout]]:
        return [(_as_tuple(sat_side), _as_layout(hf_side)) for sat_side, hf_side in self.rules.items()]


def _replaced(name: str, pairs: Iterable[tuple[str, str]]) -> str:
    """Apply `(old, new)` replacements to a dotted name, matching whole components only."""
    for old, new in pairs:
        name = f".{name}.".replace(f".{old}.", f".{new}.")[1:-1]
    return name


def _as_tuple(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


def _as_layout(hf_side: str | Layout) -> Layout:
    return Rename(hf_side) if isinstance(hf_side, str) else hf_side


def _converted(found: Counterparts, stored: list[LazyTensor]) -> list[LazyTensor]:
    try:
        return found.layout.to_sat(stored)
    except ValueError as error:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in zip(found.hf_names, stored, strict=False))
        raise CheckpointError(f"Cannot read {shapes}: {error}.") from None


def _is_close(tensor: LazyTensor, implied: LazyTensor) -> bool:
    """Return whether a tensor equals the value that the config implies for it, up to its dtype's rounding."""
    rounding = max(torch.finfo(tensor.dtype).eps, 1e-5)
    floor = torch.finfo(tensor.dtype).tiny * rounding
    return tensor.shape == implied.shape and torch.allclose(
        tensor.read().cpu().float(), implied.read(), rounding, floor
    )


def _filled(patterns: tuple[str, ...], match: re.Match[str]) -> tuple[str, ...]:
    """Fill the layer index, the expert index and the `.weight` or `.bias` ending of `match` into `patterns`."""
    slots = match.groupdict()
    layer = int(slots["next"]) - 1 if "next" in slots else int(slots.get("i", 0))
    return tuple(pattern.format(i=layer, next=layer + 1, e=slots.get("e")) + match["end"] for pattern in patterns)


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """Compile a name with `{i}`, `{next}` and `{e}` to a regex that also accepts a final `.weight` or `.bias`."""
    numbered = re.sub(r"\\\{(i|next|e)\\\}", r"(?P<\1>0|[1-9][0-9]{0,5})", re.escape(pattern))
    return re.compile(numbered + r"(?P<end>\.weight|\.bias|)")
