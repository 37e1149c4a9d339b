"""What the tasks on token ids share."""

from typing import Any

import torch

from sat.data_utils import collate
from sat.errors import ConfigError
from sat.model.base_model import BaseModel
from sat.model.loss import IGNORED
from sat.training.tasks.task import Task

Batch = dict[str, torch.Tensor]
_DEFAULT_LENGTH = 1024


class TextTask(Task):
    def open_data(self, model: BaseModel) -> None:
        config, context = model.config, model.longest_input()
        self.seq_length = self.config.seq_length or min(context or _DEFAULT_LENGTH, _DEFAULT_LENGTH)
        if context and self.seq_length > context:
            raise ConfigError(
                f"seq_length is {self.seq_length}, but the model takes at most {context} tokens. Lower it."
            )
        ends = getattr(model.tokenizer, "eos_token_id", None) if config.eos_token_id is None else config.eos_token_id
        self.eos_token_id = ends[0] if isinstance(ends, tuple) else ends
        fillers = (config.pad_token_id, getattr(model.tokenizer, "pad_token_id", None), 0)
        self.pad_token_id = next(token for token in fillers if token is not None and 0 <= token < config.vocab_size)
        super().open_data(model)

    def collate(self, samples: list[Any], count: int) -> Batch:
        # A pipeline's stages agree on one shape at the start.
        batch = collate(samples, self.pad_token_id, self.seq_length if self.config.stages > 1 else None)
        batch["labels"][count:] = IGNORED
        return batch

    def tokens(self, batch: Batch) -> int:
        is_real = (batch["labels"] != IGNORED).view(len(batch["labels"]), -1).any(1)
        return int(batch["attention_mask"][is_real].sum())
