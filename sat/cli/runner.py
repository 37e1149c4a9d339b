"""Parses a command line, runs it, and turns bad input into one plain message."""

import argparse
import importlib.util
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sat import __version__
from sat.cli import convert, evaluate, generate, inspect, reconstruct, tokenize, train
from sat.cli.options import Command
from sat.errors import InputError, ModelNotFoundError, SatError, SatWarning, closest
from sat.files import split_existing, user_path

_COMMANDS = {
    "generate": generate.COMMAND,
    "train": train.COMMAND,
    "eval": evaluate.COMMAND,
    "reconstruct": reconstruct.COMMAND,
    "tokenize": tokenize.COMMAND,
    "inspect": inspect.COMMAND,
    "export": convert.EXPORT,
    "split-mp": convert.SPLIT,
}


def main(argv: Sequence[str] | None = None) -> int:
    example = 'example:\n  sat generate gpt2 "Once upon a time"'
    parser = argparse.ArgumentParser(
        "sat", description="Run, train, inspect and convert transformer models.", **_layout(example)
    )
    parser.add_argument("--version", action="version", version=f"sat {__version__}")
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)  # the deepspeed launcher's
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        _prepare(
            commands.add_parser(name, help=command.summary, description=command.summary, **_layout(command.examples)),
            command,
        )
    return _run(parser, argv)


def split_main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "sat-split-mp", description=convert.SPLIT.summary, **_layout(convert.SPLIT.examples)
    )
    _prepare(parser, convert.SPLIT)
    return _run(parser, argv)


def _layout(examples: str) -> dict[str, Any]:
    return {"epilog": examples, "formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}


def _prepare(parser: argparse.ArgumentParser, command: Command) -> None:
    command.add_arguments(parser)
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="FILE.py",
        help="load your own models and mixins first",
    )
    parser.set_defaults(run=command.run, parser=parser)


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    args, unknown = parser.parse_known_args(argv)
    if "overrides" in args:  # argparse does not know settings that follow a flag, or are written as --lr=1
        args.overrides += unknown
    elif unknown:
        flags = {flag.replace("-", "_"): flag for action in args.parser._actions for flag in action.option_strings}
        if not unknown[0].startswith("-"):
            hint = " Put a text or a path that has spaces in quotes."
        else:
            match = closest(unknown[0].partition("=")[0], flags, cutoff=0.7)
            hint = f" Did you mean {flags[match]}?" if match else ""
        args.parser.error(f"unrecognized arguments: {' '.join(unknown)}.{hint}")
    return args


def _run(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    args = _parse(parser, argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may not have every character of a text or path
    _ask_for_huge_pages()
    show_others = warnings.showwarning

    def show(message: Any, category: type[Warning], *rest: Any, **more: Any) -> None:
        if issubclass(category, SatWarning):
            print(f"{parser.prog}: warning: {message}", file=sys.stderr)
        else:
            show_others(message, category, *rest, **more)

    warnings.showwarning = show
    terminate = signal.signal(signal.SIGTERM, _exit_cleanly)
    try:
        for path in args.imports:
            _import_file(user_path(path))
        args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (SatError, OSError) as error:
        print(f"{parser.prog}: error: {_explain(error, args)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        warnings.showwarning = show_others
        signal.signal(signal.SIGTERM, terminate)
    return 0


def _explain(error: Exception, args: argparse.Namespace) -> str:
    if isinstance(error, NotADirectoryError | FileExistsError) and isinstance(error.filename, str | os.PathLike):
        place = split_existing(Path(error.filename))[0]
        if place.is_file():
            return f"{place} is a file, so nothing can be put inside it. Choose another folder."
    order = [action.metavar for action in args.parser._actions if not action.option_strings]
    if "model" in args and len(order) > 1 and (isinstance(error, ModelNotFoundError) or os.path.isfile(args.model)):
        return f"{error} (The order is: {args.parser.prog} {' '.join(order)}.)"
    return str(error)


def _ask_for_huge_pages() -> None:
    """torch reads this when it makes its first tensor. On a CPU, faulting in small pages can be a third of a step."""
    offer = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    with suppress(OSError):
        if "torch" not in sys.modules and "[madvise]" in offer.read_text():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _exit_cleanly(number: int, frame: object) -> None:
    raise SystemExit(128 + number)  # unwinds, so that a half-written stage is removed


def _import_file(path: Path) -> None:
    spec = importlib.util.spec_from_file_location(path.stem, path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise InputError(f"--import {path}: there is no such Python file.")
    sys.path.append(str(path.resolve().parent))  # it may import its neighbours
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        trace, line = error.__traceback__, getattr(error, "lineno", None)
        while trace is not None:
            line = trace.tb_lineno if trace.tb_frame.f_code.co_filename == spec.origin else line
            trace = trace.tb_next
        raise InputError(f"--import {path}, line {line}: {type(error).__name__}: {error}") from error
