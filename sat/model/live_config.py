"""A model's settings as they are now, which may not be those that it was built with."""

from typing import Any

from torch import nn

from sat.config import TransformerConfig
from sat.model.core import HookedModel
from sat.model.ownership import is_head_weight, plain_path
from sat.mpu.layers import VocabParallelEmbedding
from sat.mpu.sharded import shape_of


def live_config(model: HookedModel) -> TransformerConfig:
    """The config, brought up to date with tables that were resized, layers that were cut and a head that was tied."""
    config, transformer, changes = model.current_config(), model.transformer, dict[str, Any]()
    if model.part_names:
        return config
    for name, attribute in (("vocab_size", "word_embeddings"), ("max_sequence_length", "position_embeddings")):
        table = getattr(transformer, attribute, None)
        if isinstance(table, nn.Embedding | VocabParallelEmbedding):
            is_split = isinstance(table, VocabParallelEmbedding) and table.group_of("weight").size > 1
            changes[name] = table.num_embeddings if is_split else shape_of(table.weight)[0]
    if len(transformer.layers) != config.num_layers and not isinstance(config.is_decoder, tuple):
        changes["num_layers"] = len(transformer.layers)
    weights = {plain_path(name): p for name, p in model.named_parameters(remove_duplicate=False)}
    heads = [p for name, p in weights.items() if name.startswith("mixins.") and is_head_weight(name)]
    if heads and hasattr(config, "tie_word_embeddings"):
        changes["tie_word_embeddings"] = heads[0] is weights.get("transformer.word_embeddings.weight")
    if transformer.config.untied_head:  # a merge through another model on this transformer
        changes["untied_head"] = True
    return type(config).from_args(config, **changes)
