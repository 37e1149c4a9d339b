"""SwissArmyTransformer's ChatGLM4: ChatGLM2 whose rotation pairs the first quarter of a head with the second."""

from dataclasses import dataclass

from sat.config import setting
from sat.model.official.blocks.chatglm import ChatGLM2Config, LaterChatGLM

__all__ = ["ChatGLM4Config", "ChatGLM4Model"]


@dataclass(frozen=True, kw_only=True)
class ChatGLM4Config(ChatGLM2Config):
    """ChatGLM4's settings: ChatGLM2's, without interleaving."""

    rotary_interleaved: bool = setting(False, "pair neighbours, not the two halves", flag=False)


class ChatGLM4Model(LaterChatGLM):
    """GLM-4 as SwissArmyTransformer stores it. `GLM4Model` reads its Hugging Face checkpoints."""

    config_class = ChatGLM4Config
