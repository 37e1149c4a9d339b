"""Makes a transformer run only one stage's share of a pipeline, from outside it."""

from typing import Any

import torch

from sat.model.inputs import Keywords
from sat.model.transformer import BaseTransformer


class HandOver(BaseException):
    """Ends a pass on a stage that is not the last, from under whatever code called the model."""

    def __init__(self, hidden: torch.Tensor, carried: Keywords) -> None:
        self.hidden, self.carried = hidden, carried


class StageShare:
    """Stands in for the transformer's `embed` and `run_layers` until `release`."""

    def __init__(self, transformer: BaseTransformer, layers: range) -> None:
        self._transformer, self.layers = transformer, layers
        #: The hidden states and `output_cross_layer` of the stage before, in place of the embeddings.
        self.received: tuple[torch.Tensor, Keywords] | None = None
        self.passes = 0
        # As transient attributes, they do not count as changes that a checkpoint would have to record.
        self._attributes = {"embed": self.embed, "run_layers": self.run_layers}
        vars(transformer).update(self._attributes, transient=("transient", *self._attributes))

    def release(self) -> None:
        for name in ("transient", *self._attributes):
            vars(self._transformer).pop(name, None)

    def embed(self, *arguments: Any) -> tuple[torch.Tensor, Keywords]:
        return self.received or type(self._transformer).embed(self._transformer, *arguments)

    def run_layers(
        self, layers: range, hidden: torch.Tensor, mask: torch.Tensor, shared: Keywords, *more: Any
    ) -> tuple[torch.Tensor, Keywords, list[Keywords]]:
        run_layers = type(self._transformer).run_layers
        hidden, carried, outputs = run_layers(self._transformer, self.layers, hidden, mask, shared, *more)
        self.passes += 1
        if self.layers.stop < layers.stop:
            if shared.get("kv_cache") is not None:  # the transformer will not get as far as that
                shared["kv_cache"].end_pass()
            raise HandOver(hidden, carried)
        return hidden, carried, outputs
