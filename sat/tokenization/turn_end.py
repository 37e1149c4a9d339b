"""Finds the tokens with which a chat template ends the assistant's turn, by rendering a few tiny chats."""

import weakref
from contextlib import suppress
from typing import Any

from sat.errors import SatError
from sat.tokenization.tokenizer import Tokenizer

_ANSWER, _FOLLOW_UP, _ARGUMENT = "Zq answer qZ", "Zq follow-up qZ", "Zq argument qZ"
_QUESTION = {"role": "user", "content": "Hello"}
_REPLY = {"role": "assistant", "content": _ANSWER}
_SCHEMA = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}, "required": ["word"]}
_TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Looks up.", "parameters": _SCHEMA}}]
_FUNCTION = {"name": "look_up", "arguments": {"word": _ARGUMENT}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "name": "look_up", "tool_call_id": "call00001", "content": _FOLLOW_UP}
#: For each tokenizer, the template that it had when it was last asked, and the answer.
_FOUND: "weakref.WeakKeyDictionary[Tokenizer, tuple[Any, tuple[int, ...]]]" = weakref.WeakKeyDictionary()


def end_of_turn_ids(tokenizer: Any) -> tuple[int, ...]:
    """Return the token that ends an answer under the tokenizer's chat template, and then any that ends a tool call.

    The result is empty if there is no template, or if it ends a turn with ordinary text.
    """
    if not isinstance(tokenizer, Tokenizer) or not tokenizer.chat_template:
        return ()
    state = (repr(tokenizer.chat_template), len(tokenizer), tokenizer.eos_token)
    if tokenizer not in _FOUND or _FOUND[tokenizer][0] != state:
        _FOUND[tokenizer] = state, _find(tokenizer)
    return _FOUND[tokenizer][1]


def sample_chats(tokenizer: Tokenizer) -> str:
    """Return the text of a few chats that have every role. It shows the markers that a template builds from parts."""
    system = {"role": "system", "content": "Be brief."}
    plain = _render(tokenizer, [_QUESTION, _REPLY, _QUESTION], add_generation_prompt=True)
    with_tools = _render(tokenizer, [_QUESTION, _CALL, _RESULT, _REPLY], tools=_TOOLS)
    return plain + _render(tokenizer, [system, _QUESTION, _REPLY]) + with_tools


def _find(tokenizer: Tokenizer) -> tuple[int, ...]:
    ending = _markers(tokenizer, _render(tokenizer, [_QUESTION, _REPLY]).partition(_ANSWER)[2])
    if not ending:  # as in GLM, the turn lasts until the next one begins
        chat = _render(tokenizer, [_QUESTION, _REPLY, {"role": "user", "content": _FOLLOW_UP}])
        ending = _markers(tokenizer, chat.partition(_ANSWER)[2].partition(_FOLLOW_UP)[0])
    if len(ending) > 1:  # the first may only close a part of the turn, and then it closes the reasoning too
        thoughts = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _ARGUMENT)
        chat = _render(tokenizer, [_QUESTION, _REPLY | thoughts])
        inside = _markers(tokenizer, chat.partition(_ARGUMENT)[2].partition(_ANSWER)[0])
        ending = [token for token in ending if token not in inside] or ending
    if not ending:
        return ()
    return tuple(dict.fromkeys([ending[0], *_end_of_call(tokenizer, ending[0])]))


def _end_of_call(tokenizer: Tokenizer, end_of_answer: int) -> list[int]:
    """Return the token that ends a turn with a tool call, or `[]` if that is the same as for an answer."""
    call = _render(tokenizer, [_QUESTION, _CALL], tools=_TOOLS).rpartition(_ARGUMENT)
    if not call[1]:  # the template has no tool calls
        return []
    ending = _markers(tokenizer, call[2])
    if end_of_answer in ending:
        return []
    if _markers(tokenizer, _render(tokenizer, [_QUESTION, _REPLY]).partition(_ANSWER)[2]):
        return ending[-1:]
    answered = _render(tokenizer, [_QUESTION, _CALL, _RESULT], tools=_TOOLS).rpartition(_ARGUMENT)[2]
    result = answered.removeprefix(call[2].rstrip())
    return _markers(tokenizer, result.partition(_FOLLOW_UP)[0])[:1]


def _markers(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the ids of the added tokens in `text`, apart from those that are only white space."""
    added = tokenizer.backend.get_added_tokens_decoder()
    markers = {number for number, token in added.items() if token.content.strip() and token.content in text}
    return [token for token in tokenizer.encode(text, add_special_tokens=False) if token in markers]


def _render(tokenizer: Tokenizer, messages: list[dict[str, Any]], **variables: Any) -> str:
    """Return a chat's text, or "" if the template refuses it. One for images may need each content as a list."""
    in_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    for chat in (messages, in_parts):
        with suppress(SatError):
            text = tokenizer.apply_chat_template(chat, **variables)
            if _QUESTION["content"] in text:
                return text
    return ""
