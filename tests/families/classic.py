"""The cases of GPT-2, LLaMA and its near relatives, BERT, T5, ViT and CLIP."""

from functools import partial

import torch

from families.case import BERT, CLIP, CLIP_TEXT, DISTIL, LLAMA, MAE, SIZES, T5, TOKENS, TRAINED, VIT, WINDOW, Case, rope

SUMMARY = ("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels", "summary_first_dropout")
bert = partial(Case, token_types=True, export_differs=("cls.predictions.decoder.bias",))
roberta = partial(Case, padding_id=1, export_differs=("lm_head.decoder.bias",))
mae = partial(
    Case,
    export_respells={"decoder_encoder.layer": "decoder_layers"},
    peft_cannot_hold=("decoder.transformer.word", "decoder.transformer.position"),
)


def untie_head(model):
    """transformers 5 ties any new T5, but keeps the published ones' own head."""
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))


FAMILIES = {
    "gpt2": Case(
        "GPT2LMHeadModel",
        "decoder",
        TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4},
        harmless=("reorder_and_upcast_attn", *SUMMARY),
    ),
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
    "mixtral": Case(
        "MixtralForCausalLM",
        "decoder",
        LLAMA | {"num_local_experts": 3, "sliding_window": WINDOW},
        lora_all=("attention",),
        lora_some=("query_key_value:qv",),
    ),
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
    "bert": bert("BertForMaskedLM", "encoder", BERT),
    "roberta": roberta("RobertaForSequenceClassification", "encoder", BERT | {"num_labels": 3}),
    "distilbert": Case(
        "DistilBertForTokenClassification",
        "encoder",
        DISTIL | {"num_labels": 3},
        harmless=("qa_dropout", "seq_classif_dropout", "sinusoidal_pos_embds"),
    ),
    "t5": Case(
        "T5ForConditionalGeneration",
        "seq2seq",
        T5 | {"num_layers": 3, "num_decoder_layers": 2},
        lora_all=("attention", "mlp", "cross_attention"),
    ),
    "vit": Case("ViTForImageClassification", "vision", VIT | {"num_labels": 5}, harmless=("encoder_stride",)),
    "deit": Case(
        "DeiTForImageClassificationWithTeacher", "vision", VIT | {"num_labels": 5}, harmless=("encoder_stride",)
    ),
    "mae": mae("ViTMAEForPreTraining", "mae", MAE | {"decoder_intermediate_size": 24, "mask_ratio": 0.6}),
    "clip": Case(
        "CLIPModel",
        "clip",
        CLIP | {"text_config": CLIP_TEXT | {"eos_token_id": 3}},
        harmless=("projection_dim",),
        peft_cannot_hold=("logit_scale",),
    ),
}
VARIANTS = {
    "llama-plain": Case("LlamaForCausalLM", "decoder", SIZES | TOKENS | {"tie_word_embeddings": True}),
    "llama-biases": Case(
        "LlamaForCausalLM", "decoder", LLAMA | {"attention_bias": True, "mlp_bias": True}, on_two_ranks=True
    ),
    "llama-mlp-bias": Case("LlamaForCausalLM", "decoder", LLAMA | {"mlp_bias": True, "hidden_act": "gelu"}),
    "llama-linear": Case("LlamaForCausalLM", "decoder", rope("linear", factor=3.0)),
    "llama-dynamic": Case(
        "LlamaForCausalLM", "decoder", rope("dynamic", factor=3.0) | {"max_position_embeddings": 8}, generates=False
    ),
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
    "bert-bare": bert("BertModel", "encoder", BERT, on_two_ranks=True),
    "bert-untied": bert(
        "BertForMaskedLM",
        "encoder",
        BERT | {"tie_word_embeddings": False, "hidden_act": "relu"},
        export_differs=("cls.predictions.bias",),
    ),
    "bert-sequence": bert(
        "BertForSequenceClassification", "encoder", BERT | {"id2label": {0: "no", 1: "so", 2: "yes"}}
    ),
    "bert-token": bert("BertForTokenClassification", "encoder", BERT | {"num_labels": 4}),
    "roberta-bare": roberta("RobertaModel", "encoder", BERT),
    "roberta-masked": roberta("RobertaForMaskedLM", "encoder", BERT | {"type_vocab_size": 1, "hidden_act": "relu"}),
    "roberta-token": roberta("RobertaForTokenClassification", "encoder", BERT),
    "distilbert-bare": Case("DistilBertModel", "encoder", DISTIL),
    "distilbert-masked": Case("DistilBertForMaskedLM", "encoder", DISTIL),
    "distilbert-sequence": Case("DistilBertForSequenceClassification", "encoder", DISTIL | {"num_labels": 1}),
    "flan-t5": Case(
        "T5ForConditionalGeneration",
        "seq2seq",
        T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
        edit=untie_head,
        on_two_ranks=True,
    ),
    "vit-bare": Case("ViTModel", "vision", VIT | {"qkv_bias": False}),
    "deit-bare": Case("DeiTModel", "vision", VIT),
    "deit-one-head": Case("DeiTForImageClassification", "vision", VIT),
    "mae-normalised": mae("ViTMAEForPreTraining", "mae", MAE | {"norm_pix_loss": True}),
    "clip-first-configs": Case("CLIPModel", "clip", CLIP | {"text_config": CLIP_TEXT}),
}
