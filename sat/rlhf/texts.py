"""PPO's use of plain text: the pretraining loss that it mixes in, and the perplexity that it watches."""

import math
from itertools import chain
from typing import Any

import torch

from sat.errors import ConfigError
from sat.model.base_model import BaseModel
from sat.rlhf.ppo_config import PPOConfig
from sat.training.batches import in_step
from sat.training.run import Run
from sat.training.tasks.language import LanguageConfig, LanguageTask

_LENGTH = 128


def open_text(sources: Any, config: PPOConfig, model: BaseModel) -> LanguageTask | None:
    """The language task on these sources, as its training data."""
    if not sources:
        return None
    length = config.text_length or min(_LENGTH, model.longest_input() or _LENGTH)
    if length > (context := model.longest_input() or length):
        raise ConfigError(f"text_length is {length}, but the model's context is {context}. Lower it.")
    same = ("seed", "gradient_accumulation_steps", "pipeline_parallel_size", "layers_per_stage")
    settings: dict[str, Any] = {key: getattr(config, key) for key in same} | {"batch_size": config.ptx_batch_size}
    task = LanguageTask(LanguageConfig(train_data=sources, seq_length=length, **settings))
    task.open_data(model)
    return task


def perplexity(text: LanguageTask, model: BaseModel, samples: int, run: Run) -> float:
    """Of the same samples each time."""
    totals = torch.zeros(2, dtype=torch.float64, device=run.layout.device)
    for batch in chain.from_iterable(in_step(text.evaluation_batches("train", samples, run.layout), run.layout)):
        totals[0] += run.infer(lambda _, data: -model.log_probs(**data).sum(), batch.data)
        totals[1] += text.weight(batch.data)
    loss, count = run.layout.data.all_reduce(totals).tolist()
    return math.exp(min(loss / max(count, 1), 700))
