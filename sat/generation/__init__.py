"""Text generation, for any model that fits `LanguageModel`. Users reach it as `model.generate` and `model.stream`.

`loop.decode` is the one decoding loop. It joins a decoder, which runs the model and gives logits, with a strategy,
which turns logits into tokens. `request` prepares both for a call of `generate`, and formats the results.
"""

from sat.generation.options import GenerationOptions

__all__ = ["GenerationOptions"]
