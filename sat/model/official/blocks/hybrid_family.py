"""The settings of a family that attends in only some layers, and has another token mixer in the rest."""

from dataclasses import dataclass
from typing import Any

from sat.config import Config, setting
from sat.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class HybridConfig(Config):
    """Says which layers attend. List it before a `TransformerConfig` among a config's base classes."""

    attention_layers: tuple[int, ...] | None = setting(None, "the layers that attend (default: every fourth)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(layer < 0 for layer in self.attention_layers or ()):
            raise ConfigError(f"attention_layers counts from 0, but is {self.attention_layers}.")

    def attends(self, layer_id: int) -> bool:
        """Return whether this layer has attention."""
        return layer_id % 4 == 3 if self.attention_layers is None else layer_id in self.attention_layers

    @property
    def head_sizes(self) -> list[int | None]:
        """Each layer's attention head size, or None for a layer without attention, as `QKNormMixin` takes them."""
        config: Any = self
        return [config.head_size if self.attends(layer) else None for layer in range(config.num_layers)]

    def spelt_out(self) -> dict[str, Any]:
        layers = tuple(layer for layer, size in enumerate(self.head_sizes) if size is not None)
        return super().spelt_out() | {"attention_layers": layers}  # type: ignore[misc]
