"""Queues jobs, and takes turns at those of all the served models, in one thread of each rank.

The first rank takes the jobs. Before each turn it tells the others what has arrived and what was cancelled, and from
there on all ranks make the same decisions.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from sat.errors import ConfigError, InputError, SatError
from sat.generation.batching.batcher import Batcher, Call
from sat.generation.batching.prefixes import PrefixCache
from sat.kernels.memory import trim_heap
from sat.model.base_model import BaseModel
from sat.model.stepper import is_headless
from sat.serving.jobs import (
    EmbeddingOrder,
    GenerationOrder,
    InputLimits,
    Job,
    Update,
    embed_some,
    embedding_job,
    generation_job,
)
from sat.serving.scheduler_settings import SchedulerSettings

__all__ = ["QueueFullError", "Scheduler", "SchedulerSettings", "SchedulerStats"]

_CPU_CHUNK_TOKENS, _ACCELERATOR_CHUNK_TOKENS = 256, 2048
#: An idle first rank sends an empty message this often, or the others' wait for one would time out.
_HEARTBEAT_SECONDS = 1.0
#: Caches of ever new sizes leave holes in glibc's heap, which it would keep. They go back to the system this often.
_TRIM_SECONDS = 2.0


class QueueFullError(SatError):
    """So many jobs are waiting that no more are taken."""


class SchedulerStats(NamedTuple):
    """The load at one moment."""

    waiting_jobs: int
    running_rows: int
    #: The memory of the batches' KV caches, and of the prompts that are kept for their prefixes.
    cache_bytes: int
    prefix_cache_bytes: int


@dataclass
class _News:
    """What the first rank has been told since the last turn. Jobs go by their numbers."""

    orders: dict[int, GenerationOrder | EmbeddingOrder]
    cancelled: list[int]
    is_stopping: bool


class Scheduler:
    """Runs jobs on `models`, which are named. Make it on every rank, since it tries each model out."""

    def __init__(self, models: Mapping[str, BaseModel], settings: SchedulerSettings | None = None) -> None:
        if not models:
            raise ConfigError("There is no model to serve.")
        self.models, self.settings = dict(models), settings or SchedulerSettings()
        first = next(iter(self.models.values()))
        self._device, self._group = first.first_weight().device, first.transformer.parallel_group
        default_chunk = _CPU_CHUNK_TOKENS if self._device.type == "cpu" else _ACCELERATOR_CHUNK_TOKENS
        self._chunk_tokens = self.settings.chunk_tokens or default_chunk
        self._prefixes = PrefixCache(self.settings.prefix_cache_mb * 10**6)
        self._batchers: dict[str, Batcher] = {}
        self.limits = {name: InputLimits.of(model, self.settings.fallback_context) for name, model in models.items()}
        #: For each model, how it is served and, if that is slowly, why.
        self.notes = dict.fromkeys(self.models, "embeddings only, since it predicts no tokens")
        for name, model in self.models.items():
            if model.predicts_tokens and (model.part_names or not is_headless(model)):
                self._batchers[name] = self._new_batcher(model)
                self.notes[name] = self._batchers[name].describe()

        # Other threads write these, under `_changed`.
        self._changed = threading.Condition()
        self._arrived: list[Job] = []
        self._cancelled: list[Job] = []
        self._is_stopping = False
        self._waiting_count = 0
        # These belong to the thread that runs the jobs.
        self._counter = itertools.count()
        self._numbers: dict[Job, int] = {}
        self._waiting: deque[Job] = deque()
        self._generating: dict[Call, Job] = {}
        self._embedding: deque[Job] = deque()
        self._running_rows = self._cache_bytes = 0

    def _new_batcher(self, model: BaseModel) -> Batcher:
        stepper = model.make_stepper()
        if not stepper.config.max_sequence_length:  # or one request could ask for any amount of memory
            stepper.config = replace(stepper.config, max_sequence_length=self.settings.fallback_context)
        batcher = Batcher(stepper, self._chunk_tokens, self._prefixes)
        batcher.try_out()
        return batcher

    # What any thread of the first rank may call

    def generates(self, name: str) -> bool:
        """Whether this model generates text. An encoder only embeds it."""
        return name in self._batchers

    def generation(
        self, name: str, prompt: Any, options: dict[str, Any], *, stream: bool, score_prompt: bool = False
    ) -> Job:
        """Check and tokenize a `prompt`, which is a text, messages or ids. `options` are those of `generate`.

        Without `max_new_tokens` the answer may fill the context. `score_prompt` adds the prompt's log-probabilities.
        """
        return self._prepare(GenerationOrder(name, prompt, options, stream, score_prompt))

    def embedding(self, name: str, texts: list[str]) -> Job:
        """Check the texts for a job that embeds them."""
        return self._prepare(EmbeddingOrder(name, texts))

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue all the jobs, or raise `QueueFullError` and queue none."""
        with self._changed:
            if self._is_stopping:
                raise QueueFullError("The server is shutting down.")
            if self._waiting_count + len(jobs) > self.settings.max_queue:
                raise QueueFullError(f"At most {self.settings.max_queue} prompts may wait. Try again later.")
            self._arrived += jobs
            self._waiting_count += len(jobs)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        """Drop a job before the next turn, and free its rows. Its listener hears nothing of that."""
        with self._changed:
            self._cancelled.append(job)
            self._changed.notify()

    def stop(self) -> None:
        """Take no more jobs, and make `run` return once those that were taken have ended."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify()

    def stats(self) -> SchedulerStats:
        return SchedulerStats(self._waiting_count, self._running_rows, self._cache_bytes, self._prefixes.nbytes)

    # The thread that runs the jobs

    def run(self) -> None:
        """Run jobs until `stop` has been called and none is left. Every rank must call this."""
        if self._device.type not in ("cpu", "mps"):  # each thread has its own current device
            torch.get_device_module(self._device).set_device(self._device)
        trimmed_at = time.monotonic()
        while True:
            if time.monotonic() - trimmed_at > _TRIM_SECONDS:
                trim_heap()
                trimmed_at = time.monotonic()
            is_stopping = self._take_news()
            self._admit()
            if is_stopping and not self._numbers:
                return
            self._take_turn()

    def _prepare(self, order: GenerationOrder | EmbeddingOrder) -> Job:
        if isinstance(order, EmbeddingOrder):
            return embedding_job(order, self.models[order.model], self.limits[order.model])
        if not self.generates(order.model):
            raise InputError(f"The model {order.model!r} predicts no tokens, so it only gives embeddings.")
        if (order.options.get("num_return_sequences") or 1) > self.settings.max_rows:
            raise InputError(f"A prompt may have at most {self.settings.max_rows} samples (max_rows).")
        return generation_job(order, self._batchers[order.model], self.limits[order.model])

    def _take_news(self) -> bool:
        """Queue the jobs that have arrived and drop those that were cancelled. Returns whether to stop once idle."""
        with self._changed:
            if self._group.rank == 0 and not self._numbers:
                self._changed.wait_for(
                    lambda: self._arrived or self._cancelled or self._is_stopping, _HEARTBEAT_SECONDS
                )
            arrived = {next(self._counter): job for job in self._arrived}
            self._numbers |= {job: number for number, job in arrived.items()}
            cancelled = [self._numbers[job] for job in self._cancelled if job in self._numbers]
            news = _News({number: job.order for number, job in arrived.items()}, cancelled, self._is_stopping)
            self._arrived, self._cancelled = [], []
        if self._group.size > 1:
            news = self._group.gather_objects(news)[0]
            arrived = self._share(news, arrived)
        self._waiting += arrived.values()
        if news.cancelled:
            for job in [job for job, number in self._numbers.items() if number in news.cancelled]:
                self._remove(job)
        return news.is_stopping

    def _share(self, news: _News, arrived: dict[int, Job]) -> dict[int, Job]:
        """Have the other ranks prepare the first rank's new jobs, and return those on which all agree."""
        shared = {}
        for number, order in news.orders.items():
            job = arrived.get(number)
            if job is None:
                try:
                    job = self._prepare(order)
                    self._numbers[job] = number
                    self._waiting_count += 1
                except SatError:
                    job = None
            # A chat template may print the time, and so give each rank another prompt.
            prompts = self._group.gather_objects(None if job is None else job.prompt_ids)
            if job is not None and all(ids == prompts[0] for ids in prompts):
                shared[number] = job
            elif job is not None:
                self._waiting.append(job)
                self._end(job, Update(error=RuntimeError("The ranks read the prompt differently."), is_last=True))
        return shared

    def _admit(self) -> None:
        """Begin waiting jobs in their order while there are rows for them. One whose model is busy lets others by."""
        for job in list(self._waiting):
            if job.call is not None and self._batchers[job.model].is_full:
                continue
            if self._running_rows + job.rows > self.settings.max_rows:
                break
            self._stop_waiting(job)
            self._running_rows += job.rows
            if job.call is None:
                self._embedding.append(job)
                continue
            self._generating[job.call] = job
            try:
                self._batchers[job.model].add(job.call)
            except Exception as error:
                self._end(job, Update(error=error, is_last=True))

    def _take_turn(self) -> None:
        for batcher in self._batchers.values():
            for call in batcher.step():
                self._report(call)
        if self._embedding:
            job = self._embedding[0]
            self._embedding.rotate(-1)
            try:
                if embed_some(job, self.models[job.model], self._chunk_tokens):
                    self._end(job, Update(embeddings=job.embeddings, is_last=True))
            except Exception as error:
                self._end(job, Update(error=error, is_last=True))
        self._cache_bytes = sum(batcher.nbytes for batcher in self._batchers.values())

    def _report(self, call: Call) -> None:
        job = self._generating[call]
        update = Update(call.deltas, call.prompt_logprobs, error=call.error, is_last=call.has_ended)
        job.cached_tokens, call.deltas, call.prompt_logprobs = call.reused_length, [], None
        if update.is_last:
            self._end(job, update)
        elif update.deltas or update.prompt_logprobs is not None:
            job.listener(update)

    def _end(self, job: Job, update: Update) -> None:
        self._remove(job)
        job.listener(update)

    def _remove(self, job: Job) -> None:
        del self._numbers[job]
        if job.call in self._generating:
            del self._generating[job.call]
            self._batchers[job.model].remove(job.call)
        elif job in self._embedding:
            self._embedding.remove(job)
        else:
            self._stop_waiting(job)
            return
        self._running_rows -= job.rows

    def _stop_waiting(self, job: Job) -> None:
        self._waiting.remove(job)
        with self._changed:
            self._waiting_count -= 1
