"""The cases of GPT-NeoX, Phi-3, OLMo, SmolLM3, Granite and GLM-4 with four norms."""

from families.case import LLAMA, SIZES, TOKENS, WINDOW, Case

NEOX = SIZES | TOKENS | {"hidden_size": 64, "max_position_embeddings": 64}
#: Phi-4-mini's options. The shared inputs end within the trained length, and generation goes past it.
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.3], "long_factor": [1.5, 4.0, 9.0]}
PHI3 = LLAMA | {"rope_scaling": LONGROPE, "original_max_position_embeddings": 18, "partial_rotary_factor": 0.75}
PHI3 |= {"rope_theta": 50.0, "tie_word_embeddings": True, "sliding_window": 128}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "attention_factor": 1.2}
YARN |= {"beta_fast": 2.0, "beta_slow": 0.2}
OLMO3 = LLAMA | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
OLMO3_ROTARY = {
    "full_attention": YARN | {"rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
}
GRANITE = LLAMA | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6}
BIASES = {"attention_bias": True, "mlp_bias": True}

FAMILIES = {
    "gpt-neox": Case("GPTNeoXForCausalLM", "decoder", NEOX),
    "phi3": Case("Phi3ForCausalLM", "decoder", PHI3, harmless=("embd_pdrop",)),
    "olmo2": Case("Olmo2ForCausalLM", "decoder", LLAMA | {"rope_theta": 500.0}),
    "olmo3": Case("Olmo3ForCausalLM", "decoder", OLMO3 | {"rope_parameters": OLMO3_ROTARY}),
    "smollm3": Case("SmolLM3ForCausalLM", "decoder", LLAMA | {"no_rope_layers": [1, 0], "rope_theta": 500.0}),
    "granite": Case("GraniteForCausalLM", "decoder", GRANITE | {"logits_scaling": 0.7, "tie_word_embeddings": True}),
    "glm4": Case("Glm4ForCausalLM", "decoder", LLAMA | {"head_dim": 12}),
}
VARIANTS = {
    "gpt-neox-sequential": Case(
        "GPTNeoXForCausalLM",
        "decoder",
        NEOX | {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0, "hidden_act": "gelu_fast"},
    ),
    "phi3-window": Case("Phi3ForCausalLM", "decoder", LLAMA | {"sliding_window": WINDOW}),
    "smollm3-window": Case(
        "SmolLM3ForCausalLM",
        "decoder",
        LLAMA
        | BIASES
        | {"pad_token_id": 3, "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW},
    ),
    "granite-biases": Case("GraniteForCausalLM", "decoder", GRANITE | BIASES | {"logits_scaling": 2.0}),
}
