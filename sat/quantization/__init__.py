"""SwissArmyTransformer's import path for `quantize`."""

from sat.quantization.kernels import quantize

__all__ = ["quantize"]
