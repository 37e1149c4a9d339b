"""The losses of task heads: classification, regression, and the span of an answer. Any family with one uses these."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.errors import InputError
from sat.model import forward_loss
from sat.model.core import HookedModel
from sat.model.head_scores import IGNORED, check_targets
from sat.model.inputs import Call
from sat.model.loss import loss_terms, with_terms
from sat.model.official.blocks.heads import HiddenStatesMixin
from sat.model.output import ModelOutput
from sat.ops.precision import at_least_fp32

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]


def loss(model: HookedModel, input_ids: Any, labels: Any, with_heads: bool, kw_args: dict[str, Any]) -> Any:
    """Implement `model.loss` for a model with a task head."""
    _check_task(model, labels)
    output = model(input_ids, **kw_args | {"parallel_output": False})
    mean = head_loss(model.config, output[0], labels, kw_args.get("attention_mask"))
    mean = with_terms(mean, loss_terms(model), output.heads)
    return (mean, output.heads) if with_heads else mean


def run_with_labels(model: HookedModel, call: Call) -> ModelOutput:
    """Run one pass, and add the task head's loss for the call's `labels` to its output."""
    labels = call.keywords["labels"]

    def loss_of(logits: Any) -> Tensor:
        _check_task(model, labels)
        return head_loss(model.config, logits, labels, call.attention_mask)

    return forward_loss.with_loss(model, model.run_call(call), loss_of)


def head_loss(config: Any, logits: Any, labels: Any, mask: Any) -> Tensor:
    """Return the mean loss of the head that `config.task_head` names. `mask` is the call's attention mask."""
    if not isinstance(logits, Tensor) or logits.dim() < 2:
        raise InputError("The loss needs logits [batch, ..., classes] from final_forward.")
    if not isinstance(labels, Tensor):
        raise InputError(f"labels must be a tensor, but is a {type(labels).__name__}.")
    logits, labels = at_least_fp32(logits), labels.to(logits.device)
    if getattr(config, "task_head", None) == "question_answering":
        return _span_loss(logits, labels, mask)
    return _class_loss(logits, labels, mask, config.problem_type)


def real_tokens(mask: Any, shape: torch.Size, device: torch.device) -> Tensor:
    """Return bools of `shape` that are False at padding. They are all True unless `mask` has one entry per token."""
    if len(shape) == 2 and isinstance(mask, Tensor) and mask.numel() == shape.numel() and len(mask) == shape[0]:
        return mask.reshape(shape).to(device) != 0
    return torch.ones(shape, dtype=torch.bool, device=device)


def _check_task(model: HookedModel, labels: Any) -> None:
    head = model.mixin_stack.binding.plan.chain("final_forward").provider
    if head is not None and isinstance(getattr(head.function, "__self__", None), HiddenStatesMixin):
        raise InputError(f"This {type(model).__name__} has no task head. Load it with task_head=, or add a mixin.")
    if not isinstance(labels, Tensor):
        raise InputError(f"{type(model).__name__}.loss needs labels, as a tensor.")


def _class_loss(logits: Tensor, labels: Tensor, mask: Any, problem: ProblemType | None) -> Tensor:
    """Return the mean loss for this `problem`. None means to infer it from the head's width and the labels' dtype."""
    if problem is None and (logits.size(-1) == 1 or labels.is_floating_point()):
        problem = "regression" if logits.size(-1) == 1 else "multi_label_classification"
    by_class = problem in (None, "single_label_classification")
    has_one_label_each = by_class or (logits.size(-1) == 1 and labels.dim() < logits.dim())
    wanted = logits.shape[:-1] if has_one_label_each else logits.shape
    if labels.shape == (*wanted, 1) and len(wanted) == 1:  # a column, as some collators give
        labels = labels[:, 0]
    if labels.shape != wanted or (by_class and labels.is_floating_point()):
        kind = "class numbers" if by_class else "values"
        raise InputError(f"labels must be {kind} of shape {list(wanted)}, but are {labels.dtype} {list(labels.shape)}.")
    real = real_tokens(mask, logits.shape[:-1], logits.device)
    if by_class:
        targets = labels.long().masked_fill(~real, IGNORED)
        check_targets(targets, logits.size(-1), "head's range")
        return forward_loss.cross_entropy(logits, targets)
    measure = F.mse_loss if problem == "regression" else F.binary_cross_entropy_with_logits
    errors = measure(logits, labels.reshape(logits.shape).to(logits.dtype), reduction="none").mean(-1)
    return (errors * real).sum() / real.sum().clamp(min=1)


def _span_loss(logits: Tensor, labels: Tensor, mask: Any) -> Tensor:
    """Return the mean of the cross entropies of an answer's first and last position, each over the real tokens.

    `logits` is [batch, length, 2], and `labels` [batch, 2]. A position that truncation has cut off is skipped.
    """
    batch, length = logits.shape[:2]
    if labels.shape != (batch, 2) or labels.is_floating_point():
        raise InputError(
            f"labels must be the first and the last position of each answer, of shape [{batch}, 2], but are "
            f"{labels.dtype} {list(labels.shape)}."
        )
    real = real_tokens(mask, logits.shape[:2], logits.device)
    logits = logits.masked_fill(~real[..., None], torch.finfo(logits.dtype).min)
    is_cut_off = (labels >= length) | ((labels >= 0) & ~real.gather(1, labels.long().clamp(0, length - 1)))
    targets = labels.long().masked_fill(is_cut_off, IGNORED)
    check_targets(targets, length, "input's positions")
    return torch.stack([forward_loss.cross_entropy(logits[..., side], targets[:, side]) for side in (0, 1)]).mean()
