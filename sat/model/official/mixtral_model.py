"""Mixtral: Mistral with a mixture of experts in place of each layer's MLP.

By default each expert has linear layers of its own, as in SwissArmyTransformer. Checkpoints, adapters and optimizer
states are stored by those layers' names. With `stack_experts`, the experts are stacked as in the later families.
"""

from dataclasses import dataclass, replace
from typing import Any

from sat.checkpoint import Field, NameMap, under
from sat.config import setting
from sat.model.layer_spec import LayerSpec
from sat.model.official.blocks import MixtureOfExperts, RouterMixin
from sat.model.official.blocks.experts_family import balancing_fields, experts_names
from sat.model.official.blocks.hf_fields import LAYER, rotary_fields
from sat.model.official.llama_model import HF_LAYER, LLaMALikeConfig, LLaMAModel, llama_format, llama_names
from sat.model.official.mistral_model import MISTRAL_SIZES

__all__ = ["MixtralConfig", "MixtralModel"]


@dataclass(frozen=True, kw_only=True)
class MixtralConfig(LLaMALikeConfig):
    """Mixtral's settings: the number of experts, how many each token uses, and the router's balancing loss."""

    num_experts: int = setting(8, "MLPs in each layer", low=2)
    num_experts_per_token: int = setting(2, "MLPs that each token passes through", low=1)
    add_balancing_loss: bool = setting(True, "add the router's balancing loss to model.loss")
    balancing_loss_weight: float = setting(0.001, "the weight of that loss", low=0)
    stack_experts: bool = setting(False, "keep each projection of all experts in one matrix", saved="if set")

    def __post_init__(self) -> None:
        self.force_fields(is_gated_mlp=True)
        super().__post_init__()


def _names(config: MixtralConfig) -> NameMap:
    block = HF_LAYER + "block_sparse_moe."
    if config.stack_experts:
        names = replace(llama_names(config), live={"block_sparse_moe": "mlp"})
        return experts_names(names, config, block=block, matrices={"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)})
    projections = {"dense_h_to_4h_gate": "w1", "dense_4h_to_h": "w2", "dense_h_to_4h": "w3"}
    # Expert 0 has the names of a plain MLP, and expert e has those with `_e` appended.
    experts = {name: f"0.{hf_name}" for name, hf_name in projections.items()}
    experts |= {name + "_{e}": "{e}." + hf_name for name, hf_name in projections.items()}
    rules = {"mixins.router.gates.{i}": block + "gate", **under(LAYER + "mlp.", block + "experts.", experts)}
    # A state dict of transformers 5 holds a layer's experts in two tensors.
    stacks = {
        HF_LAYER + "mlp.experts.gate_up_proj": (block + "experts.{e}.w1.weight", block + "experts.{e}.w3.weight"),
        HF_LAYER + "mlp.experts.down_proj": (block + "experts.{e}.w2.weight",),
    }
    return replace(llama_names(config, rules), stacks=stacks, spellings={"mlp.gate": "block_sparse_moe.gate"})


_FORMAT = llama_format(
    "mixtral",
    "MixtralForCausalLM",
    [
        *MISTRAL_SIZES,
        rotary_fields(1e6),
        Field("layernorm_epsilon", "rms_norm_eps", 1e-5),
        Field("sliding_window", "sliding_window"),
        Field("num_experts", "num_local_experts", 8, alias="num_experts"),
        Field("num_experts_per_token", "num_experts_per_tok", 2),
        *balancing_fields(),
    ],
    fixed={"router_jitter_noise": 0},
    names=_names,
)


class MixtralModel(LLaMAModel):
    """The Mixtral language model. The experts are in each layer's `mlp`, and the routers in the mixin "router"."""

    config: MixtralConfig
    config_class = MixtralConfig
    hugging_face = replace(_FORMAT, free=(*_FORMAT.free, "stack_experts"))

    def layer_spec(self, spec: LayerSpec) -> LayerSpec:
        config: Any = spec.config
        return spec.replace(mlp=MixtureOfExperts) if config.stack_experts else spec

    def _add_mixins(self, config: Any) -> None:
        super()._add_mixins(config)
        sizes = (config.num_layers, config.hidden_size, config.num_experts, config.num_experts_per_token)
        loss_weight = config.balancing_loss_weight if config.add_balancing_loss else 0.0
        self.add_mixin("router", RouterMixin(*sizes, loss_weight))
