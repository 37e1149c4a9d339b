"""BART: an encoder-decoder with post-norm layers and learnt positions, which writes text or classifies it."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from sat.checkpoint import ACTIVATION_NAMES, Concat, Derived, Field, HuggingFaceFormat, NameMap, Options, under
from sat.checkpoint.hf_names import Layout, Rules, Tensors
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.companions import GENERATION_CONFIG
from sat.config import TransformerConfig, setting
from sat.errors import ConfigError, InputError
from sat.hooks import non_conflict, tokenwise
from sat.model.mixin import BaseMixin
from sat.model.official.blocks import ClassifierMixin, LMHeadMixin, answering, task_loss
from sat.model.official.blocks.decoder_heads import HEAD_MIXIN, HEAD_PREFIX, read_labels, write_labels
from sat.model.official.blocks.hf_fields import LAYER, WORDS, token_fields
from sat.model.official.blocks.task_loss import ProblemType
from sat.model.official.blocks.text_encoder import span_labels
from sat.model.official.encoder_decoder_model import EncoderDecoderConfig, EncoderDecoderModel
from sat.model.output import LabelledOutput, ModelOutput
from sat.model.ownership import plain_path
from sat.model.stepper import Stepper
from sat.mpu.layers import VocabParallelHead

__all__ = ["BartConfig", "BartModel"]

Head = Literal["seq2seq_lm", "sequence_classification", "question_answering"]
_HEADS = {
    "BartForConditionalGeneration": "seq2seq_lm",
    "BartForSequenceClassification": "sequence_classification",
    "BartForQuestionAnswering": "question_answering",
    "BartModel": "seq2seq_lm",  # its head is its embedding matrix, so the pretrained models lack nothing
}
#: The first rows of the position tables are never used.
_POSITION_OFFSET = 2
_LM_HEAD = "decoder.mixins.lm.lm_head"


@dataclass(frozen=True, kw_only=True)
class BartConfig(EncoderDecoderConfig):
    """BART's settings: its special tokens, and which head it has."""

    layernorm_order: Literal["pre", "post", "sandwich"] = setting("post", "where the norms are in a layer")
    max_sequence_length: int = setting(1026, "rows of the position tables: the context length plus 2", low=3)
    bos_token_id: int | None = setting(0, "first token of a text", flag=False)
    eos_token_id: int | tuple[int, ...] | None = setting(2, "tokens that end generation", flag=False)
    pad_token_id: int | None = setting(1, "token that fills finished rows", flag=False)
    decoder_start_token_id: int | None = setting(2, "the decoder's first token", low=0)
    scale_embedding: bool = setting(False, "multiply the word embeddings by the root of the width")
    final_logits_bias: bool = setting(False, "add a frozen bias to the logits", flag=False)

    task_head: Head = setting("seq2seq_lm", "what the model gives")
    num_labels: int = setting(3, "classes of a classification head", low=1)
    label_names: tuple[str, ...] | None = setting(None, "the name of each class", flag=False)
    problem_type: ProblemType | None = setting(None, "the kind of loss (default: by the labels)", flag=False)
    classifier_dropout: float = setting(0.0, "dropout in the classifier", flag=False, low=0, high=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_names is not None and len(self.label_names) != self.num_labels:
            raise ConfigError(f"There are {len(self.label_names)} label_names, but num_labels is {self.num_labels}.")

    def spelt_out(self) -> dict[str, Any]:
        unused = () if self.task_head == "sequence_classification" else ("num_labels", "problem_type")
        return super().spelt_out() | dict.fromkeys([*unused, "final_logits_bias"])  # its tensor shows the last


class _EmbeddingMixin(BaseMixin):
    """Starts the positions at 2, and multiplies the word embeddings, but not the positions', by `scale`."""

    is_backbone = cacheable = supports_packing = True

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    @non_conflict
    @tokenwise
    def position_ids_forward(self, position_ids: Tensor, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        return old_impl(position_ids, **kw_args) + _POSITION_OFFSET

    @non_conflict
    @tokenwise
    def word_embedding_forward(self, input_ids: Any, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        embeddings = old_impl(input_ids, **kw_args)
        return embeddings if self.scale == 1 or input_ids is None else embeddings * self.scale


class _BiasedHeadMixin(LMHeadMixin):
    """The output matrix with `final_logits_bias`. That is a buffer in transformers, so it does not train."""

    is_backbone = cacheable = supports_packing = supports_parallelism = True

    def __init__(self, vocab_size: int, hidden_size: int, **options: Any) -> None:
        super().__init__(vocab_size, hidden_size, **options)
        weight = self.lm_head.weight
        self.lm_head = VocabParallelHead(hidden_size, vocab_size, bias=True, skip_init=True)
        self.lm_head.weight = weight
        self.lm_head.get_parameter("bias").requires_grad_(False)


class _OneRow(Layout):
    """A vector that Hugging Face stores as a matrix of one row."""

    def to_sat(self, hf_tensors: Tensors) -> Tensors:
        [row] = hf_tensors
        if len(row.shape) != 2 or row.shape[0] != 1:
            raise ValueError("the shape should be [1, vocabulary]")
        return [LazyTensor(row.shape[1:], row.dtype, lambda box: row.fetch((slice(0, 1), *box))[0])]

    def to_hf(self, sat_tensors: Tensors) -> Tensors:
        [vector] = sat_tensors
        return [LazyTensor((1, *vector.shape), vector.dtype, lambda box: vector.fetch(box[1:])[None])]


def _stack_rules(num_layers: int) -> Rules:
    """Return the name rules of the encoder or the decoder. A closing norm is the next layer's first, as in BERT."""
    layer = {
        "attention.query_key_value": Concat(*(f"self_attn.{letter}_proj" for letter in "qkv")),
        "attention.dense": "self_attn.out_proj",
        "post_attention_layernorm": "self_attn_layer_norm",
        "cross_attention.query": "encoder_attn.q_proj",
        "cross_attention.key_value": Concat("encoder_attn.k_proj", "encoder_attn.v_proj"),
        "cross_attention.dense": "encoder_attn.out_proj",
        "post_cross_attention_layernorm": "encoder_attn_layer_norm",
        "mlp.dense_h_to_4h": "fc1",
        "mlp.dense_4h_to_h": "fc2",
    }
    return {
        "transformer.position_embeddings": "embed_positions",
        **under(LAYER, "layers.{i}.", layer),
        "transformer.layers.0.input_layernorm": "layernorm_embedding",
        "transformer.final_layernorm": f"layers.{num_layers - 1}.final_layer_norm",
        "transformer.layers.{next}.input_layernorm": "layers.{i}.final_layer_norm",
    }


def _names(config: BartConfig) -> NameMap:
    classifier = {"pooler": "classification_head.dense", "classifier": "classification_head.out_proj"}
    if config.task_head == "question_answering":
        classifier = {"classifier": "qa_outputs"}
    rules = {
        "encoder.transformer.word_embeddings": "model.shared",
        **under("encoder.", "model.encoder.", _stack_rules(config.num_layers)),
        **under("decoder.", "model.decoder.", _stack_rules(config.dec_num_layers or config.num_layers)),
        **under("decoder." + HEAD_PREFIX, "", classifier),
    }
    tables = [f"model.{side}.embed_tokens.weight" for side in ("encoder", "decoder")]
    tied, ignored, neutral = ["decoder." + WORDS], [*tables, "model.encoder.version", "model.decoder.version"], {}
    if config.task_head == "seq2seq_lm":
        rules |= {_LM_HEAD + ".bias": _OneRow("final_logits_bias"), _LM_HEAD: "lm_head"}
        tied.append(_LM_HEAD + ".weight")
        neutral["final_logits_bias"] = LazyTensor.of(torch.zeros(1, config.vocab_size))  # unless the model has one
    else:
        ignored += ["final_logits_bias", "lm_head"]
    return NameMap(
        rules,
        prefix="model.",
        ignored=ignored,
        copies=dict.fromkeys(tables, "model.shared.weight"),
        ties=dict.fromkeys(tied, "encoder." + WORDS),
        neutral=neutral,
    )


def _read_head(options: Options) -> dict[str, Any]:
    head = _HEADS.get((options.get("architectures") or ["BartModel"])[0])
    if head is None:
        options.refuse("architectures")
    if head == "sequence_classification":
        return {"task_head": head, **read_labels(options, "num_labels", 3)}
    return {"task_head": head, "final_logits_bias": head == "seq2seq_lm" and options.stores("final_logits_bias", False)}


def _write_head(config: BartConfig) -> dict[str, Any]:
    options = {"architectures": [next(name for name, head in _HEADS.items() if head == config.task_head)]}
    if config.task_head == "seq2seq_lm":
        return options
    return options | (write_labels(config, config.num_labels) if config.task_head.endswith("classification") else {})


_FORMAT = HuggingFaceFormat(
    "bart",
    "BartForConditionalGeneration",
    [
        Field("num_layers", "encoder_layers", 12),
        Field("dec_num_layers", "decoder_layers", 12, explicit=True),
        Field("hidden_size", "d_model", 1024, alias="hidden_size"),
        Field("num_attention_heads", "encoder_attention_heads", 16, alias="num_attention_heads"),
        Field("dec_num_attention_heads", "decoder_attention_heads", 16, explicit=True),
        Field("inner_hidden_size", "encoder_ffn_dim", 4096, explicit=True),
        Field("dec_inner_hidden_size", "decoder_ffn_dim", 4096, explicit=True),
        Field("hidden_act", "activation_function", "gelu", ACTIVATION_NAMES),
        Field("vocab_size", "vocab_size", 50265),
        Derived(
            lambda options: {"max_sequence_length": options.get("max_position_embeddings", 1024) + _POSITION_OFFSET},
            lambda config: {"max_position_embeddings": config.max_sequence_length - _POSITION_OFFSET},
        ),
        Field("scale_embedding", "scale_embedding", False),
        Field("hidden_dropout", "dropout", 0.1),
        Field("attention_dropout", "attention_dropout", 0.0),
        Field("activation_dropout", "activation_dropout", 0.0),
        Field("classifier_dropout", "classifier_dropout", 0.0),
        Field("init_method_std", "init_std", 0.02),
        Field("decoder_start_token_id", "decoder_start_token_id", 2),
        *token_fields(0, 2, 1),
        Derived(_read_head, _write_head, {"id2label": "label_names"}),
    ],
    _names,
    fixed={"is_encoder_decoder": True, "tie_word_embeddings": True, "encoder_layerdrop": 0, "decoder_layerdrop": 0},
    settings={"layernorm_order": "post"},
)


class BartModel(EncoderDecoderModel):
    """BART, with the parts `encoder` and `decoder`. `task_head` chooses between writing, classifying and answering."""

    cacheable = True
    config: BartConfig
    config_class: ClassVar[type[EncoderDecoderConfig]] = BartConfig
    architecture_defaults: ClassVar[Mapping[str, Any]] = {"hidden_act": "gelu"}
    hugging_face = _FORMAT
    head_settings, head_prefix = ("task_head", "num_labels"), "decoder." + HEAD_PREFIX

    def __init__(self, args: Any, params_dtype: torch.dtype = torch.float, **kwargs: Any) -> None:
        super().__init__(args, params_dtype=params_dtype, **kwargs)
        config = self.config
        for side in (self.encoder, self.decoder):
            scale = side.config.hidden_size**0.5 if config.scale_embedding else 1.0
            side.add_mixin("embedding", _EmbeddingMixin(scale))
        if config.task_head == "seq2seq_lm":
            head_class = _BiasedHeadMixin if config.final_logits_bias else LMHeadMixin
            tied_to = self.decoder.transformer.word_embeddings if config.tie_word_embeddings else None
            self.decoder.add_mixin("lm", head_class.for_model(self.decoder.config, tied_to))
            return
        self.predicts_tokens = self.decoder.predicts_tokens = False
        answers = config.task_head == "question_answering"
        classifier = ClassifierMixin(
            self.decoder.config.hidden_size,
            2 if answers else config.num_labels,
            per_token=answers,
            pooler=None if answers else "tanh",
            dropout=0.0 if answers else config.classifier_dropout,
            init_std=config.init_method_std,
            pooling="last",
        )
        self.decoder.add_mixin(HEAD_MIXIN, classifier)

    def forward(self, enc_input_ids: Any = None, dec_input_ids: Any = None, **kw_args: Any) -> ModelOutput:  # type: ignore[override]
        """Run `EncoderDecoderModel.forward`. With a task head both sides read the text, and `out[0]` is the head's."""
        if self.predicts_tokens:
            positions = [kw_args.pop(f"{side}_position_ids", None) for side in ("enc", "dec")]
            return super().forward(enc_input_ids, positions[0], dec_input_ids, positions[1], **kw_args)
        ids, kw_args = self.on_device(kw_args.pop("input_ids", enc_input_ids), kw_args)
        if not isinstance(ids, Tensor) or ids.dim() != 2 or dec_input_ids is not None:
            raise InputError("BART's task heads take input_ids [batch, length], and the keyword attention_mask.")
        labels, mask = kw_args.pop("labels", None), kw_args.get("attention_mask")
        labels = span_labels(kw_args) if labels is None else labels
        if kw_args.get("decoder_input_ids") is None:
            kw_args |= {"decoder_input_ids": self._shifted(ids, mask), "decoder_attention_mask": mask}
        eos = self.config.eos_token_id
        if eos is not None:  # a text is classified at its last end token
            kw_args.setdefault("pooled_tokens", ids == (eos[0] if isinstance(eos, tuple) else eos))
        output = super().forward(ids, **kw_args)
        if labels is None:
            return output
        loss = self.with_loss_terms(task_loss.head_loss(self.config, output[0], labels, mask), output.heads)
        return LabelledOutput(output, output.heads, loss)

    def _shifted(self, input_ids: Tensor, mask: Any) -> Tensor:
        """Move each row's tokens one place to the right, and put the start token where its first real token was."""
        real = task_loss.real_tokens(mask, input_ids.shape, input_ids.device)
        is_start = real.cumsum(-1) <= real.long()
        return input_ids.roll(1, 1).masked_fill(is_start, self.start_token())

    def loss(self, input_ids: Any = None, labels: Any = None, *, with_heads: bool = False, **kw_args: Any) -> Any:
        """Return the mean loss of the answers `labels`, or with a task head, that head's loss."""
        if self.predicts_tokens:
            return super().loss(input_ids, labels, with_heads=with_heads, **kw_args)
        if labels is None:
            raise InputError("BartModel.loss needs labels, as a tensor.")
        output = self(input_ids, labels=labels, **kw_args)
        return (output.loss, output.heads) if with_heads else output.loss

    def answer(
        self,
        question: str | Sequence[str],
        context: str | Sequence[str],
        *,
        max_answer_tokens: int = 30,
        max_length: int | None = None,
    ) -> Any:
        """Return the span of `context` that answers `question`, as `BertModel.answer` does."""
        return answering.answer(self, question, context, max_answer_tokens, max_length)

    def current_config(self) -> TransformerConfig:
        """Return the config as the model now stands. It counts as tied only if the head still shares the table too."""
        config: Any = super().current_config()
        weights = {plain_path(name): p for name, p in self.named_parameters(remove_duplicate=False)}
        table = weights.get("decoder." + WORDS)
        is_tied = config.tie_word_embeddings and weights.get(_LM_HEAD + ".weight", table) is table
        return dataclasses.replace(config, tie_word_embeddings=is_tied)

    def longest_input(self) -> int:
        """Return the most tokens that the encoder can read."""
        return self.encoder.longest_input()

    def make_stepper(self) -> Stepper:
        """Return the stepper, with the checkpoint's generation settings. BART's published models depend on them."""
        self.check_predicts_tokens()
        stepper = super().make_stepper()
        stepper.config = dataclasses.replace(stepper.config, max_sequence_length=self.decoder.longest_input())
        stepper.generation_settings = json.loads(self.provenance.companions.files.get(GENERATION_CONFIG, b"{}"))
        return stepper
