"""SwissArmyTransformer's call for `QuantizeMixin`."""

from sat.errors import MixinError
from sat.model.base_model import BaseModel
from sat.model.mixins import QuantizeMixin

__all__ = ["quantize"]


def quantize(model: BaseModel, bits: int) -> BaseModel:
    """Quantise the model's layers in place. The embeddings and the head stay floats."""
    if not isinstance(model, BaseModel):
        raise MixinError(
            f"quantize takes the model, so that its checkpoints can record it, not a {type(model).__name__}."
        )
    model.add_mixin("quantize", QuantizeMixin(bits, targets="transformer.layers"))
    return model
