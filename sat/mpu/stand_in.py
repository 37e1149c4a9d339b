"""`StandIn`, a parameter that has a shape, a dtype and a device, but whose values are kept somewhere else.

A parameter becomes one in place, and can become ordinary again. So it keeps its identity, its attributes and its ties.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from sat.torch_private import pytree, without_subclass_overrides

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
        args, kwargs = pytree.tree_map_only(StandIn, StandIn.current_values, (args, kwargs))
        return func(*args, **kwargs)

    def current_values(self) -> Tensor:
        """Return the ordinary tensor that this one stands for now."""
        return self._values()
