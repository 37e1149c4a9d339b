"""Reads and writes a tokenizer's settings: `tokenizer_config.json`, with the special and added tokens it declares."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sat.errors import CheckpointError
from sat.files import atomic_write, read_optional_json
from sat.tokenization.chat import ChatTemplate, template_files, template_paths
from sat.tokenization.hf_classes import GENERIC

if TYPE_CHECKING:
    from tokenizers import Tokenizer as Backend

#: The files that are saved exactly as they were read, for tools that do not know `tokenizer.json`.
CARRIED_FILES = ("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "vocab.txt")
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")
_SWITCHES = {"do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space", "add_bos_token"}
_SWITCHES |= {"add_eos_token", "legacy", "split_special_tokens", "clean_up_tokenization_spaces"}


def read_settings(folder: Path) -> dict[str, Any]:
    """Return the validated content of a folder's `tokenizer_config.json`, or {} if it has none.

    As in transformers, the older `special_tokens_map.json` wins over it unless it has `added_tokens_decoder`.
    """
    settings = _read_checked(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return settings
    return settings | _read_checked(folder / "special_tokens_map.json")


def content(token: Any) -> Any:
    """Return the text of a token, which the files give either as a string or as an object with flags."""
    return token.get("content") if isinstance(token, dict) else token


def named_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the special tokens by role: the usual ones such as `eos_token`, then any such as `image_token`."""
    named = dict.fromkeys(ROLES) | {key: token for key, token in settings.items() if key.endswith("_token")}
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), dict):
            named |= settings[key]
    return {key: token for key, token in named.items() if _is_token(token) and content(token)}


def add_tokens(backend: "Backend", settings: dict[str, Any], folder: Path) -> None:
    """Add the added and special tokens that the settings declare to the backend, so that it never splits them.

    Raises if a token does not get the id that the files give it.
    """
    listed = [token for key in _LISTS if isinstance(settings.get(key), list) for token in settings[key]]
    special = {content(token): token for token in reversed([*named_tokens(settings).values(), *listed])}
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    numbered, path = _declared_ids(settings, folder, present)
    backend.add_tokens([_added_token(numbered[n], content(numbered[n]) in special) for n in sorted(numbered)])
    for number, token in numbered.items():
        if backend.token_to_id(content(token)) != number:
            raise CheckpointError(
                f"{path}: the id of the added token {content(token)!r} does not follow on from the vocabulary: it is "
                f"{number}, not {backend.token_to_id(content(token))}. Take all the tokenizer's files from one model."
            )
    present |= {content(token) for token in numbered.values()}
    in_order = dict.fromkeys(content(token) for token in [*named_tokens(settings).values(), *listed])
    backend.add_tokens([_added_token(special[text], True) for text in in_order if text not in present])


def _added_token_table(backend: "Backend") -> dict[str, dict[str, Any]]:
    """Return the backend's added tokens in the form of the setting `added_tokens_decoder`."""
    return {
        str(number): {key: getattr(token, key) for key in ("content", *_FLAGS)}
        for number, token in sorted(backend.get_added_tokens_decoder().items())
    }


def _declared_ids(settings: dict[str, Any], folder: Path, present: set[str]) -> tuple[dict[int, Any], Path]:
    """Return the added tokens by id, and the file that declares them. `present` are those the backend has."""
    if "added_tokens_decoder" in settings:
        table = settings["added_tokens_decoder"]
        return {int(number): token for number, token in table.items()}, folder / "tokenizer_config.json"
    path = folder / "added_tokens.json"
    numbers = read_optional_json(path)
    if wrong := [token for token, number in numbers.items() if type(number) is not int]:
        raise CheckpointError(f"{path}: the id of {wrong[0]!r} is {numbers[wrong[0]]!r}, but should be a whole number.")
    return {number: token for token, number in numbers.items() if token not in present}, path


def _added_token(token: Any, special: bool) -> Any:
    import tokenizers

    flags = {key: bool(token[key]) for key in _FLAGS if key in token} if isinstance(token, dict) else {}
    flags["special"] = special or flags.get("special", False)
    return tokenizers.AddedToken(content(token), **{"normalized": not flags["special"]} | flags)


def _is_token(token: Any) -> bool:
    return isinstance(content(token), str)


def _read_checked(path: Path) -> dict[str, Any]:
    """Read and validate a file of settings, or return {} if there is none."""
    if not path.exists():
        for other in path.parent.iterdir():
            if other.name.lower() == path.name and other.is_file():  # without it, the special tokens would be wrong
                raise CheckpointError(f"{other} would not be read, because of its capitals. Rename it to {path.name}.")
    settings = read_optional_json(path)
    for key, value in settings.items():
        expected = _expected_form(key, value)
        if expected:
            shown = repr(value) if len(repr(value)) < 80 else "malformed"
            raise CheckpointError(f"{path}: the tokenizer's {key} is {shown}, but should be {expected}.")
    return settings


def _expected_form(key: str, value: Any) -> str | None:
    """Describe what the setting `key` should be if `value` is not valid for it. Return None if it is valid."""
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


def write_tokenizer(
    folder: Path, backend: "Backend", settings: dict[str, Any], template: ChatTemplate | None, carried: dict[str, bytes]
) -> None:
    """Write a tokenizer's files into `folder`, so that sat and transformers read them alike with no model there.

    `carried` are further files to write as they are, by name.
    """
    # Without a class, readers would assume the model's. With the table of added tokens, they ignore the older files.
    settings = (
        {"tokenizer_class": GENERIC}
        | _with_token_types(settings)
        | {"added_tokens_decoder": _added_token_table(backend)}
    )
    files = carried | {"tokenizer.json": backend.to_str().encode()} | template_files(template)
    files["tokenizer_config.json"] = (json.dumps(settings, indent=2) + "\n").encode()
    with ExitStack() as stack:  # No file is replaced until all are written, so a full disk leaves the old set whole.
        for name, data in files.items():
            file = stack.enter_context(atomic_write(folder / name))
            file.write(data)
            file.flush()
    for path in template_paths(folder).values():  # an old template file would be read as this tokenizer's
        if path.relative_to(folder).as_posix() not in files:
            _set_aside(path)


def _set_aside(path: Path) -> None:
    """Rename a file to `<name>.old`, or to `<name>.old2` and so on if that is taken."""
    target, number = path.with_name(f"{path.name}.old"), 1
    while os.path.lexists(target):
        number += 1
        target = path.with_name(f"{path.name}.old{number}")
    path.rename(target)


def _with_token_types(value: Any) -> Any:
    """Add `"__type": "AddedToken"` to each token object in `value`, as `tokenizer_config.json` requires."""
    if isinstance(value, list):
        return [_with_token_types(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "content" in value:
        return {"__type": "AddedToken"} | value
    return {key: _with_token_types(item) for key, item in value.items()}
