"""The entry points of `sat` and `sat-split-mp`: they parse the arguments, run a command, and report its errors."""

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
from sat.cli import chat, checkpoints, data, evaluate, generate, serve, tokenize, train
from sat.cli.options import Command
from sat.errors import InputError, ModelNotFoundError, SatError, SatWarning, closest, printable
from sat.files import split_existing, user_path

_COMMANDS = {
    "generate": generate.COMMAND,
    "chat": chat.COMMAND,
    "serve": serve.COMMAND,
    "data": data.COMMAND,
    "train": train.COMMAND,
    "eval": evaluate.EVAL,
    "reconstruct": evaluate.RECONSTRUCT,
    "tokenize": tokenize.COMMAND,
    "inspect": checkpoints.INSPECT,
    "export": checkpoints.EXPORT,
    "split-mp": checkpoints.SPLIT,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `sat` command on `argv`, by default the process's arguments, and return its exit status."""
    example = 'example:\n  sat generate gpt2 "Once upon a time"'
    parser = argparse.ArgumentParser(
        "sat", description="Run, train, inspect and convert transformer models.", **_help_layout(example)
    )
    parser.add_argument("--version", action="version", version=f"sat {__version__}")
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)  # passed by deepspeed
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        layout = _help_layout(command.examples)
        _prepare(commands.add_parser(name, help=command.summary, description=command.summary, **layout), command)
    return _run(parser, argv)


def split_main(argv: Sequence[str] | None = None) -> int:
    """Run `sat-split-mp`, which is `sat split-mp` as a program of its own, and return its exit status."""
    parser = argparse.ArgumentParser(
        "sat-split-mp", description=checkpoints.SPLIT.summary, **_help_layout(checkpoints.SPLIT.examples)
    )
    _prepare(parser, checkpoints.SPLIT)
    return _run(parser, argv)


def _help_layout(examples: str) -> dict[str, Any]:
    return {"epilog": examples, "formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}


def _prepare(parser: argparse.ArgumentParser, command: Command) -> None:
    """Add a command's flags to its parser, along with `--import`, which every command has."""
    command.add_arguments(parser)
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="FILE.py",
        help="run this file first, to define your own models, mixins or tasks",
    )
    parser.set_defaults(run=command.run, parser=parser)


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the arguments. For one that is not recognised, exit with a hint at what may have been meant."""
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
    """Run the chosen command and return its exit status. Errors and warnings print as one line, with no traceback."""
    args = _parse(parser, argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may not have every character of a text or path
    _ask_for_huge_pages()
    show_other_warning = warnings.showwarning

    def show_warning(message: Any, category: type[Warning], *rest: Any, **more: Any) -> None:
        if issubclass(category, SatWarning):
            print(f"{parser.prog}: warning: {message}", file=sys.stderr)
        else:
            show_other_warning(message, category, *rest, **more)

    warnings.showwarning = show_warning
    previous_handler = signal.signal(signal.SIGTERM, _exit_cleanly)
    try:
        for path in args.imports:
            _import_file(user_path(path))
        args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (SatError, OSError) as error:
        print(f"{parser.prog}: error: {printable(_error_message(error, args))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        warnings.showwarning = show_other_warning
        signal.signal(signal.SIGTERM, previous_handler)
    return 0


def _error_message(error: Exception, args: argparse.Namespace) -> str:
    """Return an error's message, reworded or with a hint if a mistake on the command line is the likely cause."""
    if isinstance(error, NotADirectoryError | FileExistsError) and isinstance(error.filename, str | os.PathLike):
        place = split_existing(Path(error.filename))[0]
        if place.is_file():
            return f"{place} is a file, so nothing can be put inside it. Choose another folder."
    order = [action.metavar for action in args.parser._actions if not action.option_strings]
    if "model" in args and len(order) > 1 and (isinstance(error, ModelNotFoundError) or os.path.isfile(args.model)):
        return f"{error} (The order is: {args.parser.prog} {' '.join(order)}.)"
    return str(error)


def _ask_for_huge_pages() -> None:
    """Have torch allocate with transparent huge pages, where Linux gives them only on request.

    On a CPU, faulting in small pages can take a third of a training step. torch reads the variable when it makes its
    first tensor, so this must run before torch is imported.
    """
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    with suppress(OSError):
        if "torch" not in sys.modules and "[madvise]" in setting.read_text():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _exit_cleanly(number: int, frame: object) -> None:
    raise SystemExit(128 + number)  # unwinds the stack, so that half-written files are removed


def _import_file(path: Path) -> None:
    """Run a user's Python file for `--import`. If it fails, raise an error that names the line in that file."""
    spec = importlib.util.spec_from_file_location(path.stem, path) if path.is_file() else None
    if spec is None or spec.loader is None:
        hint = f" Did you mean {path}.py?" if os.path.isfile(f"{path}.py") else ""
        raise InputError(f"--import {path}: there is no such Python file.{hint}")
    sys.path.append(str(path.resolve().parent))  # it may import its neighbours
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        trace, line = error.__traceback__, getattr(error, "lineno", None)
        while trace is not None:
            if trace.tb_frame.f_code.co_filename == spec.origin:
                line = trace.tb_lineno
            trace = trace.tb_next
        raise InputError(f"--import {path}, line {line}: {type(error).__name__}: {error}") from error
