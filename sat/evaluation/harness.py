"""The adapter that lets lm-eval-harness run a sat model. Importing this module registers it there as "sat".

`python -m sat.evaluation.harness` runs the harness's own command with that model available.
"""

import hashlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from sat.errors import ConfigError, InputError
from sat.evaluation.language import Span, continuation_span, encode_pair, score_spans
from sat.evaluation.running import RunOptions, check_causal, device_of, run_batches, tokenizer_of, window_for
from sat.model.base_model import BaseModel
from sat.model.pretrained.loading import AutoModel
from sat.tokenization.tokenizer import pad_rows

__all__ = ["SatLM"]

_IS_INSTALLED = importlib.util.find_spec("lm_eval") is not None
_INSTALL = "This needs lm-eval-harness. Install it with `pip install lm_eval`, or as the `eval` extra of sat."
_NEW_TOKENS = 256  # the harness's default

if _IS_INSTALLED and not TYPE_CHECKING:
    from lm_eval.api.model import LM
else:
    LM: Any = object


class SatLM(LM):
    """A causal sat model behind lm-eval-harness's `LM` interface.

    `pretrained` is a model with a tokenizer, or a name or folder that `AutoModel.from_pretrained` loads with the
    options in `loading`. `max_length` is the most tokens read at once. With `batch_size` "auto", batches hold a fixed
    number of tokens.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | BaseModel,
        *,
        max_length: int | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **loading: Any,
    ) -> None:
        if not _IS_INSTALLED:
            raise ImportError(_INSTALL)
        super().__init__()
        if not isinstance(pretrained, BaseModel):
            loading.setdefault("device", "auto")
            pretrained = AutoModel.from_pretrained(pretrained, **loading)[0]
        elif loading:
            raise ConfigError(f"{next(iter(loading))} is an option of loading, but this model is loaded already.")
        check_causal(pretrained)
        self.model, self.tokenizer = pretrained, tokenizer_of(pretrained)
        self.max_length = window_for(pretrained, max_length)
        self._device = device_of(pretrained)
        self._running = RunOptions(batch_size=_batch_size(batch_size, max_batch_size), progress=True)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        """Return each continuation's log-probability given its context, and whether greedy decoding gives it."""
        spans = [continuation_span(*self._encode_pair(*request.args), self.max_length) for request in requests]
        answers = [(score.log_prob, score.is_greedy) for score in score_spans(self.model, spans, **self._running)]
        return self._record("loglikelihood", requests, answers)

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """Return the log-probability of each whole text. Its first token is predicted from a start token."""
        windows = [list(self._rolling_spans(request.args[0])) for request in requests]
        scores = iter(score_spans(self.model, [span for spans in windows for span in spans], **self._running))
        answers = [sum((next(scores).log_prob for _ in spans), 0.0) for spans in windows]
        return self._record("loglikelihood_rolling", requests, answers)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        """Generate a continuation of each context, up to the first of the request's `until` strings."""
        by_options: dict[str, list[int]] = {}
        for i, request in enumerate(requests):
            by_options.setdefault(json.dumps(request.args[1], sort_keys=True), []).append(i)
        answers: dict[int, str] = {}
        for indexes in by_options.values():
            options = _generation_options(requests[indexes[0]].args[1])
            steps = options["max_new_tokens"]
            if steps >= self.max_length:
                raise InputError(f"max_gen_toks is {steps}, which fills the window of {self.max_length}. Lower it.")
            prompts = [self._encode(requests[i].args[0]) or [self._start_token()] for i in indexes]
            prompts = [prompt[-(self.max_length - steps) :] for prompt in prompts]  # leave room for the new tokens
            lengths, work = [len(prompt) + steps for prompt in prompts], partial(self._generate, options)
            answers.update(zip(indexes, run_batches(self.model, prompts, lengths, work, **self._running), strict=True))
        return self._record("generate_until", requests, [answers[i] for i in range(len(requests))])

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Render a chat as text. Without a generation prompt, the text ends inside the last message."""
        render = partial(self.tokenizer.apply_chat_template, chat_history, tokenize=False)
        text = str(render(add_generation_prompt=add_generation_prompt))
        if add_generation_prompt:
            return text
        # The model should continue the last message, so drop whatever the template puts after it.
        last = chat_history[-1]["content"].strip()
        if last not in text:
            raise InputError("The chat template rewrites the last message, so the model cannot continue it.")
        return text[: text.rindex(last) + len(last)]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """Return the tokenizer's chat template if the harness is asked to use one, and None otherwise."""
        if isinstance(chat_template, str):
            raise ConfigError(
                f"Templates cannot be chosen by name. Set model.tokenizer.chat_template to {chat_template}'s."
            )
        return str(self.tokenizer.chat_template) if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """The key under which the harness caches rendered prompts. It is a hash of the chat template."""
        return hashlib.sha256(str(self.tokenizer.chat_template).encode()).hexdigest()[:16]

    def _generate(self, options: dict[str, Any], prompts: list[list[int]]) -> list[str]:
        ids, real = (x.to(self._device) for x in pad_rows(prompts, 0, left=True))
        # Finished rows are padded with -1, which no token has, so that the padding can be removed exactly.
        rows = self.model.generate(ids, attention_mask=real, pad_token_id=-1, **options)[:, ids.size(1) :]
        texts = []
        for row in rows:
            text = self.tokenizer.decode(row[row >= 0].tolist(), skip_special_tokens=True)
            stops = [text.find(stop) for stop in options["stop"] if stop in text]
            texts.append(text[: min(stops, default=len(text))])
        return texts

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Return the ids of a context and its continuation. An empty context becomes the start token."""
        start, end = encode_pair(self._encode, context, continuation)
        if not (start and context):
            start, end = [self._start_token()], self.tokenizer.encode(context + continuation, add_special_tokens=False)
            if end[:1] == start:
                end = end[1:]
        if not end:  # an empty continuation would get a probability of 1
            raise InputError(
                f"The continuation {continuation!r} adds no token to {context[-40:]!r}. Start it at a new word."
            )
        return start, end

    def _rolling_spans(self, text: str) -> Iterator[Span]:
        """Yield windows that score every token of a text once. The last one reaches back so that it is full."""
        # A start token that the tokenizer adds is scored too, as the harness's own models score it.
        ids, size = [self._start_token(), *self._encode(text)], self.max_length
        for first in range(1, len(ids), size):
            end = min(first + size, len(ids))
            yield Span(ids[max(0, end - size - 1) : end], end - first)

    def _encode(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(text)
        # A chat template writes the start token that the tokenizer also adds.
        if ids[:2] == [self.tokenizer.bos_token_id] * 2:
            return list(self.tokenizer.encode(text, add_special_tokens=False))
        return list(ids)

    def _start_token(self) -> int:
        config, tokenizer = self.model.config, self.tokenizer
        for token in (tokenizer.bos_token_id, tokenizer.eos_token_id, config.bos_token_id, config.eos_token_id):
            if isinstance(token, int):
                return token
        raise InputError("A text without context is predicted from a start token. Set the model's bos_token_id.")

    def _record(self, method: str, requests: Sequence[Any], answers: list[Any]) -> list[Any]:
        """Store the answers in the harness's request cache, and return them."""
        for request, answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial(method, request.args, answer)
        return answers


def _batch_size(size: int | str | None, max_size: int | None) -> int | None:
    """Convert the harness's `batch_size`, which may be "auto" or a string of digits, to a number or None."""
    if size is None or str(size).startswith("auto"):
        return max_size
    if not str(size).isdecimal():
        raise ConfigError(f"batch_size is {size!r}. Use a whole number, or auto.")
    return int(size)


def _generation_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a task's `generation_kwargs`, which follow transformers, to options of `model.generate`."""
    options = dict(given)
    until = options.pop("until", None) or []
    if isinstance(until, str):
        until = [until]
    options["stop"] = tuple(stop for stop in until if stop)
    options["max_new_tokens"] = options.pop("max_gen_toks", options.get("max_new_tokens", _NEW_TOKENS))
    if options.pop("do_sample", bool(options.get("temperature"))):
        return {"temperature": 1.0} | options
    return {name: value for name, value in options.items() if name not in ("temperature", "top_k", "top_p")}


if _IS_INSTALLED:
    importlib.import_module("lm_eval.models")  # the harness lists its own models only if none is listed yet
    importlib.import_module("lm_eval.api.registry").register_model("sat")(SatLM)

if __name__ == "__main__":
    if not _IS_INSTALLED:
        sys.exit(_INSTALL)
    importlib.import_module("lm_eval.__main__").cli_evaluate()
