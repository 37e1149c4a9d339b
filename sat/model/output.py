"""What a model returns."""

import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils import _pytree

from sat.errors import InputError
from sat.ops.lazy import LazyTensor


class ModelOutput(list[Any]):
    """A list: the result of `final_forward`, then each layer's `output_this_layer`. `heads` holds the side heads."""

    #: None, because the call had no `labels`.
    loss: Any = None

    def __init__(self, items: Iterable[Any] = (), heads: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.extend(items)
        self.heads = {} if heads is None else heads

    @property
    def logits(self) -> Any:
        return self[0]


class EncoderDecoderOutput(ModelOutput):
    """In SwissArmyTransformer's order: the encoder's output, the logits, then the decoder's layers."""

    @property
    def logits(self) -> Any:
        return self[1]


class _LastIterated(threading.local):
    def __init__(self) -> None:
        self.output: Any = lambda: None


_last_iterated = _LastIterated()


class LabelledOutput(ModelOutput):
    """The output of a call with `labels`. `result` is the loss or, as text, why these labels give none.

    A hook may have its own use for `labels`, so those that give no loss are an error only for whoever asks for one.
    """

    def __init__(self, items: Iterable[Any] = (), heads: dict[str, Any] | None = None, result: Any = None) -> None:
        # accelerate and DeepSpeed rebuild an output as `type(out)(items)`, from the items that they have just taken.
        source = _last_iterated.output() if heads is None else None
        if source is not None:
            heads, result = source.heads, source.result
        super().__init__(items, heads)
        self.result = result

    @property
    def loss(self) -> Any:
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
    """`EncoderDecoderOutput`, with a loss."""


def _register_labelled(kind: type[LabelledOutput]) -> None:
    def flatten(output: LabelledOutput) -> tuple[list[Any], str | None]:
        problem = output.result if isinstance(output.result, str) else None
        return [*output[:], output.heads, None if problem else output.result], problem

    def unflatten(values: Iterable[Any], problem: str | None) -> LabelledOutput:
        *items, heads, loss = values
        return kind(items, heads, problem or loss)

    _pytree.register_pytree_node(kind, flatten, unflatten, serialized_type_name=f"sat.model.output.{kind.__name__}")


def _register(kind: type[ModelOutput]) -> None:
    """Lets torch.export, FSDP and their kin find every tensor, those of the side heads too."""
    _pytree.register_pytree_node(
        kind,
        lambda output: ([*output, output.heads], None),
        lambda values, _: kind(list(values)[:-1], list(values)[-1]),
        serialized_type_name=f"sat.model.output.{kind.__name__}",
    )


_register(ModelOutput)
_register(EncoderDecoderOutput)
_register_labelled(LabelledOutput)
_register_labelled(LabelledEncoderDecoderOutput)
