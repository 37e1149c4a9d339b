"""SwissArmyTransformer's ChatGLM3: ChatGLM2 with the MLP's two projections swapped, and a scale on the rotary base."""

from dataclasses import dataclass
from typing import Any

from sat.config import setting
from sat.errors import ConfigError
from sat.model.official.blocks.chatglm import ChatGLM2Config, LaterChatGLM

__all__ = ["ChatGLM3Config", "ChatGLM3Model"]


@dataclass(frozen=True, kw_only=True)
class ChatGLM3Config(ChatGLM2Config):
    """ChatGLM3's settings. The gates are always in the mixin "mlp", and those of `is_gated_mlp` go unused."""

    base_scale: float = setting(1.0, "multiplies the base of the rotary frequencies")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.base_scale <= 0:
            raise ConfigError(f"base_scale must be above 0, but it is {self.base_scale!r}.")

    @property
    def has_outer_gate(self) -> bool:
        return True

    @property
    def rotary_stretch(self) -> float:
        return self.base_scale


class ChatGLM3Model(LaterChatGLM):
    """The ChatGLM3 language model, with the mixins "chatglm-final", "attn" and "mlp"."""

    config_class = ChatGLM3Config
    activates_w2 = True

    def _add_mixins(self, config: Any) -> None:
        super()._add_mixins(config)
        if config.is_gated_mlp and not self.transformer.is_shared:
            # Data-parallel training would wait for the gradients of these unused weights.
            for name, module in self.transformer.named_modules():
                if name.endswith(".dense_h_to_4h_gate"):
                    module.requires_grad_(False)
