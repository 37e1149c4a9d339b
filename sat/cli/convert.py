"""`sat-split-mp` and `sat export`."""

import argparse
from typing import Any

from sat.cli.options import Command, add_source, load_model, location, size_text
from sat.errors import InputError, listing
from sat.files import user_path


def _named(folder: str) -> str:
    if not folder:  # as an unset shell variable leaves it
        raise argparse.ArgumentTypeError("it is empty. Name a folder.")
    return folder


def _add_shared(parser: argparse.ArgumentParser, source: str) -> None:
    add_source(parser, source)
    parser.add_argument("destination", type=_named, metavar="DST", help="the folder to write")
    parser.add_argument("--dtype", help="cast the weights: float32, bfloat16 or float16 (default: as stored)")
    parser.add_argument("--dry-run", action="store_true", help="check everything, and write nothing")
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint in DST, keeping other files")
    script_adds = "for pt: the SwissArmyTransformer script adds this mixin before it loads the weights"
    parser.add_argument("--script-adds", action="append", default=[], metavar="NAME", help=script_adds)
    group = parser.add_argument_group("tensors that neither a manifest, a known class nor their names explain")
    group.add_argument("--replicate", action="append", default=[], metavar="GLOB", help="each rank holds these whole")
    group.add_argument(
        "--spec", type=user_path, metavar="FILE", help='JSON from globs to specs: {"mixins.x.weight": {"dim": 0}}'
    )


def _add_split(parser: argparse.ArgumentParser) -> None:
    _add_shared(parser, "SRC")
    parser.add_argument("--mp", type=int, required=True, metavar="N", help="the new number of shards; 1 merges")
    formats = "safetensors (default), pt for SwissArmyTransformer, or hf for transformers"
    parser.add_argument("--format", choices=["safetensors", "pt", "hf"], default="safetensors", help=formats)


def _add_export(parser: argparse.ArgumentParser) -> None:
    _add_shared(parser, "MODEL")
    formats = "hf for transformers (default), peft for the LoRA alone, pt for SwissArmyTransformer, or safetensors"
    parser.add_argument("--format", choices=["hf", "peft", "pt", "safetensors"], default="hf", help=formats)
    parser.add_argument("--merge-lora", action="store_true", help="fold each LoRA into the weights first")
    parser.add_argument("--mixin", metavar="NAME", help="for peft: which LoRA, if there are several")
    parser.add_argument("--base", metavar="MODEL", help="for peft: the adapter's base (default: the recorded one)")
    parser.add_argument("--without", action="append", default=[], metavar="NAME", help="leave this mixin out")
    parser.set_defaults(mp=1)


def _export(args: argparse.Namespace) -> None:
    if (args.mixin or args.base) and args.format != "peft":
        raise InputError(f"{'--mixin' if args.mixin else '--base'} goes with --format peft.")
    if not (args.merge_lora or args.without or args.format == "peft"):
        return _run(args)
    if args.dry_run or args.spec or args.replicate or (args.merge_lora and args.format == "peft"):
        raise InputError(
            "--merge-lora, --without and --format peft load the model, so they take no --dry-run, "
            "--spec or --replicate; and a merged LoRA leaves no adapter."
        )
    from sat.checkpoint.staging import check_destination
    from sat.model.mixins import LoraMixin

    check_destination(user_path(args.destination), args.overwrite)
    # A merge casts afterwards, so that each weight is rounded once.
    dtype = "auto" if args.merge_lora else args.dtype or "auto"
    model = load_model(args, dtype=dtype, mixins=dict.fromkeys(args.without))
    loras = [name for name, mixin in model.named_mixins().items() if isinstance(mixin, LoraMixin)]
    if (args.merge_lora and not loras) or (args.format == "peft" and not args.mixin and len(loras) != 1):
        raise InputError(
            f"{args.model} has {len(loras)} LoRA mixins."
            + (f" Choose one with --mixin: {listing(loras)}." if loras else "")
        )
    if args.format == "peft":
        return _export_adapter(model, args.mixin or loras[0], args)
    if args.merge_lora:
        _merge(model, loras, args.dtype)
    model.save_pretrained(args.destination, args.format, overwrite=args.overwrite, script_adds=args.script_adds)
    print(f"Wrote {args.destination}, as {args.format}.")


def _export_adapter(model: Any, name: str, args: argparse.Namespace) -> None:
    from sat.model.pretrained.mixin_files import base_of

    model.save_mixin(name, args.destination, "peft", overwrite=args.overwrite, base=args.base)
    print(f"Wrote {args.destination}, as peft.")
    base = base_of(user_path(args.destination))
    if base is None:
        print(f"It names no base, since the model came from none. To write one, export with --without {name}.")
    elif base.format == "hf":
        print(f"Its base is {base}.")
    else:
        print(f"Its base is {base}, which transformers cannot open. Export that too, and name the result with --base.")


def _merge(model: Any, loras: list[str], dtype_name: str | None) -> None:
    import torch

    from sat.model.pretrained.placement import as_dtype

    dtype = None if dtype_name is None else as_dtype(dtype_name)
    layers = [layer for name in loras for layer in model.get_mixin(name).layers().values()]
    if dtype is not None and (len(loras) > 1 or any(layer.original.weight.dtype != dtype for layer in layers)):
        model.to(torch.promote_types(dtype, torch.float32))
    for name in loras:
        model.get_mixin(name).merge_lora()
    if dtype is not None:
        model.to(dtype)


def _run(args: argparse.Namespace) -> None:
    from sat.model.convert import convert_checkpoint

    result = convert_checkpoint(
        args.model,
        args.destination,
        model_parallel_size=args.mp,
        format=args.format,
        dtype=args.dtype,
        overwrite=args.overwrite,
        dry_run=args.dry_run,
        spec_file=args.spec,
        replicate=args.replicate,
        script_adds=args.script_adds,
        specific_iteration=args.iteration,
        **location(args),
    )
    print(
        f"{'Would write' if args.dry_run else 'Wrote'} {args.destination}: {result.tensors} tensors, from "
        f"{result.source_shards} to {args.mp} shard{'s' * (args.mp > 1)} of {size_text(result.shard_bytes[0])}, "
        f"as {args.format}."
    )


SPLIT = Command(
    "Reshard a checkpoint from any model-parallel size to any other, in one plain process.",
    "examples:\n  sat-split-mp gpt2 gpt2-mp4 --mp 4\n  sat-split-mp gpt2-mp4 gpt2-whole --mp 1",
    _add_split,
    _run,
)
EXPORT = Command(
    "Write a checkpoint, whole, for transformers, PEFT or SwissArmyTransformer.",
    "examples:\n  sat export runs/first first-hf --merge-lora\n  sat export gpt2 gpt2-sat --format pt",
    _add_export,
    _export,
)
