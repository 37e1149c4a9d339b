"""The base class of most built-in families, and the settings that several of them have."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from sat.config import TransformerConfig, setting
from sat.errors import ConfigError
from sat.model.base_model import BaseModel
from sat.model.inputs import Call
from sat.model.mixin import BaseMixin
from sat.model.official.blocks import ClassifierMixin, HiddenStatesMixin, LMHeadMixin, SlidingWindowMixin, task_loss
from sat.model.official.blocks.decoder_heads import HEAD_MIXIN, HEAD_PREFIX, with_task_heads
from sat.model.official.blocks.task_loss import ProblemType
from sat.model.output import ModelOutput
from sat.model.transformer import BaseTransformer

DecoderHead = Literal["causal_lm", "sequence_classification", "token_classification", "none"]


class FamilyModel(BaseModel):
    """A model whose architecture is the default transformer plus the mixins that `_add_mixins` adds.

    A decoder, whose config is a `TiedConfig`, can have a classifier in place of its language head. It needs no code
    for that: `_add_lm_head` follows the setting `task_head`, and the class's Hugging Face format is extended to match.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if issubclass(cls.config_class, TiedConfig):
            cls.head_settings, cls.head_prefix = ("task_head", "num_labels"), HEAD_PREFIX
            if vars(cls).get("hugging_face") is not None:
                cls.hugging_face = with_task_heads(vars(cls)["hugging_face"])

    def __init__(
        self,
        args: Any,
        transformer: BaseTransformer | None = None,
        params_dtype: torch.dtype = torch.float,
        **kwargs: Any,
    ) -> None:
        super().__init__(args, transformer, params_dtype, **kwargs)
        self._add_mixins(self.config)
        if isinstance(self.config, TiedConfig) and self.config.task_head != "causal_lm":
            if HEAD_MIXIN not in self.mixins:
                raise ConfigError(f"{type(self).__name__} has a head of its own, so task_head must be 'causal_lm'.")
            self.predicts_tokens = False

    def loss(self, input_ids: Any = None, labels: Any = None, *, with_heads: bool = False, **kw_args: Any) -> Any:
        """Return the mean next-token loss as `BaseModel.loss` does, or with a task head, that head's loss.

        There, integer `labels` give a class for each sequence or each token, where -100 and padding are skipped. Float
        labels give the squared error for one output, and binary cross entropy for several.
        """
        if self.predicts_tokens:
            return super().loss(input_ids, labels, with_heads=with_heads, **kw_args)
        return task_loss.loss(self, input_ids, labels, with_heads, kw_args)

    def run_with_labels(self, call: Call) -> ModelOutput:
        """Run one pass, and add the loss of the model's head for the call's `labels` to its output."""
        return super().run_with_labels(call) if self.predicts_tokens else task_loss.run_with_labels(self, call)

    def run_call(self, call: Call) -> ModelOutput:
        """Run one pass. A decoder classifies a text by its last token that is not `pad_token_id`, as in transformers.

        That token may end the text too, and published classifiers were trained without reading it.
        """
        config, ids = self.config, call.input_ids
        classifies = isinstance(config, TiedConfig) and config.task_head == "sequence_classification"
        if classifies and config.pad_token_id is not None and isinstance(ids, torch.Tensor):
            call = dataclasses.replace(call, keywords={"pooled_tokens": ids != config.pad_token_id} | call.keywords)
        return super().run_call(call)

    def _add_mixins(self, config: Any) -> None:
        """Add the family's mixins. The constructor calls this once the transformer is built."""
        raise NotImplementedError

    def _add_lm_head(self, name: str, head_class: type[LMHeadMixin] = LMHeadMixin, **options: Any) -> None:
        """Add the output matrix as the mixin `name`, tied to the word embeddings if the `TiedConfig` says so.

        `options` go to the head, such as a `scale` or a soft `cap` for its logits. If the config names another
        `task_head`, that is added instead.
        """
        config: Any = self.config
        if config.task_head != "causal_lm":
            self.add_mixin(HEAD_MIXIN, _task_head(config))
            return
        tied_to = self.transformer.word_embeddings if config.tie_word_embeddings else None
        self.add_mixin(name, head_class.for_model(config, tied_to, **options))

    def _add_window(self) -> None:
        """Add sliding-window attention if the `WindowConfig` asks for it."""
        config: Any = self.config
        if config.sliding_window is not None:
            self.add_mixin("window", SlidingWindowMixin(config.sliding_window, config.sliding_layers))


@dataclass(frozen=True, kw_only=True)
class TiedConfig(TransformerConfig):
    """The settings of a decoder's head: an output matrix that can be tied to the word embeddings, or a classifier."""

    tie_word_embeddings: bool = setting(False, "use the word embedding matrix as the output matrix")
    # Scripts often have flags of these names for a head of their own, so these have none.
    task_head: DecoderHead = setting("causal_lm", "what the model gives", flag=False, saved="if set")
    num_labels: int | None = setting(None, "classes of a classifier (default: 2)", flag=False, low=1, saved="if set")
    label_names: tuple[str, ...] | None = setting(None, "the name of each class", flag=False, saved="if set")
    problem_type: ProblemType | None = setting(None, "the loss (default: by the labels)", flag=False, saved="if set")
    classifier_dropout: float | None = setting(None, "before a classifier", flag=False, low=0, high=1, saved="if set")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task_head.endswith("classification"):
            self.force_fields(num_labels=self.num_labels or 2)
            if self.label_names is not None and len(self.label_names) != self.num_labels:
                raise ConfigError(
                    f"There are {len(self.label_names)} label_names, but num_labels is {self.num_labels}."
                )

    @classmethod
    def unused_fields(cls, values: Mapping[str, Any], declared: Collection[str]) -> set[str]:
        """A language model has no classes, so a subclass may use names such as `num_labels` for a head of its own."""
        unused = {"task_head"} if "task_head" in declared else set()
        if values.get("task_head", cls.task_head) == "causal_lm":
            unused |= {"num_labels", "label_names", "problem_type", "classifier_dropout"}
        return unused

    def spelt_out(self) -> dict[str, Any]:
        head: dict[str, Any] = {"task_head": self.task_head, "num_labels": None}
        if self.task_head.endswith("classification"):
            head["num_labels"] = self.num_labels
        if self.task_head != "causal_lm":
            head["tie_word_embeddings"] = None
        return super().spelt_out() | head


def _task_head(config: Any) -> BaseMixin:
    """Build the mixin that a decoder has in place of its language head. Only a classifier of tokens has a bias."""
    if config.task_head == "none":
        return HiddenStatesMixin()
    per_token = config.task_head == "token_classification"
    return ClassifierMixin(
        config.hidden_size,
        config.num_labels,
        per_token=per_token,
        dropout=config.classifier_dropout or 0.0,
        init_std=config.init_method_std,
        pooling="last",
        bias=per_token,
    )


@dataclass(frozen=True, kw_only=True)
class WindowConfig(TiedConfig):
    """The settings of a family that can have sliding-window attention, in all layers or in some."""

    sliding_window: int | None = setting(None, "keys that a query sees (default: all)", low=1)
    sliding_layers: tuple[int, ...] | None = setting(None, "the layers with that window (default: all)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(layer < 0 for layer in self.sliding_layers or ()):
            raise ConfigError(f"sliding_layers counts from 0, but is {self.sliding_layers}.")

    @property
    def windowed(self) -> list[bool]:
        """One bool for each layer, which says whether that layer has the sliding window."""
        chosen = range(self.num_layers) if self.sliding_layers is None else self.sliding_layers
        return [self.sliding_window is not None and layer in chosen for layer in range(self.num_layers)]

    def spelt_out(self) -> dict[str, Any]:
        window = self.sliding_window if any(self.windowed) else None
        return super().spelt_out() | {"sliding_window": window, "sliding_layers": self.windowed}


@dataclass(frozen=True, kw_only=True)
class SlidingRotaryConfig(WindowConfig):
    """The settings of a family whose sliding-window layers have rotary settings of their own.

    `rotary_base` and `rotary_scaling` are then those of the other layers. The model's `layer_spec` must return
    `spec.replace(**config.rotary_of(spec.layer_id))`.
    """

    sliding_rotary_base: float = setting(10000.0, "rotary_base of the layers with the window", flag=False, low=1)
    sliding_rotary_scaling: dict[str, Any] | None = setting(None, "rotary_scaling of those layers", flag=False)

    def rotary_of(self, layer_id: int) -> dict[str, Any]:
        """Return the rotary settings that this layer has in place of the model's."""
        if not self.windowed[layer_id]:
            return {}
        return {"rotary_base": self.sliding_rotary_base, "rotary_scaling": self.sliding_rotary_scaling}
