"""`sat data`, which shows a run's samples as the model will read them, without training."""

import argparse
import os
import sys

from sat.cli.options import Command
from sat.cli.train import add_config_arguments, config_source
from sat.errors import ConfigError


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--samples", type=int, default=3, metavar="N", help="how many samples to show (default: 3)")
    parser.add_argument(
        "--part", choices=["train", "valid", "test"], default="train", help="where they come from (default: train)"
    )
    parser.add_argument("--ids", action="store_true", help="give each token a line of its own, with its id")


def _run(args: argparse.Namespace) -> None:
    from sat.training import config_files, preview

    if args.samples < 0:
        raise ConfigError(f"--samples is {args.samples}. Use 0 or more.")
    task, tokenizer = preview.open_data(config_files.read_config(*config_source(args)))
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for line in preview.report(task, tokenizer, args.part, args.samples, each_token=args.ids, colour=colour):
        print(line)


COMMAND = Command(
    "Show the samples that a config trains on, with the trained tokens marked.",
    "examples:\n  sat data run.yaml\n"
    "  sat data run.yaml seq_length=512 --samples 10 --part valid\n"
    "  sat data model=gpt2 train_data=notes.txt --ids",
    _add_arguments,
    _run,
)
