"""What ten pass-through hooks add to a forward pass.

python benchmarks/hooks.py [--model gpt2]

The cost is far below the noise of a real pass. So it is also timed on a model as deep but 8 wide, where
the hooks do the same work and little else happens.
"""

import argparse
import statistics
import time

import torch

from measure import machine
from sat import AutoModel, BaseMixin, non_conflict
from sat.model import GPT2Model

POINTS = ["layer_forward", "attention_forward", "attention_fn", "mlp_forward"]


class PassThrough(BaseMixin):
    def __init__(self, point):
        super().__init__()
        setattr(self, point, self._pass)

    @non_conflict
    def _pass(self, *args, old_impl, **kw_args):
        return old_impl(*args, **kw_args)


def timed(plain, length, rounds):
    """The median seconds of a plain pass, and of what a hooked pass right beside it takes more."""
    hooked, ids = plain.fork(), torch.arange(length)[None]
    for i in range(10):
        hooked.add_mixin(f"hook{i}", PassThrough(POINTS[i % len(POINTS)]))
    if not torch.equal(plain(ids)[0], hooked(ids)[0]):
        raise SystemExit("The hooks changed the result.")
    seconds = {plain: [], hooked: []}
    for i in range(rounds):
        for model in (plain, hooked) if i % 2 else (hooked, plain):
            start = time.perf_counter()
            model(ids)
            seconds[model].append(time.perf_counter() - start)
    return statistics.median(seconds[plain]), statistics.median(b - a for a, b in zip(*seconds.values(), strict=True))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    model, args = AutoModel.from_pretrained(parser.parse_args().model)
    narrow = GPT2Model({"num_layers": args.num_layers, "hidden_size": 8, "num_attention_heads": 1}).eval()
    cost = timed(narrow, 1, 2000)[1]
    print(machine(), f"Ten hooks in each of {args.num_layers} layers take {cost * 1e3:.3f} ms a pass.\n", sep="\n")
    print("| Tokens | Plain pass, ms | That cost | Measured directly |\n|---|---|---|---|")
    for length, rounds in [(1, 300), (32, 60), (256, 30)]:
        plain, extra = timed(model, length, rounds)
        print(f"| {length} | {plain * 1e3:.1f} | {cost / plain:.2%} | {extra / plain:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
