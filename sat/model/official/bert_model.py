"""BERT: post-norm layers, token types, and the task head that the config names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from sat.checkpoint import Concat, Either, Field, HuggingFaceFormat, NameMap, under
from sat.checkpoint.hf_names import Rules
from sat.config import setting
from sat.model.mixin import BaseMixin
from sat.model.official.blocks import ClassifierMixin, HiddenStatesMixin
from sat.model.official.blocks.bert import BertFinalMixin, BertPositionsMixin, BertTypeMixin
from sat.model.official.family import LAYER, TiedConfig, lm_ties, size_fields, token_fields
from sat.model.official.task_model import TaskConfig, TaskModel, head_fields

__all__ = ["BertConfig", "BertFinalMixin", "BertModel", "BertTypeMixin"]

Head = Literal["masked_lm", "sequence_classification", "token_classification", "none"]
HEADS = {
    "ForMaskedLM": "masked_lm",
    "ForPreTraining": "masked_lm",
    "ForSequenceClassification": "sequence_classification",
    "ForTokenClassification": "token_classification",
    "Model": "none",
}
FINAL = "mixins.bert-final."


@dataclass(frozen=True, kw_only=True)
class BertConfig(TaskConfig, TiedConfig):
    layernorm_order: Literal["pre", "post", "sandwich"] = setting("post", "where the norms stand")
    num_types: int = setting(2, "kinds of token, such as the two texts of a pair", low=0)
    task_head: Head = setting("masked_lm", "what the model gives")
    num_labels: int = setting(2, "classes of a classification head", low=1)
    classifier_dropout: float | None = setting(None, "if not hidden_dropout", flag=False, low=0, high=1)
    head_layernorm_epsilon: float = setting(1e-5, "epsilon of the masked-LM head's norm", flag=False, low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_labels("num_labels")

    def spelt_out(self) -> dict[str, Any]:
        classifies, head = self.task_head.endswith("classification"), self.task_head
        used = {"num_labels": classifies, "problem_type": classifies, "use_pooler": head == "none"}
        used |= dict.fromkeys(("head_layernorm_epsilon", "tie_word_embeddings"), head == "masked_lm")
        return super().spelt_out() | {name: None for name, is_used in used.items() if not is_used}


def post_norm_names(
    config: BertConfig, backbone: str, layer: str, closing_norm: str, rules: Rules, **options: Any
) -> NameMap:
    """Their embedding norm opens our first layer, and the norm that closes each of their layers opens our next."""
    tables = {name: name for name in ("word_embeddings", "position_embeddings")}
    norms = {
        "transformer.layers.0.input_layernorm": backbone + "embeddings.LayerNorm",
        "transformer.final_layernorm": (layer + closing_norm).format(i=config.num_layers - 1),
        "transformer.layers.{next}.input_layernorm": layer + closing_norm,
    }
    return NameMap(
        {**under("transformer.", backbone + "embeddings.", tables), **norms, **rules},
        prefix=backbone,
        bare=config.task_head == "none",
        ignored=[
            backbone + "embeddings.position_ids",
            backbone + "embeddings.token_type_ids",
            *options.pop("ignored", ()),
        ],
        spellings={"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"},
        ties=lm_ties(config, FINAL + "lm_head.decoder.weight") if config.task_head == "masked_lm" else {},
        spare=(FINAL + "pooler.",),
        **options,
    )


def bert_names(config: BertConfig, backbone: str, head: Rules, **options: Any) -> NameMap:
    layer = {
        "attention.query_key_value": Concat(*(f"attention.self.{name}" for name in ("query", "key", "value"))),
        "attention.dense": "attention.output.dense",
        "post_attention_layernorm": "attention.output.LayerNorm",
        "mlp.dense_h_to_4h": "intermediate.dense",
        "mlp.dense_4h_to_h": "output.dense",
    }
    theirs, types = backbone + "encoder.layer.{i}.", backbone + "embeddings.token_type_embeddings"
    rules = {**under(LAYER, theirs, layer), "mixins.bert-type.type_embeddings": types, **under(FINAL, "", head)}
    return post_norm_names(config, backbone, theirs, "output.LayerNorm", rules, **options)


def _names(config: BertConfig) -> NameMap:
    head = {
        "lm_head.dense": "cls.predictions.transform.dense",
        "lm_head.layer_norm": "cls.predictions.transform.LayerNorm",
        "lm_head.decoder.bias": Either("cls.predictions.decoder.bias", "cls.predictions.bias"),
        "lm_head.decoder": "cls.predictions.decoder",
        "pooler": "bert.pooler.dense",
        "classifier": "classifier",
    }
    return bert_names(config, "bert.", head, ignored=["cls.seq_relationship"])


BERT_FIELDS = [
    *size_fields(12, 768, 12, 3072, "gelu"),
    Field("vocab_size", "vocab_size", 30522),
    Field("max_sequence_length", "max_position_embeddings", 512),
    Field("num_types", "type_vocab_size", 2),
    Field("head_layernorm_epsilon", "layer_norm_eps", 1e-12),
    Field("layernorm_epsilon", "layer_norm_eps", 1e-12),
    Field("hidden_dropout", "hidden_dropout_prob", 0.1),
    Field("attention_dropout", "attention_probs_dropout_prob", 0.1),
    Field("classifier_dropout", "classifier_dropout"),
    Field("init_method_std", "initializer_range", 0.02),
    Field("tie_word_embeddings", "tie_word_embeddings", True),
]


class BertModel(TaskModel):
    config: BertConfig
    config_class = BertConfig
    architecture_defaults: ClassVar[Mapping[str, Any]] = {"is_causal": False, "hidden_act": "gelu"}
    hugging_face = HuggingFaceFormat(
        "bert",
        "BertModel",
        [*BERT_FIELDS, *token_fields(None, None, 0), head_fields("Bert", HEADS, "num_labels")],
        _names,
        settings={"layernorm_order": "post"},
    )
    head_settings, head_prefix = ("task_head", "num_labels"), FINAL
    _pooler_activation: ClassVar[str] = "tanh"

    def _add_mixins(self, config: Any) -> None:
        self.add_mixin("bert-final", self._head(config))
        self._add_embedding_mixins(config)

    def _add_embedding_mixins(self, config: Any) -> None:
        self.add_mixin("bert-positions", BertPositionsMixin())
        self.add_mixin("bert-type", BertTypeMixin(config.num_types, config.hidden_size))

    def _head(self, config: Any, activation: str | None = None) -> BaseMixin:
        if config.task_head == "none":
            return HiddenStatesMixin(config.hidden_size if config.use_pooler else None)
        if config.task_head == "masked_lm":
            tied = config.tie_word_embeddings
            head = BertFinalMixin(config, activation or config.hidden_act, config.head_layernorm_epsilon, tied)
            if tied:
                head.lm_head.decoder.weight = self.transformer.word_embeddings.weight
            return head
        per_token = config.task_head == "token_classification"
        return ClassifierMixin(
            config.hidden_size,
            config.num_labels,
            per_token=per_token,
            pooler=None if per_token else self._pooler_activation,
            dropout=config.hidden_dropout if config.classifier_dropout is None else config.classifier_dropout,
            init_std=config.init_method_std,
        )
