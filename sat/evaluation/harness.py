"""A model for lm-eval-harness, registered there as "sat" when this module is imported.

`python -m sat.evaluation.harness` is the harness's own command, with that model.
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
from sat.evaluation.batches import Running, device_of, run_batches
from sat.evaluation.checks import check_causal, tokenizer_of, window_for
from sat.evaluation.spans import Span, continuation_span, encode_pair, score_spans
from sat.model.auto import AutoModel
from sat.model.base_model import BaseModel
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
    """`pretrained` is a causal model with a tokenizer, or what `AutoModel.from_pretrained` takes with `loading`.

    `max_length` is the window. `batch_size` "auto" goes by the number of tokens.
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
        self._running = Running(batch_size=_batch_size(batch_size, max_batch_size), progress=True)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        """For each context and continuation: the log-probability, and whether greedy decoding gives it."""
        spans = [continuation_span(*self._pair(*request.args), self.max_length) for request in requests]
        answers = [(score.log_prob, score.is_greedy) for score in score_spans(self.model, spans, **self._running)]
        return self._cached("loglikelihood", requests, answers)

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """The log-probability of each whole text, its first token included."""
        windows = [list(self._rolling(request.args[0])) for request in requests]
        scores = iter(score_spans(self.model, [span for spans in windows for span in spans], **self._running))
        answers = [sum((next(scores).log_prob for _ in spans), 0.0) for spans in windows]
        return self._cached("loglikelihood_rolling", requests, answers)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        """Each context's continuation, up to the first of the request's `until` strings."""
        alike: dict[str, list[int]] = {}
        for i, request in enumerate(requests):
            alike.setdefault(json.dumps(request.args[1], sort_keys=True), []).append(i)
        answers: dict[int, str] = {}
        for members in alike.values():
            options = _generation_options(requests[members[0]].args[1])
            steps = options["max_new_tokens"]
            if steps >= self.max_length:
                raise InputError(f"max_gen_toks is {steps}, which fills the window of {self.max_length}. Lower it.")
            prompts = [
                (self._encode(requests[i].args[0]) or [self._start()])[steps - self.max_length :] for i in members
            ]
            lengths, work = [len(prompt) + steps for prompt in prompts], partial(self._generate, options)
            answers.update(zip(members, run_batches(self.model, prompts, lengths, work, **self._running), strict=True))
        return self._cached("generate_until", requests, [answers[i] for i in range(len(requests))])

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        render = partial(self.tokenizer.apply_chat_template, chat_history, tokenize=False)
        text = str(render(add_generation_prompt=add_generation_prompt))
        if add_generation_prompt:
            return text
        # The model is to go on with the last message, so what the template puts after that is left off.
        last = chat_history[-1]["content"].strip()
        if last not in text:
            raise InputError("The chat template rewrites the last message, so the model cannot continue it.")
        return text[: text.rindex(last) + len(last)]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise ConfigError(
                f"Templates cannot be chosen by name. Set model.tokenizer.chat_template to {chat_template}'s."
            )
        return str(self.tokenizer.chat_template) if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """The key under which the harness caches prompts, which depend on the template alone."""
        return hashlib.sha256(str(self.tokenizer.chat_template).encode()).hexdigest()[:16]

    def _generate(self, options: dict[str, Any], prompts: list[list[int]]) -> list[str]:
        ids, real = (x.to(self._device) for x in pad_rows(prompts, 0, left=True))
        # A finished row is filled with an id that no token has, so that its true end can be found.
        rows = self.model.generate(ids, attention_mask=real, pad_token_id=-1, **options)[:, ids.size(1) :]
        texts = [self.tokenizer.decode(row[row >= 0].tolist(), skip_special_tokens=True) for row in rows]
        return [text[: min((text.find(end) for end in options["stop"] if end in text), default=None)] for text in texts]

    def _pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        start, end = encode_pair(self._encode, context, continuation)
        if not (start and context):
            start, end = [self._start()], self.tokenizer.encode(context + continuation, add_special_tokens=False)
            end = end[1:] if end[:1] == start else end
        if not end:  # it would get a probability of 1
            raise InputError(
                f"The continuation {continuation!r} adds no token to {context[-40:]!r}. Start it at a new word."
            )
        return start, end

    def _rolling(self, text: str) -> Iterator[Span]:
        """Each token is scored once, and the last window reaches back to be full."""
        # A start token that the tokenizer adds is scored too, as the harness's own models score it.
        ids, size = [self._start(), *self._encode(text)], self.max_length
        for first in range(1, len(ids), size):
            end = min(first + size, len(ids))
            yield Span(ids[max(0, end - size - 1) : end], end - first)

    def _encode(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(text)
        # A chat template writes the start token that the tokenizer also adds.
        if ids[:2] == [self.tokenizer.bos_token_id] * 2:
            return list(self.tokenizer.encode(text, add_special_tokens=False))
        return list(ids)

    def _start(self) -> int:
        config, tokenizer = self.model.config, self.tokenizer
        for token in (tokenizer.bos_token_id, tokenizer.eos_token_id, config.bos_token_id, config.eos_token_id):
            if isinstance(token, int):
                return token
        raise InputError("A text without context is predicted from a start token. Set the model's bos_token_id.")

    def _cached(self, method: str, requests: Sequence[Any], answers: list[Any]) -> list[Any]:
        for request, answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial(method, request.args, answer)
        return answers


def _batch_size(size: int | str | None, most: int | None) -> int | None:
    if size is None or str(size).startswith("auto"):
        return most
    if not str(size).isdecimal():
        raise ConfigError(f"batch_size is {size!r}. Use a whole number, or auto.")
    return int(size)


def _generation_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """A task's `generation_kwargs`, which have transformers' meanings, as options of `generate`."""
    options = dict(given)
    until = options.pop("until", None) or []
    options["stop"] = tuple(end for end in ([until] if isinstance(until, str) else until) if end)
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
