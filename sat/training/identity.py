"""Whether a start is the run that a folder holds: the same task and data, and the same models.

The config's words for a model prove nothing, since a caller may pass the model and a folder may come to hold another.
So a run records fingerprints of the models that it starts with. The words decide only where no model can be had.
"""

import dataclasses
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from sat.checkpoint.folders import SatFolder
from sat.checkpoint.manifest import Manifest
from sat.checkpoint.reshard import shard_of
from sat.checkpoint.version1_runs import FIRST_OPTIMIZER_FILE, trained_in
from sat.errors import CheckpointError, ConfigError, listing
from sat.model import ownership
from sat.model.base_model import BaseModel
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.recording.arguments import decode
from sat.mpu.sharded import shard_specs
from sat.tokenization import Tokenizer
from sat.training import building, run_attributes
from sat.training.engines.unrounded import exact_values
from sat.training.fingerprint import (
    Fingerprint,
    fingerprint_of,
    fingerprint_of_version_1,
    tokenizer_hash,
    unique_tensors,
)
from sat.training.layout import Layout
from sat.training.records import run_folder
from sat.training.records.run_folder import Resumption
from sat.training.tasks.task import Task

#: A run that had other values of these is another run.
_SETTINGS = ("task", "seed", "shuffle", "train_data_weights", "optimizer")
#: The config's words for the model.
_MODEL_WORDS = ("model", "mixins", "train_only", "freeze", "freeze_layers")
#: Version 1 saved frozen weights rounded to a half type if the run used ZeRO.
_HALF_RTOL, _HALF_ATOL = 2**-8, 2**-24
_IF_RANDOM = "If the script draws these at random, seed the script, or pass from_pretrained(run) as the model."
_IF_TRANSIENT = (
    "If an argument or attribute of a mixin may differ, as a log file's name may, list it in the mixin's `transient`."
)


class OtherRunError(ConfigError):
    """The folder holds another run than the one that is starting."""

    def __init__(self, finding: str, advice: str = "") -> None:
        super().__init__(f"{finding} {advice}")
        self.finding = finding


@dataclasses.dataclass(frozen=True)
class _Trace:
    """What the last run left in a model that this process still holds."""

    trained: frozenset[str]
    #: The hashes of its attributes at the end.
    attributes: dict[str, str]
    #: If that run failed, and so may be ahead of its checkpoints: its folder, and the parameters' version counters.
    unsaved: tuple[Path, list[tuple[int, int]]] | None


_TRACES: "weakref.WeakKeyDictionary[BaseModel, _Trace]" = weakref.WeakKeyDictionary()


def note_trained(model: BaseModel, failed_in: Path | None) -> None:
    """Remember that a run has trained the model. `failed_in` is the run's folder, if it ended with an error."""
    trained = frozenset(name for name, tensor in unique_tensors(model).items() if tensor.requires_grad)
    earlier = _TRACES[model].trained if model in _TRACES else frozenset()
    unsaved = None if failed_in is None else (failed_in.resolve(), _versions(model))
    _TRACES[model] = _Trace(trained | earlier, run_attributes.hashes_of(run_attributes.set_by_hand(model)), unsaved)


def _versions(model: BaseModel) -> list[tuple[int, int]]:
    return [(id(parameter), parameter._version) for parameter in model.parameters()]


class Identity:
    """Gathers a new run's identity as the run is set up, or compares each part with that of the run to resume.

    Every rank must make the same calls. A method raises `ConfigError` on all of them if its part differs.
    """

    def __init__(self, task: Task, layout: Layout, resumption: Resumption | None) -> None:
        self._task, self._layout, self._resumption = task, layout, resumption
        keys = (*_SETTINGS, *_MODEL_WORDS, *task.resume_settings, *task.role_settings)
        self._words = run_folder.as_record({key: getattr(task.config, key) for key in keys})
        #: What the first start of the run recorded, or what this one has so far.
        self._recorded = dict(self._words)
        self._model: Fingerprint | None = None
        self._roles: dict[str, Fingerprint] = {}
        self._was_passed = False
        if resumption is not None:
            self._recorded = run_folder.as_record(resumption.state["identity"])
            self._read_fingerprints(resumption)
            self._check_words([*_SETTINGS, *task.resume_settings])

    def _read_fingerprints(self, resumption: Resumption) -> None:
        stored = resumption.state["identity"].get("fingerprints")
        if stored is None:
            self._model = self._layout.world.on_first(lambda: _version_1_fingerprint(resumption))
            return
        try:
            self._model, self._was_passed = Fingerprint(**stored["model"]), stored["was_passed"]
            self._roles = {name: Fingerprint(**role) for name, role in stored["roles"].items()}
        except (TypeError, KeyError, AttributeError):
            path = resumption.folder / resumption.tag / run_folder.STATE_FILE
            raise CheckpointError(f"{path} is damaged. Restore it.") from None

    def state(self) -> dict[str, Any]:
        """For a checkpoint."""
        roles = {name: vars(role) for name, role in self._roles.items()}
        model = None if self._model is None else vars(self._model)
        return self._recorded | {"fingerprints": {"model": model, "was_passed": self._was_passed, "roles": roles}}

    def forget_reward(self) -> None:
        """A reward that has failed needs mending, so the run takes whichever it is given next."""
        self._roles.pop("reward", None)

    @property
    def trained(self) -> list[str]:
        """The parameters that train in the run."""
        assert self._model is not None
        return self._model.trained

    @property
    def has_same_words(self) -> bool:
        return all(self._recorded.get(key) == self._words[key] for key in _MODEL_WORDS)

    @property
    def freezes_as_version_1(self) -> bool:
        """Then neither an adapter nor a checkpoint froze anything, and such a run must go on as it began."""
        return self._model is not None and self._model.hashes is None and self.has_same_words

    def version_1_step(self) -> Manifest | None:
        """The manifest of the step to resume from, if the run began in version 1."""
        if self._resumption is None or self._model is None or self._model.hashes is not None:
            return None
        return SatFolder(self._resumption.folder, self._resumption.tag).manifest

    def needs_configs_model(self) -> bool:
        """Whether a resumed run must build the config's model, to compare it. If not, the words have been compared."""
        config = self._task.config
        if self._model is not None and self._model.hashes is None:
            self._check_words(["model"])  # no other trace is left of what its trained weights started as
        if building.is_new_model(config) and self.has_same_words and not self._was_passed:
            return False
        if self._layout.world.on_first(lambda: building.sources_are_on_disk(config)):
            return True
        self._check_words(_MODEL_WORDS)
        return False

    def take_model(self, model: BaseModel, task: Task, is_passed: bool) -> None:
        """`task` has prepared the model, which has none of the run's stored weights yet."""
        if self._resumption is None and task.config.save is None:
            return
        trained_before = _TRACES[model].trained if model in _TRACES else ()
        now = fingerprint_of(model, self._layout.data, trained_before)
        now = self._of_first_rank(dataclasses.replace(now, facts=now.facts | task.model_facts()))
        if self._model is None:
            self._model, self._was_passed = now, is_passed
            return
        changes = self._model.other_facts(now)
        if not changes and (is_passed or not self.has_same_words):
            changes = self._model.other_frozen_set(now)
        if changes:
            advice = [_IF_TRANSIENT] if any("of the mixin" in change for change in changes) else []
            advice += [_IF_RANDOM] if any("the tensor" in change for change in changes) else []
            self._refuse("model", changes, *advice)
        self._check_values(model, now)
        if not is_passed and self._model.hashes is not None:  # if its folder is deleted, these words must do
            self._recorded |= {key: self._words[key] for key in _MODEL_WORDS}

    def _check_values(self, model: BaseModel, now: Fingerprint) -> None:
        """The weights and attributes must be those that the run started with, or those that it has come to."""
        assert self._model is not None
        first = self._model
        weights = first.other_weights(now) if first.hashes is not None else self._other_frozen(model, now)
        keys = self._of_first_rank([key for key in first.other_attributes(now) if run_attributes.counts(model, key)])
        if not (weights or keys) or self._is_ahead_of_checkpoints(model):
            return
        tag = self._step_with_weights_of(model)
        if tag is not None:
            keys = self._layout.world.on_first(lambda: self._not_moved_by_run(model, keys, tag))
        elif weights:
            self._refuse("model", [f"it started from other weights, such as {listing(weights, 2)}"], _IF_RANDOM)
        if keys:
            self._refuse("model", [f"it had another value of {listing(keys, 3)}"], _IF_TRANSIENT, _IF_RANDOM)

    def _not_moved_by_run(self, model: BaseModel, keys: list[str], tag: str) -> list[str]:
        """Those of the attributes that were set by hand after the run gave the model the weights of step `tag`."""
        assert self._resumption is not None and self._model is not None
        stored = (SatFolder(self._resumption.folder, tag).manifest or Manifest()).attributes
        later = run_attributes.hashes_of({key: decode(stored[key]) for key in keys if key in stored})
        later = (_TRACES[model].attributes if model in _TRACES else {}) | later
        first, values = self._model.attributes, run_attributes.set_by_hand(model)
        found = []
        for key, digest in run_attributes.hashes_of({key: values[key] for key in keys if key in values}).items():
            # A list that grew during the run grows in any later pass too, and no assignment shows that.
            grows = not run_attributes.is_scalar(values[key]) and key in later and later[key] != first.get(key)
            if digest != later.get(key) and not grows:
                found.append(key)
        return found

    def check_tokenizer(self, model: BaseModel) -> None:
        """For a model that the run itself gave, and that may have got the config's tokenizer since."""
        assert self._model is not None
        if changes := self._model.other_facts(Fingerprint({"tokenizer": tokenizer_hash(model.tokenizer)})):
            self._refuse("model", changes)

    def take_data(self) -> None:
        self._words["data"] = run_folder.as_record(self._task.fingerprints())
        if self._resumption is None:
            self._recorded["data"] = self._words["data"]
        self._check_words(["data"])

    def take_roles(self) -> None:
        if self._resumption is not None and "fingerprints" not in self._recorded:
            self._check_words(self._task.role_settings)
        for name, now in self._of_first_rank(self._task.role_fingerprints).items():
            before = self._roles.setdefault(name, now)
            if changes := before.other_facts(now):
                self._refuse(name, changes)
            if others := before.other_weights(now):
                self._refuse(name, [f"it had other weights, such as {listing(others, 2)}"])
            if keys := before.other_attributes(now):
                self._refuse(name, [f"it had another value of {listing(keys, 3)}"])

    def _of_first_rank(self, value: Any) -> Any:
        """Replicas may have drawn different initial values. They all go on with the first one's."""
        return self._layout.world.on_first(lambda: value)

    def _other_frozen(self, model: BaseModel, now: Fingerprint) -> list[str]:
        """Without hashes, the frozen weights are all that is left of the model that the run started with."""
        assert self._resumption is not None
        changed, tensors = ownership.select(model, self._task.changes_frozen), unique_tensors(model)
        unknown = {*self.trained, *now.initial, *(name for name, tensor in tensors.items() if id(tensor) in changed)}
        different = self._first_difference(model, self._resumption.tag, unknown, allows_rounding=True)
        return [] if different is None else [different]

    def _is_ahead_of_checkpoints(self, model: BaseModel) -> bool:
        """Whether this run failed while it trained the model in place, and nothing has changed the weights since."""
        assert self._resumption is not None
        folder, trace = self._resumption.folder, _TRACES.get(model)
        return bool(self._of_first_rank(trace is not None and trace.unsaved == (folder.resolve(), _versions(model))))

    def _step_with_weights_of(self, model: BaseModel) -> str | None:
        """The last step that holds just these weights, as one does if the run trained the model or it was loaded."""
        assert self._resumption is not None
        folder = self._resumption.folder
        for tag in reversed(self._layout.world.on_first(lambda: run_folder.steps_in(folder))):
            if tag not in self._resumption.damaged and self._first_difference(model, tag) is None:
                return tag
        return None

    def _first_difference(
        self, model: BaseModel, tag: str, skipped: Collection[str] = (), allows_rounding: bool = False
    ) -> str | None:
        """The name of a parameter that the step does not hold as the model does, or None."""
        assert self._resumption is not None
        group, layout = model.transformer.parallel_group, self._layout
        specs, tensors = shard_specs(model, group.size), unique_tensors(model)
        names = [name for name in tensors if isinstance(tensors[name], nn.Parameter) and name not in skipped]
        names.sort(key=lambda name: not tensors[name].requires_grad)  # what trains is the first to differ
        different = None
        try:
            stored = StoredCheckpoint(SatFolder(self._resumption.folder, tag)).unsharded_tensors({}, set())
            for name in names:
                own = exact_values(tensors[name], layout.data).cpu()
                theirs = shard_of(stored[name], specs.get(name), group.rank, group.size) if name in stored else None
                if theirs is None or not _are_equal(own, theirs.read(), allows_rounding):
                    different = name
                    break
        except CheckpointError:
            if tag == self._resumption.tag:
                raise
            different = f"those of step {tag}"  # it is damaged, but the run does not need it
        return next((name for name in layout.world.gather_objects(different) if name is not None), None)

    def _check_words(self, keys: Collection[str]) -> None:
        for key in keys:
            before, now = self._recorded.get(key), self._words[key]
            if before != now:
                change = (
                    "other training data, or cut it otherwise" if key == "data" else f"{key}={before!r}, not {now!r}"
                )
                self._raise(f"a run that had {change}")

    def _refuse(self, role: str, changes: list[str], *advice: str) -> NoReturn:
        self._raise(f"a run of another {role}: {'; '.join(changes[:3])}", *advice)

    def _raise(self, what: str, *advice: str) -> NoReturn:
        assert self._resumption is not None
        always = "Set save to another folder; to go on from this run's weights there, name it as the model."
        raise OtherRunError(f"{self._resumption.folder} holds {what}.", " ".join([always, *advice]))


def _version_1_fingerprint(resumption: Resumption) -> Fingerprint:
    step = StoredCheckpoint(SatFolder(resumption.folder, resumption.tag))
    trained = trained_in(SatFolder(resumption.folder, resumption.tag))
    if trained is None:
        raise CheckpointError(
            f"{resumption.folder / resumption.tag} lacks {FIRST_OPTIMIZER_FILE}, so the run cannot resume. "
            "To go on from its weights alone, name it as the model of a new run."
        )
    return fingerprint_of_version_1(step, trained, Tokenizer.from_folder(resumption.folder))


def _are_equal(own: torch.Tensor, stored: torch.Tensor, allows_rounding: bool) -> bool:
    """A model may have been loaded in a narrower type than the run keeps."""
    if own.shape != stored.shape:
        return False
    if allows_rounding:
        return torch.allclose(stored.float(), own.float(), _HALF_RTOL, _HALF_ATOL) or _are_equal(own, stored, False)
    return torch.equal(own, stored.to(own.dtype))
