"""Reads the files with which sentence-transformers describes how a model's hidden states become an embedding.

They come from the model's companion files, which are in memory. A module or an option that is not implemented is
refused by name. No class that a file names is ever imported.
"""

import io
import json
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from sat.errors import CheckpointError, listing

MODULES, MODEL_CONFIG, _TEXT_CONFIG = "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"
#: sentence-transformers' names for the poolings, each with sat's and with its older flag. Flags join in this order.
_POOLINGS = {
    "cls": ("first", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len_tokens": ("sqrt_mean", "pooling_mode_mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "pooling_mode_weightedmean_tokens"),
    "lasttoken": ("last", "pooling_mode_lasttoken"),
}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "ReLU": F.relu,
    "GELU": F.gelu,
    "SiLU": F.silu,
    "Sigmoid": torch.sigmoid,
}
#: Options that are implemented for one value only, each with that value.
_ON_EMBEDDINGS = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
_ON_TEXT = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}


@dataclass(frozen=True)
class Dense:
    """A linear layer with an activation, on the pooled embedding."""

    #: The module's folder, for messages.
    place: str
    weight: Tensor
    bias: Tensor | None
    activation: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        if x.size(-1) != self.weight.size(1):
            raise CheckpointError(f"{self.place} takes {self.weight.size(1)} features, but gets {x.size(-1)}.")
        return self.activation(F.linear(x, self.weight.to(x), None if self.bias is None else self.bias.to(x)))


#: The step of a Normalize module.
normalize = partial(F.normalize, dim=-1)


@dataclass(frozen=True)
class EmbeddingSteps:
    """How a text becomes an embedding. The defaults are those of a model that has no such files."""

    #: The names of `sat.ops.pooling`, whose results are joined. Empty leaves the choice to the model.
    poolings: tuple[str, ...] = ()
    pools_prompt: bool = True
    #: The Dense and Normalize modules, in order.
    after_pooling: tuple[Callable[[Tensor], Tensor], ...] = ()
    #: Only this many leading features are kept, at the very end.
    width: int | None = None
    max_length: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None


class _Options:
    """One JSON file's options. `finish` refuses those that were set but not read."""

    def __init__(self, files: Mapping[str, bytes], name: str, place: str) -> None:
        self.place = f"{place}/{name}"
        self._left = _parsed(files, name, place, dict) if name in files else {}

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        value = self._left.pop(key, None)
        if value is None:
            return default
        if not isinstance(value, kind) or (kind is int and (isinstance(value, bool) or value < 1)):
            raise CheckpointError(f"{self.place}: {key} cannot be {value!r}. Correct it.")
        return value

    def finish(self, fixed: Mapping[str, Any], harmless: tuple[str, ...] = ()) -> None:
        unknown = {key: value for key, value in self._left.items() if key not in harmless}
        refused = [f"{key}={value!r}" for key, value in unknown.items() if value and value != fixed.get(key)]
        if refused:
            raise CheckpointError(f"{self.place} sets {listing(refused)}, which sat does not implement.")


def read_steps(files: Mapping[str, bytes], place: str) -> EmbeddingSteps:
    """Return the steps that a model's companion `files` describe. `place` names their folder in errors."""
    if MODULES not in files:
        return EmbeddingSteps()
    model = _Options(files, MODEL_CONFIG, place)
    prompts, default = model.take("prompts", dict, {}), model.take("default_prompt_name", str)
    width = model.take("truncate_dim", int)
    model.finish({"model_type": "SentenceTransformer"}, harmless=("__version__", "similarity_fn_name"))
    if not all(isinstance(prompt, str) for prompt in prompts.values()) or default not in (None, *prompts):
        raise CheckpointError(f"{model.place}: prompts must be texts, and default_prompt_name the name of one.")

    modules = _modules(files, place)
    # The first releases named this file after the architecture.
    older = (name for name in files if name.startswith("sentence_") and name.endswith("_config.json"))
    text = _Options(files, _TEXT_CONFIG if _TEXT_CONFIG in files else next(older, _TEXT_CONFIG), place)
    max_length, lower_case = text.take("max_seq_length", int), text.take("do_lower_case", bool, False)
    text.finish(_ON_TEXT, harmless=("unpad_inputs",))

    poolings, pools_prompt = _pooling(files, modules[1][1], place)
    after: list[Callable[[Tensor], Tensor]] = []
    for kind, folder in modules[2:]:
        if kind == "Dense":
            after.append(_dense(files, folder, place))
        else:
            _Options(files, f"{folder}/config.json", place).finish(_ON_EMBEDDINGS)
            after.append(normalize)
    return EmbeddingSteps(poolings, pools_prompt, tuple(after), width, max_length, lower_case, prompts, default)


def _parsed(files: Mapping[str, bytes], name: str, place: str, kind: type) -> Any:
    try:
        content = json.loads(files[name])
    except ValueError as error:
        raise CheckpointError(f"{place}/{name} is not valid JSON ({error}). Restore the file.") from None
    if not isinstance(content, kind):
        raise CheckpointError(f"{place}/{name} should hold a JSON {'list' if kind is list else 'object'}.")
    return content


def _modules(files: Mapping[str, bytes], place: str) -> list[tuple[str, str]]:
    """Return the kind and the folder of each module, after checking that they make a chain that sat implements."""
    modules = []
    for number, module in enumerate(_parsed(files, MODULES, place, list)):
        if not (isinstance(module, dict) and all(isinstance(module.get(key), str) for key in ("type", "path"))):
            raise CheckpointError(f"{place}/{MODULES}: module {number} needs a type and a path.")
        kind = module["type"].rpartition(".")[2]
        allowed = {0: ("Transformer",), 1: ("Pooling",)}.get(number, ("Dense", "Normalize"))
        if kind not in allowed or not module["type"].startswith("sentence_transformers."):
            raise CheckpointError(
                f"{place}/{MODULES}: module {number} is {module['type']}, which sat does not implement there. It "
                "reads a Transformer, a Pooling, and then any Dense and Normalize modules."
            )
        if module.get("kwargs") or (number == 0 and module["path"] not in ("", ".")):
            key = "kwargs" if module.get("kwargs") else "path"
            raise CheckpointError(
                f"{place}/{MODULES}: module {number} sets {key}={module[key]!r}, which sat does not implement."
            )
        modules.append((kind, module["path"]))
    if len(modules) < 2:
        raise CheckpointError(f"{place}/{MODULES} has no Pooling module, so it describes no embedding of a text.")
    return modules


def _module_options(files: Mapping[str, bytes], folder: str, place: str) -> _Options:
    name = f"{folder}/config.json"
    if name not in files:
        raise CheckpointError(
            f"{place}/{MODULES} needs {name}, which did not come with the model. A module's folder must be named like "
            "1_Pooling or 2_Dense."
        )
    return _Options(files, name, place)


def _pooling(files: Mapping[str, bytes], folder: str, place: str) -> tuple[tuple[str, ...], bool]:
    """Return the Pooling module's modes, and whether it pools a prompt's tokens too."""
    options = _module_options(files, folder, place)
    flagged = [mode for mode, (_, flag) in _POOLINGS.items() if options.take(flag, bool)]
    modes = options.take("pooling_mode", str | list) or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if not all(isinstance(mode, str) and mode in _POOLINGS for mode in modes):
        raise CheckpointError(f"{options.place} sets pooling_mode={modes!r}, which sat does not implement.")
    pools_prompt = options.take("include_prompt", bool, True)
    options.finish({}, harmless=("word_embedding_dimension", "embedding_dimension"))
    return tuple(_POOLINGS[mode][0] for mode in modes), pools_prompt


def _dense(files: Mapping[str, bytes], folder: str, place: str) -> Dense:
    options = _module_options(files, folder, place)
    shape = (options.take("out_features", int), options.take("in_features", int))
    has_bias, activation = options.take("bias", bool, True), options.take("activation_function", str, "torch.nn.Tanh")
    options.finish(_ON_EMBEDDINGS)
    name = activation.rpartition(".")[2]
    if not activation.startswith("torch.nn.") or name not in _ACTIVATIONS:
        raise CheckpointError(f"{options.place} sets activation_function={activation!r}, which sat does not implement.")
    tensors = _weights(files, folder, place)
    expected = {"linear.weight": shape, "linear.bias": shape[:1]} if has_bias else {"linear.weight": shape}
    if {key: tuple(getattr(tensor, "shape", ())) for key, tensor in tensors.items()} != expected:
        raise CheckpointError(f"The weights in {place}/{folder} do not fit its config.json, which asks for {expected}.")
    return Dense(f"{place}/{folder}", tensors["linear.weight"], tensors.get("linear.bias"), _ACTIVATIONS[name])


def _weights(files: Mapping[str, bytes], folder: str, place: str) -> dict[str, Tensor]:
    safe, older = f"{folder}/model.safetensors", f"{folder}/pytorch_model.bin"
    if safe not in files and older not in files:
        raise CheckpointError(f"{place}/{folder} has no model.safetensors. Copy the whole folder.")
    try:
        if safe in files:
            return safetensors.torch.load(files[safe])
        return dict(torch.load(io.BytesIO(files[older]), map_location="cpu", weights_only=True))
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, TypeError, ValueError):
        name = safe if safe in files else older
        raise CheckpointError(f"{place}/{name} is damaged, or holds more than tensors. Restore the file.") from None
