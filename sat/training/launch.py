"""From a config to a trained model: the checks, the model, the data, and a run to resume."""

import copy
import dataclasses
import datetime
import gc
import itertools
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sat.checkpoint.folders import SatFolder
from sat.errors import CheckpointError, ConfigError, listing
from sat.files import user_path
from sat.model.base_model import BaseModel
from sat.model.pretrained import weights
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.pretrained.weights import describe_origin
from sat.mpu.failures import watching
from sat.mpu.sharded import shape_of, shard_specs
from sat.ops.quantized import quantized_size
from sat.training import building, layout, run_attributes
from sat.training.config import TrainConfig
from sat.training.config_files import read_settings
from sat.training.engines import deepspeed_json
from sat.training.engines.deepspeed_setup import ZeroInit, import_deepspeed
from sat.training.engines.stages import layer_spans
from sat.training.identity import Identity, OtherRunError, note_trained
from sat.training.interrupts import leave
from sat.training.members import Members
from sat.training.records import checkpoints, run_folder
from sat.training.records.console import Console
from sat.training.records.metrics import check_sinks
from sat.training.records.progress import Progress
from sat.training.records.run_folder import Resumption
from sat.training.schedule import LossScale
from sat.training.seeding import seed_all
from sat.training.tasks.task import Task, task_class
from sat.training.trainer import Trainer

Source = Mapping[str, Any] | str | os.PathLike[str]


def train(config: Source | TrainConfig, model: BaseModel | None = None, reward: Any = None) -> BaseModel:
    """Train as `config` says, a dict or the path of a YAML file, and return the model in eval mode.

    A given `model` replaces the config's, and is trained in place. Under a launcher every rank must call this.
    For PPO, `reward` replaces the config's: `reward(prompts, responses)` giving a number for each, or a model.
    """
    if not isinstance(model, BaseModel | None):
        raise ConfigError(
            f"model must be a BaseModel, not a {type(model).__name__}. from_pretrained returns (model, args)."
        )
    if isinstance(config, TrainConfig):  # its task may have further settings, and its DeepSpeed JSON is still unread
        values = vars(config)
        config = {f.name: values[f.name] for f in dataclasses.fields(config) if values[f.name] != f.default}
        config["task"] = values["task"]  # a subclass has its own default
    tensor_size = 1 if model is None else model.transformer.parallel_group.size
    settings = read_config(config, tensor_size=tensor_size, saves_by_default=False)
    task = make_task(settings)
    if reward is not None:
        task.take_reward(reward)
    return run(task, model)


def make_task(config: TrainConfig) -> Task:
    return task_class(config.task).for_config(config)


def read_config(
    source: Source, overrides: Iterable[str] = (), tensor_size: int = 1, saves_by_default: bool = True
) -> TrainConfig:
    """`tensor_size` holds if the config names none. A command saves by default, since it returns no model."""
    given = read_settings(source, overrides, saves_by_default=saves_by_default)
    values = {key: value for key, value in given.items() if value is not None}
    try:
        cls = task_class(values.get("task", "lm")).config_class
        _refuse_model_settings(cls, values)
        if callable(values.get("reward")):
            raise ConfigError("A config names its reward. Pass a function or a model as sat.train(config, reward=...).")
        sizes = cls.from_dict({key: values[key] for key in values if key in _SIZES or key not in cls.field_names()})
        replicas = max(1, layout.world_size() // ((sizes.model_parallel_size or tensor_size) * sizes.stages))
        return cls.from_dict(_with_rate(cls, deepspeed_json.absorb(values, replicas), replicas))
    except ConfigError as error:
        raise error if isinstance(source, Mapping) else ConfigError(f"{source}: {error}") from None


_SIZES = ("model_parallel_size", "pipeline_parallel_size", "layers_per_stage")


def _refuse_model_settings(cls: type[TrainConfig], values: Mapping[str, Any]) -> None:
    for key in (key for key in values if key not in cls.field_names() and key in cls._model_config.field_names()):
        raise ConfigError(f"{key} is a setting of the model. Put it under model, or pass model.{key}={values[key]}.")


def _with_rate(cls: type[TrainConfig], values: dict[str, Any], replicas: int) -> dict[str, Any]:
    """With the `lr` that `base_lr` stands for in its place."""
    if "base_lr" not in values:
        return values
    if "lr" in values:
        raise ConfigError("lr and base_lr say the same thing. Set only one.")
    given = cls.from_dict(
        {k: values[k] for k in ("base_lr", "batch_size", "gradient_accumulation_steps") if k in values}
    )
    rate = (given.base_lr or 0) * given.batch_size * given.gradient_accumulation_steps * replicas / 256
    return {key: value for key, value in values.items() if key != "base_lr"} | {"lr": rate}


def run(
    task: Task,
    model: BaseModel | None,
    *,
    gather: bool = True,
    first_step: int = 0,
    loaded: Resumption | None = None,
    numbers_folder: bool = False,
) -> BaseModel:
    """Without `gather`, what ZeRO-3 or a pipeline has divided stays so, and the returned model cannot run.

    `loaded` is the checkpoint that the config's `load` names, from a caller that has verified it already.
    With `numbers_folder`, if `save` holds another run, this one tries the same name with -2, -3 and so on.
    """
    config = copy.copy(task.config)  # as it is before the task settles anything
    building.check_recipes(config, model is not None)
    check_sinks(config)
    ranks = layout.start(config, _tensor_size(config, model))
    # The watch ends first, so that the others hear of a failure at once, and the log gets its true cause.
    with ExitStack() as stack, watching(datetime.timedelta(seconds=config.distributed_timeout)) as watch:
        if config.zero_stage:
            import_deepspeed(config, ranks.device)
        for number in itertools.count(2):
            folder = task.config.run_folder
            console, resumption = _open_folder(task.config, ranks, stack, loaded)
            if watch is not None:
                watch.log = console.note
            try:
                trainer = _ready_trainer(task, model, ranks, console, resumption, first_step)
                break
            except OtherRunError as error:
                if not numbers_folder or resumption is None or resumption.folder != folder:
                    raise
                console.say(f"{error.finding} So this run goes to {config.save}-{number}.")
            stack.close()
            task = make_task(copy.copy(config))
            task.config.force_fields(save=f"{config.save}-{number}")
        stack.callback(trainer.close)
        try:
            received = trainer.run()
        except BaseException:
            note_trained(trainer.model, failed_in=folder)
            raise
        note_trained(trainer.model, failed_in=None)
        if not received:
            trainer.release(gather)
            if folder is not None and trainer.progress.step:
                console.say(f"Step {trainer.progress.step} is in {folder}.")
    if received:
        leave(received)
    return trainer.model


def _open_folder(
    config: TrainConfig, ranks: layout.Layout, stack: ExitStack, loaded: Resumption | None
) -> tuple[Console, Resumption | None]:
    """Claim the run's folder and open its log, both until `stack` closes, and find the step to resume from."""
    folder = config.run_folder
    ranks.world.on_first(lambda: folder and stack.enter_context(run_folder.claimed(folder)))
    console = stack.enter_context(Console(folder, ranks.world.rank))
    return console, ranks.world.on_first(lambda: _find_resumption(folder, config.load, loaded))


def _ready_trainer(
    task: Task,
    model: BaseModel | None,
    ranks: layout.Layout,
    console: Console,
    resumption: Resumption | None,
    first_step: int,
) -> Trainer:
    config, folder, world, is_built = task.config, task.config.run_folder, ranks.world, model is None
    identity = Identity(task, ranks, resumption)
    progress = Progress(first_step, scale=LossScale.start(config))
    if resumption is not None:
        task.recall_state(resumption.state["task"])
        task.version_1_step = identity.version_1_step()
    with building.undone_on_error(model):
        model = _ready_model(task, model, ranks, resumption, identity)
        if config.stages > 1:
            layer_spans(model, config)  # refuses what cannot be cut, before the data is read
        world.together(lambda: task.open_data(model))
        identity.take_data()
        roles = task.add_roles(model)
        identity.take_roles()
        if resumption is not None:
            progress = _stored_progress(resumption, task, ranks.is_first)
            members = Members(model, task.role_models, task.unsaved_roles)
            world.together(lambda: checkpoints.restore_roles(members, resumption.folder, resumption.tag, ranks.tensor))
            if not is_built:  # last of all, since nothing can take it back
                _copy_weights(model, ranks, resumption)
    summary = _describe(model, task, ranks) + roles
    if is_built and resumption is None:
        summary += _describe_start(model, task)
    is_saved = resumption is not None and resumption.folder == folder
    stretches = [] if resumption is None else resumption.stretches
    trainer = Trainer(model, task, ranks, console, progress, identity, stretches, is_saved)
    if resumption is not None:
        world.together(lambda: checkpoints.restore(trainer.engine, resumption.folder, resumption.tag))
        summary += _describe_resumption(resumption, trainer)
        if is_saved and (names := world.on_first(resumption.set_damaged_aside)):
            summary += [f"The damaged steps are kept as {listing(names)}."]
    if not trainer.is_finished:
        summary += [f"{trainer.steps:,} steps of {trainer.global_batch:,} samples, at a peak rate of {config.lr:.3g}."]
    console.say("\n".join(summary))
    if folder is not None and is_saved:  # a run that was killed after its last save may not have done this
        world.on_first(lambda: run_folder.prune(folder, progress.step, config.keep_last))
    return trainer


def _tensor_size(config: TrainConfig, model: BaseModel | None) -> int:
    own = None if model is None else model.transformer.parallel_group.size
    if own is not None and config.model_parallel_size not in (None, own):
        raise ConfigError(
            f"model_parallel_size is {config.model_parallel_size}, but the model that you passed is split {own} ways. "
            f"Load it with overwrite_args={{'model_parallel_size': {config.model_parallel_size}}}."
        )
    return own or config.model_parallel_size or 1


def _find_resumption(folder: Path | None, load: str | None, loaded: Resumption | None) -> Resumption | None:
    if folder is not None and loaded is not None and loaded.is_last_of(folder):
        return dataclasses.replace(loaded, folder=folder)
    found = None if folder is None else run_folder.find_resumption(folder)
    if found is None and load is not None:
        found = loaded or run_folder.loaded_run(user_path(load))
    return found


def _ready_model(
    task: Task, model: BaseModel | None, ranks: layout.Layout, resumption: Resumption | None, identity: Identity
) -> BaseModel:
    config = task.config
    if config.zero_init and model is not None:
        raise ConfigError("zero_init divides a model as it is built, so it needs the model in the config.")
    if model is None and resumption is not None and identity.needs_configs_model():
        # It is built only to be compared, so it gets a task of its own, and is gone before the run's is loaded.
        _starting_model(copy.copy(task), None, ranks, identity, offline=True)
        gc.collect()
    if model is None and resumption is not None:
        zero_init = ZeroInit(config, ranks) if config.zero_init else None
        seed_all(config.seed)
        with zero_init.building() if zero_init else ExitStack():
            model = building.load_run(resumption.folder, resumption.tag, ranks.tensor.size)
            building.prepare_resumed(model, config, task, identity.trained)
        identity.check_tokenizer(model)
    else:
        model, zero_init = _starting_model(task, model, ranks, identity, offline=False)
    building.set_precision(model, config)
    if zero_init is not None:
        zero_init.check(model)
    return model


def _starting_model(
    task: Task, passed: BaseModel | None, ranks: layout.Layout, identity: Identity, offline: bool
) -> tuple[BaseModel, ZeroInit | None]:
    """The model as a first start has it, with what has divided it. A resumed run refuses it if it is another."""
    config, as_version_1 = task.config, identity.freezes_as_version_1
    is_built_anew = passed is None and building.is_new_model(config)  # its random weights must all train
    zero_init = ZeroInit(config, ranks) if config.zero_init else None
    seed_all(config.seed)
    with zero_init.building() if zero_init else ExitStack():
        model = passed
        if model is None:
            model = building.build_model(config, task, ranks.tensor.size, offline=offline)
        step = task.version_1_step if as_version_1 and model.provenance.origin is not None else None
        if step is not None:
            building.as_version_1_loaded(model, step)
        building.prepare(model, config, task, adapters_train_alone=not (as_version_1 or is_built_anew))
        if step is not None:
            building.train_exactly(model, identity.trained)
    identity.take_model(model, task, is_passed=passed is not None)
    return model, zero_init


def _copy_weights(model: BaseModel, ranks: layout.Layout, resumption: Resumption) -> None:
    """Give a passed model the run's weights, and the attributes that its mixins' hooks may have moved."""
    stored = StoredCheckpoint(SatFolder(resumption.folder, resumption.tag))
    match = weights.match(model, ranks.tensor, stored)
    if report := match.report():
        raise CheckpointError(f"{report} So it is a run of another model. Set save to another folder.")
    if stored.manifest is not None and resumption.state.get("version") != 1:  # that recorded no attributes
        run_attributes.take_from_step(model, stored.manifest, stored.place)
    match.copy()


def _stored_progress(resumption: Resumption, task: Task, is_first: bool) -> Progress:
    state = resumption.state
    try:
        progress = Progress(**state["progress"])
        scale = LossScale(**state["progress"]["scale"]) if state["config"]["fp16"] else None
    except (TypeError, KeyError):
        raise CheckpointError(
            f"{resumption.folder / resumption.tag / run_folder.STATE_FILE} is damaged. Restore it."
        ) from None
    progress.scale, progress.window = LossScale.start(task.config, scale), progress.window if is_first else {}
    progress.skipped_in_a_row = (
        0
        if run_folder.as_record(state["config"]) != run_folder.as_record(vars(task.config))
        else progress.skipped_in_a_row
    )
    task.load_state_dict(state["task"])
    return progress


def _describe(model: BaseModel, task: Task, ranks: layout.Layout) -> list[str]:
    config, specs = task.config, shard_specs(model, ranks.tensor.size)
    shapes = {
        p: specs[name].whole_shape(shape_of(p)) if name in specs else shape_of(p)
        for name, p in model.named_parameters()
    }
    total, trained = (
        sum(math.prod(shapes[p]) for p in shapes if p.requires_grad or not only) for only in (False, True)
    )
    total += quantized_size(model)
    engine = f"ZeRO-{config.zero_stage}" if config.zero_stage else "torch"
    precision = "bf16" if config.bf16 else "fp16" if config.fp16 else "fp32"
    return [
        f"{type(model).__name__}: {trained:,} of {total:,} parameters train, in {precision} on {ranks.device.type}; "
        f"{engine}, {ranks.describe()}.",
        *(
            f"{part}: {data.describe()}"
            for part, datasets in task.datasets.items()
            for data in datasets
            if hasattr(data, "describe")
        ),
    ]


def _describe_start(model: BaseModel, task: Task) -> list[str]:
    lines = describe_origin(model, model.provenance.origin) if model.provenance.origin else []
    if not task.config.chooses_what_trains and building.has_frozen_weights(model, task):
        lines.append(
            "Some weights are frozen, for an adapter or as in the checkpoint. train_only: '*' trains them all."
        )
    return lines


def _describe_resumption(resumption: Resumption, trainer: Trainer) -> list[str]:
    before, now = map(run_folder.as_record, (resumption.state["config"], vars(trainer.config)))
    changes = [f"{key} {before[key]!r} -> {now[key]!r}" for key in now if before.get(key, now[key]) != now[key]]
    if resumption.state.get("global_batch") != trainer.global_batch:
        changes.insert(0, f"the global batch {resumption.state.get('global_batch')} -> {trainer.global_batch}")
    done = " The run is already finished." if trainer.is_finished else ""
    heading = "Changed" if trainer.positions else "No step is left, so these have no effect"
    return [
        f"Resuming from step {resumption.tag} of {resumption.folder}.{done}",
        *([f"{heading}: {'; '.join(changes)}."] if changes else []),
        *(
            f"Warning: step {tag} is damaged, so the run goes back to step {resumption.tag}: {faults}."
            for tag, faults in resumption.damaged.items()
        ),
    ]
