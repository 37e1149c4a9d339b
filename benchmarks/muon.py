"""Muon beside AdamW on Shakespeare from scratch, each at three learning rates.

python benchmarks/muon.py TEXT [--steps N] [--adamw LR LR LR] [--muon LR LR LR]

It trains the model of examples/configs/shakespeare.yaml on bytes, since with GPT-2's vocabulary most of its weights
would be the embedding, which AdamW trains in both cases. All runs have the same starting weights and batches.
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import numpy as np

import sat
from measure import machine
from sat.training.config_files import read_settings

CONFIG = Path(__file__).parents[1] / "examples/configs/shakespeare.yaml"


def validation_loss(config, folder):
    """Train, and return the loss on all of the validation text after the last step, in nats per byte."""
    with contextlib.redirect_stderr(io.StringIO()):
        sat.train(config | {"save": folder})
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--adamw", type=float, nargs="*", default=[1e-3, 3e-3, 1e-2], metavar="LR")
    parser.add_argument("--muon", type=float, nargs="*", default=[3e-3, 1e-2, 3e-2], metavar="LR")
    args = parser.parse_args()
    config = read_settings(CONFIG)
    del config["tokenizer_type"]
    config["model"] |= {"vocab_size": 256}
    config |= {"train_iters": args.steps, "eval_interval": args.steps, "eval_iters": 0, "save_interval": 0}
    print(machine(), "\n\n| Optimizer | Learning rate | Validation loss |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "bytes.npy")
        np.save(data, np.frombuffer(args.text.read_bytes(), np.uint8).astype(np.int32))
        for optimizer in ("adamw", "muon"):
            for lr in getattr(args, optimizer):
                run = config | {"train_data": str(data), "optimizer": optimizer, "lr": lr, "tensorboard": False}
                loss = validation_loss(run, Path(scratch, f"{optimizer}-{lr}"))
                print(f"| {optimizer} | {lr:g} | {loss:.3f} |", flush=True)


if __name__ == "__main__":
    main()
