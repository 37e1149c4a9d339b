"""Builds the models that accompany a policy, such as the reference and the critic, sharing its frozen weights.

A shared weight is one `nn.Parameter` that several models hold, so it takes memory once, under any engine.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from sat.checkpoint.lazy_tensor import LazyTensor
from sat.errors import CheckpointError, ConfigError
from sat.model import ownership
from sat.model.base_model import BaseModel
from sat.model.mixins import LoraMixin, ScoreHeadMixin, ValueHeadMixin
from sat.model.mixins.targets import innermost
from sat.model.pretrained import lineage, loading
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.pretrained.weights import tensors_by_plain_name
from sat.resources import locate
from sat.training import Task

#: The names of the mixins that are added to a policy and a critic.
LORA, VALUE = "rlhf", "value"


def check_continues_text(model: BaseModel, role: str) -> None:
    """Raise unless the model is a decoder-only language model. `role` names it in the message."""
    if model.part_names or not model.predicts_tokens or model.config.is_decoder:
        raise ConfigError(f"The {role} must be a model that continues text, and {type(model).__name__} is none.")


# What trains


def train_lora(model: BaseModel, rank: int) -> None:
    """Add a LoRA to every linear layer in the model's layers, unless it has this one already, and train only that."""
    if LORA not in model.mixins:
        model.add_mixin(LORA, LoraMixin(r=rank, lora_alpha=2 * rank, targets=["attention", "mlp"], split_fused=False))
    own_rank = model.get_mixin(LORA).r
    if own_rank != rank:
        raise ConfigError(
            f"lora_rank is {rank}, but the model has the LoRA {LORA!r} already, of rank {own_rank}. Set that."
        )
    model.train_only(LORA)


def new_mixins(model: BaseModel) -> list[str]:
    """Return the mixins that were added to the model and have no weight from its checkpoint, except side heads."""
    loaded = model.provenance.origin.loaded if model.provenance.origin else ()
    from_checkpoint = {id(p) for name, p in model.named_parameters() if ownership.plain_path(name) in loaded}
    # A dry run reads no weights, and knows only the names of the checkpoint's mixins.
    bases = lineage.known(model) if model.provenance.source and not model.provenance.origin else []
    names = []
    for name in ownership.added_mixins(model):
        if bases and name in bases[-1].mixins:
            continue
        mixin = model.get_mixin(name)
        is_idle = isinstance(mixin, ScoreHeadMixin | ValueHeadMixin) or getattr(mixin, "is_merged", False)
        if not is_idle and from_checkpoint.isdisjoint(ownership.select(model, [name])):
            names.append(name)
    return names


def train_top_layers(model: BaseModel, count: int) -> None:
    """Freeze all but the last `count` layers and the final norm."""
    depth = len(model.transformer.layers)
    if count > depth:
        raise ConfigError(f"top_layers is {count}, but the model has {depth} layers.")
    paths = [f"transformer.layers.{layer}" for layer in range(depth - count, depth)]
    if model.transformer.use_final_layernorm:
        paths.append("transformer.final_layernorm")
    model.train_only(*paths)


def add_value_head(model: BaseModel) -> None:
    """Give the model a value head that trains. It starts at zero, or in a reward model as the head that scores."""
    if VALUE not in model.mixins:
        head = ValueHeadMixin(model.config.hidden_size)
        model.add_mixin(VALUE, head)
        score = dict(model.mixins.items()).get("score")
        if isinstance(score, ScoreHeadMixin) and score.linear.out_features == 1:
            gain, offset = getattr(score, "gain", 1.0), getattr(score, "offset", 0.0)
            bias = 0.0 if score.linear.bias is None else score.linear.bias
            with torch.no_grad():
                head.linear.weight.copy_(score.linear.weight * gain)
                head.linear.bias.zero_().add_(bias * gain + offset)
        elif is_classifying_decoder(type(model), vars(model.config)):
            weight = innermost(model.get_submodule(model.head_prefix + "classifier")).weight
            if len(weight) == 1:
                with torch.no_grad():
                    head.linear.weight.copy_(weight)
    model.mixins[VALUE].requires_grad_(True)


def copy_recompute_setting(policy: BaseModel, model: BaseModel) -> None:
    """Have `model` recompute its layers in the backward pass if the policy recomputes any."""
    recomputes = policy.transformer.checkpoint_activations or bool(policy.mixin_stack.binding.recomputed)
    for leaf in model.leaf_models():
        leaf.transformer.checkpoint_activations = recomputes


# Copying the policy


def add_reference(task: Task, policy: BaseModel, shares: bool) -> BaseModel:
    """Add the extra model "reference" to a task, frozen: the config's `reference_model`, or a copy of the policy.

    If `shares`, it holds the policy's own frozen weights wherever its own would be equal.
    """
    config = task.config
    if config.zero_init:
        raise ConfigError(f"task: {config.task} copies the model, which zero_init would have sharded. Leave it out.")
    if config.reference_model is None:
        task.record_input("reference", "the policy")
        reference = ownership.copy_with(policy, _frozen_parameters(policy) if shares else {})
        task.add_model("reference", reference.requires_grad_(False))
        return reference
    reference = load_language_model(config.reference_model, policy, "reference").requires_grad_(False)
    task.record_input("reference", reference)
    task.add_model("reference", reference)
    if shares:
        share_frozen_weights(reference, policy)
    return reference


def copy_as_critic(policy: BaseModel, reference: BaseModel | None, shares: bool) -> BaseModel:
    """Return a copy of the policy to train as the critic.

    A critic never uses the language head. So if `reference` is a copy of the policy too, the critic holds that one's.
    """
    shared = _frozen_parameters(policy) if shares else {}
    if reference is not None:
        of_reference = dict(reference.named_parameters())
        for name, parameter in policy.named_parameters():
            if "lm_head" in name.split(".") and parameter is not policy.transformer.word_embeddings.weight:
                shared[parameter] = of_reference[name]
    return ownership.copy_with(policy, shared)


def _frozen_parameters(model: BaseModel) -> dict[nn.Parameter, nn.Parameter]:
    """Map each frozen parameter to itself, which tells `copy_with` to share it."""
    return {parameter: parameter for parameter in model.parameters() if not parameter.requires_grad}


def share_frozen_weights(model: BaseModel, policy: BaseModel) -> None:
    """Replace each frozen parameter of `model` by the policy's of the same name, if that is frozen and equal too."""
    frozen = {ownership.plain_path(name): p for name, p in policy.named_parameters() if not p.requires_grad}
    candidates = []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad and ownership.plain_path(name) in frozen:
            candidates.append((parameter, frozen[ownership.plain_path(name)]))
    # Compare in the policy's dtype, since a resumed policy may have been rounded to the one that all models run in.
    equal_here = [torch.equal(own.to(other), other) for own, other in candidates]
    equal_by_rank = model.transformer.parallel_group.gather_objects(equal_here)
    shared = dict(pair for i, pair in enumerate(candidates) if all(equal[i] for equal in equal_by_rank))
    for module in model.modules():
        for key, own in module._parameters.items():
            if own is not None:
                module._parameters[key] = shared.get(own, own)


# Loading


class PublishedScoreMixin(ScoreHeadMixin):
    """The head of a decoder that transformers has saved as a sequence classifier, as most published reward models are.

    Its class marks the model as one that must read text the way transformers gives it, with no end token added.
    """

    def __init__(self, hidden_size: int, label_names: Sequence[str], problem_type: str | None) -> None:
        super().__init__(hidden_size, len(label_names), "last", bias=False, label_names=label_names)
        self.problem_type = problem_type


def classifier_weight(stored: StoredCheckpoint) -> LazyTensor:
    """Return the weight [classes, hidden] of the classifier in a decoder's checkpoint."""
    tensors = tensors_by_plain_name(stored, {})
    name = stored.model_class().head_prefix + "classifier.weight"
    if name not in tensors:
        raise CheckpointError(f"{stored.place} is a classifier by its config, but lacks {stored.describe(name)}.")
    return tensors[name]


def is_classifying_decoder(cls: type[BaseModel], settings: Mapping[str, Any]) -> bool:
    """Return whether a model of this class and these settings is a decoder with a sequence classifier as its head."""
    return cls.predicts_tokens and not cls.part_names and settings.get("task_head") == "sequence_classification"


def load_model(name: str | os.PathLike[str], **overrides: Any) -> BaseModel:
    """Load a model in its stored dtype.

    A decoder that transformers saved as a sequence classifier gets that head as the side head `score`, like the models
    of `task: reward`. A stored run knows its reward model and its critic by the names that their weights then have.
    """
    folder = locate(name)  # only once, since it may ask the hub
    stored, adapter = loading.open_with_adapter(folder, None, True, {})
    if stored.hugging_face is None or adapter or not is_classifying_decoder(stored.model_class(), stored.settings):
        return loading.from_pretrained(None, folder, overwrite_args=overrides, dtype="auto")[0]
    # The file has no language head to load.
    overrides |= {"task_head": "causal_lm", "num_labels": None, "tie_word_embeddings": True}
    model, _ = loading.from_pretrained(None, folder, overwrite_args=overrides, dtype="auto")
    weight, id2label = classifier_weight(stored), stored.hf_config.get("id2label") or {}
    label_names = [id2label.get(str(number), str(number)) for number in range(weight.shape[0])]
    head = PublishedScoreMixin(model.config.hidden_size, label_names, stored.settings["problem_type"])
    model.add_mixin("score", head)
    weight.copy_to(head.linear.weight.detach())
    return model


def load_language_model(name: str, policy: BaseModel, role: str) -> BaseModel:
    """Load a model that will read the policy's token ids, sharded as the policy is. Its vocabulary must be the same."""
    model = load_model(name, model_parallel_size=policy.transformer.parallel_group.size)
    if role != "critic" or not is_classifying_decoder(type(model), vars(model.config)):
        check_continues_text(model, role)
    is_same = model.config.vocab_size == policy.config.vocab_size
    if is_same and model.tokenizer is not None and policy.tokenizer is not None:
        is_same = model.tokenizer.backend.get_vocab() == policy.tokenizer.backend.get_vocab()
    if not is_same:
        raise ConfigError(f"The {role}, {name}, has another vocabulary than the policy. Name one with the same.")
    return model
