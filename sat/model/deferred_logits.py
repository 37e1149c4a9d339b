"""Logits that are computed only if somebody reads them.

A training step needs the loss alone, and the logits would be its largest tensor. So `model(ids, labels=...)` keeps the
hidden states, and runs the head on all of them when the logits are first read.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from sat.errors import InputError
from sat.model.recording.module_views import same
from sat.ops.lazy import Description, LazyTensor, can_defer, edit_count

_MAX_COPIED_BYTES = 1 << 20


class _OnParameters(TorchFunctionMode):
    """Gives each operation `replace(parameter)` in place of any parameter."""

    def __init__(self, replace: Callable[[nn.Parameter], Tensor]) -> None:
        super().__init__()
        self.replace = replace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(nn.Parameter, self.replace, (args, kwargs or {}))
        return func(*args, **kwargs)


class DeferredHead(Description):
    """`head(hidden)` as it would be now, to be computed later. `head` must treat each position alone."""

    def __init__(self, head: Callable[[Tensor], Tensor], hidden: Tensor, owners: Iterable[nn.Module]) -> None:
        """`owners` have the hooks that `head` runs. Their attributes and buffers, such as a temperature, may change."""
        self._head, self.hidden = head, hidden
        self._settings = [(table, _settings_in(table)) for owner in owners for table in (vars(owner), owner._buffers)]
        self._tracks_gradients = torch.is_grad_enabled()
        kind = hidden.device.type
        dtype, is_on = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        # A cast that autocast kept from a run without gradients would cut the weight out of later graphs.
        self._autocast = partial(torch.autocast, kind, dtype, is_on, cache_enabled=False)
        #: The state of each weight that the head reads, and a copy of those that an optimizer may be about to change.
        self._states: dict[Tensor, object] = {}
        self._copies: dict[Tensor, Tensor] = {}
        with torch.no_grad(), self._autocast(), _OnParameters(self._note):
            sample = head(hidden[:, :1])
        if not isinstance(sample, Tensor) or sample.shape[:-1] != (len(hidden), 1):
            raise InputError("The head does not give logits for each position.")
        super().__init__((*hidden.shape[:2], sample.size(-1)), sample.dtype, sample.device)

    def build(self) -> Tensor:
        with torch.set_grad_enabled(self._tracks_gradients), _outside_checkpoints():
            return self.run(self.hidden)

    def run(self, hidden: Tensor) -> Tensor:
        with self._autocast(), _OnParameters(self._as_it_was), self._with_settings_as_they_were():
            return self._head(hidden)

    @contextmanager
    def _with_settings_as_they_were(self) -> Iterator[None]:
        changed = [(table, k, table[k], old) for table, then in self._settings for k, old in then.items() if k in table]
        changed = [(table, key, now, old) for table, key, now, old in changed if not same(now, old)]
        for table, key, _, old in changed:
            table[key] = old
        try:
            yield
        finally:
            for table, key, now, _ in changed:
                table[key] = now

    def finish(self) -> None:
        """Compute the logits now, because the model's modules are about to change."""
        if all(weight in self._copies or _state(weight) == state for weight, state in self._states.items()):
            self.dense()

    def keep_weights_after_backward(self, *outputs: Tensor) -> None:
        """People read the logits after the optimizer's step, so copy the head's weights before it.

        The copy is made at the end of the backward pass, when the activations are gone, and only if the logits are
        still held and unread.
        """
        reference = weakref.ref(self)

        def copy_weights() -> None:
            if (head := reference()) is not None and head.values is None:
                head.copy_weights()

        for output in outputs:
            if output.grad_fn is not None:
                output.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(copy_weights))

    def copy_weights(self) -> None:
        for weight, state in self._states.items():
            if weight.requires_grad and weight not in self._copies and _state(weight) == state:
                with torch.enable_grad():
                    self._copies[weight] = weight.clone()

    def _note(self, weight: nn.Parameter) -> Tensor:
        self._states[weight] = _state(weight)
        return weight

    def _as_it_was(self, weight: nn.Parameter) -> Tensor:
        if weight in self._copies:
            return self._copies[weight]
        if self._states.get(weight) != _state(weight):
            raise InputError(
                "The logits of a call with labels= are computed when they are first read, but the head's weights have "
                "changed since that call. Read out.logits before changing them."
            )
        return weight


def _settings_in(table: dict[str, Any]) -> dict[str, Any]:
    """The numbers, texts and tensors in a module's table. A small tensor is copied, since it may change in place."""
    found = {key: value for key, value in table.items() if isinstance(value, Real | str | tuple | Tensor | None)}
    small = {key for key, value in found.items() if type(value) is Tensor and value.nbytes <= _MAX_COPIED_BYTES}
    return {key: value.clone() if key in small else value for key, value in found.items()}  # type: ignore[union-attr]


def _outside_checkpoints() -> AbstractContextManager[Any]:
    """The first read may come inside a checkpoint, whose second run would not repeat it."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def _state(weight: Tensor) -> object:
    return 0 if weight.is_inference() else edit_count(weight), weight.dtype, weight.device


class _Converted(Description):
    """Another description's values, after `convert`."""

    def __init__(self, source: Description, convert: Callable[[Tensor], Tensor]) -> None:
        sample = convert(torch.empty(0, dtype=source.dtype, device=source.device))
        super().__init__(source.shape, sample.dtype, sample.device)
        self._source, self._convert = source, convert

    def build(self) -> Tensor:
        return self._convert(self._source.dense())


class UnreadLogits(LazyTensor):
    """What iterating over an output gives for the logits. Any use of the values computes them.

    accelerate casts every output to fp32 and DDP clones it, so those two operations do not count as a use.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.float, Tensor.clone) and not kwargs and args[0].description.values is None:
            converted = _Converted(args[0].description, func)
            return _StandIn.apply(converted, lambda upstream: upstream, args[0])
        return super().__torch_function__(func, types, args, kwargs)


class _StandIn(torch.autograd.Function):
    """Gives unread logits a place in the graph.

    Most operations take the values, which have a graph of their own. But a custom autograd function takes the stand-in
    itself, and DDP searches from it for the parameters in use. `source` gets `gradient(upstream)`.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Description, gradient: Callable[[Tensor], Any], source: Tensor, *others: Tensor
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.gradient = gradient
        return UnreadLogits(logits)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        found = None if upstream is None else ctx.gradient(upstream)
        return None, None, found if ctx.needs_input_grad[2] else None, *[None] * (len(ctx.needs_input_grad) - 3)


def unread_logits(head: DeferredHead, loss: Tensor) -> Tensor:
    """The stand-in for `head`'s logits. It leads to every parameter that `loss` depends on."""

    def gradient(upstream: Tensor) -> Tensor | None:
        hidden = head.hidden.detach().requires_grad_()
        with torch.enable_grad():
            head.run(hidden).backward(upstream)
        return hidden.grad

    head.keep_weights_after_backward(head.hidden, loss)
    return _StandIn.apply(head, gradient, head.hidden, loss)


class _Known(Description):
    def __init__(self, logits: Tensor) -> None:
        super().__init__(logits.shape, logits.dtype, logits.device)
        self.values = logits


def leading_to(loss: Tensor, logits: Any) -> Any:
    """`logits`, as a stand-in that leads to the parameters of `loss` too.

    DDP searches only the items of a list for the parameters in use, and so would miss a side head that the loss adds.
    """
    if not (can_defer() and torch.distributed.is_initialized() and loss.requires_grad and isinstance(logits, Tensor)):
        return logits
    description = logits.description if isinstance(logits, UnreadLogits) else _Known(logits)
    return _StandIn.apply(description, lambda upstream: upstream, logits, loss)
