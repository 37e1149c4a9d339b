"""The formulas of PPO, GRPO, reward models and DPO, as pure functions.

Tensors are [episodes, tokens] unless said otherwise. `mask` is true for the tokens that the policy sampled.
Values at the other positions affect nothing, even if they are not finite.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "adapted_kl_coef",
    "advantages_and_returns",
    "dpo_loss",
    "episode_losses",
    "group_advantages",
    "has_signal",
    "kl_estimate",
    "pairwise_loss",
    "policy_loss",
    "response_mask",
    "sequence_log_probs",
    "token_rewards",
    "value_loss",
    "whiten",
]


def response_mask(tokens: Tensor, stops: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the mask of each row up to and including its first stop token, and whether it has one [episodes]."""
    is_stop = torch.isin(tokens, tokens.new_tensor(stops))
    return is_stop.cumsum(1) == is_stop.long(), is_stop.any(1)


def token_rewards(scores: Tensor, log_probs: Tensor, reference: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """Return each token's reward: its KL penalty, plus at the last real token the episode's score [episodes]."""
    rewards = torch.where(mask, -kl_coef * (log_probs - reference), 0)
    return rewards.scatter_add(1, mask.sum(1, keepdim=True) - 1, scores[:, None].to(rewards.dtype))


def advantages_and_returns(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, gae_lambda: float
) -> tuple[Tensor, Tensor]:
    """Return each token's advantage and return, by generalised advantage estimation.

    `values` are the critic's estimates just before each token. The value after an episode's last token is 0.
    """
    rewards, values = torch.where(mask, rewards, 0), torch.where(mask, values, 0)
    advantages = rewards + gamma * F.pad(values[:, 1:], (0, 1)) - values
    for step in reversed(range(rewards.size(1) - 1)):
        advantages[:, step] += gamma * gae_lambda * advantages[:, step + 1]
    return advantages, advantages + values


def whiten(values: Tensor, mask: Tensor, keep_mean: bool = False) -> Tensor:
    """Scale the real tokens' values to a (biased) variance of 1, and centre them unless `keep_mean`."""
    variance, mean = torch.var_mean(values[mask], correction=0)
    whitened = (values - mean) * (variance + 1e-8).rsqrt()
    if keep_mean:
        whitened = whitened + mean
    return torch.where(mask, whitened, 0)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of the real tokens' values, without a gradient, for the log."""
    return torch.where(mask, values.detach(), 0).sum() / mask.sum().clamp(min=1)


def policy_loss(
    log_probs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor, clip: float, clip_high: float | None = None
) -> tuple[Tensor, Tensor]:
    """Return PPO's clipped surrogate loss for each token, and whether the clipping was active there.

    `old` are the log-probabilities at sampling. Their ratio to the present ones is clipped to 1 - clip .. 1 + clip,
    or with DAPO's `clip_high` to 1 - clip .. 1 + clip_high.
    """
    ratio = torch.where(mask, log_probs - old, 0).exp()
    advantages = torch.where(mask, advantages, 0)
    bounded = ratio.clamp(1 - clip, 1 + (clip if clip_high is None else clip_high))
    plain, clipped = -advantages * ratio, -advantages * bounded
    return torch.maximum(plain, clipped), clipped > plain


def value_loss(values: Tensor, old: Tensor, returns: Tensor, mask: Tensor, clip: float) -> Tensor:
    """Return PPO's clipped value loss for each token.

    That is half the squared error from `returns`: of `values`, or of `values` clipped to within `clip` of the `old`
    ones, whichever is larger.
    """
    values, old, returns = (torch.where(mask, x, 0) for x in (values, old, returns))
    clipped = values.clamp(old - clip, old + clip)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())


def adapted_kl_coef(kl_coef: float, kl: float, target: float, episodes: int, horizon: float) -> float:
    """Return the KL coefficient after `episodes` episodes at a mean KL of `kl`, by Ziegler's adaptive controller.

    It rises if `kl` is above `target` and falls if it is below, by at most a fifth over `horizon` episodes.
    """
    return kl_coef * (1 + min(max(kl / target - 1, -0.2), 0.2) * episodes / horizon)


def group_advantages(rewards: Tensor, kind: str = "normalized") -> Tensor:
    """Return how much better each episode is than the others of its group. Both tensors are [groups, episodes].

    "centered" subtracts the group's mean, as Dr. GRPO does, and "leave_one_out" the mean of the others, as RLOO does.
    "normalized" divides the first by the group's standard deviation, as GRPO does, and "batch" by that of all groups.
    """
    centered = torch.where(has_signal(rewards)[:, None], rewards - rewards.mean(1, keepdim=True), 0)
    if kind == "centered":
        return centered
    if kind == "leave_one_out":
        return centered * rewards.size(1) / (rewards.size(1) - 1)
    deviations = {"normalized": rewards.std(1, keepdim=True), "batch": rewards.std()}
    return centered / (deviations[kind] + 1e-4)


def has_signal(rewards: Tensor) -> Tensor:
    """Return for each group of `rewards` [groups, episodes] whether they differ, so that it teaches something."""
    return rewards.amax(1) > rewards.amin(1)


def sequence_log_probs(log_probs: Tensor, old: Tensor, mask: Tensor) -> Tensor:
    """Return log-probabilities whose ratio to `old` is, at every token, its episode's geometric mean, as in GSPO."""
    log_ratio = torch.where(mask, log_probs - old, 0).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
    return old + log_ratio


def kl_estimate(log_probs: Tensor, reference: Tensor, mask: Tensor) -> Tensor:
    """Return an estimate of the KL from the reference at each token that is never negative: Schulman's "k3"."""
    difference = torch.where(mask, reference - log_probs, 0)
    return difference.exp() - difference - 1


def episode_losses(losses: Tensor, mask: Tensor, mean_over: str, max_tokens: int) -> Tensor:
    """Reduce each token's loss to one for each episode [episodes].

    "sequence" takes the episode's mean, as GRPO does, which favours long wrong answers and short right ones. "constant"
    divides its sum by `max_tokens`, as Dr. GRPO does. "token" and "none" leave the sum.
    """
    sums = torch.where(mask, losses, 0).sum(1)
    if mean_over == "sequence":
        return sums / mask.sum(1).clamp(min=1)
    return sums / max_tokens if mean_over == "constant" else sums


def pairwise_loss(chosen: Tensor, rejected: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Return the Bradley-Terry loss [pairs] of scores [pairs]. `label_smoothing` is the chance of a wrong label."""
    margin = chosen - rejected
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def dpo_loss(log_probs: Tensor, reference: Tensor, beta: float, label_smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
    """Return DPO's loss [pairs], and the rewards that the policy implies [2, pairs].

    `log_probs` and `reference` are the log-probabilities of whole answers [2, pairs], with the chosen ones first.
    """
    rewards = beta * (log_probs - reference)
    return pairwise_loss(rewards[0], rewards[1], label_smoothing), rewards
