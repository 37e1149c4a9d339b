"""`task: ppo`, proximal policy optimisation: the critic, the KL penalty, the advantages and the clipped losses."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from sat.errors import ConfigError
from sat.model.base_model import BaseModel
from sat.rlhf import maths, roles
from sat.rlhf.config import PPOConfig
from sat.rlhf.episode_batches import Batch, response_log_probs, response_log_probs_and_values, response_values
from sat.rlhf.rewarded import RewardedTask
from sat.rlhf.rollouts import Rollouts
from sat.training import LanguageConfig, LanguageTask, MicroBatch

#: One term of the loss, summed over a micro-batch, and its metrics.
LossTerm = tuple[Tensor, dict[str, Any]]

#: The columns of the rollouts that the loss reads.
_LOSS_COLUMNS = ("log_probs", "values", "advantages", "returns")
_DEFAULT_TEXT_LENGTH = 128


class PPOTask(RewardedTask):
    """PPO as used for RLHF, with a per-token KL penalty from the reference, and optionally a pretraining loss."""

    name = "ppo"
    config_class = PPOConfig
    config: PPOConfig
    resume_settings = (*RewardedTask.resume_settings, "critic")
    extra_plots: ClassVar[Mapping[str, tuple[str, str]]] = {"reward_kl.png": ("kl", "reward")}
    reference: BaseModel
    extra_model_settings = ("critic_model", "reference_model")

    def __init__(self, config: PPOConfig) -> None:
        super().__init__(config)
        self._kl_coef = config.kl_coef
        self._has_warned_of_kl = False
        #: The position in `ptx_data`.
        self._ptx_position = 0
        self._reference_perplexity: float | None = None

    # The critic

    def prepare_model(self, model: BaseModel) -> list[str]:
        super().prepare_model(model)
        if self.config.critic != "policy":
            return []
        roles.add_value_head(model)
        return [roles.VALUE]

    def add_algorithm_models(self) -> None:
        if self.config.critic == "policy":
            self.critic = self.policy
            parameters = self.policy.mixins[roles.VALUE].parameters()
        else:
            self.critic = self._add_critic()
            parameters = self.critic.parameters()
        for parameter in parameters:
            if parameter.requires_grad:
                vars(parameter)["lr_scale"] = self.config.critic_lr_scale

    def _add_critic(self) -> BaseModel:
        """Add the extra model "critic": a copy of the policy, or the config's `critic_model`, with a value head."""
        config, policy = self.config, self.policy
        if config.critic_model is None:
            self.record_input("critic", "the policy")
            copied_reference = None if config.reference_model else self.reference
            critic = roles.copy_as_critic(policy, copied_reference, config.shares_backbone)
            roles.add_value_head(critic)
            self.add_model("critic", critic)
            return critic

        critic = roles.load_language_model(config.critic_model, policy, "critic").requires_grad_(True)
        self.record_input("critic", critic)
        if config.top_layers:
            roles.train_top_layers(critic, config.top_layers)
        elif config.shares_backbone:
            roles.train_lora(critic, config.lora_rank)
        roles.add_value_head(critic)
        roles.copy_recompute_setting(policy, critic)
        self.add_model("critic", critic)
        if config.shares_backbone:
            roles.share_frozen_weights(critic, policy)
        return critic

    def token_columns(self, policy: BaseModel, batch: Batch, for_training: bool) -> dict[str, Tensor]:
        if not for_training:
            return super().token_columns(policy, batch, for_training)
        if self.critic is policy and self.recomputes_log_probs(policy):  # one pass gives both
            temperature, columns = self.config.temperature, self.reference_columns(batch)
            log_probs, values = self.run.infer(
                lambda _, data: response_log_probs_and_values(policy, data, temperature), batch
            )
            return columns | {"log_probs": log_probs, "values": values}
        columns = super().token_columns(policy, batch, for_training)
        return columns | {"values": self.run.infer(lambda _, data: response_values(self.critic, data), batch)}

    # A round

    def learn_from(self, rollouts: Rollouts, start: int) -> Iterator[list[MicroBatch]]:
        config, kl = self.config, rollouts.metrics()["kl"]
        rollouts.columns["rewards"] = maths.token_rewards(
            rollouts["score"], rollouts["log_probs"], rollouts["reference_log_probs"], rollouts["mask"], self._kl_coef
        )
        self._add_advantages(rollouts)
        if self.run.layout.is_first:
            self.run.record({"kl_coef": self._kl_coef}, len(rollouts))
        self._warn_of_high_kl(kl)
        if config.kl_target is not None:
            self._kl_coef = maths.adapted_kl_coef(self._kl_coef, kl, config.kl_target, len(rollouts), config.kl_horizon)
        return (
            self._update_from(minibatch, key) for key, minibatch in self.minibatches(rollouts, start, config.ppo_epochs)
        )

    def _add_advantages(self, rollouts: Rollouts) -> None:
        rollouts.columns["advantages"], rollouts.columns["returns"] = maths.advantages_and_returns(
            rollouts["rewards"], rollouts["values"], rollouts["mask"], self.config.gamma, self.config.gae_lambda
        )

    def _warn_of_high_kl(self, kl: float) -> None:
        """Warn when the KL passes its limit, and again only after it has fallen to half of that."""
        config = self.config
        limit = config.kl_warning or (3 * config.kl_target if config.kl_target else config.max_new_tokens)
        if kl > limit and not self._has_warned_of_kl:
            self._has_warned_of_kl = True
            self.run.say(
                f"Warning: the KL from the reference is {kl:.1f} nats, above {limit:g}. The policy may be gaming the "
                "reward: read samples.md. Raise kl_coef, set kl_target, or lower lr."
            )
        elif kl <= limit / 2:
            self._has_warned_of_kl = False

    def _update_from(self, minibatch: Rollouts, key: Any) -> list[MicroBatch]:
        """Return this rank's micro-batches for one update. Whitening covers the minibatch of all ranks."""
        columns = minibatch.columns
        if self.config.whiten_rewards:
            columns["rewards"] = maths.whiten(columns["rewards"], columns["mask"], keep_mean=True)
            self._add_advantages(minibatch)
        if self.config.whiten_advantages:
            columns["advantages"] = maths.whiten(columns["advantages"], columns["mask"])
        batches = self.micro_batches(minibatch, key, _LOSS_COLUMNS)
        if self._ptx is not None:
            self._add_pretraining_text(self._ptx, batches, int(columns["mask"].sum()))
        return batches

    # The loss

    def pipeline_passes(self) -> list[Callable[[Any, Any], LossTerm]]:
        terms: list[Callable[[Any, Any], LossTerm]] = [self._policy_term]
        if self.critic is not self.policy:
            terms.append(self._critic_term)
        if self._ptx is not None:
            terms.append(self._ptx_term)
        return terms

    def loss(self, model: BaseModel, batch: Batch) -> LossTerm:
        totals, metrics = [], {}
        for term in self.pipeline_passes():
            total, of_term = term(model, batch)
            totals.append(total)
            metrics.update(of_term)
        return torch.stack(totals).sum(), metrics

    def _policy_term(self, model: BaseModel, batch: Batch) -> LossTerm:
        """Return the clipped policy loss, plus the value loss if the value head is on the policy."""
        config, mask = self.config, batch["mask"]
        values = None
        if self.critic is model:
            log_probs, values = response_log_probs_and_values(model, batch, config.temperature)
        else:
            log_probs = response_log_probs(model, batch, config.temperature)
        losses, clipped = maths.policy_loss(log_probs, batch["log_probs"], batch["advantages"], mask, config.clip_range)
        metrics = {
            "policy_loss": maths.masked_mean(losses, mask),
            "clip_fraction": maths.masked_mean(clipped, mask),
            "ratio": maths.masked_mean((log_probs.detach() - batch["log_probs"]).exp(), mask),
        }
        if values is None:
            return losses.sum(), metrics
        value_loss, value_metrics = self._value_loss(values, batch)
        return losses.sum() + value_loss, metrics | value_metrics

    def _critic_term(self, model: BaseModel, batch: Batch) -> LossTerm:
        return self._value_loss(response_values(self.critic, batch), batch)

    def _value_loss(self, values: Tensor, batch: Batch) -> LossTerm:
        config, mask = self.config, batch["mask"]
        losses = maths.value_loss(values, batch["values"], batch["returns"], mask, config.value_clip_range)
        # With its count: a bare mean would be taken for this term's sum wherever value_coef is 1 / count.
        total = torch.where(mask, losses.detach(), 0).sum()
        return config.value_coef * losses.sum(), {"value_loss": (total, mask.sum())}

    def _ptx_term(self, model: BaseModel, batch: Batch) -> LossTerm:
        assert self._ptx is not None
        total, _ = self._ptx.loss(model, batch["ptx"])
        metrics = {"ptx_loss": (total.detach(), self._ptx.weight(batch["ptx"]))}
        return self.config.ptx_coef * batch["ptx_scale"] * total, metrics

    # Plain text: the pretraining loss, and the perplexity

    def open_data(self, model: BaseModel) -> None:
        super().open_data(model)
        self._ptx = self._open_text(self.config.ptx_data, model)
        self._held_out = self._open_text(self.config.perplexity_data, model)

    def _open_text(self, sources: tuple[str, ...], model: BaseModel) -> LanguageTask | None:
        """Return a `task: lm` that has these sources as its training data, or None if there are none."""
        if not sources:
            return None
        config, context = self.config, model.longest_input()
        length = config.text_length or min(_DEFAULT_TEXT_LENGTH, context or _DEFAULT_TEXT_LENGTH)
        if context and length > context:
            raise ConfigError(f"text_length is {length}, but the model's context is {context}. Lower it.")
        text_config = LanguageConfig(
            train_data=sources,
            seq_length=length,
            batch_size=config.ptx_batch_size,
            seed=config.seed,
            gradient_accumulation_steps=config.gradient_accumulation_steps,
            pipeline_parallel_size=config.stages,
        )
        task = LanguageTask(text_config)
        task.open_data(model)
        return task

    def _add_pretraining_text(self, ptx: LanguageTask, batches: list[MicroBatch], num_response_tokens: int) -> None:
        """Add the next batch of pretraining text to each micro-batch, as "ptx".

        The trainer divides the loss by the update's response tokens. "ptx_scale" makes up for that, so that the
        pretraining term is a mean over its own tokens.
        """
        layout = self.run.layout
        positions = range(self._ptx_position, self._ptx_position + ptx.samples_per_step(layout))
        self._ptx_position = positions.stop
        texts = [batch.data for batch in next(ptx.steps(positions, layout))]
        num_text_tokens = sum(layout.data.gather_objects(sum(map(ptx.weight, texts))))
        for batch, text in zip(batches, texts, strict=True):
            batch.data.update(ptx=text, ptx_scale=num_response_tokens / max(num_text_tokens, 1))

    def validate(self, part: str) -> dict[str, float]:
        scores = super().validate(part)
        if part == "valid" and self._held_out is not None:
            if self._reference_perplexity is None:
                self._reference_perplexity = self._perplexity(self._held_out, self.reference)
            scores["perplexity"] = self._perplexity(self._held_out, self.policy)
            scores["reference_perplexity"] = self._reference_perplexity
        return scores

    def _perplexity(self, text: LanguageTask, model: BaseModel) -> float:
        """Return a model's perplexity on `perplexity_samples` samples of the text, the same ones each time."""
        layout, count = self.run.layout, self.config.perplexity_samples
        totals = torch.zeros(2, dtype=torch.float64, device="cpu")  # Apple's GPUs have no float64
        for batch in layout.world.together(lambda: list(text.evaluation_batches("train", count, layout))):
            totals[0] += float(self.run.infer(lambda _, data: -model.log_probs(**data).sum(), batch.data))
            totals[1] += float(text.weight(batch.data))
        loss, num_tokens = layout.data.all_reduce(totals).tolist()
        return math.exp(min(loss / max(num_tokens, 1), 700))  # `exp` overflows a little above 700

    # Resuming

    def fingerprints(self) -> list[str]:
        return super().fingerprints() + (self._ptx.fingerprints() if self._ptx else [])

    def state_dict(self) -> dict[str, Any]:
        return {"kl_coef": self._kl_coef, "first_kl_coef": self.config.kl_coef, "ptx_position": self._ptx_position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the adapted `kl_coef`, unless the user has changed that setting or dropped `kl_target`."""
        self._ptx_position = state["ptx_position"]
        if self.config.kl_target is not None and state["first_kl_coef"] == self.config.kl_coef:
            self._kl_coef = state["kl_coef"]
