"""The cases of XLM-RoBERTa, ModernBERT, BART and DINOv2, and of the heads for answers and choices."""

from functools import partial

import torch

from families.case import BERT, DISTIL, Case, for_transformers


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


roberta = partial(Case, padding_id=1, export_differs=("lm_head.decoder.bias",))

FAMILIES = {
    "xlm-roberta": roberta("XLMRobertaForMaskedLM", "encoder", BERT | {"type_vocab_size": 1, "layer_norm_eps": 1e-5}),
}
VARIANTS = {
    "xlm-roberta-sequence": roberta("XLMRobertaForSequenceClassification", "encoder", BERT | {"num_labels": 1}),
    "xlm-roberta-answers": Answers("XLMRobertaForQuestionAnswering", "encoder", BERT, padding_id=1),
    "bert-answers": Answers("BertForQuestionAnswering", "encoder", BERT, token_types=True),
    "distilbert-answers": Answers("DistilBertForQuestionAnswering", "encoder", DISTIL | {"sinusoidal_pos_embds": True}),
    "bert-choices": Choices("BertForMultipleChoice", "encoder", BERT, token_types=True),
    "roberta-choices": Choices("RobertaForMultipleChoice", "encoder", BERT, padding_id=1),
    "distilbert-choices": Choices("DistilBertForMultipleChoice", "encoder", DISTIL),
}
