"""The commands that work on a checkpoint: `sat inspect`, `sat export` and `sat-split-mp`."""

import argparse
import json
from typing import Any

from sat.cli.options import Command, add_model_arguments, download_options, format_size, load_model
from sat.errors import CheckpointError, InputError, listing, printable
from sat.files import user_path


def _print(text: str) -> None:
    """Print text that holds keys and names from a checkpoint, with any terminal escape codes in them made visible."""
    print(printable(text))


def _add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--tensors", action="store_true", help="list every tensor, as one shard holds it")
    parser.add_argument("--verify", action="store_true", help="only read every file, and compare its checksum")


def _inspect(args: argparse.Namespace) -> None:
    if args.verify:
        return _verify(args)
    from sat.model.pretrained import weights
    from sat.model.pretrained.convert import skeleton
    from sat.model.pretrained.reader import open_checkpoint
    from sat.mpu.groups import SINGLE_RANK

    stored = open_checkpoint(args.model, args.iteration, **download_options(args))
    sections = {
        "Checkpoint": _describe_files(stored),
        "Config": [f"{key}: {json.dumps(value)}" for key, value in stored.settings.items()],
    }
    if stored.manifest and stored.manifest.mixins:
        sections["Added mixins"] = [_describe_mixin(recipe) for recipe in stored.manifest.mixins]
    if args.tensors:
        sections["Tensors"] = [f"{name}: {list(t.shape)} {_type_name(t.dtype)}" for name, t in stored.shards[0].items()]
    for title, lines in sections.items():
        _print("\n  ".join([f"{title}:", *lines]) + "\n")
    try:
        model = skeleton(stored)
    except CheckpointError as error:
        _print(f"The hook chains cannot be shown. {error}")
        return
    _print(model.explain())
    report = weights.match(model, SINGLE_RANK, stored).report()
    if report:
        _print(f"\n{report}")


def _verify(args: argparse.Namespace) -> None:
    from sat.checkpoint.folders import chosen_iteration, verify
    from sat.resources import locate

    folder = locate(args.model, tag=args.iteration, **download_options(args))
    # A run with a best step resumes from one iteration, and opens as another.
    for iteration in dict.fromkeys([args.iteration, chosen_iteration(folder, args.iteration)]):
        _print(f"{verify(folder, iteration)} is as it was written.")


def _describe_files(stored: Any) -> list[str]:
    """Return the lines of `sat inspect` that say where a checkpoint is, and its format, shards and dtypes."""
    stored.keep_stored_dtype()
    shards, manifest = stored.shards, stored.manifest
    if stored.hugging_face:
        origin = "Hugging Face"
        if stored.quantization:
            origin += f", {stored.quantization.method} (the sizes and types below are those after widening)"
        if stored.left_out:
            origin += f", without {listing(stored.left_out)}"
    elif manifest is None:
        origin = "SwissArmyTransformer"
    else:
        origin = f"sat, {manifest.weights_format}"
    return [
        f"folder: {stored.folder.place}",
        f"format: {origin}",
        f"shards: {len(shards)}, each with {len(shards[0])} tensors in "
        f"{format_size(sum(t.nbytes for t in shards[0].values()))}",
        f"types: {listing(sorted({_type_name(t.dtype) for t in shards[0].values()}))}",
    ]


def _describe_mixin(recipe: dict[str, Any]) -> str:
    """Format a mixin's entry in a checkpoint's manifest as the constructor call that it stands for."""
    arguments = [_short_json(value) for value in recipe.get("args", [])]
    arguments += [f"{key}={_short_json(value)}" for key, value in recipe.get("kwargs", {}).items()]
    return f"{recipe['name']}: {recipe['module']}.{recipe['class']}({', '.join(arguments)})"


def _short_json(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _type_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


INSPECT = Command(
    "Show a checkpoint's config, shards, sizes, mixins and hook chains.",
    "example:\n  sat inspect gpt2",
    _add_inspect_arguments,
    _inspect,
)


def _nonempty_path(folder: str) -> str:
    if not folder:  # an unset shell variable gives an empty argument
        raise argparse.ArgumentTypeError("it is empty. Name a folder.")
    return folder


def _add_conversion_arguments(parser: argparse.ArgumentParser, source: str) -> None:
    add_model_arguments(parser, source)
    parser.add_argument("destination", type=_nonempty_path, metavar="DST", help="the folder to write")
    parser.add_argument("--dtype", help="cast the weights: float32, bfloat16 or float16 (default: as stored)")
    parser.add_argument("--dry-run", action="store_true", help="check everything, and write nothing")
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint in DST, keeping other files")
    script_adds = "for pt: the SwissArmyTransformer script adds this mixin before it loads the weights"
    parser.add_argument("--script-adds", action="append", default=[], metavar="NAME", help=script_adds)
    group = parser.add_argument_group("tensors whose sharding sat cannot work out")
    group.add_argument(
        "--replicate", action="append", default=[], metavar="GLOB", help="these are replicated on every rank"
    )
    group.add_argument(
        "--spec", type=user_path, metavar="FILE", help='JSON from globs to specs: {"mixins.x.weight": {"dim": 0}}'
    )


def _add_split_arguments(parser: argparse.ArgumentParser) -> None:
    _add_conversion_arguments(parser, "SRC")
    parser.add_argument("--mp", type=int, required=True, metavar="N", help="the new number of shards; 1 merges")
    formats = "safetensors (default), pt for SwissArmyTransformer, or hf for transformers"
    parser.add_argument("--format", choices=["safetensors", "pt", "hf"], default="safetensors", help=formats)


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    _add_conversion_arguments(parser, "MODEL")
    formats = "hf for transformers (default), peft for the LoRA alone, pt for SwissArmyTransformer, or safetensors"
    parser.add_argument("--format", choices=["hf", "peft", "pt", "safetensors"], default="hf", help=formats)
    parser.add_argument("--merge-lora", action="store_true", help="fold each LoRA into the weights first")
    parser.add_argument("--mixin", metavar="NAME", help="for peft: which LoRA, if there are several")
    parser.add_argument("--base", metavar="MODEL", help="for peft: the adapter's base (default: the recorded one)")
    parser.add_argument("--without", action="append", default=[], metavar="NAME", help="leave this mixin out")
    parser.set_defaults(mp=1)


def _export(args: argparse.Namespace) -> None:
    """Run `sat export`. The model is loaded only if it must change: otherwise the tensors are streamed."""
    if (args.mixin or args.base) and args.format != "peft":
        raise InputError(f"{'--mixin' if args.mixin else '--base'} goes with --format peft.")
    if not (args.merge_lora or args.without or args.format == "peft" or _is_adapter_alone(args)):
        return _convert(args)
    if args.dry_run or args.spec or args.replicate or (args.merge_lora and args.format == "peft"):
        raise InputError(
            "--merge-lora, --without, --format peft and an adapter's folder load the model, so they take no --dry-run, "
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
        fix = f" Choose one with --mixin: {listing(loras)}." if loras else ""
        raise InputError(f"{args.model} has {len(loras)} LoRA mixins.{fix}")
    if args.format == "peft":
        return _export_adapter(model, args.mixin or loras[0], args)
    if args.merge_lora:
        _merge_loras(model, loras, args.dtype)
    model.save_pretrained(args.destination, args.format, overwrite=args.overwrite, script_adds=args.script_adds)
    _print(f"Wrote {args.destination}, as {args.format}.")


def _is_adapter_alone(args: argparse.Namespace) -> bool:
    """Return whether MODEL is an adapter's folder, which has to be loaded onto its base."""
    from sat.checkpoint.folders import is_adapter_alone
    from sat.resources import locate

    folder = locate(args.model, weights=False, tag=args.iteration, **download_options(args))
    return is_adapter_alone(folder)


def _export_adapter(model: Any, name: str, args: argparse.Namespace) -> None:
    """Write the LoRA mixin `name` in PEFT's format, and say which base model it needs."""
    from sat.model.pretrained.adapters import base_of

    model.save_mixin(name, args.destination, "peft", overwrite=args.overwrite, base=args.base)
    _print(f"Wrote {args.destination}, as peft.")
    base = base_of(user_path(args.destination))
    if base is None:
        _print(f"It names no base, since the model came from none. To write one, export with --without {name}.")
    elif base.format == "hf":
        _print(f"Its base is {base}.")
    else:
        _print(f"Its base is {base}, which transformers cannot open. Export that too, and name the result with --base.")


def _merge_loras(model: Any, loras: list[str], dtype_name: str | None) -> None:
    """Merge the LoRA mixins into the weights, and cast the model. Any cast is last, so weights are rounded once."""
    import torch

    from sat.model.settings import as_dtype

    dtype = None if dtype_name is None else as_dtype(dtype_name)
    layers = [layer for name in loras for layer in model.get_mixin(name).layers().values()]
    if dtype is not None and (len(loras) > 1 or any(layer.original.weight.dtype != dtype for layer in layers)):
        model.to(torch.promote_types(dtype, torch.float32))
    for name in loras:
        model.get_mixin(name).merge_lora()
    if dtype is not None:
        model.to(dtype)


def _convert(args: argparse.Namespace) -> None:
    """Reshard or reformat a checkpoint tensor by tensor, without loading the model."""
    from sat.model.pretrained.convert import convert_checkpoint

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
        **download_options(args),
    )
    verb = "Would write" if args.dry_run else "Wrote"
    shards = "1 shard" if args.mp == 1 else f"{args.mp} shards"
    _print(
        f"{verb} {args.destination}: {result.tensors} tensors, from "
        f"{result.source_shards} to {shards} of {format_size(result.shard_bytes[0])}, "
        f"as {args.format}."
    )


SPLIT = Command(
    "Reshard a checkpoint from any model-parallel size to any other, in one plain process.",
    "examples:\n  sat-split-mp gpt2 gpt2-mp4 --mp 4\n  sat-split-mp gpt2-mp4 gpt2-whole --mp 1",
    _add_split_arguments,
    _convert,
)
EXPORT = Command(
    "Export a checkpoint, unsharded, for transformers, PEFT or SwissArmyTransformer.",
    "examples:\n  sat export runs/first first-hf --merge-lora\n  sat export gpt2 gpt2-sat --format pt",
    _add_export_arguments,
    _export,
)
