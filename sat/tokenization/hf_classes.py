"""The defaults of transformers' tokenizer classes, and how to tell which class a folder's files were written for.

Published files leave out whatever their class supplies, such as BERT's special tokens or LLaMA's left padding.
sat does not import transformers, so it keeps those defaults here.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sat.errors import CheckpointError
from sat.files import read_optional_json

if TYPE_CHECKING:
    from tokenizers import Tokenizer as Backend

END_OF_TEXT = "<|endoftext|>"
#: The class that tells transformers to take `tokenizer.json` as it is.
GENERIC = "PreTrainedTokenizerFast"


@dataclass(frozen=True)
class TokenizerClass:
    """The algorithm and the default settings of one of transformers' tokenizer classes, such as `BertTokenizer`."""

    name: str
    #: "wordpiece", "bytes" (byte-level BPE), "pieces" (SentencePiece's BPE) or "unigram".
    algorithm: str
    #: The special tokens, unless the files name others.
    tokens: dict[str, str] = field(default_factory=dict)
    padding_side: str = "right"
    #: Whether its models tell the two texts of a pair apart by `token_type_ids`.
    segments: bool = False


def _roles(**tokens: str) -> dict[str, str]:
    return {f"{role}_token": token for role, token in tokens.items()}


_BERT = _roles(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_ROBERTA = _roles(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_LLAMA = _roles(bos="<s>", eos="</s>", unk="<unk>")
_GEMMA = _roles(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
_INFILLING = _roles(prefix="▁<PRE>", middle="▁<MID>", suffix="▁<SUF>", eot="▁<EOT>")
_QWEN = _roles(eos=END_OF_TEXT, unk=END_OF_TEXT, pad=END_OF_TEXT)
CLASSES = {
    "bert": TokenizerClass("BertTokenizer", "wordpiece", _BERT, segments=True),
    "distilbert": TokenizerClass("DistilBertTokenizer", "wordpiece", _BERT),
    "gpt2": TokenizerClass("GPT2Tokenizer", "bytes", _roles(bos=END_OF_TEXT, eos=END_OF_TEXT, unk=END_OF_TEXT)),
    "roberta": TokenizerClass("RobertaTokenizer", "bytes", _ROBERTA),
    "clip": TokenizerClass("CLIPTokenizer", "bytes", _QWEN | _roles(bos="<|startoftext|>")),
    "qwen2": TokenizerClass("Qwen2Tokenizer", "bytes", _QWEN),
    "llama": TokenizerClass("LlamaTokenizer", "pieces", _LLAMA, padding_side="left"),
    "codellama": TokenizerClass("CodeLlamaTokenizer", "pieces", _LLAMA | _INFILLING, padding_side="left"),
    "gemma": TokenizerClass("GemmaTokenizer", "pieces", _GEMMA, padding_side="left"),
    "xlmroberta": TokenizerClass("XLMRobertaTokenizer", "unigram", _ROBERTA),
    "t5": TokenizerClass("T5Tokenizer", "unigram", _roles(eos="</s>", unk="<unk>", pad="<pad>")),
}
#: Other classes that transformers reads as one of those.
_ALIASES = {"BartTokenizer": "roberta", "ElectraTokenizer": "bert"}
#: The class of each model family. LLaMA's models have several, so there only `tokenizer_class` says which.
_FAMILIES = {name: name for name in CLASSES if name != "llama"}
_FAMILIES |= {"gptneo": "gpt2", "qwen3": "qwen2", "cliptext": "clip", "bart": "roberta", "electra": "bert"}
_FAMILIES |= dict.fromkeys(("gemma2", "gemma3", "gemma3text"), "gemma")
#: Families whose files may borrow LlamaTokenizer's name, but whose tokenizer.json transformers takes as it is.
_COMPLETE_FILES = re.compile(
    "mistral|mixtral|ministral3?|phi3|phimoe|glm|glm4.*|granite|granitemoe.*|ernie45.*|jamba|minicpm3|internlm3|"
    "nemotron|persimmon|fuyu|stablelm|olmo[23]|llava|smolvlm|modernbert"
)


def class_named(name: str | None) -> TokenizerClass | None:
    """Return the entry for a `tokenizer_class` such as "GPT2TokenizerFast", or None if it is unknown."""
    name = str(name).removesuffix("Fast")
    if name in _ALIASES:
        return CLASSES[_ALIASES[name]]
    return next((hf_class for hf_class in CLASSES.values() if hf_class.name == name), None)


def is_generic(name: str | None) -> bool:
    """Return whether a `tokenizer_class` means that `tokenizer.json` is to be used as it is, with no defaults."""
    return name in (GENERIC, "TokenizersBackend")


def has_gpt2_ends(name: str | None, backend: "Backend") -> bool:
    """Return whether `<|endoftext|>` is the default BOS and EOS token, as it is for GPT-2 and its many relatives."""
    if is_generic(name) or class_named(name) not in (None, CLASSES["gpt2"]):
        return False
    # RoBERTa's relatives inherit GPT-2's whole vocabulary, but end a text with a token of their own.
    return backend.token_to_id(END_OF_TEXT) is not None and backend.token_to_id("</s>") is None


def identify(folder: Path, settings: dict[str, Any]) -> tuple[TokenizerClass | None, str | None]:
    """Work out a folder's tokenizer class, from `tokenizer_class` in its `settings` or else from the model's config.

    Returns the class, or None if it is unknown, and the class name or model type that the files give, if any.
    """
    config = read_optional_json(folder / "config.json")
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if declared is not None and not isinstance(declared, str):
        raise CheckpointError(f"{folder}: tokenizer_class is {declared!r}, but should be the name of a class.")
    model = config.get("model_type") or read_optional_json(folder / "model_config.json").get("model_class")
    family = re.sub("(lmheadmodel|model|for.*)$", "", str(model).lower().replace("_", "").replace("-", ""))
    if not declared:
        # An unknown model_class is a user's own class, which says nothing about the tokenizer.
        return CLASSES.get(_FAMILIES.get(family, "")), config.get("model_type")
    hf_class = class_named(declared)
    if hf_class is CLASSES["llama"] and _COMPLETE_FILES.fullmatch(family):
        return None, declared
    if hf_class is CLASSES["bert"] and family == "distilbert":  # DistilBERT takes no `token_type_ids`
        return CLASSES["distilbert"], declared
    return hf_class, declared
