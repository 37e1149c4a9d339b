"""The cases of GPT-2, LLaMA and its near relatives, BERT, T5, ViT and CLIP."""

from families.case import BERT, CLIP, CLIP_TEXT, DISTIL, LLAMA, MAE, SIZES, T5, TOKENS, TRAINED, VIT, WINDOW, Case, rope

FAMILIES = {
    "gpt2": Case("GPT2LMHeadModel", "decoder", TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4}),
    "llama": Case(
        "LlamaForCausalLM", "decoder", rope("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)
    ),
    "mistral": Case("MistralForCausalLM", "decoder", LLAMA | {"sliding_window": WINDOW}),
    "qwen2": Case(
        "Qwen2ForCausalLM",
        "decoder",
        LLAMA | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
    "qwen3": Case("Qwen3ForCausalLM", "decoder", LLAMA | {"head_dim": 12, "tie_word_embeddings": True}),
    "mixtral": Case("MixtralForCausalLM", "decoder", LLAMA | {"num_local_experts": 3, "sliding_window": WINDOW}),
    "glm": Case("GlmForCausalLM", "decoder", LLAMA | {"head_dim": 12}),
    "bloom": Case("BloomForCausalLM", "decoder", TOKENS | {"hidden_size": 48, "n_layer": 2, "n_head": 6}),
    "gpt-neo": Case(
        "GPTNeoForCausalLM",
        "decoder",
        TOKENS
        | {
            "hidden_size": 32,
            "num_layers": 2,
            "num_heads": 4,
            "window_size": WINDOW,
            "attention_types": [[["global", "local"], 1]],
            "max_position_embeddings": 64,
        },
    ),
    "bert": Case("BertForMaskedLM", "encoder", BERT),
    "roberta": Case("RobertaForSequenceClassification", "encoder", BERT | {"num_labels": 3}),
    "distilbert": Case("DistilBertForTokenClassification", "encoder", DISTIL | {"num_labels": 3}),
    "t5": Case("T5ForConditionalGeneration", "seq2seq", T5 | {"num_layers": 3, "num_decoder_layers": 2}),
    "vit": Case("ViTForImageClassification", "vision", VIT | {"num_labels": 5}),
    "deit": Case("DeiTForImageClassificationWithTeacher", "vision", VIT | {"num_labels": 5}),
    "mae": Case("ViTMAEForPreTraining", "mae", MAE | {"decoder_intermediate_size": 24, "mask_ratio": 0.6}),
    "clip": Case("CLIPModel", "clip", CLIP | {"text_config": CLIP_TEXT | {"eos_token_id": 3}}),
}
VARIANTS = {
    "llama-plain": Case("LlamaForCausalLM", "decoder", SIZES | TOKENS | {"tie_word_embeddings": True}),
    "llama-biases": Case("LlamaForCausalLM", "decoder", LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "llama-mlp-bias": Case("LlamaForCausalLM", "decoder", LLAMA | {"mlp_bias": True, "hidden_act": "gelu"}),
    "llama-linear": Case("LlamaForCausalLM", "decoder", rope("linear", factor=3.0)),
    "llama-dynamic": Case("LlamaForCausalLM", "decoder", rope("dynamic", factor=3.0) | {"max_position_embeddings": 8}),
    "qwen2-yarn": Case(
        "Qwen2ForCausalLM", "decoder", rope("yarn", factor=4.0, beta_fast=2.0, beta_slow=0.2, **TRAINED)
    ),
    "llama-yarn": Case(
        "LlamaForCausalLM",
        "decoder",
        rope("yarn", factor=4.0, mscale=2.0, mscale_all_dim=1.0, truncate=False, **TRAINED),
    ),
    "qwen3-biases": Case("Qwen3ForCausalLM", "decoder", LLAMA | {"head_dim": 8, "attention_bias": True}),
    "mistral-whole": Case("MistralForCausalLM", "decoder", LLAMA | {"sliding_window": None}),
    "glm-whole": Case(
        "GlmForCausalLM", "decoder", rope("default", partial_rotary_factor=1.0) | {"attention_bias": False}
    ),
    "bert-bare": Case("BertModel", "encoder", BERT),
    "bert-untied": Case("BertForMaskedLM", "encoder", BERT | {"tie_word_embeddings": False, "hidden_act": "relu"}),
    "bert-sequence": Case(
        "BertForSequenceClassification", "encoder", BERT | {"id2label": {0: "no", 1: "so", 2: "yes"}}
    ),
    "bert-token": Case("BertForTokenClassification", "encoder", BERT | {"num_labels": 4}),
    "roberta-bare": Case("RobertaModel", "encoder", BERT),
    "roberta-masked": Case("RobertaForMaskedLM", "encoder", BERT | {"type_vocab_size": 1, "hidden_act": "relu"}),
    "roberta-token": Case("RobertaForTokenClassification", "encoder", BERT),
    "distilbert-bare": Case("DistilBertModel", "encoder", DISTIL),
    "distilbert-masked": Case("DistilBertForMaskedLM", "encoder", DISTIL),
    "distilbert-sequence": Case("DistilBertForSequenceClassification", "encoder", DISTIL | {"num_labels": 1}),
    "flan-t5": Case(
        "T5ForConditionalGeneration", "seq2seq", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    ),
    "vit-bare": Case("ViTModel", "vision", VIT | {"qkv_bias": False}),
    "deit-bare": Case("DeiTModel", "vision", VIT),
    "deit-one-head": Case("DeiTForImageClassification", "vision", VIT),
    "mae-normalised": Case("ViTMAEForPreTraining", "mae", MAE | {"norm_pix_loss": True}),
    "clip-first-configs": Case("CLIPModel", "clip", CLIP | {"text_config": CLIP_TEXT}),
}
