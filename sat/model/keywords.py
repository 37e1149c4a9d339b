"""The keywords of a model's constructor and of its calls: who gets each, and which look misspelt."""

from functools import lru_cache
from typing import Any

from sat.config import misspellings
from sat.errors import ConfigError, did_you_mean, warn

Keywords = dict[str, Any]

#: The keywords of a call that the built-in models read.
_READ = (
    *("attention_mask", "position_ids", "labels", "output_hidden_states", "kv_cache", "token_type_ids"),
    *("enc_attention_mask", "dec_attention_mask", "decoder_attention_mask", "cross_attention_mask"),
    *("output_attentions", "inputs_embeds", "shift_labels"),
)

#: SwissArmyTransformer's constructor keywords for two config fields.
FIELD_ALIASES = {"attention_dropout_prob": "attention_dropout", "output_dropout_prob": "hidden_dropout"}


#: transformers' keywords that would change the result there, with what to use here.
_THEIRS = {
    "past_key_values": "Pass kv_cache=sat.KVCache().",
    "document_ids": "To pack documents into a row, pass position_ids that start again with each.",
}


def warn_of_slips(keywords: tuple[str, ...], has_users_hooks: bool) -> None:
    keywords = tuple(map(str, keywords))  # generation watches who reads a name, and this is no reading
    for key in () if has_users_hooks else _THEIRS.keys() & keywords:
        warn(f"The model ignores the keyword {key!r}, and has no hook of yours that could read it. {_THEIRS[key]}")
    for key, match in _slips(keywords).items():
        warn(f"The keyword {key!r} goes to the hooks, and the model itself ignores it. Did you mean {match!r}?")


@lru_cache(maxsize=64)
def _slips(keywords: tuple[str, ...]) -> dict[str, str]:
    return misspellings(keywords, _READ)


def split_constructor_keywords(keywords: Keywords, fields: list[str]) -> tuple[Keywords, Keywords]:
    """A model constructor's keywords: those that are config fields, and those for `BaseTransformer`."""
    own = ["device", "layernorm", "activation_func", "init_method"]
    keywords = {FIELD_ALIASES.get(name, name): value for name, value in keywords.items()}
    for name in keywords:
        if name not in own and name not in fields:
            raise ConfigError(f"The model has no setting {name!r}.{did_you_mean(name, [*own, *fields])}")
    return {k: v for k, v in keywords.items() if k in fields}, {k: v for k, v in keywords.items() if k in own}
