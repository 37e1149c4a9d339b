"""The trainer's loss curve beside a plain transformers loop, from the same weights and batches.

python benchmarks/shakespeare.py [TEXT] [--steps N] [--save FOLDER]

It trains examples/configs/shakespeare.yaml in full, and repeats its first N steps in transformers.
"""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path

import torch
import transformers

import sat
from measure import machine
from sat.data_utils import Stream, collate, language_samples
from sat.training.config_files import read_settings

CONFIG = Path(__file__).parents[1] / "examples/configs/shakespeare.yaml"


def plain_losses(model, stream, config, steps):
    """Everything but the batches is written out here, and comes from transformers and torch."""
    groups = [
        {
            "params": [p for p in model.parameters() if (p.dim() > 1) == decays],
            "weight_decay": config["weight_decay"] * decays,
        }
        for decays in (True, False)
    ]
    optimizer, size = torch.optim.AdamW(groups, betas=(0.9, config["adam_beta2"])), config["batch_size"]
    for step in range(1, steps + 1):
        done = (step - config["warmup_steps"]) / (config["train_iters"] - config["warmup_steps"])
        share = step / config["warmup_steps"] if done <= 0 else 0.1 + 0.45 * (1 + math.cos(math.pi * done))
        for group in optimizer.param_groups:
            group["lr"] = config["lr"] * share
        loss = model(**collate([stream[at] for at in range((step - 1) * size, step * size)], 0)).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="generated")
    parser.add_argument("--steps", type=int, help="steps to compare (default: all)")
    parser.add_argument("--save", help="keep the run here")
    args = parser.parse_args()
    config = read_settings(CONFIG) | {"train_data": args.text, "log_interval": 1, "seed": 0}
    sizes, tokenizer = (
        config.pop("model"),
        sat.tokenization.Tokenizer.from_folder(sat.resources.locate("gpt2", weights=False)),
    )
    torch.manual_seed(0)
    model = getattr(sat.model, sizes.pop("model_class"))(
        sizes, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id
    )
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(Path(scratch, "start"), "hf")
        theirs = transformers.GPT2LMHeadModel.from_pretrained(Path(scratch, "start")).train()
        run, began = Path(args.save or Path(scratch, "run")), time.perf_counter()
        sat.train(config | {"save": run}, model)
        seconds, lines = (
            time.perf_counter() - began,
            list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines())),
        )
    print(
        machine("transformers"), f"{len(lines)} steps in {seconds:.0f} s. Validation loss {lines[-1]['val_loss']:.3f}."
    )
    print("ROMEO:" + model.generate("ROMEO:", max_new_tokens=40, temperature=0.7, seed=0), flush=True)
    options = {"seq_length": 128, "vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    stream, worst = Stream([language_samples(args.text, tokenizer=tokenizer, share=(0, 0.95), **options)], seed=0), 0
    for line, expected in zip(lines, plain_losses(theirs, stream, config, args.steps or len(lines)), strict=False):
        worst = max(worst, abs(line["loss"] - expected))
        if line["step"] == 1 or line["step"] % 50 == 0:
            print(
                f"step {line['step']}: {line['loss']:.4f} and {expected:.4f}; largest gap so far {worst:.1e}",
                flush=True,
            )


if __name__ == "__main__":
    main()
