"""The estimate of `sat train --dry-run` beside the memory that small runs take, on Linux.

python benchmarks/dry_run.py [NAME ...]

A run's memory is the rise in the fuller rank's peak resident memory, after a tiny run of the same layout has loaded the
libraries. glibc is told to give every freed tensor back at once, so that this follows the live tensors.
"""

import gc
import json
import os
import re
import sys
from pathlib import Path

from measure import machine, run_python

LLAMA = {"model_class": "LLaMAModel", "num_layers": 6, "hidden_size": 512, "num_attention_heads": 8}
LLAMA |= {"inner_hidden_size": 1408, "vocab_size": 8000}
GPT2 = {"model_class": "GPT2Model", "num_layers": 6, "hidden_size": 512, "num_attention_heads": 8, "vocab_size": 8000}
EXPERTS = LLAMA | {"model_class": "Qwen3MoEModel", "num_experts": 8, "expert_hidden_size": 256, "num_layers": 4}
WIDE = LLAMA | {"num_layers": 3, "hidden_size": 896, "inner_hidden_size": 2048, "num_multi_query_heads": 2}
DEEP = GPT2 | {"num_layers": 10, "hidden_size": 256, "num_attention_heads": 4, "vocab_size": 2000}
HYBRID = LLAMA | {"model_class": "LFM2Model"}
CONFIG = {"model": LLAMA, "train_data": "generated", "seq_length": 1024, "batch_size": 1, "train_iters": 2}
LORA = {"mixins": {"lora": {"class": "LoraMixin", "r": 8}}, "train_only": "lora"}
RECOMPUTE = {"checkpoint_activations": True}
#: The ranks and the settings of each run.
RUNS = {
    "plain": (1, {}),
    "short": (1, {"seq_length": 128}),
    "recompute": (1, RECOMPUTE | {"batch_size": 2}),
    "bf16": (1, {"bf16": True, "gradient_accumulation_steps": 2}),
    "gpt2": (1, {"model": GPT2}),
    "experts": (1, {"model": EXPERTS}),
    "lora": (1, LORA),
    "muon": (1, {"optimizer": "muon"}),
    "data": (2, {}),
    "data-accumulating": (2, {"gradient_accumulation_steps": 2, "seq_length": 512}),
    "tensor": (2, {"model_parallel_size": 2}),
    "pipeline": (2, {"pipeline_parallel_size": 2, "gradient_accumulation_steps": 2}),
    "zero1": (2, {"zero_stage": 1, "bf16": True}),
    "zero2": (2, {"zero_stage": 2, "bf16": True}),
    "zero3": (2, {"zero_stage": 3, "bf16": True, "zero_init": True}),
    "fsdp": (2, {"fsdp": True}),
    "fsdp-bf16": (2, RECOMPUTE | {"fsdp": True, "bf16": True}),
    "sequence": (2, {"sequence_parallel_size": 2, "seq_length": 2048}),
    "fsdp-sequence": (2, RECOMPUTE | {"fsdp": True, "sequence_parallel_size": 2, "seq_length": 2048}),
    # The arithmetic was worked out beside the runs above, and then checked on these.
    "wide": (1, {"model": WIDE, "seq_length": 256, "batch_size": 3}),
    "hybrid": (1, {"model": HYBRID, "bf16": True}),
    "wide-zero2": (2, {"model": WIDE, "zero_stage": 2, "seq_length": 256, "gradient_accumulation_steps": 2}),
    "wide-fsdp-tensor": (4, {"model": WIDE, "fsdp": True, "model_parallel_size": 2, "seq_length": 512}),
    "deep-fsdp-sequence": (4, {"model": DEEP, "fsdp": True, "sequence_parallel_size": 4, "seq_length": 4096}),
}


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def on_a_rank():
    from sat.mpu.groups import world_group
    from sat.training import setup
    from sat.training.config_files import read_config
    from sat.training.dry_run import Planner

    def read(settings):
        return read_config(settings | {"device": "cpu"}, saves_by_default=False)

    results = {}
    for name in sys.argv[1:]:
        ranks, changes = RUNS[name]
        settings = CONFIG | changes
        tiny = settings | {"model": settings["model"] | {"num_layers": 2, "hidden_size": 64}, "seq_length": 256}
        setup.run(setup.make_task(read(tiny)), None, gather=False)
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        setup.run(setup.make_task(read(settings)), None, gather=False)
        measured = max(world_group().gather_objects(resident("VmHWM") - before))
        results[name] = Planner(read(settings), ranks).memory(read(settings)).peak, measured
    if world_group().rank == 0:
        print(json.dumps(results))


def main():
    from sat.helpers import get_free_port

    print(machine("deepspeed"))
    print("| Run | Ranks | Estimate, MB | Measured, MB | Error |\n|---|---|---|---|---|")
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "32768", "OMP_NUM_THREADS": "1"}
    for ranks in (1, 2, 4):
        names = [name for name in sys.argv[1:] or RUNS if RUNS[name][0] == ranks]
        launch = ["--master-addr", "127.0.0.1", "--master-port", get_free_port(), "--nproc-per-node", ranks]
        results = run_python("-m", "torch.distributed.run", *launch, __file__, *names).result if names else {}
        for name, (estimate, measured) in results.items():
            error = estimate / measured - 1
            print(f"| {name} | {ranks} | {estimate / 1e6:.0f} | {measured / 1e6:.0f} | {error:+.0%} |", flush=True)


if __name__ == "__main__":
    on_a_rank() if "RANK" in os.environ else main()
