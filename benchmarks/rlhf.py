"""Whether reward models, PPO and DPO learn: runs of `sat train`, judged afterwards on prompts that they never saw.

python benchmarks/rlhf.py DATA [RUN ...] [--save runs/rlhf]

DATA has sst2/{train,dev}.tsv, wikitext-2-raw/wiki.{valid,test}.raw and preferences/pandalm_{train,test}.jsonl.
A run that has finished is only judged again.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers

import sat
from measure import machine, run_python
from sat.data_utils import prompt_samples
from sat.evaluation import evaluate

CONFIGS = Path(__file__).parents[1] / "examples/configs"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMALL, LARGE = "distilbert/distilgpt2", "gpt2"


def runs(data, save):
    """For each run, its config and further settings."""
    pairs = [f"{part}_data={save}/sst2-{name}.jsonl" for part, name in (("train", "train"), ("valid", "dev"))]
    answers = [
        f"{part}_data={data}/preferences/pandalm_{name}.jsonl" for part, name in (("train", "train"), ("valid", "test"))
    ]
    return {
        **{f"seed-{seed}": ["ppo-sentiment", f"seed={seed}"] for seed in (1234, 1, 2)},
        "gpt2": ["ppo-sentiment", f"model={LARGE}", "train_iters=8"],
        "mixed": [
            "ppo-sentiment",
            f"ptx_data={data}/wikitext-2-raw/wiki.valid.raw",
            "ptx_batch_size=1",
            "text_length=64",
        ],
        "reward": ["reward", *pairs],
        "against-reward": ["ppo-sentiment", f"reward={save}/reward", "train_iters=8", "kl_coef=0.05"],
        "dpo": ["dpo", *pairs],
        "answers": ["reward", *answers, "seq_length=128", "response_prefix=' '"],
    }


def labelled(path):
    return [line.split("\t") for line in path.read_text("utf-8").splitlines()[1:]]


def write_pairs(data, save):
    """Each positive sentence against a negative one, in the files' order."""
    for name in ("train", "dev"):
        sides = [[text for text, label in labelled(data / f"sst2/{name}.tsv") if label == wanted] for wanted in "10"]
        records = [{"chosen": good, "rejected": bad} for good, bad in zip(*sides, strict=False)]
        (save / f"sst2-{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")


@torch.no_grad()
def judge(name, base, data):
    """The classifier and the reference run in transformers."""
    policy, reference = sat.AutoModel.from_pretrained(name)[0], transformers.AutoModelForCausalLM.from_pretrained(base)
    classify, tokenizer = transformers.pipeline("text-classification", JUDGE), policy.tokenizer
    own = [
        sample["prompt"] for sample in prompt_samples("generated", tokenizer=tokenizer, max_length=16, share=(0.8, 1))
    ]
    other = [tokenizer.decode(tokenizer.encode(text)[:4]) for text, _ in labelled(data / "sst2/dev.tsv")[:64]]
    batch = tokenizer(own + other, padding_side="left")
    ids = policy.generate(**batch, max_new_tokens=16, temperature=1.0, seed=0)
    start, texts = batch["input_ids"].size(1), tokenizer.batch_decode(ids, skip_special_tokens=True)
    is_end = ids[:, start:] == tokenizer.eos_token_id
    mask = torch.cat([batch["attention_mask"], is_end.cumsum(1) == is_end], 1)[: len(own)]
    positions, real, own_ids = (mask.cumsum(1) - 1).clamp(min=0), mask[:, start:], ids[: len(own)]
    logits = reference(own_ids, attention_mask=mask, position_ids=positions, logits_to_keep=real.size(1) + 1).logits
    theirs = -torch.nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1), own_ids[:, start:].flatten(), reduction="none"
    )
    theirs, ours = (
        (theirs.view_as(real) * real).sum(),
        policy.log_probs(own_ids, attention_mask=mask)[:, start - 1 :].sum(),
    )
    positive = torch.tensor([result["label"] == "POSITIVE" for result in classify(texts, batch_size=64)]).float()
    wikitext = evaluate(policy, data / "wikitext-2-raw/wiki.test.raw", window=256, limit=8).perplexity
    figures = (
        f"{positive[: len(own)].mean():.0%} | {(ours - theirs) / len(own):.1f} | {(-theirs / real.sum()).exp():.0f}"
    )
    return f"{figures} | {positive[len(own) :].mean():.0%} | {wikitext:.1f}", texts[: len(own) : 27]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="RUN", help=f"default: all, and {SMALL} as it is (untrained)")
    parser.add_argument("--save", type=Path, default=Path("runs/rlhf"))
    args = parser.parse_args()
    args.save.mkdir(parents=True, exist_ok=True)
    write_pairs(args.data, args.save)
    known = runs(args.data, args.save)
    print(machine("transformers"))
    print("Run | Minutes | Positive | KL | Samples' perplexity | Positive on SST-2's openings | WikiText")
    for name in args.names or ["untrained", *known]:
        folder, seconds = SMALL if name == "untrained" else args.save / name, 0
        if name != "untrained":
            config, *settings = known[name]
            seconds = run_python("-m", "sat", "train", CONFIGS / f"{config}.yaml", *settings, f"save={folder}").seconds
            last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
            if "val_accuracy" in last:
                right, longer = last["val_accuracy"], last["val_longer_accuracy"]
                print(f"{name}, {seconds / 60:.1f} minutes: {right:.1%} of the pairs; the longer side {longer:.1%}")
            if config == "reward":
                continue
        figures, texts = judge(folder, LARGE if name == "gpt2" else SMALL, args.data)
        print(f"{name} | {seconds / 60:.1f} | {figures}", *(f"    {text!r}" for text in texts), sep="\n", flush=True)


if __name__ == "__main__":
    main()
