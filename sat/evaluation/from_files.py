"""`evaluate`, which chooses the metric for a model and a data source, and reads the source for that metric."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Literal, Unpack

import numpy as np

from sat.data_utils import Documents, holds_images, labelled_samples
from sat.data_utils.documents import DocumentReader, content_of, find_documents, read_texts, read_token_ids
from sat.data_utils.formats.text import read_blocks, read_lines
from sat.data_utils.sources import RECORD_FORMATS, DataFile, DataSource, as_source, source_name
from sat.data_utils.storage.cache import Cache
from sat.data_utils.tokenizing import TextDocument, TextEncoder
from sat.errors import ConfigError, DataError, did_you_mean, listing, printable
from sat.evaluation.classification import accuracy, class_names, image_accuracy, is_classifier, reads_images
from sat.evaluation.language import Answers, NamedDocuments, lambada_of_named, perplexity_of_named
from sat.evaluation.results import Result
from sat.evaluation.running import RunOptions, check_causal, tokenizer_of, window_for
from sat.evaluation.seq2seq import answer_perplexity
from sat.model.base_model import BaseModel
from sat.model.image_tokens import image_input_of
from sat.model.official.encoder_decoder_model import EncoderDecoderModel
from sat.model.settings import live_config

#: Each metric, and the options that apply to it but not to all.
_METRIC_OPTIONS = {
    "perplexity": ("stride", "read_as", "key"),
    "lambada": ("key",),
    "accuracy": ("text_column", "label_column", "label_names"),
}
#: The values of `read_as`, and how a result describes each.
_READINGS = {
    "whole": "the text as it stands",
    "lines": "each line that is not blank as a document",
    "wikitext": "lines joined with two newlines, as published for WikiText (--read-as whole takes it as it stands)",
}
_WIKITEXT = re.compile(r"wiki\.(train|valid|test)\.(raw|tokens)(\.gz)?")


def evaluate(
    model: BaseModel,
    source: DataSource,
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
    **running: Unpack[RunOptions],
) -> Result:
    """Evaluate a model on a data source, a list of dicts or a `Dataset`, as `sat eval` does with the same options.

    The default metric is accuracy for a classifier, lambada for files with that word in their names, and otherwise
    perplexity. Images must lie in class folders. An option that does not apply to the metric is an error.
    """
    source = as_source(source)
    _check_choice("metric", metric, _METRIC_OPTIONS)
    _check_choice("read_as", read_as, _READINGS)
    given: dict[str, object] = {"stride": stride, "read_as": read_as, "key": key}
    given |= {"text_column": text_column, "label_column": label_column, "label_names": label_names}
    if reads_images(model) or holds_images(source):
        if metric not in (None, "accuracy"):
            raise ConfigError(f"metric is {metric!r}, but images have only accuracy. Leave it out.")
        _refuse_unused(given | {"window": window}, ("label_names",), "images. Leave it out")
        return image_accuracy(model, source, label_names, limit, **running)
    files = find_documents(source, key)
    name, chosen = source_name(source, files), metric or _default_metric(model, files)
    _refuse_unused(given, _METRIC_OPTIONS[chosen], f"the metric {chosen}. Leave it out, or name another metric")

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
        return dataclasses.replace(result, reading=samples.describe().removeprefix(printable(f"{name}: ")))
    if (
        chosen == "perplexity"
        and isinstance(model, EncoderDecoderModel)
        and content_of(files[0], key) == "prompts and responses"
    ):
        _refuse_unused(given, ("key",), "an encoder-decoder. Leave it out")
        return answer_perplexity(model, source, key, window, limit, running)
    check_causal(model)
    if chosen == "lambada":
        opened = [_lambada_passages(file, key) for file in files]
        passages = chain.from_iterable(passages for _, passages in opened)
        result = lambada_of_named(model, passages, name, window, limit, running)
    else:
        opened = [_perplexity_documents(model, file, key, read_as) for file in files]
        documents = chain.from_iterable(documents for _, documents in opened)
        result = perplexity_of_named(model, documents, name, window, stride, limit, running)
    return dataclasses.replace(result, reading="; ".join(dict.fromkeys(reading for reading, _ in opened)))


def _default_metric(model: BaseModel, files: list[DataFile]) -> str:
    if is_classifier(model):
        return "accuracy"
    return "lambada" if all("lambada" in file.path.name.lower() for file in files) else "perplexity"


def _refuse_unused(given: dict[str, object], allowed: Sequence[str], why: str) -> None:
    """Raise if an option outside `allowed` was given, so that it is not silently ignored."""
    for option, value in given.items():
        if value is not None and option not in allowed:
            raise ConfigError(f"{option} has no meaning for {why}.")


def _check_choice(option: str, value: str | None, known: Collection[str]) -> None:
    if value is not None and value not in known:
        raise ConfigError(f"{option} is {value!r}. Use one of: {listing(known)}.{did_you_mean(str(value), known)}")


def _perplexity_documents(
    model: BaseModel, file: DataFile, key: str | None, read_as: str | None
) -> tuple[str, NamedDocuments]:
    """Return a description of how the file is read, and its documents as texts or token ids."""
    if read_as is not None and file.format in ("text", "csv", "tsv"):
        file = DataFile(file.path, "text", is_explicit=True)
    content = content_of(file, key)
    if file.format == "text":
        _refuse_key(file, key)
        if read_as is None:
            read_as = "wikitext" if _WIKITEXT.fullmatch(file.path.name) else "whole"
        if read_as == "lines":
            return _READINGS[read_as], _texts_by_line(file, None)
        return _READINGS[read_as], _whole_text(model, file.path, read_as)
    if read_as is not None:
        raise ConfigError(f"{file.path} is not plain text, and has its own documents. Leave out read_as.")
    if content == "text":
        return f"each {file.unit}'s {key or 'text'!r} as a document", _texts_by_line(file, key)
    if content == "token ids":
        documents = read_token_ids(file, key, Cache())
        reading = "documents of token ids" if documents.marks is None else "the labelled tokens of each document"
        return reading, _stored_documents(documents)
    tokenizer, eos = tokenizer_of(model), live_config(model).eos_token_id
    if eos is None:
        eos = tokenizer.eos_token_id
    reader = DocumentReader(tokenizer, key, eos[0] if isinstance(eos, tuple) else eos, Cache(), image_input_of(model))
    return "the answers of each conversation, as in training", _stored_documents(reader.open(file, content))


def _stored_documents(documents: Documents) -> NamedDocuments:
    """Yield the place and the ids of each document, with its loss mask if the file has any."""
    for index, ids in enumerate(documents):
        if documents.marks is None:
            yield documents.place(index), ids
        else:
            start, stop = documents.edges(index, index + 1)
            yield documents.place(index), Answers(ids, documents.marks[start:stop] != 0, documents.images(index))


def _lambada_passages(file: DataFile, key: str | None) -> tuple[str, NamedDocuments]:
    """Return a description of how the file is read, and its passages."""
    if file.format in RECORD_FORMATS:
        return f"each {file.unit}'s {key or 'text'!r} as a passage", _texts_by_line(file, key)
    if file.format != "text":
        raise DataError(
            f"{file.path} holds token ids, in which no last word can be found. Give text, or use perplexity."
        )
    _refuse_key(file, key)
    file.warn_if_misnamed()
    return "each line as a passage", _texts_by_line(file, None)


def _refuse_key(file: DataFile, key: str | None) -> None:
    if key is not None:
        raise ConfigError(f"{file.path} is plain text, which has no field {key!r}. Leave out key.")


def _texts_by_line(file: DataFile, key: str | None) -> Iterator[tuple[str, str]]:
    """Yield the place and the text of each record, or of each line of plain text."""
    for line, blocks in read_texts(file, key, split="line"):
        yield file.place(line), "".join(blocks)


def _whole_text(model: BaseModel, path: Path, read_as: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a text file as one document of ids. It is tokenised in parts, which takes far less memory."""
    blocks = read_blocks(path) if read_as == "whole" else _wikitext_blocks(path)
    parts = [np.zeros(0, np.int32)]
    for chunk in TextEncoder(tokenizer_of(model)).encode_documents([TextDocument(1, blocks)], path, None):
        parts.append(np.asarray(chunk.ids, np.int32))
    yield str(path), np.concatenate(parts)


def _wikitext_blocks(path: Path) -> Iterator[str]:
    """Yield WikiText as its published perplexities read it: the data set's rows, joined with two newlines.

    A row is a line with its own newline, or the empty string if the line is blank.
    """
    for number, line in read_lines(path):
        if number > 1:
            yield "\n\n"
        if line.strip():
            yield line
