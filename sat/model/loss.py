"""The next-token loss and log-probabilities behind `model.loss` and `model.log_probs`.

They take the cheapest of three routes that the model's hooks allow. A plain output matrix is fused with the loss. A
`@tokenwise` head runs on a chunk of positions at a time. Any other head produces the full logits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from sat.errors import InputError, MixinError, warn
from sat.model import fast_paths
from sat.model.core import HookedModel
from sat.model.head_scores import IGNORED, checked_logits, from_hidden, from_logits, on_labelled
from sat.model.inputs import default_positions, tokens_of
from sat.ops import masks
from sat.ops.mask_arguments import as_pattern, numbered_documents, read_mask, with_documents
from sat.ops.masks import MaskSpec
from sat.ops.sequence_share import SequenceShare
from sat.transfers import send


def loss(
    model: HookedModel,
    input_ids: torch.Tensor | None,
    labels: torch.Tensor | None,
    position_ids: Any,
    mask: Any,
    extra: dict[str, Any],
    with_heads: bool,
) -> Any:
    """Implement `BaseModel.loss`: the mean next-token cross entropy, plus the mixins' auxiliary losses."""
    terms = loss_terms(model)
    needs_heads = with_heads or bool(terms)
    total, targets, heads = _score(
        model, input_ids, labels, position_ids, mask, extra, summed=True, with_heads=needs_heads
    )
    mean = with_terms(mean_loss(total, targets), terms, heads)
    return (mean, heads) if with_heads else mean


def mean_loss(total: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Turn the `total` log-probability of the targets into their mean loss. With no targets, that is 0."""
    return -total / (targets >= 0).sum().clamp(min=1)


def loss_terms(model: HookedModel) -> dict[str, float]:
    """Return the auxiliary losses of a model's mixins: the name of each scalar side head, with its weight."""
    return {k: v for mixin in model.mixins.values() for k, v in getattr(mixin, "loss_weights", {}).items()}


def with_terms(loss: torch.Tensor, terms: dict[str, float], heads: dict[str, Any]) -> torch.Tensor:
    """Add each auxiliary loss in `terms` to `loss`, taking its value from the side heads `heads`."""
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
    """Implement `BaseModel.log_probs`. The logits are divided by `temperature` first."""
    values, _, heads = _score(
        model, input_ids, labels, position_ids, mask, extra, with_heads=with_heads, temperature=temperature
    )
    return (values, heads) if with_heads else values


def log_probs_and_hits(
    model: HookedModel, input_ids: torch.Tensor | None, labels: torch.Tensor, mask: Any, extra: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return two tensors [batch, length - 1]: each label's log-probability, and 1 where it is the top prediction."""
    values = _score(model, input_ids, labels, None, mask, extra, pick=_log_probs_and_hits)[0]
    return values[..., 0], values[..., 1]


def map_logits(
    model: HookedModel,
    input_ids: torch.Tensor,
    labels: torch.Tensor,
    mask: Any,
    extra: dict[str, Any],
    pick: Callable[..., torch.Tensor],
    aligned: tuple[torch.Tensor, ...] = (),
) -> tuple[torch.Tensor, dict[str, Any]]:
    """Return `pick(logits, targets, *aligned)` [batch, length - 1, ...], and the side heads that `loss_terms` names.

    It is called on a chunk of the labelled positions at a time, and must give 0 for a target of -100. Each of `aligned`
    [batch, length - 1, width] is cut as the logits are.
    """
    with_heads = bool(loss_terms(model))
    values, _, heads = _score(
        model, input_ids, labels, None, mask, extra, with_heads=with_heads, pick=pick, aligned=aligned
    )
    return values, heads


def head_inputs(model: HookedModel, input_ids: torch.Tensor, mask: Any, extra: dict[str, Any]) -> torch.Tensor:
    """Return the hidden states [batch, length - 1, hidden] from which `head_logits` predicts each next token.

    `fast_paths.needs_all_positions` must be None for the model.
    """
    return _score(model, input_ids, None, None, mask, extra, runs_head=False)[0]


def side_heads(
    model: HookedModel, input_ids: torch.Tensor | None, position_ids: Any, mask: Any, extra: dict[str, Any]
) -> dict[str, Any]:
    """Implement `BaseModel.side_heads`: run the layers and the `head_forward` hooks, but not the language head."""
    input_ids, position_ids, extra = model.on_device(input_ids, position_ids, extra)
    if fast_paths.own_forward(model):
        given = {"position_ids": position_ids}
        if mask is not masks.OMITTED:
            given["attention_mask"] = mask
        return dict(model(input_ids, **given, **extra).heads)
    position_ids, mask = model.complete_inputs(input_ids, position_ids, model.plain_mask(mask), extra)

    def run() -> dict[str, Any]:
        return model.transformer.side_heads(*model.transformer.encode(input_ids, position_ids, mask, extra), extra)

    return model.transformer.run_pass(model.binding, run)


def full_pass(
    model: HookedModel, input_ids: torch.Tensor | None, position_ids: Any, mask_spec: Any, extra: dict[str, Any]
) -> tuple[torch.Tensor, dict[str, Any]]:
    """Call the model through its `forward`, and return the logits [batch, length, vocabulary] and the side heads."""
    tokens = tokens_of(input_ids, extra)
    cache, length = extra.get("kv_cache"), tokens.size(1)
    past = 0 if cache is None else cache.length
    if position_ids is None:
        position_ids = default_positions(model.binding.table, input_ids, mask_spec, past, extra)
    # A user's `forward` may accept only a tensor as the mask, not a `MaskSpec`.
    if isinstance(mask_spec, MaskSpec) and fast_paths.own_forward(model):
        is_plain = mask_spec.real is None and mask_spec.documents is None
        # Embedding hooks may change the length, so a mask of fixed size would not fit.
        if is_plain and fast_paths.embeds_for_itself(model):
            mask_spec = -1
        else:
            mask_spec = as_pattern(mask_spec, length, past + length, tokens.device)
            if model.true_blocks:
                mask_spec = mask_spec.to(model.dtype)
    if model.transformer.parallel_output:
        extra = extra | {"parallel_output": False}
    output = model(input_ids, position_ids=position_ids, attention_mask=mask_spec, **extra)
    logits = output if isinstance(output, torch.Tensor) else output[0]
    return checked_logits(model, logits), getattr(output, "heads", {})


def _score(
    model: HookedModel,
    input_ids: torch.Tensor | None,
    labels: torch.Tensor | None,
    position_ids: Any,
    mask: Any,
    extra: dict[str, Any],
    *,
    summed: bool = False,
    with_heads: bool = False,
    pick: Callable[..., torch.Tensor] | None = None,
    aligned: tuple[torch.Tensor, ...] = (),
    temperature: float = 1.0,
    runs_head: bool = True,
) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    """Run the model, and return the targets' log-probabilities [batch, length - 1], the targets and the side heads.

    `summed` gives the sum of the log-probabilities instead. `pick(logits, targets, *aligned)` computes other values
    in their place. Without `runs_head`, the hidden states take it.
    """
    # The labels and the mask are read where they are. On the host, that makes no accelerator wait.
    labels, given_positions = input_ids if labels is None else labels, position_ids
    input_ids, position_ids, extra = model.on_device(input_ids, position_ids, extra)
    if input_ids is not None and (not isinstance(input_ids, torch.Tensor) or input_ids.dim() != 2):
        raise InputError("input_ids must be a tensor of shape [batch, length].")
    cache, (batch, length) = extra.get("kv_cache"), tokens_of(input_ids, extra).shape[:2]
    # Predicting the next token makes sense only under a causal mask, whatever the architecture's default.
    mask_spec = read_mask(
        masks.OMITTED if mask is None else model.plain_mask(mask),
        given_positions,
        causal=True,
        batch=batch,
        queries=length,
        past=0 if cache is None else cache.length,
        is_cached=cache is not None,
    )
    if masks_keys_only(mask_spec):
        mask_spec = with_causal_order(mask_spec, batch, length)
    document_ids = extra.get("document_ids")
    mask_spec = with_documents(mask_spec, document_ids, batch, length, is_cached=cache is not None)
    targets = next_tokens(labels, mask_spec, batch, document_ids)
    position_ids, mask_spec = model.complete_inputs(input_ids, position_ids, mask_spec, extra)
    if model.is_prefix_lm:
        targets = without_seen(targets, mask_spec)
    reason = fast_paths.needs_all_positions(model)
    if reason:
        if not torch.compiler.is_compiling():
            warn(f"The loss is holding the full logits, because {reason}.")
        logits, heads = full_pass(model, input_ids, position_ids, mask_spec, extra)
        choose = pick or partial(from_logits, temperature=temperature)
        _check_label_count(logits.size(1), targets)
        values = choose(logits[:, :-1], targets, *aligned)
        return values.sum() if summed else values, targets, heads

    def score(states: torch.Tensor, targets: torch.Tensor, *aligned: torch.Tensor) -> torch.Tensor:
        if not runs_head:
            return states
        if pick is None:
            return from_hidden(model, states, targets, extra, summed, temperature)
        return on_labelled(model, states, targets, extra, pick, aligned)

    def run() -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
        transformer, share, heads = model.transformer, None, {}
        if model.binding.position_share is None:
            hidden, layer_outputs, _ = transformer.encode(input_ids, position_ids, mask_spec, extra)
        else:
            hidden, layer_outputs, _, share = transformer.encode_share(input_ids, position_ids, mask_spec, extra)
        _check_label_count(hidden.size(1) if share is None else share.length, targets)
        if share is None:
            heads = transformer.side_heads(hidden, layer_outputs, mask_spec, extra) if with_heads else {}
            return score(hidden[:, :-1], targets, *aligned), targets, heads
        if with_heads:
            layer_outputs = share.whole_outputs(layer_outputs, batch)
            heads = transformer.side_heads(share.gather(hidden), layer_outputs, mask_spec, extra)
        return _score_share(share, score, hidden, targets, aligned, summed), targets, heads

    return model.transformer.run_pass(model.binding, run)


def _score_share(
    share: SequenceShare,
    score: Callable[..., torch.Tensor],
    hidden: torch.Tensor,
    targets: torch.Tensor,
    aligned: tuple[torch.Tensor, ...],
    summed: bool,
) -> torch.Tensor:
    """Run `score` on this rank's share of the `hidden` states, and return the result for the whole sequence."""
    # The last position has no target. It gets one that is skipped, so that the shares are those of the layers.
    targets = share.cut(F.pad(targets, (0, 1), value=IGNORED))
    aligned = tuple(share.cut(F.pad(x, (0, 0, 0, 1))) for x in aligned)
    with share.running(hidden.device):
        values = score(hidden, targets, *aligned)
    return share.sum(values) if summed else share.gather(values)[:, :-1]


def masks_keys_only(mask: object) -> bool:
    """Return whether `mask` is a pattern like [batch, 1, 1, keys], which hides the same keys from every query.

    Such a mask marks padding but says nothing about order. On its own it lets each position see its next token.
    """
    return isinstance(mask, torch.Tensor) and mask.dim() > 1 and mask.size(-2) == 1 and mask.size(-1) > 1


def with_causal_order(mask: Any, batch: int, queries: int) -> MaskSpec | torch.Tensor:
    """Combine a mask for which `masks_keys_only` holds with the causal mask that a next-token loss needs."""
    keys = mask.size(-1)
    if mask.dim() == 4 and mask.size(1) > 1:  # each head has its own keys, so this is not padding
        return mask * mask.new_ones(queries, keys).tril(keys - queries)
    return MaskSpec((mask.reshape(-1, keys) != 0).expand(batch, -1), causal=True)


def next_tokens(labels: Any, mask_spec: Any, batch: int, document_ids: Any) -> torch.Tensor:
    """Shift `labels` [batch, length] into the targets [batch, length - 1] of all positions but the last.

    The target is -100 wherever `mask_spec` shows padding, and at the start of each of its documents or the caller's.
    """
    if not isinstance(labels, torch.Tensor) or labels.dim() != 2 or len(labels) != batch or labels.is_floating_point():
        raise InputError(f"labels must be token ids of shape [{batch}, length], lined up with input_ids.")
    targets = labels[:, 1:].long()
    if isinstance(mask_spec, MaskSpec) and mask_spec.real is not None and mask_spec.real.size(1) >= labels.size(1):
        real = mask_spec.real[:, -labels.size(1) :].to(targets.device)
        targets = targets.masked_fill(~(real[:, 1:] & real[:, :-1]), IGNORED)  # a pad neither predicts nor is predicted
    for documents in (getattr(mask_spec, "documents", None), numbered_documents(document_ids)):
        if documents is not None and documents.size(1) == labels.size(1):
            # A document's first token is not predicted from the previous document.
            targets = targets.masked_fill(documents.to(targets.device).diff() != 0, IGNORED)
    return targets


def without_seen(targets: torch.Tensor, mask: Any) -> torch.Tensor:
    """Skip the `targets` [batch, length - 1] that a mask pattern already shows to their position, and its padding."""
    length = targets.size(1) + 1
    if not isinstance(mask, torch.Tensor) or mask.dim() != 4 or mask.size(-2) != length:
        return targets
    sees = (mask[..., -length:] != 0).any(1).to(targets.device)
    is_real = sees.diagonal(0, 1, 2)
    return targets.masked_fill(sees.diagonal(1, 1, 2) | ~(is_real[:, 1:] & is_real[:, :-1]), IGNORED)


def _check_label_count(positions: int, targets: torch.Tensor) -> None:
    if positions != targets.size(1) + 1:
        raise InputError(
            f"The model gives {positions} positions for {targets.size(1) + 1} labels. Pass a label for each "
            "position, unshifted, with -100 for any that a mixin adds."
        )


def _log_probs_and_hits(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.stack([from_logits(logits, targets), logits.argmax(-1) == send(targets, logits.device)], -1)
