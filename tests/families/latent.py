"""The cases of DeepSeek-V3, which has latent attention."""

import torch

from families.case import LLAMA, Case

HEADS = {"num_key_value_heads": 4, "kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 10}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 12}
DEEPSEEK = LLAMA | HEADS | EXPERTS | {"first_k_dense_replace": 1, "q_lora_rank": 20}
#: As the published files spell it.
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "beta_fast": 32.0, "beta_slow": 1.0}


def fill_corrections(model):
    generator = torch.Generator().manual_seed(2)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(0.3 * torch.randn(buffer.shape, generator=generator))


def deepseek(settings, **facts):
    return Case("DeepseekV3ForCausalLM", "decoder", DEEPSEEK | settings, edit=fill_corrections, **facts)


FAMILIES = {
    "deepseek-v3": deepseek(
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        lora_all=("attention",),
        lora_some=("query_down", "key_value_up"),
    ),
}
VARIANTS = {
    "deepseek-v3-direct-queries": deepseek(
        {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "n_shared_experts": 2, "rms_norm_eps": 1e-2},
        on_two_ranks=True,
    ),
    "deepseek-v3-halves": deepseek(
        {"rope_interleave": False, "attention_bias": True, "v_head_dim": 16, "tie_word_embeddings": True}
        | {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.7}},
        on_two_ranks=True,
    ),
}
