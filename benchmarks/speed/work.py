"""The work of one fresh process. It prints its figures as a line of JSON."""

import time

import torch

TORCH_IMPORTED = time.time()  # before any other import, so that the start-up row hides none of sat's behind ours

# ruff: noqa: E402
import json
import math
import sys
from pathlib import Path

import torch.nn.functional as F

from benchmarks.measure import machine, peak_bytes
from benchmarks.speed import limits, sides
from benchmarks.speed.job import PROMPT, WAITING, Job


def _prompts(side, job):
    text = (side.encode(PROMPT) * (job.length + job.batch))[: job.length + job.batch]
    return torch.tensor([text[i : i + job.length] for i in range(job.batch)], device=job.device)


def _wait():
    """Return when no other side is running."""
    print(f"\n{WAITING}", flush=True)
    sys.stdin.readline()


def _turns(job):
    """Yield at each of this side's turns. One more is waited for, so that nothing runs beside another's last."""
    for _ in range(job.repeats):
        _wait()
        yield
    _wait()


def start(job):
    side = sides.load(job)
    tokens = side.generate(_prompts(side, job), 1).tolist()
    return {"torch_imported": TORCH_IMPORTED, "first_token": time.time(), "tokens": tokens}


def decode(job):
    """Time greedy decoding. `values` are tokens a second with the prefill, and `steps` a step's seconds without it."""
    if job.side == "sat":
        sides.import_sat(job)
    result = {"imports": peak_bytes(job.device), "values": [], "steps": []}
    side = sides.load(job)
    ids = _prompts(side, job)
    side.generate(ids, job.new_tokens if job.compile else 3)
    for _ in _turns(job):
        seconds, tokens = limits.timed(lambda: side.generate(ids, job.new_tokens), job.device)
        result["values"].append(job.batch * job.new_tokens / seconds)
        if job.side == "sat" and job.batch == 1:
            prefill = limits.timed(lambda: side.generate(ids, 1), job.device)[0]
            result["steps"].append((seconds - prefill) / (job.new_tokens - 1))
    if tokens.shape != (job.batch, job.length + job.new_tokens):
        raise SystemExit(f"{job} stopped early.")
    result |= {"peak": peak_bytes(job.device), "tokens": tokens.tolist()}
    if job.side == "sat":
        weights = side.model.state_dict()
        result["weights"] = _bytes(weights.values())
        result["read"] = _bytes(weight for name, weight in weights.items() if "position_emb" not in name)
    return result


def outside_matmuls(job):
    """Time eager steps on a CPU, less the time that passes in each layer's `product`, which is its matmul."""
    side, inside = sides.load(job), []

    def clocked(product):
        def run(*arguments):
            began = time.perf_counter()
            result = product(*arguments)
            inside.append(time.perf_counter() - began)
            return result

        return run

    def seconds_outside(count):
        inside.clear()
        return limits.timed(lambda: side.generate(ids, count), job.device)[0] - sum(inside)

    for module in side.model.modules():
        if hasattr(module, "product"):
            module.product = clocked(module.product)
    ids = _prompts(side, job)
    tokens = side.generate(ids, 8).tolist()
    steps = [(seconds_outside(job.new_tokens) - seconds_outside(1)) / (job.new_tokens - 1) for _ in _turns(job)]
    return {"steps": steps, "tokens": tokens}


def _bytes(tensors):
    """Count tied tensors once."""
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def train(job):
    """Time AdamW steps on one batch."""
    side, generator = sides.load(job), torch.Generator().manual_seed(0)
    ids = torch.randint(1000, (job.batch, job.length), generator=generator).to(job.device)
    trained = [parameter for parameter in side.model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)

    def step():
        with torch.autocast(job.device, torch.bfloat16, enabled=job.dtype == "bfloat16"):
            loss = side.loss(ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    _wait()  # two steps side by side would take longer than one after the other
    losses, values = [step()], []
    for _ in _turns(job):
        seconds, loss = limits.timed(step, job.device)
        losses.append(loss)
        values.append(ids.numel() / seconds)
    if not (all(map(math.isfinite, losses)) and losses[-1] < losses[0]):
        raise SystemExit(f"{job} does not learn its batch: the losses are {losses}.")
    result = {"values": values, "peak": peak_bytes(job.device), "losses": losses}
    if job.side == "sat":
        result["operations"] = _operations_per_token(side.model, job)
    return result | {"trained": sum(parameter.numel() for parameter in trained)}


def _operations_per_token(model, job):
    """Count two for each weight in each of the three matmuls, and the unmasked half of attention."""
    weights = sum(p.numel() for name, p in model.named_parameters() if p.dim() == 2 and "position_emb" not in name)
    return 6 * weights + 6 * model.config.num_layers * model.config.hidden_size * job.length


def bandwidth(job):
    measure = limits.bandwidth_probe(job.device)
    return {"values": [measure() for _ in _turns(job)]}


def matrix_rate(job):
    measure = limits.matrix_rate_probe(job.device, getattr(torch, job.dtype))
    _wait()  # as `train` does
    return {"values": [measure() for _ in _turns(job)]}


@torch.no_grad()
def judge(job):
    """For each run of tokens, return how far its worst choice fell below the best logit of transformers in fp32."""
    side, gaps = sides.load(job), {}
    for name, tokens in json.loads(Path(job.data).read_text()).items():
        ids = torch.tensor(tokens, device=job.device)
        logits = side.logits(ids)[:, job.length - 1 : -1]
        logits[..., side.model.config.eos_token_id] = -torch.inf
        gaps[name] = float((logits.amax(-1) - logits.gather(-1, ids[:, job.length :, None])[..., 0]).max())
    return gaps


@torch.no_grad()
def perplexity(job):
    """Score up to 2,048 tokens as four rows, `job.length` positions at a time. One at a time is what decoding does."""
    side, losses = sides.load(job), []
    from sat import KVCache

    ids = side.encode(Path(job.data).read_text("utf-8")[:20000])[:2048]
    ids = torch.tensor(ids[: len(ids) // 4 * 4], device=job.device).view(4, -1)
    cache = KVCache()
    for piece, targets in zip(ids[:, :-1].split(job.length, 1), ids[:, 1:].split(job.length, 1), strict=True):
        logits = side.model(piece.contiguous(), kv_cache=cache)[0]
        losses.append(F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none"))
    return math.exp(torch.cat(losses).mean())


def describe(job):
    name = "" if job.device == "cpu" else f"{torch.get_device_module(job.device).get_device_name()}; "
    return {"threads": torch.get_num_threads(), "text": name + machine("transformers")}


if __name__ == "__main__":
    asked = Job(**json.loads(sys.argv[1]))
    works = (start, decode, outside_matmuls, train, bandwidth, matrix_rate, judge, perplexity, describe)
    print("\n" + json.dumps({work.__name__: work for work in works}[asked.kind](asked)))
