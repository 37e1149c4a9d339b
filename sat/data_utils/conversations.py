"""Reads prompts, responses and chat messages out of records, and tokenises them with a loss mask.

Supervised tuning, preference pairs and PPO's prompts all go through this module.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from sat.data_utils.records import Record, check_text
from sat.data_utils.tokenizing import TextEncoder
from sat.errors import DataError, SatError
from sat.tokenization import Tokenizer

#: A chat message, such as {"role": "user", "content": "Hi"}.
Message = dict[str, Any]
#: Token ids, and for each whether the model is trained to predict it.
MaskedIds = tuple[list[int], list[bool]]

RESPONSE_FIELDS = ("response", "completion")
_ROLE = re.compile("[a-z0-9_-]+")


def is_conversation(fields: Mapping[str, Any]) -> bool:
    """Return whether a record has chat messages, or a prompt with its response."""
    return "messages" in fields or ("prompt" in fields and any(name in fields for name in RESPONSE_FIELDS))


def parse_messages(value: object, key: str, place: str) -> list[Message]:
    """Validate the list of messages in the field `key`, and return it with each role trimmed and in lower case."""
    if not isinstance(value, list) or not all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in value):
        raise DataError(f'{place}: {key!r} should hold messages, each like {{"role": "user", "content": "..."}}.')
    messages = []
    for message in value:
        role = message["role"].strip().lower()
        if not _ROLE.fullmatch(role):
            raise DataError(f"{place}: {key!r} has the role {role!r}. Use one such as system, user or assistant.")
        messages.append({**message, "role": role})
    return messages


def read_prompt(record: Record, key: str) -> Any:
    """Return the prompt in a record's field `key`: text, a list of messages, or None if there is no such field.

    If the record has a `system` field, even an empty one, the prompt is always returned as messages.
    """
    prompt, system = record.fields.get(key), record.fields.get("system")
    if system is None:
        return parse_messages(prompt, key, record.place) if isinstance(prompt, list) else prompt
    system_messages = [{"role": "system", "content": system}] if record.text("system") else []
    messages = _prompt_as_messages(prompt, record.place)
    if messages[:1] == system_messages:
        return messages
    return [*system_messages, *messages]


def join_prompt_and_answer(prompt: object, answer: object, place: str) -> list[Message]:
    """Combine a prompt and an answer, each text or messages, into one conversation that ends with the answer.

    Published preference sets often repeat the prompt, or its last messages, at the start of each answer. Those
    messages appear only once in the result.
    """
    if isinstance(answer, list):
        answered = parse_messages(answer, "chosen or rejected", place)
    else:
        answered = [{"role": "assistant", "content": answer}]
    if not answered or answered[-1]["role"] != "assistant":
        raise DataError(f"{place}: the last message should be the answer, with the role 'assistant'.")
    asked = _prompt_as_messages(prompt, place)

    system = []
    if asked and asked[0]["role"] == "system" and answered[0]["role"] != "system":
        system = asked[:1]
    is_whole_conversation = answered[0]["role"] in ("system", "user")
    # Beside a whole conversation, a prompt in plain text is only a copy of its question.
    if is_whole_conversation and (isinstance(prompt, str) or all(m in answered for m in asked[len(system) :])):
        return [*system, *answered]

    repeated = min(len(asked), len(answered) - 1)
    while asked[len(asked) - repeated :] != answered[:repeated]:
        repeated -= 1
    return [*asked, *answered[repeated:]]


def _prompt_as_messages(prompt: object, place: str) -> list[Message]:
    if isinstance(prompt, list):
        return parse_messages(prompt, "prompt", place)
    if not prompt:
        return []
    return [{"role": "user", "content": check_text(prompt, "prompt", place)}]


class ConversationEncoder:
    """Tokenises a prompt with its response, or a chat, and marks the tokens that the model is trained on.

    Those are the response or the assistant's messages, and the `eos_id` that is appended if they lack an end token.
    """

    def __init__(self, tokenizer: Tokenizer, eos_id: int | None) -> None:
        self._tokenizer, self._encoder, self._eos_id = tokenizer, TextEncoder(tokenizer), eos_id
        added = tokenizer.backend.get_added_tokens_decoder()
        self._special_ids = {number for number, token in added.items() if token.special}

    def encode(self, record: Record) -> MaskedIds:
        """Return the ids and the loss mask of a record that has `messages`, or `prompt` and a response."""
        if "messages" in record.fields:
            ids, mask = self._encode_chat(record)
            last = next((token for token, trained in zip(ids[::-1], mask[::-1], strict=True) if trained), None)
            has_end = last == self._eos_id or last in self._special_ids  # a template may have its own end of turn
        else:
            key = next((name for name in RESPONSE_FIELDS if name in record.fields), RESPONSE_FIELDS[0])
            # They are tokenised separately, so that the prompt has the same ids as it will have in generation.
            prompt = self._encoder.prefix_ids + self._encoder.encode(record.text("prompt"))
            response = self._encoder.encode(record.text(key))
            ids, mask = prompt + response, [False] * len(prompt) + [True] * len(response)
            has_end = response[-1:] == [self._eos_id]
        if self._eos_id is None or has_end:
            return ids, mask
        return [*ids, self._eos_id], [*mask, True]

    def _encode_chat(self, record: Record) -> MaskedIds:
        """Render a chat with the template, and find each assistant message by rendering the chat up to it."""
        place = record.place
        messages = parse_messages(record.fields["messages"], "messages", place)
        variables = {"tools": record.fields["tools"]} if record.fields.get("tools") else {}

        def render(start: list[Message], add_generation_prompt: bool = False) -> str:
            try:
                return self._tokenizer.apply_chat_template(
                    start, add_generation_prompt=add_generation_prompt, **variables
                )
            except SatError as error:
                raise DataError(f"{place}: {error}") from error

        check_text(render(messages), "messages", place)
        answers = [index for index in range(1, len(messages)) if messages[index]["role"] == "assistant"]
        if not answers:
            raise DataError(
                f"{place}: no message with the role 'assistant' answers another, so there is nothing to learn."
            )
        text = render(messages[: answers[-1] + 1])  # whatever follows the last answer is dropped
        spans = []  # the character range of each answer
        for index in answers:
            before = render(messages[:index], add_generation_prompt=True)
            through = os.path.commonprefix([text, render(messages[: index + 1])]).rstrip()  # noqa: RUF071
            content = messages[index].get("content")
            answer = content.strip() if isinstance(content, str) else ""
            if not text.startswith(before) or answer not in through[len(before) :]:
                raise DataError(
                    f"{place}: the chat template rewrites earlier turns as the conversation grows, so message {index} "
                    "cannot be found in its text. Write each answer as a line with 'prompt' and 'response'."
                )
            spans.append((len(before), len(through)))
        encoding = self._tokenizer.backend.encode(text, add_special_tokens=False)
        return encoding.ids, [any(start < end <= stop for start, stop in spans) for _, end in encoding.offsets]
