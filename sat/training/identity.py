"""Decides whether a start is the same run as the one in its folder: the same task, data and models.

The config's `model` setting cannot decide that, since a caller may pass a model instead, and a folder may come to hold
other weights. So a run records fingerprints of the models that it starts with, and a resumed run compares them. The
model's settings in the config decide only when the starting model can no longer be loaded.
"""

import dataclasses
import datetime
import weakref
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from sat.checkpoint.folders import SatFolder
from sat.checkpoint.manifest import Manifest
from sat.checkpoint.reshard import shard_of
from sat.checkpoint.version1_runs import FIRST_OPTIMIZER_FILE, trained_in
from sat.data_utils.answers import AnswerSamples
from sat.data_utils.packing import PackedSamples
from sat.data_utils.samples import Samples
from sat.errors import CheckpointError, ConfigError, DataError, listing
from sat.model import ownership
from sat.model.base_model import BaseModel
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.recording.arguments import decode
from sat.mpu.sharded import shard_specs
from sat.tokenization import Tokenizer, clock
from sat.torch_private import edit_count
from sat.training import model_setup, run_attributes, run_folder
from sat.training.fingerprint import (
    Fingerprint,
    fingerprint_of,
    fingerprint_of_version_1,
    tokenizer_hash,
    unique_tensors,
)
from sat.training.layout import Layout
from sat.training.run_folder import Resumption
from sat.training.task import Task
from sat.training.unrounded import exact_values

_T = TypeVar("_T")

#: The settings that a resumed run must not change.
_FIXED_SETTINGS = ("task", "seed", "shuffle", "train_data_weights", "optimizer")
#: The settings that describe the model.
_MODEL_SETTINGS = ("model", "mixins", "train_only", "freeze", "freeze_layers")
#: The settings that decide which samples a file gives.
_DATA_SETTINGS: tuple[str, ...] = (
    "train_data",
    "split",
    "seq_length",
    "stride",
    "packing",
    "data_key",
    "response_prefix",
)
_DATA_SETTINGS += ("image_processor",)
#: The version of the rules by which chats are labelled, cut and packed. A run that records none had version 1.
_CHAT_RULES = 2
#: Under ZeRO, version 1 saved frozen weights rounded to half precision.
_HALF_RTOL, _HALF_ATOL = 2**-8, 2**-24

_ADVICE_IF_RANDOM = "If the script draws these at random, seed the script, or pass from_pretrained(run) as the model."
_ADVICE_IF_TRANSIENT = (
    "If an argument or attribute of a mixin may differ, as a log file's name may, list it in the mixin's `transient`."
)


class OtherRunError(ConfigError):
    """The folder holds another run than the one that is starting. `finding` is the message without its advice."""

    def __init__(self, finding: str, advice: str = "") -> None:
        super().__init__(f"{finding} {advice}")
        self.finding = finding


@dataclasses.dataclass(frozen=True)
class _History:
    """What earlier runs in this process did to a model object, which its weights alone do not show."""

    #: The names of the parameters that they trained.
    trained: frozenset[str]
    #: The hashes of the model's attributes when the last one ended.
    attributes: dict[str, str]
    #: If the last one failed, the model may be ahead of its checkpoints. Then this has that run's folder, and
    #: `_parameter_versions` at the time.
    unsaved: tuple[Path, list[tuple[int, int]]] | None


_HISTORIES: "weakref.WeakKeyDictionary[BaseModel, _History]" = weakref.WeakKeyDictionary()


def note_trained(model: BaseModel, failed_in: Path | None) -> None:
    """Remember that a run has trained this model object, in case it is passed to `sat.train` again.

    `failed_in` is the run's folder if it ended with an error, and otherwise None.
    """
    trained = frozenset(name for name, tensor in unique_tensors(model).items() if tensor.requires_grad)
    if model in _HISTORIES:
        trained |= _HISTORIES[model].trained
    unsaved = None if failed_in is None else (failed_in.resolve(), _parameter_versions(model))
    _HISTORIES[model] = _History(trained, run_attributes.hashes_of(run_attributes.set_by_hand(model)), unsaved)


def _parameter_versions(model: BaseModel) -> list[tuple[int, int]]:
    """Return each parameter's id and version counter. They change when it is replaced or written to."""
    return [(id(parameter), edit_count(parameter)) for parameter in model.parameters()]


class Identity:
    """What identifies a run: some of its settings, and the fingerprints of its data, its model and its other inputs.

    In a new run each `check_` method records its part. In a resumed run it compares that part with the stored one,
    and raises `OtherRunError` on every rank if they differ. Every rank must make the same calls.
    """

    def __init__(self, task: Task, layout: Layout, resumption: Resumption | None) -> None:
        self._task, self._layout, self._stored_run = task, layout, resumption
        keys = (*_FIXED_SETTINGS, *_MODEL_SETTINGS, *task.resume_settings, *task.extra_model_settings)
        #: These settings as this start has them, and as the run has recorded them.
        self._settings = run_folder.as_record({key: getattr(task.config, key) for key in keys})
        self._recorded = dict(self._settings)
        #: The fingerprint of the model that the run started with, and whether the caller passed that model.
        self._model: Fingerprint | None = None
        self._was_passed = False
        #: The fingerprints from `Task.record_input`.
        self._inputs: dict[str, Fingerprint] = {}
        if resumption is not None:
            self._recorded = run_folder.as_record(resumption.state["identity"])
            self._read_fingerprints(resumption)
            self._check_settings([*_FIXED_SETTINGS, *task.resume_settings])
        #: The day on which the run began. A chat template that writes the date sees it, so the samples stay the same.
        self.first_day = layout.world.on_first(self._find_first_day)
        self._recorded["first_day"] = self.first_day.isoformat()

    def _find_first_day(self) -> datetime.date:
        if self._stored_run is None:
            return clock.now().date()
        with suppress(KeyError, TypeError, ValueError):
            return datetime.date.fromisoformat(self._recorded["first_day"])
        # A run that did not record it wrote its oldest file on that day.
        return datetime.date.fromtimestamp(min(path.lstat().st_mtime for path in self._stored_run.folder.iterdir()))

    def _read_fingerprints(self, resumption: Resumption) -> None:
        stored = resumption.state["identity"].get("fingerprints")
        if stored is None:
            self._model = self._layout.world.on_first(lambda: _version_1_fingerprint(resumption))
            return
        try:
            self._model, self._was_passed = Fingerprint(**stored["model"]), stored["was_passed"]
            self._inputs = {name: Fingerprint(**fields) for name, fields in stored["roles"].items()}
        except (TypeError, KeyError, AttributeError):
            path = resumption.folder / resumption.tag / run_folder.STATE_FILE
            raise CheckpointError(f"{path} is damaged. Restore it.") from None

    def state(self) -> dict[str, Any]:
        """Return the identity as JSON, for a checkpoint's trainer.json."""
        model = None if self._model is None else vars(self._model)
        inputs = {name: vars(fingerprint) for name, fingerprint in self._inputs.items()}
        fingerprints = {"model": model, "was_passed": self._was_passed, "roles": inputs, "chat_rules": _CHAT_RULES}
        return self._recorded | {"fingerprints": fingerprints}

    def forget_input(self, name: str) -> None:
        """Drop the fingerprint of an input that has failed, so that the next start may bring another."""
        self._inputs.pop(name, None)

    # What a resumed run needs to know before it has a model

    @property
    def _resumption(self) -> Resumption:
        assert self._stored_run is not None
        return self._stored_run

    @property
    def _first_model(self) -> Fingerprint:
        assert self._model is not None
        return self._model

    @property
    def _began_in_version_1(self) -> bool:
        return self._model is not None and self._model.hashes is None

    @property
    def _has_same_model_settings(self) -> bool:
        return all(self._recorded.get(key) == self._settings[key] for key in _MODEL_SETTINGS)

    @property
    def trained(self) -> list[str]:
        """The names of the parameters that train in the run."""
        return self._first_model.trained

    @property
    def freezes_as_version_1(self) -> bool:
        """Whether the run must keep format version 1's rule, by which no adapter or checkpoint froze anything."""
        return self._began_in_version_1 and self._has_same_model_settings

    def version_1_step(self) -> Manifest | None:
        """Return the manifest of the step to resume from if the run began in format version 1, and otherwise None."""
        if not self._began_in_version_1:
            return None
        return SatFolder(self._resumption.folder, self._resumption.tag).manifest

    def needs_starting_model(self) -> bool:
        """Return whether a resumed run must build the config's model again, to pass it to `check_model`.

        It need not if the model was new and its settings are unchanged. It cannot if the files are gone, and then this
        raises unless the settings are unchanged.
        """
        config = self._task.config
        if self._began_in_version_1:
            # Version 1 has no hashes of the starting weights, so compare the `model` setting.
            self._check_settings(["model"])
        if model_setup.is_new_model(config) and self._has_same_model_settings and not self._was_passed:
            return False
        if self._layout.world.on_first(lambda: model_setup.sources_are_on_disk(config)):
            return True
        self._check_settings(_MODEL_SETTINGS)
        return False

    # Recording or comparing each part

    def check_model(self, model: BaseModel, task: Task, is_passed: bool) -> None:
        """Record or compare the starting model, after `task` has prepared it and before a checkpoint is loaded."""
        if self._stored_run is None and task.config.save is None:
            return
        trained_before = _HISTORIES[model].trained if model in _HISTORIES else ()
        now = fingerprint_of(model, self._layout.copies, trained_before)
        now = self._from_first_rank(dataclasses.replace(now, facts=now.facts | task.model_facts()))
        if self._model is None:
            self._model, self._was_passed = now, is_passed
            return

        changes = self._model.changed_facts(now)
        if not changes and (is_passed or not self._has_same_model_settings):
            changes = self._model.changed_frozen_set(now)
        if changes:
            advice = []
            if any("of the mixin" in change for change in changes):
                advice.append(_ADVICE_IF_TRANSIENT)
            if any("the tensor" in change for change in changes):
                advice.append(_ADVICE_IF_RANDOM)
            self._refuse("model", changes, *advice)
        self._check_weights_and_attributes(model, now)
        # Record the model's settings, to compare instead if its folder is deleted.
        if not is_passed and not self._began_in_version_1:
            self._recorded |= {key: self._settings[key] for key in _MODEL_SETTINGS}

    def check_tokenizer(self, model: BaseModel) -> None:
        """Compare the tokenizer of a model from the run's checkpoint, which the config may have replaced."""
        if changes := self._first_model.changed_facts(Fingerprint({"tokenizer": tokenizer_hash(model.tokenizer)})):
            self._refuse("model", changes)

    def check_data(self) -> None:
        """Record or compare the fingerprints of the training data."""
        self._check_ranks_have_same_data()
        now = run_folder.as_record(self._task.fingerprints())
        if self._stored_run is None:
            self._recorded["data"] = now
        elif self._recorded.get("data") != now:
            if fault := self._fault_of_earlier_release(now):
                folder, step = self._resumption.folder, self._resumption.tag
                raise OtherRunError(
                    f"{folder} cannot resume from step {step}, because an earlier release of sat trained it, {fault}.",
                    "Train again from the start, with save set to another folder. Or keep what it has learnt: "
                    f"its weights still load, so set model to {folder} as well.",
                )
            self._raise("a run that had other training data, or cut it otherwise")

    def _check_ranks_have_same_data(self) -> None:
        """Raise unless all ranks opened the same samples. Each reads only its own positions, so some would be lost."""
        own = {
            part: [dataset.fingerprint for dataset in datasets if isinstance(dataset, Samples)]
            for part, datasets in self._task.datasets.items()
        }
        every = self._layout.world.gather_objects(own)
        for rank, theirs in enumerate(every):
            for part, fingerprints in every[0].items():
                if theirs.get(part) != fingerprints:
                    raise DataError(
                        f"Rank {rank} has other {part} data than rank 0. Give every rank all of it, in the same order: "
                        "sat divides it among them. If the script shuffles it, use one seed."
                    )

    def _fault_of_earlier_release(self, now: list[str]) -> str | None:
        """Say what an earlier release got wrong in the run's chats, if that explains why their fingerprints differ."""
        state, before = self._resumption.state, self._recorded.get("data") or []
        if "chat_rules" in state["identity"].get("fingerprints", {}) or len(before) != len(now):
            return None
        stored, settings = run_folder.as_record(state["config"]), run_folder.as_record(vars(self._task.config))
        if any(stored.get(key) != settings.get(key) for key in _DATA_SETTINGS):
            return None
        for dataset, old, new in zip(self._task.datasets["train"], before, now, strict=False):
            if old == new:
                continue
            if isinstance(dataset, PackedSamples) and isinstance(dataset.unpacked, AnswerSamples):
                return (
                    "and its packing gave wrong labels: chats saw each other, and were cut between prompt and answer. "
                    "Chats are now packed whole"
                )
            if isinstance(dataset, AnswerSamples) and old == dataset.windows_fingerprint:
                return (
                    "and gave wrong labels to chats longer than seq_length: it taught answers without their prompts. "
                    "The data has not changed"
                )
            # A fingerprint hashes tokens and labels together, so it cannot rule out that the file was edited too.
            if isinstance(dataset, AnswerSamples) or self._task.name in ("dpo", "reward"):
                return (
                    "and its labels were wrong for these samples, unless you have edited them since. That release "
                    "misread some system prompts, tool calls, weights of turns, and start and end tokens"
                )
        return None

    def check_inputs(self) -> None:
        """Record or compare what the task has passed to `Task.record_input`, such as a reference model."""
        if self._stored_run is not None and "fingerprints" not in self._recorded:
            self._check_settings(self._task.extra_model_settings)
        for name, now in self._from_first_rank(self._task.input_fingerprints).items():
            before = self._inputs.setdefault(name, now)
            if changes := before.changed_facts(now):
                self._refuse(name, changes)
            if weights := before.changed_weights(now):
                self._refuse(name, [f"it had other weights, such as {listing(weights, 2)}"])
            if keys := before.changed_attributes(now):
                self._refuse(name, [f"it had another value of {listing(keys, 3)}"])

    def _check_settings(self, keys: Collection[str]) -> None:
        for key in keys:
            before, now = self._recorded.get(key), self._settings[key]
            if before != now:
                self._raise(f"a run that had {key}={before!r}, not {now!r}")

    # Comparing a model's values

    def _check_weights_and_attributes(self, model: BaseModel, now: Fingerprint) -> None:
        """Raise unless the model's values are those that the run started with, or those of one of its steps."""
        if self._began_in_version_1:
            weights = self._changed_frozen_weights(model, now)
        else:
            weights = self._first_model.changed_weights(now)
        keys = [key for key in self._first_model.changed_attributes(now) if run_attributes.identifies(model, key)]
        keys = self._from_first_rank(keys)
        if not (weights or keys) or self._is_ahead_of_checkpoints(model):
            return
        tag = self._step_with_weights_of(model)
        if tag is not None:
            keys = self._layout.world.on_first(lambda: self._changed_since_step(model, keys, tag))
        elif weights:
            finding = f"it started from other weights, such as {listing(weights, 2)}"
            self._refuse("model", [finding], _ADVICE_IF_RANDOM)
        if keys:
            finding = f"it had another value of {listing(keys, 3)}"
            self._refuse("model", [finding], _ADVICE_IF_TRANSIENT, _ADVICE_IF_RANDOM)

    def _changed_since_step(self, model: BaseModel, keys: list[str], tag: str) -> list[str]:
        """Return those of the attributes `keys` that differ from what the run left in them at step `tag`."""
        stored = (SatFolder(self._resumption.folder, tag).manifest or Manifest()).attributes
        at_start = self._first_model.attributes
        at_step = dict(_HISTORIES[model].attributes) if model in _HISTORIES else {}
        at_step |= run_attributes.hashes_of({key: decode(stored[key]) for key in keys if key in stored})
        values = run_attributes.set_by_hand(model)
        changed = []
        for key, digest in run_attributes.hashes_of({key: values[key] for key in keys if key in values}).items():
            # A list that grew during the run grows in any later pass too, without an assignment to show it.
            grows = not run_attributes.is_scalar(values[key]) and key in at_step and at_step[key] != at_start.get(key)
            if digest != at_step.get(key) and not grows:
                changed.append(key)
        return changed

    def _changed_frozen_weights(self, model: BaseModel, now: Fingerprint) -> list[str]:
        """Return the name of a frozen weight that differs from the checkpoint's, or `[]`.

        A run in format version 1 has no hashes, so its frozen weights are all that is left of its starting model.
        """
        changed_by_task = ownership.select(model, self._task.changes_frozen)
        skipped = {*self.trained, *now.initial}
        skipped |= {name for name, tensor in unique_tensors(model).items() if id(tensor) in changed_by_task}
        different = self._first_difference(model, self._resumption.tag, skipped, allows_rounding=True)
        return [] if different is None else [different]

    def _is_ahead_of_checkpoints(self, model: BaseModel) -> bool:
        """Return whether this run failed while it trained the model in place, and the weights are unchanged since."""
        history = _HISTORIES.get(model)
        now = (self._resumption.folder.resolve(), _parameter_versions(model))
        return self._from_first_rank(history is not None and history.unsaved == now)

    def _step_with_weights_of(self, model: BaseModel) -> str | None:
        """Return the last step whose weights equal the model's, as after the run trained it or it was loaded there."""
        steps = self._layout.world.on_first(lambda: run_folder.steps_in(self._resumption.folder))
        for tag in reversed(steps):
            if tag not in self._resumption.damaged and self._first_difference(model, tag) is None:
                return tag
        return None

    def _first_difference(
        self, model: BaseModel, tag: str, skipped: Collection[str] = (), allows_rounding: bool = False
    ) -> str | None:
        """Return the name of a parameter that differs, on any rank, between the model and a step; or None."""
        group = model.transformer.parallel_group
        specs, tensors = shard_specs(model, group.size), unique_tensors(model)
        names = [name for name in tensors if isinstance(tensors[name], nn.Parameter) and name not in skipped]
        names.sort(key=lambda name: not tensors[name].requires_grad)  # what trains is the likeliest to differ
        different = None
        try:
            stored = StoredCheckpoint(SatFolder(self._resumption.folder, tag)).unsharded_tensors({}, set())
            for name in names:
                values = exact_values(tensors[name], self._layout.copies).cpu()
                shard = shard_of(stored[name], specs.get(name), group.rank, group.size) if name in stored else None
                if shard is None or not _are_equal(values, shard.read(), allows_rounding):
                    different = name
                    break
        except CheckpointError:
            if tag == self._resumption.tag:
                raise
            different = f"those of step {tag}"  # it is damaged, but the run does not need it
        return next((name for name in self._layout.world.gather_objects(different) if name is not None), None)

    def _from_first_rank(self, value: _T) -> _T:
        """Return rank 0's `value`. Ranks may have drawn different initial weights, and all go on with rank 0's."""
        return self._layout.world.on_first(lambda: value)

    def _refuse(self, part: str, changes: list[str], *advice: str) -> NoReturn:
        self._raise(f"a run of another {part}: {'; '.join(changes[:3])}", *advice)

    def _raise(self, what: str, *advice: str) -> NoReturn:
        usual = "Set save to another folder; to go on from this run's weights there, name it as the model."
        raise OtherRunError(f"{self._resumption.folder} holds {what}.", " ".join([usual, *advice]))


def _version_1_fingerprint(resumption: Resumption) -> Fingerprint:
    step = StoredCheckpoint(SatFolder(resumption.folder, resumption.tag))
    trained = trained_in(SatFolder(resumption.folder, resumption.tag))
    if trained is None:
        raise CheckpointError(
            f"{resumption.folder / resumption.tag} lacks {FIRST_OPTIMIZER_FILE}, so the run cannot resume. "
            "To go on from its weights alone, name it as the model of a new run."
        )
    return fingerprint_of_version_1(step, trained, Tokenizer.from_folder(resumption.folder))


def _are_equal(values: torch.Tensor, stored: torch.Tensor, allows_rounding: bool) -> bool:
    """Compare in the model's dtype, since it may have been loaded in a narrower one than the run keeps."""
    if values.shape != stored.shape:
        return False
    if allows_rounding and torch.allclose(stored.float(), values.float(), _HALF_RTOL, _HALF_ATOL):
        return True
    return torch.equal(values, stored.to(values.dtype))
