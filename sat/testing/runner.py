"""Implements `check_mixin`: runs every check on a mixin, and reports those that fail with the usual fix for each."""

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
from sat.testing import model_checks, sequence_checks
from sat.testing.harness import Harness, describe_failure

#: Each check by name, with the advice that is shown if it fails.
_CHECKS: dict[str, tuple[Callable[[Harness], None], str]] = {
    "add and delete": (
        model_checks.add_and_delete,
        "Change modules in `attach`, through `edit`, so that `del_mixin` can undo it.",
    ),
    "save and load": (
        model_checks.save_and_load,
        "Keep settings in constructor arguments that can be recorded, and state in parameters or buffers.",
    ),
    "causality": (
        sequence_checks.causality,
        "A position may read only itself and earlier ones. A mean or a norm over the length reads them all.",
    ),
    "padding": (
        sequence_checks.padding,
        "Skip the positions where real_tokens is False, as last_positions does, and take places from position_ids.",
    ),
    "packed documents": (
        sequence_checks.packed_documents,
        "Start again wherever document_ids changes, as last_positions does. Average a loss over tokens, not rows.",
    ),
    "cache": (
        sequence_checks.kv_cache,
        "Keep earlier positions in layer_state, obey the mask, mark key changes @pre_cache, or set cacheable = False.",
    ),
    "beams": (
        sequence_checks.beams,
        "Keep state in layer_state, with the batch first. An attribute does not follow rows that are moved or dropped.",
    ),
    "drafts": (
        sequence_checks.drafts,
        "Keep state in layer_state. An attribute does not go back when a draft's guesses are rejected.",
    ),
    "recompute": (
        model_checks.recompute,
        "A hook runs twice: keep no state between calls, and draw random numbers from torch's own generator.",
    ),
    "chunked loss": (
        model_checks.chunked_loss,
        "Mark final_forward @tokenwise only if it treats each position alone.",
    ),
    "compile": (
        model_checks.compiling,
        "Do not branch on a tensor's value or leave torch inside a hook.",
    ),
    "tensor parallel": (
        model_checks.tensor_parallel,
        "Use register_sharded for what belongs to a rank's heads, or pass it through copy_to_model_parallel_region.",
    ),
}


class MixinCheckError(SatError, AssertionError):
    """Raised by `check_mixin` when a check fails. `failures` maps the name of each failed check to the cause."""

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
    """Test that a mixin works with sat's features, and raise a `MixinCheckError` that names each one that fails.

    Each check compares a feature, such as the KV cache, with a plain forward pass. The compile check resets
    `torch.compile`'s caches.

    Args:
        factory: makes the mixin, from no argument or from the model's `args`.
        model: an unsharded fp32 model, which is copied. By default a GPT-2 with 2 layers, width 32, 4 heads and
            1001 tokens.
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
    if model is not None and not isinstance(model, BaseModel):
        raise ConfigError(
            f"model must be a BaseModel, not a {type(model).__name__}. Load one with "
            "`model, args = AutoModel.from_pretrained(name)`."
        )
    skipped = {skip} if isinstance(skip, str) else set(skip)
    for name in skipped:
        if name not in _CHECKS:
            raise ConfigError(f"There is no check {name!r}.{did_you_mean(name, _CHECKS)}")
    if not tensor_parallel:
        skipped.add("tensor parallel")
    if "cache" in skipped:
        skipped |= {"beams", "drafts"}

    failures, report, first_error = {}, ["The mixin does not compose with:"], None
    with forked_rng(torch.device("cpu") if model is None else model.first_weight().device), torch.enable_grad():
        harness = Harness(factory, _tiny_model() if model is None else model, keywords or {}, reinit, tolerance)
        harness = dataclasses.replace(harness, part=_part_for(harness, part))
        harness.outputs(harness.build())  # a mixin that cannot run at all gets its own error
        for name, (check, advice) in _CHECKS.items():
            if name in skipped:
                continue
            try:
                check(harness)
            except Exception as error:
                failures[name] = describe_failure(error).strip().partition("\n")[0].rstrip(".")
                report.append(f"  {name}: {failures[name]}.\n    {advice}")
                first_error = first_error or error
    if failures:
        raise MixinCheckError("\n".join(report), failures) from first_error


def _part_for(harness: Harness, part: str | None) -> str:
    """Choose the part of a composite model that gets the mixin. "" stands for the model itself."""
    names = harness.base.part_names
    if part is None:
        return names[-1] if names and find_links("the mixin", harness.new_mixin(harness.base)) else ""
    if part not in names:
        raise ConfigError(f"{type(harness.base).__name__} has no part {part!r}. It has: {listing(names) or 'none'}.")
    return part


def _tiny_model() -> BaseModel:
    """Build the default model for the checks: a tiny GPT-2 in which every weight is random."""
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
