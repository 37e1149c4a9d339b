"""DINOv2: a ViT with LayerScale and, in its largest size, a SwiGLU MLP. It is mostly used for its features."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sat.checkpoint import ACTIVATION_NAMES, Derived, Field, HuggingFaceFormat, NameMap, Options, Split, under
from sat.checkpoint.lazy_tensor import LazyTensor, TensorSource
from sat.config import setting
from sat.errors import InputError
from sat.hooks import hook, non_conflict
from sat.model.mixin import BaseMixin
from sat.model.mixins.heads import apply_in_own_type, new_linear
from sat.model.official.blocks import HiddenStatesMixin, LayerScaleMixin
from sat.model.official.blocks.embeddings import sequence_of
from sat.model.official.blocks.hf_fields import LAYER
from sat.model.official.blocks.task_model import head_fields
from sat.model.official.vit_model import LIVE_NAMES, ViTConfig, ViTModel, backbone_rules, image_size_field

__all__ = ["Dinov2Config", "Dinov2Model"]

_HF_LAYER = "encoder.layer.{i}."
_GATE, _UP, _DOWN = "dense_h_to_4h_gate", "dense_h_to_4h", "dense_4h_to_h"


@dataclass(frozen=True, kw_only=True)
class Dinov2Config(ViTConfig):
    """ViT's settings, with DINOv2's defaults. `is_gated_mlp=True, hidden_act="silu"` is its SwiGLU MLP."""

    patch_size: int = setting(14, "side of a patch", low=1)
    layernorm_epsilon: float = setting(1e-6, "epsilon of every norm", low=0)
    num_classes: int = setting(1000, "classes of the classification head", low=1)
    initial_layer_scale: float = setting(1.0, "the value that new LayerScale weights start at", flag=False)
    use_mask_token: bool = setting(True, "keep an embedding for the patches that bool_masked_pos hides", flag=False)

    def has_bias(self, layer: str) -> bool:
        """Return whether the linear layers of this name have a bias. The MLP's gate follows its other input."""
        return super().has_bias(_UP if layer == _GATE else layer)

    def spelt_out(self) -> dict[str, Any]:
        return super().spelt_out() | {"use_pooler": None}


class _MaskTokenMixin(BaseMixin):
    """Puts a learnt token in place of the patches where the keyword `bool_masked_pos` [batch, patches] is set.

    Only pretraining hides patches, so the token is frozen. Otherwise it would be a weight that never gets a gradient.
    """

    is_backbone = supports_parallelism = True

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.zeros(1, hidden_size), requires_grad=False)

    @non_conflict
    def word_embedding_forward(self, input_ids: Tensor, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        embeddings, hidden = old_impl(input_ids, **kw_args), kw_args.get("bool_masked_pos")
        if hidden is None:
            return embeddings
        shape = sequence_of(self)
        wanted = (len(embeddings), embeddings.size(1) - shape.pre_len - shape.post_len)
        if not isinstance(hidden, Tensor) or hidden.shape != wanted:
            raise InputError(f"bool_masked_pos must be a tensor with an entry for each patch, {list(wanted)}.")
        hidden = F.pad(hidden.to(embeddings.device) != 0, (shape.pre_len, shape.post_len))
        return torch.where(hidden[..., None], self.token.to(embeddings.dtype), embeddings)


class _FeaturesMixin(HiddenStatesMixin):
    """Makes the model return its hidden states. The side head "pooled" is the class token's, the image's feature."""

    is_backbone = supports_parallelism = True

    @hook
    def head_forward(self, hidden_states: Tensor, **kw_args: Any) -> dict[str, Tensor]:
        return {"pooled": hidden_states[:, 0]}


class _ClassAndMeanMixin(BaseMixin):
    """A linear classifier on the class token, joined with the mean of the patches."""

    is_backbone = supports_parallelism = True

    def __init__(self, hidden_size: int, num_classes: int, init_std: float) -> None:
        super().__init__()
        self.classifier = new_linear(2 * hidden_size, num_classes, std=init_std)

    def final_forward(self, hidden_states: Tensor, **kw_args: Any) -> Tensor:
        features = torch.cat([hidden_states[:, 0], hidden_states[:, 1:].mean(1)], -1)
        return apply_in_own_type(self.classifier, features)


class _Names(NameMap):
    """A name map whose first rules are for PEFT's files alone.

    transformers splits the SwiGLU's fused input as it loads it, and PEFT adapts the halves. Its files keep it whole.
    """

    def to_hf(self, tensors: TensorSource) -> tuple[dict[str, LazyTensor], list[str]]:
        in_files = {name: rule for name, rule in self.rules.items() if not rule.names[0].endswith("_proj")}
        return NameMap.to_hf(dataclasses.replace(self, rules=in_files), tensors)


def _names(config: Dinov2Config) -> NameMap:
    mlp: dict[Any, Any] = {_UP: "fc1", _DOWN: "fc2"}
    if config.is_gated_mlp:
        mlp = {_GATE: "gate_proj", _UP: "up_proj", (_GATE, _UP): Split("weights_in"), _DOWN: "weights_out"}
    layer = {"input_layernorm": "norm1", "post_attention_layernorm": "norm2", **under("mlp.", "mlp.", mlp)}
    scales = {"attention_scales.{i}": "layer_scale1.lambda1", "mlp_scales.{i}": "layer_scale2.lambda1"}
    backbone = {
        **under("", "", backbone_rules("cls_token")),
        **under(LAYER, _HF_LAYER, layer),
        **under("mixins.layer-scale.", _HF_LAYER, scales),
        "mixins.mask-token.token": "embeddings.mask_token",
    }
    rules = under("", "dinov2.", backbone) | under("mixins.cls.", "", {"classifier": "classifier"})
    live = {name: live for name, live in LIVE_NAMES.items() if name.startswith("attention.")}
    return _Names(rules, "dinov2.", bare=config.task_head == "none", live=live | {"weights_out": "down_proj"})


def _read_mlp(options: Options) -> dict[str, Any]:
    width = int(options.get("hidden_size", 768) * options.get("mlp_ratio", 4))
    activation = Field("hidden_act", "hidden_act", "gelu", ACTIVATION_NAMES).read(options)
    if not options.get("use_swiglu_ffn"):
        return {"inner_hidden_size": width, "is_gated_mlp": False, **activation}
    # Three matrices in place of two, so two thirds of the width, rounded up to a multiple of 8.
    return {"inner_hidden_size": -(-(width * 2 // 3) // 8) * 8, "is_gated_mlp": True, "hidden_act": "silu"}


def _write_mlp(config: Dinov2Config) -> dict[str, Any]:
    ratio = config.mlp_size * (1.5 if config.is_gated_mlp else 1) / config.hidden_size
    activation = Field("hidden_act", "hidden_act", "gelu", ACTIVATION_NAMES).write(config)
    return {"mlp_ratio": max(1, round(ratio)), "use_swiglu_ffn": config.is_gated_mlp, **activation}


def _read_bias(options: Options) -> dict[str, Any]:
    return {"biased_layers": None if options.get("qkv_bias", True) else ("dense", _UP, _DOWN)}


class Dinov2Model(ViTModel):
    """DINOv2. It returns class logits, or with `task_head="none"` its hidden states and `out.heads["pooled"]`."""

    config_class = Dinov2Config
    hugging_face = HuggingFaceFormat(
        "dinov2",
        "Dinov2Model",
        [
            Field("num_layers", "num_hidden_layers", 12),
            Field("hidden_size", "hidden_size", 768),
            Field("num_attention_heads", "num_attention_heads", 12),
            Derived(_read_mlp, _write_mlp, {"mlp_ratio": "inner_hidden_size", "use_swiglu_ffn": "is_gated_mlp"}),
            image_size_field(),
            Field("patch_size", "patch_size", 14),
            Field("in_channels", "num_channels", 3),
            Field("layernorm_epsilon", "layer_norm_eps", 1e-6),
            Field("initial_layer_scale", "layerscale_value", 1.0),
            Field("use_mask_token", "use_mask_token", True),
            Field("hidden_dropout", "hidden_dropout_prob", 0.0),
            Field("attention_dropout", "attention_probs_dropout_prob", 0.0),
            Field("drop_path", "drop_path_rate", 0.0),
            Field("init_method_std", "initializer_range", 0.02),
            Derived(_read_bias, lambda config: {"qkv_bias": config.has_bias("query_key_value")}),
            head_fields(
                "Dinov2", {"ForImageClassification": "classification", "Model": "none"}, "num_classes", has_pooler=False
            ),
        ],
        _names,
    )

    def _add_mixins(self, config: Any) -> None:
        super()._add_mixins(config)
        self.add_mixin(
            "layer-scale", LayerScaleMixin(config.num_layers, config.hidden_size, config.initial_layer_scale)
        )
        if config.use_mask_token:
            self.add_mixin("mask-token", _MaskTokenMixin(config.hidden_size))

    def input_size(self) -> Any:
        """Return the size that the image processor crops to. The published models run at 224, with a table for 518."""
        crop = None if self.image_processor is None else self.image_processor.steps().crop
        return crop or super().input_size()

    def _head(self, config: Any) -> BaseMixin:
        if config.task_head == "none":
            return _FeaturesMixin()
        return _ClassAndMeanMixin(config.hidden_size, config.num_classes, config.init_method_std)
