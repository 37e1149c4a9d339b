"""One table that turns Hugging Face's tensor names and layouts into ours, and back."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from sat.checkpoint.layouts import Layout, Rename, unstacked
from sat.checkpoint.source import LazyTensor, TensorSource
from sat.errors import CheckpointError

#: From our name, or a tuple of them for a `Split`, to their name or a `Layout`.
Rules = Mapping[Any, Any]


def under(ours: str, theirs: str, rules: Rules) -> dict[Any, Any]:
    """`rules`, with a prefix on the names of each side."""
    return {
        tuple(ours + name for name in _several(names)): _layout(layout).renamed(lambda name: theirs + name)
        for names, layout in rules.items()
    }


@dataclass(frozen=True)
class Counterparts:
    """Tensors of ours and of theirs that hold the same values."""

    ours: tuple[str, ...]
    theirs: tuple[str, ...]
    layout: Layout


@dataclass(frozen=True)
class NameMap:
    """The first rule that fits a name applies. A module's name covers its weight and its bias.

    In a name, `{i}` stands for a layer's number, `{next}` for that plus one, and `{e}` for an expert's.
    """

    rules: Rules
    #: What a checkpoint of the bare backbone leaves off its names, and whether to write such a one.
    prefix: str = ""
    bare: bool = False
    #: Their tensors that the model has no use for, such as stored causal masks.
    ignored: Sequence[str] = ()
    #: Their tensors that only repeat another of theirs, each with that one.
    copies: Mapping[str, str] = field(default_factory=dict)
    #: Older spellings of parts of their names, each with the present one.
    spellings: Mapping[str, str] = field(default_factory=dict)
    #: Parts of their names in files, each with what transformers calls it in memory. PEFT's files use the second.
    live: Mapping[str, str] = field(default_factory=dict)
    #: Their tensors [experts, rows, width], each with the names that an expert's runs of rows have in other files.
    stacks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: Our tensors that their files leave out because they are tied, each with the one that it stands for.
    ties: Mapping[str, str] = field(default_factory=dict)
    #: Our tensors that their files leave out because the config implies them.
    implied: Mapping[str, LazyTensor] = field(default_factory=dict)
    #: Their tensors that we lack, at values that have no effect.
    neutral: Mapping[str, LazyTensor] = field(default_factory=dict)
    #: Our modules that a file may hold although its own head does not use them.
    spare: tuple[str, ...] = ()

    def to_ours(self, tensors: TensorSource) -> dict[str, LazyTensor]:
        """A name that no rule covers is kept, so that the loader reports it."""
        spelt: dict[str, LazyTensor] = {}
        tensors = self._without_stacks(tensors)
        for name, tensor in tensors.items():
            full = self._full_name(name)
            spelt[name if full != name and (full in tensors or full in spelt) else full] = tensor
        for name, original in self.copies.items():
            if name in spelt and not (repeat := spelt.pop(name)).equals(spelt.setdefault(original, repeat)):
                raise CheckpointError(f"The config ties {name} to {original}, but they differ. Correct the config.")
        result = dict(self.implied)
        for name, tensor in spelt.items():
            if self._is_ignored(name):
                continue
            found = self._find(name, theirs=True)
            stored = [spelt[other] for other in found.theirs if other in spelt] if found else []
            if found is None or not found.layout.is_complete(len(stored)):
                result[name] = tensor
            elif found.ours[0] not in result:
                result |= zip(found.ours, _converted(found, stored), strict=True)
        for alias, main in self.ties.items():  # a writer keeps either name of a tied pair
            if alias in result and main not in result:
                result[main] = result.pop(alias)
        return result

    def to_theirs(self, tensors: TensorSource) -> tuple[dict[str, LazyTensor], list[str]]:
        """Their tensors, and those of our names that have no place among them."""
        result, uncovered = {self._written(name): tensor for name, tensor in self.neutral.items()}, []
        for name, tensor in tensors.items():
            found = self.of_ours(name)
            if name in self.implied:
                uncovered += [] if _is_close(tensor, self.implied[name]) else [name]
            elif found is None or any(other not in tensors for other in found.ours):
                uncovered.append(name)
            elif name == found.ours[0]:
                result |= zip(found.theirs, found.layout.to_theirs([tensors[o] for o in found.ours]), strict=True)
        return result, uncovered

    def of_ours(self, name: str) -> Counterparts | None:
        found = self._find(name, theirs=False)
        return found and Counterparts(found.ours, tuple(map(self._written, found.theirs)), found.layout)

    def of_theirs(self, name: str) -> tuple[Counterparts, int] | None:
        """With the place of `name`, in any spelling, among their names."""
        name = self._full_name(name)
        found = self._find(name, theirs=True)
        return (found, found.theirs.index(name)) if found else None

    def live_name(self, theirs: str) -> str:
        return _replaced(theirs, self.live.items())

    def _without_stacks(self, tensors: TensorSource) -> dict[str, LazyTensor]:
        result = dict(tensors)
        for (pattern, names), name in itertools.product(self.stacks.items(), tensors):
            match = _compiled(pattern).fullmatch(self.prefix + name.removeprefix(self.prefix))
            if match is None:
                continue
            try:
                experts = unstacked(tensors[name], len(names))
            except ValueError as error:
                raise CheckpointError(f"Cannot read {name} {list(tensors[name].shape)}: {error}.") from None
            own = {
                n.format(i=match["i"], e=e): t for e, one in enumerate(experts) for n, t in zip(names, one, strict=True)
            }
            if not own.keys() & result.keys():  # stored twice, the stack stays, and the loader reports it
                del result[name]
                result |= own
        return result

    def _written(self, name: str) -> str:
        return name.removeprefix(self.prefix) if self.bare else name

    def _full_name(self, name: str) -> str:
        spelt = _replaced(name, self.spellings.items())
        stored = _replaced(spelt, [(live, part) for part, live in self.live.items()])
        known = (prefix + one for one in (spelt, stored) for prefix in ("", self.prefix))
        return next((full for full in known if self._is_ignored(full) or self._find(full, theirs=True)), name)

    def _is_ignored(self, name: str) -> bool:
        return any(_compiled(pattern).fullmatch(name) for pattern in self.ignored)

    def _find(self, name: str, *, theirs: bool) -> Counterparts | None:
        for ours, layout in self._pairs:
            for pattern in layout.names if theirs else ours:
                if match := _compiled(pattern).fullmatch(name):
                    return Counterparts(_filled(ours, match), _filled(layout.names, match), layout)
        return None

    @functools.cached_property
    def _pairs(self) -> list[tuple[tuple[str, ...], Layout]]:
        return [(_several(ours), _layout(theirs)) for ours, theirs in self.rules.items()]


def _replaced(name: str, pairs: Iterable[tuple[str, str]]) -> str:
    """Only what stands between dots is replaced."""
    for old, new in pairs:
        name = f".{name}.".replace(f".{old}.", f".{new}.")[1:-1]
    return name


def _several(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


def _layout(theirs: str | Layout) -> Layout:
    return Rename(theirs) if isinstance(theirs, str) else theirs


def _converted(found: Counterparts, stored: list[LazyTensor]) -> list[LazyTensor]:
    try:
        return found.layout.to_ours(stored)
    except ValueError as error:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in zip(found.theirs, stored, strict=False))
        raise CheckpointError(f"Cannot read {shapes}: {error}.") from None


def _is_close(tensor: LazyTensor, implied: LazyTensor) -> bool:
    rounding = max(torch.finfo(tensor.dtype).eps, 1e-5)
    floor = torch.finfo(tensor.dtype).tiny * rounding
    return tensor.shape == implied.shape and torch.allclose(
        tensor.read().cpu().float(), implied.read(), rounding, floor
    )


def _filled(patterns: tuple[str, ...], match: re.Match[str]) -> tuple[str, ...]:
    slots = match.groupdict()
    layer = int(slots["next"]) - 1 if "next" in slots else int(slots.get("i", 0))
    return tuple(pattern.format(i=layer, next=layer + 1, e=slots.get("e")) + match["end"] for pattern in patterns)


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    numbered = re.sub(r"\\\{(i|next|e)\\\}", r"(?P<\1>0|[1-9][0-9]{0,5})", re.escape(pattern))
    return re.compile(numbered + r"(?P<end>\.weight|\.bias|)")
