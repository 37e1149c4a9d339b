"""Reads records that are already tokenised, with the masks and the packing that other tools store beside the ids."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sat.data_utils.samples import IGNORED
from sat.data_utils.storage.token_store import Chunk, as_ids
from sat.errors import DataError

#: The fields that are 0 for padding.
_PADDING_MASKS = ("attention_mask", "input_mask")
#: The fields that are 1 for a token to learn. A token is learnt if all that a record has say so.
_LOSS_MASKS = (
    *("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask"),
    *("loss_mask", "loss_masks", "label_mask", "labels_mask", "response_mask"),
)
#: Every field that `masked_documents` reads.
MASK_FIELDS = (*_PADDING_MASKS, *_LOSS_MASKS, "labels", "shift_labels", "seq_lengths", "position_ids")


def masked_documents(ids: np.ndarray, fields: Mapping[str, Any], number: int, place: str) -> Iterator[Chunk]:
    """Yield a record's ids without their padding and with their loss mask. A packed row gives each of its documents."""
    # Labels that are one number or a word are a class, for another task.
    lists = {name: fields[name] for name in MASK_FIELDS if fields.get(name) is not None}
    if not isinstance(lists.get("labels"), list | np.ndarray):
        lists.pop("labels", None)
    if "shift_labels" in lists and "labels" not in lists:
        raise DataError(f"{place} has 'shift_labels'. Give 'labels', each the id at its own place or {IGNORED}.")

    def per_token(name: str) -> np.ndarray:
        values = _integers(lists[name], name, place)
        if len(values) != len(ids):
            raise DataError(f"{place} has {len(ids)} ids, but {len(values)} values in {name!r}. Give each id one.")
        return values

    masks = []
    if "labels" in lists:
        labels = as_ids(lists["labels"], place)
        masks.append(labels != IGNORED)
        if len(labels) != len(ids) or (labels != ids)[masks[0]].any():
            raise DataError(f"{place}: each of 'labels' should be the id at its place, not shifted, or {IGNORED}.")
    for name in _LOSS_MASKS:
        if name in lists:
            values = per_token(name)
            if ((values != 0) & (values != 1)).any():
                raise DataError(f"{place}: {name!r} should hold only 1 for a token to learn, and 0 for the others.")
            masks.append(values == 1)

    # A packing tool may number a row's documents in the attention mask, as 1, 1, 2, 2, 0.
    segments = next((per_token(name) for name in _PADDING_MASKS if name in lists), np.ones(len(ids), np.int32))
    real = np.flatnonzero(segments)
    starts = np.diff(segments[real]) != 0
    if "position_ids" in lists:
        starts |= np.diff(per_token("position_ids")[real]) < 1
    if "seq_lengths" in lists:
        lengths = _integers(lists["seq_lengths"], "seq_lengths", place)
        if (lengths < 0).any() or lengths.sum() not in (len(ids), len(real)):
            raise DataError(f"{place} has {len(ids)} ids, but its 'seq_lengths' add up to {lengths.sum()}. Correct it.")
        documents = np.repeat(np.arange(len(lengths)), lengths)
        starts |= np.diff(documents[real] if len(documents) == len(ids) else documents) != 0

    if not masks and not starts.any():
        yield Chunk(ids[real], number)
        return
    # Documents with a mask are kept apart in training, as those of a packed row must be.
    learnt = np.logical_and.reduce([np.ones(len(ids), bool), *masks])
    for part in np.split(real, np.flatnonzero(starts) + 1):
        yield Chunk(ids[part], number, learnt[part])


def _integers(values: object, name: str, place: str) -> np.ndarray:
    """Return a mask as integers. It may be written with true and false, or 1.0 and 0.0."""
    if isinstance(values, list) and not set(map(type, values)) <= {int}:
        if any(isinstance(value, float) and not value.is_integer() for value in values):
            raise DataError(
                f"{place}: {name!r} has a fraction, but a token is learnt in full or not at all. Use 1 or 0."
            )
        values = [int(value) if isinstance(value, bool | float) else value for value in values]
    return as_ids(values, f"{place}, {name!r}")
