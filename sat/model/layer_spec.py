"""Lets layers differ: `LayerSpec` describes one layer, and `LayerBuilder` creates the modules that it describes."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from sat.config import TransformerConfig
from sat.errors import ConfigError, did_you_mean, listing
from sat.mpu.layers import ColumnParallelLinear, InitMethod, RowParallelLinear, normal_init
from sat.ops.activations import get_activation
from sat.ops.experts import ExpertsLinear
from sat.ops.layernorm import NormFactory, get_norm

__all__ = ["LayerBuilder", "LayerSpec"]

#: The settings that a layer may have its own value of.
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
    """Describes one layer: its settings, its token mixer, its MLP and its norms.

    A model class's `layer_spec` method gets the default spec of each layer, and returns it or `spec.replace(...)`.
    """

    layer_id: int
    #: The model's config, with this layer's own values.
    config: TransformerConfig
    #: Makes a `TokenMixer` from a `LayerBuilder`. None stands for self attention.
    mixer: "Callable[[LayerBuilder], nn.Module] | None" = None
    #: Makes a `FeedForward` from a `LayerBuilder`. None stands for the default MLP.
    mlp: "Callable[[LayerBuilder], nn.Module] | None" = None
    #: The norms that differ from `layernorm_type`, by their names in the layer. Each is a registered name, or None.
    norms: Mapping[str, str | None] = field(default_factory=dict)
    #: A subclass of `BaseTransformerLayer` to build in its place, for a layer with further parts.
    layer: "Callable[[LayerBuilder], nn.Module] | None" = None

    def replace(self, **changes: Any) -> Self:
        """Return a copy with another `mixer`, `mlp`, `norms` or `layer`, or other settings such as `num_experts`."""
        parts = {name: changes.pop(name) for name in ("mixer", "mlp", "norms", "layer") if name in changes}
        self._check_names(changes, PER_LAYER_SETTINGS)
        self._check_names(parts.get("norms", ()), NORM_NAMES)
        try:
            config = dataclasses.replace(self.config, **changes) if changes else self.config
        except ConfigError as error:
            raise ConfigError(f"In layer {self.layer_id}: {error}") from None
        return dataclasses.replace(self, config=config, **parts)

    def _check_names(self, names: Iterable[str], known: tuple[str, ...]) -> None:
        for name in names:
            if name not in known:
                raise ConfigError(
                    f"Layer {self.layer_id} cannot have its own {name!r}.{did_you_mean(name, known)} "
                    f"It can have: {listing(known, len(known))}."
                )


@dataclass(frozen=True)
class LayerBuilder:
    """Creates one layer's norms and linear layers, with the model's device, dtype and tensor-parallel sharding.

    The constructor of a `TokenMixer` or a `FeedForward` gets one as `build`.
    """

    transformer: Any
    spec: LayerSpec
    dtype: torch.dtype
    device: torch.device | str | int | None
    #: The model constructor's `layernorm=`, `activation_func=` and `init_method=`.
    given_norm: NormFactory | None = None
    given_activation: Callable[[torch.Tensor], torch.Tensor] | None = None
    init_method: InitMethod | None = None

    @property
    def config(self) -> TransformerConfig:
        """The model's config, with this layer's own values."""
        return self.spec.config

    @property
    def activation(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """The MLP's activation. The constructor's `activation_func=` applies unless the layer names its own."""
        if self.given_activation is not None and self.config.hidden_act == self.transformer.config.hidden_act:
            return self.given_activation
        return get_activation(self.config.hidden_act or "gelu_tanh")

    def norm(self, name: str = "", size: int | None = None) -> nn.Module:
        """Create a norm over `size` features, by default the hidden size.

        It has the layer's `layernorm_type`, unless the spec's `norms` gives another for this `name`.
        """
        kind = self.spec.norms.get(name, self.config.layernorm_type or "layer")
        if kind is None:
            return nn.Identity()
        is_own_kind = name in self.spec.norms or self.config.layernorm_type != self.transformer.config.layernorm_type
        factory = get_norm(kind) if is_own_kind or self.given_norm is None else self.given_norm
        return self.place(factory(size or self.config.hidden_size, eps=self.config.layernorm_epsilon))

    def place(self, module: nn.Module) -> nn.Module:
        """Move a module to the model's device and dtype, and return it."""
        return module.to(device=self.device, dtype=self.dtype)

    def column(self, owner: nn.Module, name: str, inputs: int, outputs: int, **options: Any) -> ColumnParallelLinear:
        """Create a column-parallel linear layer, of whose outputs each rank computes a shard.

        `owner` and `name` say which module's attribute it will be. The name decides whether it has a bias.
        """
        options = self._options(owner, name, self.config.init_method_std) | options
        return ColumnParallelLinear(inputs, outputs, gather_output=False, **options)

    def row(self, owner: nn.Module, name: str, inputs: int, **options: Any) -> RowParallelLinear:
        """Create a row-parallel linear layer, from each rank's shard of `inputs` features back to the hidden size."""
        options = self._options(owner, name, self._residual_std) | options
        return RowParallelLinear(inputs, self.config.hidden_size, input_is_parallel=True, **options)

    def expert_columns(self, owner: nn.Module, name: str, count: int, inputs: int, outputs: int) -> ExpertsLinear:
        """Create what `column` does for each of `count` experts, as one layer."""
        return ExpertsLinear(count, inputs, outputs, **self._options(owner, name, self.config.init_method_std))

    def expert_rows(self, owner: nn.Module, name: str, count: int, inputs: int) -> ExpertsLinear:
        """Create what `row` does for each of `count` experts, as one layer."""
        options = self._options(owner, name, self._residual_std)
        return ExpertsLinear(count, inputs, self.config.hidden_size, shard_inputs=True, **options)

    @property
    def _residual_std(self) -> float:
        """The deviation of weights that add to the residual stream, whose variance would otherwise grow with depth."""
        return self.config.init_method_std / (2 * self.config.num_layers) ** 0.5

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
