"""`task: grpo`, which samples a group of responses to each prompt, and makes the better ones of a group more likely."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from sat.errors import ConfigError
from sat.model import fast_paths, vocabulary
from sat.model.base_model import BaseModel
from sat.rlhf import maths
from sat.rlhf.config import GRPOConfig
from sat.rlhf.episode_batches import Batch, response_log_probs
from sat.rlhf.rewarded import RewardedTask
from sat.rlhf.rollouts import Rollouts
from sat.rlhf.tool_episodes import ToolEpisodes
from sat.rlhf.tools import Toolbox
from sat.tokenization import Tokenizer
from sat.tokenization.tool_format import with_tools
from sat.tokenization.turn_end import end_of_turn_ids
from sat.training import MicroBatch

_DEFAULT_NEW_TOKENS = _DEFAULT_TOOL_TOKENS = 256
#: After this many rounds in a row with nothing to learn from, the run says so.
_IDLE_ROUNDS = 5


class GRPOTask(RewardedTask):
    """Group relative policy optimisation, with RLOO, Dr. GRPO, DAPO and GSPO as settings. It needs no critic."""

    name = "grpo"
    config_class = GRPOConfig
    config: Any
    resume_settings = (*RewardedTask.resume_settings, "tools")
    progress_metrics = ("reward", "length")
    extra_plots: ClassVar[Mapping[str, tuple[str, str]]] = {"reward.png": ("step", "reward")}

    def __init__(self, config: GRPOConfig) -> None:
        super().__init__(config)
        self.group_size, self.needs_reference = config.num_generations, config.kl_coef > 0
        self._idle_rounds = 0
        self._toolbox = Toolbox(config.tools)
        self.tool_schemas = self._toolbox.schemas
        self._tool_episodes: ToolEpisodes | None = None

    def trains_on_chats(self, model: BaseModel) -> bool:
        return bool(self.config.tools) or super().trains_on_chats(model)

    def prepare_model(self, model: BaseModel) -> list[str]:
        must_train = super().prepare_model(model)
        if self.config.tools:
            if not isinstance(model.tokenizer, Tokenizer):
                raise ConfigError("tools needs the tokenizer as a sat.tokenization.Tokenizer. Set tokenizer.")
            vocabulary.set_tokenizer(model, with_tools(model.tokenizer))
            vocabulary.add_end_tokens(model, end_of_turn_ids(model.tokenizer))
        return must_train

    def open_data(self, model: BaseModel) -> None:
        if self.config.tools:
            self._plan_tool_episodes(model)
        if self.config.max_new_tokens is None:
            length = self.config.seq_length or model.longest_input() or 2 * _DEFAULT_NEW_TOKENS
            self.config.force_fields(max_new_tokens=min(_DEFAULT_NEW_TOKENS, length // 2))
        super().open_data(model)

    def _plan_tool_episodes(self, model: BaseModel) -> None:
        """Check that the longest episode fits. By default the tools' results get at most a quarter of its length.

        The prompt and the policy's turns share the rest equally.
        """
        config = self.config
        length, gaps = config.seq_length or model.longest_input() or 1 << 30, config.max_turns - 1
        if config.max_tool_tokens is None:
            share = length // 4 // (gaps * config.max_tool_calls)
            config.force_fields(max_tool_tokens=min(_DEFAULT_TOOL_TOKENS, max(8, share)))
        self._tool_episodes = episodes = ToolEpisodes(self._toolbox, model, config)
        if config.max_new_tokens is None:
            share = (length - gaps * episodes.gap) // 2 // config.max_turns
            config.force_fields(max_new_tokens=min(_DEFAULT_NEW_TOKENS, max(16, share)))
        if episodes.longest_response >= length:
            raise ConfigError(
                f"An episode may have {episodes.longest_response} tokens after its prompt: {config.max_turns} turns of "
                f"{config.max_new_tokens}, and {episodes.gap} for the tools' results between each two. But seq_length, "
                f"or the model's context, is {length}. Lower max_turns, max_new_tokens, max_tool_calls or "
                "max_tool_tokens."
            )

    def longest_response(self) -> int:
        return super().longest_response() if self._tool_episodes is None else self._tool_episodes.longest_response

    def add_algorithm_models(self) -> None:
        models = [self.policy] if self.reference is None else [self.policy, self.reference]
        self.shares_prompts = self.config.stages == 1 and all(map(fast_paths.follows_any_mask, models))

    # A round

    def sample(self, policy: BaseModel, samples: list[Any], seeds: list[int], num_real: int) -> Rollouts:
        if self._tool_episodes is None:
            return super().sample(policy, samples, seeds, num_real)
        return self._tool_episodes.sample(policy, samples, seeds, num_real, self.stop_tokens, self.run)

    def learn_from(self, rollouts: Rollouts, start: int) -> Iterator[list[MicroBatch]]:
        config, rewards = self.config, self.scores_by_group(rollouts)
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
        most_sampled = config.max_new_tokens * (config.max_turns if config.tools else 1)
        total = maths.episode_losses(losses, mask, config.mean_over, most_sampled).sum()
        return total, {name: (torch.where(mask, values, 0).sum(), mask.sum()) for name, values in metrics.items()}
