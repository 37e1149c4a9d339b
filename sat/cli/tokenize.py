"""`sat tokenize`, which converts text files into a Megatron dataset."""

import argparse
from typing import TYPE_CHECKING

from sat.cli.options import Command, format_size
from sat.errors import InputError, printable

if TYPE_CHECKING:
    from sat.tokenization import Tokenizer


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILES", help="text, JSON, CSV, TSV, Parquet or Arrow; folders and globs too"
    )
    parser.add_argument("--out", required=True, metavar="PREFIX", help="write PREFIX.bin and PREFIX.idx")
    tokenizer = "a folder, a name in SAT_HOME, or a Hugging Face repository (default: gpt2)"
    parser.add_argument("--tokenizer", default="gpt2", metavar="NAME", help=tokenizer)
    parser.add_argument("--key", help="the field or column that holds the text (default: text)")
    split = "what a document is in plain text (default: file); blank lines separate paragraphs"
    parser.add_argument("--split", choices=["file", "paragraph", "line"], help=split)
    parser.add_argument("--no-eos", action="store_true", help="do not close each document with the end token")
    parser.add_argument("--overwrite", action="store_true", help="replace PREFIX.bin and PREFIX.idx")


def _load_tokenizer(name: str) -> "Tokenizer":
    from sat.tokenization.by_name import read_named

    tokenizer = read_named(name)
    if tokenizer is None:
        raise InputError(
            f"--tokenizer {name} has no tokenizer.json, vocab.txt, or vocab.json with merges.txt. "
            "Name the model that it was made from."
        )
    return tokenizer


def _run(args: argparse.Namespace) -> None:
    from sat.data_utils.megatron_export import MegatronExport
    from sat.data_utils.samples import counted

    export = MegatronExport(args.files, args.out, key=args.key, split=args.split, overwrite=args.overwrite)
    tokenizer = _load_tokenizer(args.tokenizer)
    if tokenizer.eos_token_id is None and not args.no_eos:
        raise InputError(f"The tokenizer of {args.tokenizer} has no end token to close documents with. Pass --no-eos.")
    written = export.write(tokenizer, None if args.no_eos else tokenizer.eos_token_id)
    print(
        printable(f"Wrote {export.bin} and {export.index}: ") + f"{counted(written.tokens, 'token')} in "
        f"{counted(written.documents, 'document')}, as {written.dtype}, {format_size(export.bin.stat().st_size)}."
    )


COMMAND = Command(
    "Tokenise text files of any size into Megatron's .bin and .idx.",
    "examples:\n  sat tokenize book.txt --out data/book --split paragraph\n"
    "  sat tokenize 'crawl/*.jsonl.gz' --out data/crawl --key content --tokenizer gpt2",
    _add_arguments,
    _run,
)
