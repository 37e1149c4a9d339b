"""Checks that decoding with a cache gave the same results as decoding without one.

A cached step shows a hook only the new positions, which is wrong for a hook that mixes positions. So the steps under a
hook that declares nothing are logged, and compared with one uncached pass over the text. That pass gives the output of
every step for the price of a prefill.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sat.errors import InputError, listing
from sat.generation.language_model import LanguageModel
from sat.generation.rollback import Savepoint, pass_lock
from sat.ops.precision import at_least_fp32, is_tf32_enabled
from sat.ops.quantized import rounds_inputs

_FP32_EPSILON = torch.finfo(torch.float32).eps
#: A logit this low bans its token, so its exact value does not matter.
_BANNED = -1e4


class MismatchError(Exception):
    """Raised when cached steps differ from an uncached pass. The decoding loop catches it and rolls them back."""


@dataclass
class _LoggedStep:
    #: The number of tokens that each row had at this step.
    length: int
    #: [batch, width]: the model's output at the last position.
    output: Tensor
    #: [batch]: false for rows that had finished, whose output is not compared. None if all are.
    unfinished: Tensor | None
    #: The row indices of each reordering between this step and the next, as beam search makes them.
    reorderings: list[Tensor] = field(default_factory=list)


class BaseDecoder(ABC):
    """Runs a model on a growing batch of tokens, and can verify its cached steps against an uncached pass.

    This is what the decoding loop needs of a decoder. A subclass owns the tokens and the cache. It reports each cached
    step to `_log_step`, and, once there are logged steps, each reordering of the rows to `_log_reorder`.
    """

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.lock = pass_lock(model.hook_owners)
        #: Inside `verifying`: the state of the hooks before the first step. Otherwise None.
        self._savepoint: Savepoint | None = None
        self._log: list[_LoggedStep] = []

    @property
    @abstractmethod
    def tokens(self) -> Tensor:
        """The prompts with the tokens chosen so far, [batch, length]."""

    @property
    @abstractmethod
    def is_cached(self) -> bool:
        """Whether the next step will use a cache."""

    @abstractmethod
    def snapshot(self) -> Any:
        """Return what `restore` needs to bring the tokens back to this point."""

    @abstractmethod
    def restore(self, snapshot: Any) -> None:
        """Bring the tokens back to a `snapshot`. This follows `fall_back`, which has discarded the cache."""

    @abstractmethod
    def fall_back(self, error: Exception) -> str:
        """Give up a fast path because a step raised `error`, and return the warning that tells the user so.

        Raises `error` again if a slower way of decoding cannot help.
        """

    @abstractmethod
    def _next_logits(self) -> Tensor:
        """Run the model, and return its logits [batch, vocabulary] after the last token."""

    @abstractmethod
    def _uncached_outputs(self, rows: Tensor | None, length: int, count: int) -> Tensor:
        """Run the first `length` tokens of `rows` (None for all) without a cache.

        Returns [rows, count, width]: the same kind of output as `_log_step` is given, at the last `count` positions.
        """

    @property
    def needs_verifying(self) -> bool:
        """Whether the next step would run a hook that has not declared itself right with a cache."""
        return self.is_cached and bool(self.model.undeclared)

    @property
    def is_verifying(self) -> bool:
        return self._savepoint is not None

    def logits(self) -> Tensor:
        """Return the logits [batch, vocabulary] for the next token, in at least fp32."""
        with torch.no_grad(), self.lock.shared():
            logits = self._next_logits()
        self._check_finite(logits)
        return at_least_fp32(logits)

    def _check_finite(self, logits: Tensor) -> None:
        maxima = logits.numpy().max(-1) if suits_numpy(logits) else logits.amax(-1)
        check_maxima(maxima.tolist(), self.tokens.size(1))

    @contextmanager
    def verifying(self, savepoint: Savepoint) -> Iterator[None]:
        """Log the cached steps in this block, and at its end raise `MismatchError` if an uncached pass differs.

        `savepoint` holds the state of the hooks at the start of the block.
        """
        self._savepoint = savepoint
        try:
            yield
            self._verify()
        finally:
            self._savepoint, self._log = None, []

    def _log_step(self, length: int, output: Tensor, unfinished: Tensor | None = None) -> None:
        if self.is_verifying:
            # A view would keep the whole pass's output alive, and a strategy may edit it in place.
            self._log.append(_LoggedStep(length, output.clone(), unfinished))

    def _log_reorder(self, rows: Tensor, on_host: list[int]) -> None:
        """Note that row i is about to become a copy of row `rows[i]`. `on_host` is `rows` as a list.

        Rows that are left out, such as pruned beams, are verified now. They have influenced the search, and no later
        pass will contain their last steps.
        """
        dropped = sorted(set(range(len(self.tokens))) - set(on_host))
        if dropped:
            self._verify_dropped(dropped)
        self._log[-1].reorderings.append(rows)

    def _verify_dropped(self, rows: list[int]) -> None:
        """Verify rows that leave the batch. A decoder that can run some rows without the others checks only those."""
        self._verify()

    def _verify(self, rows: Tensor | None = None) -> None:
        """Raise `MismatchError` unless an uncached pass reproduces the logged steps of `rows` (None for all)."""
        if not self._log:
            return
        length = self._log[-1].length
        count = length - self._log[0].length + 1
        try:
            with torch.no_grad(), Savepoint(self.model.hook_owners):
                expected = self._uncached_outputs(rows, length, count)
        except torch.OutOfMemoryError as error:
            error.add_note(f"This pass verifies {listing(self.model.undeclared)}. cacheable = True spares it.")
            raise
        if rows is None:
            rows = torch.arange(len(self.tokens), device=self.tokens.device)
        agrees = expected.shape[:2] == (len(rows), count) and _agrees(self._log, expected, rows, self.model.epsilon)
        if not self.model.on_all_ranks(agrees):
            raise MismatchError


def suits_numpy(x: Tensor) -> bool:
    """Whether NumPy can read `x` [..., batch, vocabulary]. Its sort, max and argmax are faster than torch's."""
    is_plain = type(x) is Tensor and x.is_cpu and not x.requires_grad
    return is_plain and x.dtype is torch.float32 and x.dim() > 1 and x.numel() > 0


def check_maxima(maxima: list[float], position: int) -> None:
    """Raise unless each row's highest logit is finite. A NaN anywhere in a row shows in its maximum."""
    if not all(map(math.isfinite, maxima)):
        raise InputError(
            f"The logits for position {position} are not finite. "
            "Check the weights and the mixins; in fp16, try bf16 or fp32."
        )


def _agrees(log: list[_LoggedStep], expected: Tensor, rows: Tensor, epsilon: float) -> bool:
    """Whether the logged steps that led to the current `rows` match `expected` [rows, positions, width]."""
    errors, is_compared = [], []
    for step in reversed(log):
        for reordering in reversed(step.reorderings):
            rows = reordering[rows]  # each row's index at that step, before later beam reorderings
        errors.append(relative_errors(step.output[rows], expected[:, step.length - log[0].length], epsilon))
        if step.unfinished is None:
            is_compared.append(torch.ones_like(rows, dtype=torch.bool))
        else:
            is_compared.append(step.unfinished[rows])
    compared = torch.cat(errors)
    if any(step.unfinished is not None for step in log):  # selecting by a mask is a host sync
        compared = compared[torch.cat(is_compared)]
    return are_rounding_errors(compared, epsilon)


def epsilon_of(model: nn.Module, weight: Tensor) -> float:
    """Return the machine epsilon of the coarsest type that `model` computes in. `weight` is any of its weights."""
    dtypes = [torch.float32, weight.dtype]
    device = weight.device.type
    if rounds_inputs(model):
        dtypes.append(torch.float16)  # 16-bit integers with one scale are about as exact
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        dtypes.append(torch.get_autocast_dtype(device))
    if device != "cpu" and is_tf32_enabled():
        dtypes.append(torch.float16)  # TF32 has as many mantissa bits as fp16
    return max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)


def relative_errors(output: Tensor, expected: Tensor, epsilon: float) -> Tensor:
    """Return the relative error [batch] of each row of `output`, which is hidden states or logits [batch, width]."""
    if output.shape != expected.shape:
        return torch.full((len(expected),), torch.inf, device=expected.device)
    output, expected = output.float(), expected.float()
    is_banned = (output <= _BANNED) & (expected <= _BANNED)
    error = (output - expected).masked_fill(is_banned, 0)
    expected = expected.masked_fill(expected <= _BANNED, 0)
    if epsilon <= _FP32_EPSILON:
        return error.abs().amax(-1) / expected.abs().amax(-1).clamp(min=1e-30)
    # In half precision a few huge entries would hide the rest, so this compares means. GPT-2's logits lie near -100.
    # Such an offset says nothing about how far apart they are, but it does coarsen their rounding.
    offset = expected.mean(-1, keepdim=True)
    size = (expected - offset).abs().mean(-1) + 0.1 * offset[:, 0].abs()
    return (error - error.mean(-1, keepdim=True)).abs().mean(-1) / size.clamp(min=1e-30)


def are_rounding_errors(errors: Tensor, epsilon: float) -> bool:
    """Whether these `relative_errors` are small enough to come from rounding alone.

    On GPT-2, a cached step and an uncached pass differ by up to 2e-6 in fp32. In half precision they differ by
    1.3 epsilon on average, and by several times that at single steps. The limits leave room for deeper models.
    """
    if epsilon <= _FP32_EPSILON:
        return bool((errors <= 1e-4).all())
    mean_limit, step_limit = 5 * epsilon, 32 * epsilon
    return bool((errors <= step_limit).all() & (errors.sum() <= mean_limit * len(errors) + step_limit))


def describe_fault(error: Exception) -> str:
    """Say how a step on a fast path went wrong, in words that can follow "a step" in a warning.

    An error that no slower path would avoid, such as running out of memory, is raised again.
    """
    if isinstance(error, torch.OutOfMemoryError | MemoryError | Warning):
        raise error
    if isinstance(error, MismatchError):
        return "gives another result than an uncached pass"
    first_line = str(error).strip().partition("\n")[0]
    return f"fails ({type(error).__name__}: {first_line})"


def cache_advice(fault: str, undeclared: Sequence[str]) -> str:
    """Return the text that tells a user why the cache was given up, and how to make these hooks work with it."""
    return (
        f"A cached step {fault} under {listing(undeclared)}. A step shows a hook only the new positions. To be cached, "
        "read earlier ones with sat.last_positions or sat.layer_state, and number them by position_ids, not by a "
        "tensor's shape. Mark an attention_fn wrapper that works on new positions with @pre_cache; any other must "
        "allow for fewer queries than keys, obey the mask, and edit no key or value in place. If the hooks are right "
        "with the cache as they are, set cacheable = True."
    )
