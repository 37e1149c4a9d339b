"""Translates a checkpoint's `generation_config.json`, which is in transformers' terms, into options of `generate`."""

from collections.abc import Mapping
from typing import Any

from sat.companions import GENERATION_CONFIG
from sat.errors import ConfigError, listing, warn
from sat.generation.options import GenerationOptions

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_ALWAYS_USED = ("repetition_penalty", "max_new_tokens", "min_new_tokens")
#: What transformers samples with if the file says only `do_sample`.
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50}
#: Settings that would change a reply, but that a stream does not apply, each with the value at which it does nothing.
_NOT_APPLIED: dict[str, Any] = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}
#: The settings that `seq2seq_defaults` takes as they are.
_SAME_NAME = (
    *("num_beams", "length_penalty", "early_stopping", "no_repeat_ngram_size"),
    *("forced_bos_token_id", "forced_eos_token_id"),
)
#: Further settings that it does not apply.
_NOT_APPLIED_TO_SEQ2SEQ: dict[str, Any] = {
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
}


def checkpoint_options(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that `settings` ask for, apart from those that the user has `given`.

    The temperature, top-k, top-p and min-p count only if the file has `do_sample`, or the user has asked to sample.
    """
    settings = {name: value for name, value in settings.items() if value is not None}
    options = {}
    if settings.get("do_sample"):
        settings = _SAMPLING_DEFAULTS | settings
    wants_sampling = settings.get("do_sample") or any(name in given for name in _SAMPLING)
    if wants_sampling and given.get("temperature") != 0:
        options = {name: settings[name] for name in _SAMPLING if name in settings}
    options |= {name: settings[name] for name in _ALWAYS_USED if name in settings}
    if settings.get("stop_strings"):
        options["stop"] = settings["stop_strings"]
    return {name: value for name, value in options.items() if name not in given}


def seq2seq_defaults(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return all options that an encoder-decoder's `settings` ask for, apart from those that the user has `given`.

    A setting that contradicts a given option yields to it: sampling turns the beams off, and beams the sampling.
    """
    given = {name: value for name, value in given.items() if value is not None}
    options = checkpoint_options(settings, given)
    options |= {name: settings[name] for name in _SAME_NAME if settings.get(name) is not None}
    try:
        for length, new_tokens in (("min_length", "min_new_tokens"), ("max_length", "max_new_tokens")):
            if settings.get(length):  # transformers counts the decoder's start token
                options.setdefault(new_tokens, settings[length] - 1)
        for name, value in options.items():
            GenerationOptions(**{name: value})
    except (ConfigError, TypeError) as error:
        raise ConfigError(f"The model's {GENERATION_CONFIG} has a wrong setting: {error}") from None
    options = {name: value for name, value in options.items() if name not in given}

    if given.get("num_beams", 1) != 1:
        options = {name: value for name, value in options.items() if name not in _SAMPLING}
    sampling = {name: value for name, value in (options | given).items() if name in _SAMPLING}
    if "draft" in given or "logprobs" in given or GenerationOptions(**sampling).samples:
        options.pop("num_beams", None)
    if "max_new_tokens" in options and isinstance(given.get("min_new_tokens"), int):
        options["max_new_tokens"] = max(options["max_new_tokens"], given["min_new_tokens"] + 1)
    most = (options | given).get("max_new_tokens")
    if "min_new_tokens" in options and isinstance(most, int):
        options["min_new_tokens"] = max(0, min(options["min_new_tokens"], most))

    ignored = [name for name in settings_not_applied(settings) if name not in (*_SAME_NAME, "min_length")]
    ignored += [name for name, neutral in _NOT_APPLIED_TO_SEQ2SEQ.items() if settings.get(name) not in (None, neutral)]
    if ignored:
        warn(f"generate does not apply these settings in the model's {GENERATION_CONFIG}: {listing(ignored)}.")
    return options


def settings_not_applied(settings: Mapping[str, Any]) -> list[str]:
    """Return the names of the settings that would change a reply in transformers, and are not among the options."""
    return [name for name, neutral in _NOT_APPLIED.items() if settings.get(name) not in (None, neutral)]
