"""LAMBADA by lm-eval-harness through the server's API, beside `sat eval` on the same passages.

It needs `lm_eval[api]`. The harness runs its own task `lambada_openai`, on the file in place of the hub's data set.
The exit status is 1 if the two differ.
"""

import itertools
import json
import math
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks.measure import machine, run_python
from benchmarks.serving.client import COMPLETIONS, HOST
from benchmarks.serving.servers import BASE, sat_command, serving

#: Batches of other shapes round differently.
PERPLEXITY_TOLERANCE = 1e-4


def add_arguments(parser):
    parser.add_argument("data", type=Path, metavar="FILE", help="OpenAI's lambada_test.jsonl")
    parser.add_argument("--limit", type=int, default=200, help="how many passages, from the start")
    parser.add_argument("--clients", type=int, default=8, help="the harness's concurrent requests")


def through_the_api(args, passages: Path) -> dict:
    """Return the harness's results for a server of `args.model`. It works in the folder of `passages`."""
    folder = passages.parent
    task = {
        "include": str(Path(find_spec("lm_eval").origin).parent / "tasks/lambada/lambada_openai.yaml"),
        "task": "lambada_file",
        "tag": [],
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"test": str(passages)}},
    }
    (folder / "task.yaml").write_text(json.dumps(task))
    env = {"HF_DATASETS_CACHE": str(folder / "cache"), "HF_DATASETS_OFFLINE": "1", "OPENAI_API_KEY": "none"}
    with serving(*sat_command(args.model)) as server:
        model = f"model={BASE},tokenizer={args.model},tokenizer_backend=huggingface,num_concurrent={args.clients}"
        model += f",base_url=http://{HOST}:{server.port}{COMPLETIONS}"
        options = ["--model", "local-completions", "--model_args", model, "--output_path", folder / "results"]
        run_python("-m", "lm_eval", *options, "--include_path", folder, "--tasks", task["task"], env=env)
    [results] = (folder / "results").rglob("results*.json")
    return json.loads(results.read_text("utf-8"))["results"][task["task"]]


def run(args):
    if not all(map(find_spec, ("lm_eval", "aiohttp", "tenacity"))):
        raise SystemExit("This needs lm-eval-harness: pip install 'lm_eval[api]'")
    if not args.data.is_file() or min(args.limit, args.clients) < 1:
        raise SystemExit(f"{args.data} must be a file, and --limit and --clients at least 1.")
    with tempfile.TemporaryDirectory() as scratch, args.data.open("rb") as file:
        lines, passages = list(itertools.islice(file, args.limit)), Path(scratch) / "lambada_test.jsonl"
        passages.write_bytes(b"".join(lines))
        options = ["--metric", "lambada", "--dtype", "float32", "--device", "cpu", "--json"]
        try:
            direct = run_python("-m", "sat", "eval", args.model, passages, *options).result
            served = through_the_api(args, passages)
        except subprocess.SubprocessError as error:
            sys.exit(str(error))
    correct, perplexity = round(served["acc,none"] * len(lines)), served["perplexity,none"]
    print(f"{args.model}; {machine('lm_eval')}\n\n| Through | Right of {len(lines)} | Perplexity |\n|---|---|---|")
    print(f"| `sat eval` | {direct['correct']} | {direct['perplexity']:.4f} |")
    print(f"| lm-eval-harness and `sat serve` | {correct} | {perplexity:.4f} |")
    if correct != direct["correct"] or not math.isclose(perplexity, direct["perplexity"], rel_tol=PERPLEXITY_TOLERANCE):
        sys.exit("The two differ.")
