"""Builds the models that accompany a policy, such as the reference and the critic, sharing its frozen weights.

A shared weight is one `nn.Parameter` that several models hold, so it takes memory once, under any engine.
"""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from sat.errors import ConfigError
from sat.model import ownership
from sat.model.base_model import BaseModel
from sat.model.mixins import LoraMixin, ScoreHeadMixin, ValueHeadMixin
from sat.model.pretrained import loading
from sat.resources import locate
from sat.training import Task

#: The names of the mixins that are added to a policy and a critic.
LORA, VALUE = "rlhf", "value"
#: The key of the head in a decoder that transformers has saved as a sequence classifier.
_HF_SCORE_WEIGHT = "score.weight"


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
        raise ConfigError(f"lora_rank is {rank}, but the model has PPO's LoRA already, of rank {own_rank}. Set that.")
    model.train_only(LORA)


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


def load_model(name: str | os.PathLike[str], **overrides: Any) -> BaseModel:
    """Load a model in its stored dtype. A decoder that was saved as a sequence classifier gets the mixin `score`."""
    folder = locate(name)  # only once, since it may ask the hub
    stored = loading.open_checkpoint(folder)
    if stored.hugging_face is None or _HF_SCORE_WEIGHT not in stored.shards[0]:
        return loading.from_pretrained(None, folder, overwrite_args=overrides, dtype="auto")[0]
    overrides["tie_word_embeddings"] = True  # the file has no language head to load
    model, _ = loading.from_pretrained(
        None, folder, overwrite_args=overrides, dtype="auto", _elsewhere=(_HF_SCORE_WEIGHT,)
    )
    weight, hf_config = stored.shards[0][_HF_SCORE_WEIGHT].read(), stored.folder.config
    id2label = hf_config.get("id2label") or {}
    label_names = [id2label.get(str(number), str(number)) for number in range(len(weight))]
    head = PublishedScoreMixin(model.config.hidden_size, label_names, hf_config.get("problem_type"))
    model.add_mixin("score", head)
    with torch.no_grad():
        head.linear.weight.copy_(weight)
    return model


def load_language_model(name: str, policy: BaseModel, role: str) -> BaseModel:
    """Load a model that will read the policy's token ids, sharded as the policy is. Its vocabulary must be the same."""
    model = load_model(name, model_parallel_size=policy.transformer.parallel_group.size)
    check_continues_text(model, role)
    is_same = model.config.vocab_size == policy.config.vocab_size
    if is_same and model.tokenizer is not None and policy.tokenizer is not None:
        is_same = model.tokenizer.backend.get_vocab() == policy.tokenizer.backend.get_vocab()
    if not is_same:
        raise ConfigError(f"The {role}, {name}, has another vocabulary than the policy. Name one with the same.")
    return model
