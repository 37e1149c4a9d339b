"""Keeps track of a model's mixins: adds and deletes them, and resolves their hooks after each change.

Adding or deleting a mixin is a transaction, so after an error the model is as it was.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from sat.errors import MixinError, did_you_mean, listing, warn
from sat.hooks.chain import HookPlan, Link, check_names, find_links, resolve
from sat.hooks.marks import promises
from sat.model.binding import Binding, bind, open_calls
from sat.model.edits import Bookkeeping, Editor, Journal, Snapshot, place_like
from sat.model.mixin import BaseMixin
from sat.model.recording import attributes
from sat.model.recording.arguments import same_construction
from sat.model.transformer import BaseTransformer
from sat.model.weak_refs import Token, WeakMethod
from sat.mpu.groups import using_group
from sat.mpu.sharded import is_skipping_init, repartition, synchronize_replicas

#: Stands for `HookedModel`, which imports this module.
Model = Any


@dataclass
class Entry(Bookkeeping):
    """A record of how one mixin was added to a model, which is what deleting it and saving it need to know."""

    reinit: bool = False
    replaces: tuple[str, ...] = ()
    #: The model's constructor added it, so a checkpoint needs no recipe for it.
    from_constructor: bool = False
    #: The constructor of the enclosing composite added it, so a checkpoint of this part alone does need a recipe.
    from_composite: bool = False
    #: It was added after its model had been nested in another model's mixin, whose recipe would not add it again.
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


class MixinStack(Bookkeeping):
    """The state of one model's mixins: an `Entry` for each, and the `Binding` of their resolved hooks.

    The stack holds no reference to its model, so that a deleted model is freed at once. Its methods are given the
    model.
    """

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        #: The constructor's mixins that were deleted, each with whether it had been merged first.
        self.removed: dict[str, bool] = {}
        #: The same for those that the constructor of a composite deleted from this part.
        self.removed_by_composite: dict[str, bool] = {}
        #: For a composite, the stack of each part, by the part's name.
        self.parts: dict[str, MixinStack] = {}
        self.binding = bind(HookPlan({}), None, False, Token())
        #: What the model's constructor changed in modules after it built them.
        self.construction = attributes.Step()
        self.is_constructing = True
        #: Whether the model lies inside a mixin of another.
        self.is_nested = False
        #: The layers that a mixin of the composite around the model asks to recompute.
        self.recomputed_from_above: frozenset[int] = frozenset()

    def all_entries(self) -> dict[str, Entry]:
        """Return the entry of each mixin by name, including those in a composite's parts, such as "encoder.lora".

        Seen from a part, a mixin that the composite's constructor added does not count as `from_constructor`.
        """
        found = {f"{part}.{name}": entry for part, stack in self.parts.items() for name, entry in stack.entries.items()}
        for name, entry in self.entries.items():
            found[name] = dataclasses.replace(entry, from_constructor=False) if entry.from_composite else entry
        return found

    def all_removed(self) -> dict[str, bool]:
        """Map each deleted mixin that a constructor had added, in any part, to whether it was merged first."""
        found = {f"{part}.{name}": flag for part, stack in self.parts.items() for name, flag in stack.removed.items()}
        return self.removed_by_composite | found | self.removed

    def finish_construction(self, model: Model) -> None:
        """Mark the model's constructor as finished. A checkpoint must record any later mixin or changed attribute."""
        self.is_constructing = False
        for stack in self.parts.values():
            stack.removed_by_composite, stack.removed = stack.all_removed(), {}
            for entry in stack.entries.values():
                entry.from_composite |= not entry.from_constructor
                entry.from_constructor = True
        construction = attributes.Step()  # a new step, because it must come after those of the constructor's mixins
        attributes.accept(model, construction, steps_of(model))
        self.construction = construction
        _synchronize(model, set())

    def resolve(self, model: Model) -> None:
        """Order the hooks of the model and its mixins into chains, and install those on the transformer."""
        mixins = [mixin for mixin in model.mixins.values() if isinstance(mixin, BaseMixin)]
        if model.part_names:
            for part in model.leaf_models():
                part.mixin_stack.recomputed_from_above = _recomputed_layers(mixins, part)
                part.mixin_stack.resolve(part)
            return
        recomputed = _recomputed_layers(mixins, model) | self.recomputed_from_above
        causal, owner = bool(model.config.is_causal), self.binding.owner
        self.binding = _with_position_share(
            bind(self._plan(model), model.transformer, causal, owner, recomputed), mixins
        )
        model.transformer.install(self.binding)

    def binding_with(self, model: Model, name: str, mixin: BaseMixin) -> Binding:
        """Return the hooks that the model would have with one more mixin, for `transformer.running` to run it under.

        The model does not change, so `attach` does not run, and the mixin must have no weights.
        """
        plan, own = self._plan(model, (name, mixin, Entry())), self.binding
        return _with_position_share(bind(plan, model.transformer, own.causal, own.owner, own.recomputed), [mixin])

    def add(self, model: Model, name: str, mixin: BaseMixin, reinit: bool, replaces: str | Sequence[str]) -> None:
        """Add a mixin to `model`: check its hooks, run its `attach` and `reinit`, and install the new chains."""
        _check_new(model, name, mixin)
        if name in model.mixins:
            self._adopt(model, name, mixin)
            return
        check_names(mixin)
        displaced = (replaces,) if isinstance(replaces, str) else tuple(replaces)
        entry = Entry(reinit, displaced, from_constructor=self.is_constructing, is_late=self.is_nested)
        plan = self._plan(model, (name, mixin, entry))
        if model.part_names and plan.links:
            choices = " or ".join(repr(f"{part}.{name}") for part in model.part_names)
            raise MixinError(
                f"{name!r} has hooks, and {type(model).__name__} has several transformers. Add it to one, as {choices}."
            )
        _check_displaced(model, name, entry, plan)
        if mixin.overrides("attach") or (reinit and mixin.overrides("reinit")):
            finish_open_calls(model)
        existing = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        attributes.remember_as_built(mixin)
        entry.state = attributes.changed(mixin, steps_of(mixin))
        with (
            _transaction(model, mixin),
            using_group(model.transformer.parallel_group),
            _recording_changes(model, entry),
        ):
            self._prepare(model, name, mixin)
            model.mixins[name], self.entries[name] = mixin, entry
            mixin.attach(Editor(model, entry.journal))
            place_like(mixin, model.transformer)
            self.resolve(model)
            if reinit:
                mixin.reinit(model)
                self.resolve(model)
        attributes.accept(mixin, entry.step, steps_of(mixin))
        for leaf in model.leaf_models():
            leaf.transformer.journals += (entry.journal,)
        for stack in _stacks_in(mixin):
            stack.is_nested = True
        if not self.is_constructing:
            _synchronize(model, existing)

    def delete(self, model: Model, name: str) -> None:
        """Remove the mixin `name` from `model`, undo its edits, and install the remaining hooks."""
        mixin, names = model.mixins[name], list(model.mixins)
        journals = {other: entry.journal for other, entry in self.entries.items() if other != name}
        later = {other: journals[other] for other in names[names.index(name) + 1 :] if other in journals}
        for other, journal in journals.items():
            if any(edit.path.startswith(f"mixins.{name}.") for edit in journal.replacements):
                raise MixinError(
                    f"Cannot delete {name!r}: {other!r} has wrapped a module inside it. Delete {other!r} first."
                )
        is_mixin = isinstance(mixin, BaseMixin)
        if is_mixin and (mixin.overrides("attach") or mixin.overrides("on_delete")):
            finish_open_calls(model)
        with _transaction(model):
            entry = self.entries.pop(name, Entry())
            for other_entry in self.entries.values():
                if name in other_entry.replaces:  # it now replaces what the deleted mixin had replaced
                    other_entry.replaces += entry.replaces
            del model.mixins[name]
            self.resolve(model)
            model.mixins[name] = mixin  # put it back for the undo, because the modules that it edited may lie inside it
            entry.journal.undo(model, name, later, journals.values())
            del model.mixins[name]
            if is_mixin:
                mixin.on_delete()
        for transformer in (leaf.transformer for leaf in model.leaf_models()):
            transformer.journals = tuple(journal for journal in transformer.journals if journal is not entry.journal)
        attributes.forget(mixin, entry.step, keep=entry.state.names())
        if entry.from_constructor and not self.is_constructing:
            self.removed[name] = is_mixin and mixin.is_merged
        is_in_use = model.transformer.is_shared or open_calls(model.transformer) or mixin in model.mixins.values()
        if is_mixin and not is_in_use:
            mixin.set_transformer(None)

    def reinit(self, model: Model, name: str) -> None:
        """Run the `reinit` of the mixin `name`, and record that loading a checkpoint must run it too."""
        finish_open_calls(model)
        entry = self.entries.setdefault(name, Entry())
        with using_group(model.transformer.parallel_group), _recording_changes(model, entry):
            model.mixins[name].reinit(model)
        entry.reinit = True

    def _plan(self, model: Model, *newcomers: tuple[str, BaseMixin, Entry]) -> HookPlan:
        """Resolve the hooks that the model would have with these further mixins, without installing them."""
        links = [_held_weakly(link, model) for link in find_links("model", model)]
        for name, mixin, *_ in [*model.mixins.items(), *newcomers]:
            links += find_links(name, mixin)
        entries = self.entries | {name: entry for name, _, entry in newcomers}
        return resolve(links, {name: entry.replaces for name, entry in entries.items()})

    def _prepare(self, model: Model, name: str, mixin: BaseMixin) -> None:
        """Give a new mixin the model's transformer, process group, training mode, device and dtype."""
        transformer = model.transformer
        mixin._modules.pop("transformer", None)
        if getattr(mixin, "transformer", transformer) is not transformer:
            warn(f"The mixin {name!r} came from another model, whose copy of it will now use this model's transformer.")
        mixin.set_transformer(transformer)
        inner = [part for part in mixin.modules() if isinstance(part, BaseTransformer) or _stack_of(part)]
        nested = {part for module in inner for part in module.modules()}
        repartition((part for part in mixin.modules() if part not in nested), transformer.parallel_group)
        if not self.is_constructing:
            mixin.train(model.training)
        place_like(mixin, transformer)

    def _adopt(self, model: Model, name: str, mixin: BaseMixin) -> None:
        """Accept a second `add_mixin` of a mixin that the checkpoint has restored, keeping the loaded weights.

        Scripts for SwissArmyTransformer do this, because its checkpoints do not record their mixins.
        """
        entry, loaded = self.entries.get(name, Entry()), model.mixins[name]
        if not (entry.restored and same_construction(loaded, mixin)):
            origin = " The checkpoint restored it, with other arguments." if entry.restored else ""
            raise MixinError(
                f"The model already has a mixin {name!r}.{origin} Choose another name, or del_mixin({name!r}) first."
            )
        mixin.__dict__ = loaded.__dict__  # the caller's object takes over all the state of the loaded mixin
        model.mixins[name], entry.restored = mixin, False
        self.resolve(model)


def key_prefix(name: str) -> str:
    """Return the prefix of a mixin's state-dict keys: "mixins.lora." for "lora", or for "encoder.lora" that part's."""
    part, dot, own = name.rpartition(".")
    return f"{part}{dot}mixins.{own}."


def steps_of(root: nn.Module) -> list[attributes.Step]:
    """Return the attribute changes that loading will repeat: those made by constructors and by adding mixins.

    This covers every model inside `root`. A checkpoint has to store only the changes that are not among these.
    """
    stacks = _stacks_in(root)
    return [stack.construction for stack in stacks] + [e.step for stack in stacks for e in stack.entries.values()]


def finish_open_calls(model: Model) -> None:
    """Complete the model's unfinished streams and unread logits now, because its modules are about to change."""
    for leaf in model.leaf_models():
        for call in list(open_calls(leaf.transformer)):
            call.finish()


def _held_weakly(link: Link, model: Model) -> Link:
    """If `link` is a method of the model itself, make it refer to the model weakly, to avoid a reference cycle."""
    if not (inspect.ismethod(link.function) and link.function.__self__ is model):
        return link
    return dataclasses.replace(link, function=WeakMethod(model, link.function.__func__))


def _stack_of(module: nn.Module) -> MixinStack | None:
    stack = vars(module).get("mixin_stack")
    return stack if isinstance(stack, MixinStack) else None


def _stacks_in(root: nn.Module) -> list[MixinStack]:
    return [stack for stack in map(_stack_of, root.modules()) if stack is not None]


def _with_position_share(binding: Binding, mixins: list[BaseMixin]) -> Binding:
    splitting = [mixin for mixin in mixins if mixin.overrides("position_share")]
    if len(splitting) > 1:
        raise MixinError(f"{listing(type(mixin).__name__ for mixin in splitting)} each split the positions. Keep one.")
    return dataclasses.replace(binding, position_share=splitting[0].position_share) if splitting else binding


def _recomputed_layers(mixins: list[BaseMixin], model: Model) -> frozenset[int]:
    return frozenset(layer for mixin in mixins for layer in mixin.recomputed_layers(len(model.transformer.layers)))


@contextmanager
def _recording_changes(model: Model, entry: Entry) -> Iterator[None]:
    """Credit to a mixin the attribute changes made inside this block, so they do not count as the user's edits."""
    known = set(model.modules())
    with attributes.recording(model, entry.step):
        yield
    for module in set(model.modules()) - known:
        attributes.remember_as_built(module)


@contextmanager
def _transaction(model: Model, *others: nn.Module) -> Iterator[None]:
    """Restore the model, its hooks and the `others` to their present state if the block raises."""
    snapshot = Snapshot(model, *others)
    try:
        yield
    except BaseException:
        snapshot.restore()
        for leaf in model.leaf_models():
            leaf.transformer.install(leaf.mixin_stack.binding)
        raise


def _synchronize(model: Model, skip: set[int]) -> None:
    """Give all ranks the first rank's values of the replicated tensors, except for those whose id is in `skip`."""
    if is_skipping_init():
        return
    differed = synchronize_replicas(model, model.transformer.parallel_group, skip)
    unaware = [key_prefix(name) for name, mixin in model.mixins.items() if not promises(mixin, "supports_parallelism")]
    differed = [key for key in differed if key.startswith(tuple(unaware))]
    if differed:
        warn(
            f"{listing(differed)} differed between model-parallel ranks, and now have the first rank's values. "
            "Seed the ranks alike; if they are meant to differ, declare them with register_sharded."
        )


def _check_new(model: Model, name: str, mixin: BaseMixin) -> None:
    if not isinstance(mixin, BaseMixin):
        hint = f" Pass an instance: {mixin.__name__}()." if isinstance(mixin, type) else ""
        raise MixinError(f"add_mixin takes a name and a BaseMixin, but got {mixin!r}.{hint}")
    if "shard_specs" not in vars(mixin):
        raise MixinError(f"{type(mixin).__name__}.__init__ must call super().__init__().")
    is_plain_text = isinstance(name, str) and name and "." not in name
    if not is_plain_text or (name not in model.mixins and hasattr(model.mixins, name)):
        raise MixinError(
            f"{name!r} cannot name a mixin. Use text with no dot that is not an attribute of nn.ModuleDict."
        )


def _check_displaced(model: Model, name: str, entry: Entry, plan: HookPlan) -> None:
    """Raise if `replaces` names a mixin that is not displaced, and warn if one is displaced without being named."""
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
