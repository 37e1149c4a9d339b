"""The cases of the families with stacked experts."""

import torch

from families.case import LLAMA, TRAINED, WINDOW, Case, rope

EXPERTS = {"head_dim": 8, "moe_intermediate_size": 12, "num_experts_per_tok": 3}
QWEN = LLAMA | EXPERTS | {"num_experts": 6, "norm_topk_prob": True}
GLM = LLAMA | EXPERTS | {"n_routed_experts": 8, "attention_bias": True}
GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
# A limit that these small weights reach.
OSS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 20, "swiglu_limit": 0.7}
OSS |= {"sliding_window": WINDOW}
#: PEFT has no DoRA for experts, so the test of all targets leaves them to that of some.
LORA = {"lora_all": ("attention",), "lora_some": ("query_key_value:qv", "dense_h_to_4h", "dense_4h_to_h")}


def correct_the_scores(model):
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.3, generator=torch.Generator().manual_seed(len(name)))


FAMILIES = {
    "qwen3-moe": Case(
        "Qwen3MoeForCausalLM", "decoder", QWEN | {"num_hidden_layers": 3, "mlp_only_layers": [1]}, **LORA
    ),
    "glm4-moe": Case(
        "Glm4MoeForCausalLM",
        "decoder",
        GLM | GROUPS | {"use_qk_norm": True},
        edit=correct_the_scores,
        harmless=("num_mtp_layers", "num_nextn_predict_layers"),
        **LORA,
    ),
    "gpt-oss": Case(
        "GptOssForCausalLM",
        "decoder",
        rope("yarn", factor=4.0, truncate=False, **TRAINED) | OSS,
        peft_cannot_hold=("sinks",),
        **LORA,
    ),
}
VARIANTS = {
    "qwen3-moe-unnormalised": Case(
        "Qwen3MoeForCausalLM",
        "decoder",
        QWEN
        | rope("yarn", factor=4.0, **TRAINED)
        | {"norm_topk_prob": False, "decoder_sparse_step": 2, "attention_bias": True, "tie_word_embeddings": True}
        | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
    "glm4-moe-air": Case(
        "Glm4MoeForCausalLM",
        "decoder",
        GLM | {"n_shared_experts": 2, "first_k_dense_replace": 0, "norm_topk_prob": False},
        edit=correct_the_scores,
    ),
    "gpt-oss-plain": Case(
        "GptOssForCausalLM", "decoder", rope("default") | OSS | {"attention_bias": False, "swiglu_alpha": 1.1}
    ),
}
