"""SwissArmyTransformer's `quantize` function, which adds a `QuantizeMixin`."""

import gc
from typing import TypeVar

from sat.errors import MixinError
from sat.model.base_model import BaseModel, models_on
from sat.model.mixins import QuantizeMixin
from sat.model.transformer import BaseTransformer

__all__ = ["quantize"]

_M = TypeVar("_M", bound=BaseModel | BaseTransformer)


def quantize(model: _M, bits: int) -> _M:
    """Quantize the weights of a model's layers to 4 or 8 `bits` in place, by adding a mixin named "quantize".

    The embeddings and the head are not quantized. Models inside mixins, such as an image encoder, are quantized too,
    unless you pass `model.transformer` in place of the model.
    """
    if isinstance(model, BaseModel):
        model.add_mixin("quantize", QuantizeMixin(bits, targets="transformer.layers"))
    elif isinstance(model, BaseTransformer):
        _model_of(model).add_mixin("quantize", QuantizeMixin(bits, targets="^transformer.layers"))
    else:
        raise MixinError(f"quantize takes a model or its transformer, not a {type(model).__name__}.")
    return model


def _model_of(transformer: BaseTransformer) -> BaseModel:
    """Return the one model that uses `transformer`."""
    if len(models_on(transformer)) > 1:
        gc.collect()  # a model that was dropped lingers in its own reference cycles
    models = models_on(transformer)
    if len(models) != 1:
        raise MixinError(
            f"This transformer belongs to {len(models) or 'no'} models, and one must record the quantisation in its "
            "checkpoints. Pass that model to quantize."
        )
    return models[0]
