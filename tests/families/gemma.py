"""The cases of Gemma 2, 3 and 4."""

from families.case import LLAMA, VOCABULARY, WINDOW, Case

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = LLAMA | {"head_dim": 12, "sliding_window": WINDOW}
GEMMA2 = GEMMA | {"query_pre_attn_scalar": 7, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}
ROPE = {
    FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    SLIDING: {"rope_type": "default", "rope_theta": 30.0},
}
GEMMA3 = GEMMA | {"query_pre_attn_scalar": 20, "layer_types": [SLIDING, FULL], "rope_parameters": ROPE}

GEMMA4_ROPE = ROPE | {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 900.0}}
GEMMA4 = GEMMA | {"head_dim": 8, "global_head_dim": 16, "rope_parameters": GEMMA4_ROPE, "final_logit_softcapping": 4.0}
#: As E2B and E4B are: the last layers share keys, and each layer has an embedding.
SMALL = GEMMA4 | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
SMALL |= {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": VOCABULARY}
#: As 31B is: the global layers have fewer key heads, and use their keys as values.
LARGE = GEMMA4 | {"layer_types": [SLIDING, FULL], "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
LARGE |= {"num_key_value_heads": 4, "num_global_key_value_heads": 2, "use_bidirectional_attention": "vision"}
#: As 26B-A4B is.
SPARSE = LARGE | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 16}


def scale_layers(model):
    """Fill the buffers, and put the router's scales around 1. The scores have no scale, so their norms stay small."""
    for number, layer in enumerate(model.model.layers):
        layer.layer_scalar.fill_(0.75 + number / 8)
        layer.self_attn.q_norm.weight /= 2
        if layer.enable_moe_block:
            layer.router.scale += 4
            layer.router.per_expert_scale += 1


def centre_norms(model):
    """These norms add 1 to their weights, which `randomize` has put around 1 already."""
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            parameter -= 1


FAMILIES = {
    "gemma2": Case("Gemma2ForCausalLM", "decoder", GEMMA2, edit=centre_norms),
    "gemma3": Case("Gemma3ForCausalLM", "decoder", GEMMA3, edit=centre_norms, harmless=("_sliding_window_pattern",)),
    "gemma4": Case("Gemma4ForCausalLM", "decoder", SMALL, edit=scale_layers),
    "gemma4-experts": Case(
        "Gemma4ForCausalLM",
        "decoder",
        SPARSE,
        edit=scale_layers,
        lora_all=("attention", "shared_expert"),
        lora_some=("query_key_value:qv", "shared_expert.dense_h_to_4h"),
    ),
}
VARIANTS = {
    "gemma4-large": Case("Gemma4ForCausalLM", "decoder", LARGE | {"attention_bias": True}, edit=scale_layers),
    "gemma2-uncapped": Case(
        "Gemma2ForCausalLM",
        "decoder",
        GEMMA2
        | {"attn_logit_softcapping": None, "final_logit_softcapping": None}
        | {"attention_bias": True, "tie_word_embeddings": False},
        edit=centre_norms,
    ),
}
