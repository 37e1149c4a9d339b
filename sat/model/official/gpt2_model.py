"""GPT-2: the stock transformer, causal, with an output matrix that may be tied to the embedding."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from sat.checkpoint.hugging_face import ACTIVATION_NAMES, Field, HuggingFaceFormat
from sat.checkpoint.name_map import NameMap, Rename, Rule, Transpose
from sat.config import TransformerConfig, setting
from sat.hooks.marks import projects_with
from sat.model.base_model import BaseModel
from sat.model.mixin import BaseMixin
from sat.model.transformer import BaseTransformer
from sat.mpu.layers import VocabParallelHead, normal_init

__all__ = ["GPT2Config", "GPT2FinalMixin", "GPT2Model"]


@dataclass(frozen=True, kw_only=True)
class GPT2Config(TransformerConfig):
    tie_word_embeddings: bool = setting(False, "use the word embedding matrix as the output matrix")


class GPT2FinalMixin(BaseMixin):
    def __init__(self, vocab_size: int, hidden_size: int, *, init_std: float = 0.02, skip_init: bool = False) -> None:
        super().__init__()
        self.lm_head = VocabParallelHead(
            hidden_size,
            vocab_size,
            init_method=lambda w: normal_init(w, init_std),
            skip_init=skip_init,
            whole_in_pt=True,
        )

    @projects_with("lm_head")
    def final_forward(self, hidden_states: torch.Tensor, **kw_args: Any) -> torch.Tensor:
        if kw_args.get("parallel_output"):
            return self.lm_head(hidden_states, parallel_output=True)
        return self.lm_head(hidden_states)  # users swap in a plain nn.Linear


_OURS, _THEIRS = "transformer.layers.{i}", "transformer.h.{i}"
_HUGGING_FACE = HuggingFaceFormat(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    fields=[
        Field("num_layers", "n_layer", 12, alias="num_hidden_layers"),
        Field("hidden_size", "n_embd", 768, alias="hidden_size"),
        Field("num_attention_heads", "n_head", 12, alias="num_attention_heads"),
        Field("vocab_size", "vocab_size", 50257),
        Field("max_sequence_length", "n_positions", 1024, alias="max_position_embeddings"),
        Field("inner_hidden_size", "n_inner"),
        Field("hidden_act", "activation_function", "gelu_new", ACTIVATION_NAMES),
        Field("layernorm_epsilon", "layer_norm_epsilon", 1e-5),
        Field("hidden_dropout", "resid_pdrop", 0.1),
        Field("embedding_dropout_prob", "embd_pdrop", 0.1, fallback="hidden_dropout"),
        Field("attention_dropout", "attn_pdrop", 0.1),
        Field("init_method_std", "initializer_range", 0.02),
        Field("tie_word_embeddings", "tie_word_embeddings", True),
        Field("bos_token_id", "bos_token_id", 50256),
        Field("eos_token_id", "eos_token_id", 50256),
        Field("pad_token_id", "pad_token_id"),
    ],
    fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    names=NameMap(
        [
            Rule("transformer.word_embeddings.weight", Rename("transformer.wte.weight")),
            Rule("transformer.position_embeddings.weight", Rename("transformer.wpe.weight")),
            Rule(_OURS + ".input_layernorm.{p}", Rename(_THEIRS + ".ln_1.{p}")),
            Rule(_OURS + ".attention.query_key_value.{p}", Transpose(_THEIRS + ".attn.c_attn.{p}")),
            Rule(_OURS + ".attention.dense.{p}", Transpose(_THEIRS + ".attn.c_proj.{p}")),
            Rule(_OURS + ".post_attention_layernorm.{p}", Rename(_THEIRS + ".ln_2.{p}")),
            Rule(_OURS + ".mlp.dense_h_to_4h.{p}", Transpose(_THEIRS + ".mlp.c_fc.{p}")),
            Rule(_OURS + ".mlp.dense_4h_to_h.{p}", Transpose(_THEIRS + ".mlp.c_proj.{p}")),
            Rule("transformer.final_layernorm.{p}", Rename("transformer.ln_f.{p}")),
            Rule("mixins.gpt2-final.lm_head.weight", Rename("lm_head.weight")),
        ],
        prefix="transformer.",
        ignored=[_THEIRS + ".attn.bias", _THEIRS + ".attn.masked_bias"],
    ),
)


class GPT2Model(BaseModel):
    config: GPT2Config
    config_class = GPT2Config
    architecture_defaults: ClassVar[Mapping[str, Any]] = {"is_causal": True, "hidden_act": "gelu_tanh"}
    hugging_face = _HUGGING_FACE

    def __init__(
        self,
        args: Any,
        transformer: BaseTransformer | None = None,
        params_dtype: torch.dtype = torch.float,
        **kwargs: Any,
    ) -> None:
        super().__init__(args, transformer, params_dtype, **kwargs)
        config, tied = self.config, self.config.tie_word_embeddings
        head = GPT2FinalMixin(
            config.vocab_size, config.hidden_size, init_std=config.init_method_std, skip_init=config.skip_init or tied
        )
        if tied:
            head.lm_head.weight = self.transformer.word_embeddings.weight
        self.add_mixin("gpt2-final", head)
