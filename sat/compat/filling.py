"""SwissArmyTransformer's generation loop, which fills the -1s of a sequence and keeps its cache in `mems`."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sat.compat.strategies import BaseStrategy, ConstrainedStrategy, Mems, Strategy, check_number, ruled_out
from sat.errors import InputError, listing, warn
from sat.generation.decoder import logits_agree
from sat.model import routes
from sat.model.base_model import BaseModel
from sat.model.binding import unmarked_behind_cache
from sat.model.mixins.cached import CachedAutoregressiveMixin
from sat.model.scoring import checked_logits
from sat.mpu.random import shared_rng

__all__ = [
    "evaluate_perplexity",
    "filling_sequence",
    "get_masks_and_position_ids_default",
    "stream_filling_sequence",
    "update_mems",
]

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


def update_mems(hiddens: Sequence[torch.Tensor] | None, mems: Mems, max_memory_length: int) -> Mems:
    """Append each layer's `mem_kv` [batch, length, width] to `mems`, and keep the last `max_memory_length`."""
    check_number("max_memory_length", max_memory_length, whole=True)
    if hiddens is None:
        return None
    if not len(hiddens) or not all(isinstance(layer, torch.Tensor) for layer in hiddens):
        raise InputError("update_mems needs a mem_kv tensor from every layer. Add CachedAutoregressiveMixin().")
    joined = torch.stack(list(hiddens)).detach()
    if mems is not None:
        layers, batch, _, width = joined.shape
        if mems.dim() != 4 or (len(mems), mems.size(3)) != (layers, width) or mems.size(1) not in (1, batch):
            raise InputError(
                f"mems has shape {list(mems.shape)}, but the new entries need [{layers}, {batch} or 1, cached length, "
                f"{width}]. Pass the mems of the same model and batch, or None."
            )
        joined = torch.cat([mems.detach().expand(-1, batch, -1, -1), joined], 2)
    return joined[:, :, max(0, joined.size(2) - max_memory_length) :]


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
    with _Model(model).caching():  # once, where a stream has to do it for each step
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
    strategy, runner = BaseStrategy() if strategy is None else strategy, _Model(model)
    _check_call(seq, batch_size, strategy, max_memory_length, kw_args)
    seq = seq.to(runner.device, torch.long)
    holes: list[int] = (seq < 0).nonzero()[:, 0].tolist()
    start = holes[0] if holes else len(seq)
    tokens, mask, positions = _laid_out(get_masks_and_position_ids, seq, start)
    if log_attention_weights is not None:
        log_attention_weights = _square("log_attention_weights", log_attention_weights, seq)
    passes = _Passes(runner, mask, positions, log_attention_weights, max_memory_length, kw_args)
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
    runner = _Model(model)
    tokens, weights = (torch.atleast_2d(torch.as_tensor(x, device=runner.device)) for x in (tokens, loss_mask))
    if tokens.dim() != 2 or tokens.is_floating_point() or weights.shape not in (tokens.shape, tokens[:1].shape):
        raise InputError(
            f"tokens has shape {list(tokens.shape)} and loss_mask {list(weights.shape)}. Pass ids [batch, length] "
            "and a loss_mask [batch or 1, length] that lines up with them."
        )
    positions = None if position_ids is None else torch.atleast_2d(position_ids.to(runner.device))
    logits, _ = runner(input_ids=tokens, position_ids=positions, attention_mask=attention_mask)
    log_probs = ruled_out(_precise(logits[:, :-1]), invalid_slices).log_softmax(-1)
    weights = weights[:, 1:].to(log_probs.dtype)
    picked = log_probs.gather(-1, (tokens[:, 1:].long() * (weights != 0))[..., None])[..., 0]
    losses = torch.where(weights != 0, -picked * weights, 0)  # an unscored token may be an invalid one, at -inf
    if reduction == "mean" and not bool(weights.any(-1).all()):
        raise InputError("loss_mask selects no token after the first in some row, which has no mean. Select one.")
    return losses if reduction == "none" else losses.sum(-1) / (weights.sum(-1) if reduction == "mean" else 1)


def _fill(
    passes: "_Passes",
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
    model: "_Model", strategy: Strategy, logits: torch.Tensor, tokens: torch.Tensor, mems: Mems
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


class _Model:
    """Calls a model, wrapped or not, for whole logits, without gradients or dropout."""

    def __init__(self, model: Any) -> None:
        self._called = model
        while not isinstance(model, BaseModel):
            inner = getattr(model, "_orig_mod", None) or getattr(model, "module", None)
            if inner is None:
                raise InputError(f"Generation needs a BaseModel, not a {type(model).__name__}. Pass the model itself.")
            if isinstance(model, DistributedDataParallel):
                self._called = inner  # its forward waits for all replicas, which stop at different lengths
            model = inner
        self.core: BaseModel = model
        self.device, self.group = model._first_weight().device, model.transformer.parallel_group

    def caching(self) -> AbstractContextManager[Any]:
        """A cache mixin that is added last stands where the KV cache does."""
        if self.core._binding.reads_mems:
            return nullcontext()
        return self.core.using(**{"filling-sequence-cache": CachedAutoregressiveMixin()})

    def __call__(self, **keywords: Any) -> tuple[torch.Tensor, list[dict[str, Any]]]:
        if keywords.get("parallel_output") and self.group.size > 1:
            raise InputError("Choosing a token needs the whole vocabulary's logits. Leave out parallel_output=True.")
        if self.core.transformer.parallel_output:
            keywords["parallel_output"] = False
        with torch.no_grad(), _evaluating(self.core):
            output = self._called(**keywords)
        logits, *layers = [output] if isinstance(output, torch.Tensor) else output
        return checked_logits(self.core, logits), [layer if isinstance(layer, dict) else {} for layer in layers]


class _Passes:
    """The forward passes over one growing sequence, cached for as long as that is right."""

    def __init__(
        self,
        model: _Model,
        mask: torch.Tensor,
        positions: torch.Tensor,
        bias: torch.Tensor | None,
        memory: int,
        keywords: dict[str, Any],
    ) -> None:
        self.model, self._mask, self._positions, self._bias, self._memory = model, mask, positions, bias, memory
        self._keywords, self._encoded = keywords, keywords.get("encoder_outputs")
        #: For each position that has run, the first key that was still in memory.
        self._oldest: list[int] = []
        self._caching, binding = True, model.core._binding
        # Whoever adds the mixin has chosen its place. Where we add it, unmarked hooks may not expect a cache.
        self._doubtful = [] if binding.reads_mems else unmarked_behind_cache(binding.plan)
        # A hook or a forward that reads encoder_outputs would not expect keys and values in their place.
        self._reuses_cross = not routes.own_forward(model.core) and all(
            link.builtin or link.point == "attention_fn" for link in binding.plan.links
        )
        if reason := routes.cache_refusal(model.core):
            self._drop_cache(reason)

    def resume(self, mems: Mems, prompt_length: int, batch_size: int) -> Mems:
        """Take `mems` as the cache of the prompt's first tokens."""
        if _rows(self._encoded) not in (1, batch_size):
            raise InputError(f"encoder_outputs has {_rows(self._encoded)} rows. Pass one, for the one prompt.")
        if mems is None:
            return None
        if not isinstance(mems, torch.Tensor) or mems.dim() != 4 or mems.size(1) not in (1, batch_size):
            raise InputError(f"mems must be [layers, {batch_size} or 1, cached length, width], as update_mems builds.")
        length = mems.size(2)
        if length >= prompt_length:
            raise InputError(
                f"mems covers {length} positions, but the prompt has only {prompt_length}. Begin seq with the cached "
                "tokens, and at least one more."
            )
        if length == self._memory < prompt_length - 1:
            raise InputError("mems is as long as max_memory_length, so it may have lost its start. Pass mems=None.")
        self._oldest = [0] * length
        return mems[:, :, max(0, length - self._memory) :].to(self.model.device)

    def catch_up(self, tokens: torch.Tensor, mems: Mems) -> Mems:
        """The cache of all but the last token, which given tokens at the end have left behind."""
        if not self._caching:
            return None
        return self.step(tokens[:, :-1], mems)[1] if len(self._oldest) < tokens.size(1) - 1 else mems

    def step(self, tokens: torch.Tensor, mems: Mems) -> tuple[torch.Tensor, Mems]:
        """The logits [batch, vocabulary] after `tokens` [batch, length], and the cache of them all."""
        start = len(self._oldest)
        self._oldest += [max(0, start - self._memory)] * (tokens.size(1) - start)
        rows = max(len(tokens), 1 if start else _rows(self._encoded), 1 if mems is None else mems.size(1))
        tokens = tokens.expand(rows, -1)
        if self._caching and start and (mems is None or mems.size(2) > start):
            self._drop_cache("The strategy did not return the mems that it was given.")
        if not self._caching:
            return self._uncached(tokens), None
        if self._doubtful and start:
            return self._verified(tokens, start, mems)
        return self._cached(tokens, start, mems)

    def _cached(self, tokens: torch.Tensor, start: int, mems: Mems) -> tuple[torch.Tensor, Mems]:
        queries, keys = (
            slice(start, tokens.size(1)),
            slice(start - (0 if mems is None else mems.size(2)), tokens.size(1)),
        )
        with self.model.caching():
            logits, layers = self._call(tokens, queries, keys, self._mask[..., queries, keys], mems)
        new: list[Any] = [layer.get("mem_kv") for layer in layers]
        if reason := _unusable(new, tokens.size(1) - start):
            self._drop_cache(reason)
            return self._uncached(tokens) if start else logits, None
        if self._reuses_cross and isinstance(self._encoded, torch.Tensor):
            self._encoded = [layer.get("mem_cross") for layer in layers]
        return logits, update_mems(new, mems, self._memory)

    def _uncached(self, tokens: torch.Tensor) -> torch.Tensor:
        whole = slice(0, tokens.size(1))
        mask = self._mask[..., whole, whole]
        if self._oldest[-1]:  # hide what a cache would have forgotten
            mask = mask * (torch.arange(whole.stop, device=mask.device) >= tokens.new_tensor(self._oldest)[:, None])
        return self._call(tokens, whole, whole, mask, None)[0]

    def _verified(self, tokens: torch.Tensor, start: int, mems: Mems) -> tuple[torch.Tensor, Mems]:
        """A hook can be right on the prompt and wrong on one query against many keys. One plain pass tells."""
        expected, doubtful, self._doubtful = self._uncached(tokens), self._doubtful, []
        try:
            logits, mems = self._cached(tokens, start, mems)
            if not self._caching or logits_agree(logits, expected):
                return logits, mems
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, InputError):
            pass
        hooks = listing(f"{link.owner!r} ({link.place})" for link in doubtful)
        self._drop_cache(
            f"The result changes with the cache under {hooks}. Mark a wrapper that works on new positions @pre_cache."
        )
        return expected, None

    def _call(
        self, tokens: torch.Tensor, queries: slice, keys: slice, mask: torch.Tensor, mems: Mems
    ) -> tuple[torch.Tensor, list[dict[str, Any]]]:
        logits, layers = self.model(
            input_ids=tokens[:, queries].contiguous(),
            position_ids=self._positions[..., queries],
            attention_mask=mask,
            mems=mems,
            log_attention_weights=None if self._bias is None else self._bias[..., queries, keys],
            **self._keywords | {"encoder_outputs": _for_rows(self._encoded, len(tokens))},
        )
        return _precise(logits[:, -1]), layers

    def _drop_cache(self, reason: str) -> None:
        warn(f"Generating without the cache, which is slower, and mems is neither read nor returned. {reason}")
        self._caching = False


def _unusable(reported: list[Any], tokens: int) -> str | None:
    """Why the layers' `mem_kv` cannot be cached, if so."""
    for layer, new in enumerate(reported or [None]):
        if new is None:
            return (
                f"Layer {layer} reports no mem_kv. A hook that replaces attention must call "
                "self.transformer.hooks['attention_fn'] once and pass **kw_args on."
            )
        if new.size(1) != tokens:
            return f"A hook turned {tokens} new tokens into {new.size(1)} keys. Mark one that adds keys @post_cache."
    return None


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


def _rows(encoded: Any) -> int:
    if isinstance(encoded, list | tuple):
        return max(map(_rows, encoded), default=1)
    return len(encoded) if isinstance(encoded, torch.Tensor) else 1


def _for_rows(encoded: Any, rows: int) -> Any:
    """`encoder_outputs`, a tensor or each layer's keys and values, with a row for each sample."""
    if isinstance(encoded, list | tuple):
        return [_for_rows(part, rows) for part in encoded]
    return encoded[:rows].expand(rows, *encoded.shape[1:]) if isinstance(encoded, torch.Tensor) else encoded


def _precise(logits: torch.Tensor) -> torch.Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """For one pass only, so that the caller finds the model as it was between a stream's steps."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
