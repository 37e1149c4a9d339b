"""`sat inspect`."""

import argparse
import json
from typing import Any

from sat.cli.options import Command, add_source, location, size_text
from sat.errors import CheckpointError, listing


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("--tensors", action="store_true", help="list every tensor, as one shard holds it")
    parser.add_argument("--verify", action="store_true", help="only read every file, and compare its checksum")


def _run(args: argparse.Namespace) -> None:
    if args.verify:
        return _verify(args)
    from sat.model.convert import skeleton
    from sat.model.pretrained import weights
    from sat.model.pretrained.loading import open_stored
    from sat.mpu.groups import WHOLE

    stored = open_stored(args.model, args.iteration, **location(args))
    sections = {
        "Checkpoint": _files(stored),
        "Config": [f"{key}: {json.dumps(value)}" for key, value in stored.settings.items()],
    }
    if stored.manifest and stored.manifest.mixins:
        sections["Added mixins"] = [_call(recipe) for recipe in stored.manifest.mixins]
    if args.tensors:
        sections["Tensors"] = [f"{name}: {list(t.shape)} {_type_name(t.dtype)}" for name, t in stored.shards[0].items()]
    print("\n\n".join("\n  ".join([f"{title}:", *lines]) for title, lines in sections.items()), end="\n\n")
    try:
        model = skeleton(stored)
    except CheckpointError as error:
        print(f"The hook chains cannot be shown. {error}")
        return
    print(model.explain())
    if report := weights.match(model, WHOLE, stored).report():
        print(f"\n{report}")


def _verify(args: argparse.Namespace) -> None:
    from sat.checkpoint.folders import verify
    from sat.resources import locate

    folder = locate(args.model, tag=args.iteration, **location(args))
    print(f"{verify(folder, args.iteration)} is as it was written.")


def _files(stored: Any) -> list[str]:
    shards, manifest = stored.shards, stored.manifest
    origin = (
        "Hugging Face"
        if stored.hugging_face
        else "SwissArmyTransformer"
        if manifest is None
        else f"sat, {manifest.weights_format}"
    )
    return [
        f"folder: {stored.folder.place}",
        f"format: {origin}",
        f"shards: {len(shards)}, each with {len(shards[0])} tensors in "
        f"{size_text(sum(t.nbytes for t in shards[0].values()))}",
        f"types: {listing(sorted({_type_name(t.dtype) for t in shards[0].values()}))}",
    ]


def _call(recipe: dict[str, Any]) -> str:
    arguments = [_brief(value) for value in recipe.get("args", [])]
    arguments += [f"{key}={_brief(value)}" for key, value in recipe.get("kwargs", {}).items()]
    return f"{recipe['name']}: {recipe['module']}.{recipe['class']}({', '.join(arguments)})"


def _brief(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _type_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


COMMAND = Command(
    "Show a checkpoint's config, shards, sizes, mixins and hook chains.",
    "example:\n  sat inspect gpt2",
    _add_arguments,
    _run,
)
