"""Runs the generation calls of one model side by side: calls join and leave between steps."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from sat.errors import InputError, SatWarning, listing
from sat.generation.batching.prefixes import PrefixCache
from sat.generation.batching.prompts import Prompt, PromptReader
from sat.generation.batching.shared_passes import Batch, BatchedDecoder
from sat.generation.language_model import LanguageModel
from sat.generation.loop import decode_step_by_step
from sat.generation.request import Request
from sat.generation.results import Delta, TokenLogprob
from sat.generation.rollback import Savepoint

#: Rows of up to this length always share a batch. Past it, a row joins only a batch that is within a factor of
#: `_MAX_PADDING_FACTOR` of its own length, so that one long text does not multiply the memory of many short ones.
_SHORT_LENGTH, _MAX_PADDING_FACTOR = 1024, 4
#: The most logits that scoring a prompt may hold, where the hooks need the whole prompt in one pass.
_MAX_SCORED_LOGITS = 1 << 29


@dataclass(eq=False)
class Call:
    """A request for one prompt, with the results that it has given since they were last taken.

    With `streaming`, results under undeclared hooks come at growing intervals and not only at the end.
    """

    request: Request
    streaming: bool = False
    scores_prompt: bool = False
    deltas: list[Delta] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] | None = None
    #: The number of the prompt's tokens that an earlier prompt had read.
    reused_length: int = 0
    error: Exception | None = None
    has_ended: bool = False


class _Running:
    """A call that has begun, with its place in the decoding loop."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.decoder, self.strategy = call.request.start(BatchedDecoder)
        self.rounds = decode_step_by_step(self.decoder, self.strategy, streaming=call.streaming)
        #: The prompt, while it is still to be read or scored.
        self.prompt: Prompt | None = None


class Batcher:
    """Takes turns at the calls of `model`. Each `step` reads some `chunk_tokens` of prompts, and adds a token to all.

    A call that cannot be batched runs alone, at the same pace. An error ends only the call that caused it: if a shared
    pass fails, each call in it goes on alone. All ranks that share the model must make the same calls here.
    """

    def __init__(self, model: LanguageModel, chunk_tokens: int, prefixes: PrefixCache) -> None:
        self.model, self._chunk_tokens = model, chunk_tokens
        #: Why no call is batched, or None if they are.
        self.refusal = model.batch_refusal
        self.is_trusted = not (model.undeclared or model.undeclared_for_padding())
        #: Whether a hook wrote to its mixin's attributes in the trial, whatever it has declared.
        self._writes_attributes = False
        self._reader = PromptReader(model, prefixes)
        self.running: dict[Call, _Running] = {}
        self._batches: list[Batch] = []

    @property
    def takes_one_at_a_time(self) -> bool:
        """Whether calls must not even alternate, since a hook may keep what it knows of one in its attributes."""
        model = self.model
        may_keep_state = model.undeclared or model.cache_refusal or model.needs_all_rows or self._writes_attributes
        return bool(self.refusal and may_keep_state)

    @property
    def is_full(self) -> bool:
        return self.takes_one_at_a_time and bool(self.running)

    @property
    def nbytes(self) -> int:
        """The memory of the batches' caches."""
        return sum(batch.cache.nbytes for batch in self._batches)

    def check_can_score(self, request: Request) -> None:
        """Raise unless the log-probabilities of the request's prompt can be computed."""
        if self.model.start_token is not None or self.model.is_prefix_lm:
            raise InputError("This model does not predict the tokens of its prompt, so they have no log-probabilities.")
        most = _MAX_SCORED_LOGITS // self.model.config.vocab_size
        if self._scores_in_one_pass and len(request.prompts[0]) > most:
            raise InputError(f"Under this model's hooks, a prompt is scored in one pass, of at most {most} tokens.")

    def add(self, call: Call) -> None:
        """Begin a call. This runs any encoder or vision tower, and raises what that raises."""
        running = _Running(call)
        decoder, request = running.decoder, call.request
        decoder.is_trusted = self.is_trusted
        if self.refusal or self._needs_refill(decoder):
            decoder.leave()
        if call.scores_prompt:
            running.prompt = Prompt(request.prompts[0], decoder.prompt_keywords, request.options.logprobs or 0)
        elif decoder.is_batched:
            running.prompt = Prompt(request.prompts[0], decoder.prompt_keywords)
        self.running[call] = running

    def remove(self, call: Call) -> None:
        """End a call, and free its rows."""
        call.has_ended = True
        running = self.running.pop(call, None)
        if running is not None:
            running.rounds.close()
            running.decoder.leave()

    def step(self) -> Iterator[Call]:
        """Take a turn at every call, and yield each as soon as it has news."""
        decoding = [running for running in self.running.values() if running.prompt is None]
        self.drop_idle_rows()
        for batch in self._batches:
            try:
                batch.run()
            except Exception as error:
                for decoder in batch.decoders:
                    decoder.leave(_reason(error))
        for running in decoding:
            yield self._advance(running)
        self.drop_idle_rows()
        yield from self._read_prompts()

    def drop_idle_rows(self) -> None:
        """Free the memory of the rows that have finished or left."""
        for batch in self._batches:
            batch.drop_idle_rows()
        self._batches = [batch for batch in self._batches if batch.decoders]

    # Decoding

    def _advance(self, running: _Running) -> Call:
        """Take one step of a call's decoding loop."""
        call = running.call
        try:
            for deltas in next(running.rounds, ()):
                call.deltas += deltas
        except Exception as error:
            call.error = error
        if call.error is not None or running.strategy.is_done:
            self.remove(call)
        elif running.decoder.is_batched and self._needs_refill(running.decoder):
            running.decoder.leave()
        return call

    def _needs_refill(self, decoder: BatchedDecoder) -> bool:
        """Whether the text has reached a length that changes the rotary frequencies of every row in its pass."""
        return any(decoder.length > limit for limit in self.model.refill_lengths)

    def _join(self, decoder: BatchedDecoder, prompt: Prompt) -> None:
        assert prompt.cache is not None
        suited = [batch for batch in self._batches if _are_alike(batch.cache.length, prompt.cache.length)]
        batch = suited[0] if suited else Batch(self.model)
        try:
            batch.add(decoder, prompt.cache)
        except InputError as error:  # the states do not fit together, and the batch is as it was
            decoder.leave(str(error))
        except Exception as error:  # memory ran out half-way
            for other in (decoder, *batch.decoders):
                other.leave(_reason(error))
            self.drop_idle_rows()
        else:
            if not suited:
                self._batches.append(batch)

    # Prompts

    @property
    def _scores_in_one_pass(self) -> bool:
        """Whether a prompt is scored without a cache. Verification checks only the steps after it."""
        return bool(self.refusal or not self.is_trusted or self.model.refill_lengths)

    def _read_prompts(self) -> Iterator[Call]:
        tokens_left = self._chunk_tokens
        # A pass over a few tokens takes nearly as long as one over many, so the end of the allowance is not used.
        while tokens_left > self._chunk_tokens // 2:
            waiting = {running.prompt: running for running in self.running.values() if running.prompt is not None}
            self._reader.prompts = list(waiting)
            if not waiting:
                break
            prompt = self._reader.choose()
            running = waiting[prompt]
            try:
                tokens_left -= self._read(running, prompt, tokens_left)
            except Exception as error:
                tokens_left, running.prompt = 0, None
                running.decoder.leave(_reason(error))
                if prompt.top is not None:
                    running.call.error = error
                    self.remove(running.call)
                    yield running.call
                continue
            if prompt.prediction is not None:
                yield self._begin_decoding(running, prompt)

    def _read(self, running: _Running, prompt: Prompt, most: int) -> int:
        if prompt.top is not None and self._scores_in_one_pass:
            prompt.run(self.model, len(prompt.tokens))
            running.decoder.leave()
            return len(prompt.tokens)
        return self._reader.read(prompt, most)

    def _begin_decoding(self, running: _Running, prompt: Prompt) -> Call:
        """Choose the first tokens of a call whose prompt has been read, and put it into a batch."""
        call, decoder, running.prompt = running.call, running.decoder, None
        call.reused_length = prompt.reused_length
        if prompt.top is not None:
            call.prompt_logprobs = prompt.logprobs
        assert prompt.prediction is not None
        decoder.give(prompt.prediction)
        self._advance(running)
        if decoder.is_batched:
            self._join(decoder, prompt)
        return call

    # At start-up

    def try_out(self) -> None:
        """Decode three short prompts together, and set `refusal` if one of them has to leave the batch."""
        if self.refusal:
            return
        model = self.model
        trial = Batcher(model, 8, PrefixCache(0))
        longest = min(20, (model.config.max_sequence_length or 30) // 2)
        options = {"max_new_tokens": min(6, longest), "eos_token_id": ()}
        savepoint = Savepoint(model.hook_owners, random_device=model.device)
        with savepoint, warnings.catch_warnings():
            warnings.simplefilter("ignore", SatWarning)
            for length in (longest, longest // 4 + 1, longest // 2):
                ids = torch.arange(length, 2 * length) % model.config.vocab_size
                trial.add(Call(Request(model, ids, None, options)))
            decoders = [running.decoder for running in trial.running.values()]
            while trial.running and not self.refusal:
                list(trial.step())
                self.refusal = next((decoder.reason_to_leave for decoder in decoders if decoder.reason_to_leave), None)
            for call in list(trial.running):
                trial.remove(call)
            self._writes_attributes = not model.on_all_ranks(not savepoint.has_changes())

    def describe(self) -> str:
        """Say how the calls are run and, if that is slower than it could be, why."""
        if self.takes_one_at_a_time:
            return f"one request at a time. {self.refusal}"
        if self.refusal:
            return f"requests take turns, and share no pass. {self.refusal}"
        if self.is_trusted:
            return "batched"
        undeclared = self.model.undeclared or self.model.undeclared_for_padding()
        return (
            f"batched, and each request is verified by an uncached pass, because of {listing(undeclared)}. "
            "To spare that, mark a hook @tokenwise, or set cacheable = supports_packing = True on its mixin."
        )


def _are_alike(length: int, other: int) -> bool:
    return max(length, other) <= max(_SHORT_LENGTH, _MAX_PADDING_FACTOR * min(length, other))


def _reason(error: Exception) -> str:
    return f"In a batch, a step fails ({type(error).__name__}: {error})."
