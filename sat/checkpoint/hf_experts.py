"""Name rules for stacked experts, in both of the layouts that Hugging Face (HF) files have.

sat keeps one projection of all of a layer's experts in one matrix, [experts * outputs, inputs]. A loaded transformers
model has `gate_up_proj` and `down_proj`, each [experts, rows, width]. Some families' files hold those two, and others
hold three matrices for each expert.
"""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from sat.checkpoint.hf_names import Layout, NameMap, Tensors
from sat.checkpoint.lazy_tensor import Box, LazyTensor, TensorSource
from sat.errors import CheckpointError

#: Each stack of transformers, with the matrices that one expert has in it, by HF's names and by sat's.
STACKS = {
    "gate_up_proj": {"gate_proj": "dense_h_to_4h_gate", "up_proj": "dense_h_to_4h"},
    "down_proj": {"down_proj": "dense_4h_to_h"},
}
_ONE_EXPERT = re.compile(r"(.*\.experts\.)(0|[1-9][0-9]{0,5})\.(\w+)\.weight")
#: For each stack, the usual names of one expert's matrices in a file.
_MATRICES = {stack: tuple(parts) for stack, parts in STACKS.items()}
_STACK = re.compile(r"(.*\.experts\.)(gate_up_proj|down_proj)")

Matrices = Mapping[str, tuple[str, ...]]


class Stacked(Layout):
    """One HF tensor [experts, parts * rows, ...] makes `parts` sat tensors of [experts * rows, ...].

    With `transposed`, HF's weight is [experts, width, parts * rows]. With `interleaved`, the parts' rows alternate.
    """

    def __init__(
        self, name: str, *, experts: int, parts: int = 1, transposed: bool = False, interleaved: bool = False
    ) -> None:
        super().__init__(name)
        self.experts, self.parts, self.transposed, self.interleaved = experts, parts, transposed, interleaved

    def to_sat(self, hf_tensors: Tensors) -> Tensors:
        stack = self._oriented(hf_tensors[0])
        if len(stack.shape) not in (2, 3) or stack.shape[0] != self.experts or stack.shape[1] % self.parts:
            raise ValueError(f"by the config, it should stack {self.experts} experts, each in {self.parts} parts")
        return [self._part_of(stack, part) for part in range(self.parts)]

    def to_hf(self, sat_tensors: Tensors) -> Tensors:
        first = sat_tensors[0]
        if first.shape[0] % self.experts or any(part.shape != first.shape for part in sat_tensors):
            raise ValueError(f"the experts' matrices should be equal, and have {self.experts} equal blocks of rows")
        rows = first.shape[0] // self.experts

        def fetch(box: Box) -> torch.Tensor:
            span = (slice(box[0].start * rows, box[0].stop * rows), *box[2:])
            parts = [part.fetch(span).unflatten(0, (-1, rows)) for part in sat_tensors]
            return torch.stack(parts, 2 if self.interleaved else 1).flatten(1, 2)[:, box[1]]

        return [self._oriented(LazyTensor((self.experts, self.parts * rows, *first.shape[1:]), first.dtype, fetch))]

    def _oriented(self, stack: LazyTensor) -> LazyTensor:
        """Swap the last two dimensions of a transposed weight."""
        if not self.transposed or len(stack.shape) != 3:
            return stack
        experts, rows, width = stack.shape
        return LazyTensor((experts, width, rows), stack.dtype, lambda box: stack.fetch((box[0], box[2], box[1])).mT)

    def _part_of(self, stack: LazyTensor, part: int) -> LazyTensor:
        rows = stack.shape[1] // self.parts

        def of_expert(expert: int, start: int, stop: int, rest: Box) -> torch.Tensor:
            one = slice(expert, expert + 1)
            if self.interleaved:
                return stack.fetch((one, slice(start * self.parts, stop * self.parts), *rest))[0, part :: self.parts]
            return stack.fetch((one, slice(part * rows + start, part * rows + stop), *rest))[0]

        def fetch(box: Box) -> torch.Tensor:
            return _joined([of_expert(*span, box[1:]) for span in _spans(box[0], rows)])

        return LazyTensor((self.experts * rows, *stack.shape[2:]), stack.dtype, fetch)


@dataclass(frozen=True)
class ExpertsNameMap(NameMap):
    """A `NameMap` whose rules name the stacks, and which also reads and writes a matrix for each expert."""

    #: Whether an export writes a matrix for each expert.
    apart: bool = False
    #: For each stack, the names of one expert's matrices.
    matrices: Matrices = dataclasses.field(default_factory=_MATRICES.copy)

    def to_sat(self, tensors: TensorSource) -> dict[str, LazyTensor]:
        return super().to_sat(_stack_experts(tensors, self.matrices))

    def to_hf(self, tensors: TensorSource) -> tuple[dict[str, LazyTensor], list[str]]:
        converted, uncovered = super().to_hf(tensors)
        return _unstack_experts(converted, self.matrices) if self.apart else converted, uncovered


def with_experts(
    names: NameMap,
    ours: str,
    theirs: str,
    count: int,
    *,
    apart: bool,
    matrices: Matrices = _MATRICES,
    transposed: bool = False,
    interleaved: bool = False,
) -> NameMap:
    """Return `names` with rules for `count` stacked experts, whose names start with `ours` in sat and `theirs` in HF.

    Both layouts are read, and `apart` says whether an export writes a matrix for each expert. `matrices` has their
    names, if they are not the usual ones. The other options are those of `Stacked`.
    """
    rules = dict(names.rules)
    for stack, parts in STACKS.items():
        for ending, hf_ending in ((".weight", ""), (".bias", "_bias")):
            layout = Stacked(
                theirs + stack + hf_ending,
                experts=count,
                parts=len(parts),
                transposed=transposed,
                interleaved=interleaved,
            )
            rules[tuple(ours + name + ending for name in parts.values())] = layout
    fields: dict[str, Any] = {field.name: getattr(names, field.name) for field in dataclasses.fields(names)}
    fields.update(rules=rules, apart=apart, matrices=matrices)
    return ExpertsNameMap(**fields)


def stacked_name(name: str) -> str:
    """Return the HF name of the stack that holds one expert's matrix `name`. Any other name is returned as it is."""
    match = _ONE_EXPERT.fullmatch(name)
    return next((match[1] + stack for stack, parts in STACKS.items() if match and match[3] in parts), name)


def _stack_experts(tensors: TensorSource, names: Matrices) -> dict[str, LazyTensor]:
    """Replace the matrices of single experts by the stacks that they make up."""
    result: dict[str, LazyTensor] = {}
    stack_of = {part: stack for stack, parts in names.items() for part in parts}
    last_expert: dict[tuple[str, str], int] = {}
    for name, tensor in tensors.items():
        match = _ONE_EXPERT.fullmatch(name)
        stack = stack_of.get(match[3]) if match else None
        # If a file has both forms, the loader reports one.
        if match is None or stack is None or match[1] + stack in tensors:
            result[name] = tensor
        else:
            last_expert[match[1], stack] = max(int(match[2]), last_expert.get((match[1], stack), 0))
    for (prefix, stack), last in last_expert.items():
        matrices: Tensors = []
        for expert in range(last + 1):
            for part in names[stack]:
                matrices.append(_matrix(tensors, f"{prefix}{expert}.{part}.weight", matrices))
        result[prefix + stack] = _stack(matrices, last + 1)
    return result


def _matrix(tensors: TensorSource, name: str, earlier: Tensors) -> LazyTensor:
    """Return one expert's matrix, or raise if it is missing or unlike the `earlier` ones of its stack."""
    if name not in tensors:
        raise CheckpointError(f"{name} is missing, although other experts of its layer are there.")
    matrix = tensors[name]
    first = earlier[0] if earlier else matrix
    if len(matrix.shape) != 2 or not matrix.numel or (matrix.shape, matrix.dtype) != (first.shape, first.dtype):
        raise CheckpointError(
            f"{name} is {list(matrix.shape)} of {matrix.dtype}, but a layer's experts must be matrices of one shape "
            f"and type. The first is {list(first.shape)} of {first.dtype}."
        )
    return matrix


def _stack(matrices: Tensors, experts: int) -> LazyTensor:
    """Join equal matrices, listed expert by expert, into [experts, rows of one expert, width]."""
    parts, (rows, width) = len(matrices) // experts, matrices[0].shape

    def of_expert(expert: int, box: Box) -> torch.Tensor:
        spans = _spans(box[1], rows)
        return _joined([matrices[expert * parts + part].fetch((slice(a, b), box[2])) for part, a, b in spans])[None]

    def fetch(box: Box) -> torch.Tensor:
        return _joined([of_expert(expert, box) for expert in range(box[0].start, box[0].stop)])

    return LazyTensor((experts, parts * rows, width), matrices[0].dtype, fetch)


def _unstack_experts(tensors: dict[str, LazyTensor], names: Matrices) -> dict[str, LazyTensor]:
    """Replace each stack by the matrices of its experts."""
    result = {}
    for name, tensor in tensors.items():
        match = _STACK.fullmatch(name)
        if match is None:
            result[name] = tensor
            continue
        parts = names[match[2]]
        rows = tensor.shape[1] // len(parts)
        for expert in range(tensor.shape[0]):
            for index, part in enumerate(parts):
                result[f"{match[1]}{expert}.{part}.weight"] = _slab(tensor, expert, index * rows, rows)
    return result


def _slab(stack: LazyTensor, expert: int, start: int, rows: int) -> LazyTensor:
    def fetch(box: Box) -> torch.Tensor:
        return stack.fetch((slice(expert, expert + 1), slice(start + box[0].start, start + box[0].stop), box[1]))[0]

    return LazyTensor((rows, stack.shape[2]), stack.dtype, fetch)


def _spans(wanted: slice, rows: int) -> list[tuple[int, int, int]]:
    """Cut a range of rows at the borders of blocks of `rows`, into (block, start in it, stop in it)."""
    blocks = range(wanted.start // rows, -(-wanted.stop // rows))
    return [(n, max(wanted.start - n * rows, 0), min(wanted.stop - n * rows, rows)) for n in blocks]


def _joined(pieces: list[torch.Tensor]) -> torch.Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
