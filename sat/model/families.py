"""The table of built-in model families.

To add one, write its file in `official/` and add a row here. The exports of `sat.model` and `sat.model.official`, the
lookup by `model_type` and the lists in error messages all come from this table. It holds names and not classes, so a
family's file is imported only when that family is used.
"""

from typing import NamedTuple


class Family(NamedTuple):
    """One built-in model class, and where to find it."""

    class_name: str
    #: The name of its file in `sat/model/official/`, without `.py`.
    file: str
    #: The `model_type` in a Hugging Face `config.json`, or None if transformers has no such model.
    model_type: str | None
    #: The `model_type` of each multimodal checkpoint that has this family as its text model.
    inside: tuple[str, ...] = ()


FAMILIES = (
    Family("BartModel", "bart_model", "bart"),
    Family("BertModel", "bert_model", "bert"),
    Family("BloomModel", "bloom_model", "bloom"),
    Family("ChatGLM2Model", "chatglm2_model", None),
    Family("ChatGLM3Model", "chatglm3_model", None),
    Family("ChatGLM4Model", "chatglm4_model", None),
    Family("ChatGLMModel", "chatglm_model", None),
    Family("CLIP", "clip_model", "clip"),
    Family("DeepseekV3Model", "deepseek_model", "deepseek_v3"),
    Family("DeiTModel", "deit_model", "deit"),
    Family("Dinov2Model", "dinov2_model", "dinov2"),
    Family("DistilBertModel", "distilbert_model", "distilbert"),
    Family("EncoderDecoderModel", "encoder_decoder_model", None),
    Family("Gemma2Model", "gemma_model", "gemma2"),
    Family("Gemma3Model", "gemma_model", "gemma3_text", inside=("gemma3",)),
    Family("Gemma4Model", "gemma4_model", "gemma4_text", inside=("gemma4",)),
    Family("GLM4Model", "glm4_model", "glm"),
    Family("GLM4SandwichModel", "glm4_model", "glm4"),
    Family("GLM4MoEModel", "glm4_moe_model", "glm4_moe"),
    Family("GPT2Model", "gpt2_model", "gpt2"),
    Family("GPTNeoModel", "gptneo_model", "gpt_neo"),
    Family("GPTNeoXModel", "gpt_neox_model", "gpt_neox"),
    Family("GraniteModel", "granite_model", "granite"),
    Family("Idefics3Model", "idefics3_model", "idefics3"),
    Family("LFM2Model", "lfm2_model", "lfm2"),
    Family("GptOssModel", "gpt_oss_model", "gpt_oss"),
    Family("LLaMAModel", "llama_model", "llama"),
    Family("LlavaModel", "llava_model", "llava"),
    Family("MAE", "mae_model", "vit_mae"),
    Family("MistralModel", "mistral_model", "mistral"),
    Family("MixtralModel", "mixtral_model", "mixtral"),
    Family("ModernBertModel", "modernbert_model", "modernbert"),
    Family("OLMo2Model", "olmo_model", "olmo2"),
    Family("OLMo3Model", "olmo_model", "olmo3"),
    Family("Phi3Model", "phi3_model", "phi3"),
    Family("Qwen2Model", "qwen_model", "qwen2"),
    Family("Qwen3Model", "qwen_model", "qwen3"),
    Family("Qwen3MoEModel", "qwen_moe_model", "qwen3_moe"),
    Family("Qwen3NextModel", "qwen3_next_model", "qwen3_next"),
    Family("Qwen3_5Model", "qwen3_5_model", "qwen3_5_text", inside=("qwen3_5",)),
    Family("Qwen3_5MoEModel", "qwen3_next_model", "qwen3_5_moe_text", inside=("qwen3_5_moe",)),
    Family("RobertaModel", "roberta_model", "roberta"),
    Family("SigLIP", "siglip_model", "siglip"),
    Family("SmolLM3Model", "smollm3_model", "smollm3"),
    Family("SmolVLMModel", "idefics3_model", "smolvlm"),
    Family("T5Model", "t5_model", "t5"),
    Family("ViTModel", "vit_model", "vit"),
    Family("XLMRobertaModel", "xlm_roberta_model", "xlm-roberta"),
)

#: Maps the name of each family's class to the module that defines it.
FAMILY_MODULES = {family.class_name: f"sat.model.official.{family.file}" for family in FAMILIES}
