"""The base of encoder families such as BERT and ViT, whose config chooses a task head and with it the loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sat.checkpoint import Derived, Options
from sat.config import TransformerConfig, setting
from sat.errors import ConfigError
from sat.model import forward_loss
from sat.model.inputs import Call
from sat.model.loss import IGNORED
from sat.model.official.blocks import task_loss
from sat.model.official.blocks.decoder_heads import read_labels, write_labels
from sat.model.official.blocks.family import FamilyModel
from sat.model.official.blocks.task_loss import ProblemType
from sat.model.output import ModelOutput

#: The heads whose config names no classes.
_WITHOUT_CLASSES = (None, "none", "masked_lm", "question_answering", "multiple_choice")
#: A tensor that only the masked-LM head has, in BERT, RoBERTa, DistilBERT and ModernBERT.
_MASKED_LM_WEIGHTS = (
    "predictions.transform.dense.weight",
    "lm_head.dense.weight",
    "vocab_transform.weight",
    "decoder.bias",
)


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

    def run_with_labels(self, call: Call) -> ModelOutput:
        """Run one pass, and add the task head's loss for the call's `labels` to its output."""
        labels = call.keywords["labels"]
        if getattr(self.config, "task_head", None) == "masked_lm" and forward_loss.are_token_ids(labels):
            real = task_loss.real_tokens(call.attention_mask, labels.shape, labels.device)
            return forward_loss.with_token_loss(self, call, targets=labels.masked_fill(~real, IGNORED))
        return super().run_with_labels(call)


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
        if head in _WITHOUT_CLASSES:
            use_pooler = head == "none" and options.stores("pooler.dense.weight", has_pooler)
            return {"task_head": head, "use_pooler": use_pooler}
        return {"task_head": head, **read_labels(options, count_field)}

    def write(config: Any) -> dict[str, Any]:
        ending = next((ending for ending, head in heads.items() if head == config.task_head), "Model")
        if config.task_head in _WITHOUT_CLASSES:
            return {"architectures": [family + ending]}
        return {"architectures": [family + ending], **write_labels(config, getattr(config, count_field))}

    return Derived(read, write, {"num_labels": count_field, "id2label": "label_names"})
