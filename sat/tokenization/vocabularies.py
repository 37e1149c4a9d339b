"""Tokenizers built from bare vocabularies: `vocab.txt`, or `vocab.json` with `merges.txt`."""

from pathlib import Path
from typing import Any

from sat.errors import CheckpointError
from sat.files import read_json, read_text
from sat.tokenization.kinds import KINDS, Kind
from sat.tokenization.settings import content

WORD_END = "</w>"
# How each family cuts text into words before merging. They are part of the published tokenizers.
_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_CLIP_WORDS = [r"<\|startoftext\|>", r"<\|endoftext\|>", _CONTRACTIONS, r"\p{L}+", r"\p{N}", r"[^\s\p{L}\p{N}]+"]
_QWEN_WORDS = [
    f"(?i:{_CONTRACTIONS})",
    r"[^\r\n\p{L}\p{N}]?\p{L}+",
    r"\p{N}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
]
# Text on which the published rules for splitting words disagree.
_PROBE = "It's THEY'LL camelCase x =  12345 ½a (b) _c.\n\n\t/d 北京e\u0301 कि!!  "


def wordpiece(folder: Path, settings: dict[str, Any], kind: Kind) -> Any:
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

    path = folder / "vocab.txt"
    # A token's id is its line's number, so blank lines count, except at the end.
    vocabulary = {line.rstrip(" \t"): number for number, line in enumerate(_lines(path))}
    tokens = {role: content(settings.get(role)) or default for role, default in kind.tokens.items()}
    if missing := [role for role in ("unk_token", "cls_token", "sep_token") if tokens[role] not in vocabulary]:
        raise CheckpointError(
            f"{path} has no line {tokens[missing[0]]!r}. It should hold one token on each line. "
            f"Download it again, or name its {missing[0]} in tokenizer_config.json."
        )
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token=tokens["unk_token"]))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def byte_level(folder: Path, settings: dict[str, Any], kind: Kind) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    vocabulary, options = read_json(folder / "vocab.json"), {}
    if wrong := [token for token, number in vocabulary.items() if type(number) is not int]:
        place = folder / "vocab.json"
        raise CheckpointError(f"{place}: the id of {wrong[0]!r} is {vocabulary[wrong[0]]!r}, not a whole number.")
    if kind is KINDS["clip"]:
        unknown = content(settings.get("unk_token")) or kind.tokens["unk_token"]
        options = {"end_of_word_suffix": WORD_END, "unk_token": unknown}
    merges = _merges(folder / "merges.txt", vocabulary)
    try:
        backend = Tokenizer(models.BPE(vocabulary, merges, **options))
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{folder}: vocab.json and merges.txt are not one tokenizer ({error}).") from None
    backend.decoder = decoders.ByteLevel()
    if kind is KINDS["clip"]:
        spaces = normalizers.Replace(Regex(r"\s+"), " ")
        backend.normalizer = normalizers.Sequence([normalizers.NFC(), spaces, normalizers.Lowercase()])
        words = pre_tokenizers.Split(Regex("|".join(_CLIP_WORDS)), "removed", invert=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    elif kind is KINDS["qwen2"]:
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = word_splitter(kind, settings)
    else:
        backend.pre_tokenizer = word_splitter(kind, settings)
    return backend


def word_splitter(kind: Kind, settings: dict[str, Any]) -> Any:
    """The pre-tokenizer of GPT-2's, RoBERTa's or Qwen's class."""
    from tokenizers import Regex, pre_tokenizers

    prefix = bool(settings.get("add_prefix_space"))
    if kind is not KINDS["qwen2"]:
        return pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    words = pre_tokenizers.Split(Regex("|".join(_QWEN_WORDS)), "isolated")
    return pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=False)])


def splits_words_as_its_class(backend: Any, kind: Kind, settings: dict[str, Any]) -> bool:
    """False for a `tokenizer.json` with a rule of its own, as SmolLM2's has for digits."""
    if kind.algorithm != "bytes" or kind is KINDS["clip"]:
        return True
    if backend.pre_tokenizer is None:
        return False
    expected = word_splitter(kind, settings).pre_tokenize_str(_PROBE)
    return bool(backend.pre_tokenizer.pre_tokenize_str(_PROBE) == expected)


def add_template(backend: Any, settings: dict[str, Any], kind: Kind, folder: Path) -> None:
    """Say which special tokens go around a text and a pair. They must have their ids by now."""
    from tokenizers import processors

    def token(role: str) -> tuple[str, int]:
        text = content(settings.get(role))
        if not text:
            raise CheckpointError(
                f"{folder}: a {kind.name} puts its {role} around each text, but this one has none. "
                f"Set {role} in tokenizer_config.json, or correct its tokenizer_class."
            )
        return text, backend.token_to_id(text)

    if kind.algorithm == "wordpiece":
        backend.post_processor = processors.BertProcessing(token("sep_token"), token("cls_token"))
    elif kind is KINDS["roberta"]:
        backend.post_processor = processors.RobertaProcessing(token("sep_token"), token("cls_token"), True, False)
    elif kind is KINDS["clip"]:
        backend.post_processor = processors.RobertaProcessing(token("eos_token"), token("bos_token"), False, False)
    else:
        before, after = ([token(role)] if settings.get(f"add_{role}") else [] for role in ("bos_token", "eos_token"))
        first, second = ([*(t for t, _ in before), text, *(t for t, _ in after)] for text in ("$A", "$B"))
        backend.post_processor = processors.TemplateProcessing(
            first, first + second, list(dict(before + after).items())
        )


def _lines(path: Path) -> list[str]:
    # Not splitlines(), which also breaks at characters that vocabularies hold as tokens, such as U+2028.
    return read_text(path).replace("\r\n", "\n").replace("\r", "\n").rstrip(" \t\n").split("\n")


def _merges(path: Path, vocabulary: dict[str, Any]) -> list[Any]:
    merges, lines = [], _lines(path)
    if lines == [""]:  # even one with no merges has its #version line
        raise CheckpointError(f"{path} is empty, so every word would fall apart into bytes. Download it again.")
    for number, line in enumerate(lines, 1):
        parts = line.split()
        if not parts or line.lstrip().startswith("#version"):
            continue
        if len(parts) != 2:
            raise CheckpointError(f"{path}, line {number}: {line[:60]!r} should be two tokens with a space between.")
        if missing := [token for token in (*parts, "".join(parts)) if token not in vocabulary]:
            raise CheckpointError(
                f"{path}, line {number}: vocab.json has no {missing[0]!r}, so the two files are not one tokenizer. "
                "Take both from the same model."
            )
        merges.append(tuple(parts))
    return merges
