"""Random stacks of the built-in mixins, each with a plain twin that computes the same by other means."""

import random

import torch
from torch.nn.utils import parametrize

from sat import BaseModel
from sat.model import GPT2Model
from sat.model.mixins import (
    ActivationMixin,
    AdapterMixin,
    CachedAutoregressiveMixin,
    LoraMixin,
    MLPHeadMixin,
    PrefixTuningMixin,
    RecomputeMixin,
    ScoreHeadMixin,
    SerializedEmbeddingMixin,
    SerializedLinearMixin,
    ValueHeadMixin,
)
from sat.model.ownership import owned_tensors, plain_path
from sat.mpu import VocabParallelHead
from support import ids, randomize, tiny

VOCAB = 1001
TOKENS = ids(3, 9, VOCAB)
MASK = torch.tensor([[0] * 4 + [1] * 5, [1] * 9, [0] + [1] * 8])
#: The mixins that change results, other than LoRA.
SEMANTIC = ("prefix", "adapter", "value", "score", "mlp-head")


def draw(seed):
    """The base's settings, and a factory for each mixin in a random order."""
    rng = random.Random(seed)
    pick = rng.choice
    settings = {"vocab_size": VOCAB, "model_parallel_size": 1, "num_multi_query_heads": pick([0, 2]), "is_causal": True}
    settings |= {"layernorm_order": pick(["pre", "post", "sandwich"]), "is_gated_mlp": pick([False, True])}
    settings |= {"is_rotary_emb": pick([False, True])} | pick([{"cls": BaseModel}, {"tie_word_embeddings": True}, {}])
    own_head = rng.random() < 0.15

    def lora():
        choices = ["query_key_value:qv", "attention", "mlp", "1.mlp.dense_4h_to_h", *([] if own_head else ["lm_head"])]
        options = {"targets": rng.sample(choices, 2), "use_dora": rng.random() < 0.4, "use_rslora": pick([False, True])}
        options |= {"r": rng.randint(1, 3), "lora_alpha": 2, "layer_range": pick([None, [1]])}
        return (
            LoraMixin,
            (),
            options | {"split_fused": "query_key_value:qv" in options["targets"] or pick([False, True])},
        )

    calls = {
        "lora": lora(),
        "lora2": lora(),
        "prefix": (PrefixTuningMixin, (2, 8, settings["num_multi_query_heads"] or 4, 3), {}),
        "adapter": (AdapterMixin, (2, 32, 5), {}),
        "value": (ValueHeadMixin, (32,), {}),
        "score": (ScoreHeadMixin, (32, pick([1, 3])), {}),
        "linear": (
            SerializedLinearMixin,
            (pick([2, 5]), pick(["output", "rows", "reduce"]), pick([None, "transformer.layers"])),
            {},
        ),
        "embed": (SerializedEmbeddingMixin, (pick([2, 7]),), {}),
        "recompute": (RecomputeMixin, (), pick([{}, {"every": 2}, {"layers": [-1]}])),
        "cached": (CachedAutoregressiveMixin, (), {}),
        "probe": (ActivationMixin, (pick(["attention_fn", "mlp_forward", "layer_forward", "head_forward"]),), {}),
    }
    chosen = {name: calls[name] for name in rng.sample(list(calls), rng.randint(4, len(calls)))}
    return settings, chosen | ({"mlp-head": (MLPHeadMixin, (32, 7, VOCAB), {})} if own_head else {})


def build(seed, only=None):
    settings, calls = draw(seed)
    model = tiny(**settings)
    for name, (cls, args, kwargs) in calls.items():
        if only is None or name in only:
            replaces = ["gpt2-final"] if name == "mlp-head" and isinstance(model, GPT2Model) else []
            model.add_mixin(name, cls(*args, **kwargs), replaces=replaces)
    return randomize(model, seed)


class Updated(torch.nn.Module):
    """LoRA and DoRA as the papers write them: on the weight, part by part."""

    def __init__(self, layer, tensors, sizes):
        super().__init__()
        self.scaling, self.tensors, self.sizes = layer.scaling, tensors, sizes

    def forward(self, weight):
        parts = list(weight.split(self.sizes or len(weight)))
        for j in [j for j in range(len(parts)) if f"matrix_A.{j}" in self.tensors]:
            parts[j] = parts[j] + self.scaling * self.tensors[f"matrix_B.{j}"] @ self.tensors[f"matrix_A.{j}"]
            if f"magnitude.{j}" in self.tensors:
                parts[j] = parts[j] * (self.tensors[f"magnitude.{j}"] / parts[j].norm(dim=1).detach())[:, None]
        return torch.cat(parts)


def plain_twin(seed, model):
    """Over `model`'s own parameters, with no wrapper, slicing, recompute or cache mixin."""
    twin = build(seed, SEMANTIC)
    if model.transformer.lm_head is not None:
        twin.transformer.lm_head = VocabParallelHead(32, VOCAB)
    shared = {plain_path(name): p for name, p in model.named_parameters(remove_duplicate=False)}
    for name in [name for name, _ in twin.named_parameters(remove_duplicate=False)]:
        path, _, attribute = name.rpartition(".")
        setattr(twin.get_submodule(path), attribute, shared[name])
    for name in [name for name in model.mixins if name.startswith("lora")]:
        mixin, owned = model.get_mixin(name), owned_tensors(model, name)
        for path, layer in mixin.layers().items():
            tensors = {key.removeprefix(f"{path}."): t for key, t in owned.items() if key.startswith(f"{path}.")}
            keys = 8 * (model.config.num_multi_query_heads or 4)
            sizes = [32, keys, keys] if path.endswith("query_key_value") and mixin.split_fused else None
            parametrize.register_parametrization(twin.get_submodule(path), "weight", Updated(layer, tensors, sizes))
    return twin


def results(model, plain=False):
    """Logits at real tokens, heads and loss, and one number that depends on them all."""
    output = model(TOKENS, attention_mask=MASK)
    values = {"logits": output[0][MASK.bool()]} | {
        k: v[MASK.bool()] if k == "value" else v for k, v in output.heads.items()
    }
    if plain:
        labels = TOKENS.masked_fill(MASK.cumsum(1) < 2, -100)
        values["loss"] = torch.nn.functional.cross_entropy(output[0][:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    else:
        values["loss"] = model.loss(TOKENS, attention_mask=MASK)
    return values, sum(value.square().mean() for value in values.values())


def near(actual, expected):
    assert actual.keys() == expected.keys()
    floor = 1e-3 * max(x.abs().max() for x in expected.values())
    for name, wanted in expected.items():
        assert (actual[name] - wanted).abs().max() <= 5e-4 * max(wanted.abs().max(), floor), name
