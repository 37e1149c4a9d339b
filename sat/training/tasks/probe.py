"""A linear probe: a classifier on the standardised features of a frozen ViT."""

import dataclasses
from typing import Any

import torch

from sat import copy_on_write
from sat.errors import ConfigError
from sat.training.batches import MicroBatch, micro_batches
from sat.training.tasks.classify_images import ImageClassifyTask
from sat.training.tasks.images import Batch

#: Images from which the features' mean and spread are taken.
_SAMPLES = 1024


class ProbeTask(ImageClassifyTask):
    """A batch's "features" are the leading tokens before the final norm. Without `augment` each is computed once."""

    resume_settings = ("probe",)
    changes_frozen = ("transformer.final_layernorm",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        others = {"train_only": config.train_only, "zero_stage": config.zero_stage, "a pipeline": config.stages > 1}
        for name in (name for name, is_set in others.items() if is_set):
            raise ConfigError(f"A probe trains one linear layer, and has no use for {name}. Leave it out.")
        self._known: dict[Any, torch.Tensor] = {}

    def prepare_model(self, model: Any) -> list[str]:
        self._model, head = model, super().prepare_model(model)
        if not isinstance(getattr(model.transformer, "final_layernorm", None), torch.nn.LayerNorm):
            raise ConfigError("A probe needs a final LayerNorm, which this model lacks. Use train_only: cls instead.")
        model.train_only(*head)
        return head

    def collate(self, samples: list[Any], count: int) -> Batch:
        return super().collate(samples, count) | {"names": [sample["name"] for sample in samples]}

    def prepare_micro_batch(self, batch: MicroBatch) -> MicroBatch:
        data, known = dict(batch.data), {} if self.config.augment else self._known
        pixels, names = data.pop("pixels"), range(len(data["real"])) if self.config.augment else data["names"]
        if new := [row for row, name in enumerate(names) if name not in known]:
            known.update(zip([names[row] for row in new], self.run.infer(self._encode, pixels[new]), strict=True))
        return dataclasses.replace(batch, data=data | {"features": torch.stack([known[name] for name in names])})

    def _encode(self, model: Any, pixels: torch.Tensor) -> torch.Tensor:
        last = model(self.processor.normalize(pixels), output_hidden_states=True)[-1]
        return last["hidden_states"][:, : max(1, model.config.pre_len)].to("cpu", copy=True)

    def _logits(self, model: Any, batch: Batch) -> torch.Tensor:
        return model.transformer.head(model.transformer.final_layernorm(batch["features"]), {})

    @torch.no_grad()
    def reached(self, step: int) -> None:
        """Standardise, as the MAE paper's batch norm does. It goes into the final norm, so the model stays a ViT."""
        if step:
            return
        config, layout, stream, norm = (
            self.config,
            self.run.layout,
            self.streams["train"],
            self._model.transformer.final_layernorm,
        )
        positions = range(min(_SAMPLES, stream.epoch_size))
        batches = map(
            self.prepare_micro_batch,
            micro_batches(stream, positions, config.batch_size, 1, self.collate, config, layout),
        )
        own = torch.cat([batch.data["features"][batch.data["real"], 0] for batch in batches])
        features = norm(torch.cat(layout.data.gather_objects(own)).to(norm.weight)).float()
        variance, mean = torch.var_mean(features, 0, correction=0)
        spread = (variance + 1e-6).sqrt()
        copy_on_write.overwrite(norm.weight, norm.weight / spread)
        copy_on_write.overwrite(norm.bias, (norm.bias - mean) / spread)
        for layer in (m for m in self._model.mixins["cls"].children() if isinstance(m, torch.nn.Linear)):
            copy_on_write.unshare(layer.bias)
            layer.bias.add_(layer.weight @ mean)  # so that a head which was loaded still gives what it gave
            layer.weight.mul_(spread)
