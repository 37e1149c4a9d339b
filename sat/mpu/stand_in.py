"""`StandIn`, a parameter that has a shape, a dtype and a device, but whose values are kept somewhere else.

A parameter becomes one in place, and can become ordinary again. So it keeps its identity, its attributes and its ties.
During a pass, a `Gathered` parameter with the values takes its place.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, cast

import torch
from torch import Tensor, nn

from sat.errors import ShardingError
from sat.kernels.cpu import PLAIN_TYPES
from sat.torch_private import edit_count, pytree, without_subclass_overrides

#: The methods and properties of a tensor that do not depend on its values.
METADATA = frozenset(
    """
    __len__ device dim dtype element_size grad is_cpu is_floating_point is_leaf is_meta ndim new_empty new_zeros numel
    requires_grad requires_grad_ shape size
    """.split()  # noqa: SIM905
)
#: Those about the tensor object, or about its memory, of which a stand-in has one element.
_ABOUT_ITSELF = frozenset(
    """
    _backward_hooks _has_compatible_shallow_copy_type _version empty_like grad_fn is_complex is_cuda is_inference
    itemsize layout nbytes register_hook untyped_storage zeros_like
    """.split()  # noqa: SIM905
)


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a tensor that takes no memory. It is NaN, so that it could never pass for a weight."""
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(shape)


def function_name(func: Any) -> str:
    """Return the name of a torch function, or of the property that it gets or sets."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name


class StandIn(nn.Parameter):
    """A parameter without memory. A torch function that needs its values gets the result of `_values()` instead."""

    _values: Callable[[], Tensor]

    @classmethod
    def take_over(
        cls, parameter: Tensor, values: Callable[[], Tensor], dtype: torch.dtype, device: torch.device
    ) -> Self:
        """Turn `parameter` into a stand-in for `values()`, and let go of its memory."""
        with without_subclass_overrides():
            parameter.data = placeholder(parameter.shape, dtype, device)
        parameter.__class__ = cls
        vars(parameter)["_values"] = values
        return cast(Self, parameter)

    def become_ordinary(self, values: Tensor) -> None:
        """Turn back into a plain parameter that holds `values`."""
        del self._values
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        self.data = values

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        is_example = name in ("to", "type_as") and not isinstance(args[0], StandIn)
        if name in METADATA or name in _ABOUT_ITSELF or is_example:
            with without_subclass_overrides():
                return func(*args, **kwargs)
        if name == "register_post_accumulate_grad_hook":
            refuse_accumulation_hook(f"A parameter of shape {list(args[0].shape)}")
        if name == "data":  # by attribute, which a `Gathered` parameter can see
            values = args[0].current_values() if isinstance(args[0], StandIn) else args[0]
            return values.data if len(args) == 1 else setattr(values, "data", _ordinary(args[1]))
        args, kwargs = _ordinary((args, kwargs))
        return func(*args, **kwargs)

    def current_values(self) -> Tensor:
        """Return the ordinary tensor that this one stands for now."""
        return self._values()


def _ordinary(tree: Any) -> Any:
    """Replace each stand-in in nested containers by its values."""
    return pytree.tree_map_only(StandIn, StandIn.current_values, tree)


class Gathered(nn.Parameter):
    """A stand-in's values for one pass. It has the stand-in's attributes, and leaves gradient hooks with that.

    A write through its `.data` shows in its version counter, as any other does. So no value is read to find a change.
    """

    __slots__ = ("_original", "_stand_in")
    _original: Tensor
    _stand_in: Tensor

    @classmethod
    def of(cls, stand_in: Tensor, values: Tensor) -> Self:
        gathered = cls(values, stand_in.requires_grad)
        gathered._stand_in, gathered._original, gathered.__dict__ = stand_in, values, vars(stand_in)
        return gathered

    @property
    def is_changed(self) -> bool:
        """Whether it was written to, frozen or unfrozen, or has other `.data`. Swapping that and back is no change."""
        has_same_data = self.dtype == self._original.dtype and self.is_set_to(self._original)
        return bool(edit_count(self)) or not has_same_data or self.requires_grad != self._stand_in.requires_grad

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        cast(Any, Tensor.data).__set__(self, values)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.detach().clone(), self.requires_grad))

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        return self._stand_in.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> Any:
        return self._stand_in.register_post_accumulate_grad_hook(hook)


PLAIN_TYPES.append(Gathered)


def refuse_accumulation_hook(subject: str) -> NoReturn:
    raise ShardingError(
        f"{subject} has a hook from register_post_accumulate_grad_hook, but under FSDP no rank has its whole "
        "accumulated gradient. Use register_hook, which gets each micro-batch's."
    )
