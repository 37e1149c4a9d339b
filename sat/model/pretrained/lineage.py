"""Remembers the checkpoints that a model was loaded from or saved to.

`save_mixin` picks one of them as the adapter's base. The list travels in each checkpoint's manifest, so that it
survives runs, saves and resharding.
"""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sat.checkpoint.folders import SatFolder, open_folder
from sat.errors import CheckpointError, SatError
from sat.files import absolute, read_json
from sat.model.core import HookedModel
from sat.model.ownership import added_mixins
from sat.model.pretrained.reader import StoredCheckpoint
from sat.resources import locate

_HUB_SNAPSHOT = re.compile(r"(?P<cache>.*)/models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})")
#: How many of the latest checkpoints with the same format and mixins are remembered. The very first always is.
_KEPT = 2


@dataclass(frozen=True)
class CheckpointRef:
    """Says where a checkpoint is: in a local folder, or at a commit of a hub repository.

    It never holds a URL, which could have credentials in it.
    """

    #: A hub repository, or an absolute folder.
    name: str
    #: The commit, for a hub repository.
    revision: str | None = None
    iteration: str | None = None
    #: The hub's cache, if it is not the default one.
    cache_dir: str | None = None
    #: "hf" if transformers can open it, otherwise "sat".
    format: str = "hf"
    #: The mixins that had been added. A checkpoint is no base for a mixin that it holds.
    mixins: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.revision is not None:
            return f"{self.name} at revision {self.revision}"
        return self.name if self.iteration is None else f"{self.name} at iteration {self.iteration}"

    @classmethod
    def of(cls, stored: StoredCheckpoint) -> "CheckpointRef":
        """Refer to an open checkpoint. A folder inside the hub's cache is referred to by its repository and commit."""
        root = absolute(stored.folder.root)
        base = cls(str(root))
        if snapshot := _HUB_SNAPSHOT.fullmatch(root.as_posix()):
            cache = Path(snapshot["cache"])
            cache_dir = None if cache == _default_cache() else str(cache)
            base = cls(snapshot["name"].replace("--", "/"), snapshot["commit"], cache_dir=cache_dir)
        if isinstance(stored.folder, SatFolder):
            recipes = stored.manifest.mixins if stored.manifest else []
            iteration = None if stored.folder.tag == "." else stored.folder.tag
            mixins = tuple(recipe["name"] for recipe in recipes)
            base = dataclasses.replace(base, iteration=iteration, format="sat", mixins=mixins)
        return base

    @classmethod
    def from_dict(cls, content: Any, place: object) -> "CheckpointRef":
        """Parse what `to_dict` gave. `place` names the file in errors."""
        if isinstance(content, dict) and content.get("name"):
            keys = ("name", "revision", "iteration", "cache_dir", "format")
            texts = {key: content[key] for key in keys if content.get(key) is not None}
            mixins = content.get("mixins", [])
            if isinstance(mixins, list) and all(isinstance(text, str) for text in (*texts.values(), *mixins)):
                return cls(**texts, mixins=tuple(mixins))
        raise CheckpointError(f"{place} is damaged: {content!r:.200} does not name a base. Restore the file.")

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in (vars(self) | {"mixins": list(self.mixins)}).items() if value}

    def open(self) -> StoredCheckpoint:
        """Open the checkpoint. Only a commit that the hub's cache lacks is downloaded."""
        return StoredCheckpoint(open_folder(self._locate(local_files_only=not self.needs_download()), self.iteration))

    def needs_download(self) -> bool:
        """Return whether this is a hub commit that is not in the local cache."""
        if self.revision is None:
            return False
        try:
            self._locate(local_files_only=True)
        except (SatError, OSError):
            return True
        return False

    def _locate(self, local_files_only: bool) -> Path:
        options: dict[str, Any] = {"revision": self.revision, "cache_dir": self.cache_dir, "tag": self.iteration}
        return locate(self.name, local_files_only=local_files_only, **options)


def note_loaded(model: HookedModel, stored: StoredCheckpoint) -> None:
    """Record that the model's weights come from `stored`, after the checkpoints that `stored` itself came from."""
    model.provenance.bases = _pruned([*ancestors(stored), CheckpointRef.of(stored)])


def note_saved(model: HookedModel, folder: Path, tag: str | None) -> None:
    """Record that the model was saved to `folder` as the iteration `tag`. A tag of None means a Hugging Face export."""
    saved = CheckpointRef(str(absolute(folder)))
    if tag is not None:
        unmerged = tuple(name for name in added_mixins(model) if not model.get_mixin(name).is_merged)
        saved = CheckpointRef(saved.name, iteration=tag, format="sat", mixins=unmerged)
    model.provenance.bases = _pruned([*known(model), saved])


def known(model: HookedModel) -> list[CheckpointRef]:
    """Return the checkpoints that the model was loaded from or saved to, oldest first."""
    return [CheckpointRef.from_dict(content, "The model's record") for content in model.provenance.bases]


def ancestors(stored: StoredCheckpoint) -> list[CheckpointRef]:
    """Return the checkpoints that `stored` came from, oldest first."""
    if stored.manifest is None:
        return []
    if stored.manifest.bases:
        return [
            CheckpointRef.from_dict(content, f"The manifest of {stored.place}") for content in stored.manifest.bases
        ]
    return _named_by_run(stored.folder.root / "run.json")


def _named_by_run(path: Path) -> list[CheckpointRef]:
    """Read the starting model from a run's `run.json`, for a version 1 manifest, which records no lineage."""
    try:
        model = read_json(path)["config"]["model"]
        if isinstance(model, str):
            return [CheckpointRef(model)]
        location = {key: model.get(key) for key in ("name", "revision", "cache_dir")}
        if model.get("specific_iteration") is not None:
            location["iteration"] = str(model["specific_iteration"])
        return [CheckpointRef.from_dict(location, path)]
    except (OSError, CheckpointError, LookupError, TypeError, AttributeError):
        return []  # the folder is not a training run, or the run began with a new model


def _pruned(bases: list[CheckpointRef]) -> list[dict[str, Any]]:
    """Shorten a lineage and return it as JSON, so that it stays small in a training loop that saves often.

    Checkpoints that a later save has overwritten are dropped, as are all but the last few of a series.
    """
    newest_at = {(base.name, base.revision, base.iteration): base for base in bases}
    current = [base for base in bases if newest_at[base.name, base.revision, base.iteration] is base]
    kept = current[:1]
    for at in range(1, len(current)):
        base = current[at]
        successors = sum((later.format, later.mixins) == (base.format, base.mixins) for later in current[at + 1 :])
        if successors < _KEPT:
            kept.append(base)
    return [base.to_dict() for base in kept]


def _default_cache() -> Path:
    from huggingface_hub import constants

    return absolute(Path(constants.HF_HUB_CACHE).expanduser())
