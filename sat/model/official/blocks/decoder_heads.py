"""Gives any decoder's Hugging Face format the heads that transformers builds on all of them in the same way.

Those are `...ForSequenceClassification`, `...ForTokenClassification`, and the bare `...Model` of an embedding model.
`FamilyModel` applies this, so a family's own format describes only its language model.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from sat.checkpoint import Derived, Field, HuggingFaceFormat, NameMap, Options

#: The name of the mixin that takes the place of the language head, and the prefix of its keys.
HEAD_MIXIN = "task-head"
HEAD_PREFIX = f"mixins.{HEAD_MIXIN}."
_ENDINGS = {
    "sequence_classification": "ForSequenceClassification",
    "token_classification": "ForTokenClassification",
    "none": "Model",
}
_LANGUAGE_HEADS = ("lm_head.weight", "embed_out.weight")


class _HeadField(Derived):
    """The field that `with_task_heads` adds. Its class shows that a format has it already."""


@dataclasses.dataclass(frozen=True)
class _NamesWithHead:
    """A decoder's function from a config to a name map, extended to the task heads."""

    of_language_model: Callable[[Any], NameMap]

    def __call__(self, config: Any) -> NameMap:
        names = self.of_language_model(config)
        if config.task_head == "causal_lm":
            return names
        # The first families in transformers have backbones and token classifiers of other names than all later ones.
        is_older = config.task_head == "token_classification" and names.prefix != "model."
        rules = {**names.rules, HEAD_PREFIX + "classifier": "classifier" if is_older else "score"}
        ignored = [*names.ignored, *_LANGUAGE_HEADS]
        return dataclasses.replace(names, rules=rules, ties={}, ignored=ignored, bare=config.task_head == "none")


def with_task_heads(family: HuggingFaceFormat) -> HuggingFaceFormat:
    """Return a decoder's format, extended to the checkpoints of its classifiers and of its bare backbone."""
    fields = [entry for entry in family.fields if not isinstance(entry, _HeadField)]
    names = family.names if isinstance(family.names, _NamesWithHead) else _NamesWithHead(family.names)
    stem = re.sub("(ForCausalLM|LMHeadModel)$", "", family.architecture)
    if family.model_type.endswith("_text") and not stem.endswith("Text"):
        stem += "Text"
    ties = [entry for entry in fields if isinstance(entry, Field) and entry.ours == "tie_word_embeddings"]

    def read(options: Options) -> dict[str, Any]:
        architecture = (options.get("architectures") or [""])[0]
        for head in ("sequence_classification", "token_classification"):
            if architecture.endswith(_ENDINGS[head]):
                return {"task_head": head, **_read_classifier(options, head)}
        # A backbone that was saved alone is still a language model if its head is its embedding matrix.
        is_tied = not ties or ties[-1].read(options)["tie_word_embeddings"]
        has_head = is_tied or any(options.stores(name, False) for name in _LANGUAGE_HEADS)
        return {"task_head": "none"} if architecture == stem + "Model" and not has_head else {}

    def write(config: Any) -> dict[str, Any]:
        if config.task_head == "causal_lm":
            return {}
        options: dict[str, Any] = {"architectures": [stem + _ENDINGS[config.task_head]]}
        if config.task_head == "none":
            return options | {"tie_word_embeddings": False}
        if config.task_head == "token_classification":
            options["classifier_dropout"] = config.classifier_dropout or 0.0
        return options | write_labels(config, config.num_labels)

    head = _HeadField(read, write, {"id2label": "label_names"})
    return dataclasses.replace(family, fields=[*fields, head], names=names)


def _read_classifier(options: Options, head: str) -> dict[str, Any]:
    settings = read_labels(options, "num_labels")
    if head == "token_classification":
        if not options.get("token_classification_bias", True):
            options.refuse("token_classification_bias")
        rates = (options.get("classifier_dropout"), options.get("hidden_dropout"), 0.1)
        settings["classifier_dropout"] = next(rate for rate in rates if rate is not None)
    return settings


def read_labels(options: Options, count_field: str, default_count: int = 2) -> dict[str, Any]:
    """Read a classifier's classes from `id2label`. `count_field` is the setting that holds their number."""
    by_number = {int(number): str(name) for number, name in (options.get("id2label") or {}).items()}
    names = [by_number[number] for number in range(len(by_number))]
    are_placeholders = all(name == f"LABEL_{number}" for number, name in enumerate(names))
    return {
        count_field: len(names) or options.get("num_labels", default_count),
        "label_names": None if are_placeholders else names,
        "problem_type": options.get("problem_type"),
    }


def write_labels(config: Any, count: int) -> dict[str, Any]:
    """Return the Hugging Face options that describe a classifier of `count` classes."""
    names = config.label_names or [f"LABEL_{number}" for number in range(count)]
    return {
        "problem_type": config.problem_type,
        "id2label": dict(enumerate(names)),
        "label2id": {name: number for number, name in enumerate(names)},
    }
