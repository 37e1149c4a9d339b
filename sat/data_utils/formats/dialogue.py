"""Prompts with responses, and conversations, as ids that are marked where the model should learn them."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sat.data_utils.formats.encoding import Encoder
from sat.data_utils.formats.fields import check_text, field, text_field
from sat.data_utils.formats.turns import turns_of
from sat.data_utils.storage.reading import json_lines
from sat.data_utils.storage.store import Piece
from sat.errors import DataError, SatError

if TYPE_CHECKING:
    from sat.tokenization import Tokenizer


_RESPONSES = ("response", "completion")


def is_dialogue(record: Mapping[str, Any]) -> bool:
    return "messages" in record or ("prompt" in record and any(name in record for name in _RESPONSES))


def dialogues(path: Path, tokenizer: "Tokenizer", end: int | None) -> Iterator[Piece]:
    encoder = DialogueEncoder(tokenizer, end)
    for number, record in json_lines(path):
        ids, marks = encoder(record, f"{path}, line {number}")
        yield Piece(ids, number, marks)


class DialogueEncoder:
    def __init__(self, tokenizer: "Tokenizer", end: int | None) -> None:
        self._tokenizer, self._encoder, self._end = tokenizer, Encoder(tokenizer), end
        self._special = {
            number for number, token in tokenizer.backend.get_added_tokens_decoder().items() if token.special
        }

    def __call__(self, record: Mapping[str, Any], place: str) -> tuple[list[int], list[bool]]:
        encoder, end = self._encoder, self._end
        if "messages" in record:
            ids, marks = _conversation(record, self._tokenizer, place)
            last = next((token for token, mark in zip(ids[::-1], marks[::-1], strict=True) if mark), None)
            is_closed = last == end or last in self._special  # a template may end a turn with a token of its own
        else:
            name = next((name for name in _RESPONSES if name in record), _RESPONSES[0])
            # Apart, so that the prompt has the ids that it will have when the model is asked.
            prompt = encoder.opening + encoder.plain(text_field(record, "prompt", place))
            response = encoder.plain(text_field(record, name, place))
            ids, marks = prompt + response, [False] * len(prompt) + [True] * len(response)
            is_closed = response[-1:] == [end]
        return (ids, marks) if end is None or is_closed else ([*ids, end], [*marks, True])


def _conversation(record: Mapping[str, Any], tokenizer: "Tokenizer", place: str) -> tuple[list[int], list[bool]]:
    messages = field(record, "messages", place)
    messages = turns_of(messages, "messages", place) if isinstance(messages, list) else messages
    variables = {"tools": record["tools"]} if record.get("tools") else {}

    def render(turns: Any, prompting: bool = False) -> str:
        try:
            return tokenizer.apply_chat_template(turns, add_generation_prompt=prompting, **variables)
        except SatError as error:
            raise DataError(f"{place}: {error}") from error

    whole = check_text(render(messages), "messages", place)
    turns = [turn for turn, message in enumerate(messages) if turn and message.get("role") == "assistant"]
    if not turns:
        raise DataError(f"{place}: no message with the role 'assistant' answers another, so there is nothing to learn.")
    messages, spans = messages[: turns[-1] + 1], []
    whole = render(messages)
    for turn in turns:
        before = render(messages[:turn], prompting=True)
        through = os.path.commonprefix([whole, render(messages[: turn + 1])]).rstrip()  # noqa: RUF071
        content = messages[turn].get("content")
        answer = content.strip() if isinstance(content, str) else ""
        if not whole.startswith(before) or answer not in through[len(before) :]:
            raise DataError(
                f"{place}: the chat template rewrites earlier turns as the conversation grows, so message {turn} "
                "cannot be found in its text. Write each answer as a line with 'prompt' and 'response'."
            )
        spans.append((len(before), len(through)))
    encoding = tokenizer.backend.encode(whole, add_special_tokens=False)
    return encoding.ids, [any(start < end <= stop for start, stop in spans) for _, end in encoding.offsets]
