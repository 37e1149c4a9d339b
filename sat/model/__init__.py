"""The transformer, the model classes that carry its mixins, and the built-in families. Each is imported on use."""

from typing import TYPE_CHECKING

from sat._lazy import lazy_exports
from sat.model.families import FAMILY_MODULES

if TYPE_CHECKING:
    from sat.model.base_model import BaseModel, get_model
    from sat.model.composite import CompositeConfig, CompositeModel
    from sat.model.edits import Editor
    from sat.model.layer_spec import LayerBuilder, LayerSpec
    from sat.model.layers import FeedForward, TokenMixer
    from sat.model.mixin import BaseMixin
    from sat.model.mixins.cached import CachedAutoregressiveModel
    from sat.model.output import ModelOutput
    from sat.model.pretrained.convert import Conversion, convert_checkpoint
    from sat.model.pretrained.loading import AutoModel
    from sat.model.transformer import BaseTransformer

__all__ = [
    "AutoModel",
    "BaseMixin",
    "BaseModel",
    "BaseTransformer",
    "CachedAutoregressiveModel",
    "CompositeConfig",
    "CompositeModel",
    "Conversion",
    "Editor",
    "FeedForward",
    "LayerBuilder",
    "LayerSpec",
    "ModelOutput",
    "TokenMixer",
    "convert_checkpoint",
    "get_model",
    *FAMILY_MODULES,
]

__getattr__ = lazy_exports(
    __name__,
    {
        "sat.model.official": list(FAMILY_MODULES),
        "sat.model.pretrained.loading": ["AutoModel"],
        "sat.model.base_model": ["BaseModel", "get_model"],
        "sat.model.pretrained.convert": ["Conversion", "convert_checkpoint"],
        "sat.model.edits": ["Editor"],
        "sat.model.layer_spec": ["LayerBuilder", "LayerSpec"],
        "sat.model.layers": ["FeedForward", "TokenMixer"],
        "sat.model.mixin": ["BaseMixin"],
        "sat.model.mixins.cached": ["CachedAutoregressiveModel"],
        "sat.model.composite": ["CompositeConfig", "CompositeModel"],
        "sat.model.output": ["ModelOutput"],
        "sat.model.transformer": ["BaseTransformer"],
    },
)
