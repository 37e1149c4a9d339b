"""`BaseMixin`, the base class of everything that can be added to a model."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import torch

from sat.generation.rollback import note_writer
from sat.hooks import marks
from sat.model.edits import Editor
from sat.model.recording import attributes
from sat.model.recording.arguments import copied
from sat.model.registry import mixin_registry
from sat.model.weak_refs import OnTransformer
from sat.mpu.sharded import ShardedModule
from sat.ops.sequence_share import SequenceShare


class BaseMixin(OnTransformer, ShardedModule):
    """A module that extends a model with hooks, parameters, or changes to the model's own modules.

    A method that is named after a hook point runs at that point. Once the mixin is added, `self.transformer` is the
    model's transformer. Defining a subclass registers it, and its constructor's arguments are recorded, so that a
    checkpoint can rebuild the mixin.

    The class attributes below are traits, by which a subclass tells sat what it may assume.
    """

    #: True: it gives the same results with the KV cache, and keeps per-row or per-position state only in `layer_state`.
    #: None: generation verifies that with an uncached pass. False: generation runs without the cache.
    cacheable: bool | None = None
    #: It records activations, so it must see every row and token, and no draft tokens. A pass that only verifies the
    #: cache has the keyword `verifying`, so that the mixin can skip it.
    observes: ClassVar[bool] = False
    #: It is written for tensor parallelism: its head sums its own gradient, and any rank's initial weights will do.
    supports_parallelism: ClassVar[bool] = False
    #: It treats each document of a packed row as if it were alone, so a training run may pack without checking that.
    supports_packing: ClassVar[bool] = False
    #: Its hooks in the layers, and its modules, work on one rank's share of the positions. Otherwise they get all.
    supports_sequence_parallelism: ClassVar[bool] = False
    #: The modules and functions that its `attach` puts into the model treat each position alone, as `@tokenwise` says
    #: of a hook. GRPO may then read a prompt once for all its responses.
    edits_tokenwise: ClassVar[bool] = False
    #: It is a part of an architecture. If the model's constructor adds it, forks share its weights.
    is_backbone: ClassVar[bool] = False
    #: `attach` and `reinit` keep nothing from the model's weights, so loading may run them before reading those.
    ignores_weights: ClassVar[bool] = False
    #: Its wrappers change the names of the model's weights. To load without it, it is built and then deleted.
    renames_weights: ClassVar[bool] = False
    #: Auxiliary losses: the names of scalar side heads that `model.loss` adds, each with its weight.
    loss_weights: Mapping[str, float] = MappingProxyType({})
    #: It is meant to train on a frozen model, so by default a training run trains only it and the heads.
    is_adapter: ClassVar[bool] = False
    #: Attributes that a checkpoint leaves out, such as caches. It keeps any other that changes after construction.
    transient: ClassVar[tuple[str, ...]] = ()
    #: It has been merged into the model, so a checkpoint leaves it out.
    is_merged = False
    constructor_call: tuple[tuple[Any, ...], dict[str, Any]]

    non_conflict = staticmethod(marks.non_conflict)
    replacable = staticmethod(marks.replacable)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        mixin_registry.register(cls)
        if "__init__" in vars(cls):
            cls.__init__ = attributes.remembering(cls.__init__)  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # An `__init__` from a decorator such as dataclass, or from another base class, is not wrapped yet.
        if not attributes.is_remembering(cls.__init__):
            cls.__init__ = attributes.remembering(cls.__init__)  # type: ignore[method-assign]
        mixin = super().__new__(cls)
        # Copy the arguments, because the caller or the constructor may edit them later.
        mixin.__dict__["constructor_call"] = copied((args, kwargs))
        return mixin

    @attributes.remembering
    def __init__(self) -> None:
        super().__init__()

    def __setattr__(self, name: str, value: Any) -> None:
        if not torch.compiler.is_compiling():
            attributes.note_assignment(self, name)
            note_writer(self, name)
        super().__setattr__(name, value)

    def attach(self, edit: Editor) -> None:
        """Override this to change the model's modules when the mixin is added. `del_mixin` undoes what `edit` did."""

    def reinit(self, parent_model: Any = None) -> None:
        """Override this to initialise the mixin from the model's weights.

        It runs on `add_mixin(..., reinit=True)` and on `model.reinit()`.
        """

    def on_delete(self) -> None:
        """Override this to undo, when the mixin is deleted, any change that was not made through the `Editor`."""

    def wrappers_beneath(self) -> dict[str, int]:
        """Map the path of each layer whose weights depend on the wrappers under it to the number of those wrappers.

        DoRA's magnitudes do, so loading checks that the counts are unchanged. Most mixins have no such layer.
        """
        return {}

    def state_before_attach(self) -> dict[str, Any]:
        """Return plain attributes that loading must set before it adds the mixin, because `attach` depends on them.

        Override this if the mixin's parameters change their shapes after it is added.
        """
        return {}

    def recomputed_layers(self, count: int) -> Iterable[int]:
        """Return the indices, below `count`, of the layers that this mixin wants activation checkpointing for."""
        return ()

    def position_share(self, length: int, keywords: Mapping[str, Any]) -> SequenceShare | None:
        """Override this to have the layers and the loss run on only a share of a pass's `length` positions.

        `keywords` are the call's. The mixin's hooks must then bring the positions together wherever they mix.
        """
        return None

    def overrides(self, method: str) -> bool:
        """Return whether this mixin overrides the `BaseMixin` method of this name, such as "attach"."""
        return getattr(getattr(self, method), "__func__", None) is not getattr(BaseMixin, method)


mixin_registry.register(BaseMixin)
