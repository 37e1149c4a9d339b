"""A model with the mixin under test, and the inputs to try it on."""

import argparse
import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree

from sat.errors import ConfigError
from sat.model.base_model import BaseModel
from sat.model.mixin import BaseMixin
from sat.model.ownership import owned_tensors
from sat.testing import samples

NAME = "checked"


@dataclass(frozen=True)
class Trial:
    factory: Callable[..., BaseMixin]
    base: BaseModel
    keywords: Mapping[str, Any]
    reinit: bool
    tolerance: float
    #: The part of a composite that gets the mixin, or "" for the model itself.
    part: str = ""

    @property
    def name(self) -> str:
        """The mixin's name in the whole model."""
        return f"{self.part}.{NAME}" if self.part else NAME

    def holder(self, model: BaseModel) -> BaseModel:
        return getattr(model, self.part) if self.part else model

    def text_models(self, model: BaseModel) -> list[BaseModel]:
        """The models with one transformer that the mixin affects and that read tokens."""
        return [leaf for leaf in self.holder(model).leaf_models() if samples.reads_text(leaf)]

    def new_mixin(self, whole: BaseModel) -> BaseMixin:
        model = self.holder(whole)
        # A class's signature would be that of `BaseMixin.__new__`.
        maker: Any = self.factory
        parameters = inspect.signature(maker.__init__ if inspect.isclass(self.factory) else maker).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL and p.name != "self"]
        if len(required) > 1 or (required and inspect.isclass(maker) and required[0].name not in ("args", "config")):
            raise ConfigError(f"The factory may take only the model's args. Pass `lambda args: {maker.__name__}(...)`.")
        args = argparse.Namespace(**getattr(model.provenance.args, "__dict__", {}) | vars(model.config))
        return self.factory(args) if required else self.factory()

    def add_to(self, whole: BaseModel, seed: int = 0) -> BaseModel:
        torch.manual_seed(seed)
        model, mixin = self.holder(whole), self.new_mixin(whole)
        # The architecture's own head would conflict with any other, which says nothing about the mixin.
        head = model.mixin_stack.binding.plan.chain("final_forward").provider
        own = getattr(mixin, "final_forward", None)
        displaces = (
            head is not None
            and head.traits.is_backbone
            and own is not None
            and "old_impl" not in inspect.signature(own).parameters
        )
        model.add_mixin(NAME, mixin, self.reinit, replaces=[head.owner] if head and displaces else [])
        return whole

    def build(self) -> BaseModel:
        """A new model with the mixin, whose weights are disturbed: at a start of zero many faults change nothing."""
        model = self.add_to(copy.deepcopy(self.base))
        tables = [getattr(leaf.transformer, "word_embeddings", None) for leaf in model.leaf_models()]
        shared = {id(p) for table in tables if table is not None for p in table.parameters()}
        for tensor in owned_tensors(self.holder(model), NAME).values():
            if isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point() and id(tensor) not in shared:
                tensor.data += 0.1 * torch.randn_like(tensor)
        return model.eval()

    def outputs(self, model: Callable[..., Any]) -> dict[str, torch.Tensor]:
        """Every tensor of `out[0]` and the side heads, from a plain batch and a padded one."""
        results: dict[str, torch.Tensor] = {}
        for label in ("", "padded "):
            inputs = samples.inputs_for(self.base, is_padded=bool(label)) | dict(self.keywords)
            first = [inputs.pop("input_ids")] if "input_ids" in inputs else []  # a subclass may name it otherwise
            output = model(*first, **inputs)
            for name, value in {"out[0]": output[0], **getattr(output, "heads", {})}.items():
                tensors = [x for x in _pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]
                results |= {f"{label}{name}" + f" #{i}" * bool(i): x for i, x in enumerate(tensors)}
        return results

    def outputs_and_gradients(
        self, model: BaseModel, call: Callable[..., Any] | None = None
    ) -> dict[str, torch.Tensor]:
        torch.manual_seed(0)
        outputs = self.outputs(model if call is None else call)
        return outputs | gradients(model, sum(x.sin().mean() for x in outputs.values() if x.requires_grad))

    def compare(self, actual: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> None:
        if odd := sorted(actual.keys() ^ expected.keys()):
            raise AssertionError(f"{odd[0]} exists on one side only")
        # A gradient that is zero in theory, as a key's bias has, is all rounding, so tiny ones get a floor.
        floor = 1e-3 * max((_peak(x) for name, x in expected.items() if name.startswith("the gradient")), default=0)
        for name, wanted in expected.items():
            if actual[name].shape != wanted.shape:
                raise AssertionError(f"{name} has shape {list(actual[name].shape)}, not {list(wanted.shape)}")
            gap = _peak(torch.where(actual[name] == wanted, 0, actual[name].double() - wanted.double()))
            if not gap <= self.tolerance * max(_peak(wanted.nan_to_num(0, 0, 0)), floor):
                raise AssertionError(f"{name} is off by {gap:.2g}, in values up to {_peak(wanted):.2g}")


def gradients(model: BaseModel, loss: Any) -> dict[str, torch.Tensor]:
    model.zero_grad()
    if isinstance(loss, torch.Tensor) and loss.requires_grad:
        loss.backward()
    return {
        f"the gradient of {name}": torch.zeros_like(p) if p.grad is None else p.grad.clone()
        for name, p in model.named_parameters()
    }


def _peak(x: torch.Tensor) -> float:
    return float(x.detach().double().abs().max()) if x.numel() else 0.0
