"""`train_only`, `using` and `fork`."""

import pytest
import torch

from sat.errors import MixinError
from sat.model.mixins import LoraMixin, ValueHeadMixin
from support import close, differ, gradients, ids, randomize, same_weights, tiny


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
