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
from sat.data_utils.record_images import refuse_unread_images, with_images
from sat.data_utils.records import Record, check_text
from sat.data_utils.training_marks import mark_value, split_mark
from sat.errors import DataError, InputError, did_you_mean, listing
from sat.tokenization.messages import (
    REASONING_FIELDS,
    Message,
    Tool,
    holds_messages,
    images_in,
    images_of,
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
CONVERSATION_COLUMNS = (*CHAT_FIELDS, "prompt", "instruction", "question", *RESPONSE_FIELDS)

_QUESTION_FIELDS = ("prompt", "instruction", "question", "input")
#: Fields in which other data sets keep the prompt. A pair that has one of these and no prompt is refused.
_PROMPT_SYNONYMS = ("question", "query", "context")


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
    has_response = any(fields.get(name) is not None for name in RESPONSE_FIELDS)
    return bool(_chat_fields(fields) or (has_response and _question_fields(fields)))


def read_conversation(record: Record, key: str | None = None, *, images: bool = False) -> Conversation:
    """Read a record to learn from. `key` names the field that holds the messages, if it is not a usual one.

    With `images`, the record may have some, in its messages or in a field of their own. They are not opened.
    """
    with placed(record.place):
        fields = _Fields(record, images)
        response_key = None if key else fields.one_of(RESPONSE_FIELDS)
        chat_key = key or fields.chat_key()
        if chat_key is not None:
            messages = fields.messages(chat_key)
            style: Style | None = "chat"
            prompt_length = 0
            if key is not None and messages and messages[0]["role"] == "assistant":  # the key names only the answer
                messages, prompt_length = _join(fields.question()[0], messages, False)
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
        messages = with_images(messages, images_in(fields.present))
        if images:
            refuse_unread_images(fields.present, messages)
        if images_of(messages):
            style = "chat"
        assert style is not None
        conversation = fields.conversation(messages, prompt_length, style)
        if not any(message["role"] == "assistant" for message in conversation.messages[1:]):
            raise InputError("no message with the role 'assistant' answers another, so there is nothing to learn.")
        if _as_switch(fields.present.get("label")) is False:
            raise InputError("'label' is false, which marks an answer as bad. Remove such lines, or that field.")
        if "weight" in fields.present and not mark_value("weight", fields["weight"], "the record"):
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
        if "weight" in fields.present and not mark_value("weight", fields["weight"], "the record"):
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


def _chat_fields(fields: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the names of a record's fields for messages. A `conversation` that is no list is only an id or a title."""
    names = []
    for name in CHAT_FIELDS:
        value = fields.get(name)
        is_list = isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))
        if is_list or (name == "messages" and value is not None):
            names.append(name)
    return tuple(names)


def _question_fields(fields: Mapping[str, Any]) -> list[str]:
    """Return the names of a record's fields that ask something. Beside `text`, a `question` only describes that."""
    names = [name for name in _QUESTION_FIELDS if fields.get(name) is not None]
    if "question" in names and (fields.get("text") is not None or not isinstance(fields["question"], str)):
        names.remove("question")
    return names


class _Fields:
    """The fields of a record that are not null, and what each of them adds to a conversation."""

    def __init__(self, record: Record, takes_images: bool = False) -> None:
        self._record, self._takes_images = record, takes_images
        self.present = {name: value for name, value in record.fields.items() if value is not None}
        refuse_media(self.present, "the record", images=takes_images)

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
        if key is not None and not self[key] and _question_fields(self.present):
            return None
        return key

    def holds_messages(self, name: str) -> bool:
        value = self.present.get(name)
        return isinstance(value, list) or holds_messages(value)

    def has_text_question(self) -> bool:
        """Return whether the record asks its question as text, and not as messages."""
        names = [name for name in _question_fields(self.present) if self[name]] or _question_fields(self.present)
        return bool(names) and not self.holds_messages(names[0])

    def question(self) -> tuple[list[Message], Style | None]:
        """Return the messages of the record's prompt or instruction, and their style, which is None without one."""
        names = _question_fields(self.present)
        if not names:
            return [], None
        key = next((name for name in names if self[name]), names[0])
        if self.holds_messages(key):
            return [*self._history(), *self.messages(key)], "chat"
        text = self._record.text(key)
        style: Style = "text"
        if key == "prompt":
            self._refuse_parts_beside_prompt(text)
        else:
            if "question" in names and self["question"] not in text:
                text = f"{text}\n\n{self['question']}"
            inputs = [name for name in ("input", "context") if name != key and name in self.present]
            text, style = "\n\n".join(filter(None, [text, *map(self._record.text, inputs)])), "chat or alpaca"
        history = self._history()
        if (history and style == "text") or any("tool_calls" in message for message in history):
            style = "chat"
        elif style == "text" and "history" in self.present:  # the first exchange of a chat is rendered like the others
            style = "chat or text"
        return [*history, {"role": "user", "content": text}], style

    def _refuse_parts_beside_prompt(self, prompt: str) -> None:
        """Raise if one of Alpaca's fields has text that the prompt lacks, since a prompt is used as it is."""
        for name in ("instruction", "input", "context"):
            value = self.present.get(name)
            if isinstance(value, str) and value.strip() not in prompt:
                raise InputError(f"{name!r} has text that 'prompt' lacks. Put it in 'prompt', or remove {name!r}.")

    def pair_prompt(self, answers: list[list[Message]]) -> tuple[list[Message], Style | None]:
        """Return the prompt of a preference pair, and its style. It may be a question, or in the field for messages.

        That field often has the chosen answer at its end, for supervised tuning, and then this is left off.
        """
        asked, style = self.question()
        key = self.chat_key()
        if key is None:
            return asked, style
        is_whole = answers[0][0]["role"] != "assistant"
        if style is not None and (is_whole or not self.has_text_question() or not holds_messages(self[key])):
            return asked, style
        turns = self.messages(key)
        if turns in answers or (is_whole and turns[:-1] == answers[0][:-1]):
            return asked, style or "chat"
        for answer in answers:
            if turns[-len(answer) :] == answer:
                turns = turns[: -len(answer)]
                break
        if style is None:
            return turns, "chat"
        if turns and turns[-1]["role"] != "user":  # they are the history before the question
            return [*turns, *asked], "chat"
        return (turns, "chat") if len(turns) > 1 else (asked, style)

    def messages(self, key: str) -> list[Message]:
        """Return the list of messages in a field."""
        return normalize_messages(_decoded(self._record.value(key), key), key, images=self._takes_images)

    def answer(self, key: str) -> list[Message]:
        """Return the messages of a field that holds an answer: text, one message, or a list of them."""
        if not self.holds_messages(key):
            return [{"role": "assistant", "content": self._record.text(key)}]
        value = _decoded(self[key], key)
        messages = normalize_messages([value] if isinstance(value, Mapping) else value, key, images=self._takes_images)
        if not messages:
            raise InputError(f"{key!r} is empty. Its last message should be the answer, with the role 'assistant'.")
        return messages

    def with_reasoning(self, messages: list[Message]) -> list[Message]:
        """Give the last answer the reasoning that the record has in a field of its own."""
        key = self.one_of(REASONING_FIELDS)
        # Some data sets have such a field only to say whether their answers reason.
        if key is None or not isinstance(_as_switch(self[key]), str) or self[key].strip().lower() in ("", "on", "off"):
            return messages
        if not messages or messages[-1]["role"] != "assistant":
            raise InputError(f"there is {key!r}, but the last message is no answer. Put it in its message.")
        last = messages[-1]
        return [*messages[:-1], *normalize_messages([last | {"thinking": self[key]}], key)]

    def conversation(self, messages: list[Message], prompt_length: int, style: Style) -> Conversation:
        """Complete the messages with the record's system text, tools and template arguments, and read their marks."""
        marked = [split_mark(message, index) for index, message in enumerate(messages)]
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
            return normalize_messages(history, "history", images=self._takes_images)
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
        enable_thinking = _as_switch(self.present.get("enable_thinking"))
        if isinstance(enable_thinking, bool):
            arguments.setdefault("enable_thinking", enable_thinking)
        documents = self.present.get("documents")
        if isinstance(documents, str) and documents.startswith("[{"):
            documents = _decoded(documents, "documents")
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


def _as_switch(value: object) -> object:
    """Return "true" or "false" as a bool, since a table's cell holds only text. Other values are returned unchanged."""
    return {"true": True, "false": False}.get(value.strip().lower(), value) if isinstance(value, str) else value


def _join(asked: list[Message], answered: list[Message], is_text_prompt: bool) -> tuple[list[Message], int]:
    """Join a prompt and an answer. Return the messages, and how many are the prompt, or 0 if the record does not say.

    Published sets often repeat the prompt, or its last messages, at the start of the answer. Those appear only once.
    """
    system = []
    if asked and asked[0]["role"] == "system" and answered[0]["role"] != "system":
        system = asked[:1]
    is_whole_conversation = answered[0]["role"] in ("system", "user")
    if is_whole_conversation and is_text_prompt and len(asked) == 1:
        _check_is_copy(asked[0]["content"], answered)
        return answered, 0
    if is_whole_conversation and all(message in answered for message in asked[len(system) :]):
        whole = [*system, *answered]
        return whole, len(asked) if whole[: len(asked)] == asked and len(asked) < len(whole) else 0

    repeated = min(len(asked), len(answered) - 1)
    while asked[len(asked) - repeated :] != answered[:repeated]:
        repeated -= 1
    return [*asked, *answered[repeated:]], len(asked)


def _check_is_copy(prompt: str, messages: list[Message]) -> None:
    """Raise unless a text prompt only repeats a part of the whole conversation beside it, perhaps with other markup."""
    prompt = " ".join(prompt.split())
    texts = [" ".join(message.get("content", "").split()) for message in messages]
    if not any(prompt in text or (text and text in prompt) for text in texts):
        raise InputError("the answer is a whole conversation, which lacks the prompt. Put it there, or remove it.")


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
