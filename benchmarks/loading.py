"""The memory and time of loading a LLaMA-shaped Hugging Face folder in bf16, beside transformers.

python benchmarks/loading.py [--layers 22] [--folder SCRATCH]

With --tensors, the CPU time to load, save and split tiny models that have about so many tensors. It should grow no
faster than their number:

python benchmarks/loading.py --tensors [356 3116 18000]
"""

import argparse
import json
import tempfile
from pathlib import Path

from measure import machine, run_python

MAKE = """
import sys, torch
from sat.model import LLaMAModel
sizes = dict(hidden_size=2048, num_attention_heads=32, num_multi_query_heads=4, inner_hidden_size=5632)
sizes |= dict(vocab_size=32000, num_layers=int(sys.argv[2]))
settings = dict(sizes, use_bias=False, is_rotary_emb=True, is_gated_mlp=True)
LLaMAModel(settings, params_dtype=torch.bfloat16).save_pretrained(sys.argv[1], "hf")
"""
IMPORTS = {
    "sat": "from sat.model import AutoModel, LLaMAModel; load = lambda *a, **k: AutoModel.from_pretrained(*a, **k)[0]",
    "transformers": "from transformers import LlamaForCausalLM; load = LlamaForCausalLM.from_pretrained",
}
# One token passes through the model, because transformers leaves weights in the file until they are used.
LOAD = """
import sys, time, torch
start = time.perf_counter()
with torch.no_grad():
    load(sys.argv[1], dtype=sys.argv[2])(torch.ones(1, 1, dtype=torch.long))
print(time.perf_counter() - start)
"""


#: Three ways to have many tensors: a module for each expert, stacked experts, and layers.
#: Each has its class and settings, the setting that grows, and the tensors that one more of that adds.
GROWING = {
    "mixtral": ("MixtralModel", {"num_layers": 8}, "num_experts", 24),
    "qwen3_moe": ("Qwen3MoEModel", {"num_layers": 8}, "num_experts", 24),
    "mistral": ("MistralModel", {}, "num_layers", 9),
}
TIME_EACH_STEP = """
import json, sys, time
import sat.model
from safetensors import safe_open
from sat.model import AutoModel, convert_checkpoint
cls, settings, folder = getattr(sat.model, sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3]
sizes = dict(hidden_size=16, num_attention_heads=2, inner_hidden_size=16, vocab_size=100)
def run(settings, root):
    seconds = {}
    def timed(name, work):
        start = time.process_time()
        result = work()
        seconds[name] = time.process_time() - start
        return result
    cls(sizes | settings).save_pretrained(f"{root}/source", "hf")
    model = timed("load hf", lambda: AutoModel.from_pretrained(f"{root}/source")[0])
    timed("save hf", lambda: model.save_pretrained(f"{root}/hf", "hf"))
    timed("save", lambda: model.save_pretrained(f"{root}/sat"))
    timed("load", lambda: AutoModel.from_pretrained(f"{root}/sat"))
    timed("split", lambda: convert_checkpoint(f"{root}/source", f"{root}/two", model_parallel_size=2))
    timed("merge", lambda: convert_checkpoint(f"{root}/two", f"{root}/one", format="hf"))
    return len(safe_open(f"{root}/source/model.safetensors", "pt").keys()), seconds
run(dict.fromkeys(settings, 2), f"{folder}/imports")
print(json.dumps(run(settings, folder)))
"""


def time_by_tensors(counts, parent):
    print(f"{machine()}\nSeconds of CPU, and their sum for each tensor:")
    for family, (cls, fixed, growing, step) in GROWING.items():
        for count in counts:
            settings = json.dumps(fixed | {growing: max(2, (count - 9 * fixed.get("num_layers", 0)) // step)})
            with tempfile.TemporaryDirectory(dir=parent) as folder:
                tensors, seconds = run_python("-c", TIME_EACH_STEP, cls, settings, folder).result
            steps = ", ".join(f"{name} {value:.2f}" for name, value in seconds.items())
            print(
                f"{family:10}{tensors:6} tensors: {steps}; {1e3 * sum(seconds.values()) / tensors:.2f} ms", flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--folder", help="where to work")
    parser.add_argument("--tensors", type=int, nargs="*", help="time models that have this many tensors")
    args = parser.parse_args()
    if args.tensors is not None:
        time_by_tensors(args.tensors or [356, 3116, 18000], args.folder)
        return
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name, "model")
        run_python("-c", MAKE, folder, args.layers)
        stored = (folder / "model.safetensors").stat().st_size
        print(
            f"{machine('transformers')}\n{stored / 1e9:.2f} GB on disk. Peak resident memory above that of the imports:"
        )
        for dtype, weights in (("auto", stored), ("float32", 2 * stored)):
            for library, imports in IMPORTS.items():
                idle = run_python("-c", imports, watch_memory=True).resident
                run = run_python("-c", imports + LOAD, folder, dtype, watch_memory=True)
                peak = run.resident - idle
                print(
                    f"{dtype:8}{library:13}{peak / 1e9:.2f} GB, {peak / weights:.2f}x the weights, {run.result:.1f} s"
                )


if __name__ == "__main__":
    main()
