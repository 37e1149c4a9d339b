"""The `Command` type, and the flags and helpers that several commands share."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sat.model.base_model import BaseModel


@dataclass(frozen=True)
class Command:
    """One subcommand of `sat`: its help texts, a function that adds its flags to a parser, and one that runs it."""

    summary: str
    examples: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], None]


def add_model_arguments(parser: argparse.ArgumentParser, metavar: str = "MODEL") -> None:
    """Add the positional argument that names a model, and the flags that say which version of it to load."""
    parser.add_argument("model", metavar=metavar, help="a folder, a name in SAT_HOME, or a Hugging Face repository")
    group = parser.add_argument_group("finding the model")
    group.add_argument("--iteration", help="the training step to load (default: the one that `latest` names)")
    group.add_argument("--revision", help="a branch, tag or commit on the hub")
    group.add_argument("--url", help="a zip archive to download under that name")
    group.add_argument("--sha256", help="the archive's expected SHA-256")


def add_device_arguments(parser: argparse._ActionsContainer, dtype: bool = True) -> None:
    """Add `--device`, and unless `dtype` is false, `--dtype` and `--quantize`."""
    if dtype:
        types = "float32 (default), bfloat16, float16, or auto for the stored type"
        parser.add_argument("--dtype", default="float32", help=types)
        parser.add_argument("--quantize", type=int, choices=(8, 4), help="round the weights to this many bits")
    parser.add_argument("--device", default="auto", help="default: an accelerator if there is one, else the CPU")


def load_model(args: argparse.Namespace, **options: Any) -> "BaseModel":
    """Load the model that the arguments of `add_model_arguments` name. `options` go to `from_pretrained`."""
    from sat.model.pretrained.loading import AutoModel

    return AutoModel.from_pretrained(
        args.model, specific_iteration=args.iteration, **download_options(args), **options
    )[0]


def download_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the flags that say where to download a model from, as keywords for `from_pretrained`."""
    return {"revision": args.revision, "url": args.url, "sha256": args.sha256}


def format_size(size: int) -> str:
    """Format a number of bytes for a message, such as "1.5 GB"."""
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    if size >= 1e6:
        return f"{size / 1e6:.1f} MB"
    return f"{size / 1e3:.1f} kB"
