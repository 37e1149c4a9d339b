"""What several families share. The mixins exported here are public, for use in your own architectures.

`family` and `task_model` hold the families' base classes, and `hf_fields` the parts of their Hugging Face formats.
"""

from sat.model.image_tokens import ImageTokensMixin
from sat.model.official.blocks.attention import (
    ALiBiMixin,
    QKNormMixin,
    RotaryMixin,
    SlidingWindowMixin,
    UnscaledAttentionMixin,
)
from sat.model.official.blocks.cross_head_norm import CrossHeadQKNormMixin
from sat.model.official.blocks.cross_layer import LayerEmbeddingsMixin, SharedKeysMixin, layer_embedding
from sat.model.official.blocks.embeddings import (
    EmbeddingNormMixin,
    ImagePatchEmbeddingMixin,
    InterpolatedPositionEmbeddingMixin,
    ViTProperty,
)
from sat.model.official.blocks.experts import Experts, MixtureOfExperts
from sat.model.official.blocks.gated_attention import GatedAttention
from sat.model.official.blocks.heads import ClassifierMixin, ClsMixin, HiddenStatesMixin, LMHeadMixin
from sat.model.official.blocks.images import AttentionPoolingMixin, pixel_shuffle
from sat.model.official.blocks.latent_attention import LatentAttention
from sat.model.official.blocks.layer_scale import LayerScaleMixin
from sat.model.official.blocks.recurrent import CausalConvolution, GatedDeltaNet, GatedShortConvolution
from sat.model.official.blocks.residual import ResidualScaleMixin
from sat.model.official.blocks.routers import RouterMixin, SigmoidRouterMixin
from sat.model.official.blocks.scales import EmbeddingScaleMixin, LogitCapMixin, LogitScaleMixin
from sat.model.official.blocks.scores import AttentionCapMixin, AttentionScaleMixin, AttentionSinkMixin

__all__ = [
    "ALiBiMixin",
    "AttentionCapMixin",
    "AttentionPoolingMixin",
    "AttentionScaleMixin",
    "AttentionSinkMixin",
    "CausalConvolution",
    "ClassifierMixin",
    "ClsMixin",
    "CrossHeadQKNormMixin",
    "EmbeddingNormMixin",
    "EmbeddingScaleMixin",
    "Experts",
    "GatedAttention",
    "GatedDeltaNet",
    "GatedShortConvolution",
    "HiddenStatesMixin",
    "ImagePatchEmbeddingMixin",
    "ImageTokensMixin",
    "InterpolatedPositionEmbeddingMixin",
    "LMHeadMixin",
    "LatentAttention",
    "LayerEmbeddingsMixin",
    "LayerScaleMixin",
    "LogitCapMixin",
    "LogitScaleMixin",
    "MixtureOfExperts",
    "QKNormMixin",
    "ResidualScaleMixin",
    "RotaryMixin",
    "RouterMixin",
    "SharedKeysMixin",
    "SigmoidRouterMixin",
    "SlidingWindowMixin",
    "UnscaledAttentionMixin",
    "ViTProperty",
    "layer_embedding",
    "pixel_shuffle",
]
