"""Datasets for training a language model, from data files or from synthetic tokens."""

import os
import re
from typing import Any

import numpy as np

from sat.data_utils.answers import AnswerSamples
from sat.data_utils.corpus import Corpus, CorpusSamples, Windowing, WindowSamples
from sat.data_utils.documents import DocumentReader, content_of, find_documents
from sat.data_utils.packing import PackedSamples
from sat.data_utils.samples import Samples, check_integer, check_share, checked_index, counted
from sat.data_utils.sources import DataSource, as_source, source_name
from sat.data_utils.storage.cache import Cache, digest_of
from sat.errors import ConfigError, DataError
from sat.images import ImageInput
from sat.tokenization import Tokenizer

# The source "generated": its default number of samples, the number of ids in its cycle, and how rarely it jumps.
_DEFAULT_COUNT = 10_000
_CYCLE, _JUMP_ONE_IN = 64, 10


def language_samples(
    source: DataSource,
    *,
    seq_length: int,
    vocab_size: int,
    tokenizer: Tokenizer | None = None,
    eos_token_id: int | None = None,
    packing: bool | None = None,
    key: str | None = None,
    stride: int | None = None,
    share: tuple[float, float] = (0.0, 1.0),
    cache_dir: str | os.PathLike[str] | None = None,
    isolate_documents: bool = False,
    image_input: ImageInput | None = None,
) -> Samples:
    """Return a language-modelling dataset whose samples have `input_ids` and `labels`, 2 to `seq_length` long.

    The labels are the ids, not shifted, with -100 on prompts. `source` is a file, a Megatron prefix, a folder, a glob,
    "generated" or "generated:N", and `key` names the field of a record that holds the text or the ids.

    Plain text is packed by default: its documents are joined with the end token, which is the tokenizer's unless
    `eos_token_id` is given, and cut into samples that start `stride` tokens apart. Documents with a loss mask, such as
    chats, are packed only if `packing` is set, and then whole: see `PackedSamples`. `isolate_documents` packs plain
    text in that way too. `share` takes the documents between two fractions of the source.

    With a model's `image_input`, chats may have images, which a sample lists under `images` for `collate` to decode.
    """
    source = as_source(source)
    seq_length, vocab_size = check_integer("seq_length", seq_length, 2), check_integer("vocab_size", vocab_size, 1)
    stride = seq_length if stride is None else check_integer("stride", stride, 1)
    share = check_share(share)
    if stride > seq_length:
        raise ConfigError(f"stride is {stride}, which would skip tokens. Use at most seq_length, {seq_length}.")
    if packing is not None and not isinstance(packing, bool):
        raise ConfigError(f"packing is {packing!r}. Use true or false, or leave it out.")
    if isinstance(source, str) and source.partition(":")[0] == "generated":
        return GeneratedSamples(source, seq_length, vocab_size, share)
    if eos_token_id is not None:
        eos_token_id = check_integer("eos_token_id", eos_token_id, 0)
    elif tokenizer is not None:
        eos_token_id = tokenizer.eos_token_id

    cache, files = Cache(cache_dir), find_documents(source, key)
    examples = {content_of(file, key): file.path for file in files}
    if len(examples) > 1:
        found = ", and ".join(f"{content} in {path}" for content, path in examples.items())
        raise DataError(f"{source} mixes kinds of data: {found}. Narrow it with a glob, or list them as two sources.")
    [content] = examples
    reader = DocumentReader(tokenizer, key, eos_token_id, cache, image_input)
    opened = [reader.open(file, content) for file in files]
    has_loss_mask = any(documents.marks is not None for documents in opened)
    if packing is None:
        packing = not has_loss_mask
    is_joined = packing and not (has_loss_mask or isolate_documents)
    separator = eos_token_id if is_joined and sum(map(len, opened)) > 1 else None
    corpus = Corpus(opened, vocab_size, separator, cache)
    if separator is not None and separator >= vocab_size:
        raise ConfigError(
            f"The end token, {separator}, is outside the model's vocabulary of {vocab_size}. "
            "Give the model's own eos_token_id, or raise vocab_size."
        )
    name, windowing = source_name(source, files), Windowing(seq_length, stride, is_joined)
    samples: CorpusSamples
    if has_loss_mask:
        start_id = None if tokenizer is None else tokenizer.bos_token_id
        samples = AnswerSamples(name, corpus, windowing, share, start_id, cache)
    else:
        samples = WindowSamples(name, corpus, windowing, share, cache)
    return PackedSamples(samples, seq_length, cache) if packing and not is_joined else samples


class GeneratedSamples(Samples):
    """Synthetic token sequences, for trying a setup without a data file.

    Each sample steps through a fixed cycle of ids, with an occasional random jump. A small model learns the pattern in
    a few dozen steps.
    """

    def __init__(self, source: str, seq_length: int, vocab_size: int, share: tuple[float, float]) -> None:
        match = re.fullmatch(r"generated(?::\s*([1-9]\d{0,17}))?", source)
        if not match:
            raise ConfigError(f"{source!r} should be 'generated', or 'generated:N' for N samples, as in generated:500.")
        total = int(match[1] or _DEFAULT_COUNT)
        self._numbers = range(round(share[0] * total), round(share[1] * total))
        if not self._numbers:
            raise ConfigError(f"The share {share} of {source} has no sample. Take a larger share, or generate more.")
        self._length = seq_length
        # The ids are spread over the vocabulary, so that every shard of a vocabulary-parallel embedding is used.
        ids = np.linspace(0, vocab_size - 1, min(vocab_size, _CYCLE)).round().astype(np.int64)
        self._cycle = ids[np.argsort(np.random.PCG64(0).random_raw(len(ids)))]
        self.fingerprint = digest_of("generated", seq_length, vocab_size, self._numbers.start, len(self))[:16]

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> dict[str, Any]:
        # NumPy guarantees the same numbers across releases only for a generator's raw bits.
        bits = np.random.PCG64([1, self._numbers[checked_index(len(self), index)]]).random_raw((2, self._length))
        chance, distance = (bits >> np.uint64(32)).astype(np.int64)
        steps = np.where(chance % _JUMP_ONE_IN == 0, distance, 1)
        steps[0] = distance[0]
        ids = self._cycle[np.cumsum(steps) % len(self._cycle)]
        return {"input_ids": ids, "labels": ids.copy()}

    def describe(self) -> str:
        return f"generated: {counted(len(self), 'sample')} of {self._length} synthetic tokens"
