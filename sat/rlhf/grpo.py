"""`task: grpo`, which samples a group of responses to each prompt, and makes the better ones of a group more likely."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from sat.model import fast_paths
from sat.model.base_model import BaseModel
from sat.rlhf import maths
from sat.rlhf.config import GRPOConfig
from sat.rlhf.episode_batches import Batch, response_log_probs
from sat.rlhf.rewarded import RewardedTask
from sat.rlhf.rollouts import Rollouts
from sat.training import MicroBatch

_DEFAULT_NEW_TOKENS = 256
#: After this many rounds in a row with nothing to learn from, the run says so.
_IDLE_ROUNDS = 5


class GRPOTask(RewardedTask):
    """Group relative policy optimisation, with RLOO, Dr. GRPO, DAPO and GSPO as settings. It needs no critic."""

    name = "grpo"
    config_class = GRPOConfig
    config: Any
    progress_metrics = ("reward", "length")
    extra_plots: ClassVar[Mapping[str, tuple[str, str]]] = {"reward.png": ("step", "reward")}

    def __init__(self, config: GRPOConfig) -> None:
        super().__init__(config)
        self.group_size, self.needs_reference = config.num_generations, config.kl_coef > 0
        self._idle_rounds = 0

    def open_data(self, model: BaseModel) -> None:
        if self.config.max_new_tokens is None:
            length = self.config.seq_length or model.longest_input() or 2 * _DEFAULT_NEW_TOKENS
            self.config.force_fields(max_new_tokens=min(_DEFAULT_NEW_TOKENS, length // 2))
        super().open_data(model)

    def add_algorithm_models(self) -> None:
        models = [self.policy] if self.reference is None else [self.policy, self.reference]
        self.shares_prompts = self.config.stages == 1 and all(map(fast_paths.follows_any_mask, models))

    # A round

    def learn_from(self, rollouts: Rollouts, start: int) -> Iterator[list[MicroBatch]]:
        config, rewards = self.config, rollouts["score"].view(-1, self.group_size)
        has_signal = maths.has_signal(rewards)
        if self.run.layout.is_first:
            spread, no_signal = rewards.double().std(1).mean(), (~has_signal).double().mean()
            self.run.record({"reward_std": float(spread), "no_signal": float(no_signal)}, len(rollouts))
        self._warn_if_idle(rewards, has_signal)
        advantages = maths.group_advantages(rewards, config.advantages)
        rollouts.columns["advantages"] = advantages.view(-1, 1).expand_as(rollouts["mask"])
        if config.drop_groups:
            rollouts = rollouts.select(has_signal.repeat_interleave(self.group_size).nonzero()[:, 0].tolist())
        columns = ["log_probs", "advantages", *(["reference_log_probs"] if self.needs_reference else [])]
        minibatches = self.minibatches(rollouts, start, config.grpo_epochs if len(rollouts) else 0)
        return (self.micro_batches(minibatch, key, columns) for key, minibatch in minibatches)

    def _warn_if_idle(self, rewards: Tensor, has_signal: Tensor) -> None:
        self._idle_rounds = 0 if has_signal.any() else self._idle_rounds + 1
        if self._idle_rounds == _IDLE_ROUNDS:
            self.run.say(
                f"Warning: for {_IDLE_ROUNDS} rounds, all the responses to a prompt have had the same reward, now "
                f"{float(rewards.mean()):.2f} on average, so nothing is learnt. If the policy always fails, use easier "
                "prompts, a reward for partial success, or a higher max_new_tokens. If it always succeeds, stop."
            )

    # The loss

    def weight(self, batch: Batch) -> float:
        return int(batch["mask"].sum() if self.config.mean_over == "token" else batch["mask"].any(1).sum())

    def loss(self, model: BaseModel, batch: Batch) -> tuple[Tensor, dict[str, Any]]:
        config, mask, old = self.config, batch["mask"], batch["log_probs"]
        log_probs = response_log_probs(model, batch, config.temperature)
        compared = maths.sequence_log_probs(log_probs, old, mask) if config.ratio_of == "sequence" else log_probs
        clips = (config.clip_range, config.clip_range_high)
        losses, clipped = maths.policy_loss(compared, old, batch["advantages"], mask, *clips)
        ratio = torch.where(mask, log_probs - old, 0).exp()
        if self.needs_reference:  # times the ratio, or the gradient would miss that the samples depend on the policy
            losses = losses + config.kl_coef * ratio * maths.kl_estimate(log_probs, batch["reference_log_probs"], mask)
        metrics = {"clip_fraction": clipped, "ratio": ratio.detach()}
        total = maths.episode_losses(losses, mask, config.mean_over, config.max_new_tokens).sum()
        return total, {name: (torch.where(mask, values, 0).sum(), mask.sum()) for name, values in metrics.items()}
