"""Writing a tokenizer so that sat and transformers read it back alike, whatever else the folder holds."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sat.files import atomic_write
from sat.tokenization.chat import TEMPLATE_FILE, ChatTemplate
from sat.tokenization.kinds import GENERIC
from sat.tokenization.settings import added_token_table

#: Saved as they were read, for tools that do not know `tokenizer.json`.
CARRIED_FILES = ("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "vocab.txt")


def write_tokenizer(
    folder: Path, backend: Any, settings: dict[str, Any], template: ChatTemplate | None, carried: dict[str, bytes]
) -> None:
    # Without a class, readers would take the model's. With the table, they pass over the older files.
    settings = {"tokenizer_class": GENERIC} | _marked(settings) | {"added_tokens_decoder": added_token_table(backend)}
    files = carried | {"tokenizer.json": backend.to_str().encode()}
    if isinstance(template, str):
        files[TEMPLATE_FILE] = template.encode()
    elif template:
        settings["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
    files["tokenizer_config.json"] = (json.dumps(settings, indent=2) + "\n").encode()
    with ExitStack() as stack:  # No file is replaced until all are written, so a full disk leaves the old set whole.
        for name, data in files.items():
            file = stack.enter_context(atomic_write(folder / name))
            file.write(data)
            file.flush()
    if TEMPLATE_FILE not in files and (folder / TEMPLATE_FILE).exists():  # it would be read as this tokenizer's
        _set_aside(folder / TEMPLATE_FILE)


def _set_aside(path: Path) -> None:
    """Rename a file to `<name>.old`, or to `<name>.old2` and so on if that is taken."""
    target, number = path.with_name(f"{path.name}.old"), 1
    while os.path.lexists(target):
        number += 1
        target = path.with_name(f"{path.name}.old{number}")
    path.rename(target)


def _marked(value: Any) -> Any:
    """In `tokenizer_config.json`, unlike `special_tokens_map.json`, a token with flags must state its type."""
    if isinstance(value, list):
        return [_marked(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {"__type": "AddedToken"} | value if "content" in value else {key: _marked(x) for key, x in value.items()}
