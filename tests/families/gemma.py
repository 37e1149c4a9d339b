"""The cases of Gemma 2, 3 and 4."""

from families.case import LLAMA, WINDOW, Case

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = LLAMA | {"head_dim": 12, "sliding_window": WINDOW}
GEMMA2 = GEMMA | {"query_pre_attn_scalar": 7, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}
ROPE = {
    FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    SLIDING: {"rope_type": "default", "rope_theta": 30.0},
}
GEMMA3 = GEMMA | {"query_pre_attn_scalar": 20, "layer_types": [SLIDING, FULL], "rope_parameters": ROPE}


def centre_norms(model):
    """These norms add 1 to their weights, which `randomize` has put around 1 already."""
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            parameter -= 1


FAMILIES = {
    "gemma2": Case("Gemma2ForCausalLM", "decoder", GEMMA2, edit=centre_norms),
    "gemma3": Case("Gemma3ForCausalLM", "decoder", GEMMA3, edit=centre_norms, harmless=("_sliding_window_pattern",)),
}
VARIANTS = {
    "gemma2-uncapped": Case(
        "Gemma2ForCausalLM",
        "decoder",
        GEMMA2
        | {"attn_logit_softcapping": None, "final_logit_softcapping": None}
        | {"attention_bias": True, "tie_word_embeddings": False},
        edit=centre_norms,
    ),
}
