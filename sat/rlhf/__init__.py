"""Learning from preferences, rewards and teachers: the tasks `reward`, `dpo`, `ppo`, `grpo` and `distill`.

`sat.rlhf.maths` has their formulas. They are written on the public names of `sat.training` alone, so they also
serve as examples of a `Task`.
"""

from typing import TYPE_CHECKING

from sat._lazy import lazy_exports

if TYPE_CHECKING:
    from sat.rlhf.common_rewards import exact_match, length_penalty, matches_pattern, numeric_match
    from sat.rlhf.config import GRPOConfig, PPOConfig
    from sat.rlhf.reward_functions import register_reward
    from sat.rlhf.reward_model import score
    from sat.rlhf.tools import register_tool

__all__ = [
    "GRPOConfig",
    "PPOConfig",
    "exact_match",
    "length_penalty",
    "matches_pattern",
    "numeric_match",
    "register_reward",
    "register_tool",
    "score",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "sat.rlhf.common_rewards": ["exact_match", "length_penalty", "matches_pattern", "numeric_match"],
        "sat.rlhf.config": ["GRPOConfig", "PPOConfig"],
        "sat.rlhf.reward_functions": ["register_reward"],
        "sat.rlhf.reward_model": ["score"],
        "sat.rlhf.tools": ["register_tool"],
    },
)
