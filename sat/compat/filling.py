"""SwissArmyTransformer's generation calls, which fill in the -1 entries of a sequence.

They run on `sat.generation.loop.decode`, with a `MemsDecoder` and an adapter around the caller's strategy.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sat.compat.mems import MemsDecoder, ModelCaller, count_rows
from sat.compat.strategies import BaseStrategy, BuiltinStrategy, FillingStrategy, Mems, ban_tokens, check_number
from sat.errors import InputError
from sat.generation.loop import OpenCall, Strategy, decode
from sat.generation.rollback import Savepoint
from sat.mpu.random import shared_rng
from sat.ops.precision import at_least_fp32

#: From `seq` [T]: the tokens [1, T], the mask [1, 1, T, T] and the positions [..., T].
MasksAndPositions = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]

#: A stream verifies its steps early, rather than hold more copies of mems than this.
_MAX_MEMS_COPIES = 8

#: Keywords that must not be passed on to the model, each with what to do instead.
_REFUSED_KEYWORDS = {
    "input_ids": "Pass the tokens as seq.",
    "position_ids": "Return them from get_masks_and_position_ids.",
    "attention_mask": "Return it from get_masks_and_position_ids.",
    "kv_cache": "Its cache is mems; model.generate uses a KVCache.",
    **dict.fromkeys(("temperature", "top_k", "top_p", "num_beams", "end_tokens"), "Pass it to the strategy."),
}


def get_masks_and_position_ids_default(seq: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For `seq` [T], return the tokens [1, T], a causal mask [1, 1, T, T], and the positions [1, T] from 0."""
    mask = torch.ones(1, 1, len(seq), len(seq), device=seq.device).tril_()
    return seq[None], mask, torch.arange(len(seq), device=seq.device)[None]


def filling_sequence(
    model: nn.Module,
    seq: Tensor,
    batch_size: int,
    strategy: FillingStrategy | None = None,
    max_memory_length: int = 100000,
    log_attention_weights: Tensor | None = None,
    get_masks_and_position_ids: MasksAndPositions = get_masks_and_position_ids_default,
    mems: Mems = None,
    **kw_args: Any,
) -> Any:
    """Generate a token for each -1 in `seq` [T], in `batch_size` samples, and return `strategy.finalize(tokens, mems)`.

    The default strategy is a new `BaseStrategy()`. Its result is the tokens [batch_size, length], prompt included, and
    the `mems` of all but the last. `mems` from an earlier call stand for the first tokens of `seq`. `kw_args` go to the
    model at each step.
    """
    arguments = (max_memory_length, log_attention_weights, get_masks_and_position_ids, mems, kw_args)
    decoder, filling = _prepare(model, seq, batch_size, strategy, *arguments)

    def fill() -> Generator[tuple[Tensor, Mems], None, None]:
        for _ in filling.run(decoder, streaming=False):
            pass
        yield decoder.tokens, decoder.mems

    [(tokens, mems)] = OpenCall(fill(), decoder.model.open_calls)
    return filling.strategy.finalize(tokens, mems)


def stream_filling_sequence(
    model: nn.Module,
    seq: Tensor,
    batch_size: int,
    strategy: FillingStrategy | None = None,
    max_memory_length: int = 100000,
    log_attention_weights: Tensor | None = None,
    get_masks_and_position_ids: MasksAndPositions = get_masks_and_position_ids_default,
    mems: Mems = None,
    **kw_args: Any,
) -> Iterator[tuple[Tensor, Mems]]:
    """Like `filling_sequence`, but yield `(tokens, mems)` after each generated token, and do not call `finalize`."""
    arguments = (max_memory_length, log_attention_weights, get_masks_and_position_ids, mems, kw_args)
    decoder, filling = _prepare(model, seq, batch_size, strategy, *arguments)

    def stream() -> Generator[tuple[Tensor, Mems], None, None]:
        for step in filling.run(decoder, streaming=True):
            if step.strategy_state is not None:  # the step was held back for verification
                step.strategy_state.restore()  # the caller may read `strategy.is_done` between steps
                step.mems = None if step.mems is None else step.mems.contiguous()
            yield step.tokens, step.mems

    # This function is not a generator itself, so that it reports bad arguments at once.
    return OpenCall(stream(), decoder.model.open_calls)


def evaluate_perplexity(
    model: nn.Module,
    tokens: Tensor,
    attention_mask: Tensor | int | None,
    position_ids: Tensor | None,
    loss_mask: Tensor,
    invalid_slices: Iterable[Any] = (),
    reduction: str = "mean",
) -> Tensor:
    """Return each sequence's negative log-likelihood [batch] over the `tokens` [batch, T] where `loss_mask` is not 0.

    `reduction` is "mean" or "sum" over each sequence, or "none" for [batch, T - 1]. The tokens in `invalid_slices` are
    taken out of the distribution.
    """
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"reduction is {reduction!r}. Pass 'mean', 'sum' or 'none'.")
    caller = ModelCaller(model)
    tokens = torch.atleast_2d(torch.as_tensor(tokens, device=caller.device))
    weights = torch.atleast_2d(torch.as_tensor(loss_mask, device=caller.device))
    if tokens.dim() != 2 or tokens.is_floating_point() or weights.shape not in (tokens.shape, tokens[:1].shape):
        raise InputError(
            f"tokens has shape {list(tokens.shape)} and loss_mask {list(weights.shape)}. Pass ids [batch, length] "
            "and a loss_mask [batch or 1, length] that lines up with them."
        )
    positions = None if position_ids is None else torch.atleast_2d(position_ids.to(caller.device))
    logits, _ = caller(caller.binding, input_ids=tokens, position_ids=positions, attention_mask=attention_mask)
    log_probs = ban_tokens(at_least_fp32(logits[:, :-1]), invalid_slices).log_softmax(-1)
    weights = weights[:, 1:].to(log_probs.dtype)
    picked = log_probs.gather(-1, (tokens[:, 1:].long() * (weights != 0))[..., None])[..., 0]
    losses = torch.where(weights != 0, -picked * weights, 0)  # an unscored token may be an invalid one, at -inf
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum(-1)
    if not bool(weights.any(-1).all()):
        raise InputError("loss_mask selects no token after the first in some row, which has no mean. Select one.")
    return losses.sum(-1) / weights.sum(-1)


@dataclass
class _Step:
    tokens: Tensor
    mems: Mems
    #: For a step that a stream holds back: the strategy's attributes after it, and the number of its copy of mems.
    strategy_state: Savepoint | None = None
    mems_copy: int = 0


class _Filling(Strategy[MemsDecoder, _Step]):
    """Adapts a SwissArmyTransformer strategy to the decoding loop. Each step fills one -1 of `seq`."""

    def __init__(self, strategy: FillingStrategy, seq: Tensor, batch_size: int) -> None:
        self.strategy = strategy
        self._seq = seq
        self._batch_size = batch_size
        #: The positions to fill, followed by the length of `seq`.
        self._blanks: list[int] = [*(seq < 0).nonzero()[:, 0].tolist(), len(seq)]
        self._filled = 0
        self._is_done = self._is_streaming = False

    @property
    def prompt_length(self) -> int:
        return self._blanks[0]

    @property
    def is_done(self) -> bool:
        return self._is_done

    def run(self, decoder: MemsDecoder, streaming: bool) -> Iterator[_Step]:
        if isinstance(self.strategy, BuiltinStrategy):
            self.strategy.start_anew()  # an earlier stream, or an error, may have left it unfinalized
        self._is_streaming = streaming
        return decode(decoder, self, streaming=streaming)

    def step(self, decoder: MemsDecoder) -> _Step:
        if self.prompt_length == len(self._seq):  # there is nothing to fill, but the caller still gets the mems
            decoder.catch_up()
            decoder.advance(*self._for_each_sample(decoder.tokens, decoder.mems))
            self._is_done = True
            return _Step(decoder.tokens, decoder.mems)

        logits = decoder.logits()
        tokens, mems = decoder.tokens, decoder.mems
        if self._filled == 0:  # the prompt ran once for all samples
            logits = logits.expand(self._batch_size, -1).clone()
            tokens, mems = self._for_each_sample(tokens, mems)
        elif decoder.is_verifying:
            tokens = tokens.clone()  # the strategy may edit them in place
        tokens, mems, has_ended = self._ask_strategy(decoder, logits, tokens, mems)
        self._filled += 1
        if not has_ended:
            given = self._seq[tokens.size(1) : self._blanks[self._filled]]
            tokens = torch.cat([tokens, given.expand(len(tokens), -1)], 1)
        decoder.advance(tokens, mems)
        if tokens.size(1) == len(self._seq):
            decoder.catch_up()
        self._is_done = has_ended or tokens.size(1) == len(self._seq)
        return _Step(decoder.tokens, decoder.mems)

    def snapshot(self) -> tuple[Savepoint, int, bool]:
        return Savepoint([self.strategy]), self._filled, self._is_done

    def restore(self, snapshot: tuple[Savepoint, int, bool]) -> None:
        strategy_state, self._filled, self._is_done = snapshot
        strategy_state.restore()

    def hold(self, held: list[_Step], step: _Step) -> bool:
        """Keep a stream's step until it is verified, with as few copies of `mems` as possible.

        Each step has its own mems. Those that have only grown since are replaced by views of the latest.
        """
        if not self._is_streaming:
            held[:] = [step]  # only the last one is needed
            return True
        step.strategy_state = Savepoint([self.strategy])
        step.mems_copy = held[-1].mems_copy if held else 0
        if step.mems is not None and held and _starts_with(step.mems, held[-1].mems):
            for earlier in held:
                if earlier.mems_copy == step.mems_copy and earlier.mems is not None:
                    earlier.mems = step.mems[:, :, : earlier.mems.size(2)]
        elif step.mems is not None:
            step.mems_copy += 1
        held.append(step)
        return step.mems_copy < _MAX_MEMS_COPIES

    def _for_each_sample(self, tokens: Tensor, mems: Mems) -> tuple[Tensor, Mems]:
        if mems is not None:
            mems = mems.expand(-1, self._batch_size, -1, -1).contiguous()
        return tokens.expand(self._batch_size, -1).clone(), mems

    def _ask_strategy(
        self, decoder: MemsDecoder, logits: Tensor, tokens: Tensor, mems: Mems
    ) -> tuple[Tensor, Mems, bool]:
        """Call the strategy, and return its tokens, its mems and whether it is done, the same on every rank."""
        group = decoder.model.group
        with shared_rng(group, logits.device):
            longer, mems = self.strategy.forward(logits, tokens, mems)
        if longer.dim() != 2 or longer.size(1) != tokens.size(1) + 1:
            raise InputError(
                f"{type(self.strategy).__name__}.forward turned tokens {list(tokens.shape)} into {list(longer.shape)}. "
                "It must append one token to each row."
            )
        # A strategy may draw from other generators than torch's, and ranks that diverge compute garbage or hang.
        return group.broadcast(longer), mems, bool(group.broadcast(torch.tensor(int(self.strategy.is_done))))


def _starts_with(mems: Tensor, earlier: Mems) -> bool:
    return earlier is not None and torch.equal(mems[:, :, : earlier.size(2)], earlier)


def _prepare(
    model: nn.Module,
    seq: Tensor,
    batch_size: int,
    strategy: FillingStrategy | None,
    max_memory_length: int,
    bias: Tensor | None,
    get_masks_and_position_ids: MasksAndPositions,
    mems: Mems,
    kw_args: dict[str, Any],
) -> tuple[MemsDecoder, _Filling]:
    """Check the arguments of `filling_sequence`, and return the decoder and the strategy for the decoding loop."""
    if strategy is None:
        strategy = BaseStrategy()
    caller = ModelCaller(model)
    _check_arguments(seq, batch_size, strategy, max_memory_length, kw_args)
    seq = seq.to(caller.device, torch.long)
    filling = _Filling(strategy, seq, batch_size)

    tokens, mask, positions = get_masks_and_position_ids(seq)
    tokens, positions = torch.atleast_2d(tokens.to(seq.device), positions.to(seq.device))
    if tokens.shape[:-1] != (1,) or tokens.size(1) < filling.prompt_length or positions.size(-1) < len(seq):
        raise InputError(
            f"get_masks_and_position_ids gave tokens {list(tokens.shape)} and position_ids {list(positions.shape)}. "
            f"Return [1, {len(seq)}] and [..., {len(seq)}]."
        )
    mask = caller.model.plain_mask(_as_square("The mask from get_masks_and_position_ids", mask, seq))
    if bias is not None:
        bias = _as_square("log_attention_weights", bias, seq)
    if mems is not None:
        _check_mems(mems, filling.prompt_length, batch_size, max_memory_length)

    decoder = MemsDecoder(
        caller,
        tokens[:, : filling.prompt_length],
        mems,
        mask=mask,
        positions=positions,
        bias=bias,
        max_memory_length=max_memory_length,
        keywords=kw_args,
    )
    return decoder, filling


def _check_arguments(
    seq: object, batch_size: int, strategy: object, max_memory_length: int, keywords: dict[str, Any]
) -> None:
    if not isinstance(seq, Tensor) or seq.dim() != 1 or seq.is_floating_point():
        found = f"{seq.dtype} {list(seq.shape)}" if isinstance(seq, Tensor) else f"a {type(seq).__name__}"
        raise InputError(f"seq is {found}. Pass one 1-dimensional tensor of ids; model.generate takes batches.")
    if not len(seq) or seq[0] < 0:
        raise InputError("seq has no prompt. Begin it with at least one token, such as the model's bos_token_id.")
    check_number("batch_size", batch_size, 1, whole=True)
    check_number("max_memory_length", max_memory_length, whole=True)
    if isinstance(strategy, type) or not all(hasattr(strategy, name) for name in ("forward", "is_done", "finalize")):
        raise InputError(
            f"strategy is {strategy!r}. Pass an object with forward, is_done and finalize: BaseStrategy()."
        )
    for name in keywords:
        if name in _REFUSED_KEYWORDS:
            raise InputError(f"filling_sequence does not take {name}. {_REFUSED_KEYWORDS[name]}")
    encoder_rows = count_rows(keywords.get("encoder_outputs"))
    if encoder_rows not in (1, batch_size):
        raise InputError(f"encoder_outputs has {encoder_rows} rows. Pass one, for the one prompt.")


def _check_mems(mems: object, prompt_length: int, batch_size: int, max_memory_length: int) -> None:
    """Raise unless `mems` can be the cache of the prompt's first tokens."""
    if not isinstance(mems, Tensor) or mems.dim() != 4 or mems.size(1) not in (1, batch_size):
        raise InputError(f"mems must be [layers, {batch_size} or 1, cached length, width], as update_mems builds.")
    length = mems.size(2)
    if length >= prompt_length:
        raise InputError(
            f"mems covers {length} positions, but the prompt has only {prompt_length}. Begin seq with the cached "
            "tokens, and at least one more."
        )
    if length == max_memory_length and length < prompt_length - 1:
        raise InputError("mems is as long as max_memory_length, so it may have lost its start. Pass mems=None.")


def _as_square(name: str, scores: object, seq: Tensor) -> Tensor:
    """Return a mask or a bias as a 4-D view with a row and a column for each position, which each step can slice."""
    length = len(seq)
    if not isinstance(scores, Tensor) or scores.dim() > 4 or any(n != 1 and n < length for n in scores.shape[-2:]):
        found = f"has shape {list(scores.shape)}" if isinstance(scores, Tensor) else f"is {scores!r}"
        raise InputError(f"{name} {found}. It must be [1, 1, {length}, {length}], for the whole of seq.")
    four_dims = scores.to(seq.device)[(None,) * (4 - scores.dim())]
    return four_dims[..., :length, :length].expand(-1, -1, length, length)
