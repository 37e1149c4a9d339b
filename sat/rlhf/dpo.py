"""Direct preference optimisation."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from sat.config import setting
from sat.model.base_model import BaseModel
from sat.rlhf import roles
from sat.rlhf.maths import dpo_loss
from sat.rlhf.pairs import PairsConfig, PairsTask
from sat.training.batches import MicroBatch
from sat.training.tasks.text import Batch


@dataclass(frozen=True, kw_only=True)
class DPOConfig(PairsConfig):
    beta: float = setting(0.1, "the weight of the KL penalty that the loss implies", low=1e-9)
    reference_model: str | None = setting(None, "a name or folder (default: the model as it is at the start)")


class DPOTask(PairsTask):
    name, config_class, role_settings = "dpo", DPOConfig, ("reference_model",)

    def prepare_model(self, model: BaseModel) -> list[str]:
        roles.check_continues_text(model, "policy")
        return []

    def add_roles(self, model: BaseModel) -> list[str]:
        self.role_models["reference"] = roles.reference_for(model, self, shares=True)
        return [roles.describe(model, self.role_models)]

    def prepare_micro_batch(self, batch: MicroBatch) -> MicroBatch:
        reference = self.run.infer(lambda _, data: _log_probs(self.role_models["reference"], data), batch.data)
        return dataclasses.replace(batch, data=batch.data | {"reference": reference})

    def loss(self, model: BaseModel, batch: Batch) -> tuple[torch.Tensor, dict[str, Any]]:
        config, real = self.config, batch["real"]
        losses, rewards = dpo_loss(_log_probs(model, batch), batch["reference"], config.beta, config.label_smoothing)
        chosen = (rewards[0].detach() * real).sum() / real.sum().clamp(min=1)
        return (losses * real).sum(), self._judged(rewards, batch) | {"chosen_reward": chosen}


def _log_probs(model: BaseModel, batch: Batch) -> torch.Tensor:
    """Of each whole answer: [2, pairs]."""
    return (
        model.log_probs(batch["input_ids"], batch["labels"], attention_mask=batch["attention_mask"]).sum(1).view(2, -1)
    )
