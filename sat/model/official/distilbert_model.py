"""DistilBERT: BERT without token types or a pooler, and with other names in its Hugging Face files."""

from dataclasses import dataclass
from typing import Any

from sat.checkpoint import ACTIVATION_NAMES, Concat, Derived, Field, HuggingFaceFormat, NameMap, Options, under
from sat.config import setting
from sat.model.official.bert_model import BertConfig, BertModel, BertPositionsMixin, post_norm_names
from sat.model.official.blocks.hf_fields import LAYER, token_fields
from sat.model.official.blocks.task_model import head_fields
from sat.model.official.blocks.text_encoder import FINAL, HEADS

__all__ = ["DistilBertConfig", "DistilBertModel"]


@dataclass(frozen=True, kw_only=True)
class DistilBertConfig(BertConfig):
    """BERT's settings, with the norm epsilon that DistilBERT always uses."""

    layernorm_epsilon: float = setting(1e-12, "epsilon of every norm", low=0)
    head_layernorm_epsilon: float = setting(1e-12, "epsilon of the masked-LM head's norm", flag=False, low=0)


def _names(config: DistilBertConfig) -> NameMap:
    layer = {
        "attention.query_key_value": Concat(*(f"attention.{letter}_lin" for letter in "qkv")),
        "attention.dense": "attention.out_lin",
        "post_attention_layernorm": "sa_layer_norm",
        "mlp.dense_h_to_4h": "ffn.lin1",
        "mlp.dense_4h_to_h": "ffn.lin2",
    }
    head = {
        "lm_head.dense": "vocab_transform",
        "lm_head.layer_norm": "vocab_layer_norm",
        "lm_head.decoder": "vocab_projector",
        "pooler": "pre_classifier",
        "classifier": "qa_outputs" if config.task_head == "question_answering" else "classifier",
    }
    hf_layer = "distilbert.transformer.layer.{i}."
    rules = under(LAYER, hf_layer, layer) | under(FINAL, "", head)
    return post_norm_names(config, "distilbert.", hf_layer, "output_layer_norm", rules)


#: For each head with a dropout rate of its own, that option and its default.
_HEAD_DROPOUT = {
    "sequence_classification": ("seq_classif_dropout", 0.2),
    "multiple_choice": ("seq_classif_dropout", 0.2),
    "question_answering": ("qa_dropout", 0.1),
}


def _read_dropout(options: Options) -> dict[str, Any]:
    architecture = (options.get("architectures") or [""])[0]
    for ending, head in HEADS.items():
        if architecture.endswith(ending) and head in _HEAD_DROPOUT:
            return {"classifier_dropout": options.get(*_HEAD_DROPOUT[head])}
    return {"classifier_dropout": None}


def _write_dropout(config: DistilBertConfig) -> dict[str, Any]:
    if config.classifier_dropout is None or config.task_head not in _HEAD_DROPOUT:
        return {}
    return {_HEAD_DROPOUT[config.task_head][0]: config.classifier_dropout}


class DistilBertModel(BertModel):
    """DistilBERT, with the same choice of task heads as `BertModel`."""

    config_class = DistilBertConfig
    # `sinusoidal_pos_embds` only says how the position table began. The table itself is in the file.
    hugging_face = HuggingFaceFormat(
        "distilbert",
        "DistilBertModel",
        [
            Field("num_layers", "n_layers", 6, alias="num_hidden_layers"),
            Field("hidden_size", "dim", 768, alias="hidden_size"),
            Field("num_attention_heads", "n_heads", 12, alias="num_attention_heads"),
            Field("inner_hidden_size", "hidden_dim", 3072, explicit=True),
            Field("hidden_act", "activation", "gelu", ACTIVATION_NAMES),
            Field("vocab_size", "vocab_size", 30522),
            Field("max_sequence_length", "max_position_embeddings", 512),
            Field("hidden_dropout", "dropout", 0.1),
            Field("attention_dropout", "attention_dropout", 0.1),
            Field("init_method_std", "initializer_range", 0.02),
            Field("tie_word_embeddings", "tie_word_embeddings", True),
            Derived(_read_dropout, _write_dropout),
            *token_fields(None, None, 0),
            head_fields("DistilBert", HEADS, "num_labels", has_pooler=False),
        ],
        _names,
        settings={"layernorm_order": "post"},
        free=["num_types"],
    )
    _pooler_activation = "relu"

    def _add_embedding_mixins(self, config: Any) -> None:
        self.add_mixin("bert-positions", BertPositionsMixin())

    def _head_dropout(self, config: Any) -> float:
        return config.hidden_dropout if config.classifier_dropout is None else config.classifier_dropout
