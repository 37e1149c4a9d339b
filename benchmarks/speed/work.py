"""The work of one fresh process. It prints its figures as a line of JSON."""

import json
import math
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.measure import machine, peak_bytes
from benchmarks.speed import limits, sides
from benchmarks.speed.job import PROMPT, WAITING, Job


def _prompts(side, job):
    text = (side.encode(PROMPT) * (job.length + job.batch))[: job.length + job.batch]
    return torch.tensor([text[i : i + job.length] for i in range(job.batch)], device=job.device)


def _timed_in_turn(function, job):
    print(f"\n{WAITING}", flush=True)
    sys.stdin.readline()
    return limits.timed(function, job.device)


def start(job):
    side = sides.load(job)
    tokens = side.generate(_prompts(side, job), 1).tolist()
    return {"at": time.time(), "tokens": tokens, "peak": peak_bytes()}


def decode(job):
    side = sides.load(job)
    ids = _prompts(side, job)
    cold = limits.timed(lambda: side.generate(ids, job.new_tokens if job.compile else 3), job.device)[0]
    runs = [_timed_in_turn(lambda: side.generate(ids, job.new_tokens), job) for _ in range(job.repeats)]
    if runs[0][1].shape != (job.batch, job.length + job.new_tokens):
        raise SystemExit(f"{job} stopped early.")
    result = {"values": [job.batch * job.new_tokens / seconds for seconds, _ in runs], "peak": peak_bytes(job.device)}
    if job.side == "sat" and job.batch == 1 and not job.draft:
        tensors = {t.data_ptr(): t.nbytes for name, t in side.model.state_dict().items() if "position_emb" not in name}
        result["limit"] = limits.bandwidth(job.device) / sum(tensors.values())
    return result | {"cold": cold - runs[0][0] if job.compile else None, "tokens": runs[0][1].tolist()}


def train(job):
    """AdamW steps on one batch. BERT and ViT get the same plain cross-entropy on both sides."""
    side, generator = sides.load(job), torch.Generator().manual_seed(0)
    is_vit, is_causal = "vit" in job.model, not ("vit" in job.model or "bert" in job.model)
    labels = torch.randint(1000, (job.batch,) if is_vit else (job.batch, job.length), generator=generator)
    inputs = torch.randn(job.batch, 3, 224, 224, generator=generator) if is_vit else labels
    inputs, labels = inputs.to(job.device), labels.to(job.device)
    trained = [parameter for parameter in side.model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)

    def step():
        with torch.autocast(job.device, getattr(torch, job.dtype), enabled=job.dtype != "float32"):
            loss = (
                side.loss(inputs)
                if is_causal
                else F.cross_entropy(side.logits(inputs).flatten(0, -2), labels.flatten())
            )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    with torch.no_grad():  # the sides draw different dropout, so they are compared without it
        undropped = [side.loss(inputs[:1, :32]).item()] if job.dropout else None
    side.model.train()
    seconds, losses = zip(
        limits.timed(step, job.device), *(_timed_in_turn(step, job) for _ in range(job.repeats)), strict=True
    )
    result = {"values": [labels.numel() / s for s in seconds[1:]], "peak": peak_bytes(job.device)}
    if job.side == "sat" and is_causal:
        rate = limits.matrix_rate(job.device, getattr(torch, job.dtype))
        result["limit"] = rate / _operations_per_token(side.model, job)
    cold = seconds[0] - seconds[1] if job.compile else None
    if not (all(map(math.isfinite, losses)) and losses[-1] < losses[0]):
        raise SystemExit(f"{job} does not learn its batch: the losses are {losses}.")
    return result | {"cold": cold, "losses": undropped or losses, "trained": sum(p.numel() for p in trained)}


def _operations_per_token(model, job):
    """Two for each weight in each product, and the unmasked half of attention. Frozen weights need one product less."""
    weights = sum(p.numel() for name, p in model.named_parameters() if p.dim() == 2 and "position_emb" not in name)
    return (4 if job.lora else 6) * weights + 6 * model.config.num_layers * model.config.hidden_size * job.length


@torch.no_grad()
def judge(job):
    """For each run of tokens, how far its worst choice fell below the best logit of transformers in fp32."""
    side, gaps = sides.load(job), {}
    for name, tokens in json.loads(Path(job.data).read_text()).items():
        ids = torch.tensor(tokens, device=job.device)
        logits = side.logits(ids)[:, job.length - 1 : -1]
        logits[..., side.model.generation_config.eos_token_id] = -torch.inf
        gaps[name] = float((logits.amax(-1) - logits.gather(-1, ids[:, job.length :, None])[..., 0]).max())
    return gaps


@torch.no_grad()
def perplexity(job):
    """In pieces of 16 tokens through the cache, so that quantised weights take the kernel that decoding takes."""
    from sat import KVCache

    side, losses = sides.load(job), []
    ids = torch.tensor(side.encode(Path(job.data).read_text("utf-8")[:20000])[:2048], device=job.device)
    for window in ids.split(512):
        cache, pieces = KVCache(), window.split(16 if job.bits == 8 else 512)
        logits = torch.cat([side.model(piece[None], kv_cache=cache)[0][0] for piece in pieces])
        losses.append(F.cross_entropy(logits[:-1].float(), window[1:], reduction="none"))
    return math.exp(torch.cat(losses).mean())


def describe(job):
    name = "" if job.device == "cpu" else f"{torch.get_device_module(job.device).get_device_name()}; "
    rates = [limits.matrix_rate(job.device, dtype) / 1e9 for dtype in (torch.float32, torch.bfloat16)]
    return {
        "threads": torch.get_num_threads(),
        "text": f"{name}{machine('transformers', 'peft')}. Reads {limits.bandwidth(job.device) / 1e9:.1f} GB/s; "
        f"best matrix rate {rates[0]:.0f} GFLOP/s for fp32, {rates[1]:.0f} for bf16.",
    }


if __name__ == "__main__":
    asked = Job(**json.loads(sys.argv[1]))
    works = {work.__name__: work for work in (start, decode, train, judge, perplexity, describe)}
    print("\n" + json.dumps(works[asked.kind](asked)))
