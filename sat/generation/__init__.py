"""Text generation, for any model that fits `LanguageModel`. Users reach it as `model.generate` and `model.stream`."""

from sat.generation.options import GenerationOptions

__all__ = ["GenerationOptions"]
