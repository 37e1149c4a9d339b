"""Runs of Muon in each layout. `test_muon_layouts.py` compares their folders with one process's."""

import sys

import sat
from ranks.training import (
    BIASED_EXPERTS,
    EXPERT_LORA,
    EXPERTS,
    GRPO,
    HOOKED,
    LLAMA,
    MIXTRAL,
    RECURRENT,
    run_jobs,
    spread,
    start_ranks,
)
from runs import MODEL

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


def with_muon(settings, ranks):
    return spread(settings, ranks // settings.get("sequence_parallel_size", 1)) | {"optimizer": "muon"}


def run(name, case, ranks):
    settings, *layouts = case
    for layout, stop in zip(layouts, (2, None)[-len(layouts) :], strict=True):
        sat.train(with_muon(settings | layout, ranks) | {"save": name, "exit_interval": stop})


def main(wanted):
    run_jobs([(run, *pair) for pair in RUNS[start_ranks(120)].items()], wanted)


if __name__ == "__main__":
    main(sys.argv[1:])
