"""Merges tensor-parallel shards into full tensors and splits them again, lazily.

Each sharded tensor needs a `ShardSpec`. A checkpoint from sat lists them in its manifest. For one from
SwissArmyTransformer they come from the tensors' names (`specs_by_name`) or from the user (`specs_from_file`).
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sat.checkpoint.lazy_tensor import LazyTensor, Part, TensorSource, assemble
from sat.checkpoint.manifest import parse_spec
from sat.config import TransformerConfig
from sat.errors import CheckpointError, listing, warn
from sat.files import read_json
from sat.sharding import ShardSpec, vocabulary_spec

# The relative difference up to which replicas count as equal. Rounding in training stays below it; shards do not.
_DRIFT = 1e-2


def merge_shards(shards: Sequence[TensorSource], specs: Mapping[str, ShardSpec], place: str) -> dict[str, LazyTensor]:
    """Merge the state dicts of all tensor-parallel ranks into one of full tensors, without reading any values.

    A tensor that has no spec is replicated, and is taken from rank 0. `place` names the checkpoint in errors.
    """
    if len(shards) == 1:
        return dict(shards[0])
    world, whole = len(shards), {}
    _check_alike(shards, place)
    for name, first in shards[0].items():
        spec = specs.get(name)
        if spec is None:
            whole[name] = first
            continue
        spec.check(world, name)
        if spec.dim >= len(first.shape) or first.shape != spec.shard_shape(first.shape, world):
            raise CheckpointError(
                f"{place}: each of the {world} shards holds {name} with shape {list(first.shape)}, but dimension "
                f"{spec.dim} should be {sum(spec.shares(world))} ({spec.size} in all). Check model_config.json."
            )
        parts = [
            Part(shard[name], offset, stop - start, start)
            for rank, shard in enumerate(shards)
            for start, stop, offset in spec.ranges(rank, world)
        ]
        whole[name] = assemble(spec.full_shape(first.shape), spec.dim, parts)
    return whole


def shard_of(tensor: LazyTensor, spec: ShardSpec | None, rank: int, world: int) -> LazyTensor:
    """Return the shard of a full tensor that `rank` of `world` holds. With no spec, that is the tensor itself."""
    if spec is None or world == 1:
        return tensor
    parts = [Part(tensor, start, stop - start, offset) for start, stop, offset in spec.ranges(rank, world)]
    return assemble(spec.shard_shape(tensor.shape, world), spec.dim, parts)


def check_splittable(tensors: TensorSource, specs: Mapping[str, ShardSpec], world: int) -> None:
    """Raise, naming the tensor, unless every sharded tensor matches its spec and can be split `world` ways."""
    # Check the attention weights first, since an error about the number of heads is the easiest to act on.
    for name in sorted((name for name in tensors if name in specs), key=lambda name: specs[name].unit == 1):
        shape, spec = tensors[name].shape, specs[name]
        if spec.dim >= len(shape) or shape[spec.dim] != spec.size:
            raise CheckpointError(
                f"{name} has shape {list(shape)}, but dimension {spec.dim} should be {spec.size}. "
                "The config or the spec does not describe these weights."
            )
        spec.check(world, name)


def check_replicas(shards: Sequence[TensorSource], specs: Mapping[str, ShardSpec], place: str) -> None:
    """Read the tensors that have no spec from every shard, and raise if the ranks' copies differ.

    This catches a sharded tensor that nobody declared, which `merge_shards` would silently cut down to rank 0's part.
    A difference as small as rounding only gives a warning.
    """
    drifted = []
    for name, first in shards[0].items():
        for rank, shard in enumerate(shards):
            if name in specs or shard[name].equals(first):
                continue
            pairs = ((first.fetch(box).double(), shard[name].fetch(box).double()) for box in first.blocks())
            if not all((a - b).abs().max() <= _DRIFT * a.abs().max() for a, b in pairs):
                raise CheckpointError(
                    f"{place}: {name} should be the same in every shard, but ranks 0 and {rank} differ. Either the "
                    "shards come from different saves, or it is sharded: then declare it with register_sharded, "
                    "or describe it to sat-split-mp with --spec."
                )
            drifted.append(name)
    if drifted:
        warn(f"{place}: the shards' copies of {listing(dict.fromkeys(drifted))} differ slightly. Using rank 0's.")


def _check_alike(shards: Sequence[TensorSource], place: str) -> None:
    """Raise unless all shards have the same tensor names, shapes and dtypes."""
    layouts = [{(name, tensor.shape, tensor.dtype) for name, tensor in shard.items()} for shard in shards]
    for rank, layout in enumerate(layouts):
        if odd := sorted({name for name, _, _ in layout ^ layouts[0]}):
            raise CheckpointError(
                f"{place}: shards 0 and {rank} disagree on the presence, shape or type of {listing(odd)}. "
                "They do not come from one save."
            )


#: SwissArmyTransformer shards these heads whatever the size of the vocabulary.
LLAMA_HEAD, CHATGLM_HEAD = "mixins.lm.lm_head.weight", "mixins.chatglm-final.lm_head.weight"
_LINEAR = re.compile(
    r"transformer\.layers\.\d+\.(?P<layer>(?:attention|cross_attention|mlp)\.[a-z_4]+?)(?:_\d+)?"
    r"\.(?:(?:original\.)?(?P<kind>weight|bias)|matrix_(?P<lora>[AB])\.(?P<part>\d+))"
)
_REPLICATED = re.compile(
    r"transformer\.(layers\.\d+\.)?\w*layernorm\.(weight|bias)|transformer\.position_embeddings\.weight"
    r"|.*\.inv_freq|mixins\.bert-(final|type)\..*|mixins\.(patch_embedding\.proj|cls\.classifier)\.(weight|bias)"
)


def specs_by_name(names: Collection[str], config: TransformerConfig, model_class: str) -> dict[str, ShardSpec | None]:
    """Infer from each tensor's name how SwissArmyTransformer shards it, for checkpoints without a manifest.

    A replicated tensor maps to None. A name that no rule covers is left out of the result.
    """
    linears = _linear_specs(config)
    gate = "w2" if CHATGLM_HEAD in names else None  # the gates that a mixin holds
    if model_class == "LLaMAModel":
        gate = "gate_proj"
    specs: dict[str, ShardSpec | None] = {}
    for name in names:
        match = _LINEAR.fullmatch(name)
        if match and match["layer"] in linears:
            specs[name] = _parameter_spec(linears[match["layer"]], match)
        elif _REPLICATED.fullmatch(name):
            specs[name] = None
        elif name == "transformer.word_embeddings.weight":
            specs[name] = vocabulary_spec(config.vocab_size)
        elif name == "mixins.gpt2-final.lm_head.weight":
            specs[name] = vocabulary_spec(config.vocab_size, whole_in_pt=True)
        elif name == CHATGLM_HEAD or (model_class == "LLaMAModel" and name == LLAMA_HEAD):
            specs[name] = ShardSpec(0, (config.vocab_size,), pad=True)
        elif gate and re.fullmatch(rf"mixins\.mlp\.{gate}\.\d+\.(weight|bias)", name):
            specs[name] = linears["mlp.dense_h_to_4h"]
    return specs


def specs_from_file(path: Path, shard: TensorSource, world: int) -> dict[str, ShardSpec | None]:
    """Read the user's `--spec` file, and return the spec of each tensor in `shard` that it covers.

    The file is a JSON object that maps globs over tensor names to shard specs, or to null for replicated tensors.
    """
    specs: dict[str, ShardSpec | None] = {}
    if not path.is_file():
        raise CheckpointError(f"There is no spec file {path}.")
    for pattern, content in read_json(path).items():
        for name in matching(pattern, shard, str(path)):
            spec = None
            if content is not None:
                spec = parse_spec(_with_default_segments(content, shard[name].shape, world), f"{path}: {pattern}")
            if specs.setdefault(name, spec) != spec:
                raise CheckpointError(
                    f"{path}: {pattern!r} and an earlier glob give {name} different specs. Narrow one."
                )
    return specs


def matching(pattern: str, names: Iterable[str], place: str) -> list[str]:
    """Return the tensor names that match a glob, or raise if none does. `place` says where the glob came from."""
    found = [name for name in names if fnmatchcase(name, pattern)]
    if not found:
        raise CheckpointError(f"{place}: {pattern!r} matches no tensor. `sat inspect --tensors` lists their names.")
    return found


def _with_default_segments(content: Any, shape: tuple[int, ...], world: int) -> Any:
    """Give a spec from the user's file its default `segments`: one that spans the shards of all ranks."""
    if isinstance(content, dict) and content.get("dim") in range(len(shape)):
        return {"segments": [shape[int(content["dim"])] * world]} | content
    return content


def _linear_specs(config: TransformerConfig) -> dict[str, ShardSpec]:
    """Return the spec of the weight of each linear layer in a transformer layer, by the layer's name."""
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


def _parameter_spec(weight: ShardSpec, match: re.Match[str]) -> ShardSpec | None:
    """Derive the spec of a linear layer's weight, bias or LoRA matrix from that of its weight. None is replicated."""
    if weight.dim == 1:  # a row-parallel layer, of which only the input is sharded
        return weight if match["kind"] == "weight" or match["lora"] == "A" else None
    if match["lora"] == "B":
        return ShardSpec(0, (weight.segments[int(match["part"]) % len(weight.segments)],), weight.unit)
    return None if match["lora"] == "A" else weight
