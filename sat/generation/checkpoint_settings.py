"""Translates a checkpoint's `generation_config.json`, which is in transformers' terms, into options of `generate`."""

from collections.abc import Mapping
from typing import Any

_SAMPLING = ("temperature", "top_k", "top_p")
_ALWAYS_USED = ("repetition_penalty", "max_new_tokens", "min_new_tokens")
#: What transformers samples with if the file says only `do_sample`.
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50}
#: Settings that would change a reply, but that a stream does not apply, each with the value at which it does nothing.
_NOT_APPLIED: dict[str, Any] = {
    "num_beams": 1,
    "min_p": 0,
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


def checkpoint_options(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that `settings` ask for, apart from those that the user has `given`.

    The temperature, top-k and top-p count only if the file has `do_sample`, or if the user has asked to sample.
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


def settings_not_applied(settings: Mapping[str, Any]) -> list[str]:
    """Return the names of the settings that would change a reply in transformers, and are not among the options."""
    return [name for name, neutral in _NOT_APPLIED.items() if settings.get(name) not in (None, neutral)]
