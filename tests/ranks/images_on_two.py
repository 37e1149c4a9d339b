"""Runs on chats with images in each layout of two ranks, against one process. Some micro-batches have no image."""

import torch.distributed as dist

import image_chats
import sat
from ranks.harness import on_first_rank, run_checks
from runs import figures
from support import close, python

RUN = {"train_iters": 3, "lr": 1e-2, "adam_eps": 1e-4, "log_interval": 1, "tensorboard": False, "shuffle": False}
LAYOUTS = [
    {"batch_size": 1},
    {"batch_size": 1, "zero_stage": 3},
    {"batch_size": 2, "model_parallel_size": 2},
    {"batch_size": 1, "gradient_accumulation_steps": 2, "pipeline_parallel_size": 2},
    {"batch_size": 2, "sequence_parallel_size": 2},
]


def compare_layouts(folder, family):
    data = str(folder / "chats.jsonl")
    config = RUN | {"model": str(folder / family), "train_data": data, "valid_data": data, "seq_length": 128}

    def prepare():
        image_chats.saved(family, folder)
        image_chats.write_chats(folder, 6)
        alone = config | {"batch_size": 2, "save": str(folder / "alone")}
        result = python(
            "-c", f"import os; os.environ.pop('WORLD_SIZE'); os.environ.pop('RANK'); import sat; sat.train({alone})"
        )
        assert result.returncode == 0, result.stderr

    on_first_rank(prepare)
    for number, layout in enumerate(LAYOUTS):
        sat.train(config | layout | {"save": str(folder / str(number))})
        dist.barrier()
        losses = [
            [line[key] for line in figures(folder / run) for key in ("loss", "val_loss") if key in line]
            for run in (str(number), "alone")
        ]
        close(*losses, 1e-4)


def check_idefics3_trains_alike_in_every_layout(folder):
    compare_layouts(folder, "idefics3")


def check_llava_trains_alike_in_every_layout(folder):
    compare_layouts(folder, "llava")


if __name__ == "__main__":
    run_checks(globals())
