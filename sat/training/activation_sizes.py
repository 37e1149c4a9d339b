"""Measures what each layer of a model keeps for the backward pass, without the model's weights.

A short text runs through the real layers, hooks and mixins, over weights of zeros that all lie in one untouched buffer.
So it takes little memory or time, whatever the model's size, and it holds for a user's mixin as for a built-in.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sat.model.base_model import BaseModel
from sat.torch_private import pytree

#: Enough tokens for the kernels to take the paths of a long text.
_TOKENS = 128


class LayerActivations(NamedTuple):
    """The bytes that one layer keeps for each token."""

    #: Of hidden states, which each tensor-parallel rank holds whole.
    replicated: float
    #: Of heads and the MLP's inner values, which those ranks divide.
    sharded: float
    #: Of its input, which is all that it keeps under recompute.
    input: float


def measure_layers(model: BaseModel, half: torch.dtype | None, autocast: bool) -> list[LayerActivations]:
    """Return each layer's activations in training. This gives `model`, which may be on the meta device, zero weights.

    With `half`, the pass runs in that type: under `autocast`, or else with all weights cast.
    """
    _give_zero_weights(model, half, autocast)
    transformer, tokens = model.transformer, min(_TOKENS, model.longest_input() or _TOKENS)
    weights = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    run_layers, found = transformer.run_layers, list[LayerActivations]()
    by_shapes: dict[Any, LayerActivations] = {}
    visited: set[Any] = set()

    def run_each(layers: range, hidden: Tensor, mask: Any, shared: Any, carried: Any, keep_hidden: bool) -> Any:
        trains = hidden.requires_grad
        for number in layers:
            layer = transformer.layers[number]
            shapes = (trains, *((name, p.shape, p.requires_grad) for name, p in layer.named_parameters()))
            if shapes not in by_shapes or carried:  # a layer like an earlier one is skipped, unless it passes more on
                hidden = hidden.detach().requires_grad_(trains)
                input_bytes = hidden.nbytes
                hidden, carried, _ = run_layers(range(number, number + 1), hidden, mask, shared, carried, False)
                replicated, sharded = _saved_bytes(hidden, weights, visited)
                by_shapes[shapes] = LayerActivations(replicated / tokens, sharded / tokens, input_bytes / tokens)
                trains = hidden.requires_grad
            found.append(by_shapes[shapes])
        return hidden, carried, []

    ids = torch.arange(tokens)[None] % model.config.vocab_size
    with (
        _replaced(transformer, run_layers=run_each, blocks=lambda layers: [(layers, False)]),
        torch.autocast("cpu", half, enabled=autocast and half is not None),
        torch.enable_grad(),
    ):
        positions, mask = model.train().complete_inputs(ids, None, -1, {})
        transformer.run_pass(model.binding, lambda: transformer.encode(ids, positions, mask, {}))
    return found


def _give_zero_weights(model: BaseModel, half: torch.dtype | None, autocast: bool) -> None:
    """Make every parameter a view of one buffer of zeros, whose pages the system maps only as they are read.

    Under autocast the matrices start in half precision, so that their copies do not count as activations.
    """
    if half is not None and not autocast:
        model.to(half)
    zeros = torch.from_numpy(np.zeros(max(4 * parameter.numel() for parameter in model.parameters()) + 8, np.uint8))
    for module in model.modules():
        is_embedding = isinstance(module, nn.Embedding) or module is model.transformer.word_embeddings
        for name, old in module.named_parameters(recurse=False):
            dtype = old.dtype
            if half is not None and old.is_floating_point() and old.dim() > 1 and not is_embedding:
                dtype = half
            values = zeros[: old.numel() * dtype.itemsize].view(dtype).view(old.shape)
            module._parameters[name] = nn.Parameter(values, old.requires_grad)
        for table in (module._buffers, vars(module)):
            for name, tensor in table.items():
                if isinstance(tensor, Tensor) and tensor.is_meta:
                    own = torch.from_numpy(np.zeros(tensor.nbytes, np.uint8))
                    table[name] = own.view(tensor.dtype).view(tensor.shape)


def _saved_bytes(hidden: Tensor, weights: set[int], visited: set[Any]) -> tuple[int, int]:
    """Return the bytes that the graph of `hidden` has saved: of tensors as wide as it, and of all others.

    It leaves out the storages at the addresses `weights` and the nodes in `visited`, to which it adds its own. The
    graph is walked because hooks on saved tensors would change what some kernels save.
    """
    sizes, sharded, waiting = dict[int, int](), set[int](), [hidden.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        saved = [getattr(node, name) for name in dir(node) if name.startswith("_saved_") or name == "saved_tensors"]
        for tensor in pytree.tree_leaves(saved):
            if type(tensor) is Tensor and (address := tensor.untyped_storage().data_ptr()) not in weights:
                sizes[address] = tensor.untyped_storage().nbytes()
                if tensor.dim() > 3 or tensor.shape[-1:] != hidden.shape[-1:]:
                    sharded.add(address)
    in_shards = sum(sizes[address] for address in sharded)
    return sum(sizes.values()) - in_shards, in_shards


@contextmanager
def _replaced(module: nn.Module, **methods: Any) -> Iterator[None]:
    vars(module).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(module)[name]
