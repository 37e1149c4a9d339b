"""SwissArmyTransformer's generation loop, which fills the -1s of a sequence and keeps its cache in `mems`."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any

import torch
from torch import nn

from sat.compat.mems import Passes, Unwrapped
from sat.compat.mems import update_mems as update_mems
from sat.compat.strategies import BaseStrategy, ConstrainedStrategy, Mems, Strategy, check_number, ruled_out
from sat.errors import InputError
from sat.mpu.random import shared_rng
from sat.ops.precision import at_least_fp32

Layout = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor, torch.Tensor]]
Step = tuple[torch.Tensor, Mems]

_OWN_KEYWORDS = {
    "input_ids": "Pass the tokens as seq.",
    "position_ids": "Return them from get_masks_and_position_ids.",
    "attention_mask": "Return it from get_masks_and_position_ids.",
    "kv_cache": "Its cache is mems; model.generate uses a KVCache.",
    **dict.fromkeys(("temperature", "top_k", "top_p", "num_beams", "end_tokens"), "Pass it to the strategy."),
}


def get_masks_and_position_ids_default(seq: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For `seq` [T]: the tokens [1, T], a causal mask [1, 1, T, T], and the positions [1, T] from 0."""
    mask = torch.ones(1, 1, len(seq), len(seq), device=seq.device).tril_()
    return seq[None], mask, torch.arange(len(seq), device=seq.device)[None]


def filling_sequence(
    model: nn.Module,
    seq: torch.Tensor,
    batch_size: int,
    strategy: Strategy | None = None,
    max_memory_length: int = 100000,
    log_attention_weights: torch.Tensor | None = None,
    get_masks_and_position_ids: Layout = get_masks_and_position_ids_default,
    mems: Mems = None,
    **kw_args: Any,
) -> Any:
    """Fill each -1 of `seq` [T], `batch_size` times over. Returns `strategy.finalize(tokens, mems)`.

    The strategy defaults to a new `BaseStrategy()`, which gives tokens [batch_size, length], prompt included, and
    mems for all but the last. Given `mems` stand for the first tokens of `seq`. `kw_args` go to the model.
    """
    strategy = BaseStrategy() if strategy is None else strategy
    options = (max_memory_length, log_attention_weights, get_masks_and_position_ids, mems)
    steps = stream_filling_sequence(model, seq, batch_size, strategy, *options, **kw_args)
    with Unwrapped(model).caching():  # once, where a stream has to do it for each step
        last = deque(steps, maxlen=1).pop()
    return strategy.finalize(*last)


def stream_filling_sequence(
    model: nn.Module,
    seq: torch.Tensor,
    batch_size: int,
    strategy: Strategy | None = None,
    max_memory_length: int = 100000,
    log_attention_weights: torch.Tensor | None = None,
    get_masks_and_position_ids: Layout = get_masks_and_position_ids_default,
    mems: Mems = None,
    **kw_args: Any,
) -> Generator[Step, None, None]:
    """`filling_sequence`, yielding (tokens, mems) for each place that it fills. It does not finalize."""
    strategy, runner = BaseStrategy() if strategy is None else strategy, Unwrapped(model)
    _check_call(seq, batch_size, strategy, max_memory_length, kw_args)
    seq = seq.to(runner.device, torch.long)
    holes: list[int] = (seq < 0).nonzero()[:, 0].tolist()
    start = holes[0] if holes else len(seq)
    tokens, mask, positions = _laid_out(get_masks_and_position_ids, seq, start)
    if log_attention_weights is not None:
        log_attention_weights = _square("log_attention_weights", log_attention_weights, seq)
    passes = Passes(runner, mask, positions, log_attention_weights, max_memory_length, kw_args)
    mems = passes.resume(mems, start, batch_size)
    # Not a generator itself, so that bad arguments are reported by this call.
    return _fill(passes, seq, holes, tokens, mems, batch_size, strategy)


def evaluate_perplexity(
    model: nn.Module,
    tokens: torch.Tensor,
    attention_mask: Any,
    position_ids: torch.Tensor | None,
    loss_mask: torch.Tensor,
    invalid_slices: Iterable[Any] = (),
    reduction: str = "mean",
) -> torch.Tensor:
    """The negative log-likelihood [batch] of the `tokens` [batch, T] at which `loss_mask` is not 0.

    `reduction` is "mean" or "sum" over each sequence, or "none" for [batch, T - 1]. Tokens in `invalid_slices` are
    taken out of the distribution.
    """
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"reduction is {reduction!r}. Pass 'mean', 'sum' or 'none'.")
    runner = Unwrapped(model)
    tokens, weights = (torch.atleast_2d(torch.as_tensor(x, device=runner.device)) for x in (tokens, loss_mask))
    if tokens.dim() != 2 or tokens.is_floating_point() or weights.shape not in (tokens.shape, tokens[:1].shape):
        raise InputError(
            f"tokens has shape {list(tokens.shape)} and loss_mask {list(weights.shape)}. Pass ids [batch, length] "
            "and a loss_mask [batch or 1, length] that lines up with them."
        )
    positions = None if position_ids is None else torch.atleast_2d(position_ids.to(runner.device))
    logits, _ = runner(input_ids=tokens, position_ids=positions, attention_mask=attention_mask)
    log_probs = ruled_out(at_least_fp32(logits[:, :-1]), invalid_slices).log_softmax(-1)
    weights = weights[:, 1:].to(log_probs.dtype)
    picked = log_probs.gather(-1, (tokens[:, 1:].long() * (weights != 0))[..., None])[..., 0]
    losses = torch.where(weights != 0, -picked * weights, 0)  # an unscored token may be an invalid one, at -inf
    if reduction == "mean" and not bool(weights.any(-1).all()):
        raise InputError("loss_mask selects no token after the first in some row, which has no mean. Select one.")
    return losses if reduction == "none" else losses.sum(-1) / (weights.sum(-1) if reduction == "mean" else 1)


def _fill(
    passes: "Passes",
    seq: torch.Tensor,
    holes: list[int],
    tokens: torch.Tensor,
    mems: Mems,
    batch_size: int,
    strategy: Strategy,
) -> Generator[Step, None, None]:
    if isinstance(strategy, ConstrainedStrategy):
        strategy._reset()  # a stream or an error leaves it unfinalized
    if not holes:
        yield _widened(tokens, passes.catch_up(tokens, mems), batch_size)
    for hole, following in zip(holes, [*holes[1:], len(seq)], strict=False):
        logits, mems = passes.step(tokens, mems)
        if not bool(logits.amax(-1).isfinite().all()):
            raise InputError(
                f"The logits for place {hole} are not finite. Check the weights and the mixins; in fp16, try bf16."
            )
        if hole == holes[0]:  # the prompt ran once for all samples
            logits, (tokens, mems) = logits.expand(batch_size, -1).clone(), _widened(tokens, mems, batch_size)
        tokens, mems, done = _choose(passes.model, strategy, logits, tokens, mems)
        if not done:
            tokens = torch.cat([tokens, seq[hole + 1 : following].expand(len(tokens), -1)], 1)
        if tokens.size(1) == len(seq):
            mems = passes.catch_up(tokens, mems)
        yield tokens, mems
        if done:
            return


def _choose(
    model: "Unwrapped", strategy: Strategy, logits: torch.Tensor, tokens: torch.Tensor, mems: Mems
) -> tuple[torch.Tensor, Mems, bool]:
    with shared_rng(model.group, logits.device):
        longer, mems = strategy.forward(logits, tokens, mems)
    if longer.dim() != 2 or longer.size(1) != tokens.size(1) + 1:
        raise InputError(
            f"{type(strategy).__name__}.forward turned tokens {list(tokens.shape)} into {list(longer.shape)}. "
            "It must append one token to each row."
        )
    # A strategy may draw from other generators than torch's, and ranks that part ways compute garbage or hang.
    return model.group.broadcast(longer), mems, bool(model.group.broadcast(torch.tensor(int(strategy.is_done))))


def _check_call(seq: Any, batch_size: int, strategy: Any, memory: int, keywords: dict[str, Any]) -> None:
    if not isinstance(seq, torch.Tensor) or seq.dim() != 1 or seq.is_floating_point():
        found = f"{seq.dtype} {list(seq.shape)}" if isinstance(seq, torch.Tensor) else f"a {type(seq).__name__}"
        raise InputError(f"seq is {found}. Pass one 1-dimensional tensor of ids; model.generate takes batches.")
    if not len(seq) or seq[0] < 0:
        raise InputError("seq has no prompt. Begin it with at least one token, such as the model's bos_token_id.")
    check_number("batch_size", batch_size, 1, whole=True)
    check_number("max_memory_length", memory, whole=True)
    if isinstance(strategy, type) or not all(hasattr(strategy, name) for name in ("forward", "is_done", "finalize")):
        raise InputError(
            f"strategy is {strategy!r}. Pass an object with forward, is_done and finalize: BaseStrategy()."
        )
    for name in keywords:
        if name in _OWN_KEYWORDS:
            raise InputError(f"filling_sequence does not take {name}. {_OWN_KEYWORDS[name]}")


def _laid_out(layout: Layout, seq: torch.Tensor, start: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The prompt [1, start], and the mask and the positions for the whole length."""
    tokens, mask, positions = layout(seq)
    tokens, positions = (torch.atleast_2d(x.to(seq.device)) for x in (tokens, positions))
    if tokens.dim() != 2 or len(tokens) != 1 or tokens.size(1) < start or positions.size(-1) < len(seq):
        raise InputError(
            f"get_masks_and_position_ids gave tokens {list(tokens.shape)} and position_ids {list(positions.shape)}. "
            f"Return [1, {len(seq)}] and [..., {len(seq)}]."
        )
    return tokens[:, :start], _square("The mask from get_masks_and_position_ids", mask, seq), positions


def _square(name: str, scores: Any, seq: torch.Tensor) -> torch.Tensor:
    """A four-dimensional view with a row and a column for each position, so that every step can slice it alike."""
    length = len(seq)
    if not isinstance(scores, torch.Tensor) or scores.dim() > 4 or any(1 != n < length for n in scores.shape[-2:]):
        found = f"has shape {list(scores.shape)}" if isinstance(scores, torch.Tensor) else f"is {scores!r}"
        raise InputError(f"{name} {found}. It must be [1, 1, {length}, {length}], for the whole of seq.")
    scores = scores.to(seq.device)[(None,) * (4 - scores.dim())]
    return scores[..., :length, :length].expand(-1, -1, length, length)


def _widened(tokens: torch.Tensor, mems: Mems, rows: int) -> Step:
    return tokens.expand(rows, -1).clone(), None if mems is None else mems.expand(-1, rows, -1, -1).contiguous()
