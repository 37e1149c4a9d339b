"""The settings of a run. They have SwissArmyTransformer's names where it has one."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from sat.config import Config, TransformerConfig, setting
from sat.errors import ConfigError
from sat.files import user_path

Names = tuple[str, ...] | str
#: Settings that take a list, and also one item alone.
_LISTS = ("train_data", "valid_data", "test_data", "train_only", "freeze")
#: Settings that say the same thing in different ways.
RIVALS = (("train_iters", "epochs"), ("warmup", "warmup_steps", "warmup_epochs"))


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Config):
    #: Its fields belong under `model`, and a message says so.
    _model_config: ClassVar[type[Config]] = TransformerConfig
    #: By default the rate reaches its end so many steps after the last.
    steps_past_end: ClassVar[int] = 0

    task: str = setting("lm", "what to train")
    model: Any = setting(None, "a name or folder; {name: ..., settings}; or {model_class: ..., settings} for a new one")
    tokenizer_type: str | None = setting(None, "the model or folder whose tokenizer to use (default: the model's)")
    mixins: Any = setting(None, "mixins to add: {name: {class: ..., arguments}}")
    train_only: Names = setting((), "the mixins, paths or globs that train (default: an adapter, or all)")
    freeze: Names = setting((), "mixins, paths or globs that do not train")
    freeze_layers: int | tuple[int, ...] = setting(0, "the first so many layers do not train, or these", low=0)

    train_data: Names = setting((), "files, folders or globs")
    train_data_weights: tuple[float, ...] | None = setting(None, "the share of each entry in the mixture")
    valid_data: Names = setting((), "validation data")
    test_data: Names = setting((), "data that is evaluated once, at the end")
    split: str | tuple[float, ...] | None = setting(None, "the shares of train_data for training, validation and test")
    shuffle: bool = setting(True, "take the samples in a new order in each epoch")
    seq_length: int | None = setting(None, "tokens in a sample (default: the context length, up to 1024)", low=2)
    num_workers: int = setting(0, "processes that prepare batches", low=0)
    prefetch_factor: int = setting(4, "batches that each of them keeps ready", low=1)

    batch_size: int = setting(4, "samples for each data-parallel rank and micro-batch", low=1)
    gradient_accumulation_steps: int = setting(1, "micro-batches in a step", low=1)
    train_iters: int | None = setting(None, "optimizer steps", low=1)
    epochs: float | None = setting(None, "passes over the data, in place of train_iters", low=1e-9)
    seed: int = setting(1234, "decides the new weights, the order of the data and the dropout", low=0)

    optimizer: Literal["adamw", "adam", "lamb"] = setting("adamw", "adam adds the weight decay to the gradient")
    lr: float = setting(1e-4, "the peak learning rate", low=0)
    base_lr: float | None = setting(None, "in place of lr: the peak rate for each 256 samples of a step", low=0)
    weight_decay: float = setting(0.01, "on all but biases and norms", low=0)
    adam_beta1: float = setting(0.9, "decay of the first moment", low=0, high=1 - 1e-9)
    adam_beta2: float = setting(0.999, "decay of the second moment", low=0, high=1 - 1e-9)
    adam_eps: float | None = setting(None, "default: 1e-8, or 1e-6 for lamb", low=1e-30)
    bias_correction: bool = setting(True, "correct the moments for their start at zero")
    tensorflow_eps: bool = setting(False, "add adam_eps before the bias correction, which softens the first steps")
    first_moment_dtype: Literal["float32", "bfloat16", "float16"] = setting("float32", "the first moment's type")
    clip_grad: float = setting(1.0, "the largest gradient norm; 0 is any", low=0)

    lr_decay_style: Literal["constant", "linear", "cosine", "exponential"] = setting("linear", "after the warm-up")
    lr_decay_iters: int | None = setting(None, "the step at which the end rate is reached (default: the last)", low=1)
    lr_decay_ratio: float = setting(0.1, "the end rate, as a share of lr", low=0, high=1)
    min_lr: float | None = setting(None, "the end rate itself", low=0)
    warmup: float | None = setting(None, "the warm-up as a share of the run (default: 0.01)", low=0, high=1)
    warmup_steps: int | None = setting(None, "the warm-up in steps", low=0)
    warmup_epochs: float | None = setting(None, "the warm-up in epochs", low=0)

    bf16: bool = setting(False, "compute in bfloat16")
    fp16: bool = setting(False, "compute in float16, with a scaled loss")
    loss_scale: float = setting(0.0, "a fixed scale for fp16; 0 is dynamic", low=0)
    initial_loss_scale: float = setting(2.0**16, "where the dynamic scale starts", low=1)
    loss_scale_factor: float = setting(2.0, "by which it falls on an overflow, and rises", low=1.001)
    loss_scale_window: int = setting(1000, "good steps before it rises", low=1)
    max_skipped_steps: int = setting(25, "steps in a row that may be skipped as not finite", low=0)

    model_parallel_size: int | None = setting(None, "ranks that share each layer (default: 1)", low=1)
    pipeline_parallel_size: int | None = setting(None, "stages (default: 1, or as layers_per_stage has)", low=1)
    layers_per_stage: tuple[int, ...] | None = setting(None, "default: as even as can be")
    zero_stage: Literal[0, 1, 2, 3] = setting(0, "DeepSpeed divides the optimizer (1), gradients (2) and weights (3)")
    offload_optimizer: bool = setting(False, "with ZeRO, keep the optimizer on the CPU")
    zero_init: bool = setting(False, "with ZeRO-3, divide the weights as they are made or read")
    deepspeed_config: Any = setting(None, "a DeepSpeed JSON file, or its content")
    checkpoint_activations: bool = setting(False, "recompute the layers in the backward pass")
    compile: bool = setting(False, "compile the loss, which takes a while at the first step")
    device: str = setting("auto", "default: an accelerator if there is one")
    distributed_timeout: float = setting(1800.0, "seconds that a rank waits for the others", low=1)

    save: str | None = setting(None, "the run's folder. If it holds a checkpoint, the run resumes")
    load: str | None = setting(None, "a run to resume from, if `save` has no checkpoint yet")
    save_interval: int = setting(1000, "steps between checkpoints; 0 saves only at the end", low=0)
    keep_last: int = setting(0, "checkpoints to keep; 0 is all", low=0)
    exit_interval: int | None = setting(None, "save and stop at each multiple of this step", low=1)
    log_interval: int = setting(10, "steps between lines of metrics.jsonl", low=1)
    eval_interval: int | None = setting(None, "steps between validations (default: a tenth of the run)", low=1)
    eval_iters: int = setting(100, "global batches in a validation, at most; 0 is all the data", low=0)
    eval_batch_size: int | None = setting(None, "default: batch_size", low=1)
    tensorboard: bool = setting(True, "write TensorBoard's files")
    summary_dir: str | None = setting(None, "where (default: tensorboard, in the run's folder)")
    wandb: bool = setting(False, "report to Weights & Biases")
    wandb_project_name: str = setting("sat", "its project")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.force_fields(**{name: (value,) for name in _LISTS if isinstance(value := getattr(self, name), str)})
        for rivals in RIVALS:
            if len(given := [name for name in rivals if getattr(self, name) is not None]) > 1:
                raise ConfigError(f"{given[0]} and {given[1]} say the same thing. Set only one.")
        weights = self.train_data_weights
        if weights is not None and (len(weights) != len(self.train_data) or not all(0 < w < math.inf for w in weights)):
            raise ConfigError(
                f"train_data_weights needs a positive number for each of the {len(self.train_data)} train_data."
            )
        self.check_rates()
        self.force_fields(split=_shares(self.split))
        if self.split and ((self.split[1] and self.valid_data) or (self.split[2] and self.test_data)):
            raise ConfigError("split sets aside data that valid_data or test_data already names. Drop one.")
        if reason := self._wrong_combination():
            raise ConfigError(reason)

    @property
    def stages(self) -> int:
        return self.pipeline_parallel_size or len(self.layers_per_stage or (0,))

    @property
    def run_folder(self) -> Path | None:
        return None if self.save is None else user_path(self.save)

    @property
    def chooses_what_trains(self) -> bool:
        return bool(self.train_only or self.freeze or self.freeze_layers)

    def check_rates(self) -> None:
        """A task that chooses `lr` itself calls this again."""
        if self.min_lr is not None and self.lr is not None and self.min_lr > self.lr:
            raise ConfigError(f"min_lr {self.min_lr:g} is above lr {self.lr:g}. Lower it, or set a higher lr.")

    def _wrong_combination(self) -> str | None:
        layers, zero = self.layers_per_stage, self.zero_stage
        reasons = {
            "Both fp16 and bf16 are set. Choose one.": self.fp16 and self.bf16,
            "loss_scale is for fp16. Set fp16, or drop it.": self.loss_scale and not self.fp16,
            "LAMB needs the norm of each tensor, and ZeRO hands the optimizer flat slices. "
            "Set zero_stage to 0, or use adamw.": self.optimizer == "lamb" and zero,
            f"A pipeline cannot run with zero_stage {zero}, which reduces the gradients of each micro-batch. "
            "Use zero_stage 1.": self.stages > 1 and zero > 1,
            "compile cannot follow a model that ZeRO-3 or a pipeline has divided. Drop one.": self.compile
            and (zero == 3 or self.stages > 1),
            "offload_optimizer needs zero_stage 1, 2 or 3.": self.offload_optimizer and not zero,
            "zero_init needs zero_stage 3.": self.zero_init and zero != 3,
            f"layers_per_stage needs a count from 1 for each of the {self.stages} stages.": layers is not None
            and (len(layers) != self.stages or min(layers) < 1),
        }
        return next((reason for reason, applies in reasons.items() if applies), None)


def _shares(split: str | tuple[float, ...] | None) -> tuple[float, ...] | None:
    """Three shares that add up to 1."""
    if split is None:
        return None
    try:
        parts = [float(part) for part in (split.replace("/", ",").split(",") if isinstance(split, str) else split)]
    except ValueError:
        parts = []
    if not (1 <= len(parts) <= 3 and parts[0] > 0 and all(0 <= part < math.inf for part in parts)):
        raise ConfigError(f"split is {split!r}. Give the shares for training, validation and test, such as 98,1,1.")
    return tuple(part / sum(parts) for part in (*parts, 0, 0)[:3])
