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

NAME = "checked"


@dataclass(frozen=True)
class Trial:
    factory: Callable[..., BaseMixin]
    base: BaseModel
    keywords: Mapping[str, Any]
    reinit: bool
    tolerance: float

    def add_to(self, model: BaseModel, seed: int = 0) -> BaseModel:
        torch.manual_seed(seed)
        # A class's signature would be that of `BaseMixin.__new__`.
        maker: Any = self.factory
        parameters = inspect.signature(maker.__init__ if inspect.isclass(self.factory) else maker).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL and p.name != "self"]
        if len(required) > 1 or (required and inspect.isclass(maker) and required[0].name not in ("args", "config")):
            raise ConfigError(f"The factory may take only the model's args. Pass `lambda args: {maker.__name__}(...)`.")
        args = argparse.Namespace(**getattr(model.provenance.args, "__dict__", {}) | vars(model.config))
        mixin = self.factory(args) if required else self.factory()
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
        return model

    def build(self) -> BaseModel:
        """A new model with the mixin, whose weights are disturbed: at a start of zero many faults change nothing."""
        model = self.add_to(copy.deepcopy(self.base))
        shared = (
            {id(p) for p in model.transformer.word_embeddings.parameters()}
            if getattr(model.transformer, "word_embeddings", None)
            else set()
        )
        for tensor in owned_tensors(model, NAME).values():
            if isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point() and id(tensor) not in shared:
                tensor.data += 0.1 * torch.randn_like(tensor)
        return model.eval()

    def batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Ids, and a mask that pads the first row on the left."""
        config, device = self.base.config, self.base.device
        length = min(12, config.max_sequence_length or 12)
        ids = torch.randint(config.vocab_size, (2, length), generator=torch.Generator().manual_seed(0)).to(device)
        return ids, torch.arange(length, device=device) >= torch.tensor([[length // 4], [0]], device=device)

    def outputs(self, model: Callable[..., Any]) -> dict[str, torch.Tensor]:
        """Every tensor of `out[0]` and the side heads, from a plain batch and a padded one."""
        ids, mask = self.batch()
        results: dict[str, torch.Tensor] = {}
        for label, padding in (("", None), ("padded ", mask)):
            output = model(ids, attention_mask=padding, **self.keywords)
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
