"""What the checks of `check_mixin` share: sample inputs, models with the mixin under test, and comparing outputs."""

import argparse
import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from sat.errors import ConfigError
from sat.model.base_model import BaseModel
from sat.model.mixin import BaseMixin
from sat.model.official.clip_model import CLIP
from sat.model.official.encoder_decoder_model import EncoderDecoderModel
from sat.model.official.mae_model import MAE
from sat.model.ownership import owned_tensors
from sat.model.settings import config_values
from sat.torch_private import pytree


def reads_text(model: BaseModel) -> bool:
    """Return whether a model with one transformer takes a sequence of tokens, as opposed to the patches of an image."""
    return not hasattr(model.transformer, "property")


def token_batch(model: BaseModel) -> tuple[torch.Tensor, torch.Tensor]:
    """Return fixed random token ids [2, length], and a mask of the same shape that pads the first row on the left."""
    length, device = min(12, model.longest_input() or 12), model.device
    ids = torch.randint(model.config.vocab_size, (2, length), generator=_generator()).to(device)
    return ids, torch.arange(length, device=device) >= torch.tensor([[length // 4], [0]], device=device)


def encoder_inputs(model: BaseModel) -> dict[str, Any]:
    """Return the random `encoder_outputs` keyword that a decoder with cross attention needs, or {} for other models."""
    if not model.config.is_decoder:
        return {}
    width = model.config.cross_attn_hidden_size or model.config.hidden_size
    return {"encoder_outputs": torch.randn(2, 5, width, generator=_generator()).to(model.first_weight())}


def inputs_for(model: BaseModel, is_padded: bool) -> dict[str, Any]:
    """Return the keywords for one call of any kind of model, on a fixed random batch of two texts, images or both."""
    inputs: dict[str, Any] = {}
    text_models = [leaf for leaf in model.leaf_models() if reads_text(leaf)]
    if text_models:
        ids, mask = token_batch(text_models[0])
        inputs |= {"input_ids": ids, "attention_mask": mask if is_padded else None}
    if image_models := [leaf for leaf in model.leaf_models() if not reads_text(leaf)]:
        sequence = image_models[0].transformer.property
        shape = (2, getattr(image_models[0].config, "in_channels", 3), *sequence.image_size)
        inputs["image"] = torch.randn(shape, generator=_generator()).to(model.first_weight())
    if isinstance(model, MAE):
        inputs["noise"] = torch.rand(2, sequence.num_patches, generator=_generator()).to(model.device)
    if isinstance(model, CLIP) and (end := model.config.eos_token_id) is not None:
        inputs["input_ids"][:, -1] = end if isinstance(end, int) else end[0]
    if isinstance(model, EncoderDecoderModel):
        inputs["decoder_input_ids"] = token_batch(model.decoder)[0].flip(0)[:, 1:]
    return inputs if model.part_names else inputs | encoder_inputs(model)


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


#: The name under which the mixin is added.
NAME = "checked"


@dataclass(frozen=True)
class Harness:
    """Builds copies of the `base` model with the mixin under test, runs them, and compares the results.

    The fields are the arguments of `check_mixin`.
    """

    factory: Callable[..., BaseMixin]
    base: BaseModel
    keywords: Mapping[str, Any]
    reinit: bool
    tolerance: float
    #: The part of a composite that gets the mixin, or "" for the model itself.
    part: str = ""

    @property
    def name(self) -> str:
        """The mixin's name as the top-level model knows it."""
        return f"{self.part}.{NAME}" if self.part else NAME

    def holder(self, model: BaseModel) -> BaseModel:
        """Return the part of `model` that gets the mixin."""
        return getattr(model, self.part) if self.part else model

    def text_models(self, model: BaseModel) -> list[BaseModel]:
        """Return the parts of `model` that read tokens and that the mixin affects."""
        return [leaf for leaf in self.holder(model).leaf_models() if reads_text(leaf)]

    def new_mixin(self, root: BaseModel) -> BaseMixin:
        """Call the factory, passing the model's `args` if it takes an argument."""
        model = self.holder(root)
        # A class's signature would be that of `BaseMixin.__new__`.
        maker: Any = self.factory
        parameters = inspect.signature(maker.__init__ if inspect.isclass(self.factory) else maker).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL and p.name != "self"]
        if len(required) > 1 or (required and inspect.isclass(maker) and required[0].name not in ("args", "config")):
            raise ConfigError(f"The factory may take only the model's args. Pass `lambda args: {maker.__name__}(...)`.")
        args = argparse.Namespace(**getattr(model.provenance.args, "__dict__", {}) | config_values(model))
        return self.factory(args) if required else self.factory()

    def add_to(self, root: BaseModel, seed: int = 0) -> BaseModel:
        """Add a new mixin, built under `seed`, to the model, and return the model."""
        torch.manual_seed(seed)
        model, mixin = self.holder(root), self.new_mixin(root)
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
        return root

    def build(self) -> BaseModel:
        """Return a copy of the base with the mixin, and add noise to its weights, since zeros would hide faults."""
        model = self.add_to(copy.deepcopy(self.base))
        tables = [getattr(leaf.transformer, "word_embeddings", None) for leaf in model.leaf_models()]
        shared = {id(p) for table in tables if table is not None for p in table.parameters()}
        for tensor in owned_tensors(self.holder(model), NAME).values():
            if isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point() and id(tensor) not in shared:
                tensor.data += 0.1 * torch.randn_like(tensor)
        return model.eval()

    def outputs(self, model: Callable[..., Any]) -> dict[str, torch.Tensor]:
        """Run the model on a plain batch and a padded one, and return the tensors of `out[0]` and the side heads."""
        results: dict[str, torch.Tensor] = {}
        for label in ("", "padded "):
            inputs = inputs_for(self.base, is_padded=bool(label)) | dict(self.keywords)
            first = [inputs.pop("input_ids")] if "input_ids" in inputs else []  # a subclass may name it otherwise
            output = model(*first, **inputs)
            for name, value in {"out[0]": output[0], **getattr(output, "heads", {})}.items():
                tensors = [x for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]
                for index, tensor in enumerate(tensors):
                    suffix = f" #{index}" if index else ""
                    results[f"{label}{name}{suffix}"] = tensor
        return results

    def outputs_and_gradients(
        self, model: BaseModel, call: Callable[..., Any] | None = None
    ) -> dict[str, torch.Tensor]:
        """Return `outputs`, with the gradients of a loss made from them. `call` runs the model, if it is compiled."""
        torch.manual_seed(0)
        outputs = self.outputs(model if call is None else call)
        return outputs | gradients(model, sum(x.sin().mean() for x in outputs.values() if x.requires_grad))

    def compare(self, actual: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> None:
        """Raise an `AssertionError` that names the first tensor in which the two differ by more than the tolerance."""
        if odd := sorted(actual.keys() ^ expected.keys()):
            raise AssertionError(f"{odd[0]} exists on one side only")
        # A gradient that is zero in theory, as a key's bias has, is all rounding, so tiny ones get a floor.
        floor = 1e-3 * max((_peak(x) for name, x in expected.items() if name.startswith("the gradient")), default=0)
        for name, wanted in expected.items():
            if actual[name].shape != wanted.shape:
                raise AssertionError(f"{name} has shape {list(actual[name].shape)}, not {list(wanted.shape)}")
            found, wanted = actual[name].cpu(), wanted.cpu()  # Apple's GPUs have no float64
            gap = _peak(torch.where(found == wanted, 0, found.double() - wanted.double()))
            if not gap <= self.tolerance * max(_peak(wanted.nan_to_num(0, 0, 0)), floor):
                raise AssertionError(f"{name} is off by {gap:.2g}, in values up to {_peak(wanted):.2g}")


def gradients(model: BaseModel, loss: Any) -> dict[str, torch.Tensor]:
    """Backpropagate `loss`, and return a copy of each parameter's gradient, with zeros where there is none."""
    model.zero_grad()
    if isinstance(loss, torch.Tensor) and loss.requires_grad:
        loss.backward()
    return {
        f"the gradient of {name}": torch.zeros_like(p) if p.grad is None else p.grad.clone()
        for name, p in model.named_parameters()
    }


def describe_failure(error: Exception) -> str:
    """Return the message of a failed comparison as it is, and that of any other error with its type in front."""
    return str(error) if type(error) is AssertionError else f"{type(error).__name__}: {error}"


def _peak(x: torch.Tensor) -> float:
    return float(x.detach().cpu().double().abs().max()) if x.numel() else 0.0
