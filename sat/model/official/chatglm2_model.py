"""SwissArmyTransformer's ChatGLM2: a causal decoder with interleaved rotary positions on half of each head."""

from sat.model.official.blocks.chatglm import ChatGLM2Config, LaterChatGLM

__all__ = ["ChatGLM2Config", "ChatGLM2Model"]


class ChatGLM2Model(LaterChatGLM):
    """The ChatGLM2 language model, with the mixins "chatglm-final", "attn" and, unless `is_gated_mlp`, "mlp"."""

    config_class = ChatGLM2Config
