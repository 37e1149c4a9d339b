"""The base class of BERT and its successors, with the heads that they all have."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from sat.config import setting
from sat.errors import InputError
from sat.model.base_model import yields_to_submodule
from sat.model.inputs import Call
from sat.model.official.blocks import answering
from sat.model.official.blocks.task_model import TaskConfig, TaskModel
from sat.model.output import ModelOutput

Head = Literal[
    "masked_lm", "sequence_classification", "token_classification", "question_answering", "multiple_choice", "none"
]
#: Maps the endings of transformers' class names to `task_head`.
HEADS = {
    "ForMaskedLM": "masked_lm",
    "ForPreTraining": "masked_lm",
    "ForSequenceClassification": "sequence_classification",
    "ForTokenClassification": "token_classification",
    "ForQuestionAnswering": "question_answering",
    "ForMultipleChoice": "multiple_choice",
    "Model": "none",
}
#: The prefix of the task head's keys.
FINAL = "mixins.bert-final."


@dataclass(frozen=True, kw_only=True)
class TextEncoderConfig(TaskConfig):
    """The settings that choose a text encoder's head."""

    tie_word_embeddings: bool = setting(False, "use the word embedding matrix as the output matrix")
    task_head: Head = setting("masked_lm", "what the model gives")
    num_labels: int = setting(2, "classes of a classification head", low=1)
    classifier_dropout: float | None = setting(None, "if not hidden_dropout", flag=False, low=0, high=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_labels("num_labels")

    @property
    def head_outputs(self) -> int:
        """The width of the classifier: a start and an end for answers, one score for a choice, or the classes."""
        return {"question_answering": 2, "multiple_choice": 1}.get(self.task_head, self.num_labels)

    @property
    def head_is_per_token(self) -> bool:
        """Whether the classifier runs on every token, and not once for each text."""
        return self.task_head in ("token_classification", "question_answering")

    def spelt_out(self) -> dict[str, Any]:
        unused: list[str] = []
        if not self.task_head.endswith("classification"):
            unused += ["num_labels", "problem_type"]
        if self.task_head != "none":
            unused += ["use_pooler"]
        if self.task_head != "masked_lm":
            unused += ["tie_word_embeddings"]
        return super().spelt_out() | dict.fromkeys(unused)


class TextEncoder(TaskModel):
    """A model that reads a text in both directions. The mixin "bert-final" is the head that `task_head` names."""

    config: TextEncoderConfig
    head_settings, head_prefix = ("task_head", "num_labels"), FINAL

    @yields_to_submodule
    def answer(
        self,
        question: str | Sequence[str],
        context: str | Sequence[str],
        *,
        max_answer_tokens: int = 30,
        max_length: int | None = None,
    ) -> Any:
        """Return the span of `context` that answers `question`, with its `text`, `score`, `start` and `end`.

        Lists give a list of answers. A context of any length is read in overlapping windows of `max_length` tokens, by
        default 384. The model needs the head "question_answering".
        """
        return answering.answer(self, question, context, max_answer_tokens, max_length)

    def run_call(self, call: Call) -> ModelOutput:
        """Run one pass. The choices of a question run as rows of one batch, and an answer's span gives a loss."""
        if self.config.task_head == "multiple_choice":
            return self._run_choices(call)
        if self.config.task_head == "question_answering" and call.keywords.get("labels") is None:
            labels = span_labels(call.keywords)
            if labels is not None:
                return self.run_with_labels(dataclasses.replace(call, keywords=call.keywords | {"labels": labels}))
        return super().run_call(call)

    def _run_choices(self, call: Call) -> ModelOutput:
        """Map inputs [batch, choices, length] to a score for each choice, [batch, choices]."""
        if not isinstance(call.input_ids, Tensor) or call.input_ids.dim() != 3:
            raise InputError("The head 'multiple_choice' takes input_ids of shape [batch, choices, length].")
        shape = call.input_ids.shape

        def as_rows(value: Any) -> Any:
            return value.flatten(0, 1) if isinstance(value, Tensor) and value.shape == shape else value

        inputs = (as_rows(value) for value in (call.input_ids, call.position_ids, call.attention_mask))
        keywords = {key: as_rows(value) for key, value in call.keywords.items()}
        output = super().run_call(Call(*inputs, keywords, call.output_hidden_states))  # type: ignore[call-arg]
        output[0] = output[0].view(shape[:2])
        return output


def span_labels(keywords: dict[str, Any]) -> Tensor | None:
    """Join transformers' keywords `start_positions` and `end_positions` into labels [batch, 2], if they are given."""
    start, end = keywords.get("start_positions"), keywords.get("end_positions")
    if start is None and end is None:
        return None
    if not (isinstance(start, Tensor) and isinstance(end, Tensor) and start.shape == end.shape):
        raise InputError("Pass both start_positions and end_positions, each a tensor with one position for each row.")
    return torch.stack([start.flatten(), end.flatten()], 1)
