"""MAE: a ViT that sees some of an image's patches, and a small decoder that predicts the others."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.config import TransformerConfig, setting
from sat.errors import ConfigError, InputError
from sat.model.base_model import BaseModel
from sat.model.composite import CompositeConfig, CompositeModel
from sat.model.official.blocks import InterpolatedPositionEmbeddingMixin
from sat.model.official.blocks.masking import MaskForwardMixin, PatchMaskingMixin, sine_cosine_positions
from sat.model.official.blocks.patches import ViTProperty, sequence_of, take_image
from sat.model.official.formats.mae import MAE_FORMAT
from sat.model.official.vit_model import PatchConfig, ViTModel
from sat.model.output import ModelOutput
from sat.ops.precision import at_least_fp32

__all__ = ["MAE", "MAEConfig"]


@dataclass(frozen=True, kw_only=True)
class MAEConfig(PatchConfig, CompositeConfig):
    _prefixes = ("dec_",)

    layernorm_epsilon: float = setting(1e-6, "epsilon of every norm", low=0)
    dec_num_layers: int = setting(8, "layers of the decoder", low=1)
    dec_hidden_size: int = setting(512, "width of the decoder", low=1)
    dec_num_attention_heads: int = setting(16, "heads of the decoder", low=1)
    dec_inner_hidden_size: int | None = setting(None, "width of the decoder's MLP (default: 4 x its width)", low=1)
    dec_image_size: tuple[int, ...] | int | None = setting(
        None, "what its position table is for (default: image_size)", flag=False
    )
    mask_ratio: float = setting(0.75, "share of the patches that the encoder does not see", low=0, high=1)
    norm_pix_loss: bool = setting(False, "predict each patch's pixels at a mean of 0 and a variance of 1")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.norm_pix_loss and self.patch_size**2 * self.in_channels < 2:
            raise ConfigError("A patch of one value has no variance for norm_pix_loss. Raise patch_size.")


class MAE(CompositeModel):
    """`encoder` is a ViT without a head: `model.encoder(image)` sees every patch."""

    config: MAEConfig
    config_class = MAEConfig
    architecture_defaults: ClassVar[Mapping[str, Any]] = {"is_causal": False, "hidden_act": "gelu"}
    hugging_face = MAE_FORMAT
    parts: ClassVar[Mapping[str, str]] = {"encoder": "", "decoder": "dec_"}

    def __init__(self, args: Any, params_dtype: torch.dtype = torch.float, **kwargs: Any) -> None:
        super().__init__(args, params_dtype, **kwargs)
        config, values = self.config, self.config.patch_size**2 * self.config.in_channels
        self.encoder = ViTModel(self.part_args("encoder", task_head="none"), **self.part_options)
        self.encoder.add_mixin("masking", PatchMaskingMixin())
        sequence = dataclasses.replace(config.sequence, image_size=config.dec_image_size or config.image_size)
        own = self.part_args("decoder", vocab_size=1, max_sequence_length=sequence.seq_len)
        self.decoder = BaseModel(own, **self.part_options)
        vars(self.decoder.transformer)["property"] = sequence
        self.decoder.add_mixin("mask_forward", MaskForwardMixin(config.hidden_size, config.dec_hidden_size, values))
        self.decoder.add_mixin("pos_embedding", InterpolatedPositionEmbeddingMixin())
        for part in (self.encoder, self.decoder):
            table = part.transformer.position_embeddings.weight.requires_grad_(False)
            table.copy_(sine_cosine_positions(sequence_of(part), table.size(1)))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "image_processor" and hasattr(self, "encoder"):  # which can be used and saved alone
            self.encoder.image_processor = value

    def forward(  # type: ignore[override]
        self, image: Any = None, *, mask: Tensor | None = None, noise: Tensor | None = None, **kw_args: Any
    ) -> ModelOutput:
        """The predicted pixels [batch, patches, patch values], then the decoder's layers. `heads` has the "mask".

        `mask` [batch, patches] is 1 where a patch is hidden. Without it the patches with the highest `noise` are, by
        default at random.
        """
        (image,) = self.on_device(take_image(image, kw_args))
        rows, columns = self._sequence.grid_of(image, self.config.in_channels)
        visible = self._visible((len(image), rows * columns), mask, noise, image.device)
        encoded = self.encoder(image=image, visible=visible, **kw_args)
        tokens = visible.new_zeros(len(image), 1)
        decoded = self.decoder(tokens, image=image, visible=visible, encoder_outputs=encoded[0], **kw_args)
        hidden = decoded[0].new_ones(len(image), rows * columns).scatter(1, visible, 0)
        return ModelOutput(decoded, self._joined_heads(encoded.heads, decoded.heads) | {"mask": hidden})

    def loss(self, image: Any = None, *, with_heads: bool = False, **kw_args: Any) -> Any:  # type: ignore[override]
        """The mean squared error over the hidden patches."""
        (image,) = self.on_device(take_image(image, kw_args))
        output = self(image, **kw_args)
        hidden = at_least_fp32(output.heads["mask"])
        if not torch.compiler.is_compiling() and not bool(hidden.any()):
            raise InputError("No patch is hidden, so there is no loss. Raise mask_ratio.")
        loss = self.with_loss_terms((self.patch_errors(output[0], image) * hidden).sum() / hidden.sum(), output.heads)
        return (loss, output.heads) if with_heads else loss

    def targets(self, image: Tensor) -> Tensor:
        """What a perfect model would predict: [batch, patches, patch values], in at least fp32."""
        patches = at_least_fp32(self.patchify(image))
        if not self.config.norm_pix_loss:
            return patches
        mean, spread = _statistics(patches)
        return (patches - mean) / spread

    def patch_errors(self, prediction: Tensor, image: Tensor) -> Tensor:
        """The mean squared error [batch, patches] in each patch."""
        return F.mse_loss(at_least_fp32(prediction), self.targets(image), reduction="none").mean(-1)

    def pixels(self, prediction: Tensor, image: Tensor) -> Tensor:
        """A prediction as an image. With `norm_pix_loss`, each patch gets its true mean and variance from `image`."""
        patches = at_least_fp32(prediction)
        if self.config.norm_pix_loss:
            mean, spread = _statistics(at_least_fp32(self.patchify(image)))
            patches = patches * spread + mean
        return self.unpatchify(patches, (image.size(2), image.size(3)))

    def patchify(self, image: Tensor) -> Tensor:
        """[batch, channels, height, width] to [batch, patches, patch values], in the order of the predictions."""
        side = self.config.patch_size
        return (
            image.unflatten(3, (-1, side)).unflatten(2, (-1, side)).permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)
        )

    def unpatchify(self, patches: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        """Undoes `patchify`, for images of this height and width; by default, the config's."""
        side = self.config.patch_size
        grid = self._sequence.grid_size if size is None else (size[0] // side, size[1] // side)
        pixels = patches.unflatten(2, (side, side, -1)).unflatten(1, grid)
        return pixels.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)

    def current_config(self) -> TransformerConfig:
        size = sequence_of(self.decoder).image_size  # each part's position table can be resized without the other's
        own = None if size == self._sequence.image_size else size
        return dataclasses.replace(super().current_config(), dec_image_size=own)  # type: ignore[call-arg]

    @property
    def _sequence(self) -> ViTProperty:
        return sequence_of(self.encoder)

    def _visible(
        self, shape: tuple[int, int], mask: Tensor | None, noise: Tensor | None, device: torch.device
    ) -> Tensor:
        """The numbers [batch, kept] of the patches that the encoder sees."""
        order, kept = noise if mask is None else mask, int(shape[1] * (1 - self.config.mask_ratio))
        if order is None:  # the ranks of a split model must hide the same patches
            order = self.transformer.parallel_group.broadcast(torch.rand(shape, device=device))
        elif order.shape != shape or (mask is not None and noise is not None):
            raise InputError(f"Pass either mask or noise, of shape {list(shape)}. Got {list(order.shape)}.")
        if mask is not None:
            counts = (mask == 0).sum(1)
            if not bool(((mask == 0) | (mask == 1)).all() & (counts == counts[0]).all()):
                raise InputError("mask must hold 0 and 1, and hide as many patches in each image.")
            kept = int(counts[0])
        if kept == 0:
            raise InputError(f"All {shape[1]} patches would be hidden. Lower mask_ratio, or pass another mask.")
        return at_least_fp32(order.to(device)).argsort(dim=1, stable=True)[:, :kept]


def _statistics(patches: Tensor) -> tuple[Tensor, Tensor]:
    return patches.mean(-1, keepdim=True), (patches.var(-1, keepdim=True) + 1e-6).sqrt()
