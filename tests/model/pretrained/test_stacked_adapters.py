"""A mixin that was trained on top of a saved one opens from its own folder as the model that was saved."""

import pytest
import torch

import sat
from runs import BASE
from sat import AutoModel, BaseMixin, non_conflict
from sat.cli import main
from sat.errors import CheckpointError
from sat.model.mixins import LoraMixin, QuantizeMixin, RecomputeMixin, ValueHeadMixin
from sat.model.pretrained import adapters
from support import close, differ, ids, randomize, tiny_hf


class Offset(BaseMixin):
    def __init__(self):
        super().__init__()
        self.offset = torch.nn.Parameter(torch.zeros(32))

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) + self.offset


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def trained(model, name, mixin, seed):
    model.add_mixin(name, mixin)
    return randomize(model.train_only(name), seed, trainable_only=True)


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_hf().save_pretrained("base")


@pytest.fixture
def stacked():
    """A mixin over a LoRA. The folder "first" has the model with the LoRA, and "second" has the mixin alone."""
    trained(load("base"), "lora", LoraMixin(), 1).save_pretrained("first")
    model = trained(load("first"), "offset", Offset(), 2)
    model.save_mixin("offset", "second")
    return model


@pytest.mark.parametrize("named_base", [None, "first"])
@pytest.mark.parametrize(
    ("name", "lower", "upper"),
    [("lora", LoraMixin, Offset), ("lora", LoraMixin, LoraMixin), ("mine", Offset, LoraMixin)],
)
def test_the_folder_opens_with_the_mixin_beneath(name, lower, upper, named_base):
    first = trained(load("base"), name, lower(), 1)
    first.save_pretrained("first")
    model = trained(load("first"), "upper", upper(), 2)
    model.save_mixin("upper", "second", base=named_base)
    close(load("second")(ids())[0], model(ids())[0])
    opened_as = "upper" if name == "lora" else "lora"
    close(load("second", mixins={opened_as: None})(ids())[0], first(ids())[0])


def test_the_base_is_the_step_that_has_the_same_weights():
    config = {"model": "base", "mixins": {"lora": {"class": "LoraMixin"}}, "lr": 0.1, "save": "run"}
    model = trained(sat.train(BASE | config | {"train_iters": 3, "save_interval": 1}), "offset", Offset(), 2).eval()
    model.save_mixin("offset", "second")
    close(load("second")(ids())[0], model(ids())[0])


def test_a_model_without_the_mixin_beneath_is_refused(stacked):
    model = load("base")
    with pytest.raises(CheckpointError, match=r"first at iteration 1, and this model lacks its LoraMixin"):
        model.load_mixin("offset", "second")
    model.load_mixin("offset", "second", strict=False)
    assert differ(model(ids())[0], stacked(ids())[0])


@pytest.mark.parametrize("merges", [False, True])
def test_the_mixin_beneath_may_come_from_a_folder_of_its_own(stacked, merges):
    stacked.save_mixin("lora", "adapter")
    model = load("base")
    model.load_mixin("renamed", "adapter")
    if merges:
        model.get_mixin("renamed").merge_lora()
        model.del_mixin("renamed")
    model.load_mixin("offset", "second")
    close(model(ids())[0], stacked(ids())[0], 1e-4)


@pytest.mark.parametrize("make", [RecomputeMixin, lambda: QuantizeMixin(8), lambda: ValueHeadMixin(32)])
def test_a_mixin_that_leaves_the_logits_alone_does_not_move_the_base(make, tmp_path):
    model = load("base")
    model.add_mixin("other", make())
    model.save_pretrained("first")
    trained(load("first"), "offset", Offset(), 2).save_mixin("offset", "second")
    assert adapters.base_of(tmp_path / "second").name == str(tmp_path / "base")


def test_export_writes_the_folder_as_one_checkpoint_that_splits(stacked):
    assert main(["export", "second", "whole", "--format", "safetensors"]) == 0
    assert main(["split-mp", "whole", "halves", "--mp", "2"]) == 0
    close(load("halves")(ids())[0], stacked(ids())[0])
