"""`Tokenizer`, which turns text into token ids and back, and the padding and truncation of rows of ids."""

import copy
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import torch

from sat.errors import InputError
from sat.files import user_path
from sat.tokenization import chat
from sat.tokenization.backends import WORD_END, algorithm_of, read_tokenizer
from sat.tokenization.hf_classes import END_OF_TEXT, class_named, has_gpt2_ends
from sat.tokenization.settings import CARRIED_FILES, content, named_tokens, write_tokenizer

if TYPE_CHECKING:
    from tokenizers import Encoding
    from tokenizers import Tokenizer as Backend


def pad_rows(rows: Sequence[Sequence[int]], filler: int, *, left: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Pad rows of ids with `filler` into one tensor [batch, longest]. Also return a mask, True at real tokens."""
    longest = max(map(len, rows), default=0)
    ids = torch.full((len(rows), longest), filler)
    real = torch.zeros(len(rows), longest, dtype=torch.bool)
    for i, row in enumerate(rows):
        span = slice(longest - len(row), longest) if left else slice(0, len(row))
        ids[i, span] = torch.tensor(row, dtype=torch.long)
        real[i, span] = True
    return ids, real


def kept_positions(encoding: "Encoding", limit: int, *, left: bool) -> list[int]:
    """Return the positions that remain when an encoded text or pair is truncated to `limit` tokens.

    The special tokens that were added around the text all remain. The `tokenizers` library's own truncation is not
    used because it is a setting of the backend, which would also affect calls from other threads.
    """
    owners = encoding.sequence_ids
    special = [i for i, owner in enumerate(owners) if owner is None]
    first = [i for i, owner in enumerate(owners) if owner == 0]
    second = [i for i, owner in enumerate(owners) if owner == 1]
    room = limit - len(special)
    if room < bool(first) + bool(second):
        raise InputError(f"max_length is {limit}, which leaves no room for text beside {len(special)} special tokens.")
    # The longer text is cut first. If both are cut and the room is odd, the longer keeps the extra token.
    shorter, longer = sorted((first, second), key=len)
    share = min(len(shorter), room // 2)
    kept = special
    for positions, count in ((shorter, share), (longer, room - share)):
        kept += positions[max(len(positions) - count, 0) :] if left else positions[:count]
    return sorted(kept)


_Ids = Iterable[int] | torch.Tensor
_BEFORE_MARK, _BEFORE_SUFFIX = re.compile(" (?=[.?!,])"), re.compile(" (?=n't|'m|'s|'ve|'re)")
_TIDY_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_NO_LIMIT = 10**9  # files say "no limit" with a huge number


def _special_token_properties(role: str) -> tuple[Any, Any]:
    """Make the two properties of a special token, such as `eos_token` and `eos_token_id`. Both can be set."""

    def text(self: "Tokenizer") -> str | None:
        return content(self._settings.get(role))

    def set_text(self: "Tokenizer", token: str | None) -> None:
        if token is not None and self.backend.token_to_id(_checked_text(token)) is None:
            raise InputError(f"{role} cannot be {token!r}, which is not a token of this vocabulary.")
        self._settings[role] = token

    def number(self: "Tokenizer") -> int | None:
        token = text(self)
        return None if token is None else self.backend.token_to_id(token)

    def set_number(self: "Tokenizer", token_id: int | None) -> None:
        set_text(self, None if token_id is None else self.convert_ids_to_tokens(token_id))

    return (
        property(text, set_text, doc=f"The {role}, or None if there is none."),
        property(number, set_number, doc=f"The id of the {role}, or None if there is none."),
    )


def _side_property(name: str) -> Any:
    """Make a property for the setting `name`, which is "left" or "right"."""

    def get(self: "Tokenizer") -> str:
        return self._settings.get(name) or "right"

    def set_side(self: "Tokenizer", side: str) -> None:
        self._settings[name] = _checked_side(name, side)

    return property(get, set_side, doc="'left' or 'right'.")


def _checked_side(name: str, side: str) -> str:
    if side not in ("left", "right"):
        raise InputError(f"{name} is {side!r}. Use 'left' or 'right'.")
    return side


class Tokenizer:
    """A model's tokenizer, with the common methods of transformers' tokenizers and its chat template.

    Get one from `model.tokenizer` or `Tokenizer.from_folder`. `backend` is the `tokenizers.Tokenizer` underneath.
    """

    bos_token, bos_token_id = _special_token_properties("bos_token")
    eos_token, eos_token_id = _special_token_properties("eos_token")
    pad_token, pad_token_id = _special_token_properties("pad_token")
    unk_token, unk_token_id = _special_token_properties("unk_token")
    cls_token, cls_token_id = _special_token_properties("cls_token")
    sep_token, sep_token_id = _special_token_properties("sep_token")
    mask_token, mask_token_id = _special_token_properties("mask_token")
    padding_side = _side_property("padding_side")
    truncation_side = _side_property("truncation_side")

    def __init__(self, backend: "Backend", settings: dict[str, Any] | None = None) -> None:
        """Wrap a `tokenizers.Tokenizer`. `settings` are those of `tokenizer_config.json`, such as `eos_token`."""
        self.backend = backend
        self._settings = dict(settings or {})
        if has_gpt2_ends(self._settings.get("tokenizer_class"), backend):
            self._settings = {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT} | self._settings
        self.chat_template = chat.template_from_settings(self._settings.pop("chat_template", None), "settings")
        self._carried: dict[str, bytes] = {}
        # A tokenizer.json keeps the lengths that it was last used with, which would cut prompts silently.
        backend.no_truncation()
        backend.no_padding()
        if self._settings.get("split_special_tokens"):
            backend.encode_special_tokens = True

    @classmethod
    def from_folder(cls, folder: str | os.PathLike[str]) -> "Tokenizer | None":
        """Load from `tokenizer.json`, `vocab.txt`, or `vocab.json` with `merges.txt`. Return None without them."""
        folder = user_path(folder)
        found = read_tokenizer(folder)
        if found is None:
            return None
        backend, settings = found
        template, place = chat.read_templates(folder, settings.pop("chat_template", None))
        tokenizer = cls(backend, settings)
        tokenizer._template, tokenizer._template_place = template, place
        tokenizer._carried = {name: (folder / name).read_bytes() for name in CARRIED_FILES if (folder / name).is_file()}
        return tokenizer

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the tokenizer's files into `folder`, replacing any of the same names and deleting none."""
        write_tokenizer(user_path(folder), self.backend, self._settings, self._template, self._carried)

    def with_tokens(self, tokens: Iterable[str], special: bool = False) -> "Tokenizer":
        """Return a copy that reads each of `tokens` as one token. `model.add_tokens` also gives the model their rows.

        A token that is in the vocabulary keeps its id. `special` marks the tokens as ones that decoding may skip.
        """
        from tokenizers import AddedToken

        tokens = [_checked_text(token) for token in tokens]
        if "" in tokens:
            raise InputError("A token cannot be empty.")
        known = {token.content: token for token in self.backend.get_added_tokens_decoder().values()}
        twin = copy.deepcopy(self)
        twin.backend.encode_special_tokens = self.backend.encode_special_tokens
        for token in tokens:
            if special and not (token in known and known[token].special):
                twin.backend.add_special_tokens([AddedToken(token, normalized=False, special=True)])
            elif twin.backend.token_to_id(token) is None:
                twin.backend.add_tokens([AddedToken(token, normalized=False)])
        return twin

    @property
    def special_tokens_map(self) -> dict[str, Any]:
        """The special tokens by role, such as {"eos_token": "</s>"}. A chat template may print any of them."""
        return {name: content(token) for name, token in named_tokens(self._settings).items()}

    def __len__(self) -> int:
        return int(self.backend.get_vocab_size())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Return the token ids of one text, with special tokens such as BOS if the tokenizer adds any."""
        return list(self.backend.encode(_checked_text(text), add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: _Ids, skip_special_tokens: bool = False) -> str:
        """Return the text of one row of token ids."""
        text = str(self.backend.decode(_as_list(ids), skip_special_tokens=skip_special_tokens))
        model = self.backend.model
        if getattr(model, "end_of_word_suffix", None) == WORD_END:  # CLIP's decoder leaves these in
            return text.replace(WORD_END, " ").strip()
        if self._cleans_up_spaces:
            return _BEFORE_SUFFIX.sub("", _BEFORE_MARK.sub("", text).replace(" ' ", "'"))
        return text

    @property
    def _cleans_up_spaces(self) -> bool:
        is_exact = type(self.backend.model).__name__ == "BPE" and not self._settings.get(_TIDY_BPE)
        return bool(self._settings.get("clean_up_tokenization_spaces")) and not is_exact

    def is_unsettled(self, text: str) -> bool:
        """Return whether later tokens could make `decode` remove a space near the end of `text`.

        A stream must hold such text back: with `clean_up_tokenization_spaces`, "do n" can still become "don't".
        """
        return self._cleans_up_spaces and text.endswith((" ", " '", " n", " n'", " 'v", " 'r"))

    def batch_decode(self, rows: Iterable[_Ids] | torch.Tensor, skip_special_tokens: bool = False) -> list[str]:
        """Return the text of each row of token ids."""
        return [self.decode(row, skip_special_tokens) for row in rows]

    def convert_ids_to_tokens(self, ids: int | _Ids) -> Any:
        """Return the vocabulary's token for an id, or a list of tokens for several ids."""
        if not isinstance(ids, Iterable) or getattr(ids, "ndim", 1) == 0:
            return self.convert_ids_to_tokens([int(ids)])[0]  # type: ignore[arg-type]
        numbers = _as_list(ids)
        tokens = [self.backend.id_to_token(number) for number in numbers]
        if None in tokens:
            raise InputError(f"No token has the id {numbers[tokens.index(None)]}. The tokenizer has {len(self)}.")
        return tokens

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """Return the id of a token, or a list of ids for several. An unknown token is an error."""
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(_checked_text(token)) for token in tokens]
        number = self.backend.token_to_id(_checked_text(tokens))
        if number is None:
            raise InputError(f"{tokens!r} is not a token of this vocabulary. For text, use encode.")
        return number

    def __call__(
        self,
        text: str | Sequence[str],
        text_pair: str | Sequence[str] | None = None,
        *,
        truncation: bool = False,
        max_length: int | None = None,
        padding_side: Literal["left", "right"] | None = None,
        add_special_tokens: bool = True,
        device: torch.device | str | None = None,
    ) -> dict[str, torch.Tensor]:
        """Encode texts as a padded batch of `input_ids` and `attention_mask`, both [batch, longest].

        For pairs, BERT-style tokenizers also return `token_type_ids`. A text of more than `max_length` tokens is an
        error unless `truncation` is set. `padding_side` defaults to the tokenizer's own.
        """
        side = _checked_side("padding_side", padding_side or self.padding_side)
        limit = self._length_limit(truncation, max_length)
        encodings = self.backend.encode_batch_fast(
            _batch_inputs(text, text_pair), add_special_tokens=add_special_tokens
        )
        rows, segments = [row.ids for row in encodings], [row.type_ids for row in encodings]
        for i, encoding in enumerate(encodings):
            if limit is None or len(encoding) <= limit:
                continue
            if not truncation:
                raise InputError(f"Text {i} has {len(encoding)} tokens, over max_length={limit}. Pass truncation=True.")
            kept = kept_positions(encoding, limit, left=self.truncation_side == "left")
            rows[i], segments[i] = [rows[i][j] for j in kept], [segments[i][j] for j in kept]
        filler = next((token for token in (self.pad_token_id, self.eos_token_id) if token is not None), 0)
        input_ids, real = pad_rows(rows, filler, left=side == "left")
        batch = {"input_ids": input_ids, "attention_mask": real.long()}
        if text_pair is not None and self._uses_token_types():
            batch["token_type_ids"] = pad_rows(segments, 0, left=side == "left")[0]
        return {name: tensor.to(device) for name, tensor in batch.items()}

    @property
    def model_max_length(self) -> int | None:
        """The number of tokens that `truncation=True` cuts a text to by default, or None if there is no limit."""
        own = self._settings.get("model_max_length") or self._settings.get("max_len") or _NO_LIMIT
        return int(own) if 0 < own < _NO_LIMIT else None

    @model_max_length.setter
    def model_max_length(self, length: int | None) -> None:
        if length is not None and (type(length) is not int or length < 1):
            raise InputError(f"model_max_length is {length!r}. Use a whole number above 0, or None.")
        self._settings["model_max_length"] = int(1e30) if length is None else length  # transformers' "no limit"

    @property
    def chat_template(self) -> chat.ChatTemplate | None:
        """The chat template's Jinja source, a dict of sources if the checkpoint names several, or None."""
        return self._template

    @chat_template.setter
    def chat_template(self, template: chat.ChatTemplate | None) -> None:
        if template is not None and not chat.is_template(template):
            raise InputError(f"chat_template should be text, a dict of texts or None, not {type(template).__name__}.")
        self._template, self._template_place = template, "tokenizer.chat_template"

    @overload
    def apply_chat_template(
        self, messages: Sequence[Mapping[str, Any]], *, tokenize: Literal[False] = False, **variables: Any
    ) -> str: ...
    @overload
    def apply_chat_template(
        self, messages: Sequence[Mapping[str, Any]], *, tokenize: Literal[True], **variables: Any
    ) -> list[int]: ...
    def apply_chat_template(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = False,
        tokenize: bool = False,
        **variables: Any,
    ) -> str | list[int]:
        """Format a conversation with the chat template, and return its text, or with `tokenize` its ids.

        `add_generation_prompt` appends the start of the assistant's turn. `tools` are JSON schemas or Python functions,
        and `chat_template` names one of several templates. Other keywords are passed to the template as variables.
        """
        variables = self.special_tokens_map | variables | {"add_generation_prompt": add_generation_prompt}
        text = chat.render_chat(self._template, self._template_place, messages, variables)
        return self.encode(text, add_special_tokens=False) if tokenize else text

    def _length_limit(self, truncation: bool, max_length: int | None) -> int | None:
        """Return the most tokens that a text may have in this call, or None for no limit."""
        if not isinstance(truncation, bool):
            raise InputError(f"truncation is {truncation!r}. Use True or False.")
        if max_length is not None and (type(max_length) is not int or max_length < 1):
            raise InputError(f"max_length is {max_length!r}. Use a whole number above 0.")
        if max_length is not None or not truncation:
            return max_length
        if self.model_max_length is None:
            raise InputError("This tokenizer's files give no model_max_length to truncate to. Pass max_length.")
        return self.model_max_length

    def _uses_token_types(self) -> bool:
        """Return whether the tokenizer's model takes `token_type_ids` for a pair of texts."""
        # The library numbers the second text 1 for most tokenizers, whether or not their models can take it.
        names = self._settings.get("model_input_names")
        if names and "token_type_ids" not in names:
            return False
        hf_class = class_named(self._settings.get("tokenizer_class"))
        if hf_class:
            return hf_class.segments
        if names:
            return True
        return algorithm_of(self.backend) == "wordpiece" and any(self.backend.encode("", "").type_ids)


def _checked_text(text: Any) -> str:
    if not isinstance(text, str):
        raise InputError(f"The tokenizer takes text, but got {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The text is not valid Unicode at character {error.start}. Check its encoding.") from None
    return text


def _batch_inputs(text: Any, text_pair: Any) -> list[Any]:
    """Return the list of texts, or of pairs of texts, to hand to the backend."""

    def rows(given: Any) -> list[str]:
        many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
        return [_checked_text(row) for row in (given if many else [given])]

    if text_pair is None:
        return rows(text)
    firsts, seconds = rows(text), rows(text_pair)
    if len(firsts) != len(seconds):
        raise InputError(f"text has {len(firsts)} texts and text_pair has {len(seconds)}. Give each text one partner.")
    return list(zip(firsts, seconds, strict=True))


def _as_list(ids: _Ids) -> list[int]:
    try:
        numbers = [int(token) for token in (ids.tolist() if isinstance(ids, torch.Tensor) else ids)]
    except (TypeError, ValueError):
        raise InputError("Expected one row of token ids: use decode for a row, and batch_decode for a batch.") from None
    if wrong := [number for number in numbers if not 0 <= number < 1 << 32]:
        raise InputError(f"{wrong[0]} is not a token id. Leave out ignored labels, such as -100.")
    return numbers
