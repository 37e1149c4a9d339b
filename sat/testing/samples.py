"""Random inputs for any kind of model: text, images, or both."""

from typing import Any

import torch

from sat.model.base_model import BaseModel
from sat.model.official.clip_model import CLIP
from sat.model.official.encoder_decoder_model import EncoderDecoderModel
from sat.model.official.mae_model import MAE


def reads_text(model: BaseModel) -> bool:
    """Whether a model with one transformer takes a sequence of tokens, and not the patches of an image."""
    return not hasattr(model.transformer, "property")


def token_batch(model: BaseModel) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids [2, length], and a mask that pads the first row on the left."""
    length, device = min(12, model.longest_input() or 12), model.device
    ids = torch.randint(model.config.vocab_size, (2, length), generator=_generator()).to(device)
    return ids, torch.arange(length, device=device) >= torch.tensor([[length // 4], [0]], device=device)


def source_for(model: BaseModel) -> dict[str, Any]:
    """What a decoder with cross attention needs beside its ids."""
    if not model.config.is_decoder:
        return {}
    width = model.config.cross_attn_hidden_size or model.config.hidden_size
    return {"encoder_outputs": torch.randn(2, 5, width, generator=_generator()).to(model.first_weight())}


def inputs_for(model: BaseModel, is_padded: bool) -> dict[str, Any]:
    """The keywords of one call of the whole model, with a batch of 2."""
    inputs: dict[str, Any] = {}
    texts = [leaf for leaf in model.leaf_models() if reads_text(leaf)]
    if texts:
        ids, mask = token_batch(texts[0])
        inputs |= {"input_ids": ids, "attention_mask": mask if is_padded else None}
    if pictures := [leaf for leaf in model.leaf_models() if not reads_text(leaf)]:
        sequence = pictures[0].transformer.property
        shape = (2, getattr(pictures[0].config, "in_channels", 3), *sequence.image_size)
        inputs["image"] = torch.randn(shape, generator=_generator()).to(model.first_weight())
    if isinstance(model, MAE):
        inputs["noise"] = torch.rand(2, sequence.num_patches, generator=_generator()).to(model.device)
    if isinstance(model, CLIP) and (end := model.config.eos_token_id) is not None:
        inputs["input_ids"][:, -1] = end if isinstance(end, int) else end[0]
    if isinstance(model, EncoderDecoderModel):
        inputs["decoder_input_ids"] = token_batch(model.decoder)[0].flip(0)[:, 1:]
    return inputs if model.part_names else inputs | source_for(model)


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)
