"""The options of `generate` and `stream`, and the checks on their other keywords, which go to the hooks."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any, Literal

from sat.config import Config, misspellings, setting
from sat.errors import ConfigError, InputError, did_you_mean

__all__ = ["GenerationOptions"]

DEFAULT_NEW_TOKENS = 64
#: The size of the largest bias or penalty. Sums of larger ones could overflow the logits.
_MAX_BIAS = 1e30


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(Config):
    """The options of `generate` and `stream`. Without `temperature`, `top_k`, `top_p` or `min_p` they are greedy."""

    max_new_tokens: int | None = setting(None, f"most new tokens (default: {DEFAULT_NEW_TOKENS}, or what fits)", low=0)
    min_new_tokens: int = setting(0, "new tokens before a row may stop", low=0)
    temperature: float | None = setting(None, "divides the logits; 0 is greedy", low=0)
    top_k: int | None = setting(None, "sample from this many most likely tokens; 0 is all", low=0)
    top_p: float | None = setting(None, "sample from the most likely tokens that hold this probability", low=0, high=1)
    min_p: float | None = setting(None, "sample from tokens at least this share as likely as the best", low=0, high=1)
    seed: int | None = setting(None, "seed for sampling (default: drawn from torch's generator)", low=0, high=2**63)
    repetition_penalty: float = setting(1.0, "above 1, discourages tokens that have appeared", low=1e-6)
    presence_penalty: float = setting(
        0.0, "taken from the logit of each token that has been generated", low=-_MAX_BIAS, high=_MAX_BIAS
    )
    frequency_penalty: float = setting(
        0.0, "taken from a token's logit for each time it has been generated", low=-_MAX_BIAS, high=_MAX_BIAS
    )
    logit_bias: Any = setting(None, "a dict from token ids to what is added to their logits", flag=False)
    logits_processors: Any = setting((), "a list of functions f(ids, logits) -> logits", flag=False)
    json_schema: Any = setting(None, "the text is JSON that fits this schema or pydantic class", flag=False)
    regex: str | None = setting(None, "the whole text matches this regular expression")
    num_return_sequences: int = setting(1, "samples, or best beams, for each prompt", flag=False, low=1, high=2**16)
    logprobs: int | None = setting(
        None, "score each new token and this many of the likeliest; implies details", flag=False, low=0
    )
    details: bool = setting(False, "return a Completion for each row, or stream a Delta for each token", flag=False)
    num_beams: int = setting(1, "width of the beam search", low=1)
    length_penalty: float = setting(1.0, "a beam's score is divided by its length to this power")
    early_stopping: bool | Literal["never"] = setting(False, "end once num_beams beams have ended", flag=False)
    no_repeat_ngram_size: int = setting(0, "no run of this many tokens appears twice; 0 allows any", low=0)
    forced_bos_token_id: int | None = setting(None, "the first new token", flag=False, low=0)
    forced_eos_token_id: int | tuple[int, ...] | None = setting(None, "the last that max_new_tokens allows", flag=False)
    stop: str | int | tuple[str | int | tuple[int, ...], ...] = setting(
        (), "strings, ids or id sequences that end a row", flag=False
    )
    eos_token_id: int | tuple[int, ...] | None = setting(None, "in place of the model's; [] for none", flag=False)
    pad_token_id: int | None = setting(None, "fills finished rows (default: the model's, or its end)", flag=False)
    tools: Any = setting(None, "the tools that a chat may call, as JSON schemas or functions", flag=False)
    template_args: Any = setting(None, "a dict of variables for the chat template", flag=False)
    escape_special_tokens: bool = setting(False, "special tokens typed inside a message stay text", flag=False)
    use_cache: bool = setting(True, "keep keys and values between steps")
    draft: Any = setting(
        None, 'guesses at the next tokens come from this smaller model, or from the "prompt"', flag=False
    )
    draft_tokens: int = setting(4, "guesses that the model checks in one pass", low=1)
    compile: bool = setting(False, "compile the decoding step, which takes a while the first time")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_p == 0:
            raise ConfigError("top_p must be above 0. Leave it out to sample from every token.")
        if self.samples and self.num_beams > 1:
            raise ConfigError(
                "Beam search is deterministic. Leave out temperature, top_k, top_p and min_p, or num_beams."
            )
        if 1 < self.num_beams < self.num_return_sequences:
            raise ConfigError(
                f"num_return_sequences {self.num_return_sequences} is above num_beams {self.num_beams}. "
                "Widen the search, or sample with a temperature."
            )
        if self.logprobs is not None and self.num_beams > 1:
            raise ConfigError(
                "Beam search returns no logprobs. Leave out num_beams, or use model.log_probs afterwards."
            )
        if self.json_schema is not None and self.regex is not None:
            raise ConfigError("json_schema and regex both describe the whole text. Leave out one of them.")
        if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
            raise ConfigError(f"min_new_tokens {self.min_new_tokens} is above max_new_tokens {self.max_new_tokens}.")
        if self.draft is not None and self.num_beams > 1:
            raise ConfigError("Beam search takes no draft. Leave out draft or num_beams.")
        if not self.use_cache and (self.draft is not None or self.compile):
            raise ConfigError("draft and compile work on the KV cache. Leave them out, or keep use_cache on.")
        if not isinstance(self.template_args, Mapping | None):
            raise ConfigError(
                f"template_args is {self.template_args!r}. Use a dict, like {{'enable_thinking': False}}."
            )
        if "" in self.stops or () in self.stops:
            raise ConfigError("An entry of stop is empty.")
        self.force_fields(
            logit_bias=_checked_bias(self.logit_bias),
            logits_processors=_checked_processors(self.logits_processors),
            details=self.details or self.logprobs is not None,
        )

    @property
    def samples(self) -> bool:
        """Whether tokens are drawn at random, and not chosen greedily."""
        return self.temperature != 0 and (self.temperature, self.top_k, self.top_p, self.min_p) != (None,) * 4

    @property
    def has_grammar(self) -> bool:
        """Whether the text must fit a JSON schema or a regular expression."""
        return self.json_schema is not None or self.regex is not None

    @property
    def may_ban_all(self) -> bool:
        """Whether the options could leave a row with no token to choose, so that each step must be checked."""
        return self.has_grammar or bool(self.logits_processors) or -math.inf in (self.logit_bias or {}).values()

    @property
    def stops(self) -> tuple[str | int | tuple[int, ...], ...]:
        """The entries of `stop`, as a tuple even if there is only one."""
        return self.stop if isinstance(self.stop, tuple) else (self.stop,)


def _checked_bias(bias: object) -> dict[int, float] | None:
    if bias is None:
        return None
    if not isinstance(bias, Mapping):
        raise ConfigError(f"logit_bias is a {type(bias).__name__}. Use a dict from token ids to numbers: {{13: -5.0}}.")
    for token, value in bias.items():
        if not isinstance(token, numbers.Integral) or isinstance(token, bool) or int(token) < 0:
            raise ConfigError(f"logit_bias has the key {token!r}. Use token ids, which are integers from 0.")
        size: Any = abs(value) if isinstance(value, numbers.Real) else math.nan
        if not (size <= _MAX_BIAS or (size == math.inf and value < 0)):
            raise ConfigError(
                f"logit_bias[{token}] is {value!r}. Use a number between {-_MAX_BIAS} and {_MAX_BIAS}, or -inf to ban."
            )
    return {int(token): float(value) for token, value in bias.items()}


def _checked_processors(processors: object) -> tuple[Callable[..., Any], ...]:
    if not isinstance(processors, list | tuple) or not all(map(callable, processors)):
        raise ConfigError(f"logits_processors is {processors!r}. Use a list of functions f(ids, logits) -> logits.")
    return tuple(processors)


#: Keywords that `generate` refuses, mostly transformers' options, each with what to do instead.
_UNSUPPORTED = {
    "do_sample": "Sampling is on when temperature, top_k, top_p or min_p is given.",
    "max_length": "Use max_new_tokens.",
    "min_length": "Use min_new_tokens.",
    "stop_strings": "Use stop.",
    "stopping_criteria": "Use stop, or model.stream.",
    "streamer": "Use model.stream.",
    "position_ids": "Positions follow from attention_mask.",
    "decoder_input_ids": "The decoder starts from decoder_start_token_id.",
    "assistant_model": "Use draft.",
    "prompt_lookup_num_tokens": 'Use draft="prompt" and draft_tokens.',
    "enable_thinking": 'Use template_args={"enable_thinking": ...}.',
    "chat_template_kwargs": "Use template_args.",
    "kv_cache": "Generation makes its own.",
    "verifying": "Generation sets it itself.",
    "generation_config": "",
    "logits_processor": "Use logits_processors.",
    "sequence_bias": "Use logit_bias, or logits_processors.",
    "bad_words_ids": "Use logit_bias, or logits_processors.",
    "typical_p": "Use logits_processors.",
    "return_dict_in_generate": "Use details=True.",
    "output_scores": "Use logprobs.",
    "past_key_values": "",
}


def split_keywords(keywords: dict[str, Any]) -> tuple[GenerationOptions, dict[str, Any]]:
    """Split the keywords of `generate` into its options and those for the hooks. None gives an option its default."""
    known = GenerationOptions.field_names()
    extra = {key: value for key, value in keywords.items() if key not in known}
    for key in extra:
        if key in _UNSUPPORTED:
            raise InputError(f"generate has no option {key!r}. {_UNSUPPORTED[key]}".strip())
        if misspellings([key], [*known, "attention_mask"]):
            raise InputError(f"generate has no option {key!r}.{_suggestion(key)}")
    given = {key: value for key, value in keywords.items() if key in known and value is not None}
    return GenerationOptions(**given), extra


def check_keywords_are_read(
    keywords: dict[str, Any], named: set[str], trial_pass: Callable[[dict[str, Any]], None]
) -> None:
    """Raise if one of `keywords` is read by no hook, since it is then probably a misspelt option.

    Those in `named` appear in a hook's code. For any other, `trial_pass` runs the model to see if it is looked up.
    """
    watched = {key: _WatchedName(key) for key in keywords if key not in named}
    if not watched:
        return
    trial_pass({watched.get(key, key): value for key, value in keywords.items()})
    for key, name in watched.items():
        if not name.was_looked_up:
            raise InputError(
                f"generate has no option {key!r}, and no hook reads it.{_suggestion(key)} "
                f"A hook that needs it only at times can name it as a parameter: {key}=None."
            )


def keywords_named_in(function: Callable[..., Any]) -> set[str]:
    """Return the keywords that a hook may read: its parameters, and the string constants in its code.

    Methods of the same object that the hook calls are searched too.
    """
    names = set(inspect.signature(function).parameters)
    owner = getattr(function, "__self__", None)
    waiting = [function]
    seen: set[str] = set()
    while waiting:
        for code in _code_objects(getattr(inspect.unwrap(waiting.pop()), "__code__", None)):
            names.update(constant for constant in code.co_consts if isinstance(constant, str))
            methods = [getattr(type(owner), name, None) for name in set(code.co_names) - seen]
            waiting += [method for method in methods if inspect.isfunction(method)]
            seen.update(code.co_names)
    return names


class _WatchedName(str):
    """A string that records whether it has been looked up as a key of `**kw_args`.

    Every call makes a plain dict of `**kw_args`, so the dict cannot be watched. But its keys stay the same objects, and
    a lookup or a named parameter compares such a key with an ordinary string.
    """

    was_looked_up = False
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        is_equal = str.__eq__(self, other) is True
        if is_equal and type(other) is str:
            self.was_looked_up = True
        return is_equal


def _code_objects(code: CodeType | None) -> Iterator[CodeType]:
    """Yield `code`, and the code of each function and comprehension inside it."""
    if code is not None:
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _code_objects(constant)


def _suggestion(key: str) -> str:
    return did_you_mean(key, [*GenerationOptions.field_names(), "attention_mask"])
