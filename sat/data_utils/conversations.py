"""Reads a record of any form as a conversation: chat messages, a prompt with its completion, Alpaca or ShareGPT.

Supervised tuning, preference pairs, PPO's prompts and evaluation all read their records here, so a field means the same
in every task. A field that shapes the text or the labels is used or refused. Other fields stay in the record, unread.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from sat.config import misspellings
from sat.data_utils.records import Record, check_text
from sat.errors import DataError, InputError, did_you_mean, listing
from sat.tokenization.messages import (
    REASONING_FIELDS,
    Message,
    Tool,
    normalize_messages,
    normalize_tools,
    parse_json,
    refuse_media,
    without_nulls,
)

#: How a conversation becomes text. "chat" needs the chat template, and "text" never uses it: the answer directly
#: follows the prompt. "chat or text" and "chat or alpaca" use the template if the tokenizer has one.
Style = Literal["chat", "text", "chat or text", "chat or alpaca"]

CHAT_FIELDS = ("messages", "conversations", "conversation")
RESPONSE_FIELDS = ("response", "completion", "output")
SIDES = ("chosen", "rejected")
#: The columns by which the header of a table of conversations is found.
CONVERSATION_COLUMNS = (*CHAT_FIELDS, "prompt", "instruction", *RESPONSE_FIELDS)

_QUESTION_FIELDS = ("prompt", "instruction", "input")
#: Fields in which other data sets keep the prompt. A pair that has one of these and no prompt is refused.
_PROMPT_SYNONYMS = ("question", "query", "context")
#: The fields by which tools say whether a message is learnt, each with the value that means that it is.
_MARKS = {
    **dict.fromkeys(("weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable", "learn"), True),
    **dict.fromkeys(("masked", "mask"), False),
}
_PARTIAL_MARKS = ("train_detail", "training_detail")
_SPELLED_MARKS = {"true": 1, "false": 0, "1": 1, "0": 0, "1.0": 1, "0.0": 0}


@dataclass(frozen=True)
class Conversation:
    """What a record says: the messages, with the system's first if there is one, and which of them are learnt."""

    #: In the form that `normalize_messages` gives.
    messages: tuple[Message, ...]
    #: For each message, whether the model is trained to write it. Only the assistant's can be.
    learnt: tuple[bool, ...]
    tools: list[Tool] | None = None
    #: Further variables of the chat template, such as `enable_thinking`.
    template_args: Mapping[str, Any] = field(default_factory=dict)
    style: Style = "chat"
    #: The file and the line, as the start of an error message.
    place: str = ""

    def first(self, count: int) -> "Conversation":
        """Return the conversation as it was after `count` messages."""
        return replace(self, messages=self.messages[:count], learnt=self.learnt[:count])


def is_conversation(fields: Mapping[str, Any]) -> bool:
    """Return whether a record has chat messages, or a prompt or an instruction with its response."""
    present = {name for name, value in fields.items() if value is not None}
    return bool(_chat_fields(fields) or (present & {*_QUESTION_FIELDS} and present & {*RESPONSE_FIELDS}))


def read_conversation(record: Record, key: str | None = None) -> Conversation:
    """Read a record to learn from. `key` names the field that holds the messages, if it is not a usual one."""
    with placed(record.place):
        fields = _Fields(record)
        response_key = None if key else fields.one_of(RESPONSE_FIELDS)
        chat_key = key or fields.chat_key()
        if chat_key is not None:
            messages = fields.messages(chat_key)
            style: Style | None = "chat"
            prompt_length = 0
            if response_key is not None and fields[response_key] != "":
                messages, prompt_length = _with_response(messages, fields.answer(response_key), response_key)
        else:
            asked, style = fields.question()
            if style is None or response_key is None:
                raise InputError(
                    f"the fields are: {listing(fields.present) or 'none'}. Give every line 'messages', or 'prompt' "
                    "with 'response', or 'instruction' with 'output'. Other kinds of data go in a file of their own."
                )
            messages, prompt_length = _join(asked, fields.answer(response_key), fields.has_text_question())
            if style == "chat or alpaca":  # the answers in its history are learnt too, as other tools do by default
                prompt_length = 0
            if fields.holds_messages(response_key):
                style = "chat"
        if key is None:
            messages = fields.with_reasoning(messages)
        assert style is not None
        conversation = fields.conversation(messages, prompt_length, style)
        if not any(message["role"] == "assistant" for message in conversation.messages[1:]):
            raise InputError("no message with the role 'assistant' answers another, so there is nothing to learn.")
        if fields.present.get("label") is False:
            raise InputError("'label' is false, which marks an answer as bad. Remove such lines, or that field.")
        if "weight" in fields.present and not _mark_value("weight", fields["weight"], "the record"):
            return replace(conversation, learnt=(False,) * len(conversation.messages))
        return conversation


def read_pair(record: Record, response_prefix: str = "") -> tuple[Conversation, Conversation]:
    """Read a preference pair as the chosen and the rejected conversation, whose turns after the prompt are learnt.

    `response_prefix` goes before an answer in plain text that follows a prompt and has no leading space.
    """
    for side in SIDES:
        if side not in (*record.fields, *record.nulls):
            raise DataError(
                f"{record.place} has no {side!r}, only: {listing(record.fields) or 'nothing'}. "
                f"Give every line 'chosen' and 'rejected'.{did_you_mean(side, record.fields)}"
            )
    with placed(record.place):
        fields = _Fields(record)
        answers = [fields.answer(side) for side in SIDES]
        asked, style = fields.pair_prompt(answers)
        if style is None:
            if len(answers[0]) == 1:
                _refuse_misnamed_prompt(record)
            style = "text"
        if any(map(fields.holds_messages, SIDES)):
            style = "chat"
        elif not asked:  # each side is a whole text
            asked = [{"role": "user", "content": ""}]
        if "weight" in fields.present and not _mark_value("weight", fields["weight"], "the record"):
            raise InputError("'weight' is 0, but every pair counts the same. Remove the line.")

        joined = [_join(asked, answer, fields.has_text_question()) for answer in answers]
        (chosen, _), (rejected, _) = joined
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        sides = []
        for side, (messages, prompt_length) in zip(SIDES, joined, strict=True):
            if messages[-1]["role"] != "assistant":
                raise InputError(f"in {side!r}, the last message should be the answer, with the role 'assistant'.")
            # Where each side is a whole conversation, the prompt is what they have in common.
            conversation = fields.conversation(messages, prompt_length or shared, style)
            if not any(conversation.learnt):
                raise InputError(f"{side!r} has no answer to score. Give it a prompt, and an answer with no weight: 0.")
            sides.append(_with_prefix(conversation, response_prefix))
        return sides[0], sides[1]


def read_prompt(record: Record) -> Conversation:
    """Read what the model is asked in a record of prompts, chats or pairs: all but the answer that it is to write."""
    with placed(record.place):
        fields = _Fields(record)
        asked, style = fields.question()
        chat_key = fields.chat_key()
        if fields.holds_messages("chosen"):  # the same prompt as the reward model's last answer had
            asked, style = fields.pair_prompt([fields.answer("chosen")])[0], "chat"
            asked, _ = _join(asked, fields.answer("chosen"), fields.has_text_question())
        elif chat_key is not None and not fields.holds_messages("prompt"):
            asked, style = fields.messages(chat_key), "chat"
        elif style is None:
            key = next((key for key in ("text", "prompt") if key in (*record.fields, *record.nulls)), None)
            if key is None:
                raise InputError(
                    f"the fields are: {listing(record.fields) or 'none'}. Give it one of: prompt, messages, text."
                )
            asked, style = [{"role": "user", "content": record.text(key)}], "text"
        elif any(map(fields.holds_messages, RESPONSE_FIELDS)):
            style = "chat"
        if asked and asked[-1]["role"] == "assistant":
            asked = asked[:-1]
        return fields.conversation(asked, len(asked), style)


@contextmanager
def placed(place: str) -> Iterator[None]:
    """Turn an `InputError` about a conversation into a `DataError` that starts with its file and line."""
    try:
        yield
    except InputError as error:
        raise DataError(f"{place}: {error}") from None


def holds_messages(value: object) -> bool:
    """Return whether a field's value is one message or a list of them, possibly as JSON in a table's cell."""
    if isinstance(value, str):
        if not value.lstrip().startswith("[") or not ('"role"' in value or '"from"' in value):
            return False
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return False
    if isinstance(value, Mapping):
        value = [value]
    if not isinstance(value, list) or not value or not isinstance(value[0], Mapping):
        return False
    keys = {key.lower() for key in value[0]}
    return "role" in keys or {"from", "value"} <= keys


def _chat_fields(fields: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the names of a record's fields for messages. A `conversation` that is no list is only an id or a title."""
    names = []
    for name in CHAT_FIELDS:
        value = fields.get(name)
        is_list = isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))
        if is_list or (name == "messages" and value is not None):
            names.append(name)
    return tuple(names)


class _Fields:
    """The fields of a record that are not null, and what each of them adds to a conversation."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self.present = {name: value for name, value in record.fields.items() if value is not None}
        refuse_media(self.present, "the record")

    def __getitem__(self, name: str) -> Any:
        return self.present[name]

    def one_of(self, names: tuple[str, ...]) -> str | None:
        """Return the name of the field that the record has among several that mean the same. They must agree."""
        found = [name for name in names if name in self.present]
        filled = [name for name in found if self[name] not in ("", [], {})]
        for name in filled[1:]:
            if self[name] != self[filled[0]]:
                raise InputError(f"{filled[0]!r} and {name!r} differ, and only one can be used. Remove the other.")
        return next(iter(filled or found), None)

    def chat_key(self) -> str | None:
        """Return the name of the field with the messages. In a table of several forms, its cell may be empty."""
        key = self.one_of(_chat_fields(self.present))
        if key is not None and not self[key] and any(name in self.present for name in _QUESTION_FIELDS):
            return None
        return key

    def holds_messages(self, name: str) -> bool:
        value = self.present.get(name)
        return isinstance(value, list) or holds_messages(value)

    def has_text_question(self) -> bool:
        return any(name in self.present and not self.holds_messages(name) for name in ("prompt", "instruction"))

    def question(self) -> tuple[list[Message], Style | None]:
        """Return the messages of the record's prompt or instruction, and their style, which is None without one."""
        names = [name for name in _QUESTION_FIELDS if name in self.present]
        if not names:
            return [], None
        key = next((name for name in names if self[name]), names[0])
        if self.holds_messages(key):
            return [*self._history(), *self.messages(key)], "chat"
        text = self._record.text(key)
        style: Style = "text"
        if key != "prompt":
            inputs = [name for name in ("input", "context") if name != key and name in self.present]
            text, style = "\n\n".join(filter(None, [text, *map(self._record.text, inputs)])), "chat or alpaca"
        elif self.present.get("input") and self._record.text("input") not in text:
            raise InputError("'input' goes with 'instruction', not 'prompt'. Rename 'prompt', or remove 'input'.")
        history = self._history()
        if (history and style == "text") or any("tool_calls" in message for message in history):
            style = "chat"
        return [*history, {"role": "user", "content": text}], style

    def pair_prompt(self, answers: list[list[Message]]) -> tuple[list[Message], Style | None]:
        """Like `question`, for a preference pair, whose prompt may also be in the field for messages."""
        asked, style = self.question()
        if style is not None or (key := self.chat_key()) is None:
            return asked, style
        asked = self.messages(key)
        is_copy_of_a_side = asked in answers or (len(answers[0]) > 1 and asked[:-1] == answers[0][:-1])
        return [] if is_copy_of_a_side else asked, "chat"

    def messages(self, key: str) -> list[Message]:
        """Return the list of messages in a field."""
        return normalize_messages(_decoded(self._record.value(key), key), key)

    def answer(self, key: str) -> list[Message]:
        """Return the messages of a field that holds an answer: text, one message, or a list of them."""
        if not self.holds_messages(key):
            return [{"role": "assistant", "content": self._record.text(key)}]
        value = _decoded(self[key], key)
        messages = normalize_messages([value] if isinstance(value, Mapping) else value, key)
        if not messages:
            raise InputError(f"{key!r} is empty. Its last message should be the answer, with the role 'assistant'.")
        return messages

    def with_reasoning(self, messages: list[Message]) -> list[Message]:
        """Give the last answer the reasoning that the record has in a field of its own."""
        key = self.one_of(REASONING_FIELDS)
        # Some data sets have such a field only to say whether their answers reason.
        if key is None or not isinstance(self[key], str) or self[key].strip().lower() in ("", "on", "off"):
            return messages
        if not messages or messages[-1]["role"] != "assistant":
            raise InputError(f"there is {key!r}, but the last message is no answer. Put it in its message.")
        last = messages[-1]
        return [*messages[:-1], *normalize_messages([last | {"thinking": self[key]}], key)]

    def conversation(self, messages: list[Message], prompt_length: int, style: Style) -> Conversation:
        """Complete the messages with the record's system text, tools and template arguments, and read their marks."""
        marked = [_split_mark(message, index) for index, message in enumerate(messages)]
        messages = [message for message, _ in marked]
        learnt = [is_learnt and index >= prompt_length for index, (_, is_learnt) in enumerate(marked)]
        system_key = self.one_of(("system", "system_prompt"))
        tools, template_args = self._tools_and_arguments()
        if style == "text" and (system_key or any(REASONING_FIELDS[0] in message for message in messages)):
            style = "chat or text"
        if tools or template_args:
            style = "chat"

        system = self._record.text(system_key) if system_key else ""
        if system and style == "chat or text" and not messages[0]["content"]:  # the system text is the whole prompt
            messages, learnt = messages[1:], learnt[1:]
        if system and not (messages and messages[0]["role"] == "system" and messages[0]["content"] == system):
            messages, learnt = [{"role": "system", "content": system}, *messages], [False, *learnt]
        if learnt:
            learnt[0] = False  # generation has no prompt for a first message
        check_text(json.dumps([messages, tools], ensure_ascii=False, default=str), "messages", self._record.place)
        return Conversation(tuple(messages), tuple(learnt), tools, template_args, style, self._record.place)

    def _history(self) -> list[Message]:
        """Return the earlier turns of an Alpaca record, which are pairs of a question and its answer."""
        history = _decoded(self.present.get("history") or [], "history")
        if holds_messages(history):
            return normalize_messages(history, "history")
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise InputError("""'history' should be a list of pairs, such as [["A question", "Its answer"]].""")
        roles = ("user", "assistant")
        turns = [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
        return normalize_messages(turns, "history")

    def _tools_and_arguments(self) -> tuple[list[Tool] | None, dict[str, Any]]:
        key = self.one_of(("chat_template_kwargs", "template_args"))
        given = _decoded(self[key] or {}, key) if key else {}
        if not isinstance(given, Mapping):
            raise InputError(f"""{key!r} should be an object, such as {{"enable_thinking": false}}.""")
        arguments = without_nulls(given)
        if isinstance(self.present.get("enable_thinking"), bool):
            arguments.setdefault("enable_thinking", self["enable_thinking"])
        documents = self.present.get("documents")
        if isinstance(documents, list) and documents and isinstance(documents[0], Mapping):  # for retrieval templates
            arguments.setdefault("documents", without_nulls(documents))
        for name in ("messages", "add_generation_prompt", "tokenize"):
            if name in arguments:
                raise InputError(f"{key!r} sets {name!r}, which is sat's to set. Remove it.")

        tools_key = self.one_of(("tools", "functions"))
        tools, also = self.present.get(tools_key or ""), arguments.pop("tools", None)
        if tools and also:
            raise InputError(f"there are tools both in {tools_key!r} and in {key!r}. Keep one list.")
        # Nulls in a schema that is not JSON text were added by Arrow, to give all of a column's tools the same fields.
        return normalize_tools(without_nulls(tools or also), tools_key or "tools"), arguments


def _decoded(value: object, key: str) -> Any:
    """Return a field that should be a list or an object, which a table's cell holds as JSON."""
    return parse_json(value, repr(key)) if isinstance(value, str) else value


def _join(asked: list[Message], answered: list[Message], is_text_prompt: bool) -> tuple[list[Message], int]:
    """Join a prompt and an answer. Return the messages, and how many are the prompt, or 0 if the record does not say.

    Published sets often repeat the prompt, or its last messages, at the start of the answer. Those appear only once.
    """
    system = []
    if asked and asked[0]["role"] == "system" and answered[0]["role"] != "system":
        system = asked[:1]
    is_whole_conversation = answered[0]["role"] in ("system", "user")
    if is_whole_conversation and is_text_prompt and len(asked) == 1:  # the prompt is only a copy of a question
        return answered, 0
    if is_whole_conversation and all(message in answered for message in asked[len(system) :]):
        whole = [*system, *answered]
        return whole, len(asked) if whole[: len(asked)] == asked and len(asked) < len(whole) else 0

    repeated = min(len(asked), len(answered) - 1)
    while asked[len(asked) - repeated :] != answered[:repeated]:
        repeated -= 1
    return [*asked, *answered[repeated:]], len(asked)


def _with_response(messages: list[Message], answer: list[Message], key: str) -> tuple[list[Message], int]:
    """Join the messages of a record with its response, which either answers them or is a copy of one of them."""
    if not messages or messages[-1]["role"] != "assistant":
        return _join(messages, answer, False)
    if not any(answer[-1].get("content", "").strip() in message.get("content", "") for message in messages):
        raise InputError(
            f"the messages end with an answer, and {key!r} holds another. Remove one, or name the messages as the key."
        )
    return messages, 0


def _with_prefix(conversation: Conversation, response_prefix: str) -> Conversation:
    if conversation.style != "text" or not response_prefix:
        return conversation
    question, answer = conversation.messages
    if not question["content"] or answer["content"][:1].isspace():
        return conversation
    return replace(conversation, messages=(question, answer | {"content": response_prefix + answer["content"]}))


def _refuse_misnamed_prompt(record: Record) -> None:
    for key, value in record.fields.items():
        if value and (key in _PROMPT_SYNONYMS or misspellings([key], ["prompt"])):
            raise DataError(
                f"{record.place} has {key!r} but no 'prompt', so the answers would be read alone. Rename it."
            )


def _split_mark(message: Message, index: int) -> tuple[Message, bool]:
    """Return a message without its marks for training, and whether it is learnt."""
    what, is_answer = f"message {index}", message["role"] == "assistant"
    for name in _PARTIAL_MARKS:
        if message.get(name):
            raise InputError(f"{what} has {name!r}, but a message is learnt whole or not at all. Use 'weight' 0 or 1.")
    marks = {name: _mark_value(name, message[name], what) == _MARKS[name] for name in message if name in _MARKS}
    if len(set(marks.values())) > 1:
        raise InputError(f"{what} has marks that disagree: {listing(marks)}. Keep one.")
    if any(marks.values()) and not is_answer:
        raise InputError(
            f"{what} is marked to be learnt, by {listing(marks)}, but its role is {message['role']!r}. Only the "
            "assistant's messages can be. Remove the mark."
        )
    return {name: value for name, value in message.items() if name not in _MARKS}, is_answer and all(marks.values())


def _mark_value(name: str, value: object, what: str) -> bool:
    if isinstance(value, str):
        value = _SPELLED_MARKS.get(value.strip().lower() or "1", value)
    if value not in (0, 1):
        raise InputError(f"{name!r} of {what} is {value!r:.40}. Use 1 or 0: an answer is learnt in full or not at all.")
    return bool(value)
