"""Builds the `tokenizers.Tokenizer` (the "backend") for a folder, so that it gives the ids that transformers gives.

The source is `tokenizer.json`, or else a bare vocabulary: `vocab.txt`, or `vocab.json` with `merges.txt`.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from sat.errors import CheckpointError, listing, warn
from sat.files import read_json, read_text
from sat.tokenization.hf_classes import CLASSES, END_OF_TEXT, GENERIC, TokenizerClass, class_named, identify, is_generic
from sat.tokenization.settings import add_tokens, content, read_settings

if TYPE_CHECKING:
    from tokenizers import Tokenizer as Backend

WORD_END = "</w>"
# The patterns by which each class splits text into words before BPE. They are part of the published tokenizers.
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
# A text that each of the published pre-tokenizers splits differently.
_PROBE = "It's THEY'LL camelCase x =  12345 ½a (b) _c.\n\n\t/d 北京e\u0301 कि!!  "
#: The files of a vocabulary that comes without a `tokenizer.json`, for each algorithm.
_BARE = {"wordpiece": ("vocab.txt",), "bytes": ("vocab.json", "merges.txt")}
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_SPACE = "\u2581"  # as SentencePiece writes it


def read_tokenizer(folder: Path) -> tuple["Backend", dict[str, Any]] | None:
    """Return the backend for a folder's tokenizer files with its settings, or None if there are none that sat reads.

    The settings are those of `tokenizer_config.json` with the class's defaults filled in, so that they can be saved
    without the model's config.
    """
    has_json = (folder / "tokenizer.json").is_file()
    bare = [algorithm for algorithm, names in _BARE.items() if all((folder / name).is_file() for name in names)]
    if not has_json and not bare:
        return None
    settings = read_settings(folder)
    hf_class, name = identify(folder, settings)
    if has_json:
        backend = _read_backend(folder / "tokenizer.json")
        if hf_class and hf_class.algorithm != algorithm_of(backend):
            hf_class = None
        settings = _padding_and_truncation(backend) | settings
    else:
        if hf_class is None and name is None and "bytes" in bare and _is_gpt2(read_json(folder / "vocab.json")):
            hf_class = CLASSES["gpt2"]
        if hf_class is None or hf_class.algorithm not in bare:
            _warn_unknown(folder, hf_class.name if hf_class else name, bare[-1])
            return None
        if hf_class.algorithm == "wordpiece":
            backend = _build_wordpiece(folder, settings, hf_class)
        else:
            backend = _build_byte_level(folder, settings, hf_class)
    if hf_class:
        if has_json and hasattr(backend.pre_tokenizer, "add_prefix_space"):
            settings.setdefault("add_prefix_space", backend.pre_tokenizer.add_prefix_space)
        _fill_in_defaults(settings, hf_class, backend)
    elif class_named(name):  # the declared class does not fit this file, so do not save it again
        settings["tokenizer_class"] = GENERIC
    _apply_settings(backend, settings, hf_class)
    add_tokens(backend, settings, folder)
    if hf_class and (not has_json or _lacks_its_post_processor(backend, hf_class)):
        _set_post_processor(backend, settings, hf_class, folder)
    if hf_class and not _splits_words_as_its_class(backend, hf_class, settings):
        # The model was trained with the file's pre-tokenizer, which transformers replaces if it sees the class's name.
        settings["tokenizer_class"] = GENERIC
    return backend, settings


def _padding_and_truncation(backend: "Backend") -> dict[str, str | None]:
    """Return the settings that a `tokenizer.json` implies by how it was last set to pad and to truncate."""
    settings = {}
    if backend.padding:
        token = backend.padding["pad_token"]
        settings["padding_side"] = backend.padding["direction"]
        settings["pad_token"] = token if backend.token_to_id(token) is not None else None
    if backend.truncation:
        settings["truncation_side"] = backend.truncation["direction"]
    return settings


def algorithm_of(backend: "Backend") -> str:
    """Return the backend's algorithm, as one of the values of `TokenizerClass.algorithm`."""
    model = type(backend.model).__name__
    if model != "BPE":
        return model.lower()
    return "pieces" if backend.model.byte_fallback or backend.token_to_id(_SPACE) is not None else "bytes"


def _lacks_its_post_processor(backend: "Backend", hf_class: TokenizerClass) -> bool:
    """Return whether the file adds no special tokens to a text, though models of this class always need them."""
    always_has_one = hf_class.algorithm == "wordpiece" or hf_class in (CLASSES["roberta"], CLASSES["clip"])
    return always_has_one and not backend.num_special_tokens_to_add(False)


def _read_backend(path: Path) -> "Backend":
    import tokenizers

    text = read_text(path, limit=256 << 20)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{path} is not a tokenizer ({error}). Copy or download it again.") from None


def _is_gpt2(vocabulary: dict[str, Any]) -> bool:
    """Recognise GPT-2's `vocab.json`: of the classes that use that file, only it has `<|endoftext|>` and no BOS."""
    return END_OF_TEXT in vocabulary and not {"<|startoftext|>", "<s>"} & vocabulary.keys()


def _warn_unknown(folder: Path, name: str | None, algorithm: str) -> None:
    cause = "nothing says which kind of tokenizer it is"
    if name:
        cause = f"sat cannot build a tokenizer for {name} from that"
    known = listing(hf_class.name for hf_class in CLASSES.values() if hf_class.algorithm == algorithm)
    warn(
        f"{folder} has {' and '.join(_BARE[algorithm])}, but {cause}, so no tokenizer is loaded. "
        f"Add its tokenizer.json, or set tokenizer_class in tokenizer_config.json to one of {known}."
    )


def _fill_in_defaults(settings: dict[str, Any], hf_class: TokenizerClass, backend: "Backend") -> None:
    """Add to `settings` the class's name, padding side and special tokens, where the files leave them out."""
    settings["tokenizer_class"] = hf_class.name
    settings.setdefault("padding_side", hf_class.padding_side)
    table = settings.get("added_tokens_decoder", {}).values()
    added = {token["content"] if isinstance(token, dict) else token for token in table}
    for role, token in hf_class.tokens.items():
        # Never add a default that the vocabulary lacks: it has no embedding. Qwen's do, but lie outside vocab.json.
        if token in added or backend.token_to_id(token) is not None or hf_class is CLASSES["qwen2"]:
            settings.setdefault(role, token)
    if hf_class is CLASSES["roberta"] and isinstance(mask := settings.get("mask_token"), str):
        # RoBERTa's mask stands for a word together with the space before it.
        settings["mask_token"] = {"content": mask, "lstrip": True, "normalized": False}


def _apply_settings(backend: "Backend", settings: dict[str, Any], hf_class: TokenizerClass | None) -> None:
    """Change the backend's normalizer, pre-tokenizer and decoder as transformers does for these settings."""
    from tokenizers import decoders, normalizers, pre_tokenizers

    if isinstance(settings.get("add_prefix_space"), bool) and not is_generic(settings.get("tokenizer_class")):
        splitter = backend.pre_tokenizer
        if hf_class is CLASSES["qwen2"] and isinstance(splitter, pre_tokenizers.Sequence):
            splitter = list(backend.pre_tokenizer)[-1]
        if hasattr(splitter, "add_prefix_space"):
            splitter.add_prefix_space = settings["add_prefix_space"]
    if hf_class and getattr(backend.model, "dropout", None):  # BPE dropout would give other ids at each call
        backend.model.dropout = None
    if hf_class and isinstance(backend.normalizer, normalizers.BertNormalizer):
        for key, attribute in _BERT_OPTIONS.items():
            if settings.get(key) is not None:
                setattr(backend.normalizer, attribute, settings[key])
            settings[key] = getattr(backend.normalizer, attribute)
    if hf_class is CLASSES["t5"]:
        # SentencePiece drops spaces at the ends and before a sentinel; some conversions to tokenizer.json keep them.
        marker = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="always")
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marker])
    if hf_class in (CLASSES["llama"], CLASSES["codellama"]):
        # Older files put a space after every special token. That is right only for models marked as legacy.
        prefix = settings.get("add_prefix_space") is not False
        scheme = "first"
        if not prefix:
            scheme = "never"
        elif settings.get("legacy") and hf_class is CLASSES["llama"]:
            scheme = "always"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefix))])


def _build_wordpiece(folder: Path, settings: dict[str, Any], hf_class: TokenizerClass) -> "Backend":
    """Build a BERT-style backend from `vocab.txt`."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

    path = folder / "vocab.txt"
    # A token's id is its line's number, so blank lines count, except at the end.
    vocabulary = {line.rstrip(" \t"): number for number, line in enumerate(_read_lines(path))}
    tokens = {role: content(settings.get(role)) or default for role, default in hf_class.tokens.items()}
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


def _build_byte_level(folder: Path, settings: dict[str, Any], hf_class: TokenizerClass) -> "Backend":
    """Build a byte-level BPE backend from `vocab.json` and `merges.txt`."""
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    vocabulary, options = read_json(folder / "vocab.json"), {}
    if wrong := [token for token, number in vocabulary.items() if type(number) is not int]:
        place = folder / "vocab.json"
        raise CheckpointError(f"{place}: the id of {wrong[0]!r} is {vocabulary[wrong[0]]!r}, not a whole number.")
    if hf_class is CLASSES["clip"]:
        unknown = content(settings.get("unk_token")) or hf_class.tokens["unk_token"]
        options = {"end_of_word_suffix": WORD_END, "unk_token": unknown}
    merges = _read_merges(folder / "merges.txt", vocabulary)
    try:
        backend = Tokenizer(models.BPE(vocabulary, merges, **options))
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{folder}: vocab.json and merges.txt are not one tokenizer ({error}).") from None
    backend.decoder = decoders.ByteLevel()
    if hf_class is CLASSES["clip"]:
        spaces = normalizers.Replace(Regex(r"\s+"), " ")
        backend.normalizer = normalizers.Sequence([normalizers.NFC(), spaces, normalizers.Lowercase()])
        words = pre_tokenizers.Split(Regex("|".join(_CLIP_WORDS)), "removed", invert=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    elif hf_class is CLASSES["qwen2"]:
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = _pre_tokenizer(hf_class, settings)
    else:
        backend.pre_tokenizer = _pre_tokenizer(hf_class, settings)
    return backend


def _pre_tokenizer(hf_class: TokenizerClass, settings: dict[str, Any]) -> Any:
    """Return the pre-tokenizer of GPT-2's, RoBERTa's or Qwen's class."""
    from tokenizers import Regex, pre_tokenizers

    prefix = bool(settings.get("add_prefix_space"))
    if hf_class is not CLASSES["qwen2"]:
        return pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    words = pre_tokenizers.Split(Regex("|".join(_QWEN_WORDS)), "isolated")
    return pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=False)])


def _splits_words_as_its_class(backend: "Backend", hf_class: TokenizerClass, settings: dict[str, Any]) -> bool:
    """Return False if `tokenizer.json` has its own pre-tokenizer, as SmolLM2's has for digits, and not its class's."""
    if hf_class.algorithm != "bytes" or hf_class is CLASSES["clip"]:
        return True
    if backend.pre_tokenizer is None:
        return False
    expected = _pre_tokenizer(hf_class, settings).pre_tokenize_str(_PROBE)
    return bool(backend.pre_tokenizer.pre_tokenize_str(_PROBE) == expected)


def _set_post_processor(backend: "Backend", settings: dict[str, Any], hf_class: TokenizerClass, folder: Path) -> None:
    """Make the backend put the class's special tokens around a text or a pair. They must already have ids."""
    from tokenizers import processors

    def token(role: str) -> tuple[str, Any]:
        text = content(settings.get(role))
        if not text:
            raise CheckpointError(
                f"{folder}: a {hf_class.name} puts its {role} around each text, but this one has none. "
                f"Set {role} in tokenizer_config.json, or correct its tokenizer_class."
            )
        return text, backend.token_to_id(text)

    if hf_class.algorithm == "wordpiece":
        backend.post_processor = processors.BertProcessing(token("sep_token"), token("cls_token"))
    elif hf_class is CLASSES["roberta"]:
        backend.post_processor = processors.RobertaProcessing(token("sep_token"), token("cls_token"), True, False)
    elif hf_class is CLASSES["clip"]:
        backend.post_processor = processors.RobertaProcessing(token("eos_token"), token("bos_token"), False, False)
    else:
        before = dict([token("bos_token")]) if settings.get("add_bos_token") else {}
        after = dict([token("eos_token")]) if settings.get("add_eos_token") else {}
        single = [*before, "$A", *after]
        pair = [*single, *before, "$B", *after]
        backend.post_processor = processors.TemplateProcessing(single, pair, list((before | after).items()))


def _read_lines(path: Path) -> list[str]:
    # Not splitlines(), which also breaks at characters that vocabularies hold as tokens, such as U+2028.
    return read_text(path).replace("\r\n", "\n").replace("\r", "\n").rstrip(" \t\n").split("\n")


def _read_merges(path: Path, vocabulary: dict[str, Any]) -> list[tuple[str, str]]:
    """Read the pairs in `merges.txt`, and check that each pair and its result are in the vocabulary."""
    merges, lines = [], _read_lines(path)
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
        merges.append((parts[0], parts[1]))
    return merges
