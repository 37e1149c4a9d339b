"""`task: dpo`, direct preference optimisation: training a policy on comparisons, without a reward model."""

import itertools
from typing import Any

import torch

from sat.data_utils.chat_sources import uses_chat_template
from sat.data_utils.conversations import SIDES, read_pair
from sat.data_utils.samples import IGNORED
from sat.model.base_model import BaseModel
from sat.rlhf import roles
from sat.rlhf.config import DPOConfig
from sat.rlhf.maths import dpo_loss
from sat.rlhf.pairs import Batch, PairsTask, mean_over_pairs, ranking_metrics


class DPOTask(PairsTask):
    """Raises the chosen answer's log-probability over the rejected one's, both relative to a frozen reference model."""

    name = "dpo"
    takes_tokens_on_host = True
    config_class = DPOConfig
    extra_model_settings = ("reference_model",)

    def prepare_model(self, model: BaseModel) -> list[str]:
        roles.check_continues_text(model, "policy")
        return []

    def trains_on_chats(self, model: BaseModel) -> bool:
        return uses_chat_template(self.config.train_data, model.tokenizer, lambda record: read_pair(record)[0])

    def add_models(self, model: BaseModel) -> None:
        roles.add_reference(self, model, shares=True)

    def collate(self, samples: list[Any], count: int) -> Batch:
        """Add a row for each sequence that scores a side's earlier turns, and in "owners" the row of that side."""
        rows, owners = [sample[side] for side in SIDES for sample in samples], []
        for owner, (side, sample) in enumerate(itertools.product(SIDES, samples)):
            for row in sample.get("earlier", {}).get(side, ()):
                rows.append(row)
                owners.append(owner)
        if self.config.stages > 1:  # a pipeline needs one shape for all batches, so add rows with nothing to score
            most = max(getattr(dataset, "most_earlier", 0) for dataset in self.datasets["train"])
            missing = most * len(samples) - len(owners)
            rows += [{"input_ids": [self.pad_token_id], "labels": [IGNORED]}] * missing
            owners += [0] * missing
        batch = self.collate_rows(rows, len(samples), count)
        return batch | {"owners": torch.tensor(owners)} if owners else batch

    def prepare_batch(self, batch: Batch) -> Batch:
        """Add the reference model's log-probabilities, as "reference" [2, pairs]."""
        reference = self.extra_models["reference"]
        return batch | {"reference": self.run.infer(lambda _, data: _answer_log_probs(reference, data), batch)}

    def loss(self, model: BaseModel, batch: Batch) -> tuple[torch.Tensor, dict[str, Any]]:
        config, real = self.config, batch["real"]
        log_probs = _answer_log_probs(model, batch)
        losses, rewards = dpo_loss(log_probs, batch["reference"], config.beta, config.label_smoothing)
        metrics = ranking_metrics(rewards, real) | {"chosen_reward": mean_over_pairs(rewards[0].detach(), real)}
        return (losses * real).sum(), metrics


def _answer_log_probs(model: BaseModel, batch: Batch) -> torch.Tensor:
    """Return the log-probability of each whole answer: [2, pairs], the chosen first."""
    per_token = model.log_probs(batch["input_ids"], batch["labels"], attention_mask=batch["attention_mask"])
    per_row, sides = per_token.sum(1), 2 * len(batch["real"])
    if "owners" in batch:
        per_row = per_row[:sides].index_add(0, batch["owners"], per_row[sides:])
    return per_row.view(2, -1)
