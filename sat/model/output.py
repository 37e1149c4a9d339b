"""The lists that a model call returns, registered with torch's pytree utilities."""

import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from sat.errors import InputError
from sat.ops.lazy_tensor import LazyTensor
from sat.torch_private import pytree


class ModelOutput(list[Any]):
    """The result of a model call: a list of the logits, followed by one dict for each layer.

    The first item is whatever `final_forward` returned. Each dict is that layer's `output_this_layer`. The side heads
    are in the attribute `heads`, by name.
    """

    #: None, unless the call had `labels`.
    loss: Any = None

    def __init__(self, items: Iterable[Any] = (), heads: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.extend(items)
        self.heads = {} if heads is None else heads

    @property
    def logits(self) -> Any:
        """The result of the model's head, usually logits [batch, length, vocabulary]."""
        return self[0]


class EncoderDecoderOutput(ModelOutput):
    """The result of an encoder-decoder's call: the encoder's output, the logits, and then the decoder's layers."""

    @property
    def logits(self) -> Any:
        return self[1]


class _LastIterated(threading.local):
    """A weak reference to the `LabelledOutput` that this thread iterated over last."""

    def __init__(self) -> None:
        self.output: Any = lambda: None


_last_iterated = _LastIterated()


class LabelledOutput(ModelOutput):
    """The result of a call with `labels`, which also has a `loss`.

    `result` is the loss, or a message that says why these labels give none. A hook may have its own use for `labels`,
    so that message becomes an error only when `loss` is read.
    """

    def __init__(self, items: Iterable[Any] = (), heads: dict[str, Any] | None = None, result: Any = None) -> None:
        # accelerate and DeepSpeed rebuild an output as `type(out)(items)`, right after iterating over it.
        # The rebuilt output takes its heads and its loss from the one that was iterated over.
        source = _last_iterated.output() if heads is None else None
        if source is not None:
            heads, result = source.heads, source.result
        super().__init__(items, heads)
        self.result = result

    @property
    def loss(self) -> Any:
        """The scalar loss. Reading it raises an `InputError` if the call's labels gave none."""
        if isinstance(self.result, str):
            raise InputError(self.result)
        return self.result

    @loss.setter
    def loss(self, value: Any) -> None:
        self.result = value

    def __iter__(self) -> Iterator[Any]:
        _last_iterated.output = (lambda: self) if torch.compiler.is_compiling() else weakref.ref(self)
        return iter(self[:])

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if isinstance(item, LazyTensor):  # logits that nobody has read
            item = self[index] = item.description.dense()
        return item


class LabelledEncoderDecoderOutput(LabelledOutput, EncoderDecoderOutput):
    """The result of an encoder-decoder's call with `labels`: an `EncoderDecoderOutput` that also has a `loss`."""


def _register_labelled(kind: type[LabelledOutput]) -> None:
    def flatten(output: LabelledOutput) -> tuple[list[Any], str | None]:
        problem = output.result if isinstance(output.result, str) else None
        return [*output[:], output.heads, None if problem else output.result], problem

    def unflatten(values: Iterable[Any], problem: str | None) -> LabelledOutput:
        *items, heads, loss = values
        return kind(items, heads, problem or loss)

    pytree.register_pytree_node(kind, flatten, unflatten, serialized_type_name=f"sat.model.output.{kind.__name__}")


def _register(kind: type[ModelOutput]) -> None:
    """Register an output class as a pytree node, so that torch.export and FSDP find its tensors and side heads."""
    pytree.register_pytree_node(
        kind,
        lambda output: ([*output, output.heads], None),
        lambda values, _: kind(list(values)[:-1], list(values)[-1]),
        serialized_type_name=f"sat.model.output.{kind.__name__}",
    )


_register(ModelOutput)
_register(EncoderDecoderOutput)
_register_labelled(LabelledOutput)
_register_labelled(LabelledEncoderDecoderOutput)
