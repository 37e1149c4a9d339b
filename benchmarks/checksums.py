"""What checking the weights costs: the time of `from_pretrained` with a checkpoint's checksums, and without them.

python benchmarks/checksums.py [--rounds 9] [--folder SCRATCH]
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

from measure import machine, run_python, spread
from sat.model import AutoModel

MAKE = """
import sys, torch
from sat.model import GPT2Model, LLaMAModel
gpt2 = dict(num_layers=12, hidden_size=768, num_attention_heads=12, vocab_size=50257, max_sequence_length=1024)
gpt2 = GPT2Model(gpt2, tie_word_embeddings=True)
gpt2.save_pretrained(sys.argv[1] + "/gpt2")
gpt2.save_pretrained(sys.argv[1] + "/gpt2-pt", "pt")
llama = dict(num_layers=22, hidden_size=2048, num_attention_heads=32, num_multi_query_heads=4, inner_hidden_size=5632)
llama |= dict(vocab_size=32000, use_bias=False, is_rotary_emb=True, is_gated_mlp=True)
LLaMAModel(llama, params_dtype=torch.bfloat16).save_pretrained(sys.argv[1] + "/llama")
"""
CASES = [("gpt2", "float32"), ("gpt2-pt", "float32"), ("llama", "auto"), ("llama", "float32")]


def load(folder, dtype):
    start = time.perf_counter()
    loaded = AutoModel.from_pretrained(folder, dtype=dtype)
    seconds = time.perf_counter() - start
    del loaded
    return seconds


def load_in_a_new_process(folder, dtype):
    """The process is forked from one that has done the imports, so the share is that of the loading alone."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["sat.model.pretrained.loading", "sat.model.official.gpt2_model", "sat.model.official.llama_model"]
    )
    with context.Pool(1) as pool:
        return pool.apply(load, (folder, dtype))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--folder", help="where to work")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as root:
        run_python("-c", MAKE, root)
        print(f"{machine('xxhash')}\nSeconds in a new process, with the files in the page cache:")
        for name, dtype in CASES:
            record, hidden = Path(root, name, "1/checksums.json"), Path(root, "hidden.json")
            checked, unchecked = [], []
            for _ in range(args.rounds):
                checked.append(load_in_a_new_process(Path(root, name), dtype))
                record.rename(hidden)
                unchecked.append(load_in_a_new_process(Path(root, name), dtype))
                hidden.rename(record)
            share = 1 - statistics.median(unchecked) / statistics.median(checked)
            print(f"{name:9}{dtype:9}checked {spread(checked, 3)}, unchecked {spread(unchecked, 3)}: {share:.0%}")


if __name__ == "__main__":
    main()
