"""Adding a mixin is a transaction, and deleting it undoes it."""

import pytest
import torch
from torch import nn

from sat import BaseMixin, non_conflict
from sat.errors import MixinError, SatWarning
from support import close, differ, ids, tiny


class Doubled(nn.Module):
    def __init__(self, original):
        super().__init__()
        self.original = original

    def forward(self, *args, **kwargs):
        return 2 * self.original(*args, **kwargs)


class Editing(BaseMixin):
    def __init__(self, path="transformer.layers.*.attention.dense", frozen="transformer"):
        super().__init__()
        self.path, self.frozen = path, frozen
        self.shift = nn.Parameter(torch.ones(32))

    def attach(self, edit):
        edit.freeze(self.frozen)
        edit.wrap(self.path, Doubled)

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states + self.shift, **kw_args)


def fingerprint(model):
    parameters = [(name, id(p), p.requires_grad) for name, p in model.named_parameters()]
    modules = [(name, id(module)) for name, module in model.named_modules()]
    return parameters, modules, model.hook_origins, model.explain(), model(ids())[0].tolist()


def test_delete_undoes_add():
    model = tiny()
    model.transformer.final_layernorm.requires_grad_(False)
    before = fingerprint(model)
    model.add_mixin("edit", Editing())
    assert differ(model(ids())[0], torch.tensor(before[-1]))
    assert not any(p.requires_grad for p in model.transformer.parameters())
    assert "edit wraps transformer.layers.*.attention.dense in Doubled (2x)" in model.explain()
    model.del_mixin("edit")
    assert fingerprint(model) == before


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("when", ["attach", "reinit"])
def test_a_failed_add_leaves_no_trace(when, error):
    class Failing(Editing):
        def vandalize(self):
            self.transformer.layers[0].mlp = Doubled(self.transformer.layers[0].mlp)
            self.transformer.is_rotary_emb = True
            del self.transformer.word_embeddings
            raise error

        def attach(self, edit):
            super().attach(edit)
            if when == "attach":
                self.vandalize()

        def reinit(self, parent_model=None):
            self.vandalize()

    model = tiny()
    before = fingerprint(model)
    with pytest.raises(error):
        model.add_mixin("failing", Failing(), reinit=True)
    assert fingerprint(model) == before
    model.add_mixin("failing", Editing())


def test_a_mixin_that_a_later_one_built_on_stays():
    model = tiny()
    before = fingerprint(model)
    model.add_mixin("inner", Editing())
    model.add_mixin("outer", Editing())
    model.add_mixin("head", Editing("mixins.gpt2-final.lm_head"))
    both = fingerprint(model)
    with pytest.raises(MixinError, match="Delete 'outer' first"):
        model.del_mixin("inner")
    with pytest.raises(MixinError, match="Delete 'head' first"):
        model.del_mixin("gpt2-final")
    assert fingerprint(model) == both
    for name in ("outer", "inner", "head"):
        model.del_mixin(name)
    assert fingerprint(model) == before


def test_a_parameter_stays_frozen_until_its_last_freezer_goes():
    model = tiny()
    model.add_mixin("a", Editing("*.0.attention.dense"))
    model.add_mixin("b", Editing("*.1.attention.dense", "*.word_embeddings.weight"))
    model.del_mixin("a")
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == [
        "transformer.word_embeddings.weight"
    ]
    model.del_mixin("b")
    assert all(p.requires_grad for p in model.parameters())


def test_reinit_runs_only_when_asked_and_gets_the_model():
    class Counting(BaseMixin):
        def reinit(self, parent_model=None):
            calls.append((self, parent_model))

    model, a, b, calls = tiny(), Counting(), Counting(), []
    model.add_mixin("a-1", a)
    model.add_mixin("b", b, reinit=True)
    model.reinit(["a-1"])
    model.reinit()
    assert calls == [(b, model), (a, model), (a, model), (b, model)]
    assert a.transformer is model.transformer and not list(a.state_dict())


def test_a_new_mixin_takes_the_models_type_and_mode():
    model, mixin = tiny().double(), Editing()
    model.add_mixin("edit", mixin)
    assert mixin.shift.dtype == torch.float64 and not any(module.training for module in model.modules())


def test_a_mixin_moves_to_another_model_only_with_a_warning_while_it_is_in_use():
    first, second, mixin = tiny(), tiny(), BaseMixin()
    first.add_mixin("m", mixin)
    first.del_mixin("m")
    second.add_mixin("m", mixin)
    with pytest.warns(SatWarning, match="another model"):
        first.add_mixin("m", mixin)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda model: model.add_mixin("gpt2-final", BaseMixin()), "already has"),
        (lambda model: model.add_mixin("a.b", BaseMixin()), "no dot"),
        (lambda model: model.add_mixin("keys", BaseMixin()), "cannot name"),
        (lambda model: model.add_mixin("m", BaseMixin), "Pass an instance"),
        (lambda model: model.add_mixin("m", type("M", (BaseMixin,), {"__init__": lambda self: None})()), r"super\(\)"),
        (lambda model: model.add_mixin("m", Editing("transformer.layers.0.atention")), "Did you mean"),
        (lambda model: model.del_mixin("gpt2_final"), "Did you mean 'gpt2-final'"),
        (lambda model: model.get_mixin("nothing"), "It has: gpt2-final"),
    ],
)
def test_mistakes_are_explained(action, message):
    model = tiny()
    with pytest.raises(MixinError, match=message):
        action(model)
    close(model(ids())[0], tiny()(ids())[0])
    assert all(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize("path", ["transformer.layers.*", "transformer.layers.*.mlp", "*.attention"])
def test_a_wrapped_layer_or_sublayer_still_takes_hooks(path):
    model, plain = tiny(), tiny()
    model.add_mixin("edit", Editing(path))
    model.get_mixin("edit").shift.data.zero_()
    for layer in plain.transformer.layers:
        target = layer if path.endswith("*") else getattr(layer, path.rpartition(".")[2])
        target.register_forward_hook(lambda module, args, output: 2 * output)
    assert sum(isinstance(module, Doubled) for module in model.modules()) == 2
    close(model(ids())[0], plain(ids())[0])


def test_modules_made_in_attach_take_the_models_type():
    class Extra(BaseMixin):
        def attach(self, edit):
            edit.wrap("*.final_layernorm", lambda norm: nn.Sequential(norm, nn.Linear(32, 32)))

    model = tiny().bfloat16()
    model.add_mixin("extra", Extra())
    assert model(ids())[0].dtype == torch.bfloat16
