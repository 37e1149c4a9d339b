"""Finds the text of each assistant turn under any chat template: the prompt that generation renders, and the answer.

The answer is what the finished conversation has after that prompt, through the end-of-turn token. For most templates
the prompt is simply a prefix of the finished text. For the others, the two are lined up at the previous message.
"""

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from sat.data_utils.conversations import Conversation
from sat.errors import InputError, warn
from sat.tokenization import Tokenizer
from sat.tokenization.chat_format import MARKER, THINK_END, THINK_START, ChatFormat
from sat.tokenization.messages import REASONING_FIELDS, Message, Tool
from sat.tokenization.turn_end import end_of_turn_ids

#: Beyond this many turns, rendering the whole conversation for each would take too long.
_MANY_TURNS = 16
#: A tag, a word or any other character. Two texts are never lined up in the middle of one of these.
_PIECE = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]|\w+|.", re.DOTALL)
_EMPTY_REASONING = re.compile(rf"\s*({THINK_START})?\s*{THINK_END}\s*")
#: What closes a block of reasoning, in most templates and in Gemma's.
_REASONING_ENDS = (THINK_END, "<channel|>")
_REASONING = REASONING_FIELDS[0]
_TOOL_MARKER = f"{MARKER}Tool"


class Turn(NamedTuple):
    """The text of one assistant turn. Only `answer` is learnt."""

    prompt: str
    answer: str
    #: What the template puts after the end-of-turn token, such as a newline.
    trailer: str
    #: Whether the answer ends with a token that generation can stop at. If not, it needs the end token.
    is_ended: bool


class TurnFinder:
    """Renders the turns of conversations with a tokenizer's chat template, and refuses what the template would drop."""

    def __init__(self, tokenizer: Tokenizer, image_token: str = "") -> None:
        self._tokenizer, self._format = tokenizer, ChatFormat(tokenizer, image_token)
        added = tokenizer.backend.get_added_tokens_decoder()
        self._eos = added[tokenizer.eos_token_id].content if tokenizer.eos_token_id in added else None
        tokens = {token.content for token in added.values() if token.content.strip()}
        self._control_tokens = tuple(sorted(tokens, key=len, reverse=True))
        #: For each shape of turn that has been checked, whether the template renders its reasoning.
        self._checked: dict[str, bool] = {}

    def prompt(self, conversation: Conversation) -> str:
        """Return the text after which generation would write the next message of a conversation."""
        self._check(conversation, 0, len(conversation.messages), conversation.template_args)
        return self._render(conversation, conversation.messages, conversation.template_args, True)

    def turns(self, conversation: Conversation) -> Iterator[Turn]:
        """Yield the text of each turn that is to be learnt."""
        indexes = [index for index, is_learnt in enumerate(conversation.learnt) if is_learnt]
        steps = self._appended_turns(conversation, indexes) if len(indexes) > _MANY_TURNS else None
        if steps is None:
            for previous, index in itertools.pairwise([-1, *indexes]):
                yield self._turn(conversation, index, previous + 1)
            return
        text = ""
        for step in steps:
            yield step._replace(prompt=text + step.prompt)
            text += step.prompt + step.answer

    def _appended_turns(self, conversation: Conversation, indexes: list[int]) -> list[Turn] | None:
        """Find the turns of a long conversation in linear time, or return None if the template does not just append.

        The `prompt` of each is only the text since the previous answer. That is read from a short conversation, which
        has the first prompt, the previous answer and what follows it. The last turn's real prompt confirms them all.
        """
        first = indexes[0]
        steps = [self._turn(conversation, first, 0)]
        for previous, index in itertools.pairwise(indexes):
            messages = conversation.messages[:first] + conversation.messages[previous : index + 1]
            short = replace(conversation, messages=messages)
            try:
                before, turn = self._turn(short, first, 0), self._turn(short, len(messages) - 1, first + 1)
            except InputError:  # the whole conversation decides whether this is a fault, and where
                return None
            if not turn.prompt.startswith(before.prompt + before.answer):
                return None
            steps.append(turn._replace(prompt=turn.prompt[len(before.prompt + before.answer) :]))
        last = self._turn(conversation, indexes[-1], indexes[-2] + 1)
        return steps if "".join(step.prompt + step.answer for step in steps) == last.prompt + last.answer else None

    def _turn(self, conversation: Conversation, index: int, checked: int) -> Turn:
        """Return the text of message `index`. The first `checked` messages are known to be rendered."""
        block, _ = self._format.split_reasoning(conversation.messages[index])
        has_reasoning = bool(block) and not _EMPTY_REASONING.fullmatch(block)
        arguments = conversation.template_args
        prompt, unmatched, answer = self._line_up(conversation, index, arguments)
        if has_reasoning and _rules_out_reasoning(prompt, unmatched):
            arguments = self._format.reasoning_switches | dict(arguments)
            prompt, unmatched, answer = self._line_up(conversation, index, arguments)
            if _rules_out_reasoning(prompt, unmatched):
                raise InputError(
                    f"message {index} has reasoning, but the chat template's prompt for it switches reasoning off. "
                    "Switch it on in 'chat_template_kwargs', or remove the reasoning."
                )
        renders_reasoning = self._check(conversation, checked, index, arguments)

        is_open = prompt.rstrip().endswith(THINK_START)
        if has_reasoning and not renders_reasoning:
            # The template leaves reasoning out even of the last turn, but the model is to write it.
            answer = block + _without_empty_reasoning(answer).lstrip()
        if has_reasoning and is_open:  # the prompt has opened the block, so the answer must not close or open one first
            reopened = _without_empty_reasoning(answer).lstrip()
            if reopened.startswith(THINK_START):
                answer = reopened.removeprefix(THINK_START)
                answer = answer.removeprefix("\n") if prompt.endswith("\n") else answer
        elif is_open and THINK_END not in answer:
            answer = f"\n{THINK_END}\n\n{answer}"  # or the model would learn to answer inside its reasoning
        elif THINK_END in unmatched and not has_reasoning:
            answer = _without_empty_reasoning(answer)
        return self._end(prompt, answer)

    def _render(
        self, conversation: Conversation, messages: Sequence[Message], arguments: Mapping[str, Any], is_prompt: bool
    ) -> str:
        return self._format.render(messages, conversation.tools, arguments, add_generation_prompt=is_prompt)

    def _line_up(self, conversation: Conversation, index: int, arguments: Mapping[str, Any]) -> tuple[str, str, str]:
        """Return the prompt for message `index`, the end of it that the finished text lacks, and the rest of that."""
        *before, previous, answer = conversation.messages[: index + 1]
        prompt = self._render(conversation, [*before, previous], arguments, True)
        finished = self._render(conversation, [*before, previous, answer], arguments, False)
        if finished.startswith(prompt):
            return prompt, "", finished[len(prompt) :]

        marked = previous | {"content": previous.get("content", "") + MARKER}
        prompt_end = self._render(conversation, [*before, marked], arguments, True).rpartition(MARKER)[2]
        finished_end = self._render(conversation, [*before, marked, answer], arguments, False).rpartition(MARKER)[2]
        pieces = [_PIECE.findall(prompt_end), _PIECE.findall(finished_end)]
        shared = len("".join(os.path.commonprefix(pieces)))  # noqa: RUF071
        return prompt, prompt_end[shared:], finished_end[shared:]

    # The end of a turn

    def _end(self, prompt: str, rest: str) -> Turn:
        """Divide the text after a prompt into the answer, through its end-of-turn token, and the trailer."""
        end_of_answer, trailer = self._closing
        for answer in (rest.removesuffix(trailer).rstrip(), rest.rstrip()):
            if answer.endswith(self._stop_tokens):
                return Turn(prompt, answer, rest[len(answer) :] if end_of_answer else "", True)
        return Turn(prompt, rest.rstrip(), "", False)

    @cached_property
    def _stop_tokens(self) -> tuple[str, ...]:
        """The tokens that may end a turn: those of an answer and of a tool call, and the end token."""
        found = [self._tokenizer.backend.id_to_token(token) for token in end_of_turn_ids(self._tokenizer)]
        return tuple(token for token in (self._closing[0], self._eos, *found) if token)

    @cached_property
    def _closing(self) -> tuple[str, str]:
        """The end-of-turn token of a last answer and the text after it. Both are empty if there is no such token."""
        question, answer = {"role": "user", "content": "Question"}, {"role": "assistant", "content": MARKER}
        at_the_end = self._format.render([question, answer]).rpartition(MARKER)[2]
        with_prompt = self._format.render([question, answer], add_generation_prompt=True).rpartition(MARKER)[2]
        continued = self._format.render([question, answer, question], add_generation_prompt=True).rpartition(MARKER)[2]
        if not self._control_tokens:
            return "", ""
        tokens = list(re.finditer("|".join(map(re.escape, self._control_tokens)), at_the_end))
        if not tokens:
            return "", ""
        # Tokens that close only the whole text, or open the next turn, do not belong to this one.
        closing = [token for token in tokens if continued.startswith(at_the_end[: token.end()])]
        ends = [token for token in closing if token[0] == self._eos]
        always_opens_a_turn = with_prompt == at_the_end
        if not ends:
            ends = closing[-1:] if closing and not always_opens_a_turn else tokens
        return ends[0][0], at_the_end[ends[0].end() :]

    # What a template leaves out

    def _check(self, conversation: Conversation, start: int, index: int, arguments: Mapping[str, Any]) -> bool:
        """Raise if the template drops a message from `start` on, or a part of the answer at `index`.

        Returns whether it renders that answer's reasoning. Each piece is marked with a word of its own, which is then
        looked for in the text. That takes further renders, so it is done once for each shape of turn.
        """
        messages = conversation.messages[: index + 1]
        shapes = [self._shape(message) for message in messages[start:]]
        key = json.dumps([start == 0, index - start, shapes, len(conversation.tools or ()), arguments], default=str)
        if key not in self._checked:
            if len(self._checked) >= 1 << 12:
                self._checked.clear()
            self._check_arguments(conversation.template_args)
            self._checked[key] = self._find_pieces(conversation, start, index, arguments)
        return self._checked[key]

    def _shape(self, message: Message) -> list[Any]:
        block, content = self._format.split_reasoning(message)
        return [message["role"], list(message), bool(block), bool(content), len(message.get("tool_calls", ()))]

    def _find_pieces(self, conversation: Conversation, start: int, index: int, arguments: Mapping[str, Any]) -> bool:
        pieces = _Pieces()
        tools = [_with_marker(tool) for tool in conversation.tools or ()]
        messages = list(conversation.messages[:start])
        for number in range(start, index):
            messages.append(pieces.mark_message(conversation.messages[number], number, is_history=True))
        prompt = self._format.render(messages, tools, arguments, add_generation_prompt=True)
        pieces.require(prompt)
        if tools and _TOOL_MARKER not in prompt:
            # This is no error, since such a template's users describe the tools in the system text, as DeepSeek's do.
            warn(
                "The chat template has no place for 'tools', so the model sees them neither in training nor in "
                "generation. Describe them in the system text, or set chat_template to one that lists them."
            )
        if index == len(conversation.messages):
            return True

        answer = pieces.mark_message(conversation.messages[index], index, is_history=False)
        reasoning_marker = f"{MARKER}Reasoning"
        if _REASONING in answer:
            answer[_REASONING] += reasoning_marker
        elif self._format.split_reasoning(answer)[0]:
            answer["content"] = answer["content"].replace(THINK_END, reasoning_marker + THINK_END, 1)
        finished = self._format.render([*messages, answer], tools, arguments)
        pieces.require(finished)
        is_rendered = reasoning_marker in finished
        has_a_place = THINK_END in self._format.source or (is_rendered and self._format.reasoning_field is not None)
        if _REASONING in answer and not has_a_place:
            warn(
                "The chat template has no place for the reasoning of some answers, so it is learnt at their start, "
                f"between {THINK_START} and {THINK_END}. Remove it from the data to learn the answers alone."
            )
        return is_rendered

    def _check_arguments(self, arguments: Mapping[str, Any]) -> None:
        for name, value in arguments.items():
            if not self._format.source or re.search(rf"\b{re.escape(name)}\b", self._format.source):
                continue
            if isinstance(value, bool):  # a switch, which adds no text of its own
                warn(f"The data sets {name!r}, which has no effect, because the chat template does not read it.")
            elif value:
                raise InputError(_not_rendered(f"the template argument {name!r}"))


class _Pieces:
    """Marks the pieces of a conversation, each with a word of its own, and names one that a rendered text lacks."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._count = 0

    def _marker(self, name: str) -> str:
        self._count += 1
        marker = f"{MARKER}{self._count}x"
        self._names[marker] = name
        return marker

    def mark_message(self, message: Message, number: int, is_history: bool) -> Message:
        marked = dict(message)
        # Some templates take the text before a tool call for reasoning, which they leave out of later prompts.
        may_be_dropped = is_history and "tool_calls" in message
        if (message.get("content") or "tool_calls" not in message) and not may_be_dropped:
            marked["content"] += self._marker(f"the text of message {number}, whose role is {message['role']!r}")
        if "tool_calls" in message:
            marked["tool_calls"] = []
            for call in message["tool_calls"]:
                arguments = {"a": self._marker(f"a tool call of message {number}")}
                marked["tool_calls"].append(call | {"function": call["function"] | {"arguments": arguments}})
        return marked

    def require(self, text: str) -> None:
        """Raise unless the text holds every piece that was marked since the last call."""
        for marker, name in self._names.items():
            if marker not in text:
                raise InputError(_not_rendered(name))
        self._names.clear()


def _with_marker(tool: Tool) -> Tool:
    """Return a tool's schema with a word in it by which to find it in a rendered text."""
    function = tool.get("function")
    if not isinstance(function, dict) or "name" not in function:
        return tool | {"description": _TOOL_MARKER}
    return tool | {"function": function | {"name": f"{function['name']}{_TOOL_MARKER}"}}


def _not_rendered(what: str) -> str:
    return (
        f"the chat template does not render {what}, so the model would never see that. "
        "Remove it from the data, or use a template that renders it."
    )


def _rules_out_reasoning(prompt: str, unmatched: str) -> bool:
    """Return whether a prompt ends with an empty block of reasoning, in think tags or in the template's own markup."""
    end = prompt.rstrip()
    return end.endswith(_REASONING_ENDS) or (bool(unmatched.strip()) and not end.endswith(THINK_START))


def _without_empty_reasoning(answer: str) -> str:
    match = _EMPTY_REASONING.match(answer)
    return answer[match.end() :] if match else answer
