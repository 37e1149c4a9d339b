"""Works out which of a model's tensors belong to the backbone and which to each mixin.

Freezing (`train_only`), forking and saving a single mixin all build on that. A mixin owns its own parameters, and those
of the wrappers that it put into the model, as LoRA does.
"""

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
    """Return the name that a module or tensor would have without wrappers, by dropping each `original` in it."""
    return ".".join(part for part in path.split(".") if part != "original")


def is_head_weight(name: str) -> bool:
    """Return whether a state-dict key names a language head's weight, which `tie_word_embeddings` may tie."""
    return plain_path(name).endswith((".lm_head.weight", ".lm_head.decoder.weight"))


def is_quantized(layer: nn.Module) -> bool:
    """Return whether `QuantizeMixin` has replaced the layer's weight."""
    return isinstance(getattr(layer, "weight", None), QuantizedWeight)


def added_mixins(model: HookedModel) -> list[str]:
    """List the mixins that were added after the model's constructor returned. A checkpoint has a recipe for each."""
    entries = model.mixin_stack.all_entries()
    return [name for name in model.named_mixins() if name not in entries or not entries[name].from_constructor]


def owned_tensors(model: HookedModel, name: str) -> dict[str, torch.Tensor]:
    """Return the parameters and buffers that the mixin `name` brought into the model.

    Its own are under "mixin.KEY", and those of its wrappers are under their paths in the model. So the keys depend
    neither on the mixin's name nor on other mixins, and `save_mixin` can store them as they are.
    """
    mixin = model.get_mixin(name)
    # `self.transformer = parent_model.transformer` makes the transformer a child of the mixin, but not its property.
    holds_transformer = dict(mixin.named_children()).get("transformer") is model.holder_of(name)[0].transformer
    owned = {}
    for key, tensor in mixin.state_dict(keep_vars=True).items():
        if not (holds_transformer and key.startswith("transformer.")):
            owned[f"mixin.{plain_path(key)}"] = tensor
    for other, entry in model.mixin_stack.all_entries().items():
        in_wrappers = dict(_wrapper_tensors(entry.journal))
        if other == name:
            owned |= in_wrappers
        else:  # a wrapper around one of this mixin's layers belongs to the mixin that put it there
            wrapper_tensors = {id(tensor) for tensor in in_wrappers.values()}
            owned = {key: tensor for key, tensor in owned.items() if id(tensor) not in wrapper_tensors}
    return owned


def _wrapper_tensors(journal: Journal) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors that a mixin's module replacements added to the model, with their state-dict keys."""
    for edit in journal.replacements:
        before = {id(tensor) for tensor in edit.old.state_dict(keep_vars=True).values()}
        for key, tensor in edit.new.state_dict(keep_vars=True).items():
            if id(tensor) not in before:
                yield plain_path(f"{edit.path}.{key}"), tensor


def wrapped_by_other_models(model: HookedModel) -> list[str]:
    """List the paths in a shared transformer that mixins of the other models on it have wrapped or quantised."""
    own = {id(entry.journal) for entry in model.mixin_stack.all_entries().values()}
    others = [
        journal for leaf in model.leaf_models() for journal in leaf.transformer.journals if id(journal) not in own
    ]
    paths = [edit.path for journal in others for edit in journal.replacements]
    edited = {setting.module for journal in others for setting in journal.settings}
    paths += [path for path, module in model.named_modules() if module in edited and quantized_buffers(module)]
    return [path for path in paths if "transformer" in path.split(".")[:2] and not path.startswith("mixins.")]


def select(model: HookedModel, names: Iterable[str]) -> set[int]:
    """Return the ids of the parameters that `names` pick. Each name is a mixin's, a module's path or a glob."""
    parameters = list(model.named_parameters(remove_duplicate=False))
    chosen, mixins = set[int](), model.named_mixins()
    for name in names:
        if not isinstance(name, str):
            raise MixinError(f"Expected the name of a mixin or a parameter, but got {name!r}.")
        if name in mixins:
            found = {id(t) for t in owned_tensors(model, name).values() if isinstance(t, nn.Parameter)}
        else:
            found = {id(p) for key, p in parameters if _matches(key, name)}
            if not found:
                known = [*mixins, *(path for path, _ in model.named_modules())]
                raise MixinError(
                    f"{name!r} is no mixin and matches no parameter.{did_you_mean(name, known)} "
                    f"The mixins are: {listing(mixins) or 'none'}."
                )
        chosen |= found
    return chosen


def train_only(model: HookedModel, names: Iterable[str]) -> None:
    """Freeze every parameter of the model except those that `names` pick, and unfreeze those."""
    names = list(names)
    chosen = select(model, names)
    if names and not chosen:
        raise MixinError(f"There would be nothing to train: {listing(map(repr, names))} has no parameters.")
    for parameter in model.parameters():
        parameter.requires_grad_(id(parameter) in chosen)
        if not parameter.requires_grad:
            parameter.grad = None  # otherwise an optimizer would keep applying the stale gradient


def fork(model: _M, copied: Iterable[str]) -> _M:
    """Copy the model so that the copy shares the backbone's storage until either of them writes to it.

    The weights that `copied` names, as mixins, paths or globs, are cloned at once instead.
    """
    copied = list(copied)
    private = select(model, copied)
    shared = [p for p in dict.fromkeys(backbone_parameters(model)) if id(p) not in private]
    twin = copy_with(model, {p: copy_on_write.alias(p) for p in shared})
    for path, module in twin.named_modules():
        if isinstance(module, QuantizedWeight) and any(_matches(path, name) for name in copied):
            module._apply(torch.Tensor.clone)
    return twin


def _matches(key: str, name: str) -> bool:
    """Return whether the glob `name` matches `key` or a module above it, with or without wrappers in the path."""
    return any(fnmatchcase(f"{spelling}.", f"{name}.*") for spelling in (key, plain_path(key)))


def copy_with(model: _M, replacements: Mapping[nn.Parameter, nn.Parameter]) -> _M:
    """Deep-copy the model, with each parameter in `replacements` swapped for the given one instead of being cloned.

    The tokenizer, the image processor and the storage of quantised weights are shared with the copy.
    """
    memo: dict[int, object] = {id(shared): shared for shared in (model.tokenizer, model.image_processor)}
    memo |= {id(buffer): copy_on_write.alias(buffer) for buffer in quantized_buffers(model)}
    memo |= {id(old): new for old, new in replacements.items()}
    for leaf in model.leaf_models():
        leaf.transformer.install(leaf.mixin_stack.binding)  # another model may have run on this transformer last
    copy_on_write.guard_loading(model)  # the copy inherits the hooks
    twin = copy.deepcopy(model, memo)
    for leaf in twin.leaf_models():
        leaf.transformer.is_shared = False
    return twin


def unsharded_sizes(model: HookedModel) -> dict[int, int]:
    """Map each parameter's id to its number of elements, summed over the tensor-parallel ranks if it is sharded."""
    specs = shard_specs(model, model.transformer.parallel_group.size)
    return {
        id(p): p.numel() // p.size(specs[key].dim) * specs[key].size if key in specs else p.numel()
        for key, p in model.named_parameters()
    }


def summary(model: HookedModel) -> str:
    """Report how many parameters are trainable: a line for the backbone, for each mixin that has any, and in total."""
    sizes = unsharded_sizes(model)
    trainable = {id(p) for p in model.parameters() if p.requires_grad}
    groups = {"backbone": {id(p) for p in backbone_parameters(model)}}
    for name in model.named_mixins():
        groups[f"mixin {name}"] = select(model, [name]) - groups["backbone"]
    groups["total"] = set(sizes)
    lines = []
    for label, members in groups.items():
        count = sum(sizes[member] for member in members & trainable)
        total = sum(sizes[member] for member in members)
        if label in ("backbone", "total"):
            total += quantized_size(model)
        if total:
            lines.append(f"{label}: {count:,} of {total:,} trainable ({count / total:.2%})")
    return "\n".join(lines)


def backbone_parameters(model: HookedModel) -> list[nn.Parameter]:
    """Return the parameters of the architecture itself: the transformer's, and those of its `is_backbone` mixins.

    Parameters that a mixin has put into the transformer, such as LoRA's matrices, are left out.
    """
    entries, transformers = model.mixin_stack.all_entries(), [leaf.transformer for leaf in model.leaf_models()]
    blocks = [
        mixin
        for name, mixin in model.named_mixins().items()
        if promises(mixin, "is_backbone") and name in entries and entries[name].from_constructor
    ]
    journals = [journal for transformer in transformers for journal in transformer.journals]
    added = {id(tensor) for journal in journals for _, tensor in _wrapper_tensors(journal)}
    own = [p for module in (*transformers, *blocks) for p in module.parameters()]
    if model.part_names:  # what a composite holds besides its parts, such as CLIP's projections
        own += [p for key, p in model.named_parameters() if key.partition(".")[0] not in ("mixins", *model.part_names)]
    return [p for p in own if id(p) not in added]
