"""SwissArmyTransformer's `training_main`. It turns its arguments into a config and a task, and has no loop."""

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
from sat.training import launch
from sat.training.config import TrainConfig
from sat.training.engines import deepspeed_json
from sat.training.records import run_folder

#: The flags that are settings of the same name and meaning.
_SAME = (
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
    """Train `model_cls`, a class or any built module. The result is the model, which is also at `.module`."""
    if getattr(args, "mode", "pretrain") == "inference":
        raise ConfigError("--mode is inference, so there is nothing to train. Use pretrain or finetune.")
    _refuse_other_batches(args)
    model_cls = model_cls.module if isinstance(model_cls, Wrapped) else model_cls
    is_built = isinstance(model_cls, nn.Module)
    if is_built and models_in(model_cls):
        initialize_model_parallel(parallel_size(model_cls))
    else:
        initialize_model_parallel(getattr(args, "model_parallel_size", 1))
    with watching():  # the script's own functions may fail on one rank before the run starts
        load = getattr(args, "load", None)
        continues = bool(load) and getattr(args, "mode", "pretrain") == "pretrain"
        source = user_path(str(load))
        is_run = continues and any((source / name).is_file() for name in (run_folder.RUN_FILE, run_folder.STATE_FILE))
        run = world_group().on_first(lambda: run_folder.loaded_run(source)) if is_run else None
        task = ForwardStepTask(
            _config(args, continues, is_run),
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
        args.iteration = int(run.tag) if run else load_checkpoint(module, args) if load else 0
        if not is_run and getattr(args, "resume_dataloader", False):
            samples_per_step = args.batch_size * args.gradient_accumulation_steps * get_data_parallel_world_size()
            task.skipped = args.iteration * samples_per_step
        if not is_run and args.iteration >= (task.config.train_iters or math.inf):
            raise ConfigError(
                f"{load} is at iteration {args.iteration}, so --train-iters {task.config.train_iters} leaves nothing "
                "to do. Raise it, or count from 0 with --mode finetune."
            )
        if init_function is not None:
            init_function(args, module)
        if run:  # only now, since the run's checkpoint has what init_function adds
            load_checkpoint(module, args, specific_iteration=run.tag)
        if hasattr(module, "disable_untrainable_params"):
            module.disable_untrainable_params()
        launch.run(task, model, first_step=args.iteration, loaded=run)
        return Wrapped(module).eval()


def _refuse_other_batches(args: argparse.Namespace) -> None:
    if getattr(args, "iterable_dataset", False) == "custom":
        raise ConfigError(
            "--iterable-dataset custom is not supported. Have the dataset yield samples, and pass --iterable-dataset."
        )
    if getattr(args, "batch_from_same_dataset", False) and len(getattr(args, "train_data", None) or ()) > 1:
        raise ConfigError(
            "--batch-from-same-dataset is not supported: a batch mixes all of --train-data. Drop the flag, or build "
            "the batches in one iterable dataset."
        )


def _config(args: argparse.Namespace, continues: bool, is_run: bool) -> TrainConfig:
    """This also brings `args` up to date, since scripts read the folder and the precision there."""
    values = {name: getattr(args, name) for name in _SAME.split() if getattr(args, name, None) is not None}
    values |= {"clip_grad": 0.1, "load": args.load if is_run else None}
    if "seed" in values:  # scripts add the rank to it, but the ranks must agree on the order of the data
        values["seed"] = world_group().gather_objects(values["seed"])[0]
    if "train_iters" not in values and "epochs" not in values:
        values["train_iters"] = args.train_iters = 10000
    if not (values.get("valid_data") or getattr(args, "iterable_dataset", False)):
        values["split"] = ",".join(getattr(args, "split", "1000,1,1").split(",")[: 2 if values.get("test_data") else 3])
    if getattr(args, "device", None) == "cpu":
        values["device"] = "cpu"
    if getattr(args, "strict_eval", False):
        values["eval_iters"] = 0
    if getattr(args, "save", None):
        # The ranks' clocks may differ.
        stamp = world_group().gather_objects(f"{datetime.datetime.now():%m-%d-%H-%M}")[0]
        home = user_path(args.save)
        name = (
            user_path(args.load).resolve().name
            if continues
            else f"{getattr(args, 'experiment_name', 'MyModel')}-{stamp}"
        )
        args.experiment_name, args.save = name, str(home / name if continues else _unused(home / name))
        values["save"] = args.save
    if getattr(args, "summary_dir", None):
        values["summary_dir"] = str(Path(args.summary_dir, "runs", getattr(args, "experiment_name", "MyModel")))
    config = TrainConfig.from_dict(deepspeed_json.absorb(values, get_data_parallel_world_size(), json_wins=True))
    for name in ("batch_size", "gradient_accumulation_steps", "fp16", "bf16", "lr", "weight_decay", "zero_stage"):
        setattr(args, name, getattr(config, name))
    return config


def _unused(folder: Path) -> Path:
    """A second run within the minute must not resume the first."""
    names = (folder.with_name(f"{folder.name}-{number}") if number > 1 else folder for number in range(1, 1 << 20))
    return world_group().gather_objects(next(name for name in names if not name.exists()))[0]
