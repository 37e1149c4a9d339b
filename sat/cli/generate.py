"""`sat generate`, which continues a prompt and prints the text as it is generated."""

import argparse
import json
import os
import sys
from collections.abc import Iterable
from typing import Any

from sat.cli.options import Command, add_device_arguments, add_model_arguments, load_model
from sat.errors import InputError, printable
from sat.generation.checkpoint_settings import seq2seq_defaults
from sat.generation.options import GenerationOptions


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="the text to continue; - reads it from standard input")
    parser.add_argument("--chat", action="store_true", help="send PROMPT as a user's message, in the chat template")
    parser.add_argument("--stop", action="append", default=[], metavar="TEXT", help="end at this text; may be repeated")
    add_device_arguments(parser)
    parser.add_argument("--mp", type=int, metavar="N", help="under torchrun, ranks that share the model (default: all)")
    parser.add_argument(
        "--draft", metavar="MODEL", help="for speculative decoding: a smaller model, or the word prompt"
    )
    parser.add_argument("--json-schema", metavar="SCHEMA", help="write JSON that fits this schema: a file, or its text")
    GenerationOptions.add_flags(parser)
    # A flag that is left out must not override a default that the checkpoint has.
    parser.set_defaults(**dict.fromkeys(GenerationOptions.flag_names()))


def _run(args: argparse.Namespace) -> None:
    from sat.model.pretrained.loading import AutoModel
    from sat.mpu.groups import global_rank, world_group
    from sat.mpu.initialize import initialize_model_parallel

    names = (*GenerationOptions.flag_names(), "stop", "draft")
    given = {name: getattr(args, name) for name in names if getattr(args, name) not in (None, [])}
    if args.json_schema is not None:
        given["json_schema"] = _read_schema(args.json_schema)
    GenerationOptions(**given)  # report a wrong flag before the model is loaded
    size = int(os.environ.get("WORLD_SIZE", 1)) if args.mp is None else args.mp
    initialize_model_parallel(size)
    reads_stdin = args.prompt == "-" and global_rank() == 0
    prompt = world_group().together(lambda: _read_stdin() if reads_stdin else args.prompt)
    prompt = world_group().gather_objects(prompt)[0]  # every rank uses rank 0's prompt
    model = load_model(args, dtype=args.dtype, device=args.device, quantize=args.quantize)
    model.check_predicts_tokens()  # check this first: a tokenizer would not help a model that predicts no tokens
    if model.tokenizer is None:
        raise InputError(
            f"{args.model} has no tokenizer, so it cannot read text. Put its tokenizer.json in that folder."
        )
    if args.draft not in (None, "prompt"):
        given["draft"], _ = AutoModel.from_pretrained(args.draft, dtype=args.dtype, device=args.device)
    if args.chat:
        prompt = [{"role": "user", "content": prompt}]
    pieces: Iterable[str]
    defaults = seq2seq_defaults(model.make_stepper().generation_settings, given)
    if (defaults | given).get("num_beams", 1) > 1:  # beam search knows its text only at the end
        pieces = [model.generate(prompt, **given)]
    else:
        pieces = model.stream(prompt, **given)
    for piece in pieces:
        if global_rank() == 0:
            # A terminal would obey the model's escape codes. A file or a pipe gets the exact text.
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    if global_rank() == 0:
        print()


def _read_schema(argument: str) -> Any:
    from sat.files import read_json, user_path

    if not argument.lstrip().startswith("{"):
        return read_json(user_path(argument))
    try:
        return json.loads(argument)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--json-schema is not JSON: {error}. Check its quotes, or put it in a file.") from None


def _read_stdin() -> str:
    from sat.files import decode_text

    # A final newline comes from the editor or `echo`, and would change what the model says next.
    return decode_text(sys.stdin.buffer.read(), "standard input").replace("\r\n", "\n").removesuffix("\n")


COMMAND = Command(
    "Continue a text, printing the new text as it comes.",
    'examples:\n  sat generate gpt2 "Once upon a time" --max-new-tokens 40\n'
    '  sat generate gpt2 "Once upon a time" --top-p 0.9 --seed 1\n'
    '  sat generate gpt2 "The year was" --regex " [0-9]{4}"\n'
    '  torchrun --nproc-per-node 2 -m sat generate gpt2-mp2 "Once upon a time"',
    _add_arguments,
    _run,
)
