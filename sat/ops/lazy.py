"""Tensors that are only described until something needs their values.

An attention mask or bias has a value for each query and key, which is too many to write out for a long input. Hooks
are promised a tensor all the same, so they get one that is built when it is first read.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Description:
    """What a `LazyTensor` stands for. A subclass says how to `build` it."""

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
        """The values. They are built once, so that every reader sees an edit in place."""
        if self.values is None:
            with torch.inference_mode(False):  # inference tensors do not count their edits
                self.values = self.build()
            self._built_version = edit_count(self.values)
        return self.values

    @property
    def is_current(self) -> bool:
        """Whether the description still holds, because nothing has edited the values."""
        if self.values is None:
            return True
        return not self.escaped and edit_count(self.values) == self._built_version


def edit_count(tensor: Tensor) -> int:
    """How often a tensor has been changed in place. Compiled code cannot tell."""
    return 0 if torch.compiler.is_compiling() else tensor._version


def can_defer() -> bool:
    """Compilers and tracers need plain operations. They drop those whose result nothing reads."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing())


def can_read(x: Tensor) -> bool:
    """Whether Python may choose a branch by the values of `x`: not in compiled code, nor under `torch.vmap`."""
    return can_defer() and not x.is_meta and torch.func.debug_unwrap(x) is x


def _getters(names: str) -> set[Any]:
    return {getattr(Tensor, name).__get__ for name in names.split()}


def _methods(names: str) -> set[Any]:
    return {getattr(Tensor, name) for name in names.split()}


_METADATA = (
    _getters("shape dtype device layout ndim requires_grad is_leaf grad grad_fn _version")
    | _getters("is_cpu is_cuda is_meta is_mps is_nested is_sparse")
    | _methods("size dim ndimension numel nelement element_size get_device is_inference __len__ __hash__")
    | _methods("is_floating_point is_complex")
    | {torch.numel, torch.is_floating_point, torch.is_complex}
)
_FACTORIES = _methods("new_empty new_full new_ones new_tensor new_zeros")
_SET_REQUIRES_GRAD = {Tensor.requires_grad.__set__, Tensor.requires_grad_}  # type: ignore[attr-defined]
_SHARE_MEMORY = (
    _getters("data") | _methods("numpy data_ptr untyped_storage __array__ __dlpack__") | {Tensor.data.__set__}  # type: ignore[attr-defined]
)


class LazyTensor(Tensor):
    """Has a shape, a type and a device, but no memory. Any use of its values gets `description.dense()`."""

    description: Description

    @staticmethod
    def __new__(cls, description: Description) -> "LazyTensor":
        self = Tensor._make_wrapper_subclass(cls, description.shape, dtype=description.dtype, device=description.device)
        self.description = description
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], LazyTensor):
            description = args[0].description
            if description.values is None:
                with torch._C.DisableTorchFunctionSubclass():
                    result = _without_values(func, args, kwargs)
                if result is not NotImplemented:
                    return result
            if func in _SHARE_MEMORY:
                description.escaped = True
        args, kwargs = tree_map_only(LazyTensor, lambda x: x.description.dense(), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Calls from C++, such as TorchScript's and autograd's own, arrive here instead."""
        if func is torch.ops.aten.detach.default:
            return LazyTensor(args[0].description)

        def values(x: LazyTensor) -> Tensor:
            x.description.escaped = True  # edits are not counted below autograd
            return x.description.dense()

        args, kwargs = tree_map_only(LazyTensor, values, (args, kwargs or {}))
        return func(*args, **kwargs)


def _without_values(func: Any, args: Any, kwargs: Any) -> Any:
    """The result of a call that needs no values, such as those that checkpointing makes. Otherwise NotImplemented."""
    tensor, rest = args[0], args[1:]
    if func in _METADATA:
        return func(*args, **kwargs)
    if func is Tensor.detach and not tensor.requires_grad:
        return tensor
    if func in _SET_REQUIRES_GRAD and rest == (tensor.requires_grad,):
        return tensor
    if func in _FACTORIES or func is Tensor.to:
        result = func(sample := torch.empty(0, dtype=tensor.dtype, device=tensor.device), *rest, **kwargs)
        if func in _FACTORIES:
            return result
        if result is sample:
            return tensor
    return NotImplemented


def description_of(x: object) -> Description | None:
    """What a lazy tensor stands for. None for an edited one, and for anything else."""
    if isinstance(x, LazyTensor) and x.description.is_current:
        return x.description
    return None


def plain(x: Tensor) -> Tensor:
    """An ordinary tensor with the values of `x`."""
    return x.description.dense() if isinstance(x, LazyTensor) else x
