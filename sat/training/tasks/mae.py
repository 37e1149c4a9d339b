"""Predicting the hidden patches of images."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from sat.config import setting
from sat.data_utils import Stream
from sat.errors import ConfigError
from sat.evaluation.reconstruction import mask_noise, panels_of, picture_of, write_png
from sat.model.base_model import BaseModel
from sat.model.official.blocks.embeddings import sequence_of
from sat.model.official.mae_model import MAE, MAEConfig
from sat.model.official.vit_model import ViTModel
from sat.model.ownership import plain_path
from sat.model.pretrained.reader import StoredCheckpoint
from sat.training.tasks.images import Batch, ImageConfig, ImageTask, check_conversion


@dataclass(frozen=True, kw_only=True)
class MaskedImageConfig(ImageConfig):
    _model_config = MAEConfig

    reconstructions: int = setting(8, "images in the picture that each validation writes; 0 writes none", low=0)


class MAETask(ImageTask):
    name, config_class = "mae", MaskedImageConfig
    never_trained = ("encoder.transformer.position_embeddings", "decoder.transformer.position_embeddings")

    def load_stored_model(
        self, stored: StoredCheckpoint, changes: dict[str, Any], load: Callable[..., BaseModel]
    ) -> BaseModel:
        """A ViT, or an MAE's encoder that was saved alone, gets a new decoder."""
        cls = stored.model_class()
        if issubclass(cls, ViTModel):
            check_conversion(stored, MAE, changes)
            return self._at_size(changes, partial(load, MAE, _into="encoder.", _new=("decoder.",)))
        _check_class(cls)
        has_decoder = any(key.startswith("decoder.") for key in stored.shards[0])
        return self._at_size(changes, partial(load, cls, _new=() if has_decoder else ("decoder.",)))

    def prepare_model(self, model: Any) -> list[str]:
        _check_class(type(model))
        self._patches, ratio = sequence_of(model.encoder).num_patches, model.config.mask_ratio
        if not 0 < (seen := int(self._patches * (1 - ratio))) < self._patches:
            raise ConfigError(
                f"With a mask_ratio of {ratio:g} the encoder sees {seen} of {self._patches} patches. "
                "It must see some and not all: set model.mask_ratio, usually to 0.75."
            )
        self._prepare_processor(model)
        return []

    def open_data(self, model: BaseModel) -> None:
        """Only by now is it settled what trains."""
        weights = {plain_path(name): parameter for name, parameter in model.named_parameters()}
        last = "decoder.mixins.mask_forward.decoder_pred.weight"
        if (
            model.provenance.origin
            and last in weights
            and last not in model.provenance.origin.loaded
            and not weights[last].requires_grad
        ):
            raise ConfigError(
                f"The decoder is new, since {model.provenance.origin.place} has none, and it would stay random. "
                "Add decoder to train_only, or take it out of freeze."
            )
        super().open_data(model)

    def collate(self, samples: list[Any], count: int) -> Batch:
        return super().collate(samples, count) | {"noise": mask_noise([s["seed"] for s in samples], self._patches)}

    def loss(self, model: Any, batch: Batch) -> tuple[torch.Tensor, dict[str, Any]]:
        return self._errors(model, batch)[0], {}

    def evaluate(self, model: Any, batch: Batch) -> dict[str, Any]:
        """`baseline` is the loss of predicting the mean: of each patch if the targets are normalised, and otherwise
        the mean colour of what the encoder sees."""
        total, image, hidden = self._errors(model, batch)
        seen = (1 - hidden)[..., None, None]
        patches = model.patchify(image).unflatten(2, (-1, image.size(1)))
        colour = (patches * seen).sum(1, keepdim=True).mean(2, keepdim=True) / seen.sum(1, keepdim=True)
        guess = colour.expand_as(patches).flatten(2) * (not model.config.norm_pix_loss)
        baseline = _summed(model.patch_errors(guess, image), hidden, batch["real"])
        return {"weight": self.weight(batch), "loss": float(total), "baseline": float(baseline)}

    def _errors(self, model: MAE, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The summed loss, the images and the mask."""
        image = self.processor.normalize(batch["pixels"])
        output = model(image, noise=batch["noise"])
        hidden, real = output.heads["mask"].float(), batch["real"]
        total = _summed(model.patch_errors(output[0], image), hidden, real)
        return total + model.with_loss_terms(total.new_zeros(()), output.heads) * real.sum(), image, hidden

    def illustrate(self, step: int) -> None:
        """The same images under the same masks each time: from the validation data, if there is any."""
        if self.run.folder is None or not self.config.reconstructions:
            return
        stream = Stream(self.datasets["valid"] or self.datasets["train"], seed=self.config.seed)
        places = range(min(self.config.reconstructions, stream.epoch_size))
        samples = self.run.layout.world.together(lambda: [stream[at] for at in places])
        if not (samples := [sample for sample in samples if not sample["problem"]]):
            return

        def predict(model: MAE, batch: Batch) -> Any:
            return panels_of(model, self.processor.normalize(batch["pixels"]), batch["noise"])

        panels = self.run.infer(predict, self.collate(samples, len(samples)))
        path = self.run.folder / "reconstructions" / f"step_{step:06d}.png"
        self.run.layout.world.on_first(lambda: write_png(picture_of(panels, self.processor), path, True))


def _summed(errors: torch.Tensor, hidden: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """Each real image's mean over its hidden patches, summed."""
    return ((errors * hidden).sum(1) / hidden.sum(1) * real).sum()


def _check_class(cls: type) -> None:
    if not issubclass(cls, MAE):
        raise ConfigError(
            f"task: mae trains an MAE, and {cls.__name__} is none. Name an MAE or a ViT as the model, or build "
            "one with {model_class: MAE, ...}."
        )
