"""A training script in SwissArmyTransformer's style: its flags, its callbacks and `training_main`.

python examples/sat_style_training.py --train-iters 150 --save runs
torchrun --nproc-per-node 2 examples/sat_style_training.py --train-iters 150 --zero-stage 1

A tiny model learns to count on in steps that it must work out from the first two numbers.
"""

import argparse
import sys

import torch

from sat import get_args, mpu, training_main
from sat.model import GPT2Model

DEFAULTS = "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --vocab-size 20 --batch-size 32 --lr 5e-3 "
DEFAULTS += "--hidden-dropout 0 --attention-dropout 0 --train-data 2000 --split 9,1 --train-iters 150 --num-workers 0"


def create_dataset(path, args):
    """`path` is the number of rows."""
    generator = torch.Generator().manual_seed(0)
    starts, strides = (torch.randint(high, (int(path), 1), generator=generator) for high in (args.vocab_size, 3))
    return [{"tokens": row} for row in (starts + (1 + strides) * torch.arange(args.sample_length)) % args.vocab_size]


def forward_step(data_iterator, model, args, timers):
    timers("batch").start()
    tokens = mpu.broadcast_data(["tokens"], next(data_iterator), torch.int64)["tokens"]
    timers("batch").stop()
    length = tokens.size(1) - 1
    positions, mask = torch.arange(length, device=tokens.device)[None], tokens.new_ones(length, length).tril()
    logits = model(tokens[:, :-1], positions, mask[None, None])[0][:, 1:]  # the second number cannot be known
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 2:].flatten())
    return loss, {"eval_right": (logits.argmax(-1) == tokens[:, 2:]).flatten()}


def handle_metrics(metrics):
    return {"accuracy": metrics["eval_right"].float().mean()}


def main(argv):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--sample-length", type=int, default=12)
    known, rest = parser.parse_known_args(argv)
    args = argparse.Namespace(**vars(get_args(DEFAULTS.split() + rest)), **vars(known))
    return training_main(args, GPT2Model, forward_step, create_dataset, handle_metrics), args


if __name__ == "__main__":
    main(sys.argv[1:])
