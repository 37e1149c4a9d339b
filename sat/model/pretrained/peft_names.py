"""The names that a model's tensors have inside transformers, which are those in PEFT's files."""

from sat.checkpoint.hf_names import NameMap
from sat.errors import CheckpointError
from sat.model.core import HookedModel
from sat.model.pretrained.base_tensors import DEFAULT_HEAD, WORDS

WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
#: What PEFT's config has no place for: class names, and how to recognise the base. PEFT does not read it.
EXTRAS, EXTRAS_FORMAT, EXTRAS_VERSION = "sat_adapter.json", "sat-peft-extras", 1
KEY_PREFIX = "base_model.model."
#: A decoder's classification head: our mixin, its weight, and that weight in transformers.
SCORE_MIXIN, OUR_SCORE, THEIR_SCORE = "score", "mixins.score.linear.weight", "score.weight"


def name_map(model: HookedModel) -> NameMap:
    if model.hugging_face is None:
        raise CheckpointError(f"{type(model).__name__} has no counterpart in transformers, so it has no PEFT format.")
    return model.hugging_face.names(model.config)


def shared_tables(names: NameMap) -> dict[str, str]:
    """Map the layers that T5 ties to its table `shared`, and that its files leave out, to our tensors.

    PEFT can give each of them a weight of its own. The table `shared` itself is never looked up.
    """
    tables = {
        "encoder.embed_tokens.weight": f"encoder.{WORDS}",
        "decoder.embed_tokens.weight": f"decoder.{WORDS}",
        "lm_head.weight": f"decoder.{DEFAULT_HEAD}",
    }
    return {theirs: ours for theirs, ours in tables.items() if theirs in names.copies}


def name_in_memory(names: NameMap, theirs: str) -> str:
    """The name in a transformers model of the tensor that its files call `theirs`."""
    return names.live_name(theirs).replace(".block_sparse_moe.gate.", ".mlp.gate.")  # Mixtral's router


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def is_inside(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")
