"""RoBERTa: BERT with positions that start after the padding id, and without token types."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sat.checkpoint import Derived, Either, Field, HuggingFaceFormat, NameMap
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.config import setting
from sat.errors import ConfigError
from sat.hooks import replacable
from sat.model.mixin import BaseMixin
from sat.model.official.bert_model import BERT_FIELDS, BertConfig, BertModel, BertTypeMixin, bert_names
from sat.model.official.blocks.hf_fields import token_fields
from sat.model.official.blocks.task_model import head_fields
from sat.model.official.blocks.text_encoder import HEADS

__all__ = ["RobertaConfig", "RobertaModel"]


@dataclass(frozen=True, kw_only=True)
class RobertaConfig(BertConfig):
    """RoBERTa's settings. `pad_token_id` is required, because the positions are numbered from it."""

    pad_token_id: int | None = setting(1, "the padding token, and its position", flag=False)
    use_token_types: bool = setting(False, "keep a table of num_types rows, as transformers does", flag=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pad_token_id is None or self.pad_token_id < 0:
            raise ConfigError(f"RoBERTa numbers its positions from pad_token_id, which cannot be {self.pad_token_id}.")

    def spelt_out(self) -> dict[str, Any]:
        return super().spelt_out() | {"num_types": self.num_types if self.use_token_types else 1}


class RobertaPositionsMixin(BaseMixin):
    """Gives padding the position `pad_token_id`, and numbers the real tokens from `pad_token_id + 1`."""

    is_backbone = True

    def __init__(self, pad_token_id: int) -> None:
        super().__init__()
        self.pad_token_id = pad_token_id

    @replacable
    def position_ids_forward(
        self, position_ids: Tensor, input_ids: Tensor | None, real_tokens: Tensor | None, **kw_args: Any
    ) -> Tensor:
        real = torch.ones_like(position_ids, dtype=torch.bool) if input_ids is None else input_ids != self.pad_token_id
        if real_tokens is not None:
            real = real & real_tokens
        return (position_ids[:, :1] + real.cumsum(-1)) * real + self.pad_token_id


def _names(config: RobertaConfig) -> NameMap:
    pools = config.task_head == "sequence_classification"
    classifiers = {"sequence_classification": "classifier.out_proj", "question_answering": "qa_outputs"}
    head = {
        "lm_head.dense": "lm_head.dense",
        "lm_head.layer_norm": "lm_head.layer_norm",
        "lm_head.decoder.bias": Either("lm_head.decoder.bias", "lm_head.bias"),
        "lm_head.decoder": "lm_head.decoder",
        "pooler": "classifier.dense" if pools else "roberta.pooler.dense",
        "classifier": classifiers.get(config.task_head, "classifier"),
    }
    options: dict[str, Any] = {}
    if config.task_head not in ("none", "multiple_choice"):
        options["ignored"] = ["roberta.pooler.dense"]
    if not config.use_token_types:
        zeros = LazyTensor.of(torch.zeros(1, config.hidden_size))
        options["neutral"] = {"roberta.embeddings.token_type_embeddings.weight": zeros}
    return bert_names(config, "roberta.", head, **options)


def roberta_format(model_type: str, family: str, vocab_size: int) -> HuggingFaceFormat:
    """Return the format of a model that is built like RoBERTa, and whose class names start with `family`."""
    fields: list[Field | Derived] = [
        *BERT_FIELDS,
        Field("vocab_size", "vocab_size", vocab_size),
        Derived(
            lambda _: {"use_token_types": True}, lambda config: {"type_vocab_size": config.spelt_out()["num_types"]}
        ),
        *token_fields(0, 2, 1),
        head_fields(family, HEADS, "num_labels"),
    ]
    settings = {"layernorm_order": "post"}
    return HuggingFaceFormat(model_type, family + "Model", fields, _names, settings=settings, free=["use_token_types"])


class RobertaModel(BertModel):
    """RoBERTa, with the same choice of task heads as `BertModel`."""

    config_class = RobertaConfig
    hugging_face = roberta_format("roberta", "Roberta", vocab_size=50265)

    def _add_embedding_mixins(self, config: Any) -> None:
        self.add_mixin("bert-positions", RobertaPositionsMixin(config.pad_token_id))
        if config.use_token_types:
            self.add_mixin("bert-type", BertTypeMixin(config.num_types, config.hidden_size))

    def _head(self, config: Any, activation: str | None = "gelu") -> BaseMixin:
        return super()._head(config, activation)
