"""Samples into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from sat.data_utils.samples import IGNORED
from sat.errors import DataError


def collate(
    samples: Sequence[Mapping[str, Any]], pad_token_id: int, length: int | None = None
) -> dict[str, torch.Tensor]:
    """Pad on the right, to the longest sample or to `length`.

    Padding is known by its place, not by its id, so an end token counts even if it is also the pad token.
    """
    if not samples:
        raise DataError("A batch needs at least one sample.")
    sizes = [len(sample["input_ids"]) for sample in samples]
    if length is not None and max(sizes) > length:
        raise DataError(f"A sample has {max(sizes)} tokens, and the batch only {length}. Cut it, or raise the length.")
    real = np.arange(max(sizes) if length is None else length) < np.array(sizes)[:, None]

    def padded(name: str, filler: int) -> torch.Tensor:
        rows = np.full(real.shape, filler, np.int64)
        for row, size, sample in zip(rows, sizes, samples, strict=True):
            if name == "token_type_ids" and name not in sample:  # a single text among pairs
                continue
            if np.shape(sample.get(name, ())) != (size,):
                raise DataError(f"A sample has {size} input_ids, but not as many {name}. They should line up.")
            row[:size] = np.asarray(sample[name])
        return torch.from_numpy(rows)

    batch = {"input_ids": padded("input_ids", pad_token_id), "attention_mask": torch.from_numpy(real).long()}
    if all("labels" in sample and np.ndim(sample["labels"]) == 0 for sample in samples):
        batch["labels"] = torch.tensor([np.asarray(sample["labels"]).item() for sample in samples])
    elif any("labels" in sample for sample in samples):
        batch["labels"] = padded("labels", IGNORED)
    if any("token_type_ids" in sample for sample in samples):
        batch["token_type_ids"] = padded("token_type_ids", 0)
    return batch
