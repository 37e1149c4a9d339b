"""A small random transformers model of each family and variant, with inputs for it and for ours."""

import functools
from dataclasses import dataclass, field

import torch

from support import randomize

#: Over 1000 and odd, so that a split divides the vocabulary and pads it.
VOCABULARY, LENGTH, WINDOW = 1003, 14, 4
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LLAMA = SIZES | TOKENS | {"num_key_value_heads": 2, "max_position_embeddings": 64}
BERT = SIZES | {"vocab_size": VOCABULARY, "max_position_embeddings": 32}
DISTIL = {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "vocab_size": VOCABULARY}
T5 = {"d_model": 32, "d_kv": 6, "d_ff": 48, "num_layers": 2, "num_heads": 4, "vocab_size": VOCABULARY}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10, "decoder_start_token_id": 0}
VIT = SIZES | {"image_size": 12, "patch_size": 4}
MAE = VIT | {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 2}
CLIP = {"vision_config": VIT, "projection_dim": 10}
CLIP_TEXT = SIZES | TOKENS | {"hidden_size": 16, "num_hidden_layers": 3, "hidden_act": "gelu"}
TRAINED = {"original_max_position_embeddings": 16}


def rope(rope_type, **values):
    return LLAMA | {"head_dim": 16, "rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **values}}


@dataclass(frozen=True, eq=False)
class Case:
    architecture: str
    kind: str
    settings: dict = field(repr=False)

    @property
    def cls(self):
        import transformers

        return getattr(transformers, self.architecture)

    def build(self):
        return randomize(self.cls(self.cls.config_class(**self.settings))).eval()

    def inputs(self, padded=True):
        """Keywords for our model. The second row is padded on the right."""
        generator = torch.Generator().manual_seed(1)
        ids = torch.randint(4, VOCABULARY - 1, (2, LENGTH), generator=generator)
        real = torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 5 * padded]])
        if self.kind == "clip":
            ids[torch.arange(2), real.sum(1) - 2] = self.settings["text_config"]["eos_token_id"]
        text = {"input_ids": ids.masked_fill(~real, "Roberta" in self.architecture), "attention_mask": real.long()}
        image = {"image": torch.randn(2, 3, 12, 12, generator=generator)}
        if self.architecture.startswith("Bert"):
            text["token_type_ids"] = torch.randint(2, ids.shape, generator=generator)
        return {
            "decoder": text,
            "encoder": text,
            "seq2seq": text | {"decoder_input_ids": ids[:, 1:].flip(1)},
            "vision": image,
            "mae": image | {"noise": torch.rand(2, 9, generator=generator)},
            "clip": text | image,
        }[self.kind]

    def ours(self, model, inputs):
        return self._at_real_tokens(model(**inputs)[0], inputs)

    def theirs(self, model, inputs):
        output = model(**for_transformers(inputs))
        name = next(name for name in ("logits", "logits_per_image", "last_hidden_state") if name in output)
        return self._at_real_tokens(output[name], inputs)

    def _at_real_tokens(self, output, inputs):
        return output[inputs["attention_mask"].bool()] if self.kind == "decoder" else output


def for_transformers(inputs):
    return {"pixel_values" if key == "image" else key: value for key, value in inputs.items()}


#: One of each family. Every check runs on these.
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
#: Other options and heads. These are checked against transformers, in both directions.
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
CASES = FAMILIES | VARIANTS


@functools.cache
def saved(name, root):
    """The folder that transformers wrote for this case. It is shared, so copy it before any edit."""
    model = CASES[name].build()
    if name == "flan-t5":  # transformers 5 ties any new T5, but keeps the published ones' own head
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    model.save_pretrained(root / name)
    return root / name


def gradient_of(model, output):
    model.zero_grad()
    output.sin().mean().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
