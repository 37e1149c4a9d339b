"""Changes a model's vocabulary: adds tokens to its tokenizer, embeddings and head, and adds tokens that end a reply."""

import copy
import dataclasses
import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from sat.companions import GENERATION_CONFIG
from sat.errors import InputError, MixinError
from sat.model.core import HookedModel
from sat.model.mixin_stack import finish_open_calls
from sat.model.recording import attributes
from sat.model.recording.arguments import named_arguments
from sat.model.settings import live_config
from sat.mpu.groups import Group
from sat.mpu.layers import VocabParallelEmbedding, VocabularyModule
from sat.mpu.sharded import ShardedModule, is_skipping_init
from sat.ops.quantized import QuantizedWeight
from sat.sharding import ShardSpec, vocabulary_spec
from sat.tokenization import Tokenizer

#: How many rows are cast to float64 at a time, to take their mean.
_ROWS_AT_ONCE = 4096


def add_tokens(model: HookedModel, tokens: str | Iterable[str], special: bool) -> int:
    """Implement `BaseModel.add_tokens`, and return the number of tokens that got a new id."""
    old = model.tokenizer
    if not isinstance(old, Tokenizer):
        raise InputError(
            f"add_tokens needs the model's tokenizer, but model.tokenizer is {type(old).__name__}. "
            "Set it to Tokenizer.from_folder(folder)."
        )
    tokens = [tokens] if isinstance(tokens, str) else list(tokens)
    tokenizer = old.with_tokens(tokens, special)
    new_ids = {tokenizer.convert_tokens_to_ids(token) for token in tokens if old.backend.token_to_id(token) is None}
    size = size_of(model)
    needed = max(len(tokenizer), max(new_ids, default=0) + 1)
    added_ids = sorted(new_ids | set(range(size, needed)))  # the tokenizer may have been ahead of the model already
    if added_ids:
        resize(model, max(size, needed), added_ids)
    set_tokenizer(model, tokenizer)
    mark_as_new(model, added_ids)
    return len(new_ids)


def mark_as_new(model: HookedModel, token_ids: Sequence[int]) -> None:
    """Record that the model has yet to learn these tokens, so that its LoRA, or one added later, trains their rows."""
    if not token_ids:
        return
    model.provenance.new_tokens = sorted({*model.provenance.new_tokens, *token_ids})
    loras: list[Any] = [m for m in model.mixins.values() if hasattr(m, "train_tokens") and not m.is_merged]
    loras = [lora for lora in loras if lora.trainable_token_indices != []]  # the user wants no rows in those
    if loras:
        next((lora for lora in loras if lora.token_rows), loras[-1]).train_tokens(token_ids)


def set_tokenizer(model: HookedModel, tokenizer: Tokenizer) -> None:
    """Give the model an extended copy of its tokenizer. The files that came with the old one are still saved."""
    companions = model.provenance.companions
    if companions.tokenizer is model.tokenizer:
        model.provenance.companions = dataclasses.replace(companions, tokenizer=tokenizer)
    model.tokenizer = tokenizer


def end_tokens(model: HookedModel) -> tuple[int, ...]:
    """Return the ids that end generation: the config's, or else the tokenizer's. The first also ends a document."""
    ids = model.config.eos_token_id
    if ids is None:
        ids = getattr(model.tokenizer, "eos_token_id", None)
    if ids is None:
        return ()
    return ids if isinstance(ids, tuple) else (ids,)


def add_end_tokens(model: HookedModel, token_ids: Iterable[int]) -> None:
    """Make generation end at these tokens too, here and wherever the model's `generation_config.json` is read."""
    before = end_tokens(model)
    ids = tuple(dict.fromkeys([*before, *token_ids]))
    if ids == before:
        return
    for part in model.submodels().values():
        part.config = dataclasses.replace(part.config, eos_token_id=ids)
    companions = model.provenance.companions
    generation = {key: getattr(model.config, key, None) for key in ("bos_token_id", "decoder_start_token_id")}
    generation = {key: value for key, value in generation.items() if value is not None}
    if GENERATION_CONFIG in companions.files:
        generation = json.loads(companions.files[GENERATION_CONFIG])
    generation.pop("_from_model_config", None)  # with it, transformers may take the settings from config.json instead
    content = json.dumps(generation | {"eos_token_id": list(ids)}, indent=2) + "\n"
    files = companions.files | {GENERATION_CONFIG: content.encode()}
    model.provenance.companions = dataclasses.replace(companions, files=files)


# The tables


def size_of(model: HookedModel) -> int:
    """Return the number of rows in the model's word embeddings, including any that no token uses."""
    return max(live_config(leaf).vocab_size for leaf in model.leaf_models())


def tables_of(model: HookedModel) -> dict[str, Any]:
    """Return the model's embeddings and heads that have a row for each token, by path. The embeddings come first."""
    size = size_of(model)
    tables = {path: m for path, m in model.named_modules() if isinstance(m, VocabularyModule) and m.vocab_size == size}
    return dict(sorted(tables.items(), key=lambda item: not isinstance(item[1], VocabParallelEmbedding)))


def tied_tables(model: HookedModel, skip: Collection[nn.Module] = ()) -> dict[str, list[Any]]:
    """Group the `tables_of` the model that share a weight, leaving out those in `skip`.

    A group is named after its first table: "input" for an embedding and "output" for a head, after a composite's part.
    """
    groups: dict[str, list[Any]] = {}
    names: dict[int, str] = {}
    for path, table in tables_of(model).items():
        if table not in skip:
            part = path.removesuffix(model.holder_of(path)[1]).replace(".", "_")
            name = part + ("input" if isinstance(table, VocabParallelEmbedding) else "output")
            if name in groups:  # such as a second head
                name += str(len(groups))
            groups.setdefault(names.setdefault(id(table.weight), name), []).append(table)
    return groups


def read_rows(table: VocabularyModule, token_ids: Sequence[int]) -> torch.Tensor:
    """Return a table's rows [tokens, hidden] for the ascending `token_ids`. Every rank must call this."""
    start, stop = table.vocab_range
    local = torch.tensor([token - start for token in token_ids if start <= token < stop], dtype=torch.long)
    weight: Any = table.weight
    own = weight.dense(local) if isinstance(weight, QuantizedWeight) else weight.detach()[local]
    return torch.cat(table.group_of("weight").gather_objects(own.cpu())).to(own.device)


@torch.no_grad()
def resize(model: HookedModel, size: int, new_ids: Sequence[int]) -> None:
    """Grow the embeddings and heads to `size` rows, and set the rows `new_ids` to the mean of the other tokens' rows.

    `new_ids` must include every row that is added. The tables get new tensors, so a fork keeps the old ones, and tied
    tables stay tied. Every rank must call this.
    """
    old_size = size_of(model)
    _check_resizable(model, old_size)
    finish_open_calls(model)
    # Loading builds the model at the new size, so these are no changes by hand for a checkpoint to repeat.
    with attributes.recording(model, model.mixin_stack.construction):
        _resize_tables(model, old_size, size, new_ids)
        _record_size(model, old_size, size)


def _resize_tables(model: HookedModel, old_size: int, size: int, new_ids: Sequence[int]) -> None:
    journals = [entry.journal for entry in model.mixin_stack.all_entries().values()]
    # A layer that a mixin has replaced by a copy comes back when the mixin is deleted, so it must grow too.
    replaced = [edit.old for journal in journals for edit in journal.replacements]
    modules = list(dict.fromkeys([*model.modules(), *replaced]))
    tables = [m for m in modules if isinstance(m, VocabularyModule) and m.vocab_size == old_size]
    resized: dict[Any, Any] = {}
    for table in tables:
        old_spec = table.shard_specs.get("weight")
        spec = vocabulary_spec(size, whole_in_pt=table.whole_in_pt)
        change = _RowChange(size, new_ids, old_spec, spec, table.parallel_group)
        for name in ("weight", "bias"):
            old = getattr(table, name)
            if old is not None:
                if old not in resized:
                    resized[old] = change.quantized(old) if isinstance(old, QuantizedWeight) else change.parameter(old)
                setattr(table, name, resized[old])
                _set_spec(table, name, spec)
        for wrapper in modules:
            if hasattr(type(wrapper), "resize_outputs") and table in wrapper.modules():
                wrapper.resize_outputs(size, spec, change.parameter)  # type: ignore[operator]
        for name in ("vocab_size", "num_embeddings", "output_size"):
            if hasattr(table, name):
                setattr(table, name, size)
    for journal in journals:
        journal.frozen[:] = [(resized.get(parameter, parameter), flag) for parameter, flag in journal.frozen]


def _check_resizable(model: HookedModel, size: int) -> None:
    """Raise if the model has a table that `resize` would miss, or shares its tables with another model."""
    if any(leaf.transformer.is_shared for leaf in model.leaf_models()):
        raise MixinError("Other models share this one's transformer. Add the tokens first, or to model.fork().")
    for path, module in model.named_modules():
        is_table = isinstance(module, nn.Embedding | nn.Linear) and len(module.weight) == size
        if is_table and not {"word_embeddings", "lm_head"}.isdisjoint(path.split(".")):
            raise MixinError(
                f"{path} is a plain {type(module).__name__}, to which sat cannot add tokens. Use "
                "sat.mpu.VocabParallelEmbedding and VocabParallelHead, or add the tokens before you replace it."
            )


@dataclasses.dataclass(frozen=True)
class _RowChange:
    """Applies one change of the vocabulary to tensors that have a row for each token, sharded as the specs say."""

    size: int
    new_ids: Sequence[int]
    old_spec: ShardSpec | None
    spec: ShardSpec | None
    group: Group

    def parameter(self, old: nn.Parameter, fill: float | None = None) -> nn.Parameter:
        """Return the changed parameter. Its new rows hold `fill`, or by default the mean."""
        new = nn.Parameter(self._changed(old.detach(), fill), old.requires_grad)
        vars(new).update(vars(old))  # such as `lr_scale`
        return new

    def quantized(self, old: QuantizedWeight) -> QuantizedWeight:
        """Return the changed quantised table. It stores each row's distance from the mean, so new rows hold zeros."""
        new = copy.deepcopy(old, {id(buffer): buffer for buffer in (old.codes, old.scales)})
        for name in ("codes", "scales"):
            setattr(new, name, self._changed(getattr(old, name), 0))
            _set_spec(new, name, self.spec)
        new.shape, new.full_size = new.codes.shape, self.size * new.codes.size(1)
        attributes.rebuilt(new)
        return new

    def _changed(self, shard: torch.Tensor, fill: float | None) -> torch.Tensor:
        is_sharded = self.group.size > 1
        if shard.is_meta or is_skipping_init():
            shape = (self.size, *shard.shape[1:])
            return shard.new_empty(self.spec.shard_shape(shape, self.group.size) if self.spec else shape)
        old = self.old_spec.join(self.group.all_gather(shard)) if self.old_spec and is_sharded else shard
        new = old.new_zeros(self.size, *old.shape[1:])
        new[: len(old)] = old
        if fill is None:
            known = old[: min(self.new_ids)] if min(self.new_ids) else old  # spare rows were never trained
            total = sum(part.cpu().double().sum(0) for part in known.split(_ROWS_AT_ONCE))
            new[list(self.new_ids)] = torch.as_tensor(total / len(known)).to(new.dtype).to(new.device)
        else:
            new[list(self.new_ids)] = fill
        return self.spec.split(new, self.group.rank, self.group.size) if self.spec and is_sharded else new


def _set_spec(module: ShardedModule, name: str, spec: ShardSpec | None) -> None:
    if spec is not None:
        module.shard_specs[name] = spec


def _record_size(model: HookedModel, old_size: int, size: int) -> None:
    """Put the new size wherever a checkpoint takes it from: the configs, and the arguments of a head's mixin."""

    def updated(config: Any) -> Any:
        names = [name for name, value in vars(config).items() if name.endswith("vocab_size") and value == old_size]
        return dataclasses.replace(config, **dict.fromkeys(names, size))

    for part in model.submodels().values():
        part.config = updated(part.config)
    for leaf in model.leaf_models():
        leaf.transformer.config = updated(leaf.transformer.config)
        leaf.transformer.vocab_size = leaf.transformer.config.vocab_size
    for mixin in model.named_mixins().values():
        if any(isinstance(module, VocabularyModule) for module in mixin.modules()):
            args, kwargs = named_arguments(type(mixin), *mixin.constructor_call)
            if kwargs.get("vocab_size") == old_size:
                mixin.constructor_call = (tuple(args), kwargs | {"vocab_size": size})
