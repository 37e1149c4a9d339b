"""A model whose weights are deferred, as FSDP builds it, behaves as an ordinary one under whatever is done to it."""

import copy
import itertools
import random

import pytest
import torch

from runs import MODEL
from sat import AutoModel
from sat.errors import ShardingError
from sat.model import GPT2Model
from sat.model.mixins import LoraMixin, QuantizeMixin
from sat.mpu.deferred_weights import DeferredWeight, deferring_weights
from sat.mpu.layers import ColumnParallelLinear

SETTINGS = {key: value for key, value in MODEL.items() if key != "model_class"} | {"num_layers": 2}


def matrices(model):
    return [parameter for parameter in model.parameters() if parameter.dim() == 2]


def count_in_memory(model):
    return sum(not isinstance(weight, DeferredWeight) or weight._values.held is not None for weight in matrices(model))


def edited(model, seed):
    """Read, write, cast and copy the model at random. Views are written to long after they were taken."""
    choose, views = random.Random(seed), []
    for _ in range(25):
        weight, action = choose.choice(matrices(model)), choose.randrange(8)
        with torch.no_grad():
            if action == 0:
                weight.mul_(1.5)
            elif action == 1:
                views.append(weight.data[1:])
            elif action == 2 and views:
                views.pop(0).add_(1)
            elif action == 3:
                model, views = model.to(choose.choice([torch.bfloat16, torch.float32])), []
            elif action == 4:
                model = copy.deepcopy(model)
            elif action == 5:
                weight.data = weight.data.flip(0)
            else:
                weight.sum()
    return model


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("is_loaded", [False, True])
def test_deferred_weights_end_up_as_ordinary_ones(seed, is_loaded, tmp_path):
    def build():
        torch.manual_seed(seed)
        model = AutoModel.from_pretrained(tmp_path)[0] if is_loaded else GPT2Model(SETTINGS)
        return model, torch.rand(3)

    if is_loaded:
        GPT2Model(SETTINGS).save_pretrained(tmp_path)
    plain, next_numbers = build()
    with deferring_weights():
        deferred, own_next_numbers = build()
    assert count_in_memory(deferred) <= 2 and torch.equal(own_next_numbers, next_numbers)
    torch.testing.assert_close(edited(deferred, seed).state_dict(), edited(plain, seed).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("make_mixin", [lambda: LoraMixin(r=2, use_dora=True), lambda: QuantizeMixin(8)])
def test_a_mixin_that_reads_the_weights_leaves_them_deferred(make_mixin):
    def build():
        torch.manual_seed(0)
        model = GPT2Model(SETTINGS).bfloat16().float()
        weights = matrices(model)
        model.add_mixin("reader", make_mixin())
        return model, torch.nn.ParameterList(weights)

    with deferring_weights():
        deferred, weights = build()
    assert count_in_memory(weights) <= 3 < len(weights)
    torch.testing.assert_close(deferred.state_dict(), build()[0].state_dict(), atol=0, rtol=0)


def test_an_init_method_that_cannot_be_repeated_is_kept_or_reported():
    counter = itertools.count(1)
    with deferring_weights():
        counted = ColumnParallelLinear(3, 4, init_method=lambda weight: weight.fill_(next(counter)))
        drifting = ColumnParallelLinear(3, 4, init_method=lambda weight: weight.normal_(std=next(counter)))
    assert counted.weight.eq(1).all()
    with pytest.raises(ShardingError, match="init_method gave other values"):
        drifting.weight.sum()
