"""The decoding loop under `generate`, `stream`, the server, rollouts and SwissArmyTransformer's `filling_sequence`.

The callers differ in their decoder, which runs the model, and in their strategy, which chooses the tokens. The loop
alternates between the two. If the model has undeclared hooks, the loop also verifies the cached steps, and decodes them
again in a slower way if they were wrong.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterator, MutableSet, Sequence
from contextlib import closing
from typing import Any, Generic, TypeVar

from sat.errors import warn
from sat.generation.rollback import Savepoint
from sat.generation.verification import BaseDecoder

DecoderT = TypeVar("DecoderT", bound=BaseDecoder)
StepT = TypeVar("StepT")


class Strategy(ABC, Generic[DecoderT, StepT]):
    """Chooses the tokens of each step and decides when decoding ends, as sampling or beam search does."""

    @property
    @abstractmethod
    def is_done(self) -> bool:
        """Whether decoding has ended. Ranks that run the model together must all give the same answer."""

    @abstractmethod
    def step(self, decoder: DecoderT) -> StepT:
        """Read `decoder.logits()`, give the decoder the chosen tokens, and return what the loop should yield."""

    @abstractmethod
    def snapshot(self) -> Any:
        """Return the strategy's progress, in a form that later steps do not change."""

    @abstractmethod
    def restore(self, snapshot: Any) -> None:
        """Go back to a `snapshot`, so that the same logits would lead to the same tokens again."""

    def hold(self, held: list[StepT], step: StepT) -> bool:
        """Add `step` to the steps that wait for verification, and return whether more may wait.

        Override this if steps take so much memory that they should be verified and yielded sooner.
        """
        held.append(step)
        return True


def decode(
    decoder: DecoderT, strategy: Strategy[DecoderT, StepT], *, streaming: bool = False
) -> Generator[StepT, None, None]:
    """Take steps until the strategy is done, and yield the result of each.

    Under undeclared hooks no step is yielded before it has been verified. That happens once, at the end, or with
    `streaming` at growing intervals. Otherwise each step is yielded before the next one begins.
    """
    with closing(decode_step_by_step(decoder, strategy, streaming=streaming)) as rounds:
        for steps in rounds:
            yield from steps


def decode_step_by_step(
    decoder: DecoderT, strategy: Strategy[DecoderT, StepT], *, streaming: bool = False
) -> Generator[list[StepT], None, None]:
    """Do what `decode` does, but pause after every step, and yield the results that it has made final, often none.

    That lets one thread take turns at many calls. Until a pause has results, other threads' calls on the model wait.
    """
    yielded = 0
    while not strategy.is_done:
        if decoder.needs_verifying:
            limit = _steps_to_next_check(yielded, decoder.tokens.size(1)) if streaming else math.inf
            steps = yield from _verified_steps(decoder, strategy, limit)
        else:
            steps = [strategy.step(decoder)]
        yielded += len(steps)
        yield steps
        if streaming:
            decoder.model.expect_changes()


def _verified_steps(
    decoder: DecoderT, strategy: Strategy[DecoderT, StepT], limit: float
) -> Generator[list[StepT], None, list[StepT]]:
    """Take up to `limit` steps, and return results that equal those of uncached decoding.

    The steps run on the fast paths, and then one uncached pass checks them. If they differ or fail, the decoder gives
    up a fast path, everything is rolled back, and they run again.
    """
    warning = None
    while decoder.needs_verifying:
        with decoder.lock.exclusive():
            savepoint = Savepoint(decoder.model.hook_owners, random_device=decoder.model.device)
            decoder_snapshot, strategy_snapshot = decoder.snapshot(), strategy.snapshot()
            try:
                with decoder.verifying(savepoint):
                    steps = yield from _take_steps(decoder, strategy, limit)
                break
            except Exception as error:  # if the cache is not to blame, the uncached run raises it again
                warning = decoder.fall_back(error)
            savepoint.restore()
            decoder.restore(decoder_snapshot)
            strategy.restore(strategy_snapshot)
    else:  # the decoder has given up its cache, so there is nothing left to verify
        steps = yield from _take_steps(decoder, strategy, limit)
    if warning is not None:
        warn(warning)
    return steps


def _take_steps(
    decoder: DecoderT, strategy: Strategy[DecoderT, StepT], limit: float
) -> Generator[list[StepT], None, list[StepT]]:
    """Take up to `limit` steps with a pause between each two, and return their results."""
    steps: list[StepT] = []
    while strategy.hold(steps, strategy.step(decoder)) and len(steps) < limit and not strategy.is_done:
        yield []
    return steps


def _steps_to_next_check(yielded: int, length: int) -> int:
    """Return how many steps a stream holds back before it next verifies them.

    The first token comes at once. Then the count doubles, so that all checks together cost a few prefills. It starts
    higher after a long prompt, whose check takes as long as many steps.
    """
    if yielded == 0:
        return 1
    return max(yielded, length // 8)


class OpenCall(Iterator[StepT]):
    """An iterator over the results of a generation call, which the model can run to its end ahead of the reader.

    A call keeps the hooks that it began with, but a mixin that edits modules changes them for every call. So before
    such an edit the model calls `finish` on its open calls, which it finds in `registries`. A stream then runs ahead
    and buffers its results, and a call in another thread is waited for.
    """

    def __init__(self, steps: Generator[StepT, None, None], registries: Sequence[MutableSet[Any]]) -> None:
        self._steps = steps
        self._registries = registries
        self._buffered: deque[StepT] = deque()
        self._error: BaseException | None = None
        self._lock = threading.RLock()
        self._is_stepping = False
        for registry in registries:
            registry.add(self)

    def __next__(self) -> StepT:
        with self._lock:
            if self._buffered:
                return self._buffered.popleft()
            if self._error is not None:
                error, self._error = self._error, None
                raise error
            return self._step()

    def finish(self) -> None:
        """Compute the remaining results now. The reader gets them later, followed by any error that occurred."""
        with self._lock:
            try:
                while not self._is_stepping:  # one of this call's own hooks may be what changes the model
                    self._buffered.append(self._step())
            except StopIteration:
                pass
            except BaseException as error:
                self._error = error
                if not isinstance(error, Exception):  # an interrupt should stop the change of the model too
                    raise

    def close(self) -> None:
        """Discard the remaining results, as closing a generator does."""
        with self._lock:
            self._steps.close()
            self._buffered.clear()
            self._error = None
            self._unregister()

    def _step(self) -> StepT:
        self._is_stepping = True
        try:
            return next(self._steps)
        except BaseException:
            self._unregister()
            raise
        finally:
            self._is_stepping = False

    def _unregister(self) -> None:
        for registry in self._registries:
            registry.discard(self)
