"""Loads the further models of a server, so that they share the first one's weights."""

from collections.abc import Iterator
from typing import Any

import torch

from sat.checkpoint.folders import is_adapter_alone
from sat.errors import warn
from sat.model.base_model import BaseModel
from sat.model.ownership import backbone_parameters, plain_path
from sat.model.pretrained.loading import AutoModel
from sat.ops.quantized import quantized_buffers
from sat.resources import locate
from sat.tokenization.tokenizer import Tokenizer


def load_adapter(base: BaseModel, source: str, **loading: Any) -> BaseModel:
    """Return `base` with the saved mixin in `source`, as a model of its own over the same weights.

    `source` may also be a whole checkpoint, such as a run's folder. That is loaded with the `loading` options of
    `from_pretrained`, and then gives up each weight that `base` has too.
    """
    folder = locate(source)
    if is_adapter_alone(folder):
        model, name = base.fork(), "adapter"
        while name in model.named_mixins():
            name += "_"
        model.load_mixin(name, folder)
        model.tokenizer = Tokenizer.from_folder(folder) or model.tokenizer  # it may have learnt another chat template
        return model.eval()
    model, _ = AutoModel.from_pretrained(folder, **loading)
    if _share_equal_weights(base, model) < 0.5:
        warn(f"Most weights in {source} differ from the first model's, so it takes memory of its own.")
    return model


def _share_equal_weights(base: BaseModel, model: BaseModel) -> float:
    """Point each tensor of `model` that equals `base`'s at that one's storage. Return their share of its bytes."""
    of_base = dict(_tensors(base))
    shared = total = 0
    for key, tensor in _tensors(model):
        other = of_base.get(key)
        total += tensor.nbytes
        if other is not None and other.dtype == tensor.dtype and torch.equal(other, tensor):
            tensor.data = other.data
            shared += tensor.nbytes
    return shared / total


def _tensors(model: BaseModel) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the backbone's weights. A mixin's own tensors are left out, since its hooks may write to them."""
    backbone = {id(tensor) for tensor in (*backbone_parameters(model), *quantized_buffers(model))}
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        if id(tensor) in backbone:
            yield plain_path(key), tensor
