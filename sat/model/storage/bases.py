"""The checkpoints that a model was loaded from or saved to, one of which is the base of its adapters."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from sat.model.storage.stored import Stored

if TYPE_CHECKING:
    from sat.model.base_model import BaseModel


def note_loaded(model: "BaseModel", stored: Stored) -> None:
    """Remember that the model's weights come from `stored`, and which bases that checkpoint names."""
    model._bases = list(stored.manifest.bases) if stored.manifest else []


def note_saved(model: "BaseModel", folder: Path, tag: str | None) -> None:
    """Remember that the model was saved to `folder`, as the iteration `tag` unless it was exported."""


def record(model: "BaseModel") -> list[dict[str, Any]]:
    """What a manifest keeps of the bases."""
    return list(model._bases)
