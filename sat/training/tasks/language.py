"""`task: lm`, which trains a model to predict the next token, and the base class of every task on token ids."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from sat.data_utils import collate, language_samples
from sat.data_utils.chat_sources import uses_chat_template
from sat.data_utils.conversations import read_conversation
from sat.data_utils.packing import PackedSamples, join_samples, split_row
from sat.errors import ConfigError, listing
from sat.hooks.marks import promises
from sat.images import ImageInput
from sat.model.base_model import BaseModel
from sat.model.fast_paths import undeclared_for_packing
from sat.model.image_tokens import image_input_of
from sat.model.loss import IGNORED, log_probs_and_hits, loss_terms
from sat.training.config import LanguageConfig, TrainConfig
from sat.training.packing_trial import PackingTrial
from sat.training.task import Task
from sat.training.utilisation import ModelFlops

#: `input_ids` and `attention_mask` [batch, length], padded on the right, and `labels`. If its rows hold several
#: documents, it also has `document_ids`. If they have images, it has `image` and `image_mask`.
Batch = dict[str, torch.Tensor]
#: The second is for a model that reads images, one of which may take over a thousand tokens.
_DEFAULT_SEQ_LENGTH, _DEFAULT_WITH_IMAGES = 1024, 4096


def seq_length_for(model: BaseModel, config: TrainConfig) -> int:
    """Return the config's `seq_length`, or else the default for this model. Raises if the model takes fewer tokens."""
    context = model.longest_input()
    default = _DEFAULT_SEQ_LENGTH if image_input_of(model) is None else _DEFAULT_WITH_IMAGES
    length = config.seq_length or min(context or default, default)
    if context and length > context:
        raise ConfigError(f"seq_length is {length}, but the model takes at most {context} tokens. Lower it.")
    return length


class TextTask(Task):
    """A task whose samples are dicts with `input_ids` and `labels`. It pads them into batches, and counts tokens.

    By the time that `dataset` is called, `seq_length`, `eos_token_id` and `pad_token_id` are set.
    """

    def open_data(self, model: BaseModel) -> None:
        self.seq_length = seq_length_for(model, self.config)
        eos = model.config.eos_token_id
        if eos is None:
            eos = getattr(model.tokenizer, "eos_token_id", None)
        self.eos_token_id = eos[0] if isinstance(eos, tuple) else eos
        pads = (model.config.pad_token_id, getattr(model.tokenizer, "pad_token_id", None), 0)
        self.pad_token_id = next(pad for pad in pads if pad is not None and 0 <= pad < model.config.vocab_size)
        super().open_data(model)

    def collate(self, samples: list[Any], count: int) -> Batch:
        length = self.seq_length if self.config.stages > 1 else None  # a pipeline needs one shape for all batches
        batch = collate(samples, self.pad_token_id, length)
        batch["labels"][count:] = IGNORED
        return batch

    def tokens(self, batch: Batch) -> int:
        is_real = (batch["labels"] != IGNORED).view(len(batch["labels"]), -1).any(1)
        return int(batch["attention_mask"][is_real].sum())


class _Batching(Enum):
    """How `task: lm` lays out the documents of a micro-batch. The loss and the gradients are the same in each."""

    #: Each has a row of its own, with padding.
    PADDED = auto()
    #: They stay in the rows that the dataset packed them into.
    PACKED = auto()
    #: All are in one row, with no padding.
    FLAT = auto()


class LanguageTask(TextTask):
    """Next-token prediction, on plain text or on prompts with responses. Every labelled token has the same weight."""

    name = "lm"
    config_class = LanguageConfig
    #: It passes a batch's `document_ids` to the model. A subclass with methods of its own must declare this again, or
    #: it gets one document in each row.
    supports_packing = True
    takes_tokens_on_host = True

    #: The code in the model that has not declared `supports_packing`, and the trial that it needs for packed data.
    _undeclared: Sequence[str] = ("the model",)
    _trial: PackingTrial | None = None
    _flops: ModelFlops | None = None
    #: Chosen before the first step. Until then batches are padded.
    _batching: _Batching | None = None
    #: The `image` for a batch that has none, if ranks must all run the tower.
    _no_image: torch.Tensor | None = None

    def prepare_model(self, model: BaseModel) -> list[str]:
        if model.part_names and model.predicts_tokens:
            raise ConfigError(
                f"{type(model).__name__} is an encoder-decoder, so task: lm is not for it. Set task: seq2seq."
            )
        if model.part_names or not model.predicts_tokens or model.config.is_decoder:
            raise ConfigError(f"task: lm trains a model that continues text, and {type(model).__name__} is none.")
        return []

    def change_image_processor(self, model: BaseModel) -> None:
        """Apply the config's `image_processor`. The model is saved with it, and so is used as it was trained."""
        changes = getattr(self.config, "image_processor", None)
        if not changes:
            return
        if image_input_of(model) is None or model.image_processor is None:
            raise ConfigError(f"image_processor is set, but this {type(model).__name__} has none for chats. Remove it.")
        model.image_processor = model.image_processor.with_settings(**changes)

    def trains_on_chats(self, model: BaseModel) -> bool:
        read = partial(read_conversation, key=self.config.data_key, images=image_input_of(model) is not None)
        return uses_chat_template(self.config.train_data, model.tokenizer, read)

    def dataset(self, source: str, share: tuple[float, float], model: BaseModel) -> Any:
        return language_samples(
            source,
            seq_length=self.seq_length,
            vocab_size=model.config.vocab_size,
            tokenizer=model.tokenizer,
            eos_token_id=self.eos_token_id,
            packing=self.config.packing,
            isolate_documents=self.config.isolate_documents,
            key=self.config.data_key,
            stride=self.config.stride,
            share=share,
            image_input=image_input_of(model),
        )

    def open_data(self, model: BaseModel) -> None:
        self.change_image_processor(model)
        super().open_data(model)
        image_input = image_input_of(model)
        if image_input is not None and image_input.processor is not None and dist.is_initialized():
            self._no_image = _padding_tile(image_input)
        # The model is looked at now, before an engine shards it and adds code of its own.
        self._undeclared = undeclared_for_packing(model)
        self._flops = ModelFlops.of(model)
        self._trial = PackingTrial(model, self.seq_length) if self.has_packed_data else None

    @property
    def has_packed_data(self) -> bool:
        """Whether any of the data has rows of several documents, which must not see each other."""
        return any(isinstance(dataset, PackedSamples) for part in self.datasets.values() for dataset in part)

    def reached(self, step: int) -> None:
        if self._batching is None:
            self._batching = self._choose_batching()

    def _choose_batching(self) -> _Batching:
        """Choose the layout with the least padding in which the documents are sure not to affect each other.

        Code that declares `supports_packing` is trusted. Other code is tried first, and only if the data is packed.
        """
        is_task_declared = promises(self, "supports_packing")
        # A pipeline needs one shape for all batches, and compiled attention costs the square of a row's length.
        keeps_rows = self.config.stages > 1 or self.config.compile
        if is_task_declared and not self._undeclared:
            return _Batching.PACKED if keeps_rows else _Batching.FLAT
        if self._trial is None:  # the data is not packed
            return _Batching.PADDED

        if not is_task_declared and type(self).collate is not LanguageTask.collate:
            raise ConfigError(
                f"{type(self).__name__} has a collate of its own, which would get rows of several documents. Keep them "
                "apart with document_ids and declare supports_packing = True, or set packing to false."
            )
        if not is_task_declared:
            fault = f"{type(self).__name__} does not declare supports_packing = True, so it may ignore document_ids"
        elif self._trial.passes(self.run):
            self.run.say(f"A trial showed that packed documents stay apart under {listing(self._undeclared, 3)}.")
            return _Batching.PACKED
        else:
            fault = (
                f"a trial could not show that packed documents stay apart under {listing(self._undeclared, 3)}. "
                "If check_mixin passes, declare supports_packing = True"
            )
        if self.config.stages > 1:
            raise ConfigError(f"A pipeline cannot train on this packed data: {fault}. Or set packing to false.")
        self.run.say(f"Warning: each batch is unpacked and padded, which takes more time and memory: {fault}.")
        return _Batching.PADDED

    def collate(self, samples: list[Any], count: int) -> Batch:
        batch = self._laid_out(samples, count)
        # Ranks gather the tower's shards and reduce its gradients together, so none may skip it.
        if self._no_image is not None and "image" not in batch:
            batch |= {"image": self._no_image, "image_mask": torch.zeros_like(batch["input_ids"], dtype=torch.bool)}
        return batch

    def _laid_out(self, samples: list[Any], count: int) -> Batch:
        if self._batching is _Batching.PACKED:
            return super().collate(samples, count)
        documents = [document for sample in samples[:count] for document in split_row(sample)]
        needs_padding = len({len(document["input_ids"]) for document in documents}) > 1
        if self._batching is _Batching.FLAT and needs_padding:
            return super().collate([join_samples(documents)], 1)
        fillers = [split_row(sample)[0] for sample in samples[count:]]
        return super().collate(documents + fillers, len(documents))

    def weight(self, batch: Batch) -> float:
        return int((batch["labels"][:, 1:] != IGNORED).sum())

    def flops(self, batch: Batch) -> float:
        if self._flops is None or not isinstance(batch, dict) or "attention_mask" not in batch:
            return 0  # a subclass has data or batches of its own
        documents, lengths = batch.get("document_ids", batch["attention_mask"]), []
        for numbers, real, labels in zip(documents, batch["attention_mask"], batch["labels"], strict=True):
            if (labels != IGNORED).any():
                lengths += numbers[real.bool()].unique_consecutive(return_counts=True)[1].tolist()
        return self._flops.count(lengths, int((batch["labels"][:, 1:] != IGNORED).sum()))

    def mask_and_keywords(self, model: BaseModel, batch: Batch) -> tuple[torch.Tensor | None, dict[str, Any]]:
        """Return the attention mask, if the model needs one, and the further keywords to call it with on a batch."""
        # Padding is on the right and has no labels, so a causal model needs no mask. A router's balancing loss does.
        mask = batch["attention_mask"] if loss_terms(model) or not model.config.is_causal else None
        return mask, _keywords_of(batch)

    def loss(self, model: BaseModel, batch: Batch) -> tuple[torch.Tensor, dict[str, Any]]:
        mask, keywords = self.mask_and_keywords(model, batch)
        mean = model.loss(batch["input_ids"], batch["labels"], attention_mask=mask, **keywords)
        return mean * (batch["labels"][:, 1:] != IGNORED).sum(), {}

    def evaluate(self, model: BaseModel, batch: Batch) -> dict[str, Any]:
        ids, labels, mask = batch["input_ids"], batch["labels"], batch["attention_mask"]
        log_probs, hits = log_probs_and_hits(model, ids, labels, mask, _keywords_of(batch))
        return {"weight": self.weight(batch), "loss": -float(log_probs.sum()), "accuracy": float(hits.sum())}

    def summarise(self, results: list[dict[str, Any]]) -> dict[str, float]:
        metrics = super().summarise(results)
        if metrics:
            metrics["perplexity"] = math.exp(min(metrics["loss"], 700))  # `exp` overflows a little above 700
        return metrics


def _keywords_of(batch: Batch) -> dict[str, Any]:
    """Return the model's keywords for a batch's packed documents and its images, if it has any."""
    return {name: batch[name] for name in ("document_ids", "image", "image_mask") if name in batch}


def _padding_tile(image_input: ImageInput) -> torch.Tensor:
    """Return an `image` [1, 1, channels, height, width] of zeros, which the tower reads but which fills no token."""
    from PIL import Image

    return torch.zeros_like(image_input.pixels([Image.new("RGB", (1, 1))])[:1])[None]
