"""`task: mae`, which pretrains a masked autoencoder on images."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sat.data_utils import Stream
from sat.errors import ConfigError
from sat.evaluation.reconstruction import mask_noise, panels_of, picture_of, write_png
from sat.model.base_model import BaseModel
from sat.model.official.blocks.embeddings import sequence_of
from sat.model.official.mae_model import MAE, MAEConfig
from sat.model.official.vit_model import ViTModel
from sat.model.ownership import plain_path
from sat.model.pretrained.reader import StoredCheckpoint
from sat.training.config import MaskedImageConfig
from sat.training.tasks.images import Batch, ImageTask, check_encoder_transfer, load_at_image_size


class MAETask(ImageTask):
    """Masked autoencoding: the encoder sees some patches of an image, and the decoder predicts the others' pixels."""

    name = "mae"
    config_class = MaskedImageConfig
    model_config_class = MAEConfig
    output_files = ("reconstructions",)
    never_trained = ("encoder.transformer.position_embeddings", "decoder.transformer.position_embeddings")

    def load_stored_model(
        self, stored: StoredCheckpoint, changes: dict[str, Any], load: Callable[..., BaseModel]
    ) -> BaseModel:
        """Load an MAE. A ViT, or an MAE's encoder that was saved alone, gets a new decoder."""
        cls = stored.model_class()
        if issubclass(cls, ViTModel):
            check_encoder_transfer(stored, MAE, changes)
            return load_at_image_size(changes, partial(load, MAE, _into="encoder.", _new=("decoder.",)))
        _check_class(cls)
        has_decoder = any(key.startswith("decoder.") for key in stored.shards[0])
        return load_at_image_size(changes, partial(load, cls, _new=() if has_decoder else ("decoder.",)))

    def prepare_model(self, model: Any) -> list[str]:
        _check_class(type(model))
        self._num_patches, ratio = sequence_of(model.encoder).num_patches, model.config.mask_ratio
        seen = int(self._num_patches * (1 - ratio))
        if not 0 < seen < self._num_patches:
            raise ConfigError(
                f"With a mask_ratio of {ratio:g} the encoder sees {seen} of {self._num_patches} patches. "
                "It must see some and not all: set model.mask_ratio, usually to 0.75."
            )
        self.set_up_processor(model)
        return []

    def open_data(self, model: BaseModel) -> None:
        # This check is not in `prepare_model` because the config's freezing comes after that.
        origin, name = model.provenance.origin, "decoder.mixins.mask_forward.decoder_pred.weight"
        frozen = {plain_path(path) for path, parameter in model.named_parameters() if not parameter.requires_grad}
        if origin and name in frozen and name not in origin.loaded:
            raise ConfigError(
                f"The decoder is new, since {origin.place} has none, and it would stay random. "
                "Add decoder to train_only, or take it out of freeze."
            )
        super().open_data(model)

    def collate(self, samples: list[Any], count: int) -> Batch:
        noise = mask_noise([sample["seed"] for sample in samples], self._num_patches)
        return super().collate(samples, count) | {"noise": noise}

    def loss(self, model: Any, batch: Batch) -> tuple[torch.Tensor, dict[str, Any]]:
        total, _, _ = self._reconstruct(model, batch)
        return total, {}

    def evaluate(self, model: Any, batch: Batch) -> dict[str, Any]:
        """Return the loss, and as `baseline` the loss of a trivial prediction.

        That is each patch's mean if the targets are normalised, and otherwise the mean colour of the visible patches.
        """
        total, image, masked = self._reconstruct(model, batch)
        visible = (1 - masked)[..., None, None]
        patches = model.patchify(image).unflatten(2, (-1, image.size(1)))  # [batch, patches, pixels, channels]
        colour = (patches * visible).sum(1, keepdim=True).mean(2, keepdim=True) / visible.sum(1, keepdim=True)
        guess = colour.expand_as(patches).flatten(2)
        if model.config.norm_pix_loss:
            guess = torch.zeros_like(guess)
        baseline = _masked_loss(model.patch_errors(guess, image), masked, batch["real"])
        return {"weight": self.weight(batch), "loss": float(total), "baseline": float(baseline)}

    def _reconstruct(self, model: MAE, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the summed loss, the normalised images, and the mask [batch, patches], which is 1 where masked."""
        image = self.processor.normalize(batch["pixels"])
        output = model(image, noise=batch["noise"])
        masked, real = output.heads["mask"].float(), batch["real"]
        total = _masked_loss(model.patch_errors(output[0], image), masked, real)
        return total + model.with_loss_terms(total.new_zeros(()), output.heads) * real.sum(), image, masked

    def illustrate(self, step: int) -> None:
        """Draw reconstructions of the same images under the same masks, from the validation data if there is any."""
        if self.run.folder is None or not self.config.reconstructions:
            return
        world = self.run.layout.world
        stream = Stream(self.datasets["valid"] or self.datasets["train"], seed=self.config.seed)
        count = min(self.config.reconstructions, stream.epoch_size)
        samples = world.together(lambda: [stream[position] for position in range(count)])
        samples = [sample for sample in samples if not sample["problem"]]
        if not samples:
            return

        def predict(model: MAE, batch: Batch) -> Any:
            return panels_of(model, self.processor.normalize(batch["pixels"]), batch["noise"])

        panels = self.run.infer(predict, self.collate(samples, len(samples)))
        path = self.run.folder / "reconstructions" / f"step_{step:06d}.png"
        world.on_first(lambda: write_png(picture_of(panels, self.processor), path, True))


def _masked_loss(errors: torch.Tensor, masked: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """Average `errors` [batch, patches] over each image's masked patches, and sum over the `real` images."""
    return ((errors * masked).sum(1) / masked.sum(1) * real).sum()


def _check_class(cls: type) -> None:
    if not issubclass(cls, MAE):
        raise ConfigError(
            f"task: mae trains an MAE, and {cls.__name__} is none. Name an MAE or a ViT as the model, or build "
            "one with {model_class: MAE, ...}."
        )
