"""Measures perplexity, LAMBADA and accuracy, and draws an MAE's reconstructions. `harness` is for lm-eval-harness."""

from sat.evaluation.classification import accuracy
from sat.evaluation.from_files import evaluate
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
