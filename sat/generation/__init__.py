"""Text generation, for any model that fits `LanguageModel`. Users reach it as `model.generate` and `model.stream`.

`loop.decode` is the one decoding loop. It joins a decoder, which runs the model and gives logits, with a strategy,
which turns logits into tokens. `request` prepares both for a call of `generate`, and formats the results.
"""

from typing import TYPE_CHECKING

from sat._lazy import lazy_exports
from sat.generation.options import GenerationOptions

if TYPE_CHECKING:
    from sat.generation.results import Completion, Delta, TokenLogprob

__all__ = ["Completion", "Delta", "GenerationOptions", "TokenLogprob"]

__getattr__ = lazy_exports(__name__, {"sat.generation.results": ["Completion", "Delta", "TokenLogprob"]})
