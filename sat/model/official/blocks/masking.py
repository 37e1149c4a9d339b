"""Hiding patches from an encoder, and filling their places for a decoder."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sat.hooks import non_conflict
from sat.model.mixin import BaseMixin
from sat.model.mixins.heads import new_linear
from sat.model.official.blocks.patches import ViTProperty, sequence_of


class PatchMaskingMixin(BaseMixin):
    """Keeps the special tokens and the patches that the keyword `visible` [batch, kept] numbers. Without it, all."""

    is_backbone = True

    @non_conflict
    def embedding_forward(self, hidden_states: Tensor, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        hidden, visible = old_impl(hidden_states, **kw_args), kw_args.get("visible")
        if visible is None:
            return hidden
        before, patches, after = _three_runs(hidden, sequence_of(self))
        return torch.cat([before, patches.gather(1, visible[..., None].expand(-1, -1, hidden.size(2))), after], 1)


class MaskForwardMixin(BaseMixin):
    """Puts the keyword `encoder_outputs` back in place among mask tokens, and predicts each patch's pixels."""

    is_backbone = supports_parallelism = True

    def __init__(self, encoder_size: int, hidden_size: int, patch_values: int) -> None:
        super().__init__()
        self.decoder_embed = new_linear(encoder_size, hidden_size, std=0.02)
        self.decoder_pred = new_linear(hidden_size, patch_values, std=0.02)

    def word_embedding_forward(self, input_ids: Tensor, **kw_args: Any) -> Tensor:
        rows, columns = sequence_of(self).grid_of(kw_args["image"])
        before, seen, after = _three_runs(self.decoder_embed(kw_args["encoder_outputs"]), sequence_of(self))
        blanks = self.transformer.embed_words(input_ids).to(seen.dtype).expand(len(seen), rows * columns, -1)
        return torch.cat([before, blanks.scatter(1, kw_args["visible"][..., None].expand_as(seen), seen), after], 1)

    def final_forward(self, hidden_states: Tensor, **kw_args: Any) -> Tensor:
        return self.decoder_pred(_three_runs(hidden_states, sequence_of(self))[1])


def sine_cosine_positions(sequence: ViTProperty, width: int) -> Tensor:
    """[positions, width]: sines and cosines of a patch's column, then of its row. Special tokens get zeros."""
    rates = 10000 ** -(torch.arange(width // 4, dtype=torch.float64, device="cpu") / (width // 4))
    patches = torch.arange(sequence.num_patches, device="cpu")
    angles = [place[:, None] * rates for place in (patches % sequence.grid_size[1], patches // sequence.grid_size[1])]
    table = torch.cat([wave(angle) for angle in angles for wave in (torch.sin, torch.cos)], 1)
    return torch.nn.functional.pad(table, (0, width % 4, sequence.pre_len, sequence.post_len))


def _three_runs(hidden: Tensor, sequence: ViTProperty) -> list[Tensor]:
    patches = hidden.size(1) - sequence.pre_len - sequence.post_len
    return list(hidden.split_with_sizes([sequence.pre_len, patches, sequence.post_len], 1))
