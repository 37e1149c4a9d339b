"""How SwissArmyTransformer divides a tensor, told from its name and the config, for files with no manifest."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sat.checkpoint.manifest import parse_spec
from sat.checkpoint.source import TensorSource
from sat.config import TransformerConfig
from sat.errors import CheckpointError
from sat.sharding import ShardSpec, vocabulary_spec
from sat.files import read_json

#: SwissArmyTransformer divides this head at any size of the vocabulary.
LLAMA_HEAD = "mixins.lm.lm_head.weight"
_LINEAR = re.compile(
    r"transformer\.layers\.\d+\.(?P<layer>(?:attention|cross_attention|mlp)\.[a-z_4]+?)(?:_\d+)?"
    r"\.(?:(?:original\.)?(?P<kind>weight|bias)|matrix_(?P<lora>[AB])\.(?P<part>\d+))"
)
_WHOLE = re.compile(
    r"transformer\.(layers\.\d+\.)?\w*layernorm\.(weight|bias)|transformer\.position_embeddings\.weight"
    r"|.*\.inv_freq|mixins\.bert-(final|type)\..*|mixins\.(patch_embedding\.proj|cls\.classifier)\.(weight|bias)"
)


def specs_by_name(names: Iterable[str], config: TransformerConfig, model_class: str) -> dict[str, ShardSpec | None]:
    """The spec (None: whole) of each name that the rules cover. The others are left out."""
    linears, specs = _linear_specs(config), dict[str, ShardSpec | None]()
    for name in names:
        match = _LINEAR.fullmatch(name)
        if match and match["layer"] in linears:
            specs[name] = _part_of(linears[match["layer"]], match)
        elif _WHOLE.fullmatch(name):
            specs[name] = None
        elif name == "transformer.word_embeddings.weight":
            specs[name] = vocabulary_spec(config.vocab_size)
        elif name == "mixins.gpt2-final.lm_head.weight":
            specs[name] = vocabulary_spec(config.vocab_size, whole_in_pt=True)
        elif model_class == "LLaMAModel" and name == LLAMA_HEAD:
            specs[name] = ShardSpec(0, (config.vocab_size,), pad=True)
        elif model_class == "LLaMAModel" and re.fullmatch(r"mixins\.mlp\.gate_proj\.\d+\.weight", name):
            specs[name] = linears["mlp.dense_h_to_4h"]
    return specs


def specs_from_file(path: Path, shard: TensorSource, world: int) -> dict[str, ShardSpec | None]:
    """Read a JSON object from globs to specs, or to null for whole. A spec with no segments has one."""
    specs: dict[str, ShardSpec | None] = {}
    if not path.is_file():
        raise CheckpointError(f"There is no spec file {path}.")
    for pattern, content in read_json(path).items():
        for name in matching(pattern, shard, str(path)):
            spec = (
                None
                if content is None
                else parse_spec(_completed(content, shard[name].shape, world), f"{path}: {pattern}")
            )
            if specs.setdefault(name, spec) != spec:
                raise CheckpointError(
                    f"{path}: {pattern!r} and an earlier glob give {name} different specs. Narrow one."
                )
    return specs


def matching(pattern: str, names: Iterable[str], place: str) -> list[str]:
    found = [name for name in names if fnmatchcase(name, pattern)]
    if not found:
        raise CheckpointError(f"{place}: {pattern!r} matches no tensor. `sat inspect --tensors` lists their names.")
    return found


def _completed(content: Any, shape: tuple[int, ...], world: int) -> Any:
    if isinstance(content, dict) and content.get("dim") in range(len(shape)):
        return {"segments": [shape[int(content["dim"])] * world]} | content
    return content


def _linear_specs(config: TransformerConfig) -> dict[str, ShardSpec]:
    heads, size = config.num_attention_heads, config.head_size
    keys = (config.num_multi_query_heads or heads) * size
    cross_size = config.cross_hidden_size_per_attention_head or config.hidden_size // heads
    cross_keys = (config.cross_num_multi_query_heads or heads) * cross_size
    return {
        "attention.query_key_value": ShardSpec(0, (heads * size, keys, keys), size),
        "attention.dense": ShardSpec(1, (heads * size,), size),
        "cross_attention.query": ShardSpec(0, (heads * cross_size,), cross_size),
        "cross_attention.key_value": ShardSpec(0, (cross_keys, cross_keys), cross_size),
        "cross_attention.dense": ShardSpec(1, (heads * cross_size,), cross_size),
        "mlp.dense_h_to_4h": ShardSpec(0, (config.mlp_size,)),
        "mlp.dense_h_to_4h_gate": ShardSpec(0, (config.mlp_size,)),
        "mlp.dense_4h_to_h": ShardSpec(1, (config.mlp_size,)),
    }


def _part_of(weight: ShardSpec, match: re.Match[str]) -> ShardSpec | None:
    """The spec of a linear layer's weight, bias or LoRA matrix."""
    if weight.dim == 1:
        return weight if match["kind"] == "weight" or match["lora"] == "A" else None
    if match["lora"] == "B":
        return ShardSpec(0, (weight.segments[int(match["part"]) % len(weight.segments)],), weight.unit)
    return None if match["lora"] == "A" else weight
