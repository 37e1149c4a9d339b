"""`task: classify`, which trains a classifier of texts or of images, or a linear probe on a frozen ViT."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from sat import copy_on_write
from sat.data_utils import holds_images, labelled_samples, read_image_classes, read_label_names
from sat.data_utils.labels import distinct_names, match_classes
from sat.data_utils.sources import find_files
from sat.errors import ConfigError, DataError, listing
from sat.model.base_model import BaseModel
from sat.model.loss import IGNORED
from sat.model.mixins import ScoreHeadMixin
from sat.model.mixins.targets import innermost
from sat.model.official.mae_model import MAE
from sat.model.official.vit_model import PatchConfig, ViTModel
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.settings import for_config
from sat.ops.precision import at_least_fp32
from sat.training.config import ClassifyConfig, TrainConfig
from sat.training.passages import Passage
from sat.training.task import Task
from sat.training.tasks.images import Batch, ImageTask, check_encoder_transfer, load_at_image_size
from sat.training.tasks.language import TextTask
from sat.transfers import send

#: The number of images from which a probe takes the mean and the standard deviation of its features.
_PROBE_SAMPLES = 1024


class ClassifierTask(Task):
    """The base class for texts and images: it settles the classes, fits the model's head to them, and has the loss."""

    config_class: ClassVar[type[TrainConfig]] = ClassifyConfig
    #: The kind of data, for messages, and the settings that only the other kind has.
    data_kind: ClassVar[str]
    unused_settings: ClassVar[tuple[str, ...]]
    #: The values of the model's `task_head` that classify this kind of data. A new head is of the first.
    task_heads: ClassVar[tuple[str, ...]]
    #: The model's setting that has the number of classes.
    num_classes_setting: ClassVar[str]

    def __init__(self, config: ClassifyConfig) -> None:
        super().__init__(config)
        for key in self.unused_settings:
            if getattr(config, key) != getattr(ClassifyConfig, key):
                raise ConfigError(f"{key} has no meaning for {self.data_kind}, which train_data holds. Leave it out.")
        #: The classes in order, if the config or the run that is resumed has fixed them.
        self._fixed_names: Sequence[str] | None = config.label_names

    def read_class_names(self) -> Sequence[str]:
        """Return the classes that occur in the training data."""
        raise NotImplementedError

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        """Return the model's logits for a batch: [batch, classes]."""
        raise NotImplementedError

    @cached_property
    def label_names(self) -> tuple[str, ...]:
        """The classes, in the order of the head's rows."""
        return tuple(self._fixed_names or self.read_class_names())

    def weight(self, batch: Batch) -> float:
        return int((batch["labels"] != IGNORED).sum())

    def loss(self, model: BaseModel, batch: Batch) -> tuple[torch.Tensor, dict[str, Any]]:
        logits, labels = self.logits(model, batch), batch["labels"]
        labels = send(labels, logits.device)
        accuracy = (logits.argmax(-1) == labels).sum() / (labels != IGNORED).sum().clamp(min=1)
        total = F.cross_entropy(at_least_fp32(logits), labels, ignore_index=IGNORED, reduction="sum")
        return total, {"accuracy": accuracy}

    def state_dict(self) -> dict[str, Any]:
        return {"label_names": self.label_names}

    def prepare_resume(self, state: Mapping[str, Any]) -> None:
        self._fixed_names = self._fixed_names or state.get("label_names")

    # A model's own classification head

    def _has_own_head(self, cls: type[BaseModel], settings: Mapping[str, Any]) -> bool:
        """Return whether `task_head` gives the classifier. A language model keeps its head, and gets a side head."""
        head = settings.get("task_head", getattr(cls.config_class, "task_head", None))
        return self.num_classes_setting in cls.head_settings and head != "causal_lm"

    def model_settings(self, cls: type[BaseModel], stored: Mapping[str, Any]) -> dict[str, Any]:
        if not self._has_own_head(cls, for_config(cls, stored)):
            return {}
        head = self._configured_head()
        if not self._adopt_head(stored):
            self._check_two_classes()
            return {"task_head": head, self.num_classes_setting: len(self.label_names), "label_names": self.label_names}
        # Whatever the head learnt before, it now picks one class.
        return {"problem_type": "single_label_classification"} if stored.get("problem_type") else {}

    def _configured_head(self) -> str:
        """Return the `task_head` to build. Raises if the settings under `model` contradict the data's classes."""
        given = self.config.model if isinstance(self.config.model, Mapping) else {}
        head, count, count_key = (
            given.get("task_head", self.task_heads[0]),
            len(self.label_names),
            self.num_classes_setting,
        )
        if head not in self.task_heads:
            raise ConfigError(
                f"model: task_head is {head!r}, but task: classify needs {self.task_heads[0]!r}. Leave it out."
            )
        if given.get(count_key, count) != count:
            raise ConfigError(
                f"model: {count_key} is {given[count_key]!r}, but there are {count} classes: "
                f"{listing(self.label_names)}. Leave it out, or name every class in label_names."
            )
        if given.get("label_names") and not self._adopt_classes(count, given["label_names"]):
            raise ConfigError(
                f"model: label_names differs from the classes {listing(self.label_names)}. Set it beside model instead."
            )
        return str(head)

    def load_stored_model(
        self, stored: StoredCheckpoint, changes: dict[str, Any], load: Callable[..., BaseModel]
    ) -> BaseModel:
        """Load the checkpoint, with a new head if its own does not have the data's classes."""
        cls = stored.model_class()
        settings = {**stored.settings, **changes}
        needs_new_head = self._has_own_head(cls, for_config(cls, settings)) and not self._adopt_head(settings)
        model = load(cls, changes, _renews_head=needs_new_head)
        has_weights = model.provenance.origin is not None  # `sat data` loads none
        if needs_new_head and has_weights and stored.settings.get("task_head") in self.task_heads:
            for name, parameter in model.named_parameters():
                is_classifier = name.startswith(cls.head_prefix) and name.split(".")[-2].endswith("classifier")
                if is_classifier and name in stored.shards[0]:
                    self._copy_known_rows(stored.settings.get("label_names"), stored.shards[0][name].read(), parameter)
        return model

    def _prepare_own_head(self, model: Any) -> list[str]:
        """Check that the model's own head has the classes, and store their names in it. Returns the head's path."""
        if not self._adopt_head(vars(model.config)):
            self._check_two_classes()
            raise ConfigError(
                f"The model has no head for the classes {listing(self.label_names)}. Load it with "
                f"task_head={self.task_heads[0]!r} and {self.num_classes_setting}={len(self.label_names)}."
            )
        model.config = dataclasses.replace(model.config, label_names=self.label_names)
        return [model.head_prefix.rstrip(".")]

    # Matching a head's classes with the data's

    def _adopt_head(self, settings: Mapping[str, Any]) -> bool:
        """Return whether a model with these settings has a classification head that `_adopt_classes` accepts."""
        if settings.get("task_head") not in self.task_heads:
            return False
        return self._adopt_classes(settings.get(self.num_classes_setting), settings.get("label_names"))

    def _adopt_classes(self, count: int | None, names: Sequence[str] | None) -> bool:
        """Return whether a head of `count` classes covers the data's. If so, its names become `label_names`."""
        # A version 1 run kept any head of the right size, and renamed its classes.
        if not names or self.version_1_step is not None:
            return count == len(self.label_names) > 1
        in_order = list(range(len(names)))
        matches = match_classes(self.label_names, names)
        are_numbers = match_classes(self.label_names, list(map(str, in_order))) == in_order
        if are_numbers and not all(str(name).isdecimal() for name in names):
            covers = True  # the data has class numbers, which mean the head's classes in order
        elif tuple(names) == self.label_names:  # the same names, even if one repeats
            covers = True
        elif self._fixed_names:
            covers = matches == in_order
        else:
            covers = None not in matches
        if covers:
            self.label_names = tuple(names)
        return covers

    def _check_two_classes(self) -> None:
        """Raise unless there are enough classes for a new head. An existing head may go on learning from just one."""
        if len(self.label_names) < 2:
            found = listing(self.label_names) or "none"
            raise ConfigError(f"To classify there must be two classes or more, but there is only {found}.")

    @torch.no_grad()
    def _copy_known_rows(self, old_names: Sequence[str] | None, old: torch.Tensor, new: torch.Tensor) -> None:
        """Copy the row of each class that an old head had too into the new head's weight or bias."""
        for row, old_row in enumerate(match_classes(self.label_names, old_names or ())):
            if old_row is not None:
                new[row] = old[old_row]


class ClassifyTask(ClassifierTask, TextTask):
    """Classifies texts, with a model's own classifier or with the side head `score` on a language model."""

    name = "classify"
    takes_tokens_on_host = True
    data_kind = "text"
    unused_settings = ("augment", "crop_area", "flip", "bad_images", "probe")
    task_heads = ("sequence_classification",)
    num_classes_setting = "num_labels"
    #: transformers' score head has no bias, so one with a bias cannot be exported. Version 1 runs gave theirs one.
    _new_head_has_bias = False

    @classmethod
    def for_config(cls, config: ClassifyConfig) -> Task:
        """Return the task for images if `train_data` holds any, and otherwise this one."""
        if cls is not ClassifyTask:
            return cls(config)
        if any(map(holds_images, config.train_data)):
            return ProbeTask(config) if config.probe else ImageClassifyTask(config)
        for source in config.train_data:
            if source.partition(":")[0] != "generated":
                find_files(source)  # this raises for a mistyped folder of images, which must not pass for text
        return cls(config)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"new_head_has_bias": self._new_head_has_bias}

    def prepare_resume(self, state: Mapping[str, Any]) -> None:
        super().prepare_resume(state)
        self._new_head_has_bias = state.get("new_head_has_bias", True)

    def read_class_names(self) -> Sequence[str]:
        return read_label_names(list(self.config.train_data), self.config.label_column)

    def load_stored_model(
        self, stored: StoredCheckpoint, changes: dict[str, Any], load: Callable[..., BaseModel]
    ) -> BaseModel:
        """Load the checkpoint. A decoder's `score` head is replaced too if it does not have the data's classes."""
        model = super().load_stored_model(stored, changes, load)
        old = dict(model.mixins.items()).get("score")
        if self._has_own_head(type(model), vars(model.config)) or not isinstance(old, ScoreHeadMixin):
            return model
        if self._adopt_classes(old.linear.out_features, old.label_names):
            return model
        model.del_mixin("score")
        new = self._add_score_head(model, old.pooling, self._new_head_has_bias or old.linear.bias is not None)
        self._copy_known_rows(old.label_names, old.linear.weight, new.linear.weight)
        if old.linear.bias is not None:
            self._copy_known_rows(old.label_names, old.linear.bias, new.linear.bias)
        origin = model.provenance.origin
        if origin is not None:  # the head no longer counts as loaded
            loaded = frozenset(name for name in origin.loaded if not name.startswith("mixins.score."))
            unused = (*origin.unused, "mixins.score")
            model.provenance.origin = dataclasses.replace(origin, loaded=loaded, unused=unused)
        return model

    def _add_score_head(self, model: BaseModel, pooling: str, bias: bool) -> ScoreHeadMixin:
        self._check_two_classes()
        names = self.label_names
        head = ScoreHeadMixin(model.config.hidden_size, len(names), pooling, bias, label_names=names)
        model.add_mixin("score", head)
        return head

    def prepare_model(self, model: BaseModel) -> list[str]:
        if self._has_own_head(type(model), vars(model.config)):
            return self._prepare_own_head(model)
        if isinstance(model.config, PatchConfig):
            raise DataError(
                f"{type(model).__name__} reads images, but train_data ({listing(self.config.train_data) or 'not set'}) "
                "holds no image. Name a folder of class folders, or generated-images."
            )
        if model.part_names or not model.predicts_tokens:
            raise ConfigError(f"task: classify reads text with one transformer, which {type(model).__name__} does not.")
        if "score" not in model.mixins:
            self._add_score_head(model, "last" if model.config.is_causal else "first", self._new_head_has_bias)
        head = model.mixins["score"]
        if not isinstance(head, ScoreHeadMixin):
            self._check_two_classes()
        elif self._adopt_classes(head.linear.out_features, head.label_names):
            head.set_argument("label_names", self.label_names)
        else:
            names = f" ({listing(head.label_names)})" if head.label_names else ""
            raise ConfigError(
                f"The model's head 'score' has {head.linear.out_features} classes{names}, but the data has "
                f"{listing(self.label_names)}. Set label_names, or call model.del_mixin('score') to get a new head."
            )
        return ["score"]

    def dataset(self, source: str, share: tuple[float, float], model: BaseModel) -> Any:
        if model.tokenizer is None:
            raise ConfigError("task: classify reads text, but the model has no tokenizer. Set tokenizer.")
        return labelled_samples(
            source,
            share=share,
            seq_length=self.seq_length,
            tokenizer=model.tokenizer,
            label_names=self.label_names,
            text_column=self.config.text_column,
            label_column=self.config.label_column,
        )

    def passages(self, sample: Any) -> list[Passage]:
        return [Passage(sample["input_ids"], title=f"label {self.label_names[sample['labels']]}")]

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        inputs = {key: value for key, value in batch.items() if key != "labels"}
        if self._has_own_head(type(model), vars(model.config)):
            return model(**inputs)[0]
        return model.side_heads(**inputs)["score"]


class ImageClassifyTask(ClassifierTask, ImageTask):
    """Classifies the images in class folders, with a ViT or with the encoder of an MAE's checkpoint."""

    data_kind = "images"
    unused_settings = ("text_column", "label_column")
    task_heads = ("classification", "distilled")
    num_classes_setting = "num_classes"

    def read_class_names(self) -> Sequence[str]:
        return read_image_classes(self.config.train_data)

    def class_folder_names(self) -> Sequence[str]:
        return self.label_names if self.config.label_names else distinct_names(self.label_names)

    def load_stored_model(
        self, stored: StoredCheckpoint, changes: dict[str, Any], load: Callable[..., BaseModel]
    ) -> BaseModel:
        if issubclass(stored.model_class(), MAE):
            check_encoder_transfer(stored, ViTModel, changes)
            return load_at_image_size(changes, partial(load, ViTModel, prefix="encoder.", _renews_head=True))
        _check_is_vit(stored.model_class())
        return load_at_image_size(changes, partial(super().load_stored_model, stored, load=load))

    def model_settings(self, cls: type[BaseModel], stored: Mapping[str, Any]) -> dict[str, Any]:
        _check_is_vit(cls)
        return super().model_settings(cls, stored)

    def prepare_model(self, model: Any) -> list[str]:
        _check_is_vit(type(model))
        head = self._prepare_own_head(model)
        self.set_up_processor(model)
        return head

    def collate(self, samples: list[Any], count: int) -> Batch:
        batch = super().collate(samples, count)
        labels = torch.tensor([sample["labels"] for sample in samples])
        return batch | {"labels": labels.masked_fill(~batch["real"], IGNORED)}

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        return model(self.processor.normalize(batch["pixels"]))[0]


def _check_is_vit(cls: type[BaseModel]) -> None:
    if not issubclass(cls, ViTModel):
        fix = "Save it, and name its folder as the model." if issubclass(cls, MAE) else "Name a ViT or an MAE."
        raise ConfigError(f"train_data holds images, which a ViT classifies, and {cls.__name__} is none. {fix}")


class ProbeTask(ImageClassifyTask):
    """A linear probe: only the head trains, on the standardised features of a frozen ViT.

    The features are the normalised hidden states of the leading tokens, before the final norm's weight and bias. For a
    head that also reads the mean of the patches, as DINOv2's does, that comes last. Without `augment` the features
    never change, so each image's are computed once.
    """

    resume_settings = ("probe",)
    changes_frozen = ("transformer.final_layernorm",)

    def __init__(self, config: ClassifyConfig) -> None:
        super().__init__(config)
        self._features_by_name: dict[Any, torch.Tensor] = {}

    def prepare_model(self, model: Any) -> list[str]:
        self._model = model
        head = super().prepare_model(model)
        if not isinstance(getattr(model.transformer, "final_layernorm", None), torch.nn.LayerNorm):
            raise ConfigError("A probe needs a final LayerNorm, which this model lacks. Use train_only: cls instead.")
        model.train_only(*head)
        return head

    def collate(self, samples: list[Any], count: int) -> Batch:
        return super().collate(samples, count) | {"names": [sample["name"] for sample in samples]}

    def prepare_batch(self, batch: Batch) -> Batch:
        """Replace the batch's pixels by their "features": [batch, leading tokens, width]."""
        batch = dict(batch)
        pixels, names, cache = batch.pop("pixels"), batch["names"], self._features_by_name
        if self.config.augment:
            return batch | {"features": self.run.infer(self._encode, pixels)}
        new_rows = [row for row, name in enumerate(names) if name not in cache]
        if new_rows:
            for row, features in zip(new_rows, self.run.infer(self._encode, pixels[new_rows]), strict=True):
                cache[names[row]] = features
        return batch | {"features": torch.stack([cache[name] for name in names])}

    def _encode(self, model: Any, pixels: torch.Tensor) -> torch.Tensor:
        last_layer = model(self.processor.normalize(pixels), output_hidden_states=True)[-1]
        norm, leading = model.transformer.final_layernorm, max(1, model.config.pre_len)
        hidden = F.layer_norm(last_layer["hidden_states"], norm.normalized_shape, eps=norm.eps)
        features = hidden[:, :leading]
        if innermost(model.mixins["cls"].classifier).in_features > hidden.size(-1):
            features = torch.cat([features, hidden[:, leading:].mean(1, keepdim=True)], 1)
        return features.to("cpu", copy=True)

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        norm = model.transformer.final_layernorm
        return model.transformer.head(batch["features"] * norm.weight + norm.bias, {})

    def reached(self, step: int) -> None:
        if step == 0:
            self._standardise_features()

    @torch.no_grad()
    def _standardise_features(self) -> None:
        """Give each feature a mean of 0 and a variance of 1, as the batch norm in the MAE paper's probe does.

        The correction is folded into the final norm, so that the model stays a plain ViT.
        """
        layout, stream, norm = self.run.layout, self.streams["train"], self._model.transformer.final_layernorm
        own = []
        for batch in self.read_batches(
            stream, range(min(_PROBE_SAMPLES, stream.epoch_size)), self.config.batch_size, layout
        ):
            prepared = self.prepare_batch(batch.data)
            own.append(prepared["features"][prepared["real"], 0])
        normalised = torch.cat(layout.data.gather_objects(torch.cat(own))).to(norm.weight)
        features = (normalised * norm.weight + norm.bias).float()
        variance, mean = torch.var_mean(features, 0, correction=0)
        std = (variance + 1e-6).sqrt()
        copy_on_write.overwrite(norm.weight, norm.weight / std)
        copy_on_write.overwrite(norm.bias, (norm.bias - mean) / std)
        for layer in self._model.mixins["cls"].children():
            if isinstance(layer, torch.nn.Linear):  # compensate, so that a head which was loaded gives the same logits
                copy_on_write.unshare(layer.bias)
                tokens = layer.in_features // len(mean)
                layer.bias.add_(layer.weight @ mean.repeat(tokens))
                layer.weight.mul_(std.repeat(tokens))
