"""Turns the chats of a generation call into token ids, with the images that their image tokens stand for."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sat.errors import InputError
from sat.generation.language_model import LanguageModel
from sat.generation.options import GenerationOptions
from sat.tokenization.chat_format import ChatFormat
from sat.tokenization.image_tokens import ImageTokens
from sat.tokenization.messages import IMAGES, Message, Tool, images_of, normalize_messages, normalize_tools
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
    for name in ("messages", "tools", "add_generation_prompt", "tokenize", "self"):
        if name in variables:
            raise InputError(f"template_args cannot set {name!r}, which generate passes to the template itself.")
    tools = normalize_tools(tool_schemas(options.tools))
    tokenizer: Any = model.tokenizer
    image_tokens = None if model.image_input is None else ImageTokens(tokenizer, model.image_input.token_id)
    image_token = "" if image_tokens is None else image_tokens.text
    chat_format, prompts = ChatFormat(tokenizer, image_token), []
    for chat in chats:
        messages = normalize_messages(chat, images=image_tokens is not None)
        images = images_of(messages)
        if any(image is None for image in images):
            raise InputError('An image part holds no image. Write it as {"type": "image", "image": PATH}.')
        given, has_stand_ins = (messages, tools, variables), False
        if options.escape_special_tokens:
            ids = _escaped_ids(tokenizer, chat_format, image_token, *given)
        elif image_tokens is not None and (escaped := image_tokens.escaped(given)) != given:
            text, has_stand_ins = chat_format.render(*escaped, add_generation_prompt=True), True
            ids = image_tokens.escaping_tokenizer.encode(text, add_special_tokens=False)
        else:
            ids = tokenizer.encode(chat_format.render(*given, add_generation_prompt=True), add_special_tokens=False)
        if image_tokens is None or model.image_input is None:
            prompts.append(Prompt(ids))
            continue
        texts = [model.image_input.text_of(image, image_token) for image in images]
        pieces = image_tokens.expand(image_tokens.special_ids.with_prefix(ids), texts, has_stand_ins)
        prompts.append(Prompt(list(itertools.chain.from_iterable(pieces)), images))
    return prompts


def _escaped_ids(
    tokenizer: Any,
    chat_format: ChatFormat,
    image_token: str,
    messages: list[Message],
    tools: list[Tool] | None,
    variables: dict[str, Any],
) -> list[int]:
    """Return the ids of a chat in which only the template's control tokens count, and any that were typed are text."""
    from sat.tokenization.control_tokens import control_tokens, refuse_marks  # imports jinja2

    if "{" in str(variables.get("chat_template", "")):
        raise InputError(
            "template_args gives the source of a chat template, which could write any special token. With "
            "escape_special_tokens it may only name one of the tokenizer's templates."
        )
    without_images = [{key: value for key, value in message.items() if key != IMAGES} for message in messages]
    refuse_marks([without_images, tools, variables])
    control = control_tokens(tokenizer, image_token)
    return control.encode(chat_format.render(messages, tools, variables, add_generation_prompt=True, control=control))
