"""The time and memory of `sat-split-mp` on a large checkpoint, beside a plain copy.

python benchmarks/resharding.py [--gigabytes 2] [--folder SCRATCH]
"""

import argparse
import filecmp
import os
import shutil
import tempfile
import time
from pathlib import Path

from measure import machine, run_python

WIDTH, VOCABULARY = 1536, 50257
MAKE = """
import sys
from sat.model import GPT2Model
settings = dict(num_layers=int(sys.argv[2]), hidden_size={width}, num_attention_heads=24, vocab_size={vocabulary})
GPT2Model(settings, tie_word_embeddings=True).save_pretrained(sys.argv[1])
"""
WEIGHTS = "1/mp_rank_00_model_states.safetensors"
#: Source, destination, shards, format.
STEPS = [
    ("a", "b", 4, "safetensors"),
    ("b", "c", 3, "safetensors"),
    ("c", "d", 1, "pt"),
    ("d", "e", 1, "hf"),
    ("e", "f", 2, "safetensors"),
    ("f", "g", 1, "safetensors"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--folder", help="where to work; needs three times that much room")
    args = parser.parse_args()
    layers = max(1, int(-(-(args.gigabytes * 1e9 / 4 - VOCABULARY * WIDTH) // (12 * WIDTH**2))))
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        root = Path(name)
        run_python("-c", MAKE.format(width=WIDTH, vocabulary=VOCABULARY), root / "a", layers)
        start = time.perf_counter()
        with open(shutil.copy(root / "a" / WEIGHTS, root / "copy"), "rb+") as copy:
            os.fsync(copy.fileno())
        copy_seconds = time.perf_counter() - start
        idle = run_python("-c", "import torch", watch_memory=True)
        print(
            machine(),
            f"{(root / 'copy').stat().st_size / 1e9:.2f} GB; copying and syncing it takes {copy_seconds:.1f} s.",
            sep="\n",
        )
        print(f"Importing torch alone takes {idle.seconds:.1f} s and {idle.private / 1e6:.0f} MB of private memory.\n")
        print("| Step | Seconds | Peak private MB | Peak resident MB |\n|---|---|---|---|")
        before = "1 safetensors"
        for source, destination, count, format in STEPS:
            command = ["split-mp", root / source, root / destination, "--mp", count, "--format", format]
            run = run_python("-m", "sat", *command, watch_memory=True)
            print(
                f"| {before} to {count} {format} | {run.seconds:.1f} | {run.private / 1e6:.0f} | "
                f"{run.resident / 1e6:.0f} |",
                flush=True,
            )
            before = f"{count} {format}"
            shutil.rmtree(root / source)
        if not filecmp.cmp(root / "copy", root / STEPS[-1][1] / WEIGHTS, shallow=False):
            raise SystemExit("The last file differs from the first.")
        print("\nThe last file equals the first, byte for byte.")


if __name__ == "__main__":
    main()
