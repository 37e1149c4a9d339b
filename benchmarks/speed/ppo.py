"""PPO on distilgpt2 beside TRL's, which needs trl==1.12.0, its last with a PPO trainer. The program runs one side."""

import argparse
import json
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

from benchmarks.measure import peak_bytes, run_python
from benchmarks.speed.job import ENV
from benchmarks.speed.report import Result
from benchmarks.speed.rows import TIMES, speedup

POLICY, JUDGE = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH, EPOCHS, RATE, KL_COEF, PROMPT, RESPONSE = 32, 2, 3e-5, 0.02, 4, 16
#: That of examples/configs/ppo-sentiment.yaml.
LORA_RATE = 1e-3


def compare(args):
    """Run the sides one after the other, and yield sat's speed with separate models and with one backbone."""
    runs = {}
    for side in ("trl", "separate", "shared"):
        count = args.episodes // 2 if side == "separate" else args.episodes
        options = [args.sentences, "--side", side, "--episodes", count, "--device", args.device]
        python = {"python": args.trl_python} if side == "trl" else {}
        runs[side] = run_python("-m", __name__, *options, env=ENV | {"THP_MEM_ALLOC_ENABLE": "1"}, **python).result
    rounds = len(runs["separate"]["rewards"])
    ours, theirs = (mean(runs[side]["rewards"][:rounds][-4:]) for side in ("separate", "trl"))
    if not abs(ours - theirs) < 0.2:  # they draw different samples, so this is a few times the noise
        raise SystemExit(f"PPO's reward is {ours}, and TRL's {theirs}.")
    rates = {side: {"values": [BATCH / seconds for seconds in run["seconds"]]} for side, run in runs.items()}
    yield speedup("PPO, separate models: speed over TRL", rates["separate"], rates["trl"], None, "episodes/s")
    goal = mean(runs["trl"]["rewards"][-4:])
    ours, theirs = _seconds_to(goal, runs["shared"]), _seconds_to(goal, runs["trl"])
    detail = f"{ours:.0f} to {theirs:.0f} s, for a reward of {goal:.2f}"
    yield Result("PPO, one backbone: speed to TRL's last reward", theirs / ours, TIMES, detail)


def _seconds_to(goal, run):
    """Return the time until the mean reward of four rounds reaches `goal`."""
    for end in range(min(4, len(run["rewards"])), len(run["rewards"]) + 1):
        if mean(run["rewards"][:end][-4:]) >= goal:
            return sum(run["seconds"][:end])
    return float("inf")


def with_sat(args, sentences, scratch):
    import sat

    (scratch / "prompts.txt").write_text("\n".join(sentences), "utf-8")
    config = {"task": "ppo", "model": POLICY, "reward": JUDGE, "train_data": scratch / "prompts.txt", "seed": args.seed}
    config |= {"prompt_length": PROMPT, "max_new_tokens": RESPONSE, "kl_coef": KL_COEF, "lr_decay_style": "constant"}
    config |= {"num_rollouts": BATCH, "batch_size": BATCH, "ppo_epochs": EPOCHS, "train_iters": args.episodes // BATCH}
    separate = {"roles": "separate", "lr": RATE, "adam_eps": 1e-8, "clip_grad": 0}
    config |= separate if args.side == "separate" else {"lr": LORA_RATE}
    sat.train(config | {"save": scratch / "run", "samples": 0, "tensorboard": False, "device": args.device})
    lines = [json.loads(line) for line in (scratch / "run/metrics.jsonl").read_text().splitlines()]
    return [(line["reward"], line["kl"], BATCH / line["samples_per_second"]) for line in lines]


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

    native = {"activation_function": "gelu_pytorch_tanh"}
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(POLICY, **native) for _ in range(2))
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(POLICY, num_labels=1, **native)
    torch.nn.init.zeros_(critic.score.weight)
    prompts = Dataset.from_dict({"input_ids": [row[:PROMPT] for row in tokenizer(sentences)["input_ids"]]})
    settings = {"per_device_train_batch_size": BATCH, "num_ppo_epochs": EPOCHS, "total_episodes": args.episodes}
    settings |= {"learning_rate": RATE, "lr_scheduler_type": "constant", "kl_coef": KL_COEF, "seed": args.seed}
    settings |= {"response_length": RESPONSE, "temperature": 1.0, "stop_token": "eos", "num_sample_generations": 0}
    settings |= {"bf16": False, "gradient_checkpointing": False, "use_cpu": args.device == "cpu", "logging_steps": 1}
    config = PPOConfig(output_dir=str(scratch), save_strategy="no", report_to=[], **settings)
    trainer = PPOTrainer(config, tokenizer, policy, reference, Judge(), prompts, critic, eval_dataset=prompts)
    times = [time.perf_counter()]

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_, **__):
            times.append(time.perf_counter())

    trainer.add_callback(Clock())
    trainer.train()
    rounds = zip(trainer.state.log_history, pairwise(times), strict=True)
    return [(line["objective/scores"], line["objective/kl"], end - start) for line, (start, end) in rounds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", help="a TSV file with a header, and a sentence in the first column")
    parser.add_argument("--side", choices=("trl", "separate", "shared"), required=True)
    parser.add_argument("--episodes", type=int, default=768)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    sentences = [line.split("\t")[0] for line in Path(args.sentences).read_text("utf-8").splitlines()[1:]]
    sentences *= -(-BATCH // len(sentences))
    with tempfile.TemporaryDirectory() as scratch:
        rounds = (with_trl if args.side == "trl" else with_sat)(args, sentences, Path(scratch))
    figures = dict(zip(("rewards", "kls", "seconds"), zip(*rounds, strict=True), strict=True))
    print("\n" + json.dumps(figures | {"peak": peak_bytes(args.device)}))


if __name__ == "__main__":
    main()
