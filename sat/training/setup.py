"""`sat.train`, and what precedes the first step: the ranks, the run's folder, the model, the data, and resuming."""

import copy
import dataclasses
import datetime
import gc
import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sat.data_utils.samples import counted
from sat.errors import ConfigError, listing
from sat.files import user_path
from sat.model import ownership
from sat.model.base_model import BaseModel
from sat.model.mixins.sequence_parallel import check_can_split
from sat.model.pretrained.restoring import make_usable_without_autocast
from sat.model.pretrained.weights import describe_origin, new_adapters
from sat.mpu.failures import watching
from sat.tokenization import clock
from sat.training import checkpoints, custom_optimizer, model_setup, preview, run_folder
from sat.training.batches import seed_all
from sat.training.callbacks import Callback, check_callbacks
from sat.training.config import TrainConfig
from sat.training.config_files import Source, read_config
from sat.training.engines import engine_class
from sat.training.engines.base import ModelInit, ModelSet
from sat.training.identity import Identity, OtherRunError, note_trained
from sat.training.interrupts import exit_for_signal
from sat.training.layout import Layout, create_layout
from sat.training.logging import Console, check_wandb_is_installed
from sat.training.muon_matrices import check_same_matrices
from sat.training.optim import LossScale, set_precision
from sat.training.parameter_counts import describe_parameters
from sat.training.progress import Progress, stored_progress
from sat.training.run_folder import Resumption
from sat.training.task import Task, task_class
from sat.training.trainer import Trainer


def train(
    config: Source | TrainConfig, model: BaseModel | None = None, reward: Any = None, callbacks: Sequence[Callback] = ()
) -> BaseModel:
    """Train as `config` says, and return the model in eval mode. If the `save` folder has a checkpoint, resume it.

    With `keep_best` it has the best step's weights. Under a launcher such as torchrun, every rank must call this.

    Args:
        config: A dict of settings, the path of a YAML or JSON file, or a `TrainConfig`.
        model: A model to train in place, instead of the one that the config names.
        reward: For PPO and GRPO, instead of the config's: a model, `reward(prompts, responses)` giving a number for
            each, or a list of those.
        callbacks: Instances of `sat.training.Callback`, which are called in this order at each event of the run.
    """
    check_callbacks(callbacks)
    if not isinstance(model, BaseModel | None):
        raise ConfigError(
            f"model must be a BaseModel, not a {type(model).__name__}. from_pretrained returns (model, args)."
        )
    tensor_size = 1 if model is None else model.transformer.parallel_group.size
    task = make_task(read_config(config, tensor_size=tensor_size, saves_by_default=False))
    if reward is not None:
        task.set_reward(reward)
    return run(task, model, callbacks=callbacks)


def make_task(config: TrainConfig) -> Task:
    """Build the task that the config names."""
    return task_class(config.task).for_config(config)


def run(
    task: Task,
    model: BaseModel | None,
    *,
    gather: bool = True,
    first_step: int = 0,
    loaded: Resumption | None = None,
    try_numbered_folders: bool = False,
    callbacks: Sequence[Callback] = (),
) -> BaseModel:
    """Set up the task's run, train it, and return the model. `sat.train`, `sat train` and `training_main` end up here.

    Args:
        model: A model to train in place, or None to build the config's.
        gather: If False, a model that ZeRO-3, FSDP or a pipeline has sharded stays so, and cannot be used.
        first_step: The step that a new run counts on from.
        loaded: The checkpoint that the config's `load` names, if the caller has found and verified it already.
        try_numbered_folders: If `save` holds another run, try the same name with -2, -3 and so on.
    """
    config = copy.copy(task.config)  # as it is before the task fills in any setting
    model_setup.check_config(config, has_model=model is not None)
    check_wandb_is_installed(config)
    if config.has_custom_optimizer:
        custom_optimizer.find_factory(config)  # a misspelt name is an error before anything loads
    engine = engine_class(config)
    layout = create_layout(config, _tensor_parallel_size(config, model), engine.needs_backend)
    # The watch for failures ends first, so that the other ranks hear of one at once, and the log gets its true cause.
    with ExitStack() as stack, watching(datetime.timedelta(seconds=config.distributed_timeout)) as watch:
        engine.check_environment(config, layout)
        for number in itertools.count(2):
            folder = task.config.run_folder
            console, resumption = _open_folder(task, layout, stack, loaded)
            if watch is not None:
                watch.log = console.note
            try:
                trainer = _create_trainer(task, model, layout, console, resumption, first_step, callbacks)
                break
            except OtherRunError as error:
                if not try_numbered_folders or resumption is None or resumption.folder != folder:
                    raise
                console.say(f"{error.finding} So this run goes to {config.save}-{number}.")
            stack.close()
            task = make_task(copy.copy(config))
            task.config.force_fields(save=f"{config.save}-{number}")

        stack.callback(trainer.close)
        try:
            received_signal = trainer.train()
        except BaseException:
            note_trained(trainer.model, failed_in=folder)
            raise
        note_trained(trainer.model, failed_in=None)
        if not received_signal:
            trainer.release(gather)
            if gather and model is None:
                make_usable_without_autocast(trainer.model)
            if folder is not None and trainer.progress.step:
                console.say(f"Step {trainer.progress.step} is in {folder}.")
            if trainer.best_step.best is not None and trainer.best_step.best.last_step is not None:
                console.say(trainer.best_step.describe())
    if received_signal:
        exit_for_signal(received_signal)
    return trainer.model


def _tensor_parallel_size(config: TrainConfig, model: BaseModel | None) -> int:
    if model is None:
        return config.model_parallel_size or 1
    size = model.transformer.parallel_group.size
    if config.model_parallel_size not in (None, size):
        raise ConfigError(
            f"model_parallel_size is {config.model_parallel_size}, but the model that you passed is split {size} ways. "
            f"Load it with overwrite_args={{'model_parallel_size': {config.model_parallel_size}}}."
        )
    return size


def _open_folder(
    task: Task, layout: Layout, stack: ExitStack, loaded: Resumption | None
) -> tuple[Console, Resumption | None]:
    """Lock the run's folder and open its log, both until `stack` closes, and find the checkpoint to resume from."""
    folder, world = task.config.run_folder, layout.world
    if folder is not None:
        if task.config.keep_best:
            world.on_first(lambda: run_folder.check_best_is_free(folder))
        task_files = [*task.output_files, *task.extra_plots]
        world.on_first(lambda: stack.enter_context(run_folder.claimed(folder, task_files)))
    console = stack.enter_context(Console(folder, world.rank))
    return console, world.on_first(lambda: _find_resumption(folder, task.config.load, loaded))


def _find_resumption(folder: Path | None, load: str | None, loaded: Resumption | None) -> Resumption | None:
    """Return the last checkpoint in the run's own folder, or else that of the run which `load` names."""
    found = None
    if folder is not None:
        # Reuse the loaded checkpoint, so that it is not verified twice.
        if loaded is not None and loaded.is_latest_in(folder):
            return dataclasses.replace(loaded, folder=folder)
        found = run_folder.find_resumption(folder)
    if found is None and load is not None:
        found = loaded or run_folder.loaded_run(user_path(load))
    return found


def _create_trainer(
    task: Task,
    passed: BaseModel | None,
    layout: Layout,
    console: Console,
    resumption: Resumption | None,
    first_step: int,
    callbacks: Sequence[Callback],
) -> Trainer:
    """Get the models and the data ready, restore the checkpoint if there is one, and print a summary of the run."""
    config, world = task.config, layout.world
    identity = Identity(task, layout, resumption)
    progress = Progress(first_step, scale=LossScale.start(config))
    if resumption is not None:
        check_same_matrices(config, resumption.state["config"])
        task.prepare_resume(resumption.state["task"])
        task.version_1_step = identity.version_1_step()

    with model_setup.restored_on_error(passed), clock.on_day(identity.first_day):
        model = _get_model(task, passed, layout, resumption, identity)
        engine_class(config).check_model(model, config)
        check_can_split(model, layout.sequence.size)
        world.together(lambda: task.open_data(model))
        identity.check_data()
        with engine_class(config).building_extra_models():
            task.add_models(model)
        identity.check_inputs()
        if resumption is not None:
            progress = stored_progress(resumption, config, layout)
            task.load_state_dict(resumption.state["task"])
            world.together(lambda: checkpoints.restore_extra_models(ModelSet(model, task), resumption, layout.tensor))
            if passed is not None:  # last of all, since it cannot be undone
                has_attributes = resumption.state.get("version") != 1
                checkpoints.load_weights(model, resumption.folder, resumption.tag, with_attributes=has_attributes)

    summary = _describe_run(model, task, layout)  # before an engine shards the model
    if passed is None and resumption is None:
        summary += _describe_starting_weights(model, task)
    trainer = Trainer(model, task, layout, console, progress, identity, resumption, callbacks)
    summary += trainer.engine.module.split_models.describe()
    if resumption is not None:
        world.together(lambda: checkpoints.restore_optimizer(trainer.engine, resumption))
        summary += _describe_resumption(resumption, trainer)
        if resumption.folder == config.run_folder:
            if names := world.on_first(resumption.set_damaged_aside):
                summary.append(f"The damaged steps are kept as {listing(names)}.")
            state = resumption.state | {"best": trainer.best_step.state_dict()}
            # A run that was killed just after its last save may not have done this.
            world.on_first(lambda: run_folder.tidy(resumption.folder, state, config.keep_last))
    if not trainer.is_finished:
        steps, samples = counted(trainer.steps, "step"), counted(trainer.global_batch, "sample")
        summary.append(f"{steps} of {samples}, at a peak learning rate of {config.lr:.3g}.")
    console.say("\n".join(summary))
    return trainer


# The model


def _get_model(
    task: Task, passed: BaseModel | None, layout: Layout, resumption: Resumption | None, identity: Identity
) -> BaseModel:
    """Return the model to train: the one that was passed, the one in the checkpoint, or the config's."""
    config = task.config
    if config.zero_init and passed is not None:
        raise ConfigError("zero_init shards a model as it is built, so it needs the model in the config.")
    init = engine_class(config).model_init(config, layout)
    if passed is None and resumption is not None:
        if identity.needs_starting_model():
            # It is built only to be compared, so it gets a task of its own, and is gone before the run's is loaded.
            own_init = engine_class(config).model_init(config, layout)
            _starting_model(copy.copy(task), None, layout, identity, own_init, offline=True)
            gc.collect()
        seed_all(config.seed)
        with init.building():
            model = model_setup.load_step(resumption.folder, resumption.tag, layout.tensor.size)
            model_setup.prepare_resumed(model, config, task, identity.trained)
        identity.check_tokenizer(model)
    else:
        model = _starting_model(task, passed, layout, identity, init, offline=False)
    set_precision(model, config)
    init.finish(model)
    return model


def _starting_model(
    task: Task, passed: BaseModel | None, layout: Layout, identity: Identity, init: ModelInit, offline: bool
) -> BaseModel:
    """Return the model as it is before the first step. When resuming, raise if the run began with another one."""
    config, as_version_1 = task.config, identity.freezes_as_version_1
    has_random_weights = passed is None and model_setup.is_new_model(config)  # random weights must all train
    seed_all(config.seed)
    with init.building():
        model = passed
        if model is None:
            model = model_setup.build_model(config, task, layout.tensor.size, offline=offline)
        version_1_step = task.version_1_step if as_version_1 and model.provenance.origin is not None else None
        if version_1_step is not None:
            model_setup.revert_to_version_1_loading(model, version_1_step)
        model_setup.prepare(model, config, task, adapters_train_alone=not (as_version_1 or has_random_weights))
        if version_1_step is not None:
            model_setup.train_exactly(model, identity.trained)
    identity.check_model(model, task, is_passed=passed is not None)
    return model


# The summary that a run prints


def _describe_run(model: BaseModel, task: Task, layout: Layout) -> list[str]:
    config = task.config
    precision = next((name for name in ("bf16", "fp16") if getattr(config, name)), "fp32")
    lines = [
        f"{describe_parameters(model, layout.tensor.size)}, in {precision} on {layout.device.type}; "
        f"{engine_class(config).describe(config)}, {layout.describe()}."
    ]
    for part, datasets in task.datasets.items():
        lines += [f"{part}: {dataset.describe()}" for dataset in datasets if hasattr(dataset, "describe")]
    lines += preview.first_sample(task, model.tokenizer)
    if task.extra_models:
        lines.append(_describe_extra_models(model, task))
    return lines


def _describe_extra_models(model: BaseModel, task: Task) -> str:
    """Say how many parameters each extra model adds to those of the models before it."""
    counted = {id(parameter) for parameter in model.parameters()}
    phrases = []
    for name, extra in task.extra_models.items():
        sizes = ownership.unsharded_sizes(extra)
        added = sum(size for key, size in sizes.items() if key not in counted)
        phrases.append(f"the {name} {added:,} of {sum(sizes.values()):,}")
        counted.update(sizes)
    return f"Parameters that are not shared: {'; '.join(phrases)}."


def _describe_starting_weights(model: BaseModel, task: Task) -> list[str]:
    config, origin = task.config, model.provenance.origin
    lines = [describe_origin(model, origin)] if origin else []
    # Whoever names an adapter in the config, or has the task add one, expects the rest to be frozen.
    names_adapter = any(getattr(model.get_mixin(name), "is_adapter", False) for name in config.mixins or ())
    expects_frozen = names_adapter or config.chooses_what_trains or (origin and new_adapters(model, origin))
    if not expects_frozen and model_setup.has_frozen_weights(model, task):
        lines.append("The weights that were frozen in the checkpoint stay frozen. train_only: '*' trains them all.")
    return lines


def _describe_resumption(resumption: Resumption, trainer: Trainer) -> list[str]:
    lines = [f"Resuming from step {resumption.tag} of {resumption.folder}."]
    if trainer.is_finished:
        lines[0] += " The run is already finished."

    changes = []
    if resumption.state.get("global_batch") != trainer.global_batch:
        changes.append(f"the global batch {resumption.state.get('global_batch')} -> {trainer.global_batch}")
    before = run_folder.as_record(resumption.state["config"])
    for key, now in run_folder.as_record(vars(trainer.config)).items():
        if before.get(key, now) != now:
            changes.append(f"{key} {before[key]!r} -> {now!r}")
    if changes:
        heading = "Changed" if trainer.positions else "No step is left, so these have no effect"
        lines.append(f"{heading}: {'; '.join(changes)}.")

    if "best" in resumption.state and trainer.config.keep_best:
        best_step = resumption.state["best"]["step"]
        if resumption.state["best"]["is_kept"] and best_step != trainer.best_step.kept_step:
            lines.append(f"{trainer.folder} lacks the best step, {best_step}, so the search for one starts again.")
    for tag, faults in resumption.damaged.items():
        lines.append(f"Warning: step {tag} is damaged, so the run goes back to step {resumption.tag}: {faults}.")
    return lines
