"""`sat train`: train a model from a config file and `key=value` settings."""

import argparse
import dataclasses
import json
import os
import typing
from typing import Any

from sat.cli.options import Command
from sat.errors import ConfigError

_NOTES = """notes:
  Without save, the run goes to runs/NAME-HASH. Pass save=null to keep nothing.
  tokenizer, learning_rate and tensor_parallel_size mean tokenizer_type, lr and model_parallel_size.
  A task from --import also takes the fields of its config_class, which are not listed here."""


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the positional arguments that give a run's settings: a file, and `key=value` words."""
    parser.add_argument(
        "config", metavar="CONFIG", help="a YAML or JSON file; optional if key=value gives the settings"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings that override the file's")


def config_source(args: argparse.Namespace) -> tuple[Any, list[str]]:
    """Return the config file, or `{}` if the first word is already a setting, and the settings that override it."""
    for word in args.overrides:
        if word.startswith("--") and "=" not in word:
            raise ConfigError(
                f"{word!r} is not key=value, and no flag of this command. If it is a setting, "
                f"write {word.removeprefix('--').replace('-', '_')}=VALUE."
            )
    if "=" not in args.config or os.path.isfile(args.config):
        return args.config, args.overrides
    return {}, [args.config, *args.overrides]


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="print each rank's memory, and a layout that fits")
    parser.add_argument("--ranks", type=int, metavar="N", help="for a dry run (default: this machine's GPUs)")
    parser.add_argument("--memory-gb", type=float, metavar="GB", help="of each rank, for a dry run (default: as here)")
    # Every command builds this parser, so the list of settings is made only when the help is asked for.
    format_help = parser.format_help
    parser.format_help = lambda: f"{format_help()}\n{_settings_help()}\n"  # type: ignore[method-assign]


def _settings_help() -> str:
    """List the settings that every task has, and then what each built-in task adds or changes."""
    from sat.rlhf.config import DPOConfig, GRPOConfig, PPOConfig, RewardConfig
    from sat.rlhf.distill_config import DistillConfig, OnPolicyDistillConfig
    from sat.training.config import ClassifyConfig, LanguageConfig, MaskedImageConfig, Seq2SeqConfig, TrainConfig

    tasks = {
        "lm": LanguageConfig,
        "seq2seq": Seq2SeqConfig,
        "classify": ClassifyConfig,
        "mae": MaskedImageConfig,
        "reward": RewardConfig,
        "dpo": DPOConfig,
        "ppo": PPOConfig,
        "grpo": GRPOConfig,
        "distill": DistillConfig,
        "distill on_policy=true": OnPolicyDistillConfig,
    }
    common = _setting_lines(TrainConfig)
    lines = ["settings of every task, with their defaults:", *common.values()]
    for task, config_class in tasks.items():
        lines += ["", f"task={task} adds or changes:"]
        for name, line in _setting_lines(config_class).items():
            if name != "task" and f" {name}=" not in task and line != common.get(name):
                lines.append(line)
    lines += ["", _NOTES]
    return "\n".join(lines)


def _setting_lines(config_class: Any) -> dict[str, str]:
    """Return a line of help for each field: `name=default`, what it means, and its choices if it has few."""
    lines = {}
    for field in dataclasses.fields(config_class):
        default = field.default
        if not (default and isinstance(default, str)):
            default = json.dumps(default, separators=(",", ":"))  # as one would type it: null, true, [0.2,1.0]
        meaning = field.metadata["help"]
        if typing.get_origin(field.type) is typing.Literal:
            meaning += f" [{', '.join(map(str, typing.get_args(field.type)))}]"
        lines[field.name] = f"  {f'{field.name}={default}':<30} {meaning}"
    return lines


def _run(args: argparse.Namespace) -> None:
    from sat.training import config_files, dry_run, setup

    source, overrides = config_source(args)
    config = config_files.read_config(source, overrides)
    if args.dry_run:
        if os.environ.get("RANK", "0") == "0":
            print(*dry_run.report(config, args.ranks, args.memory_gb), sep="\n")
        return
    if args.ranks is not None or args.memory_gb is not None:
        raise ConfigError("--ranks and --memory-gb go with --dry-run. To train on several ranks, use torchrun.")
    has_default_folder = "save" not in config_files.read_settings(source, overrides)
    if config.save is None and os.environ.get("RANK", "0") == "0":
        print("save is not set, so nothing of this run will be kept.", flush=True)
    setup.run(setup.make_task(config), None, gather=False, try_numbered_folders=has_default_folder)


COMMAND = Command(
    "Train a model as a config says. The same command resumes the run.",
    "examples:\n  sat train run.yaml lr=3e-4 mixins.lora.r=4\n"
    "  sat train model=gpt2 train_data=notes.txt seq_length=128 train_iters=20 save=runs/first\n"
    "  sat train run.yaml --dry-run --ranks 8 --memory-gb 80\n"
    "  torchrun --nproc-per-node 4 -m sat train run.yaml zero_stage=1\n"
    "  deepspeed --module sat train run.yaml zero_stage=3",
    _add_arguments,
    _run,
)
