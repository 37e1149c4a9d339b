"""The settings of `task: distill`, on data and on the student's own samples.

`sat train --help` prints them from here, so this module must not import torch.
"""

from dataclasses import dataclass
from typing import Literal

from sat.config import setting
from sat.errors import ConfigError
from sat.rlhf.config import OnPolicyConfig
from sat.training import LanguageConfig, TrainConfig

#: Forward is KL(teacher || student), and reverse is KL(student || teacher).
Direction = Literal["forward", "reverse"]


@dataclass(frozen=True, kw_only=True)
class TeacherConfig(TrainConfig):
    """The settings that both kinds of distillation have."""

    task: str = setting("distill", "the name of the task")
    teacher: str = setting("", "the model to learn from, a name or folder, with the student's tokenizer")
    on_policy: bool = setting(False, "learn on the student's own responses to prompts, not on the data's text")
    divergence: Direction = setting("forward", "forward is KL(teacher || student)")
    distill_temperature: float = setting(1.0, "divides both models' logits in the KL", low=1e-3)


@dataclass(frozen=True, kw_only=True)
class DistillConfig(TeacherConfig, LanguageConfig):
    """The settings of `task: distill` on data."""

    lm_weight: float = setting(0.5, "the next-token loss's share of the loss; the KL has the rest", low=0, high=1)


@dataclass(frozen=True, kw_only=True)
class OnPolicyDistillConfig(OnPolicyConfig, TeacherConfig):
    """The settings of `task: distill` with `on_policy: true`. A round samples `num_rollouts` responses."""

    task: str = setting("distill", "the name of the task")
    divergence: Direction = setting("reverse", "reverse is KL(student || teacher)")
    roles: Literal["shared", "separate"] = setting("separate", "separate trains the whole student, and shared a LoRA")
    dropout: bool = setting(False, "apply the student's dropout in the updates")
    max_new_tokens: int = setting(128, "the most tokens in a response", low=1)
    temperature: float = setting(1.0, "divides the student's logits in sampling", low=1e-3)
    top_k: int | None = setting(None, "refused: the student samples from the whole vocabulary")
    top_p: float | None = setting(None, "refused: the student samples from the whole vocabulary")
    min_new_tokens: int | None = setting(None, "refused: the student samples from the whole vocabulary")

    def __post_init__(self) -> None:
        if self.top_k or self.top_p not in (None, 1) or self.min_new_tokens:
            raise ConfigError(
                "The student samples from the whole vocabulary, with no top_k, top_p or min_new_tokens. "
                "Lower the temperature instead."
            )
        self.force_fields(on_policy=True)  # not a default, which `read_config` would drop before it picks this class
        super().__post_init__()
