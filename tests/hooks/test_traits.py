"""What a class gets follows from what it declares, and never from where it is defined."""

import dataclasses
import inspect
import re
import sys
import types

import pytest
import torch

import stacks
from families import FAMILIES
from sat import AutoModel, BaseMixin, BaseModel, non_conflict, tokenwise
from sat.errors import CheckpointError, ConfigError, SatWarning
from sat.model import BertModel, GPTNeoModel, fast_paths, mixins
from sat.model.official import blocks
from sat.model.official.blocks import SlidingWindowMixin
from sat.model.registry import mixin_registry, model_registry
from support import close, greedy, ids, tiny


@pytest.fixture
def pasted(monkeypatch):
    """From a built-in class to the one that its file defines when it is pasted into a user's module."""
    for registry in (mixin_registry, model_registry):
        for name in registry.builtin():  # one that was first imported during the test would be forgotten after it
            registry.get(name, "sat")
        monkeypatch.setattr(registry, "_classes", dict(registry._classes))
    modules = {}

    def paste(cls):
        if cls.__module__ not in modules:
            module = modules[cls.__module__] = types.ModuleType(f"users_file_{len(modules)}")
            monkeypatch.setitem(sys.modules, module.__name__, module)
            exec(compile(inspect.getsource(sys.modules[cls.__module__]), "users_file.py", "exec"), vars(module))
        return getattr(modules[cls.__module__], cls.__name__)

    return paste


def treatment(model):
    """All that sat decides about a model, apart from the files that it names."""
    bindings = [leaf.binding for leaf in model.leaf_models()]
    paths = [dataclasses.asdict(fast_paths.of(leaf)) for leaf in model.leaf_models()]
    links = [(link.owner, link.traits, link.marks) for binding in bindings for link in binding.plan.links]
    return re.sub(r" at \S+:\d+", "", f"{model.explain()}\n{paths}\n{links}")


ADDED = {
    "ActivationMixin": ("mlp_forward",),
    "AdapterMixin": (2, 32, 5),
    "CachedAutoregressiveMixin": (),
    "LoraMixin": (),
    "MLPHeadMixin": (32, 7, 97),
    "PrefixTuningMixin": (2, 8, 4, 3),
    "QuantizeMixin": (8,),
    "RecomputeMixin": (),
    "RewardHeadMixin": (32,),
    "ScoreHeadMixin": (32,),
    "SerializedEmbeddingMixin": (2,),
    "SerializedLinearMixin": (2,),
    "ValueHeadMixin": (32,),
}


def mixin_classes(module):
    return {getattr(module, name).__name__ for name in module.__all__ if name.endswith("Mixin") and name != "BaseMixin"}


def test_every_added_mixin_is_listed_here():
    assert mixin_classes(mixins) == set(ADDED)


@pytest.mark.parametrize("name", ADDED)
def test_a_pasted_mixin_is_treated_as_the_built_in_one(name, pasted):
    builtin, found = getattr(mixins, name), []
    for cls in (builtin, pasted(builtin)):
        model = tiny()
        model.add_mixin("it", cls(*ADDED[name]), replaces=["gpt2-final"] * (name == "MLPHeadMixin"))
        found.append(treatment(model))
    assert found[0] == found[1]
    assert (fast_paths.of(model).needs_all_rows is None) == (name != "ActivationMixin")


def test_so_are_the_blocks_of_every_architecture(published, pasted):
    models, seen = [AutoModel.from_pretrained(published(name))[0] for name in FAMILIES], set()
    models.append(tiny())  # with the blocks that are only for users
    models[-1].add_mixin("scale", blocks.LogitScaleMixin(2))
    models[-1].add_mixin("cap", blocks.LogitCapMixin(2))
    for model in models:
        expected = treatment(model)
        for mixin in model.named_mixins().values():
            seen.update(cls.__name__ for cls in type(mixin).__mro__)
            mixin.__class__ = pasted(type(mixin))
        model.collect_hooks_()
        assert treatment(model) == expected
        if model.predicts_tokens and model.config.is_causal:
            assert fast_paths.of(model.leaf_models()[-1]).undeclared == ()
    assert mixin_classes(blocks) <= seen


class Wider(SlidingWindowMixin):
    def __init__(self):
        super().__init__(8)


class Shifted(SlidingWindowMixin):
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states.roll(1, 1), **kw_args)


class Halved(BaseMixin):
    @non_conflict
    @tokenwise
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) / 2


class Rolling(BaseMixin):
    mlp_forward = Shifted.mlp_forward


class MixedIn(SlidingWindowMixin, Rolling):
    pass


class Assigned(SlidingWindowMixin):
    def __init__(self):
        super().__init__(8)
        self.mlp_forward = Rolling().mlp_forward


class Summing(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, *more):
        return self.inner(x.cumsum(1), *more)


class Wrapping(BaseMixin):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def attach(self, edit):
        edit.wrap(self.path, Summing)


class Setting(BaseMixin):
    def attach(self, edit):
        edit.set(self.transformer.layers[0].mlp, "activation_func", lambda x: x.cumsum(1))


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (Wider, None),
        (Halved, None),
        (lambda: Shifted(8), "Shifted.mlp_forward"),
        (lambda: Wrapping("transformer.layers.1.mlp.dense_h_to_4h"), "a Summing"),
        (lambda: Wrapping("mixins.gpt2-final.lm_head"), "a Summing"),
        (lambda: MixedIn(8), "Shifted.mlp_forward"),
        (Assigned, "Shifted.mlp_forward"),
        (Setting, "sets activation_func"),
        (lambda: mixins.ActivationMixin("mlp_forward", patch=lambda x, _: x.cumsum(1)), "ActivationMixin"),
    ],
)
def test_a_promise_covers_only_the_code_that_its_author_saw(make, named):
    model = tiny()
    model.add_mixin("it", make())
    undeclared = fast_paths.of(model).undeclared
    assert undeclared == () if named is None else any(named in text for text in undeclared)


def test_a_module_put_in_by_hand_is_undeclared_until_it_declares():
    model = tiny()
    mlp = model.transformer.layers[0].mlp
    mlp.dense_h_to_4h = Summing(mlp.dense_h_to_4h)
    assert fast_paths.of(model).undeclared == ("a Summing runs code of its own",)
    mlp.dense_h_to_4h.cacheable = True
    assert fast_paths.of(model).undeclared == ()


@pytest.mark.parametrize("seed", range(5))
def test_no_stack_of_built_in_mixins_needs_a_check(seed):
    assert fast_paths.of(stacks.build(seed)).undeclared == ()


def test_a_pasted_lora_can_be_left_out_of_its_checkpoint(pasted, tmp_path):
    model = tiny()
    expected = model(ids())[0]
    model.add_mixin("it", pasted(mixins.LoraMixin)())
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path, mixins={"it": None})[0]
    assert "it" not in loaded.mixins
    close(loaded(ids())[0], expected)


def test_a_pasted_family_refuses_what_the_built_in_one_refuses(published, pasted, tmp_path):
    pasted(GPTNeoModel).from_pretrained(published("gpt-neo"))[0].save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="lacks what its mixins"):
        BaseModel.from_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="lacks what its mixins"):
        pasted(BertModel).from_pretrained(published("roberta"))
    with pytest.raises(ConfigError, match="Did you mean 'num_layers'"):
        pasted(BertModel).from_pretrained(published("bert"), num_hidden_layers=1)


def test_a_constructor_may_take_a_keyword_that_is_also_transformers_name_for_a_setting(published):
    class Own(BertModel):
        def __init__(self, args, num_hidden_layers=None, **kwargs):
            super().__init__(args, **kwargs)
            self.given = num_hidden_layers

    assert Own.from_pretrained(published("bert"), num_hidden_layers=1)[0].given == 1


@pytest.mark.parametrize("kind", ["hook", "activation"])
def test_code_that_is_assigned_by_hand_is_verified(kind):
    model = tiny()
    if kind == "hook":
        model.transformer.hooks["mlp_forward"] = lambda hidden_states, **_: hidden_states.cumsum(1)
    else:
        model.transformer.layers[0].mlp.activation_func = lambda x: x.cumsum(1)
    with pytest.warns(SatWarning, match="cache"):
        assert torch.equal(model.generate(ids(), max_new_tokens=8), greedy(model, ids(), 8))
