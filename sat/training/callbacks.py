"""`Callback`, with which a user's code watches and controls a run, and the object that calls a run's callbacks."""

import inspect
import json
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from sat.errors import ConfigError, TrainingError, did_you_mean
from sat.model.base_model import BaseModel
from sat.training.batches import MicroBatch, derive_seed, seed_all
from sat.training.config import TrainConfig
from sat.training.task import Run

EVENTS = ("on_train_begin", "on_step_end", "on_evaluate", "on_log", "on_save", "on_train_end")
#: Lightning's names for the events, which an error suggests ours for.
_LIGHTNING_EVENTS = {
    "on_fit_start": "on_train_begin",
    "on_train_start": "on_train_begin",
    "on_train_batch_end": "on_step_end",
    "on_validation_end": "on_evaluate",
    "on_validation_epoch_end": "on_evaluate",
    "on_save_checkpoint": "on_save",
    "on_fit_end": "on_train_end",
}
#: The names in a line of the log that are the trainer's own.
_RESERVED_METRICS = ("step", "loss", "lr", "grad_norm", "samples", "epoch")


class Callback:
    """Code that runs at events of a run. Subclass it, and pass an instance as `sat.train(..., callbacks=[...])`.

    Each method gets a `TrainState`. It runs on every rank, in eval mode, without gradients, and with the random
    generators seeded by the step. Nothing that it draws or generates changes the training.
    """

    def on_train_begin(self, state: "TrainState") -> None:
        """Runs before the first step, and again each time that the run is resumed."""

    def on_step_end(self, state: "TrainState") -> None:
        """Runs after each step. `state.metrics` has that step's `loss`, `lr`, `grad_norm` and the task's metrics."""

    def on_evaluate(self, state: "TrainState") -> None:
        """Runs every `eval_interval` steps and at the last. `state.metrics` has `val_loss` and so on, if any."""

    def on_log(self, state: "TrainState") -> None:
        """Runs just before a line of the log is written. `state.metrics` is that line."""

    def on_save(self, state: "TrainState") -> None:
        """Runs once the step's checkpoint is complete. It is in `state.folder / str(state.step)`."""

    def on_train_end(self, state: "TrainState") -> None:
        """Runs when `sat.train` is about to return `state.model`, so not after an error or a signal."""

    def state_dict(self) -> dict[str, Any]:
        """Return the JSON values that a checkpoint must keep for this callback. The first rank's are saved."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. A resumed run calls it before `on_train_begin`."""


class _Trainer(Run, Protocol):
    """What the callbacks need of the trainer."""

    model: BaseModel
    config: Any
    engine: Any
    #: Whether this rank can call `model` by itself, which it cannot while ZeRO-3, FSDP or a pipeline has sharded it.
    has_whole_model: bool


@dataclass
class Requests:
    """What callbacks have asked for."""

    stop: bool = False
    save: bool = False
    metrics: dict[str, float] = field(default_factory=dict)


class TrainState:
    """What a callback sees of the run, and what it may ask of it. A request on one rank counts for all of them."""

    def __init__(self, run: _Trainer, event: str, step: int, metrics: Mapping[str, Any], requests: Requests) -> None:
        self._run, self._event, self._requests = run, event, requests
        #: The number of steps that are done, and the number of the run's last step.
        self.step, self.steps = step, run.steps
        #: The event's metrics, pooled over the ranks. It is a copy, so use `log` to add one.
        self.metrics = dict(metrics)
        self.config: TrainConfig = run.config
        #: The run's folder, or None if it keeps nothing.
        self.folder: Path | None = run.folder
        #: Whether this is rank 0. Print and write files only there.
        self.is_first = run.layout.is_first

    @property
    def model(self) -> BaseModel:
        """The model that is training. Under tensor parallelism, every rank must make the same calls to it."""
        if not self._run.has_whole_model:
            raise ConfigError(
                "Under ZeRO-3, FSDP or a pipeline no rank has the whole model until on_train_end. "
                "Make a forward pass with state.infer(function, data), on every rank."
            )
        return self._run.model

    def infer(self, function: Callable[[Any, Any], Any], data: Any) -> Any:
        """Return `function(model, data)`, which makes one forward pass, in any layout. Call it on every rank."""
        if self._event == "on_train_end":  # the engine has let go of the model
            return function(self.model, MicroBatch(data, 0, 0).data_on(self._run.layout.device))
        return self._run.infer(function, data)

    def stop(self) -> None:
        """Save and stop at the end of this step. The same call of `sat.train` then goes on from here."""
        self._requests.stop = True

    def save(self) -> None:
        """Write a checkpoint at the end of this step."""
        if self.folder is None:
            raise ConfigError("A callback asks for a checkpoint, but the run has no folder. Set save.")
        self._requests.save = True

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add numbers to the log. If several ranks give the same name, their mean counts.

        From `on_evaluate` and `on_log` they join this step's line. Otherwise the next line has their mean.
        """
        if self._event == "on_train_end":
            raise TrainingError("The log has ended by on_train_end. Add the metric in on_evaluate or on_log.")
        for name, value in metrics.items():
            if not isinstance(name, str) or name in _RESERVED_METRICS or name in self.metrics:
                raise TrainingError(f"A callback cannot log a metric as {name!r}. Give it a name of its own.")
            try:
                self._requests.metrics[name] = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise TrainingError(f"The metric {name!r} must be one number, but it is {value!r:.80}.") from None


def check_callbacks(callbacks: object) -> None:
    """Raise for anything among `callbacks` that would never be called, or could not be saved and resumed."""
    if not isinstance(callbacks, list | tuple):
        raise ConfigError(f"callbacks must be a list, such as [MyCallback()], but it is {callbacks!r:.80}.")
    for callback in callbacks:
        if isinstance(callback, type):
            raise ConfigError(f"callbacks has the class {callback.__name__}. Pass {callback.__name__}() instead.")
        name = type(callback).__name__
        if not isinstance(callback, Callback):
            raise ConfigError(
                f"{name} is no sat.training.Callback. Those of transformers and Lightning do not work here: subclass "
                f"sat's, whose methods are {', '.join(EVENTS)}, each taking (self, state)."
            )
        for method in dir(callback):
            if method in EVENTS:
                _check_signature(callback, method)
            elif callable(getattr(type(callback), method, None)) and _looks_like_an_event(method):
                hint = did_you_mean(_LIGHTNING_EVENTS.get(method, method), EVENTS)
                raise ConfigError(f"{name}.{method} would never be called.{hint} The events are {', '.join(EVENTS)}.")
        if _overrides(callback, "state_dict") != _overrides(callback, "load_state_dict"):
            raise ConfigError(f"{name} has only one of state_dict and load_state_dict. Write both, or neither.")
        _state_of(callback)


def _looks_like_an_event(method: str) -> bool:
    if method.lower().startswith("on_") or f"on_{method}" in ("on_train_begin", "on_step_end", "on_train_end"):
        return True
    return method.lower().replace("_", "") in [event.replace("_", "") for event in EVENTS]


def _check_signature(callback: Callback, event: str) -> None:
    try:
        inspect.signature(getattr(callback, event)).bind("state")
    except TypeError:
        raise ConfigError(f"{type(callback).__name__}.{event} must take (self, state), and nothing else.") from None


def _overrides(callback: Callback, method: str) -> bool:
    return method in vars(callback) or getattr(type(callback), method) is not getattr(Callback, method)


def _state_of(callback: Callback) -> Any:
    """Return the callback's `state_dict` as it would come back from a JSON file."""
    state = callback.state_dict()
    try:
        return json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"{type(callback).__name__}.state_dict must give JSON values: {error}. Convert a tensor with tolist()."
        ) from None


class Callbacks:
    """Calls a run's callbacks, and joins what all ranks' ask for. An event that none of them handles costs nothing."""

    def __init__(self, callbacks: Sequence[Callback], run: _Trainer, stored: Mapping[str, Any]) -> None:
        """`stored` is what `state_dict` gave when the run was last saved, or `{}`."""
        self._run: _Trainer = weakref.proxy(run)
        #: Each callback by its key in a checkpoint: its class, and its number among those of that class.
        self._callbacks: dict[str, Callback] = {}
        seen: Counter[str] = Counter()
        for callback in callbacks:
            seen[type(callback).__name__] += 1
            self._callbacks[f"{type(callback).__name__} {seen[type(callback).__name__]}"] = callback
        self._listeners = {
            event: [key for key, callback in self._callbacks.items() if _overrides(callback, event)] for event in EVENTS
        }
        #: Each callback's `state_dict` at the last save. That of a callback which is absent now is passed on.
        self._states: dict[str, Any] = dict(stored.get("states", {}))
        #: The calls that this step has finished, with what each asked for. If an error interrupts the step's events,
        #: resuming replays these and makes only the others, so that no callback sees an event twice.
        self._finished: dict[str, dict[str, Any]] = dict(stored.get("finished", {}))
        self.wants_stop = self.wants_save = False
        half = run.engine.module.autocast_dtype
        #: Frozen weights in half precision work together with trained ones in fp32 only under autocast.
        self._autocast_dtype = half if any(parameter.dtype == half for parameter in run.model.parameters()) else None
        for key, callback in self._callbacks.items():
            if key in self._states:
                callback.load_state_dict(json.loads(json.dumps(self._states[key])))

    def handles(self, event: str) -> bool:
        return bool(self._listeners[event])

    def call(self, event: str, step: int, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Call every callback's method `event`, and return the metrics that they log. Every rank must call this."""
        logged: dict[str, float] = {}
        for key in self._listeners[event]:
            name = f"{key}: {event}"
            if name in self._finished:
                requests = Requests(**self._finished[name])
            else:
                requests = self._call_on_all_ranks(self._callbacks[key], event, step, {**metrics, **logged})
            if event in ("on_step_end", "on_evaluate", "on_log"):
                self._finished[name] = vars(requests)
            self.wants_stop |= requests.stop
            self.wants_save |= requests.save
            logged |= requests.metrics
        return logged

    def end_step(self) -> None:
        """Note that the step is logged, so that none of its events will be repeated."""
        self._finished = {}

    def _call_on_all_ranks(self, callback: Callback, event: str, step: int, metrics: Mapping[str, Any]) -> Requests:
        run, own = self._run, Requests()
        modes = [(module, module.training) for module in run.engine.module.modules()]
        for module, _ in modes:
            module.training = False
        seed_all(derive_seed(run.config.seed, event, step))
        half = self._autocast_dtype
        try:
            with torch.no_grad(), torch.autocast(run.layout.device.type, half) if half else nullcontext():
                run.layout.world.together(lambda: getattr(callback, event)(TrainState(run, event, step, metrics, own)))
        finally:
            for module, was_training in modes:
                module.training = was_training

        of_each_rank = run.layout.world.gather_objects(own)
        values: dict[str, list[float]] = {}
        for requests in of_each_rank:
            for name, value in requests.metrics.items():
                values.setdefault(name, []).append(value)
        return Requests(
            stop=any(requests.stop for requests in of_each_rank),
            save=any(requests.save for requests in of_each_rank),
            metrics={name: sum(given) / len(given) for name, given in values.items()},
        )

    def collect_states(self) -> None:
        """Ask the callbacks for their state, for `state_dict` to return. Every rank must call this."""
        stateful = {key: callback for key, callback in self._callbacks.items() if _overrides(callback, "state_dict")}
        if stateful:
            world = self._run.layout.world
            self._states |= world.together(lambda: {key: _state_of(callback) for key, callback in stateful.items()})

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint keeps of the callbacks, which is `{}` if there is nothing to keep."""
        if not self._states and not self._finished:
            return {}
        return {"states": self._states, "finished": self._finished}
