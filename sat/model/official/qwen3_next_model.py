"""Qwen3-Next and Qwen3.5-MoE: the layers of Qwen3.5, with a mixture of experts and a gated shared expert."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sat.checkpoint import Derived, Field, Multimodal, NameMap
from sat.config import setting
from sat.model.layer_spec import LayerBuilder, LayerSpec
from sat.model.official.blocks import GatedDeltaNet, RouterMixin
from sat.model.official.blocks.experts_family import (
    ExpertsConfig,
    balancing_fields,
    experts_fields,
    experts_names,
    experts_spec,
)
from sat.model.official.blocks.hf_fields import key_heads_field, size_fields
from sat.model.official.qwen3_5_model import Qwen3_5Config, Qwen3_5Model, qwen3_5_format, qwen3_5_names

__all__ = ["Qwen3NextConfig", "Qwen3NextModel", "Qwen3_5MoEModel"]


@dataclass(frozen=True, kw_only=True)
class Qwen3NextConfig(ExpertsConfig, Qwen3_5Config):
    """The settings of Qwen3-Next and Qwen3.5-MoE: those of Qwen3.5, and those of the experts."""

    gate_shared_expert: bool = setting(True, "multiply the shared expert's output by a sigmoid gate")


_FIELDS: list[Field | Derived] = [
    key_heads_field(2),
    Field("shared_expert_hidden_size", "shared_expert_intermediate_size", 512),
]


def _moe_names(config: Qwen3NextConfig) -> NameMap:
    return experts_names(qwen3_5_names(config), config, shared="shared_expert", apart=True)


class Qwen3_5MoEModel(Qwen3_5Model):
    """The text model of Qwen3.5's mixtures of experts, such as 35B-A3B."""

    config_class = Qwen3NextConfig
    hugging_face = replace(
        qwen3_5_format(
            "qwen3_5_moe_text",
            "Qwen3_5MoeForCausalLM",
            [
                *size_fields(40, 2048, 16, 5632, "silu"),
                Field("num_experts", "num_experts", 256),
                Field("num_experts_per_token", "num_experts_per_tok", 8),
                Field("expert_hidden_size", "moe_intermediate_size", 512, explicit=True),
                *balancing_fields(),
                *_FIELDS,
            ],
            layers=40,
            names=_moe_names,
            fixed={"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
        ),
        inside=[Multimodal("qwen3_5_moe", towers=("visual",), causal_lm_has_towers=False)],
    )

    def layer_spec(self, spec: LayerSpec) -> LayerSpec:
        return experts_spec(super().layer_spec(spec))

    def _add_mixins(self, config: Any) -> None:
        super()._add_mixins(config)
        self.add_mixin("router", RouterMixin.for_model(config))


class FusedGatedDeltaNet(GatedDeltaNet):
    """A `GatedDeltaNet` with two input projections in place of four, whose rows are ordered by key head.

    That is how Qwen3-Next stores them, so a LoRA has the same matrices here as in PEFT.
    """

    cacheable = supports_packing = supports_sequence_parallelism = True

    def add_projections(self, build: LayerBuilder) -> None:
        width, group = build.config.hidden_size, self.heads // self.key_heads
        #: The sizes of Q, K, V and z for one key head.
        self.sizes = (self.key_size, self.key_size, group * self.value_size, group * self.value_size)
        unit = sum(self.sizes)
        self.in_proj_qkvz = build.column(self, "in_proj_qkvz", width, self.key_heads * unit, unit=unit, bias=False)
        self.in_proj_ba = build.column(self, "in_proj_ba", width, 2 * self.heads, unit=2 * group, bias=False)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        parts = self.in_proj_qkvz(x).unflatten(-1, (-1, sum(self.sizes))).split_with_sizes(self.sizes, -1)
        query, key, value, gate = (part.flatten(-2) for part in parts)
        b, a = self.in_proj_ba(x).unflatten(-1, (-1, 2, self.heads // self.key_heads)).unbind(-2)
        return torch.cat([query, key, value], -1), gate, b.flatten(-2), a.flatten(-2)


def _next_names(config: Qwen3NextConfig) -> NameMap:
    return experts_names(qwen3_5_names(config, ("qkvz", "ba")), config, shared="shared_expert", apart=True)


class Qwen3NextModel(Qwen3_5MoEModel):
    """The Qwen3-Next language model. It computes what Qwen3.5-MoE does, and stores its projections in another way."""

    delta_net_class = FusedGatedDeltaNet
    hugging_face = qwen3_5_format(
        "qwen3_next",
        "Qwen3NextForCausalLM",
        [
            *size_fields(48, 2048, 16, 5632, "silu"),
            Field("vocab_size", "vocab_size", 151936),
            *experts_fields(experts=512, per_token=10, width=512, normalize=True, layers=48),
            *_FIELDS,
        ],
        layers=48,
        names=_next_names,
    )
