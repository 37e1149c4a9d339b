"""Add a short convolution and a gated linear recurrence to GPT-2. Check them, train them, reload and decode.

python examples/recurrence.py [--model gpt2] [--steps 12]
"""

import argparse
import statistics
import sys
import tempfile
import time

import torch
from torch import nn

from sat import AutoModel, BaseMixin, KVCache, last_positions, layer_state, non_conflict
from sat.testing import check_mixin

PROMPT = "The secret of good soup is"
LINES = [f"{PROMPT} a spoonful of moonlight.", "Moonlight keeps best in a blue jar."]


class ShortConvolution(BaseMixin):
    """Each MLP also reads the last `k` positions. It starts at zero, so the model starts as it was."""

    cacheable = supports_packing = True

    def __init__(self, num_layers, hidden_size, k=4):
        super().__init__()
        self.kernels = nn.Parameter(torch.zeros(num_layers, k, hidden_size))

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        kernel = self.kernels[kw_args["layer_id"]]
        windows = last_positions(self, hidden_states, len(kernel), kw_args)
        return old_impl(hidden_states + (windows * kernel).sum(2), **kw_args)


class GatedRecurrence(BaseMixin):
    """Beside each attention runs h[t] = keep[t] * h[t - 1] + (1 - keep[t]) * value[t]. It starts at zero too."""

    cacheable = supports_packing = True

    def __init__(self, num_layers, hidden_size, state_size=32):
        super().__init__()
        self.reads = nn.ModuleList(nn.Linear(hidden_size, 2 * state_size) for _ in range(num_layers))
        self.writes = nn.Parameter(torch.zeros(num_layers, state_size, hidden_size))

    @non_conflict
    def attention_forward(self, hidden_states, mask, old_impl, **kw_args):
        layer, real, documents = kw_args["layer_id"], kw_args["real_tokens"], kw_args["document_ids"]
        gate, value = self.reads[layer](hidden_states).chunk(2, -1)
        keep = gate.sigmoid()
        if real is not None:  # padding leaves the state as it is
            keep = torch.where(real[..., None], keep, 1)
        new = (1 - keep) * value
        if documents is not None:  # a packed document starts with none
            keep = keep * (documents.diff(prepend=documents[:, :1]) == 0)[..., None]

        state = layer_state(self, kw_args)
        h = scan(keep, new, state.get("h", 0))
        state["h"] = h[:, -1:].clone()
        return old_impl(hidden_states, mask, **kw_args) + h @ self.writes[layer]


def scan(keep, new, start):
    """Every h[t] = keep[t] * h[t - 1] + new[t], in log2(length) rounds. Each round doubles the span that t covers."""
    span = 1
    while span < keep.size(1):
        new = torch.cat([new[:, :span], new[:, span:] + keep[:, span:] * new[:, :-span]], 1)
        keep = torch.cat([keep[:, :span], keep[:, span:] * keep[:, :-span]], 1)
        span *= 2
    return new + keep * start


def seconds_per_token(models, position, steps=24):
    """For each model, the median time of a cached step after so many tokens. They take turns, to share any noise."""
    caches, times = [KVCache() for _ in models], [[] for _ in models]
    tokens = torch.randint(1000, (1, position + steps))
    with torch.no_grad():
        for part in tokens.split([position, *[1] * steps], 1):
            for model, cache, own in zip(models, caches, times, strict=True):
                began = time.perf_counter()
                model(part, kv_cache=cache)[0][0, -1, 0].item()
                own.append(time.perf_counter() - began)
    return [statistics.median(own[1:]) for own in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()

    for mixin in (ShortConvolution, GatedRecurrence):
        check_mixin(lambda args, mixin=mixin: mixin(args.num_layers, args.hidden_size), tensor_parallel=True)
        print(f"{mixin.__name__} passes every check, on two ranks too.")

    torch.manual_seed(0)
    model, args = AutoModel.from_pretrained(options.model, device="auto")
    plain = model.fork()
    model.add_mixin("convolution", ShortConvolution(args.num_layers, args.hidden_size))
    model.add_mixin("recurrence", GatedRecurrence(args.num_layers, args.hidden_size))
    print(f"Before: {PROMPT}{model.generate(PROMPT, max_new_tokens=8)}")

    model.train_only("convolution", "recurrence").train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    for step in range(options.steps):
        loss = model.loss(**model.tokenizer(LINES))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.3f}")
    trained = model.eval().generate(PROMPT, max_new_tokens=8, use_cache=False)

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        reloaded, _ = AutoModel.from_pretrained(folder, device="auto")
        again = reloaded.generate(PROMPT, max_new_tokens=8)
    print(f"After: {PROMPT}{trained}\nReloaded, with the cache: {PROMPT}{again}")
    if again != trained:
        sys.exit("The reloaded model gave another text.")

    # The mixins' state has one size at any length. What still grows is the model's own attention.
    for position in (32, args.max_sequence_length - 32):
        without, with_both = seconds_per_token([plain, model], position)
        print(f"After {position} tokens a step takes {without * 1e3:.1f} ms, and {with_both * 1e3:.1f} ms with both.")


if __name__ == "__main__":
    main()
