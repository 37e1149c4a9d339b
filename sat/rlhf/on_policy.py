"""The base class of the tasks that train a policy on its own samples: prompts, rollouts, rewards and minibatches."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sat import copy_on_write
from sat.data_utils import Stream, prompt_samples
from sat.data_utils.chat_sources import uses_chat_template
from sat.data_utils.conversations import read_prompt
from sat.errors import ConfigError, ModelNotFoundError, SatError, did_you_mean
from sat.files import write_text
from sat.model import ownership
from sat.model.base_model import BaseModel
from sat.model.image_tokens import image_input_of
from sat.ops.quantized import rounds_inputs
from sat.rlhf import roles
from sat.rlhf.config import OnPolicyConfig
from sat.rlhf.maths import response_mask
from sat.rlhf.reward_functions import REWARD_FUNCTIONS, Prompt, call_reward, describe_function, finite_scores
from sat.rlhf.reward_model import Scorer
from sat.rlhf.rollouts import Batch, Rollouts, episode_batch, response_log_probs, response_text, sample_responses
from sat.training import Layout, MicroBatch, Passage, Task, TaskInputError, derive_seed, seed_all

_T = TypeVar("_T")

#: The default learning rates: with a frozen backbone, and when any of it trains.
_ADAPTER_LR, _BACKBONE_LR = 5e-4, 3e-5
_SAMPLES_FILE = "samples.md"


class OnPolicyTask(Task):
    """A task whose step is a round: sample a response to each of `num_rollouts` prompts, score it, and learn from that.

    This class has the prompts, the reference model, the reward, sampling and validation. A subclass is an algorithm. It
    writes `learn_from`, usually with `minibatches` and `micro_batches`, and `loss`.
    """

    config: OnPolicyConfig
    resume_settings: ClassVar[tuple[str, ...]] = ("roles", "lora_rank", "top_layers")
    progress_metrics = ("reward", "kl")
    extra_plots: ClassVar[Mapping[str, tuple[str, str]]] = {"reward_kl.png": ("kl", "reward")}
    output_files = (_SAMPLES_FILE,)

    def __init__(self, config: OnPolicyConfig) -> None:
        super().__init__(config)
        self.uses_dropout = config.dropout
        #: A name, a function or a model, until `add_reward` turns it into a function or a `Scorer`.
        self._reward: Any = config.reward
        #: The reference's responses for samples.md. They never change, so they are sampled once.
        self._reference_samples: Rollouts | None = None

    def learn_from(self, rollouts: Rollouts, start: int) -> Iterator[list[MicroBatch]]:
        """Return the optimizer updates for one round. `start` is the position of its first prompt, to derive seeds."""
        raise NotImplementedError

    # The models

    def set_reward(self, reward: Any) -> None:
        if not (callable(reward) or isinstance(reward, str | os.PathLike)):
            raise ConfigError(
                f"reward must be a function, a model or a name, not a {type(reward).__name__}. "
                "from_pretrained returns (model, args)."
            )
        if isinstance(reward, nn.Module) and hasattr(reward, "from_pretrained") and not isinstance(reward, BaseModel):
            raise ConfigError("reward is a transformers model. Pass its name or folder, or call it in a function.")
        self._reward = reward

    def trains_on_chats(self, model: BaseModel) -> bool:
        return uses_chat_template(self.config.train_data, model.tokenizer, read_prompt)

    def prepare_model(self, model: BaseModel) -> list[str]:
        """Check the policy. If it shares its backbone and nothing says what trains, give it a LoRA that does."""
        config = self.config
        if self._reward is None:
            raise ConfigError(
                f"task: {self.name} needs a reward: set it to a model or a registered function, or pass reward=."
            )
        roles.check_continues_text(model, "policy")
        if model.tokenizer is None:
            raise ConfigError(
                f"task: {self.name} reads prompts and scores text, but the model has no tokenizer. Set tokenizer."
            )
        mixins_with_weights = [name for name in config.mixins or () if ownership.select(model, [name])]
        is_partly_frozen = not all(parameter.requires_grad for parameter in model.parameters())
        if config.top_layers:
            if mixins_with_weights:
                raise ConfigError(
                    f"top_layers says what trains, and so does the mixin {mixins_with_weights[0]!r}. Keep one."
                )
            roles.train_top_layers(model, config.top_layers)
        elif config.shares_backbone and not config.chooses_what_trains and not is_partly_frozen:
            old_run = self.version_1_step  # a version 1 run gets a LoRA on resuming only if it had one
            if mixins_with_weights:
                model.train_only(*mixins_with_weights)
            elif old_run is None or any(recipe["name"] == roles.LORA for recipe in old_run.mixins):
                roles.train_lora(model, config.lora_rank)
        return []

    def add_models(self, model: BaseModel) -> None:
        self.policy = model
        if self.config.lr is None:  # only now is it settled what trains
            backbone_trains = any(parameter.requires_grad for parameter in ownership.backbone_parameters(model))
            self.config.force_fields(lr=_BACKBONE_LR if backbone_trains else _ADAPTER_LR)
            self.config.check_learning_rates()
        self.reference = roles.add_reference(self, model, self.config.shares_backbone)
        self.add_algorithm_models()
        self._add_reward()

    def add_algorithm_models(self) -> None:
        """Add the algorithm's own extra models, such as a critic. `policy` and `reference` are set by now."""

    def _add_reward(self) -> None:
        """Resolve the reward to a function, or to a `Scorer` of the extra model "reward"."""
        config, reward = self.config, self._reward
        if isinstance(reward, str):
            reward = REWARD_FUNCTIONS.get(reward, reward)
        if isinstance(reward, BaseModel):  # a frozen copy, so that the engine leaves the caller's model as it is
            model = ownership.copy_with(reward, {p: copy_on_write.alias(p, False) for p in reward.parameters()})
        elif callable(reward):
            self.record_input("reward", describe_function(reward))
            self._reward = reward
            return
        else:
            model = self._load_reward_model(reward)
        reading = {key: getattr(config, key) for key in ("reward_label", "reward_output", "reward_text")}
        self.record_input("reward", model, **reading)
        self.add_model("reward", model, saved=False)
        # Share only with the policy, because a resumed run has yet to restore the other models' weights.
        if config.shares_backbone:
            roles.share_frozen_weights(model, self.policy)
        self._reward = Scorer(model, config.reward_label, config.reward_output)

    def _load_reward_model(self, name: str | os.PathLike[str]) -> BaseModel:
        try:
            model = roles.load_model(name, model_parallel_size=self.policy.transformer.parallel_group.size)
        except ModelNotFoundError as error:
            hint = did_you_mean(str(name), REWARD_FUNCTIONS)
            raise ConfigError(
                f"reward: {error} For a function, use @sat.rlhf.register_reward and --import FILE.py.{hint}"
            ) from None
        return model.requires_grad_(False)

    # The prompts

    def open_data(self, model: BaseModel) -> None:
        config, context = self.config, model.longest_input()
        length = config.seq_length or context or 1 << 30
        if (context and length > context) or length <= config.max_new_tokens:
            raise ConfigError(
                f"A prompt and max_new_tokens {config.max_new_tokens} must fit into seq_length {length}, and that into "
                f"the model's context of {context or 'any length'}. Lower one."
            )
        self._max_prompt_length = length - config.max_new_tokens
        self._stop_tokens = _stop_tokens(model, config)
        super().open_data(model)
        self._longest_prompt = max(dataset.longest for dataset in self.datasets["train"])

    def dataset(self, source: str, share: tuple[float, float], model: BaseModel) -> Any:
        return prompt_samples(
            source,
            tokenizer=model.tokenizer,
            share=share,
            max_length=self._max_prompt_length,
            cut=self.config.prompt_length,
            starts_chats=image_input_of(model) is not None,
        )

    def passages(self, sample: Any) -> list[Passage]:
        return [Passage(sample["input_ids"], title="a prompt to sample a response to")]

    def _read_prompts(self, stream: Stream, positions: range) -> list[Any]:
        """Read the same samples on every rank. If one rank fails to, all raise."""
        return self.run.layout.world.together(lambda: [stream[position] for position in positions])

    def _fixed_prompts(self, part: str, count: int | None) -> list[Any]:
        """Return `count` samples of a part, or all of them: chosen at random, but the same each time."""
        stream = Stream(self.datasets[part], seed=self.config.seed)
        return self._read_prompts(stream, range(min(stream.epoch_size, count or stream.epoch_size)))

    # A round

    def samples_per_step(self, layout: Layout) -> int:
        return self.config.num_rollouts

    def steps(self, positions: range, layout: Layout) -> Iterator[list[MicroBatch]]:
        """Yield each round as one batch, whose data is only the positions of its prompts."""
        size = self.config.num_rollouts
        for start in range(0, len(positions), size):
            yield [MicroBatch(positions[start : start + size], count=0, seed=0)]

    def updates(self, batches: list[MicroBatch]) -> Iterator[list[MicroBatch]]:
        positions = batches[0].data
        samples = self._read_prompts(self.streams["train"], positions)
        rollouts = self.roll_out(self.policy, samples, positions.start, for_training=True)
        if self.run.layout.is_first:
            self.run.record(rollouts.metrics(), len(rollouts))
        return self.learn_from(rollouts, positions.start)

    def roll_out(self, policy: BaseModel, samples: Sequence[Any], key: int | str, for_training: bool) -> Rollouts:
        """Sample and score one episode for each prompt in `samples`. Every rank must call this, and gets them all.

        An episode's random numbers follow from `key` and its index, so it is the same whichever rank and chunk has it.
        """
        layout, chunk_size = self.run.layout, self.config.chunk_size
        per_rank = math.ceil(len(samples) / layout.data.size)
        own = range(layout.data.rank * per_rank, (layout.data.rank + 1) * per_rank)
        chunks = []
        for start in range(0, per_rank, chunk_size):
            # Indices past the end repeat the last prompt, so that every rank makes the same calls, and are dropped.
            indices = own[start : start + chunk_size]
            num_real = sum(index < len(samples) for index in indices)
            chunk = [samples[min(index, len(samples) - 1)] for index in indices]
            seeds = [derive_seed(self.config.seed, key, index) for index in indices]
            chunks.append(self._roll_out_chunk(policy, chunk, seeds, num_real, for_training).select(range(num_real)))
        gathered = layout.world.gather_objects(chunks if layout.replica.rank == 0 else [])
        return Rollouts.concatenate([chunk for of_rank in gathered for chunk in of_rank])

    def _roll_out_chunk(
        self, policy: BaseModel, samples: list[Any], seeds: list[int], num_real: int, for_training: bool
    ) -> Rollouts:
        config = self.config
        prompts = [sample["prompt"] for sample in samples]
        queries = [sample["input_ids"] for sample in samples]
        columns = sample_responses(policy, queries, seeds, self._stop_tokens, config, self.run)
        response = columns["response"]
        mask, ended = response_mask(response, self._stop_tokens)

        longest = int(mask.sum(1).max())
        batch = episode_batch(queries, response[:, :longest], mask[:, :longest])
        per_token = {"reference_log_probs": self.infer_log_probs(self.reference, batch)}
        per_token |= self.token_columns(policy, batch, for_training)
        for name, values in per_token.items():
            columns[name] = F.pad(values.cpu(), (0, config.max_new_tokens - longest))

        texts = []
        for query, tokens, real in zip(queries, response, mask, strict=True):
            texts.append(response_text(policy.tokenizer, query, tokens[real].tolist()))
        seed_all(derive_seed(seeds[0], "reward"))  # a reward function may draw random numbers
        score = self._score(prompts, texts, num_real)
        if config.missing_eos_score is None:
            score = torch.where(ended, score, score - config.missing_eos_penalty)
        else:
            score = torch.where(ended, score, config.missing_eos_score)
        return Rollouts(prompts, queries, texts, columns | {"mask": mask, "ended": ended, "score": score})

    def token_columns(self, policy: BaseModel, batch: Batch, for_training: bool) -> dict[str, Tensor]:
        """Return further columns [episodes, tokens] for a chunk of new episodes. Extend it to add a critic's values."""
        if self.recomputes_log_probs(policy):
            return {"log_probs": self.infer_log_probs(policy, batch)}
        return {}

    def recomputes_log_probs(self, policy: BaseModel) -> bool:
        """Return whether the sampled tokens' log-probabilities are taken again, in a pass over the whole episode.

        In low precision a cached step rounds differently from such a pass, so the first update's ratio would not be 1.
        """
        if self.config.recompute_log_probs is not None:
            return self.config.recompute_log_probs
        return self.config.bf16 or self.config.fp16 or rounds_inputs(policy)

    def infer_log_probs(self, model: BaseModel, batch: Batch) -> Tensor:
        """Return a model's `response_log_probs` for an `episode_batch`, without gradients."""
        return self.run.infer(lambda _, data: response_log_probs(model, data, self.config.temperature), batch)

    def _score(self, prompts: list[Prompt], texts: list[str], num_real: int) -> Tensor:
        """Return the reward of each episode [episodes]. Those past `num_real` get 0.

        A function is called only on each replica's first rank, whose episodes are the ones that are kept.
        """
        reward, real_prompts, real_texts = self._reward, prompts[:num_real], texts[:num_real]
        if isinstance(reward, Scorer):
            shown = [""] * len(texts) if self.config.reward_text == "response" else prompts
            batch = self._reward_step(lambda: reward.encode(shown, texts))
            values = self.run.infer(lambda _, data: reward(data), batch).tolist()[:num_real]
        else:
            calls = self.run.layout.replica.rank == 0 and num_real > 0
            values = self._reward_step(
                lambda: call_reward(reward, real_prompts, real_texts) if calls else [0] * num_real
            )
        scores = self._reward_step(lambda: finite_scores(values, real_prompts, real_texts))
        return F.pad(torch.tensor(scores, dtype=torch.float32), (0, len(texts) - num_real))

    def _reward_step(self, action: Callable[[], _T]) -> _T:
        """Run a part of scoring. If it fails on any rank, all stop, and the run may resume with another reward."""
        try:
            return self.run.layout.world.together(action)
        except SatError as error:
            raise TaskInputError(str(error), "reward") from error.__cause__

    # From a round's episodes to updates

    def minibatches(self, rollouts: Rollouts, start: int, epochs: int) -> Iterator[tuple[Any, Rollouts]]:
        """Make `epochs` shuffled passes over the episodes, yielding each minibatch with a key to derive seeds from."""
        size = super().samples_per_step(self.run.layout)
        for epoch in range(epochs):
            generator = torch.Generator().manual_seed(derive_seed(self.config.seed, "order", start, epoch))
            for number, rows in enumerate(torch.randperm(len(rollouts), generator=generator).split(size)):
                yield (start, epoch, number), rollouts.select(rows.tolist())

    def micro_batches(self, minibatch: Rollouts, key: Any, columns: Sequence[str]) -> list[MicroBatch]:
        """Cut this rank's share of a minibatch into `episode_batch`es, each with the per-token `columns` added."""
        config, replicas = self.config, self.run.layout.data
        has_fixed_shape = config.stages > 1  # a pipeline needs one shape for all batches
        batches = []
        for number in range(config.gradient_accumulation_steps):
            first = (number * replicas.size + replicas.rank) * config.batch_size
            rows = list(range(first, min(first + config.batch_size, len(minibatch))))
            padding = [0] * ((config.batch_size if has_fixed_shape else 1) - len(rows))
            part = minibatch.select(rows + padding)
            if has_fixed_shape:
                query_width, length = self._longest_prompt, config.max_new_tokens
            else:
                query_width, length = None, int(part["mask"].sum(1).max())
            data = episode_batch(part.queries, part["response"][:, :length], part["mask"][:, :length], query_width)
            data["mask"] = data["mask"] & (torch.arange(len(part)) < len(rows))[:, None]
            data |= {name: part[name][:, :length] for name in columns}
            batches.append(MicroBatch(data, len(rows), derive_seed(config.seed, key, first)))
        return batches

    def weight(self, batch: Batch) -> float:
        return int(batch["mask"].sum())

    # Validation

    def validate(self, part: str) -> dict[str, float]:
        """Return the metrics of rollouts on the part's prompts, with the same random numbers each time."""
        if part not in self.streams:
            return {}
        count = self.config.eval_iters * self.config.num_rollouts if part == "valid" else None
        return self.roll_out(self.policy, self._fixed_prompts(part, count), part, for_training=False).metrics()

    def illustrate(self, step: int) -> None:
        """Write samples.md: a few prompts, each with the reference's response and the policy's."""
        folder = self.run.folder
        if folder is None or not self.config.samples:
            return
        samples = self._fixed_prompts("valid" if "valid" in self.streams else "train", self.config.samples)
        if self._reference_samples is None:
            self._reference_samples = self.roll_out(self.reference, samples, "table", for_training=False)
        after = self.roll_out(self.policy, samples, "table", for_training=False)
        table = _samples_table(self._reference_samples, after, step)
        self.run.layout.world.on_first(lambda: write_text(folder / _SAMPLES_FILE, table))
        if step == self.run.steps:
            self.run.say(table)


def _stop_tokens(model: BaseModel, config: OnPolicyConfig) -> tuple[int, ...]:
    """Return the ids that end a response: the model's end tokens, and the config's `stop_token`."""
    eos = model.config.eos_token_id
    if eos is None:
        eos = model.tokenizer.eos_token_id
    stops = [token for token in (eos if isinstance(eos, tuple) else [eos]) if token is not None]
    stop = config.stop_token
    if stop is not None:
        ids = model.tokenizer.encode(stop, add_special_tokens=False) if isinstance(stop, str) else [stop]
        if len(ids) != 1 or not 0 <= ids[0] < model.config.vocab_size:
            raise ConfigError(f"stop_token is {stop!r}, which is not one token of the model's: its ids are {ids}.")
        stops += ids
    if not stops and (config.missing_eos_penalty or config.missing_eos_score is not None):
        raise ConfigError("The model has no end token, so no response could end. Set stop_token.")
    return tuple(stops)


def _samples_table(before: Rollouts, after: Rollouts, step: int) -> str:
    lines = [
        f"The reference, and the policy after round {step}, with the same random numbers.",
        "",
        "| Prompt | Before | Reward | After | Reward |",
        "|---|---|---|---|---|",
    ]
    for row, prompt in enumerate(after.prompts):
        cells = [_table_cell(prompt)]
        for rollouts in (before, after):
            cells += [_table_cell(rollouts.texts[row]), f"{float(rollouts['score'][row]):.2f}"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _table_cell(content: Prompt) -> str:
    """Escape text for a Markdown table, so that nothing a model writes becomes markup, a link or a terminal code."""
    if not isinstance(content, str):
        content = " ".join(f"{turn['role']}: {turn.get('content') or ''}" for turn in content)
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in content.strip())
    return re.sub(r"[\\`*_\[\]<>&|~$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", text)
