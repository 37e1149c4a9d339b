"""Images as sequences: leading tokens, the patches row by row, trailing tokens."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sat.config import Config
from sat.errors import ConfigError, InputError, MixinError
from sat.model.mixin import BaseMixin


@dataclass(frozen=True)
class ViTProperty(Config):
    """The shape of the sequence. A model keeps it at `transformer.property`."""

    image_size: tuple[int, ...] | int
    patch_size: int
    pre_len: int = 1
    post_len: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        sides = (self.image_size,) if isinstance(self.image_size, int) else self.image_size
        self.force_fields(image_size=sides * 2 if len(sides) == 1 else sides)
        if len(sides) not in (1, 2) or self.patch_size < 1 or any(side < 1 or side % self.patch_size for side in sides):
            raise ConfigError(
                f"image_size {list(sides)} must be a height and a width that patch_size {self.patch_size} divides."
            )

    @property
    def grid_size(self) -> tuple[int, int]:
        sides: Any = self.image_size
        return sides[0] // self.patch_size, sides[1] // self.patch_size

    @property
    def num_patches(self) -> int:
        return self.grid_size[0] * self.grid_size[1]

    @property
    def seq_len(self) -> int:
        return self.pre_len + self.num_patches + self.post_len

    def grid_of(self, image: Any, channels: int | None = None) -> tuple[int, int]:
        """The rows and columns of patches in `image`, which may have any size that the patches divide."""
        if not (isinstance(image, Tensor) and image.dim() == 4 and image.is_floating_point()) or (
            channels not in (None, image.size(1)) or image.size(2) % self.patch_size or image.size(3) % self.patch_size
        ):
            found = f"{image.dtype} {list(image.shape)}" if isinstance(image, Tensor) else f"a {type(image).__name__}"
            raise InputError(
                f"image= must be floats of shape [batch, {channels or 'channels'}, height, width], with sides that "
                f"{self.patch_size} divides, but it is {found}. model.image_processor(files) makes it."
            )
        return image.size(2) // self.patch_size, image.size(3) // self.patch_size


def take_image(image: Any, kw_args: dict[str, Any]) -> Any:
    """`image`, or else the keyword that transformers has for it, which is taken out of `kw_args`."""
    pixels = kw_args.pop("pixel_values", None)
    if (image is None) == (pixels is None):
        raise InputError("Pass image= once, of shape [batch, channels, height, width]. model.image_processor makes it.")
    return pixels if image is None else image


def sequence_of(owner: Any) -> ViTProperty:
    """That of a model, or of the model that a mixin is in."""
    if not hasattr(owner.transformer, "property"):
        raise MixinError(f"{type(owner).__name__} needs a ViTProperty at model.transformer.property. Set it.")
    return owner.transformer.property


class ImagePatchEmbeddingMixin(BaseMixin):
    """Embeds the keyword `image` [batch, channels, height, width] between the special tokens in `input_ids`."""

    is_backbone = supports_parallelism = True

    def __init__(self, in_channels: int, hidden_size: int, property: ViTProperty, *, bias: bool = True) -> None:
        super().__init__()
        self.property = property
        self.proj = nn.Conv2d(in_channels, hidden_size, property.patch_size, property.patch_size, bias=bias)

    def word_embedding_forward(self, input_ids: Tensor, **kw_args: Any) -> Tensor:
        image, shape = kw_args.get("image"), self.property
        shape.grid_of(image, self.proj.in_channels)
        assert image is not None
        if input_ids.size(1) != shape.pre_len + shape.post_len:
            raise InputError(
                f"input_ids must hold the {shape.pre_len + shape.post_len} special tokens of each image, "
                f"but has shape {list(input_ids.shape)}."
            )
        patches = self.proj(image.to(self.proj.weight.dtype)).flatten(2).transpose(1, 2)
        special = self.transformer.embed_words(input_ids).expand(len(patches), -1, -1)
        return torch.cat([special[:, : shape.pre_len], patches, special[:, shape.pre_len :]], 1)


class InterpolatedPositionEmbeddingMixin(BaseMixin):
    """Adds the whole position table, resized bicubically if the keyword `image` has another size."""

    is_backbone = ignores_weights = True

    def position_embedding_forward(self, position_ids: Tensor, **kw_args: Any) -> Tensor:
        shape = sequence_of(self)
        grid = shape.grid_size if kw_args.get("image") is None else shape.grid_of(kw_args["image"])
        return self._resized(grid)[None]

    def reinit(self, parent_model: Any = None, property: ViTProperty | None = None) -> None:
        """With a `property`, resize the table for good, so that it trains at the new size."""
        if property is None:
            return
        old = sequence_of(self)
        if (property.patch_size, property.pre_len, property.post_len) != (old.patch_size, old.pre_len, old.post_len):
            raise ConfigError(f"Only the image size can change, but {old} is to become {property}.")
        trains = self.transformer.position_embeddings.weight.requires_grad
        table = self._resized(property.grid_size).detach().clone()
        self.transformer.position_embeddings = nn.Embedding.from_pretrained(table, freeze=not trains)
        vars(self.transformer)["property"] = property

    def _resized(self, grid: tuple[int, int]) -> Tensor:
        table, shape = self.transformer.position_embeddings.weight, sequence_of(self)
        if grid == shape.grid_size:
            return table
        before, patches, after = table.split([shape.pre_len, shape.num_patches, shape.post_len])
        planes = patches.T.unflatten(1, shape.grid_size)[None].float()
        planes = F.interpolate(planes, size=grid, mode="bicubic", align_corners=False)
        return torch.cat([before, planes[0].flatten(1).T.to(table.dtype), after])
