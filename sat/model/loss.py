"""Next-token loss and log-probabilities, by the cheapest route that a model's hooks allow."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint

from sat.errors import InputError, MixinError, warn
from sat.model import fast_paths
from sat.model.call import tokens_of
from sat.model.core import HookedModel
from sat.model.inputs import default_positions
from sat.ops import masks
from sat.ops.log_probs import chunk_spans, target_log_probs
from sat.ops.mask_arguments import as_pattern, read_mask
from sat.ops.mask_spec import MaskSpec
from sat.ops.precision import at_least_fp32

IGNORED = -100


def loss(
    model: HookedModel,
    input_ids: torch.Tensor | None,
    labels: torch.Tensor | None,
    position_ids: Any,
    mask: Any,
    extra: dict[str, Any],
    with_heads: bool,
) -> Any:
    terms = loss_terms(model)
    total, targets, heads = _score(model, input_ids, labels, position_ids, mask, extra, True, with_heads or bool(terms))
    mean = with_terms(mean_loss(total, targets), terms, heads)
    return (mean, heads) if with_heads else mean


def mean_loss(total: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """From the sum of the targets' log-probabilities."""
    return -total / (targets >= 0).sum().clamp(min=1)


def loss_terms(model: HookedModel) -> dict[str, float]:
    """The side heads that count in the loss, with their weights."""
    return {k: v for mixin in model.mixins.values() for k, v in getattr(mixin, "loss_weights", {}).items()}


def with_terms(loss: torch.Tensor, terms: dict[str, float], heads: dict[str, Any]) -> torch.Tensor:
    for name, weight in terms.items():
        if name not in heads or not isinstance(heads[name], torch.Tensor) or heads[name].dim():
            raise MixinError(
                f"A mixin has {name!r} in loss_weights, but no head_forward returns a scalar of that name."
            )
        loss = loss + weight * heads[name]
    return loss


def log_probs(
    model: HookedModel,
    input_ids: torch.Tensor | None,
    labels: torch.Tensor | None,
    position_ids: Any,
    mask: Any,
    extra: dict[str, Any],
    with_heads: bool,
    temperature: float = 1.0,
) -> Any:
    values, _, heads = _score(model, input_ids, labels, position_ids, mask, extra, False, with_heads, None, temperature)
    return (values, heads) if with_heads else values


def log_probs_and_hits(
    model: HookedModel, input_ids: torch.Tensor | None, labels: torch.Tensor, mask: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """`log_probs`, and 1 where the label is the model's first choice."""
    values = _score(model, input_ids, labels, None, mask, {}, False, False, _pick_and_judge)[0]
    return values[..., 0], values[..., 1]


def side_heads(
    model: HookedModel, input_ids: torch.Tensor | None, position_ids: Any, mask: Any, extra: dict[str, Any]
) -> dict[str, Any]:
    input_ids, position_ids, extra = model.on_device(input_ids, position_ids, extra)
    if fast_paths.own_forward(model):
        given = {"position_ids": position_ids} | ({} if mask is masks.OMITTED else {"attention_mask": mask})
        return dict(model(input_ids, **given, **extra).heads)

    def run() -> dict[str, Any]:
        return model.transformer.side_heads(*model.transformer.encode(input_ids, position_ids, mask, extra), extra)

    return model.transformer.run_pass(model.binding, run)


def full_pass(
    model: HookedModel, input_ids: torch.Tensor | None, position_ids: Any, meaning: Any, extra: dict[str, Any]
) -> tuple[torch.Tensor, dict[str, Any]]:
    """Logits [batch, length, vocabulary] and side heads, by calling the model as its user would."""
    tokens = tokens_of(input_ids, extra)
    cache, length = extra.get("kv_cache"), tokens.size(1)
    past = 0 if cache is None else cache.length
    if position_ids is None:
        position_ids = default_positions(model.binding.table, input_ids, meaning, past, extra)
    if isinstance(meaning, MaskSpec) and fast_paths.own_forward(model):  # an override may know only tensors
        is_plain = meaning.real is None and meaning.documents is None
        if is_plain and fast_paths.embeds_for_itself(model):  # its hooks may add positions
            meaning = -1
        else:
            meaning = as_pattern(meaning, length, past + length, tokens.device)
    if model.transformer.parallel_output:
        extra = extra | {"parallel_output": False}
    output = model(input_ids, position_ids=position_ids, attention_mask=meaning, **extra)
    return checked_logits(model, output if isinstance(output, torch.Tensor) else output[0]), getattr(
        output, "heads", {}
    )


def checked_logits(model: HookedModel, logits: Any) -> torch.Tensor:
    if not isinstance(logits, torch.Tensor) or logits.dim() != 3:
        found = f"shape {list(logits.shape)}" if isinstance(logits, torch.Tensor) else f"a {type(logits).__name__}"
        raise InputError(
            f"Predicting tokens needs logits [batch, length, vocabulary], but final_forward gives {found}."
        )
    # A head that gathers the sharded embedding for itself also gathers the padding rows.
    true_size, ranks = model.config.vocab_size, model.transformer.parallel_group.size
    return logits[..., :true_size] if logits.size(-1) == true_size + -true_size % ranks else logits


def _score(
    model: HookedModel,
    input_ids: torch.Tensor | None,
    labels: torch.Tensor | None,
    position_ids: Any,
    mask: Any,
    extra: dict[str, Any],
    summed: bool,
    with_heads: bool,
    pick: Callable[..., torch.Tensor] | None = None,
    temperature: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    """The log-probabilities [batch, length - 1] or their sum, the targets, and the side heads.

    `pick` takes something else from the logits and the targets.
    """
    input_ids, labels, position_ids, extra = model.on_device(input_ids, labels, position_ids, extra)
    if input_ids is not None and (not isinstance(input_ids, torch.Tensor) or input_ids.dim() != 2):
        raise InputError("input_ids must be a tensor of shape [batch, length].")
    cache, (batch, length) = extra.get("kv_cache"), tokens_of(input_ids, extra).shape[:2]
    # Predicting the next token makes sense only under a causal mask, whatever the architecture's default.
    meaning = read_mask(
        masks.OMITTED if mask is None else mask,
        position_ids,
        causal=True,
        batch=batch,
        queries=length,
        past=0 if cache is None else cache.length,
        is_cached=cache is not None,
    )
    if (
        isinstance(meaning, torch.Tensor)
        and meaning.dim() == 4
        and meaning.shape[1:3] == (1, 1)
        and meaning.size(3) > 1
    ):
        meaning = MaskSpec((meaning[:, 0, 0] != 0).expand(batch, -1), causal=True)  # it says nothing of order
    targets = next_tokens(input_ids if labels is None else labels, meaning, batch)
    if reason := fast_paths.needs_all_positions(model):
        if not torch.compiler.is_compiling():
            warn(f"The loss is holding the full logits, because {reason}.")
        logits, heads = full_pass(model, input_ids, position_ids, meaning, extra)
        choose = pick or partial(from_logits, temperature=temperature)
        values = choose(_predicting(logits, targets), targets)
        return values.sum() if summed else values, targets, heads

    def run() -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
        hidden, layer_outputs, _ = model.transformer.encode(input_ids, position_ids, meaning, extra)
        heads = model.transformer.side_heads(hidden, layer_outputs, meaning, extra) if with_heads else {}
        states = _predicting(hidden, targets)
        if pick is None:
            return from_hidden(model, states, targets, extra, summed, temperature), targets, heads
        return _chunked(model, states, targets, extra, pick), targets, heads

    return model.transformer.run_pass(model.binding, run)


def from_hidden(
    model: HookedModel,
    hidden: torch.Tensor,
    targets: torch.Tensor,
    extra: dict[str, Any],
    summed: bool,
    temperature: float = 1.0,
) -> torch.Tensor:
    """The log-probability of each position's target, or their sum, without ever holding all the logits."""
    projection = fast_paths.bare_projection(model)
    if projection is None:
        values = _chunked(model, hidden, targets, extra, partial(from_logits, temperature=temperature))
        return values.sum() if summed else values
    check_targets(targets, projection.vocab_size)
    if temperature != 1:
        bias = None if projection.bias is None else projection.bias / temperature
        hidden, projection = hidden / temperature, dataclasses.replace(projection, bias=bias)
    return _fused(hidden, targets, projection, summed)


def next_tokens(labels: Any, meaning: Any, batch: int) -> torch.Tensor:
    """The targets [batch, length - 1] of all positions but the last, with -100 where there is none."""
    if not isinstance(labels, torch.Tensor) or labels.dim() != 2 or len(labels) != batch or labels.is_floating_point():
        raise InputError(f"labels must be token ids of shape [{batch}, length], lined up with input_ids.")
    targets = labels[:, 1:].long()
    if isinstance(meaning, MaskSpec) and meaning.real is not None and meaning.real.size(1) >= labels.size(1):
        real = meaning.real[:, -labels.size(1) :].to(targets.device)
        targets = targets.masked_fill(~(real[:, 1:] & real[:, :-1]), IGNORED)  # a pad neither predicts nor is predicted
    if isinstance(meaning, MaskSpec) and meaning.documents is not None and meaning.documents.size(1) == labels.size(1):
        targets = targets.masked_fill(meaning.documents.to(targets.device).diff() != 0, IGNORED)  # nor a first token
    return targets


def _predicting(states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if states.size(1) != targets.size(1) + 1:
        raise InputError(
            f"The model gives {states.size(1)} positions for {targets.size(1) + 1} labels. Pass a label for each "
            "position, unshifted, with -100 for any that a mixin adds."
        )
    return states[:, :-1]


def check_targets(targets: torch.Tensor, vocab_size: int, kind: str = "vocabulary") -> None:
    if not torch.compiler.is_compiling():
        wrong = targets[(targets >= vocab_size) | ((targets < 0) & (targets != IGNORED))]
        if len(wrong):
            raise InputError(
                f"The label {int(wrong[0])} is outside the {kind} of {vocab_size}. Use -100 to skip a position."
            )


def _fused(hidden: torch.Tensor, targets: torch.Tensor, projection: Any, summed: bool) -> torch.Tensor:
    if torch.compiler.is_compiling():  # a count of rows that depends on the data would break the graph
        values = target_log_probs(hidden.flatten(0, 1), targets.flatten(), projection, summed=summed)
        return values if summed else values.view_as(targets)
    kept = targets != IGNORED
    values = target_log_probs(hidden[kept], targets[kept], projection, summed=summed)
    return values if summed else values.new_zeros(targets.shape).masked_scatter(kept, values)


def _chunked(
    model: HookedModel,
    hidden: torch.Tensor,
    targets: torch.Tensor,
    extra: dict[str, Any],
    pick: Callable[..., torch.Tensor],
) -> torch.Tensor:
    """Run the real `final_forward` chain on a few positions at a time, and again for the backward pass."""
    transformer, extra = model.transformer, extra | {"parallel_output": False}

    def score(states: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        return pick(checked_logits(model, transformer.head(states, extra)), wanted)

    bound = partial(transformer.running, model.binding, score)
    spans = chunk_spans(targets.size(1), model.config.vocab_size, hidden.device, len(hidden))
    chunks = [(hidden[:, span], targets[:, span]) for span in spans or [slice(0)]]
    if not torch.is_grad_enabled():
        return torch.cat([score(*chunk) for chunk in chunks], 1)
    return torch.cat([torch.utils.checkpoint.checkpoint(bound, *chunk, use_reentrant=False) for chunk in chunks], 1)


def from_logits(logits: torch.Tensor, targets: torch.Tensor, temperature: float = 1.0) -> torch.Tensor:
    """The log-probability of each position's target; 0 for -100."""
    check_targets(targets, logits.size(-1))
    precise = at_least_fp32(logits).flatten(0, 1)
    precise = precise if temperature == 1 else precise / temperature
    return -F.cross_entropy(precise, targets.flatten(), ignore_index=IGNORED, reduction="none").view_as(targets)


def _pick_and_judge(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.stack([from_logits(logits, targets), logits.argmax(-1) == targets], -1)
