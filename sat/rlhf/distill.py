"""`task: distill`, which trains a student to predict what a teacher does, on data or on the student's own samples."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from sat.errors import ConfigError, listing
from sat.model import loss as scoring
from sat.model.base_model import BaseModel
from sat.model.fast_paths import undeclared_for_packing
from sat.model.image_tokens import image_input_of
from sat.rlhf import roles
from sat.rlhf.distill_config import DistillConfig, OnPolicyDistillConfig
from sat.rlhf.episode_batches import Batch
from sat.rlhf.on_policy import OnPolicyTask
from sat.rlhf.rollouts import Rollouts
from sat.rlhf.teacher import Teacher
from sat.training import LanguageTask, MicroBatch, Task, TrainConfig
from sat.transfers import send


class DistillTask(Task):
    """What both kinds of distillation share: the teacher, and the KL's part of the loss. `on_policy` picks one."""

    name = "distill"
    config_class: ClassVar[type[TrainConfig]] = DistillConfig
    resume_settings: ClassVar[tuple[str, ...]] = ("on_policy",)

    @classmethod
    def config_class_for(cls, settings: Mapping[str, Any]) -> type[TrainConfig]:
        return OnPolicyDistillConfig if cls is DistillTask and settings.get("on_policy") is True else cls.config_class

    @classmethod
    def for_config(cls, config: Any) -> Task:
        if not config.teacher:
            raise ConfigError("task: distill needs a teacher. Set it to a model's name or folder.")
        if cls is not DistillTask:
            return cls(config)
        return OnPolicyDistillTask(config) if config.on_policy else DataDistillTask(config)

    def add_teacher(self, student: BaseModel, length: int) -> None:
        """Load the teacher for samples of up to `length` tokens. It holds no second copy of a frozen weight."""
        self.teacher = Teacher(self.config, student, length)
        self.add_model("teacher", self.teacher.model, saved=False)
        roles.share_frozen_weights(self.teacher.model, student)

    def kl_loss(self, kl: Tensor) -> Tensor:
        """Scale a KL by the temperature's square, since its gradients shrink by that."""
        return kl * self.config.distill_temperature**2


class DataDistillTask(DistillTask, LanguageTask):
    """Distillation at each labelled position of what `task: lm` reads, mixed with the next-token loss."""

    config_class = DistillConfig
    supports_packing = True
    takes_tokens_on_host = True
    progress_metrics = ("loss", "kl")

    def add_models(self, model: BaseModel) -> None:
        self.add_teacher(model, self.seq_length)
        teacher = self.teacher.model
        if undeclared := undeclared_for_packing(teacher):
            self.supports_packing = False  # each document then has a row of its own
            if self.has_packed_data:
                raise ConfigError(
                    f"The teacher, {self.config.teacher}, may let packed documents see each other, under "
                    f"{listing(undeclared, 3)}. Declare supports_packing = True there, or set packing to false."
                )
        if image_input_of(teacher) is not None:
            self.change_image_processor(teacher)
        theirs, ours = image_input_of(teacher), image_input_of(model)
        self._shares_images = theirs is not None and ours is not None and theirs.settings() == ours.settings()

    def prepare_batch(self, batch: Batch) -> Batch:
        """Add the teacher's last hidden states."""
        inputs = batch
        if "image" in batch and not self._shares_images:
            if batch["image_mask"].any():
                raise ConfigError(
                    f"The data has images, and the teacher, {self.config.teacher}, does not take them as the student "
                    "does. Name a teacher with the same image processor and the same tokens for a tile."
                )
            inputs = {name: batch[name] for name in batch if name not in ("image", "image_mask")}

        def states(_: BaseModel, data: Batch) -> Tensor:
            return self.teacher.states(data["input_ids"], *self.mask_and_keywords(self.teacher.model, data))

        return batch | {"teacher_states": self.run.infer(states, inputs)}

    def _totals(self, model: BaseModel, batch: Batch, counts_hits: bool) -> tuple[Tensor, dict[str, Any]]:
        """Return a batch's summed KL and next-token loss, then its right predictions if asked; and the side heads."""

        def pick(logits: Tensor, targets: Tensor, states: Tensor) -> Tensor:
            values = [self.teacher.kl(logits, targets, states), -scoring.from_logits(logits, targets)]
            if counts_hits:
                values.append(logits.argmax(-1) == send(targets, logits.device))
            return torch.stack(values, -1)

        inputs = (batch["input_ids"], batch["labels"], *self.mask_and_keywords(model, batch))
        values, heads = scoring.map_logits(model, *inputs, pick, (batch["teacher_states"],))
        return values.sum((0, 1)), heads

    def loss(self, model: BaseModel, batch: Batch) -> tuple[Tensor, dict[str, Any]]:
        (kl, lm_loss), heads = self._totals(model, batch, counts_hits=False)
        share, count = self.config.lm_weight, (batch["labels"][:, 1:] != scoring.IGNORED).sum()
        total = (1 - share) * self.kl_loss(kl) + share * lm_loss
        return _with_terms(model, total, count, heads), {"kl": (kl, count), "lm_loss": (lm_loss, count)}

    def evaluate(self, model: BaseModel, batch: Batch) -> dict[str, Any]:
        """Return the KL beside what `task: lm` does, so that "loss" is the next-token loss alone."""
        kl, lm_loss, hits = self._totals(model, batch, counts_hits=True)[0].tolist()
        return {"weight": self.weight(batch), "loss": lm_loss, "accuracy": hits, "kl": kl}


class OnPolicyDistillTask(DistillTask, OnPolicyTask):
    """Distillation at each token that the student samples, so that it is corrected on the text that it writes."""

    config: OnPolicyDistillConfig
    config_class = OnPolicyDistillConfig
    resume_settings = (*DistillTask.resume_settings, *OnPolicyTask.resume_settings)
    progress_metrics = ("kl", "length")

    def add_models(self, model: BaseModel) -> None:
        super().add_models(model)
        longest = max(dataset.longest for datasets in self.datasets.values() for dataset in datasets)
        self.add_teacher(model, longest + self.config.max_new_tokens)

    def learn_from(self, rollouts: Rollouts, start: int) -> Iterator[list[MicroBatch]]:
        for key, minibatch in self.minibatches(rollouts, start, epochs=1):
            batches = self.micro_batches(minibatch, key, columns=())
            yield [dataclasses.replace(batch, data=self.prepare_batch(batch.data)) for batch in batches]

    def prepare_batch(self, batch: Batch) -> Batch:
        """Add the teacher's last hidden states."""

        def states(_: BaseModel, data: Batch) -> Tensor:
            return self.teacher.states(data["input_ids"], data["attention_mask"], {})

        return batch | {"teacher_states": self.run.infer(states, batch)}

    def _token_kls(self, model: BaseModel, batch: Batch) -> tuple[Tensor, dict[str, Any]]:
        """Return the KL at each response token [episodes, tokens], which is 0 outside the mask, and the side heads."""
        inputs, mask = (batch["input_ids"], batch["labels"], batch["attention_mask"]), batch["mask"]
        values, heads = scoring.map_logits(model, *inputs, {}, self.teacher.kl, (batch["teacher_states"],))
        return torch.where(mask, values[:, -mask.size(1) :], 0), heads

    def loss(self, model: BaseModel, batch: Batch) -> tuple[Tensor, dict[str, Any]]:
        values, heads = self._token_kls(model, batch)
        kl, count = values.sum(), batch["mask"].sum()
        return _with_terms(model, self.kl_loss(kl), count, heads), {"kl": (kl, count)}

    # Validation

    def token_columns(self, policy: BaseModel, batch: Batch, for_training: bool) -> dict[str, Tensor]:
        if for_training:  # the loss gives the KL
            return {}
        return {"teacher_kl": self.run.infer(self._token_kls, self.prepare_batch(batch))[0]}

    def validation_metrics(self, rollouts: Rollouts) -> dict[str, float]:
        return {"kl": float(rollouts["teacher_kl"].double().sum() / rollouts["mask"].sum()), **rollouts.metrics()}


def _with_terms(model: BaseModel, total: Tensor, count: Tensor, heads: dict[str, Any]) -> Tensor:
    """Add the mixins' auxiliary losses, such as a router's, to a loss that sums over `count` tokens."""
    return total + count * scoring.with_terms(torch.zeros_like(total), scoring.loss_terms(model), heads)
