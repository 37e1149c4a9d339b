"""`Answer`, which holds a request's jobs and turns their updates into a response, and what the routes share."""

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sat.errors import ConfigError, ContextLengthError, GrammarError, InputError
from sat.serving import limits
from sat.serving.api_errors import ApiError
from sat.serving.jobs import Job, Update
from sat.serving.sampling_fields import Sampling
from sat.serving.served_model import ServedModel

Json = dict[str, Any]
#: JSON has no infinity. This is what OpenAI writes for a token that is all but impossible.
LEAST_LOGPROB = -9999.0
#: Options of `generate` that its errors name, with the request's word for each.
_FIELD_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "template_args": "chat_template_kwargs"}


class Answer:
    """The answer to one request. It is fed its jobs' updates, in the event loop."""

    stream = False

    def __init__(self, model: ServedModel, jobs: Sequence[Job]) -> None:
        self.model, self.jobs = model, jobs
        self.completion_tokens = 0

    def add(self, number: int, update: Update) -> list[Json]:
        """Take an update of the job `number`. For a stream, return the events to send."""
        raise NotImplementedError

    def last_events(self) -> list[Json]:
        """Return the events with which a stream ends."""
        return []

    def whole(self) -> Json:
        """Return the body of an answer that is not streamed, after the last update."""
        raise NotImplementedError


class TextAnswer(Answer):
    """An answer with choices of generated text. Unstreamed, it is the sum of the pieces that a stream would have."""

    id_prefix: str
    #: The `object` of the whole answer, and of a stream's events.
    whole_kind: str
    event_kind: str

    def __init__(self, model: ServedModel, jobs: Sequence[Job], sampling: Sampling) -> None:
        super().__init__(model, jobs)
        self.sampling, self.stream = sampling, sampling.stream
        kind = self.event_kind if self.stream else self.whole_kind
        identity = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head: Json = {"id": identity, "object": kind, "created": int(time.time()), "model": model.name}
        if sampling.include_usage:
            self._head["usage"] = None
        if "logprobs" in sampling.options:
            model.token_bytes(0)  # the first call reads the whole vocabulary, which must not hold up the event loop
        self._choices: list[Json] = [{} for _ in range(len(jobs) * sampling.n)]

    def pieces(self, number: int, update: Update) -> Iterator[Json]:
        """Yield what an update adds to the choices, each in the form of a stream's choice."""
        raise NotImplementedError

    def whole_choice(self, total: Json) -> Json:
        """Return an unstreamed choice, from the sum of its pieces."""
        return total

    def add(self, number: int, update: Update) -> list[Json]:
        self.completion_tokens += len(update.deltas)
        if self.stream:
            return [self._head | {"choices": [piece]} for piece in self.pieces(number, update)]
        for piece in self.pieces(number, update):
            _add_piece(self._choices[piece["index"]], piece)
        return []

    def last_events(self) -> list[Json]:
        if not self.sampling.include_usage:
            return []
        return [self._head | {"choices": [], "usage": self._usage()}]

    def whole(self) -> Json:
        return self._head | {"choices": [self.whole_choice(total) for total in self._choices], "usage": self._usage()}

    def _usage(self) -> Json:
        prompt_tokens = sum(job.prompt_tokens for job in self.jobs)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in self.jobs)},
        }


def _add_piece(total: Json, piece: Json) -> None:
    """Join a stream's piece to the sum of those before it, as a client would."""
    for key, value in piece.items():
        if total.get(key) is None:
            total[key] = value
        elif isinstance(value, dict):
            _add_piece(total[key], value)
        elif isinstance(value, str | list):
            total[key] += value


@contextmanager
def blaming(prompt_field: str, grammar_field: str | None = None) -> Iterator[None]:
    """Turn sat's errors about the input of a job, while it is being made, into 400s that name the field."""
    try:
        yield
    except (InputError, ConfigError) as error:
        message = str(error)
        for option, field in _FIELD_NAMES.items():
            message = message.replace(option, field)
        if isinstance(error, GrammarError):
            raise ApiError(message, grammar_field, code="invalid_grammar") from None
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else "invalid_value"
        raise ApiError(message, prompt_field, code=code) from None


def check_logprob_count(tokens: int, sampling: Sampling) -> None:
    """Refuse a request that asks for the log-probabilities of so many `tokens` that the answer would fill memory."""
    top = sampling.options.get("logprobs")
    if top is not None and tokens * sampling.n * (top + 1) > limits.MAX_LOGPROBS:
        raise ApiError(
            f"The answer could hold over {limits.MAX_LOGPROBS:,} log-probabilities, which is the limit. "
            "Ask for fewer, or lower max_tokens.",
            "logprobs",
            code="limit_exceeded",
        )
