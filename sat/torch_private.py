"""Every private name of torch that sat uses, so that a new torch can break only this file. Ruff enforces that.

One check at import sets `AVAILABLE`. If any name is missing, none is used: each question gets its cautious answer, and
sat takes its plain paths, which give the same results more slowly. The names under "Always needed" have no such
substitute. They have been stable since before torch 2.0, and DeepSpeed and transformers rely on them too.
"""

import operator
import sysconfig
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_modules
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

_NAMES = (
    "Tensor._make_wrapper_subclass",
    "_C.DisableTorchFunctionSubclass",
    "_C._AutoDispatchBelowADInplaceOrView",
    "_C._are_functorch_transforms_active",
    "_C._autograd._get_current_graph_task_keep_graph",
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._functorch.is_legacy_batchedtensor",
    "_C._get_tracing_state",
    "_C._is_torch_function_mode_enabled",
    "_C._len_torch_dispatch_stack",
    "_C._storage_Use_Count",
    "_convert_weight_to_int4pack",
    "_ops._len_torch_dispatch_stack_pre_dispatch",
    "_weight_int4pack_mm",
    "_weight_int8pack_mm",
    "_foreach_mul_",
    "_softmax_backward_data",
    "autograd.Variable._execution_engine.queue_callback",
    "autograd.forward_ad._current_level",
    "nn.Module._compiled_call_impl",
)


def _has_all_names() -> bool:
    try:
        operator.attrgetter(*_NAMES)(torch)
    except AttributeError:
        return False
    return True


AVAILABLE = _has_all_names()


# Questions about what is running. These are torch's own C functions where possible, since decoding asks often.

#: How many `TorchDispatchMode`s are active.
dispatch_mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack if AVAILABLE else lambda: 1
#: Whether this runs under a transform of `torch.func`.
is_in_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active if AVAILABLE else lambda: True
#: Whether a tensor is a batch of gradients, from `torch.autograd.grad(is_grads_batched=True)`.
is_batched_gradient: Callable[[Tensor], bool] = (
    torch._C._functorch.is_legacy_batchedtensor if AVAILABLE else lambda _: True
)
#: Whether the backward pass that is running retains its graph.
retains_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph if AVAILABLE else lambda: True


def is_plain_eager() -> bool:
    """Whether this runs outside `torch.func`, forward AD, `torch.jit.trace` and tracing before the dispatcher."""
    if not AVAILABLE or is_in_func_transform() or forward_ad._current_level >= 0 or torch._C._get_tracing_state():
        return False
    return not (torch._C._is_torch_function_mode_enabled() and torch._ops._len_torch_dispatch_stack_pre_dispatch())


def is_transformed() -> bool:
    """Whether this runs under `torch.func` or forward AD."""
    return is_in_func_transform() or forward_ad._current_level >= 0


def has_saved_tensor_hooks() -> bool:
    """Whether the tensors saved for backward are being intercepted, as by activation checkpointing."""
    return not AVAILABLE or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_only_user_of_storage(tensor: Tensor) -> bool:
    """Whether no other tensor, such as a view, uses this one's memory."""
    # The storage's Python object counts as a user too.
    return AVAILABLE and torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2


# Autograd and the compiler

#: A context in which torch does not track views and in-place edits. Unlike inference mode, it makes ordinary tensors.
without_view_tracking: Callable[[], AbstractContextManager[Any]] = (
    torch._C._AutoDispatchBelowADInplaceOrView if AVAILABLE else nullcontext
)


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` at the end of the backward pass that is running, or else at once."""
    if AVAILABLE:
        torch.autograd.Variable._execution_engine.queue_callback(callback)
    else:
        callback()


def mark_static_address(tensor: Tensor) -> None:
    """Promise the compiler that `tensor` stays where it is, so that a CUDA graph may write to it in place."""
    if AVAILABLE:
        torch._dynamo.mark_static_address(tensor, guard=False)


def compiler_settings(**settings: Any) -> AbstractContextManager[Any]:
    """Return a context that changes these settings of `torch.compile`'s front end."""
    return torch._dynamo.config.patch(**settings) if AVAILABLE else nullcontext()


def can_compile_cpp() -> bool:
    """Whether inductor finds a C++ compiler and Python's headers, as it must to compile for a CPU."""
    if not AVAILABLE:
        return True
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    schemes = (sysconfig.get_default_scheme(), "posix_prefix")
    return any(Path(sysconfig.get_path("include", scheme), "Python.h").exists() for scheme in schemes)


def compile_with_inductor(graph: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
    """Do for a backend of `torch.compile` what its default backend does. Only for use if `AVAILABLE`."""
    from torch import _inductor

    return _inductor.compile(graph, inputs, options)


def is_all_of(function: Callable[..., Any], graph: torch.fx.GraphModule) -> bool:
    """Whether the `graph` that a backend was just given does all that `function` does.

    It does not if the graph breaks, or if `function` changes a Python object, which `torch.compile` does afterwards.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        tracer, stop = InstructionTranslator.current_tx(), vars(graph)["compile_subgraph_reason"]
        is_whole = tracer.f_code is function.__code__ and not stop.graph_break
        return is_whole and not tracer.output.get_replayed_side_effect_source_refs()
    except (AttributeError, KeyError):  # this torch cannot say
        return False


# Tensors without memory. Only for use if `AVAILABLE`.


def tensor_without_memory(cls: type[Tensor], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
    """Return an instance of the tensor subclass `cls`, which has to handle every operation itself."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def without_subclass_overrides() -> AbstractContextManager[Any]:
    """Return a context in which no tensor subclass's `__torch_function__` runs."""
    return torch._C.DisableTorchFunctionSubclass()


# Kernels

#: Whether `onednn_linear` can be used. Not every build of torch has oneDNN.
HAS_ONEDNN = AVAILABLE and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` with oneDNN. Torch's own uses MKL for fp32, which takes a slow path on AMD's CPUs."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


#: Whether `int8_matmul` and `int4_matmul` can be used. Before torch 2.9, the first has no CUDA kernel.
HAS_QUANTIZED_MATMULS = AVAILABLE and torch.__version__ >= "2.9"


def int8_matmul(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """Return `x` [rows, inputs] times the transposed weight `codes * scales[:, None]`."""
    return torch._weight_int8pack_mm(x, codes, scales)


def int4_matmul(x: Tensor, codes: Tensor, group_size: int, scales_and_zeros: Tensor) -> Tensor:
    """On CUDA, return `x` [rows, inputs] in bf16 times the transposed weight `(code - 8) * scale + zero`.

    `codes` [outputs, inputs / 2] has two in each byte, the first in its high half. `scales_and_zeros` is
    [inputs / group_size, outputs, 2].
    """
    tiles = next(tiles for tiles in (8, 4, 2) if x.size(1) % (16 * tiles) == 0)
    return torch._weight_int4pack_mm(x, torch._convert_weight_to_int4pack(codes, tiles), group_size, scales_and_zeros)


def softmax_gradient(grad_output: Tensor, output: Tensor) -> Tensor:
    """Return the gradient for the input of a softmax over the last dimension, in one pass."""
    if AVAILABLE:
        return torch._softmax_backward_data(grad_output, output, -1, output.dtype)
    return output * (grad_output - (grad_output * output).sum(-1, keepdim=True))


def multiply_all(tensors: list[Tensor], factor: float) -> None:
    """Multiply each of `tensors` by `factor` in place, on a GPU with a few kernels in all."""
    if AVAILABLE:
        torch._foreach_mul_(tensors, factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)


def library_path() -> str:
    """Return the file of torch's C extension, through which the libraries that it links can be looked up."""
    return torch._C.__file__


# Always needed: these, and `pytree`, which maps a function over the tensors in nested containers.


def edit_count(tensor: Tensor) -> int:
    """Return how often a tensor has been changed in place. In compiled code, which cannot tell, this is 0."""
    return 0 if torch.compiler.is_compiling() else tensor._version


def gradient_hooks(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    """Return the functions that `tensor.register_hook` has been given, in order."""
    return list((tensor._backward_hooks or {}).values())


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return a module's own tables of torch hooks, by id: those that run before `forward`, and those after it."""
    return module._forward_pre_hooks, module._forward_hooks


def has_torch_hooks(module: nn.Module) -> bool:
    """Return whether torch forward hooks, or an assigned `forward`, run when `module` is called.

    ZeRO-3 and FSDP rely on such hooks, so a shortcut must then call the module and not use its weights directly.
    """
    hooks = (module._forward_hooks, module._forward_pre_hooks, torch_modules._global_forward_pre_hooks)
    return any(hooks) or bool(torch_modules._global_forward_hooks) or "forward" in module.__dict__


def must_be_called(module: nn.Module) -> bool:
    """Return `has_torch_hooks(module)`, counting backward hooks too. Those also run only if the module is called."""
    for_all_modules = (torch_modules._global_backward_hooks, torch_modules._global_backward_pre_hooks)
    return has_torch_hooks(module) or any((module._backward_hooks, module._backward_pre_hooks, *for_all_modules))


# Shortcuts around `nn.Module`. For one token of a small model, its lookups and calls take longer than the arithmetic.

_PLAIN_CALL = nn.Module.__call__


def member(module: nn.Module, name: str) -> Any:
    """Return `getattr(module, name)` for a parameter, submodule or buffer, without first failing a plain lookup."""
    if name in module._parameters:
        return module._parameters[name]
    if name in module._modules:
        return module._modules[name]
    return module._buffers[name] if name in module._buffers else getattr(module, name)


def callee(owner: nn.Module, name: str) -> Callable[..., Any]:
    """Return the submodule `name` to be called, or just its `forward` if calling the module would do nothing more."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not AVAILABLE:
        return getattr(owner, name)
    module = owner._modules.get(name)
    if module is None or type(module).__call__ is not _PLAIN_CALL or module._compiled_call_impl is not None:
        return getattr(owner, name)
    if module._forward_hooks or module._forward_pre_hooks:
        return module
    return module if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks else module.forward
