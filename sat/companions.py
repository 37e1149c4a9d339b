"""Recognises a model's companion files: those of its tokenizer, image processor, generation settings and licence.

They go wherever the config and weights go: in a download, a save or a conversion. Only the names listed here count,
because a model's folder may also be someone's working folder, whose data and secrets must not end up in an export.
"""

from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

GENERATION_CONFIG = "generation_config.json"
#: The files that `sat.tokenization` reads.
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "chat_template.jinja",
)
#: Globs for each kind of file. They match in any letter case.
KINDS: dict[str, tuple[str, ...]] = {
    "generation": (GENERATION_CONFIG,),
    "tokenizer": (
        *TOKENIZER_FILES,
        "chat_template.json",
        "additional_chat_templates/*.jinja",
        "tokenizer.model",
        "tokenizer.model.v[0-9]",
        "spiece.model",
        "sentencepiece*.model",
        "spm.model",
        "ice_text.model",
        "*.spm",
        "*.tiktoken",
        "tekken.json",
        "bpe.codes",
    ),
    "processor": ("*processor_config.json",),
    "sentence-transformers": (
        "modules.json",
        "sentence_*_config.json",
        "config_sentence_transformers.json",
        "*_pooling/config.json",
        "*_dense/config.json",
        "*_dense/model.safetensors",
        "*_dense/pytorch_model.bin",
        "*_normalize/config.json",
    ),
    "papers": ("readme.md", "licen[sc]e", "licen[sc]e.md", "licen[sc]e.txt", "notice", "notice.txt", "use_policy.md"),
}


def kind_of(name: str) -> str | None:
    """Return the key of `KINDS` that a file belongs to, or None. `name` is relative to the model's folder."""
    parts = PurePosixPath(name.lower()).parts
    if any(part.startswith(".") or "\\" in part or ":" in part for part in parts) or name.startswith("/"):
        return None
    for kind, globs in KINDS.items():
        for glob in globs:
            if glob.count("/") == len(parts) - 1 and fnmatchcase("/".join(parts), glob):
                return kind
    return None


def companions_in(folder: Path) -> list[str]:
    """Return the sorted relative paths of the tokenizer, processor and other companion files in a model's folder."""
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*"), *folder.glob("[0-9]_*/*")]
    names = [path.relative_to(folder).as_posix() for path in paths]
    return sorted(name for name in names if kind_of(name) and (folder / name).is_file())
