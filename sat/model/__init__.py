"""The transformer, the model that carries its mixins, and the built-in models."""

from typing import TYPE_CHECKING

from sat._lazy import lazy_exports

if TYPE_CHECKING:
    from sat.model.auto import AutoModel
    from sat.model.base_model import BaseModel, get_model
    from sat.model.composite import CompositeConfig, CompositeModel
    from sat.model.convert import Conversion, convert_checkpoint
    from sat.model.edits import Editor
    from sat.model.layer_spec import LayerBuilder, LayerSpec
    from sat.model.layers import FeedForward, TokenMixer
    from sat.model.mixin import BaseMixin
    from sat.model.mixins.cached import CachedAutoregressiveModel
    from sat.model.official import (
        CLIP,
        MAE,
        BertModel,
        BloomModel,
        DeiTModel,
        DistilBertModel,
        EncoderDecoderModel,
        GLM4Model,
        GPT2Model,
        GPTNeoModel,
        LLaMAModel,
        MistralModel,
        MixtralModel,
        Qwen2Model,
        Qwen3Model,
        RobertaModel,
        T5Model,
        ViTModel,
    )
    from sat.model.output import ModelOutput
    from sat.model.transformer import BaseTransformer

__all__ = [
    "CLIP",
    "MAE",
    "AutoModel",
    "BaseMixin",
    "BaseModel",
    "BaseTransformer",
    "BertModel",
    "BloomModel",
    "CachedAutoregressiveModel",
    "CompositeConfig",
    "CompositeModel",
    "Conversion",
    "DeiTModel",
    "DistilBertModel",
    "Editor",
    "EncoderDecoderModel",
    "FeedForward",
    "GLM4Model",
    "GPT2Model",
    "GPTNeoModel",
    "LLaMAModel",
    "LayerBuilder",
    "LayerSpec",
    "MistralModel",
    "MixtralModel",
    "ModelOutput",
    "Qwen2Model",
    "Qwen3Model",
    "RobertaModel",
    "T5Model",
    "TokenMixer",
    "ViTModel",
    "convert_checkpoint",
    "get_model",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "sat.model.official": __all__,  # whichever are not listed below
        "sat.model.auto": ["AutoModel"],
        "sat.model.base_model": ["BaseModel", "get_model"],
        "sat.model.convert": ["Conversion", "convert_checkpoint"],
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
