"""PPO on distilgpt2 beside TRL with the same settings: reward for the episodes and the KL, speed, and peak memory.

python benchmarks/ppo.py SST2/train.tsv [--episodes 768] [--seed 0]

It needs trl==1.12.0, the last release with a PPO trainer. Each side runs in a fresh process.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

from measure import machine, run_python

POLICY, JUDGE = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH, EPOCHS, RATE, KL_COEF, PROMPT, RESPONSE = 32, 2, 3e-5, 0.02, 4, 16
SIDES = {"trl": "TRL", "separate": "sat, separate models", "shared": "sat, the default roles and rate"}


def with_sat(args, sentences, scratch):
    import sat

    (scratch / "prompts.txt").write_text("\n".join(sentences), "utf-8")
    config = {"task": "ppo", "model": POLICY, "reward": JUDGE, "train_data": scratch / "prompts.txt", "seed": args.seed}
    config |= {"prompt_length": PROMPT, "max_new_tokens": RESPONSE, "kl_coef": KL_COEF, "lr_decay_style": "constant"}
    config |= {"num_rollouts": BATCH, "batch_size": BATCH, "ppo_epochs": EPOCHS, "train_iters": args.episodes // BATCH}
    config |= {"roles": "separate", "lr": RATE, "adam_eps": 1e-8, "clip_grad": 0} if args.side == "separate" else {}
    sat.train(config | {"save": scratch / "run", "samples": 0, "tensorboard": False, "device": args.device})
    lines = [json.loads(line) for line in (scratch / "run/metrics.jsonl").read_text().splitlines()]
    return [(line["reward"], line["kl"]) for line in lines], sum(BATCH / line["samples_per_second"] for line in lines)


def with_trl(args, sentences, scratch):
    import torch
    import transformers
    from datasets import Dataset
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(POLICY, padding_side="left")
    tokenizer.pad_token_id = 188  # TRL knows padding by its id, so it must be one that is never sampled: a NUL byte

    class Judge(torch.nn.Module):
        """TRL takes only a backbone with a head, over the policy's tokens. This has that shape."""

        base_model_prefix = "read"

        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModelForSequenceClassification.from_pretrained(JUDGE)
            self.tokenizer, self.score = transformers.AutoTokenizer.from_pretrained(JUDGE), torch.nn.Identity()

        def read(self, input_ids, attention_mask, **_):
            rows = [row[real.bool()] for row, real in zip(input_ids, attention_mask, strict=True)]
            texts = tokenizer.batch_decode(rows, skip_special_tokens=True)
            logits = self.model(**self.tokenizer(texts, padding=True, return_tensors="pt").to(input_ids.device)).logits
            return SimpleNamespace(hidden_states=[logits.softmax(-1)[:, None, 1:].expand(-1, input_ids.size(1), 1)])

    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(POLICY) for _ in range(2))
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(POLICY, num_labels=1)
    torch.nn.init.zeros_(critic.score.weight)
    prompts = Dataset.from_dict({"input_ids": [row[:PROMPT] for row in tokenizer(sentences)["input_ids"]]})
    settings = {"per_device_train_batch_size": BATCH, "num_ppo_epochs": EPOCHS, "total_episodes": args.episodes}
    settings |= {"learning_rate": RATE, "lr_scheduler_type": "constant", "kl_coef": KL_COEF, "seed": args.seed}
    settings |= {"response_length": RESPONSE, "temperature": 1.0, "stop_token": "eos", "num_sample_generations": 0}
    settings |= {"bf16": False, "gradient_checkpointing": False, "use_cpu": args.device == "cpu", "logging_steps": 1}
    config = PPOConfig(output_dir=str(scratch), save_strategy="no", report_to=[], **settings)
    trainer = PPOTrainer(config, tokenizer, policy, reference, Judge(), prompts, critic, eval_dataset=prompts)
    start = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - start
    return [(line["objective/scores"], line["objective/kl"]) for line in trainer.state.log_history], seconds


def work(args):
    import resource

    import torch

    sentences = [line.split("\t")[0] for line in Path(args.sentences).read_text("utf-8").splitlines()[1:]]
    with tempfile.TemporaryDirectory() as scratch:
        rounds, seconds = (with_trl if args.side == "trl" else with_sat)(args, sentences, Path(scratch))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = resident if args.device == "cpu" else torch.accelerator.max_memory_allocated()
    print("\n" + json.dumps({"rounds": rounds, "seconds": seconds, "peak": peak}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", help="a TSV file with a header, and a sentence in the first column")
    parser.add_argument("--episodes", type=int, default=768)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        return work(args)
    print(machine("transformers", "trl"))
    print(
        "\n| Side | Reward, first 4 rounds | Last 4 | KL, last 4 | Episodes a second | Peak MB |\n" + "|---" * 6 + "|"
    )
    for side in args.sides:
        shared = [f"--{key}={getattr(args, key)}" for key in ("episodes", "seed", "device")]
        result = run_python(__file__, args.sentences, "--side", side, *shared).result
        rewards, kls = zip(*result["rounds"], strict=True)
        print(
            f"| {SIDES[side]} | {mean(rewards[:4]):.2f} | {mean(rewards[-4:]):.2f} | {mean(kls[-4:]):.1f} | "
            f"{args.episodes / result['seconds']:.1f} | {result['peak'] / 1e6:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
