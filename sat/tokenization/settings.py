"""The settings in `tokenizer_config.json`, and the special and added tokens that they declare."""

from pathlib import Path
from typing import Any

from sat.errors import CheckpointError
from sat.files import read_json

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")
_SWITCHES = {"do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space", "add_bos_token"}
_SWITCHES |= {"add_eos_token", "legacy", "split_special_tokens", "clean_up_tokenization_spaces"}


def read_settings(folder: Path) -> dict[str, Any]:
    settings = _checked(folder / "tokenizer_config.json")
    # The older special_tokens_map.json has the last word, except beside a config new enough to list the added tokens.
    return settings if "added_tokens_decoder" in settings else settings | _checked(folder / "special_tokens_map.json")


def content(token: Any) -> Any:
    """The text of a token, which files give bare or as an object with its flags."""
    return token.get("content") if isinstance(token, dict) else token


def named_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    """The special tokens that have a name: the usual roles first, and then a model's own, such as `image_token`."""
    named = dict.fromkeys(ROLES) | {key: token for key, token in settings.items() if key.endswith("_token")}
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), dict):
            named |= settings[key]
    return {key: token for key, token in named.items() if _is_token(token) and content(token)}


def add_tokens(backend: Any, settings: dict[str, Any], folder: Path) -> None:
    """Make the backend keep the declared tokens whole, under their declared ids."""
    listed = [token for key in _LISTS if isinstance(settings.get(key), list) for token in settings[key]]
    special = {content(token): token for token in reversed([*named_tokens(settings).values(), *listed])}
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    numbered, path = _numbered(settings, folder, present)
    backend.add_tokens([_added(numbered[n], content(numbered[n]) in special) for n in sorted(numbered)])
    for number, token in numbered.items():
        if backend.token_to_id(content(token)) != number:
            raise CheckpointError(
                f"{path}: the id of the added token {content(token)!r} does not follow on from the vocabulary: it is "
                f"{number}, not {backend.token_to_id(content(token))}. Take all the tokenizer's files from one model."
            )
    present |= {content(token) for token in numbered.values()}
    in_order = dict.fromkeys(content(token) for token in [*named_tokens(settings).values(), *listed])
    backend.add_tokens([_added(special[text], True) for text in in_order if text not in present])


def added_token_table(backend: Any) -> dict[str, dict[str, Any]]:
    """The backend's added tokens, as `added_tokens_decoder` lists them."""
    return {
        str(number): {key: getattr(token, key) for key in ("content", *_FLAGS)}
        for number, token in sorted(backend.get_added_tokens_decoder().items())
    }


def _numbered(settings: dict[str, Any], folder: Path, present: set[str]) -> tuple[dict[int, Any], Path]:
    if "added_tokens_decoder" in settings:
        table = settings["added_tokens_decoder"]
        return {int(number): token for number, token in table.items()}, folder / "tokenizer_config.json"
    path = folder / "added_tokens.json"
    numbers = read_json(path) if path.is_file() else {}
    if wrong := [token for token, number in numbers.items() if type(number) is not int]:
        raise CheckpointError(f"{path}: the id of {wrong[0]!r} is {numbers[wrong[0]]!r}, but should be a whole number.")
    return {number: token for token, number in numbers.items() if token not in present}, path


def _added(token: Any, special: bool) -> Any:
    import tokenizers

    flags = {key: bool(token[key]) for key in _FLAGS if key in token} if isinstance(token, dict) else {}
    flags["special"] = special or flags.get("special", False)
    return tokenizers.AddedToken(content(token), **{"normalized": not flags["special"]} | flags)


def _is_token(token: Any) -> bool:
    return isinstance(content(token), str)


def _checked(path: Path) -> dict[str, Any]:
    settings = read_json(path) if path.is_file() else {}
    for key, value in settings.items():
        if expected := _fault(key, value):
            shown = repr(value) if len(repr(value)) < 80 else "malformed"
            raise CheckpointError(f"{path}: the tokenizer's {key} is {shown}, but should be {expected}.")
    return settings


def _fault(key: str, value: Any) -> str | None:
    """What the value should have been, if it is not that."""
    if key == "added_tokens_decoder":
        fine = isinstance(value, dict) and all(n.isdecimal() and _is_token(token) for n, token in value.items())
        return None if fine else 'an object from ids to tokens, {"7": {"content": ...}}'
    if value is None:
        return None
    if key in ROLES and not _is_token(value):
        return "the token's text"
    if key in _LISTS and not (isinstance(value, dict) or (isinstance(value, list) and all(map(_is_token, value)))):
        return "a list of tokens"
    if key == "model_input_names" and not isinstance(value, list):
        return "a list of names"
    if key == "fast_tokenizer_files" and value not in ([], ["tokenizer.json"]):
        return "absent, as sat does not choose a file by transformers' version: rename the newest to tokenizer.json"
    if key in _SWITCHES and not isinstance(value, bool):
        return "true or false"
    if key in ("padding_side", "truncation_side") and value not in ("left", "right"):
        return '"left" or "right"'
    if key in ("model_max_length", "max_len") and type(value) not in (int, float):
        return "a number"
    return None
