"""Measures what each of four ranks holds under FSDP, in bytes for each parameter of the model. It needs Linux."""

import ctypes
import gc
import json
import re
from pathlib import Path
from unittest import mock

import torch

import sat
from runs import BASE, MODEL
from sat.mpu.groups import world_group
from sat.training import setup
from sat.training.config_files import read_config
from sat.training.engines.fsdp import FSDPEngine

LARGE = MODEL | {"model_class": "LLaMAModel", "num_layers": 20, "hidden_size": 256, "inner_hidden_size": 1024}
LARGE |= {"vocab_size": 260, "max_sequence_length": 32, "init_method_std": 0.02}
RUN = BASE | {"model": LARGE, "fsdp": True, "batch_size": 1, "gradient_accumulation_steps": 2, "train_iters": 1}
LORA = {"mixins": {"lora": {"class": "LoraMixin", "r": 1, "use_dora": True}}}
PAIRS = {"task": "dpo", "train_data": "pairs.jsonl", "tokenizer_type": "policy", "seq_length": 32}
CASES = {
    "1 rank": {"fsdp_shard_size": 1},
    "2 ranks": {"fsdp_shard_size": 2},
    "4 ranks": {"save": "memory/run", "train_iters": 2, "exit_interval": 1},
    "resumed": {"save": "memory/run", "train_iters": 2},
    "bf16": {"model": "memory/run", "bf16": True, "save": "memory/tuned"},
    "bf16 LoRA": {"model": {"name": "memory/run", "dtype": "bfloat16"}, "bf16": True, **LORA},
    "DPO": {"model": "memory/run", "gradient_accumulation_steps": 1, **PAIRS},
}
_M_MMAP_THRESHOLD = -3


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def tensor_bytes():
    storages = [x.untyped_storage() for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def figures_of(settings):
    """Run as `sat train` does, and return the state before a step, and the peaks before sharding and in all."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    tensors, start, seen = tensor_bytes(), resident("VmRSS"), {}
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    wrap, step = FSDPEngine._wrap_model, FSDPEngine.step

    def wrap_and_measure(engine):
        seen["before sharding"] = resident("VmHWM") - start
        wrap(engine)

    def measure_and_step(engine, *arguments):
        seen["state"] = tensor_bytes() - tensors
        return step(engine, *arguments)

    with mock.patch.multiple(FSDPEngine, _wrap_model=wrap_and_measure, step=measure_and_step):
        model = setup.run(setup.make_task(read_config(RUN | settings, saves_by_default=False)), None, gather=False)
    seen["peak"] = resident("VmHWM") - start
    count = sum(parameter.numel() for parameter in model.parameters())
    return {key: max(world_group().gather_objects(value)) / count for key, value in seen.items()}


def measure(name, _, ranks):
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)  # a freed tensor goes back to the system at once
    for half in (False, True):  # the first runs import modules and load kernels
        sat.train(RUN | {"model": LARGE | {"num_layers": 1}, "bf16": half, "save": f"{name}/warm-up-{half}"})
    measured = {case: figures_of(settings) for case, settings in CASES.items()}
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 25)
    world_group().on_first(lambda: Path(name, "figures.json").write_text(json.dumps(measured)))
