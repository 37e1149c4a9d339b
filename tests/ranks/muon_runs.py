"""Runs of Muon in each layout. `test_muon_layouts.py` compares their folders with one process's."""

import datetime
import sys
import warnings
from pathlib import Path

import torch.distributed as dist

import sat
from ranks.training import BIASED_EXPERTS, EXPERT_LORA, EXPERTS, GRPO, HOOKED, LLAMA, MIXTRAL, RECURRENT, spread
from runs import MODEL
from sat.errors import SatWarning

TENSOR, PIPELINE, FSDP = {"model_parallel_size": 2}, {"pipeline_parallel_size": 2}, {"fsdp": True}
LAYOUTS = {"ddp": {}, "tensor": TENSOR, "pipeline": PIPELINE, "fsdp": FSDP}
#: The ranks divide neither the MLP's 45 rows nor the embedding's 1003, which is padded.
UNEVEN = {"model": MODEL | {"inner_hidden_size": 45}}
PADDED = {"muon_include": "word_embeddings"}
FAMILIES = {"dense": LLAMA, "experts": EXPERTS, "hybrid": RECURRENT}
#: What trains in each of the runs, by name. The folders are written by the test.
TASKS = {f"lm-{name}": settings for name, settings in FAMILIES.items()}
TASKS |= {f"grpo-{name}": GRPO | {"model": name, "train_only": "*", "train_iters": 2} for name in FAMILIES}

#: By the number of ranks: the task's settings and the layout. With a second layout, the run stops and resumes in it.
RUNS = {
    2: {f"{task}-{name}": (TASKS[task], layout) for task in TASKS for name, layout in LAYOUTS.items()}
    | {
        "padded-tensor": (PADDED, TENSOR),
        "uneven-fsdp": (UNEVEN | PADDED, FSDP),
        "unused-ddp": ({"mixins": HOOKED["mixins"]}, {}),
        "lora-tensor": (BIASED_EXPERTS | EXPERT_LORA | {"muon_include": "matrix_[AB]"}, TENSOR),
        "frozen-stage-pipeline": ({"freeze_layers": 2, "muon_exclude": "layers.3.mlp"}, PIPELINE),
        "bf16-fsdp": (MIXTRAL | {"bf16": True}, FSDP),
        "half-moment-fsdp": ({"first_moment_dtype": "bfloat16"}, FSDP),
        "tensor-to-fsdp": (LLAMA, TENSOR, FSDP),
        "fsdp-to-pipeline": (EXPERTS, FSDP, PIPELINE),
        "pipeline-to-tensor": (RECURRENT, PIPELINE, TENSOR),
    }
    | {f"resumed-{name}": (LLAMA, layout, layout) for name, layout in LAYOUTS.items()},
    4: {
        "tensor-data": (EXPERTS, TENSOR),
        "tensor-fsdp": (RECURRENT | PADDED, TENSOR | FSDP),
        "sequence-fsdp": (LLAMA, FSDP | {"sequence_parallel_size": 2}),
        "hsdp": (UNEVEN, FSDP | {"fsdp_shard_size": 2}),
        "pipeline-tensor": (LLAMA, PIPELINE | TENSOR),
        "pipeline-data": (LLAMA, PIPELINE),
    },
}


def train(name, settings, layouts, ranks):
    for layout, stop in zip(layouts, (2, None)[-len(layouts) :], strict=True):
        config = spread(settings | layout, ranks // layout.get("sequence_parallel_size", 1))
        sat.train(config | {"optimizer": "muon", "save": name, "exit_interval": stop})


def main(wanted):
    warnings.simplefilter("error", SatWarning)
    sat.mpu.groups.start_distributed(datetime.timedelta(seconds=120))
    ranks = dist.get_world_size()
    for name, (settings, *layouts) in RUNS[ranks].items():
        if name in wanted:
            train(name, settings, layouts, ranks)
            Path(f"{name}.done").touch()


if __name__ == "__main__":
    main(sys.argv[1:])
