"""Opens a checkpoint folder, whether sat, SwissArmyTransformer or transformers wrote it, behind one interface."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from sat.checkpoint import version1_runs
from sat.checkpoint.dequantize import Quantization, refuse_scales
from sat.checkpoint.folders import PEFT_CONFIG, Folder, HuggingFaceFolder, SatFolder, chosen_iteration, open_folder
from sat.checkpoint.hf_config import HuggingFaceFormat, Options, copied_options
from sat.checkpoint.hf_names import NameMap
from sat.checkpoint.lazy_tensor import LazyTensor, TensorSource
from sat.checkpoint.manifest import Manifest
from sat.checkpoint.multimodal import Multimodal, module_holding
from sat.checkpoint.reshard import CHATGLM_HEAD, LLAMA_HEAD, check_replicas, merge_shards, specs_by_name
from sat.checkpoint.writer import stored_specs
from sat.config import TransformerConfig, check_field
from sat.errors import CheckpointError, ConfigError, listing, warn
from sat.model.pretrained.unknown_family import how_to_add
from sat.model.registry import class_for_model_type, model_registry
from sat.resources import locate
from sat.sharding import ShardSpec

#: The name that an adapter's mixin gets when `from_pretrained` loads it together with its base.
ADAPTER_NAME = "lora"


class StoredCheckpoint:
    """Gives a checkpoint's model class, settings, manifest and tensors, under sat's names whatever the format.

    Everything is read on first use, and tensors are lazy. With `reads_weights=False`, the settings of a Hugging Face
    folder are worked out without opening its weights.
    """

    def __init__(self, folder: Folder, reads_weights: bool = True) -> None:
        self.folder, self._reads_weights = folder, reads_weights
        #: The caller's settings that affect how Hugging Face tensors map to sat's. Set it before `names` is read.
        self.layout: dict[str, Any] = {}
        #: The class that the caller is loading, whose own Hugging Face format is preferred. Set it first of all.
        self.wanted_class: type | None = None
        self.config_file: Path = folder.config_file
        #: The type that quantised weights are widened to. fp32 holds them exactly. None is that of the other weights.
        self._widened_dtype: torch.dtype | None = torch.float32

    @property
    def place(self) -> str:
        """The checkpoint's folder, as error messages name it."""
        return str(self.folder.root)

    @property
    def adapter(self) -> Path | None:
        """The folder if it has a PEFT adapter beside the weights, which transformers loads too; otherwise None."""
        has_adapter = isinstance(self.folder, HuggingFaceFolder) and (self.folder.root / PEFT_CONFIG).is_file()
        return self.folder.root if has_adapter else None

    @cached_property
    def manifest(self) -> Manifest | None:
        """The manifest of a checkpoint that sat wrote. SwissArmyTransformer's and Hugging Face's have none."""
        if not isinstance(self.folder, SatFolder) or self.folder.manifest is None:
            return None
        return version1_runs.upgrade_manifest(self.folder.manifest, self.folder)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The content of `model_config.json`, or the same translated from a Hugging Face `config.json`."""
        if isinstance(self.folder, SatFolder):
            return (self.manifest.settings if self.manifest else {}) | self.folder.config
        cls = self.model_class()
        assert cls.hugging_face is not None
        tensors = self.hf_tensors if self._reads_weights and self.folder.has_weights else ()
        options = dict(self.hf_config)
        if self.quantization is not None:  # the model is built for the widened weights
            del options["quantization_config"]
        try:
            settings = cls.hugging_face.read_config(options, str(self.config_file), tensors)
        except CheckpointError:
            # An invalid size makes the options that depend on it look wrong, so report the size instead.
            self.check_hugging_face_values(cls.config_class)
            raise
        is_causal = cls.architecture_defaults.get("is_causal", False)
        _refuse_other_causality(options, self.config_file, is_causal, bool(cls.part_names))
        return {"model_class": cls.__name__, **cls.architecture_defaults, **settings}

    @property
    def class_name(self) -> str:
        """The name of the model's class, as the checkpoint's config gives it."""
        name = self.settings.get("model_class")
        if not isinstance(name, str):
            raise CheckpointError(
                f'{self.config_file} names no class. Add "model_class", or call that class\'s from_pretrained.'
            )
        return name

    @property
    def class_is_known(self) -> bool:
        """Whether the checkpoint's model class is built in or has been imported."""
        try:
            return self.model_class() is not None
        except CheckpointError:
            return False

    def model_class(self) -> Any:
        """Look up the class that the checkpoint names. This never imports a user's module."""
        named = self._named_class()
        try:
            return named.class_for(self.folder.config)
        except CheckpointError as error:
            raise CheckpointError(f"{self.config_file}: {error}") from None

    def _named_class(self) -> Any:
        if isinstance(self.folder, HuggingFaceFolder):
            model_type = self.folder.config.get("model_type")
            try:
                return class_for_model_type(model_type, str(self.config_file), self.wanted_class)
            except CheckpointError as error:
                raise CheckpointError(f"{error}\n{how_to_add(self.folder)}") from None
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
        """The family's Hugging Face format if the folder is in that format; otherwise None."""
        return self.model_class().hugging_face if isinstance(self.folder, HuggingFaceFolder) else None

    @cached_property
    def multimodal(self) -> Multimodal | None:
        """The kind of multimodal checkpoint that this is, if only its text model is read; otherwise None."""
        kinds = self.hugging_face.inside if self.hugging_face else ()
        return next((kind for kind in kinds if kind.model_type == self.folder.config.get("model_type")), None)

    @cached_property
    def hf_config(self) -> dict[str, Any]:
        """The content of a Hugging Face `config.json`, or of its text model's part if only that is read."""
        if self.multimodal is None or self.hugging_face is None:
            return self.folder.config
        return self.multimodal.text_config(self.folder.config, self.hugging_face.model_type, str(self.config_file))

    @cached_property
    def quantization(self) -> Quantization | None:
        """How the weights in a Hugging Face folder are quantised, or None if they are not."""
        option = self.hf_config.get("quantization_config") if self.hugging_face else None
        return Quantization.from_config(option, str(self.config_file)) if option else None

    @cached_property
    def left_out(self) -> list[str]:
        """The modules in a Hugging Face folder that the model does not run, such as a vision tower."""
        if self.hugging_face is None or not isinstance(self.folder, HuggingFaceFolder):
            return []
        modules = self.multimodal.tower_modules if self.multimodal else []
        if self.hugging_face.left_out is not None:
            modules += self.hugging_face.left_out(Options(self.hf_config, ()))
        if not modules:
            return []
        found = {module_holding(self._text_name(name), modules) for name in self.folder.tensors}
        return [module for module in modules if module in found]

    @cached_property
    def hf_tensors(self) -> dict[str, LazyTensor]:
        """The model's tensors in a Hugging Face folder, under the names that the family's name map expects."""
        assert isinstance(self.folder, HuggingFaceFolder)
        tensors = {}
        for stored_name, tensor in self.folder.tensors.items():
            name = self._text_name(stored_name)
            if name in tensors:
                raise CheckpointError(f"{self.place} holds {name} twice, in two spellings. Remove one of them.")
            if module_holding(name, self.left_out) is None:
                tensors[name] = tensor
        return tensors

    def _text_name(self, name: str) -> str:
        return self.multimodal.text_name(name) if self.multimodal else name

    def warn_about_left_out(self) -> None:
        """Tell the user which parts of the checkpoint are not read."""
        if self.left_out:
            result = "It is the text model alone, and takes no images or sound"
            if self.multimodal is None:
                result = "The model's results do not depend on them"
            warn(f"These parts of {self.place} are left out: {listing(self.left_out)}. {result}.")

    def keep_stored_dtype(self) -> None:
        """Widen quantised weights to the type of the checkpoint's other weights, and not to fp32."""
        self._widened_dtype = None
        if self.quantization is not None:
            vars(self).pop("shards", None)

    @cached_property
    def names(self) -> NameMap | None:
        """The map between the folder's tensor names and sat's, for a Hugging Face folder; otherwise None."""
        family = self.hugging_face
        return family.names(self._config(self.model_class().config_class, self.layout)) if family else None

    @cached_property
    def shards(self) -> list[TensorSource]:
        """The stored tensors under sat's names, as one mapping for each shard. Tied copies are left out."""
        if isinstance(self.folder, SatFolder):
            ties = self.manifest.ties if self.manifest else {}
            return [{name: t for name, t in shard.items() if name not in ties} for shard in self.folder.shards]
        names, tensors = self.names, self.hf_tensors
        assert names is not None
        try:
            if self.quantization is not None:
                tensors = self.quantization.widened(tensors, self._widened_dtype)
            else:
                refuse_scales(tensors)
            return [names.to_sat(tensors)]
        except CheckpointError as error:
            raise CheckpointError(f"{self.place}: {error}") from None

    @cached_property
    def ties(self) -> dict[str, str]:
        """Maps the name of each tied tensor that is not stored to the name under which its values are."""
        if self.names is None:
            return self.manifest.ties if self.manifest else {}
        stored = self.shards[0]
        return {alias: main for alias, main in self.names.ties.items() if alias not in stored and main in stored}

    @cached_property
    def frozen(self) -> set[str]:
        """The names of the parameters that were frozen when the checkpoint was saved."""
        return set(self.manifest.frozen) if self.manifest else set()

    def is_spare(self, name: str) -> bool:
        """Return whether a Hugging Face file may hold this tensor although sat's model has no use for it."""
        return self.names is not None and name.startswith(self.names.spare)

    def specs_by_name(self) -> dict[str, ShardSpec | None]:
        """Work out how each stored tensor is sharded from SwissArmyTransformer's naming conventions."""
        config = self._config(TransformerConfig, {})
        return specs_by_name(self.shards[0], config, str(self.settings.get("model_class")))

    def _config(self, cls: type[TransformerConfig], changes: Mapping[str, Any]) -> TransformerConfig:
        values = {k: v for k, v in {**self.settings, **changes}.items() if k in cls.field_names()}
        try:
            return cls(**values)
        except ConfigError as error:
            self.check_hugging_face_values(cls, values)
            raise ConfigError(f"{self.config_file}: {error}") from None

    def check_hugging_face_values(self, cls: type[TransformerConfig], in_use: Mapping[str, Any] | None = None) -> None:
        """Raise if a Hugging Face config has a value that is invalid for `cls`, and name it by the file's own key.

        `in_use` are the settings after the caller's overrides. A value that they replace is not checked.
        """
        if self.hugging_face is None:
            return
        for name, (key, value) in copied_options(self.hugging_face, self.hf_config).items():
            if in_use is None or in_use.get(name) is value:
                check_field(cls, name, value, shown_as=f"{self.config_file}: {key}")

    def unsharded_tensors(self, specs: Mapping[str, ShardSpec], names: set[str] | None = None) -> dict[str, LazyTensor]:
        """Join the shards into full, lazy tensors, and check that the replicated ones agree across shards.

        `specs` say how tensors are sharded if there is no manifest. If `names` is given, only those are checked.
        """
        weights_format = self.manifest.weights_format if self.manifest else "pt"
        specs = stored_specs(self.manifest.specs if self.manifest else specs, weights_format)
        for head in (LLAMA_HEAD, CHATGLM_HEAD):
            if self.manifest is None and self._has_sharded_head(head):
                specs.setdefault(head, ShardSpec(0, (self.settings["vocab_size"],)))
        unsharded = merge_shards(self.shards, specs, self.place)
        check_replicas(
            [{k: t for k, t in shard.items() if names is None or k in names} for shard in self.shards],
            specs,
            self.place,
        )
        return unsharded

    def _has_sharded_head(self, name: str) -> bool:
        """Return whether SwissArmyTransformer has sharded the head `name`, which sat replicates if it is small."""
        head = self.shards[0].get(name) if len(self.shards) > 1 and self.config_file.is_file() else None
        return head is not None and head.shape[0] * len(self.shards) == self.settings.get("vocab_size")

    def describe(self, name: str) -> str:
        """Return a tensor's name for a message, followed by its Hugging Face name if the file uses that."""
        found = self.names and self.names.match_sat_name(name)
        return f"{name} ({' + '.join(found.hf_names)})" if found else name


def open_checkpoint(
    name: str | os.PathLike[str], iteration: int | str | None = None, weights: bool = True, **location: Any
) -> StoredCheckpoint:
    """Open the checkpoint that `name` stands for, downloading it if need be. `weights=False` skips the weights."""
    folder = locate(name, weights=weights, tag=None if iteration is None else str(iteration), **location)
    return StoredCheckpoint(open_folder(folder, chosen_iteration(folder, iteration)), weights)


def _refuse_other_causality(content: Mapping[str, Any], file: Path, is_causal: bool, has_parts: bool) -> None:
    """Refuse a Hugging Face config whose `is_causal` contradicts the architecture.

    transformers 5 accepts that key in any config, nested ones too, as a switch for the attention mask.
    """
    nested = [value for value in content.values() if isinstance(value, dict)]
    for config in (content, *nested):
        if "is_causal" in config and (has_parts or bool(config["is_causal"]) != bool(is_causal)):
            raise CheckpointError(
                f"{file} sets is_causal={config['is_causal']!r}, which sat does not implement for "
                f"{content.get('model_type')}. Remove it, and choose the attention with attention_mask=."
            )
