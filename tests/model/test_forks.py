"""`train_only`, `using` and `fork`."""

import argparse
import copy
import pickle

import pytest
import torch

import sat
from sat.errors import MixinError
from sat.model.mixins import LoraMixin, QuantizeMixin, ValueHeadMixin
from sat.training import load_checkpoint
from support import byte_tokenizer, close, differ, gradients, ids, randomize, same_weights, tiny


@pytest.fixture
def model():
    model = tiny(tie_word_embeddings=True)
    model.add_mixin("value", ValueHeadMixin(32))
    model.add_mixin("lora", LoraMixin(r=2, targets=["attention.dense", "mixins.value.linear"]))
    return randomize(model)


def trainable(model):
    return [name for name, p in model.named_parameters() if p.requires_grad]


def test_train_only_picks_mixins_paths_and_globs(model):
    assert trainable(model.train_only("value")) == [
        "mixins.value.linear.original.weight",
        "mixins.value.linear.original.bias",
    ]
    assert len(trainable(model.train_only("lora"))) == 6 and all("matrix" in name for name in trainable(model))
    assert model.trainable_summary().splitlines()[:3] == [
        "backbone: 0 of 30,112 trainable (0.00%)",
        "mixin value: 0 of 33 trainable (0.00%)",
        "mixin lora: 322 of 322 trainable (100.00%)",
    ]
    assert len(trainable(model.train_only("transformer.final_layernorm", "*.0.attention.dense.bias"))) == 3
    with pytest.raises(MixinError, match="Did you mean 'lora'"):
        model.train_only("lora2")
    assert len(trainable(model)) == 3


def test_using_takes_its_mixins_off_whatever_happens(model):
    before = model.explain()
    with pytest.raises(KeyError), model.using(a=LoraMixin(), b=ValueHeadMixin(32)):
        assert "b" in model(ids()).heads
        raise KeyError
    with pytest.raises(MixinError), model.using(a=LoraMixin(), b=ValueHeadMixin(5)):
        pass
    assert model.explain() == before


def test_a_fork_shares_the_backbone_and_nothing_else(model):
    twin = model.fork(copy=["transformer.layers.1.mlp"])
    pairs = zip(model.named_parameters(), twin.parameters(), strict=True)
    for (name, a), b in pairs:
        is_own = "matrix" in name or "mixins.value" in name or "layers.1.mlp" in name
        assert a is not b and (a.data_ptr() != b.data_ptr()) == is_own, name
    assert twin.get_mixin("gpt2-final").lm_head.weight is twin.transformer.word_embeddings.weight
    close(twin(ids())[0], model(ids())[0], 0)


def step(twin):
    gradients(twin, twin.train_only("lora", "value").loss(ids()))
    torch.optim.SGD(twin.parameters(), 1.0).step()


@pytest.mark.parametrize(
    "change",
    [
        step,
        lambda twin: twin.requires_grad_(False).train(),
        lambda twin: twin.bfloat16(),
        lambda twin: twin.get_mixin("lora").merge_lora(),
        lambda twin: twin.del_mixin("lora"),
    ],
)
@pytest.mark.parametrize("on_fork", [True, False])
def test_a_change_to_one_fork_never_reaches_another(model, change, on_fork):
    changed, other = (model.fork(), model) if on_fork else (model, model.fork())
    expected, names, whole = other(ids())[0], trainable(other), other.fork(copy="*")
    change(changed)
    same_weights(other, whole)
    assert (
        trainable(other) == names
        and not differ(other(ids())[0], expected)
        and all(p.grad is None for p in other.parameters())
    )


def shared(a, b):
    pairs = zip(a.state_dict().items(), b.state_dict().values(), strict=True)
    return {name for (name, x), y in pairs if x.data_ptr() == y.data_ptr()}


def step_an_optimizer(model, folder):
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
    model.loss(ids()).backward()
    optimizer.step()


def step_by_hand(model, folder):
    model.requires_grad_(True).loss(ids()).backward()
    for parameter in model.parameters():
        parameter.data -= parameter.grad


def step_on_assigned_gradients(model, folder):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(model.parameters(), 0.1).step()


def load_a_state_dict(model, folder):
    model.load_state_dict(tiny(seed=5, vocab_size=257).state_dict())


def load_into_one_layer(model, folder):
    model.transformer.layers[1].load_state_dict(model.transformer.layers[0].state_dict())


def load_a_checkpoint(model, folder):
    tiny(seed=5, vocab_size=257).save_pretrained(folder / "other")
    load_checkpoint(model, argparse.Namespace(load=str(folder / "other"), mode="inference"))


def load_a_mixin_that_carries_weights(model, folder):
    model.save_pretrained(folder / "base")
    tuned = sat.AutoModel.from_pretrained(folder / "base")[0]
    tuned.add_mixin("lora", LoraMixin())
    randomize(tuned.transformer.final_layernorm, 7)
    tuned.save_mixin("lora", folder / "lora")
    model.load_mixin("lora", folder / "lora")


def train(model, folder):
    (folder / "text.txt").write_text("some words to learn from. " * 40)
    model.tokenizer = byte_tokenizer()
    run = {"train_data": str(folder / "text.txt"), "train_iters": 2, "batch_size": 2, "lr": 0.1, "seq_length": 16}
    sat.train(run | {"tensorboard": False}, model)


STEPS = [step_an_optimizer, step_by_hand, step_on_assigned_gradients, train]
LOADS = [load_a_state_dict, load_into_one_layer, load_a_checkpoint, load_a_mixin_that_carries_weights]


@pytest.mark.parametrize("change", [*STEPS, *LOADS])
def test_training_or_loading_changes_one_model_of_a_family(change, tmp_path, monkeypatch):
    monkeypatch.setattr("sat.training.logging.Metrics.plot", lambda *_: None)
    for place in range(3 - (change is train)):
        family = [tiny(vocab_size=257)]
        family += [family[0].fork()]
        family += [family[1].fork()]
        before, changed, folder = copy.deepcopy(family[0]), family.pop(place), tmp_path / str(place)
        folder.mkdir()
        monkeypatch.chdir(folder)
        change(changed, folder)
        assert differ(changed.eval()(ids())[0], before(ids())[0])
        same_weights(family[0], before)
        assert shared(*family) == set(before.state_dict())


def test_only_what_changes_is_copied():
    model = tiny().requires_grad_(False)
    twin, everything, norm = model.fork(), set(model.state_dict()), "transformer.final_layernorm"
    twin.generate(ids(), max_new_tokens=2)
    twin.load_state_dict(copy.deepcopy(model.state_dict()))
    assert shared(model, twin) == everything
    twin.train_only(norm).loss(ids()).backward()
    torch.optim.SGD(twin.parameters(), 1.0).step()
    assert everything - shared(model, twin) == {f"{norm}.weight", f"{norm}.bias"}
    same_weights(pickle.loads(pickle.dumps(twin)), twin)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    del twin
    step_by_hand(model, None)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


def test_loading_into_a_quantised_fork_leaves_the_parent():
    model, other = tiny(), tiny(seed=5)
    for each in (model, other):
        each.add_mixin("quantize", QuantizeMixin())
    before, twin = copy.deepcopy(model), model.fork()
    assert shared(model, twin) == set(model.state_dict())
    twin.load_state_dict(other.state_dict())
    same_weights(model, before)
    close(twin(ids())[0], other(ids())[0])


def test_a_fork_keeps_out_of_an_optimizers_flat_buffer():
    model = tiny()
    flat = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.nn.utils.vector_to_parameters(flat, model.parameters())
    twin = model.fork()
    flat.zero_()
    same_weights(twin, tiny())
