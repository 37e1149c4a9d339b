"""What the built-in families share: a constructor, and the config tables that transformers repeats."""

from dataclasses import dataclass
from typing import Any

import torch

from sat.checkpoint import ACTIVATION_NAMES, Field
from sat.config import TransformerConfig, setting
from sat.errors import ConfigError
from sat.model.base_model import BaseModel
from sat.model.official.blocks import LMHeadMixin, SlidingWindowMixin
from sat.model.transformer import BaseTransformer

WORDS, LAYER = "transformer.word_embeddings.weight", "transformer.layers.{i}."


class FamilyModel(BaseModel):
    """A model whose constructor only adds mixins."""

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
        raise NotImplementedError

    def _add_lm_head(self, name: str, kind: type[LMHeadMixin] = LMHeadMixin) -> None:
        config: Any = self.config
        self.add_mixin(
            name, kind.for_model(config, self.transformer.word_embeddings if config.tie_word_embeddings else None)
        )

    def _add_window(self) -> None:
        config: Any = self.config
        if config.sliding_window is not None:
            self.add_mixin("window", SlidingWindowMixin(config.sliding_window, config.sliding_layers))


@dataclass(frozen=True, kw_only=True)
class TiedConfig(TransformerConfig):
    tie_word_embeddings: bool = setting(False, "use the word embedding matrix as the output matrix")


@dataclass(frozen=True, kw_only=True)
class WindowConfig(TiedConfig):
    sliding_window: int | None = setting(None, "keys that a query sees (default: all)", low=1)
    sliding_layers: tuple[int, ...] | None = setting(None, "the layers with that window (default: all)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(layer < 0 for layer in self.sliding_layers or ()):
            raise ConfigError(f"sliding_layers counts from 0, but is {self.sliding_layers}.")

    @property
    def windowed(self) -> list[bool]:
        """For each layer, whether it has the window."""
        chosen = range(self.num_layers) if self.sliding_layers is None else self.sliding_layers
        return [self.sliding_window is not None and layer in chosen for layer in range(self.num_layers)]

    def spelt_out(self) -> dict[str, Any]:
        window = self.sliding_window if any(self.windowed) else None
        return super().spelt_out() | {"sliding_window": window, "sliding_layers": self.windowed}


def size_fields(
    layers: int, width: int, heads: int, inner: int, act: str, ours: str = "", theirs: str = ""
) -> list[Field]:
    """The sizes, under the names that most families give them, with that family's defaults."""
    return [
        Field(ours + "num_layers", theirs + "num_hidden_layers", layers),
        Field(ours + "hidden_size", theirs + "hidden_size", width),
        Field(ours + "num_attention_heads", theirs + "num_attention_heads", heads),
        Field(ours + "inner_hidden_size", theirs + "intermediate_size", inner, explicit=True),
        Field(ours + "hidden_act", theirs + "hidden_act", act, ACTIVATION_NAMES),
    ]


def token_fields(bos: int | None, eos: Any, pad: int | None = None) -> list[Field]:
    return [
        Field(name, name, value)
        for name, value in {"bos_token_id": bos, "eos_token_id": eos, "pad_token_id": pad}.items()
    ]


def lm_ties(config: Any, head: str = "mixins.lm.lm_head.weight") -> dict[str, str]:
    return {head: WORDS} if config.tie_word_embeddings else {}
