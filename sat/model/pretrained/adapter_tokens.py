"""Carries new tokens in an adapter's files: the vocabulary that loading must give the base, and PEFT's names for rows.

An adapter with new tokens holds only their rows. Its tokenizer and its `generation_config.json` lie beside them.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from sat.checkpoint.folders import PEFT_CONFIG
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.companions import GENERATION_CONFIG
from sat.errors import CheckpointError, listing
from sat.files import read_optional_json
from sat.model import vocabulary
from sat.model.core import HookedModel
from sat.model.ownership import is_head_weight, plain_path
from sat.model.pretrained.base_weights import WORDS, Slot
from sat.model.pretrained.peft_format import KEY_PREFIX, name_map, shared_tables
from sat.model.recording.arguments import Recipe
from sat.mpu.token_rows import TokenRows
from sat.tokenization import Tokenizer

#: The name of the token ids, as PEFT's option and as `LoraMixin`'s.
TOKEN_IDS = "trainable_token_indices"
#: PEFT wraps a table in a module of this name. Its tensor, despite the name, holds the rows and not a change to them.
_PEFT_WRAPPER, _PEFT_ROWS = ".token_adapter.base_layer.", ".token_adapter.trainable_tokens_delta"
#: For the key of each table's weight, the row [hidden] of each token that an adapter trains.
RowsByTable = dict[str, dict[int, torch.Tensor]]


# Loading, in either format


def token_ids_of(recipe: Recipe, folder: Path) -> list[int]:
    """Return the ids of the tokens whose rows the recipe's mixin trains."""
    ids = recipe.get("state", {}).get(TOKEN_IDS, [])
    if not _is_id_list(ids):
        raise CheckpointError(f"The adapter in {folder} is damaged: {TOKEN_IDS} is {ids!r:.80}. Restore its files.")
    return ids


def extend_vocabulary(
    model: HookedModel, folder: Path, token_ids: Sequence[int], tensors: Mapping[str, LazyTensor]
) -> None:
    """Give the model the tokens that were added for the adapter in `folder`, whose tensors are `tensors`."""
    size = vocabulary.size_of(model)
    tables = [tensor for key, tensor in tensors.items() if key.endswith(WORDS) or is_head_weight(key)]
    stored_size = max((table.shape[0] for table in tables if table.shape), default=0)
    if not token_ids and not stored_size:
        return
    tokenizer, own = Tokenizer.from_folder(folder), model.tokenizer
    if tokenizer is not None and isinstance(own, Tokenizer):
        theirs, ours = tokenizer.backend.get_vocab().items(), own.backend.get_vocab().items()
        if not (theirs <= ours or ours <= theirs):
            if not token_ids and stored_size <= size:  # it brings whole tables of the same size, and no tokens
                return
            raise CheckpointError(
                f"The adapter in {folder} gives other ids than this model to "
                f"{listing(sorted(repr(token) for token, _ in theirs - ours), 3)}. Load it on its own base."
            )
    if tokenizer is not None and (own is None or _has_more(tokenizer, own)):
        vocabulary.set_tokenizer(model, tokenizer)
    needed = max(stored_size, max(token_ids) + 1, len(tokenizer or ())) if token_ids else stored_size
    if needed > max(size + len(token_ids), stored_size, len(tokenizer or ())):
        raise CheckpointError(
            f"The adapter in {folder} has rows up to the token {needed - 1}, but this model has only {size} tokens. "
            "Load it on its own base."
        )
    if needed > size:
        vocabulary.resize(model, needed, range(size, needed))


def _has_more(tokenizer: Tokenizer, other: Any) -> bool:
    """Return whether `tokenizer` has more tokens than `other`, or as many and the only chat template."""
    if not isinstance(other, Tokenizer):
        return False
    return (len(tokenizer), bool(tokenizer.chat_template)) > (len(other), bool(other.chat_template))


def stored_end_tokens(folder: Path) -> list[int]:
    """Return the tokens that end generation according to an adapter's folder, or `[]` if it does not say."""
    path = folder / GENERATION_CONFIG
    stored = read_optional_json(path).get("eos_token_id")
    ids = [stored] if type(stored) is int else stored or []
    if not _is_id_list(ids):
        raise CheckpointError(f"{path}: eos_token_id is {stored!r:.80}, but should be a token id or a list of them.")
    return ids


def _is_id_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int and token >= 0 for token in value)


# PEFT's format


def to_peft(
    model: HookedModel,
    name: str,
    tensors: dict[str, torch.Tensor],
    adapted: Collection[str],
    saved: list[str],
    has_head: bool,
) -> dict[str, Any]:
    """Add the token rows of the LoRA `name` to the `tensors` of its PEFT export, and return PEFT's option for them.

    `adapted` and `saved` are the modules that PEFT adapts and saves in full. Without `has_head`, its model is a
    classifier that has no language head. Where PEFT cannot apply single rows, the whole tables are written instead,
    and `saved` may gain the head.
    """
    mixin, names = model.get_mixin(name), name_map(model)
    tables = []  # each with its module in transformers, and the LoRA's rows in it if it has any
    for path, table in vocabulary.tables_of(model).items() if mixin.token_rows else ():
        found = names.match_sat_name(f"{plain_path(path)}.weight")
        module = names.live_name(found.hf_names[0]).removesuffix(".weight") if found else "lm_head"
        rows = next((rows for rows in table.token_rows if rows in mixin.token_rows.values()), None)
        if has_head or module != "lm_head":
            tables.append((table, module, rows))

    is_tied = getattr(model.config, "tie_word_embeddings", False)
    # PEFT cannot wrap a table twice.
    is_wrapped = any(m in adapted or (m in saved and (rows is not None or is_tied)) for _, m, rows in tables)
    heads = [table for table, module, _ in tables if module == "lm_head"]
    has_untied_t5_head = bool(model.part_names) and any(head.weight is not tables[0][0].weight for head in heads)
    if has_untied_t5_head:  # resizing ties it to the embeddings in transformers, so PEFT must keep a copy of its own
        if "lm_head" in adapted:
            raise CheckpointError(
                f"PEFT cannot hold new tokens in a T5 whose head is not tied and has a LoRA, as under {name!r}. "
                "Use the default format, or merge the LoRA and export the whole model (--merge-lora)."
            )
        if "lm_head" not in saved:
            saved.append("lm_head")
    if is_wrapped or has_untied_t5_head:
        for table, module, rows in tables:
            if rows is not None:
                key = f"{module}.base_layer.weight" if module in adapted else f"{module}.weight"
                tensors[KEY_PREFIX + key] = _whole_table(table, rows)
        return {}

    ids, done = {}, set()
    for _, module, rows in tables:
        if rows is not None and f"{KEY_PREFIX}{module}.bias" in tensors:
            tensors[f"{KEY_PREFIX}{module}{_PEFT_WRAPPER}bias"] = tensors.pop(f"{KEY_PREFIX}{module}.bias")
        if rows is not None and rows not in done:
            done.add(rows)  # PEFT follows the ties itself
            ids[module] = list(rows.token_ids)
            tensors[KEY_PREFIX + module + _PEFT_ROWS] = rows.weight.detach()
    return {TOKEN_IDS: ids} if ids else {}


def _whole_table(table: Any, rows: TokenRows) -> torch.Tensor:
    """Return a copy of the table's full weight [vocabulary, hidden], with `rows` in their tokens' places."""
    slot = Slot(table, "weight")
    if slot.is_quantized:
        raise CheckpointError(
            "PEFT can hold this model's new tokens only as whole tables, but those are quantised. "
            "Use the default format, or leave the QuantizeMixin out (--without)."
        )
    weight = slot.unsharded().read().clone()
    weight[list(rows.token_ids)] = rows.weight.detach().to(weight)
    return weight


def from_peft(
    model: HookedModel, option: Any, tensors: Mapping[str, LazyTensor], folder: Path
) -> tuple[RowsByTable, dict[str, LazyTensor]]:
    """Split a PEFT adapter's tensors into its token rows and the rest. `option` is its `trainable_token_indices`."""
    names, rows, others = name_map(model), RowsByTable(), {}
    tables = {f"{plain_path(path)}.weight" for path in vocabulary.tables_of(model)}
    for key, tensor in tensors.items():
        if not key.endswith(_PEFT_ROWS):
            others[key.replace(_PEFT_WRAPPER, ".")] = tensor
            continue
        module, ids = key.removesuffix(_PEFT_ROWS), option
        if isinstance(option, dict):  # a table that it does not name is tied to the first one that it does
            ids = next((option[end] for end in option if module.endswith(end)), next(iter(option.values()), None))
        place = names.match_hf_name(f"{module}.weight")
        weight = shared_tables(names).get(f"{module}.weight") or (place and place[0].sat_names[0])
        is_table = weight and (weight.endswith(WORDS) or is_head_weight(weight) or weight in tables)
        if not (weight and is_table and _is_id_list(ids) and len(tensor.shape) == 2 and len(ids) == tensor.shape[0]):
            raise CheckpointError(
                f"{folder} holds {key}, which does not fit this model's embeddings and {TOKEN_IDS} in {PEFT_CONFIG}."
            )
        rows[weight] = dict(zip(ids, tensor.read(), strict=True))
    if option and not rows:
        raise CheckpointError(f"{folder / PEFT_CONFIG} sets {TOKEN_IDS}, but the weights hold no such rows.")
    return rows, others


def completed_rows(
    model: HookedModel, name: str, given: RowsByTable, carried: Mapping[str, LazyTensor]
) -> dict[str, LazyTensor]:
    """Return the token rows of the LoRA `name` under its own keys, taking from the base those that are not `given`.

    PEFT may train other tokens in the head than in the embeddings, or none. `carried` are the base's new tensors.
    """
    tensors, tables = {}, vocabulary.tables_of(model)
    for key, own in model.get_mixin(name).token_rows.items():
        weights = [f"{plain_path(path)}.weight" for path, table in tables.items() if own in table.token_rows]
        values = own.weight.detach().to("cpu", copy=True)
        for weight in weights:
            if weight in carried and carried[weight].shape == (vocabulary.size_of(model), values.size(1)):
                values[:] = carried[weight].read()[list(own.token_ids)]
        for token, row in (item for weight in weights for item in given.get(weight, {}).items()):
            if row.shape != values.shape[1:]:
                raise CheckpointError(f"The adapter's token rows have {len(row)} values, not {values.size(1)}.")
            values[own.token_ids.index(token)] = row
        tensors[f"mixin.token_rows.{key}.weight"] = LazyTensor.of(values)
    return tensors
