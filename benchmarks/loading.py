"""The memory and time of loading a LLaMA-shaped Hugging Face folder in bf16, beside transformers.

python benchmarks/loading.py [--layers 22] [--folder SCRATCH]

With --tensors, the CPU time to load, save and split tiny models that have about so many tensors. It should grow no
faster than their number:

python benchmarks/loading.py --tensors [356 3116 18000]

With --start-up, the time from the end of `import torch` to the first token of published models, with a user's hook.
With --quantize, their peak memory when they are quantised while they load:

python benchmarks/loading.py --start-up | --quantize
"""

import argparse
import json
import tempfile
from pathlib import Path

from measure import machine, run_python, spread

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


PUBLISHED = {"gpt2": ["float32"], "HuggingFaceTB/SmolLM2-135M-Instruct": ["float32", "auto"]}
# A virtual machine may hand its free memory back to the host, and then pays to get each page again. With "backed",
# memory is touched and freed just before the clock starts, so that a page costs what it does on a real machine.
START_UP = """
import mmap, sys, time, torch
if sys.argv[3] == "backed":
    with mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE) as pages:
        pages.madvise(mmap.MADV_HUGEPAGE)
        pages[:: mmap.PAGESIZE] = bytes(len(pages) // mmap.PAGESIZE)
start = time.perf_counter()
from sat import AutoModel, BaseMixin, non_conflict, tokenwise
class Scale(BaseMixin):
    @tokenwise
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) * 1.01
model, _ = AutoModel.from_pretrained(sys.argv[1], dtype=sys.argv[2])
model.add_mixin("scale", Scale())
model.generate("The capital of France is", max_new_tokens=1)
print(time.perf_counter() - start)
"""
QUANTIZE = """
import json, sys, tokenizers
sys.path.append(sys.argv[4])
from measure import peak_bytes
from sat.model import AutoModel, GPT2Model, LLaMAModel
from sat.model.mixins import QuantizeMixin
imports, bits, is_streamed = peak_bytes(), int(sys.argv[2]), sys.argv[3] == "while loading"
model, _ = AutoModel.from_pretrained(sys.argv[1], quantize=bits if is_streamed else None)
if not is_streamed:
    model.add_mixin("quantize", QuantizeMixin(bits))
model.generate("The capital of France is", max_new_tokens=32)
weights = sum(tensor.nbytes for tensor in {*model.parameters(), *model.buffers()})
print(json.dumps([peak_bytes() - imports, weights]))
"""


def time_start_up(repeats):
    print(f"{machine()}\nSeconds from the end of `import torch` to the first token:")
    for name, dtypes in PUBLISHED.items():
        for dtype in dtypes:
            seconds = {"as found": [], "backed": []}
            for _ in range(repeats):
                for memory, values in seconds.items():
                    values.append(run_python("-c", START_UP, name, dtype, memory).result)
            print(
                name, dtype, "; ".join(f"memory {key} {spread(values)}" for key, values in seconds.items()), flush=True
            )


def measure_quantizing():
    print(f"{machine()}\nPeak resident memory above that of the imports, through loading and 32 new tokens:")
    for name in PUBLISHED:
        for bits in (8, 4):
            for when in ("while loading", "afterwards"):
                peak, weights = run_python("-c", QUANTIZE, name, bits, when, Path(__file__).parent).result
                print(f"{name}, {bits} bits, {when}: {peak / 1e6:.0f} MB, {peak / weights:.2f}x {weights / 1e6:.0f} MB")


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
    parser.add_argument("--start-up", action="store_true", help="time published models to their first token")
    parser.add_argument("--repeats", type=int, default=5, help="processes for each start-up figure")
    parser.add_argument("--quantize", action="store_true", help="measure the memory of quantising published models")
    args = parser.parse_args()
    if args.start_up:
        time_start_up(args.repeats)
        return
    if args.quantize:
        measure_quantizing()
        return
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
