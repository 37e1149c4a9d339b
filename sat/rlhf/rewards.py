"""From prompts and responses to a number for each: by a function, a reward model or a classifier."""

import math
import numbers
import os
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType
from typing import Any, Literal, TypeVar

import torch
import xxhash

from sat.data_utils import collate
from sat.data_utils.rlhf_samples import AnswerEncoder
from sat.errors import ConfigError, InputError, TrainingError, listing, warn
from sat.model.base_model import BaseModel
from sat.model.mixins import ScoreHeadMixin
from sat.mpu.eval_mode import evaluating
from sat.rlhf.published import PublishedScoreMixin, load_role
from sat.training.records.secrets import without_secrets

#: A prompt is text, or a list of messages.
Function = Callable[[list[Any], list[str]], Any]
_F = TypeVar("_F", bound=Function)
FUNCTIONS: dict[str, Function] = {}


def register_reward(function: _F) -> _F:
    """A decorator. A config can then name the function as its `reward`."""
    FUNCTIONS[function.__name__] = function
    return function


def score(
    model: BaseModel | str | os.PathLike[str],
    prompts: Sequence[Any],
    responses: Sequence[str],
    *,
    label: str | int | None = None,
    output: Literal["probability", "logit"] = "probability",
    batch_size: int = 32,
) -> list[float]:
    """What PPO would get from this reward model, or from this classifier for the class `label`.

    A name or folder is loaded first.
    """
    if isinstance(prompts, str) or isinstance(responses, str) or len(prompts) != len(responses):
        raise InputError("score takes a list of prompts, and a list of as many responses.")
    model = model if isinstance(model, BaseModel) else load_role(model)
    scorer, device, scores = Scorer(model, label, output), model.first_weight().device, []
    with evaluating(model), torch.no_grad():
        for start in range(0, len(prompts), batch_size):
            batch = scorer.encode(prompts[start : start + batch_size], responses[start : start + batch_size])
            scores += scorer({key: tensor.to(device) for key, tensor in batch.items()}).tolist()
    return scores


class Scorer:
    """A model that reads the text with its own tokenizer."""

    def __init__(self, model: BaseModel, label: str | int | None, output: str) -> None:
        self._model, self._output, config = model, output, vars(model.config)
        head = dict(model.mixins.items()).get("score")
        self._is_side_head = isinstance(head, ScoreHeadMixin)
        self._is_published = isinstance(head, PublishedScoreMixin)
        config = vars(head) if self._is_side_head else config
        if isinstance(head, ScoreHeadMixin):
            self._classes = head.linear.out_features
        elif config.get("task_head") == "sequence_classification":
            self._classes = config["num_labels"]
        else:
            raise ConfigError(
                f"This {type(model).__name__} has no head that scores a text. Train one with task: reward, or name a "
                "sequence classifier."
            )
        if model.tokenizer is None:
            raise ConfigError("The reward model has no tokenizer. Put its tokenizer.json in its folder.")
        self._class = _class_number(label, config.get("label_names") or (), self._classes)
        self._are_exclusive = config.get("problem_type") != "multi_label_classification"
        self._response_prefix = config.get("response_prefix", "")
        self._room = model.longest_input() or 1 << 30
        self._encoder = AnswerEncoder(model.tokenizer, self._room)

    def encode(self, prompts: Sequence[Any], responses: Sequence[str]) -> dict[str, torch.Tensor]:
        rows = [self._ids(prompt, response) for prompt, response in zip(prompts, responses, strict=True)]
        return collate([{"input_ids": ids} for ids in rows], max(0, self._model.config.pad_token_id or 0))

    def _ids(self, prompt: Any, response: str) -> list[int]:
        if self._is_side_head and self._classes == 1 and not self._is_published:
            if prompt and isinstance(prompt, str) and not response[:1].isspace():
                response = self._response_prefix + response
            whole = self._encoder.encode(prompt, response, "The reward model")
            ids, length = self._encoder.fitted([whole])[0][0], len(whole[0])
        else:
            ids = self._as_published(prompt, response)
            length = len(ids)
            ids = ids if length <= self._room else ids[:1] + ids[1 - self._room :]
        if length > self._room:
            warn(
                f"The reward model reads {self._room} tokens, so it misses part of the longer texts, the prompt first."
            )
        return list(ids)

    def _as_published(self, prompt: Any, response: str) -> list[int]:
        tokenizer = self._model.tokenizer
        if isinstance(prompt, str):
            ids = tokenizer.encode(prompt + response)
        elif tokenizer.chat_template:
            ids = tokenizer.apply_chat_template([*prompt, {"role": "assistant", "content": response}], tokenize=True)
        else:
            ids = tokenizer.encode("".join(f"{turn.get('content') or ''}\n" for turn in prompt) + response)
        while self._is_published and ids[-1:] == [self._model.config.pad_token_id]:  # transformers reads before these
            ids = ids[:-1]
        return list(ids) or [tokenizer.eos_token_id or 0]

    def __call__(self, batch: dict[str, Any]) -> torch.Tensor:
        model = self._model
        logits = (model.side_heads(**batch)["score"] if self._is_side_head else model(**batch)[0]).float()
        logits = logits.view(len(logits), self._classes)
        if self._classes > 1 and self._output == "probability":
            logits = logits.softmax(-1) if self._are_exclusive else logits.sigmoid()
        return logits[:, self._class]


def _class_number(label: str | int | None, names: Sequence[str], count: int) -> int:
    wanted, known = str("positive" if label is None else label).casefold(), [name.casefold() for name in names]
    if count == 1 and label is None:
        return 0
    if wanted in known:
        return known.index(wanted)
    if wanted.isdecimal() and int(wanted) < count:
        return int(wanted)
    choices = f"one of {listing(names)}" if names else f"a number from 0 to {count - 1}"
    raise ConfigError(f"The reward model has no class {wanted!r}. Set reward_label to {choices}.")


def describe_function(function: Function) -> str:
    """What a resumed run knows a reward function by. Its code may be edited, so that is its name.

    A lambda has no name, and is known by the names and literals in it.
    """
    if isinstance(function, partial):
        values = [*function.args, *without_secrets(function.keywords).values()]
        literals = [repr(value) for value in values if isinstance(value, str | int | float)]
        return f"{describe_function(function.func)} with the arguments {_hashed(literals)}"
    name = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>":
        return f"the lambda {_hashed(sorted(_words_in(function.__code__)))}"
    return f"the function {name}"


def _hashed(words: list[str]) -> str:
    """A literal may be a secret, so none is recorded as it is."""
    return xxhash.xxh32_hexdigest(repr(words).encode())


def _words_in(code: CodeType) -> set[str]:
    words = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            words |= _words_in(constant)
        elif isinstance(constant, str | int | float):
            words.add(repr(constant))
    return words


def called(function: Function, prompts: list[Any], responses: list[str]) -> list[Any]:
    name = getattr(function, "__name__", type(function).__name__)
    try:
        result = function(list(prompts), list(responses))
        result = result[:, 0] if getattr(result, "shape", ())[1:] == (1,) else result
        result = result.tolist() if hasattr(result, "tolist") else result
        values = list(result) if hasattr(result, "__iter__") and not isinstance(result, str | dict) else None
    except Exception as error:
        trace = error.__traceback__
        trace = trace and (trace.tb_next or trace)
        place = f" in {trace.tb_frame.f_code.co_filename}, line {trace.tb_lineno}" if trace else ""
        raise TrainingError(f"The reward function {name} raised {type(error).__name__}{place}: {error}") from error
    if values is None or len(values) != len(responses):
        found = f"{result!r:.60}" if values is None else f"{len(values)} values"
        raise TrainingError(f"The reward function {name} returned {found}, not a list of {len(responses)} numbers.")
    return values


def checked(values: Sequence[Any], prompts: Sequence[Any], responses: Sequence[str]) -> list[float]:
    scores = [value.item() if getattr(value, "shape", None) in ((), (1,)) else value for value in values]
    for value, prompt, response in zip(scores, prompts, responses, strict=True):
        if not (isinstance(value, numbers.Real) and math.isfinite(value) and abs(float(value)) < 1e18):
            raise TrainingError(
                f"The reward is {value!r:.60} for the prompt {prompt!r:.200} and the response {response!r:.200}. "
                "It must be a finite number."
            )
    return list(map(float, scores))
