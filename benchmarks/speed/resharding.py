"""`sat-split-mp` on a large checkpoint, beside `cp`."""

import filecmp
import os
import shutil
import time
from pathlib import Path

from benchmarks.measure import run_program, run_python

WIDTH, VOCABULARY = 1536, 50257
MAKE = f"""
import sys, torch
from sat.model import GPT2Model
settings = dict(num_layers=int(sys.argv[2]), hidden_size={WIDTH}, num_attention_heads=24, vocab_size={VOCABULARY})
GPT2Model(settings, tie_word_embeddings=True, init_method=torch.Tensor.uniform_).save_pretrained(sys.argv[1])
"""
WEIGHTS = "1/mp_rank_00_model_states.safetensors"


def measure(scratch: Path, gigabytes: float, rounds: int):
    """Each side's results, a round at a time. Every side reads from the page cache and waits for the disk."""
    whole, copy, split, merged = (scratch / name for name in ("whole", "copy", "split", "merged"))
    run_python("-c", MAKE, whole, max(1, round((gigabytes * 1e9 / 4 - VOCABULARY * WIDTH) / (12 * WIDTH**2))))
    size, results = (whole / WEIGHTS).stat().st_size, {"sat": [], "cp": [], "cp alone": [], "merge": []}
    for _ in range(rounds):
        _warm(whole)
        start, run = time.perf_counter(), run_program("cp", "-r", whole, copy)
        os.sync()
        results["cp"].append({"values": [time.perf_counter() - start]})
        results["cp alone"].append({"values": [run.seconds]})
        shutil.rmtree(copy)
        for side, source, destination, shards in (("sat", whole, split, 4), ("merge", split, merged, 1)):
            _warm(source)
            run = run_python("-m", "sat", "split-mp", source, destination, "--mp", shards, watch_memory=True)
            results[side].append({"values": [run.seconds], "peak": run.resident})
        if not filecmp.cmp(whole / WEIGHTS, merged / WEIGHTS, shallow=False):
            raise SystemExit("Splitting and merging changed the checkpoint.")
        shutil.rmtree(split)
        shutil.rmtree(merged)
    shutil.rmtree(whole)
    return size, results


def _warm(folder: Path):
    os.sync()
    for path in folder.rglob("*.safetensors"):
        with open(path, "rb") as file:
            while file.read(1 << 22):
                pass
