"""What the memory-saving mixins save and cost in a LoRA step beside PEFT, each in a fresh process.

python benchmarks/mixins.py [--model gpt2] [--batch 4] [--length 512] [--device cuda]
"""

import argparse
import json
import time

from measure import machine, peak_bytes, run_python

#: Each case's further mixins, as a class name and its arguments.
CASES = {
    "PEFT": None,
    "PEFT, gradient checkpointing": None,
    "LoRA": [],
    "LoRA + recompute": [("RecomputeMixin", {})],
    "LoRA + serialized MLP": [("SerializedLinearMixin", {"targets": "mlp"})],
    "LoRA + serialized head": [("SerializedLinearMixin", {"targets": "lm_head"})],
    "LoRA + serialized attention, output": [("SerializedLinearMixin", {"targets": "attention", "mode": "output"})],
    "LoRA + serialized attention, rows": [("SerializedLinearMixin", {"targets": "attention", "mode": "rows"})],
    "LoRA + serialized attention, reduce": [("SerializedLinearMixin", {"targets": "attention", "mode": "reduce"})],
    "LoRA + serialized embedding": [("SerializedEmbeddingMixin", {})],
}


def build(args):
    """The model, without dropout, and its loss. Both sides adapt the two attention projections at rank 8."""
    if CASES[args.case] is None:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        base = AutoModelForCausalLM.from_pretrained(args.model, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
        if "checkpointing" in args.case:
            base.gradient_checkpointing_enable({"use_reentrant": False})
        config = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn", "attn.c_proj"], fan_in_fan_out=True)
        peer = get_peft_model(base, config).to(args.device)
        return peer, lambda ids: peer(ids, labels=ids, use_cache=False).loss
    from sat import AutoModel
    from sat.model import mixins

    dropouts = dict.fromkeys(("hidden_dropout", "attention_dropout", "embedding_dropout_prob"), 0.0)
    model, _ = AutoModel.from_pretrained(args.model, overwrite_args=dropouts, device=args.device)
    model.add_mixin("lora", mixins.LoraMixin(r=8, lora_alpha=16, split_fused=False))
    for name, options in CASES[args.case]:
        model.add_mixin(name, getattr(mixins, name)(**options))
    return model.train_only("lora"), model.loss


def work(args):
    import torch

    model, loss_of = build(args)
    trainable = [p for p in model.train().parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 1e-4, fused=True)
    ids = torch.randint(50257, (args.batch, args.length), generator=torch.Generator().manual_seed(0)).to(args.device)
    losses, seconds = [], []
    for _ in range(args.steps):
        start, loss = time.perf_counter(), loss_of(ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    peak = peak_bytes(args.device)
    print(
        json.dumps(
            {"loss": losses[0], "seconds": min(seconds), "peak": peak, "trainable": sum(p.numel() for p in trainable)}
        )
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--only", default="", help="run PEFT and the cases whose names hold this")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        return work(args)
    print(machine("transformers", "peft"))
    print("\n| Case | Peak MB | Of PEFT's | Seconds a step |\n|---|---|---|---|")
    shared, peer = [f"--{key}={getattr(args, key)}" for key in ("model", "device", "batch", "length", "steps")], None
    for case in [case for case in CASES if case == "PEFT" or args.only in case]:
        result = run_python(__file__, "--case", case, *shared).result
        peer = peer or result
        if abs(result["loss"] - peer["loss"]) > 1e-3 or result["trainable"] != peer["trainable"]:
            raise SystemExit(f"{case} does other work than PEFT: {result} against {peer}.")
        print(
            f"| {case} | {result['peak'] / 1e6:.0f} | {result['peak'] / peer['peak']:.2f} | {result['seconds']:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
