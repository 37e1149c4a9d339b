"""SwissArmyTransformer's `training_main`, which turns a script's arguments into a config and a task for the trainer."""

import argparse
import datetime
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from sat.compat.forward_step import ForwardStepTask
from sat.compat.model_io import load_checkpoint
from sat.compat.plain_module import as_model, models_in, parallel_size
from sat.compat.wrapped import Wrapped
from sat.errors import ConfigError
from sat.files import user_path
from sat.mpu.failures import watching
from sat.mpu.groups import world_group
from sat.mpu.initialize import get_data_parallel_world_size, initialize_model_parallel
from sat.training import run_folder, setup
from sat.training.config import TrainConfig
from sat.training.engines import deepspeed_json

#: The flags that are `TrainConfig` fields of the same name and meaning.
_SHARED_FLAGS = (
    "seed train_iters epochs batch_size gradient_accumulation_steps fp16 bf16 zero_stage deepspeed_config "
    "exit_interval lr lr_decay_style lr_decay_iters lr_decay_ratio warmup weight_decay save_interval log_interval "
    "wandb wandb_project_name train_data train_data_weights valid_data test_data num_workers prefetch_factor "
    "eval_interval eval_iters eval_batch_size"
)


def training_main(
    args: argparse.Namespace,
    model_cls: Any,
    forward_step_function: Callable[..., Any],
    create_dataset_function: Callable[..., Any],
    handle_metrics_function: Callable[..., Any] | None = None,
    init_function: Callable[..., Any] | None = None,
    collate_fn: Callable[..., Any] | None = None,
    forward_step_eval: Callable[..., Any] | None = None,
) -> Wrapped:
    """Train a model with a script's own callbacks, and return it in eval mode, wrapped as DeepSpeed would wrap it.

    `model_cls` is a class, which is called with `args`, or any built module. `create_dataset_function(path, args)`
    returns a dataset. `forward_step_function(data_iterator, model, args, timers)` returns a loss and a dict of metrics.
    `init_function(args, model)` runs after `args.load` is loaded, and before the optimizer is made.
    """
    if getattr(args, "mode", "pretrain") == "inference":
        raise ConfigError("--mode is inference, so there is nothing to train. Use pretrain or finetune.")
    _refuse_unsupported_batching(args)
    model_cls = model_cls.module if isinstance(model_cls, Wrapped) else model_cls
    is_built = isinstance(model_cls, nn.Module)
    if is_built and models_in(model_cls):
        initialize_model_parallel(parallel_size(model_cls))
    else:
        initialize_model_parallel(getattr(args, "model_parallel_size", 1))
    with watching():  # the script's own functions may fail on one rank before the run starts
        load = getattr(args, "load", None)
        is_resuming = bool(load) and getattr(args, "mode", "pretrain") == "pretrain"
        source = user_path(str(load))
        # A folder that the trainer wrote resumes exactly. Any other checkpoint gives only weights and an iteration.
        has_run_state = is_resuming and any(
            (source / name).is_file() for name in (run_folder.RUN_FILE, run_folder.STATE_FILE)
        )
        run = world_group().on_first(lambda: run_folder.loaded_run(source)) if has_run_state else None
        task = ForwardStepTask(
            _train_config(args, is_resuming, has_run_state),
            args,
            forward_step=forward_step_function,
            create_dataset=create_dataset_function,
            handle_metrics=handle_metrics_function,
            collate=collate_fn,
            forward_step_eval=forward_step_eval,
        )
        task.create_datasets()
        module = model_cls if is_built else model_cls(args)
        model = as_model(module, "training_main")
        if run:
            args.iteration = int(run.tag)
        elif load:
            args.iteration = load_checkpoint(module, args)
        else:
            args.iteration = 0
        if not has_run_state and getattr(args, "resume_dataloader", False):
            samples_per_step = args.batch_size * args.gradient_accumulation_steps * get_data_parallel_world_size()
            task.skipped = args.iteration * samples_per_step
        if not has_run_state and args.iteration >= (task.config.train_iters or math.inf):
            raise ConfigError(
                f"{load} is at iteration {args.iteration}, so --train-iters {task.config.train_iters} leaves nothing "
                "to do. Raise it, or count from 0 with --mode finetune."
            )
        if init_function is not None:
            init_function(args, module)
        if run:  # load after `init_function`, because the checkpoint includes the mixins that it adds
            load_checkpoint(module, args, specific_iteration=run.tag)
        if hasattr(module, "disable_untrainable_params"):
            module.disable_untrainable_params()
        setup.run(task, model, first_step=args.iteration, loaded=run)
        return Wrapped(module).eval()


def _refuse_unsupported_batching(args: argparse.Namespace) -> None:
    if getattr(args, "iterable_dataset", False) == "custom":
        raise ConfigError(
            "--iterable-dataset custom is not supported. Have the dataset yield samples, and pass --iterable-dataset."
        )
    if getattr(args, "batch_from_same_dataset", False) and len(getattr(args, "train_data", None) or ()) > 1:
        raise ConfigError(
            "--batch-from-same-dataset is not supported: a batch mixes all of --train-data. Drop the flag, or build "
            "the batches in one iterable dataset."
        )


def _train_config(args: argparse.Namespace, is_resuming: bool, has_run_state: bool) -> TrainConfig:
    """Build the trainer's config from a script's `args`.

    It also writes the run's folder and the final batch size, precision and learning rate back to `args`, where scripts
    read them.
    """
    values = {name: getattr(args, name) for name in _SHARED_FLAGS.split() if getattr(args, name, None) is not None}
    values |= {"clip_grad": 0.1, "load": args.load if has_run_state else None}
    if "seed" in values:  # scripts add the rank to it, but the ranks must agree on the order of the data
        values["seed"] = world_group().gather_objects(values["seed"])[0]
    if "train_iters" not in values and "epochs" not in values:
        values["train_iters"] = args.train_iters = 10000
    if not (values.get("valid_data") or getattr(args, "iterable_dataset", False)):
        shares = getattr(args, "split", "1000,1,1").split(",")
        values["split"] = ",".join(shares[:2] if values.get("test_data") else shares[:3])
    if getattr(args, "device", None) == "cpu":
        values["device"] = "cpu"
    if getattr(args, "strict_eval", False):
        values["eval_iters"] = 0
    if getattr(args, "save", None):
        _choose_run_folder(args, is_resuming)
        values["save"] = args.save
    if getattr(args, "summary_dir", None):
        values["summary_dir"] = str(Path(args.summary_dir, "runs", getattr(args, "experiment_name", "MyModel")))
    config = TrainConfig.from_dict(deepspeed_json.absorb(values, get_data_parallel_world_size(), json_wins=True))
    for name in ("batch_size", "gradient_accumulation_steps", "fp16", "bf16", "lr", "weight_decay", "zero_stage"):
        setattr(args, name, getattr(config, name))
    return config


def _choose_run_folder(args: argparse.Namespace, is_resuming: bool) -> None:
    """Point `args.save` at the run's own folder, which is named after the resumed one or the experiment and time."""
    parent = user_path(args.save)
    if is_resuming:
        args.experiment_name = user_path(args.load).resolve().name
        args.save = str(parent / args.experiment_name)
        return
    name = f"{getattr(args, 'experiment_name', 'MyModel')}-{datetime.datetime.now():%m-%d-%H-%M}"
    folder, number = parent / name, 1
    while folder.exists():  # a second run within the minute must not resume the first
        number += 1
        folder = parent / f"{name}-{number}"
    # The ranks' clocks may differ, so all take the first one's choice.
    args.experiment_name, args.save = world_group().gather_objects((name, str(folder)))[0]
