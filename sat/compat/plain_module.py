"""Presents any `nn.Module` as a BaseModel, for the trainer and the code that saves.

SwissArmyTransformer trains any module. CogVideo, for one, passes an engine that holds its transformer deep inside.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from sat.config import TransformerConfig, setting
from sat.errors import ConfigError
from sat.model.base_model import BaseModel
from sat.model.recording import attributes
from sat.mpu.groups import current_group


@dataclass(frozen=True, kw_only=True)
class PlainModuleConfig(TransformerConfig):
    """The config of a `PlainModule`, which records only the name of the wrapped module's class."""

    module_class: str = setting("", "the class of the module", flag=False)

    def to_dict(self) -> dict[str, Any]:
        """Return only `module_class`, since the other fields describe the placeholder transformer."""
        return {"module_class": self.module_class}


class PlainModule(BaseModel):
    """A `BaseModel` that wraps any `nn.Module`, and has exactly that module's weights, under the same names.

    The module is not changed. The wrapper's own transformer is a placeholder without storage, which is there only to
    give the tensor-parallel group.
    """

    config_class = PlainModuleConfig
    module: nn.Module

    def __init__(self, args: Any) -> None:
        super().__init__(args, device="meta")
        for name in ("transformer", "mixins"):  # plain attributes, so that nothing moves, trains or saves them
            vars(self)[name] = self._modules.pop(name)
        self.module = nn.Module()  # `around` replaces it, after the constructor's hooks have seen this empty one

    @classmethod
    def around(cls, module: nn.Module) -> "PlainModule":
        """Wrap `module`."""
        ranks = max(parallel_size(module), current_group().size)
        sizes = {"num_layers": 1, "hidden_size": ranks, "num_attention_heads": ranks, "model_parallel_size": ranks}
        adapter = cls(cls.get_args(**sizes, module_class=type(module).__qualname__))
        adapter.module = module
        # The caller rebuilds the module on resuming, so its present attributes are not changes to record.
        attributes.remember_as_built(module)
        adapter.training = module.training
        return adapter

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """Yield the wrapped module's submodules, unprefixed. torch names parameters and buffers through this too."""
        if "module" in self._modules:  # `module` does not exist yet while the constructor runs
            yield from self.module.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def get_submodule(self, target: str) -> nn.Module:
        return self.module.get_submodule(target)


def as_model(module: Any, caller: str) -> BaseModel:
    """Return a `BaseModel` as it is, and wrap any other module in a `PlainModule`. `caller` is named in the error."""
    if isinstance(module, BaseModel):
        return module
    if not isinstance(module, nn.Module):
        raise ConfigError(f"{caller} takes a torch.nn.Module, not a {type(module).__name__}.")
    return PlainModule.around(module)


def as_given(model: BaseModel) -> nn.Module:
    """Undo `as_model`: return the module that the user passed."""
    return model.module if isinstance(model, PlainModule) else model


def models_in(module: nn.Module) -> dict[str, BaseModel]:
    """Return each `BaseModel` inside `module`, itself included, by its dotted path."""
    return {path: part for path, part in module.named_modules() if isinstance(part, BaseModel)}


def parallel_size(module: nn.Module) -> int:
    """Return the largest tensor-parallel size of any model inside `module`, or 1 if there is none."""
    return max((model.transformer.parallel_group.size for model in models_in(module).values()), default=1)
