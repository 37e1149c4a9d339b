"""Further models that hold the very parameters of the run's own wherever those never change."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from sat.errors import ConfigError
from sat.model import ownership
from sat.model.base_model import BaseModel
from sat.model.mixins import LoraMixin, ScoreHeadMixin, ValueHeadMixin
from sat.rlhf.published import load_role
from sat.training.building import set_precision
from sat.training.config import TrainConfig
from sat.training.fingerprint import Fingerprint, fingerprint_of
from sat.training.tasks.task import Task

#: The names of the mixins that PPO adds.
LORA, VALUE = "rlhf", "value"


def check_continues_text(model: BaseModel, role: str) -> None:
    if model.part_names or not model.predicts_tokens or model.config.is_decoder:
        raise ConfigError(f"The {role} must be a model that continues text, and {type(model).__name__} is none.")


def add_lora(model: BaseModel, rank: int) -> None:
    """On every linear layer of the stack. It alone trains."""
    if LORA not in model.mixins:
        model.add_mixin(LORA, LoraMixin(r=rank, lora_alpha=2 * rank, targets=["attention", "mlp"], split_fused=False))
    elif (own := model.get_mixin(LORA).r) != rank:
        raise ConfigError(f"lora_rank is {rank}, but the model has PPO's LoRA already, of rank {own}. Set that.")
    model.train_only(LORA)


def train_top_layers(model: BaseModel, count: int) -> None:
    depth = len(model.transformer.layers)
    if count > depth:
        raise ConfigError(f"top_layers is {count}, but the model has {depth} layers.")
    norm = ["transformer.final_layernorm"] * model.transformer.use_final_layernorm
    model.train_only(*(f"transformer.layers.{layer}" for layer in range(depth - count, depth)), *norm)


def add_value_head(model: BaseModel) -> None:
    """It starts at zero, or as the score head of a reward model."""
    if VALUE not in model.mixins:
        model.add_mixin(VALUE, head := ValueHeadMixin(model.config.hidden_size))
        score = dict(model.mixins.items()).get("score")
        if isinstance(score, ScoreHeadMixin) and score.linear.out_features == 1:
            gain, bias = getattr(score, "gain", 1.0), 0.0 if score.linear.bias is None else score.linear.bias
            with torch.no_grad():
                head.linear.weight.copy_(score.linear.weight * gain)
                head.linear.bias.zero_().add_(bias * gain + getattr(score, "offset", 0.0))
    model.mixins[VALUE].requires_grad_(True)


def note_source(task: Task, role: str, model: BaseModel | None, **facts: Any) -> None:
    """Record what a role starts as, for a resumed run to compare: a model as it was loaded, or None for the policy."""
    if task.config.save is None and task.config.load is None:
        return
    if model is None:
        task.role_fingerprints[role] = Fingerprint({"its source": "the policy"})
        return
    found = fingerprint_of(model)
    task.role_fingerprints[role] = dataclasses.replace(found, facts={"its source": "a model"} | found.facts | facts)


def reference_for(policy: BaseModel, task: Task, shares: bool) -> BaseModel:
    """The policy as it now is, or the config's `reference_model`, frozen."""
    config, name = task.config, task.config.reference_model
    if config.zero_init:
        raise ConfigError(f"task: {config.task} copies the model, which zero_init would have divided. Leave it out.")
    if name is None:
        note_source(task, "reference", None)
        return ownership.copy_with(policy, {p: p for p in _frozen(policy) if shares}).requires_grad_(False)
    reference = load_beside(policy, name, "reference").requires_grad_(False)
    note_source(task, "reference", reference)
    return settled(reference, [policy] * shares, config)


def critic_from(policy: BaseModel, reference: BaseModel | None, shares: bool) -> BaseModel:
    """The policy as it now is. A critic has no use for a language head, so it takes that of a copied `reference`."""
    same = {p: p for p in _frozen(policy) if shares}
    if reference is not None:
        theirs, table = dict(reference.named_parameters()), policy.transformer.word_embeddings.weight
        heads = {name: p for name, p in policy.named_parameters() if "lm_head" in name.split(".") and p is not table}
        same |= {p: theirs[name] for name, p in heads.items()}
    return ownership.copy_with(policy, same)


def load_beside(policy: BaseModel, name: str, role: str, reads_ids: bool = True) -> BaseModel:
    """Split as the policy is. A role that `reads_ids` of the policy's must give them the same meaning."""
    model = load_role(name, model_parallel_size=policy.transformer.parallel_group.size)
    if reads_ids:
        check_continues_text(model, role)
        words = [m.tokenizer.backend.get_vocab() for m in (model, policy) if m.tokenizer is not None]
        if model.config.vocab_size != policy.config.vocab_size or words[:1] != words[-1:]:
            raise ConfigError(f"The {role}, {name}, has another vocabulary than the policy. Name one with the same.")
    return model


def settled(model: BaseModel, others: Iterable[BaseModel], config: TrainConfig) -> BaseModel:
    """In the run's precision, and holding the frozen parameters of `others` in place of its own equal ones."""
    set_precision(model, config)
    group, same = model.transformer.parallel_group, dict[nn.Parameter, nn.Parameter]()
    for other in others:
        theirs = {ownership.plain_path(name): p for name, p in other.named_parameters() if not p.requires_grad}
        pairs = [(p, theirs.get(ownership.plain_path(name))) for name, p in model.named_parameters()]
        # A resumed policy may have been rounded to the type that every role will run in.
        equal = [q is not None and not p.requires_grad and torch.equal(p.to(q), q) for p, q in pairs]
        votes = group.gather_objects(equal)
        same |= {p: q for i, (p, q) in enumerate(pairs) if q is not None and all(vote[i] for vote in votes)}
    for module in model.modules():
        for key, parameter in module._parameters.items():
            module._parameters[key] = parameter if parameter is None else same.get(parameter, parameter)
    return model


def describe(policy: BaseModel, roles: Mapping[str, BaseModel]) -> str:
    known, texts = {id(p) for p in policy.parameters()}, []
    for name, role in roles.items():
        sizes = ownership.unsharded_sizes(role)
        own = sum(size for key, size in sizes.items() if key not in known)
        texts.append(f"the {name} {own:,} of {sum(sizes.values()):,}")
        known |= sizes.keys()
    return f"Parameters that are not shared: {'; '.join(texts)}."


def recompute_like(policy: BaseModel, model: BaseModel) -> None:
    recomputes = policy.transformer.checkpoint_activations or bool(policy.mixin_stack.binding.recomputed)
    for runner in model.leaf_models():
        runner.transformer.checkpoint_activations = recomputes


def _frozen(model: BaseModel) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if not parameter.requires_grad]
