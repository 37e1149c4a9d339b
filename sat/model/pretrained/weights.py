"""Matches a checkpoint's tensors to a model's by name, reports what does not fit, and copies in each rank's shard."""

import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from sat import copy_on_write
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.checkpoint.original_sat import adapter_differs
from sat.checkpoint.reshard import shard_of
from sat.errors import CheckpointError, listing, warn
from sat.kernels.memory import WeightPool
from sat.model.core import HookedModel
from sat.model.mixin_stack import key_prefix
from sat.model.ownership import is_head_weight, owned_tensors, plain_path
from sat.model.pretrained.deferred import leave_in_checkpoint, load_into
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.provenance import Origin
from sat.model.registry import mixin_registry
from sat.mpu.deferred_weights import is_deferring
from sat.mpu.groups import Group
from sat.mpu.layers import ParallelLinear
from sat.mpu.sharded import shard_specs, weight_ready_callback
from sat.mpu.stand_in import placeholder
from sat.ops.quantized import quantized_buffers
from sat.sharding import ShardSpec


def live_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the model's parameters and persistent buffers by state-dict key: the objects themselves, not copies."""
    state = model.state_dict(keep_vars=True)
    if not_tensors := [name for name, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise CheckpointError(
            f"A checkpoint holds only tensors, but {listing(not_tensors)} are not. Keep such state in buffers."
        )
    return dict(state)


def find_ties(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Find the tensors that have several names, and map each extra name to the main one.

    The main name is the one inside the transformer if there is one, so a tied head points to the word embeddings.
    """
    main: dict[int, str] = {}
    for name in sorted(tensors, key=lambda name: not name.startswith("transformer.")):
        main.setdefault(id(tensors[name]), name)
    return {name: main[id(tensor)] for name, tensor in tensors.items() if main[id(tensor)] != name}


def restore_ties(model: nn.Module, stored: StoredCheckpoint) -> None:
    """Tie and untie the model's parameters as they were when saved, since the user may have done that by hand.

    The language head is the exception if the config has `tie_word_embeddings`, so that editing that setting counts.
    """
    assert stored.manifest is not None
    live = dict(model.named_parameters(remove_duplicate=False))
    changes = {}
    for alias, main in find_ties(live).items():
        if alias in stored.shards[0] and main in stored.shards[0]:  # stored separately, so they had been untied
            changes[alias] = nn.Parameter(torch.empty_like(live[main]), live[main].requires_grad)
    live |= changes
    for alias, main in stored.manifest.ties.items():
        if alias in live and main in live and live[alias].shape == live[main].shape:
            changes[alias] = live[main]
    for name, parameter in changes.items():
        if "tie_word_embeddings" in stored.settings and is_head_weight(name):
            continue
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, parameter)


@dataclass
class WeightMatch:
    """Pairs each tensor of a model with this rank's shard of the stored one, and lists the unmatched keys."""

    stored: StoredCheckpoint
    pairs: list[tuple[torch.Tensor, LazyTensor]]
    missing: list[str]
    unexpected: list[str]
    #: The ids of the parallel linear layers' weights, which `weight_ready_callback` may want to see as each is loaded.
    linear: frozenset[int] = frozenset()
    #: The ids of the buffers that hold quantised weights. They are cast as parameters are.
    quantized: frozenset[int] = frozenset()

    def report(self) -> str:
        """Describe the missing and unexpected keys in a sentence, or return "" if there are none."""
        parts = []
        if self.missing:
            parts.append(
                f"lacks {len(self.missing)} of the model's weights: {listing(map(self.stored.describe, self.missing))}"
            )
        if self.unexpected:
            parts.append(
                f"has {len(self.unexpected)} that the model does not: "
                f"{listing(map(self.stored.describe, self.unexpected))}"
            )
        return f"The checkpoint {self.stored.place} {'; and it '.join(parts)}." if parts else ""

    def stored_dtype(self) -> torch.dtype:
        """Return the floating-point dtype in which most of the matched values are stored."""
        sizes: dict[torch.dtype, int] = {}
        for _, source in self.pairs:
            sizes[source.dtype] = sizes.get(source.dtype, 0) + source.numel
        return max((dtype for dtype in sizes if dtype.is_floating_point), key=sizes.__getitem__, default=torch.float32)

    def leave_matrices(
        self, dtype: torch.dtype | Literal["stored"], device: torch.device | None
    ) -> list[tuple[torch.Tensor, LazyTensor]]:
        """Give each parameter that is a matrix a placeholder, and take its pair out of those that `copy` reads.

        Return those pairs, for `DeferredWeights`.
        """
        left: list[tuple[torch.Tensor, LazyTensor]] = []
        kept = []
        for target, source in self.pairs:
            if isinstance(target, nn.Parameter) and target.dim() == 2 and target.is_floating_point():
                target.data = placeholder(target.shape, _new_dtype(source, dtype), device or target.device)
                left.append((target, source))
            else:
                kept.append((target, source))
        self.pairs = kept
        return left

    def copy(self, dtype: torch.dtype | Literal["stored"] | None = None, device: torch.device | None = None) -> None:
        """Read the stored values into the model.

        With `dtype`, each parameter first gets new storage of that dtype on `device`, so that none is ever held twice.
        "stored" gives each parameter the dtype that it has in the file. Where that is safe, the new storage is a
        mapping of the file, and nothing is copied.
        """
        jobs, on_ready, pool = [], weight_ready_callback(), WeightPool()
        for target, source in self.pairs:
            is_weight = isinstance(target, nn.Parameter) or id(target) in self.quantized
            if is_weight and dtype is not None:
                new_dtype = _new_dtype(source, dtype) if target.is_floating_point() else target.dtype
                new_device = device or target.device
                if is_deferring() and isinstance(target, nn.Parameter) and target.dim() > 1:
                    leave_in_checkpoint(target, source, new_dtype, new_device)
                    continue
                can_map = new_dtype == source.dtype and new_device.type == "cpu" and on_ready is None
                if can_map and (mapped := source.mapped()) is not None:
                    target.data = mapped
                    continue
                target.data = pool.empty(target.shape, new_dtype, new_device)
            if copy_on_write.is_shared(target):  # a fork shares this storage, and must not see the new values
                copy_on_write.overwrite(target, source.copy_to(torch.empty_like(target)))
            elif on_ready is not None and isinstance(target, nn.Parameter) and id(target) in self.linear:
                source.copy_to(target.detach())
                on_ready(target)
            elif is_weight or not _is_rounded(target, source):
                jobs.append((source, target.detach()))
        if not all(target.is_cpu and not target.is_inference() for _, target in jobs):
            for source, target in jobs:  # streams and inference mode belong to the caller's thread
                source.copy_to(target)
            return
        # A read from a file runs on one thread, and a slow disk serves several reads at once.
        with ThreadPoolExecutor(min(4, torch.get_num_threads())) as threads:
            list(threads.map(lambda job: job[0].copy_to(job[1]), jobs))


def _new_dtype(source: LazyTensor, dtype: torch.dtype | Literal["stored"]) -> torch.dtype:
    return source.dtype if dtype == "stored" else dtype


def match(
    model: nn.Module,
    group: Group,
    stored: StoredCheckpoint,
    prefix: str = "",
    unread: tuple[str, ...] = (),
    into: str = "",
) -> WeightMatch:
    """Pair the model's tensors with the checkpoint's, without copying any. Raise if one has the wrong shape.

    Args:
        group: the tensor-parallel ranks, of which this one gets its own shards.
        prefix: use only the stored keys that start with this, and cut it off.
        unread: the model's keys that start with one of these count as missing.
        into: put this before the stored keys, to load the checkpoint into one part of the model.
    """
    live, ties = live_tensors(model), stored.ties
    available = {name for name in (*stored.shards[0], *ties) if name.startswith(prefix)}
    if prefix and not available:
        raise CheckpointError(
            f"No weight in {stored.place} starts with the prefix {prefix!r}. They are {listing(stored.shards[0], 3)}."
        )
    keys = {}  # from the model's key to the checkpoint's
    for name in live:
        if name.startswith(into) and not name.startswith(unread):
            key = _stored_key(prefix + name.removeprefix(into), available)
            if key is not None:
                keys[name] = key

    specs = shard_specs(model)
    stored_specs = {key: specs[name] for name, key in keys.items() if name in specs}
    # Comparing replicas reads every shard. Several ranks do so only without a manifest, where a spec may be wrong.
    compared = set(keys.values()) if group.size == 1 or stored.manifest is None else set()
    tensors = stored.unsharded_tensors(stored_specs, compared)
    if absent := [main for main in ties.values() if main not in tensors]:
        raise CheckpointError(f"{stored.place} lacks {listing(absent)}, which its manifest ties other weights to.")
    tensors |= {alias: tensors[main] for alias, main in ties.items()}

    pairs = _pair_up(live, keys, tensors, shard_specs(model, group.size), group, stored)
    missing = [name for name, target in live.items() if id(target) not in pairs]
    used = {ties.get(key, key) for key in keys.values()}
    unexpected = [key for key in stored.shards[0] if key in available and key not in used and not stored.is_spare(key)]
    linear = [module for module in model.modules() if isinstance(module, ParallelLinear)]
    return WeightMatch(
        stored,
        list(pairs.values()),
        missing,
        unexpected,
        linear=frozenset(id(module.weight) for module in linear),
        quantized=frozenset(map(id, quantized_buffers(model))),
    )


def _pair_up(
    live: Mapping[str, torch.Tensor],
    keys: Mapping[str, str],
    tensors: Mapping[str, LazyTensor],
    specs: Mapping[str, ShardSpec],
    group: Group,
    stored: StoredCheckpoint,
) -> dict[int, tuple[torch.Tensor, LazyTensor]]:
    """Map the id of each live tensor to itself and this rank's shard of its stored one, checking shapes and ties."""
    pairs = {}
    first_key: dict[int, str] = {}
    misfits = []
    for name, key in keys.items():
        target, source, spec = live[name], tensors[key], specs.get(name)
        shape = unsharded_shape(target, spec)
        if source.shape != shape:
            misfits.append(f"{stored.describe(name)} is {list(source.shape)}, not {list(shape)}")
        elif source.dtype.is_floating_point != target.is_floating_point():
            misfits.append(
                f"{stored.describe(name)} is {list(shape)} of {source.dtype}, not {list(shape)} of {target.dtype}"
            )
        elif not source.equals(tensors[first_key.setdefault(id(target), key)]):
            raise CheckpointError(
                f"The model ties {name} to {first_key[id(target)]}, but they differ in {stored.place}. "
                "Load it with overwrite_args={'tie_word_embeddings': False}, or untie them."
            )
        else:
            pairs[id(target)] = target, shard_of(source, spec, group.rank, group.size)
    if misfits:
        raise CheckpointError(
            f"The checkpoint {stored.place} does not fit the model: {listing(misfits, 6)}. "
            f"Check {stored.config_file.name} and any settings that you overwrote."
        )
    return pairs


def unsharded_shape(tensor: torch.Tensor, spec: ShardSpec | None) -> tuple[int, ...]:
    """Return the shape of the full tensor, of which `tensor` is one rank's shard. No `spec` means replicated."""
    return tuple(tensor.shape) if spec is None else spec.full_shape(tensor.shape)


def tensors_by_plain_name(stored: StoredCheckpoint, specs: Mapping[str, ShardSpec]) -> dict[str, LazyTensor]:
    """Return a checkpoint's full tensors under the names that they would have without wrappers, tied names included."""
    tensors = stored.unsharded_tensors(specs, set())
    tensors |= {alias: tensors[main] for alias, main in stored.ties.items() if main in tensors}
    return {plain_path(name): tensor for name, tensor in tensors.items()}


def preload(model: nn.Module, group: Group, stored: StoredCheckpoint) -> None:
    """Load the weights that a half-built model has so far, before adding a mixin whose `attach` may read them."""
    if stored.manifest is None:
        return
    tensors, specs = tensors_by_plain_name(stored, {}), shard_specs(model, group.size)
    for name, target in live_tensors(model).items():
        source, spec = tensors.get(plain_path(name)), specs.get(name)
        if source is not None and source.shape == unsharded_shape(target, spec):
            load_into(target, shard_of(source, spec, group.rank, group.size))


def _stored_key(name: str, available: set[str]) -> str | None:
    """Find the key in `available` for the model's key `name`, which may have a wrapper's `original` in it.

    So a model with LoRA can load a checkpoint that was saved without.
    """
    while name not in available and ".original." in name:
        name = name.replace(".original.", ".", 1)
    return name if name in available else None


def _is_rounded(buffer: torch.Tensor, source: LazyTensor) -> bool:
    """Return whether a stored buffer is just the computed one in a narrower dtype, as rotary frequencies often are."""
    narrower = source.dtype.is_floating_point and source.dtype.itemsize < buffer.dtype.itemsize
    return narrower and torch.equal(buffer.to("cpu", source.dtype), source.read())


def _new_wrapper_keys(model: nn.Module, match: WeightMatch) -> dict[str, set[str]]:
    """Map each wrapping mixin that the checkpoint knows nothing of, such as a new LoRA, to its missing keys."""
    if not match.missing or not isinstance(model, HookedModel):
        return {}
    live, missing = live_tensors(model), set(match.missing)
    recorded = [recipe["name"] for recipe in match.stored.manifest.mixins] if match.stored.manifest else []
    found = {}
    for name, entry in model.mixin_stack.all_entries().items():
        if entry.journal.replacements and name not in recorded:
            owned = {id(tensor) for tensor in owned_tensors(model, name).values()}
            keys = {key for key, tensor in live.items() if id(tensor) in owned}
            if keys and keys <= missing:
                found[name] = keys
    return found


def refuse_mismatch(
    model: nn.Module, match: WeightMatch, args: object, strict: bool | None, allow_extra: bool = False
) -> None:
    """Raise an error for missing or unexpected weights, unless the caller allows them.

    `strict` decides if it is given. Otherwise SwissArmyTransformer's rules apply: `args.force_inference` and
    `args.force_train` allow anything, a training mode allows unexpected weights, and "finetune" also allows new mixins
    and cross attention. `allow_extra` is for `load_checkpoint`, which always allows unexpected weights.
    """
    _refuse_other_adapter(model, match.stored)
    mode = getattr(args, "mode", "inference")
    force = "force_inference" if mode == "inference" else "force_train"
    if strict is False or (strict is None and getattr(args, force, False)):
        return
    required = set(match.missing).difference(*_new_wrapper_keys(model, match).values())
    if mode == "finetune":
        required = {name for name in required if "mixins" not in name and "cross_attention" not in name}
    refuses_missing = match.missing and (strict or required)
    refuses_extra = match.unexpected and (strict or (mode == "inference" and not allow_extra))
    if not (refuses_missing or refuses_extra):
        return
    sentences = [match.report(), *_likely_cause(model, match.stored)]
    if match.unexpected and match.stored.manifest is None and not match.stored.hugging_face and not allow_extra:
        sentences.append(
            "If it had mixins that it does not record, use build_only=True, add them, and call load_checkpoint."
        )
    override = f"set args.{force}" if allow_extra else "pass strict=False"
    raise CheckpointError(" ".join([*sentences, f"To load the rest all the same, {override}."]))


def _refuse_other_adapter(model: nn.Module, stored: StoredCheckpoint) -> None:
    """Refuse an `AdapterMixin` from SwissArmyTransformer if sat would compute something else with its weights."""
    if stored.manifest is not None or stored.hugging_face is not None:
        return
    for path, module in model.named_modules():
        if not (hasattr(module, "ff1") and isinstance(module, mixin_registry.get("AdapterMixin", "sat"))):
            continue
        is_stored = any(key.endswith(f"{path}.ff1.0.weight") for key in stored.shards[0])
        if is_stored and (setting := adapter_differs(vars(module.transformer.config))):
            raise CheckpointError(
                f"{stored.place} has an AdapterMixin ({path}) that SwissArmyTransformer ran in post-norm layers of "
                f"its own, although the model has {setting}. sat would compute another model from it. Write such a "
                "layer_forward in a mixin of your own, with the lists ff1 to ff4, and load into that."
            )


def _likely_cause(model: nn.Module, stored: StoredCheckpoint) -> list[str]:
    """Return a sentence on why the weights may not match, such as another task head, if a cause is known."""
    absent = [
        part for part in getattr(model, "part_names", ()) if not any(k.startswith(part) for k in stored.shards[0])
    ]
    if len(absent) == 1:
        return [f"It has no {absent[0]} at all. Name a checkpoint that was saved with its {absent[0]}."]
    if stored.hugging_face is None:
        return []
    named, built = stored.folder.config.get("architectures"), stored.hugging_face.architecture
    has_other_heads = bool(getattr(model, "head_settings", ()))
    if has_other_heads and not named:
        return [f"{stored.config_file.name} has no 'architectures', which chooses the head. Add it."]
    if not named or built.lower() in str(named).lower() or (has_other_heads and not model.predicts_tokens):
        return []
    heads = f"{built} and its classifiers" if has_other_heads else built
    return [f"It sets architectures={named!r}, but of that family's heads sat implements only {heads}."]


def finish_partial_load(model: nn.Module, match: WeightMatch, args: object) -> None:
    """Warn about the weights that were not loaded, and run `reinit` for the mixins whose weights were missing.

    New wrappers such as LoRA always get their `reinit`. Other mixins get it when `args.mode` is "finetune".
    """
    if report := match.report():
        warn(report + (" The missing ones keep their initial values." if match.missing else ""))
    if not match.missing or not isinstance(model, HookedModel):
        return
    names = list(_new_wrapper_keys(model, match))
    if getattr(args, "mode", "inference") == "finetune":
        for name in model.named_mixins():
            if name not in names and any(key.startswith(key_prefix(name)) for key in match.missing):
                names.append(name)
    model.reinit(names)


def origin_of(model: nn.Module, match: WeightMatch, prefix: str) -> Origin:
    """Record which of the model's tensors `match` loads, and which of the checkpoint's it leaves unused."""
    stored = match.stored.shards[0]
    loaded = {plain_path(name) for name in live_tensors(model).keys() - set(match.missing)}
    unused = [key for key in stored if not key.startswith(prefix) or key in match.unexpected]
    return Origin(match.stored.place, frozenset(loaded), _shorten_keys(unused, stored.keys() - set(unused)))


def describe_origin(model: HookedModel, origin: Origin) -> str:
    """Say where the weights came from, which of the checkpoint's were not loaded, and which are new.

    An adapter's new weights are called by the adapter's name.
    """
    names = list(dict.fromkeys(map(plain_path, live_tensors(model))))
    adapters = new_adapters(model, origin)
    in_adapters = set().union(*adapters.values())
    loaded = [name for name in names if name in origin.loaded]
    new = [name for name in names if name not in origin.loaded and name not in in_adapters]
    sentences = [f"Loaded the weights in {origin.place}."]
    if origin.unused:
        sentences.append(f"Not loaded: {listing(origin.unused, 6)}.")
    if adapters or new:
        sentences.append(f"New: {listing([*adapters, *_shorten_keys(new, loaded)], 6)}.")
    return " ".join(sentences)


def new_adapters(model: HookedModel, origin: Origin) -> dict[str, set[str]]:
    """Map each adapter that has weights which were not loaded to the keys of all its weights."""
    live, adapters = live_tensors(model), {}
    for name, mixin in model.named_mixins().items():
        if getattr(mixin, "is_adapter", False):
            owned = {id(tensor) for tensor in owned_tensors(model, name).values()}
            keys = {plain_path(key) for key, tensor in live.items() if id(tensor) in owned}
            if not keys.issubset(origin.loaded):
                adapters[name] = keys
    return adapters


def _shorten_keys(names: Iterable[str], others: Iterable[str]) -> tuple[str, ...]:
    """Summarise `names` as the shortest module paths that cover them and none of `others`. Layer numbers become `*`."""

    def paths(name: str) -> list[str]:
        steps = name.split(".")
        return [".".join(steps[:end]) for end in range(1, len(steps) + 1)]

    taken = {"mixins", *(path for name in others for path in paths(name))}
    short = (next((path for path in paths(name) if path not in taken), name) for name in names)
    return tuple(dict.fromkeys(re.sub(r"\.\d+(?=\.)", ".*", path) for path in short))
