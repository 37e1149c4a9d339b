"""Measure sat against its speed targets: beside llama.cpp, transformers, an earlier checkout and the machine's limits.

A user's hook runs in every layer of sat's model. The command prints one table, and can draw one plot.
"""

import argparse
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.speed import ppo, report, resharding
from benchmarks.speed.job import Job
from benchmarks.speed.llama_cpp import LlamaCpp
from benchmarks.speed.report import Result
from benchmarks.speed.rows import Rows

MODELS = ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
TARGETS = ["int8", "int4", "fp32", "bf16", "batch16", "eager", "compiled", "start", "train_fp32", "train_bf16"]
#: These have no target, and run only when asked for. The last two bring their own models.
EXTRAS = ["lora", "ppo", "reshard"]
EXAMPLES = Path(__file__).parents[2] / "examples/data"


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="*", choices=TARGETS + EXTRAS, default=TARGETS, help=f"the rows; by default not {EXTRAS}")
    add("--models", nargs="+", default=MODELS, metavar="NAME")
    add("--device", default="cpu", help="cpu, cuda or another kind of device")
    add("--llama-cpp", type=Path, metavar="FOLDER", help="where llama-bench is; also needs the gguf package")
    add("--also-compiled", nargs="*", default=[], choices=["int8", "fp32", "bf16"], help="rows to compile too")
    add("--baseline", type=lambda folder: str(Path(folder).resolve()), metavar="FOLDER", help="another checkout of sat")
    add("--text", default=str(EXAMPLES / "prose.txt"), help="for the perplexity, which reads up to 2,048 tokens")
    add("--compile-peer", choices=("never", "decoding", "always"), default="decoding", help="also compile transformers")
    add("--repeats", type=int, default=5, help="timed runs of each side; batch 16 takes at most 3, and training 2")
    add("--new-tokens", type=int, default=64, help="after a prompt of 32")
    add("--length", type=int, default=512, help="of the 4 rows in a training step")
    add("--save", type=Path, metavar="FILE.json", help="keeps the results, and adds those of earlier runs to the table")
    add("--plot", metavar="FILE.png")
    add = parser.add_argument_group("ppo and reshard").add_argument
    add("--trl-python", default=sys.executable, metavar="PYTHON", help="one that has trl==1.12.0")
    add("--sentences", default=str(EXAMPLES / "reviews.tsv"), help="PPO's prompts: a TSV's first column")
    add("--episodes", type=int, default=768, help="the separate models run half as many")
    add("--gigabytes", type=float, default=5, help="to reshard; needs three times that in TMPDIR")
    args = parser.parse_args()
    if args.repeats < 1 or args.new_tokens < 2:
        parser.error("--repeats must be at least 1, and --new-tokens at least 2.")
    return args


def measure(row, model, args, llama, scratch):
    if row not in ("ppo", "reshard"):
        return getattr(Rows(args, model, llama, scratch), row)()
    if model != args.models[0]:
        return []
    return ppo.compare(args) if row == "ppo" else resharding.compare(scratch, args.gigabytes)


def main():
    args = parse_arguments()
    about = Job("describe", device=args.device).run()
    saved = {"machine": about["text"], "models": {}}
    if args.save and args.save.exists():
        saved = json.loads(args.save.read_text())
        if saved["machine"] != about["text"] or "models" not in saved:
            raise SystemExit(f"{args.save} is from another machine or other versions. Save to another file.")
    for option in ("llama_cpp", "baseline"):
        if not getattr(args, option):
            print(f"Without --{option.replace('_', '-')}, the targets that need it are left out.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        llama = args.llama_cpp and LlamaCpp(args.llama_cpp, Path(scratch), about["threads"], args.device)
        for row in args.only:
            for model in args.models:
                found = saved["models"].setdefault(model, {})[row] = []
                for result in measure(row, model, args, llama, Path(scratch)):
                    print(f"{model}: {result.title}: {result.cell}", file=sys.stderr, flush=True)
                    found.append(dataclasses.asdict(result))
                if llama and llama.build:
                    saved["llama.cpp"] = llama.build
                if args.save:
                    args.save.write_text(json.dumps(saved))
    results = {
        model: [Result(**result) for row in TARGETS + EXTRAS for result in rows.get(row, [])]
        for model, rows in saved["models"].items()
    }
    print(saved["machine"] + (f"; llama.cpp with {saved['llama.cpp']}" if "llama.cpp" in saved else ""))
    print(f"\n{report.table(results)}")
    if args.plot:
        report.plot(results, args.plot)


if __name__ == "__main__":
    main()
