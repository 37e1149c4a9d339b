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
    module_class: str = setting("", "the class of the module", flag=False)

    def to_dict(self) -> dict[str, Any]:
        """The other fields describe only the placeholder transformer."""
        return {"module_class": self.module_class}


class PlainModule(BaseModel):
    """Its weights, and their names, are exactly those of `module`, which it does not change.

    Its own transformer is a placeholder with no storage, which only tells the model-parallel group.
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
        ranks = max(parallel_size(module), current_group().size)
        sizes = {"num_layers": 1, "hidden_size": ranks, "num_attention_heads": ranks, "model_parallel_size": ranks}
        adapter = cls(cls.get_args(**sizes, module_class=type(module).__qualname__))
        adapter.module = module
        attributes.remember_as_built(module)  # the caller builds it again, so what it has by now is no change
        adapter.training = module.training
        return adapter

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """torch names parameters and buffers through this too."""
        if "module" in self._modules:  # not while the constructor runs
            yield from self.module.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def get_submodule(self, target: str) -> nn.Module:
        return self.module.get_submodule(target)


def as_model(module: Any, caller: str) -> BaseModel:
    """A BaseModel as it is, and any other module in an adapter."""
    if isinstance(module, BaseModel):
        return module
    if not isinstance(module, nn.Module):
        raise ConfigError(f"{caller} takes a torch.nn.Module, not a {type(module).__name__}.")
    return PlainModule.around(module)


def as_given(model: BaseModel) -> nn.Module:
    """The reverse of `as_model`."""
    return model.module if isinstance(model, PlainModule) else model


def models_in(module: nn.Module) -> dict[str, BaseModel]:
    """The BaseModels in a module, itself included, by their paths."""
    return {path: part for path, part in module.named_modules() if isinstance(part, BaseModel)}


def parallel_size(module: nn.Module) -> int:
    """The most ranks that any model in the module is split over."""
    return max((model.transformer.parallel_group.size for model in models_in(module).values()), default=1)
