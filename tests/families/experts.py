"""The cases of the families with stacked experts."""

from families.case import LLAMA, TRAINED, WINDOW, Case, rope

EXPERTS = {"head_dim": 8, "moe_intermediate_size": 12, "num_experts_per_tok": 3}
QWEN = LLAMA | EXPERTS | {"num_experts": 6, "norm_topk_prob": True}
YARN = rope("yarn", factor=4.0, **TRAINED)

FAMILIES = {
    "qwen3-moe": Case(
        "Qwen3MoeForCausalLM",
        "decoder",
        QWEN | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
        lora_all=("attention",),
        lora_some=("query_key_value:qv",),
    ),
}
VARIANTS = {
    "qwen3-moe-unnormalised": Case(
        "Qwen3MoeForCausalLM",
        "decoder",
        QWEN
        | YARN
        | {"norm_topk_prob": False, "decoder_sparse_step": 2, "attention_bias": True, "tie_word_embeddings": True}
        | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
}
