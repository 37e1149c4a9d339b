"""The arguments of one call of a model: which of them hold the tokens, and which belong on the model's device."""

from dataclasses import dataclass
from typing import Any

import torch

from sat.errors import InputError
from sat.hooks.plan import HookPlan

#: The keywords whose tensors follow the model. A mask is moved by whoever reads it, since reading it on the CPU spares
#: a wait for the device. Any other keyword is a hook's own, which may want it where it is.
_MOVED = (
    *("labels", "shift_labels", "inputs_embeds", "decoder_inputs_embeds", "token_type_ids"),
    *("image", "pixel_values", "encoder_outputs"),
)


@dataclass(frozen=True)
class Call:
    """What `forward` was given."""

    input_ids: torch.Tensor | None
    position_ids: torch.Tensor | None
    attention_mask: Any
    keywords: dict[str, Any]
    output_hidden_states: bool


def to_device(value: Any, device: torch.device) -> Any:
    """A tensor on the CPU, or those among a dict of keywords, on `device`. Anything else is left alone."""
    if isinstance(value, dict):
        return {key: to_device(item, device) if key in _MOVED else item for key, item in value.items()}
    return value.to(device) if isinstance(value, torch.Tensor) and value.is_cpu else value


def tokens_of(input_ids: object, keywords: dict[str, Any]) -> torch.Tensor:
    """The tensor [batch, length, ...] that holds a call's tokens: the ids, or else `inputs_embeds`."""
    if input_ids is None and (embeddings := keywords.get("inputs_embeds")) is not None:
        if not isinstance(embeddings, torch.Tensor) or embeddings.dim() != 3 or not embeddings.is_floating_point():
            raise InputError("inputs_embeds must be a tensor of floats, of shape [batch, length, hidden_size].")
        return embeddings
    if not isinstance(input_ids, torch.Tensor):
        raise InputError(
            f"input_ids must be a tensor of shape [batch, length], but it is a {type(input_ids).__name__}."
        )
    if input_ids.dim() < 2 or input_ids.size(0) == 0:
        raise InputError(
            f"input_ids must be a tensor of shape [batch, length], but it has shape {list(input_ids.shape)}."
        )
    return input_ids


def has_embedding_hook(plan: HookPlan) -> bool:
    """Whether a hook beyond the architecture's own makes the embeddings, and so may have a use for `inputs_embeds`."""
    links = (link for point in ("word_embedding_forward", "embedding_forward") for link in plan.chain(point).links)
    return any(not link.traits.is_backbone for link in links)


def check_embeddings(plan: HookPlan, input_ids: object, keywords: dict[str, Any]) -> None:
    if input_ids is not None and keywords.get("inputs_embeds") is not None and not has_embedding_hook(plan):
        raise InputError(
            "This call has both input_ids and inputs_embeds, and no word_embedding_forward hook that could combine "
            "them. Pass only one."
        )
