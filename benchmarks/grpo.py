"""GRPO on SmolLM2-135M-Instruct and generated arithmetic: what it learns, and its speed beside TRL's GRPOTrainer.

python benchmarks/grpo.py learn [--seeds 1 2 3] [--steering]
python benchmarks/grpo.py speed

`learn` trains examples/configs/grpo-arithmetic.yaml, and then answers held-out problems, greedily and by sampling.
`speed` gives both libraries the same settings and a process each. The first round is a warm-up, and is not timed.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import yaml

from measure import machine, peak_bytes, run_python

EXAMPLES = Path(__file__).parents[1] / "examples"
CONFIG = yaml.safe_load((EXAMPLES / "configs/grpo-arithmetic.yaml").read_text())
EPISODES, GROUP, MICRO_BATCH, RANK = 64, 8, 16, 8
#: Enough tokens for most of the untrained model's wordy answers to end.
ROOMY = 96
#: TRL's own defaults are bf16 autocast and recompute. The same settings on both sides are fp32 and none.
SIDES = {
    "sat": {},
    "trl": {"bf16": False, "activation_checkpointing": False},
    "trl-defaults": {},
}


def chat(record):
    return [{"role": "user", "content": record["question"]}]


def share_right(model, shown, **options):
    """Return the share of right answers to the held-out problems, and print `shown` of them."""
    from sat.data_utils.generated_prompts import arithmetic
    from sat.rlhf import numeric_match

    records = arithmetic((0.8, 1))
    texts = model.generate(list(map(chat, records)), **{"max_new_tokens": CONFIG["max_new_tokens"]} | options)
    right = numeric_match([], texts, [record["answer"] for record in records])
    for row in range(0, len(records), 5)[:shown]:
        print(f"  {records[row]['question']} -> {texts[row]!r} {'right' if right[row] else 'WRONG'}")
    return sum(right) / len(right)


def accuracy(model, shown):
    return f"{share_right(model, shown):.1%} greedy, {share_right(model, 0, temperature=1.0, seed=0):.1%} sampled"


def learn(args):
    import sat

    if not args.skip_untrained:
        model = sat.AutoModel.from_pretrained(CONFIG["model"])[0]
        print(f"untrained: {accuracy(model, args.show)}", flush=True)
        print(
            f"untrained, with {ROOMY} tokens: {share_right(model, args.show, max_new_tokens=ROOMY):.1%} greedy",
            flush=True,
        )
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as folder:
            began, changes = time.perf_counter(), {"seed": seed, "save": f"{folder}/run"}
            if args.steering:
                sys.path.insert(0, str(EXAMPLES))
                from steering_by_reward import train

                model = train(**changes)
            else:
                model = sat.train(CONFIG | changes)
            minutes = (time.perf_counter() - began) / 60
        print(f"seed {seed}, after {minutes:.1f} minutes: {accuracy(model, args.show)}", flush=True)


def train_sat(rounds, reward, folder, settings):
    import sat

    config = {key: CONFIG[key] for key in ("task", "model", "train_data", "max_new_tokens")}
    config |= {"train_iters": rounds, "num_rollouts": EPISODES, "num_generations": GROUP, "lora_rank": RANK}
    config |= {"batch_size": MICRO_BATCH, "gradient_accumulation_steps": EPISODES // MICRO_BATCH}
    sat.train(config | {"drop_groups": False, "lr": 1e-6, "device": "cpu"} | settings, reward=reward)


def train_trl(rounds, reward, folder, settings):
    import datasets
    import peft
    import trl

    from sat.data_utils.generated_prompts import arithmetic

    def as_in_trl(prompts, completions, answer, **_):
        return reward(prompts, [completion[0]["content"] for completion in completions], answer)

    config = {"max_steps": rounds, "learning_rate": 1e-6, "num_generations": GROUP, "epsilon_high": 0.28}
    config |= {"per_device_train_batch_size": MICRO_BATCH, "gradient_accumulation_steps": EPISODES // MICRO_BATCH}
    config |= {"max_completion_length": CONFIG["max_new_tokens"], "save_strategy": "no", "report_to": "none"}
    trl.GRPOTrainer(
        CONFIG["model"],
        as_in_trl,
        trl.GRPOConfig(folder, use_cpu=True, **config | settings),
        datasets.Dataset.from_list([{"prompt": chat(row), "answer": row["answer"]} for row in arithmetic((0, 1))]),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
    ).train()


def measure_side(side, rounds):
    """Train in this process. Both libraries are timed alike, from one optimizer step to the next."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from sat.rlhf import numeric_match

    times, lengths = [], []

    def reward(prompts, responses, answer):
        lengths.extend(map(len, responses))
        return list(map(float, numeric_match(prompts, responses, answer)))

    register_optimizer_step_post_hook(lambda *_: times.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as folder:
        (train_sat if side == "sat" else train_trl)(rounds, reward, folder, SIDES[side])
    if len(times) != rounds or len(lengths) != rounds * EPISODES:
        raise SystemExit(f"{side} made {len(times)} updates from {len(lengths)} episodes.")
    rate = EPISODES * (rounds - 1) / (times[-1] - times[0])
    print("\n" + json.dumps({"rate": rate, "bytes": peak_bytes(), "characters": sum(lengths) / len(lengths)}))


def speed(args):
    print(machine("transformers", "trl"))
    results = {}
    for side in args.sides:
        own = results[side] = run_python(__file__, "worker", "--sides", side, "--rounds", args.rounds).result
        ours = results[args.sides[0]]
        print(
            f"{side}: {own['rate']:.2f} episodes a second, of {own['characters']:.0f} characters; peak "
            f"{own['bytes'] / 1e9:.2f} GB. {args.sides[0]} is {ours['rate'] / own['rate']:.2f}x as fast, in "
            f"{ours['bytes'] / own['bytes']:.2f} of the memory.",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["learn", "speed", "worker"], metavar="learn|speed")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--steering", action="store_true", help="train one vector, as examples/steering_by_reward.py")
    parser.add_argument("--skip-untrained", action="store_true")
    parser.add_argument("--show", type=int, default=12, help="held-out answers to print")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.what == "worker":
        measure_side(args.sides[0], args.rounds)
    else:
        (learn if args.what == "learn" else speed)(args)


if __name__ == "__main__":
    main()
