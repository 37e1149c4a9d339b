"""Reads a user's DeepSpeed JSON: keys that the trainer decides become sat's settings, and others go to DeepSpeed.

A key that would do neither is refused by name.

Nested keys are handled in dotted form here, as in "zero_optimization.stage".
"""

import math
from collections.abc import Mapping
from typing import Any

from sat.errors import CheckpointError, ConfigError, did_you_mean, listing, warn
from sat.files import read_json, user_path

#: DeepSpeed's keys that are settings of sat under another name.
_SETTING_NAMES = {
    "train_micro_batch_size_per_gpu": "batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "clip_grad",
    "fp16.enabled": "fp16",
    "fp16.loss_scale": "loss_scale",
    "fp16.loss_scale_window": "loss_scale_window",
    "fp16.hysteresis": "loss_scale_hysteresis",
    "fp16.min_loss_scale": "min_loss_scale",
    "bf16.enabled": "bf16",
    "bfloat16.enabled": "bf16",
    "zero_optimization.stage": "zero_stage",
    "optimizer.params.lr": "lr",
    "optimizer.params.eps": "adam_eps",
    "optimizer.params.weight_decay": "weight_decay",
    "optimizer.params.bias_correction": "bias_correction",
}
_NEEDS_ITS_OPTIMIZER = "It needs one of DeepSpeed's optimizers, and sat's own runs. Leave it out."
#: DeepSpeed's features that the trainer cannot use, each with what to do instead.
_REFUSED = {
    "scheduler": "Set lr_decay_style and warmup.",
    "amp": "Use fp16 or bf16.",
    "torch_autocast": "Use fp16 or bf16.",
    "pipeline": "Use pipeline_parallel_size.",
    "tensor_parallel": "Use model_parallel_size.",
    "managed_gradient_accumulation": "The trainer accumulates.",
    "activation_checkpointing": "Use checkpoint_activations.",
    "compile": "Use the setting compile.",
    "zero_optimization.zenflow": _NEEDS_ITS_OPTIMIZER,
    "zero_optimization.reflow": _NEEDS_ITS_OPTIMIZER,
    "zero_optimization.offload_optimizer.super_offload": _NEEDS_ITS_OPTIMIZER,
    "zero_optimization.offload_optimizer.nvme_path": "Only the CPU has been tried.",
    "zero_optimization.offload_param.nvme_path": "Only the CPU has been tried.",
}
#: Keys for which the trainer can do only what this value says, which is DeepSpeed's default.
_FIXED = {
    "bf16.check_grad_overflow": True,
    "gradient_allreduce_op": "mean",
    "zero_optimization.compute_grad_norm": True,
    "zero_optimization.offload_optimizer.ratio": 1,
}
#: The keys and sections that DeepSpeed acts on by itself. It checks the keys of "zero_optimization".
_HANDED_OVER = (
    "zero_optimization",
    "data_types",
    "communication_data_type",
    "prescale_gradients",
    "gradient_predivide_factor",
    "disable_allgather",
    "disable_python_gc",
    "dump_state",
    "memory_breakdown",
    "wall_clock_breakdown",
    "timers",
    "flops_profiler",
    "comms_logger",
    "tensorboard",
    "csv_monitor",
    "wandb",
    "comet",
)
#: These ask for nothing: how often DeepSpeed logs at a level that is off, and whether it may use sat's optimizer.
_WITHOUT_EFFECT = ("steps_per_print", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer")


def absorb(values: dict[str, Any], data_parallel_size: int, *, json_wins: bool = False) -> dict[str, Any]:
    """Return a run's settings with those that their `deepspeed_config` gives added, and only the rest left in it.

    A setting that the JSON contradicts is an error, unless `json_wins`. A key that is "auto" is left to `values`.
    """
    source = values.get("deepspeed_config")
    if source is None:
        return values
    place = "deepspeed_config" if isinstance(source, Mapping) else str(source)
    written = _flatten(_read(source))
    flat = {key: value for key, value in written.items() if value != "auto"}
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
    defaults = _defaults(written, values | settings)
    values = defaults | values | settings
    if json_wins and "weight_decay" in defaults:  # a script's flag always has a value, which DeepSpeed never sees
        values["weight_decay"] = defaults["weight_decay"]

    rest = _for_deepspeed(flat, place)
    _check_fit(rest, values, place)
    return values | {"deepspeed_config": _unflatten(rest)}


def value_of(content: Mapping[str, Any], key: str) -> Any:
    """Return the value of a dotted key in a DeepSpeed JSON, or None if it has none."""
    return _flatten(content).get(key)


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
    for key, only in _FIXED.items():
        if flat.get(key, only) != only:
            raise ConfigError(f"{place}: {key} is {flat[key]!r}, but the trainer needs {only!r}. Leave it out.")
    if flat.get("zero_optimization.offload_param.device") == "nvme":
        raise ConfigError(f"{place} offloads the weights to 'nvme', but only the CPU has been tried. Use 'cpu'.")


def _defaults(written: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return as settings what DeepSpeed takes for the keys that the JSON's "optimizer" and "fp16" leave out."""
    defaults: dict[str, Any] = {}
    if written.get("optimizer.type", "auto") != "auto":
        is_torchs_adamw = written.get("optimizer.params.torch_adam") is True and values["optimizer"] == "adamw"
        defaults |= {"optimizer.params.weight_decay": 0.01 if is_torchs_adamw else 0.0, "optimizer.params.eps": 1e-8}
        if "base_lr" not in values:
            defaults["optimizer.params.lr"] = 1e-3
    if "fp16.enabled" in written and values.get("fp16"):
        defaults["fp16.hysteresis"] = 2
    return {_SETTING_NAMES[key]: value for key, value in defaults.items() if key not in written}


def _for_deepspeed(flat: Mapping[str, Any], place: str) -> dict[str, Any]:
    """Return the keys that go to DeepSpeed, out of those that are not settings. Raises if another one is turned on."""
    rest, refused = {}, []
    for key, value in flat.items():
        section = key.partition(".")[0]
        if section in _HANDED_OVER:
            rest[key] = value
        elif value and key not in (*_WITHOUT_EFFECT, *_FIXED) and flat.get(f"{section}.enabled", True):
            refused.append(key)
    if refused:
        hint = did_you_mean(refused[0].partition(".")[0], _HANDED_OVER)
        raise ConfigError(f"{place} sets {listing(refused)}, which would have no effect under sat.{hint} Leave it out.")
    return rest


def _check_fit(rest: Mapping[str, Any], values: Mapping[str, Any], place: str) -> None:
    """Raise or warn if the keys that go to DeepSpeed ask for something that it cannot do with these settings."""
    stage = values.get("zero_stage")
    unused = [key for key, value in rest.items() if value and not key.startswith("zero_optimization.")]
    if unused and not stage:
        warn(f"Without ZeRO, plain torch trains, so {listing(unused)} in {place} has no effect.")
    if stage == 1 and rest.get("zero_optimization.overlap_comm"):
        warn(f"{place} sets overlap_comm, but ZeRO-1 communicates after the last backward pass. Stage 2 can overlap.")
    dtypes = ["fp32", *(half for half in ("bf16", "fp16") if values.get(half))]
    if (dtype := rest.get("data_types.grad_accum_dtype")) not in (None, *dtypes):
        raise ConfigError(f"{place}: data_types.grad_accum_dtype is {dtype!r}. Give one of {dtypes}, or leave it out.")
    if rest.get("data_types.keep_in_fp32_modules"):
        raise ConfigError(f"{place} sets data_types.keep_in_fp32_modules, but ZeRO casts every weight. Leave it out.")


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
        if kind in ("lamb", "muon"):
            raise ConfigError(
                f"{place}: optimizer.type is {kind}, whose updates DeepSpeed scales in another way than sat. "
                f"For sat's, leave the optimizer section out, and set optimizer: {kind} in the config."
            )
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
