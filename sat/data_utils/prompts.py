"""Prompts for a model to answer."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sat.data_utils.formats.encoding import Encoder
from sat.data_utils.formats.fields import check_text
from sat.data_utils.formats.sources import Source, detect
from sat.data_utils.formats.turns import joined, prompt_of
from sat.data_utils.records import Records
from sat.data_utils.samples import Samples, check_share, check_tokenizer, check_whole, counted, span_of
from sat.data_utils.storage.cache import Cache, digest_of
from sat.data_utils.storage.reading import json_lines, lines
from sat.data_utils.storage.store import Piece
from sat.errors import DataError, SatError, listing

if TYPE_CHECKING:
    from sat.tokenization import Tokenizer


_FIELDS = ("prompt", "messages", "text")
_SUBJECTS = """The movie, My neighbour, This book, Our hotel, The ending, Her speech, The new phone, That restaurant,
His first album, The weather, Monday morning, The train ride, Their plan, The coffee, My old job, The second season,
This game, The lecture, Our landlord, The sequel, Dinner, The city, Customer service, The main actor, My laptop,
The concert, This update, The meeting, Her latest novel, The flight, Last night, The soup, Our team, The report,
My brother, The museum, This product, The script, High school, The traffic, His advice, The beach, Their response,
The director, My first week, The garden, This software, The exam, Our trip, The music, Winter, The doctor,
The apartment, His behaviour, The interview, This story, The party, My commute, The election, Her performance,
The pizza, Our teacher, The festival, This camera, The wedding, My weekend, The documentary, Their new song,
The hospital, Breakfast, The final match, This course, The waiter, Our manager, The painting, My car, The play,
That summer, The library, His explanation"""
_LEADS = ("{}", "{} was", "{} is", "{} seemed", "{} made me", "{} has been", "{}, to be honest,", "{} turned out")


def prompt_samples(
    source: Source,
    *,
    tokenizer: "Tokenizer",
    max_length: int,
    cut: int | None = None,
    share: tuple[float, float] = (0.0, 1.0),
    cache_dir: str | os.PathLike[str] | None = None,
) -> "Prompts":
    """Samples of `input_ids` and the `prompt` itself, which is text or a list of messages. `longest` counts tokens.

    `source` has a prompt on each line, or is JSONL with `prompt`, `messages` or `text`, or is "generated". `cut` keeps
    the first so many tokens of each. One that is then over `max_length` is an error.
    """
    check_tokenizer(tokenizer, source)
    max_length, cut = check_whole("max_length", max_length, 1), None if cut is None else check_whole("cut", cut, 1)
    encoder = Encoder(tokenizer)

    def encode(prompt: Any, place: str) -> dict[str, Any]:
        ids = _ids_of(prompt, tokenizer, encoder, place)
        if cut is not None and len(ids) > cut:
            if not isinstance(prompt, str):
                raise DataError(f"{place}: a conversation of {len(ids)} tokens cannot be cut. Leave out prompt_length.")
            ids, prompt = ids[:cut], tokenizer.decode(ids[:cut], skip_special_tokens=True)
        if len(ids) > max_length:
            raise DataError(
                f"{place}: the prompt has {len(ids)} tokens, and there is room for {max_length}. Shorten it, set "
                "prompt_length to keep only its start, or lower max_new_tokens."
            )
        return {"input_ids": ids, "prompt": prompt}

    if source == "generated":  # a share holds out whole subjects
        subjects = [subject.strip() for subject in _SUBJECTS.split(",")]
        texts = [lead.format(subjects[at]) for at in span_of(check_share(share), len(subjects)) for lead in _LEADS]
        return _Generated([encode(text, "generated") for text in texts])

    def read(path: Path, notes: dict[str, int]) -> Iterator[Piece]:
        notes["longest"] = 0
        for number, prompt in _prompts_in(path):
            sample = encode(prompt, f"{path}, line {number}")
            notes["longest"] = max(notes["longest"], len(sample["input_ids"]))
            yield Piece(sample["input_ids"], number)
            yield Piece(list(json.dumps(sample["prompt"]).encode()), number)

    return _Read(source, read, tokenizer, ["prompt lines", max_length, cut], share, Cache(cache_dir))


def _prompts_in(path: Path) -> Iterator[tuple[int, Any]]:
    form = detect(path)
    if form not in ("text", "jsonl") or {".tsv", ".csv"} & {suffix.lower() for suffix in path.suffixes}:
        what = "is a table" if form == "text" else "holds token ids"
        raise DataError(f"{path} {what}. Give a .txt file with a prompt on each line, or JSONL with 'prompt'.")
    if form == "text":
        yield from ((number, line.strip().lstrip("\ufeff")) for number, line in lines(path) if line.strip())
        return
    for number, record in json_lines(path):
        place = f"{path}, line {number}"
        key = next((key for key in _FIELDS if key in record), None)
        prompt = prompt_of(record, key or "prompt", place)
        if isinstance(record.get("chosen"), list):  # as the reward model read this line
            prompt = joined(prompt, record["chosen"], place)
        elif isinstance(record.get("messages"), list) and not isinstance(prompt, list):
            prompt = prompt_of(record, "messages", place)
        elif key is None:
            raise DataError(f"{place} has the fields: {listing(record) or 'none'}. Give it one of: {listing(_FIELDS)}.")
        if not isinstance(prompt, list):
            yield number, check_text(prompt, str(key), place)
        else:  # the answer that a set for supervised tuning ends with is what the model is to write
            yield number, prompt[:-1] if prompt and prompt[-1]["role"] == "assistant" else prompt


def _ids_of(prompt: Any, tokenizer: "Tokenizer", encoder: Encoder, place: str) -> list[int]:
    try:
        if isinstance(prompt, str):
            ids = encoder.opening + encoder.plain(prompt)  # without a token that would close the text
        else:
            ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=True) if prompt else []
    except SatError as error:
        raise DataError(f"{place}: {error}") from None
    if not ids:
        raise DataError(f"{place}: the prompt is empty. Remove the line.")
    return ids


class Prompts(Samples):
    _name: str
    longest: int

    def describe(self) -> str:
        return f"{self._name}: {counted(len(self), 'prompt')} of up to {counted(self.longest, 'token')}"


class _Read(Records, Prompts):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.longest = max(notes["longest"] for notes in self._notes)

    def __getitem__(self, index: int) -> dict[str, Any]:
        file, first = self._locate(index)
        return {"input_ids": file[first].tolist(), "prompt": json.loads(file[first + 1].astype(np.uint8).tobytes())}


class _Generated(Prompts):
    def __init__(self, samples: list[dict[str, Any]]) -> None:
        self._name, self._samples, self.fingerprint = "generated", samples, digest_of(samples)[:16]
        self.longest = max((len(sample["input_ids"]) for sample in samples), default=0)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._samples[index]
