"""SwissArmyTransformer's call for `QuantizeMixin`."""

from sat.quantization.kernels import quantize

__all__ = ["quantize"]
