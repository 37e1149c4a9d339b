"""A model with 128 experts beside transformers: decoding and a training step, on the same random weights.

python benchmarks/experts.py [--rounds N] [--cpu-time] [--only decoding training]

The model is a Qwen3-MoE with the proportions of Qwen3-30B-A3B, at a quarter of its width and in four layers. The sides
take turns in one process. transformers runs in each of its implementations of experts, and its best one counts. Both
sides decode greedily with their own `generate`, and train all the weights with torch's fused AdamW.
"""

import argparse
import statistics
import tempfile
import time

import torch
import transformers

from measure import machine, spread
from sat import AutoModel

SHAPE = {
    "num_hidden_layers": 4,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 128,
}
SHAPE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 192, "norm_topk_prob": True}
SHAPE |= {"vocab_size": 8192}
PROMPT, NEW_TOKENS, TRAINING_BATCH = 16, 48, (2, 512)
#: transformers' implementations of experts. In training, `eager` takes over ten times as long as `grouped_mm`, and
#: `batched_mm` would copy 10 GB of weights in each layer.
IMPLEMENTATIONS = {"decoding": ("eager", "grouped_mm", "batched_mm"), "training": ("grouped_mm",)}


def build():
    """Return sat's model and transformers', each with its own copy of the same weights."""
    torch.manual_seed(0)
    theirs = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SHAPE))
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        return AutoModel.from_pretrained(folder)[0], theirs


def decoding(ours, theirs, batch):
    """Return the work of each library, as a function that returns the tokens."""
    prompt = torch.randint(SHAPE["vocab_size"], (batch, PROMPT))
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": NEW_TOKENS}
    return lambda: ours.eval().generate(prompt, **options), lambda: theirs.eval().generate(prompt, **options)


def training(ours, theirs):
    """Return the work of each library, as a function that returns the loss. A rate of 0 keeps the weights equal."""
    ids = torch.randint(SHAPE["vocab_size"], TRAINING_BATCH)

    def stepping(model, compute_loss):
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=0.0, fused=True)

        def step():
            loss = compute_loss()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    return stepping(ours, lambda: ours.loss(ids)), stepping(
        theirs, lambda: theirs(ids, labels=ids, use_cache=False).loss
    )


def compare(title, work, theirs, implementations, rounds, clock, in_a_loop=False):
    """Time the sides in turn, after a round to warm up in which their results must agree, and print one row."""

    def run(side):
        if side != "sat":
            theirs.set_experts_implementation(side)
        start = clock()
        result = work[side != "sat"]()
        return clock() - start, result

    warm_up = {side: run(side) for side in ("sat", *implementations)}
    for _, result in warm_up.values():
        torch.testing.assert_close(result, warm_up["sat"][1], atol=1e-4, rtol=1e-4)
    fastest = min(warm_up[side][0] for side in implementations)
    hopeless = {side: warm_up[side][0] for side in implementations if warm_up[side][0] > 1.5 * fastest}
    times = {side: [] for side in warm_up if side not in hopeless}
    for _ in range(rounds):
        for side, seconds in times.items():
            if in_a_loop:  # a step is faster right after another, whose freed memory the system still has at hand
                run(side)
            seconds.append(run(side)[0])
    medians = {side: statistics.median(seconds) for side, seconds in times.items()} | hopeless
    best = min(implementations, key=medians.get)
    ratios = [other / own for own, other in zip(times["sat"], times[best], strict=True)]
    others = ", ".join(f"{side} {medians[side]:.2f}" for side in implementations if side != best)
    print(f"| {title} | {medians['sat']:.2f} | {medians[best]:.2f}, {best} | {spread(ratios)} | {others} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a machine that is not idle")
    parser.add_argument("--only", nargs="+", choices=list(IMPLEMENTATIONS), default=list(IMPLEMENTATIONS))
    args = parser.parse_args()
    timing = (args.rounds, time.process_time if args.cpu_time else time.perf_counter)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    ours, theirs = build()
    print(f"{machine('transformers')}; {sum(p.numel() for p in ours.parameters()) / 1e6:.0f}M parameters in fp32\n")
    print("| Work | sat, s | transformers at its best, s | Speed-up | Its others, s |\n|---|---|---|---|---|")
    if "decoding" in args.only:
        for batch in (1, 8):
            title = f"{NEW_TOKENS} new tokens, batch {batch}"
            compare(title, decoding(ours, theirs, batch), theirs, IMPLEMENTATIONS["decoding"], *timing)
    if "training" in args.only:
        title = "Training step, {} x {}".format(*TRAINING_BATCH)
        compare(title, training(ours, theirs), theirs, IMPLEMENTATIONS["training"], *timing, in_a_loop=True)


if __name__ == "__main__":
    main()
