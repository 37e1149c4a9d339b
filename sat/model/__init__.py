"""The transformer, the model that carries its mixins, and the built-in models."""

from typing import TYPE_CHECKING

from sat._lazy import lazy_exports

if TYPE_CHECKING:
    from sat.model.auto import AutoModel
    from sat.model.base_model import BaseModel, get_model
    from sat.model.convert import convert_checkpoint
    from sat.model.edits import Editor
    from sat.model.mixin import BaseMixin
    from sat.model.mixins.cached import CachedAutoregressiveModel
    from sat.model.official.gpt2_model import GPT2Model
    from sat.model.output import ModelOutput
    from sat.model.transformer import BaseTransformer

__all__ = [
    "AutoModel",
    "BaseMixin",
    "BaseModel",
    "BaseTransformer",
    "CachedAutoregressiveModel",
    "Editor",
    "GPT2Model",
    "ModelOutput",
    "convert_checkpoint",
    "get_model",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "sat.model.auto": ["AutoModel"],
        "sat.model.base_model": ["BaseModel", "get_model"],
        "sat.model.convert": ["convert_checkpoint"],
        "sat.model.edits": ["Editor"],
        "sat.model.mixin": ["BaseMixin"],
        "sat.model.mixins.cached": ["CachedAutoregressiveModel"],
        "sat.model.official.gpt2_model": ["GPT2Model"],
        "sat.model.output": ["ModelOutput"],
        "sat.model.transformer": ["BaseTransformer"],
    },
)
