"""Thousands of requests from many clients, some malformed, oversized or dropped half-way.

Each good request must get the text of `generate` alone, and each bad one its 4xx status. A 429 is counted and sent
again. The server's memory must stay level, it must be idle at the end, and SIGTERM must end it cleanly. The exit status
is 1 on any fault.
"""

import asyncio
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from benchmarks.measure import machine
from benchmarks.serving.client import COMPLETIONS, Reply, exchange, get, request_bytes, sending
from benchmarks.serving.prompts import passage
from benchmarks.serving.servers import BASE, STEERED, Server, sat_command, serving, stop
from benchmarks.serving.soak_requests import (
    MAX_BODY_MB,
    Bad,
    Good,
    good_request,
    malformed_requests,
    oversized_requests,
)

#: Each kind of request, and how many in a hundred are of it.
MIX = {"good": 70, "malformed": 12, "oversized": 6, "dropped": 12}
#: The queue is too short for 160 clients, so that some are refused. The prefix cache fills early, and then evicts.
SERVER_FLAGS = ["--max-queue", 96, "--prefix-cache-mb", 32, "--max-body-mb", MAX_BODY_MB]
#: Large enough to change most answers, so that a mix-up of the two models shows.
STEERING_SIZE = 0.5
#: The seconds that one request may take with its retries, and that the server may take to become idle at the end.
REQUEST_SECONDS, IDLE_SECONDS = 600, 10
PARTS = 8


def add_arguments(parser):
    add = parser.add_argument
    add("--requests", type=int, default=2000)
    add("--clients", type=int, default=160)
    add("--distinct", type=int, default=100, help="different good requests; generate answers each once")
    add("--growth", type=float, default=5, help="percent that memory may grow from the second quarter to the last")
    add("--seed", type=int, default=0)


class Soak:
    """The clients of one run, and what they have seen."""

    def __init__(self, server: Server, good: list[Good], context: int):
        self._server, self._good, self._context = server, good, context
        self._bad = {"malformed": malformed_requests(), "oversized": oversized_requests(context)}
        #: The replies, by the kind of request and the status.
        self.replies: Counter[tuple[str, str]] = Counter()
        self.faults: list[str] = []
        self.compared = self.wrong = 0
        #: The server's resident bytes after each request.
        self.memory: list[int] = []

    async def run(self, requests: int, clients: int, seed: int) -> None:
        numbers = iter(range(requests))

        async def client():
            for number in numbers:
                generator = random.Random(f"{seed} {number}")
                [kind] = generator.choices(list(MIX), list(MIX.values()))
                try:
                    await asyncio.wait_for(self._send(kind, generator), REQUEST_SECONDS)
                except (OSError, ValueError) as error:
                    self.replies[kind, "no reply"] += 1
                    self.faults.append(f"Request {number} ({kind}) got no proper reply: {error!r}")
                if self._server.process.poll() is not None:
                    raise self._server.failure(f"The server ended after {len(self.memory)} requests.")
                self.memory.append(self._server.process.memory_info().rss)
                if len(self.memory) % 200 == 0:
                    print(f"{len(self.memory)} requests, {len(self.faults)} faults", file=sys.stderr)

        await asyncio.gather(*(client() for _ in range(clients)))

    async def _send(self, kind: str, generator: random.Random) -> None:
        if kind == "good":
            await self._send_good(generator.choice(self._good), generator)
        elif kind == "dropped":
            await self._send_and_leave(generator)
        else:
            await self._send_bad(kind, generator.choice(self._bad[kind]), generator)

    async def _until_admitted(self, kind: str, request: bytes, generator: random.Random, **options) -> Reply:
        while True:
            reply = await exchange(self._server.port, request, **options)
            self.replies[kind, str(reply.status)] += 1
            if reply.status != 429:
                return reply
            await asyncio.sleep(generator.uniform(1, 3))

    async def _send_good(self, good: Good, generator: random.Random) -> None:
        body = good.body | {"stream": generator.random() < 0.5}
        reply = await self._until_admitted("good", request_bytes(self._server.port, good.path, body), generator)
        if reply.status != 200:
            self.faults.append(f"Status {reply.status} for {body}: {reply.body[:300]!r}")
            return
        answer = reply.answer()
        self.compared += 1
        if (answer.text, answer.finish_reason, answer.error) != (good.text, good.finish_reason, None):
            self.wrong += 1
            self.faults.append(f"{answer} in place of {good.text!r} ({good.finish_reason}) for {good.body}")

    async def _send_bad(self, kind: str, bad: Bad, generator: random.Random) -> None:
        request = request_bytes(self._server.port, bad.path, bad.body, bad.content_type)
        try:
            reply = await self._until_admitted(kind, request, generator)
        except ConnectionError:
            if bad.status != 413:
                raise
            # Closing a socket that has unread data resets it, which can overtake the reply.
            self.replies[kind, "cut off"] += 1
            return
        if reply.status != bad.status or "error" not in json.loads(reply.body):
            self.faults.append(f"Status {reply.status} in place of {bad.status} for {bad.name}: {reply.body[:300]!r}")

    async def _send_and_leave(self, generator: random.Random) -> None:
        """Leave during the body, the wait or the stream. A row that went on would still be running at the end."""
        when, port = generator.choice(["body", "wait", "stream"]), self._server.port
        body = {"model": generator.choice([BASE, STEERED]), "prompt": passage(generator, 20), "ignore_eos": True}
        body |= {"max_tokens": min(self._context // 2, 2000), "stream": when == "stream" or generator.random() < 0.5}
        request = request_bytes(port, COMPLETIONS, body)
        if when == "stream":
            reply = await self._until_admitted("dropped", request, generator, leave_at_first_text=True)
            if reply.status != 200 or reply.answer().error:
                self.faults.append(f"Status {reply.status} for {body}: {reply.body[:300]!r}")
            return
        async with sending(port, request[:-40] if when == "body" else request):
            await asyncio.sleep(generator.uniform(0.05, 3))
        self.replies["dropped", "not awaited"] += 1


def metrics_once_idle(server: Server) -> tuple[dict[str, float], int]:
    """Return the gauges that should be zero, as soon as they are, and the server's own count of 5xx replies."""
    deadline = time.monotonic() + IDLE_SECONDS
    while True:
        text = asyncio.run(get(server.port, "/metrics")).body.decode()
        names = ("sat_running_rows", "sat_waiting_jobs")
        gauges = {name: float(re.search(rf"^{name} (\S+)", text, re.MULTILINE)[1]) for name in names}
        if not any(gauges.values()) or time.monotonic() > deadline:
            failed = re.findall(r'^sat_requests_total\{.*status="5\d\d".*\} (\S+)', text, re.MULTILINE)
            return gauges, round(sum(map(float, failed)))
        time.sleep(0.2)


def prepare(args, adapter: Path) -> tuple[list[Good], int]:
    """Save the adapter. Return the good requests with their answers, and the length of the model's context."""
    import torch

    from benchmarks.serving.steering import steered
    from sat import AutoModel

    base = AutoModel.from_pretrained(args.model, dtype=torch.float32, device="cpu")[0]
    if not base.tokenizer.chat_template:
        raise SystemExit(f"{args.model} has no chat template. Give --model one that can chat.")
    models, generator = {BASE: base, STEERED: steered(base, STEERING_SIZE, adapter)}, random.Random(args.seed)
    return [good_request(generator, models) for _ in range(args.distinct)], base.config.max_sequence_length


def print_tables(soak: Soak) -> None:
    statuses = sorted({status for _, status in soak.replies})
    print(f"| Request | {' | '.join(statuses)} |\n|{'---|' * (len(statuses) + 1)}")
    for kind in MIX:
        print(f"| {kind} | {' | '.join(str(soak.replies[kind, status] or '') for status in statuses)} |")
    print("\n| Up to request | Resident MB: median | Most |\n|---|---|---|")
    for part in range(PARTS):
        start, end = (len(soak.memory) * edge // PARTS for edge in (part, part + 1))
        print(f"| {end} | {median(soak.memory[start:end]) / 1e6:.0f} | {max(soak.memory[start:end]) / 1e6:.0f} |")


def run(args):
    if args.requests < PARTS or min(args.clients, args.distinct) < 1:
        raise SystemExit(f"--requests must be at least {PARTS}, and --clients and --distinct at least 1.")
    with tempfile.TemporaryDirectory() as scratch:
        adapter = Path(scratch) / "steering"
        good, context = prepare(args, adapter)
        with serving(*sat_command(args.model, adapter), *SERVER_FLAGS) as server:
            soak, start = Soak(server, good, context), time.perf_counter()
            asyncio.run(soak.run(args.requests, args.clients, args.seed))
            seconds = time.perf_counter() - start
            gauges, failed = metrics_once_idle(server)
            exit_status, log = stop(server), server.log()

    quarter = len(soak.memory) // 4
    growth = 100 * (median(soak.memory[-quarter:]) / median(soak.memory[quarter : 2 * quarter]) - 1)
    print(f"{args.model}; {machine()}\n{args.requests} requests from {args.clients} clients in {seconds:.0f} s\n")
    print_tables(soak)
    print(f"\nWrong answers: {soak.wrong} of {soak.compared}. 5xx: {failed}.")
    print(f"Memory from the second quarter to the last: {growth:+.1f}%.")
    print(f"At the end: {', '.join(f'{name} {value:g}' for name, value in gauges.items())}; exit status {exit_status}.")
    faults = Counter(soak.faults)
    checks = {
        f"The server counted {failed} replies with a 5xx status.": failed,
        f"Memory grew by more than {args.growth:g}%.": growth > args.growth,
        f"The server still had work {IDLE_SECONDS} s after the last client had left.": any(gauges.values()),
        f"SIGTERM ended the server with status {exit_status}.": exit_status != 0,
        f"The server's log has a traceback:\n{log[log.find('Traceback') :][:3000]}": "Traceback" in log,
    }
    lines = [fault for fault, is_found in checks.items() if is_found]
    lines += [f"{count} x {fault}" for fault, count in faults.most_common(20)]
    if lines:
        sys.exit("\n".join(["Faults:", *lines]))
