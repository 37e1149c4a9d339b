"""Run the accelerator tests, then decode and train beside transformers, within eight minutes.

Nothing is downloaded or installed. Each part is a process of its own with a time limit, and this one never
imports torch, so a part that crashes or hangs cannot stop the others or the report.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
#: Each part in order, with the most seconds that it may take. Compiling is last, since it is the hardest to foresee.
LIMITS = {"machine": 60, "tests": 200, "agreement": 90, "decoding": 90, "training": 90, "compiled": 240}
#: Seconds for all parts together. The rest of the eight minutes is for stopping the last one and cleaning up.
OVERALL_LIMIT = 460
#: Seconds that a part gets after an interrupt, in which pytest prints its failures and Python its traceback.
GRACE = 5
#: The exit status with which a part says that torch sees no GPU.
NO_GPU = 69
PASSED = "passed"


def parse_arguments():
    parser = argparse.ArgumentParser("python3 -m benchmarks.check_gpu", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="check this command itself, with a tiny model and no GPU")
    parser.add_argument("--tiny", action="store_true", help="use the tiny model on the GPU too")
    parser.add_argument("--only", nargs="+", choices=list(LIMITS)[1:], help="the parts to run")
    return parser.parse_args()


def chosen_parts(args):
    if args.only:
        return [name for name in LIMITS if name == "machine" or name in args.only]
    if args.cpu:  # there, compiling takes a C++ compiler and longer than all the rest
        return [name for name in LIMITS if name != "compiled"]
    return list(LIMITS)


def command_for(part, args, scratch):
    if part == "tests":
        options = ["--verbose", "--tb=short", "--durations=5", "-p", "no:cacheprovider"]
        return [sys.executable, "-m", "pytest", *options, f"--basetemp={scratch}/tests", "tests/test_accelerator.py"]
    device = "cpu" if args.cpu else "cuda"
    size = "tiny" if args.cpu or args.tiny else "1B"
    return [sys.executable, "-m", "benchmarks.check_gpu.parts", part, device, size, scratch]


def environment_for(args):
    environment = dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment["PYTHONUNBUFFERED"] = "1"
    environment["PYTHONFAULTHANDLER"] = "1"  # a crash in a kernel prints the Python line that called it
    environment["HF_HUB_OFFLINE"] = "1"
    environment["USE_HUB_KERNELS"] = "NO"  # on a GPU, transformers would otherwise fetch kernels from the hub
    environment["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # whatever else the machine has installed stays out
    if args.cpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


def run_within(seconds, command, environment):
    """Return the command's exit status, or None if it ran out of time. Its child processes end with it."""
    process = subprocess.Popen(command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        for request in (signal.SIGINT, signal.SIGKILL):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, request)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)


def run_parts(commands, limits, overall_limit, environment):
    """Run each named command in turn, and return what became of each, in words."""
    outcomes = {}
    deadline = time.monotonic() + overall_limit
    for name, command in commands.items():
        start = time.monotonic()
        seconds = min(limits[name], deadline - start)
        if seconds <= 0:
            outcomes[name] = "NOT RUN: no time was left"
            continue
        print(f"\n== {name} (at most {seconds:.0f} s)", flush=True)
        status = run_within(seconds, command, environment)
        if status == NO_GPU:
            raise SystemExit("There is no GPU to check. To check this command itself on the CPU, add --cpu.")
        if status is None:
            outcomes[name] = "OUT OF TIME"
        elif status != 0:
            outcomes[name] = f"FAILED with exit status {status}"
        else:
            outcomes[name] = PASSED
        print(f"\n== {name}: {outcomes[name]}, after {time.monotonic() - start:.0f} s", flush=True)
    return outcomes


def report(outcomes):
    """Print each part's outcome, and return the exit status."""
    print("\n== summary")
    for name, outcome in outcomes.items():
        print(f"{name}: {outcome}", flush=True)
    return 0 if set(outcomes.values()) == {PASSED} else 1


def main():
    args = parse_arguments()
    # As an exception, so that the running part is stopped and the weights are deleted.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="sat-check-gpu-", ignore_cleanup_errors=True) as scratch:
        commands = {part: command_for(part, args, scratch) for part in chosen_parts(args)}
        outcomes = run_parts(commands, LIMITS, OVERALL_LIMIT, environment_for(args))
        results = Path(scratch, "results.txt")
        if results.exists():  # once more, for a reader who has only the end of the output
            print(f"\n== results\n{results.read_text('utf-8')}", end="")
        return report(outcomes)


if __name__ == "__main__":
    sys.exit(main())
