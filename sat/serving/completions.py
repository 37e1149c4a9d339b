"""`/v1/completions`: plain prompts, as text or token ids, with OpenAI's older form of log-probabilities."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Any

from sat.generation.results import TokenLogprob
from sat.serving import limits
from sat.serving.answers import LEAST_LOGPROB, Json, TextAnswer, blaming, check_logprob_count
from sat.serving.fields import Fields, check_count, checked_type
from sat.serving.jobs import Job, Update
from sat.serving.sampling_fields import MOST_TOKENS, Sampling, read_sampling, read_schema
from sat.serving.scheduler import Scheduler
from sat.serving.served_model import ServedModel

_DEFAULT_MAX_TOKENS = 16
_Prompt = str | list[int]


def prepare_completion(fields: Fields, model: ServedModel, scheduler: Scheduler) -> "CompletionAnswer":
    """Check a completion request and make a job for each prompt. This tokenizes, so it runs in a worker thread."""
    model.check_generates()
    max_tokens = fields.number("max_tokens", int, 0, MOST_TOKENS, _DEFAULT_MAX_TOKENS)
    sampling = read_sampling(fields, model, max_tokens, scheduler.settings.max_rows)
    prompts = _prompts(fields)
    check_count(len(prompts) * sampling.n, limits.MAX_CHOICES, "prompt", "choices (prompts times n)")
    check_count(len(prompts), scheduler.settings.max_queue, "prompt", "prompts")  # no later try would find room
    if (schema := read_schema(fields)) is not None:
        sampling.constrain("response_format", json_schema=schema)
    if (top := fields.number("logprobs", int, 0, limits.MAX_TOP_LOGPROBS)) is not None:
        sampling.options["logprobs"] = top
    echo = bool(fields.get("echo", bool))
    fields.refuse("best_of", 1, sampling.n, fix="Ask for n choices with logprobs, and pick one.")
    fields.refuse("suffix", "")
    fields.finish()

    model.check_characters([len(prompt) if isinstance(prompt, str) else 0 for prompt in prompts], "prompt")
    scores = echo and top is not None
    with blaming("prompt", sampling.grammar_field):
        jobs = [
            scheduler.generation(model.name, prompt, sampling.options, stream=sampling.stream, score_prompt=scores)
            for prompt in prompts
        ]
    check_logprob_count(sum(max_tokens + scores * job.prompt_tokens for job in jobs), sampling)
    texts = [prompt if isinstance(prompt, str) else model.tokenizer.decode(prompt) for prompt in prompts]
    return CompletionAnswer(model, jobs, sampling, texts, echo)


def _prompts(fields: Fields) -> list[_Prompt]:
    """Read `prompt`: a text, a list of token ids, or a list of either."""
    given = fields.require("prompt", str, list)
    if isinstance(given, str) or not given or not isinstance(given[0], str | list):
        return [_prompt(given, "prompt")]
    check_count(len(given), limits.MAX_CHOICES, "prompt", "prompts")
    return [_prompt(prompt, f"prompt[{index}]") for index, prompt in enumerate(given)]


def _prompt(given: Any, path: str) -> _Prompt:
    if isinstance(checked_type(given, path, str, list), str):
        return str(given)
    return [
        token if type(token) is int else checked_type(token, f"{path}[{at}]", int) for at, token in enumerate(given)
    ]


class CompletionAnswer(TextAnswer):
    """The choices of each prompt follow one another. A token's `text_offset` counts from the start of the prompt."""

    id_prefix, whole_kind, event_kind = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: ServedModel, jobs: Sequence[Job], sampling: Sampling, prompts: list[str], echo: bool
    ) -> None:
        super().__init__(model, jobs, sampling)
        self._prompts = prompts
        self._has_logprobs = "logprobs" in sampling.options
        self._to_echo = set(range(len(jobs))) if echo else set()
        self._unfinished = set(range(len(jobs) * sampling.n))
        self._offsets = [len(prompt) for prompt in prompts for _ in range(sampling.n)]
        self._decoders = [_utf8_decoder() for _ in self._offsets]

    def pieces(self, number: int, update: Update) -> Iterator[Json]:
        indices = range(number * self.sampling.n, (number + 1) * self.sampling.n)
        if number in self._to_echo:
            self._to_echo.remove(number)
            for index in indices:
                yield _choice(index, self._prompts[number], self._prompt_logprobs(number, update), None)
        for delta in update.deltas:
            index, logprobs = indices[delta.row], None
            if delta.logprob is not None:
                logprobs = self._logprobs([delta.token], [delta.logprob], [self._offsets[index]])
                self._offsets[index] += len(self._decoders[index].decode(self.model.token_bytes(delta.token)))
            if delta.finish_reason is not None:
                self._unfinished.remove(index)
            if delta.text or logprobs or delta.finish_reason:
                yield _choice(index, delta.text, logprobs, delta.finish_reason)
        if update.is_last:  # with max_tokens 0, no token ends a choice
            for index in sorted(self._unfinished.intersection(indices)):
                yield _choice(index, "", self._logprobs([], [], []) if self._has_logprobs else None, "length")

    def _prompt_logprobs(self, number: int, update: Update) -> Json | None:
        if not self._has_logprobs:
            return None
        tokens, text = self.jobs[number].prompt_ids, self._prompts[number]
        return self._logprobs(tokens, [None, *(update.prompt_logprobs or ())], self._prompt_offsets(tokens, text))

    def _prompt_offsets(self, tokens: list[int], text: str) -> list[int]:
        """Return where each token starts in `text`. A tokenizer may have added start tokens and a space to it."""
        decoder, offsets, position = _utf8_decoder(), [], 0
        added = self.model.tokenizer.backend.get_added_tokens_decoder()
        for token in tokens:
            offsets.append(position)
            piece = decoder.decode(self.model.token_bytes(token))
            if not text.startswith(piece, position):
                piece = "" if token in added else piece.lstrip()
            position = min(position + len(piece), len(text))
        return offsets

    def _logprobs(self, tokens: list[int], scores: Sequence[TokenLogprob | None], offsets: list[int]) -> Json:
        """Return the four lists for these tokens. A prompt's first token has no score."""
        return {
            "tokens": [self.model.token_text(token) for token in tokens],
            "token_logprobs": [score and max(score.logprob, LEAST_LOGPROB) for score in scores],
            "top_logprobs": [score and self._likeliest(score) for score in scores],
            "text_offset": offsets,
        }

    def _likeliest(self, score: TokenLogprob) -> dict[str, float]:
        """Return the likeliest tokens and the chosen one, by their text. Of two with one text, the likelier counts."""
        found: dict[str, float] = {}
        for token, logprob in (*score.top, (score.token, score.logprob)):
            found.setdefault(self.model.token_text(token), max(logprob, LEAST_LOGPROB))
        return found


def _choice(index: int, text: str, logprobs: Json | None, finish_reason: str | None) -> Json:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}


def _utf8_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")("replace")
