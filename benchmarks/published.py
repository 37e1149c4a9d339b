"""The published figures of GPT-2 small, and an SST-2 classifier's count, through `sat eval`.

python benchmarks/published.py DATA [--quick] [NAME ...]

DATA is a folder with wikitext-2-raw/wiki.test.raw, lambada/lambada_test.jsonl and sst2/dev.tsv. `--quick` scores only
the start of each, against what transformers gives there. It fails if a figure differs in the digits given here.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from measure import machine, run_python

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
#: The model, the file, and the expected figures.
FULL = {
    "wikitext": ("gpt2", "wikitext-2-raw/wiki.test.raw", {"perplexity": "29.94", "tokens": "287644"}),
    "lambada": ("gpt2", "lambada/lambada_test.jsonl", {"accuracy": "0.3256", "perplexity": "40.06"}),
    "sst2": (SST2, "sst2/dev.tsv", {"correct": "790", "samples": "872"}),
}
#: The limit, and the expected figures.
QUICK = {"wikitext": (4, {"perplexity": "28.215"}), "lambada": (100, {"correct": "36", "perplexity": "45.220"})}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(FULL)} (default: all)")
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_intermixed_args()
    known = QUICK if args.quick else FULL
    for name in args.names or known:
        if name not in known:
            parser.error(f"{name} is none of: {', '.join(known)}")
        if not (args.data / FULL[name][1]).is_file():
            parser.error(f"there is no {args.data / FULL[name][1]}")

    print(machine(), "", "| Data | Figure | sat | Expected |", "|---|---|---|---|", sep="\n", flush=True)
    agrees = True
    for name in args.names or known:
        model, file, expected = FULL[name]
        limit, expected = QUICK[name] if args.quick else (None, expected)
        try:
            run = run_python("-m", "sat", "eval", model, args.data / file, "--json", *["--limit", limit] * args.quick)
        except subprocess.SubprocessError as error:
            sys.exit(str(error))
        for figure, wanted in expected.items():
            found = f"{run.result[figure]:.{len(wanted.partition('.')[2])}f}"
            agrees &= found == wanted
            print(f"| {name} | {figure} | {found} | {wanted} |", flush=True)
    sys.exit(0 if agrees else "A figure differs.")


if __name__ == "__main__":
    main()
