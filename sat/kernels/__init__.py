"""Faster stand-ins for torch's linear and attention functions, chosen for the hardware. They know nothing of models.

They are a package of their own, below `sat.mpu` and `sat.ops`, because both of those call them.
"""

from sat.kernels.matmul import linear

__all__ = ["linear"]
