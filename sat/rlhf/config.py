"""The settings of the tasks `reward`, `dpo`, `ppo` and `grpo`.

`sat train --help` prints them from here, so this module must not import torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from sat.config import setting
from sat.errors import ConfigError
from sat.training import TrainConfig

_DEFAULT_ROUNDS = 50


@dataclass(frozen=True, kw_only=True)
class PairsConfig(TrainConfig):
    """The settings of every task that learns from a chosen and a rejected answer."""

    lr_decay_ratio: float = setting(0.0, "the final learning rate, as a fraction of lr", low=0, high=1)
    dropout: bool = setting(False, "apply the model's dropout")
    label_smoothing: float = setting(0.0, "the chance that a pair is labelled the wrong way round", low=0, high=0.5)
    response_prefix: str = setting("", "text to put before an answer that starts without white space")


@dataclass(frozen=True, kw_only=True)
class RewardConfig(PairsConfig):
    """The settings of `task: reward`."""

    normalize: bool = setting(True, "scale the scores of the reference answers to mean 0 and standard deviation 1")
    reference_data: str | None = setting(None, "the pairs that hold the reference answers (default: train_data)")
    reference_answers: Literal["both", "chosen"] = setting("both", "which answers of those pairs to use")
    reference_pairs: int = setting(128, "how many of those pairs to use, at most", low=1)


@dataclass(frozen=True, kw_only=True)
class DPOConfig(PairsConfig):
    """The settings of `task: dpo`."""

    beta: float = setting(0.1, "the weight of the KL penalty that the loss implies", low=1e-9)
    reference_model: str | None = setting(None, "the model that KL is measured from (default: the starting model)")


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(TrainConfig):
    """The settings of every task that trains a policy on its own samples. One step is a round of `num_rollouts`."""

    steps_past_end: ClassVar[int] = 1  # otherwise the last round would have a learning rate of 0

    # The models
    roles: Literal["shared", "separate"] = setting("shared", "whether the models share one frozen backbone")
    lora_rank: int = setting(8, "the rank of the LoRA that shared roles train by default", low=1)
    top_layers: int | None = setting(None, "train the last N layers, in place of LoRA", low=1)
    dropout: bool = setting(False, "apply the policy's dropout in the updates, which makes the ratio noisy")

    # Sampling
    num_rollouts: int = setting(64, "episodes in a round, over all ranks", low=1)
    chunk_size: int = setting(64, "episodes that a rank samples at once", low=1)
    prompt_length: int | None = setting(None, "keep only the first N tokens of each prompt", low=1)
    max_new_tokens: int = setting(32, "the most tokens in a response", low=1)
    temperature: float = setting(1.0, "divides the logits, in sampling and in every log-probability", low=0)
    stop_token: str | int | None = setting(None, "a token that ends a response, as the end token does")
    top_k: int | None = setting(None, "refused, since it lets the KL estimate turn negative")
    top_p: float | None = setting(None, "refused, since it lets the KL estimate turn negative")
    min_new_tokens: int | None = setting(None, "refused, since it lets the KL estimate turn negative")

    # Other defaults than a supervised run's
    train_iters: int | None = setting(None, f"rounds to train for (default: {_DEFAULT_ROUNDS})", low=1)
    batch_size: int = setting(16, "episodes in a micro-batch, on each data-parallel rank", low=1)
    lr: float | None = setting(None, "the peak learning rate (default: 3e-5, or 5e-4 on a frozen backbone)", low=0)  # type: ignore[assignment]
    lr_decay_ratio: float = setting(0.0, "the final learning rate, as a fraction of lr", low=0, high=1)
    weight_decay: float = setting(0.0, "weight decay, on all but biases and norms", low=0)
    adam_eps: float | None = setting(1e-5, "the optimizer's epsilon", low=1e-30)
    log_interval: int = setting(1, "rounds between lines of metrics.jsonl", low=1)
    save_interval: int = setting(25, "rounds between checkpoints; 0 saves only at the end", low=0)
    eval_iters: int = setting(1, "prompts in a validation, in multiples of num_rollouts; 0 is all", low=0)

    def __post_init__(self) -> None:
        if self.epochs is None and self.train_iters is None:
            self.force_fields(train_iters=_DEFAULT_ROUNDS)
        super().__post_init__()
        if self.top_k or self.top_p not in (None, 1) or self.min_new_tokens:
            raise ConfigError(
                "The policy samples from the whole vocabulary. With top_k, top_p or min_new_tokens its KL estimate can "
                "turn negative, which the policy then collects as reward. Lower the temperature instead."
            )
        if not self.temperature:
            raise ConfigError(
                "temperature is 0, so the policy would try nothing and its log-probabilities would mean nothing. "
                "Use about 0.7 to 1."
            )
        if self.top_layers and super().chooses_what_trains:
            raise ConfigError("top_layers says what trains, and so do train_only and freeze. Keep one.")

    @property
    def chooses_what_trains(self) -> bool:
        return bool(self.top_layers) or super().chooses_what_trains

    @property
    def shares_backbone(self) -> bool:
        """Whether the policy and the other models hold one copy of each frozen weight between them."""
        return self.roles == "shared"


@dataclass(frozen=True, kw_only=True)
class RewardedConfig(OnPolicyConfig):
    """The settings of every on-policy task that learns from a reward."""

    reward: str | tuple[str, ...] | None = setting(None, "registered functions, reward models or classifiers")
    reward_weights: tuple[float, ...] | None = setting(None, "the weight of each reward in their sum (default: 1)")
    reward_columns: dict[str, Any] | None = setting(None, "columns for reward functions that every row shares")
    reward_label: str | int | None = setting(
        None, "the classifier's class to reward (default: the one called positive)"
    )
    reward_output: Literal["probability", "logit"] = setting("probability", "what to take from a classifier")
    reward_text: Literal["whole", "response"] = setting("whole", "whether a reward model reads the prompt too")
    reference_model: str | None = setting(None, "the model that KL is measured from (default: the starting policy)")
    missing_eos_penalty: float = setting(0.0, "subtracted from the score of a response that does not end", low=0)
    missing_eos_score: float | None = setting(None, "replaces the score of a response that does not end")
    recompute_log_probs: bool | None = setting(None, "recompute the sampled log-probabilities (default: if not fp32)")
    samples: int = setting(8, "prompts in samples.md, the table of responses before and after", low=0)

    def __post_init__(self) -> None:
        if any(map(callable, self.reward if isinstance(self.reward, list | tuple) else [self.reward])):
            raise ConfigError("A config names its reward. Pass a function or a model as sat.train(config, reward=...).")
        super().__post_init__()
        if self.missing_eos_penalty and self.missing_eos_score is not None:
            raise ConfigError("Both missing_eos_penalty and missing_eos_score are set. Choose one.")


@dataclass(frozen=True, kw_only=True)
class PPOConfig(RewardedConfig):
    """The settings of `task: ppo`. A round samples `num_rollouts` episodes, and makes `ppo_epochs` passes over them."""

    task: str = setting("ppo", "the name of the task")

    # The critic
    critic: Literal["own", "policy"] = setting("own", "a model of its own, or a value head on the policy")
    critic_model: str | None = setting(None, "the critic's start, such as the reward model (default: the policy)")
    critic_lr_scale: float = setting(1.0, "the critic's learning rate, as a multiple of lr", low=0)

    # The KL penalty
    kl_coef: float = setting(0.05, "the penalty for each nat of KL from the reference", low=0)
    kl_target: float | None = setting(None, "adapt kl_coef to reach this KL, in nats per response", low=1e-9)
    kl_horizon: float = setting(10000.0, "episodes over which kl_coef can change by a fifth", low=1)
    kl_warning: float | None = setting(None, "warn above this KL (default: 3 x kl_target, or a nat a token)", low=0)

    # The loss
    gamma: float = setting(1.0, "the discount factor", low=0, high=1)
    gae_lambda: float = setting(0.95, "the lambda of generalised advantage estimation", low=0, high=1)
    whiten_rewards: bool = setting(False, "scale each minibatch's rewards to a variance of 1, keeping their mean")
    whiten_advantages: bool = setting(True, "give each minibatch's advantages a mean of 0 and a variance of 1")
    ppo_epochs: int = setting(2, "passes over a round's episodes", low=1)
    clip_range: float = setting(0.2, "how far the probability ratio may move from 1", low=0)
    value_clip_range: float = setting(0.2, "how far a value may move from the one at sampling", low=0)
    value_coef: float = setting(0.1, "the weight of the value loss", low=0)

    # Plain text beside the prompts
    ptx_data: tuple[str, ...] = setting((), "pretraining data, whose loss is added to each update", one_or_more=True)
    ptx_coef: float = setting(1.0, "the weight of the pretraining loss", low=0)
    ptx_batch_size: int = setting(2, "samples of ptx_data in each micro-batch", low=1)
    perplexity_data: tuple[str, ...] = setting((), "held-out text, scored at each validation", one_or_more=True)
    perplexity_samples: int = setting(16, "samples of perplexity_data to score, at most", low=1)
    text_length: int | None = setting(None, "tokens in a sample of ptx_data or perplexity_data (default: 128)", low=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.critic_model and self.critic == "policy":
            raise ConfigError("critic_model needs a critic of its own. Leave out critic: policy.")
        if self.kl_target and not self.kl_coef:
            raise ConfigError("kl_target adapts kl_coef by a factor, so that must start above 0.")
        if self.kl_target and self.kl_horizon < self.num_rollouts:
            raise ConfigError("kl_horizon is below num_rollouts, so the penalty would swing. Raise it.")


class NamedTool(str):
    """The name of a function that a caller gave under `tools`, with that `function`. A run records only the name."""

    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "NamedTool":
        name = cls(getattr(function, "__name__", type(function).__name__))
        name.function = function
        return name


#: What each `variant` of GRPO sets, where the config does not.
_VARIANT_SETTINGS = ("advantages", "mean_over", "ratio_of", "clip_range", "clip_range_high", "drop_groups")
_VARIANTS = {
    "dapo": ("normalized", "token", "token", 0.2, 0.28, True),
    "grpo": ("normalized", "sequence", "token", 0.2, 0.2, False),
    "dr_grpo": ("centered", "constant", "token", 0.2, 0.2, False),
    "rloo": ("leave_one_out", "none", "token", 0.2, 0.2, False),
    "gspo": ("normalized", "sequence", "sequence", 3e-4, 4e-4, False),
}


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(RewardedConfig):
    """The settings of `task: grpo`. A round samples `num_rollouts` episodes, `num_generations` for each prompt."""

    task: str = setting("grpo", "the name of the task")
    num_generations: int = setting(8, "episodes in a group, which share a prompt", low=2)
    max_new_tokens: int | None = setting(None, "the most tokens in a turn (default: 256, or half the context)", low=1)  # type: ignore[assignment]
    kl_coef: float = setting(0.0, "the weight of the KL from the reference; with 0 there is no reference", low=0)
    grpo_epochs: int = setting(1, "passes over a round's episodes", low=1)

    variant: Literal["dapo", "grpo", "dr_grpo", "rloo", "gspo"] = setting("dapo", "sets the defaults of the next six")
    advantages: Literal["normalized", "centered", "leave_one_out", "batch"] | None = setting(
        None, "how a reward is compared with its group's"
    )
    mean_over: Literal["token", "sequence", "constant", "none"] | None = setting(
        None, "what an episode's summed loss is divided by"
    )
    ratio_of: Literal["token", "sequence"] | None = setting(None, "whose probability ratio is clipped")
    clip_range: float | None = setting(None, "how far the ratio may fall below 1", low=0)
    clip_range_high: float | None = setting(None, "how far it may rise above 1 (default: any clip_range)", low=0)
    drop_groups: bool | None = setting(None, "leave out the groups whose rewards are all the same")

    # Episodes of several turns
    tools: tuple[str, ...] = setting((), "registered functions that the policy may call", one_or_more=True)
    max_turns: int = setting(3, "with tools, the most turns of the policy in an episode", low=2)
    max_tool_calls: int = setting(4, "the most calls in a turn", low=1)
    max_tool_tokens: int | None = setting(None, "cut a longer result (default: 256, or less in a short context)", low=8)

    def __post_init__(self) -> None:
        tools = [self.tools] if callable(self.tools) else self.tools
        if isinstance(tools, list | tuple):
            self.force_fields(tools=[NamedTool.of(tool) if callable(tool) else tool for tool in tools])
        super().__post_init__()
        defaults = zip(_VARIANT_SETTINGS, _VARIANTS[self.variant], strict=True)
        if self.clip_range is not None and self.clip_range_high is None:
            self.force_fields(clip_range_high=self.clip_range)
        self.force_fields(**{name: value for name, value in defaults if getattr(self, name) is None})
        if self.num_rollouts % self.num_generations:
            raise ConfigError(
                f"num_rollouts is {self.num_rollouts}, no multiple of num_generations, {self.num_generations}. "
                "It counts the episodes of a round, so make it the prompts that you want times num_generations."
            )
        if self.reference_model and not self.kl_coef:
            raise ConfigError("reference_model is set, but with a kl_coef of 0 nothing is measured from it. Set that.")
