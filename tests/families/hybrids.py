"""The cases of the families that have a convolution or a recurrence in most layers."""

from families.case import LLAMA, TRAINED, Case

LFM2 = LLAMA | {"num_hidden_layers": 3, "block_multiple_of": 8, "intermediate_size": 70}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 6, "linear_value_head_dim": 10}
#: With the usual epsilon, the norm after the delta rule would hide the scale of the queries, and magnify rounding.
QWEN = LLAMA | DELTA | {"head_dim": 16, "num_hidden_layers": 3, "rms_norm_eps": 0.01}
QWEN |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
MROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5}
MROPE |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
EXPERTS |= {"shared_expert_intermediate_size": 20, "num_hidden_layers": 2}
EXPERTS |= {"layer_types": ["linear_attention", "full_attention"]}
DECAYS = (".A_log", ".dt_bias")


def as_if_trained(model):
    """Bring the 1 + w gains near 1, and weaken half the heads' decay, so that their state counts to a text's end."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter[::2] -= 3
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            parameter -= 1
        elif name.endswith("mlp.gate.weight"):  # the last expert chosen, which rounding can change, then weighs little
            parameter *= 3


FAMILIES = {
    "lfm2": Case("Lfm2ForCausalLM", "decoder", LFM2 | {"layer_types": ["conv", "full_attention", "conv"]}),
    "qwen3.5": Case(
        "Qwen3_5ForCausalLM",
        "decoder",
        QWEN | {"rope_parameters": MROPE, "tie_word_embeddings": True},
        edit=as_if_trained,
        peft_cannot_hold=DECAYS,
    ),
    "qwen3.5-moe": Case(
        "Qwen3_5MoeForCausalLM",
        "decoder",
        QWEN | EXPERTS | {"rope_parameters": MROPE},
        edit=as_if_trained,
        peft_cannot_hold=DECAYS,
        lora_all=("attention",),
        lora_some=("query_key_value:qv", "in_proj_qkv"),
    ),
    "qwen3-next": Case(
        "Qwen3NextForCausalLM",
        "decoder",
        QWEN | EXPERTS,
        edit=as_if_trained,
        peft_cannot_hold=DECAYS,
        lora_all=("attention",),
        lora_some=("query_key_value:qv", "in_proj_qkvz"),
    ),
}
VARIANTS = {
    "lfm2-biases": Case(
        "Lfm2ForCausalLM",
        "decoder",
        LFM2
        | {"full_attn_idxs": [0], "conv_bias": True, "conv_L_cache": 4}
        | {"block_ffn_dim_multiplier": 1.5, "tie_word_embeddings": False},
        on_two_ranks=True,
    ),
    "qwen3-next-dense": Case(
        "Qwen3NextForCausalLM",
        "decoder",
        QWEN | EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": False, "linear_num_value_heads": 6},
        edit=as_if_trained,
    ),
    "qwen3.5-yarn": Case(
        "Qwen3_5ForCausalLM",
        "decoder",
        QWEN
        | {"layer_types": None, "full_attention_interval": 3, "attention_bias": True, "linear_num_key_heads": 4}
        | {"rope_parameters": MROPE | {"rope_type": "yarn", "factor": 4.0, **TRAINED}, "linear_conv_kernel_dim": 2},
        edit=as_if_trained,
    ),
}
