"""Compiles a decoding step, and keeps what one step or one call can leave for the next.

On a CPU the whole step is one C++ function. On CUDA it is a CUDA graph, which torch cannot combine with that.
"""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat import torch_private
from sat.errors import warn
from sat.generation.language_model import Prediction
from sat.ops.fixed_cache import FixedCache, FixedSlot

#: A call's KV buffers are kept for later calls until this many seconds after it began.
KEEP_SECONDS = 300.0
#: torch records a CUDA graph for each shape and address of the KV buffers, and never frees one. This bounds them.
MAX_CUDA_GRAPHS = 256
#: torch.compile's guards have already checked the sizes of the inputs.
_CPU_OPTIONS = {"cpp_wrapper": True, "size_asserts": False}


def compile_refusal(device: torch.device) -> str | None:
    """Return why a step cannot be compiled for `device` here, or None. torch would say so only after tracing it."""
    if device.type == "cpu" and not torch_private.can_compile_cpp():
        return "it needs a C++ compiler and Python's headers. Install g++ and python3-dev, or name a compiler in CXX."
    return None


class CompiledStep:
    """Runs `function(*leading, input_ids, real, places, slots, states, keywords)` compiled, for one generation call.

    Before each run, torch.compile checks all that the graph assumes of the model, and collects the weights from the
    modules. On a CPU that takes longer than all the graph's work outside its matmuls. So if the step is one graph that
    changes no Python object, and two steps in a row gave it the same arguments, later steps call the graph directly.
    """

    def __init__(self, function: Callable[..., Prediction], *leading: Any) -> None:
        self._function, self._leading = function, leading
        #: The run of the last step that went through torch.compile, if it could be repeated.
        self._last: _GraphRun | None = None
        self._is_steady = False
        #: The buffers and keywords that that step was given.
        self._given: list[Any] = []

    def __call__(
        self, input_ids: Tensor, real: Tensor | None, cache: FixedCache, keywords: dict[str, Any]
    ) -> Prediction:
        """Run `input_ids` [batch, 1]. `real` [batch, cached length + 1] is false at padding, or None without any."""
        if real is None:
            real = input_ids.new_ones(input_ids.size(0), cache.length + 1, dtype=torch.bool)
        # The strides are part of a graph, and a slice of the tokens has the text's length as one.
        input_ids = input_ids.clone(memory_format=torch.contiguous_format)
        real = F.pad(real, (cache.capacity - real.size(1), 0))
        slots, places = cache.begin_fixed_step()
        inputs = (*self._leading, input_ids, real, places, slots, cache.state_slots, keywords)
        if input_ids.is_cpu:
            given = [*chain.from_iterable(slots.values()), *keywords.values()]
            prediction = self._on_cpu(inputs, [input_ids, real, *places], given)
        else:
            prediction = self._on_accelerator(inputs, slots, input_ids.device)
        cache.end_fixed_step()
        return prediction

    def expect_changes(self) -> None:
        """Have torch.compile check the model again at the next steps, since other code has run."""
        self._last, self._is_steady = None, False

    def _on_cpu(self, inputs: Sequence[Any], fresh: list[Tensor], given: list[Any]) -> Prediction:
        """Take a step. Of its `inputs`, the tensors in `fresh` are new at each step, and those in `given` are not."""
        last = self._last
        if last is not None and not (_are_same(given, self._given) and last.fresh[0].shape == fresh[0].shape):
            last = None
        if last is not None and self._is_steady:
            return last.repeat(fresh)
        self.expect_changes()
        try:
            _this_thread.run = None
            prediction = _run(_compiled(self._function, "cpu"), inputs)
            run = _this_thread.run
        finally:
            _this_thread.run = None
        if run is not None and run.learn(fresh, prediction):
            self._last, self._given = run, given
            self._is_steady = last is not None and last.is_like(run)
        return prediction

    def _on_accelerator(
        self, inputs: Sequence[Any], slots: dict[Hashable, FixedSlot], device: torch.device
    ) -> Prediction:
        as_cuda_graph = device.type == "cuda" and _may_have_cuda_graph(slots)
        if as_cuda_graph:  # CUDA graphs write in place only to buffers that stay where they are
            for keys, values, _ in slots.values():
                torch_private.mark_static_address(keys)
                torch_private.mark_static_address(values)
            torch.compiler.cudagraph_mark_step_begin()
        logits, outputs = _run(_compiled(self._function, device.type, as_cuda_graph), inputs)
        return logits.clone(), outputs.clone()  # a CUDA graph's next run overwrites its results


#: The KV buffers that this process has recorded a CUDA graph for: a hash of their addresses and shapes.
_cuda_graphs: set[int] = set()


def _may_have_cuda_graph(slots: dict[Hashable, FixedSlot]) -> bool:
    """Return whether a step in these buffers has a CUDA graph already, or may record one."""
    buffers = hash(tuple((keys.data_ptr(), values.data_ptr(), keys.shape) for keys, values, _ in slots.values()))
    if buffers not in _cuda_graphs and len(_cuda_graphs) >= MAX_CUDA_GRAPHS:
        _warn_of_too_many_graphs()
        return False
    _cuda_graphs.add(buffers)
    return True


@functools.cache
def _warn_of_too_many_graphs() -> None:
    warn(
        f"This process has recorded {MAX_CUDA_GRAPHS} CUDA graphs for generation, and torch frees none. Calls that "
        "would need another now run compiled without one, which is slower. Calls of equal size share a graph."
    )


def _run(compiled: Callable[..., Prediction], inputs: Sequence[Any]) -> Prediction:
    with torch_private.compiler_settings(
        recompile_limit=256,  # each model and each set of mixins counts as a recompilation of the one function
        capture_dynamic_output_shape_ops=True,
        skip_nnmodule_hook_guards=False,  # or a graph would be used again after a module has got its first torch hook
    ):
        return compiled(*inputs)


@functools.cache
def _compiled(
    function: Callable[..., Prediction], device_type: str, as_cuda_graph: bool = False
) -> Callable[..., Prediction]:
    if device_type != "cpu":
        return torch.compile(function, mode="reduce-overhead" if as_cuda_graph else None)
    if not torch_private.AVAILABLE:
        return torch.compile(function)

    def backend(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        is_repeatable = torch_private.is_all_of(function, graph)
        compiled = torch_private.compile_with_inductor(graph, example_inputs, _CPU_OPTIONS)

        def run_and_record(*arguments: Any) -> Any:
            results = compiled(*arguments)
            _this_thread.run = _GraphRun(compiled, arguments, results)
            return results

        return run_and_record if is_repeatable else compiled

    return torch.compile(function, backend=backend)


# Calling a graph directly


@dataclass
class _GraphRun:
    """One call that torch.compile made of a compiled graph."""

    graph: Callable[..., Sequence[Any]]
    arguments: Sequence[Any]
    results: Sequence[Any]
    #: The step's tensors that are new each time, and for each argument that is one of them, its index there.
    fresh: list[Tensor] = field(default_factory=list)
    fresh_at: dict[int, int] = field(default_factory=dict)
    #: The indices of the logits and the outputs among the results.
    prediction_at: tuple[int, int] = (0, 0)

    def learn(self, fresh: list[Tensor], prediction: Prediction) -> bool:
        """Find the step's `fresh` tensors among the arguments. Return whether its `prediction` is among the results."""
        indices = {id(tensor): i for i, tensor in enumerate(fresh)}
        self.fresh = fresh
        self.fresh_at = {at: indices[id(x)] for at, x in enumerate(self.arguments) if id(x) in indices}
        results = {id(result): at for at, result in enumerate(self.results)}
        if not all(id(x) in results for x in prediction):
            return False
        self.prediction_at = results[id(prediction[0])], results[id(prediction[1])]
        return True

    def is_like(self, other: "_GraphRun") -> bool:
        """Whether `other` ran the same graph on the same arguments, but for the fresh ones."""
        return self.graph is other.graph and _are_same(self._arguments_with(other.fresh), other.arguments)

    def repeat(self, fresh: list[Tensor]) -> Prediction:
        results = self.graph(*self._arguments_with(fresh))
        return results[self.prediction_at[0]], results[self.prediction_at[1]]

    def _arguments_with(self, fresh: list[Tensor]) -> list[Any]:
        arguments = list(self.arguments)
        for at, index in self.fresh_at.items():
            arguments[at] = fresh[index]
        return arguments


class _Thread(threading.local):
    #: The repeatable graph that this thread has run last.
    run: _GraphRun | None = None


_this_thread = _Thread()


def _are_same(items: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether the two hold the same objects. Whole numbers, such as a graph's sizes, need only be equal."""
    if len(items) != len(others):
        return False
    if all(map(operator.is_, items, others)):
        return True
    return all(x is y or (type(x) is type(y) is int and x == y) for x, y in zip(items, others, strict=True))


# KV buffers that outlast a call


@dataclass
class _Kept:
    """The buffers of a model's last compiled call, the cache that has them for now, and the timer that drops them."""

    slots: dict[Hashable, FixedSlot]
    user: "weakref.ref[FixedCache]"
    timer: threading.Timer


#: The key is the memory of one of the model's weights, so the entry goes when the model is deleted, moved or cast.
_KEPT: "weakref.WeakKeyDictionary[torch.UntypedStorage, _Kept]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def fixed_cache(weight: Tensor, capacity: int) -> FixedCache:
    """Return an empty cache for the model that has this `weight`, in the buffers of its last call if that has ended."""
    storage = weight.untyped_storage()
    with _lock:
        kept = _KEPT.get(storage)
        slots = {}
        if kept is not None:
            if kept.user() is not None:  # an open stream has them, or another thread
                return FixedCache(capacity, {})
            kept.timer.cancel()
            slots = kept.slots
        cache = FixedCache(capacity, slots)
        timer = threading.Timer(KEEP_SECONDS, _drop, [weakref.ref(storage)])
        timer.daemon = True
        _KEPT[storage] = _Kept(slots, weakref.ref(cache), timer)
        timer.start()
    return cache


def _drop(reference: "weakref.ref[torch.UntypedStorage]") -> None:
    with _lock:
        if (storage := reference()) is not None:
            _KEPT.pop(storage, None)
