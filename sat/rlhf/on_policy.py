"""The base class of the tasks that train a policy on its own samples: prompts, rollouts and minibatches."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.data_utils import Stream, prompt_samples
from sat.data_utils.chat_sources import uses_chat_template
from sat.data_utils.conversations import read_prompt
from sat.errors import ConfigError
from sat.model import ownership
from sat.model.base_model import BaseModel
from sat.model.image_tokens import image_input_of
from sat.rlhf import roles
from sat.rlhf.config import OnPolicyConfig
from sat.rlhf.episode_batches import Batch, episode_batch, response_log_probs, shared_prompt_batch
from sat.rlhf.maths import response_mask
from sat.rlhf.reward_functions import Response
from sat.rlhf.rollouts import Rollouts, response_text, sample_responses
from sat.tokenization.messages import Tool
from sat.training import Layout, MicroBatch, Passage, Task, derive_seed

#: The default learning rates: with a frozen backbone, and when any of it trains.
_ADAPTER_LR, _BACKBONE_LR = 5e-4, 3e-5


class OnPolicyTask(Task):
    """A task whose step is a round: sample `num_rollouts` responses to its prompts, and learn from them.

    This class has the prompts, sampling and validation. A subclass is an algorithm. It writes `learn_from`, usually
    with `minibatches` and `micro_batches`, and `loss`. One that needs a reward derives from `RewardedTask`.
    """

    config: OnPolicyConfig
    resume_settings: ClassVar[tuple[str, ...]] = ("roles", "lora_rank", "top_layers")

    def __init__(self, config: OnPolicyConfig) -> None:
        super().__init__(config)
        self.uses_dropout = config.dropout
        #: How many responses a round samples for each prompt. They are neighbours in the rollouts.
        self.group_size = 1
        #: Whether a batch may hold a prompt once for all its responses, where that saves work.
        self.shares_prompts = False
        #: The schemas of the tools that every prompt shows.
        self.tool_schemas: list[Tool] = []

    def learn_from(self, rollouts: Rollouts, start: int) -> Iterator[list[MicroBatch]]:
        """Return the optimizer updates for one round. `start` is the position of its first prompt, to derive seeds."""
        raise NotImplementedError

    # The models

    def trains_on_chats(self, model: BaseModel) -> bool:
        return uses_chat_template(self.config.train_data, model.tokenizer, read_prompt)

    def prepare_model(self, model: BaseModel) -> list[str]:
        """Check the policy. If it shares its backbone and nothing says what trains, give it a LoRA that does."""
        config = self.config
        roles.check_continues_text(model, "policy")
        if model.tokenizer is None:
            raise ConfigError(
                f"task: {self.name} reads prompts as text, but the model has no tokenizer. Set tokenizer."
            )
        mixins_with_weights = [name for name in self._chosen_mixins(model) if ownership.select(model, [name])]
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

    def _chosen_mixins(self, model: BaseModel) -> list[str]:
        """Return the mixins that take the default LoRA's place, if they have weights.

        They are the config's, and those that the caller has put on the model, which the LoRA would freeze before they
        had learnt anything. A version 1 run did freeze those, and must go on as it began.
        """
        named = list(self.config.mixins or ())
        if self.config.top_layers or self.version_1_step is not None:
            return named
        return named + roles.new_mixins(model)

    def add_models(self, model: BaseModel) -> None:
        self.policy = model
        if self.config.lr is None:  # only now is it settled what trains
            backbone_trains = any(parameter.requires_grad for parameter in ownership.backbone_parameters(model))
            self.config.force_fields(lr=_BACKBONE_LR if backbone_trains else _ADAPTER_LR)
            self.config.check_learning_rates()

    # The prompts

    def open_data(self, model: BaseModel) -> None:
        config, context = self.config, model.longest_input()
        length = config.seq_length or context or 1 << 30
        if (context and length > context) or length <= config.max_new_tokens:
            raise ConfigError(
                f"A prompt and max_new_tokens {config.max_new_tokens} must fit into seq_length {length}, and that into "
                f"the model's context of {context or 'any length'}. Lower one."
            )
        self._max_prompt_length = length - self.longest_response()
        self.stop_tokens = _stop_tokens(model, config)
        super().open_data(model)
        self._longest_prompt = max(dataset.longest for dataset in self.datasets["train"])

    def longest_response(self) -> int:
        """Return the most tokens that may follow a prompt."""
        return self.config.max_new_tokens

    def dataset(self, source: str, share: tuple[float, float], model: BaseModel) -> Any:
        return prompt_samples(
            source,
            tokenizer=model.tokenizer,
            share=share,
            max_length=self._max_prompt_length,
            cut=self.config.prompt_length,
            starts_chats=image_input_of(model) is not None,
            columns=self.wanted_columns(),
            tools=self.tool_schemas,
        )

    def wanted_columns(self) -> Collection[str] | None:
        """Return the data's other columns that a sample should have, or None for all."""
        return ()

    def passages(self, sample: Any) -> list[Passage]:
        return [Passage(sample["input_ids"], title="a prompt to sample a response to")]

    def _read_prompts(self, stream: Stream, positions: range) -> list[Any]:
        """Read the same samples on every rank. If one rank fails to, all raise."""
        return self.run.layout.world.together(lambda: [stream[position] for position in positions])

    def fixed_prompts(self, part: str, count: int | None) -> list[Any]:
        """Return `count` samples of a part, or all of them: chosen at random, but the same each time."""
        stream = Stream(self.datasets[part], seed=self.config.seed)
        return self._read_prompts(stream, range(min(stream.epoch_size, count or stream.epoch_size)))

    # A round

    def samples_per_step(self, layout: Layout) -> int:
        return self.config.num_rollouts // self.group_size

    def steps(self, positions: range, layout: Layout) -> Iterator[list[MicroBatch]]:
        """Yield each round as one batch, whose data is only the positions of its prompts."""
        size = self.samples_per_step(layout)
        for start in range(0, len(positions), size):
            yield [MicroBatch(positions[start : start + size], count=0, seed=0)]

    def updates(self, batches: list[MicroBatch]) -> Iterator[list[MicroBatch]]:
        positions = batches[0].data
        samples = [one for one in self._read_prompts(self.streams["train"], positions) for _ in range(self.group_size)]
        rollouts = self.roll_out(self.policy, samples, positions.start, for_training=True)
        if self.run.layout.is_first:
            self.run.record(rollouts.metrics(), len(rollouts))
        return self.learn_from(rollouts, positions.start)

    def roll_out(self, policy: BaseModel, samples: Sequence[Any], key: int | str, for_training: bool) -> Rollouts:
        """Sample and judge one episode for each prompt in `samples`. Every rank must call this, and gets them all.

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
            rollouts = self.sample(policy, chunk, seeds, num_real)
            self._add_token_columns(policy, rollouts, for_training)
            rollouts.columns.update(self.episode_columns(rollouts, chunk, num_real, seeds[0]))
            chunks.append(rollouts.select(range(num_real)))
        gathered = layout.world.gather_objects(chunks if layout.replica.rank == 0 else [])
        return Rollouts.concatenate([chunk for of_rank in gathered for chunk in of_rank])

    def sample(self, policy: BaseModel, samples: list[Any], seeds: list[int], num_real: int) -> Rollouts:
        """Sample a response to each prompt of a chunk, padded after `num_real`. Override it for several turns."""
        queries = [sample["input_ids"] for sample in samples]
        columns = sample_responses(policy, queries, seeds, self.stop_tokens, self.config, self.run)
        mask, ended = response_mask(columns["response"], self.stop_tokens)
        texts = [
            Response.of(response_text(policy.tokenizer, query, tokens[own].tolist()), int(own.sum()))
            for query, tokens, own in zip(queries, columns["response"], mask, strict=True)
        ]
        prompts = [sample["prompt"] for sample in samples]
        return Rollouts(prompts, queries, texts, columns | {"mask": mask, "real": mask, "ended": ended})

    def _add_token_columns(self, policy: BaseModel, rollouts: Rollouts, for_training: bool) -> None:
        for name, values in self.token_columns(policy, self.batch_of(rollouts), for_training).items():
            rollouts.columns[name] = F.pad(values.cpu(), (0, rollouts["mask"].size(1) - values.size(1)))

    def token_columns(self, policy: BaseModel, batch: Batch, for_training: bool) -> dict[str, Tensor]:
        """Return further columns [episodes, tokens] for a chunk of new episodes, such as a critic's values."""
        return {}

    def episode_columns(self, rollouts: Rollouts, samples: list[Any], num_real: int, seed: int) -> dict[str, Tensor]:
        """Return further columns [episodes] for a chunk, such as the score. Those past `num_real` are padding."""
        return {}

    def batch_of(self, rollouts: Rollouts, has_fixed_shape: bool = False) -> Batch:
        """Return a model's inputs for these episodes, as wide as the longest of them or as any could be."""
        length = rollouts["real"].size(1) if has_fixed_shape else int(rollouts["real"].sum(1).max())
        response, mask, real = (rollouts[name][:, :length] for name in ("response", "mask", "real"))
        parts = (rollouts.queries, response, mask, real)
        if self.shares_prompts and not has_fixed_shape:
            shared = shared_prompt_batch(*parts, self.policy.config.hidden_size)
            if shared is not None:
                return shared
        return episode_batch(*parts, self._longest_prompt if has_fixed_shape else None)

    def infer_log_probs(self, model: BaseModel, batch: Batch) -> Tensor:
        """Return a model's `response_log_probs` for a batch, without gradients."""
        return self.run.infer(lambda _, data: response_log_probs(model, data, self.config.temperature), batch)

    # From a round's episodes to updates

    def minibatches(self, rollouts: Rollouts, start: int, epochs: int) -> Iterator[tuple[Any, Rollouts]]:
        """Make `epochs` passes over the shuffled groups, yielding each minibatch with a key to derive seeds from."""
        groups = torch.arange(len(rollouts)).view(-1, self.group_size)
        size = super().samples_per_step(self.run.layout)
        for epoch in range(epochs):
            generator = torch.Generator().manual_seed(derive_seed(self.config.seed, "order", start, epoch))
            order = groups[torch.randperm(len(groups), generator=generator)].flatten()
            for number, rows in enumerate(order.split(size)):
                yield (start, epoch, number), rollouts.select(rows.tolist())

    def micro_batches(self, minibatch: Rollouts, key: Any, columns: Sequence[str]) -> list[MicroBatch]:
        """Cut this rank's share of a minibatch into batches, each with the `columns` added."""
        config, replicas = self.config, self.run.layout.data
        has_fixed_shape = config.stages > 1  # a pipeline needs one shape for all batches
        batches = []
        for number in range(config.gradient_accumulation_steps):
            first = (number * replicas.size + replicas.rank) * config.batch_size
            rows = list(range(first, min(first + config.batch_size, len(minibatch))))
            padding = [0] * ((config.batch_size if has_fixed_shape else 1) - len(rows))
            part = minibatch.select(rows + padding)
            data = self.batch_of(part, has_fixed_shape)
            data["mask"] = data["mask"] & (torch.arange(len(part)) < len(rows))[:, None]
            data |= {name: part[name][:, : data["mask"].size(1)] for name in columns}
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
        rollouts = self.roll_out(self.policy, self.fixed_prompts(part, count), part, for_training=False)
        return self.validation_metrics(rollouts)

    def validation_metrics(self, rollouts: Rollouts) -> dict[str, float]:
        """Return what a validation logs of its rollouts. Extend it to report a task's own columns."""
        return rollouts.metrics()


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
    return tuple(stops)
