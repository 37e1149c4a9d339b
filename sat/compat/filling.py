"""SwissArmyTransformer's generation loop, which fills the -1s of a sequence and keeps its cache in `mems`."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from sat.compat.mems import Passes, Unwrapped
from sat.compat.mems import update_mems as update_mems
from sat.compat.strategies import BaseStrategy, ConstrainedStrategy, Mems, Strategy, check_number, ruled_out
from sat.errors import InputError
from sat.generation.attributes import SavedAttributes
from sat.generation.open_call import OpenCall
from sat.generation.verification import steps_to_next_check
from sat.model.binding import open_calls
from sat.mpu.random import shared_rng
from sat.ops.precision import at_least_fp32

Layout = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor, torch.Tensor]]
Step = tuple[torch.Tensor, Mems]

#: A stream verifies its steps early, rather than hold more copies of mems than this.
_MOST_MEMS_HELD = 8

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
    filling, start = _begin(model, seq, batch_size, strategy, *options, kw_args)
    return strategy.finalize(*next(filling.as_open_call(filling.last_step(start))))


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
) -> Iterator[Step]:
    """`filling_sequence`, yielding (tokens, mems) for each place that it fills. It does not finalize."""
    strategy = BaseStrategy() if strategy is None else strategy
    options = (max_memory_length, log_attention_weights, get_masks_and_position_ids, mems)
    filling, start = _begin(model, seq, batch_size, strategy, *options, kw_args)
    # Not a generator itself, so that bad arguments are reported by this call.
    return filling.as_open_call(filling.stream(start))


def _begin(
    model: nn.Module,
    seq: torch.Tensor,
    batch_size: int,
    strategy: Strategy,
    max_memory_length: int,
    log_attention_weights: torch.Tensor | None,
    layout: Layout,
    mems: Mems,
    kw_args: dict[str, Any],
) -> tuple["_Filling", Step]:
    """Check the call. Returns its loop, and the prompt with its `mems`."""
    runner = Unwrapped(model)
    _check_call(seq, batch_size, strategy, max_memory_length, kw_args)
    seq = seq.to(runner.device, torch.long)
    holes: list[int] = (seq < 0).nonzero()[:, 0].tolist()
    start = holes[0] if holes else len(seq)
    tokens, mask, positions = _laid_out(layout, seq, start)
    if log_attention_weights is not None:
        log_attention_weights = _square("log_attention_weights", log_attention_weights, seq)
    passes = Passes(runner, mask, positions, log_attention_weights, max_memory_length, kw_args)
    return _Filling(passes, seq, holes, batch_size, strategy), (tokens, passes.resume(mems, start, batch_size))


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
    logits, _ = runner(runner.binding, input_ids=tokens, position_ids=positions, attention_mask=attention_mask)
    log_probs = ruled_out(at_least_fp32(logits[:, :-1]), invalid_slices).log_softmax(-1)
    weights = weights[:, 1:].to(log_probs.dtype)
    picked = log_probs.gather(-1, (tokens[:, 1:].long() * (weights != 0))[..., None])[..., 0]
    losses = torch.where(weights != 0, -picked * weights, 0)  # an unscored token may be an invalid one, at -inf
    if reduction == "mean" and not bool(weights.any(-1).all()):
        raise InputError("loss_mask selects no token after the first in some row, which has no mean. Select one.")
    return losses if reduction == "none" else losses.sum(-1) / (weights.sum(-1) if reduction == "mean" else 1)


@dataclass
class _Filling:
    """The loop over the `holes` of `seq`. Under undeclared hooks it gives out no step before that is verified."""

    passes: Passes
    seq: torch.Tensor
    holes: list[int]
    batch_size: int
    strategy: Strategy

    def as_open_call(self, steps: Generator[Step, None, None]) -> OpenCall[Step]:
        return OpenCall(steps, [open_calls(self.passes.model.core.transformer)])

    def last_step(self, start: Step) -> Generator[Step, None, None]:
        def fill() -> Step:
            return deque(self._steps(start, 0), maxlen=1).pop()[0]

        yield self.passes.verified(fill, self.strategy) if self.passes.needs_verifying else fill()

    def stream(self, step: Step) -> Generator[Step, None, None]:
        filled, is_done = 0, False
        while self.passes.needs_verifying and not is_done:
            held, is_done = self.passes.verified(partial(self._held_steps, step, filled), self.strategy)
            filled += len(held)
            for tokens, mems, strategy_then in held:
                strategy_then.restore()  # the reader may ask it whether it is done
                step = (tokens, None if mems is None else mems.contiguous())
                yield step
        if not is_done:
            yield from (step for step, _ in self._steps(step, filled))

    def _held_steps(self, start: Step, filled: int) -> tuple[list[tuple[torch.Tensor, Mems, SavedAttributes]], bool]:
        """The steps up to a stream's next check, and whether they are the last."""
        held: list[tuple[torch.Tensor, Mems, SavedAttributes]] = []
        count, first_shared, copies = steps_to_next_check(filled, start[0].size(1)), 0, 0
        for (tokens, mems), is_last in self._steps(start, filled):
            # Each step has its own mems. Those that only grew can be views of the latest.
            if held and mems is not None and _begins_with(mems, held[-1][1]):
                for at, (own, earlier, attributes) in enumerate(held[first_shared:], first_shared):
                    held[at] = (own, None if earlier is None else mems[:, :, : earlier.size(2)], attributes)
            elif mems is not None:
                first_shared, copies = len(held), copies + 1
            held.append((tokens, mems, SavedAttributes([self.strategy])))
            if is_last or len(held) == count or copies == _MOST_MEMS_HELD:
                break
        return held, is_last

    def _steps(self, start: Step, filled: int) -> Iterator[tuple[Step, bool]]:
        """Each step after the first `filled`, with whether it is the last."""
        passes, seq, (tokens, mems) = self.passes, self.seq, start
        if filled == 0 and isinstance(self.strategy, ConstrainedStrategy):
            self.strategy.start_anew()  # a stream or an error leaves it unfinalized
        if not self.holes:
            yield _widened(tokens, passes.catch_up(tokens, mems), self.batch_size), True
        for hole, following in zip(self.holes[filled:], [*self.holes[filled + 1 :], len(seq)], strict=False):
            logits, mems = passes.step(tokens, mems)
            if not bool(logits.amax(-1).isfinite().all()):
                raise InputError(
                    f"The logits for place {hole} are not finite. Check the weights and the mixins; in fp16, try bf16."
                )
            if hole == self.holes[0]:  # the prompt ran once for all samples
                logits = logits.expand(self.batch_size, -1).clone()
                tokens, mems = _widened(tokens, mems, self.batch_size)
            tokens, mems, done = _choose(passes.model, self.strategy, at_least_fp32(logits), tokens, mems)
            if not done:
                tokens = torch.cat([tokens, seq[hole + 1 : following].expand(len(tokens), -1)], 1)
            if tokens.size(1) == len(seq):
                mems = passes.catch_up(tokens, mems)
            yield (tokens, mems), done or hole == self.holes[-1]
            if done:
                return


def _begins_with(mems: torch.Tensor, earlier: Mems) -> bool:
    return earlier is not None and torch.equal(mems[:, :, : earlier.size(2)], earlier)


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
