"""Reads a user's DeepSpeed JSON: keys that the trainer decides become sat's settings, and the rest go to DeepSpeed.

Nested keys are handled in dotted form here, as in "zero_optimization.stage".
"""

import math
from collections.abc import Mapping
from typing import Any

from sat.errors import CheckpointError, ConfigError, listing, warn
from sat.files import read_json, user_path

#: DeepSpeed's keys that are settings of sat under another name.
_SETTING_NAMES = {
    "train_micro_batch_size_per_gpu": "batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "clip_grad",
    "fp16.enabled": "fp16",
    "fp16.loss_scale": "loss_scale",
    "fp16.loss_scale_window": "loss_scale_window",
    "bf16.enabled": "bf16",
    "bfloat16.enabled": "bf16",
    "zero_optimization.stage": "zero_stage",
    "optimizer.params.lr": "lr",
    "optimizer.params.eps": "adam_eps",
    "optimizer.params.weight_decay": "weight_decay",
    "optimizer.params.bias_correction": "bias_correction",
}
#: DeepSpeed's features that the trainer cannot use, each with what to do instead.
_REFUSED = {
    "scheduler": "Set lr_decay_style and warmup.",
    "amp": "Use fp16 or bf16.",
    "torch_autocast": "Use fp16 or bf16.",
    "pipeline": "Use pipeline_parallel_size.",
    "tensor_parallel": "Use model_parallel_size.",
    "managed_gradient_accumulation": "The trainer accumulates.",
    "zero_optimization.offload_optimizer.nvme_path": "Only the CPU has been tried.",
    "zero_optimization.offload_param.nvme_path": "Only the CPU has been tried.",
}
#: What is left of these only tunes DeepSpeed's own printing, recompute or loss scaler, none of which runs.
_IGNORED = (
    "steps_per_print",
    "wall_clock_breakdown",
    "activation_checkpointing",
    "zero_allow_untested_optimizer",
    "fp16",
)


def absorb(values: dict[str, Any], data_parallel_size: int, *, json_wins: bool = False) -> dict[str, Any]:
    """Return a run's settings with those that their `deepspeed_config` gives added, and only the rest left in it.

    A setting that the JSON contradicts is an error, unless `json_wins`. A key that is "auto" counts as left out.
    """
    source = values.get("deepspeed_config")
    if source is None:
        return values
    place = "deepspeed_config" if isinstance(source, Mapping) else str(source)
    flat = {key: value for key, value in _flatten(_read(source)).items() if value != "auto"}
    _refuse_unsupported(flat, place)

    settings = _pop_renamed(flat, place) | _pop_optimizer(flat, place) | _pop_offload(flat, place)
    scale_power = _pop_whole_number(flat, "fp16.initial_scale_power", place)
    if scale_power is not None:
        settings["initial_loss_scale"] = 2.0**scale_power
    if not settings.get("fp16", values.get("fp16")):
        settings.pop("loss_scale", None)
    global_batch = _pop_whole_number(flat, "train_batch_size", place)
    if global_batch is not None:
        settings |= _factor_global_batch(global_batch, values | settings, data_parallel_size, place)

    for key, value in settings.items():
        if key in values and values[key] != value and not json_wins:
            raise ConfigError(f"The config has {key}={values[key]!r}, but {place} gives {value!r}. Keep one.")
    values = values | settings

    rest = {key: value for key, value in flat.items() if key.partition(".")[0] not in (*_IGNORED, *_REFUSED)}
    unused = [key for key, value in rest.items() if value and not key.startswith(("zero_optimization.", "zero_force_"))]
    if unused and not values.get("zero_stage"):
        warn(f"Without ZeRO, plain torch trains, so {listing(unused)} in {place} has no effect.")
    return values | {"deepspeed_config": _unflatten(rest)}


def with_overrides(content: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a DeepSpeed JSON in which the dotted keys of `overrides` are set."""
    return _unflatten(_flatten(content) | dict(overrides))


def _read(source: Any) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str) or not user_path(source).is_file():
        raise ConfigError(f"deepspeed_config is {source!r}, which is neither a file nor a mapping.")
    try:
        return read_json(user_path(source))
    except CheckpointError as error:
        raise ConfigError(str(error)) from None


def _flatten(content: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in content.items():
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        mapping = content
        for section in sections:
            mapping = mapping.setdefault(section, {})
        mapping[name] = value
    return content


def _refuse_unsupported(flat: Mapping[str, Any], place: str) -> None:
    for feature, fix in _REFUSED.items():
        is_set = any(value and f"{key}.".startswith(f"{feature}.") for key, value in flat.items())
        if is_set and flat.get(f"{feature}.enabled", True):
            raise ConfigError(f"{place} sets {feature}, which sat does not hand to DeepSpeed. {fix}")


def _pop_renamed(flat: dict[str, Any], place: str) -> dict[str, Any]:
    """Remove the keys of `_SETTING_NAMES` from `flat`, and return them under sat's names."""
    settings = {}
    for key, name in _SETTING_NAMES.items():
        if key in flat:
            value = flat.pop(key)
            if not (isinstance(value, int | float) and abs(value) < math.inf):
                raise ConfigError(f'{place}: {key} is {value!r}. Give a number, true or false, unquoted, or "auto".')
            settings[name] = value
    return settings


def _pop_whole_number(flat: dict[str, Any], key: str, place: str) -> int | None:
    value = flat.pop(key, None)
    if value is not None and type(value) is not int:
        raise ConfigError(f'{place}: {key} is {value!r}. Give a whole number, without quotes or a point, or "auto".')
    return value


def _pop_optimizer(flat: dict[str, Any], place: str) -> dict[str, Any]:
    """Remove the rest of the "optimizer" section from `flat`, and return it as sat's settings."""
    settings: dict[str, Any] = {}
    betas = flat.pop("optimizer.params.betas", None)
    if betas is not None:
        if not (isinstance(betas, list | tuple) and len(betas) == 2):
            raise ConfigError(f"{place}: optimizer.params.betas is {betas!r}. Give two numbers, such as [0.9, 0.999].")
        settings["adam_beta1"], settings["adam_beta2"] = betas
    flat.pop("optimizer.params.torch_adam", None)
    is_decoupled = flat.pop("optimizer.params.adam_w_mode", True)  # by default DeepSpeed's "Adam" is AdamW
    if "optimizer.type" in flat:
        kind = str(flat.pop("optimizer.type")).lower()
        settings["optimizer"] = "adamw" if kind == "adam" and is_decoupled else kind
    unknown = [key for key in flat if key.startswith("optimizer.")]
    if unknown:
        raise ConfigError(f"{place} sets {listing(unknown)}, which sat's optimizers do not have.")
    return settings


def _pop_offload(flat: dict[str, Any], place: str) -> dict[str, Any]:
    """Remove both of DeepSpeed's ways to offload the optimizer from `flat`, and return sat's setting."""
    device = flat.pop("zero_optimization.offload_optimizer.device", "none")
    has_older_key = flat.pop("zero_optimization.cpu_offload", False)
    if device not in ("none", "cpu"):
        raise ConfigError(f"{place} offloads the optimizer to {device!r}, but only the CPU has been tried. Use 'cpu'.")
    return {"offload_optimizer": True} if device == "cpu" or has_older_key else {}


def _factor_global_batch(total: int, values: Mapping[str, Any], ranks: int, place: str) -> dict[str, int]:
    """Return the `batch_size` and `gradient_accumulation_steps` that make up `total`, keeping any that is set."""
    size, steps = values.get("batch_size"), values.get("gradient_accumulation_steps")
    if all(type(count) is int and count > 0 for count in (total, size or 1, steps or 1)):
        size = size or total // (ranks * (steps or 1))
        steps = steps or total // (ranks * max(size, 1))
        if size * steps * ranks == total:
            return {"batch_size": size, "gradient_accumulation_steps": steps}
    raise ConfigError(
        f"{place}: train_batch_size {total!r} is not the batch size times the accumulation steps times the "
        f"{ranks} data-parallel ranks."
    )
