"""ModernBERT: an encoder with pre-norm layers, rotary positions, a gated MLP, and a local window in most layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from sat.checkpoint import ACTIVATION_NAMES, Derived, Field, HuggingFaceFormat, NameMap, Options, Split, under
from sat.config import setting
from sat.hooks import tokenwise
from sat.model.layer_spec import LayerSpec
from sat.model.mixin import BaseMixin
from sat.model.mixins.heads import apply_in_own_type, new_linear
from sat.model.official.blocks import ClassifierMixin, EmbeddingNormMixin, HiddenStatesMixin, SlidingWindowMixin
from sat.model.official.blocks.hf_fields import (
    FULL,
    LAYER,
    SLIDING,
    bias_fields,
    implied_frequencies,
    lm_ties,
    read_layer_types,
    sliding_rotary_fields,
    token_fields,
)
from sat.model.official.blocks.task_model import head_fields
from sat.model.official.blocks.text_encoder import FINAL, HEADS, TextEncoder, TextEncoderConfig
from sat.mpu.layers import VocabParallelHead, normal_init
from sat.ops.activations import get_activation
from sat.ops.layernorm import get_norm

__all__ = ["ModernBertConfig", "ModernBertModel"]

_NORMS = {False: "unbiased_layer", True: "layer"}


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig(TextEncoderConfig):
    """ModernBERT's settings: its local layers with their rotary positions, and the first layer of its heads."""

    use_bias: bool = setting(False, "biases on linear layers", flag=False)
    is_gated_mlp: bool = setting(True, "add a gate projection to the MLP")
    is_rotary_emb: bool = setting(True, "rotary positions in place of a table")
    rotary_base: float = setting(160000.0, "base of the rotary frequencies in the global layers", flag=False, low=1)
    tie_word_embeddings: bool = setting(True, "use the word embedding matrix as the output matrix")

    local_attention: int = setting(128, "in a local layer, a token sees half this many on each side", low=0)
    sliding_layers: tuple[int, ...] | None = setting(None, "the local layers (default: all but 0, 3, 6 and so on)")
    sliding_rotary_base: float = setting(10000.0, "rotary_base of the local layers", flag=False, low=1)
    sliding_rotary_scaling: dict[str, Any] | None = setting(None, "rotary_scaling of those layers", flag=False)

    classifier_pooling: Literal["cls", "mean"] = setting("cls", "what stands for a text: its first token, or the mean")
    head_activation: str = setting("gelu", "activation of the head's first layer", flag=False)
    head_bias: bool = setting(False, "a bias on the head's first layer", flag=False)
    decoder_bias: bool = setting(True, "a bias on the masked-LM head's output matrix", flag=False)

    @property
    def local_layers(self) -> list[int]:
        """The indices of the layers that have the window."""
        if self.sliding_layers is None:
            return [layer for layer in range(self.num_layers) if layer % 3]
        return [layer for layer in range(self.num_layers) if layer in self.sliding_layers]

    def spelt_out(self) -> dict[str, Any]:
        return super().spelt_out() | {"sliding_layers": self.local_layers, "use_pooler": None}


class _HeadLayer(nn.Module):
    """The linear layer, activation and norm with which each of ModernBERT's heads begins."""

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.dense = new_linear(width, width, std=config.init_method_std, bias=config.head_bias)
        self.activation = get_activation(config.head_activation)
        self.norm = get_norm(config.layernorm_type or "layer")(width, eps=config.layernorm_epsilon)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.activation(apply_in_own_type(self.dense, x)))


class _MaskedLMMixin(BaseMixin):
    """ModernBERT's masked-LM head."""

    is_backbone = cacheable = supports_parallelism = True

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        std = config.init_method_std
        self.transform = _HeadLayer(config)
        self.lm_head = VocabParallelHead(
            config.hidden_size,
            config.vocab_size,
            bias=config.decoder_bias,
            init_method=lambda weight: normal_init(weight, std),
            skip_init=config.skip_init or config.tie_word_embeddings,
        )

    @tokenwise
    def final_forward(self, hidden_states: Tensor, **kw_args: Any) -> Tensor:
        x = self.transform(hidden_states)
        return self.lm_head(x, parallel_output=True) if kw_args.get("parallel_output") else self.lm_head(x)


class _TransformingClassifierMixin(ClassifierMixin):
    """ModernBERT's classifier of texts, tokens or choices, and its head for answers."""

    is_backbone = supports_parallelism = True

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__(
            config.hidden_size,
            config.head_outputs,
            per_token=config.head_is_per_token,
            dropout=config.classifier_dropout or 0.0,
            init_std=config.init_method_std,
            pooling="first" if config.classifier_pooling == "cls" else "mean",
        )
        self.transform = _HeadLayer(config)

    def features(self, x: Tensor) -> Tensor:
        return self.transform(x)


def _names(config: ModernBertConfig) -> NameMap:
    layer = {
        "input_layernorm": "attn_norm",
        "attention.query_key_value": "attn.Wqkv",
        "attention.dense": "attn.Wo",
        "post_attention_layernorm": "mlp_norm",
        ("mlp.dense_h_to_4h_gate", "mlp.dense_h_to_4h"): Split("mlp.Wi"),
        "mlp.dense_4h_to_h": "mlp.Wo",
    }
    head = {
        "transform.dense": "head.dense",
        "transform.norm": "head.norm",
        "lm_head": "decoder",
        "classifier": "classifier",
    }
    rules = {
        "transformer.word_embeddings": "model.embeddings.tok_embeddings",
        "mixins.embedding-norm.layernorm": "model.embeddings.norm",
        **under(LAYER, "model.layers.{i}.", layer),
        "transformer.final_layernorm": "model.final_norm",
        **under(FINAL, "", head),
    }
    return NameMap(
        rules,
        prefix="model.",
        bare=config.task_head == "none",
        ties=lm_ties(config, FINAL + "lm_head.weight") if config.task_head == "masked_lm" else {},
        implied=implied_frequencies(config),
    )


def _read_layers(options: Options) -> dict[str, Any]:
    period = options.get("global_attn_every_n_layers", 3)
    kinds = read_layer_types(options, 22, lambda i: SLIDING if i % period else FULL)
    if options.get("position_embedding_type") not in (None, "absolute", "sans_pos"):  # both mean rotary positions
        options.refuse("position_embedding_type")
    return {"sliding_layers": [i for i, kind in enumerate(kinds) if kind == SLIDING]}


def _write_layers(config: ModernBertConfig) -> dict[str, Any]:
    local, layers = config.local_layers, range(config.num_layers)
    options: dict[str, Any] = {"layer_types": [SLIDING if layer in local else FULL for layer in layers]}
    period = next((layer for layer in layers[1:] if layer not in local), config.num_layers)
    if local == [layer for layer in layers if layer % period]:  # transformers 4 reads only this
        options["global_attn_every_n_layers"] = period
    return options


_FORMAT = HuggingFaceFormat(
    "modernbert",
    "ModernBertModel",
    [
        Field("num_layers", "num_hidden_layers", 22),
        Field("hidden_size", "hidden_size", 768),
        Field("num_attention_heads", "num_attention_heads", 12),
        Field("inner_hidden_size", "intermediate_size", 1152, explicit=True),
        Field("hidden_act", "hidden_activation", "gelu", ACTIVATION_NAMES),
        Field("vocab_size", "vocab_size", 50368),
        Field("max_sequence_length", "max_position_embeddings", 8192),
        Field("layernorm_epsilon", "norm_eps", 1e-5),
        Field("local_attention", "local_attention", 128),
        Field("embedding_dropout_prob", "embedding_dropout", 0.0, explicit=True),
        Field("attention_dropout", "attention_dropout", 0.0),
        Field("activation_dropout", "mlp_dropout", 0.0),
        Field("init_method_std", "initializer_range", 0.02),
        Field("tie_word_embeddings", "tie_word_embeddings", True),
        Field("classifier_pooling", "classifier_pooling", "cls"),
        Field("head_activation", "classifier_activation", "gelu", ACTIVATION_NAMES),
        Field("head_bias", "classifier_bias", False),
        Field("decoder_bias", "decoder_bias", True),
        Derived(
            lambda options: {"classifier_dropout": options.get("classifier_dropout", 0.0)},
            lambda config: {"classifier_dropout": config.classifier_dropout or 0.0},
        ),
        Derived(
            lambda options: {"layernorm_type": _NORMS[bool(options.get("norm_bias"))]},
            lambda config: {"norm_bias": config.layernorm_type == _NORMS[True]},
        ),
        Derived(_read_layers, _write_layers, {"layer_types": "sliding_layers"}),
        bias_fields(
            attention_bias=("query_key_value", "dense"),
            mlp_bias=("dense_h_to_4h", "dense_h_to_4h_gate", "dense_4h_to_h"),
        ),
        sliding_rotary_fields(
            {"rope_theta": 160000.0},
            {"rope_theta": 10000.0},
            base_keys=("global_rope_theta", "local_rope_theta"),
            scales_both=True,
        ),
        *token_fields(50281, 50282, 50283),
        head_fields("ModernBert", HEADS, "num_labels", has_pooler=False),
    ],
    _names,
    fixed={"causal_mask": False},
)


class ModernBertModel(TextEncoder):
    """ModernBERT, with the same choice of task heads as `BertModel`."""

    config: ModernBertConfig
    config_class = ModernBertConfig
    architecture_defaults: ClassVar[Mapping[str, Any]] = {
        "is_causal": False,
        "hidden_act": "gelu",
        "layernorm_type": _NORMS[False],
    }
    hugging_face = _FORMAT

    def layer_spec(self, spec: LayerSpec) -> LayerSpec:
        """Give the local layers their own rotary settings. The first layer's input is normed already."""
        config = self.config
        if spec.layer_id in config.local_layers:
            spec = spec.replace(rotary_base=config.sliding_rotary_base, rotary_scaling=config.sliding_rotary_scaling)
        return spec.replace(norms={"input_layernorm": None}) if spec.layer_id == 0 else spec

    def _add_mixins(self, config: Any) -> None:
        norm = EmbeddingNormMixin(config.hidden_size, config.layernorm_epsilon, norm=config.layernorm_type)
        self.add_mixin("embedding-norm", norm)
        window = SlidingWindowMixin(config.local_attention // 2 + 1, config.local_layers, two_sided=True)
        self.add_mixin("window", window)
        self.add_mixin("bert-final", self._head(config))

    def _head(self, config: ModernBertConfig) -> BaseMixin:
        if config.task_head == "none":
            return HiddenStatesMixin()
        if config.task_head != "masked_lm":
            return _TransformingClassifierMixin(config)
        head = _MaskedLMMixin(config)
        if config.tie_word_embeddings:
            head.lm_head.weight = self.transformer.word_embeddings.weight
        return head
