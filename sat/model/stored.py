"""A checkpoint folder of either layout, seen in our terms: a class, settings, a manifest and whole tensors."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from sat.checkpoint.folders import Folder, HuggingFaceFolder, SatFolder
from sat.checkpoint.hugging_face import HuggingFaceFormat
from sat.checkpoint.manifest import Manifest
from sat.checkpoint.naming_rules import specs_by_name
from sat.checkpoint.reshard import check_replicas, merged
from sat.checkpoint.source import LazyTensor, TensorSource
from sat.checkpoint.writer import stored_specs
from sat.config import TransformerConfig
from sat.errors import CheckpointError, ConfigError, did_you_mean, listing
from sat.model.registry import HUGGING_FACE_TYPES, model_registry
from sat.sharding import ShardSpec

if TYPE_CHECKING:
    from sat.model.base_model import BaseModel

WORD_TABLE = "transformer.word_embeddings.weight"


class Stored:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.config_file: Path = folder.config_file

    @property
    def place(self) -> str:
        return str(self.folder.root)

    @cached_property
    def manifest(self) -> Manifest | None:
        return self.folder.manifest if isinstance(self.folder, SatFolder) else None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The content of `model_config.json`, or what that would be."""
        if isinstance(self.folder, SatFolder):
            return dict(self.folder.config)
        kind = self.folder.config.get("model_type")
        if not isinstance(kind, str) or kind not in HUGGING_FACE_TYPES:
            raise CheckpointError(
                f"{self.config_file} has the model_type {kind!r}, which sat does not implement."
                f"{did_you_mean(str(kind), HUGGING_FACE_TYPES)} It reads: {listing(sorted(HUGGING_FACE_TYPES), 40)}."
            )
        cls = model_registry.get(HUGGING_FACE_TYPES[kind], "sat")
        settings = cls.hugging_face.read_config(self.folder.config, str(self.config_file))
        return {"model_class": cls.__name__, **cls.architecture_defaults, **settings}

    @property
    def class_name(self) -> str:
        name = self.settings.get("model_class")
        if not isinstance(name, str):
            raise CheckpointError(
                f'{self.config_file} names no class. Add "model_class", or call that class\'s from_pretrained.'
            )
        return name

    @property
    def class_is_known(self) -> bool:
        try:
            return self.model_class() is not None
        except CheckpointError:
            return False

    def model_class(self) -> "type[BaseModel]":
        name, module = self.class_name, "sat" if isinstance(self.folder, HuggingFaceFolder) else None
        recipe = self.manifest.model if self.manifest else {}
        if str(recipe.get("class")).rpartition(".")[2] == name:  # unless the user has edited the config
            name, module = recipe["class"], str(recipe.get("module"))
        try:
            return model_registry.get(name, module)
        except CheckpointError as error:
            raise CheckpointError(f"{self.config_file}: {error}") from None

    @cached_property
    def hugging_face(self) -> HuggingFaceFormat | None:
        return self.model_class().hugging_face if isinstance(self.folder, HuggingFaceFolder) else None

    @cached_property
    def shards(self) -> list[TensorSource]:
        """Under our names."""
        if isinstance(self.folder, SatFolder):
            ties = self.manifest.ties if self.manifest else {}
            return [{name: t for name, t in shard.items() if name not in ties} for shard in self.folder.shards]
        assert self.hugging_face is not None
        return [self.hugging_face.names.to_ours(self.folder.tensors)]

    @cached_property
    def ties(self) -> dict[str, str]:
        """The names that are not stored, because they stand for another."""
        if self.hugging_face is None or not self.settings.get("tie_word_embeddings"):
            return self.manifest.ties if self.manifest else {}
        [head], table = self.hugging_face.names.to_ours({"lm_head.weight": LazyTensor.of(torch.empty(0))}), WORD_TABLE
        return {head: table} if head not in self.shards[0] and table in self.shards[0] else {}

    def specs_by_name(self) -> dict[str, ShardSpec | None]:
        """What SwissArmyTransformer's naming tells of the stored tensors."""
        try:
            config = TransformerConfig(
                **{k: v for k, v in self.settings.items() if k in TransformerConfig.field_names()}
            )
        except ConfigError as error:
            raise ConfigError(f"{self.config_file}: {error}") from None
        return specs_by_name(self.shards[0], config, str(self.settings.get("model_class")))

    def whole_tensors(self, specs: Mapping[str, ShardSpec], names: set[str] | None = None) -> dict[str, LazyTensor]:
        """`specs` serve when there is no manifest. Only `names`, if given, need be right."""
        weights_format = self.manifest.weights_format if self.manifest else "pt"
        specs = stored_specs(self.manifest.specs if self.manifest else specs, weights_format)
        whole = merged(self.shards, specs, self.place)
        check_replicas(
            [{k: t for k, t in shard.items() if names is None or k in names} for shard in self.shards],
            specs,
            self.place,
        )
        return whole

    def describe(self, name: str) -> str:
        """A tensor's name, with the one that it has in the file if that differs."""
        theirs = self.hugging_face.names.their_name(name) if self.hugging_face else None
        return name if theirs is None else f"{name} ({theirs})"
