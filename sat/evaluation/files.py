"""Evaluation on a data file: which metric it calls for, and how it is read."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np

from sat.data_utils import holds_images, labelled_samples
from sat.data_utils.formats.encoding import Encoder, plain_texts
from sat.data_utils.formats.fields import text_field
from sat.data_utils.formats.opening import Opener
from sat.data_utils.formats.sources import Source, detect, find_files, name_of
from sat.data_utils.storage.cache import Cache
from sat.data_utils.storage.reading import json_lines, lines, text_blocks
from sat.errors import ConfigError, DataError, did_you_mean, listing
from sat.evaluation.batches import Running
from sat.evaluation.checks import check_causal, tokenizer_of, window_for
from sat.evaluation.classes import accuracy, class_names, is_classifier
from sat.evaluation.images import image_accuracy, reads_images
from sat.evaluation.language import Placed, placed_lambada, placed_perplexity
from sat.evaluation.results import Result
from sat.model.base_model import BaseModel

#: The options that only some metrics have.
_OPTIONS = {
    "perplexity": ("stride", "read_as", "key"),
    "lambada": ("key",),
    "accuracy": ("text_column", "label_column", "label_names"),
}
_READINGS = {
    "whole": "the text as it stands",
    "lines": "each line that is not blank as a document",
    "wikitext": "lines joined with two newlines, as published for WikiText (--read-as whole takes it as it stands)",
}
_WIKITEXT = re.compile(r"wiki\.(train|valid|test)\.(raw|tokens)(\.gz)?")


def evaluate(
    model: BaseModel,
    source: Source,
    *,
    metric: Literal["perplexity", "lambada", "accuracy"] | None = None,
    window: int | None = None,
    stride: int | None = None,
    limit: int | None = None,
    read_as: Literal["whole", "lines", "wikitext"] | None = None,
    key: str | None = None,
    text_column: str | Sequence[str] | None = None,
    label_column: str | None = None,
    label_names: Sequence[str] | None = None,
    **running: Unpack[Running],
) -> Result:
    """`sat eval`: measure the model on a file, a Megatron prefix, a folder or a glob. Images lie in class folders.

    The metric is accuracy for a classifier, lambada for files with that in their names, and otherwise perplexity.
    """
    _check_choice("metric", metric, _OPTIONS)
    _check_choice("read_as", read_as, _READINGS)
    given: dict[str, object] = {"stride": stride, "read_as": read_as, "key": key}
    given |= {"text_column": text_column, "label_column": label_column, "label_names": label_names}
    if reads_images(model) or holds_images(source):
        if metric not in (None, "accuracy"):
            raise ConfigError(f"metric is {metric!r}, but images have only accuracy. Leave it out.")
        _refuse_others(given | {"window": window}, ("label_names",), "images. Leave it out")
        return image_accuracy(model, source, label_names, limit, **running)
    paths = find_files(source)
    name, chosen = name_of(source, paths), metric or _metric_for(model, paths)
    _refuse_others(given, _OPTIONS[chosen], f"the metric {chosen}. Leave it out, or name another metric")

    result: Result
    if chosen == "accuracy":
        samples = labelled_samples(
            source,
            label_names=class_names(model, label_names),
            seq_length=window_for(model, window),
            tokenizer=tokenizer_of(model),
            text_column=text_column,
            label_column=label_column,
        )
        result = accuracy(model, samples, limit=limit, **running)
        return dataclasses.replace(result, reading=samples.describe().removeprefix(f"{name}: "))
    check_causal(model)
    opened = [_passages(path, key) if chosen == "lambada" else _documents(model, path, key, read_as) for path in paths]
    items = chain.from_iterable(items for _, items in opened)
    if chosen == "lambada":
        result = placed_lambada(model, items, name, window, limit, running)
    else:
        result = placed_perplexity(model, items, name, window, stride, limit, running)
    return dataclasses.replace(result, reading="; ".join(dict.fromkeys(reading for reading, _ in opened)))


def _metric_for(model: BaseModel, paths: list[Path]) -> str:
    if is_classifier(model):
        return "accuracy"
    return "lambada" if all("lambada" in path.name.lower() for path in paths) else "perplexity"


def _refuse_others(given: dict[str, object], allowed: Sequence[str], why: str) -> None:
    for option, value in given.items():
        if value is not None and option not in allowed:
            raise ConfigError(f"{option} has no meaning for {why}.")


def _check_choice(option: str, value: str | None, known: dict[str, Any]) -> None:
    if value is not None and value not in known:
        raise ConfigError(f"{option} is {value!r}. Use one of: {listing(known)}.{did_you_mean(str(value), known)}")


def _documents(model: BaseModel, path: Path, key: str | None, read_as: str | None) -> tuple[str, Placed]:
    """How the file is read, and its documents."""
    if detect(path) == "text":
        _refuse_key(path, key)
        read_as = read_as or ("wikitext" if _WIKITEXT.fullmatch(path.name) else "whole")
        return _READINGS[read_as], _text_lines(path) if read_as == "lines" else _one_text(model, path, read_as)
    if read_as is not None:
        raise ConfigError(f"{path} is not plain text, and has its own documents. Leave out read_as.")
    opener = Opener(None, key, None, Cache())  # unlike open_tokens, it drops the padding that a record's mask shows
    if (content := opener.content(path)) == "text":
        return f"each line's {key or 'text'!r} as a document", _json_texts(path, key)
    if content != "token ids":
        raise DataError(f"{path} holds {content}, but perplexity takes text or token ids. Name one field as the key.")
    documents = opener.open(path, content)
    return "documents of token ids", ((documents.place(i), documents[i]) for i in range(len(documents)))


def _passages(path: Path, key: str | None) -> tuple[str, Placed]:
    if (form := detect(path)) == "jsonl":
        return f"each line's {key or 'text'!r} as a passage", _json_texts(path, key)
    if form != "text":
        raise DataError(f"{path} holds token ids, in which no last word can be found. Give text, or use perplexity.")
    _refuse_key(path, key)
    return "each line as a passage", _text_lines(path)


def _refuse_key(path: Path, key: str | None) -> None:
    if key is not None:
        raise ConfigError(f"{path} is plain text, which has no field {key!r}. Leave out key.")


def _one_text(model: BaseModel, path: Path, read_as: str) -> Iterator[tuple[str, np.ndarray]]:
    blocks = text_blocks(path) if read_as == "whole" else _joined_rows(path)
    # In parts, because a tokenizer takes hundreds of bytes for each character that it is given at once.
    pieces = Encoder(tokenizer_of(model)).pieces([(1, blocks)], path, None)
    yield str(path), np.concatenate([np.zeros(0, np.int32), *(np.asarray(piece.ids, np.int32) for piece in pieces)])


def _joined_rows(path: Path) -> Iterator[str]:
    """The rows of the published WikiText keep their own newline, and its blank rows are empty."""
    for number, line in lines(path):
        yield ("\n\n" if number > 1 else "") + (line if line.strip() else "")


def _text_lines(path: Path) -> Iterator[tuple[str, str]]:
    return ((f"{path}, line {number}", "".join(blocks)) for number, blocks in plain_texts(path, "line"))


def _json_texts(path: Path, key: str | None) -> Iterator[tuple[str, str]]:
    for number, record in json_lines(path):
        place = f"{path}, line {number}"
        yield place, text_field(record, key or "text", place)
