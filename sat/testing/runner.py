"""Runs every check on a mixin, and reports those that fail."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from sat.errors import ConfigError, SatError, did_you_mean, listing
from sat.hooks.chain import find_links
from sat.model.base_model import BaseModel
from sat.model.mixin import BaseMixin
from sat.model.official.gpt2_model import GPT2Model
from sat.mpu.random import forked_rng
from sat.testing import checks, sequences, two_ranks
from sat.testing.trial import Trial

_CHECKS = {
    "add and delete": checks.add_and_delete,
    "save and load": checks.save_and_load,
    "causality": sequences.causality,
    "padding": sequences.padding,
    "packed documents": sequences.packed_documents,
    "cache": sequences.kv_cache,
    "beams": sequences.beams,
    "drafts": sequences.drafts,
    "recompute": checks.recompute,
    "chunked loss": checks.chunked_loss,
    "compile": checks.compiling,
    "tensor parallel": two_ranks.tensor_parallel,
}


class MixinCheckError(SatError, AssertionError):
    """`failures` maps the name of each check that failed to the reason."""

    def __init__(self, message: str, failures: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.failures = dict(failures or {})


def check_mixin(
    factory: Callable[..., BaseMixin],
    model: BaseModel | None = None,
    *,
    tensor_parallel: bool = False,
    skip: Collection[str] = (),
    reinit: bool = False,
    keywords: Mapping[str, Any] | None = None,
    tolerance: float = 1e-3,
    part: str | None = None,
) -> None:
    """Raise `MixinCheckError`, naming what does not compose. The compile check resets `torch.compile`'s caches.

    Args:
        factory: makes the mixin, from no argument or from the model's `args`.
        model: a whole fp32 model, which is copied. By default a GPT-2 with 2 layers, width 32, 4 heads and 1001 tokens.
        tensor_parallel: also compare two ranks with one, in new processes.
        skip: any of "add and delete", "save and load", "causality", "padding", "packed documents", "cache", "beams",
            "drafts", "recompute", "chunked loss" and "compile". "cache" also skips the two that build on it.
        reinit: passed to `add_mixin`.
        keywords: passed to every call of the model, with a batch of 2.
        tolerance: relative to the largest value of each tensor.
        part: the part of a composite model that gets the mixin, such as "encoder". By default a mixin with hooks goes
            to the last part, and any other to the whole model.
    """
    if isinstance(factory, BaseMixin) or not callable(factory):
        raise ConfigError("check_mixin needs a new mixin for each check. Pass a class, or `lambda args: MyMixin(...)`.")
    skipped = {*([skip] if isinstance(skip, str) else skip), *([] if tensor_parallel else ["tensor parallel"])}
    for name in skipped - _CHECKS.keys():
        raise ConfigError(f"There is no check {name!r}.{did_you_mean(name, _CHECKS)}")
    if "cache" in skipped:
        skipped |= {"beams", "drafts"}
    failures, first_error = {}, None
    with forked_rng(torch.device("cpu") if model is None else model.first_weight().device), torch.enable_grad():
        trial = Trial(factory, _tiny_model() if model is None else model, keywords or {}, reinit, tolerance)
        trial = dataclasses.replace(trial, part=_part_for(trial, part))
        trial.outputs(trial.build())  # a mixin that cannot run at all gets its own error
        for name, check in _CHECKS.items():
            try:
                if name not in skipped:
                    check(trial)
            except Exception as error:
                cause = str(error) if type(error) is AssertionError else f"{type(error).__name__}: {error}"
                failures[name], first_error = cause.strip().partition("\n")[0].rstrip("."), first_error or error
    if failures:
        lines = [f"  {name}: {cause}.\n    {_CHECKS[name].__doc__}" for name, cause in failures.items()]
        raise MixinCheckError("\n".join(["The mixin does not compose with:", *lines]), failures) from first_error


def _part_for(trial: Trial, part: str | None) -> str:
    names = trial.base.part_names
    if part is None:
        return names[-1] if names and find_links("the mixin", trial.new_mixin(trial.base)) else ""
    if part not in names:
        raise ConfigError(f"{type(trial.base).__name__} has no part {part!r}. It has: {listing(names) or 'none'}.")
    return part


def _tiny_model() -> BaseModel:
    torch.manual_seed(0)
    sizes = {
        "num_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "vocab_size": 1001,
        "max_sequence_length": 64,
    }
    model = GPT2Model(sizes, hidden_dropout=0.1, attention_dropout=0.1, model_parallel_size=1)
    for name, parameter in model.named_parameters():
        parameter.data = 0.2 * torch.randn_like(parameter) + ("layernorm.weight" in name)
    return model.eval()
