"""Which kind of tokenizer a folder holds, and what that kind's files leave unsaid."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sat.errors import CheckpointError
from sat.files import read_json

END_OF_TEXT = "<|endoftext|>"
#: The class that tells transformers to take `tokenizer.json` as it is.
GENERIC = "PreTrainedTokenizerFast"


@dataclass(frozen=True)
class Kind:
    name: str  # transformers' class
    algorithm: str  # "wordpiece", "bytes" (byte-level BPE), "pieces" (SentencePiece's BPE) or "unigram"
    tokens: dict[str, str] = field(default_factory=dict)  # the special tokens, unless the files name others
    padding_side: str = "right"
    segments: bool = False  # whether its models tell the two texts of a pair apart by token_type_ids


def _roles(**tokens: str) -> dict[str, str]:
    return {f"{role}_token": token for role, token in tokens.items()}


_BERT = _roles(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_ROBERTA = _roles(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_LLAMA = _roles(bos="<s>", eos="</s>", unk="<unk>")
_INFILLING = _roles(prefix="▁<PRE>", middle="▁<MID>", suffix="▁<SUF>", eot="▁<EOT>")
_QWEN = _roles(eos=END_OF_TEXT, unk=END_OF_TEXT, pad=END_OF_TEXT)
KINDS = {
    "bert": Kind("BertTokenizer", "wordpiece", _BERT, segments=True),
    "distilbert": Kind("DistilBertTokenizer", "wordpiece", _BERT),
    "gpt2": Kind("GPT2Tokenizer", "bytes", _roles(bos=END_OF_TEXT, eos=END_OF_TEXT, unk=END_OF_TEXT)),
    "roberta": Kind("RobertaTokenizer", "bytes", _ROBERTA),
    "clip": Kind("CLIPTokenizer", "bytes", _QWEN | _roles(bos="<|startoftext|>")),
    "qwen2": Kind("Qwen2Tokenizer", "bytes", _QWEN),
    "llama": Kind("LlamaTokenizer", "pieces", _LLAMA, padding_side="left"),
    "codellama": Kind("CodeLlamaTokenizer", "pieces", _LLAMA | _INFILLING, padding_side="left"),
    "xlmroberta": Kind("XLMRobertaTokenizer", "unigram", _ROBERTA),
    "t5": Kind("T5Tokenizer", "unigram", _roles(eos="</s>", unk="<unk>", pad="<pad>")),
}
#: Other classes that transformers reads as one of those kinds.
_ALIASES = {"BartTokenizer": "roberta", "ElectraTokenizer": "bert"}
# LLaMA's family has tokenizers of several kinds, so there only tokenizer_class says which.
_FAMILIES = {name: name for name in KINDS if name != "llama"}
_FAMILIES |= {"gptneo": "gpt2", "qwen3": "qwen2", "cliptext": "clip", "bart": "roberta", "electra": "bert"}
#: Families whose files may borrow LlamaTokenizer's name, but whose tokenizer.json transformers takes as it is.
_COMPLETE_FILES = re.compile(
    "mistral|mixtral|ministral3?|phi3|phimoe|glm|glm4.*|granite|granitemoe.*|ernie45.*|jamba|minicpm3|internlm3|"
    "nemotron|persimmon|fuyu|stablelm|olmo[23]"
)


def kind_named(name: Any) -> Kind | None:
    name = str(name).removesuffix("Fast")
    if name in _ALIASES:
        return KINDS[_ALIASES[name]]
    return next((kind for kind in KINDS.values() if kind.name == name), None)


def is_generic(name: Any) -> bool:
    return name in (GENERIC, "TokenizersBackend")


def has_gpt2_ends(name: Any, backend: Any) -> bool:
    """Whether END_OF_TEXT starts and ends a text unless the files say otherwise, as in GPT-2's many relatives."""
    if is_generic(name) or kind_named(name) not in (None, KINDS["gpt2"]):
        return False
    # RoBERTa's relatives inherit GPT-2's whole vocabulary, but end a text with a token of their own.
    return backend.token_to_id(END_OF_TEXT) is not None and backend.token_to_id("</s>") is None


def identify(folder: Path, settings: dict[str, Any]) -> tuple[Kind | None, str | None]:
    """The kind if we know it, and the name that the files give if they give one."""
    config = _config(folder / "config.json")
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if declared is not None and not isinstance(declared, str):
        raise CheckpointError(f"{folder}: tokenizer_class is {declared!r}, but should be the name of a class.")
    model = config.get("model_type") or _config(folder / "model_config.json").get("model_class")
    family = re.sub("(lmheadmodel|model|for.*)$", "", str(model).lower().replace("_", "").replace("-", ""))
    if not declared:
        # A model_class that we do not know is someone's subclass, which says nothing about the tokenizer.
        return KINDS.get(_FAMILIES.get(family, "")), config.get("model_type")
    kind = kind_named(declared)
    if kind is KINDS["llama"] and _COMPLETE_FILES.fullmatch(family):
        return None, declared
    if kind is KINDS["bert"] and family == "distilbert":  # which has no segment embeddings
        return KINDS["distilbert"], declared
    return kind, declared


def _config(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
