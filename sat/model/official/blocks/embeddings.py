"""Mixins that vary the embeddings: a norm after them, and image patches in place of words.

An image becomes a sequence of leading special tokens, its patches row by row, and trailing special tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sat.config import Config
from sat.errors import ConfigError, InputError, MixinError
from sat.hooks import non_conflict, tokenwise
from sat.model.mixin import BaseMixin
from sat.ops.layernorm import get_norm


class EmbeddingNormMixin(BaseMixin):
    """Applies a norm, of the registered kind `norm`, to the sum of the word and position embeddings."""

    is_backbone = cacheable = supports_packing = supports_parallelism = True

    def __init__(self, hidden_size: int, eps: float = 1e-5, norm: str = "layer") -> None:
        super().__init__()
        self.layernorm = get_norm(norm)(hidden_size, eps=eps)

    @non_conflict
    @tokenwise
    def embedding_forward(self, hidden_states: Tensor, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        return self.layernorm(old_impl(hidden_states, **kw_args))


@dataclass(frozen=True)
class ViTProperty(Config):
    """Describes how an image becomes a sequence: its size, the patch size, and the special tokens around the patches.

    `pre_len` special tokens, such as the class token, come before the patches, and `post_len` after them. A vision
    model keeps this at `transformer.property`, as in SwissArmyTransformer.
    """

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
        """The number of rows and columns of patches in an image of the configured size."""
        sides: Any = self.image_size
        return sides[0] // self.patch_size, sides[1] // self.patch_size

    @property
    def num_patches(self) -> int:
        return self.grid_size[0] * self.grid_size[1]

    @property
    def seq_len(self) -> int:
        """The length of the sequence: all patches, plus the special tokens before and after them."""
        return self.pre_len + self.num_patches + self.post_len

    def grid_of(self, image: Any, channels: int | None = None) -> tuple[int, int]:
        """Return the rows and columns of patches in `image` [batch, channels, height, width], after checking it.

        The image may have any height and width that the patch size divides.
        """
        if isinstance(image, Tensor) and image.dim() == 4 and image.is_floating_point():
            height, width = image.size(2), image.size(3)
            if channels in (None, image.size(1)) and height % self.patch_size == 0 and width % self.patch_size == 0:
                return height // self.patch_size, width // self.patch_size
        found = f"{image.dtype} {list(image.shape)}" if isinstance(image, Tensor) else f"a {type(image).__name__}"
        raise InputError(
            f"image= must be floats of shape [batch, {channels or 'channels'}, height, width], with sides that "
            f"{self.patch_size} divides, but it is {found}. model.image_processor(files) makes it."
        )


def take_image(image: Any, kw_args: dict[str, Any]) -> Any:
    """Return a call's image, given as `image` or transformers' `pixel_values`, which is removed from `kw_args`."""
    pixels = kw_args.pop("pixel_values", None)
    if (image is None) == (pixels is None):
        raise InputError("Pass image= once, of shape [batch, channels, height, width]. model.image_processor makes it.")
    return pixels if image is None else image


def sequence_of(owner: Any) -> ViTProperty:
    """Return the `ViTProperty` of a vision model, given the model or one of its mixins."""
    if not hasattr(owner.transformer, "property"):
        raise MixinError(f"{type(owner).__name__} needs a ViTProperty at model.transformer.property. Set it.")
    return owner.transformer.property


class ImagePatchEmbeddingMixin(BaseMixin):
    """Embeds the patches of the keyword `image` [batch, channels, height, width] with a convolution.

    `input_ids` holds only the special tokens, whose embeddings are put before and after the patches.
    """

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
        if self.transformer.word_embeddings is None:  # the model has no special tokens
            return patches
        special = self.transformer.embed_words(input_ids).expand(len(patches), -1, -1)
        return torch.cat([special[:, : shape.pre_len], patches, special[:, shape.pre_len :]], 1)


class InterpolatedPositionEmbeddingMixin(BaseMixin):
    """Adds a vision model's position table, resized bicubically when the keyword `image` has another size."""

    is_backbone = ignores_weights = True

    def position_embedding_forward(self, position_ids: Tensor, **kw_args: Any) -> Tensor:
        shape = sequence_of(self)
        grid = shape.grid_size if kw_args.get("image") is None else shape.grid_of(kw_args["image"])
        return self._resized(grid)[None]

    def reinit(self, parent_model: Any = None, property: ViTProperty | None = None) -> None:
        """Replace the position table with one resized for `property`, so that it can be trained at the new size."""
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
        """Return the position table [positions, hidden] for this grid of patches. Special tokens keep their rows."""
        table, shape = self.transformer.position_embeddings.weight, sequence_of(self)
        if grid == shape.grid_size:
            return table
        before, patches, after = table.split([shape.pre_len, shape.num_patches, shape.post_len])
        planes = patches.T.unflatten(1, shape.grid_size)[None].float()
        planes = F.interpolate(planes, size=grid, mode="bicubic", align_corners=False)
        return torch.cat([before, planes[0].flatten(1).T.to(table.dtype), after])
