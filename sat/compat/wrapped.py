"""What `training_main` hands to a script in place of a DeepSpeed engine."""

from typing import Any

from torch import nn


class Wrapped(nn.Module):
    """The model as scripts expect it from DeepSpeed: itself in every way, and also at `.module`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name == "module" else getattr(super().__getattr__("module"), name)
