"""The base class of everything that can be added to a model."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import torch

from sat.generation.attributes import note_writer
from sat.hooks import marks
from sat.model.edits import Editor
from sat.model.recording import attributes
from sat.model.recording.codec import copied
from sat.model.registry import mixin_registry
from sat.model.weak import OnTransformer
from sat.mpu.sharded import ShardedModule


class BaseMixin(OnTransformer, ShardedModule):
    """Hooks, parameters and module edits that extend a model. A method named after a hook point is a hook.

    Subclassing registers the class, and the constructor's arguments are recorded, so that a checkpoint can
    rebuild the mixin. From `add_mixin` on, `self.transformer` is the model's.
    """

    #: True promises that the hooks and edits give the same with the cache, and keep nothing for a row or a position
    #: outside `layer_state`. Generation then skips its check of them. False makes it run without the cache.
    cacheable: bool | None = None
    #: It records what passes, so it must see every row and token, and no guess. A pass that only checks the cache has
    #: the keyword `verifying`, by which it can tell not to record that.
    observes: ClassVar[bool] = False
    #: It is written for split models: its head sums its own gradient, and the first rank's start serves all ranks.
    supports_parallelism: ClassVar[bool] = False
    #: It is a part of an architecture. If the model's constructor adds it, forks share its weights.
    is_backbone: ClassVar[bool] = False
    #: `attach` and `reinit` read no weight of the model for good, so loading may run them before the weights are in.
    ignores_weights: ClassVar[bool] = False
    #: Its edits store the model's own weights under other names. To load without it, it is built and then deleted.
    renames_weights: ClassVar[bool] = False
    #: Scalar side heads of this mixin that `model.loss` adds, each with its weight.
    loss_weights: Mapping[str, float] = MappingProxyType({})
    #: It is meant to train on a frozen model. In a training config it then trains alone, with the heads.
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
        if not attributes.is_remembering(cls.__init__):  # it comes from a decorator such as dataclass, or another base
            cls.__init__ = attributes.remembering(cls.__init__)  # type: ignore[method-assign]
        mixin = super().__new__(cls)
        mixin.__dict__["constructor_call"] = copied((args, kwargs))  # the caller or the constructor may edit them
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
        """Runs when the mixin is added. Changes made through `edit` are undone by `del_mixin`."""

    def reinit(self, parent_model: Any = None) -> None:
        """Runs on `add_mixin(..., reinit=True)` and `model.reinit()`, to set weights from the rest of the model."""

    def on_delete(self) -> None:
        """Runs when it is deleted, to take back what no journal holds."""

    def wrappers_beneath(self) -> dict[str, int]:
        """For each layer where its weights hold only over the wrappers that they were learnt on, their count."""
        return {}

    def recomputed_layers(self, count: int) -> Iterable[int]:
        """Which of the `count` layers are to run again in the backward pass, in place of keeping their activations."""
        return ()

    def overrides(self, method: str) -> bool:
        """Whether this mixin has a `method` of its own, in place of the one here that does nothing."""
        return getattr(getattr(self, method), "__func__", None) is not getattr(BaseMixin, method)


mixin_registry.register(BaseMixin)
