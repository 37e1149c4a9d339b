"""The base class of everything that can be added to a model."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from sat.hooks import marks
from sat.model.registry import mixin_registry
from sat.model.storage import attributes
from sat.model.storage.codec import copied
from sat.mpu.sharded import ShardedModule

if TYPE_CHECKING:
    from sat.model.edits import Editor
    from sat.model.transformer import BaseTransformer


class BaseMixin(ShardedModule):
    """Hooks, parameters and module edits that extend a model. A method named after a hook point is a hook.

    Subclassing registers the class, and the constructor's arguments are recorded, so that a checkpoint can
    rebuild the mixin.
    """

    #: Set by `add_mixin`. It is no child, so it adds no keys to the state dict.
    transformer: "BaseTransformer"
    #: False if a hook mixes positions outside `attention_fn`: generation then runs without the cache. True if the
    #: hooks are known to be right with it: generation then skips its own check of them.
    cacheable: ClassVar[bool | None] = None
    #: Scalar side heads of this mixin that `model.loss` adds, each with its weight.
    loss_weights: Mapping[str, float] = MappingProxyType({})
    #: It is meant to train on a frozen model. In a training config it then trains alone, with the heads.
    is_adapter: ClassVar[bool] = False
    #: Attributes that a checkpoint leaves out, such as caches. It keeps any other that changes after construction.
    transient: ClassVar[tuple[str, ...]] = ()
    #: It has been merged into the model, so a checkpoint leaves it out.
    _spent = False
    #: It is built in, but shows the activations to the user's code.
    _watches = False
    _constructor_call: tuple[tuple[Any, ...], dict[str, Any]]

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
        mixin.__dict__["_constructor_call"] = copied((args, kwargs))  # the caller or the constructor may edit them
        return mixin

    @attributes.remembering
    def __init__(self) -> None:
        super().__init__()

    def __setattr__(self, name: str, value: Any) -> None:
        if not torch.compiler.is_compiling():
            attributes.note_assignment(self, name)
        super().__setattr__(name, value)

    def attach(self, edit: "Editor") -> None:
        """Runs when the mixin is added. Changes made through `edit` are undone by `del_mixin`."""

    def reinit(self, parent_model: Any = None) -> None:
        """Runs on `add_mixin(..., reinit=True)` and `model.reinit()`, to set weights from the rest of the model."""

    def _leave(self) -> None:
        """Runs when it is deleted, to take back what no journal holds."""

    def _beneath(self) -> dict[str, int]:
        return {}

    def _recomputed_layers(self, count: int) -> Iterable[int]:
        return ()


mixin_registry.register(BaseMixin)
