"""`sat-split-mp` on a large checkpoint, beside `cp`."""

import filecmp
import os
import shutil
import time
from pathlib import Path
from statistics import median

from benchmarks.measure import run_program, run_python
from benchmarks.speed.report import Result
from benchmarks.speed.rows import TIMES

WIDTH, VOCABULARY = 1536, 50257
MAKE = f"""
import sys, torch
from sat.model import GPT2Model
settings = dict(num_layers=int(sys.argv[2]), hidden_size={WIDTH}, num_attention_heads=24, vocab_size={VOCABULARY})
GPT2Model(settings, tie_word_embeddings=True, init_method=torch.Tensor.uniform_).save_pretrained(sys.argv[1])
"""
WEIGHTS = "1/mp_rank_00_model_states.safetensors"


def compare(scratch: Path, gigabytes: float, rounds: int = 2):
    """Yield the speed of splitting in four over that of `cp`. Both read from the page cache and wait for the disk."""
    whole, copy, split, merged = (scratch / name for name in ("whole", "copy", "split", "merged"))
    run_python("-c", MAKE, whole, max(1, round((gigabytes * 1e9 / 4 - VOCABULARY * WIDTH) / (12 * WIDTH**2))))
    size, copies, splits = (whole / WEIGHTS).stat().st_size, [], []
    for _ in range(rounds):
        _warm(whole)
        start = time.perf_counter()
        run_program("cp", "-r", whole, copy)
        os.sync()
        copies.append(time.perf_counter() - start)
        shutil.rmtree(copy)
        _warm(whole)
        splits.append(run_python("-m", "sat", "split-mp", whole, split, "--mp", 4, watch_memory=True))
        run_python("-m", "sat", "split-mp", split, merged, "--mp", 1)
        if not filecmp.cmp(whole / WEIGHTS, merged / WEIGHTS, shallow=False):
            raise SystemExit("Splitting and merging changed the checkpoint.")
        shutil.rmtree(split)
        shutil.rmtree(merged)
    shutil.rmtree(whole)
    ours, theirs = median(run.seconds for run in splits), median(copies)
    detail = f"{ours:.1f} to {theirs:.1f} s, in {max(run.resident for run in splits) / 1e6:.0f} MB"
    yield Result(f"Resharding {size / 1e9:.1f} GB from 1 to 4: speed over cp", theirs / ours, TIMES, detail)


def _warm(folder: Path):
    os.sync()
    for path in folder.rglob("*.safetensors"):
        with open(path, "rb") as file:
            while file.read(1 << 22):
                pass
