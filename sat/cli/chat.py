"""`sat chat`, a conversation with a model in the terminal. Replies go to stdout, and all else to stderr."""

import argparse
import codecs
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from sat.cli.options import Command, add_device_arguments, add_model_arguments, load_model
from sat.companions import GENERATION_CONFIG
from sat.errors import ConfigError, InputError, did_you_mean, listing, printable
from sat.generation.checkpoint_settings import checkpoint_options, settings_not_applied
from sat.generation.options import GenerationOptions

if TYPE_CHECKING:
    from sat.model.base_model import BaseModel

_DEFAULT_NEW_TOKENS = 2048
#: The options of `generate` that are flags here, each with its type and its help.
_FLAGS = {
    "temperature": (float, "divides the logits; 0 is greedy"),
    "top_k": (int, "sample from this many most likely tokens; 0 is all"),
    "top_p": (float, "sample from the most likely tokens that hold this probability"),
    "min_p": (float, "sample from tokens at least this share as likely as the best"),
    "repetition_penalty": (float, "above 1, discourages tokens that have appeared"),
    "presence_penalty": (float, "taken from the logit of each token that the reply has"),
    "frequency_penalty": (float, "taken from a token's logit for each time that the reply has it"),
    "max_new_tokens": (int, f"most tokens in a reply (default: {_DEFAULT_NEW_TOKENS}, or what fits)"),
    "seed": (int, "makes the same conversation get the same replies"),
}
_COMMANDS = {
    "/image": "followed by a file's path, attach that image to the next message; alone, remove any that wait",
    "/clear": "forget the conversation, but keep the system prompt",
    "/undo": "forget the last message and its reply",
    "/system": "followed by text, set the system prompt; alone, remove it",
    "/help": "show this",
    "/exit": "leave, as Ctrl-D does",
}
_HELP = "\n".join(
    [
        *(f"  {name:<8} {meaning}" for name, meaning in _COMMANDS.items()),
        "  Ctrl-C stops a reply. A line that ends in \\ goes on in the next.",
    ]
)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt (default: the template's, if it has one)")
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="an image for the first message; may be repeated"
    )
    parser.add_argument(
        "--template-arg",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable of the chat template, such as enable_thinking=false; may be repeated",
    )
    add_device_arguments(parser)
    group = parser.add_argument_group(f"sampling (default: as the checkpoint's {GENERATION_CONFIG} says)")
    for name, (kind, meaning) in _FLAGS.items():
        group.add_argument("--" + name.replace("_", "-"), type=kind, help=meaning)


def _run(args: argparse.Namespace) -> None:
    given = {name: getattr(args, name) for name in _FLAGS if getattr(args, name) is not None}
    GenerationOptions(**given)  # report a wrong flag before the model is loaded
    template_args = dict(map(_template_argument, args.template_arg))
    model = load_model(args, dtype=args.dtype, device=args.device, quantize=args.quantize)
    model.check_predicts_tokens()
    if not getattr(model.tokenizer, "chat_template", None):
        raise InputError(
            f"{args.model} has no chat template, so it was probably not trained to chat. Use `sat generate` to "
            "continue a text, choose the model's instruct version, or put a chat_template.jinja beside its tokenizer."
        )
    chat = _Chat(model, _options(model, args.model, given) | {"template_args": template_args}, args.system)
    for path in args.image:
        chat.attach(path)
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        _note("Type a message, or /help. Ctrl-C stops a reply, and Ctrl-D leaves.")
    for text in _typed_messages() if is_interactive else _piped_messages():
        if text.strip() in ("/exit", "/quit"):
            break
        try:
            chat.receive(text)
        except (KeyboardInterrupt, InputError) as error:
            if not is_interactive:
                raise
            _note(f"({str(error) or 'Stopped.'})")


def _template_argument(word: str) -> tuple[str, Any]:
    """Parse NAME=VALUE. The value is JSON if it can be, with True and False in any letter case, and otherwise text."""
    name, equals, value = word.partition("=")
    if not equals or not name.isidentifier():
        raise ConfigError(f"--template-arg is {word!r}. Write NAME=VALUE, such as enable_thinking=false.")
    try:
        return name, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except ValueError:
        return name, value


def _options(model: "BaseModel", name: str, given: dict[str, Any]) -> dict[str, Any]:
    """Return the checkpoint's options for `generate` with the `given` ones over them, and say which are in force."""
    settings = json.loads(model.provenance.companions.files.get(GENERATION_CONFIG, b"{}"))
    stored = checkpoint_options(settings, given)
    try:
        options = GenerationOptions(**stored, **given)
    except ConfigError as error:
        raise ConfigError(f"{name}, {GENERATION_CONFIG}: {error} Correct the file, or pass a flag.") from None
    parts = ["Sampling" if options.samples else "Greedy decoding"]
    for origin, values in ((GENERATION_CONFIG, stored), ("the flags", given)):
        if values:
            parts.append(f"from {origin}: {listing(f'{key} {value!r}' for key, value in values.items())}")
    if ignored := settings_not_applied(settings):
        parts.append(f"not applied: {listing(ignored)}")
    _note("; ".join(parts) + ".")
    return stored | given


class _Chat:
    """The conversation so far. `receive` obeys a command, or prints the model's reply to a message."""

    def __init__(self, model: "BaseModel", options: dict[str, Any], system: str | None) -> None:
        self._model, self._options, self._system = model, options, system
        #: The user's messages and the replies, in turn.
        self._turns: list[dict[str, Any]] = []
        #: The images that go with the next message.
        self._images: list[Any] = []
        #: Added to the seed, so that each reply has random numbers of its own.
        self._replies = 0

    def receive(self, text: str) -> None:
        """Act on what the user has entered."""
        command, _, rest = text.strip().partition(" ")
        if command == "/system":
            self._system = rest.strip() or None
            _note("(The system prompt is set.)" if self._system else "(The system prompt is removed.)")
        elif command == "/image" and rest.strip():
            self.attach(_typed_path(rest))
        elif command == "/image":
            self._images = []
            _note("(No image is attached. To attach one, write /image and its path.)")
        elif rest or not re.fullmatch(r"/[\w?]+", command):
            self._reply(text)
        elif command == "/clear":
            self._turns, self._images, self._replies = [], [], 0
            _note("(The conversation is forgotten.)")
        elif command == "/undo":
            del self._turns[-2:]
            _note("(The last message and its reply are forgotten.)")
        elif command in ("/help", "/?"):
            _note(_HELP)
        else:
            raise InputError(f"There is no command {command}.{did_you_mean(command, _COMMANDS)} /help lists them.")

    def attach(self, path: str) -> None:
        """Read an image for the next message. It is kept in memory, so its file may change or go."""
        from sat.images import load_image

        if self._model.make_stepper().image_input is None:
            raise InputError("This model reads only text. For images, use a vision-language model such as SmolVLM.")
        image = load_image(path)
        self._images.append(image)
        _note(f"(An image of {image.width} x {image.height} pixels goes with the next message.)")

    def _reply(self, text: str) -> None:
        from sat.generation.request import Request

        question = {"role": "user", "content": text, "images": self._images}
        limit = self._make_room(question)
        options = self._options | {"max_new_tokens": limit, "details": True}
        if "seed" in options:
            options["seed"] = (options["seed"] + self._replies) % 2**63
        request = Request(self._model.make_stepper(), self._messages(self._turns, question), None, options)
        reply, finish_reason, self._images = "", None, []
        try:
            with closing(request.stream()) as deltas:
                for delta in deltas:
                    reply, finish_reason = reply + delta.text, delta.finish_reason
                    # A terminal would obey the model's escape codes. A file or a pipe gets the exact text.
                    print(printable(delta.text) if sys.stdout.isatty() else delta.text, end="", flush=True)
        finally:  # a reply that was stopped stays in the conversation, as far as it came
            self._turns += [question, {"role": "assistant", "content": reply}]
            self._replies += 1
            print(flush=True)
        if finish_reason != "stop":
            is_full = limit < self._options.get("max_new_tokens", _DEFAULT_NEW_TOKENS)
            cause = "the context is full" if is_full else "--max-new-tokens allows no more"
            _note(f"(The reply was cut after {limit:,} tokens: {cause}.)")

    def _messages(self, turns: list[dict[str, Any]], question: dict[str, Any]) -> list[dict[str, Any]]:
        system = [] if self._system is None else [{"role": "system", "content": self._system}]
        return [*system, *turns, question]

    def _make_room(self, question: dict[str, Any]) -> int:
        """Drop the oldest turns until a reply has room, and return the most tokens that it may have.

        A reply has room if its limit fits, or a quarter of the context.
        """
        from sat.generation.chats import encode_chats

        options, context = GenerationOptions(**self._options), self._model.config.max_sequence_length or sys.maxsize
        limit: int = self._options.get("max_new_tokens", _DEFAULT_NEW_TOKENS)
        stepper = self._model.make_stepper()
        for dropped in range(0, len(self._turns) + 1, 2):
            messages = self._messages(self._turns[dropped:], question)
            length = len(encode_chats(stepper, [messages], options)[0].ids)
            if length + min(limit, context // 4) <= context:
                break
        if length >= context:
            raise InputError(
                f"This message makes a prompt of {length:,} tokens, and the model's context holds {context:,}. "
                "Shorten it."
            )
        if dropped:
            del self._turns[:dropped]
            _note(f"(The context of {context:,} tokens is full, so the oldest {dropped} messages are dropped.)")
        return min(limit, context - length)


def _typed_path(text: str) -> str:
    """Return a path without the quotes or backslashes that a terminal adds when a file is dragged into it."""
    text = text.strip()
    if os.path.exists(text):
        return text
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    return text if os.name == "nt" else re.sub(r"\\(.)", r"\1", text)


def _typed_messages() -> Iterator[str]:
    """Yield each message that is typed, until Ctrl-D. Ctrl-C discards the one that is being written."""
    with suppress(ImportError):  # Windows has no readline
        import readline  # noqa: F401  (it gives `input` line editing, and earlier lines on the arrow keys)
    while True:
        try:
            text = _input("> ")
            while text.endswith("\\"):
                text = text[:-1] + "\n" + _input(". ")
        except KeyboardInterrupt:
            _note("\n(Ctrl-D or /exit leaves.)")
            continue
        except EOFError:
            _note("")
            return
        if text.strip():
            yield text


def _input(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # `input` would write it among the replies
    return input()


def _piped_messages() -> Iterator[str]:
    """Yield each line of standard input that is not blank, as soon as it arrives."""
    stdin: Any = sys.stdin.buffer
    is_utf16 = stdin.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = ""
    try:
        for line in io.TextIOWrapper(stdin, "utf-16" if is_utf16 else "utf-8-sig"):
            text += line.removesuffix("\n")
            if text.endswith("\\"):
                text = text[:-1] + "\n"
                continue
            if text.strip():
                yield text
            text = ""
    except UnicodeError:
        raise InputError("Standard input is not UTF-8 text. Save it as UTF-8.") from None
    if text.strip():
        yield text


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


COMMAND = Command(
    "Talk with a chat model in the terminal.",
    "examples:\n  sat chat HuggingFaceTB/SmolLM2-135M-Instruct\n"
    '  sat chat runs/chat-lora --system "Answer in French." --temperature 0.7 --seed 1\n'
    "  sat chat HuggingFaceTB/SmolVLM-256M-Instruct --image photo.jpg\n"
    "  sat chat runs/chat-lora < questions.txt > replies.txt    # a message on each line, all in one conversation\n\n"
    f"in the conversation:\n{_HELP}",
    _add_arguments,
    _run,
)
