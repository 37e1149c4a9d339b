"""Tokenises conversations for training, by one rule.

Each assistant turn is learnt after exactly the token ids that generation would give the model for it, through its
end-of-turn token and no further. Turns share a sample wherever one turn's ids are the start of a later turn's prompt.
So most conversations are one sample, and those whose template rewrites earlier turns are several.
"""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sat.data_utils.conversations import Conversation, read_conversation
from sat.data_utils.records import Record
from sat.data_utils.tokenizing import GrowingTextEncoder, TextEncoder
from sat.data_utils.turns import Turn, TurnFinder
from sat.errors import ConfigError, DataError, InputError, warn
from sat.tokenization import Tokenizer
from sat.tokenization.chat_format import ChatFormat

#: Token ids, and for each whether the model is trained to predict it.
MaskedIds = tuple[list[int], list[bool]]


class _TurnIds(NamedTuple):
    """The ids of one assistant turn. The `trailer` follows the end-of-turn token, and is not learnt."""

    prompt: "array[int]"
    answer: list[int]
    trailer: list[int]


class _Sample(NamedTuple):
    """The ids through the last answer that a sample has so far, where its answers are, and the last one's trailer."""

    ids: "array[int]"
    answers: list[range]
    trailer: list[int]

    def masked_ids(self) -> MaskedIds:
        ids = [*self.ids, *self.trailer]
        mask = [False] * len(ids)
        for answer in self.answers:
            mask[answer.start : answer.stop] = [True] * len(answer)
        return ids, mask


class ConversationEncoder:
    """Turns conversations into samples with a loss mask. `eos_id` ends each answer that has no end-of-turn token.

    With an `image_token`, each image becomes that one token, for `ImageChatEncoder` to expand. With
    `starts_chats`, a chat that lacks the tokenizer's start token gets it, as the processors of models that read images
    do. Templates such as LLaVA's count on that.
    """

    def __init__(
        self, tokenizer: Tokenizer, eos_id: int | None, image_token: str = "", starts_chats: bool = False
    ) -> None:
        self._tokenizer, self._eos_id, self._starts_chats = tokenizer, eos_id, starts_chats
        self._encoder, self._chat_encoder = TextEncoder(tokenizer), GrowingTextEncoder(tokenizer)
        self._format, self._turns = ChatFormat(tokenizer), TurnFinder(tokenizer, image_token)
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
        samples: list[_Sample] = []
        for prompt, answer, trailer in self._turn_ids(conversation):
            answers, apart = [range(len(prompt), len(prompt) + len(answer))], []
            for sample in samples:
                length = len(sample.ids)
                if prompt[length - 1 : length] == sample.ids[-1:] and prompt[:length] == sample.ids:
                    answers += sample.answers
                else:
                    apart.append(sample)
            samples = [*apart, _Sample(prompt + array("i", answer), answers, trailer)]
        return [sample.masked_ids() for sample in samples]

    def encode_prompt(self, conversation: Conversation) -> list[int]:
        """Return the ids after which generation would write the next message: with start tokens, and no end token."""
        if not self.uses_template(conversation):
            return self._encoder.encode_start(self.plain_prompt(conversation))
        with _rendering(conversation):
            ids = self._encoder.encode(self._turns.prompt(conversation))
        return self._encoder.with_prefix(ids) if self._starts_chats else ids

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
        if self.uses_template(conversation):
            with _rendering(conversation):
                yield from map(self._chat_turn, self._turns.turns(conversation))
            return
        for index, is_learnt in enumerate(conversation.learnt):
            if is_learnt:
                # The two are tokenised separately, so that the prompt has the same ids as it will have in generation.
                text = "".join(self._format.split_reasoning(conversation.messages[index]))
                prompt, answer = self.encode_prompt(conversation.first(index)), self._encoder.encode(text)
                if prompt == self._encoder.prefix_ids:  # a whole text, which may bring its own start token
                    answer = self._encoder.with_prefix(answer)[len(prompt) :]
                yield _TurnIds(array("i", prompt), self._ended(answer), [])

    def _chat_turn(self, turn: Turn) -> _TurnIds:
        prompt = self._chat_encoder.encode(turn.prompt)
        whole = self._chat_encoder.encode(turn.prompt + turn.answer)
        if whole[: len(prompt)] == prompt:
            answer = whole[len(prompt) :].tolist()
        else:  # a token would span the boundary, but in generation the prompt's ids are fixed first
            answer = self._encoder.encode_continuation(turn.answer)
        if self._starts_chats:
            prompt = array("i", self._encoder.with_prefix(prompt.tolist()))
        if not turn.is_ended:
            return _TurnIds(prompt, self._ended(answer), [])
        with_trailer = self._chat_encoder.encode(turn.prompt + turn.answer + turn.trailer)
        return _TurnIds(prompt, answer, with_trailer[len(whole) :].tolist())

    def _ended(self, answer: list[int]) -> list[int]:
        if self._eos_id is None or answer[-1:] == [self._eos_id]:
            return answer
        return [*answer, self._eos_id]


@contextmanager
def _rendering(conversation: Conversation) -> Iterator[None]:
    """Start each error of the chat template with the conversation's file and line."""
    try:
        yield
    except (InputError, ConfigError) as error:
        raise DataError(f"{conversation.place}: {error}") from None
