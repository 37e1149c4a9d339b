"""Records where a model came from: its constructor's arguments, its checkpoint, and the files that came with it.

Saving needs these besides the config, the weights and the mixins.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sat.images import ImageProcessor
from sat.model.edits import Bookkeeping
from sat.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class Origin:
    """Records which weights a model loaded from its checkpoint, and which of the checkpoint's it left unused."""

    #: The checkpoint's folder, for messages.
    place: str
    #: The state-dict keys that were loaded, as they would be without wrappers such as LoRA.
    loaded: frozenset[str]
    #: The checkpoint's keys that were not loaded, shortened to their common prefixes.
    unused: tuple[str, ...]


@dataclass
class Companions:
    """Holds the files that came with a model's weights, such as its generation settings and licence.

    They are kept in memory, since their folder may be gone by the time that the model is saved.
    """

    files: dict[str, bytes] = field(default_factory=dict)
    #: The objects that were read from the files. If the model has others when it is saved, their files are left out.
    tokenizer: Tokenizer | None = None
    image_processor: ImageProcessor | None = None


@dataclass
class Provenance(Bookkeeping):
    """Holds what a model remembers about how it was built and loaded. Every model has one, as `model.provenance`."""

    #: The constructor's first argument, and those of its other arguments that a checkpoint must record.
    args: Any
    constructor_args: list[Any] = field(default_factory=list)
    constructor_kwargs: dict[str, Any] = field(default_factory=dict)
    #: The folder that the model was loaded from, and the settings that were stored there.
    source: Path | None = None
    kept_settings: dict[str, Any] = field(default_factory=dict)
    #: None until a checkpoint's weights have been loaded.
    origin: Origin | None = None
    #: The checkpoints that it was loaded from or saved to, oldest first. See `pretrained.lineage`.
    bases: list[dict[str, Any]] = field(default_factory=list)
    companions: Companions = field(default_factory=Companions)
    #: The ids that `add_tokens` has added, whose rows a LoRA trains. Merging that LoRA takes them off the list.
    new_tokens: list[int] = field(default_factory=list)
