"""The kernels behind linear layers and attention, chosen for the machine. They know nothing of models."""

from sat.kernels.products import linear

__all__ = ["linear"]
