"""Decoders that transformers has saved as sequence classifiers, which is how most reward models are published."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from sat.model.base_model import BaseModel
from sat.model.mixins import ScoreHeadMixin
from sat.model.pretrained import loading
from sat.resources import locate

_HEAD = "score.weight"


class PublishedScoreMixin(ScoreHeadMixin):
    """Its model reads a text as transformers gives it: with no end token added."""

    def __init__(self, hidden_size: int, label_names: Sequence[str], problem_type: str | None) -> None:
        super().__init__(hidden_size, len(label_names), "last", bias=False, label_names=label_names)
        self.problem_type = problem_type


def load_role(name: str | os.PathLike[str], **changes: Any) -> BaseModel:
    """`from_pretrained` in the stored type. Such a classifier gets its head as the mixin `score`."""
    folder = locate(name)  # once, since it may ask the hub
    stored = loading.open_checkpoint(folder)
    if stored.hugging_face is None or _HEAD not in stored.shards[0]:
        return loading.from_pretrained(None, folder, overwrite_args=changes, dtype="auto")[0]
    changes |= {"tie_word_embeddings": True}  # it has no language head
    model = loading.from_pretrained(None, folder, overwrite_args=changes, dtype="auto", _elsewhere=(_HEAD,))[0]
    weight, config = stored.shards[0][_HEAD].read(), stored.folder.config
    names = [(config.get("id2label") or {}).get(str(number), str(number)) for number in range(len(weight))]
    model.add_mixin("score", head := PublishedScoreMixin(model.config.hidden_size, names, config.get("problem_type")))
    with torch.no_grad():
        head.linear.weight.copy_(weight)
    return model
