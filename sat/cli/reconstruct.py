"""`sat reconstruct`."""

import argparse
import sys

from sat.cli.options import Command, add_placement, add_source, load_model
from sat.errors import InputError
from sat.files import user_path


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("images", metavar="IMAGES", nargs="+", help="files, folders or globs")
    parser.add_argument("-o", "--out", default="reconstruction.png", metavar="FILE.png", help="default: %(default)s")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    parser.add_argument(
        "--limit", type=int, default=16, metavar="N", help="of more images, take N, evenly spread (default: 16)"
    )
    parser.add_argument("--mask-ratio", type=float, help="the share of the patches to hide (default: the model's)")
    parser.add_argument("--seed", type=int, default=0, help="decides which")
    add_placement(parser, dtype=False)


def _run(args: argparse.Namespace) -> None:
    from sat.data_utils.images.sources import open_images
    from sat.evaluation.reconstruction import LEAK, check_png, reconstruct, write_png

    out = user_path(args.out)
    check_png(out, args.overwrite)
    if not 1 <= args.limit <= 1024 or args.seed < 0:
        raise InputError("--limit must be from 1 to 1024, and --seed from 0.")
    if args.mask_ratio is not None and not 0 < args.mask_ratio < 1:
        raise InputError(f"--mask-ratio is {args.mask_ratio:g}. Give a share between 0 and 1, such as 0.75.")
    sources = [open_images(source) for source in args.images]
    count = sum(map(len, sources))
    changes = {} if args.mask_ratio is None else {"mask_ratio": args.mask_ratio}
    model = load_model(args, device=args.device, overwrite_args=changes)
    images, size = [], getattr(model.config, "image_size", (224, 224))
    for place in (turn * count // min(count, args.limit) for turn in range(min(count, args.limit))):
        for source in sources:
            if 0 <= place < len(source):
                images.append(source.load(place, size))
            place -= len(source)
    write_png(reconstruct(model, images, seed=args.seed), out, args.overwrite)
    if model.config.norm_pix_loss:
        print(LEAK, file=sys.stderr)
    print(f"Wrote {out}: {len(images)} of {count:,} images, with {model.config.mask_ratio:.0%} of each hidden.")


COMMAND = Command(
    "Hide patches of images, and write a picture of what an MAE makes of them.",
    "examples:\n  sat reconstruct facebook/vit-mae-base photos/\n"
    "  sat reconstruct runs/mae cat.jpg dog.jpg --mask-ratio 0.5 --out pets.png",
    _add_arguments,
    _run,
)
