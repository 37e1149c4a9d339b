"""Classes by name. A checkpoint can name only what is built in or already imported: it never causes an import."""

import importlib
from collections.abc import Mapping
from typing import Any

from sat.errors import CheckpointError, did_you_mean, listing
from sat.model.recording.codec import copied
from sat.mpu.initialize import current_group, using_group

__all__ = ["MetaModel", "model_registry"]

#: The module under `sat.model.official` of each built-in model, with its Hugging Face `model_type`.
FAMILIES = {
    "BertModel": ("bert_model", "bert"),
    "BloomModel": ("bloom_model", "bloom"),
    "CLIP": ("clip_model", "clip"),
    "DeiTModel": ("deit_model", "deit"),
    "DistilBertModel": ("distilbert_model", "distilbert"),
    "EncoderDecoderModel": ("encoder_decoder_model", None),
    "GLM4Model": ("glm4_model", "glm"),
    "GPT2Model": ("gpt2_model", "gpt2"),
    "GPTNeoModel": ("gptneo_model", "gpt_neo"),
    "LLaMAModel": ("llama_model", "llama"),
    "MAE": ("mae_model", "vit_mae"),
    "MistralModel": ("mistral_model", "mistral"),
    "MixtralModel": ("mixtral_model", "mixtral"),
    "Qwen2Model": ("qwen_model", "qwen2"),
    "Qwen3Model": ("qwen_model", "qwen3"),
    "RobertaModel": ("roberta_model", "roberta"),
    "T5Model": ("t5_model", "t5"),
    "ViTModel": ("vit_model", "vit"),
}


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "sat"


class Registry:
    def __init__(self, kind: str, builtin: Mapping[str, str]) -> None:
        """`builtin` gives the module of each of our own classes, which is imported when it is first asked for."""
        self._kind, self._builtin = kind, builtin
        self._classes: dict[tuple[str, str], type] = {}

    def register(self, cls: type) -> type:
        """A class defined again, as in a notebook, replaces its earlier self."""
        self._classes[cls.__module__, cls.__qualname__] = cls
        return cls

    def names(self) -> list[str]:
        return sorted({*self._builtin, *(cls.__name__ for cls in self._classes.values())})

    def imported(self) -> list[type]:
        """The classes that are defined so far."""
        return list(self._classes.values())

    def __contains__(self, name: str) -> bool:
        return name.rpartition(".")[2] in self.names()

    def get(self, name: str, module: str | None = None) -> Any:
        """The class of this qualified name in `module`, or else the only one with its bare name."""
        bare = name.rpartition(".")[2]
        if bare in self._builtin:
            importlib.import_module(self._builtin[bare])
            if module is not None and _is_ours(module):  # our own classes may have moved
                module = next(home for home, known in self._classes if known == bare and _is_ours(home))
        if module is not None and (module, name) in self._classes:
            return self._classes[module, name]
        found = [cls for cls in self._classes.values() if cls.__name__ == bare]
        if module is not None and not _is_ours(module):  # a user's class is not ours of the same name
            found = [cls for cls in found if not _is_ours(cls.__module__)]
        if len(found) == 1:
            return found[0]
        if found:
            homes = listing(f"{cls.__module__}.{cls.__qualname__}" for cls in found)
            fix = (
                "Call from_pretrained on the right class" if self._kind == "model" else "Pass it in mixins={name: ...}"
            )
            raise CheckpointError(
                f"Several {self._kind} classes are called {bare}: {homes}. {fix}, or import only one."
            )
        raise CheckpointError(f"The {self._kind} class {bare} is not known. {self._fix(bare, module)}")

    def _fix(self, bare: str, module: str | None) -> str:
        if module is None:
            return (
                "Import the code that defines it (on the command line: --import FILE.py)."
                f"{did_you_mean(bare, self._builtin)} Built in: {listing(sorted(self._builtin), 40)}."
                + " To add an architecture, follow docs/add-an-architecture.md."
                * (self._kind == "model")
            )
        if _is_ours(module):
            return "It comes from a later release of sat. Upgrade sat."
        source = "the script that saved this checkpoint" if module == "__main__" else f"the module {module}"
        return (
            f"It was defined in {source}: import or define it before loading (on the command line: --import FILE.py)."
        )


_MIXINS = (
    "ActivationMixin AdapterMixin CachedAutoregressiveMixin LoraMixin MLPHeadMixin PrefixTuningMixin QuantizeMixin "
    "RecomputeMixin RewardHeadMixin ScoreHeadMixin SerializedEmbeddingMixin SerializedLinearMixin ValueHeadMixin"
)
_OFFICIAL = "sat.model.official"
#: The public mixins that architectures are made of.
_BLOCKS = (
    "ALiBiMixin ClassifierMixin EmbeddingNormMixin HiddenStatesMixin LMHeadMixin QKNormMixin RotaryMixin RouterMixin "
    "SlidingWindowMixin UnscaledAttentionMixin ClsMixin ImagePatchEmbeddingMixin InterpolatedPositionEmbeddingMixin"
)
model_registry = Registry(
    "model",
    {
        "BaseModel": "sat.model.base_model",
        "CachedAutoregressiveModel": "sat.model.mixins",
        **{name: f"{_OFFICIAL}.{module}" for name, (module, _) in FAMILIES.items()},
    },
)
mixin_registry = Registry(
    "mixin",
    {
        "BaseMixin": "sat.model.mixin",
        "GPT2FinalMixin": f"{_OFFICIAL}.gpt2_model",
        **dict.fromkeys(_MIXINS.split(), "sat.model.mixins"),
        **dict.fromkeys(_BLOCKS.split(), f"{_OFFICIAL}.blocks"),
    },
)


def class_for_model_type(kind: object, place: str) -> Any:
    """The built-in class for a Hugging Face `model_type`, or else the latest imported one that declares it."""
    builtin = {model_type: name for name, (_, model_type) in FAMILIES.items() if model_type}
    formats = {cls: vars(cls).get("hugging_face") for cls in model_registry.imported()}
    own = {found.model_type: cls for cls, found in formats.items() if found}
    if isinstance(kind, str) and kind in builtin | own:
        return model_registry.get(builtin[kind], "sat") if kind in builtin else own[kind]
    known = sorted(builtin | own)
    raise CheckpointError(
        f"{place} has the model_type {kind!r}, which sat does not implement.{did_you_mean(str(kind), known)} "
        f"It reads: {listing(known, 40)}. To add an architecture, follow docs/add-an-architecture.md."
    )


class MetaModel(type):
    """Registers each model class, and tells each model when its outermost constructor has returned."""

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        model_registry.register(cls)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        # `BaseModel.__init__` makes its group current, for the layers that a subclass goes on to build.
        with using_group(current_group()):
            given = copied((args, kwargs))
            model = super().__call__(*args, **kwargs)
            if hasattr(model, "finish_construction"):
                model.finish_construction(*given)
        return model
