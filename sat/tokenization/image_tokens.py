"""Tokenises chats for a model that reads images, so that only an image ever becomes image tokens.

The chat template writes one image token for each image, and that is then expanded to the image's own tokens. A user who
types the token's text gets the tokens of that text: a stand-in takes its place until the images have been counted.
No stand-in is needed with `escape_special_tokens`, under which the image token is one of the `control_tokens`.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from sat.errors import InputError
from sat.tokenization.messages import IMAGES
from sat.tokenization.plain_text import PlainText
from sat.tokenization.special_ids import SpecialIds

#: A code point that Unicode keeps for a program's internal use.
_STAND_IN = "\ufdd1"


class ImageTokens:
    """The image token of one tokenizer, with the steps that come before a chat's tokenisation and after it."""

    def __init__(self, tokenizer: Any, token_id: int) -> None:
        self.tokenizer, self.token_id = tokenizer, token_id
        #: The token's text, such as "<image>".
        self.text: str = tokenizer.convert_ids_to_tokens(token_id)
        #: Templates such as LLaVA's count on the start token being added.
        self.special_ids = SpecialIds(tokenizer.backend)

    def escaped(self, value: Any) -> Any:
        """Return a copy of messages, tools or template arguments with the stand-in wherever the token was typed."""
        if isinstance(value, str):
            return value.replace(self.text, _STAND_IN)
        if isinstance(value, Mapping):
            return {key: item if key == IMAGES else self.escaped(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.escaped, value))
        return value

    @cached_property
    def escaping_tokenizer(self) -> Any:
        """The tokenizer for text that `escaped` has changed. It is a copy, made only for such text."""
        return self.tokenizer.with_tokens([_STAND_IN], special=True)

    def expand(self, ids: list[int], images: Sequence[str], is_escaped: bool) -> list[list[int]]:
        """Return the ids that each of a chat's `ids` stands for. `images` has the text of each image, in order."""
        if ids.count(self.token_id) != len(images):
            raise InputError(
                f"The chat template writes {ids.count(self.token_id)} image tokens ({self.text}) for {len(images)} "
                "images. Put each image into a user's message, or use a template that writes the token once for each."
            )
        stand_in = self.escaping_tokenizer.convert_tokens_to_ids(_STAND_IN) if is_escaped else None
        texts, pieces = iter(images), []
        for token in ids:
            if token == self.token_id:
                pieces.append(self.tokenizer.encode(next(texts), add_special_tokens=False))
            elif token == stand_in:
                pieces.append(self._spelt_out)
            else:
                pieces.append([token])
        return pieces

    @cached_property
    def _spelt_out(self) -> list[int]:
        """The ids of the token's text, as ordinary characters."""
        return PlainText(self.tokenizer, [self.token_id]).encode(self.text)
