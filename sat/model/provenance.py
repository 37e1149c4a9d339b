"""How a model was made: what saving it needs besides its config, weights and mixins."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sat.images import ImageProcessor
from sat.model.edits import Bookkeeping
from sat.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class Origin:
    """What a model took from its checkpoint, and what it left there."""

    place: str
    #: The model's keys, as they are without wrappers.
    loaded: frozenset[str]
    #: The checkpoint's keys that were not loaded, in short.
    unused: tuple[str, ...]


@dataclass
class Companions:
    """What came with a model. The files are held in memory, since their folder may be gone by the time of a save."""

    files: dict[str, bytes] = field(default_factory=dict)
    #: The objects that were read from them. A model that has others by now leaves that kind of file behind.
    tokenizer: Tokenizer | None = None
    image_processor: ImageProcessor | None = None


@dataclass
class Provenance(Bookkeeping):
    #: The constructor's first argument, and those of its others that the config and weights do not tell.
    args: Any
    constructor_args: list[Any] = field(default_factory=list)
    constructor_kwargs: dict[str, Any] = field(default_factory=dict)
    #: The folder that the model was loaded from, and the settings there.
    source: Path | None = None
    kept_settings: dict[str, Any] = field(default_factory=dict)
    #: None until a checkpoint's weights are in.
    origin: Origin | None = None
    #: The checkpoints that its weights came from, as `pretrained.bases` records them.
    bases: list[dict[str, Any]] = field(default_factory=list)
    companions: Companions = field(default_factory=Companions)
