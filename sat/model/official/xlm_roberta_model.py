"""XLM-RoBERTa: RoBERTa's architecture, trained on a hundred languages with a larger vocabulary."""

from sat.model.official.roberta_model import RobertaModel, roberta_format

__all__ = ["XLMRobertaModel"]


class XLMRobertaModel(RobertaModel):
    """XLM-RoBERTa. It differs from `RobertaModel` only in the names that its Hugging Face config has."""

    hugging_face = roberta_format("xlm-roberta", "XLMRoberta", vocab_size=30522)
