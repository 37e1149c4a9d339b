"""`check_mixin` passes the built-in mixins, and each check fails for a mixin broken in that way."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from sat import BaseMixin, hook, non_conflict, tokenwise
from sat.model import mixins
from sat.testing import MixinCheckError, check_mixin
from support import same_weights, tiny

BUILT_IN = {
    "lora": lambda: mixins.LoraMixin(r=2, lora_dropout=0.1, targets=["query_key_value:qv", "mlp", "lm_head"]),
    "dora": lambda: mixins.LoraMixin(r=2, use_dora=True, layer_num=1),
    "value": lambda args: mixins.ValueHeadMixin(args.hidden_size),
    "score": lambda args: mixins.ScoreHeadMixin(args.hidden_size),
    "mlp head": lambda args: mixins.MLPHeadMixin(args.hidden_size, 9, 5),
    "prefix": lambda args: mixins.PrefixTuningMixin(args.num_layers, 8, 4, 3),
    "adapter": lambda args: mixins.AdapterMixin(args.num_layers, args.hidden_size, 4),
    "linear": lambda: mixins.SerializedLinearMixin(2),
    "embedding": mixins.SerializedEmbeddingMixin,
    "recompute": mixins.RecomputeMixin,
    "cached": mixins.CachedAutoregressiveMixin,
    "activation": lambda: mixins.ActivationMixin("attention_fn"),
}
QUICK = ("lora", "value", "prefix", "linear")


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in BUILT_IN])
def test_the_built_in_mixins_pass(name):
    model = tiny(num_layers=1, vocab_size=1001, hidden_dropout=0.1)
    check_mixin(BUILT_IN[name], model, tensor_parallel=name == "prefix")
    same_weights(model, tiny(num_layers=1, vocab_size=1001))


class EditsBehindOurBack(BaseMixin):
    def attach(self, edit):
        self.transformer.final_layernorm = torch.nn.Sequential(self.transformer.final_layernorm, torch.nn.Tanh())


class KeepsStateInAnAttribute(BaseMixin):
    def __init__(self):
        super().__init__()
        self.shift = torch.randn(32)

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states + self.shift, **kw_args)


class KeepsLayersInAList(BaseMixin):
    def __init__(self):
        super().__init__()
        self.shifts = [torch.nn.Parameter(torch.zeros(32))]

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states + self.shifts[0], **kw_args)


class RaisesDropoutForGood(BaseMixin):
    def attach(self, edit):
        self.transformer.layers[0].attention.attention_dropout.p = 0.5


class HeadMixesPositions(BaseMixin):
    @hook
    def head_forward(self, hidden_states, **kw_args):
        return hidden_states.cumsum(1)[..., 0]


class MixesPositions(BaseMixin):
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(F.pad(hidden_states, (0, 0, 1, -1)), **kw_args)


class CountsCalls(BaseMixin):
    def __init__(self):
        super().__init__()
        self.calls = itertools.count()

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states + (next(self.calls) / 10 if self.training else 0), **kw_args)


class FalselyTokenwise(BaseMixin):
    cacheable = False

    @tokenwise
    @non_conflict
    def final_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states.cumsum(1), **kw_args)


class BranchesOnValues(BaseMixin):
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) if hidden_states.isfinite().all() else hidden_states


@pytest.mark.parametrize(
    ("cls", "check"),
    [
        (EditsBehindOurBack, "add and delete"),
        (KeepsStateInAnAttribute, "save and load"),
        (KeepsLayersInAList, "save and load"),
        (RaisesDropoutForGood, "add and delete"),
        (HeadMixesPositions, "cache"),
        (MixesPositions, "cache"),
        (CountsCalls, "recompute"),
        (FalselyTokenwise, "chunked loss"),
        (BranchesOnValues, "compile"),
    ],
)
def test_each_check_catches_its_own_fault_and_no_other(cls, check):
    with pytest.raises(MixinCheckError, match=f"  {check}: ") as caught:
        check_mixin(cls, skip=[] if check == "compile" else ["compile"])
    assert list(caught.value.failures) == [check]


def test_a_whole_parameter_on_a_ranks_own_heads_is_caught():
    class Temperature(BaseMixin):  # a local class must reach the other processes too
        def __init__(self):
            super().__init__()
            self.factor = torch.nn.Parameter(torch.ones(()))

        @non_conflict
        def attention_fn(self, q, k, v, mask, dropout_fn, old_impl, **kw_args):
            return old_impl(q * self.factor, k, v, mask, dropout_fn, **kw_args)

    state = torch.get_rng_state()
    with pytest.raises(
        MixinCheckError, match=r"tensor parallel: on rank \d, the gradient of mixins.checked.factor"
    ) as caught:
        check_mixin(Temperature, tensor_parallel=True, skip=["compile"])
    assert len(caught.value.failures) == 1 and torch.equal(torch.get_rng_state(), state)
