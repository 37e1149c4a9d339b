"""MAE, the masked autoencoder: a ViT that sees some of an image's patches, and a decoder that predicts the rest."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.checkpoint import Field, HuggingFaceFormat, NameMap, Rows, under
from sat.config import TransformerConfig, setting
from sat.errors import ConfigError, InputError
from sat.hooks import non_conflict
from sat.model.base_model import BaseModel
from sat.model.composite import CompositeConfig, CompositeModel
from sat.model.mixin import BaseMixin
from sat.model.mixins.heads import new_linear
from sat.model.official.blocks import InterpolatedPositionEmbeddingMixin
from sat.model.official.blocks.embeddings import ViTProperty, sequence_of, take_image
from sat.model.official.blocks.hf_fields import LAYER, WORDS
from sat.model.official.vit_model import LIVE_NAMES, VIT_FIELDS, VIT_LAYER, PatchConfig, ViTModel, backbone_rules
from sat.model.output import ModelOutput
from sat.ops.precision import at_least_fp32
from sat.transfers import with_bounds

__all__ = ["MAE", "MAEConfig"]


@dataclass(frozen=True, kw_only=True)
class MAEConfig(PatchConfig, CompositeConfig):
    """MAE's settings. Those that start with `dec_` describe the decoder, and the others the encoder."""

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


class PatchMaskingMixin(BaseMixin):
    """Drops the masked patches from the encoder's input.

    The keyword `visible` [batch, kept] gives the indices of the patches to keep. Without it, all are kept.
    """

    is_backbone = True

    @non_conflict
    def embedding_forward(self, hidden_states: Tensor, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        hidden, visible = old_impl(hidden_states, **kw_args), kw_args.get("visible")
        if visible is None:
            return hidden
        before, patches, after = _split_at_patches(hidden, sequence_of(self))
        return torch.cat([before, patches.gather(1, visible[..., None].expand(-1, -1, hidden.size(2))), after], 1)


class MaskForwardMixin(BaseMixin):
    """Makes a transformer into MAE's decoder, by providing its input and its output head.

    The input is the keyword `encoder_outputs`, projected and put back in order, with a mask token for each hidden
    patch. The output is the predicted pixels of every patch.
    """

    is_backbone = supports_parallelism = True

    def __init__(self, encoder_size: int, hidden_size: int, patch_values: int) -> None:
        super().__init__()
        self.decoder_embed = new_linear(encoder_size, hidden_size, std=0.02)
        self.decoder_pred = new_linear(hidden_size, patch_values, std=0.02)

    def word_embedding_forward(self, input_ids: Tensor, **kw_args: Any) -> Tensor:
        rows, columns = sequence_of(self).grid_of(kw_args["image"])
        before, seen, after = _split_at_patches(self.decoder_embed(kw_args["encoder_outputs"]), sequence_of(self))
        blanks = self.transformer.embed_words(input_ids).to(seen.dtype).expand(len(seen), rows * columns, -1)
        return torch.cat([before, blanks.scatter(1, kw_args["visible"][..., None].expand_as(seen), seen), after], 1)

    def final_forward(self, hidden_states: Tensor, **kw_args: Any) -> Tensor:
        return self.decoder_pred(_split_at_patches(hidden_states, sequence_of(self))[1])


def sine_cosine_positions(sequence: ViTProperty, width: int) -> Tensor:
    """Return MAE's fixed position table [positions, width].

    A patch gets the sines and cosines of its column, and then of its row. Special tokens get zeros.
    """
    rates = 10000 ** -(torch.arange(width // 4, dtype=torch.float64, device="cpu") / (width // 4))
    patches = torch.arange(sequence.num_patches, device="cpu")
    angles = [place[:, None] * rates for place in (patches % sequence.grid_size[1], patches // sequence.grid_size[1])]
    table = torch.cat([wave(angle) for angle in angles for wave in (torch.sin, torch.cos)], 1)
    return torch.nn.functional.pad(table, (0, width % 4, sequence.pre_len, sequence.post_len))


def _split_at_patches(hidden: Tensor, sequence: ViTProperty) -> list[Tensor]:
    """Split a sequence [batch, length, hidden] into the leading special tokens, the patches and the trailing tokens."""
    patches = hidden.size(1) - sequence.pre_len - sequence.post_len
    return list(hidden.split_with_sizes([sequence.pre_len, patches, sequence.post_len], 1))


def _names(config: Any) -> NameMap:
    decoder = {
        WORDS: Rows("mask_token"),
        "transformer.position_embeddings.weight": Rows("decoder_pos_embed"),
        **under(LAYER, "decoder_layers.{i}.", VIT_LAYER),
        "transformer.final_layernorm": "decoder_norm",
        "mixins.mask_forward.decoder_embed": "decoder_embed",
        "mixins.mask_forward.decoder_pred": "decoder_pred",
    }
    rules = under("encoder.", "vit.", backbone_rules("cls_token")) | under("decoder.", "decoder.", decoder)
    # transformers 5 saves the decoder's layers under a name of its own.
    return NameMap(rules, prefix="vit.", spellings={"decoder_encoder.layer": "decoder_layers"}, live=LIVE_NAMES)


_FORMAT = HuggingFaceFormat(
    "vit_mae",
    "ViTMAEForPreTraining",
    [
        *VIT_FIELDS,
        Field("dec_num_layers", "decoder_num_hidden_layers", 8),
        Field("dec_hidden_size", "decoder_hidden_size", 512),
        Field("dec_num_attention_heads", "decoder_num_attention_heads", 16),
        Field("dec_inner_hidden_size", "decoder_intermediate_size", 2048, explicit=True),
        Field("mask_ratio", "mask_ratio", 0.75),
        Field("norm_pix_loss", "norm_pix_loss", False),
    ],
    _names,
    settings={"vocab_size": 1},
)


class MAE(CompositeModel):
    """The masked autoencoder, with the parts `encoder` and `decoder`.

    The encoder is a ViT without a head. Called alone, as `model.encoder(image)`, it sees every patch.
    """

    config: MAEConfig
    config_class = MAEConfig
    architecture_defaults: ClassVar[Mapping[str, Any]] = {"is_causal": False, "hidden_act": "gelu"}
    hugging_face = _FORMAT
    parts: ClassVar[Mapping[str, str]] = {"encoder": "", "decoder": "dec_"}

    def __init__(self, args: Any, params_dtype: torch.dtype = torch.float, **kwargs: Any) -> None:
        super().__init__(args, params_dtype, **kwargs)
        config, values = self.config, self.config.patch_size**2 * self.config.in_channels
        self.encoder = ViTModel(self.part_args("encoder", task_head="none"), **self.part_options)
        self.encoder.add_mixin("masking", PatchMaskingMixin())
        sequence = dataclasses.replace(config.sequence, image_size=config.dec_image_size or config.image_size)
        decoder_args = self.part_args("decoder", vocab_size=1, max_sequence_length=sequence.seq_len)
        self.decoder = BaseModel(decoder_args, **self.part_options)
        vars(self.decoder.transformer)["property"] = sequence
        self.decoder.add_mixin("mask_forward", MaskForwardMixin(config.hidden_size, config.dec_hidden_size, values))
        self.decoder.add_mixin("pos_embedding", InterpolatedPositionEmbeddingMixin())
        for part in (self.encoder, self.decoder):
            table = part.transformer.position_embeddings.weight.requires_grad_(False)
            table.copy_(sine_cosine_positions(sequence_of(part), table.size(1)))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "image_processor" and hasattr(self, "encoder"):  # the encoder can be used and saved alone
            self.encoder.image_processor = value

    def forward(  # type: ignore[override]
        self, image: Any = None, *, mask: Tensor | None = None, noise: Tensor | None = None, **kw_args: Any
    ) -> ModelOutput:
        """Mask some patches of `image`, and return the predicted pixels [batch, patches, patch values] as `out[0]`.

        `mask` [batch, patches] is 1 where a patch is hidden. Without it, the patches with the highest `noise` are
        hidden, and without that, random ones. `out.heads["mask"]` is the mask that was used, and `out[1:]` are the
        decoder's layers.
        """
        (image,) = self.on_device(take_image(image, kw_args))
        rows, columns = self._sequence.grid_of(image, self.config.in_channels)
        visible = self._visible((len(image), rows * columns), mask, noise, image.device)
        encoded = self.encoder(image=image, visible=visible, **kw_args)
        tokens = with_bounds(visible.new_zeros(len(image), 1), 0, 0)
        decoded = self.decoder(tokens, image=image, visible=visible, encoder_outputs=encoded[0], **kw_args)
        hidden = decoded[0].new_ones(len(image), rows * columns).scatter(1, visible, 0)
        return ModelOutput(decoded, self._joined_heads(encoded.heads, decoded.heads) | {"mask": hidden})

    def loss(self, image: Any = None, *, with_heads: bool = False, **kw_args: Any) -> Any:  # type: ignore[override]
        """Return the mean squared error of the predicted pixels, over the hidden patches only."""
        (image,) = self.on_device(take_image(image, kw_args))
        output = self(image, **kw_args)
        hidden = at_least_fp32(output.heads["mask"])
        if not torch.compiler.is_compiling() and not bool(hidden.any()):
            raise InputError("No patch is hidden, so there is no loss. Raise mask_ratio.")
        loss = self.with_loss_terms((self.patch_errors(output[0], image) * hidden).sum() / hidden.sum(), output.heads)
        return (loss, output.heads) if with_heads else loss

    def targets(self, image: Tensor) -> Tensor:
        """Return the values [batch, patches, patch values] that the model should predict for `image`."""
        patches = at_least_fp32(self.patchify(image))
        if not self.config.norm_pix_loss:
            return patches
        mean, std = _mean_and_std(patches)
        return (patches - mean) / std

    def patch_errors(self, prediction: Tensor, image: Tensor) -> Tensor:
        """Return the mean squared error [batch, patches] of each patch of a prediction."""
        return F.mse_loss(at_least_fp32(prediction), self.targets(image), reduction="none").mean(-1)

    def pixels(self, prediction: Tensor, image: Tensor) -> Tensor:
        """Turn a prediction into images [batch, channels, height, width].

        Under `norm_pix_loss` the model predicts normalised patches, so each gets its mean and variance from `image`.
        """
        patches = at_least_fp32(prediction)
        if self.config.norm_pix_loss:
            mean, std = _mean_and_std(at_least_fp32(self.patchify(image)))
            patches = patches * std + mean
        return self.unpatchify(patches, (image.size(2), image.size(3)))

    def patchify(self, image: Tensor) -> Tensor:
        """Cut images [batch, channels, height, width] into [batch, patches, patch values], ordered like predictions."""
        side = self.config.patch_size
        tiles = image.unflatten(3, (-1, side)).unflatten(2, (-1, side))  # [batch, channels, rows, side, columns, side]
        return tiles.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)

    def unpatchify(self, patches: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        """Join patches back into images whose height and width are `size`, or by default the config's."""
        side = self.config.patch_size
        grid = self._sequence.grid_size if size is None else (size[0] // side, size[1] // side)
        pixels = patches.unflatten(2, (side, side, -1)).unflatten(1, grid)
        return pixels.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)

    def current_config(self) -> TransformerConfig:
        """Return the config as the model now stands, including the image size of the decoder's position table."""
        size = sequence_of(self.decoder).image_size  # each part's position table can be resized without the other's
        decoder_size = None if size == self._sequence.image_size else size
        return dataclasses.replace(super().current_config(), dec_image_size=decoder_size)  # type: ignore[call-arg]

    @property
    def _sequence(self) -> ViTProperty:
        return sequence_of(self.encoder)

    def _visible(
        self, shape: tuple[int, int], mask: Tensor | None, noise: Tensor | None, device: torch.device
    ) -> Tensor:
        """Choose the patches that the encoder sees, and return their indices [batch, kept]."""
        order = noise if mask is None else mask
        kept = int(shape[1] * (1 - self.config.mask_ratio))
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


def _mean_and_std(patches: Tensor) -> tuple[Tensor, Tensor]:
    return patches.mean(-1, keepdim=True), (patches.var(-1, keepdim=True) + 1e-6).sqrt()
