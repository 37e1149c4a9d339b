"""Speed and memory beside transformers, PEFT, TRL, llama.cpp and cp, and beside the machine's limits."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import run_python
from benchmarks.speed import report
from benchmarks.speed.job import Job
from benchmarks.speed.rows import Rows

GROUPS = [name for name in vars(Rows) if not name.startswith("_")]
EXAMPLES = Path(__file__).parents[2] / "examples/data"
HAS_TRL = "import importlib.util as u; print(int(bool(u.find_spec('trl') and u.find_spec('trl.experimental.ppo'))))"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", nargs="*", choices=GROUPS, default=GROUPS, help="the groups of rows to run")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or another kind of device")
    parser.add_argument("--rounds", type=int, default=2, help="processes for each side")
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled peers")
    parser.add_argument("--llama-cpp", metavar="FOLDER", help="where llama-bench is; also needs the gguf package")
    parser.add_argument("--trl-python", default=sys.executable, metavar="PYTHON", help="one that has trl==1.12.0")
    parser.add_argument("--text", default=str(EXAMPLES / "prose.txt"), help="for the perplexity")
    parser.add_argument(
        "--sentences", default=str(EXAMPLES / "reviews.tsv"), help="PPO's prompts: a TSV's first column"
    )
    parser.add_argument("--episodes", type=int, default=768, help="the separate models run half as many")
    parser.add_argument("--gigabytes", type=float, default=5, help="to reshard; needs three times that in TMPDIR")
    parser.add_argument(
        "--save", type=Path, metavar="FILE.json", help="keeps the results; its groups are not run again"
    )
    parser.add_argument("--plot", metavar="FILE.png")
    args = parser.parse_args()
    about = Job("describe", device=args.device).run()
    results = {"version": 1, "machine": about["text"], "groups": [], "rows": []}
    if args.save and args.save.exists():
        results = json.loads(args.save.read_text())
        if results["machine"].partition(" Reads")[0] != about["text"].partition(" Reads")[0]:
            parser.error(f"{args.save} is from another device or other versions. Save to another file.")
    groups = [group for group in args.only if group not in results["groups"]]
    if "ppo" in groups and not run_python("-c", HAS_TRL, python=args.trl_python).result:
        groups.remove("ppo")
        print("Leaving out PPO: it needs trl==1.12.0, here or under --trl-python.", file=sys.stderr)
    if not args.llama_cpp:
        print("Leaving out llama.cpp: pass --llama-cpp.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        rows = Rows(args, Path(scratch), about["threads"])
        for group in groups:
            for row in getattr(rows, group)():
                results["rows"].append(row | {"group": group})
                print(report.tables(results | {"rows": [row]}).partition("---|\n")[2], file=sys.stderr, flush=True)
            results["groups"].append(group)
            if args.save:
                args.save.write_text(json.dumps(results))
    results["rows"].sort(key=lambda row: GROUPS.index(row["group"]))
    print(report.tables(results))
    if args.plot:
        report.plot(results, args.plot)


if __name__ == "__main__":
    main()
