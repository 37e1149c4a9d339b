"""From N shards to the whole, and from the whole to one of M, without reading a value."""

from collections.abc import Mapping, Sequence

from sat.checkpoint.source import LazyTensor, Part, TensorSource, assemble
from sat.errors import CheckpointError, listing, warn
from sat.sharding import ShardSpec

# Copies of a whole tensor can drift by rounding in training. Shards taken for copies differ by far more.
_DRIFT = 1e-2


def merged(shards: Sequence[TensorSource], specs: Mapping[str, ShardSpec], place: str) -> dict[str, LazyTensor]:
    """The whole tensors of `shards`. One with no spec is taken from the first shard."""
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
        whole[name] = assemble(spec.whole_shape(first.shape), spec.dim, parts)
    return whole


def shard_of(tensor: LazyTensor, spec: ShardSpec | None, rank: int, world: int) -> LazyTensor:
    if spec is None or world == 1:
        return tensor
    parts = [Part(tensor, start, stop - start, offset) for start, stop, offset in spec.ranges(rank, world)]
    return assemble(spec.shard_shape(tensor.shape, world), spec.dim, parts)


def check_splittable(tensors: TensorSource, specs: Mapping[str, ShardSpec], world: int) -> None:
    """Raise, naming the tensor, unless each fits its spec and divides `world` ways."""
    # Heads first: they are the limit that a user can act on.
    for name in sorted((name for name in tensors if name in specs), key=lambda name: specs[name].unit == 1):
        shape, spec = tensors[name].shape, specs[name]
        if spec.dim >= len(shape) or shape[spec.dim] != spec.size:
            raise CheckpointError(
                f"{name} has shape {list(shape)}, but dimension {spec.dim} should be {spec.size}. "
                "The config or the spec does not describe these weights."
            )
        spec.check(world, name)


def check_replicas(shards: Sequence[TensorSource], specs: Mapping[str, ShardSpec], place: str) -> None:
    """Make sure that what is taken from the first shard alone is the same in the others."""
    drifted = []
    for name, first in shards[0].items():
        for rank, shard in enumerate(shards):
            if name in specs or shard[name].equals(first):
                continue
            pairs = ((first.fetch(box).double(), shard[name].fetch(box).double()) for box in first.blocks())
            if not all((a - b).abs().max() <= _DRIFT * a.abs().max() for a, b in pairs):
                raise CheckpointError(
                    f"{place}: {name} should be the same in every shard, but ranks 0 and {rank} differ. Either the "
                    "shards come from different saves, or it is divided: then declare it with register_sharded, "
                    "or describe it to sat-split-mp with --spec."
                )
            drifted.append(name)
    if drifted:
        warn(f"{place}: the shards' copies of {listing(dict.fromkeys(drifted))} differ slightly. Using rank 0's.")


def _check_alike(shards: Sequence[TensorSource], place: str) -> None:
    layouts = [{(name, tensor.shape, tensor.dtype) for name, tensor in shard.items()} for shard in shards]
    for rank, layout in enumerate(layouts):
        if odd := sorted({name for name, _, _ in layout ^ layouts[0]}):
            raise CheckpointError(
                f"{place}: shards 0 and {rank} disagree on the presence, shape or type of {listing(odd)}. "
                "They do not come from one save."
            )
