"""The arithmetic of a rank's memory under each layout. It needs only the model's structure, and no other process."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sat.model import fast_paths
from sat.model.base_model import BaseModel
from sat.model.mixins.sequence_parallel import SequenceSplit
from sat.mpu.groups import Group
from sat.mpu.sharded import shard_specs
from sat.ops.log_probs import chunk_spans
from sat.ops.quantized import quantized_buffers
from sat.training.activation_sizes import LayerActivations
from sat.training.config import TrainConfig
from sat.training.engines.fsdp import shard_count
from sat.training.engines.stages import layer_spans, stage_finder
from sat.training.layer_weights import layer_finder
from sat.training.muon_matrices import find_matrices
from sat.training.optim import half_dtype

#: DeepSpeed's defaults: the gradients in a bucket, and the parameters that ZeRO-3 may leave gathered.
_ZERO_BUCKET_VALUES, _ZERO_LIVE_VALUES = 500_000_000, 1_000_000_000


class Memory(NamedTuple):
    """The bytes of a rank's tensors."""

    weights: float
    gradients: float
    optimizer: float
    #: What one micro-batch, or under a pipeline those in flight, keep for the backward pass.
    activations: float
    #: The most at any moment. It adds what a pass or an update holds briefly, and knows what is never held together.
    peak: float


class _Tensor(NamedTuple):
    """A rank's tensor-parallel shard of a weight."""

    name: str
    size: int
    itemsize: int
    trains: bool
    #: None for one outside the layers.
    layer: int | None
    is_matrix: bool
    #: The bytes of optimizer state for each value.
    state_bytes: int


class _State(NamedTuple):
    """What an engine holds of a stage's tensors, in bytes."""

    weights: float
    gradients: float
    optimizer: float
    #: The part of the gradients that is there even before a step's first backward pass.
    lasting_gradients: float
    #: Copies of weights, cast or gathered, and whole gradients that wait to be sharded: in the forward pass, in the
    #: layers' backward pass, and from its end on.
    in_forward: float
    in_backward: float
    at_end: float


@dataclass(frozen=True)
class Workload:
    """A model as it will train, and the size of a micro-batch. `layers` is None if its activations are not known."""

    model: BaseModel
    layers: list[LayerActivations] | None
    tokens: int
    device: torch.device

    def memory(self, config: TrainConfig, ranks: int) -> Memory:
        """Return the memory of the fullest of `ranks` ranks. Raises if the model cannot be divided as `config` says."""
        tensor_size = config.model_parallel_size or 1
        tensors, copies = self._tensors(config, tensor_size), ranks // (tensor_size * config.stages)
        spans = layer_spans(self.model, config) if config.stages > 1 else [range(len(self.model.transformer.layers))]
        stages, stages_of = [], stage_finder(self.model, spans)
        for stage, span in enumerate(spans):
            own = [tensor for tensor in tensors if config.stages == 1 or stage in stages_of(tensor.name)]
            stages.append(self._of_stage(config, _engine_state(config, own, copies), span, len(spans) - stage))
        return max(stages, key=lambda memory: memory.peak)

    def _of_stage(self, config: TrainConfig, state: _State, span: range, stages_left: int) -> Memory:
        kept, one_layer = self._activations(config, span)
        in_flight = min(stages_left, config.gradient_accumulation_steps)
        kept *= in_flight
        earlier = state.gradients if config.gradient_accumulation_steps > in_flight else state.lasting_gradients
        loss, head_gradient = self._loss(config) if stages_left == 1 else (0, 0)
        at_loss = earlier + state.in_forward + kept + loss + head_gradient
        in_last_layer = earlier + state.in_backward + kept + one_layer + head_gradient
        in_first_layer = state.gradients + state.in_backward + max(one_layer, head_gradient)
        # The embeddings' gradient has all positions, also under sequence parallelism.
        at_end = state.gradients + state.at_end + (2 * self.layers[0].input * self.tokens if self.layers else 0)
        peak = state.weights + state.optimizer + max(at_loss, in_last_layer, in_first_layer, at_end)
        return Memory(state.weights, state.gradients, state.optimizer, kept, peak)

    def _tensors(self, config: TrainConfig, tensor_size: int) -> list[_Tensor]:
        model, tensors = self.model, []
        specs, quantized = shard_specs(model), {id(buffer) for buffer in quantized_buffers(model)}
        buffers = [(name, buffer) for name, buffer in model.named_buffers() if id(buffer) in quantized]
        layer_of = layer_finder(model)
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        with_one_moment = find_matrices({"": model}, trained, config)
        first_moment = getattr(torch, config.first_moment_dtype).itemsize
        for name, tensor in (*model.named_parameters(), *buffers):
            if name in specs:
                specs[name].check(tensor_size, name)
            size = math.prod(specs[name].shard_shape(tensor.shape, tensor_size) if name in specs else tensor.shape)
            layer, is_matrix = layer_of(name), tensor.dim() > 1 and tensor.is_floating_point()
            state_bytes = 4 if name in with_one_moment else 4 + first_moment
            itemsize, trains = tensor.dtype.itemsize, tensor.requires_grad
            tensors.append(_Tensor(name, size, itemsize, trains, layer, is_matrix, state_bytes))
        return tensors

    def _activations(self, config: TrainConfig, span: range) -> tuple[float, float]:
        """Return what a micro-batch keeps in these layers, and what the backward pass of one layer needs on top."""
        if self.layers is None:
            return 0, 0
        tensor_size = config.model_parallel_size or 1
        tokens = self.tokens / config.sequence_parallel_size
        sizes = {n: (self.layers[n].replicated + self.layers[n].sharded / tensor_size) * tokens for n in span}
        if config.sequence_parallel_size > 1:
            whole = SequenceSplit(self.model, Group(size=config.sequence_parallel_size)).whole_parts()
            for number in set(span) & set().union(*whole.layers.values(), *whole.mixers.values()):
                sizes[number] *= config.sequence_parallel_size
        blocks = self._blocks(config, span)
        kept, recomputed = 2 * self.layers[-1].input * tokens, 0.0  # the final norm's input and output
        for block, is_recomputed in blocks:
            size = sum(sizes[number] for number in block)
            kept += self.layers[block.start].input * tokens if is_recomputed else size
            if is_recomputed:
                recomputed = max(recomputed, size)
        return kept, recomputed + max(sizes.values()) / 2  # the gradients of a layer's widest activations

    def _blocks(self, config: TrainConfig, span: range) -> list[tuple[range, bool]]:
        """Group these layers as the run will, each block with whether it is recomputed."""
        transformer = self.model.transformer
        own_setting = transformer.checkpoint_activations
        if config.checkpoint_activations and not self.model.binding.recomputed:  # a mixin's choice of layers wins
            transformer.checkpoint_activations = True
        try:
            blocks = transformer.blocks(span)
        finally:
            transformer.checkpoint_activations = own_setting
        if config.fsdp:  # it recomputes one layer at a time
            return [(range(number, number + 1), is_recomputed) for block, is_recomputed in blocks for number in block]
        return blocks

    def _loss(self, config: TrainConfig) -> tuple[float, float]:
        """Return the bytes of the loss's chunk of logits and cast head, and of the head's gradient in fp32."""
        model = self.model
        if self.layers is None or not model.predicts_tokens:
            return 0, 0
        vocabulary = math.ceil(model.config.vocab_size / (config.model_parallel_size or 1))
        tokens, head = math.ceil(self.tokens / config.sequence_parallel_size), fast_paths.bare_projection(model)
        if fast_paths.needs_all_positions(model):
            logits = 12 * tokens * model.config.vocab_size  # the logits, their log-softmax, and a gradient
        else:
            chunk = chunk_spans(tokens, vocabulary, self.device)[0]
            logits = (4 if head else 12) * (chunk.stop - chunk.start) * vocabulary
        trains = head is None or head.weight.requires_grad
        return logits, 4 * vocabulary * model.config.hidden_size if trains else 0


def _engine_state(config: TrainConfig, tensors: list[_Tensor], copies: int) -> _State:
    """Return what the config's engine holds of these tensors, of which `copies` ranks have the same."""
    if config.fsdp:
        return _fsdp_state(config, tensors, shard_count(config, copies))
    if config.zero_stage:
        return _zero_state(config, tensors, copies)
    return _replicated_state(config, tensors, copies)


def _replicated_state(config: TrainConfig, tensors: list[_Tensor], copies: int) -> _State:
    weights, gradients, optimizer = _whole_state(tensors)
    has_buckets = copies > 1 and config.stages == 1  # DDP's, which last, and which only the last micro-batch fills
    if has_buckets and config.gradient_accumulation_steps > 1:
        gradients *= 2
    cast = 0
    if half_dtype(config):
        cast = sum(2 * t.size for t in tensors if t.is_matrix and t.itemsize == 4 and t.layer is not None)
    return _State(weights, gradients, optimizer, gradients if has_buckets else 0, cast, 0, 0)


def _fsdp_state(config: TrainConfig, tensors: list[_Tensor], shards: int) -> _State:
    weights, gradients, optimizer = (size / shards for size in _whole_state(tensors))
    itemsize = 2 if half_dtype(config) else 4
    (outside, outside_trained), (layer, layer_trained) = _units(tensors)
    gathered = itemsize * (outside + 2 * layer)  # the next layer arrives while one runs
    in_backward = gathered + (itemsize + 4) * layer_trained
    at_end = itemsize * outside + (itemsize + 4) * outside_trained
    return _State(weights, gradients, optimizer, 0, gathered + itemsize * layer, in_backward, at_end)


def _zero_state(config: TrainConfig, tensors: list[_Tensor], copies: int) -> _State:
    itemsize, stage = 2 if half_dtype(config) else 4, config.zero_stage
    whole = sum(tensor.size * min(itemsize, tensor.itemsize) for tensor in tensors)
    trained = sum(tensor.size for tensor in tensors if tensor.trains)
    optimizer = 0 if config.offload_optimizer else (4 * trained + _whole_state(tensors)[2]) / copies
    bucket, for_update = itemsize * min(trained, _ZERO_BUCKET_VALUES), 4 * trained / copies
    if stage == 1:  # several micro-batches add up in fp32
        summed = (4 if config.gradient_accumulation_steps > 1 else itemsize) * trained
        return _State(whole, summed, optimizer, 0, 0, bucket, for_update)
    gradients = 4 * trained / copies
    if stage == 2:
        return _State(whole, gradients, optimizer, 0, 0, bucket, for_update)
    (outside, _), (layer, _) = _units(tensors)
    gathered = min(whole, itemsize * (outside + max(2 * layer, _ZERO_LIVE_VALUES)))
    bucket *= 2  # it is allocated once, and each reduction makes a copy
    return _State(whole / copies, gradients, optimizer, gradients, gathered + bucket, gathered + bucket, for_update)


def _whole_state(tensors: list[_Tensor]) -> tuple[float, float, float]:
    """Return the bytes of the weights, their fp32 gradients and the optimizer's state, before any are sharded."""
    trained = [tensor for tensor in tensors if tensor.trains]
    weights = sum(tensor.size * tensor.itemsize for tensor in tensors)
    return weights, sum(4 * t.size for t in trained), sum(t.state_bytes * t.size for t in trained)


def _units(tensors: list[_Tensor]) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the number of values, and of those that train, outside the layers and in the largest layer."""
    units: dict[int | None, tuple[int, int]] = {}
    for tensor in tensors:
        size, trained = units.get(tensor.layer, (0, 0))
        units[tensor.layer] = size + tensor.size, trained + tensor.size * tensor.trains
    return units.pop(None, (0, 0)), max(units.values(), default=(0, 0))
