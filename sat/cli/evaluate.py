"""`sat eval`."""

import argparse
import json
import os

from sat.cli.options import Command, add_placement, add_source, load_model


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument(
        "data", metavar="DATA", help="text, JSONL, a token file, a table with labels, or class folders of images"
    )
    parser.add_argument("--json", action="store_true", help="print the result as one line of JSON")
    group = parser.add_argument_group("what is measured")
    group.add_argument(
        "--metric",
        choices=("perplexity", "lambada", "accuracy"),
        help="default: accuracy for a classifier, lambada for a file of that name, else perplexity",
    )
    group.add_argument(
        "--window", type=int, metavar="N", help="most tokens read at once (default: the model's context)"
    )
    group.add_argument(
        "--stride", type=int, metavar="N", help="tokens from one window to the next (default: the window)"
    )
    group.add_argument(
        "--limit",
        type=int,
        metavar="N",
        help="only the first N windows, passages or samples, or N evenly spread images",
    )
    group = parser.add_argument_group("reading the data")
    group.add_argument(
        "--read-as",
        choices=("whole", "lines", "wikitext"),
        help="a text file, for perplexity: as it stands, a document on each line, or lines joined with two newlines "
        "as in the published WikiText figures (default: wikitext for names like wiki.test.raw, else whole)",
    )
    group.add_argument("--key", help="the JSON field or TFRecord feature to score (default: input_ids or text)")
    group.add_argument("--text-column", action="append", metavar="NAME", help="for accuracy; give it twice for pairs")
    group.add_argument("--label-column", metavar="NAME", help="for accuracy")
    group.add_argument(
        "--label-names",
        type=lambda names: names.split(","),
        metavar="A,B,...",
        help="the data's name for each of the model's classes, in order (default: the model's own names)",
    )
    group = parser.add_argument_group("running")
    group.add_argument("--batch-size", type=int, metavar="N", help="default: by the number of tokens")
    add_placement(group)
    group.add_argument(
        "--mp",
        type=int,
        metavar="N",
        help="under torchrun, ranks that share the model (default: all); several such groups share the data",
    )


def _run(args: argparse.Namespace) -> None:
    from sat.data_utils import holds_images
    from sat.data_utils.formats.sources import find_files
    from sat.evaluation import evaluate
    from sat.mpu.groups import global_rank
    from sat.mpu.initialize import initialize_model_parallel

    if not holds_images(args.data):
        find_files(args.data)  # a mistyped path should not wait for a download
    initialize_model_parallel(int(os.environ.get("WORLD_SIZE", 1)) if args.mp is None else args.mp)
    model = load_model(args, dtype=args.dtype, device=args.device)
    names = ("metric", "window", "stride", "limit", "read_as", "key", "text_column", "label_column", "label_names")
    options = {name: getattr(args, name) for name in names}
    result = evaluate(model, args.data, **options, batch_size=args.batch_size, progress=True, data_parallel=True)
    if global_rank() == 0:
        dtype = str(model.dtype).removeprefix("torch.")
        described = {"model": args.model, "dtype": dtype, "data": args.data} | result.as_dict()
        print(json.dumps(described) if args.json else result)


COMMAND = Command(
    "Measure a model's perplexity, its LAMBADA score or its accuracy on a file or folder.",
    "examples:\n  sat eval gpt2 wiki.test.raw\n"
    "  sat eval gpt2 book.txt --stride 512\n"
    "  sat eval gpt2 lambada_test.jsonl --limit 100 --json\n"
    "  sat eval distilbert/distilbert-base-uncased-finetuned-sst-2-english dev.tsv\n"
    "  sat eval runs/flowers flowers/val\n"
    "  torchrun --nproc-per-node 2 -m sat eval gpt2-mp2 corpus.bin",
    _add_arguments,
    _run,
)
