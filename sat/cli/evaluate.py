"""`sat eval`, which measures a model on a data set, and `sat reconstruct`, which draws an MAE's reconstructions."""

import argparse
import bisect
import itertools
import json
import os
import sys
from typing import Any

from sat.cli.options import Command, add_device_arguments, add_model_arguments, load_model
from sat.errors import InputError, printable
from sat.files import user_path


def _add_eval_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "data", metavar="DATA", help="text, JSON, a table, Parquet, a token file, or class folders of images"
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
    group.add_argument("--key", help="the field, column or TFRecord feature to score (default: input_ids or text)")
    group.add_argument("--text-column", action="append", metavar="NAME", help="for accuracy; give it twice for pairs")
    group.add_argument("--label-column", metavar="NAME", help="for accuracy: the column of the class")
    group.add_argument(
        "--label-names",
        type=lambda names: names.split(","),
        metavar="A,B,...",
        help="the data's name for each of the model's classes, in order (default: the model's own names)",
    )
    group = parser.add_argument_group("running")
    group.add_argument("--batch-size", type=int, metavar="N", help="default: by the number of tokens")
    add_device_arguments(group)
    group.add_argument(
        "--mp",
        type=int,
        metavar="N",
        help="under torchrun, ranks that share the model (default: all); several such groups share the data",
    )


def _evaluate(args: argparse.Namespace) -> None:
    from sat.data_utils import holds_images
    from sat.data_utils.sources import find_files
    from sat.evaluation import evaluate
    from sat.mpu.groups import global_rank
    from sat.mpu.initialize import initialize_model_parallel

    if not holds_images(args.data):
        find_files(args.data)  # report a mistyped data path before downloading the model
    initialize_model_parallel(int(os.environ.get("WORLD_SIZE", 1)) if args.mp is None else args.mp)
    model = load_model(args, dtype=args.dtype, device=args.device, quantize=args.quantize)
    names = ("metric", "window", "stride", "limit", "read_as", "key", "text_column", "label_column", "label_names")
    options = {name: getattr(args, name) for name in names}
    result = evaluate(model, args.data, **options, batch_size=args.batch_size, progress=True, data_parallel=True)
    if global_rank() == 0:
        dtype = str(model.dtype).removeprefix("torch.")
        described = {"model": args.model, "dtype": dtype, "data": args.data} | result.as_dict()
        print(json.dumps(described) if args.json else result)


EVAL = Command(
    "Measure a model's perplexity, its LAMBADA score or its accuracy on a file or folder.",
    "examples:\n  sat eval gpt2 wiki.test.raw\n"
    "  sat eval gpt2 book.txt --stride 512\n"
    "  sat eval gpt2 lambada_test.jsonl --limit 100 --json\n"
    "  sat eval distilbert/distilbert-base-uncased-finetuned-sst-2-english dev.tsv\n"
    "  sat eval runs/flowers flowers/val\n"
    "  torchrun --nproc-per-node 2 -m sat eval gpt2-mp2 corpus.bin",
    _add_eval_arguments,
    _evaluate,
)


def _add_reconstruct_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("images", metavar="IMAGES", nargs="+", help="files, folders or globs")
    parser.add_argument("-o", "--out", default="reconstruction.png", metavar="FILE.png", help="default: %(default)s")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    parser.add_argument(
        "--limit", type=int, default=16, metavar="N", help="of more images, take N, evenly spread (default: 16)"
    )
    parser.add_argument("--mask-ratio", type=float, help="the share of the patches to hide (default: the model's)")
    parser.add_argument("--seed", type=int, default=0, help="the seed that chooses the hidden patches")
    add_device_arguments(parser, dtype=False)


def _reconstruct(args: argparse.Namespace) -> None:
    from sat.data_utils.image_files import open_images
    from sat.evaluation.reconstruction import NORMALISED_NOTE, check_png, reconstruct, write_png

    out = user_path(args.out)
    check_png(out, args.overwrite)
    if not 1 <= args.limit <= 1024 or args.seed < 0:
        raise InputError("--limit must be from 1 to 1024, and --seed from 0.")
    if args.mask_ratio is not None and not 0 < args.mask_ratio < 1:
        raise InputError(f"--mask-ratio is {args.mask_ratio:g}. Give a share between 0 and 1, such as 0.75.")
    sources = [open_images(source) for source in args.images]
    starts = [0, *itertools.accumulate(map(len, sources))]
    count, shown = starts[-1], min(starts[-1], args.limit)
    changes = {} if args.mask_ratio is None else {"mask_ratio": args.mask_ratio}
    model: Any = load_model(args, device=args.device, overwrite_args=changes)
    images, size = [], getattr(model.config, "image_size", (224, 224))
    for turn in range(shown):  # evenly spread over all the sources
        number = turn * count // shown
        source = bisect.bisect_right(starts, number) - 1
        images.append(sources[source].load(number - starts[source], size))
    write_png(reconstruct(model, images, seed=args.seed), out, args.overwrite)
    if model.config.norm_pix_loss:
        print(NORMALISED_NOTE, file=sys.stderr)
    summary = f"Wrote {out}: {len(images)} of {count:,} images, with {model.config.mask_ratio:.0%} of each hidden."
    print(printable(summary))


RECONSTRUCT = Command(
    "Hide patches of images, and write a picture of what an MAE makes of them.",
    "examples:\n  sat reconstruct facebook/vit-mae-base photos/\n"
    "  sat reconstruct runs/mae cat.jpg dog.jpg --mask-ratio 0.5 --out pets.png",
    _add_reconstruct_arguments,
    _reconstruct,
)
