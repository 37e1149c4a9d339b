"""Tokenizers and chat templates, read from the files that come with a checkpoint."""

from sat.tokenization.by_name import get_tokenizer
from sat.tokenization.tokenizer import Tokenizer

__all__ = ["Tokenizer", "get_tokenizer"]
