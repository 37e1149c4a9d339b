"""What the commands have in common."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Command:
    summary: str
    examples: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], None]


def add_source(parser: argparse.ArgumentParser, metavar: str = "MODEL") -> None:
    parser.add_argument("model", metavar=metavar, help="a folder, a name in SAT_HOME, or a Hugging Face repository")
    group = parser.add_argument_group("finding the model")
    group.add_argument("--iteration", help="in place of the one that `latest` names")
    group.add_argument("--revision", help="a branch, tag or commit on the hub")
    group.add_argument("--url", help="a zip archive to download under that name")
    group.add_argument("--sha256", help="the archive's digest")


def add_placement(parser: argparse._ActionsContainer, dtype: bool = True) -> None:
    if dtype:
        types = "float32 (default), bfloat16, float16, or auto for the stored type"
        parser.add_argument("--dtype", default="float32", help=types)
    parser.add_argument("--device", default="auto", help="default: an accelerator if there is one, else the CPU")


def load_model(args: argparse.Namespace, **options: Any) -> Any:
    """The model that the flags of `add_source` name."""
    from sat.model.auto import AutoModel

    return AutoModel.from_pretrained(args.model, specific_iteration=args.iteration, **location(args), **options)[0]


def location(args: argparse.Namespace) -> dict[str, Any]:
    return {"revision": args.revision, "url": args.url, "sha256": args.sha256}


def size_text(size: int) -> str:
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if size >= pair[1]), ("kB", 1e3))
    return f"{size / scale:.1f} {unit}"
