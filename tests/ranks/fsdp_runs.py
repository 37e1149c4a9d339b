"""Runs under FSDP. `test_fsdp.py` compares their folders with one process's."""

import sys
from unittest import mock

import pytest
import torch

import sat
from ranks import fsdp_memory
from ranks import training as shared
from runs import DROPOUT, MODEL
from sat.errors import ConfigError, ShardingError
from sat.hooks import non_conflict
from sat.model import BaseMixin
from sat.mpu.layers import VocabularyModule
from sat.training import Callback
from support import Operations


class Parts(BaseMixin):
    """Runs each layer by its parts without calling it, as CogVLM does, and has a scalar and a matrix of its own."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(0.7))
        self.mix = torch.nn.Parameter(torch.eye(32)[:1].clone())

    def layer_forward(self, hidden_states, mask, **kw_args):
        layer = self.transformer.layers[kw_args["layer_id"]]
        hidden_states = hidden_states + layer.attention(layer.input_layernorm(hidden_states), mask, **kw_args)
        normed = layer.post_attention_layernorm(hidden_states) * (1 + layer.mlp.dense_4h_to_h.bias + self.mix)
        return hidden_states + self.gain * layer.mlp(normed, **kw_args)


class Moody(BaseMixin):
    """Each batch's first token decides which layer is skipped, and whether a mixin's weight is used."""

    def __init__(self):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.full((32,), 0.1))

    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        kw_args["output_cross_layer"]["mood"] = int(input_ids[0, 0]) % 5
        words = old_impl(input_ids, **kw_args)
        return words + self.shift if input_ids[0, 0] % 7 == 0 else words

    @non_conflict
    def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
        kw_args["output_cross_layer"]["mood"] = kw_args["mood"]
        if kw_args["layer_id"] == kw_args["mood"]:
            return hidden_states
        output = old_impl(hidden_states, mask, **kw_args)
        return output.detach() if (kw_args["layer_id"], kw_args["mood"]) == (1, 4) else output


class Borrower(BaseMixin):
    """Uses the first layer's norm in every layer."""

    @non_conflict
    def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
        return old_impl(self.transformer.layers[0].input_layernorm(hidden_states), mask, **kw_args)


class Shrinker(BaseMixin):
    """Changes a weight in place."""

    @non_conflict
    def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
        with torch.no_grad():
            self.transformer.layers[kw_args["layer_id"]].input_layernorm.weight.mul_(0.9)
        return old_impl(hidden_states, mask, **kw_args)


class Standardizer(BaseMixin):
    """Sets its weight from the first batch, through `.data`."""

    def __init__(self):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.zeros(32))

    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        words = old_impl(input_ids, **kw_args)
        if not self.shift.any():
            self.shift.data.copy_(words.mean((0, 1)))
        return words - self.shift


class FirstRows(BaseMixin):
    """Trains only the first rows of two matrices, by hooks on their gradients."""

    def attach(self, edit):
        transformer = edit.model.transformer
        for weight in (transformer.word_embeddings.weight, transformer.layers[1].mlp.dense_h_to_4h.weight):
            weight.register_hook(lambda grad: grad * (torch.arange(len(grad)) < 50).float()[:, None])


class LateWriter(BaseMixin):
    """Changes a weight in its third pass, in the way that `how` names."""

    def __init__(self, how):
        super().__init__()
        self.how, self.shift, self.passes = how, torch.nn.Parameter(torch.zeros(32)), 0
        self.kept = [self.shift]

    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        self.passes += 1
        if self.passes == 3:
            WRITES[self.how](self)
        return old_impl(input_ids, **kw_args) + self.shift


WRITES = {
    "through data": lambda mixin: mixin.shift.data.add_(1e-9),
    "through a kept reference": lambda mixin: mixin.kept[0].data.add_(1),
    "new data": lambda mixin: setattr(mixin.shift, "data", torch.ones(32)),
    "new parameter": lambda mixin: setattr(mixin, "shift", torch.nn.Parameter(torch.ones(32))),
    "frozen": lambda mixin: mixin.shift.requires_grad_(False),
    "in the backward pass": lambda mixin: mixin.shift.register_hook(lambda grad: mixin.shift.data.sub_(grad)),
}


class Clamper(BaseMixin):
    """Clamps an accumulated gradient: a matrix's or a vector's, or with neither, from within a pass."""

    def __init__(self, path=None):
        super().__init__()
        self.path, self.shift = path, torch.nn.Parameter(torch.zeros(32))

    def attach(self, edit):
        if self.path:
            edit.model.get_parameter(self.path).register_post_accumulate_grad_hook(self.clamp)

    def clamp(self, weight):
        weight.grad.clamp_(-1, 1)

    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        self.shift.register_post_accumulate_grad_hook(self.clamp)
        return old_impl(input_ids, **kw_args) + self.shift


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return (8 * weight).round() / 8

    @staticmethod
    def backward(ctx, grad):
        return grad


class Handy(BaseMixin):
    """Treats weights as objects: it keeps them in a list, marks one, hooks one in a pass, and reports views of them."""

    loss_weights, transient = {"odd": 1.0}, ("norms", "is_hooked")

    def __init__(self):
        super().__init__()
        self.shift, self.is_hooked = torch.nn.Parameter(torch.zeros(32)), False

    def attach(self, edit):
        self.norms = [layer.input_layernorm.weight for layer in edit.model.transformer.layers]
        edit.model.transformer.layers[1].mlp.dense_h_to_4h.weight.boost = 3.0

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        self.to(hidden_states.device)
        if not self.is_hooked and torch.is_grad_enabled():
            self.is_hooked = True
            self.shift.register_hook(lambda grad: grad * (torch.arange(32) < 9))
        weight = self.transformer.layers[kw_args["layer_id"]].mlp.dense_h_to_4h.weight
        kw_args["output_this_layer"]["views"] = [weight, weight.T[0]]
        hidden_states = hidden_states * Rounded.apply(self.norms[kw_args["layer_id"]]) + self.shift
        return old_impl(hidden_states, **kw_args) * getattr(weight, "boost", 1)

    @sat.hook
    def head_forward(self, hidden_states, layer_outputs, **kw_args):
        return sum(view.square().mean() for output in layer_outputs for view in output["views"])


class Saliency(BaseMixin):
    """Takes gradients through the layers in the middle of a pass."""

    loss_weights = {"odd": 1.0}  # noqa: RUF012

    @sat.hook
    def head_forward(self, hidden_states, **kw_args):
        return torch.autograd.grad(hidden_states.sum(), self.transformer.word_embeddings.weight, retain_graph=True)[0]


def mixin(name, **arguments):
    return {"mixins": {"odd": {"class": name, **arguments}}}


FAMILIES = {"dense": shared.LLAMA, "experts": shared.EXPERTS, "hybrid": shared.RECURRENT}
#: `test_fsdp.py` saves each family with a tokenizer.
POLICIES = {family: shared.GRPO | {"model": f"{family}-policy", "train_iters": 2} for family in FAMILIES}
FAMILY_RUNS = {f"lm-{family}": settings | shared.RAGGED for family, settings in FAMILIES.items()}
FAMILY_RUNS |= {f"packed-{family}": settings | shared.PACKED for family, settings in FAMILIES.items()}
FAMILY_RUNS |= {f"grpo-{family}": settings for family, settings in POLICIES.items()}
QUANTIZED = {"model": "base", "mixins": {"quantize": {"class": "QuantizeMixin", "bits": 8}, **shared.LORA["mixins"]}}
#: It keeps each layer's gate in a mixin.
CHATGLM2 = {key: value for key, value in MODEL.items() if key != "tie_word_embeddings"}
CHATGLM2["model_class"] = "ChatGLM2Model"
#: Some micro-batches have no image, so that only one rank runs the tower.
IMAGES = {"model": "images/llava", "train_data": "images/chats.jsonl", "valid_data": "images/chats.jsonl"}
IMAGES |= {"batch_size": 1, "seq_length": 128, "train_iters": 2, "checkpoint_activations": True, "lr": 1e-3}
HSDP, TENSOR = {"fsdp_shard_size": 2}, {"model_parallel_size": 2}
#: By the number of ranks. Each is also stopped halfway and resumed, if its name ends in "+".
RUNS = {
    2: {
        "tied+": {"model": DROPOUT, **shared.RAGGED},
        **FAMILY_RUNS,
        "parts": mixin("Parts") | {"checkpoint_activations": True},
        "moody": mixin("Moody") | {"batch_size": 1},
        "handy": mixin("Handy"),
        "gradient-hooks": mixin("FirstRows"),
        "gradient-hooks-bf16": mixin("FirstRows") | {"model": "base", "bf16": True},
        "unused": {"mixins": shared.HOOKED["mixins"]},
        "poisoned": shared.POISONED,
        "bf16+": {"bf16": True, **shared.LLAMA, "checkpoint_activations": True},
        "fp16+": shared.FP16,
        "lora-bf16+": {"bf16": True, **shared.LORA, "model": "half-base"},
        "dora": shared.DORA,
        "quantized": QUANTIZED,
        "frozen-start": shared.LLAMA | {"freeze_layers": 2, "freeze": "transformer.word_embeddings"},
        "outer-gates": {"model": CHATGLM2},
        "images": IMAGES,
        "gemma4": {"model": shared.GEMMA4_EXPERTS, **shared.SINKS, "checkpoint_activations": True},
        "mixtral": {**shared.MIXTRAL, "split": "9,1", "eval_interval": 2},
        "expert-lora": shared.BIASED_EXPERTS | shared.EXPERT_LORA,
        "packed-smeared": shared.SMEARED | shared.WINDOW,
        "lamb+": {"optimizer": "lamb", **shared.LLAMA},
        "half-moment+": {"first_moment_dtype": "bfloat16"},
        "adagrad+": shared.ADAGRAD,
        "own-optimizer+": shared.SIGN | mixin("Parts"),
        "best+": shared.BEST,
        "classify": shared.CLASSIFY,
        "mae": shared.MAE,
        "seq2seq": shared.SEQ2SEQ,
        "reward": {"task": "reward", **shared.PAIRS},
        "dpo": shared.TURNS,
        "distill": shared.DISTILL,
        "distill-shared": shared.ON_POLICY | shared.SHARING,
        "ppo+": shared.MIXED,
        "ppo-separate+": shared.SEPARATE,
        # With the default seed, a draw in the second round is 2e-8 from the edge between two tokens.
        "grpo-kl+": shared.WITH_KL | {"fsdp_keep_gathered": True, "seed": 1},
        "tools": shared.TOOLS,
        "replicas-only": {"fsdp_shard_size": 1, **shared.SEPARATE},
    },
    4: {
        **{f"hsdp-{name}": settings | HSDP for name, settings in FAMILY_RUNS.items()},
        **{f"tensor-{name}": settings | TENSOR for name, settings in FAMILY_RUNS.items()},
        "four-moody+": mixin("Moody") | {"batch_size": 1},
        "hsdp-ppo+": shared.SEPARATE | HSDP,
        "tensor-lamb+": {"optimizer": "lamb", **TENSOR},
        "tensor-replicas": {"fsdp_shard_size": 1, **TENSOR, **shared.LORA},
    },
    8: {"eight-ranks": HSDP | TENSOR | shared.LLAMA},
}
FSDP = {"fsdp": True}
#: Half a run in the first layout, and the rest in the second.
SWITCHES = {
    "to-zero3": (FSDP, {"zero_stage": 3}),
    "from-zero1": ({"zero_stage": 1}, FSDP),
    "to-tensor": (FSDP, TENSOR),
    "from-tensor": (TENSOR, FSDP),
    "from-tensor-sgd": (TENSOR | shared.SGD, FSDP | shared.SGD),
}
#: Each mixin that FSDP refuses, and a part of the message.
REFUSED = {
    "Borrower": r"layers\.0\.input_layernorm\.\w+ is used while FSDP has it sharded",
    "Shrinker": r"changes transformer\.layers\.0\.input_layernorm\.weight in place",
    "Standardizer": r"changes mixins\.odd\.shift in place",
    "Saliency": "Gradients are taken through the layers within a pass",
}


def alone(settings):
    return shared.alone({key: value for key, value in settings.items() if not key.startswith("fsdp")})


def run(name, settings, ranks):
    if name != "lora-bf16+":
        shared.run(name, settings | FSDP, ranks)
        return
    for save, stop in ((name, None), (f"{name}resumed", 2), (f"{name}resumed", None)):
        model = sat.train(shared.spread(settings | FSDP, ranks) | {"save": save, "exit_interval": stop})
    assert {(p.dtype, p.requires_grad) for p in model.parameters()} == {(torch.bfloat16, False), (torch.float32, True)}


def in_place(name, _, ranks):
    """Train a model that the caller has, with the fused loss, and look at it from a callback."""
    model, tokens, seen = sat.AutoModel.from_pretrained("base")[0], torch.tensor([[5, 6, 7]]), []
    fork, before, parameters = model.fork(), model(tokens)[0].detach(), list(model.parameters())
    classes = [type(module) for module in model.modules()]

    class Look(Callback):
        def on_step_end(self, state):
            for gathers in (1 + MODEL["num_layers"], 0):  # the layers stay gathered until the next update
                with Operations() as operations:
                    seen.append(state.infer(lambda model, data: model.loss(data), tokens))
                assert operations.count("allgather") == gathers
            with pytest.raises(ConfigError, match="no rank has the whole model"):
                _ = state.model

    with mock.patch.object(VocabularyModule, "project", side_effect=AssertionError("the loss is not fused")):
        sat.train(shared.spread(FSDP, ranks) | {"save": name, "fsdp_keep_gathered": True}, model, callbacks=[Look()])
    assert all(
        now is old and type(now) is torch.nn.Parameter for now, old in zip(model.parameters(), parameters, strict=True)
    )
    assert classes == [type(module) for module in model.modules()] and "run_layers" not in vars(model.transformer)
    torch.testing.assert_close(seen[-1], model.loss(tokens))
    assert torch.equal(fork(tokens)[0], before) and not torch.equal(model(tokens)[0], before)


def refusals(name, _, ranks):
    for cls, message in REFUSED.items():
        with pytest.raises(ShardingError, match=message):
            sat.train(shared.spread(FSDP | mixin(cls), ranks))
    for how in WRITES:
        with pytest.raises(ShardingError, match=r"changes mixins\.odd\.shift in place"):
            sat.train(shared.spread(FSDP | mixin("LateWriter", how=how), ranks))
    for path, named in (
        ("transformer.final_layernorm.bias", "final_layernorm.bias"),
        ("transformer.layers.0.attention.dense.weight", r"shape \[32, 32\]"),
        (None, r"shape \[32\]"),
    ):
        with pytest.raises(ShardingError, match=f"{named} has a hook from register_post_accumulate"):
            sat.train(shared.spread(FSDP | mixin("Clamper", path=path), ranks))
    with pytest.raises(ConfigError, match="cannot run with FSDP"):
        shared.train(shared.spread(FSDP | shared.ROW_NORMED, ranks))
    with pytest.raises(ShardingError, match="fsdp_shard_size is 3, which does not divide the 2 ranks"):
        sat.train(shared.spread(FSDP | {"fsdp_shard_size": 3}, ranks))


def finish(name, _, ranks):
    """Finish a run that one process has begun."""
    sat.train(shared.spread(FSDP, ranks) | {"save": name})


def main(wanted):
    ranks = shared.start_ranks()
    jobs = [(run, *pair) for pair in RUNS[ranks].items()]
    if ranks == 2:
        jobs += [(shared.switch, *pair) for pair in SWITCHES.items()]
        jobs += [(finish, "from-one-process", None), (refusals, "refusals", None), (in_place, "in-place", None)]
    elif ranks == 4:
        jobs.insert(0, (fsdp_memory.measure, "memory", None))
    shared.run_jobs(jobs, wanted, stops_at_failure=False)


if __name__ == "__main__":
    main(sys.argv[1:])
