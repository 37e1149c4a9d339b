"""Writes the advice for a Hugging Face checkpoint whose architecture sat lacks: the nearest family, and a recipe."""

import re
from collections.abc import Iterable
from typing import Any

from sat.checkpoint.folders import HuggingFaceFolder
from sat.checkpoint.hf_experts import stacked_name
from sat.errors import SatError, listing
from sat.model.families import FAMILIES
from sat.model.registry import model_registry

#: A family is named only if its name map covers this share of the kinds of tensor in the checkpoint.
_MIN_COVERED = 0.6
#: The most kinds of tensor to compare. A transformer has a few dozen.
_MAX_KINDS = 300

_FROM_FAMILY = """\
from dataclasses import replace
from sat.model import {family}

class {name}({family}):
    hugging_face = replace({family}.hugging_face, model_type={model_type!r}, architecture={architecture!r})"""
_FROM_NOTHING = """\
from sat import BaseModel
from sat.checkpoint import Field, HuggingFaceFormat, NameMap

class {name}(BaseModel):
    hugging_face = HuggingFaceFormat(
        {model_type!r},
        {architecture!r},
        fields=[Field("num_layers", "num_hidden_layers"), ...],  # sat's setting, and the option in config.json
        names=lambda config: NameMap({{"transformer.word_embeddings": ...}}),  # sat's module, and the file's
    )"""


def how_to_add(folder: HuggingFaceFolder) -> str:
    """Return the lines that tell a user how to start a class for the checkpoint in `folder`."""
    model_type, named = folder.config.get("model_type"), folder.config.get("architectures")
    if not isinstance(model_type, str):
        return "Add the model_type that transformers knows it by."
    stem = "".join(word.capitalize() for word in re.findall("[A-Za-z][A-Za-z0-9]*", model_type[:80]))
    blanks = {
        "name": f"{stem or 'My'}Model",
        "model_type": model_type[:80],
        "architecture": str(named[0])[:80] if isinstance(named, list) and named else f"{stem}Model",
    }
    family, uncovered = _nearest_family(_tensor_names(folder))
    if family is None:
        likeness, recipe = "", _FROM_NOTHING.format(**blanks)
    else:
        exceptions = f", except for {listing(uncovered, 6)}" if uncovered else ""
        likeness = f"Its tensors are named like those of {family.__name__}{exceptions}. "
        recipe = _FROM_FAMILY.format(family=family.__name__, **blanks)
    indented = "\n".join(f"    {line}".rstrip() for line in recipe.splitlines())
    return (
        f"{likeness}To add it, start from this class, and define it before loading (on the command line: --import "
        f"FILE.py):\n\n{indented}\n\nThen add a mixin for whatever it computes differently, and compare its logits "
        "with those of transformers. docs/add-an-architecture.md shows how."
    )


def _tensor_names(folder: HuggingFaceFolder) -> Iterable[str]:
    try:
        return folder.tensors
    except SatError:  # the architecture is the fault to report
        return ()


def _nearest_family(names: Iterable[str]) -> tuple[Any, list[str]]:
    """Return the built-in class whose tensor names are most like `names`, or None, and the names that it lacks."""
    kinds = {re.sub(r"\.\d+\.", ".*.", name): name for name in names}  # one name for all layers and experts
    if not 0 < len(kinds) <= _MAX_KINDS:
        return None, []
    candidates = []
    for family in FAMILIES:
        cls = model_registry.get(family.class_name, "sat")
        if cls.hugging_face is None:
            continue
        try:
            settings = cls.architecture_defaults | cls.hugging_face.read_config({}, "")
            name_map = cls.hugging_face.names(cls.config_class(**settings))
        except SatError:  # it has no defaults for some options
            continue
        uncovered = [
            kind
            for kind, name in kinds.items()
            if not (name_map.match_hf_name(name) or name_map.match_hf_name(stacked_name(name)))
        ]
        # Of the families that cover as much, the one with the fewest rules and base classes adds the least.
        candidates.append(((len(uncovered), len(name_map.rules), len(cls.__mro__)), cls, uncovered))
    _, cls, uncovered = min(candidates, key=lambda candidate: candidate[0])
    return (cls, uncovered) if len(uncovered) <= (1 - _MIN_COVERED) * len(kinds) else (None, [])
