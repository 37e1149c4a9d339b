"""Each formula against values worked out by hand, or against its definition written as loops."""

import math

import pytest
import torch

from sat.rlhf import maths
from sat.rlhf.rollouts import draw_tokens
from support import close

T = torch.tensor


def test_the_score_lands_on_the_end_token_and_pads_affect_nothing():
    mask, ended = maths.response_mask(T([[3, 4, 9, 9, 1], [9, 9, 2, 9, 9], [1, 2, 3, 4, 5]]), [9])
    assert mask.sum(1).tolist() == [3, 1, 5] and ended.tolist() == [True, True, False]
    junk = torch.where(mask, 0, torch.nan)
    rewards = maths.token_rewards(T([1.0, 1, -1]), junk - 2, junk - 1, mask, 0.0)
    assert rewards.tolist() == [[0, 0, 1, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, -1]]
    returns = maths.advantages_and_returns(rewards + junk, junk, mask, 1, 1)[1]
    assert returns.tolist() == [[1, 1, 1, 0, 0], [1, 0, 0, 0, 0], [-1] * 5]
    assert maths.response_mask(T([[1, 2]]), [])[0].all()


def test_each_token_pays_for_its_kl():
    rewards = maths.token_rewards(T([2.0]), T([[-1.0, -2, -9]]), T([[-1.5, -1, 0]]), T([[True, True, False]]), 0.1)
    close(rewards, T([[-0.05, 2.1, 0]]))


@pytest.mark.parametrize("seed", range(5))
def test_advantages_are_discounted_sums_of_errors(seed):
    torch.manual_seed(seed)
    (rewards, values), lengths, (gamma, lam) = torch.randn(2, 4, 6), torch.randint(1, 7, (4,)), torch.rand(2).tolist()
    advantages, returns = maths.advantages_and_returns(rewards, values, torch.arange(6) < lengths[:, None], gamma, lam)
    for row, length in enumerate(lengths.tolist()):
        ahead = [*values[row, 1:length], 0]
        errors = [rewards[row, t] + gamma * ahead[t] - values[row, t] for t in range(length)]
        expected = T([sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(length)])
        close((advantages[row, :length], returns[row, :length]), (expected, expected + values[row, :length]))


def test_whitening_uses_the_biased_variance_of_the_real_tokens():
    values, mask, spread = T([[1.0, 2], [6, torch.nan]]), T([[True, True], [True, False]]), math.sqrt(14 / 3)
    close(maths.whiten(values, mask), T([[-2, -1], [3, 0]]) / spread)
    close(maths.whiten(values, mask, keep_mean=True), T([[-2, -1], [3, 0]]) / spread + 3 * mask)
    assert not maths.whiten(torch.ones(1, 2), mask[1:]).any()


def test_the_policy_loss_stops_pushing_past_the_clip_range():
    log_probs = T([[1.5, 1.5, 0.5, 0.5, 1.1, torch.inf]]).log().requires_grad_()
    advantages, mask = T([[2.0, -2, 2, -2, 2, 2]]), T([[True] * 5 + [False]])
    losses, clipped = maths.policy_loss(log_probs, torch.zeros(1, 6), advantages, mask, 0.2)
    close(losses, T([[-2.4, 3, -1, 1.6, -2.2, 0]]))
    close(torch.autograd.grad(losses.sum(), log_probs)[0], T([[0, 3, -1, 0, -2.2, 0]]))
    assert clipped.tolist() == [[True, False, False, True, False, False]]


def test_the_value_loss_is_the_worse_of_plain_and_clipped():
    losses = maths.value_loss(
        T([[0.9, -0.5, 0.1, 7]]), torch.zeros(1, 4), torch.ones(1, 4), T([[True] * 3 + [False]]), 0.2
    )
    close(losses, T([[0.32, 1.125, 0.405, 0]]))


def test_the_kl_controller_follows_zieglers_rule():
    adapted = [maths.adapted_kl_coef(0.15, kl, 6, 512, 10_000) for kl in (12, 6.6, 6, 0)]
    assert adapted == pytest.approx([0.151536, 0.150768, 0.15, 0.148464])


def test_the_pairwise_and_dpo_losses():
    close(maths.pairwise_loss(T([1.0, math.log(3)]), T([1.0, 0])), T([math.log(2), math.log(4 / 3)]))
    close(maths.pairwise_loss(T(math.log(3)), T(0.0), 0.1), T(0.9 * math.log(4 / 3) + 0.1 * math.log(4)))
    loss, rewards = maths.dpo_loss(T([[-3.0], [-9]]), T([[-5.0], [-8]]), 0.5)
    close((loss, rewards), (T([math.log(1 + math.exp(-1.5))]), T([[1.0], [-0.5]])))


def test_tokens_are_drawn_as_the_tempered_distribution_says():
    logits, draws = T([-torch.inf, 0.3, 1.0, -torch.inf, -1, -torch.inf]), torch.linspace(0, 1 - 2**-24, 5000)
    tokens, log_probs, entropy = draw_tokens(logits.expand(5000, -1), 0.7, draws)
    expected = torch.distributions.Categorical(logits=logits / 0.7)
    close(tokens.bincount(minlength=6) / 5000, expected.probs, 5e-4)
    close((log_probs, entropy[0]), (expected.log_prob(tokens), expected.entropy()))
