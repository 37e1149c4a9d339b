"""Finds the layer that each of a model's modules serves, and lets an engine run code of its own around the layers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from torch import Tensor, nn

from sat.model.base_model import BaseModel
from sat.model.inputs import Keywords
from sat.model.transformer import BaseTransformer
from sat.training.layer_weights import projections_in_mixins

#: A layer, as its transformer and its index. None stands for everything outside the layers.
Place = tuple[BaseTransformer, int] | None


def modules_with_places(model: BaseModel) -> Iterator[tuple[nn.Module, Place]]:
    """Yield each of the model's modules, once for each place that has it.

    A model inside a mixin, such as a vision tower, counts as outside the layers, since only some ranks may run it.
    """
    layers: dict[nn.Module, list[Place]] = {}
    for leaf in model.leaf_models():
        for by_layer in (leaf.transformer.layers, *projections_in_mixins(leaf)):
            for layer_id, module in enumerate(by_layer):
                layers.setdefault(module, []).append((leaf.transformer, layer_id))

    def walk(module: nn.Module, places: list[Place]) -> Iterator[tuple[nn.Module, Place]]:
        places = layers.get(module, places)
        for place in places:
            yield module, place
        for child in module.children():
            yield from walk(child, places)

    return walk(model, [None])


class LayerPatch(ABC):
    """Takes the place of a transformer's `run_layers`, until it is removed."""

    #: The transformer's methods that the patch's own replace. A subclass may name more.
    methods: tuple[str, ...] = ("run_layers",)

    def __init__(self, transformer: BaseTransformer) -> None:
        self.transformer = transformer
        # As transient attributes, they do not count as changes that a checkpoint would have to record.
        replaced = {name: getattr(self, name) for name in self.methods}
        vars(transformer).update(replaced, transient=("transient", *self.methods))

    def remove(self) -> None:
        for name in ("transient", *self.methods):
            vars(self.transformer).pop(name, None)

    @abstractmethod
    def run_layers(
        self, layers: range, hidden: Tensor, mask: Tensor, shared: Keywords, carried: Keywords, keep_hidden: bool
    ) -> tuple[Tensor, Keywords, list[Keywords]]:
        """Do what `BaseTransformer.run_layers` does."""
