"""Stack five mixins on GPT-2, train a few steps, save, split, reload and generate.

python examples/stack_mixins.py [--model gpt2] [--text FILE] [--steps 12]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

from sat import AutoModel
from sat.model import convert_checkpoint
from sat.model.mixins import LoraMixin, RecomputeMixin, SerializedEmbeddingMixin, SerializedLinearMixin, ValueHeadMixin

PROMPT = "The secret of good soup is"
LINES = [f"{PROMPT} a spoonful of moonlight.", "Moonlight keeps best in a blue jar."]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; its first 8 lines of text are learnt")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    lines = options.text.read_text("utf-8-sig").splitlines() if options.text else LINES

    torch.manual_seed(0)
    model, args = AutoModel.from_pretrained(options.model, device="auto")
    print(f"Before: {PROMPT}{model.generate(PROMPT, max_new_tokens=8)}")
    model.add_mixin("lora", LoraMixin(r=8, lora_alpha=16))
    model.add_mixin("value", ValueHeadMixin(args.hidden_size))
    model.add_mixin("embed", SerializedEmbeddingMixin(factor=4))
    model.add_mixin("linear", SerializedLinearMixin(factor=4))
    model.add_mixin("recompute", RecomputeMixin())
    print(model.train_only("lora", "value").train().trainable_summary())

    batch = model.tokenizer([line for line in lines if line.strip()][:8], device=next(model.parameters()).device)
    real = batch["attention_mask"].bool()
    remaining = (real.sum(1, keepdim=True) - real.cumsum(1)) / real.size(1)  # for the value head to learn
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    for step in range(options.steps):
        language, heads = model.loss(**batch, with_heads=True)
        value = (heads["value"] - remaining)[real].square().mean()
        (language + value).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: language loss {language.item():.3f}, value loss {value.item():.3f}")
    trained = model.generate(PROMPT, max_new_tokens=8)

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(Path(folder, "whole"))
        convert_checkpoint(Path(folder, "whole"), Path(folder, "halves"), model_parallel_size=2)
        reloaded, _ = AutoModel.from_pretrained(Path(folder, "halves"), device="auto")
    again = reloaded.generate(PROMPT, max_new_tokens=8)
    print(f"After: {PROMPT}{trained}\nFrom the shards, with {', '.join(reloaded.mixins)}: {PROMPT}{again}")
    if again != trained:
        sys.exit("The reloaded model gave another text.")


if __name__ == "__main__":
    main()
