"""The settings of a training run, and the further settings of `lm`, `seq2seq`, `classify` and `mae`.

They have SwissArmyTransformer's names where it has one. `sat train --help` prints them from here, so this module must
not import torch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

from sat.config import Config, setting
from sat.errors import ConfigError, did_you_mean
from sat.files import user_path

#: Groups of settings that say the same thing in different units. A config may set one of each group.
ALTERNATIVES = (("train_iters", "epochs"), ("warmup", "warmup_steps", "warmup_epochs"))
#: The settings that name data. In Python they may hold the data itself.
DATA_SETTINGS = ("train_data", "valid_data", "test_data", "reference_data", "ptx_data", "perplexity_data")
#: The last words of the metrics' names whose direction is known.
_LOWER_IS_BETTER = ("loss", "perplexity", "error", "kl", "mse", "mae", "wer", "cer")
_GREATER_IS_BETTER = ("accuracy", "reward", "margin", "f1", "precision", "recall", "auc", "bleu", "rouge", "match")

#: The optimizers that have a short name, and the start of the names of torch's.
BUILT_IN_OPTIMIZERS, TORCH_OPTIMIZERS = ("adamw", "adam", "lamb", "muon"), "torch.optim."
_ADAM_SETTINGS = ("adam_beta1", "adam_beta2", "adam_eps", "bias_correction", "tensorflow_eps", "first_moment_dtype")
_MUON_SETTINGS = ("muon_momentum", "muon_steps", "muon_include", "muon_exclude")


class OptimizerFactory(str):
    """The name of a class or function that a caller gave as `optimizer`, with that object as `build`.

    It is text, so a run records and compares it like any other optimizer's name. Nothing is ever imported by that name.
    """

    build: Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Config):
    """The settings that every task has. A task with settings of its own names a subclass as its `config_class`."""

    #: By default, the learning rate reaches its final value this many steps after the last step.
    steps_past_end: ClassVar[int] = 0

    # The model
    task: str = setting("lm", "lm, seq2seq, classify, mae, reward, dpo, ppo, grpo, distill, or your own Task's name")
    model: Any = setting(None, "a name or folder, {name: ..., settings}, or {model_class: ..., settings} for a new one")
    tokenizer_type: str | None = setting(None, "the model or folder whose tokenizer to use (default: the model's)")
    chat_template: str | None = setting(None, "the model or .jinja file to take a chat template from, with its tokens")
    add_tokens: tuple[str, ...] = setting((), "tokens to add to the vocabulary, and to learn", one_or_more=True)
    add_special_tokens: tuple[str, ...] = setting((), "the same, for tokens that replies do not show", one_or_more=True)
    mixins: Any = setting(None, "mixins to add: {name: {class: ..., arguments}}")
    train_only: tuple[str, ...] = setting(
        (), "the mixins, paths or globs that train (default: an adapter, or everything)", one_or_more=True
    )
    freeze: tuple[str, ...] = setting((), "mixins, paths or globs that do not train", one_or_more=True)
    freeze_layers: int | tuple[int, ...] = setting(0, "freeze the first N layers, or a list of layers", low=0)

    # The data
    train_data: tuple[str, ...] = setting((), "training data: files, folders, globs or hf:ORG/NAME", one_or_more=True)
    train_data_weights: tuple[float, ...] | None = setting(None, "the sampling weight of each entry of train_data")
    valid_data: tuple[str, ...] = setting((), "validation data", one_or_more=True)
    test_data: tuple[str, ...] = setting((), "test data, which is evaluated once, at the end", one_or_more=True)
    split: str | tuple[float, ...] | None = setting(None, "divide train_data into train,valid,test, as in 98,1,1")
    shuffle: bool = setting(True, "take the samples in a new order in each epoch")
    seq_length: int | None = setting(None, "tokens in a sample (default: the context length, up to 1024)", low=2)
    num_workers: int = setting(0, "data loader processes", low=0)
    prefetch_factor: int = setting(4, "batches that each data loader process keeps ready", low=1)

    # The length of a step, and of the run
    batch_size: int = setting(4, "samples in a micro-batch, on each data-parallel rank", low=1)
    gradient_accumulation_steps: int = setting(1, "micro-batches in a step", low=1)
    train_iters: int | None = setting(None, "steps to train for (default: one epoch)", low=1)
    epochs: float | None = setting(None, "passes over the data, in place of train_iters", low=1e-9)
    seed: int = setting(1234, "seeds the new weights, the order of the data and the dropout", low=0)

    # The optimizer
    optimizer: Any = setting("adamw", "adamw, adam (with the decay in the gradient), lamb, muon, or torch.optim.NAME")
    optimizer_args: dict[str, Any] | None = setting(None, "arguments for torch.optim.NAME, such as {momentum: 0.9}")
    lr: float = setting(1e-4, "the peak learning rate", low=0)
    base_lr: float | None = setting(None, "in place of lr: the peak learning rate per 256 samples in a step", low=0)
    weight_decay: float = setting(0.01, "weight decay, on all but biases and norms", low=0)
    adam_beta1: float = setting(0.9, "decay of the first moment", low=0, high=1 - 1e-9)
    adam_beta2: float = setting(0.999, "decay of the second moment", low=0, high=1 - 1e-9)
    adam_eps: float | None = setting(None, "the optimizer's epsilon (default: 1e-8, or 1e-6 for lamb)", low=1e-30)
    bias_correction: bool = setting(True, "correct the moments for their start at zero")
    tensorflow_eps: bool = setting(False, "add adam_eps before the bias correction, which softens the first steps")
    first_moment_dtype: Literal["float32", "bfloat16", "float16"] = setting("float32", "the first moment's dtype")
    muon_momentum: float = setting(0.95, "decay of Muon's momentum", low=0, high=1 - 1e-9)
    muon_steps: int = setting(5, "Newton-Schulz steps that orthogonalise an update", low=1, high=99)
    muon_include: tuple[str, ...] = setting((), "paths or globs of further matrices for Muon", one_or_more=True)
    muon_exclude: tuple[str, ...] = setting((), "paths or globs of matrices to leave to AdamW", one_or_more=True)
    clip_grad: float = setting(1.0, "the largest gradient norm; 0 turns clipping off", low=0)

    # The learning rate schedule
    lr_decay_style: Literal["constant", "linear", "cosine", "exponential"] = setting("linear", "the decay's shape")
    lr_decay_iters: int | None = setting(None, "the step at which the decay ends (default: the last)", low=1)
    lr_decay_ratio: float = setting(0.1, "the final learning rate, as a fraction of lr", low=0, high=1)
    min_lr: float | None = setting(None, "the final learning rate, in place of lr_decay_ratio", low=0)
    warmup: float | None = setting(None, "the warm-up as a fraction of the run (default: 0.01)", low=0, high=1)
    warmup_steps: int | None = setting(None, "the warm-up in steps", low=0)
    warmup_epochs: float | None = setting(None, "the warm-up in epochs", low=0)

    # Mixed precision
    bf16: bool = setting(False, "compute in bfloat16")
    fp16: bool = setting(False, "compute in float16, with loss scaling")
    loss_scale: float = setting(0.0, "a fixed loss scale for fp16; 0 is dynamic", low=0)
    initial_loss_scale: float = setting(2.0**16, "where the dynamic loss scale starts", low=1)
    loss_scale_factor: float = setting(2.0, "the factor by which the loss scale falls and rises", low=1.001)
    loss_scale_window: int = setting(1000, "steps without an overflow before the loss scale rises", low=1)
    loss_scale_hysteresis: int = setting(1, "overflows that it takes to lower the loss scale after a rise", low=1)
    min_loss_scale: float = setting(1.0, "the dynamic loss scale falls no lower than this", low=1e-30)
    max_skipped_steps: int = setting(25, "steps in a row that may be skipped as not finite", low=0)

    # The parallel layout
    model_parallel_size: int | None = setting(None, "tensor-parallel ranks (default: 1)", low=1)
    pipeline_parallel_size: int | None = setting(None, "pipeline stages (default: 1, or by layers_per_stage)", low=1)
    layers_per_stage: tuple[int, ...] | None = setting(None, "layers in each pipeline stage (default: evenly)")
    sequence_parallel_size: int = setting(1, "ranks that each run a part of every sequence (Ulysses)", low=1)
    fsdp: bool = setting(False, "shard the weights, gradients and optimizer state with torch's FSDP2")
    fsdp_shard_size: int | None = setting(None, "ranks that share one copy under FSDP (default: all)", low=1)
    fsdp_keep_gathered: bool = setting(False, "with FSDP, hold the whole model to generate and validate")
    zero_stage: Literal[0, 1, 2, 3] = setting(0, "ZeRO shards the optimizer state (1), gradients (2) and weights (3)")
    offload_optimizer: bool = setting(False, "with ZeRO, keep the optimizer on the CPU")
    zero_init: bool = setting(False, "with ZeRO-3, shard the weights as they are created or loaded")
    deepspeed_config: Any = setting(None, "a DeepSpeed JSON file, or its content")
    checkpoint_activations: bool = setting(False, "recompute the layers in the backward pass")
    compile: bool = setting(False, "compile the loss, which takes a while at the first step")
    device: str = setting("auto", "auto takes an accelerator if there is one")
    distributed_timeout: float = setting(1800.0, "seconds that a rank waits for the others", low=1)

    # Checkpoints, logs and validation
    save: str | None = setting(None, "the run's folder. If it holds a checkpoint, the run resumes")
    load: str | None = setting(None, "a run to resume from, if `save` has no checkpoint yet")
    save_interval: int = setting(1000, "steps between checkpoints; 0 saves only at the end", low=0)
    async_save: bool = setting(False, "write a checkpoint while training goes on, from a copy in host memory")
    keep_last: int = setting(0, "checkpoints to keep; 0 keeps all", low=0)
    exit_interval: int | None = setting(None, "save and stop at each step that is a multiple of this", low=1)
    log_interval: int = setting(10, "steps between lines of metrics.jsonl", low=1)
    peak_tflops: float | None = setting(None, "a device's peak TFLOPS, for mfu (default: stated or measured)", low=1e-6)
    eval_interval: int | None = setting(None, "steps between validations (default: a tenth of the run)", low=1)
    eval_iters: int = setting(100, "global batches in a validation, at most; 0 is all the data", low=0)
    eval_batch_size: int | None = setting(None, "the micro-batch size in evaluation (default: batch_size)", low=1)
    keep_best: str | None = setting(None, "a validation metric, such as val_loss, whose best step is the run's result")
    greater_is_better: bool | None = setting(None, "the direction of that metric (default: by its name)")
    early_stopping_patience: int | None = setting(
        None, "stop after this many validations without a better keep_best (default: val_loss)", low=1
    )
    tensorboard: bool = setting(True, "write TensorBoard's files")
    summary_dir: str | None = setting(None, "TensorBoard's folder (default: tensorboard, in the run's folder)")
    wandb: bool = setting(False, "report to Weights & Biases")
    wandb_project_name: str = setting("sat", "the Weights & Biases project")

    def __post_init__(self) -> None:
        if isinstance(self.keep_best, bool):
            self.force_fields(keep_best="val_loss" if self.keep_best else None)
        from sat.data_utils.in_memory import as_setting  # not at the top, because it imports torch

        self.force_fields(**{key: as_setting(value) for key, value in vars(self).items() if key in DATA_SETTINGS})
        super().__post_init__()
        for names in ALTERNATIVES:
            given = [name for name in names if getattr(self, name) is not None]
            if len(given) > 1:
                raise ConfigError(f"{given[0]} and {given[1]} say the same thing. Set only one.")
        self.force_fields(split=_split_fractions(self.split))
        self._check_data()
        self._name_optimizer()
        self._check_optimizer()
        self.check_learning_rates()
        if self.fp16 and self.bf16:
            raise ConfigError("Both fp16 and bf16 are set. Choose one.")
        if self.loss_scale and not self.fp16:
            raise ConfigError("loss_scale is for fp16. Set fp16, or drop it.")
        self._check_layout()
        self._check_watched_metric()

    @property
    def stages(self) -> int:
        """The number of pipeline stages, which is 1 without a pipeline."""
        return self.pipeline_parallel_size or len(self.layers_per_stage or ()) or 1

    def replica_size(self, tensor_size: int = 1) -> int:
        """Return the number of ranks that read the same samples. `tensor_size` counts if the config sets none."""
        return (self.model_parallel_size or tensor_size) * self.sequence_parallel_size * self.stages

    @property
    def run_folder(self) -> Path | None:
        """The folder that `save` names, with `~` expanded, or None if the run keeps nothing."""
        return None if self.save is None else user_path(self.save)

    @property
    def chooses_what_trains(self) -> bool:
        """Whether the config says which parameters train, so that no default freezes any."""
        return bool(self.train_only or self.freeze or self.freeze_layers)

    @property
    def has_custom_optimizer(self) -> bool:
        """Whether the optimizer is one of torch's by name or the caller's own, and not a built-in one."""
        return isinstance(self.optimizer, OptimizerFactory) or self.optimizer not in BUILT_IN_OPTIMIZERS

    @property
    def watched_metric(self) -> str | None:
        """The metric that `keep_best` and `early_stopping_patience` go by, or None if neither is set."""
        return self.keep_best or ("val_loss" if self.early_stopping_patience else None)

    @property
    def watches_maximum(self) -> bool:
        """Whether a greater value of `watched_metric` is a better one."""
        if self.greater_is_better is not None:
            return self.greater_is_better
        return str(self.watched_metric).lower().rpartition("_")[2] in _GREATER_IS_BETTER

    def check_learning_rates(self) -> None:
        """Raise if `min_lr` is above `lr`. A task that chooses `lr` later calls this again."""
        if self.min_lr is not None and self.lr is not None and self.min_lr > self.lr:
            raise ConfigError(f"min_lr {self.min_lr:g} is above lr {self.lr:g}. Lower it, or set a higher lr.")

    def _check_data(self) -> None:
        weights, count = self.train_data_weights, len(self.train_data)
        if weights is not None and (len(weights) != count or not all(0 < weight < math.inf for weight in weights)):
            raise ConfigError(f"train_data_weights needs a positive number for each of the {count} train_data.")
        if self.split and ((self.split[1] and self.valid_data) or (self.split[2] and self.test_data)):
            raise ConfigError("split sets aside data that valid_data or test_data already names. Drop one.")

    def _name_optimizer(self) -> None:
        """Replace a class or function in `optimizer` by its name. A `partial`'s keywords join `optimizer_args`."""
        factory = self.optimizer
        if isinstance(factory, partial) and not factory.args:
            self.force_fields(optimizer_args=factory.keywords | (self.optimizer_args or {}) or None)
            factory = factory.func
        if not callable(factory):
            return
        name = getattr(factory, "__name__", type(factory).__name__)
        if str(getattr(factory, "__module__", "")).startswith(TORCH_OPTIMIZERS):
            name = TORCH_OPTIMIZERS + name
        named = OptimizerFactory(name)
        named.build = factory
        self.force_fields(optimizer=named)

    def _check_optimizer(self) -> None:
        name, arguments = self.optimizer, self.optimizer_args or {}
        if not isinstance(name, str):
            raise ConfigError(
                f"optimizer is a {type(name).__name__}. Give a name such as torch.optim.SGD, with its arguments under "
                "optimizer_args; or in Python a class, which the trainer builds once it has placed the parameters."
            )
        for key in _MUON_SETTINGS:
            if name != "muon" and getattr(self, key) != getattr(type(self), key):
                raise ConfigError(f"{key} is for optimizer: muon, but the optimizer is {name}. Change or drop one.")
        if not self.has_custom_optimizer:
            if arguments:
                raise ConfigError(f"{name} takes no optimizer_args. Use its settings, such as adam_beta1.")
            return
        if not isinstance(name, OptimizerFactory) and not name.startswith(TORCH_OPTIMIZERS):
            raise ConfigError(
                f"optimizer must be one of {BUILT_IN_OPTIMIZERS}, or torch's by a name such as torch.optim.SGD, but it "
                f"is {name!r}.{did_you_mean(name, BUILT_IN_OPTIMIZERS)} A config imports nothing else, so give any "
                "other to sat.train as a class."
            )
        for key in ("lr", "weight_decay"):
            if key in arguments:
                raise ConfigError(f"{key} is a setting of the run. Put it beside optimizer, not among its arguments.")
        for key in _ADAM_SETTINGS:
            if getattr(self, key) != getattr(type(self), key):
                raise ConfigError(f"{key} is for the built-in optimizers. Give {name} its own under optimizer_args.")

    def _check_watched_metric(self) -> None:
        metric = self.keep_best
        if metric is None:
            if self.greater_is_better is not None:
                raise ConfigError("greater_is_better is the direction of keep_best. Set that too, or drop it.")
            return
        if not metric.startswith("val_"):
            suggestion = f"val_{metric.removeprefix('eval_').removeprefix('test_') or 'loss'}"
            raise ConfigError(f"keep_best is {metric!r}. Name a validation metric, such as {suggestion}.")
        is_known = metric.lower().rpartition("_")[2] in (*_LOWER_IS_BETTER, *_GREATER_IS_BETTER)
        if not is_known and self.greater_is_better is None:
            raise ConfigError(
                f"keep_best is {metric!r}, whose name does not say which way is better. Check its spelling, or set "
                "greater_is_better to true or false."
            )
        if self.save is None:
            raise ConfigError("keep_best keeps a checkpoint, so the run needs a folder. Set save.")

    def _check_layout(self) -> None:
        layers, zero = self.layers_per_stage, self.zero_stage
        if self.optimizer == "lamb" and zero:
            raise ConfigError(
                "LAMB needs the norm of each tensor, and ZeRO hands the optimizer flat slices. "
                "Set zero_stage to 0, or use adamw."
            )
        if self.optimizer == "muon" and zero:
            raise ConfigError(
                "Muon needs whole matrices, and ZeRO hands the optimizer flat slices. "
                "Set fsdp: true in place of zero_stage, or use adamw."
            )
        if self.stages > 1 and zero > 1:
            raise ConfigError(
                f"A pipeline cannot run with zero_stage {zero}, which reduces the gradients of each micro-batch. "
                "Use zero_stage 1."
            )
        if self.compile and (zero == 3 or self.stages > 1):
            raise ConfigError("compile cannot trace a model that ZeRO-3 or a pipeline has sharded. Drop one.")
        if self.sequence_parallel_size > 1 and (self.stages > 1 or self.compile):
            other = "compile" if self.compile else "a pipeline"
            raise ConfigError(f"sequence_parallel_size does not work together with {other}. Drop one.")
        others = {"zero_stage": zero, "a pipeline": self.stages > 1, "compile": self.compile}
        for name, is_set in others.items():
            if self.fsdp and is_set:
                raise ConfigError(f"fsdp cannot run with {name}. Drop one.")
        for name in ("fsdp_shard_size", "fsdp_keep_gathered"):
            if getattr(self, name) and not self.fsdp:
                raise ConfigError(f"{name} needs fsdp: true.")
        if self.offload_optimizer and not zero:
            raise ConfigError("offload_optimizer needs zero_stage 1, 2 or 3.")
        if self.zero_init and zero != 3:
            raise ConfigError("zero_init needs zero_stage 3.")
        if layers is not None and (len(layers) != self.stages or min(layers) < 1):
            raise ConfigError(f"layers_per_stage needs a count from 1 for each of the {self.stages} stages.")


def _split_fractions(split: str | tuple[float, ...] | None) -> tuple[float, ...] | None:
    """Turn a `split` such as "98,1,1" into the fractions for training, validation and test, which add up to 1."""
    if split is None:
        return None
    items = split.replace("/", ",").split(",") if isinstance(split, str) else split
    try:
        parts = [float(item) for item in items]
    except ValueError:
        parts = []
    if not (1 <= len(parts) <= 3 and parts[0] > 0 and all(0 <= part < math.inf for part in parts)):
        raise ConfigError(f"split is {split!r}. Give the shares for training, validation and test, such as 98,1,1.")
    parts += [0.0] * (3 - len(parts))
    return tuple(part / sum(parts) for part in parts)


@dataclass(frozen=True, kw_only=True)
class LanguageConfig(TrainConfig):
    """The settings of `task: lm`."""

    packing: bool | None = setting(None, "put several documents in a row (default: for plain text, but not for chats)")
    isolate_documents: bool = setting(False, "pack plain text as chats are: whole, and without seeing each other")
    stride: int | None = setting(None, "tokens between the starts of windows (default: seq_length)", low=1)
    data_key: str | None = setting(None, "the field of a record that holds the text or the token ids")
    image_processor: dict[str, Any] | None = setting(
        None, "settings to change in the model's, such as do_image_splitting"
    )


@dataclass(frozen=True, kw_only=True)
class Seq2SeqConfig(TrainConfig):
    """The settings of `task: seq2seq`. Its `seq_length` is the most tokens that the encoder reads."""

    target_length: int | None = setting(None, "the most tokens in an answer (default: seq_length)", low=1)
    data_key: str | None = setting(None, "the field of a record that holds the messages")


@dataclass(frozen=True, kw_only=True)
class ImageConfig(TrainConfig):
    """The settings of every task that reads images."""

    augment: bool = setting(True, "train on random resized crops")
    crop_area: tuple[float, ...] = setting((0.2, 1.0), "the smallest and largest fraction of an image in a crop")
    flip: bool = setting(True, "mirror half of the crops")
    bad_images: Literal["skip", "error"] = setting("skip", "what to do about a broken or oversized image")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.crop_area) != 2 or not 0 < self.crop_area[0] <= self.crop_area[1] <= 1:
            raise ConfigError(f"crop_area is {list(self.crop_area)}. Give two rising shares up to 1, such as [0.2, 1].")
        if not self.augment and self.crop_area != ImageConfig.crop_area:
            raise ConfigError("crop_area has no effect without augment. Leave one of them out.")


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(ImageConfig):
    """The settings of `task: classify`, for text and for images."""

    text_column: str | tuple[str, ...] | None = setting(None, "the column of the text, or two columns for pairs")
    label_column: str | None = setting(None, "the column of the class")
    label_names: tuple[str, ...] | None = setting(None, "the classes, in order (default: those in train_data)")
    probe: bool = setting(False, "on images, train only a linear layer on the encoder's standardised features")

    def __post_init__(self) -> None:
        super().__post_init__()
        unused = {"train_only": self.train_only, "zero_stage": self.zero_stage, "a pipeline": self.stages > 1}
        unused["fsdp"] = self.fsdp
        for name, is_set in unused.items():
            if self.probe and is_set:
                raise ConfigError(f"A probe trains one linear layer, and has no use for {name}. Leave it out.")

    @property
    def chooses_what_trains(self) -> bool:
        return self.probe or super().chooses_what_trains


@dataclass(frozen=True, kw_only=True)
class MaskedImageConfig(ImageConfig):
    """The settings of `task: mae`."""

    reconstructions: int = setting(8, "images in the picture that each validation writes; 0 writes none", low=0)
