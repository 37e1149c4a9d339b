"""Gives a LoRA trainable rows for some tokens in the word embeddings and the head, and merges those rows back."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from sat.errors import MixinError
from sat.model import vocabulary
from sat.model.core import HookedModel
from sat.model.edits import Editor
from sat.model.ownership import is_quantized
from sat.mpu.sharded import is_skipping_init
from sat.mpu.token_rows import TokenRows


def install_rows(edit: Editor, rows: nn.ModuleDict, token_ids: Sequence[int], copies: Collection[nn.Module]) -> None:
    """Put a `TokenRows` for the ascending `token_ids` into `rows` for each table, and make the table use it.

    Tied tables share one. The tables in `copies` train in full, and get none. A row that `rows` has already keeps its
    values, and the others start as the table's.
    """
    model, size = edit.model, vocabulary.size_of(edit.model)
    if token_ids[-1] >= size:
        raise MixinError(f"The token {token_ids[-1]} is outside the vocabulary of {size}. Call model.add_tokens first.")
    for key, tables in vocabulary.tied_tables(model, skip=copies).items():
        earlier: Any = dict(rows.items()).get(key)
        if any(table.token_rows and table.token_rows[0] is not earlier for table in tables):
            raise MixinError("Another LoRA trains the rows of some tokens already. Merge or delete that one first.")
        values = _starting_values(model, tables[0], token_ids)
        if earlier is not None:
            values[[token_ids.index(token) for token in earlier.token_ids]] = earlier.weight.detach().to(values)
        if earlier is None or earlier.token_ids != tuple(token_ids):
            rows[key] = TokenRows(token_ids, values)
        for table in tables:
            edit.set(table, "token_rows", (rows[key].to(values.device),))


def _starting_values(model: HookedModel, table: Any, token_ids: Sequence[int]) -> torch.Tensor:
    """Return a table's rows in at least fp32, or zeros if the model's weights have yet to be loaded."""
    dtype = torch.promote_types(table.weight.dtype, torch.float32)
    if _has_weights(model):
        return vocabulary.read_rows(table, token_ids).to(dtype)
    return table.weight.new_zeros(len(token_ids), table.weight.shape[1]).to(dtype)


def _has_weights(model: HookedModel) -> bool:
    awaits_checkpoint = model.provenance.source is not None and model.provenance.origin is None
    return not (awaits_checkpoint or is_skipping_init() or model.first_weight().is_meta)


def fill_empty_rows(model: HookedModel, rows: nn.ModuleDict) -> None:
    """Give their table's values to rows that were made before the weights were loaded, and so are still zero."""
    for table, own in tables_using(model, rows):
        if _has_weights(model) and not own.weight.any():
            own.weight.data = _starting_values(model, table, own.token_ids)


def tables_using(model: HookedModel, rows: nn.ModuleDict) -> list[tuple[Any, TokenRows]]:
    """Return each of the model's tables that uses one of `rows`, together with that one."""
    tables = vocabulary.tables_of(model).values() if rows else ()
    return [(table, own) for table in tables for own in table.token_rows if own in rows.values()]


def merge_rows(model: HookedModel, rows: nn.ModuleDict) -> None:
    """Write `rows` into their tables, and drop them. The tables get new weights, so that forks keep the old ones."""
    pairs = tables_using(model, rows)
    if any(is_quantized(table) for table, _ in pairs):
        raise MixinError("Cannot merge new tokens into quantised word embeddings. Delete the QuantizeMixin first.")
    merged: dict[TokenRows, nn.Parameter] = {}
    for table, own in pairs:
        if own not in merged:
            merged[own] = nn.Parameter(table.with_token_rows(table.weight).detach(), table.weight.requires_grad)
        table.weight, table.token_rows = merged[own], ()
    learnt = {token for own in merged for token in own.token_ids}
    model.provenance.new_tokens = [token for token in model.provenance.new_tokens if token not in learnt]
    rows.clear()
