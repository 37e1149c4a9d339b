"""The tokenizer that comes with a checkpoint."""

from sat.tokenization.named import get_tokenizer
from sat.tokenization.tokenizer import Tokenizer

__all__ = ["Tokenizer", "get_tokenizer"]
