"""Start-up and greedy decoding beside transformers, alternating in fresh processes.

python benchmarks/generation.py [--model gpt2] [--device cuda]
"""

import argparse
import json
import statistics
import time

from measure import machine, run_python, spread

PROMPT = "The history of natural language processing generally started in the 1950s, although earlier work exists."
PROMPT_TOKENS, NEW_TOKENS = 32, 64


def load(side, name, device):
    """The tokenizer's `encode`, and a function from ids and a count to the ids with that many more."""
    if side == "sat":
        from sat import AutoModel

        model, _ = AutoModel.from_pretrained(name, device=device)
        return model.tokenizer.encode, lambda ids, n: model.generate(ids, max_new_tokens=n, min_new_tokens=n)
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    peer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    options = {"do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    return tokenizer.encode, lambda ids, n: peer.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=n, min_new_tokens=n, **options
    )


def work(args):
    import torch

    encode, generate = load(args.side, args.model, args.device)
    prompt = (encode(PROMPT) * PROMPT_TOKENS)[: PROMPT_TOKENS + args.batch]
    ids = torch.tensor([prompt[i : i + PROMPT_TOKENS] for i in range(args.batch)], device=args.device)
    tokens = generate(ids, 1).tolist()
    result = {"first_token_at": time.time(), "tokens": tokens}
    if args.decode:
        generate(ids, 4)
        start = time.perf_counter()
        result["tokens"] = generate(ids, NEW_TOKENS).tolist()
        result["rate"] = args.batch * NEW_TOKENS / (time.perf_counter() - start)
    print(json.dumps(result))


def compare(args, *options):
    """Each side's results, one for each round."""
    results = {"sat": [], "transformers": []}
    for _ in range(args.rounds):
        for side, found in results.items():
            start = time.time()
            found.append(
                run_python(__file__, "--side", side, "--model", args.model, "--device", args.device, *options).result
            )
            found[-1]["startup"] = found[-1]["first_token_at"] - start
        if results["sat"][-1]["tokens"] != results["transformers"][-1]["tokens"]:
            raise SystemExit("The two sides generated different tokens.")
    return results


def row(title, results, key, digits):
    ours, theirs = ([result[key] for result in found] for found in results.values())
    ratio = statistics.median(ours) / statistics.median(theirs)
    print(f"| {title} | {spread(ours, digits)} | {spread(theirs, digits)} | {ratio:.2f}x |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    for flag, options in {
        "--side": {},
        "--batch": {"type": int, "default": 1},
        "--decode": {"action": "store_true"},
    }.items():
        parser.add_argument(flag, help=argparse.SUPPRESS, **options)
    args = parser.parse_args()
    if args.side:
        return work(args)
    print(machine("transformers"), f"Median (range) of {args.rounds} rounds, fp32, on {args.device}.\n", sep="\n")
    compare(argparse.Namespace(**vars(args) | {"rounds": 1}))  # fills the download and file caches
    print("| Work | sat | transformers | Ratio |\n|---|---|---|---|")
    single = compare(args, "--decode")
    row("Start-up to first token, seconds", single, "startup", 2)
    row("Decoding, batch 1, tokens a second", single, "rate", 1)
    row("Decoding, batch 16, tokens a second", compare(args, "--decode", "--batch", 16), "rate", 0)
    floor = [
        float(run_python("-c", "import time, torch; print(time.time())").output) - start
        for start in (time.time() for _ in range(args.rounds))
    ]
    print(f"\nStarting Python and importing torch alone: {spread(floor)} seconds.")


if __name__ == "__main__":
    main()
