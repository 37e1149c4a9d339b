"""From a model's final hidden states to the log-probabilities of its targets, without holding all the logits.

A plain output matrix is fused with the loss. Any other head runs on a chunk of positions at a time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint

from sat.errors import InputError
from sat.kernels.memory import release_freed_memory
from sat.model import fast_paths
from sat.model.core import HookedModel
from sat.ops.lazy_tensor import can_read
from sat.ops.log_probs import chunk_spans, target_log_probs
from sat.ops.precision import at_least_fp32
from sat.transfers import send

#: The label of a position that the loss skips.
IGNORED = -100
#: From this many weights on, a head's gradient is worth making room for.
_LARGE_HEAD = 1 << 24


def head_logits(model: HookedModel, states: torch.Tensor, extra: dict[str, Any]) -> torch.Tensor:
    """Return the logits [batch, length, vocabulary] that a model's own head gives for any of its hidden states."""
    # On a slice of several rows, torch would multiply each row by a frozen weight on its own.
    transformer, states = model.transformer, states.contiguous()
    logits = transformer.running(model.binding, transformer.head, states, extra | {"parallel_output": False})
    return checked_logits(model, logits)


def checked_logits(model: HookedModel, logits: Any) -> torch.Tensor:
    """Check that a head returned logits [batch, length, vocabulary], and cut off any tensor-parallel padding."""
    if not isinstance(logits, torch.Tensor) or logits.dim() != 3:
        found = f"shape {list(logits.shape)}" if isinstance(logits, torch.Tensor) else f"a {type(logits).__name__}"
        raise InputError(
            f"Predicting tokens needs logits [batch, length, vocabulary], but final_forward gives {found}."
        )
    # A head that gathers the sharded embedding for itself also gathers the padding rows.
    true_size, ranks = model.config.vocab_size, model.transformer.parallel_group.size
    return logits[..., :true_size] if logits.size(-1) == true_size + -true_size % ranks else logits


def check_targets(targets: torch.Tensor, vocab_size: int, kind: str = "vocabulary") -> None:
    """Raise if a target is neither -100 nor below `vocab_size`. Compiled code cannot look, and skips the check."""
    if not torch.compiler.is_compiling():
        wrong = targets[(targets >= vocab_size) | ((targets < 0) & (targets != IGNORED))]
        if len(wrong):
            raise InputError(
                f"The label {int(wrong[0])} is outside the {kind} of {vocab_size}. Use -100 to skip a position."
            )


def from_logits(logits: torch.Tensor, targets: torch.Tensor, temperature: float = 1.0) -> torch.Tensor:
    """Return the log-probability [batch, length] of each target under full logits, and 0 where the target is -100."""
    check_targets(targets, logits.size(-1))
    precise, targets = at_least_fp32(logits).flatten(0, 1), send(targets, logits.device)
    if temperature != 1:
        precise = precise / temperature
    return -F.cross_entropy(precise, targets.flatten(), ignore_index=IGNORED, reduction="none").view_as(targets)


def from_hidden(
    model: HookedModel,
    hidden: torch.Tensor,
    targets: torch.Tensor,
    extra: dict[str, Any],
    summed: bool,
    temperature: float = 1.0,
) -> torch.Tensor:
    """Return the log-probability [batch, length] of each target given the final hidden states, or their sum.

    The logits are computed a chunk at a time, so they never all exist at once.
    """
    projection = fast_paths.bare_projection(model)
    if projection is None:
        values = on_labelled(model, hidden, targets, extra, partial(from_logits, temperature=temperature))
        return values.sum() if summed else values
    if can_read(targets):
        targets = targets.cpu()  # one host sync at most, for both the check and the choice of positions
    check_targets(targets, projection.vocab_size)
    return _fused(hidden, targets, projection.scaled(1 / temperature), summed)


def total_log_prob(
    model: HookedModel, hidden: torch.Tensor, targets: torch.Tensor, extra: dict[str, Any]
) -> torch.Tensor:
    """Return the sum of `from_hidden`. Ranks that split the positions each run the head on their own."""
    share = model.transformer.position_share(hidden.size(1), extra)
    if share is None:
        return from_hidden(model, hidden, targets, extra, summed=True)
    with share.running(hidden.device):
        # A caller may recover from a bad label, so all ranks must hear of it.
        total = share.group.together(partial(from_hidden, model, share.cut(hidden), share.cut(targets), extra, True))
    return share.sum(total)


def _fused(hidden: torch.Tensor, targets: torch.Tensor, projection: Any, summed: bool) -> torch.Tensor:
    """Compute the log-probabilities straight from the output matrix, skipping the positions that have no target."""
    if projection.weight.requires_grad and projection.weight.numel() >= _LARGE_HEAD:
        release_freed_memory(hidden)  # memory peaks here, and the head's gradient fits no hole in the heap
    states, wanted = hidden.flatten(0, 1), targets.flatten()
    # In compiled code, a count of rows that depends on the data would break the graph.
    if torch.compiler.is_compiling() or (wanted != IGNORED).all():
        values = target_log_probs(states, send(wanted, hidden.device), projection, summed=summed)
        return values if summed else values.view_as(targets)
    (kept,) = (wanted != IGNORED).nonzero(as_tuple=True)
    kept, wanted = send(kept, hidden.device), send(wanted[kept], hidden.device)
    values = target_log_probs(states.index_select(0, kept), wanted, projection, summed=summed)
    return values if summed else values.new_zeros(len(states)).index_copy(0, kept, values).view_as(targets)


def on_labelled(
    model: HookedModel,
    hidden: torch.Tensor,
    targets: torch.Tensor,
    extra: dict[str, Any],
    pick: Callable[..., torch.Tensor],
    aligned: tuple[torch.Tensor, ...] = (),
) -> torch.Tensor:
    """Run `final_forward` and `pick` on the positions that have a target. The result is 0 at all others."""
    if not can_read(targets):  # a number of positions that depends on the data would break a compiled graph
        return _in_chunks(model, hidden, targets, extra, pick, aligned)
    rows, columns = (targets != IGNORED).nonzero(as_tuple=True)
    if len(rows) in (0, targets.numel()):  # with no target, the head still runs, so that its weights get gradients
        return _in_chunks(model, hidden, targets, extra, pick, aligned)
    if all(link.traits.supports_packing for link in model.binding.plan.chain("final_forward").links):
        new_rows, new_columns = torch.zeros_like(rows), torch.arange(len(rows), device=rows.device)
        shape = (1, len(rows))
    else:  # the head may differ by row, so each position stays in its row, and only moves to the front
        ranks = (targets != IGNORED).cumsum(1)
        new_rows, new_columns = rows, ranks[rows, columns] - 1
        shape = (len(targets), int(ranks.max()))
    wanted = targets.new_full(shape, IGNORED).index_put((new_rows, new_columns), targets[rows, columns])
    rows, columns, new_rows, new_columns = (send(x, hidden.device) for x in (rows, columns, new_rows, new_columns))
    places = (new_rows, new_columns)
    states, *others = (x.new_zeros(*shape, x.size(-1)).index_put(places, x[rows, columns]) for x in (hidden, *aligned))
    values = _in_chunks(model, states, wanted, extra, pick, tuple(others))
    return values.new_zeros(*targets.shape, *values.shape[2:]).index_put((rows, columns), values[places])


def _in_chunks(
    model: HookedModel,
    hidden: torch.Tensor,
    targets: torch.Tensor,
    extra: dict[str, Any],
    pick: Callable[..., torch.Tensor],
    aligned: tuple[torch.Tensor, ...],
) -> torch.Tensor:
    """Run `final_forward` and `pick` on a few positions at a time. The backward pass recomputes each chunk."""

    def score(states: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        return pick(head_logits(model, states, extra), *others)

    bound = partial(model.transformer.running, model.binding, score)  # the model's hooks may change before backward
    spans = chunk_spans(targets.size(1), model.config.vocab_size, hidden.device, len(hidden))
    chunks = [[x[:, span] for x in (hidden, targets, *aligned)] for span in spans or [slice(0)]]
    if not torch.is_grad_enabled():
        return torch.cat([score(*chunk) for chunk in chunks], 1)
    return torch.cat([torch.utils.checkpoint.checkpoint(bound, *chunk, use_reentrant=False) for chunk in chunks], 1)
