"""The mixins that several architectures are made of, for yours too."""

from sat.model.official.blocks.attention import (
    ALiBiMixin,
    QKNormMixin,
    RotaryMixin,
    SlidingWindowMixin,
    UnscaledAttentionMixin,
)
from sat.model.official.blocks.embeddings import EmbeddingNormMixin
from sat.model.official.blocks.heads import ClassifierMixin, ClsMixin, HiddenStatesMixin, LMHeadMixin
from sat.model.official.blocks.mlp import RouterMixin
from sat.model.official.blocks.patches import ImagePatchEmbeddingMixin, InterpolatedPositionEmbeddingMixin, ViTProperty

__all__ = [
    "ALiBiMixin",
    "ClassifierMixin",
    "ClsMixin",
    "EmbeddingNormMixin",
    "HiddenStatesMixin",
    "ImagePatchEmbeddingMixin",
    "InterpolatedPositionEmbeddingMixin",
    "LMHeadMixin",
    "QKNormMixin",
    "RotaryMixin",
    "RouterMixin",
    "SlidingWindowMixin",
    "UnscaledAttentionMixin",
    "ViTProperty",
]
