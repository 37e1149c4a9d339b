"""Finds a text model in Hugging Face files that hold more: the towers of a multimodal model, or extra heads.

A family describes only its plain text model. `Multimodal` translates a larger checkpoint's config and tensor names to
that model's, before the family's own tables see them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sat.errors import CheckpointError

#: The options that the outer config decides if it has them, as it does in transformers.
_OUTER_OPTIONS = (
    *("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"),
    *("quantization_config", "transformers_weights", "is_causal"),
    *("architectures", "id2label", "num_labels", "problem_type"),  # they describe a classifier
)
#: Where transformers keeps a text model: in its newer spelling, in its older one, and in a model without a head.
_PREFIXES = {
    "model.language_model": "model",
    "language_model.model": "model",
    "language_model.lm_head": "lm_head",
    "language_model": "model",
}


@dataclass(frozen=True)
class Multimodal:
    """A kind of Hugging Face checkpoint that has a family's text model inside it."""

    #: The `model_type` of the whole checkpoint.
    model_type: str
    #: The modules that are no part of the text model, such as "vision_tower". They may be under "model." or not.
    towers: Sequence[str]
    #: The option that holds the text model's config.
    config_key: str = "text_config"
    #: Maps the checkpoint's modules to the text model's. The first that fits applies, and PEFT exports use the first.
    prefixes: Mapping[str, str] = field(default_factory=_PREFIXES.copy)
    #: Whether transformers' `AutoModelForCausalLM` builds the whole model from these files, or only the text model.
    #: PEFT loads a base that way, so this decides the module names in an exported adapter.
    causal_lm_has_towers: bool = True

    def text_config(self, content: Mapping[str, Any], model_type: str, place: str) -> dict[str, Any]:
        """Return the config of the text model, which must be a `model_type`, from the checkpoint's whole `content`."""
        inner = content.get(self.config_key) or {}
        if not isinstance(inner, dict):
            raise CheckpointError(f"{place}: {self.config_key} is {inner!r:.80}, but should hold options. Correct it.")
        if inner.get("model_type", model_type) != model_type:
            raise CheckpointError(
                f"{place} sets {self.config_key}.model_type={inner['model_type']!r}, "
                f"but sat implements only {model_type} inside {self.model_type}."
            )
        outer = {key: content[key] for key in _OUTER_OPTIONS if content.get(key) is not None}
        return inner | outer | {"model_type": model_type}

    @property
    def tower_modules(self) -> list[str]:
        """The towers, in both of their spellings."""
        return [prefix + tower for tower in self.towers for prefix in ("", "model.")]

    def text_name(self, name: str) -> str:
        """Convert the name of one of the checkpoint's tensors or modules to its name in the plain text model."""
        module = module_holding(name, self.prefixes)
        return name if module is None else self.prefixes[module] + name.removeprefix(module)

    def whole_name(self, name: str) -> str:
        """Convert a name in the plain text model to its name in transformers' whole model."""
        outer, inner = next(iter(self.prefixes.items()))
        return outer + name.removeprefix(inner) if module_holding(name, [inner]) else name


def module_holding(name: str, modules: Iterable[str]) -> str | None:
    """Return the first of `modules` that is `name` or has it inside, or None."""
    return next((module for module in modules if f"{name}.".startswith(f"{module}.")), None)
