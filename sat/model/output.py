"""What a model returns."""

from collections.abc import Iterable
from typing import Any

from torch.utils import _pytree


class ModelOutput(list[Any]):
    """A list: the result of `final_forward`, then each layer's `output_this_layer`. `heads` holds the side heads."""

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
