"""The text model of Gemma 4: Gemma 3 with larger heads in the layers that see the whole text, and norms without the 1.

The small models share keys and values among their last layers, and have an embedding for each layer. The large ones
use their keys as values where they see the whole text, and one runs a mixture of experts beside each MLP.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sat.checkpoint import Concat, Derived, Field, Multimodal, NameMap, Options, under
from sat.checkpoint.hf_experts import with_experts
from sat.config import setting
from sat.errors import ConfigError
from sat.hooks import HOOK_POINTS
from sat.model.layer_spec import LayerBuilder, LayerSpec
from sat.model.layers import MLP, BaseTransformerLayer, SelfAttention
from sat.model.official.blocks import (
    LayerEmbeddingsMixin,
    MixtureOfExperts,
    RouterMixin,
    SharedKeysMixin,
    UnscaledAttentionMixin,
    layer_embedding,
)
from sat.model.official.blocks.family import SlidingRotaryConfig
from sat.model.official.blocks.hf_fields import LAYER, sliding_rotary_fields, window_fields
from sat.model.official.gemma_model import CAUSAL_FIELD, GemmaBase, GemmaConfig, gemma_fields, gemma_names
from sat.model.official.llama_model import HF_LAYER, llama_format
from sat.mpu.collectives import copy_to_model_parallel_region, scatter_to_model_parallel_region
from sat.ops import Fp32RMSNorm, RMSNorm, last_queries, shared_keys
from sat.ops.precision import at_least_fp32

__all__ = ["Gemma4Config", "Gemma4Model"]


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(GemmaConfig, SlidingRotaryConfig):
    """Gemma 4's settings. A global layer is one without the sliding window."""

    global_head_size: int | None = setting(None, "head size in the global layers (default: as in the others)", low=1)
    global_key_heads: int | None = setting(None, "key/value heads in those layers (default: as in the others)", low=1)
    global_keys_are_values: bool = setting(False, "make their values from the projection of their keys")
    num_key_sharing_layers: int = setting(0, "last layers, which use the keys and values of earlier ones", low=0)
    double_wide_mlp: bool = setting(False, "give those layers an MLP of twice the width")
    layer_embedding_size: int = setting(0, "width of a token's embedding for each layer (0: none)", low=0)
    num_experts_per_token: int = setting(2, "routed experts that each token passes through", low=1)
    expert_hidden_size: int | None = setting(None, "inner width of an expert (default: inner_hidden_size)", low=1)

    def __post_init__(self) -> None:
        self.force_fields(is_rotary_emb=True, is_gated_mlp=True)
        super().__post_init__()
        if self.num_key_sharing_layers >= self.num_layers:
            raise ConfigError(
                f"num_key_sharing_layers is {self.num_key_sharing_layers}, which leaves none of the "
                f"{self.num_layers} layers to make keys."
            )

    @property
    def key_sources(self) -> list[int | None]:
        """For each layer that shares keys, the last earlier one of its kind that has its own. None for the others."""
        windowed, first = self.windowed, self.num_layers - self.num_key_sharing_layers
        last_of_kind = {kind: layer_id for layer_id, kind in enumerate(windowed[:first])}
        if not set(windowed) <= set(last_of_kind):
            raise ConfigError(
                f"With num_key_sharing_layers {self.num_key_sharing_layers}, the first {first} layers must include "
                "one with the sliding window and one without."
            )
        return [None if layer_id < first else last_of_kind[kind] for layer_id, kind in enumerate(windowed)]

    def projections_of(self, layer_id: int) -> str:
        """Return the parts of this layer's `query_key_value`: "qkv", "qk" or "q"."""
        if layer_id >= self.num_layers - self.num_key_sharing_layers:
            return "q"
        return "qk" if self.global_keys_are_values and not self.windowed[layer_id] else "qkv"

    def spelt_out(self) -> dict[str, Any]:
        has_experts = self.num_experts > 1
        return super().spelt_out() | {
            "global_head_size": self.global_head_size or self.head_size,
            "global_key_heads": self.global_key_heads or self.key_heads,
            "num_experts_per_token": self.num_experts_per_token if has_experts else None,
            "expert_hidden_size": (self.expert_hidden_size or self.mlp_size) if has_experts else None,
        }


def _without_weight(x: Tensor, eps: float) -> Tensor:
    """Apply an RMS norm that has no weight."""
    return F.rms_norm(at_least_fp32(x), x.shape[-1:], eps=eps).to(x.dtype)


class Gemma4Attention(SelfAttention):
    """Self attention with a norm on the queries, the keys and the values.

    Without a projection for values, they come from that for the keys. Without one for keys, both come from the layer
    `source`, by way of `SharedKeysMixin`.
    """

    cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(self, build: LayerBuilder, parts: str, source: int | None) -> None:
        super().__init__(build, parts)
        self.parts, self.source, self.eps = parts, source, build.config.layernorm_epsilon
        self.query_norm = build.place(Fp32RMSNorm(build.config.head_size, self.eps))
        if source is None:
            self.key_norm = build.place(Fp32RMSNorm(build.config.head_size, self.eps))

    @property
    def stride(self) -> list[int]:
        """How the fused projection splits into its parts, in this rank's heads."""
        heads = self.num_attention_heads_per_partition
        key_heads = self.num_multi_query_heads_per_partition or heads
        return [heads, key_heads, key_heads][: len(self.parts)]

    def compute(self, hidden_states: Tensor, mask: Tensor, **kw_args: Any) -> Tensor:
        fused = self.query_key_value(hidden_states).unflatten(-1, (-1, self.hidden_size_per_attention_head))
        query, *others = (part.transpose(1, 2) for part in fused.split_with_sizes(self.stride, 2))
        query, rotary, positions = self._normed(query, self.query_norm), self._rotary(), kw_args["position_ids"]
        if self.source is None:
            query, key = rotary(query, self._normed(others[0], self.key_norm), positions)
            value = _without_weight(others[-1], self.eps)
        else:
            query, _ = rotary(query, query[:, :0], positions)
            key, value = shared_keys(self.source, kw_args)
        return self._attend(query, key, value, mask, kw_args)

    def _normed(self, x: Tensor, norm: Any) -> Tensor:
        if self.parallel_group.size == 1:
            return norm(x)
        # Each rank has the whole gain but only some heads, so the gain's gradient needs summing.
        return norm.normalize(x, copy_to_model_parallel_region(norm.weight, self.parallel_group))


class Gemma4Experts(MixtureOfExperts):
    """Routed experts beside a dense MLP, which is the shared expert. Each side has a norm before it and after it.

    It gets the residual stream itself, since the router has a norm of its own too.
    """

    cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(self, build: LayerBuilder, width: int) -> None:
        super().__init__(build, width, shared_width=build.config.mlp_size)
        self.shared_input_norm, self.shared_output_norm = build.norm(), build.norm()
        self.routed_input_norm, self.routed_output_norm = build.norm(), build.norm()

    def forward(self, hidden_states: Tensor, **kw_args: Any) -> Tensor:
        weights, chosen = self.route(hidden_states, kw_args)
        normed = self.routed_input_norm(hidden_states)
        if self.hooks.get("mlp_forward") is None:
            routed = self.experts(normed, weights, chosen)
        else:
            routed = self.mix_one_by_one(normed, weights, chosen, kw_args)
        tokens = self.shared_input_norm(hidden_states).flatten(0, -2)
        shared = self.through_hooks(tokens, kw_args | {"expert_id": self.num_experts}).view_as(routed)
        output = self.shared_output_norm(shared) + self.routed_output_norm(routed)
        return self.dropout(output) if self.training else output


class _ExpertScales(nn.Module):
    """Looks up a learnt scale for each of the chosen experts."""

    def __init__(self, num_experts: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(num_experts))

    def forward(self, experts: Tensor) -> Tensor:
        return self.weight[experts]


class Gemma4RouterMixin(RouterMixin):
    """A softmax router that norms its input, and multiplies each expert's weight by a learnt scale."""

    is_backbone = cacheable = supports_packing = supports_sequence_parallelism = supports_parallelism = True

    def __init__(self, num_layers: int, hidden_size: int, num_experts: int, top_k: int, eps: float) -> None:
        super().__init__(num_layers, hidden_size, num_experts, top_k)
        self.norms = nn.ModuleList(RMSNorm(hidden_size, eps) for _ in range(num_layers))
        self.scales = nn.ModuleList(_ExpertScales(num_experts) for _ in range(num_layers))

    def logits(self, tokens: Tensor, layer_id: int) -> Tensor:
        return super().logits(self.norms[layer_id](tokens) * tokens.size(-1) ** -0.5, layer_id)

    def choose(self, logits: Tensor, layer_id: int) -> tuple[Tensor, Tensor]:
        weights, experts = super().choose(logits, layer_id)
        return weights * self.scales[layer_id](experts), experts


class Gemma4Layer(BaseTransformerLayer):
    """A layer with a third branch, which gates the token's embedding for this layer, and a scale on its output."""

    cacheable = supports_packing = supports_sequence_parallelism = True
    layer_scalar: Tensor

    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(build)
        config: Any = build.config
        self.register_buffer("layer_scalar", torch.ones(1, dtype=build.dtype, device=build.device))
        self.has_embedding, size = config.layer_embedding_size > 0, config.layer_embedding_size
        if self.has_embedding:
            self.embedding_gate = build.column(self, "embedding_gate", config.hidden_size, size, bias=False)
            self.embedding_projection = build.row(self, "embedding_projection", size, bias=False)
            self.embedding_norm, self.activation_func = build.norm(), build.activation
        self.may_skip_positions = config.projections_of(self.layer_id) == "q"

    def forward(self, hidden_states: Tensor, mask: Tensor, **kw_args: Any) -> Tensor:
        """Run the layer. If it makes no keys, nothing reads its output at a prompt's earlier positions: skip them."""
        count = kw_args.get("needed_positions")
        if count is None or not (self.may_skip_positions and _is_plain(self.transformer)):
            return self._with_embedding(hidden_states, mask, kw_args)
        kw_args["position_ids"] = kw_args["position_ids"][:, -count:]
        last = self._with_embedding(hidden_states[:, -count:], last_queries(mask, count), kw_args)
        return torch.cat([hidden_states[:, :-count], last], 1)

    def _with_embedding(self, hidden_states: Tensor, mask: Tensor, kw_args: dict[str, Any]) -> Tensor:
        x = super().forward(hidden_states, mask, **kw_args)
        if self.has_embedding:
            embedding = layer_embedding(kw_args)[:, -x.size(1) :]
            embedding = scatter_to_model_parallel_region(embedding, self.parallel_group)
            gated = self.activation_func(self.embedding_gate(x)) * embedding
            x = x + self.embedding_norm(self.embedding_projection(gated))
        return x * self.layer_scalar


def _is_plain(transformer: Any) -> bool:
    """Return whether no subclass has changed the layers or hooked them, perhaps to mix positions in another way."""
    owners = {link.owner for link in transformer.frame.binding.plan.links if HOOK_POINTS[link.point].per_layer}
    parts = {type(part) for layer in transformer.layers for part in (layer, layer.attention, layer.mlp)}
    return owners <= {"window", "score-scale", "shared-keys"} and parts == {Gemma4Layer, Gemma4Attention, MLP}


# Hugging Face's files

_WINDOW_FIELD = window_fields(512, 30, lambda options, i: i % 6 != 5)
#: What `per_layer_config` may set, and only for all the global layers alike.
_GLOBAL_OPTIONS = {"head_dim", "num_key_value_heads"}


def _read_layers(options: Options) -> dict[str, Any]:
    """Read which layers have the window, and the heads of the others. The last layer is always global."""
    settings, count = _WINDOW_FIELD.read(options), options.get("num_hidden_layers", 30)
    sliding = settings["sliding_layers"] = [i for i in settings["sliding_layers"] if i != count - 1]
    size, heads = options.get("global_head_dim", 512), options.get("num_global_key_value_heads")
    if not options.get("attention_k_eq_v"):
        heads = None
    if options.get("per_layer_config") is not None:  # the newer spelling, which could give every layer its own settings
        given = {int(i): own for i, own in options.get("per_layer_config").items() if own}
        last = given.get(count - 1, {})
        size, heads = last.get("head_dim"), last.get("num_key_value_heads")
        is_uniform = all(own == last for own in given.values()) and given.keys().isdisjoint(sliding)
        if not is_uniform or len(given) not in (0, count - len(sliding)) or set(last) - _GLOBAL_OPTIONS:
            options.refuse("per_layer_config")
    return settings | {"global_head_size": size, "global_key_heads": heads}


def _write_layers(config: Gemma4Config) -> dict[str, Any]:
    size, heads = config.global_head_size or config.head_size, config.global_key_heads or config.key_heads
    options = _WINDOW_FIELD.write(config) | {"global_head_dim": size, "num_global_key_value_heads": heads}
    if heads != config.key_heads and not config.global_keys_are_values:  # only the newer spelling can say this
        own = {"head_dim": size, "num_key_value_heads": heads}
        options["per_layer_config"] = {str(i): own for i, windowed in enumerate(config.windowed) if not windowed}
    return options


def _read_embeddings(options: Options) -> dict[str, Any]:
    size = options.get("hidden_size_per_layer_input", 256) or 0
    if options.get("vocab_size_per_layer_input", 262144) != options.get("vocab_size", 262144) and size:
        options.refuse("vocab_size_per_layer_input")
    return {"layer_embedding_size": size}


def _write_embeddings(config: Gemma4Config) -> dict[str, Any]:
    return {"hidden_size_per_layer_input": config.layer_embedding_size, "vocab_size_per_layer_input": config.vocab_size}


_EXPERT_OPTIONS = {
    "num_experts": "num_experts",
    "num_experts_per_token": "top_k_experts",
    "expert_hidden_size": "moe_intermediate_size",
}


def _read_experts(options: Options) -> dict[str, Any]:
    settings = {name: options.get(key) for name, key in _EXPERT_OPTIONS.items()}
    if not options.get("enable_moe_block"):
        return {}
    if settings["num_experts"] == 1:
        options.refuse("num_experts")
    return settings


def _write_experts(config: Gemma4Config) -> dict[str, Any]:
    if config.num_experts == 1:
        return {"enable_moe_block": False}
    values = vars(config) | config.spelt_out()
    return {"enable_moe_block": True} | {key: values[name] for name, key in _EXPERT_OPTIONS.items()}


_LAYER_NAMES = {
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "embedding_gate": "per_layer_input_gate",
    "embedding_projection": "per_layer_projection",
    "embedding_norm": "post_per_layer_input_norm",
    "layer_scalar": "layer_scalar",
}
_EMBEDDING_NAMES = {
    "table": "embed_tokens_per_layer",
    "projection": "per_layer_model_projection",
    "norm": "per_layer_projection_norm",
}
_EXPERTS_NAMES = {
    "shared_expert.dense_h_to_4h": "mlp.up_proj",
    "shared_expert.dense_h_to_4h_gate": "mlp.gate_proj",
    "shared_expert.dense_4h_to_h": "mlp.down_proj",
    "shared_input_norm": "pre_feedforward_layernorm",
    "shared_output_norm": "post_feedforward_layernorm_1",
    "routed_input_norm": "pre_feedforward_layernorm_2",
    "routed_output_norm": "post_feedforward_layernorm_2",
}
_ROUTER_NAMES = {"gates.{i}": "proj", "norms.{i}.weight": "scale", "scales.{i}.weight": "per_expert_scale"}


def _names(config: Gemma4Config) -> NameMap:
    rules = under(LAYER, HF_LAYER, _LAYER_NAMES) | under("mixins.layer-embeddings.", "model.", _EMBEDDING_NAMES)
    unused = []
    for i, windowed in enumerate(config.windowed):
        parts, prefix = config.projections_of(i), f"model.layers.{i}.self_attn."
        key_heads = config.key_heads if windowed else config.global_key_heads or config.key_heads
        ratios = [config.num_attention_heads, key_heads, key_heads][: len(parts)]
        projections = Concat(*(f"{prefix}{part}_proj" for part in parts), ratios=ratios)
        rules[f"transformer.layers.{i}.attention.query_key_value"] = projections
        if parts == "q":  # the published files hold these, although the layer has no use for them
            unused += [prefix + name for name in ("k_proj", "v_proj", "k_norm")]
    if config.num_experts > 1:
        rules |= under(LAYER + "mlp.", HF_LAYER, _EXPERTS_NAMES)
        rules |= under("mixins.router.", HF_LAYER + "router.", _ROUTER_NAMES)
    names = gemma_names(config, rules)
    names = replace(names, ignored=[*names.ignored, *unused])
    if config.num_experts == 1:
        return names
    return with_experts(names, LAYER + "mlp.experts.", HF_LAYER + "experts.", config.num_experts, apart=False)


_FIELDS: list[Field | Derived] = [
    *gemma_fields(30, 262144, 131072),
    CAUSAL_FIELD,
    Field("logit_cap", "final_logit_softcapping"),
    Field("global_keys_are_values", "attention_k_eq_v", False),
    Field("num_key_sharing_layers", "num_kv_shared_layers", 0),
    Field("double_wide_mlp", "use_double_wide_mlp", False),
    sliding_rotary_fields(
        {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        {"rope_theta": 1e4},
        base_keys=None,
    ),
    Derived(_read_layers, _write_layers, {"global_head_dim": "global_head_size", "layer_types": "sliding_layers"}),
    Derived(_read_embeddings, _write_embeddings, {"hidden_size_per_layer_input": "layer_embedding_size"}),
    Derived(_read_experts, _write_experts, {key: name for name, key in _EXPERT_OPTIONS.items() if key != name}),
]


class Gemma4Model(GemmaBase):
    """The text model of Gemma 4, dense or with experts."""

    config_class = Gemma4Config
    architecture_defaults: ClassVar[Mapping[str, Any]] = {
        **GemmaBase.architecture_defaults,
        "layernorm_type": "fp32_rms",
    }
    hugging_face = replace(
        llama_format("gemma4_text", "Gemma4ForCausalLM", _FIELDS, names=_names),
        inside=[Multimodal("gemma4", towers=("vision_tower", "audio_tower", "embed_vision", "embed_audio"))],
    )

    def layer_spec(self, spec: LayerSpec) -> LayerSpec:
        config: Any = spec.config
        source, changes = config.key_sources[spec.layer_id], config.rotary_of(spec.layer_id)
        if not config.windowed[spec.layer_id]:
            changes["hidden_size_per_attention_head"] = config.global_head_size or config.head_size
            changes["num_multi_query_heads"] = config.global_key_heads or config.num_multi_query_heads
        if source is not None and config.double_wide_mlp:
            changes["inner_hidden_size"] = 2 * config.mlp_size
        if config.num_experts > 1:
            changes["mlp"] = partial(Gemma4Experts, width=config.expert_hidden_size or config.mlp_size)
            changes["norms"] = {"post_attention_layernorm": None}
        mixer = partial(Gemma4Attention, parts=config.projections_of(spec.layer_id), source=source)
        return spec.replace(layer=Gemma4Layer, mixer=mixer, **changes)

    def _add_mixins(self, config: Any) -> None:
        super()._add_mixins(config)
        self.add_mixin("score-scale", UnscaledAttentionMixin())
        if config.num_key_sharing_layers:
            self.add_mixin("shared-keys", SharedKeysMixin(config.key_sources))
        if config.layer_embedding_size:
            sizes = (config.vocab_size, config.hidden_size, config.num_layers, config.layer_embedding_size)
            options = {"eps": config.layernorm_epsilon, "init_std": config.init_method_std}
            self.add_mixin("layer-embeddings", LayerEmbeddingsMixin(*sizes, skip_init=config.skip_init, **options))
        if config.num_experts > 1:
            sizes = (config.num_layers, config.hidden_size, config.num_experts, config.num_experts_per_token)
            self.add_mixin("router", Gemma4RouterMixin(*sizes, config.layernorm_epsilon))
