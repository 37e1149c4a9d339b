"""A task's rewards, each a function or a model, and their weighted sum."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sat import copy_on_write
from sat.data_utils.formats.tables import column_key
from sat.errors import ConfigError, ModelNotFoundError, SatError, TrainingError, did_you_mean, listing
from sat.model import ownership
from sat.model.base_model import BaseModel
from sat.rlhf import common_rewards, roles  # noqa: F401 (importing common_rewards registers them)
from sat.rlhf.config import RewardedConfig
from sat.rlhf.reward_functions import (
    REWARD_FUNCTIONS,
    WantedColumns,
    call_reward,
    describe_function,
    finite_score,
    name_of,
    wanted_columns,
)
from sat.rlhf.reward_model import Scorer
from sat.rlhf.rollouts import Rollouts
from sat.training import Task, TaskInputError, derive_seed, seed_all

_T = TypeVar("_T")

#: What starts the name of each reward's own column and metric, if there are several.
REWARD_PREFIX = "reward/"


@dataclass
class _Reward:
    #: Its name in the log.
    name: str
    #: Its name among the run's inputs and extra models: "reward", "reward_2" and so on.
    role: str
    weight: float
    #: A function, a model or a model's name. `add_models` turns the last two into a `Scorer`.
    source: Any
    #: None for a model.
    wanted: WantedColumns | None
    #: The columns that it is given, once the data is known.
    columns: tuple[str, ...] = ()


class Rewards:
    """Scores episodes. `given` is a function, a model, the name of either, or a list of those."""

    def __init__(self, given: Any, config: RewardedConfig) -> None:
        self._config = config
        sources = list(given) if isinstance(given, list | tuple) and given else [given]
        weights = config.reward_weights or (1.0,) * len(sources)
        if len(weights) != len(sources):
            raise ConfigError(f"reward_weights has {len(weights)} numbers for {len(sources)} rewards. Give one each.")
        self._rewards: list[_Reward] = []
        names = Counter[str]()
        for number, (source, weight) in enumerate(zip(map(_resolved, sources), weights, strict=True), 1):
            is_function = callable(source) and not isinstance(source, BaseModel)
            name = name_of(source).strip("<>") if callable(source) else os.path.basename(os.path.normpath(source))
            names[name] += 1
            name, role = _numbered(name, names[name]), _numbered("reward", number)
            self._rewards.append(_Reward(name, role, weight, source, wanted_columns(source) if is_function else None))

    # Setting up

    @property
    def wanted_columns(self) -> set[str] | None:
        """The columns to read from the data, or None for all of them."""
        wanted = [reward.wanted for reward in self._rewards if reward.wanted is not None]
        if any(each.takes_all for each in wanted):
            return None
        return {name for each in wanted for name in (*each.required, *each.optional)} - set(self._constants)

    @property
    def _constants(self) -> dict[str, Any]:
        return self._config.reward_columns or {}

    def match_columns(self, datasets: Sequence[Any]) -> None:
        """Settle which columns each function gets, and raise if it needs one that a dataset lacks."""
        names = [*self._constants, *sorted({name for dataset in datasets for name in dataset.column_names})]
        for reward in self._rewards:
            if reward.wanted is None:
                continue
            for dataset in datasets:
                own = {column_key(name) for name in (*self._constants, *dataset.column_names)}
                for name in reward.wanted.required:
                    if column_key(name) not in own:
                        raise ConfigError(
                            f"The reward {reward.name} takes {name!r}, but {dataset.name} has no such column, only: "
                            f"{listing(sorted(dataset.column_names))}. Add it, rename the parameter, or give one value "
                            f"for all rows under reward_columns.{did_you_mean(name, dataset.column_names)}"
                        )
            present = set(map(column_key, names))
            named = [*reward.wanted.required, *reward.wanted.optional]
            reward.columns = tuple(name for name in named if column_key(name) in present)
            if reward.wanted.takes_all:
                used = set(map(column_key, [*named, *reward.wanted.taken]))
                reward.columns += tuple(name for name in names if column_key(name) not in used)
        unused = set(self._constants).difference(*(reward.columns for reward in self._rewards))
        if unused:
            raise ConfigError(f"reward_columns has {listing(sorted(unused))}, which no reward takes. Remove it.")

    def add_models(self, task: Task, policy: BaseModel) -> None:
        """Record each reward as an input of the run, and give the task those that are models."""
        config = self._config
        for reward in self._rewards:
            if reward.wanted is not None:
                task.record_input(reward.role, describe_function(reward.source))
                continue
            model = _frozen_model(reward.source, policy)
            reading = {key: getattr(config, key) for key in ("reward_label", "reward_output", "reward_text")}
            task.record_input(reward.role, model, **reading)
            task.add_model(reward.role, model, saved=False)
            # Share only with the policy, because a resumed run has yet to restore the other models' weights.
            if config.shares_backbone:
                roles.share_frozen_weights(model, policy)
            reward.source = Scorer(model, config.reward_label, config.reward_output)

    # Scoring

    def score(
        self, task: Task, samples: list[Any], responses: list[Any], num_real: int, seed: int
    ) -> dict[str, Tensor]:
        """Return the columns [episodes] "score" and, with several rewards, each one's own. Every rank must call this.

        The episodes past `num_real` are padding, and get 0.
        """
        seed_all(derive_seed(seed, "reward"))  # a reward function may draw random numbers
        columns = {}
        for reward in self._rewards:
            scores = self._scores_of(reward, task, samples, responses, num_real)
            columns[REWARD_PREFIX + reward.name] = F.pad(torch.tensor(scores).float(), (0, len(samples) - num_real))
        total = sum(reward.weight * own for reward, own in zip(self._rewards, columns.values(), strict=True))
        return {"score": torch.as_tensor(total)} | (columns if len(columns) > 1 else {})

    def with_exact_ties(self, rollouts: Rollouts, group_size: int) -> Tensor:
        """Return the scores [episodes], in which a group's equal responses have one score from each reward model.

        A model rounds each row of a batch in its own way. That would pass for a difference to learn from.
        """
        functions = [reward for reward in self._rewards if reward.wanted is not None]
        if len(functions) == len(self._rewards):
            return rollouts["score"]
        exact = [rollouts[name].tolist() for name in ("ended", *(REWARD_PREFIX + own.name for own in functions))]
        first_rows: dict[tuple[Any, ...], int] = {}
        rows = []
        for row, (response, *values) in enumerate(zip(rollouts.texts, *exact, strict=True)):
            key = (row // group_size, str(response), repr(response.messages), *values)
            rows.append(first_rows.setdefault(key, row))
        return rollouts["score"][rows]

    def _scores_of(
        self, reward: _Reward, task: Task, samples: list[Any], responses: list[Any], num_real: int
    ) -> list[float]:
        """A function is called only on each replica's first rank, whose episodes are the ones that are kept."""
        layout, scorer = task.run.layout, reward.source

        def on_all_ranks(action: Callable[[], _T]) -> _T:
            """If a part of scoring fails on any rank, all stop, and the run may resume with another reward."""
            try:
                return layout.world.together(action)
            except SatError as error:
                raise TaskInputError(str(error), reward.role) from error.__cause__

        if reward.wanted is None:
            shown = ["" if self._config.reward_text == "response" else sample["prompt"] for sample in samples]
            batch = on_all_ranks(lambda: scorer.encode(shown, responses))
            values = task.run.infer(lambda _, data: scorer(data), batch).tolist()[:num_real]
        else:
            calls, real = layout.replica.rank == 0 and num_real > 0, (samples[:num_real], responses[:num_real])
            values = on_all_ranks(lambda: self._call(reward, *real) if calls else [0] * num_real)
        title = "reward" if len(self._rewards) == 1 else f"reward {reward.name}"
        episodes = zip(values, map(_describe, samples, responses), strict=False)
        return on_all_ranks(lambda: [finite_score(value, title, episode) for value, episode in episodes])

    def _call(self, reward: _Reward, samples: list[Any], responses: list[Any]) -> list[Any]:
        """Call a reward function on all the episodes. If it raises, try each alone, to name one that causes that."""

        def call(rows: slice) -> list[Any]:
            columns = {name: [self._value(sample, name) for sample in samples[rows]] for name in reward.columns}
            return call_reward(reward.source, [sample["prompt"] for sample in samples[rows]], responses[rows], columns)

        try:
            return call(slice(None))
        except TrainingError as error:
            cause = error.__cause__
            for row in range(len(samples) if cause is not None else 0):
                try:
                    call(slice(row, row + 1))
                except TrainingError as own:
                    if type(own.__cause__) is type(cause):
                        episode = _describe(samples[row], responses[row])
                        raise TrainingError(f"{own}\nIt did so for {episode}.") from own.__cause__
            raise

    def _value(self, sample: Any, name: str) -> Any:
        if name in self._constants:
            return self._constants[name]
        columns = sample["columns"]
        return columns.get(name, next((columns[own] for own in columns if column_key(own) == column_key(name)), None))


def _resolved(source: Any) -> Any:
    """Check one reward, and look it up if it is the name of a function."""
    if not (callable(source) or isinstance(source, str | os.PathLike)):
        raise ConfigError(
            f"reward must be a function, a model or a name, not a {type(source).__name__}. "
            "from_pretrained returns (model, args)."
        )
    if isinstance(source, type):
        raise ConfigError(f"reward is the class {source.__name__}. Pass an instance, such as {source.__name__}().")
    if isinstance(source, nn.Module) and hasattr(source, "from_pretrained") and not isinstance(source, BaseModel):
        raise ConfigError("reward is a transformers model. Pass its name or folder, or call it in a function.")
    return REWARD_FUNCTIONS.get(source, source) if isinstance(source, str) else source


def _frozen_model(source: BaseModel | str | os.PathLike[str], policy: BaseModel) -> BaseModel:
    if isinstance(source, BaseModel):  # a copy, so that the engine leaves the caller's model as it is
        return ownership.copy_with(source, {p: copy_on_write.alias(p, False) for p in source.parameters()})
    try:
        model = roles.load_model(source, model_parallel_size=policy.transformer.parallel_group.size)
    except ModelNotFoundError as error:
        hint = did_you_mean(str(source), REWARD_FUNCTIONS)
        raise ConfigError(
            f"reward: {error} For a function, use @sat.rlhf.register_reward and --import FILE.py.{hint}"
        ) from None
    return model.requires_grad_(False)


def _numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name}_{number}"


def _describe(sample: Any, response: str) -> str:
    return f"the prompt {sample['prompt']!r:.200} and the response {response!r:.200} ({sample['place']})"
