"""Proximal policy optimisation: the roles, each round's experience, and the updates from it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from sat import copy_on_write
from sat.data_utils import Stream, prompt_samples
from sat.errors import ConfigError, ModelNotFoundError, did_you_mean
from sat.files import write_text
from sat.model import ownership
from sat.model.base_model import BaseModel
from sat.rlhf import maths, rewards, roles, texts
from sat.rlhf.experience import Batch, Experience, log_probs_of, sequences, values_of
from sat.rlhf.ppo_config import PPOConfig
from sat.rlhf.rollouts import Rollouts
from sat.rlhf.table import samples_table
from sat.training.batches import MicroBatch
from sat.training.fingerprint import Fingerprint
from sat.training.layout import Layout
from sat.training.seeding import derive_seed
from sat.training.tasks.task import Task

Term = tuple[torch.Tensor, dict[str, Any]]
_LEARNT_FROM = ("log_probs", "values", "advantages", "returns")
_ADAPTER_RATE, _FULL_RATE = 5e-4, 3e-5


class PPOTask(Task):
    name, config_class = "ppo", PPOConfig
    resume_settings = ("roles", "lora_rank", "top_layers", "critic")
    role_settings = ("critic_model", "reference_model")
    extra_plots: ClassVar[Mapping[str, tuple[str, str]]] = {"reward_kl.png": ("kl", "reward")}

    def __init__(self, config: PPOConfig) -> None:
        super().__init__(config)
        self.uses_dropout, self.unsaved_roles = config.dropout, ("reward",)
        self._kl_coef, self._ptx_position = config.kl_coef, 0
        self._is_warned = False
        self._reward: Any = config.reward
        #: What the reference gives never changes, so it is worked out once.
        self._known: dict[str, Any] = {}

    # The roles

    def take_reward(self, reward: Any) -> None:
        if not (callable(reward) or isinstance(reward, str) or hasattr(reward, "__fspath__")):
            raise ConfigError(
                f"reward must be a function, a model or a name, not a {type(reward).__name__}. "
                "from_pretrained returns (model, args)."
            )
        if isinstance(reward, nn.Module) and hasattr(reward, "from_pretrained") and not isinstance(reward, BaseModel):
            raise ConfigError("reward is a transformers model. Pass its name or folder, or call it in a function.")
        self._reward = reward

    def prepare_model(self, model: BaseModel) -> list[str]:
        config = self.config
        if self._reward is None:
            raise ConfigError("task: ppo needs a reward: set it to a model or a registered function, or pass reward=.")
        roles.check_continues_text(model, "policy")
        if model.tokenizer is None:
            raise ConfigError("task: ppo reads prompts and scores text, but the model has no tokenizer. Set tokenizer.")
        is_chosen = config.says_what_trains or not all(p.requires_grad for p in model.parameters())
        own = [name for name in config.mixins or () if ownership.select(model, [name])]
        if config.top_layers and own:
            raise ConfigError(f"top_layers says what trains, and so does the mixin {own[0]!r}. Keep one.")
        if config.top_layers:
            roles.train_top_layers(model, config.top_layers)
        elif config.roles == "shared" and not is_chosen:
            step = self.version_1_step
            if own:
                model.train_only(*own)
            elif step is None or any(recipe["name"] == roles.LORA for recipe in step.mixins):
                roles.add_lora(model, config.lora_rank)
        if config.critic == "policy":
            roles.add_value_head(model)
        return [roles.VALUE] * (config.critic == "policy")

    def add_roles(self, model: BaseModel) -> list[str]:
        config, shares = self.config, self.config.roles == "shared"
        if config.lr is None:
            config.force_fields(
                lr=_FULL_RATE if any(p.requires_grad for p in ownership.backbone_parameters(model)) else _ADAPTER_RATE
            )
            config.check_rates()
        reference = self.role_models["reference"] = roles.reference_for(model, self, shares)
        self._policy = self._critic = model
        if config.critic == "own":
            self._critic = self.role_models["critic"] = self._own_critic(
                model, None if config.reference_model else reference
            )
        for parameter in (self._critic if config.critic == "own" else model.mixins[roles.VALUE]).parameters():
            if parameter.requires_grad:
                vars(parameter)["lr_scale"] = config.critic_lr_scale
        self._reward = self._opened_reward(model)
        return [roles.describe(model, self.role_models)]

    def _own_critic(self, policy: BaseModel, reference: BaseModel | None) -> BaseModel:
        config, shares = self.config, self.config.roles == "shared"
        if config.critic_model is None:
            roles.note_source(self, "critic", None)
            critic = roles.critic_from(policy, reference, shares)
            roles.add_value_head(critic)
            return roles.settled(critic, [], config)
        critic = roles.load_beside(policy, config.critic_model, "critic").requires_grad_(True)
        roles.note_source(self, "critic", critic)
        if config.top_layers:
            roles.train_top_layers(critic, config.top_layers)
        elif shares:
            roles.add_lora(critic, config.lora_rank)
        roles.add_value_head(critic)
        roles.recompute_like(policy, critic)
        return roles.settled(critic, [policy] * shares, config)

    def _opened_reward(self, policy: BaseModel) -> Any:
        config, reward = self.config, self._reward
        if isinstance(reward, str) and reward in rewards.FUNCTIONS:
            reward = rewards.FUNCTIONS[reward]
        if isinstance(reward, BaseModel):  # the caller's stays as it is, whatever the engine does to ours
            reward = ownership.copy_with(reward, {p: copy_on_write.alias(p, False) for p in reward.parameters()})
        elif callable(reward):
            source = rewards.describe_function(reward)
            self.role_fingerprints["reward"] = Fingerprint({"its source": source})
            return reward
        else:
            try:
                reward = roles.load_beside(policy, reward, "reward model", reads_ids=False).requires_grad_(False)
            except ModelNotFoundError as error:
                hint = did_you_mean(str(reward), rewards.FUNCTIONS)
                raise ConfigError(
                    f"reward: {error} For a function, use @sat.rlhf.register_reward and --import FILE.py.{hint}"
                ) from None
        reading = {key: getattr(config, key) for key in ("reward_label", "reward_output", "reward_text")}
        roles.note_source(self, "reward", reward, **reading)
        # Not with the other roles, whose own weights a resumed run has yet to restore.
        self.role_models["reward"] = roles.settled(reward, [policy] * (config.roles == "shared"), config)
        return rewards.Scorer(reward, config.reward_label, config.reward_output)

    # The data

    def open_data(self, model: BaseModel) -> None:
        config, context = self.config, model.longest_input()
        length = config.seq_length or context or 1 << 30
        if length > (context or length) or length <= config.max_new_tokens:
            raise ConfigError(
                f"A prompt and max_new_tokens {config.max_new_tokens} must fit into seq_length {length}, and that into "
                f"the model's context of {context or 'any length'}. Lower one."
            )
        self._room, self._stops = length - config.max_new_tokens, _stop_tokens(model, config)
        super().open_data(model)
        self._longest = max(dataset.longest for dataset in self.datasets["train"])
        self._ptx, self._held_out = (
            texts.open_text(s, config, model) for s in (config.ptx_data, config.perplexity_data)
        )

    def dataset(self, source: str, share: tuple[float, float], model: BaseModel) -> Any:
        options = {"max_length": self._room, "cut": self.config.prompt_length}
        return prompt_samples(source, tokenizer=model.tokenizer, share=share, **options)

    def fingerprints(self) -> list[str]:
        return super().fingerprints() + (self._ptx.fingerprints() if self._ptx else [])

    def samples_in_step(self, layout: Layout) -> int:
        return int(self.config.num_rollouts)

    def steps(self, positions: range, layout: Layout) -> Iterator[list[MicroBatch]]:
        """A round is its places in the stream of prompts."""
        for start in range(0, len(positions), self.config.num_rollouts):
            yield [MicroBatch(positions[start : start + self.config.num_rollouts], 0, 0)]

    # A round

    def _read(self, stream: Stream, places: range) -> list[Any]:
        return self.run.layout.world.together(lambda: [stream[at] for at in places])

    def _collect(self, policy: BaseModel, critic: BaseModel | None, samples: Sequence[Any], name: Any) -> Experience:
        rollouts = Rollouts(self.config, self.run, self.role_models["reference"], self._reward, self._stops)
        return rollouts.collect(policy, critic, samples, name)

    def updates_of_step(self, batches: list[MicroBatch]) -> Iterator[list[MicroBatch]]:
        config, places = self.config, batches[0].data
        store = self._collect(self._policy, self._critic, self._read(self.streams["train"], places), places.start)
        store.columns["rewards"] = maths.token_rewards(
            store["score"], store["log_probs"], store["reference_log_probs"], store["mask"], self._kl_coef
        )
        self._estimate(store)
        figures = store.summary()
        if self.run.layout.is_first:
            self.run.record(figures | {"kl_coef": self._kl_coef}, len(store))
        self._watch(figures["kl"])
        if config.kl_target is not None:
            adapting = (figures["kl"], config.kl_target, len(store), config.kl_horizon)
            self._kl_coef = maths.adapted_kl_coef(self._kl_coef, *adapting)
        return self._minibatches(store, places.start)

    def _estimate(self, store: Experience) -> None:
        store.columns["advantages"], store.columns["returns"] = maths.advantages_and_returns(
            store["rewards"], store["values"], store["mask"], self.config.gamma, self.config.gae_lambda
        )

    def _watch(self, kl: float) -> None:
        config = self.config
        limit = config.kl_warning or (3 * config.kl_target if config.kl_target else config.max_new_tokens)
        if kl > limit and not self._is_warned:
            self.run.say(
                f"Warning: the KL from the reference is {kl:.1f} nats, above {limit:g}. The policy may be gaming the "
                "reward: read samples.md. Raise kl_coef, set kl_target, or lower lr."
            )
        self._is_warned = kl > limit or (self._is_warned and kl > limit / 2)

    def _minibatches(self, store: Experience, start: int) -> Iterator[list[MicroBatch]]:
        size = Task.samples_in_step(self, self.run.layout)
        for epoch in range(self.config.ppo_epochs):
            generator = torch.Generator().manual_seed(derive_seed(self.config.seed, "order", start, epoch))
            for turn, rows in enumerate(torch.randperm(len(store), generator=generator).split(size)):
                yield self._micro_batches(store.rows(rows.tolist()), (start, epoch, turn))

    def _micro_batches(self, minibatch: Experience, name: Any) -> list[MicroBatch]:
        config, layout, columns, batches = self.config, self.run.layout, minibatch.columns, []
        if config.whiten_rewards:
            columns["rewards"] = maths.whiten(columns["rewards"], columns["mask"], keep_mean=True)
            self._estimate(minibatch)
        if config.whiten_advantages:
            columns["advantages"] = maths.whiten(columns["advantages"], columns["mask"])
        size, is_fixed = config.batch_size, config.stages > 1  # a pipeline's stages agree on one shape at the start
        for turn, extra in enumerate(self._pretraining(minibatch)):
            first = (turn * layout.data.size + layout.data.rank) * size
            rows = range(first, min(first + size, len(minibatch)))
            part = minibatch.rows([*rows, *[0] * ((size if is_fixed else 1) - len(rows))])
            used = config.max_new_tokens if is_fixed else int(part["mask"].sum(1).max())
            data = sequences(part.queries, part["response"][:, :used], part["mask"][:, :used], self._longest * is_fixed)
            data["mask"] = data["mask"] & (torch.arange(len(part)) < len(rows))[:, None]
            data |= {key: part[key][:, :used] for key in _LEARNT_FROM} | extra
            batches.append(MicroBatch(data, len(rows), derive_seed(config.seed, name, first)))
        return batches

    def _pretraining(self, minibatch: Experience) -> list[Batch]:
        """For each micro-batch its text, and the weight that makes the update's term a mean over all of the text."""
        config, layout, ptx = self.config, self.run.layout, self._ptx
        if ptx is None:
            return [{}] * config.gradient_accumulation_steps
        places = range(self._ptx_position, self._ptx_position + ptx.samples_in_step(layout))
        batches, self._ptx_position = [batch.data for batch in next(ptx.steps(places, layout))], places.stop
        tokens = sum(layout.data.gather_objects(sum(map(ptx.weight, batches))))
        return [{"ptx": batch, "ptx_scale": int(minibatch["mask"].sum()) / max(tokens, 1)} for batch in batches]

    # The loss

    def weight(self, batch: Batch) -> float:
        return int(batch["mask"].sum())

    def pipeline_passes(self) -> list[Callable[[Any, Any], Any]]:
        further = [(self._critic_term, self._critic is not self._policy), (self._ptx_term, self._ptx is not None)]
        return [self._policy_term, *(term for term, applies in further if applies)]

    def loss(self, model: BaseModel, batch: Batch) -> Term:
        totals, metrics = zip(*(term(model, batch) for term in self.pipeline_passes()), strict=True)
        return torch.stack(totals).sum(), {key: value for part in metrics for key, value in part.items()}

    def _policy_term(self, model: BaseModel, batch: Batch) -> Term:
        config, mask = self.config, batch["mask"]
        log_probs, values = log_probs_of(model, batch, config.temperature, self._critic is model)
        losses, clipped = maths.policy_loss(log_probs, batch["log_probs"], batch["advantages"], mask, config.clip_range)
        ratio = (log_probs.detach() - batch["log_probs"]).exp()
        means = _means(mask, policy_loss=losses, clip_fraction=clipped, ratio=ratio)
        value, more = (0, {}) if values is None else self._value_term(values, batch)
        return losses.sum() + value, means | more

    def _critic_term(self, model: BaseModel, batch: Batch) -> Term:
        return self._value_term(values_of(self._critic, batch), batch)

    def _value_term(self, values: torch.Tensor, batch: Batch) -> Term:
        losses = maths.value_loss(
            values, batch["values"], batch["returns"], batch["mask"], self.config.value_clip_range
        )
        return self.config.value_coef * losses.sum(), _means(batch["mask"], value_loss=losses)

    def _ptx_term(self, model: BaseModel, batch: Batch) -> Term:
        assert self._ptx is not None
        total = self._ptx.loss(model, batch["ptx"])[0]
        metrics = {"ptx_loss": (total.detach(), self._ptx.weight(batch["ptx"]))}
        return self.config.ptx_coef * batch["ptx_scale"] * total, metrics

    # What the user sees

    def is_scored(self, part: str) -> bool:
        return part in self.streams or (part == "valid" and self._held_out is not None)

    def _first(self, part: str, count: int | None) -> list[Any]:
        stream = Stream(self.datasets[part], seed=self.config.seed)
        return self._read(stream, range(min(stream.epoch_size, count or stream.epoch_size)))

    def own_scores(self, part: str) -> dict[str, float]:
        config, scores = self.config, {}
        if part in self.streams:
            count = config.eval_iters * config.num_rollouts if part == "valid" else None
            scores = self._collect(self._policy, None, self._first(part, count), part).summary()
        if part == "valid" and (text := self._held_out) is not None:
            if "perplexity" not in self._known:
                reference = self.role_models["reference"]
                self._known["perplexity"] = texts.perplexity(text, reference, config.perplexity_samples, self.run)
            scores["perplexity"] = texts.perplexity(text, self._policy, config.perplexity_samples, self.run)
            scores["reference_perplexity"] = self._known["perplexity"]
        return scores

    def illustrate(self, step: int) -> None:
        folder, layout = self.run.folder, self.run.layout
        if folder is None or not self.config.samples:
            return
        samples = self._first("valid" if "valid" in self.streams else "train", self.config.samples)
        if "before" not in self._known:
            self._known["before"] = self._collect(self.role_models["reference"], None, samples, "table")
        table = samples_table(self._known["before"], self._collect(self._policy, None, samples, "table"), step)
        layout.world.on_first(lambda: write_text(folder / "samples.md", table))
        if step == self.run.steps:
            self.run.say(table)

    def state_dict(self) -> dict[str, Any]:
        return {"kl_coef": self._kl_coef, "first_kl_coef": self.config.kl_coef, "ptx_position": self._ptx_position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A `kl_coef` that the user has changed beats the controller's."""
        is_adapting = self.config.kl_target is not None and state["first_kl_coef"] == self.config.kl_coef
        self._kl_coef, self._ptx_position = state["kl_coef"] if is_adapting else self._kl_coef, state["ptx_position"]


def _means(mask: torch.Tensor, **values: torch.Tensor) -> dict[str, Any]:
    return {key: torch.where(mask, x.detach(), 0).sum() / mask.sum().clamp(min=1) for key, x in values.items()}


def _stop_tokens(model: BaseModel, config: PPOConfig) -> tuple[int, ...]:
    ends = model.tokenizer.eos_token_id if model.config.eos_token_id is None else model.config.eos_token_id
    stops = [*ends] if isinstance(ends, tuple) else [] if ends is None else [ends]
    if (stop := config.stop_token) is not None:
        ids = model.tokenizer.encode(stop, add_special_tokens=False) if isinstance(stop, str) else [stop]
        if len(ids) != 1 or not 0 <= ids[0] < model.config.vocab_size:
            raise ConfigError(f"stop_token is {stop!r}, which is not one token of the model's: its ids are {ids}.")
        stops += ids
    if not stops and (config.missing_eos_penalty or config.missing_eos_score is not None):
        raise ConfigError("The model has no end token, so no response could end. Set stop_token.")
    return tuple(stops)
