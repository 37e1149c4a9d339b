"""The peak memory of a narrow LLaMA on long inputs, under each kind of mask, beside transformers' plain case.

python benchmarks/masks.py [--lengths 3072 32768] [--cases plain padded packed window alibi] [--works prefill step]
[--keep-freed]
"""

import argparse
import json
import math
import sys
import tempfile
import time

import psutil
import torch

from measure import machine, peak_bytes, run_python

# The vocabulary is small, so that the logits, which only transformers holds in a step, do not hide the masks.
SIZES = {"num_layers": 2, "hidden_size": 128, "num_attention_heads": 4, "num_multi_query_heads": 2}
SIZES |= {"inner_hidden_size": 352, "vocab_size": 256, "max_sequence_length": 131072}
CASES = ("plain", "padded", "packed", "window", "alibi")
WINDOW, WARM_UP_LENGTH = 1024, 16
#: The most that a case may take, as a multiple of transformers' plain case.
TARGET = 1.5
#: The baseline varies by about 1 MB from run to run, which is 1 to 2% of a step's peak at the shorter length.
GROWTH_MARGIN = 1.02
#: glibc then returns each freed tensor at once. Otherwise what it happens to keep is a large share of a small peak.
RETURN_FREED = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def inputs(case, length):
    """One row. Its first quarter is padding, or it holds documents of a half, a quarter, an eighth and so on."""
    given = {"input_ids": torch.randint(SIZES["vocab_size"], (1, length), generator=torch.Generator().manual_seed(0))}
    if case == "padded":
        given["attention_mask"] = (torch.arange(length) >= length // 4).long()[None]
    if case == "packed":
        documents = torch.arange(length).tensor_split([length - (length >> n) for n in range(1, 9)])
        given["position_ids"] = torch.cat([torch.arange(len(document)) for document in documents])[None]
    return given


def sat_side(folder, case):
    from sat import BaseMixin, KVCache, non_conflict
    from sat.model import AutoModel
    from sat.model.official.blocks import ALiBiMixin, SlidingWindowMixin

    class PassOn(BaseMixin):
        @non_conflict
        def attention_forward(self, hidden_states, mask, old_impl, **kw_args):
            return old_impl(hidden_states, mask, **kw_args)

    model = AutoModel.from_pretrained(folder)[0]
    model.add_mixin("wrapper", PassOn())
    if case in ("window", "alibi"):
        model.add_mixin(case, SlidingWindowMixin(WINDOW) if case == "window" else ALiBiMixin())

    def prefill(given):  # a cache holds one document in each row
        return model(**given, kv_cache=None if case == "packed" else KVCache())[0]

    return model, prefill, lambda given: model.loss(**given)


def transformers_side(folder):
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(folder, attn_implementation="sdpa")

    def loss(given):
        return model(**given, labels=given["input_ids"], use_cache=False).loss

    return model, lambda given: model(**given, use_cache=True).logits, loss


def measure_one(folder, case, work, lengths):
    """Runs in a fresh process. Prints for each length, shortest first, the peak, the time and a figure to compare."""
    model, prefill, loss = transformers_side(folder) if case == "transformers" else sat_side(folder, case)
    optimizer = torch.optim.AdamW(model.train(work == "step").parameters())

    def run(given):
        if work == "prefill":
            with torch.no_grad():
                return float(prefill(given)[0, -1].norm())
        optimizer.zero_grad()
        value = loss(given)
        value.backward()
        optimizer.step()
        return value.item()

    run(inputs(case, WARM_UP_LENGTH))
    before, results = psutil.Process().memory_info().rss, []
    for length in lengths:
        given, start = inputs(case, length), time.perf_counter()
        value = run(given)
        results.append({"bytes": peak_bytes() - before, "seconds": time.perf_counter() - start, "value": value})
    print(json.dumps(results))


def save_model(folder):
    from sat.model import LLaMAModel

    torch.manual_seed(0)
    LLaMAModel(dict(SIZES, use_bias=False, is_rotary_emb=True, is_gated_mlp=True)).save_pretrained(folder, "hf")


def report(folder, work, cases, lengths, env):
    """Print a row for each case. Returns what missed the targets."""
    missed, peer = [], []
    for case in ("transformers", *cases):
        runs = run_python(__file__, "--one", folder, case, work, "--lengths", *lengths, env=env).result
        peer = peer or runs
        row, growth = f"{work:8}{case:13}", runs[-1]["bytes"] / runs[0]["bytes"]
        for length, run, theirs in zip(lengths, runs, peer, strict=True):
            ratio = run["bytes"] / theirs["bytes"]
            row += f"{run['bytes'] / 1e6:6.0f} MB {ratio:5.2f}x {run['seconds']:6.1f} s |"
            if ratio > TARGET:
                missed.append(f"{work}, {case}: {ratio:.2f}x transformers' memory at {length} tokens")
            if case == "plain" and not math.isclose(run["value"], theirs["value"], rel_tol=1e-3):
                missed.append(f"{work}: {run['value']} at {length} tokens, but transformers gives {theirs['value']}")
        if case != "transformers" and growth > GROWTH_MARGIN * lengths[-1] / lengths[0]:
            missed.append(f"{work}, {case}: the memory grows {growth:.1f} times")
        print(f"{row} grows {growth:.1f}x", flush=True)
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[3072, 32768])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES[:-1], help="ALiBi is slow, so not a default")
    parser.add_argument("--works", nargs="+", choices=["prefill", "step"], default=["prefill", "step"])
    parser.add_argument("--keep-freed", action="store_true", help="leave the allocator as it is")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    lengths, env = sorted(args.lengths), {} if args.keep_freed else RETURN_FREED
    if args.one:
        return measure_one(*args.one, lengths)
    print(f"{machine('transformers')}\nThe peak above the loaded model's, and over transformers', at {lengths} tokens:")
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        missed = [line for work in args.works for line in report(folder, work, args.cases, lengths, env)]
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
