"""Tensors whose values are computed only when something first reads them.

An attention mask or bias has a value for each pair of query and key, which is too many to store for a long input. The
attention function can work from a description instead. Hooks are promised a tensor all the same, so they get a
`LazyTensor`, which costs nothing as long as they only pass it on.
"""

from typing import Any

import torch
from torch import Tensor

from sat import torch_private
from sat.torch_private import edit_count, pytree


class Description:
    """Holds the shape, dtype and device of a `LazyTensor`. A subclass computes the values in `build`."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        #: The values, once something has read them.
        self.values: Tensor | None = None
        #: Whether the values were handed to code whose edits torch does not count, such as numpy.
        self.escaped = False
        self._built_version = 0

    def build(self) -> Tensor:
        raise NotImplementedError

    def dense(self) -> Tensor:
        """Return the values as an ordinary tensor. It is built only once, so every reader sees an in-place edit."""
        if self.values is None:
            with torch.inference_mode(False):  # inference tensors do not count their edits
                self.values = self.build()
            self._built_version = edit_count(self.values)
        return self.values

    @property
    def is_current(self) -> bool:
        """Whether the description still matches the values, which it does until something may have edited them."""
        if self.values is None:
            return True
        return not self.escaped and edit_count(self.values) == self._built_version


def can_defer() -> bool:
    """Whether lazy tensors may be used here: not under a compiler or a tracer, which drop unread work themselves."""
    return torch_private.AVAILABLE and not (torch.compiler.is_compiling() or torch.jit.is_tracing())


def can_read(x: Tensor) -> bool:
    """Whether Python may choose a branch by the values of `x`: not in compiled code, nor under `torch.vmap`."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing() or x.is_meta) and torch.func.debug_unwrap(x) is x
    )


def _getters(names: str) -> set[Any]:
    return {getattr(Tensor, name).__get__ for name in names.split()}


def _methods(names: str) -> set[Any]:
    return {getattr(Tensor, name) for name in names.split()}


#: Calls that the shape, dtype and device are enough to answer.
_METADATA = (
    _getters("shape dtype device layout ndim requires_grad is_leaf grad grad_fn _version")
    | _getters("is_cpu is_cuda is_meta is_mps is_nested is_sparse")
    | _methods("size dim ndimension numel nelement element_size get_device is_inference __len__ __hash__")
    | _methods("is_floating_point is_complex")
    | {torch.numel, torch.is_floating_point, torch.is_complex}
)
_FACTORIES = _methods("new_empty new_full new_ones new_tensor new_zeros")
_SET_REQUIRES_GRAD = {Tensor.requires_grad.__set__, Tensor.requires_grad_}  # type: ignore[attr-defined]
#: Calls through which the values can be edited without torch counting it.
_SHARE_MEMORY = (
    _getters("data") | _methods("numpy data_ptr untyped_storage __array__ __dlpack__") | {Tensor.data.__set__}  # type: ignore[attr-defined]
)


class LazyTensor(Tensor):
    """A tensor that has a shape, a dtype and a device, but no memory. Operations on it use `description.dense()`."""

    description: Description

    @staticmethod
    def __new__(cls, description: Description) -> "LazyTensor":
        self = torch_private.tensor_without_memory(cls, description.shape, description.dtype, description.device)
        self.description = description
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], LazyTensor):
            description = args[0].description
            if description.values is None:
                with torch_private.without_subclass_overrides():
                    result = _without_values(func, args, kwargs)
                if result is not NotImplemented:
                    return result
            if func in _SHARE_MEMORY:
                description.escaped = True
        args, kwargs = pytree.tree_map_only(LazyTensor, lambda x: x.description.dense(), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Handle the calls that come from C++, such as TorchScript's and autograd's, and skip `__torch_function__`."""
        if func is torch.ops.aten.detach.default:
            return LazyTensor(args[0].description)

        def values(x: LazyTensor) -> Tensor:
            # Below autograd, an in-place edit does not raise the version counter, so assume one.
            x.description.escaped = True
            return x.description.dense()

        args, kwargs = pytree.tree_map_only(LazyTensor, values, (args, kwargs or {}))
        return func(*args, **kwargs)


def _without_values(func: Any, args: Any, kwargs: Any) -> Any:
    """Answer a call on a lazy tensor without building it, or return NotImplemented if the call needs the values."""
    tensor, rest = args[0], args[1:]
    if func in _METADATA:
        return func(*args, **kwargs)
    if func is Tensor.detach and not tensor.requires_grad:
        return tensor
    if func in _SET_REQUIRES_GRAD and rest == (tensor.requires_grad,):
        return tensor
    if func in _FACTORIES or func is Tensor.to:
        sample = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        result = func(sample, *rest, **kwargs)
        if func in _FACTORIES:
            return result
        if result is sample:  # `to` has nothing to convert
            return tensor
    return NotImplemented


def description_of(x: object) -> Description | None:
    """Return the description of `x` if it is a lazy tensor that has not been edited, and otherwise None."""
    if isinstance(x, LazyTensor) and x.description.is_current:
        return x.description
    return None


def materialize(x: Tensor) -> Tensor:
    """Return the values of a lazy tensor as an ordinary one. Any other tensor is returned as it is."""
    return x.description.dense() if isinstance(x, LazyTensor) else x
