"""What the routes need to know of one served model: its sizes, its tokens' text, and what its chat template does."""

import copy
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from sat.errors import ConfigError, InputError
from sat.generation.constraints import token_bytes
from sat.model.base_model import BaseModel
from sat.model.image_tokens import image_mixin_of
from sat.serving import limits
from sat.serving.api_errors import ApiError
from sat.serving.fields import check_count
from sat.serving.replies import reasoning_tags
from sat.serving.scheduler import Scheduler
from sat.tokenization.chat_format import ChatFormat
from sat.tokenization.tokenizer import Tokenizer
from sat.tokenization.tool_format import ToolFormat, with_tools
from sat.tokenization.turn_end import end_of_turn_ids

#: The tokens at the end of a prompt in which to look for the tag that opens the reasoning.
_PROMPT_TAIL = 64


@contextmanager
def serving_tokenizers(models: Mapping[str, BaseModel]) -> Iterator[None]:
    """Give each chat model a copy of its tokenizer whose template shows tools, for as long as the block lasts."""
    originals = {model: model.tokenizer for model in models.values()}
    for name, model in models.items():
        if not isinstance(model.tokenizer, Tokenizer):
            raise ConfigError(
                f"{name} has no tokenizer of sat's, so it cannot read text. Put its tokenizer.json in its folder, or "
                "set model.tokenizer to Tokenizer.from_folder(folder)."
            )
    try:
        for model, tokenizer in originals.items():
            if tokenizer.chat_template:
                model.tokenizer = copy.copy(tokenizer)
                # Setting the template makes it forget its file, which its errors would otherwise tell to clients.
                model.tokenizer.chat_template = with_tools(tokenizer).chat_template
        yield
    finally:
        for model, tokenizer in originals.items():
            model.tokenizer = tokenizer


class ServedModel:
    """One of the server's `model` names."""

    def __init__(self, name: str, scheduler: Scheduler) -> None:
        model, input_limits = scheduler.models[name], scheduler.limits[name]
        self.name, self.generates = name, scheduler.generates(name)
        self.tokenizer: Tokenizer = model.tokenizer
        #: The most tokens in a prompt and its answer.
        self.context = input_limits.context
        #: The number of ids that have both a text and a logit.
        self.token_count = min(len(self.tokenizer), input_limits.vocab_size)
        self.reads_images = image_mixin_of(model) is not None
        #: The chat template's source, or "" if there is none.
        self.template = ChatFormat(self.tokenizer).source
        #: None if the model does not reason.
        self.reasoning_tags = reasoning_tags(self.template)
        self.end_tokens = {self.tokenizer.eos_token_id, *end_of_turn_ids(self.tokenizer)}
        self.end_tokens.update(_as_tuple(model.config.eos_token_id))
        #: None if sat cannot read the tool calls that the template writes.
        self.tool_format: ToolFormat | None = None
        if self.template:
            with suppress(ConfigError, InputError):
                self.tool_format = ToolFormat(self.tokenizer, _as_tuple(model.config.eos_token_id))
        #: The name in `SYNTAXES` of how it writes calls, or "".
        self.call_syntax = self.tool_format.syntax if self.tool_format else ""
        self.token_bytes = functools.cache(functools.partial(token_bytes, self.tokenizer))

    def token_text(self, token: int) -> str:
        r"""Return a token's text or, if it is only a part of a character, its bytes in OpenAI's form `bytes:\xe2`."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def opens_reasoning(self, prompt_ids: list[int]) -> bool:
        """Whether a prompt ends with the tag that starts the reasoning, so that the reply does not write it."""
        prompt_end = self.tokenizer.decode(prompt_ids[-_PROMPT_TAIL:]).rstrip()
        return self.reasoning_tags is not None and prompt_end.endswith(self.reasoning_tags.start)

    def check_generates(self) -> None:
        if not self.generates:
            message = f"{self.name} does not generate text. Use it with /v1/embeddings."
            raise ApiError(message, "model", code="unsupported_value")

    def check_characters(self, lengths: list[int], path: str) -> None:
        """Refuse texts of these lengths if they are too long to be worth tokenizing."""
        check_count(sum(lengths), limits.MAX_CHARACTERS, path, "characters")
        most = self.context * limits.MAX_CHARACTERS_PER_TOKEN
        if max(lengths) > most:
            raise ApiError(
                f"{path} has a text of {max(lengths):,} characters, over the limit of {most:,} for a context length "
                f"of {self.context} tokens. Shorten it.",
                path,
                code="context_length_exceeded",
            )


def _as_tuple(tokens: Any) -> tuple[int, ...]:
    if tokens is None:
        return ()
    return (tokens,) if isinstance(tokens, int) else tuple(tokens)
