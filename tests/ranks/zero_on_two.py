"""Checks of how ZeRO adds up gradients, places the model, and follows a DeepSpeed JSON."""

import math
from unittest import mock

import pytest
import torch

import sat
from ranks.fsdp_runs import Shrinker
from ranks.harness import run_checks
from ranks.training import HOOKED
from runs import BASE, MODEL, figures, optimizer_state, weights
from sat.errors import ShardingError
from sat.training import Callback
from sat.training.engines.base import TaskModule
from support import close


def first_gradient(folder, micro_batches, **settings):
    """Return the gradient of one step over equal samples, which is what Adam's first moment then holds."""
    one_step = BASE | {"model": MODEL | {"num_layers": 2, "vocab_size": 32}, "train_iters": 1, "clip_grad": 0}
    one_step |= {"train_data": str(folder / "same.jsonl"), "batch_size": 1, "bf16": True, "adam_beta1": 0.0}
    run = folder / str(micro_batches)
    sat.train(one_step | settings | {"gradient_accumulation_steps": micro_batches, "save": run})
    return torch.cat([value.flatten() for key, value in optimizer_state(run)[0].items() if key.endswith("exp_avg")])


def rounding_of_a_long_sum(folder, **settings):
    """All samples are equal, so 128 micro-batches should give the gradient of one. Return the relative difference."""
    if torch.distributed.get_rank() == 0:
        (folder / "same.jsonl").write_text('{"input_ids": [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]}\n' * 256)
    torch.distributed.barrier()
    one, many = (first_gradient(folder, count, packing=False, **settings) for count in (1, 128))
    return float((many - one).norm() / one.norm())


def check_bf16_gradients_add_up_in_fp32(folder):
    layouts = [{"zero_stage": stage, "offload_optimizer": offload} for stage in (1, 2, 3) for offload in (False, True)]
    for number, layout in enumerate([*layouts, {"zero_stage": 1, "pipeline_parallel_size": 2}]):
        (place := folder / str(number)).mkdir(exist_ok=True)
        assert (error := rounding_of_a_long_sum(place, **layout)) < 1e-4, (layout, error)


def check_a_json_can_ask_for_sums_in_bf16(folder):
    in_bf16 = {"data_types": {"grad_accum_dtype": "bf16"}}
    for stage in (1, 2):
        (place := folder / str(stage)).mkdir(exist_ok=True)
        assert rounding_of_a_long_sum(place, zero_stage=stage, deepspeed_config=in_bf16) > 1e-2


class Pruning(Callback):
    def on_step_end(self, state):
        state.model.transformer.layers[1].mlp.dense_h_to_4h.weight.data[::2] = 0
        state.model.transformer.final_layernorm.weight.data.clamp_(max=0.5)


def check_a_weight_that_is_changed_in_place_stays_changed(folder):
    sat.train(BASE | {"save": folder / "plain"}, callbacks=[Pruning()])
    layouts = [{"zero_stage": 1}, {"zero_stage": 2, "offload_optimizer": True}, {"zero_stage": 2, "bf16": True}]
    for number, layout in enumerate(layouts):
        model = sat.train(BASE | layout | {"save": folder / str(number)}, callbacks=[Pruning()])
        for result in (model.state_dict(), weights(folder / str(number))):
            close(result, weights(folder / "plain"), 4e-2 if "bf16" in layout else 2e-5)


def check_zero3_refuses_a_change_in_place(folder):
    with pytest.raises(ShardingError, match=r"changed \S*layers.0.input_layernorm.weight in place"):
        sat.train(BASE | {"zero_stage": 3, "mixins": {"shrink": {"class": Shrinker.__name__}}})


def check_zero3_never_moves_the_whole_model_to_the_device(folder):
    import deepspeed

    unsharded, initialize = [], deepspeed.initialize

    def counting(model, **arguments):
        unsharded.append(sum(parameter.numel() for parameter in model.parameters()))
        return initialize(model=model, **arguments)

    with mock.patch.object(deepspeed, "initialize", counting), mock.patch.object(TaskModule, "to") as move:
        sat.train(BASE | {"zero_stage": 3, "bf16": True, "train_iters": 1})
    assert unsharded == [0] and not move.called


def check_stage_3_overlaps_if_the_json_says_so(folder):
    import deepspeed

    run, engines, initialize = BASE | HOOKED | {"gradient_accumulation_steps": 3}, [], deepspeed.initialize
    sat.train(run | {"save": folder / "plain"})

    def recording(**arguments):
        engines.append(initialize(**arguments))
        return engines[-1]

    for number, more in enumerate([{}, {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}]):
        theirs = {"zero_optimization": {"stage": 3, "overlap_comm": True, **more}, "wall_clock_breakdown": bool(more)}
        with mock.patch.object(deepspeed, "initialize", recording):
            sat.train(run | {"deepspeed_config": theirs, "save": folder / str(number)})
        assert engines[-1][0].zero_overlap_comm()
        close(weights(folder / str(number)), weights(folder / "plain"))
        for line, expected in zip(figures(folder / str(number)), figures(folder / "plain"), strict=True):
            assert math.isclose(line["grad_norm"], expected["grad_norm"], rel_tol=2e-5)


if __name__ == "__main__":
    run_checks(globals())
