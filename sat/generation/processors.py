"""The steps on the logits that keep state: the user's `logits_processors`, and then each row's grammar."""

import dis
import functools
import math
import types
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sat.errors import InputError
from sat.generation.decoder import Decoder
from sat.generation.rollback import Savepoint
from sat.generation.stopping import Row
from sat.transfers import send, send_values

#: `f(ids, logits) -> logits`, for ids [rows, length] and logits [rows, vocabulary].
LogitsProcessor = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Processors:
    """Applies a call's processors and grammar. A draft's guesses skip both, since they would spoil their state."""

    functions: Sequence[LogitsProcessor]
    pad_token: int

    def apply(self, logits: Tensor, decoder: Decoder, rows: Sequence[Row], copies: int = 1) -> Tensor:
        """Return new logits for the `rows` of a decoder. Those of a finished row are zeros.

        The functions see each row `copies` times, for those that expect all beams from the first step on.
        """
        if self.functions:
            ids = self._ids(decoder, rows).repeat_interleave(copies, 0)
            logits = logits.repeat_interleave(copies, 0)  # a copy, which a function may edit in place
            with torch.no_grad():
                for index, function in enumerate(self.functions):
                    logits = _checked(function(ids, logits), logits, index)
            logits = logits[::copies]
            if any(row.done for row in rows):
                logits = logits.masked_fill(send_values([row.done for row in rows], logits, torch.bool)[:, None], 0)
        return _ban_by_grammar(logits, rows)

    def snapshot(self) -> Callable[[], None]:
        """Return a call that puts the state of the functions back to what it is now."""
        if not self.functions:
            return lambda: None
        return _save_state(self.functions)

    def _ids(self, decoder: Decoder, rows: Sequence[Row]) -> Tensor:
        """Return a copy of the decoder's tokens, with the pad token before a prompt and after a row's end."""
        ids = decoder.tokens.clone(memory_format=torch.contiguous_format)
        if decoder.real is not None:
            ids.masked_fill_(~decoder.real, self.pad_token)
        for index, row in enumerate(rows):
            if row.done:
                ids[index, decoder.prompt_length + row.length :].fill_(self.pad_token)
        return ids


def check_some_token_is_left(maxima: Iterable[float]) -> None:
    """Raise unless each row's highest processed logit is finite. Greedy decoding would otherwise take any token."""
    if not all(map(math.isfinite, maxima)):
        raise InputError(
            "No token can be chosen: a logits processor gave NaN or infinity, or every token is banned by "
            "logits_processors, logit_bias, json_schema or regex and the other options. Leave one of them out."
        )


def _checked(result: object, logits: Tensor, index: int) -> Tensor:
    if not isinstance(result, Tensor):
        found = "None" if result is None else f"a {type(result).__name__}"
    elif result.shape != logits.shape or not result.is_floating_point() or result.device != logits.device:
        found = f"{result.dtype} {list(result.shape)} on {result.device}"
    else:
        return result.to(logits.dtype)
    raise InputError(
        f"logits_processors[{index}] returned {found}. It must return logits like those that it is given: "
        f"{logits.dtype} {list(logits.shape)} on {logits.device}."
    )


def _ban_by_grammar(logits: Tensor, rows: Sequence[Row]) -> Tensor:
    masks = [row.allowed_tokens(logits.size(-1)) for row in rows]
    if all(mask is None for mask in masks):
        return logits
    banned = np.zeros(logits.shape, dtype=bool)
    for index, mask in enumerate(masks):
        if mask is not None:
            np.logical_not(mask, out=banned[index])
    return logits.masked_fill(send(torch.from_numpy(banned), logits.device), -torch.inf)


def _save_state(functions: Sequence[LogitsProcessor]) -> Callable[[], None]:
    """Save what a `Savepoint` reaches from these callables, their closures and defaults, and their globals."""
    owners: list[object] = []
    values: list[object] = []
    #: For each variable that a function may assign, a call that gives it its present value.
    assignments: list[Callable[[], None]] = []
    waiting: list[Any] = list(functions)
    seen: dict[int, object] = {}  # holds the objects, so that no id is used again
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, functools.partial):
            values += [item.args, item.keywords]
            waiting.append(item.func)
        elif isinstance(item, types.MethodType):
            waiting += [item.__self__, item.__func__]
        elif isinstance(item, types.FunctionType):
            variables = _variables_of(item, assignments)
            values += [*variables, item.__defaults__, item.__kwdefaults__, vars(item)]
            waiting += [other for other in variables if _is_helper(other, item)]
        elif not isinstance(item, type):
            owners += item.modules() if isinstance(item, torch.nn.Module) else [item]
            waiting += item if isinstance(item, list) else []  # as transformers' LogitsProcessorList is
            if callable(item):
                waiting.append(type(item).__call__)
    savepoint = Savepoint([*owners, types.SimpleNamespace(values=values)])

    def restore() -> None:
        savepoint.restore()
        for assign in assignments:
            assign()

    return restore


def _variables_of(function: types.FunctionType, assignments: list[Callable[[], None]]) -> list[object]:
    """Return the values of a function's closure and globals, and add to `assignments` for those that it assigns."""
    code, namespace = function.__code__, function.__globals__
    assigned = {op.argval for op in dis.get_instructions(code) if op.opname in ("STORE_DEREF", "STORE_GLOBAL")}
    values = []
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            values.append(cell.cell_contents)
            if name in assigned:
                assignments.append(functools.partial(setattr, cell, "cell_contents", cell.cell_contents))
    for name in namespace.keys() & code.co_names:
        values.append(namespace[name])
        if name in assigned:
            assignments.append(functools.partial(namespace.__setitem__, name, namespace[name]))
    return values


def _is_helper(value: object, function: types.FunctionType) -> bool:
    """Whether `value` is a function from the same file as `function`, which may keep state for it."""
    return isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__
