"""What one long prompt costs a batch of short ones: in sat's groups by length, and with every row padded to it."""

import argparse
import json
import time

import torch

from measure import machine, peak_bytes, run_python
from sat.generation import grouping
from sat.model import GPT2Model

SETTINGS = {"num_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 1000}
SHORT, NEW = 8, 16
CASES = {"short": "No long prompt", "grouped": "One long prompt", "padded": "The same, all padded to it"}


def measure(case, prompts, longest):
    """Generate greedily in this process. Returns the seconds, the rise in its peak memory, and the new tokens."""
    torch.manual_seed(0)
    model = GPT2Model(SETTINGS, max_sequence_length=longest + NEW).eval()
    ids, lengths = torch.randint(1000, (prompts, longest)), torch.full((prompts, 1), SHORT)
    if case != "short":
        lengths[0] = longest
    if case == "padded":
        grouping._may_split = lambda *_: False
    model.generate(ids[:2, :SHORT], max_new_tokens=2)
    before, start = peak_bytes(), time.perf_counter()
    tokens = model.generate(ids, attention_mask=torch.arange(longest) < lengths, max_new_tokens=NEW)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "bytes": peak_bytes() - before, "tokens": tokens[:, longest:].tolist()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=1000)
    parser.add_argument("--longest", type=int, default=512)
    parser.add_argument("--case", choices=CASES, help="measure only this one, and print JSON")
    args = parser.parse_args()
    if args.case:
        print(json.dumps(measure(args.case, args.prompts, args.longest)))
        return
    sizes = ["--prompts", args.prompts, "--longest", args.longest]
    results = {case: run_python(__file__, "--case", case, *sizes).result for case in CASES}
    if results["grouped"]["tokens"] != results["padded"]["tokens"]:
        raise SystemExit("The groups give other tokens than the padded batch.")
    print(f"{machine()}\n\n| {args.prompts:,} prompts of {SHORT} tokens | Seconds | Peak MB |\n|---|---|---|")
    for case, title in CASES.items():
        print(f"| {title} | {results[case]['seconds']:.2f} | {results[case]['bytes'] / 1e6:,.0f} |")


if __name__ == "__main__":
    main()
