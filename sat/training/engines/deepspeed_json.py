"""A user's DeepSpeed JSON. What the trainer decides is taken out of it, and the rest goes to DeepSpeed as it is."""

import math
from collections.abc import Mapping
from typing import Any

from sat.errors import CheckpointError, ConfigError, listing, warn
from sat.files import read_json, user_path

#: Their keys that are simply settings of ours.
_OURS = {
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
#: These only tune DeepSpeed's own printing, recompute or scaler, none of which runs.
_UNUSED = ("steps_per_print", "wall_clock_breakdown", "activation_checkpointing", "zero_allow_untested_optimizer")


def absorb(values: dict[str, Any], data_parallel_size: int, *, json_wins: bool = False) -> dict[str, Any]:
    """`values` with the settings of their `deepspeed_config`, which then holds only what is left."""
    source = values.get("deepspeed_config")
    if source is None:
        return values
    place = "deepspeed_config" if isinstance(source, Mapping) else str(source)
    flat = {key: value for key, value in _flattened(_read(source)).items() if value != "auto"}
    for key, fix in _REFUSED.items():
        if any(value and f"{other}.".startswith(f"{key}.") for other, value in flat.items()) and flat.get(
            f"{key}.enabled", True
        ):
            raise ConfigError(f"{place} sets {key}, which sat does not hand to DeepSpeed. {fix}")
    for key in (key for key in _OURS if key in flat):
        if not (isinstance(flat[key], int | float) and abs(flat[key]) < math.inf):
            raise ConfigError(f'{place}: {key} is {flat[key]!r}. Give a number, true or false, unquoted, or "auto".')
    told = {ours: flat.pop(theirs) for theirs, ours in _OURS.items() if theirs in flat} | _derived(flat, place)
    if not told.get("fp16", values.get("fp16")):
        told.pop("loss_scale", None)
    if (total := flat.pop("train_batch_size", None)) is not None:
        told |= _fit_batch(total, values | told, data_parallel_size, place)
    if clashes := [key for key in told if key in values and values[key] != told[key] and not json_wins]:
        raise ConfigError(
            f"The config has {clashes[0]}={values[clashes[0]]!r}, but {place} gives {told[clashes[0]]!r}. Keep one."
        )
    rest = {key: value for key, value in flat.items() if key.partition(".")[0] not in (*_UNUSED, *_REFUSED, "fp16")}
    if not (values | told).get("zero_stage") and (
        lost := [
            key for key, value in rest.items() if value and not key.startswith(("zero_optimization.", "zero_force_"))
        ]
    ):
        warn(f"Without ZeRO, plain torch trains, so {listing(lost)} in {place} has no effect.")
    return values | told | {"deepspeed_config": nested(rest)}


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in flat.items():
        *outer, name = key.split(".")
        holder = content
        for part in outer:
            holder = holder.setdefault(part, {})
        holder[name] = value
    return content


def merged(user: Mapping[str, Any] | None, ours: Mapping[str, Any]) -> dict[str, Any]:
    """`ours` has dotted keys, and wins."""
    return nested(_flattened(user or {}) | dict(ours))


def _read(source: Any) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str) or not user_path(source).is_file():
        raise ConfigError(f"deepspeed_config is {source!r}, which is neither a file nor a mapping.")
    try:
        return read_json(user_path(source))
    except CheckpointError as error:
        raise ConfigError(str(error)) from None


def _flattened(content: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in content.items():
        flat |= _flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def _derived(flat: dict[str, Any], place: str) -> dict[str, Any]:
    """Takes what it reads out of `flat`."""
    told: dict[str, Any] = {}
    if isinstance(power := flat.pop("fp16.initial_scale_power", None), int):
        told["initial_loss_scale"] = 2.0**power
    if isinstance(betas := flat.pop("optimizer.params.betas", None), list):
        told |= zip(("adam_beta1", "adam_beta2"), betas, strict=False)
    device, older = (
        flat.pop("zero_optimization.offload_optimizer.device", "none"),
        flat.pop("zero_optimization.cpu_offload", False),
    )
    if device not in ("none", "cpu"):
        raise ConfigError(f"{place} offloads the optimizer to {device!r}, but only the CPU has been tried. Use 'cpu'.")
    if device == "cpu" or older:
        told["offload_optimizer"] = True
    decoupled, _ = flat.pop("optimizer.params.adam_w_mode", True), flat.pop("optimizer.params.torch_adam", None)
    if "optimizer.type" in flat:
        kind = str(flat.pop("optimizer.type")).lower()
        told["optimizer"] = "adamw" if kind == "adam" and decoupled else kind  # DeepSpeed's Adam decouples by default
    if unknown := [key for key in flat if key.startswith("optimizer.")]:
        raise ConfigError(f"{place} sets {listing(unknown)}, which sat's optimizers do not have.")
    return told


def _fit_batch(total: Any, values: Mapping[str, Any], ranks: int, place: str) -> dict[str, int]:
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
