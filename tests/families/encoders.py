"""The cases of XLM-RoBERTa, ModernBERT, BART and DINOv2, and of the heads for answers and choices."""

from functools import partial

import torch

from families.case import BERT, DISTIL, LLAMA, SIZES, TOKENS, VIT, VOCABULARY, WINDOW, Case, for_transformers


class Answers(Case):
    """A head for answers, whose two kinds of logits sat has in one tensor."""

    def theirs(self, model, inputs):
        output = model(**for_transformers(inputs))
        return self._at_real_tokens(torch.stack([output.start_logits, output.end_logits], -1), inputs)


class Choices(Case):
    """A multiple-choice head. Each of three questions has two choices."""

    def inputs(self, padded=True):
        rows = super().inputs(padded)
        return {key: torch.stack([value, value.flip(0), value[:1].expand(2, -1)]) for key, value in rows.items()}


class AtRealTokens(Case):
    """An encoder with a window, in which what a pad sees is arbitrary."""

    def _at_real_tokens(self, output, inputs):
        return output[inputs["attention_mask"].bool()] if output.dim() == 3 else output


class AnswersAtRealTokens(AtRealTokens, Answers):
    pass


class BothSidesRead(AtRealTokens):
    """A head of BART, whose decoder reads the encoder's text too. The text is a pair, so it has two end tokens."""

    def inputs(self, padded=True):
        inputs = super().inputs(padded)
        inputs["input_ids"][:, 3] = inputs["input_ids"][[0, 1], inputs["attention_mask"].sum(1) - 2] = 2
        return inputs


class BothSidesAnswer(BothSidesRead, Answers):
    pass


def fill_logits_bias(model):
    model.final_logits_bias.normal_(generator=torch.Generator().manual_seed(0))


BART = {
    "d_model": 32,
    "encoder_layers": 3,
    "decoder_layers": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 32,
}
BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 24}
MODERN = SIZES | TOKENS | {"num_hidden_layers": 3, "local_attention": WINDOW, "max_position_embeddings": 64}
MODERN |= {"cls_token_id": 1, "sep_token_id": 2}
MODERN_YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
DINO = {key: value for key, value in VIT.items() if key != "intermediate_size"} | {"mlp_ratio": 2}
bart = partial(Case, padding_id=1, pads_prompts_on_the_left=False)
modernbert = partial(
    AtRealTokens,
    harmless=(
        *("initializer_cutoff_factor", "cls_token_id", "sep_token_id", "deterministic_flash_attn"),
        *("sparse_prediction", "sparse_pred_ignore_index"),
    ),
)
dinov2 = partial(
    Case,
    # These belong to the class that gives feature maps, Dinov2Backbone.
    harmless=("apply_layernorm", "reshape_hidden_states", "stage_names", "out_features", "out_indices"),
    peft_cannot_hold=("layer-scale", "mask-token"),
)
roberta = partial(Case, padding_id=1, export_differs=("lm_head.decoder.bias",))

FAMILIES = {
    "xlm-roberta": roberta("XLMRobertaForMaskedLM", "encoder", BERT | {"type_vocab_size": 1, "layer_norm_eps": 1e-5}),
    "modernbert": modernbert("ModernBertForMaskedLM", "encoder", MODERN),
    "bart": bart(
        "BartForConditionalGeneration",
        "seq2seq",
        BART,
        edit=fill_logits_bias,
        peft_cannot_hold=("lm_head.bias",),  # a buffer in transformers
        harmless=("forced_eos_token_id",),  # it is read from generation_config.json
        lora_all=("attention", "mlp", "cross_attention"),
    ),
    # Its inputs are smaller than `image_size`, as those of the published models are.
    "dinov2": dinov2("Dinov2ForImageClassification", "vision", DINO | {"image_size": 20, "use_swiglu_ffn": True}),
}
VARIANTS = {
    "xlm-roberta-sequence": roberta("XLMRobertaForSequenceClassification", "encoder", BERT | {"num_labels": 1}),
    "xlm-roberta-answers": Answers("XLMRobertaForQuestionAnswering", "encoder", BERT, padding_id=1),
    "bert-answers": Answers("BertForQuestionAnswering", "encoder", BERT, token_types=True),
    "distilbert-answers": Answers("DistilBertForQuestionAnswering", "encoder", DISTIL | {"sinusoidal_pos_embds": True}),
    "bert-choices": Choices("BertForMultipleChoice", "encoder", BERT, token_types=True),
    "roberta-choices": Choices("RobertaForMultipleChoice", "encoder", BERT, padding_id=1),
    "distilbert-choices": Choices("DistilBertForMultipleChoice", "encoder", DISTIL),
    "modernbert-bare": modernbert("ModernBertModel", "encoder", MODERN | {"global_attn_every_n_layers": 2}),
    "modernbert-biases": modernbert(
        "ModernBertForMaskedLM",
        "encoder",
        MODERN
        | dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True)
        | {"decoder_bias": False, "tie_word_embeddings": False, "classifier_activation": "silu", "local_attention": 7},
    ),
    "modernbert-mean": modernbert(
        "ModernBertForSequenceClassification", "encoder", MODERN | {"classifier_pooling": "mean"}, on_two_ranks=True
    ),
    "modernbert-first": modernbert(
        "ModernBertForSequenceClassification",
        "encoder",
        MODERN
        | {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"], "num_labels": 1}
        | {"rope_parameters": {"full_attention": MODERN_YARN, "sliding_attention": {"rope_theta": 9.0}}},
    ),
    "modernbert-token": modernbert("ModernBertForTokenClassification", "encoder", MODERN | {"num_labels": 4}),
    "modernbert-answers": AnswersAtRealTokens("ModernBertForQuestionAnswering", "encoder", MODERN),
    "modernbert-choices": Choices("ModernBertForMultipleChoice", "encoder", MODERN | {"classifier_pooling": "mean"}),
    # A decoder with a classifier does not generate, so it counts as an encoder here.
    "llama-sequence": Case("LlamaForSequenceClassification", "encoder", LLAMA | {"num_labels": 3}, on_two_ranks=True),
    "bart-scaled": bart("BartForConditionalGeneration", "seq2seq", BART | {"scale_embedding": True}),
    "bart-sequence": BothSidesRead("BartForSequenceClassification", "encoder", BART, padding_id=1, on_two_ranks=True),
    "bart-answers": BothSidesAnswer("BartForQuestionAnswering", "encoder", BART, padding_id=1),
    "dinov2-bare": dinov2("Dinov2Model", "vision", DINO | {"layerscale_value": 0.1}),
    "dinov2-plain": dinov2(
        "Dinov2ForImageClassification", "vision", DINO | {"qkv_bias": False, "use_mask_token": False}
    ),
}
