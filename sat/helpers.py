"""SwissArmyTransformer's helpers for scripts that run on several ranks: printing, free ports and ZeRO settings."""

import argparse
import logging
import os
import socket
import sys
from typing import Any

from sat.files import read_json, user_path

__all__ = ["check_if_zero3", "get_free_port", "print_all", "print_parser", "print_rank0"]


def print_all(msg: object, level: int | str = logging.INFO, flush: bool = True) -> None:
    """Print `msg` with this process's rank, unless `level` is below `SAT_LOGLEVEL` (default: INFO)."""
    number = _level_number(level)
    if number >= _level_number(os.environ.get("SAT_LOGLEVEL", "INFO")):
        stream = sys.stderr if number >= logging.WARNING else sys.stdout
        print(f"[{logging.getLevelName(number)}] [RANK {_rank()}] {msg}", file=stream, flush=flush)


def print_rank0(msg: object, level: int | str = logging.INFO, flush: bool = True) -> None:
    """Print `msg` as `print_all` does, but only on global rank 0."""
    if _rank() == 0:
        print_all(msg, level, flush)


def print_parser(parser: argparse.ArgumentParser, help_width: int = 32) -> None:
    """Print each of the parser's flags with its default value and its help text."""
    for action in parser._actions:
        if action.option_strings and action.dest != "help":
            flag = f"{action.option_strings[0]} ({action.default!r})"
            print(f"{flag:<{help_width}}  {action.help or ''}".rstrip())


def check_if_zero3(args: Any) -> bool:
    """Return whether `args` asks for ZeRO stage 3, by `zero_stage` or in its DeepSpeed config."""
    config = getattr(args, "deepspeed_config", None)
    if isinstance(config, str | os.PathLike):
        config = read_json(user_path(config))
    if config:
        return bool(config.get("zero_optimization", {}).get("stage") == 3)
    return bool(getattr(args, "zero_stage", 0) == 3)


def get_free_port() -> int:
    """Return a TCP port on this machine that is free now. Another process may take it before the caller does."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return int(os.environ.get("RANK", 0))


def _level_number(level: int | str) -> int:
    number = level if isinstance(level, int) else logging.getLevelName(level.upper())
    if not isinstance(number, int):
        raise ValueError(f"Unknown log level {level!r}. Use DEBUG, INFO, WARNING, ERROR or a number.")
    return number
