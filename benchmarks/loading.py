"""The memory and time of loading a LLaMA-shaped Hugging Face folder in bf16, beside transformers.

python benchmarks/loading.py [--layers 22] [--folder SCRATCH]
"""

import argparse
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--folder", help="where to work")
    args = parser.parse_args()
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
