"""Says which layers and which tensors each stage of a pipeline holds. It needs no process group."""

from collections.abc import Callable, Mapping
from itertools import accumulate

from sat.errors import ConfigError, listing
from sat.model.base_model import BaseModel
from sat.model.loss import loss_terms
from sat.model.pretrained.weights import find_ties
from sat.training.config import TrainConfig
from sat.training.engines.base import ModelSet
from sat.training.layer_weights import layer_finder


def layer_spans(model: BaseModel, config: TrainConfig, is_extra: bool = False) -> list[range]:
    """Return the layers of each stage, or raise if the model cannot be cut into stages.

    An extra model whose depth does not fit `layers_per_stage` is cut evenly.
    """
    if model.part_names:
        raise ConfigError(f"{type(model).__name__} has several transformers, and a pipeline cuts only one. Use ZeRO.")
    if terms := loss_terms(model):
        raise ConfigError(
            f"The {listing(terms)} needs every layer's output, but the last stage has only its own. "
            "Turn it off, or use ZeRO."
        )
    depth, stages = len(model.transformer.layers), config.stages
    counts = list(config.layers_per_stage or ())
    if not counts or (is_extra and sum(counts) != depth):
        counts = [depth // stages + (stage < depth % stages) for stage in range(stages)]
    if sum(counts) != depth or min(counts) < 1:
        raise ConfigError(
            f"The model's {depth} layers cannot go on {stages} stages as {counts}. Check layers_per_stage."
        )
    return [range(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]


def stages_holding(model_set: ModelSet, spans: Mapping[str, list[range]]) -> dict[str, tuple[int, ...]]:
    """Map the main name of each tensor to the stages that hold it. `spans` has each model's `layer_spans`."""
    tensors, num_stages = model_set.tensors(), len(spans[""])
    ties = find_ties(tensors)
    finders = {prefix: stage_finder(model, spans[prefix]) for prefix, model in model_set.models.items()}
    users: dict[str, set[int]] = {}
    for name in tensors:
        prefix = model_set.prefix_of(name)
        users.setdefault(ties.get(name, name), set()).update(finders[prefix](name.removeprefix(prefix)))

    holders = {}
    for name, stages in users.items():
        # Process groups exist only for the first and last stage together, and for all stages.
        if len(stages) > 1 and stages != {0, num_stages - 1}:
            stages = set(range(num_stages))
        holders[name] = tuple(sorted(stages))
    return holders


def stage_finder(model: BaseModel, spans: list[range]) -> Callable[[str], set[int]]:
    """Return a function from a tensor's name to the stages that use it. A mixin's tensor may be used on any stage."""
    first, last = 0, len(spans) - 1
    plan = model.mixin_stack.binding.plan
    # A mixin whose hooks all run after the last layer is a head, and lives on the last stage alone.
    heads = {link.owner for link in plan.links}
    heads -= {link.owner for link in plan.links if link.point not in ("final_forward", "head_forward")}
    # Likewise, a part of the architecture whose hooks all run before the first layer lives on the first stage.
    embedders = {link.owner for link in plan.links if link.traits.is_backbone}
    embedders -= {link.owner for link in plan.links if not link.point.endswith("embedding_forward")}
    has_tied_head = plan.chain("final_forward").provider is None and model.transformer.lm_head is None
    has_unknown_head = any(link.owner in heads and not link.traits.supports_parallelism for link in plan.links)

    layer_of = layer_finder(model)

    def stages_of(name: str) -> set[int]:
        layer = layer_of(name)
        if layer is not None:
            return {stage for stage, span in enumerate(spans) if layer in span}
        if name.startswith("transformer.word_embeddings."):
            return {first, last} if has_tied_head or has_unknown_head else {first}
        if name.startswith("transformer.position_embeddings.weight"):
            return {first}
        if name.startswith(("transformer.final_layernorm.", "transformer.lm_head.")):
            return {last}
        if name.startswith("mixins.") and name.split(".")[1] in heads:
            return {last}
        if name.startswith("mixins.") and name.split(".")[1] in embedders:
            return {first}
        return set(range(len(spans)))

    return stages_of
