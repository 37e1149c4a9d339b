"""The base class of most built-in families, and the settings that several of them have."""

from dataclasses import dataclass
from typing import Any

import torch

from sat.config import TransformerConfig, setting
from sat.errors import ConfigError
from sat.model.base_model import BaseModel
from sat.model.official.blocks import LMHeadMixin, SlidingWindowMixin
from sat.model.transformer import BaseTransformer


class FamilyModel(BaseModel):
    """A model whose architecture is the default transformer plus the mixins that `_add_mixins` adds."""

    def __init__(
        self,
        args: Any,
        transformer: BaseTransformer | None = None,
        params_dtype: torch.dtype = torch.float,
        **kwargs: Any,
    ) -> None:
        super().__init__(args, transformer, params_dtype, **kwargs)
        self._add_mixins(self.config)

    def _add_mixins(self, config: Any) -> None:
        """Add the family's mixins. The constructor calls this once the transformer is built."""
        raise NotImplementedError

    def _add_lm_head(self, name: str, head_class: type[LMHeadMixin] = LMHeadMixin, **options: Any) -> None:
        """Add the output matrix as the mixin `name`, tied to the word embeddings if the `TiedConfig` says so.

        `options` go to the head, such as a `scale` or a soft `cap` for its logits.
        """
        config: Any = self.config
        tied_to = self.transformer.word_embeddings if config.tie_word_embeddings else None
        self.add_mixin(name, head_class.for_model(config, tied_to, **options))

    def _add_window(self) -> None:
        """Add sliding-window attention if the `WindowConfig` asks for it."""
        config: Any = self.config
        if config.sliding_window is not None:
            self.add_mixin("window", SlidingWindowMixin(config.sliding_window, config.sliding_layers))


@dataclass(frozen=True, kw_only=True)
class TiedConfig(TransformerConfig):
    """The settings of a family whose output matrix can be tied to its word embeddings."""

    tie_word_embeddings: bool = setting(False, "use the word embedding matrix as the output matrix")


@dataclass(frozen=True, kw_only=True)
class WindowConfig(TiedConfig):
    """The settings of a family that can have sliding-window attention, in all layers or in some."""

    sliding_window: int | None = setting(None, "keys that a query sees (default: all)", low=1)
    sliding_layers: tuple[int, ...] | None = setting(None, "the layers with that window (default: all)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(layer < 0 for layer in self.sliding_layers or ()):
            raise ConfigError(f"sliding_layers counts from 0, but is {self.sliding_layers}.")

    @property
    def windowed(self) -> list[bool]:
        """One bool for each layer, which says whether that layer has the sliding window."""
        chosen = range(self.num_layers) if self.sliding_layers is None else self.sliding_layers
        return [self.sliding_window is not None and layer in chosen for layer in range(self.num_layers)]

    def spelt_out(self) -> dict[str, Any]:
        window = self.sliding_window if any(self.windowed) else None
        return super().spelt_out() | {"sliding_window": window, "sliding_layers": self.windowed}


@dataclass(frozen=True, kw_only=True)
class SlidingRotaryConfig(WindowConfig):
    """The settings of a family whose sliding-window layers have rotary settings of their own.

    `rotary_base` and `rotary_scaling` are then those of the other layers. The model's `layer_spec` must return
    `spec.replace(**config.rotary_of(spec.layer_id))`.
    """

    sliding_rotary_base: float = setting(10000.0, "rotary_base of the layers with the window", flag=False, low=1)
    sliding_rotary_scaling: dict[str, Any] | None = setting(None, "rotary_scaling of those layers", flag=False)

    def rotary_of(self, layer_id: int) -> dict[str, Any]:
        """Return the rotary settings that this layer has in place of the model's."""
        if not self.windowed[layer_id]:
            return {}
        return {"rotary_base": self.sliding_rotary_base, "rotary_scaling": self.sliding_rotary_scaling}
