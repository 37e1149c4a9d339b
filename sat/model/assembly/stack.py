"""Adds and deletes a model's mixins. Either step happens whole or not at all."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from sat.errors import MixinError, did_you_mean, listing, warn
from sat.hooks.links import Link, check_names, find_links
from sat.hooks.plan import HookPlan, resolve
from sat.model.assembly import parts
from sat.model.assembly.binding import bind
from sat.model.edits import Editor, Journal, Snapshot, place_like
from sat.model.mixin import BaseMixin
from sat.model.storage import attributes
from sat.model.storage.recipes import same_construction
from sat.mpu.initialize import using_group
from sat.mpu.sharded import is_skipping_init, repartition, synchronize_replicas

if TYPE_CHECKING:
    from sat.model.base_model import BaseModel


@dataclass
class Entry:
    """How one mixin came to be in a model."""

    reinit: bool = False
    replaces: tuple[str, ...] = ()
    #: The model's constructor added it, so a checkpoint needs no recipe for it.
    from_constructor: bool = False
    #: That constructor was the composite's, so a checkpoint of this part alone does need one.
    from_composite: bool = False
    #: Its model was already inside another's mixin, whose recipe would not add it again.
    is_late: bool = False
    #: A checkpoint rebuilt it, and the user's script has not yet added it again.
    restored: bool = False
    journal: Journal = field(default_factory=Journal)
    #: The mixin's attributes that were changed by hand before it was added, for its recipe.
    state: attributes.Changes = field(default_factory=attributes.Changes)
    #: The attributes, of the model and of the mixin, that adding it changed.
    step: attributes.Step = field(default_factory=attributes.Step)
    #: Orders the mixins of a composite's members among one another.
    order: int = field(default_factory=itertools.count(1).__next__)


def collect(model: "BaseModel") -> None:
    """Resolve the hooks of the model and its mixins, and make them the ones that run."""
    mixins = [mixin for mixin in model.mixins.values() if isinstance(mixin, BaseMixin)]
    for part in parts.runners(model) if model._parts else ():
        part._recomputed_from_above = _recomputed(mixins, part)
        collect(part)
    if model._parts:
        return
    recomputed = _recomputed(mixins, model) | model._recomputed_from_above
    model._binding = bind(_plan(model, {}, {}), model.transformer, bool(model.config.is_causal), recomputed)
    model._overrides = {point: model._binding.table[point] for point in model._binding.plan.chains}
    model.transformer._install(model._binding)


def _recomputed(mixins: list[BaseMixin], model: "BaseModel") -> frozenset[int]:
    return frozenset(layer for mixin in mixins for layer in mixin._recomputed_layers(len(model.transformer.layers)))


def add(model: "BaseModel", name: str, mixin: BaseMixin, reinit: bool, replaces: str | Sequence[str]) -> None:
    model, name = parts.holder(model, name)
    _check_new(model, name, mixin)
    if name in model.mixins:
        _adopt(model, name, mixin)
        return
    check_names(mixin)
    entry = Entry(reinit, (replaces,) if isinstance(replaces, str) else tuple(replaces), model._constructing)
    entry.is_late = model._is_nested
    plan = _plan(model, {name: mixin}, {name: entry})
    if model._parts and plan.links:
        choices = " or ".join(repr(f"{part}.{name}") for part in model._parts)
        raise MixinError(
            f"{name!r} has hooks, and {type(model).__name__} has several transformers. Add it to one, as {choices}."
        )
    _check_displaced(model, name, entry, plan)
    existing = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    attributes.remember_as_built(mixin)
    entry.state = attributes.changed(mixin, steps_of(mixin))
    group = model.transformer.parallel_group
    with _transaction(model, mixin), using_group(group), replayed(model, entry):
        _fit(model, name, mixin)
        model.mixins[name], model._entries[name] = mixin, entry
        mixin.attach(Editor(model, entry.journal))
        place_like(mixin, model.transformer)
        collect(model)
        if reinit:
            mixin.reinit(model)
            collect(model)
    attributes.accept(mixin, entry.step, steps_of(mixin))
    for runner in parts.runners(model):
        runner.transformer._active.journals.append(entry.journal)
    for inner in mixin.modules():
        if hasattr(inner, "_entries"):
            vars(inner)["_is_nested"] = True
    if not model._constructing:
        synchronize(model, existing)


def delete(model: "BaseModel", name: str) -> None:
    mixin, (model, name) = get(model, name), parts.holder(model, name)
    names = list(model.mixins)
    journals = {other: entry.journal for other, entry in model._entries.items() if other != name}
    later = {other: journals[other] for other in names[names.index(name) + 1 :] if other in journals}
    for other, journal in journals.items():
        if any(edit.path.startswith(f"mixins.{name}.") for edit in journal.replacements):
            raise MixinError(
                f"Cannot delete {name!r}: {other!r} has wrapped a module inside it. Delete {other!r} first."
            )
    with _transaction(model):
        entry = model._entries.pop(name, Entry())
        for heir in model._entries.values():  # whoever displaced it also displaces what it had displaced
            heir.replaces += entry.replaces if name in heir.replaces else ()
        del model.mixins[name]
        collect(model)
        model.mixins[name] = mixin  # its edits may lie inside it
        entry.journal.undo(model, name, later, journals.values())
        del model.mixins[name]
        if isinstance(mixin, BaseMixin):
            mixin._leave()
    for active in (runner.transformer._active for runner in parts.runners(model)):
        active.journals = [journal for journal in active.journals if journal is not entry.journal]
    attributes.forget(mixin, entry.step, keep=entry.state.names())
    if entry.from_constructor and not model._constructing:
        model._removed[name] = mixin._spent if isinstance(mixin, BaseMixin) else False
    if not model.transformer._active.shared and not any(mixin is other for other in model.mixins.values()):
        vars(mixin).pop("transformer", None)


def get(model: "BaseModel", name: str) -> Any:
    known = parts.mixins(model)
    if name not in known:
        raise UnknownMixinError(
            f"The model has no mixin {name!r}.{did_you_mean(name, known)} It has: {listing(known) or 'none'}."
        )
    return known[name]


@contextmanager
def replayed(model: "BaseModel", entry: Entry) -> Iterator[None]:
    """Count what the block changes in the model as the mixin's work, which loading repeats."""
    known = set(model.modules())
    with attributes.recording(model, entry.step):
        yield
    for module in set(model.modules()) - known:
        attributes.remember_as_built(module)


def steps_of(root: nn.Module) -> list[attributes.Step]:
    """What loading repeats for the models in `root`: their constructors, and the adding of their mixins."""
    models: list[Any] = [module for module in root.modules() if hasattr(module, "_entries")]
    entries = [entry for model in models for entry in model._entries.values()]
    return [model._construction for model in models] + [entry.step for entry in entries]


class UnknownMixinError(MixinError, KeyError):
    """Also a KeyError, which is what SwissArmyTransformer's users catch."""

    __str__ = MixinError.__str__


def synchronize(model: "BaseModel", skip: set[int]) -> None:
    """Make the model's new whole tensors the same on every rank."""
    if is_skipping_init():
        return
    differed = synchronize_replicas(model, model.transformer.parallel_group, skip)
    foreign = [name for name, mixin in model.mixins.items() if not type(mixin).__module__.startswith("sat.")]
    if differed := [key for key in differed if key.startswith(tuple(f"mixins.{name}." for name in foreign))]:
        warn(
            f"{listing(differed)} differed between model-parallel ranks, and now have the first rank's values. "
            "Seed the ranks alike; if they are meant to differ, declare them with register_sharded."
        )


@contextmanager
def _transaction(model: "BaseModel", *others: nn.Module) -> Iterator[None]:
    snapshot = Snapshot(model, *others)
    try:
        yield
    except BaseException:
        snapshot.restore()
        for runner in parts.runners(model):
            runner.transformer._install(runner._binding)
        raise


def _plan(model: "BaseModel", mixins: dict[str, BaseMixin], entries: dict[str, Entry]) -> HookPlan:
    links: list[Link] = find_links("model", model)
    for name, mixin in [*model.mixins.items(), *mixins.items()]:
        links += find_links(name, mixin)
    return resolve(links, {name: entry.replaces for name, entry in (model._entries | entries).items()})


def _check_new(model: "BaseModel", name: str, mixin: BaseMixin) -> None:
    if not isinstance(mixin, BaseMixin):
        hint = f" Pass an instance: {mixin.__name__}()." if isinstance(mixin, type) else ""
        raise MixinError(f"add_mixin takes a name and a BaseMixin, but got {mixin!r}.{hint}")
    if "shard_specs" not in vars(mixin):
        raise MixinError(f"{type(mixin).__name__}.__init__ must call super().__init__().")
    if (
        not isinstance(name, str)
        or not name
        or "." in name
        or (name not in model.mixins and hasattr(model.mixins, name))
    ):
        raise MixinError(
            f"{name!r} cannot name a mixin. Use text with no dot that is not an attribute of nn.ModuleDict."
        )


def _check_displaced(model: "BaseModel", name: str, entry: Entry, plan: HookPlan) -> None:
    pairs = [(chain.displaced[-1], chain.provider) for chain in plan.chains.values() if chain.displaced]
    displaced = [old for old, new in pairs if new is not None and new.owner == name]
    for owner in entry.replaces:
        if all(link.owner != owner for link in displaced):
            hint = did_you_mean(owner, [other for other in model.mixins if other != owner])
            raise MixinError(f"{name!r} is to replace {owner!r}, which provides none of the same hooks.{hint}")
    for link in displaced:
        if link.owner not in entry.replaces:
            warn(
                f"{name!r} takes over {link.point} from {link.owner!r}. "
                f"Pass replaces={link.owner!r} to say it is meant."
            )


def _fit(model: "BaseModel", name: str, mixin: BaseMixin) -> None:
    """Give the mixin the model's transformer, ranks, mode, device and type."""
    transformer = model.transformer
    if vars(mixin).get("transformer", transformer) is not transformer:
        warn(f"The mixin {name!r} came from another model, whose copy of it will now use this model's transformer.")
    mixin._modules.pop("transformer", None)
    mixin.__dict__["transformer"] = transformer
    nested = {id(part) for inner in mixin.modules() if isinstance(inner, type(transformer)) for part in inner.modules()}
    nested |= {id(part) for inner in mixin.modules() if hasattr(inner, "_entries") for part in inner.modules()}
    repartition((part for part in mixin.modules() if id(part) not in nested), transformer.parallel_group)
    if not model._constructing:
        mixin.train(model.training)
    place_like(mixin, transformer)


def _adopt(model: "BaseModel", name: str, mixin: BaseMixin) -> None:
    """A script written for checkpoints that forget their mixins adds them again. The loaded weights must stay."""
    entry, loaded = model._entries.get(name, Entry()), model.mixins[name]
    if not (entry.restored and same_construction(loaded, mixin)):
        origin = " The checkpoint restored it, with other arguments." if entry.restored else ""
        raise MixinError(
            f"The model already has a mixin {name!r}.{origin} Choose another name, or del_mixin({name!r}) first."
        )
    mixin.__dict__ = loaded.__dict__  # the caller's object is now the loaded one in all but identity
    model.mixins[name], entry.restored = mixin, False
    collect(model)
