"""Tokens a second and time to first token, beside `transformers serve` and llama.cpp's server.

Clients stream greedy chats of mixed lengths, and pause for a random time before each. All sides get the same chats and
pauses, and no server sees a chat twice. Only sat runs a steering mixin. The sides take turns over the rounds, each in a
fresh process that first answers a few requests untimed.
"""

import asyncio
import math
import random
import re
import shlex
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median

from benchmarks.measure import machine, run_program, run_python, spread
from benchmarks.serving.client import CHAT, Answer, exchange, request_bytes
from benchmarks.serving.prompts import story_chat
from benchmarks.serving.servers import STEERED, Server, sat_command, serving
from benchmarks.speed import llama_cpp
from benchmarks.speed.job import ENV

#: `transformers` has continuous batching, and `transformers-plain` does not.
SIDES = ["sat", "transformers", "transformers-plain", "llama.cpp", "sat-int8", "llama.cpp-int8"]
DEFAULT_SIDES = ["sat", "transformers", "llama.cpp"]
#: Which is fastest depends on the CPU, the version and the number of clients.
LLAMA_SETTINGS = ["-fa on -kvu", "-fa on -no-kvu", "-fa off -no-kvu"]
#: The fewest and the most words of a chat's passage. The logarithm of the number is uniform.
WORDS = (10, 240)
#: The tokens that a peer keeps room for in each slot, beside those of the answer.
PROMPT_ROOM = 448
STEERING_SIZE = 1e-4


def add_arguments(parser):
    add = parser.add_argument
    add("--sides", nargs="+", choices=SIDES, default=DEFAULT_SIDES, help=f"default: {' '.join(DEFAULT_SIDES)}")
    add("--clients", nargs="+", type=int, default=[1, 16])
    add("--rounds", type=int, default=2)
    add("--requests", type=int, help="in a round (default: three for each client, and at least four)")
    add("--max-tokens", type=int, default=64)
    add("--pause", type=float, default=0.5, help="a client's mean wait before a request, in seconds")
    add("--seed", type=int, default=0)
    add("--llama-server", type=Path, metavar="FILE", help="with llama-quantize beside it; also needs the gguf package")
    add(
        "--llama-settings",
        action="append",
        metavar="'FLAGS'",
        help=f"may be repeated; the first round tries each, and the fastest go on (default: {LLAMA_SETTINGS})",
    )
    add("--sat-flags", default="", metavar="'FLAGS'", help="more for sat serve, as in --sat-flags='--chunk-tokens 64'")
    add("--transformers-flags", default="", metavar="'FLAGS'", help="more for transformers serve")


@dataclass
class Timed:
    """One request, with the times at which it was sent, its first text came, and it ended."""

    answer: Answer
    start: float
    first_text: float
    end: float


#: For each number of clients, the requests of each round.
Rounds = dict[int, list[list[Timed]]]


def tokens_per_second(requests: list[Timed]) -> float:
    """Return the generated tokens over the time in which the server had a request, so that pauses do not count."""
    seconds, busy_until = 0.0, -math.inf
    for request in sorted(requests, key=lambda request: request.start):
        seconds += max(0.0, request.end - max(request.start, busy_until))
        busy_until = max(busy_until, request.end)
    return sum(request.answer.usage["completion_tokens"] for request in requests) / seconds


def workload(seed: str, count: int, pause: float) -> list[tuple[float, list[dict[str, str]]]]:
    """Return chats, each with the pause before it. Their lengths are evenly spread, so every round has the same."""
    generator, (fewest, most) = random.Random(seed), WORDS
    lengths = [round(fewest * (most / fewest) ** ((index + 0.5) / count)) for index in range(count)]
    generator.shuffle(lengths)
    return [(pause * generator.expovariate(1), story_chat(generator, words)) for words in lengths]


async def play(server: Server, model: str, work: list, clients: int, max_tokens: int) -> list[Timed]:
    """Have each client take the next chat of `work` until none is left. Return the requests in the order of `work`."""
    fields = {"model": model, "max_tokens": max_tokens, "temperature": 0}
    fields |= {"stream": True, "stream_options": {"include_usage": True}}
    waiting, done = iter(enumerate(work)), {}

    async def client():
        for index, (pause, chat) in waiting:
            request = request_bytes(server.port, CHAT, fields | {"messages": chat})
            await asyncio.sleep(pause)
            start = time.perf_counter()
            try:
                reply = await asyncio.wait_for(exchange(server.port, request), 600)
            except OSError as error:
                raise server.failure(f"A request got no answer: {error!r}") from None
            end = time.perf_counter()
            if reply.status != 200 or (answer := reply.answer()).error or not answer.usage:
                raise server.failure(f"A request failed with status {reply.status}: {reply.body[-500:]!r}")
            done[index] = Timed(answer, start, reply.first_text_at or end, end)

    await asyncio.gather(*(client() for _ in range(clients)))
    return [done[index] for index in range(len(work))]


class Commands:
    """The command that starts each side. The files that it needs are written under `scratch` beforehand."""

    def __init__(self, args, scratch: Path):
        import torch

        self._args, self._scratch, self._threads = args, scratch, torch.get_num_threads()
        if any(side.startswith("sat") for side in args.sides):
            from benchmarks.serving.steering import steered
            from sat import AutoModel

            model = AutoModel.from_pretrained(args.model, dtype=torch.float32, device="cpu")[0]
            steered(model, STEERING_SIZE, scratch / "steering")
        if any(side.startswith("llama.cpp") for side in args.sides):
            run_python("-m", llama_cpp.__name__, args.model, scratch, env=ENV)
        if "llama.cpp-int8" in args.sides:
            quantize = args.llama_server.with_name("llama-quantize")
            run_program(quantize, scratch / "F32.gguf", scratch / "Q8_0.gguf", "Q8_0")

    def of(self, side: str, setting: str) -> list[object]:
        args, slots = self._args, max(16, *self._args.clients)
        room = slots * (PROMPT_ROOM + args.max_tokens)
        if side.startswith("sat"):
            bits = ["--quantize", 8] if side == "sat-int8" else []
            return [*sat_command(args.model, self._scratch / "steering"), *bits, *shlex.split(args.sat_flags)]
        if side.startswith("transformers"):
            command = [sys.executable, "-m", "transformers.cli.transformers", "serve", args.model]
            command += ["--dtype", "float32", "--device", "cpu", "--log-level", "warning"]
            if side == "transformers":  # by default its cache would take most of the machine's memory
                command += ["--continuous-batching", "--cb-block-size", 32, "--cb-num-blocks", 2 * room // 32]
                command += ["--cb-max-batch-tokens", 256]
            return [*command, *shlex.split(args.transformers_flags)]
        file = self._scratch / ("Q8_0.gguf" if side == "llama.cpp-int8" else "F32.gguf")
        command = [args.llama_server, "-m", file, "-t", self._threads, "-ngl", 0, "-np", slots, "-c", room]
        return [*command, "--cache-ram", 0, "--top-k", 1, "--offline", *shlex.split(setting)]


def measure(args, commands: Commands) -> dict[tuple[str, str], Rounds]:
    """Run all rounds, and return the requests of each side under each of its settings."""
    found: dict[tuple[str, str], Rounds] = {}
    for side in args.sides:
        settings = args.llama_settings or LLAMA_SETTINGS if side.startswith("llama.cpp") else [""]
        found |= {(side, setting): {clients: [] for clients in args.clients} for setting in settings}
    for number in range(args.rounds):
        for side, setting in list(found)[:: -1 if number % 2 else 1]:
            rounds, model = found[side, setting], STEERED if side.startswith("sat") else args.model
            if not rounds:
                continue
            with serving(*commands.of(side, setting)) as server:
                asyncio.run(play(server, model, workload(f"{args.seed} warm-up", 4, 0), max(rounds), 8))
                for clients, results in rounds.items():
                    count = args.requests or max(4, 3 * clients)
                    work = workload(f"{args.seed} {number} {clients}", count, args.pause)
                    results.append(asyncio.run(play(server, model, work, clients, args.max_tokens)))
                    name, rate = f"{side} {setting}".strip(), tokens_per_second(results[-1])
                    print(f"Round {number + 1}, {name}, {clients} clients: {rate:.1f} tokens/s", file=sys.stderr)
        if number == 0:
            _keep_fastest_settings(found, args)
    return found


def _keep_fastest_settings(found: dict[tuple[str, str], Rounds], args) -> None:
    for side in args.sides:
        for clients in args.clients:
            tried = [rounds for (name, _), rounds in found.items() if name == side]
            for rounds in sorted(tried, key=lambda rounds: tokens_per_second(rounds[clients][0]))[:-1]:
                del rounds[clients]


def report(found: dict[tuple[str, str], Rounds], all_clients: list[int]) -> str:
    """Return a table of the figures, and one of sat's ratios. Each peer is held against sat with as many bits."""
    figures = [
        "| Clients | Server | Tokens/s | First token: median, s | 95th percentile, s | Prompt + answer, tokens "
        "| Same text as the first row |",
        "|---|---|---|---|---|---|---|",
    ]
    ratios = [
        "| Clients | sat over | Tokens/s | First token: median | 95th percentile |",
        "|---|---|---|---|---|",
    ]
    for clients in all_clients:
        summaries, first_texts = {}, []
        for (side, setting), rounds in found.items():
            if clients not in rounds:
                continue
            rates = [tokens_per_second(requests) for requests in rounds[clients]]
            requests = [request for of_round in rounds[clients] for request in of_round]
            waits = sorted(request.first_text - request.start for request in requests)
            _, middle, slow = summaries[side] = median(rates), median(waits), waits[math.ceil(0.95 * len(waits)) - 1]
            sizes = [mean(r.answer.usage[f"{part}_tokens"] for r in requests) for part in ("prompt", "completion")]
            texts = [request.answer.text.strip() for request in requests]
            first_texts = first_texts or texts
            same = sum(ours == theirs for ours, theirs in zip(first_texts, texts, strict=True))
            name = f"{side} `{setting}`" if setting else side
            figures.append(
                f"| {clients} | {name} | {spread(rates, 1)} | {middle:.2f} | {slow:.2f} "
                f"| {sizes[0]:.0f} + {sizes[1]:.0f} | {same} of {len(texts)} |"
            )
        for side, theirs in summaries.items():
            ours = summaries.get("sat-int8" if side.endswith("int8") else "sat")
            if ours and not side.startswith("sat"):
                cells = " | ".join(f"{a / b:.2f}x" for a, b in zip(ours, theirs, strict=True))
                ratios.append(f"| {clients} | {side} | {cells} |")
    return "\n".join([*figures, "", *ratios] if len(ratios) > 2 else figures)


def llama_build(commands: Commands, side: str) -> str:
    """Return the instruction sets that llama-server was built for. Some packaged builds have only SSE3."""
    with serving(*commands.of(side, "-lv 4")) as server:
        return " ".join(dict.fromkeys(re.findall(r"\b((?:SSE|AVX|AMX|NEON|DOTPROD|SVE)\w*) = 1", server.log())))


def run(args):
    args.sides, args.clients = list(dict.fromkeys(args.sides)), list(dict.fromkeys(args.clients))
    if min(args.rounds, args.max_tokens, *args.clients, 1 if args.requests is None else args.requests) < 1:
        raise SystemExit("--rounds, --max-tokens, --clients and --requests must be at least 1.")
    llama_sides = [side for side in args.sides if side.startswith("llama.cpp")]
    if llama_sides and not (args.llama_server and shutil.which(args.llama_server)):
        raise SystemExit("Give the path of llama-server in --llama-server, or leave llama.cpp out of --sides.")
    about = machine("transformers")
    with tempfile.TemporaryDirectory() as scratch:
        commands = Commands(args, Path(scratch))
        if llama_sides:
            about += f"; llama.cpp with {llama_build(commands, llama_sides[0]) or 'unknown instruction sets'}"
        found = measure(args, commands)
    print(f"{args.model}; {about}\n\n{report(found, args.clients)}")
