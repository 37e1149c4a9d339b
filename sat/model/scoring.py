"""Next-token loss and log-probabilities, by the cheapest route that a model's hooks allow."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint

from sat.errors import InputError, warn
from sat.model import routes
from sat.ops import masks
from sat.ops.log_probs import chunk_rows, target_log_probs

if TYPE_CHECKING:
    from sat.model.base_model import BaseModel

IGNORED = -100


def loss(
    model: "BaseModel",
    input_ids: torch.Tensor,
    labels: torch.Tensor | None,
    position_ids: Any,
    mask: Any,
    extra: dict[str, Any],
) -> torch.Tensor:
    total, targets = _score(model, input_ids, labels, position_ids, mask, extra, summed=True)
    return -total / (targets != IGNORED).sum().clamp(min=1)


def log_probs(
    model: "BaseModel",
    input_ids: torch.Tensor,
    labels: torch.Tensor | None,
    position_ids: Any,
    mask: Any,
    extra: dict[str, Any],
) -> torch.Tensor:
    return _score(model, input_ids, labels, position_ids, mask, extra, summed=False)[0]


def full_logits(
    model: "BaseModel", input_ids: torch.Tensor, position_ids: Any, meaning: Any, extra: dict[str, Any]
) -> torch.Tensor:
    """Logits [batch, length, vocabulary] by calling the model as its user would."""
    cache, length = extra.get("kv_cache"), input_ids.size(1)
    if position_ids is None:
        position_ids = masks.default_positions(meaning, length, 0 if cache is None else cache.length, input_ids.device)
    if isinstance(meaning, masks.Padding):
        meaning = -1 if meaning.real is None else masks.padding_pattern(meaning, length)
    if model.transformer.parallel_output:
        extra = extra | {"parallel_output": False}
    output = model(input_ids, position_ids=position_ids, attention_mask=meaning, **extra)
    return checked_logits(model, output if isinstance(output, torch.Tensor) else output[0])


def checked_logits(model: "BaseModel", logits: Any) -> torch.Tensor:
    if not isinstance(logits, torch.Tensor) or logits.dim() != 3:
        found = f"shape {list(logits.shape)}" if isinstance(logits, torch.Tensor) else f"a {type(logits).__name__}"
        raise InputError(
            f"Predicting tokens needs logits [batch, length, vocabulary], but final_forward gives {found}."
        )
    # A head that gathers the sharded embedding for itself also gathers the padding rows.
    true_size, ranks = model.config.vocab_size, model.transformer.parallel_group.size
    return logits[..., :true_size] if logits.size(-1) == true_size + -true_size % ranks else logits


def _score(
    model: "BaseModel",
    input_ids: torch.Tensor,
    labels: torch.Tensor | None,
    position_ids: Any,
    mask: Any,
    extra: dict[str, Any],
    summed: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probabilities [batch, length - 1] or their sum, and the targets."""
    if not isinstance(input_ids, torch.Tensor) or input_ids.dim() != 2:
        raise InputError("input_ids must be a tensor of shape [batch, length].")
    cache, (batch, length) = extra.get("kv_cache"), input_ids.shape
    # Predicting the next token makes sense only under a causal mask, whatever the architecture's default.
    meaning = masks.read_mask(
        masks.OMITTED if mask is None else mask,
        positions_given=position_ids is not None,
        causal=True,
        batch=batch,
        queries=length,
        past=0 if cache is None else cache.length,
    )
    targets = _targets(input_ids if labels is None else labels, meaning, batch)
    if reason := routes.needs_all_positions(model):
        if not torch.compiler.is_compiling():
            warn(f"The loss is holding the full logits, because {reason}.")
        logits = full_logits(model, input_ids, position_ids, meaning, extra)
        values = _pick(_predicting(logits, targets), targets)
        return values.sum() if summed else values, targets

    def run() -> torch.Tensor:
        hidden = _predicting(model.transformer.encode(input_ids, position_ids, meaning, extra)[0], targets)
        if projection := routes.bare_projection(model):
            _check_targets(targets, projection.vocab_size)
            return _fused(hidden, targets, projection, summed)
        values = _chunked(model, hidden, targets, extra | {"parallel_output": False})
        return values.sum() if summed else values

    return model.transformer._call_as(model._binding, run), targets


def _targets(labels: torch.Tensor, meaning: Any, batch: int) -> torch.Tensor:
    if not isinstance(labels, torch.Tensor) or labels.dim() != 2 or len(labels) != batch or labels.is_floating_point():
        raise InputError(f"labels must be token ids of shape [{batch}, length], lined up with input_ids.")
    targets = labels[:, 1:].long()
    if isinstance(meaning, masks.Padding) and meaning.real is not None and meaning.real.size(1) >= labels.size(1):
        real = meaning.real[:, -labels.size(1) :].to(targets.device)
        targets = targets.masked_fill(~(real[:, 1:] & real[:, :-1]), IGNORED)  # a pad neither predicts nor is predicted
    return targets


def _predicting(states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if states.size(1) != targets.size(1) + 1:
        raise InputError(
            f"The model gives {states.size(1)} positions for {targets.size(1) + 1} labels. Pass a label for each "
            "position, unshifted, with -100 for any that a mixin adds."
        )
    return states[:, :-1]


def _check_targets(targets: torch.Tensor, vocab_size: int) -> None:
    if not torch.compiler.is_compiling():
        wrong = targets[(targets >= vocab_size) | ((targets < 0) & (targets != IGNORED))]
        if len(wrong):
            raise InputError(
                f"The label {int(wrong[0])} is outside the vocabulary of {vocab_size}. Use -100 to skip a position."
            )


def _fused(hidden: torch.Tensor, targets: torch.Tensor, projection: Any, summed: bool) -> torch.Tensor:
    if torch.compiler.is_compiling():  # a count of rows that depends on the data would break the graph
        values = target_log_probs(hidden.flatten(0, 1), targets.flatten(), projection, summed=summed)
        return values if summed else values.view_as(targets)
    kept = targets != IGNORED
    values = target_log_probs(hidden[kept], targets[kept], projection, summed=summed)
    return values if summed else values.new_zeros(targets.shape).masked_scatter(kept, values)


def _chunked(model: "BaseModel", hidden: torch.Tensor, targets: torch.Tensor, extra: dict[str, Any]) -> torch.Tensor:
    """Run the real `final_forward` chain on a few positions at a time, and again for the backward pass."""
    transformer = model.transformer

    def score(states: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        return _pick(checked_logits(model, transformer.head(states, extra)), wanted)

    bound = partial(transformer._under, model._binding, score)
    step = max(1, chunk_rows(targets.numel(), model.config.vocab_size, hidden.device) // len(hidden))
    chunks = zip(hidden.split(step, 1), targets.split(step, 1), strict=True)
    if not torch.is_grad_enabled():
        return torch.cat([score(*chunk) for chunk in chunks], 1)
    return torch.cat([torch.utils.checkpoint.checkpoint(bound, *chunk, use_reentrant=False) for chunk in chunks], 1)


def _pick(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    _check_targets(targets, logits.size(-1))
    precise = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, 1)
    return -F.cross_entropy(precise, targets.flatten(), ignore_index=IGNORED, reduction="none").view_as(targets)
