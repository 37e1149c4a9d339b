"""The run's model and the task's further ones, such as a critic, under one set of names."""

from collections.abc import Collection, Mapping

import torch

from sat.model.base_model import BaseModel
from sat.model.pretrained.weights import live_tensors
from sat.mpu.sharded import shard_specs
from sat.sharding import ShardSpec


class Members:
    """The model's keys stay as they are, so that a checkpoint opens as that model. A role's get its name in front."""

    def __init__(self, model: BaseModel, roles: Mapping[str, BaseModel], unsaved: Collection[str]) -> None:
        self.models = {"": model} | {f"{name}.": role for name, role in roles.items()}
        self.saved_roles = tuple(f"{name}." for name in roles if name not in unsaved)

    def tensors(self) -> dict[str, torch.Tensor]:
        return {prefix + key: t for prefix, model in self.models.items() for key, t in live_tensors(model).items()}

    def specs(self, ranks: int | None = None) -> dict[str, ShardSpec]:
        return {
            prefix + key: s for prefix, model in self.models.items() for key, s in shard_specs(model, ranks).items()
        }

    def split(self, name: str) -> tuple[str, str]:
        """The prefix of the model that has this key, and the key there."""
        prefix = next(prefix for prefix in reversed(self.models) if name.startswith(prefix))
        return prefix, name.removeprefix(prefix)
