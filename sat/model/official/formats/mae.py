"""The Hugging Face format of MAE."""

from typing import Any

from sat.checkpoint import Field, HuggingFaceFormat, NameMap, Rows, under
from sat.model.official.family import LAYER, WORDS
from sat.model.official.formats.vit import LIVE_NAMES, VIT_FIELDS, VIT_LAYER, backbone_rules


def _names(config: Any) -> NameMap:
    decoder = {
        WORDS: Rows("mask_token"),
        "transformer.position_embeddings.weight": Rows("decoder_pos_embed"),
        **under(LAYER, "decoder_layers.{i}.", VIT_LAYER),
        "transformer.final_layernorm": "decoder_norm",
        "mixins.mask_forward.decoder_embed": "decoder_embed",
        "mixins.mask_forward.decoder_pred": "decoder_pred",
    }
    rules = under("encoder.", "vit.", backbone_rules("cls_token")) | under("decoder.", "decoder.", decoder)
    # transformers 5 saves the decoder's layers under a name of its own.
    return NameMap(rules, prefix="vit.", spellings={"decoder_encoder.layer": "decoder_layers"}, live=LIVE_NAMES)


MAE_FORMAT = HuggingFaceFormat(
    "vit_mae",
    "ViTMAEForPreTraining",
    [
        *VIT_FIELDS,
        Field("dec_num_layers", "decoder_num_hidden_layers", 8),
        Field("dec_hidden_size", "decoder_hidden_size", 512),
        Field("dec_num_attention_heads", "decoder_num_attention_heads", 16),
        Field("dec_inner_hidden_size", "decoder_intermediate_size", 2048, explicit=True),
        Field("mask_ratio", "mask_ratio", 0.75),
        Field("norm_pix_loss", "norm_pix_loss", False),
    ],
    _names,
    settings={"vocab_size": 1},
)
