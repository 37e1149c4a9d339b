"""A model is freed when its last reference goes, its copies stand alone, and threads do not meet in it."""

import copy
import gc
import io
import threading
import weakref

import pytest
import torch

import sat
import stacks
from runs import BASE
from sat import AutoModel, BaseMixin, BaseModel, non_conflict
from sat.errors import MixinError
from sat.model import GPT2Model
from sat.model.mixins import LoraMixin, QuantizeMixin
from sat.mpu.eval_mode import evaluating
from support import close, differ, ids, randomize, tiny


class Doubling(BaseMixin):
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) * self.transformer.num_layers


class OwnHook(GPT2Model):
    factor = 3.0

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) * self.factor


def with_mixins(model, **mixins):
    for name, mixin in mixins.items():
        model.add_mixin(name, mixin)
    return model


def used(model):
    model.loss(ids()).backward()
    model.generate(ids(), max_new_tokens=2)
    next(model.stream(ids(), max_new_tokens=3))
    model.explain()
    return model


def reloaded(model, folder):
    model.save_pretrained(folder / "saved")
    return AutoModel.from_pretrained(folder / "saved")[0]


def merged(model):
    model.add_mixin("lora", LoraMixin(targets=["attention", "lm_head"]))
    model.get_mixin("lora").merge_lora()
    return model


def trained(model, folder):
    settings = {key: value for key, value in BASE.items() if key != "model"}
    sat.train(settings | {"train_iters": 1, "save": str(folder / "run")}, model)
    return model


MAKERS = {
    "plain": lambda _: used(tiny(BaseModel)),
    "a user's hook": lambda _: used(with_mixins(tiny(), twice=Doubling())),
    "the model's own hook": lambda _: used(tiny(OwnHook)),
    "a stack of built-in mixins": lambda _: used(stacks.build(3)),
    "quantised": lambda _: used(with_mixins(tiny(), small=QuantizeMixin(8), lora=LoraMixin())),
    "merged": lambda _: merged(tiny(BaseModel)),
    "a fork": lambda _: used(with_mixins(tiny(), lora=LoraMixin()).fork()),
    "reloaded": lambda folder: used(reloaded(with_mixins(tiny(), lora=LoraMixin()), folder)),
    "trained": lambda folder: trained(tiny(), folder),
}


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def survivors(make):
    model = make()
    references = {name: weakref.ref(p) for name, p in [*model.named_parameters(), *model.named_buffers()]}
    del model
    return [name for name, reference in references.items() if reference() is not None]


@pytest.mark.parametrize("kind", MAKERS)
def test_a_deleted_model_frees_its_weights_at_once(kind, tmp_path, no_collector):
    MAKERS[kind](tmp_path / "first")  # a library that is imported on the way may keep the frames of its importer
    assert survivors(lambda: MAKERS[kind](tmp_path / "second")) == []


@pytest.mark.parametrize("name", ["t5", "clip", "mae", "bert"])
def test_so_does_a_loaded_family(name, published, no_collector):
    assert survivors(lambda: AutoModel.from_pretrained(published(name))[0]) == []


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled, lambda m: copy.deepcopy([m.mixins["twice"], m])[1]])
def test_a_copy_runs_on_its_own_parts_when_the_original_is_gone(duplicate):
    model = randomize(with_mixins(tiny(OwnHook), twice=Doubling(), lora=LoraMixin()))
    expected, twin = model(ids())[0].detach(), duplicate(model)
    del model
    close(twin(ids())[0], expected)
    assert twin.get_mixin("twice").transformer is twin.transformer.layers[1].mlp.transformer is twin.transformer
    twin.get_mixin("lora").merge_lora()
    close(twin(ids())[0], expected)
    twin.factor = 1.0
    assert differ(twin(ids())[0], expected)


def test_a_copied_layer_stays_with_its_transformer_and_a_moved_one_joins_the_new():
    model, donor = tiny(), tiny(seed=1)
    assert copy.deepcopy(model.transformer.layers[0]).transformer is model.transformer
    expected = tiny()
    expected.transformer.layers[1].load_state_dict(donor.transformer.layers[1].state_dict())
    model.transformer.layers[1] = donor.transformer.layers[1]
    del donor
    close(with_mixins(model, twice=Doubling())(ids())[0], with_mixins(expected, twice=Doubling())(ids())[0])


def test_what_outlives_its_model_says_so():
    with pytest.raises(MixinError, match="model that was deleted"):
        tiny(OwnHook).transformer(ids())
    lora = with_mixins(tiny(), lora=LoraMixin()).get_mixin("lora")
    with pytest.raises(MixinError, match="in no model"):
        lora.merge_lora()
    with_mixins(tiny(), lora=lora)


class Waiting(BaseMixin):
    """Holds a pass that has the keyword `pause` in its first layer."""

    def __init__(self):
        super().__init__()
        self.reached, self.go_on = threading.Event(), threading.Event()

    @non_conflict
    def layer_forward(self, hidden_states, mask, old_impl, pause=False, **kw_args):
        if pause and kw_args["layer_id"] == 0:
            self.reached.set()
            assert self.go_on.wait(30)
        return old_impl(hidden_states, mask, **kw_args)


def while_paused(model, call, meanwhile):
    """The results of both: `call` runs in another thread, and stands still during `meanwhile`."""
    waiting, results = model.get_mixin("waiting"), []
    thread = threading.Thread(target=lambda: results.append(call()))
    thread.start()
    assert waiting.reached.wait(30)
    try:
        other = meanwhile()
    finally:
        waiting.go_on.set()
        thread.join()
    return results[0], other


def test_a_pass_keeps_the_hooks_that_it_began_with():
    model = with_mixins(tiny(), waiting=Waiting())
    expected = model(ids())[0]
    began, later = while_paused(
        model, lambda: model(ids(), pause=True)[0], lambda: with_mixins(model, twice=Doubling())(ids())[0]
    )
    close(began, expected)
    assert differ(later, expected)


def test_two_models_on_one_transformer_run_side_by_side():
    model = with_mixins(tiny(BaseModel), waiting=Waiting())
    other = with_mixins(BaseModel(model.config, transformer=model.transformer), twice=Doubling()).eval()
    expected = model(ids())[0], other(ids())[0]
    close(while_paused(model, lambda: model(ids(), pause=True)[0], lambda: other(ids())[0]), expected)


def test_evaluating_in_one_thread_leaves_dropout_on_in_another():
    model = with_mixins(tiny(hidden_dropout=0.5), waiting=Waiting())
    expected = model(ids())[0]
    model.train()

    def evaluate():
        with evaluating(model):
            return model(ids(), pause=True)[0]

    evaluated, (is_training, dropped) = while_paused(model, evaluate, lambda: (model.training, model(ids())[0]))
    close(evaluated, expected)
    assert is_training and differ(dropped, expected)


def test_a_users_dropout_stays_off_until_the_last_evaluation_ends():
    model = with_mixins(tiny(), twice=Doubling())
    dropout = model.get_mixin("twice").dropout = torch.nn.Dropout(0.5)
    first, second = evaluating(model), evaluating(model)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert not dropout.training
    second.__exit__(None, None, None)
    assert dropout.training


def test_a_copy_of_two_models_on_one_transformer_leaves_the_original_alone():
    first = tiny(BaseModel)
    second = with_mixins(BaseModel(first.config, transformer=first.transformer), twice=Doubling())
    copy.deepcopy([first, second])[1](ids())[0].sum().backward()
    assert all(parameter.grad is None for parameter in first.parameters())


def test_a_mixin_that_assigns_the_transformer_does_not_own_it():
    class Assigning(BaseMixin):
        def reinit(self, parent_model=None):
            self.gain, self.transformer = torch.nn.Parameter(torch.ones(1)), parent_model.transformer

    model = tiny()
    model.add_mixin("it", Assigning(), reinit=True)
    assert [name for name, p in model.train_only("it").named_parameters() if p.requires_grad] == ["mixins.it.gain"]
