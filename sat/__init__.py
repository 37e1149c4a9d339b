"""A toolkit for transformer models: one transformer with named hook points, and mixins that compose.

Each name here is imported on first use, so `import sat` does not import torch.
"""

from typing import TYPE_CHECKING

from sat._lazy import lazy_exports

if TYPE_CHECKING:
    from sat.arguments import get_args
    from sat.compat.training import training_main
    from sat.config import TransformerConfig
    from sat.hooks import hook, non_conflict, post_cache, pre_cache, replacable, rescales_logits, tokenwise
    from sat.model.base_model import BaseModel, get_model
    from sat.model.mixin import BaseMixin
    from sat.model.pretrained.loading import AutoModel
    from sat.ops.kv_cache import KVCache
    from sat.ops.layer_state import last_positions, layer_state
    from sat.sharding import ShardSpec
    from sat.tokenization import get_tokenizer
    from sat.training.setup import train

__version__ = "0.1.0"
__all__ = [
    "AutoModel",
    "BaseMixin",
    "BaseModel",
    "KVCache",
    "ShardSpec",
    "TransformerConfig",
    "get_args",
    "get_model",
    "get_tokenizer",
    "hook",
    "last_positions",
    "layer_state",
    "non_conflict",
    "post_cache",
    "pre_cache",
    "replacable",
    "rescales_logits",
    "tokenwise",
    "train",
    "training_main",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "sat.arguments": ["get_args"],
        "sat.compat.training": ["training_main"],
        "sat.training.setup": ["train"],
        "sat.config": ["TransformerConfig"],
        "sat.hooks": ["hook", "non_conflict", "post_cache", "pre_cache", "replacable", "rescales_logits", "tokenwise"],
        "sat.model.pretrained.loading": ["AutoModel"],
        "sat.model.base_model": ["BaseModel", "get_model"],
        "sat.model.mixin": ["BaseMixin"],
        "sat.ops.kv_cache": ["KVCache"],
        "sat.ops.layer_state": ["last_positions", "layer_state"],
        "sat.tokenization": ["get_tokenizer"],
        "sat.sharding": ["ShardSpec"],
    },
)
