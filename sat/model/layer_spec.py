"""What one layer is made of, and the builder that makes its parts."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from sat.config import TransformerConfig
from sat.errors import ConfigError, did_you_mean, listing
from sat.mpu.layers import ColumnParallelLinear, InitMethod, RowParallelLinear, normal_init
from sat.ops.activations import get_activation
from sat.ops.layernorm import NormFactory, get_norm

__all__ = ["LayerBuilder", "LayerSpec"]

#: The config's fields in which layers may differ.
PER_LAYER_SETTINGS = (
    *("num_attention_heads", "num_multi_query_heads", "hidden_size_per_attention_head"),
    *("is_rotary_emb", "rotary_base", "rotary_dim", "rotary_interleaved", "rotary_scaling"),
    *("inner_hidden_size", "hidden_act", "is_gated_mlp", "num_experts"),
    *("layernorm_order", "layernorm_type", "layernorm_epsilon", "use_bias", "use_qkv_bias", "biased_layers"),
    *("hidden_dropout", "attention_dropout", "activation_dropout", "drop_path"),
)
NORM_NAMES = (
    *("input_layernorm", "post_attention_layernorm", "post_cross_attention_layernorm"),
    *("third_layernorm", "fourth_layernorm"),
)


@dataclass(frozen=True)
class LayerSpec:
    """A model class's `layer_spec` gets one for each layer, and returns it, or what `replace` makes of it."""

    layer_id: int
    #: The model's config, with this layer's own values.
    config: TransformerConfig
    #: Makes a `TokenMixer` from a `LayerBuilder`. None stands for self attention.
    mixer: "Callable[[LayerBuilder], nn.Module] | None" = None
    #: Makes a `FeedForward` from a `LayerBuilder`. None stands for the stock MLP.
    mlp: "Callable[[LayerBuilder], nn.Module] | None" = None
    #: The norms that differ from `layernorm_type`, by their names in the layer. Each is a registered name, or None.
    norms: Mapping[str, str | None] = field(default_factory=dict)

    def replace(self, **changes: Any) -> Self:
        """With another `mixer`, `mlp` or `norms`, or other values of settings such as `num_experts`."""
        parts = {name: changes.pop(name) for name in ("mixer", "mlp", "norms") if name in changes}
        for names, known in ((changes, PER_LAYER_SETTINGS), (parts.get("norms", ()), NORM_NAMES)):
            for name in (name for name in names if name not in known):
                raise ConfigError(
                    f"Layer {self.layer_id} cannot have its own {name!r}.{did_you_mean(name, known)} "
                    f"It can have: {listing(known, len(known))}."
                )
        try:
            config = dataclasses.replace(self.config, **changes) if changes else self.config
        except ConfigError as error:
            raise ConfigError(f"In layer {self.layer_id}: {error}") from None
        return dataclasses.replace(self, config=config, **parts)


@dataclass(frozen=True)
class LayerBuilder:
    """Makes one layer's norms and linear layers, on the model's device, in its type and split over its ranks."""

    transformer: Any
    spec: LayerSpec
    dtype: torch.dtype
    device: Any
    #: The model constructor's `layernorm=`, `activation_func=` and `init_method=`.
    given_norm: NormFactory | None = None
    given_activation: Callable[[torch.Tensor], torch.Tensor] | None = None
    init_method: InitMethod | None = None

    @property
    def config(self) -> TransformerConfig:
        return self.spec.config

    @property
    def activation(self) -> Callable[[torch.Tensor], torch.Tensor]:
        is_models = self.config.hidden_act == self.transformer.config.hidden_act
        return (is_models and self.given_activation) or get_activation(self.config.hidden_act or "gelu_tanh")

    def norm(self, name: str = "", size: int | None = None) -> nn.Module:
        """A norm of the layer's kind, or of the kind that the spec gives for this `name`. `size` is the width."""
        kind = self.spec.norms.get(name, self.config.layernorm_type or "layer")
        if kind is None:
            return nn.Identity()
        is_models = name not in self.spec.norms and self.config.layernorm_type == self.transformer.config.layernorm_type
        factory = (is_models and self.given_norm) or get_norm(kind)
        return self.place(factory(size or self.config.hidden_size, eps=self.config.layernorm_epsilon))

    def place(self, module: nn.Module) -> nn.Module:
        return module.to(device=self.device, dtype=self.dtype)

    def column(self, owner: nn.Module, name: str, inputs: int, outputs: int, **options: Any) -> ColumnParallelLinear:
        """A linear layer of which each rank has a share of the outputs. It is to be `owner`'s attribute `name`."""
        options = self._options(owner, name, self.config.init_method_std) | options
        return ColumnParallelLinear(inputs, outputs, gather_output=False, **options)

    def row(self, owner: nn.Module, name: str, inputs: int, **options: Any) -> RowParallelLinear:
        """A linear layer from each rank's share of `inputs` back to the whole hidden states."""
        # These add to the residual stream, whose variance would otherwise grow with depth.
        std = self.config.init_method_std / (2 * self.config.num_layers) ** 0.5
        options = self._options(owner, name, std) | options
        return RowParallelLinear(inputs, self.config.hidden_size, input_is_parallel=True, **options)

    def _options(self, owner: nn.Module, name: str, std: float) -> dict[str, Any]:
        return {
            "bias": self.config.has_bias(name),
            "init_method": self.init_method or partial(normal_init, std=std),
            "params_dtype": self.dtype,
            "device": self.device,
            "skip_init": self.config.skip_init,
            "module": owner,
            "name": name,
        }
