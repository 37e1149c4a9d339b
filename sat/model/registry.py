"""Finds model and mixin classes by name, so that a checkpoint or a training config can name them.

A name can only lead to a class that is built in or that the program has already imported. Nothing read from a file
is ever used as an import path, so loading a checkpoint cannot run code.
"""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

from sat.errors import CheckpointError, did_you_mean, listing
from sat.model.families import FAMILIES, FAMILY_MODULES
from sat.model.recording.arguments import copied
from sat.mpu.groups import current_group, using_group

__all__ = ["MetaModel", "model_registry"]

_HOW_TO_ADD = "To add an architecture, follow docs/add-an-architecture.md."
#: For these, the built-in family comes before a user's class of the same `model_type`. Programs rely on that, since
#: they were built in from the first release. Never add to them.
_ALWAYS_BUILT_IN = (
    *("bert", "bloom", "clip", "deit", "distilbert", "glm", "gpt2", "gpt_neo", "llama"),
    *("mistral", "mixtral", "qwen2", "qwen3", "roberta", "t5", "vit", "vit_mae"),
)


def _is_in_sat(module: str) -> bool:
    return module.partition(".")[0] == "sat"


class Registry:
    """The known classes of one kind, "model" or "mixin". A class registers itself when it is defined.

    `builtin()` maps the name of each built-in class to a module that exports it, which is imported on first use.
    """

    def __init__(self, kind: str, builtin: Callable[[], Mapping[str, str]]) -> None:
        self._kind = kind
        self.builtin = builtin
        self._classes: dict[tuple[str, str], type] = {}

    def register(self, cls: type) -> type:
        """Add a class. One that is defined again, as in a notebook, replaces the earlier definition."""
        self._classes.pop((cls.__module__, cls.__qualname__), None)  # so that the order is that of definition
        self._classes[cls.__module__, cls.__qualname__] = cls
        return cls

    def names(self) -> list[str]:
        """Return the sorted names of all built-in and imported classes."""
        return sorted({*self.builtin(), *(cls.__name__ for cls in self._classes.values())})

    def imported(self) -> list[type]:
        """Return the classes that have been defined so far in this process."""
        return list(self._classes.values())

    def __contains__(self, name: str) -> bool:
        return name.rpartition(".")[2] in self.names()

    def get(self, name: str, module: str | None = None) -> Any:
        """Return the class with this qualified name in `module`, or else the only class with the same short name.

        Any module inside sat, such as "sat" itself, selects the built-in class. So old checkpoints still open after a
        built-in class has moved to another file. Without a module, a user's class comes before a built-in one, so that
        a new built-in class changes nothing for a program that has its own of that name.
        """
        short_name = name.rpartition(".")[2]
        if short_name in self.builtin():
            builtin = getattr(importlib.import_module(self.builtin()[short_name]), short_name)
            if module is not None and _is_in_sat(module):
                return builtin
        if module is not None and (module, name) in self._classes:
            return self._classes[module, name]
        found = [cls for cls in self._classes.values() if cls.__name__ == short_name]
        users = [cls for cls in found if not _is_in_sat(cls.__module__)]
        if module is None:
            found = users or found
        elif not _is_in_sat(module):  # a built-in class never stands in for a user's
            found = users
        if not found:
            raise CheckpointError(f"The {self._kind} class {short_name} is not known. {self._fix(short_name, module)}")
        if len(found) > 1:
            paths = listing(f"{cls.__module__}.{cls.__qualname__}" for cls in found)
            fix = "Pass it in mixins={name: ...}"
            if self._kind == "model":
                fix = "Call from_pretrained on the right class"
            raise CheckpointError(
                f"Several {self._kind} classes are called {short_name}: {paths}. {fix}, or import only one."
            )
        return found[0]

    def _fix(self, short_name: str, module: str | None) -> str:
        """Tell the user how to make an unknown class known."""
        if module is None:
            names = sorted(self.builtin())
            fix = (
                "Import the code that defines it (on the command line: --import FILE.py)."
                f"{did_you_mean(short_name, names)} Built in: {listing(names, len(names))}."
            )
            return f"{fix} {_HOW_TO_ADD}" if self._kind == "model" else fix
        if _is_in_sat(module):
            return "It comes from a later release of sat. Upgrade sat."
        fix = "import or define it before loading (on the command line: --import FILE.py)."
        if module != "__main__":
            return f"It was defined in the module {module}: {fix}"
        return (
            f"It was defined in the script that saved this checkpoint: {fix} Importing runs the whole script, so "
            'first put the rest of its code under `if __name__ == "__main__":`.'
        )


@functools.cache
def _builtin_models() -> dict[str, str]:
    return {
        "BaseModel": "sat.model.base_model",
        "CachedAutoregressiveModel": "sat.model.mixins.cached",
        **FAMILY_MODULES,
    }


@functools.cache
def _builtin_mixins() -> dict[str, str]:
    """Collect the mixins that the two packages of mixins export. Both import this module, so it is done on demand."""
    modules = {"GPT2FinalMixin": FAMILY_MODULES["GPT2Model"]}
    for path in ("sat.model.mixins", "sat.model.official.blocks"):
        package = importlib.import_module(path)
        for name in package.__all__:
            if name.endswith("Mixin"):
                modules[getattr(package, name).__name__] = path
    return modules


model_registry = Registry("model", _builtin_models)
mixin_registry = Registry("mixin", _builtin_mixins)


def class_for_model_type(model_type: object, place: str, wanted: type | None = None) -> Any:
    """Return the model class that reads Hugging Face checkpoints of this `model_type`.

    The format of `wanted`, the class that the caller is loading, comes first. Next is the user's most recently defined
    class that declares such a format, and then a built-in family. So a program keeps its own class when a later release
    adds that family. `place` names the config file in the error.
    """
    builtin = {name: family for family in FAMILIES for name in (family.model_type, *family.inside) if name}
    users_last = sorted(model_registry.imported(), key=lambda cls: not _is_in_sat(cls.__module__))
    declared: dict[str, type] = {}
    for cls in (*users_last, *reversed(wanted.__mro__ if wanted else ())):
        hf_format = vars(cls).get("hugging_face")
        if hf_format is None:
            continue
        for name in hf_format.model_types:
            # A format that was copied for another text model does not take over its original's multimodal files.
            if name not in builtin or hf_format.model_type in (name, builtin[name].model_type):
                declared[name] = cls
    if isinstance(model_type, str):
        if model_type in declared and model_type not in _ALWAYS_BUILT_IN:
            return declared[model_type]
        if model_type in builtin:
            return model_registry.get(builtin[model_type].class_name, "sat")
    known = sorted({*builtin, *declared})
    raise CheckpointError(
        f"{place} has the model_type {model_type!r}, which sat does not implement."
        f"{did_you_mean(str(model_type), known)} It reads: {listing(known, len(known))}."
    )


class MetaModel(type):
    """The metaclass of models. It registers each class, and calls `finish_construction` on each new instance.

    That call comes after the outermost `__init__` has returned, so it sees the mixins that subclasses add there.
    """

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        model_registry.register(cls)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        # `BaseModel.__init__` makes its process group current, for the layers that a subclass goes on to build.
        # This block restores the previous group afterwards.
        with using_group(current_group()):
            given = copied((args, kwargs))
            model = super().__call__(*args, **kwargs)
            if hasattr(model, "finish_construction"):
                model.finish_construction(*given)
        return model
