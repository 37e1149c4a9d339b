"""SwissArmyTransformer's command-line flags and seeding functions, for scripts that call `get_args`."""

import argparse
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from sat.config import TransformerConfig, warn_of_misspellings
from sat.errors import ConfigError
from sat.files import read_json
from sat.model.settings import with_full_paths
from sat.mpu.groups import current_accelerator, world_group
from sat.mpu.initialize import get_node_rank, initialize_model_parallel
from sat.training.batches import seed_all
from sat.training.config import TrainConfig

__all__ = [
    "add_data_args",
    "add_evaluation_args",
    "add_model_config_args",
    "add_text_generate_args",
    "add_tokenization_args",
    "add_training_args",
    "get_args",
    "overwrite_args_by_dict",
    "reset_random_seed",
    "set_random_seed",
    "update_args_with_file",
]

#: The sampling flags and their defaults. Only scripts read them.
_SAMPLING = {
    "--temperature": 1.0,
    "--top_k": 0,
    "--top_p": 0.0,
    "--num-beams": 1,
    "--length-penalty": 0.0,
    "--no-repeat-ngram-size": 0,
    "--min-tgt-length": 0,
    "--out-seq-length": 256,
    "--input-source": "interactive",
    "--output-path": "./samples",
    "--max-inference-batch-size": 12,
}
#: Settings of the model whose flags are in the training group.
_RECOMPUTE = ("checkpoint_activations", "checkpoint_num_layers", "checkpoint_skip_layers")
_last_seed: int | None = None


def add_model_config_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add a flag for each setting of the transformer, such as `--num-layers`, and return `parser`."""
    return TransformerConfig.add_flags(parser, skip=_RECOMPUTE)


def add_training_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the flags for a training run's length, learning rate, precision and checkpoints, and return `parser`."""
    group = _add_settings(
        parser,
        "training",
        "seed train_iters batch_size gradient_accumulation_steps fp16 bf16 zero_stage exit_interval lr "
        "lr_decay_style lr_decay_iters lr_decay_ratio warmup weight_decay save_interval log_interval summary_dir wandb "
        "wandb_project_name",
    )
    group.set_defaults(warmup=0.01, save_interval=5000, log_interval=50)
    group.set_defaults(summary_dir="", wandb_project_name="default_project")
    group.add_argument("--epochs", type=_number, help="passes over the data, in place of --train-iters")
    group.add_argument(
        "--mode", default="pretrain", choices=["pretrain", "finetune", "inference"], help="finetune restarts at step 0"
    )
    group.add_argument("--experiment-name", default="MyModel", help="names the run's folder, with the time")
    group.add_argument("--save", help="where to make the run's folder")
    group.add_argument("--load", help="a checkpoint to start or resume from")
    group.add_argument("--force-train", action="store_true", help="load a checkpoint that lacks some weights")
    group.add_argument(
        "--resume-dataloader", action="store_true", help="pass over the data of the loaded checkpoint's iterations"
    )
    group.add_argument("--local_rank", type=int, help="set by the launcher")
    group.add_argument("--distributed-backend", default="nccl", help="no effect: the backend follows from the device")
    group.add_argument("--profiling", type=int, default=-1, help="accepted for old scripts; no effect")
    for flag in ("--no-save-rng", "--no-load-rng", "--save-args"):
        group.add_argument(flag, action="store_true", help="accepted for old scripts; no effect")
    others = set(TransformerConfig.field_names()) - set(_RECOMPUTE)
    return TransformerConfig.add_flags(parser, skip=others, title="recompute")


def add_data_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the flags that name the datasets and say how to split and load them, and return `parser`."""
    group = _add_settings(parser, "data", "train_data split num_workers prefetch_factor")
    group.set_defaults(train_data=None, split="1000,1,1", num_workers=1)
    group.add_argument("--train-data-weights", nargs="+", type=_number, help="the share of each entry in the mixture")
    group.add_argument("--valid-data", nargs="*", help="validation data")
    group.add_argument("--test-data", nargs="*", help="data that is evaluated once, at the end")
    group.add_argument("--iterable-dataset", nargs="?", const=True, default=False, help="the datasets have no length")
    group.add_argument(
        "--iterable-dataset-eval", default="", choices=["", "True", "False"], help="default: as --iterable-dataset"
    )
    group.add_argument("--batch-from-same-dataset", action="store_true", help="refused with several --train-data")
    group.add_argument("--block-size", type=int, default=10000, help="no effect: each epoch is shuffled whole")
    return parser


def add_tokenization_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add `--tokenizer-type`, which `get_tokenizer` reads, and return `parser`."""
    group = parser.add_argument_group("tokenization")
    group.add_argument("--tokenizer-type", default="fake", help="a folder or a model's name, for get_tokenizer")
    return parser


def add_evaluation_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the flags that say how often and on how much data to validate, and return `parser`."""
    group = _add_settings(parser, "evaluation", "eval_interval eval_iters eval_batch_size")
    group.add_argument("--strict-eval", action="store_true", help="evaluate the whole set, once")
    return parser


def add_text_generate_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the sampling flags, such as `--temperature`, which a script passes to its strategy, and return `parser`."""
    group = parser.add_argument_group("sampling", "for the script's own use")
    for flag, default in _SAMPLING.items():
        group.add_argument(flag, type=type(default), default=default)
    group.add_argument("--with-id", action="store_true", help="each line of the input starts with an id")
    group.add_argument("--device", type=int, default=-1, help="the accelerator's number (default: the local rank)")
    return parser


def _add_launcher_args(parser: argparse.ArgumentParser) -> None:
    """Add the flags that DeepSpeed and launchers pass.

    No public function adds them, because a script that combines those takes these from DeepSpeed or adds its own.
    """
    group = parser.add_argument_group("launcher")
    group.add_argument("--deepspeed", action="store_true", help="no effect: --zero-stage decides")
    group.add_argument("--deepspeed_config", "--deepspeed-config", help="its batch size, precision, rate and decay win")
    group.add_argument("--local-rank", type=int, help="set by the launcher")


def get_args(
    args_list: Sequence[str] | None = None, parser: argparse.ArgumentParser | None = None
) -> argparse.Namespace:
    """Parse SwissArmyTransformer's flags, start torch.distributed if a launcher ran the script, and set the seed.

    The result also has `rank`, `world_size`, `local_rank`, `device` and `cuda`.
    """
    parser = parser or argparse.ArgumentParser(description="sat")
    add_model_config_args(parser)
    add_training_args(parser)
    add_evaluation_args(parser)
    add_data_args(parser)
    add_tokenization_args(parser)
    add_text_generate_args(parser)
    _add_launcher_args(parser)
    args = parser.parse_args(args_list)
    if args.iterable_dataset_eval == "":
        args.iterable_dataset_eval = args.iterable_dataset
    else:
        args.iterable_dataset_eval = args.iterable_dataset_eval == "True"
    initialize_model_parallel(args.model_parallel_size)
    world, accelerator = world_group(), current_accelerator()
    args.rank, args.world_size, args.local_rank = world.rank, world.size, get_node_rank()
    args.cuda = accelerator.type == "cuda"
    args.deepspeed = bool(args.deepspeed or args.zero_stage or args.deepspeed_config)
    if accelerator.type == "cpu":
        args.device = "cpu"
    elif args.device < 0:
        args.device = accelerator.index
    else:
        torch.accelerator.set_device_index(args.device)
    set_random_seed(args.seed)
    return args


def _number(text: str) -> int | float:
    """Parse a flag that SwissArmyTransformer takes as an int, and that may have a fraction here."""
    return int(text) if text.isdecimal() else float(text)


def _add_settings(parser: argparse.ArgumentParser, title: str, names: str) -> Any:
    """Add a group with the flags of the `TrainConfig` fields in `names`, which are separated by spaces.

    Only those that SwissArmyTransformer has are added, since any other could clash with a script's own flag.
    """
    others = set(TrainConfig.field_names()) - set(names.split())
    TrainConfig.add_flags(parser, skip=others, title=title)
    return parser._action_groups[-1]


def update_args_with_file(args: argparse.Namespace, path: str | os.PathLike[str]) -> argparse.Namespace:
    """Return a copy of `args` updated from a JSON file. Values named `*_path` are taken as relative to that file."""
    return argparse.Namespace(**vars(args) | with_full_paths(read_json(Path(path)), Path(path).parent))


def overwrite_args_by_dict(
    args: argparse.Namespace, overwrite_args: Mapping[str, Any] | None = None
) -> argparse.Namespace:
    """Set each entry of `overwrite_args` on `args`, and return `args`. A name that looks misspelt gives a warning."""
    warn_of_misspellings(overwrite_args or (), [*vars(args), *TransformerConfig.field_names()])
    vars(args).update(overwrite_args or {})
    return args


def set_random_seed(seed: int | None) -> None:
    """Seed Python, NumPy and torch. None leaves them alone."""
    global _last_seed
    if seed is not None:
        _last_seed = seed
        seed_all(seed)


def reset_random_seed(scale: int = 1) -> None:
    """Seed again with the last `set_random_seed`'s seed times `scale`."""
    if _last_seed is None:
        raise ConfigError("There is no seed to go back to. Call set_random_seed first.")
    seed_all(_last_seed * scale)
