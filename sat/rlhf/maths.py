"""The formulas of PPO, reward models and DPO, as pure functions.

Tensors are [episodes, tokens] unless said otherwise. `mask` is true for a response's real tokens, which come first.
What lies under the rest of it affects nothing, even if it is not finite.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "adapted_kl_coef",
    "advantages_and_returns",
    "dpo_loss",
    "pairwise_loss",
    "policy_loss",
    "response_mask",
    "token_rewards",
    "value_loss",
    "whiten",
]


def response_mask(tokens: Tensor, stops: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mask, up to and with each row's first stop token, and whether the row has one [episodes]."""
    is_stop = torch.isin(tokens, tokens.new_tensor(stops))
    return is_stop.cumsum(1) == is_stop.long(), is_stop.any(1)


def token_rewards(scores: Tensor, log_probs: Tensor, reference: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """The KL penalty at each token, plus the episode's score [episodes] at its last real one."""
    rewards = torch.where(mask, -kl_coef * (log_probs - reference), 0)
    return rewards.scatter_add(1, mask.sum(1, keepdim=True) - 1, scores[:, None].to(rewards.dtype))


def advantages_and_returns(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, gae_lambda: float
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation. `values` are those before each token, and nothing follows the last."""
    rewards, values = torch.where(mask, rewards, 0), torch.where(mask, values, 0)
    advantages = rewards + gamma * F.pad(values[:, 1:], (0, 1)) - values
    for step in reversed(range(rewards.size(1) - 1)):
        advantages[:, step] += gamma * gae_lambda * advantages[:, step + 1]
    return advantages, advantages + values


def whiten(values: Tensor, mask: Tensor, keep_mean: bool = False) -> Tensor:
    """To a biased variance of 1 over the real tokens, and a mean of 0 unless that is kept."""
    variance, mean = torch.var_mean(values[mask], correction=0)
    return torch.where(mask, (values - mean) * (variance + 1e-8).rsqrt() + mean * keep_mean, 0)


def policy_loss(log_probs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Each token's clipped loss, and whether the clipping decided it."""
    ratio, advantages = torch.where(mask, log_probs - old, 0).exp(), torch.where(mask, advantages, 0)
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip)
    return torch.maximum(plain, clipped), clipped > plain


def value_loss(values: Tensor, old: Tensor, returns: Tensor, mask: Tensor, clip: float) -> Tensor:
    """Half of each token's squared error, or of that of a value within `clip` of the old one if that is larger."""
    values, old, returns = (torch.where(mask, x, 0) for x in (values, old, returns))
    near = values.clamp(old - clip, old + clip)
    return 0.5 * torch.maximum((values - returns).square(), (near - returns).square())


def adapted_kl_coef(kl_coef: float, kl: float, target: float, episodes: int, horizon: float) -> float:
    """The coefficient after `episodes` at a mean KL of `kl` nats each."""
    return kl_coef * (1 + min(max(kl / target - 1, -0.2), 0.2) * episodes / horizon)


def pairwise_loss(chosen: Tensor, rejected: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Bradley and Terry's loss [pairs] of the scores. `label_smoothing` is the chance that a label is wrong."""
    margin = chosen - rejected
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def dpo_loss(log_probs: Tensor, reference: Tensor, beta: float, label_smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
    """From whole answers' log-probabilities [2, pairs], the chosen first: the loss, and the rewards they imply."""
    rewards = beta * (log_probs - reference)
    return pairwise_loss(rewards[0], rewards[1], label_smoothing), rewards
