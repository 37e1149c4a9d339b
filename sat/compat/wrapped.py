"""The stand-in for a DeepSpeed engine that scripts get, and the function that takes a model out of such wrappers."""

import sys
from typing import Any

from torch import nn

#: Wrapper classes that are slow to import, by module. A model can be inside one only if it is imported already.
_SLOW_WRAPPERS = {
    "torch._dynamo.eval_frame": "OptimizedModule",
    "torch.distributed.fsdp": "FullyShardedDataParallel",
    "deepspeed.runtime.engine": "DeepSpeedEngine",
    "deepspeed.inference.engine": "InferenceEngine",
}


class Wrapped(nn.Module):
    """Wraps a model as a DeepSpeed engine does: the model is at `.module`, and calls and attributes go through to it.

    `training_main` gives one to `forward_step` and returns one, because scripts for SwissArmyTransformer expect that.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        module = super().__getattr__("module")
        return module if name == "module" else getattr(module, name)


def unwrap(model: Any) -> Any:
    """Return the model inside any DistributedDataParallel, FSDP, DeepSpeed engine, `torch.compile` or `Wrapped`.

    Wrappers are recognised by their class, since a user's own module may well have a child named `module`.
    """
    wrappers = [Wrapped, nn.DataParallel, nn.parallel.DistributedDataParallel]
    wrappers += [getattr(sys.modules[home], name) for home, name in _SLOW_WRAPPERS.items() if home in sys.modules]
    while isinstance(model, tuple(wrappers)):
        wrapper: Any = model
        compiled = dict(wrapper.named_children()).get("_orig_mod")
        model = wrapper.module if compiled is None else compiled
    return model
