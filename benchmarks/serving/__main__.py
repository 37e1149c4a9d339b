"""Measure `sat serve` from the outside. Each command starts its own servers on the loopback address, and stops them."""

import argparse
import sys

from benchmarks.serving import lambada, soak, speed
from benchmarks.serving.servers import ServerError


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"speed": speed, "soak": soak, "lambada": lambada}.items():
        command = commands.add_parser(name, help=module.__doc__.splitlines()[0], description=module.__doc__)
        command.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    args = parser.parse_args()
    try:
        args.run(args)
    except ServerError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
