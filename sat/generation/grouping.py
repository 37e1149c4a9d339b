"""Decodes prompts of very different lengths in groups, so that a long one does not pad all the others to its length.

Each group has its own KV cache and its own forward passes. The strategy still sees one batch in the caller's order, so
it chooses the same tokens, from the same random numbers, as for the padded batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sat.generation.decoder import Decoder, keywords_with_rows, select_rows
from sat.generation.language_model import LanguageModel
from sat.generation.rollback import Savepoint, pass_lock
from sat.generation.verification import are_rounding_errors, describe_fault, relative_errors
from sat.transfers import send_values

#: A further group reads the weights once more at each step, which takes about as long as this many tokens of a prefill.
_CPU_STEP_TOKENS, _ACCELERATOR_STEP_TOKENS = 16, 256
#: Steps past this many do not count. Padding that outweighs these costs more to attend to than the group's pass does.
_MAX_COUNTED_STEPS = 256


def plan_groups(
    model: LanguageModel, tokens: Tensor, lengths: Sequence[int], new_tokens: int, keywords: dict[str, Any]
) -> list[list[int]]:
    """Return the rows of each group, for left-padded `tokens` [batch, length] of these `lengths`.

    There is only one group if more would not pay, or if they might change the result.
    """
    step_tokens = _CPU_STEP_TOKENS if tokens.is_cpu else _ACCELERATOR_STEP_TOKENS
    rows = sorted(range(len(lengths)), key=lambda row: lengths[row])
    groups = _split(rows, lengths, step_tokens * min(new_tokens, _MAX_COUNTED_STEPS))
    if len(groups) > 1 and _may_split(model, tokens, groups, new_tokens, keywords):
        return groups
    return [list(range(len(lengths)))]


def _split(rows: list[int], lengths: Sequence[int], group_cost: int) -> list[list[int]]:
    """Cut `rows`, which are in order of length, wherever that spares more than `group_cost` tokens of padding."""
    spared, cut = max((count * (lengths[rows[-1]] - lengths[row]), count) for count, row in enumerate(rows, 1))
    if spared <= group_cost:
        return [sorted(rows)]
    return _split(rows[:cut], lengths, group_cost) + _split(rows[cut:], lengths, group_cost)


def _may_split(
    model: LanguageModel, tokens: Tensor, groups: list[list[int]], new_tokens: int, keywords: dict[str, Any]
) -> bool:
    """Whether each row's result is the same whichever rows it runs with, and however much padding it has."""
    positions = range(tokens.size(1), tokens.size(1) + new_tokens + 1)
    if model.needs_all_rows or model.undeclared or model.cache_refusal or model.undeclared_for_padding():
        return False
    if any(limit < positions[-1] for limit in model.refill_lengths):  # past it, every row depends on the longest
        return False
    if not all(_can_follow_rows(value, len(tokens), positions) for value in keywords.values()):
        return False
    return (model.is_architecture_only and not keywords) or _passes_trial(model, tokens, groups, keywords)


def _can_follow_rows(value: Any, batch: int, positions: range) -> bool:
    """Whether a keyword has no entry for each of the padded batch's `positions`, and any rows in its first dimension.

    A list of numbers or another object could hold anything, and a trial misses a hook that uses it only later.
    """
    if isinstance(value, Tensor):
        return batch not in value.shape[1:] and not any(size in positions for size in value.shape)
    if type(value) in (list, tuple) and len(value) != batch and len(value) not in positions:
        return all(isinstance(item, Tensor) and _can_follow_rows(item, batch, positions) for item in value)
    return value is None or isinstance(value, int | float | str)


def _passes_trial(model: LanguageModel, tokens: Tensor, groups: list[list[int]], keywords: dict[str, Any]) -> bool:
    """Whether a pass over each prompt's last token gives the same in groups as in one batch, and records nothing.

    A hook may hold a value for each row in a form that cannot follow the rows, such as in its mixin. And a keyword's
    first dimension may equal the number of rows by chance.
    """
    ids, keywords = tokens[:, -1:].contiguous(), keywords | {"verifying": True}
    per_row = keywords_with_rows(keywords, len(ids))
    with pass_lock(model.hook_owners).exclusive(), torch.no_grad():
        savepoint = Savepoint(model.hook_owners, random_device=model.device)
        try:
            expected, errors = model.predict(ids, None, None, keywords, 1), []
            for group in groups:
                rows = send_values(group, ids)
                prediction = model.predict(ids[rows], None, None, select_rows(keywords, per_row, rows), 1)
                for part, whole in zip(prediction, expected, strict=True):  # the logits, and the hidden states
                    errors.append(relative_errors(part[:, 0], whole[rows, 0], model.epsilon))
            agrees = are_rounding_errors(torch.cat(errors), model.epsilon) and not savepoint.has_changes()
        except Exception as error:
            describe_fault(error)  # raises those that the padded batch would not avoid
            agrees = False
        finally:
            savepoint.restore()
    return model.on_all_ranks(agrees)


@dataclass
class _Group:
    decoder: Decoder
    #: The place of each of its rows in the whole batch, as a list and on the device.
    rows: list[int]
    index: Tensor


class GroupedDecoder(Decoder):
    """A `Decoder` that keeps the whole batch's tokens, and leaves the passes to a decoder for each of `groups`."""

    def __init__(
        self,
        model: LanguageModel,
        tokens: Tensor,
        real: Tensor,
        new_tokens: int,
        keywords: dict[str, Any],
        groups: list[list[int]],
    ) -> None:
        super().__init__(model, tokens, real, new_tokens, False, keywords)
        self._groups: list[_Group] = []
        lengths = real.sum(1).tolist()
        for rows in groups:
            index, start = send_values(rows, tokens), tokens.size(1) - max(lengths[row] for row in rows)
            prompts = (tokens[index, start:], real[index, start:])
            options: dict[str, Any] = {"skips_rows": not keywords, "per_row_keywords": self._per_row_keywords}
            decoder = Decoder(model, *prompts, new_tokens, True, self._keywords_of(index), **options)
            self._groups.append(_Group(decoder, rows, index))

    def logits(self) -> Tensor:
        parts = [group.decoder.logits() for group in self._groups]
        logits = parts[0].new_zeros(len(self._tokens), parts[0].size(1))
        for group, part in zip(self._groups, parts, strict=True):
            logits.index_copy_(0, group.index, part)
        self._check_finite(logits)
        return logits

    def append(self, tokens: Tensor) -> None:
        super().append(tokens)
        for group in self._groups:
            group.decoder.append(tokens[group.index])

    def reorder(self, rows: list[int]) -> None:
        super().reorder(rows)
        for group in self._groups:
            places = {row: place for place, row in enumerate(group.rows)}
            group.rows = [new for new, old in enumerate(rows) if old in places]
            group.index = send_values(group.rows, self._tokens)
            group.decoder.reorder([places[rows[new]] for new in group.rows])

    def mark_finished(self, done: Sequence[bool]) -> None:
        self._groups = [group for group in self._groups if not all(done[row] for row in group.rows)]
        for group in self._groups:
            group.decoder.mark_finished([done[row] for row in group.rows])
