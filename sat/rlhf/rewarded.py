"""The base class of the on-policy tasks that learn from a reward: the rewards, the reference, and samples.md."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from sat.errors import ConfigError
from sat.files import write_text
from sat.model.base_model import BaseModel
from sat.ops.quantized import rounds_inputs
from sat.rlhf import roles
from sat.rlhf.config import RewardedConfig
from sat.rlhf.episode_batches import Batch
from sat.rlhf.on_policy import OnPolicyTask
from sat.rlhf.reward_functions import Prompt, Response
from sat.rlhf.rewards import Rewards
from sat.rlhf.rollouts import Rollouts
from sat.training import MicroBatch

_SAMPLES_FILE = "samples.md"


class RewardedTask(OnPolicyTask):
    """An on-policy task whose rollouts have a `score` and, if it measures KL, `reference_log_probs`."""

    config: RewardedConfig
    progress_metrics: ClassVar[tuple[str, ...]] = ("reward", "kl")
    output_files = (_SAMPLES_FILE,)

    def __init__(self, config: RewardedConfig) -> None:
        super().__init__(config)
        #: Set it to False if the algorithm measures no KL. There is then no reference model.
        self.needs_reference = True
        self.reference: BaseModel | None = None
        self._rewards: Any = None
        #: The responses and scores under "Before" in samples.md. They never change, so they are sampled once.
        self._before: list[list[Any]] | None = None

    # The models and the data

    def set_reward(self, reward: Any) -> None:
        self._rewards = Rewards(reward, self.config)

    def prepare_model(self, model: BaseModel) -> list[str]:
        if self._rewards is None and self.config.reward:
            self.set_reward(self.config.reward)
        return super().prepare_model(model)

    def wanted_columns(self) -> Collection[str] | None:
        return () if self._rewards is None else self._rewards.wanted_columns

    def open_data(self, model: BaseModel) -> None:
        super().open_data(model)
        if not self.stop_tokens and (self.config.missing_eos_penalty or self.config.missing_eos_score is not None):
            raise ConfigError("The model has no end token, so no response could end. Set stop_token.")
        if self._rewards is not None:  # `sat data` also shows a config whose reward is passed in Python
            self._rewards.match_columns([dataset for part in self.datasets.values() for dataset in part])

    def add_models(self, model: BaseModel) -> None:
        if self._rewards is None:
            raise ConfigError(
                f"task: {self.name} needs a reward: set it to a model or a registered function, or pass reward=."
            )
        super().add_models(model)
        if self.needs_reference:
            self.reference = roles.add_reference(self, model, self.config.shares_backbone)
        self.add_algorithm_models()
        self._rewards.add_models(self, model)

    def add_algorithm_models(self) -> None:
        """Add the algorithm's own extra models, such as a critic. `policy` and `reference` are set by now."""

    # A round

    def updates(self, batches: list[MicroBatch]) -> Iterator[list[MicroBatch]]:
        if self.reference is None and batches[0].data.start == 0:  # only now is the policy still as it began
            self._sample_before(self.policy)
        return super().updates(batches)

    def token_columns(self, policy: BaseModel, batch: Batch, for_training: bool) -> dict[str, Tensor]:
        columns = self.reference_columns(batch)
        if self.recomputes_log_probs(policy):
            columns["log_probs"] = self.infer_log_probs(policy, batch)
        return columns

    def reference_columns(self, batch: Batch) -> dict[str, Tensor]:
        return {} if self.reference is None else {"reference_log_probs": self.infer_log_probs(self.reference, batch)}

    def recomputes_log_probs(self, policy: BaseModel) -> bool:
        """Return whether the sampled tokens' log-probabilities are taken again, in a pass over the whole episode.

        In low precision a cached step rounds differently from such a pass, so the first update's ratio would not be 1.
        """
        if self.config.recompute_log_probs is not None:
            return self.config.recompute_log_probs
        return self.config.bf16 or self.config.fp16 or rounds_inputs(policy)

    def episode_columns(self, rollouts: Rollouts, samples: list[Any], num_real: int, seed: int) -> dict[str, Tensor]:
        config, columns = self.config, self._rewards.score(self, samples, rollouts.texts, num_real, seed)
        score = columns["score"]
        if config.missing_eos_score is None:
            return columns | {"score": torch.where(rollouts["ended"], score, score - config.missing_eos_penalty)}
        return columns | {"score": torch.where(rollouts["ended"], score, config.missing_eos_score)}

    def scores_by_group(self, rollouts: Rollouts) -> Tensor:
        """Return a round's scores as [groups, episodes], to be compared within each group."""
        return self._rewards.with_exact_ties(rollouts, self.group_size).view(-1, self.group_size)

    # samples.md

    def illustrate(self, step: int) -> None:
        """Write samples.md: a few prompts, each with a response from before training and one from now."""
        if self.reference is not None:
            self._sample_before(self.reference)
        folder = self.run.folder
        if folder is None or not self.config.samples:
            return
        earlier = "The policy at the start" if self.reference is None else "The reference"
        title = f"{earlier}, and the policy after round {step}, with the same random numbers."
        table = _samples_table(title, self._before or [], self._table_rollouts(self.policy))
        self.run.layout.world.on_first(lambda: write_text(folder / _SAMPLES_FILE, table))
        if step == self.run.steps:
            self.run.say(table)

    def _sample_before(self, model: BaseModel) -> None:
        if self._before is None and self.run.folder is not None and self.config.samples:
            before = self._table_rollouts(model)
            texts, scores = map(_transcript, before.texts), before["score"].tolist()
            self._before = [list(row) for row in zip(before.queries, texts, scores, strict=True)]

    def _table_rollouts(self, model: BaseModel) -> Rollouts:
        samples = self.fixed_prompts("valid" if "valid" in self.streams else "train", self.config.samples)
        return self.roll_out(model, samples, "table", for_training=False)

    def state_dict(self) -> dict[str, Any]:
        return {} if self.needs_reference else {"samples_before": self._before}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.needs_reference and "samples_before" in state:
            raise ConfigError(
                "This run has kept no reference model, because its kl_coef was 0. Leave that at 0, or name the run's "
                "folder as the model of a new run, which measures the KL from there."
            )
        self._before = state.get("samples_before")


def _samples_table(title: str, before: list[list[Any]], after: Rollouts) -> str:
    """`before` has the query, the response and the score of each row. A resumed run may show prompts that it lacks."""
    lines = [title, "", "| Prompt | Before | Reward | After | Reward |", "|---|---|---|---|---|"]
    for row, prompt in enumerate(after.prompts):
        query, text, score = before[row] if row < len(before) else (None, "", 0)
        earlier = [_table_cell(text), f"{score:.2f}"] if query == after.queries[row] else ["", ""]
        now = [_table_cell(_transcript(after.texts[row])), f"{float(after['score'][row]):.2f}"]
        cells = [_table_cell(prompt), *earlier, *now]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _transcript(response: Response) -> str:
    """Return the text of a response. If it has several turns, show each after its role, with its tool calls."""
    if len(response.messages) == 1:
        return str(response)
    words = []
    for message in response.messages:
        words += [f"{message['role']}:", message["content"]]
        for call in message.get("tool_calls", ()):
            words.append(f"{call['function']['name']}({json.dumps(call['function']['arguments'], ensure_ascii=False)})")
    return " ".join(filter(None, words))


def _table_cell(content: Prompt) -> str:
    """Escape text for a Markdown table, so that nothing a model writes becomes markup, a link or a terminal code."""
    if not isinstance(content, str):
        content = " ".join(f"{turn['role']}: {turn.get('content') or ''}" for turn in content)
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in content.strip())
    return re.sub(r"[\\`*_\[\]<>&|~$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", text)
