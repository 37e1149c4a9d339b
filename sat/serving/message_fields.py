"""Validates the `messages` of a chat request, and builds new ones from the fields that passed.

`normalize_messages` takes images under many keys, and as paths. So nothing of a request goes to it as it came, and an
image goes as the bytes of a `data:` URL.
"""

import io
import re
from typing import Any

from sat.errors import InputError
from sat.images.loading import content_of_url
from sat.serving import limits
from sat.serving.fields import Fields, check_count, checked_type, parse_json
from sat.serving.served_model import ServedModel
from sat.tokenization.messages import Message

_ROLES = ("system", "developer", "user", "assistant", "tool")
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
#: Some templates put a name into their own markup.
_FUNCTION_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)


def function_name(fields: Fields) -> str:
    """Return the `name` of a tool, or of a call to one."""
    name: str = fields.require("name", str)
    if not _FUNCTION_NAME.fullmatch(name):
        raise fields.error("name", "must be 1 to 64 letters, digits, underscores, dots or dashes.")
    return name


class MessageReader:
    """Reads the messages of one request, and keeps the totals that have limits."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._images = self._pixels = 0
        self.characters = 0
        #: The tool that each earlier call went to, by the call's id.
        self.called: dict[str, str] = {}

    def read(self, request: Fields) -> list[Message]:
        if not request.require("messages", list):
            raise request.error("messages", "is empty. Give it at least one message.")
        return [self._message(fields) for fields in request.children("messages", limits.MAX_MESSAGES)]

    def _message(self, fields: Fields) -> Message:
        role = fields.choice("role", _ROLES)
        if role == "developer" and "developer" not in self._model.template:
            role = "system"
        message: Message = {"role": role}
        if name := self._text(fields, "name"):
            message["name"] = name
        if role == "assistant":
            message |= self._assistant_fields(fields)
        elif role == "tool":
            call_id = fields.require("tool_call_id", str)
            if call_id not in self.called:
                raise fields.error("tool_call_id", "is not the id of a tool call in an earlier message.")
            message |= {"name": self.called[call_id], "tool_call_id": call_id}
        if role != "assistant" or fields.get("content", str, list) is not None:
            message["content"] = self._content(fields, takes_images=role == "user")
        elif "tool_calls" not in message:
            message["content"] = ""
        fields.finish()
        return message

    def _assistant_fields(self, fields: Fields) -> Message:
        message: Message = {}
        if calls := [self._call(call) for call in fields.children("tool_calls", limits.MAX_TOOLS)]:
            message["tool_calls"] = calls
        thoughts = [self._text(fields, name) for name in ("reasoning_content", "reasoning")]
        if any(thoughts):
            message["reasoning_content"] = thoughts[0] or thoughts[1]
        fields.refuse("function_call", fix="Use tool_calls.")
        fields.refuse("refusal", "")
        fields.refuse("audio")
        fields.ignore("annotations", "parsed", "tool_call_errors")  # a client sends an answer back as it got it
        return message

    def _call(self, fields: Fields) -> dict[str, Any]:
        fields.choice("type", ["function"], "function")
        call_id, function = fields.require("id", str), fields.child("function")
        name, text = function_name(function), function.require("arguments", str)
        self.characters += len(call_id) + len(name) + len(text)
        check_count(self.characters, limits.MAX_CHARACTERS, "messages", "characters")
        path = function.path("arguments")
        arguments = checked_type(parse_json(text or "{}", path), path, dict)
        function.ignore("parsed_arguments")
        function.finish()
        fields.ignore("index")
        fields.finish()
        self.called[call_id] = name
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def _content(self, fields: Fields, takes_images: bool) -> str | list[dict[str, Any]]:
        if isinstance(fields.require("content", str, list), str):
            return self._text(fields, "content")
        parts: list[dict[str, Any]] = []
        for part in fields.children("content", limits.MAX_MESSAGES):
            if part.choice("type", ("text", "image_url") if takes_images else ("text",)) == "text":
                part.require("text", str)
                parts.append({"type": "text", "text": self._text(part, "text")})
            else:
                parts.append({"type": "image", "image": self._image(part)})
            part.ignore("prompt_cache_breakpoint")
            part.finish()
        return parts or ""

    def _text(self, fields: Fields, name: str) -> str:
        text: str = fields.get(name, str) or ""
        self.characters += len(text)
        return text

    def _image(self, part: Fields) -> bytes:
        """Return the file in an image part, after checking its header. No pixel is decoded here."""
        if not self._model.reads_images:
            raise part.error("image_url", f"is an image, but {self._model.name} reads only text.", "unsupported_value")
        self._images += 1
        check_count(self._images, limits.MAX_IMAGES, "messages", "images")
        fields = part.child("image_url")
        url = fields.require("url", str)
        fields.choice("detail", ("auto", "high"), "auto")
        fields.finish()
        if url[:5].lower() != "data:":
            raise fields.error(
                "url", "must be like data:image/png;base64,... This server fetches no URL and opens no file."
            )
        try:
            content = content_of_url(url)
        except InputError:
            raise fields.error("url", "is not valid. Write data:image/png;base64, and the file's Base64.") from None
        width, height = _image_size(content, fields)
        self._pixels += width * height
        check_count(self._pixels, limits.MAX_IMAGE_PIXELS, "messages", "pixels")
        if max(width, height) > limits.MAX_ASPECT_RATIO * min(width, height):
            fault = f"is {width} x {height}, so one side is over {limits.MAX_ASPECT_RATIO} times the other. Crop it."
            raise fields.error("url", fault, "limit_exceeded")
        return content


def _image_size(content: bytes, fields: Fields) -> tuple[int, int]:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(content), formats=_IMAGE_FORMATS) as image:
            return image.size
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        fault = f"is over the limit of {limits.MAX_IMAGE_PIXELS:,} pixels. Scale it down."
        raise fields.error("url", fault, "limit_exceeded") from None
    except Exception:  # Pillow's readers raise many different types
        raise fields.error("url", "is not a PNG, JPEG, WebP or GIF file that can be read.") from None
