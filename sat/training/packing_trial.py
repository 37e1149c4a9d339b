"""Tries out whether a model that has not declared `supports_packing` keeps the documents of a packed row apart."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sat.data_utils import collate
from sat.data_utils.packing import join_samples
from sat.hooks.marks import promises
from sat.model import ownership
from sat.model.base_model import BaseModel
from sat.model.loss import loss_terms
from sat.mpu.sharded import shape_of
from sat.mpu.stand_in import StandIn
from sat.training.task import Run

#: The fewest tokens in the two documents, unless a sample is shorter.
_LEAST_LENGTHS = (13, 6)
#: In half precision, rounding alone may exceed this. The run is then unpacked, which is slower but never wrong.
_TOLERANCE = 2e-4
_NOISE = 0.1


class PackingTrial:
    """A comparison of packed documents with unpacked ones. Create it before an engine takes over the model.

    Many a mixin starts at zero, and would mix documents only once it has trained. So the passes run with noise on the
    weights of such code.
    """

    def __init__(self, model: BaseModel, seq_length: int) -> None:
        generator = torch.Generator().manual_seed(0)
        # The two fill a row, so that code shows which looks far back. The first is odd, for code that works in blocks.
        odd = (3 * seq_length // 4) | 1
        first = min(max(odd, _LEAST_LENGTHS[0]), seq_length)
        second = min(max(seq_length - odd, _LEAST_LENGTHS[1]), seq_length)
        draws = [torch.randint(model.config.vocab_size, (n,), generator=generator) for n in (first, second, first)]
        self._documents = [{"input_ids": ids.numpy(), "labels": ids.numpy()} for ids in draws]
        self._has_terms = bool(loss_terms(model))
        self._noisy = _weights_to_disturb(model)

    def passes(self, run: Run) -> bool:
        """Return whether a document gets the same log-probabilities after another one as at the start of a row.

        Any auxiliary losses must be those of the unpacked documents too. With the undeclared mixins in training mode,
        it must not matter which document comes before. The passes go through the run's engine, so every rank must make
        this call, and all get the same answer.
        """
        first, second, other = self._documents
        # The two rows have the same shape, so that they are rounded alike.
        after = run.infer(self._one_pass, collate([join_samples([first, second])], 0))
        before = run.infer(self._one_pass, collate([join_samples([second, other])], 0))
        count = len(second["input_ids"]) - 1
        pairs = [(after["log_probs"][0, -count:], before["log_probs"][0, :count])]
        # Each pass has the same seed, so any dropout is the same in these two.
        rows = [collate([join_samples([start, second])], 0) for start in (first, other)]
        one, another = (run.infer(self._one_training_pass, row)["log_probs"][0, -count:] for row in rows)
        pairs.append((one, another))
        if self._has_terms:
            pairs.append((after["terms"], run.infer(self._one_pass, collate([first, second], 0))["terms"]))
        agrees = all(torch.allclose(a, b, rtol=_TOLERANCE / 10, atol=_TOLERANCE) for a, b in pairs)
        return all(run.layout.world.gather_objects(agrees and after["had_noise"]))

    def _one_pass(self, model: BaseModel, batch: dict[str, torch.Tensor]) -> dict[str, Any]:
        """Return a batch's log-probabilities [batch, length - 1] and auxiliary losses, with noise on the weights."""
        weights = [parameter for name, parameter in model.named_parameters() if name in self._noisy]
        # ZeRO-3 and FSDP gather a layer's weights only inside that layer, too late for them to get noise.
        had_noise = all(shape_of(weight) == weight.shape and not isinstance(weight, StandIn) for weight in weights)
        with _noise_on(weights if had_noise else []):
            log_probs, heads = model.log_probs(**batch, with_heads=True, verifying=True)
        terms = torch.tensor([float(heads[name]) for name in loss_terms(model)])
        return {"log_probs": log_probs, "terms": terms, "had_noise": had_noise}

    def _one_training_pass(self, model: BaseModel, batch: dict[str, torch.Tensor]) -> dict[str, Any]:
        with _undeclared_mixins_training(model):
            return self._one_pass(model, batch)


@contextmanager
def _undeclared_mixins_training(model: BaseModel) -> Iterator[None]:
    """Put the undeclared mixins in training mode during the block, since some mix positions only then.

    A module with buffers of its own stays in eval mode, so that the trial changes no running statistics.
    """
    mixins = [mixin for mixin in model.named_mixins().values() if not promises(mixin, "supports_packing")]
    modules = [module for mixin in mixins for module in mixin.modules() if not list(module.buffers(recurse=False))]
    try:
        for module in modules:
            module.training = True
        yield
    finally:
        for module in modules:
            module.training = False


def _weights_to_disturb(model: BaseModel) -> set[str]:
    """Name the weights that train and may hide a fault for now: an undeclared mixin's, and the backbone's zeros."""
    backbone = {id(parameter) for parameter in ownership.backbone_parameters(model)}
    declared: set[int] = set()
    for name, mixin in model.named_mixins().items():
        if promises(mixin, "supports_packing"):
            declared.update(map(id, ownership.owned_tensors(model, name).values()))
    names = set()
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad or id(parameter) in declared or parameter.is_meta:
            continue
        if id(parameter) not in backbone or (parameter.numel() and not name.endswith(".bias") and not parameter.any()):
            names.add(name)
    return names


@contextmanager
def _noise_on(weights: list[torch.nn.Parameter]) -> Iterator[None]:
    """Give the weights noisy copies of their values during the block. The noise is the same each time."""
    originals = [weight.data for weight in weights]
    try:
        for number, weight in enumerate(weights):
            noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(number))
            weight.data = weight.data + _NOISE * noise.to(weight)
        yield
    finally:
        for weight, values in zip(weights, originals, strict=True):
            weight.data = values
