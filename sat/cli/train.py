"""`sat train`."""

import argparse
import os

from sat.cli.options import Command


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file; it may be left out if key=value says it all")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings that beat the file's")


def _run(args: argparse.Namespace) -> None:
    from sat.training import config_files, launch

    has_file = "=" not in args.config or os.path.isfile(args.config)
    source, overrides = (args.config, args.overrides) if has_file else ({}, [args.config, *args.overrides])
    config = launch.read_config(source, overrides)
    has_default_folder = "save" not in config_files.read_settings(source, overrides)
    if config.save is None and os.environ.get("RANK", "0") == "0":
        print("save is not set, so nothing of this run will be kept.", flush=True)
    launch.run(launch.make_task(config), None, gather=False, numbers_folder=has_default_folder)


COMMAND = Command(
    "Train a model as a config says. The same command resumes the run.",
    "examples:\n  sat train run.yaml lr=3e-4 mixins.lora.r=4\n"
    "  sat train model=gpt2 train_data=notes.txt seq_length=128 train_iters=20 save=runs/first\n"
    "  torchrun --nproc-per-node 4 -m sat train run.yaml zero_stage=1\n"
    "  deepspeed --module sat train run.yaml zero_stage=3",
    _add_arguments,
    _run,
)
