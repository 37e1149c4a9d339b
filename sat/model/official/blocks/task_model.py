"""The base of encoder families such as BERT and ViT, whose config chooses a task head and with it the loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F

from sat.checkpoint import Derived, Options
from sat.config import TransformerConfig, setting
from sat.errors import ConfigError, InputError
from sat.model import forward_loss
from sat.model.inputs import Call
from sat.model.loss import IGNORED, check_targets, loss_terms, with_terms
from sat.model.official.blocks import HiddenStatesMixin
from sat.model.official.blocks.family import FamilyModel
from sat.model.output import ModelOutput
from sat.ops.precision import at_least_fp32

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
_MASKED_LM_WEIGHTS = ("predictions.transform.dense.weight", "lm_head.dense.weight", "vocab_transform.weight")


@dataclass(frozen=True, kw_only=True)
class TaskConfig(TransformerConfig):
    """The settings that all encoders with a task head share. A subclass adds `task_head` and the number of classes."""

    use_pooler: bool = setting(False, "with no task head, add the side head 'pooled'")
    label_names: tuple[str, ...] | None = setting(None, "the name of each class", flag=False)
    problem_type: ProblemType | None = setting(None, "the kind of loss (default: by the labels)", flag=False)

    def _check_labels(self, field: str) -> None:
        if self.label_names is not None and len(self.label_names) != getattr(self, field):
            raise ConfigError(f"There are {len(self.label_names)} label_names, but {field} is {getattr(self, field)}.")


class TaskModel(FamilyModel):
    """An encoder whose loss is that of its head: masked-token prediction, classification or regression."""

    config: TaskConfig
    predicts_tokens = False

    def loss(self, input_ids: Any = None, labels: Any = None, *, with_heads: bool = False, **kw_args: Any) -> Any:
        """Return the mean loss of the task head.

        Integer `labels` give a class for each sequence or each token, where -100 and padding are skipped. Float labels
        give the squared error for one output, and binary cross entropy for several.
        """
        self._check_task(labels)
        output = self(input_ids, **kw_args | {"parallel_output": False})
        loss = self._loss_of(output[0], labels, kw_args.get("attention_mask"))
        loss = with_terms(loss, loss_terms(self), output.heads)
        return (loss, output.heads) if with_heads else loss

    def run_with_labels(self, call: Call) -> ModelOutput:
        """Run one pass, and add the task head's loss for the call's `labels` to its output."""
        labels = call.keywords["labels"]
        if getattr(self.config, "task_head", None) == "masked_lm" and forward_loss.are_token_ids(labels):
            real = _real_tokens(call.attention_mask, labels.shape, labels.device)
            return forward_loss.with_token_loss(self, call, targets=labels.masked_fill(~real, IGNORED))

        def loss_of(logits: Any) -> torch.Tensor:
            self._check_task(labels)
            return self._loss_of(logits, labels, call.attention_mask)

        return forward_loss.with_loss(self, self.run_call(call), loss_of)

    def _check_task(self, labels: Any) -> None:
        head = self.mixin_stack.binding.plan.chain("final_forward").provider
        if head is not None and isinstance(getattr(head.function, "__self__", None), HiddenStatesMixin):
            raise InputError(f"This {type(self).__name__} has no task head. Load it with task_head=, or add a mixin.")
        if not isinstance(labels, torch.Tensor):
            raise InputError(f"{type(self).__name__}.loss needs labels, as a tensor.")

    def _loss_of(self, logits: Any, labels: torch.Tensor, mask: Any) -> torch.Tensor:
        if not isinstance(logits, torch.Tensor) or logits.dim() < 2:
            raise InputError("The loss needs logits [batch, ..., classes] from final_forward.")
        return _task_loss(at_least_fp32(logits), labels.to(logits.device), mask, self.config.problem_type)


def _real_tokens(mask: Any, shape: torch.Size, device: torch.device) -> torch.Tensor:
    """Return bools of `shape` that are False at padding. They are all True unless `mask` has one entry per token."""
    if len(shape) == 2 and isinstance(mask, torch.Tensor) and mask.numel() == shape.numel() and len(mask) == shape[0]:
        return mask.reshape(shape).to(device) != 0
    return torch.ones(shape, dtype=torch.bool, device=device)


def _task_loss(logits: torch.Tensor, labels: torch.Tensor, mask: Any, problem: ProblemType | None) -> torch.Tensor:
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
    real = _real_tokens(mask, logits.shape[:-1], logits.device)
    if by_class:
        targets = labels.long().masked_fill(~real, IGNORED)
        check_targets(targets, logits.size(-1), "head's range")
        return forward_loss.cross_entropy(logits, targets)
    measure = F.mse_loss if problem == "regression" else F.binary_cross_entropy_with_logits
    errors = measure(logits, labels.reshape(logits.shape).to(logits.dtype), reduction="none").mean(-1)
    return (errors * real).sum() / real.sum().clamp(min=1)


def head_fields(family: str, heads: Mapping[str, str], count_field: str, *, has_pooler: bool = True) -> Derived:
    """Return the Hugging Face field that translates `architectures` and `id2label` into a task head and its classes.

    transformers' class names are `family` followed by a key of `heads`, whose value is sat's `task_head`.
    `count_field` is the setting that holds the number of classes. `has_pooler` says whether the bare model has one.
    """

    def read_head(options: Options) -> str | None:
        # The first published configs name no class, and their files hold the head that they were pretrained with.
        is_masked = any(options.stores(name, False) for name in _MASKED_LM_WEIGHTS)
        default = family + ("ForMaskedLM" if is_masked else "Model")
        architecture = (options.get("architectures") or [default])[0]
        for ending, head in heads.items():
            if architecture.endswith(ending) and "LMHead" not in architecture:
                return head
        options.refuse("architectures")
        return None

    def read(options: Options) -> dict[str, Any]:
        head = read_head(options)
        if head in (None, "none", "masked_lm"):
            use_pooler = head == "none" and options.stores("pooler.dense.weight", has_pooler)
            return {"task_head": head, "use_pooler": use_pooler}
        by_number = {int(number): str(name) for number, name in (options.get("id2label") or {}).items()}
        names = [by_number[number] for number in range(len(by_number))]
        are_placeholders = all(name == f"LABEL_{number}" for number, name in enumerate(names))
        return {
            count_field: len(names) or options.get("num_labels", 2),
            "label_names": None if are_placeholders else names,
            "problem_type": options.get("problem_type"),
            "task_head": head,
        }

    def write(config: Any) -> dict[str, Any]:
        ending = next((ending for ending, head in heads.items() if head == config.task_head), "Model")
        if config.task_head in ("none", "masked_lm"):
            return {"architectures": [family + ending]}
        names = config.label_names or [f"LABEL_{number}" for number in range(getattr(config, count_field))]
        return {
            "architectures": [family + ending],
            "problem_type": config.problem_type,
            "id2label": dict(enumerate(names)),
            "label2id": {name: number for number, name in enumerate(names)},
        }

    return Derived(read, write, {"num_labels": count_field, "id2label": "label_names"})
