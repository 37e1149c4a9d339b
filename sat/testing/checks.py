"""The checks that run in one process. Each compares a fast or roundabout path with the plain one."""

import copy
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from sat.errors import SatWarning, listing
from sat.model.base_model import BaseModel
from sat.model.loss import loss_terms, with_terms
from sat.model.mixins import RecomputeMixin
from sat.model.recording.attributes import initial_tensors
from sat.testing import samples
from sat.testing.trial import Trial, gradients


def add_and_delete(trial: Trial) -> None:
    """Change modules in `attach`, through `edit`, so that `del_mixin` can undo it."""
    model = copy.deepcopy(trial.base).eval()

    def structure() -> set[Any]:
        modules = {(name, id(module)) for name, module in model.named_modules()}
        return modules | {(name, id(p), p.requires_grad) for name, p in model.named_parameters()}

    def outputs() -> dict[str, torch.Tensor]:
        torch.manual_seed(0)
        in_training = {f"in training, {name}": x for name, x in trial.outputs(model.train()).items()}
        return trial.outputs(model.eval()) | in_training

    before, expected = structure(), outputs()
    trial.outputs(trial.add_to(model))
    model.del_mixin(trial.name)
    if changed := sorted(entry[0] for entry in before ^ structure()):
        raise AssertionError(f"{changed[0]} is not as it was")
    trial.compare(outputs(), expected)


def save_and_load(trial: Trial) -> None:
    """Keep settings in constructor arguments that can be recorded, and state in parameters or buffers."""
    model = trial.build().train()  # a pass in training moves any running state
    _check_registered(model, trial.outputs(model).values(), trial.keywords)
    _check_no_random_attributes(trial)
    model.eval()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("error", SatWarning)
        model.save_pretrained(folder)
        weight = model.first_weight()
        loaded = type(model).from_pretrained(folder, dtype=weight.dtype, device=weight.device)[0]
    trial.compare(trial.outputs(loaded.eval()), trial.outputs(model))


def recompute(trial: Trial) -> None:
    """A hook runs twice: keep no state between calls, and draw random numbers from torch's own generator."""
    plain, model = trial.build().train(), trial.build().train()
    model.add_mixin("recompute-check", RecomputeMixin())
    trial.compare(trial.outputs_and_gradients(model), trial.outputs_and_gradients(plain))


def chunked_loss(trial: Trial) -> None:
    """Mark final_forward @tokenwise only if it treats each position alone."""
    for model in trial.text_models(trial.build()):
        ids, keywords = samples.token_batch(model)[0], samples.source_for(model) | dict(trial.keywords)
        is_masked = getattr(model.config, "task_head", None) == "masked_lm"
        output = model(ids, attention_mask=None if is_masked else -1, **keywords)
        logits = output[0]
        if not ((model.predicts_tokens or is_masked) and isinstance(logits, torch.Tensor) and logits.dim() == 3):
            continue  # no loss is taken in chunks
        labels = torch.randint(logits.size(-1), logits.shape[:2], device=ids.device)
        scored, targets = (logits, labels) if is_masked else (logits[:, :-1], labels[:, 1:])
        expected = F.cross_entropy(scored.flatten(0, 1).float(), targets.flatten())
        expected = with_terms(expected, loss_terms(model), getattr(output, "heads", {}))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SatWarning)  # the full logits cost memory, but are right
            loss = model(ids, labels=labels, **keywords).loss if is_masked else model.loss(ids, labels, **keywords)
        trial.compare({"the loss": loss} | gradients(model, loss), {"the loss": expected} | gradients(model, expected))


def compiling(trial: Trial) -> None:
    """Do not branch on a tensor's value or leave torch inside a hook."""
    model = trial.build()
    torch.compiler.reset()  # earlier models would count towards the limit on recompiling
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    trial.compare(trial.outputs_and_gradients(model, compiled), trial.outputs_and_gradients(model))


def _check_no_random_attributes(trial: Trial) -> None:
    """A checkpoint of one process keeps a random tensor in a plain attribute, but each rank would draw its own."""
    first, second = (
        initial_tensors(trial.add_to(copy.deepcopy(trial.base), seed).get_mixin(trial.name)) for seed in (0, 1)
    )
    if drawn := [key for key in first if first[key] != second.get(key)]:
        raise AssertionError(f"{listing(drawn)} is drawn at random, but is no parameter or buffer")


def _check_registered(model: BaseModel, outputs: Iterable[torch.Tensor], keywords: Mapping[str, Any]) -> None:
    """Every weight that the outputs depend on must be one that a checkpoint would hold."""
    known = {id(x) for x in (*model.parameters(), *keywords.values())}
    waiting, seen = [x.grad_fn for x in outputs], set()
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if isinstance(getattr(node, "variable", None), torch.nn.Parameter) and id(node.variable) not in known:
                raise AssertionError(
                    f"a parameter of shape {list(node.variable.shape)} is not registered; use nn.ModuleList, not a list"
                )
