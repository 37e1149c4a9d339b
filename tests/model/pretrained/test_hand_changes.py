"""Whatever was changed by hand comes back from a checkpoint, or is refused by name."""

import argparse
import dataclasses
import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sat
from families import FAMILIES
from runs import BASE, weights
from sat import AutoModel, BaseMixin, non_conflict
from sat.errors import CheckpointError, SatWarning
from sat.model import GPT2Model, convert_checkpoint
from sat.model.mixins import ActivationMixin, LoraMixin
from sat.model.official.blocks import SlidingWindowMixin
from sat.training.model_io import load_checkpoint
from support import close, differ, ids, randomize, tiny, tree


class Steering(BaseMixin):
    def __init__(self, strength=1.0):
        super().__init__()
        self.strength, self.layers, self._sign, self.squash = strength, [0], 1, None
        self.direction = torch.randn(32)  # neither a parameter nor a buffer
        self.norm = nn.LayerNorm(32)

    def attach(self, edit):
        self.start = self.strength  # what it was when the mixin was added

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        self.last = output = old_impl(hidden_states, **kw_args)
        if kw_args["layer_id"] not in self.layers:
            return output
        shift = self._sign * (self.strength + self.start) * self.direction + self.norm(output)
        return output + (self.squash(shift) if self.squash else shift)


def steered(mixin=None):
    model = tiny()
    model.add_mixin("s", mixin or Steering())
    return model


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def layer(model):
    return model.transformer.layers[1]


RECORDED = {
    "a number": lambda model: setattr(model.get_mixin("s"), "strength", 8.0),
    "a private number": lambda model: setattr(model.get_mixin("s"), "_sign", -1),
    "a NumPy number": lambda model: setattr(model.get_mixin("s"), "_sign", np.float64(-2)),
    "a vector from the weights": lambda model: setattr(
        model.get_mixin("s"), "direction", 9 * model.transformer.word_embeddings.weight[5]
    ),
    "a list, in place": lambda model: model.get_mixin("s").layers.append(1),
    "a tensor, in place": lambda model: model.get_mixin("s").direction.mul_(3),
    "an activation": lambda model: setattr(model.get_mixin("s"), "squash", F.relu),
    "inside the mixin": lambda model: setattr(model.get_mixin("s").norm, "eps", 10.0),
    "inside a layer": lambda model: setattr(layer(model).input_layernorm, "eps", 10.0),
    "a layer's order": lambda model: setattr(layer(model), "layernorm_order", "post"),
    "another norm": lambda model: setattr(layer(model), "input_layernorm", nn.LayerNorm(32, eps=10.0)),
}


@pytest.mark.parametrize("change", RECORDED)
@pytest.mark.quick_cases(4)
def test_a_changed_attribute_comes_back_through_saves_and_splits(tmp_path, change):
    model = steered()
    before = model(ids())[0]
    RECORDED[change](model)
    with torch.no_grad():
        expected = model(ids())[0]
    assert differ(expected, before)
    model.save_pretrained(tmp_path / "a")
    convert_checkpoint(tmp_path / "a", tmp_path / "b", model_parallel_size=2)
    load(tmp_path / "b").save_pretrained(tmp_path / "c")
    close(load(tmp_path / "c")(ids())[0], expected)


def test_a_change_before_adding_reaches_attach_and_one_after_does_not(tmp_path):
    mixin = Steering()
    mixin.strength = 3.0
    with tiny().using(s=mixin):
        pass
    model = steered(mixin)
    mixin.strength = 5.0
    model.add_mixin("lora", lora := LoraMixin(r=2))
    lora.lora_alpha = 64  # its layers have their scale already
    next(iter(lora.layers().values())).scaling = 7.0
    randomize(model).save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert (loaded.get_mixin("s").start, loaded.get_mixin("s").strength) == (3.0, 5.0)
    assert torch.equal(loaded(ids())[0], model(ids())[0])


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


UNRECORDED = {
    "mixins.s.squash": lambda model: setattr(model.get_mixin("s"), "squash", lambda x: 2 * x),
    "mixins.s.direction": lambda model: setattr(model.get_mixin("s"), "direction", torch.ones(1 << 19)),
    "layers.1.mlp.forward": lambda model: setattr(layer(model).mlp, "forward", lambda x, **_: x),
    "mlp.dense_4h_to_h": lambda model: setattr(layer(model).mlp, "dense_4h_to_h", Doubling(128, 32)),
}


@pytest.mark.parametrize("key", UNRECORDED)
def test_what_cannot_be_recorded_keeps_its_weights_and_is_refused_on_loading(tmp_path, key):
    UNRECORDED[key](model := steered())
    with pytest.warns(SatWarning, match=key):
        model.save_pretrained(tmp_path / "a")
    convert_checkpoint(tmp_path / "a", tmp_path / "b")
    with pytest.raises(CheckpointError, match=f"{key}.*strict=False"):
        load(tmp_path / "b")
    with pytest.warns(SatWarning, match=key):
        close(load(tmp_path / "b", strict=False).state_dict(), model.state_dict(), 0)


def test_a_cache_is_left_out_if_the_mixin_says_so_even_afterwards(tmp_path, monkeypatch):
    model = steered()
    model.add_mixin("probe", ActivationMixin("mlp_forward"))
    model(ids())
    model.save_pretrained(tmp_path / "a")
    assert 'attributes": {}' in (tmp_path / "a/1/manifest.json").read_text()
    model.get_mixin("s").squash = object()
    with pytest.warns(SatWarning, match="squash"):
        model.save_pretrained(tmp_path / "b")
    monkeypatch.setattr(Steering, "transient", ("squash",))
    assert load(tmp_path / "b").get_mixin("s").squash is None


class Annealed(BaseMixin):
    def __init__(self):
        super().__init__()
        self.strength, self.last = 1.0, None

    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        words = old_impl(input_ids, **kw_args)
        if self.training:
            self.strength *= 0.5
            self.passes = getattr(self, "passes", 0) + 1
            self.mean = 0.5 * getattr(self, "mean", 0) + words.detach().mean((0, 1))
            self.last = words.detach().repeat(1, 1000, 1)  # too large to record
        return words * (1 + self.strength + getattr(self, "passes", 0)) + getattr(self, "mean", 0)


def test_a_run_resumes_with_the_state_that_its_hooks_changed(tmp_path):
    config = BASE | {"mixins": {"annealed": {"class": "Annealed"}}}
    sat.train(config | {"save": tmp_path / "whole"})
    for _ in range(2):
        sat.train(config | {"save": tmp_path / "parts", "exit_interval": 2})
    close(weights(tmp_path / "parts"), weights(tmp_path / "whole"), 0)
    assert load(tmp_path / "parts").get_mixin("annealed").strength == 0.5**4


class Windowed(GPT2Model):
    def __init__(self, args, **kwargs):
        super().__init__(args, **kwargs)
        self.add_mixin("window", SlidingWindowMixin(2))


class Softer(GPT2Model):
    def __init__(self, args, **kwargs):
        super().__init__(args, **kwargs)
        self.transformer.final_layernorm.eps = 10.0


NOT_EXPORTED = {
    "input_layernorm.eps": RECORDED["inside a layer"],
    "layernorm_order": RECORDED["a layer's order"],
    "mlp.forward": UNRECORDED["layers.1.mlp.forward"],
    "mlp.dense_4h_to_h": UNRECORDED["mlp.dense_4h_to_h"],
    "mlp has torch forward hooks": lambda model: layer(model).mlp.register_forward_hook(lambda *call: 2 * call[2]),
}


@pytest.mark.parametrize("format", ["hf", "pt"])
@pytest.mark.parametrize("key", NOT_EXPORTED)
def test_an_export_names_what_was_changed_by_hand(tmp_path, key, format):
    NOT_EXPORTED[key](model := tiny())
    assert differ(model(ids())[0], tiny()(ids())[0])
    with pytest.raises(CheckpointError, match=key):
        model.save_pretrained(tmp_path, format)


@pytest.mark.parametrize("format", ["hf", "pt"])
def test_a_conversion_names_it_too(tmp_path, format):
    RECORDED["inside a layer"](model := tiny())
    model.save_pretrained(tmp_path / "a")
    with pytest.raises(CheckpointError, match=r"layers.1.input_layernorm.eps"):
        convert_checkpoint(tmp_path / "a", tmp_path / "b", format=format)


@pytest.mark.parametrize(("cls", "message"), [(Windowed, "the mixin 'window'"), (Softer, "final_layernorm.eps")])
def test_what_a_subclass_builds_differently_is_saved_and_not_exported(tmp_path, cls, message):
    (model := tiny(cls)).save_pretrained(tmp_path / "a")
    assert torch.equal(load(tmp_path / "a")(ids())[0], model(ids())[0])
    with pytest.raises(CheckpointError, match=message):
        model.save_pretrained(tmp_path / "b", "hf")


def test_changes_that_leave_the_result_alone_are_exported(tmp_path):
    from transformers import AutoModelForCausalLM

    model = tiny()
    layer(model).mlp.dropout.p, model.transformer.checkpoint_activations, model.note = 0.5, True, object()
    model.get_mixin("gpt2-final").lm_head = nn.Linear(32, 97, bias=False)
    layer(model).input_layernorm, layer(model).attention.output_dropout = nn.LayerNorm(32), nn.Identity()
    model.save_pretrained(tmp_path, "hf")
    close(AutoModelForCausalLM.from_pretrained(tmp_path)(ids()).logits, model(ids())[0])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.quick_cases(1)
def test_any_number_changed_in_any_family_is_kept_and_never_exported_wrongly(published, tmp_path, name):
    case, model, chance = FAMILIES[name], load(published(name)), random.Random(name)
    inputs, places = case.inputs(), []
    before = case.ours(model, inputs)
    for module in model.modules():
        numbers = [key for key, value in vars(module).items() if type(value) in (int, float) and key[0] != "_"]
        places += [(module, key) for key in numbers]
    checked = 0
    for module, key in chance.sample(places, len(places)):
        old = getattr(module, key)
        setattr(module, key, old + 1)
        try:
            output = case.ours(model, inputs)
        except (RuntimeError, ValueError, LookupError, AttributeError):  # no model is left to save
            output = before
        if output.shape == before.shape and differ(output, before) and checked < 3:
            checked += 1
            model.save_pretrained(tmp_path / str(checked))
            close(case.ours(load(tmp_path / str(checked)), inputs), output)
            with pytest.raises(CheckpointError, match=key):
                model.save_pretrained(tmp_path / "hf", "hf")
        setattr(module, key, old)
    assert checked


class Calibrated(BaseMixin):
    def attach(self, edit):
        words = self.transformer.word_embeddings.weight.detach()
        self.scale, self.mean = words.std().item(), words.mean(0)

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) * self.scale + self.mean


def test_what_attach_derived_from_the_first_weights_outlives_their_training(tmp_path):
    model = steered(Calibrated())
    model.transformer.word_embeddings.weight.data *= 3
    model.save_pretrained(tmp_path / "a")
    load(tmp_path / "a").save_pretrained(tmp_path / "b")
    assert torch.equal(load(tmp_path / "b")(ids())[0], model(ids())[0])


class ReadsArgs(GPT2Model):
    def __init__(self, args, **kwargs):
        super().__init__(args, **kwargs)
        self.transformer.final_layernorm.eps = getattr(args, "softness", 1e-5)

    @classmethod
    def add_model_specific_args(cls, parser):
        parser.add_argument("--score-type", default=torch.float32)
        return parser


def test_an_undeclared_setting_that_the_constructor_reads_is_kept_and_no_other(tmp_path):
    model = tiny(ReadsArgs, softness=10.0, api_key="secret", score_type=torch.float32)
    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path)(ids())[0], model(ids())[0])
    assert load(tmp_path, args={"softness": 2.0}).transformer.final_layernorm.eps == 2.0
    assert not [name for name, content in tree(tmp_path).items() if b"secret" in content]


class ReadsArgsInAComprehension(GPT2Model):
    def __init__(self, args, **kwargs):
        super().__init__(args, **kwargs)
        values = [getattr(args, "softness", 1e-5) * (1 + i) for i in range(args.num_layers)]
        for layer, value in zip(self.transformer.layers, values, strict=True):
            layer.input_layernorm.eps = value


def test_an_undeclared_setting_that_only_a_comprehension_reads_is_kept(tmp_path):
    model = tiny(ReadsArgsInAComprehension, softness=10.0)
    model.save_pretrained(tmp_path)
    assert load(tmp_path).transformer.layers[1].input_layernorm.eps == 20.0
    assert torch.equal(load(tmp_path)(ids())[0], model(ids())[0])


def test_a_setting_that_is_not_json_is_asked_for(tmp_path):
    with pytest.warns(SatWarning, match="score_type"):
        tiny(ReadsArgs, score_type=torch.float16).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="score_type"):
        load(tmp_path)
    assert AutoModel.from_pretrained(tmp_path, {"score_type": torch.float16})[1].score_type is torch.float16


def test_load_checkpoint_restores_attributes_and_refuses_another_alpha_or_head_count(tmp_path):
    def built(alpha=16, **settings):
        model = tiny(**settings)
        model.add_mixin("lora", LoraMixin(lora_alpha=alpha))
        return model

    saved = randomize(built())
    RECORDED["inside a layer"](saved)
    saved.save_pretrained(tmp_path)
    load_checkpoint(model := built(), None, tmp_path)
    assert torch.equal(model(ids())[0], saved(ids())[0])
    for other, message in [(built(alpha=1), "lora_alpha=16"), (built(num_attention_heads=2), "num_attention_heads=4")]:
        with pytest.raises(CheckpointError, match=message):
            load_checkpoint(other, None, tmp_path)
        with pytest.warns(SatWarning, match=message):
            load_checkpoint(other, argparse.Namespace(force_inference=True), tmp_path)


@pytest.mark.parametrize("change", RECORDED)
def test_a_mixins_files_hold_its_own_changes_and_name_the_bases(tmp_path, change):
    tiny().save_pretrained(tmp_path / "base")
    model = load(tmp_path / "base")
    model.add_mixin("s", Steering())
    RECORDED[change](model)
    if "layer" in change or "norm" in change:
        with pytest.raises(CheckpointError, match=r"changes to its base: transformer.layers.1"):
            model.save_mixin("s", tmp_path / "mixin")
        plain = load(tmp_path / "base")
        RECORDED[change](plain)
        plain.save_pretrained(tmp_path / "base", overwrite=True)
    model.save_mixin("s", tmp_path / "mixin")
    close(load(tmp_path / "mixin")(ids())[0], model(ids())[0])


@pytest.mark.parametrize("format", ["safetensors", "peft"])
def test_a_scale_set_on_a_loras_layer_reaches_its_files(tmp_path, format):
    tiny().save_pretrained(tmp_path / "base", "hf")
    model = load(tmp_path / "base")
    model.add_mixin("lora", LoraMixin(r=2))
    next(iter(model.get_mixin("lora").layers().values())).scaling = 7.0
    randomize(model.train_only("lora"), trainable_only=True).save_mixin("lora", tmp_path / "adapter", format)
    close(load(tmp_path / "adapter")(ids())[0], model(ids())[0])


@pytest.mark.parametrize("key", NOT_EXPORTED)
def test_peft_is_refused_what_transformers_is(tmp_path, key):
    tiny().save_pretrained(tmp_path / "base", "hf")
    model = load(tmp_path / "base")
    model.add_mixin("lora", LoraMixin(r=2))
    NOT_EXPORTED[key](model.train_only("lora"))
    with pytest.raises(CheckpointError, match=key):
        model.save_mixin("lora", tmp_path / "adapter", "peft")


class Masks(BaseMixin):
    def __init__(self, make):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Module() for _ in range(8))
        for block in self.blocks:
            block.mask = getattr(torch, make)(256, 512)
        self.table = getattr(torch, make)(1024, 512)


def test_large_plain_tensors_are_not_stored_but_a_random_one_is_noticed(tmp_path):
    model = steered(Masks("ones"))
    for number, twin in enumerate([model, model.fork(), pickle.loads(pickle.dumps(model))]):
        twin.save_pretrained(tmp_path / str(number))
        assert (tmp_path / str(number) / "1/manifest.json").stat().st_size < 2 << 20
        assert load(tmp_path / str(number)).get_mixin("s").table.all()
    steered(Masks("randn")).save_pretrained(tmp_path / "random")
    with pytest.raises(CheckpointError, match="draws it at random"):
        load(tmp_path / "random")


class Steered(GPT2Model):
    def __init__(self, args, **kwargs):
        super().__init__(args, **kwargs)
        self.args = args
        self.add_mixin("s", Steering())


def test_a_constructors_random_tensor_is_kept_and_the_scripts_args_are_not(tmp_path):
    model = tiny(Steered, lr=1, api_key="secret")
    model.args.iteration = 5
    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path)(ids())[0], model(ids())[0])
    assert load(tmp_path, args={"lr": 2}).args.lr == 2
    assert not [name for name, content in tree(tmp_path).items() if b"secret" in content]


@dataclasses.dataclass(eq=False)
class Scaled(BaseMixin):
    strength: float = 1.0

    def __post_init__(self):
        super().__init__()

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return self.strength * old_impl(hidden_states, **kw_args)


def test_a_change_before_adding_comes_back_through_every_way_of_loading(tmp_path):
    mixin = Scaled()
    mixin.strength = 8.0
    model = steered(mixin)
    model.save_pretrained(tmp_path / "whole")
    model.save_mixin("s", tmp_path / "mixin")
    steered(Scaled()).save_mixin("s", tmp_path / "plain")
    load_checkpoint(built := steered(Scaled()), None, tmp_path / "whole")
    (existing := steered(Scaled())).load_mixin("s", tmp_path / "mixin")
    assert [one.get_mixin("s").strength for one in (load(tmp_path / "whole"), built, existing)] == [8.0] * 3
    existing.load_mixin("s", tmp_path / "plain")
    assert existing.get_mixin("s").strength == 1.0


def test_load_checkpoint_asks_for_a_change_that_could_not_be_recorded(tmp_path):
    change = UNRECORDED["mixins.s.squash"]
    change(saved := steered())
    with pytest.warns(SatWarning, match="squash"):
        saved.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"a changed mixins.s.squash"):
        load_checkpoint(model := steered(), None, tmp_path)
    change(model)
    load_checkpoint(model, None, tmp_path)
    assert torch.equal(model(ids())[0], saved(ids())[0])


def test_an_adapter_names_no_base_that_has_more_than_its_model(tmp_path):
    with_mixin, softened = steered(Scaled(8.0)), tiny()
    RECORDED["inside a layer"](softened)
    with_mixin.save_pretrained(tmp_path / "with")
    softened.save_pretrained(tmp_path / "soft")
    without, reverted = load(tmp_path / "with"), load(tmp_path / "soft")
    without.del_mixin("s")
    layer(reverted).input_layernorm.eps = 1e-5
    for model in (without, reverted):
        model.add_mixin("lora", LoraMixin(r=2))
    without.save_mixin("lora", tmp_path / "adapter")
    with pytest.raises(CheckpointError, match="It holds an adapter"):
        load(tmp_path / "adapter")
    with pytest.raises(CheckpointError, match=r"input_layernorm.eps"):
        reverted.save_mixin("lora", tmp_path / "other")


def test_a_second_adapter_is_refused_on_the_base_without_the_first(tmp_path):
    model = tiny()
    for name in ("first", "second"):
        model.add_mixin(name, LoraMixin(r=2))
        randomize(model.train_only(name), trainable_only=True).save_mixin(name, tmp_path / name)
        model.get_mixin(name).merge_lora()
        model.save_pretrained(tmp_path / f"with-{name}")
    with pytest.raises(CheckpointError, match="was made for"):
        tiny().load_mixin("second", tmp_path / "second")


@pytest.mark.slow
def test_a_hook_that_stashes_its_output_compiles_whole():
    model = steered()
    close(torch.compile(model, fullgraph=True, backend="eager")(ids())[0], model(ids())[0])
