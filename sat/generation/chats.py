"""Turns the chats of a generation call into token ids, with the images that their image tokens stand for."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sat.errors import InputError
from sat.generation.language_model import LanguageModel
from sat.generation.options import GenerationOptions
from sat.tokenization.chat_format import ChatFormat
from sat.tokenization.image_tokens import ImageTokens
from sat.tokenization.messages import images_of, normalize_messages, normalize_tools
from sat.tokenization.tool_schemas import tool_schemas

Conversation = Sequence[Mapping[str, Any]]


class Prompt(NamedTuple):
    """The token ids of one prompt, and its images in the order of their tokens. The images are not decoded yet."""

    ids: list[int]
    images: Sequence[Any] = ()


def encode_chats(model: LanguageModel, chats: Sequence[Conversation], options: GenerationOptions) -> list[Prompt]:
    """Return the prompt after which the model writes the next turn of each chat, with the options' tools and variables.

    They are normalised and rendered as training data is, so a turn is asked for with the ids that it was learnt after.
    """
    if not chats:
        return []
    variables = dict(options.template_args or {})
    for name in ("messages", "tools", "add_generation_prompt", "tokenize"):
        if name in variables:
            raise InputError(f"template_args cannot set {name!r}, which generate passes to the template itself.")
    tools = normalize_tools(tool_schemas(options.tools))
    if model.image_input is not None:
        return _encode_with_images(model, chats, tools, variables)
    tokenizer: Any = model.tokenizer
    chat_format, prompts = ChatFormat(tokenizer), []
    for chat in chats:
        text = chat_format.render(normalize_messages(chat), tools, variables, add_generation_prompt=True)
        prompts.append(Prompt(tokenizer.encode(text, add_special_tokens=False)))
    return prompts


def _encode_with_images(
    model: LanguageModel, chats: Sequence[Conversation], tools: Any, variables: dict[str, Any]
) -> list[Prompt]:
    assert model.image_input is not None
    tokens = ImageTokens(model.tokenizer, model.image_input.token_id)
    chat_format, prompts = ChatFormat(model.tokenizer, tokens.text), []
    for chat in chats:
        messages = normalize_messages(chat, images=True)
        images = images_of(messages)
        if any(image is None for image in images):
            raise InputError('An image part holds no image. Write it as {"type": "image", "image": PATH}.')
        given = (messages, tools, variables)
        escaped = tokens.escaped(given)
        is_escaped = escaped != given
        tokenizer = tokens.escaping_tokenizer if is_escaped else tokens.tokenizer
        ids = tokenizer.encode(chat_format.render(*escaped, add_generation_prompt=True), add_special_tokens=False)
        texts = [model.image_input.text_of(image, tokens.text) for image in images]
        pieces = tokens.expand(tokens.special_ids.with_prefix(ids), texts, is_escaped)
        prompts.append(Prompt(list(itertools.chain.from_iterable(pieces)), images))
    return prompts
