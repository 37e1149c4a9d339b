"""Which of a pipeline's stages has each layer, and each tensor."""

from collections.abc import Callable, Mapping
from itertools import accumulate

from sat.errors import ConfigError, listing
from sat.model.base_model import BaseModel
from sat.model.loss import loss_terms
from sat.model.mixins.targets import layer_number
from sat.model.pretrained.weights import find_ties
from sat.training.config import TrainConfig
from sat.training.members import Members


def layer_spans(model: BaseModel, config: TrainConfig, is_role: bool = False) -> list[range]:
    """The layers of each stage. This raises for a model that cannot be cut. A role of another depth is cut evenly."""
    if model.part_names:
        raise ConfigError(f"{type(model).__name__} has several transformers, and a pipeline cuts only one. Use ZeRO.")
    if terms := loss_terms(model):
        raise ConfigError(
            f"The {listing(terms)} needs every layer's output, but the last stage has only its own. "
            "Turn it off, or use ZeRO."
        )
    depth, stages, given = len(model.transformer.layers), config.stages, config.layers_per_stage
    is_even = given is None or (is_role and sum(given) != depth)
    counts = [depth // stages + (stage < depth % stages) for stage in range(stages)] if is_even else list(given or ())
    if sum(counts) != depth or min(counts) < 1:
        raise ConfigError(
            f"The model's {depth} layers cannot go on {stages} stages as {counts}. Check layers_per_stage."
        )
    return [range(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]


def holders(members: Members, spans: Mapping[str, list[range]]) -> dict[str, tuple[int, ...]]:
    """The stages that hold each tensor, under its main name."""
    tensors, found, count = members.tensors(), dict[str, set[int]](), len(spans[""])
    ties, users = find_ties(tensors), {prefix: _users(model, spans[prefix]) for prefix, model in members.models.items()}
    for name in tensors:
        prefix, key = members.split(name)
        found.setdefault(ties.get(name, name), set()).update(users[prefix](key))
    # There are groups only for the ends and for all.
    return {
        name: tuple(sorted(on) if len(on) == 1 or on == {0, count - 1} else range(count)) for name, on in found.items()
    }


def _users(model: BaseModel, spans: list[range]) -> Callable[[str], set[int]]:
    """From a key to the stages that use it. What a mixin might use anywhere is on all."""
    first, last, links = 0, len(spans) - 1, model.mixin_stack.binding.plan.links
    head = model.mixin_stack.binding.plan.chain("final_forward").provider
    is_head = {link.owner for link in links} - {
        link.owner for link in links if link.point not in ("final_forward", "head_forward")
    }
    reads_table = (head is None and model.transformer.lm_head is None) or any(
        link.owner in is_head and not link.traits.supports_parallelism for link in links
    )

    def stages_of(name: str) -> set[int]:
        owner = name.split(".")[1] if name.startswith("mixins.") else None
        if (layer := layer_number(name)) is not None:
            return {stage for stage, span in enumerate(spans) if layer in span}
        if name.startswith(("transformer.word_embeddings.", "transformer.position_embeddings.weight")):
            return {first, last} if reads_table and "word_" in name else {first}
        if name.startswith(("transformer.final_layernorm.", "transformer.lm_head.")) or owner in is_head:
            return {last}
        return set(range(len(spans)))

    return stages_of
