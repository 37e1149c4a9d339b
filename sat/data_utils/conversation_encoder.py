"""Tokenises conversations for training, by one rule.

Each assistant turn is learnt after exactly the token ids that generation would give the model for it, through its
end-of-turn token and no further. Turns share a sample wherever one turn's ids are the start of a later turn's prompt.
So most conversations are one sample, and those whose template rewrites earlier turns are several.
"""

import operator
from collections.abc import Iterator
from typing import NamedTuple

from sat.data_utils.conversations import Conversation, placed, read_conversation
from sat.data_utils.records import Record
from sat.data_utils.tokenizing import GrowingTextEncoder, TextEncoder
from sat.data_utils.turns import TurnFinder
from sat.errors import ConfigError, DataError, warn
from sat.tokenization import Tokenizer
from sat.tokenization.chat_format import ChatFormat

#: Token ids, and for each whether the model is trained to predict it.
MaskedIds = tuple[list[int], list[bool]]


class _TurnIds(NamedTuple):
    """The ids of one assistant turn. The `trailer` follows the end-of-turn token, and is not learnt."""

    prompt: list[int]
    answer: list[int]
    trailer: list[int]


class ConversationEncoder:
    """Turns conversations into samples with a loss mask. `eos_id` ends each answer that has no end-of-turn token."""

    def __init__(self, tokenizer: Tokenizer, eos_id: int | None) -> None:
        self._tokenizer, self._eos_id = tokenizer, eos_id
        self._encoder, self._chat_encoder = TextEncoder(tokenizer), GrowingTextEncoder(tokenizer)
        self._format, self._turns = ChatFormat(tokenizer), TurnFinder(tokenizer)
        #: The first record that went through the chat template, under True, and the first that did not.
        self._first_places: dict[bool, str] = {}

    def encode(self, record: Record, key: str | None = None) -> list[MaskedIds]:
        """Return the samples of a record of any form. `key` is as for `read_conversation`."""
        return self.encode_conversation(read_conversation(record, key))

    def encode_conversation(self, conversation: Conversation) -> list[MaskedIds]:
        """Return the fewest samples in which each turn to be learnt is learnt once. The last one has the last turn.

        A conversation with no such turn gives one sample with nothing to learn, so that it is counted as left out.
        """
        self._note_style(conversation)
        if not any(conversation.learnt):
            ids = self.encode_prompt(conversation)
            return [(ids, [False] * len(ids))]
        samples: list[MaskedIds] = []
        trailers: list[list[int]] = []
        for turn in self._turn_ids(conversation):
            mask = [False] * len(turn.prompt)
            for number in reversed(range(len(samples))):
                ids, learnt = samples[number]
                if turn.prompt[len(ids) - 1 : len(ids)] == ids[-1:] and turn.prompt[: len(ids)] == ids:
                    mask[: len(ids)] = map(operator.or_, learnt, mask)
                    del samples[number], trailers[number]
            samples.append((turn.prompt + turn.answer, mask + [True] * len(turn.answer)))
            trailers.append(turn.trailer)
        return [(ids + end, mask + [False] * len(end)) for (ids, mask), end in zip(samples, trailers, strict=True)]

    def encode_prompt(self, conversation: Conversation) -> list[int]:
        """Return the ids after which generation would write the next message: with start tokens, and no end token."""
        if not self.uses_template(conversation):
            return self._encoder.encode_start(self.plain_prompt(conversation))
        try:
            with placed(conversation.place):
                return self._encoder.encode(self._turns.prompt(conversation))
        except ConfigError as error:
            raise DataError(f"{conversation.place}: {error}") from None

    def uses_template(self, conversation: Conversation) -> bool:
        """Return whether a conversation goes through the chat template, and is not joined as plain text."""
        if conversation.style in ("chat", "text"):
            return conversation.style == "chat"
        return self._tokenizer.chat_template is not None

    def plain_prompt(self, conversation: Conversation) -> str:
        """Return the prompt of a conversation that does not use the chat template."""
        if conversation.style != "chat or alpaca":
            return "\n\n".join(message["content"] for message in conversation.messages)
        headings = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}
        turns = [headings.get(message["role"], "") + message["content"] for message in conversation.messages]
        return "\n\n".join([*turns, headings["assistant"]])

    def _note_style(self, conversation: Conversation) -> None:
        """Warn when a file mixes plain text with chats, as it does if only some prompts have a system text."""
        uses_template, places = self.uses_template(conversation), self._first_places
        if uses_template not in places:
            places[uses_template] = conversation.place
            if len(places) == 2 and places[True] != places[False]:
                warn(
                    f"{places[True]} goes through the chat template, but {places[False]} is plain text, which does "
                    "not. To make every record a chat, give each a 'system' field, which may be empty."
                )

    def _turn_ids(self, conversation: Conversation) -> Iterator[_TurnIds]:
        checked = 0
        for index, is_learnt in enumerate(conversation.learnt):
            if not is_learnt:
                continue
            if self.uses_template(conversation):
                yield self._chat_turn(conversation, index, checked)
            else:
                # The two are tokenised separately, so that the prompt has the same ids as it will have in generation.
                text = "".join(self._format.split_reasoning(conversation.messages[index]))
                prompt, answer = self.encode_prompt(conversation.first(index)), self._encoder.encode(text)
                if prompt and prompt == self._encoder.prefix_ids and len(answer) > len(prompt):
                    answer = self._encoder.with_prefix(answer)[len(prompt) :]  # a whole text may bring its start token
                yield _TurnIds(prompt, self._ended(answer), [])
            checked = index + 1

    def _chat_turn(self, conversation: Conversation, index: int, checked: int) -> _TurnIds:
        try:
            with placed(conversation.place):
                turn = self._turns.turn(conversation, index, checked)
        except ConfigError as error:
            raise DataError(f"{conversation.place}: {error}") from None
        prompt = self._chat_encoder.encode(turn.prompt)
        whole = self._chat_encoder.encode(turn.prompt + turn.answer)
        if whole[: len(prompt)] == prompt:
            answer = whole[len(prompt) :]
        else:  # a token would span the boundary, but in generation the prompt's ids are fixed first
            answer = self._encoder.encode_continuation(turn.answer)
        if not turn.is_ended:
            return _TurnIds(prompt, self._ended(answer), [])
        with_trailer = self._chat_encoder.encode(turn.prompt + turn.answer + turn.trailer)
        return _TurnIds(prompt, answer, with_trailer[len(whole) :])

    def _ended(self, answer: list[int]) -> list[int]:
        if self._eos_id is None or answer[-1:] == [self._eos_id]:
            return answer
        return [*answer, self._eos_id]
