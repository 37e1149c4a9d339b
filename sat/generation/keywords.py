"""The keywords of `generate`: which are options, which go to the hooks, and which nothing reads."""

import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from sat.config import misspellings
from sat.errors import InputError, did_you_mean
from sat.generation.options import GenerationOptions

#: Keywords from transformers that would otherwise go to the hooks and do nothing.
_FOREIGN = {
    "do_sample": "Sampling is on when temperature, top_k or top_p is given.",
    "max_length": "Use max_new_tokens.",
    "min_length": "Use min_new_tokens.",
    "stop_strings": "Use stop.",
    "stopping_criteria": "Use stop, or model.stream.",
    "streamer": "Use model.stream.",
    "num_return_sequences": "Repeat the prompt.",
    "position_ids": "Positions follow from attention_mask.",
    "decoder_input_ids": "The decoder starts from decoder_start_token_id.",
    "assistant_model": "Use draft.",
    "prompt_lookup_num_tokens": 'Use draft="prompt" and draft_tokens.',
    "kv_cache": "Generation makes its own.",
    "verifying": "Generation sets it itself.",
    **dict.fromkeys(
        ("generation_config", "logits_processor", "no_repeat_ngram_size", "bad_words_ids", "min_p", "typical_p"), ""
    ),
    **dict.fromkeys(("early_stopping", "return_dict_in_generate", "output_scores", "past_key_values"), ""),
}


def split_keywords(keywords: dict[str, Any]) -> tuple[GenerationOptions, dict[str, Any]]:
    """The options, and the keywords that are meant for hooks. None means an option's default."""
    known = GenerationOptions.field_names()
    extra = {key: value for key, value in keywords.items() if key not in known}
    for key in extra:
        if key in _FOREIGN:
            raise InputError(f"generate has no option {key!r}. {_FOREIGN[key]}".strip())
        if misspellings([key], [*known, "attention_mask"]):
            raise InputError(f"generate has no option {key!r}.{_suggestion(key)}")
    given = {key: value for key, value in keywords.items() if key in known and value is not None}
    return GenerationOptions(**given), extra


def check_keywords_are_read(
    keywords: dict[str, Any], named: set[str], trial_pass: Callable[[dict[str, Any]], None]
) -> None:
    """Raise for a keyword that is not `named` in any hook, and that nothing looks up in a trial pass."""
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
    """The parameters of a hook, and the strings in its code and in the methods of its owner that it calls."""
    names, owner = set(inspect.signature(function).parameters), getattr(function, "__self__", None)
    waiting, seen = [function], set[str]()
    while waiting:
        for code in _code_objects(getattr(inspect.unwrap(waiting.pop()), "__code__", None)):
            names.update(constant for constant in code.co_consts if isinstance(constant, str))
            methods = [getattr(type(owner), name, None) for name in set(code.co_names) - seen]
            waiting += [method for method in methods if inspect.isfunction(method)]
            seen.update(code.co_names)
    return names


class _WatchedName(str):
    """A keyword's name that notices being looked up.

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
    """`code`, and that of the functions and comprehensions inside it."""
    if code is not None:
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _code_objects(constant)


def _suggestion(key: str) -> str:
    return did_you_mean(key, [*GenerationOptions.field_names(), "attention_mask"])
