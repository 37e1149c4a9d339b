"""The built-in architectures."""

from typing import TYPE_CHECKING

from sat._lazy import lazy_exports
from sat.model.registry import FAMILIES

if TYPE_CHECKING:
    from sat.model.mixins.cached import CachedAutoregressiveModel
    from sat.model.official.bert_model import BertModel
    from sat.model.official.bloom_model import BloomModel
    from sat.model.official.clip_model import CLIP
    from sat.model.official.deit_model import DeiTModel
    from sat.model.official.distilbert_model import DistilBertModel
    from sat.model.official.encoder_decoder_model import EncoderDecoderModel
    from sat.model.official.glm4_model import GLM4Model
    from sat.model.official.gpt2_model import GPT2Model
    from sat.model.official.gptneo_model import GPTNeoModel
    from sat.model.official.llama_model import LLaMAModel
    from sat.model.official.mae_model import MAE
    from sat.model.official.mistral_model import MistralModel
    from sat.model.official.mixtral_model import MixtralModel
    from sat.model.official.qwen_model import Qwen2Model, Qwen3Model
    from sat.model.official.roberta_model import RobertaModel
    from sat.model.official.t5_model import T5Model
    from sat.model.official.vit_model import ViTModel

__all__ = [
    "CLIP",
    "MAE",
    "BertModel",
    "BloomModel",
    "CachedAutoregressiveModel",
    "DeiTModel",
    "DistilBertModel",
    "EncoderDecoderModel",
    "GLM4Model",
    "GPT2Model",
    "GPTNeoModel",
    "LLaMAModel",
    "MistralModel",
    "MixtralModel",
    "Qwen2Model",
    "Qwen3Model",
    "RobertaModel",
    "T5Model",
    "ViTModel",
]

_HOMES: dict[str, list[str]] = {"sat.model.mixins.cached": ["CachedAutoregressiveModel"]}
for _name, (_module, _) in FAMILIES.items():
    _HOMES.setdefault(f"{__name__}.{_module}", []).append(_name)

__getattr__ = lazy_exports(__name__, _HOMES)
