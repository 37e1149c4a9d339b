"""Learning from preferences: the tasks `reward`, `dpo` and `ppo`. `sat.rlhf.maths` has their formulas."""

from typing import TYPE_CHECKING

from sat._lazy import lazy_exports

if TYPE_CHECKING:
    from sat.rlhf.ppo_config import PPOConfig
    from sat.rlhf.rewards import register_reward, score

__all__ = ["PPOConfig", "register_reward", "score"]

__getattr__ = lazy_exports(
    __name__, {"sat.rlhf.ppo_config": ["PPOConfig"], "sat.rlhf.rewards": ["register_reward", "score"]}
)
