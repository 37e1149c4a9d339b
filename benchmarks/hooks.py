"""What ten pass-through hooks add to a forward pass, and what verifying an undeclared hook adds to generation.

python benchmarks/hooks.py [--model gpt2] [--only passes|generation] [--cpu-time]

The hooks' cost is far below the noise of a real pass. So it is also timed on a model as deep but 8 wide, where
the hooks do the same work and little else happens.
"""

import argparse
import statistics
import time
import warnings

import torch

from measure import machine, spread
from sat import AutoModel, BaseMixin, non_conflict
from sat.errors import SatWarning
from sat.model import GPT2Model

POINTS = ["layer_forward", "attention_forward", "attention_fn", "mlp_forward"]


class PassThrough(BaseMixin):
    def __init__(self, point):
        super().__init__()
        setattr(self, point, self._pass)

    @non_conflict
    def _pass(self, *args, old_impl, **kw_args):
        return old_impl(*args, **kw_args)


class HalveMLPs(BaseMixin):
    """The README's."""

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return 0.5 * old_impl(hidden_states, **kw_args)


class DeclaredHalveMLPs(HalveMLPs):
    cacheable = True


def time_generation(plain, rounds, clock, new_tokens=64):
    """Print the median ratio of each case's time to the plain model's in the same round."""
    undeclared, declared = plain.fork(), plain.fork()
    undeclared.add_mixin("halve", HalveMLPs())
    declared.add_mixin("halve", DeclaredHalveMLPs())
    prompt, options = "Once upon a time", {"max_new_tokens": new_tokens, "eos_token_id": []}
    cases = {
        "plain": lambda: plain.generate(prompt, **options),
        "`HalveMLPs`, declared": lambda: declared.generate(prompt, **options),
        "`HalveMLPs`, undeclared": lambda: undeclared.generate(prompt, **options),
        "`HalveMLPs`, undeclared, streamed": lambda: "".join(undeclared.stream(prompt, **options)),
    }
    if len({run() for name, run in cases.items() if name != "plain"}) > 1:
        raise SystemExit("Declaring the hook changed the text.")
    seconds = {name: [] for name in cases}
    for i in range(rounds):
        for name in list(cases)[:: 1 if i % 2 else -1]:
            start = clock()
            cases[name]()
            seconds[name].append(clock() - start)
    print(f"| {new_tokens} new tokens | Seconds | Of the plain model's |\n|---|---|---|")
    for name, times in seconds.items():
        ratios = [a / b for a, b in zip(times, seconds["plain"], strict=True)]
        print(f"| {name} | {statistics.median(times):.2f} | {spread(ratios)} |", flush=True)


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
def time_passes(model, args):
    narrow = GPT2Model({"num_layers": args.num_layers, "hidden_size": 8, "num_attention_heads": 1}).eval()
    cost = timed(narrow, 1, 2000)[1]
    print(f"Ten hooks in each of {args.num_layers} layers take {cost * 1e3:.3f} ms a pass.\n")
    print("| Tokens | Plain pass, ms | That cost | Measured directly |\n|---|---|---|---|")
    for length, rounds in [(1, 300), (32, 60), (256, 30)]:
        plain, extra = timed(model, length, rounds)
        print(f"| {length} | {plain * 1e3:.1f} | {cost / plain:.2%} | {extra / plain:+.1%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--only", choices=["passes", "generation"])
    parser.add_argument("--rounds", type=int, default=31, help="of generation")
    parser.add_argument("--cpu-time", action="store_true", help="time generation on one thread, for a busy machine")
    options = parser.parse_args()
    if options.cpu_time:
        torch.set_num_threads(1)
    model, args = AutoModel.from_pretrained(options.model)
    print(machine())
    if options.only != "generation":
        time_passes(model, args)
        print()
    if options.only != "passes":
        warnings.simplefilter("error", SatWarning)  # a fallback would time something else
        time_generation(model, options.rounds, time.process_time if options.cpu_time else time.perf_counter)


if __name__ == "__main__":
    main()
