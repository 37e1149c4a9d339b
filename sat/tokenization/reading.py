"""From a folder's files to a backend, and to settings that are complete without the model's config."""

from pathlib import Path
from typing import Any

from sat.errors import CheckpointError, listing, warn
from sat.files import read_json, read_text
from sat.tokenization.kinds import END_OF_TEXT, GENERIC, KINDS, Kind, identify, is_generic, kind_named
from sat.tokenization.settings import add_tokens, read_settings
from sat.tokenization.vocabularies import add_template, byte_level, splits_words_as_its_class, wordpiece

_BARE = {"wordpiece": ("vocab.txt",), "bytes": ("vocab.json", "merges.txt")}
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_SPACE = "\u2581"  # as SentencePiece writes it


def read_tokenizer(folder: Path) -> tuple[Any, dict[str, Any]] | None:
    complete = (folder / "tokenizer.json").is_file()
    bare = [algorithm for algorithm, names in _BARE.items() if all((folder / name).is_file() for name in names)]
    if not complete and not bare:
        return None
    settings = read_settings(folder)
    kind, name = identify(folder, settings)
    if complete:
        backend = _read_backend(folder / "tokenizer.json")
        kind = kind if kind and kind.algorithm == algorithm_of(backend) else None
        if padding := backend.padding:
            known = backend.token_to_id(padding["pad_token"]) is not None
            settings = {
                "padding_side": padding["direction"],
                "pad_token": padding["pad_token"] if known else None,
            } | settings
        if truncation := backend.truncation:
            settings.setdefault("truncation_side", truncation["direction"])
    else:
        if kind is None and name is None and "bytes" in bare and _is_gpt2(read_json(folder / "vocab.json")):
            kind = KINDS["gpt2"]
        if kind is None or kind.algorithm not in bare:
            _warn_unknown(folder, kind.name if kind else name, bare[-1])
            return None
        backend = (wordpiece if kind.algorithm == "wordpiece" else byte_level)(folder, settings, kind)
    if kind:
        if complete and hasattr(backend.pre_tokenizer, "add_prefix_space"):
            settings.setdefault("add_prefix_space", backend.pre_tokenizer.add_prefix_space)
        _fill_in(settings, kind, backend)
    elif kind_named(name):  # the name does not describe this file, and would mislead the next reader
        settings["tokenizer_class"] = GENERIC
    _configure(backend, settings, kind)
    add_tokens(backend, settings, folder)
    if kind and (not complete or _lacks_its_template(backend, kind)):
        add_template(backend, settings, kind, folder)
    if kind and not splits_words_as_its_class(backend, kind, settings):
        # The model learnt from the file's rule. Under the class's name, transformers would replace that rule.
        settings["tokenizer_class"] = GENERIC
    return backend, settings


def algorithm_of(backend: Any) -> str:
    """In the words of `Kind.algorithm`."""
    model = type(backend.model).__name__
    if model != "BPE":
        return model.lower()
    return "pieces" if backend.model.byte_fallback or backend.token_to_id(_SPACE) is not None else "bytes"


def _lacks_its_template(backend: Any, kind: Kind) -> bool:
    """Whether the file puts nothing around a text, though models of this kind always expect it."""
    always_has_one = kind.algorithm == "wordpiece" or kind in (KINDS["roberta"], KINDS["clip"])
    return always_has_one and not backend.num_special_tokens_to_add(False)


def _read_backend(path: Path) -> Any:
    import tokenizers

    text = read_text(path, limit=256 << 20)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{path} is not a tokenizer ({error}). Copy or download it again.") from None


def _is_gpt2(vocabulary: dict[str, Any]) -> bool:
    """Of the kinds that come as vocab.json, only GPT-2's has its end token and no start token."""
    return END_OF_TEXT in vocabulary and not {"<|startoftext|>", "<s>"} & vocabulary.keys()


def _warn_unknown(folder: Path, name: str | None, algorithm: str) -> None:
    cause = (
        f"sat cannot build a tokenizer for {name} from that" if name else "nothing says which kind of tokenizer it is"
    )
    known = listing(kind.name for kind in KINDS.values() if kind.algorithm == algorithm)
    warn(
        f"{folder} has {' and '.join(_BARE[algorithm])}, but {cause}, so no tokenizer is loaded. "
        f"Add its tokenizer.json, or set tokenizer_class in tokenizer_config.json to one of {known}."
    )


def _fill_in(settings: dict[str, Any], kind: Kind, backend: Any) -> None:
    """Write down what the files leave to the kind."""
    settings["tokenizer_class"] = kind.name
    settings.setdefault("padding_side", kind.padding_side)
    table = settings.get("added_tokens_decoder", {}).values()
    added = {token["content"] if isinstance(token, dict) else token for token in table}
    for role, token in kind.tokens.items():
        # A default is never made up: the model would have no embedding for it. Qwen keeps its own outside vocab.json.
        if token in added or backend.token_to_id(token) is not None or kind is KINDS["qwen2"]:
            settings.setdefault(role, token)
    if kind is KINDS["roberta"] and isinstance(mask := settings.get("mask_token"), str):
        # It stands for a word together with the space before it.
        settings["mask_token"] = {"content": mask, "lstrip": True, "normalized": False}


def _configure(backend: Any, settings: dict[str, Any], kind: Kind | None) -> None:
    """Lay the settings over the backend, as transformers does."""
    from tokenizers import decoders, normalizers, pre_tokenizers

    if isinstance(settings.get("add_prefix_space"), bool) and not is_generic(settings.get("tokenizer_class")):
        splitter = backend.pre_tokenizer
        if kind is KINDS["qwen2"] and isinstance(splitter, pre_tokenizers.Sequence):
            splitter = list(backend.pre_tokenizer)[-1]
        if hasattr(splitter, "add_prefix_space"):
            splitter.add_prefix_space = settings["add_prefix_space"]
    if kind and getattr(backend.model, "dropout", None):  # left from training; it would give other ids at each call
        backend.model.dropout = None
    if kind and isinstance(backend.normalizer, normalizers.BertNormalizer):
        for key, attribute in _BERT_OPTIONS.items():
            if settings.get(key) is not None:
                setattr(backend.normalizer, attribute, settings[key])
            settings[key] = getattr(backend.normalizer, attribute)
    if kind is KINDS["t5"]:
        # SentencePiece drops spaces at the ends and before a sentinel; some conversions to tokenizer.json keep them.
        marker = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="always")
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marker])
    if kind and kind.algorithm == "pieces":
        # Older files put a space after every special token. That is right only for models marked as legacy.
        prefix = settings.get("add_prefix_space") is not False
        scheme = "first"
        if not prefix:
            scheme = "never"
        elif settings.get("legacy") and kind is KINDS["llama"]:
            scheme = "always"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefix))])
