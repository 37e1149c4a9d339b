"""Perplexity, LAMBADA, accuracy and MAE's pictures. `sat.evaluation.harness` adapts a model to lm-eval-harness."""

from sat.evaluation.classes import accuracy
from sat.evaluation.files import evaluate
from sat.evaluation.language import lambada, perplexity
from sat.evaluation.reconstruction import reconstruct
from sat.evaluation.results import AccuracyResult, LambadaResult, PerplexityResult, Result

__all__ = [
    "AccuracyResult",
    "LambadaResult",
    "PerplexityResult",
    "Result",
    "accuracy",
    "evaluate",
    "lambada",
    "perplexity",
    "reconstruct",
]
