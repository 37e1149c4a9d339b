"""Decoding and training on the shape of Qwen3.5-0.8B, beside transformers, and a token's cost as the text grows.

python benchmarks/hybrids.py [--only decode train growth] [--rounds 3] [--cpu-time]

The weights are random. The model has the published widths, and the same share of the published layers as of the
published vocabulary, so that the head keeps its share of the work. The sides take turns in one process.
"""

import argparse
import statistics
import sys
import tempfile
import time

import torch
import transformers

from measure import machine, spread
from sat import AutoModel, BaseMixin, KVCache, non_conflict

LAYERS, VOCABULARY = 24, 248320
WIDTHS = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
WIDTHS |= {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16, "tie_word_embeddings": True}
DECODING_LAYERS, PROMPT, NEW_TOKENS = 8, 32, 32
TRAINING_LAYERS, TRAINING_BATCH = 4, (1, 512)
LENGTHS, TIMED_STEPS = (400, 4000), 20
#: The least ratio of speeds, and the most that a token's cost may seem to grow through noise.
TARGET, GROWTH_MARGIN = 1.2, 1.1


def load_sides(layers, dtype=torch.float32):
    """Return sat's model and transformers', loaded from the same files."""
    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(
        num_hidden_layers=layers, vocab_size=VOCABULARY * layers // LAYERS // 64 * 64, **WIDTHS
    )
    with tempfile.TemporaryDirectory() as folder:
        transformers.Qwen3_5ForCausalLM(config).save_pretrained(folder)
        theirs = transformers.Qwen3_5ForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa")
        for parameter in theirs.parameters():  # read it into memory, since a mapped file is slower
            parameter.data = parameter.data.clone()
        return AutoModel.from_pretrained(folder, dtype=dtype)[0], theirs


def random_ids(*shape):
    return torch.randint(1000, shape, generator=torch.Generator().manual_seed(0))


def compare(name, tokens, ours, theirs, options):
    """Time both functions in turn, print their tokens a second, and return whether sat reaches the target."""
    speeds = {ours: [], theirs: []}
    for turn in range(options.rounds):
        for function in (ours, theirs) if turn % 2 else (theirs, ours):
            start = options.clock()
            function()
            speeds[function].append(tokens / (options.clock() - start))
    ratios = [a / b for a, b in zip(speeds[ours], speeds[theirs], strict=True)]
    print(f"| {name}, tokens/s | {spread(speeds[ours], 1)} | {spread(speeds[theirs], 1)} | {spread(ratios)} |")
    return statistics.median(ratios) >= TARGET


def decode(options):
    """Greedy decoding, the prompt included."""
    ours, theirs = load_sides(DECODING_LAYERS)
    passed = []
    for dtype, batch in ((torch.float32, 1), (torch.float32, 8), (torch.bfloat16, 1)):
        ours, theirs, ids = ours.to(dtype), theirs.to(dtype), random_ids(batch, PROMPT)

        def run_ours(count=NEW_TOKENS, model=ours, ids=ids):
            return model.generate(ids, max_new_tokens=count)

        @torch.inference_mode()
        def run_theirs(count=NEW_TOKENS, model=theirs, ids=ids):
            return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)

        if not torch.equal(run_ours(4), run_theirs(4)) and dtype is torch.float32:
            raise SystemExit("The sides chose different tokens.")
        name = f"Decode, batch {batch}, {'fp32' if dtype is torch.float32 else 'bf16'}"
        passed.append(compare(name, batch * NEW_TOKENS, run_ours, run_theirs, options))
    return all(passed)


def train(options):
    """Steps of fused AdamW on all weights, in fp32."""
    ours, theirs = load_sides(TRAINING_LAYERS)
    ids = random_ids(*TRAINING_BATCH)

    def stepper(model, loss_of):
        optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)

        def step():
            loss = loss_of()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return step

    steps = [
        stepper(ours, lambda: ours.loss(ids)),
        stepper(theirs, lambda: theirs(ids, labels=ids, use_cache=False).loss),
    ]
    torch.testing.assert_close(*(step() for step in steps), rtol=1e-4, atol=0)
    passed = compare(f"Training step, {len(ids)} x {ids.size(1)}, fp32", ids.numel(), *steps, options)
    torch.testing.assert_close(*(step() for step in steps), rtol=1e-3, atol=0)
    return passed


class MixerClock(BaseMixin):
    """Adds up the time in the layers' token mixers, apart for those that attend and those that do not."""

    cacheable = True

    def __init__(self, clock):
        super().__init__()
        self.clock, self.seconds = clock, {True: 0.0, False: 0.0}

    @non_conflict
    def attention_forward(self, hidden_states, mask, old_impl, **kw_args):
        start = self.clock()
        output = old_impl(hidden_states, mask, **kw_args)
        self.seconds[self.transformer.layers[kw_args["layer_id"]].attention.has_attention] += self.clock() - start
        return output


@torch.no_grad()
def growth(options):
    """The time of one decoded token in the mixers, after a short text and after a long one."""
    model, clock = load_sides(TRAINING_LAYERS)[0], MixerClock(options.clock)
    model.add_mixin("clock", clock)
    caches = {length: KVCache(length + options.rounds * TIMED_STEPS) for length in LENGTHS}
    for length, cache in caches.items():
        for piece in random_ids(1, length).split(500, 1):
            model(piece, kv_cache=cache)
    times = {(attends, length): [] for attends in (False, True) for length in LENGTHS}
    for _ in range(options.rounds * TIMED_STEPS):
        for length, cache in caches.items():
            clock.seconds = {True: 0.0, False: 0.0}
            model(random_ids(1, 1), kv_cache=cache)
            for attends, seconds in clock.seconds.items():
                times[attends, length].append(1000 * seconds)
    print(f"\n| A token's cost | After {LENGTHS[0]} tokens | After {LENGTHS[1]} | Ratio |\n|---|---|---|---|")
    ratios = {}
    for attends, name in ((False, "The three DeltaNet mixers"), (True, "The attention mixer")):
        short, long = (statistics.median(times[attends, length]) for length in LENGTHS)
        ratios[attends] = long / short
        print(f"| {name}, ms | {short:.2f} | {long:.2f} | {ratios[attends]:.2f} |")
    return ratios[False] <= GROWTH_MARGIN


def main():
    parts = {part.__name__: part for part in (decode, train, growth)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time on one thread, for a busy machine")
    options = parser.parse_args()
    options.clock = time.process_time if options.cpu_time else time.perf_counter
    if options.cpu_time:
        torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{machine('transformers')}\n\n| Work | sat | transformers | Ratio |\n|---|---|---|---|")
    missed = [name for name in parts if name in options.only and not parts[name](options)]
    print(f"\nMissed the target: {', '.join(missed)}." if missed else "\nEvery target is met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
