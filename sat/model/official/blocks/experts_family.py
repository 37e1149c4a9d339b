"""What the families with stacked experts share: their settings, their layers' specs and their Hugging Face formats."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sat.checkpoint import Derived, Field, NameMap, Options, under
from sat.checkpoint.hf_experts import STACKS, with_experts
from sat.config import Config, setting
from sat.errors import ConfigError
from sat.model.layer_spec import LayerSpec
from sat.model.official.blocks.experts import Gated, MixtureOfExperts
from sat.model.official.blocks.hf_fields import LAYER

#: More layers than this in a file are absurd, and must not fill the memory before they are refused.
_MAX_LAYERS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig(Config):
    """The settings of a mixture of experts. List it before a `TransformerConfig` among a config's base classes."""

    num_experts: int = setting(8, "routed experts in each layer", low=1)
    num_experts_per_token: int = setting(2, "routed experts that each token passes through", low=1)
    expert_hidden_size: int | None = setting(None, "inner width of an expert (default: inner_hidden_size)", low=1)
    shared_expert_hidden_size: int = setting(0, "inner width of an expert for all tokens (0: none)", low=0)
    gate_shared_expert: bool = setting(False, "scale the shared expert by a learnt sigmoid gate")
    dense_layers: tuple[int, ...] = setting((), "the layers that have a plain MLP", flag=False)
    normalize_routing: bool = setting(True, "make the weights of a token's experts sum to 1")
    add_balancing_loss: bool = setting(True, "add the router's balancing loss to model.loss")
    balancing_loss_weight: float = setting(0.001, "the weight of that loss", low=0)

    def __post_init__(self) -> None:
        self.force_fields(is_gated_mlp=True)
        super().__post_init__()
        if any(layer < 0 for layer in self.dense_layers):
            raise ConfigError(f"dense_layers counts from 0, but is {self.dense_layers}.")

    def spelt_out(self) -> dict[str, Any]:
        config: Any = self
        return super().spelt_out() | {  # type: ignore[misc]
            "expert_hidden_size": self.expert_hidden_size or config.mlp_size,
            "dense_layers": tuple(layer for layer in range(config.num_layers) if layer in self.dense_layers),
        }


@dataclass(frozen=True, kw_only=True)
class SigmoidExpertsConfig(ExpertsConfig):
    """The settings of experts under a `SigmoidRouterMixin`. Such models are trained without a balancing loss."""

    num_expert_groups: int = setting(1, "equal groups that the experts form", low=1)
    num_groups_per_token: int = setting(1, "groups that a token may choose experts from", low=1)
    routing_scale: float = setting(1.0, "multiplies the weights of a token's experts", low=0)
    add_balancing_loss: bool = setting(False, "add the router's balancing loss to model.loss")


def experts_spec(spec: LayerSpec, gated: Gated | None = None) -> LayerSpec:
    """Give a layer the experts that the model's `ExpertsConfig` describes, or a plain MLP if it is a dense layer."""
    config: Any = spec.config
    if spec.layer_id in config.dense_layers:
        return spec.replace(num_experts=1)
    shared = {"shared_width": config.shared_expert_hidden_size, "gate_shared": config.gate_shared_expert}
    return spec.replace(mlp=partial(MixtureOfExperts, width=config.expert_hidden_size, gated=gated, **shared))


def experts_names(
    names: NameMap,
    config: Any,
    *,
    shared: str = "shared_experts",
    router: str = "gate",
    block: str = "model.layers.{i}.mlp.",
    apart: bool = True,
    **layout: Any,
) -> NameMap:
    """Return `names` with the rules for a `MixtureOfExperts`, and for a router that is the mixin "router".

    `shared` and `router` are Hugging Face's names inside `block`. `apart` and `layout` go to `with_experts`.
    """
    projections = {ours: theirs for parts in STACKS.values() for theirs, ours in parts.items()}
    rules = {
        "mixins.router.gates.{i}": block + router,
        "mixins.router.corrections.{i}.bias": f"{block}{router}.e_score_correction_bias",
        LAYER + "mlp.shared_expert_gate": block + "shared_expert_gate",
        **under(LAYER + "mlp.shared_expert.", f"{block}{shared}.", projections),
    }
    names = replace(names, rules={**names.rules, **rules})
    return with_experts(names, LAYER + "mlp.experts.", block + "experts.", config.num_experts, apart=apart, **layout)


def balancing_fields() -> list[Field]:
    """Return the fields for the balancing loss, which transformers adds only with `output_router_logits`."""
    return [
        Field("add_balancing_loss", "output_router_logits", False),
        Field("balancing_loss_weight", "router_aux_loss_coef", 0.001),
    ]


def experts_fields(*, experts: int, per_token: int, width: int, normalize: bool, layers: int) -> list[Field | Derived]:
    """Return the fields for experts in Qwen's spelling. The arguments are the family's defaults in transformers."""

    def read_dense_layers(options: Options) -> dict[str, Any]:
        step, listed = options.get("decoder_sparse_step", 1), set(options.get("mlp_only_layers") or ())
        count = min(options.get("num_hidden_layers", layers), _MAX_LAYERS)
        return {"dense_layers": [layer for layer in range(count) if layer in listed or (layer + 1) % step]}

    def write_dense_layers(config: ExpertsConfig) -> dict[str, Any]:
        return {"decoder_sparse_step": 1, "mlp_only_layers": list(config.spelt_out()["dense_layers"])}

    return [
        Field("num_experts", "num_experts", experts, alias="num_local_experts"),
        Field("num_experts_per_token", "num_experts_per_tok", per_token),
        Field("expert_hidden_size", "moe_intermediate_size", width, explicit=True),
        Field("normalize_routing", "norm_topk_prob", normalize),
        Derived(read_dense_layers, write_dense_layers, {"mlp_only_layers": "dense_layers"}),
        *balancing_fields(),
    ]


def sigmoid_experts_fields(
    *, experts: int, per_token: int, width: int, groups: int, groups_per_token: int, scale: float, dense: int
) -> list[Field | Derived]:
    """Return the fields for experts in DeepSeek's spelling. The arguments are the family's defaults in transformers."""

    def read(options: Options) -> dict[str, Any]:
        for key, value in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
            if options.get(key, value) != value:
                options.refuse(key)
        options.get("output_router_logits")  # it adds no loss in these families, and sat always reports the logits
        first = min(options.get("first_k_dense_replace", dense), options.get("num_hidden_layers", _MAX_LAYERS))
        shared = options.get("n_shared_experts", 1) or 0
        return {
            "dense_layers": list(range(min(first, _MAX_LAYERS))),
            "shared_expert_hidden_size": shared * options.get("moe_intermediate_size", width),
        }

    def write(config: ExpertsConfig) -> dict[str, Any]:
        spelt = config.spelt_out()
        return {
            "first_k_dense_replace": len(spelt["dense_layers"]),
            "n_shared_experts": config.shared_expert_hidden_size // spelt["expert_hidden_size"],
        }

    renames = {"first_k_dense_replace": "dense_layers", "n_shared_experts": "shared_expert_hidden_size"}
    return [
        Field("num_experts", "n_routed_experts", experts, alias="num_local_experts"),
        Field("num_experts_per_token", "num_experts_per_tok", per_token),
        Field("expert_hidden_size", "moe_intermediate_size", width, explicit=True),
        Field("normalize_routing", "norm_topk_prob", True),
        Field("num_expert_groups", "n_group", groups),
        Field("num_groups_per_token", "topk_group", groups_per_token),
        Field("routing_scale", "routed_scaling_factor", scale),
        Derived(read, write, renames),
    ]
