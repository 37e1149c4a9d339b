"""`check_mixin` passes the built-in mixins, and each check fails for a mixin broken in that way."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from sat import BaseMixin, hook, last_positions, layer_state, non_conflict, tokenwise
from sat.errors import ConfigError
from sat.model import CLIP, MAE, BertModel, RobertaModel, T5Model, ViTModel, mixins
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
@pytest.mark.quick_cases(1)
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


class TokenShift(BaseMixin):
    """Right in every way. Each subclass breaks it in one."""

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states + self.earlier(hidden_states, kw_args), **kw_args)

    def earlier(self, x, kw_args):
        return last_positions(self, x, 2, kw_args)[:, :, 0]


class IgnoresPadding(TokenShift):
    def earlier(self, x, kw_args):
        return super().earlier(x, kw_args | {"real_tokens": None})


class IgnoresDocuments(TokenShift):
    def earlier(self, x, kw_args):
        return super().earlier(x, kw_args | {"document_ids": None})


class ReadsTheNextToken(TokenShift):
    cacheable = False

    def earlier(self, x, kw_args):
        flipped = {
            key: None if kw_args[key] is None else kw_args[key].flip(1) for key in ("real_tokens", "document_ids")
        }
        return super().earlier(x.flip(1), flipped).flip(1)


class KeepsItsOwnState(TokenShift):
    """Right for one unpadded sequence after another, which is all that a first test tries."""

    transient = ("last",)

    def __init__(self):
        super().__init__()
        self.last = {}

    def earlier(self, x, kw_args):
        cache, layer = kw_args.get("kv_cache"), kw_args["layer_id"]
        first = self.last[layer] if cache is not None and cache.length else torch.zeros_like(x[:, :1])
        self.last[layer] = x[:, -1:].detach()
        return torch.cat([first, x[:, :-1]], 1)


class HidesRowsFromTheCache(TokenShift):
    def earlier(self, x, kw_args):
        state = layer_state(self, kw_args)
        first = torch.tensor(state["last"]) if state else torch.zeros_like(x[:, :1])
        state["last"] = x[:, -1:].tolist()
        return torch.cat([first, x[:, :-1]], 1)


class PoolsPadding(BaseMixin):
    @hook
    def head_forward(self, hidden_states, **kw_args):
        return hidden_states.mean(1)


CACHED, MIXING = ["cache", "beams", "drafts"], ["padding", "packed documents"]


def failures(*arguments, **options):
    with pytest.raises(MixinCheckError) as caught:
        check_mixin(*arguments, **options)
    assert all(f"  {name}: " in str(caught.value) for name in caught.value.failures)
    return list(caught.value.failures)


@pytest.mark.parametrize(
    ("cls", "checks"),
    [
        (EditsBehindOurBack, ["add and delete"]),
        (KeepsStateInAnAttribute, ["save and load"]),
        (KeepsLayersInAList, ["save and load"]),
        (RaisesDropoutForGood, ["add and delete"]),
        (ReadsTheNextToken, ["causality"]),
        (IgnoresPadding, ["padding"]),
        (PoolsPadding, ["padding"]),
        (IgnoresDocuments, ["packed documents"]),
        (HeadMixesPositions, [*MIXING, *CACHED]),
        (MixesPositions, [*MIXING, *CACHED]),
        (KeepsItsOwnState, [*MIXING, "beams", "drafts"]),
        (HidesRowsFromTheCache, [*MIXING, "beams"]),
        (CountsCalls, ["recompute"]),
        (FalselyTokenwise, [*MIXING, "chunked loss"]),
        (BranchesOnValues, ["compile"]),
    ],
)
@pytest.mark.quick_cases(3)
def test_each_check_catches_its_own_fault_and_no_other(cls, checks):
    assert failures(cls, skip=[] if checks == ["compile"] else ["compile"]) == checks


def test_a_mixin_that_keeps_its_state_rightly_passes_with_keywords_for_each_row_and_position():
    class Scaled(TokenShift):
        def earlier(self, x, kw_args):
            return super().earlier(x, kw_args) * kw_args["by_row"][:, None, None] * kw_args["by_position"][..., None]

    check_mixin(Scaled, skip="compile", keywords={"by_row": torch.tensor([1.0, 2]), "by_position": torch.rand(2, 12)})


PATCHES = {"image_size": 8, "patch_size": 4}
OTHER_KINDS = {
    "bert": lambda: tiny(BertModel),
    "t5": lambda: tiny(T5Model),
    "roberta": lambda: tiny(RobertaModel, task_head="sequence_classification", max_sequence_length=12),
    "vit": lambda: tiny(ViTModel, num_classes=3, **PATCHES),
    "mae": lambda: tiny(MAE, dec_hidden_size=32, dec_num_attention_heads=4, dec_num_layers=1, **PATCHES),
    "clip": lambda: tiny(CLIP, text_vocab_size=97, text_num_layers=1, text_hidden_size=32, eos_token_id=5, **PATCHES),
}


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[pytest.mark.slow] * (k != "bert")) for k in OTHER_KINDS])
def test_encoders_and_composites_are_checked(kind):
    model = OTHER_KINDS[kind]()
    check_mixin(TokenShift, model, skip="compile")
    check_mixin(lambda: mixins.LoraMixin(r=2), model, skip="compile")
    assert failures(CountsCalls, model, skip="compile") == ["recompute"]


def test_each_part_gets_the_checks_of_its_kind():
    t5, bert, quick = tiny(T5Model), tiny(BertModel), {"skip": ["compile", "save and load", "recompute"]}
    assert failures(ReadsTheNextToken, t5, **quick) == ["causality"]
    assert failures(HidesRowsFromTheCache, t5, **quick) == [*MIXING, "beams"]
    check_mixin(ReadsTheNextToken, t5, part="encoder", **quick)
    assert failures(IgnoresDocuments, t5, part="encoder", **quick) == ["packed documents"]
    assert failures(PoolsPadding, bert, **quick) == ["padding"]
    assert failures(FalselyTokenwise, bert, **quick) == ["packed documents", "chunked loss"]
    with pytest.raises(ConfigError, match="It has: encoder"):
        check_mixin(TokenShift, t5, part="text")


@pytest.mark.slow
def test_a_composite_is_compiled_and_split():
    check_mixin(TokenShift, tiny(T5Model, num_layers=1), tensor_parallel=True)


@pytest.mark.slow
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


@pytest.mark.parametrize("model", ["gpt2", (None, None)])
def test_a_name_or_the_pair_from_loading_is_no_model(model):
    with pytest.raises(ConfigError, match="model must be a BaseModel"):
        check_mixin(BaseMixin, model=model)
