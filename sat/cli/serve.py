"""`sat serve`, which puts a model and its adapters behind OpenAI's API."""

import argparse
import os

from sat.cli.options import Command, add_device_arguments, add_model_arguments, load_model
from sat.errors import ConfigError
from sat.serving.access import ServerSettings
from sat.serving.scheduler_settings import SchedulerSettings


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--name", help="what requests call the model (default: MODEL, as you typed it)")
    parser.add_argument(
        "--adapter",
        action="append",
        default=[],
        metavar="NAME=FOLDER",
        help="also serve a saved mixin, a PEFT adapter or a run, over the same weights; may be repeated",
    )
    add_device_arguments(parser)
    ServerSettings.add_flags(parser, title="listening")
    SchedulerSettings.add_flags(parser, title="batching")


def _run(args: argparse.Namespace) -> None:
    name = args.name or args.model
    folders = _adapter_folders(args.adapter, name)
    server_settings, scheduler_settings = ServerSettings.from_args(args), SchedulerSettings.from_args(args)

    from sat.mpu.initialize import initialize_model_parallel
    from sat.serving.adapters import load_adapter
    from sat.serving.server import listener_on_first_rank, serve_until_signal

    initialize_model_parallel(int(os.environ.get("WORLD_SIZE", 1)))
    listener = listener_on_first_rank(server_settings)
    loading = {"dtype": args.dtype, "device": args.device, "quantize": args.quantize}
    base = load_model(args, **loading)
    adapters = {adapter: load_adapter(base, folder, **loading) for adapter, folder in folders.items()}
    serve_until_signal({name: base} | adapters, scheduler_settings, listener)


def _adapter_folders(words: list[str], base_name: str) -> dict[str, str]:
    folders: dict[str, str] = {}
    for word in words:
        name, _, folder = word.partition("=")
        if not name or not folder:
            raise ConfigError(f"--adapter is {word!r}. Write NAME=FOLDER, such as pirate=runs/chat-lora.")
        if name == base_name or name in folders:
            raise ConfigError(f"Two models are named {name!r}. Give each --adapter a name of its own.")
        folders[name] = folder
    return folders


COMMAND = Command(
    "Serve a model and its adapters behind OpenAI's API.",
    "examples:\n  sat serve HuggingFaceTB/SmolLM2-135M-Instruct --name smol --port 8000\n"
    "  sat serve HuggingFaceTB/SmolLM2-135M-Instruct --adapter pirate=runs/chat-lora --quantize 8\n"
    "  torchrun --nproc-per-node 2 -m sat serve gpt2",
    _add_arguments,
    _run,
)
