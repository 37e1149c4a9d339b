"""The settings of `task: ppo`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from sat.config import setting
from sat.training.config import Names, TrainConfig

_ROUNDS = 50


@dataclass(frozen=True, kw_only=True)
class PPOConfig(TrainConfig):
    """A step is a round: `num_rollouts` episodes, and then `ppo_epochs` passes over them in minibatches."""

    steps_past_end: ClassVar[int] = 1  # or the last round would teach nothing

    task: str = setting("ppo", "what to train")
    reward: str | None = setting(None, "a registered function, a reward model, or a classifier")
    reward_label: str | int | None = setting(None, "the classifier's class (default: the one called positive)")
    reward_output: Literal["probability", "logit"] = setting("probability", "what the classifier gives for it")
    reward_text: Literal["whole", "response"] = setting("whole", "what a model scores: with the prompt, or without")

    roles: Literal["shared", "separate"] = setting("shared", "over one frozen backbone, or whole models of their own")
    lora_rank: int = setting(8, "of the LoRA that shared roles get, unless the config says what trains", low=1)
    top_layers: int | None = setting(None, "train the last so many layers, in place of LoRA", low=1)
    critic: Literal["own", "policy"] = setting("own", "a model of its own, or a value head on the policy")
    critic_model: str | None = setting(
        None, "what the critic starts as, such as the reward model (default: the policy)"
    )
    reference_model: str | None = setting(None, "default: the policy as it is at the start")

    num_rollouts: int = setting(64, "episodes in a round, over all ranks", low=1)
    chunk_size: int = setting(64, "episodes that a rank samples at once", low=1)
    prompt_length: int | None = setting(None, "keep only the first so many tokens of each prompt", low=1)
    max_new_tokens: int = setting(32, "the most tokens in a response", low=1)
    temperature: float = setting(1.0, "divides the logits, in sampling and in every log-probability", low=0)
    stop_token: str | int | None = setting(None, "a token that ends a response, as the end token does")
    missing_eos_penalty: float = setting(0.0, "taken off the score of a response that does not end", low=0)
    missing_eos_score: float | None = setting(None, "the score of such a response, in place of its own")
    recompute_log_probs: bool | None = setting(None, "in a pass of their own, not from sampling (default: if half)")
    top_k: int | None = setting(None, "refused")
    top_p: float | None = setting(None, "refused")
    min_new_tokens: int | None = setting(None, "refused")

    kl_coef: float = setting(0.05, "the penalty for each nat of KL from the reference", low=0)
    kl_target: float | None = setting(None, "nats in a response; the penalty adapts to reach it", low=1e-9)
    kl_horizon: float = setting(10000.0, "episodes over which it can change by a fifth", low=1)
    kl_warning: float | None = setting(None, "warn above this KL (default: 3 x kl_target, or a nat a token)", low=0)
    gamma: float = setting(1.0, "the discount", low=0, high=1)
    gae_lambda: float = setting(0.95, "how far the advantages trust later rewards over the critic", low=0, high=1)
    whiten_rewards: bool = setting(False, "scale each minibatch's rewards to a variance of 1, keeping their mean")
    whiten_advantages: bool = setting(True, "give each minibatch's advantages a mean of 0 and a variance of 1")
    ppo_epochs: int = setting(2, "passes over a round's episodes", low=1)
    clip_range: float = setting(0.2, "of the probability ratio", low=0)
    value_clip_range: float = setting(0.2, "of the values", low=0)
    value_coef: float = setting(0.1, "the weight of the value loss", low=0)
    critic_lr_scale: float = setting(1.0, "the critic's rate, as a multiple of lr", low=0)
    dropout: bool = setting(False, "apply the policy's dropout in the updates, which makes the ratio noisy")

    ptx_data: Names = setting((), "data as for task: lm, whose loss is mixed into each update")
    ptx_coef: float = setting(1.0, "the weight of its mean loss for a token", low=0)
    ptx_batch_size: int = setting(2, "its samples in each micro-batch", low=1)
    perplexity_data: Names = setting((), "held-out text, scored at each validation")
    perplexity_samples: int = setting(16, "samples of it, at most", low=1)
    text_length: int | None = setting(None, "tokens in a sample of those two (default: 128, or the context)", low=2)
    samples: int = setting(8, "prompts in the table of responses before and after", low=0)

    batch_size: int = setting(16, "episodes for each data-parallel rank and micro-batch", low=1)
    lr: float | None = setting(None, "default: 3e-5 if any of the backbone trains, and 5e-4 otherwise", low=0)  # type: ignore[assignment]
    lr_decay_ratio: float = setting(0.0, "the end rate, as a share of lr", low=0, high=1)
    weight_decay: float = setting(0.0, "on all but biases and norms", low=0)
    adam_eps: float | None = setting(1e-5, "Adam's epsilon", low=1e-30)
    log_interval: int = setting(1, "rounds between lines of metrics.jsonl", low=1)
    save_interval: int = setting(25, "rounds between checkpoints; 0 saves only at the end", low=0)
    eval_iters: int = setting(1, "a validation has at most so many times num_rollouts prompts; 0 is all", low=0)

    def __post_init__(self) -> None:
        if self.epochs is None and self.train_iters is None:
            self.force_fields(train_iters=_ROUNDS)
        super().__post_init__()
        self.force_fields(
            **{key: (v,) for key in ("ptx_data", "perplexity_data") if isinstance(v := getattr(self, key), str)}
        )

    @property
    def says_what_trains(self) -> bool:
        return bool(self.train_only or self.freeze or self.freeze_layers)

    @property
    def chooses_what_trains(self) -> bool:
        return bool(self.top_layers) or self.says_what_trains

    def _wrong_combination(self) -> str | None:
        is_constrained = self.top_k or self.top_p not in (None, 1) or self.min_new_tokens
        reasons = {
            "PPO samples from the whole vocabulary. With top_k, top_p or min_new_tokens its KL estimate can turn "
            "negative, which the policy then collects as reward. Lower the temperature instead.": is_constrained,
            "temperature is 0, so the policy would try nothing and its log-probabilities would mean nothing. "
            "Use about 0.7 to 1.": not self.temperature,
            "Both missing_eos_penalty and missing_eos_score are set. Choose one.": self.missing_eos_penalty
            and self.missing_eos_score is not None,
            "critic_model needs a critic of its own. Leave out critic: policy.": self.critic_model
            and self.critic == "policy",
            "top_layers says what trains, and so do train_only and freeze. Keep one.": self.top_layers
            and self.says_what_trains,
            "kl_target adapts kl_coef by a factor, so that must start above 0.": self.kl_target and not self.kl_coef,
            "kl_horizon is below num_rollouts, so the penalty would swing. Raise it.": self.kl_target
            and self.kl_horizon < self.num_rollouts,
        }
        return next((reason for reason, applies in reasons.items() if applies), None) or super()._wrong_combination()
