"""The tokenizer that comes with a checkpoint."""

from sat.tokenization.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
