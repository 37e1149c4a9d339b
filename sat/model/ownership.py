"""Which of a model's tensors belong to which mixin: for freezing, forking and saving one alone."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from torch import nn

from sat import copy_on_write
from sat.errors import MixinError, did_you_mean, listing
from sat.hooks.marks import promises
from sat.model.core import HookedModel
from sat.model.edits import Journal
from sat.mpu.sharded import shard_specs
from sat.ops.quantized import QuantizedWeight, quantized_buffers, quantized_size

_M = TypeVar("_M", bound=HookedModel)


def plain_path(path: str) -> str:
    """A path as it would be with no wrappers."""
    return ".".join(part for part in path.split(".") if part != "original")


def is_head_weight(name: str) -> bool:
    """Whether this is a key of the kind that `tie_word_embeddings` ties."""
    return plain_path(name).endswith((".lm_head.weight", ".lm_head.decoder.weight"))


def is_quantized(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "weight", None), QuantizedWeight)


def owned_tensors(model: HookedModel, name: str) -> dict[str, torch.Tensor]:
    """The state that came with the mixin, under keys that depend neither on its name nor on other mixins."""
    mixin = model.get_mixin(name)
    # `self.transformer = parent_model.transformer` makes that a child of the mixin, but not its own.
    holds_transformer = dict(mixin.named_children()).get("transformer") is model.holder_of(name)[0].transformer
    state = mixin.state_dict(keep_vars=True).items()
    owned = {f"mixin.{plain_path(k)}": t for k, t in state if not (holds_transformer and k.startswith("transformer."))}
    for other, entry in model.mixin_stack.all_entries().items():
        brought = dict(_from_edits(entry.journal))
        if other == name:
            owned |= brought
        else:  # a wrapper around one of this mixin's layers is its maker's
            theirs = {id(tensor) for tensor in brought.values()}
            owned = {key: tensor for key, tensor in owned.items() if id(tensor) not in theirs}
    return owned


def _from_edits(journal: Journal) -> Iterator[tuple[str, torch.Tensor]]:
    for edit in journal.replacements:
        before = {id(tensor) for tensor in edit.old.state_dict(keep_vars=True).values()}
        for key, tensor in edit.new.state_dict(keep_vars=True).items():
            if id(tensor) not in before:
                yield plain_path(f"{edit.path}.{key}"), tensor


def foreign_wrappers(model: HookedModel) -> list[str]:
    """The paths at which another model's mixins have wrapped the transformer that it shares with this one."""
    own = {id(entry.journal) for entry in model.mixin_stack.all_entries().values()}
    journals = [journal for runner in model.leaf_models() for journal in runner.transformer.journals]
    paths = [edit.path for journal in journals if id(journal) not in own for edit in journal.replacements]
    rounded = {s.module for j in journals if id(j) not in own for s in j.settings if quantized_buffers(s.module)}
    paths += [path for path, module in model.named_modules() if module in rounded]
    return [path for path in paths if "transformer" in path.split(".")[:2] and not path.startswith("mixins.")]


def select(model: HookedModel, names: Iterable[str]) -> set[int]:
    """The ids of the parameters that each name picks: a mixin's, or those under a path or glob."""
    parameters = list(model.named_parameters(remove_duplicate=False))
    chosen, mixins = set[int](), model.named_mixins()
    for name in names:
        if not isinstance(name, str):
            raise MixinError(f"Expected the name of a mixin or a parameter, but got {name!r}.")
        if name in mixins:
            found = {id(t) for t in owned_tensors(model, name).values() if isinstance(t, nn.Parameter)}
        else:
            found = {id(p) for key, p in parameters if _fits(key, name)}
            if not found:
                known = [*mixins, *(path for path, _ in model.named_modules())]
                raise MixinError(
                    f"{name!r} is no mixin and matches no parameter.{did_you_mean(name, known)} "
                    f"The mixins are: {listing(mixins) or 'none'}."
                )
        chosen |= found
    return chosen


def train_only(model: HookedModel, names: Iterable[str]) -> None:
    names = list(names)
    chosen = select(model, names)
    if names and not chosen:
        raise MixinError(f"There would be nothing to train: {listing(map(repr, names))} has no parameters.")
    for parameter in model.parameters():
        parameter.requires_grad_(id(parameter) in chosen)
        if not parameter.requires_grad:
            parameter.grad = None  # an optimizer would go on applying it


def fork(model: _M, copied: Iterable[str]) -> _M:
    copied = list(copied)
    private = select(model, copied)
    shared = [p for p in dict.fromkeys(backbone_parameters(model)) if id(p) not in private]
    twin = copy_with(model, {p: copy_on_write.alias(p) for p in shared})
    for path, module in twin.named_modules():
        if isinstance(module, QuantizedWeight) and any(_fits(path, name) for name in copied):
            module._apply(torch.Tensor.clone)
    return twin


def _fits(key: str, name: str) -> bool:
    return any(fnmatchcase(f"{spelling}.", f"{name}.*") for spelling in (key, plain_path(key)))


def copy_with(model: _M, replacements: Mapping[nn.Parameter, nn.Parameter]) -> _M:
    """A copy that has these very parameters in place of the model's."""
    memo: dict[int, object] = {id(shared): shared for shared in (model.tokenizer, model.image_processor)}
    memo |= {id(buffer): copy_on_write.alias(buffer) for buffer in quantized_buffers(model)}
    memo |= {id(old): new for old, new in replacements.items()}
    for runner in model.leaf_models():
        runner.transformer.install(runner.mixin_stack.binding)  # not that of another model on this transformer
    copy_on_write.guard_loading(model)  # and so the copy's too
    twin = copy.deepcopy(model, memo)
    for runner in twin.leaf_models():
        runner.transformer.is_shared = False
    return twin


def whole_sizes(model: HookedModel) -> dict[int, int]:
    """Each parameter's size over all ranks, by its id."""
    specs = shard_specs(model, model.transformer.parallel_group.size)
    return {
        id(p): p.numel() // p.size(specs[key].dim) * specs[key].size if key in specs else p.numel()
        for key, p in model.named_parameters()
    }


def summary(model: HookedModel) -> str:
    """A line for the backbone, each mixin that has parameters, and the total."""
    sizes = whole_sizes(model)
    trainable = {id(p) for p in model.parameters() if p.requires_grad}
    groups = {"backbone": {id(p) for p in backbone_parameters(model)}}
    groups |= {f"mixin {name}": select(model, [name]) - groups["backbone"] for name in model.named_mixins()}
    lines = []
    for label, members in (groups | {"total": set(sizes)}).items():
        count, total = (sum(sizes[i] for i in part) for part in (members & trainable, members))
        total += quantized_size(model) if label in ("backbone", "total") else 0
        if total:
            lines.append(f"{label}: {count:,} of {total:,} trainable ({count / total:.2%})")
    return "\n".join(lines)


def backbone_parameters(model: HookedModel) -> list[nn.Parameter]:
    """The transformer's own parameters, and those of the mixins that make up its architecture."""
    entries, transformers = model.mixin_stack.all_entries(), [runner.transformer for runner in model.leaf_models()]
    blocks = [
        mixin
        for name, mixin in model.named_mixins().items()
        if promises(mixin, "is_backbone") and name in entries and entries[name].from_constructor
    ]
    journals = [journal for transformer in transformers for journal in transformer.journals]
    added = {id(tensor) for journal in journals for _, tensor in _from_edits(journal)}
    own = [p for module in (*transformers, *blocks) for p in module.parameters()]
    if model.part_names:  # what a composite holds besides its parts, such as CLIP's projections
        own += [p for key, p in model.named_parameters() if key.partition(".")[0] not in ("mixins", *model.part_names)]
    return [p for p in own if id(p) not in added]
