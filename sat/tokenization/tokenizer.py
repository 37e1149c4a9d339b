"""Text to ids and back, through the `tokenizers` library."""

import json
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from sat.errors import CheckpointError, InputError
from sat.textfiles import TOKENIZER_FILES, read_json, read_text

__all__ = ["Tokenizer"]

_GPT2_END = "<|endoftext|>"


class Tokenizer:
    """A published tokenizer. `backend` is the `tokenizers.Tokenizer` that does the work."""

    def __init__(self, backend: Any, settings: dict[str, Any] | None = None) -> None:
        """`settings` are those of `tokenizer_config.json`, such as `eos_token`."""
        self.backend = backend
        self._settings = dict(settings or {})
        self._other_files: dict[str, bytes] = {}
        # A tokenizer.json keeps the lengths that it was last used with, which would cut prompts silently.
        backend.no_truncation()
        backend.no_padding()

    @classmethod
    def from_folder(cls, folder: str | os.PathLike[str]) -> "Tokenizer | None":
        """From `tokenizer.json`, or GPT-2's `vocab.json` and `merges.txt`. None if the folder has neither."""
        folder = Path(folder)
        present = {name for name in TOKENIZER_FILES if (folder / name).is_file()}
        if "tokenizer.json" not in present and not {"vocab.json", "merges.txt"} <= present:
            return None
        settings: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            settings |= read_json(folder / name) if name in present else {}
        backend = (
            _read_backend(folder / "tokenizer.json") if "tokenizer.json" in present else _byte_level(folder, settings)
        )
        _apply_settings(backend, settings, folder)
        tokenizer = cls(backend, settings)
        tokenizer._other_files = {name: (folder / name).read_bytes() for name in present - {"tokenizer.json"}}
        return tokenizer

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the tokenizer's files into `folder`, replacing any of the same names."""
        files = {"tokenizer_config.json": json.dumps(self._settings, indent=2).encode()} | self._other_files
        files["tokenizer.json"] = self.backend.to_str().encode()
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".sat-") as stage:
            for name, content in files.items():
                Path(stage, name).write_bytes(content)
            for name in files:
                os.replace(Path(stage, name), Path(folder, name))

    def __len__(self) -> int:
        return int(self.backend.get_vocab_size())

    @property
    def bos_token_id(self) -> int | None:
        return self._special("bos_token", _GPT2_END)

    @property
    def eos_token_id(self) -> int | None:
        return self._special("eos_token", _GPT2_END)

    @property
    def pad_token_id(self) -> int | None:
        return self._special("pad_token", None)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"The tokenizer takes text, but got {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The text is not valid Unicode at character {error.start}. Check its encoding.") from None
        return list(self.backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Iterable[int] | torch.Tensor, skip_special_tokens: bool = False) -> str:
        ids = ids.tolist() if isinstance(ids, torch.Tensor) else [int(token) for token in ids]
        return str(self.backend.decode(ids, skip_special_tokens=skip_special_tokens))

    def __call__(
        self,
        text: str | Sequence[str],
        *,
        padding_side: Literal["left", "right"] | None = None,
        add_special_tokens: bool = True,
        device: torch.device | str | None = None,
    ) -> dict[str, torch.Tensor]:
        """`input_ids` and `attention_mask`, both [batch, longest]. The side is the tokenizer's own, or else right."""
        rows = [self.encode(row, add_special_tokens) for row in ([text] if isinstance(text, str) else text)]
        side = padding_side or self._settings.get("padding_side", "right")
        if side not in ("left", "right"):
            raise InputError(f"padding_side is {side!r}. Use 'left' or 'right'.")
        filler = next((token for token in (self.pad_token_id, self.eos_token_id) if token is not None), 0)
        input_ids, real = pad_rows(rows, filler, left=side == "left")
        return {"input_ids": input_ids.to(device), "attention_mask": real.long().to(device)}

    def _special(self, role: str, default: str | None) -> int | None:
        token = _content(self._settings.get(role, default))
        return None if token is None else self.backend.token_to_id(token)


def pad_rows(rows: Sequence[Sequence[int]], filler: int, *, left: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids [batch, longest], and which of them are real."""
    longest = max(map(len, rows), default=0)
    ids, real = torch.full((len(rows), longest), filler), torch.zeros(len(rows), longest, dtype=torch.bool)
    for i, row in enumerate(rows):
        span = slice(longest - len(row), longest) if left else slice(0, len(row))
        ids[i, span], real[i, span] = torch.tensor(row, dtype=torch.long), True
    return ids, real


def _content(token: Any) -> str | None:
    return token.get("content") if isinstance(token, dict) else token


def _apply_settings(backend: Any, settings: dict[str, Any], folder: Path) -> None:
    """What `tokenizer_config.json` lays over the tokenizer's own file, as transformers reads it."""
    for role in ("bos_token", "eos_token", "unk_token", "pad_token"):
        token = _content(settings.get(role))
        if token is not None and not isinstance(token, str):
            raise CheckpointError(f"{folder}: the tokenizer's {role} is {token!r}, but should be the token's text.")
        if token and all(known.content != token for known in backend.get_added_tokens_decoder().values()):
            backend.add_special_tokens([token])
    if isinstance(settings.get("add_prefix_space"), bool) and hasattr(backend.pre_tokenizer, "add_prefix_space"):
        backend.pre_tokenizer.add_prefix_space = settings["add_prefix_space"]


def _read_backend(path: Path) -> Any:
    import tokenizers

    text = read_text(path, limit=256 << 20)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{path} is not a tokenizer ({error}). Copy or download it again.") from None


def _byte_level(folder: Path, settings: dict[str, Any]) -> Any:
    import tokenizers

    lines = [line.strip("\r") for line in read_text(folder / "merges.txt").split("\n")]
    merges: list[Any] = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    vocabulary = read_json(folder / "vocab.json")
    try:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    except Exception as error:
        raise CheckpointError(f"{folder}: vocab.json and merges.txt are not one tokenizer ({error}).") from None
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=settings.get("add_prefix_space", False)
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    added = read_json(folder / "added_tokens.json") if (folder / "added_tokens.json").is_file() else {}
    added |= {str(_content(token)): int(number) for number, token in settings.get("added_tokens_decoder", {}).items()}
    backend.add_tokens(sorted(added, key=added.__getitem__))
    if settings.get("add_bos_token"):
        start = _content(settings.get("bos_token")) or _GPT2_END
        special = [(start, backend.token_to_id(start))]
        backend.post_processor = tokenizers.processors.TemplateProcessing([start, "$A"], special_tokens=special)
    backend.add_special_tokens([_GPT2_END] if _GPT2_END in vocabulary else [])
    if wrong := [token for token, number in added.items() if backend.token_to_id(token) != number]:
        raise CheckpointError(f"{folder}: the id of the added token {wrong[0]!r} does not follow on from vocab.json.")
    return backend
