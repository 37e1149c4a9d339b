"""BERT: an encoder with post-norm layers, token type embeddings, and the task head that its config names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from sat.checkpoint import Concat, Either, Field, HuggingFaceFormat, NameMap, under
from sat.checkpoint.hf_names import Rules
from sat.config import TransformerConfig, setting
from sat.errors import InputError
from sat.hooks import non_conflict, replacable, tokenwise
from sat.model.inputs import tokens_of
from sat.model.mixin import BaseMixin
from sat.model.mixins.heads import new_linear
from sat.model.official.blocks import ClassifierMixin, HiddenStatesMixin
from sat.model.official.blocks.hf_fields import LAYER, lm_ties, size_fields, token_fields
from sat.model.official.blocks.task_model import head_fields
from sat.model.official.blocks.text_encoder import FINAL, HEADS, TextEncoder, TextEncoderConfig
from sat.mpu.layers import VocabParallelHead, normal_init
from sat.ops.activations import get_activation
from sat.ops.layernorm import LayerNorm

__all__ = ["BertConfig", "BertFinalMixin", "BertModel", "BertTypeMixin"]


@dataclass(frozen=True, kw_only=True)
class BertConfig(TextEncoderConfig):
    """BERT's settings: its token types, and which task head it has."""

    layernorm_order: Literal["pre", "post", "sandwich"] = setting("post", "where the norms stand")
    num_types: int = setting(2, "kinds of token, such as the two texts of a pair", low=0)
    head_layernorm_epsilon: float = setting(1e-5, "epsilon of the masked-LM head's norm", flag=False, low=0)

    def spelt_out(self) -> dict[str, Any]:
        unused = {} if self.task_head == "masked_lm" else {"head_layernorm_epsilon": None}
        return super().spelt_out() | unused


class BertTypeMixin(BaseMixin):
    """Adds token type embeddings, chosen by the keyword `token_type_ids` [batch, length]. The default type is 0."""

    is_backbone = cacheable = True

    def __init__(self, num_types: int, hidden_size: int) -> None:
        super().__init__()
        self.type_embeddings = nn.Embedding.from_pretrained(0.02 * torch.randn(num_types, hidden_size), freeze=False)

    @non_conflict
    @tokenwise
    def word_embedding_forward(
        self, input_ids: Tensor | None, old_impl: Callable[..., Tensor], **kw_args: Any
    ) -> Tensor:
        types, table = kw_args.get("token_type_ids"), self.type_embeddings
        if types is None:
            return old_impl(input_ids, **kw_args) + table.weight[0]
        shape = tokens_of(input_ids, kw_args).shape[:2]
        if not isinstance(types, Tensor) or types.is_floating_point() or types.shape[-1:] != shape[-1:]:
            found = f"{types.dtype} {list(types.shape)}" if isinstance(types, Tensor) else f"a {type(types).__name__}"
            raise InputError(f"token_type_ids must be integers like input_ids, {list(shape)}, not {found}.")
        if not torch.compiler.is_compiling() and bool(((types < 0) | (types >= len(table.weight))).any()):
            raise InputError(
                f"token_type_ids run from {int(types.min())} to {int(types.max())}, but the model has "
                f"{len(table.weight)} types (num_types)."
            )
        return old_impl(input_ids, **kw_args) + table(types.long())


class BertPositionsMixin(BaseMixin):
    """Numbers positions from each row's first real token. Later padding is counted too, as in transformers."""

    is_backbone = True

    @replacable
    def position_ids_forward(self, position_ids: Tensor, real_tokens: Tensor | None, **kw_args: Any) -> Tensor:
        if real_tokens is None:
            return position_ids
        index = torch.arange(real_tokens.size(1), device=position_ids.device)
        return position_ids[:, :1] + (index - real_tokens.int().argmax(-1, keepdim=True)).clamp(min=0)


class BertFinalMixin(BaseMixin):
    """BERT's masked-LM head: a linear layer, an activation, a layer norm, and the projection to the vocabulary."""

    is_backbone = cacheable = supports_parallelism = True

    def __init__(self, config: TransformerConfig, activation: str, eps: float, tied: bool) -> None:
        super().__init__()
        width, std = config.hidden_size, config.init_method_std
        decoder = VocabParallelHead(
            width,
            config.vocab_size,
            bias=True,
            init_method=lambda weight: normal_init(weight, std),
            skip_init=config.skip_init or tied,
            whole_in_pt=True,
        )
        self.activation = get_activation(activation)
        self.lm_head: Any = nn.ModuleDict(
            {"dense": new_linear(width, width, std=std), "layer_norm": LayerNorm(width, eps=eps), "decoder": decoder}
        )

    @tokenwise
    def final_forward(self, hidden_states: Tensor, **kw_args: Any) -> Tensor:
        head = self.lm_head
        x = head.layer_norm(self.activation(head.dense(hidden_states)))
        return head.decoder(x, parallel_output=True) if kw_args.get("parallel_output") else head.decoder(x)


def post_norm_names(
    config: BertConfig, backbone: str, layer: str, closing_norm: str, rules: Rules, **options: Any
) -> NameMap:
    """Return the name map of a BERT-like model: `rules`, plus the embeddings and the norms between layers.

    A Hugging Face layer ends with the norm `closing_norm`, where a post-norm layer of sat begins with one. So the
    embedding norm becomes layer 0's `input_layernorm`, layer i's closing norm becomes layer i + 1's, and the last
    becomes the final norm. `backbone` and `layer` are the Hugging Face prefixes of the encoder and of layer i.
    """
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
    """Return the name map of BERT's layers under the Hugging Face prefix `backbone`, with the rules for its `head`."""
    layer = {
        "attention.query_key_value": Concat(*(f"attention.self.{name}" for name in ("query", "key", "value"))),
        "attention.dense": "attention.output.dense",
        "post_attention_layernorm": "attention.output.LayerNorm",
        "mlp.dense_h_to_4h": "intermediate.dense",
        "mlp.dense_4h_to_h": "output.dense",
    }
    hf_layer, types = backbone + "encoder.layer.{i}.", backbone + "embeddings.token_type_embeddings"
    rules = {**under(LAYER, hf_layer, layer), "mixins.bert-type.type_embeddings": types, **under(FINAL, "", head)}
    return post_norm_names(config, backbone, hf_layer, "output.LayerNorm", rules, **options)


def _names(config: BertConfig) -> NameMap:
    head = {
        "lm_head.dense": "cls.predictions.transform.dense",
        "lm_head.layer_norm": "cls.predictions.transform.LayerNorm",
        "lm_head.decoder.bias": Either("cls.predictions.decoder.bias", "cls.predictions.bias"),
        "lm_head.decoder": "cls.predictions.decoder",
        "pooler": "bert.pooler.dense",
        "classifier": "qa_outputs" if config.task_head == "question_answering" else "classifier",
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


class BertModel(TextEncoder):
    """BERT. The setting `task_head` chooses a masked-LM head, a classifier, a head for answers, or no head."""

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
    _pooler_activation: ClassVar[str] = "tanh"

    def _add_mixins(self, config: Any) -> None:
        self.add_mixin("bert-final", self._head(config))
        self._add_embedding_mixins(config)

    def _add_embedding_mixins(self, config: Any) -> None:
        self.add_mixin("bert-positions", BertPositionsMixin())
        self.add_mixin("bert-type", BertTypeMixin(config.num_types, config.hidden_size))

    def _head(self, config: Any, activation: str | None = None) -> BaseMixin:
        """Build the mixin for `config.task_head`. `activation` overrides the masked-LM head's."""
        if config.task_head == "none":
            return HiddenStatesMixin(config.hidden_size if config.use_pooler else None)
        if config.task_head == "masked_lm":
            tied = config.tie_word_embeddings
            head = BertFinalMixin(config, activation or config.hidden_act, config.head_layernorm_epsilon, tied)
            if tied:
                head.lm_head.decoder.weight = self.transformer.word_embeddings.weight
            return head
        return ClassifierMixin(
            config.hidden_size,
            config.head_outputs,
            per_token=config.head_is_per_token,
            pooler=None if config.head_is_per_token else self._pooler_activation,
            dropout=self._head_dropout(config),
            init_std=config.init_method_std,
        )

    def _head_dropout(self, config: Any) -> float:
        if config.task_head == "question_answering":
            return 0.0
        return config.hidden_dropout if config.classifier_dropout is None else config.classifier_dropout
