"""A student's held-out perplexity after `task: distill`, and after `task: lm` with the same tokens, start and schedule.

python benchmarks/distill.py TRAIN_TEXT HELD_OUT_TEXT [key=value ...] [--windows N] [--only lm|distill]

The settings change examples/configs/distill.yaml, for both sides.
"""

import argparse
import math
import time
from pathlib import Path

import torch

import sat
from measure import machine
from sat.data_utils import collate, language_samples
from sat.training.config import LanguageConfig
from sat.training.config_files import read_settings

CONFIG = Path(__file__).parents[1] / "examples/configs/distill.yaml"


@torch.no_grad()
def perplexity(model, text, count, length):
    """Score `count` windows of `length` tokens that are spread evenly over the text."""
    tokenizer = model.tokenizer
    options = {
        "seq_length": length,
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
    }
    windows = language_samples(text, tokenizer=tokenizer, **options)
    batches = (collate([windows[number * len(windows) // count]], 0) for number in range(count))
    return math.exp(sum(model.loss(batch["input_ids"], batch["labels"]).item() for batch in batches) / count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_text")
    parser.add_argument("held_out_text")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--windows", type=int, default=128, help="windows of the held-out text to score")
    parser.add_argument("--only", choices=["lm", "distill"], help="run one side")
    args = parser.parse_args()
    # Both sides draw the student's weights and the order of the data from the config's seed.
    distill = read_settings(CONFIG, args.settings) | {"train_data": args.train_text, "split": None, "save": None}
    lm = {key: value for key, value in distill.items() if key in LanguageConfig.field_names()} | {"task": "lm"}
    results = [machine()]
    for config in (lm, distill):
        if args.only in (None, config["task"]):
            began = time.process_time()
            model = sat.train(config)
            seconds = time.process_time() - began
            score = perplexity(model, args.held_out_text, args.windows, config["seq_length"])
            results.append(f"{config['task']}: held-out perplexity {score:.0f}, after {seconds:.0f} s of CPU time")
    print(*results, sep="\n")


if __name__ == "__main__":
    main()
