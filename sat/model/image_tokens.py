"""`ImageTokensMixin`, the base class of every mixin by which a language model reads images."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.errors import InputError
from sat.hooks import non_conflict
from sat.images.image_input import ImageInput, tiles_in_a_row
from sat.model.core import HookedModel
from sat.model.mixin import BaseMixin
from sat.ops.lazy_tensor import can_read

#: Generation encodes this many tiles at a time, which bounds the memory of a batch with many images.
_TILES_AT_A_TIME = 4


class ImageTokensMixin(BaseMixin):
    """Replaces the embeddings of a prompt's image tokens with the features of its images.

    A subclass defines `encode`. With that and an `image_processor`, any decoder takes images in its messages, for
    generation and for training. The sequence keeps its length, so masks, packing and the cache work as for text.

    A call passes `image` [tiles, channels, height, width], with the tiles of all rows in the order of their tokens.
    `image_mask` [batch, length] says which positions they fill. By default those are the ones that hold `token_id`.
    """

    cacheable = supports_packing = True
    #: Returns an image's text in the prompt, given that of one tile and the rows and columns of its tiles.
    layout = staticmethod(tiles_in_a_row)

    def __init__(self, token_id: int, tokens_per_tile: int) -> None:
        super().__init__()
        self.token_id, self.tokens_per_tile = token_id, tokens_per_tile

    def encode(self, tiles: Tensor) -> Tensor:
        """Return the features [tiles, tokens_per_tile, hidden] of `tiles` [tiles, channels, height, width]."""
        raise NotImplementedError

    @property
    def recomputes(self) -> bool:
        """Whether the model recomputes layers in the backward pass. Pass it to a tower as `recompute_layers`."""
        blocks = self.transformer.blocks(range(len(self.transformer.layers)))
        return any(is_recomputed for _, is_recomputed in blocks)

    @non_conflict
    def word_embedding_forward(
        self,
        input_ids: Tensor | None,
        old_impl: Callable[..., Tensor],
        image: Tensor | None = None,
        pixel_values: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
        image_mask: Tensor | None = None,
        image_states: Tensor | None = None,
        **kw_args: Any,
    ) -> Tensor:
        words = old_impl(input_ids, **kw_args)
        if image_states is not None and image_mask is not None:
            cache = kw_args.get("kv_cache")
            return _with_prompt_images(words, image_states, image_mask, 0 if cache is None else cache.length)
        if image is None and pixel_values is None:
            return words
        if image_mask is None:
            image_mask = self._image_tokens(input_ids, kw_args.get("real_tokens"))
        image_mask = image_mask.to(words.device, torch.bool)
        states = self._states(_given_once(image, pixel_values), pixel_attention_mask, image_mask, None)
        return torch.where(image_mask[..., None], states.to(words.dtype), words)

    def encode_prompts(self, input_ids: Tensor, real: Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
        """Return generation's keywords with any images replaced by their features, so that `encode` runs only once.

        The features `image_states` [batch, length, hidden] line up with the padded prompts. So they follow their rows
        as any keyword does, and an image token that the model writes later gets none.
        """
        keywords = dict(keywords)
        image, pixel_values = keywords.pop("image", None), keywords.pop("pixel_values", None)
        pixel_mask = keywords.pop("pixel_attention_mask", None)
        if image is None and pixel_values is None:
            return keywords
        mask = keywords.get("image_mask")
        mask = self._image_tokens(input_ids, real) if mask is None else mask.to(input_ids.device, torch.bool)
        if mask.shape != input_ids.shape:
            raise InputError(f"image_mask must be like the left-padded prompts, {list(input_ids.shape)}.")
        states = self._states(_given_once(image, pixel_values), pixel_mask, mask, _TILES_AT_A_TIME)
        return keywords | {"image_states": states, "image_mask": mask}

    def _image_tokens(self, input_ids: Tensor | None, real: Tensor | None) -> Tensor:
        if input_ids is None:
            raise InputError("With inputs_embeds, no token shows where the images go. Pass image_mask [batch, length].")
        is_image = input_ids == self.token_id
        return is_image if real is None else is_image & real

    def _states(self, image: Tensor, pixel_mask: Tensor | None, mask: Tensor, at_a_time: int | None) -> Tensor:
        """Return [batch, length, hidden] with the images' features, in order, where `mask` is true.

        transformers pads each row's tiles to one number, as [batch, tiles, ...], with tiles of zeros. Those are encoded
        too and then moved to the end, since leaving them out would make a shape depend on the data.
        """
        tiles = image.flatten(0, -4).to(mask.device)
        is_padding = ~tiles.flatten(1).any(1) if image.dim() == 5 else None
        if can_read(mask):
            self._check_count(len(tiles) - (0 if is_padding is None else int(is_padding.sum())), int(mask.sum()))
            if pixel_mask is not None:
                _check_tiles_are_whole(pixel_mask)
        features = torch.cat([self.encode(part) for part in tiles.split(at_a_time or len(tiles))])
        if features.dim() != 3 or features.size(1) != self.tokens_per_tile:
            raise InputError(
                f"Tiles of shape {list(tiles.shape)} give features of shape {list(features.shape)}, but each should "
                f"fill {self.tokens_per_tile} tokens. Make them with model.image_processor."
            )
        if is_padding is not None:
            features = features[is_padding.int().argsort(stable=True)]
        numbers = (mask.flatten().cumsum(0) - 1).clamp(min=0).view_as(mask)
        return F.embedding(numbers, features.flatten(0, 1))

    def _check_count(self, tiles: int, tokens: int) -> None:
        if tokens != tiles * self.tokens_per_tile:
            raise InputError(
                f"The input has {tokens} image tokens (id {self.token_id}), but its {tiles} images or tiles fill "
                f"{tiles * self.tokens_per_tile}, {self.tokens_per_tile} each. Put the images into chat messages, "
                "which gives each its tokens."
            )


def _given_once(image: Any, pixel_values: Any) -> Tensor:
    tiles = pixel_values if image is None else image
    is_valid = isinstance(tiles, Tensor) and tiles.dim() in (4, 5) and tiles.numel() > 0
    if not is_valid or (image is not None and pixel_values is not None):
        raise InputError(
            "Pass image= once, of shape [tiles, channels, height, width]. model.image_processor makes it. A path or "
            'a PIL image goes into a message: {"type": "image", "image": ...}.'
        )
    return tiles


def _check_tiles_are_whole(pixel_mask: Tensor) -> None:
    shown = pixel_mask.flatten(-2).bool()
    if bool((shown.any(-1) != shown.all(-1)).any()):
        raise InputError("pixel_attention_mask hides a part of a tile, which sat does not implement. Resize the image.")


def _with_prompt_images(words: Tensor, states: Tensor, mask: Tensor, start: int) -> Tensor:
    """Put the features of the prompts' images into `words`, the embeddings of the positions from `start` on."""
    count = min(mask.size(1) - start, words.size(1))
    if count <= 0:  # a decoding step
        return words
    columns = slice(start, start + count)
    filled = torch.where(mask[:, columns, None], states[:, columns].to(words.dtype), words[:, :count])
    return torch.cat([filled, words[:, count:]], 1)


def image_mixin_of(model: HookedModel) -> ImageTokensMixin | None:
    """Return the mixin by which a language model reads images, or None if it reads only text."""
    return next((mixin for mixin in model.mixins.values() if isinstance(mixin, ImageTokensMixin)), None)


def image_input_of(model: HookedModel) -> ImageInput | None:
    """Return how a language model takes images, or None if it reads only text."""
    mixin = image_mixin_of(model)
    if mixin is None:
        return None
    return ImageInput(model.image_processor, mixin.token_id, mixin.tokens_per_tile, mixin.layout)
