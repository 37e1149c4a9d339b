"""`training_main` on two ranks, for a module that only holds a model, in scripts that seed each rank by itself."""

import torch
import torch.distributed as dist
from torch import nn

import sat
from ranks.harness import run_checks
from sat.training import load_checkpoint
from support import close, ids


class Holder(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.network, self.scale = sat.model.GPT2Model(args), nn.Parameter(torch.ones(()))

    def shared_step(self, tokens):
        return self.network.loss(tokens) * self.scale


def arguments(flags):
    sizes = "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --train-data rows --split 1 --num-workers 0"
    args = sat.get_args(f"{sizes} --batch-size 2 --train-iters 4 --lr 1e-2 {flags}".split())
    args.seed += sat.mpu.get_data_parallel_rank()  # as CogVideo does
    return args


def train(flags, seen=None):
    def step(data, model, args, timers):
        numbers = next(data)
        if seen is not None:
            seen.extend(numbers.tolist())
        return model.shared_step(ids(16)[numbers]), {}

    args = arguments(flags)
    return sat.training_main(args, Holder, step, lambda *_: range(16)).module, args.save


def resumes_and_loads(folder, layout):
    whole, _ = train(layout)
    _, run = train(f"{layout} --save {folder} --exit-interval 2")
    resumed, _ = train(f"{layout} --save {folder} --load {run}")
    close(resumed.state_dict(), whole.state_dict())
    args = arguments(f"{layout} --load {run}")
    fresh = Holder(args)
    load_checkpoint(fresh, args)
    close(fresh.state_dict(), whole.state_dict())


def check_ranks_with_their_own_seeds_still_share_out_the_data(folder):
    seen, everyones = [], [None, None]
    train("", seen)
    dist.all_gather_object(everyones, seen)
    assert sorted(everyones[0] + everyones[1]) == list(range(16))


def check_data_parallel(folder):
    resumes_and_loads(folder, "")


def check_zero3(folder):
    resumes_and_loads(folder, "--zero-stage 3")


def check_tensor_parallel(folder):
    sat.mpu.destroy_model_parallel()
    resumes_and_loads(folder, "--model-parallel-size 2")


if __name__ == "__main__":
    run_checks(globals())
