"""Samples for a language model, from any source."""

import os
from typing import TYPE_CHECKING

from sat.data_utils.corpus import Corpus
from sat.data_utils.formats.opening import Opener
from sat.data_utils.formats.sources import Source, find_files, name_of
from sat.data_utils.generated import Generated, is_generated
from sat.data_utils.samples import Samples, check_share, check_whole
from sat.data_utils.storage.cache import Cache
from sat.data_utils.windows import Cutting, Windows
from sat.errors import ConfigError, DataError

if TYPE_CHECKING:
    from sat.tokenization import Tokenizer


def language_samples(
    source: Source,
    *,
    seq_length: int,
    vocab_size: int,
    tokenizer: "Tokenizer | None" = None,
    eos_token_id: int | None = None,
    packing: bool | None = None,
    key: str | None = None,
    stride: int | None = None,
    share: tuple[float, float] = (0.0, 1.0),
    cache_dir: str | os.PathLike[str] | None = None,
) -> Samples:
    """Samples of `input_ids` and `labels` that line up, each 2 to `seq_length` long.

    `source` is a file, a Megatron prefix, a folder, a glob, "generated" or "generated:N". Packing joins documents with
    the end token, which is the tokenizer's unless `eos_token_id` is given; by default all but prompts and responses
    are packed. Windows start `stride` apart. `share` takes the documents between two fractions of the source.
    """
    seq_length, vocab_size = check_whole("seq_length", seq_length, 2), check_whole("vocab_size", vocab_size, 1)
    stride = seq_length if stride is None else check_whole("stride", stride, 1)
    share = check_share(share)
    if stride > seq_length:
        raise ConfigError(f"stride is {stride}, which would skip tokens. Use at most seq_length, {seq_length}.")
    if packing is not None and not isinstance(packing, bool):
        raise ConfigError(f"packing is {packing!r}. Use true or false, or leave it out.")
    if is_generated(source):
        return Generated(str(source), seq_length, vocab_size, share)
    end = tokenizer.eos_token_id if eos_token_id is None and tokenizer is not None else eos_token_id
    end = None if end is None else check_whole("eos_token_id", end, 0)

    cache, paths = Cache(cache_dir), find_files(source)
    opener = Opener(tokenizer, key, end, cache)
    examples = {opener.content(path): path for path in paths}
    if len(examples) > 1:
        found = ", and ".join(f"{content} in {path}" for content, path in examples.items())
        raise DataError(f"{source} mixes kinds of data: {found}. Narrow it with a glob, or list them as two sources.")
    [content] = examples
    files = [opener.open(path, content) for path in paths]
    if packing is None:
        packing = all(file.marks is None for file in files)
    joiner = end if packing and sum(map(len, files)) > 1 else None
    corpus = Corpus(files, vocab_size, joiner, cache)
    if joiner is not None and joiner >= vocab_size:
        raise ConfigError(
            f"The end token, {joiner}, is outside the model's vocabulary of {vocab_size}. "
            "Give the model's own eos_token_id, or raise vocab_size."
        )
    return Windows(name_of(source, paths), corpus, Cutting(seq_length, stride, packing), share, cache)
