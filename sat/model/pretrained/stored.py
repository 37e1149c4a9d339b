"""A checkpoint folder of either layout, seen in our terms: a class, settings, a manifest and whole tensors."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from sat.checkpoint import version1_runs
from sat.checkpoint.folders import PEFT_CONFIG, Folder, HuggingFaceFolder, SatFolder
from sat.checkpoint.hf_config import HuggingFaceFormat
from sat.checkpoint.hf_names import NameMap
from sat.checkpoint.lazy_tensor import LazyTensor, TensorSource
from sat.checkpoint.manifest import Manifest
from sat.checkpoint.reshard import LLAMA_HEAD, check_replicas, merged, specs_by_name
from sat.checkpoint.writer import stored_specs
from sat.config import TransformerConfig
from sat.errors import CheckpointError, ConfigError
from sat.model.registry import class_for_model_type, model_registry
from sat.sharding import ShardSpec

#: The mixin's name for a PEFT adapter that is loaded together with its base.
ADAPTER_NAME = "lora"


class Stored:
    def __init__(self, folder: Folder, reads_weights: bool = True) -> None:
        self.folder, self._reads_weights = folder, reads_weights
        #: The caller's settings that decide where a Hugging Face tensor goes. Set before `names` is first read.
        self.layout: dict[str, Any] = {}
        self.config_file: Path = folder.config_file

    @property
    def place(self) -> str:
        return str(self.folder.root)

    @property
    def adapter(self) -> Path | None:
        """The folder, if a PEFT adapter lies beside its weights. transformers takes that for a part of the model."""
        has_adapter = isinstance(self.folder, HuggingFaceFolder) and (self.folder.root / PEFT_CONFIG).is_file()
        return self.folder.root if has_adapter else None

    @cached_property
    def manifest(self) -> Manifest | None:
        if not isinstance(self.folder, SatFolder) or self.folder.manifest is None:
            return None
        return version1_runs.completed(self.folder.manifest, self.folder)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The content of `model_config.json`, or what that would be."""
        if isinstance(self.folder, SatFolder):
            return (self.manifest.settings if self.manifest else {}) | self.folder.config
        cls = self.model_class()
        assert cls.hugging_face is not None
        tensors = self.folder.tensors if self._reads_weights and self.folder.has_weights else ()
        settings = cls.hugging_face.read_config(self.folder.config, str(self.config_file), tensors)
        _refuse_other_causality(self.folder, cls.architecture_defaults.get("is_causal", False), bool(cls.part_names))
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

    def model_class(self) -> Any:
        if isinstance(self.folder, HuggingFaceFolder):
            return class_for_model_type(self.folder.config.get("model_type"), str(self.config_file))
        if "module_class" in self.settings:
            raise CheckpointError(
                f"{self.place} holds a {self.settings['module_class']}, which is no BaseModel. "
                "Build it yourself, and call load_checkpoint."
            )
        name, module = self.class_name, None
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
    def names(self) -> NameMap | None:
        family = self.hugging_face
        return family.names(self._config(self.model_class().config_class, self.layout)) if family else None

    @cached_property
    def shards(self) -> list[TensorSource]:
        """Under our names."""
        if isinstance(self.folder, SatFolder):
            ties = self.manifest.ties if self.manifest else {}
            return [{name: t for name, t in shard.items() if name not in ties} for shard in self.folder.shards]
        names, tensors = self.names, self.folder.tensors
        assert names is not None
        try:
            return [names.to_ours(tensors)]
        except CheckpointError as error:
            raise CheckpointError(f"{self.place}: {error}") from None

    @cached_property
    def ties(self) -> dict[str, str]:
        """The names that are not stored, because they stand for another."""
        if self.names is None:
            return self.manifest.ties if self.manifest else {}
        stored = self.shards[0]
        return {alias: main for alias, main in self.names.ties.items() if alias not in stored and main in stored}

    @cached_property
    def frozen(self) -> set[str]:
        """The names of the parameters that did not train."""
        return set(self.manifest.frozen) if self.manifest else set()

    def is_spare(self, name: str) -> bool:
        """Whether the file may hold this tensor although the model has no place for it."""
        return self.names is not None and name.startswith(self.names.spare)

    def specs_by_name(self) -> dict[str, ShardSpec | None]:
        """What SwissArmyTransformer's naming tells of the stored tensors."""
        config = self._config(TransformerConfig, {})
        return specs_by_name(self.shards[0], config, str(self.settings.get("model_class")))

    def _config(self, cls: type[TransformerConfig], changes: Mapping[str, Any]) -> TransformerConfig:
        try:
            return cls(**{k: v for k, v in {**self.settings, **changes}.items() if k in cls.field_names()})
        except ConfigError as error:
            raise ConfigError(f"{self.config_file}: {error}") from None

    def whole_tensors(self, specs: Mapping[str, ShardSpec], names: set[str] | None = None) -> dict[str, LazyTensor]:
        """`specs` serve when there is no manifest. Only `names`, if given, need be right."""
        weights_format = self.manifest.weights_format if self.manifest else "pt"
        specs = stored_specs(self.manifest.specs if self.manifest else specs, weights_format)
        if self.manifest is None and self._has_split_head():
            specs.setdefault(LLAMA_HEAD, ShardSpec(0, (self.settings["vocab_size"],)))
        whole = merged(self.shards, specs, self.place)
        check_replicas(
            [{k: t for k, t in shard.items() if names is None or k in names} for shard in self.shards],
            specs,
            self.place,
        )
        return whole

    def _has_split_head(self) -> bool:
        """Whether SwissArmyTransformer has divided a LLaMA's head, which we keep whole if the vocabulary is small."""
        head = self.shards[0].get(LLAMA_HEAD) if len(self.shards) > 1 and self.config_file.is_file() else None
        return head is not None and head.shape[0] * len(self.shards) == self.settings.get("vocab_size")

    def describe(self, name: str) -> str:
        """A tensor's name, with the one that it has in the file if that differs."""
        found = self.names and self.names.of_ours(name)
        return f"{name} ({' + '.join(found.theirs)})" if found else name


def _refuse_other_causality(folder: HuggingFaceFolder, is_causal: bool, has_parts: bool) -> None:
    """transformers 5 takes `is_causal` in any config, nested ones too, as a switch for the attention mask."""
    nested = [value for value in folder.config.values() if isinstance(value, dict)]
    for config in (folder.config, *nested):
        if "is_causal" in config and (has_parts or bool(config["is_causal"]) != bool(is_causal)):
            raise CheckpointError(
                f"{folder.config_file} sets is_causal={config['is_causal']!r}, which sat does not implement for "
                f"{folder.config.get('model_type')}. Remove it, and choose the attention with attention_mask=."
            )
