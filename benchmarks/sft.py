"""Chat fine-tuning of SmolLM2-135M-Instruct beside TRL's SFTTrainer: the losses, the speed and the peak memory.

python benchmarks/sft.py DATA [COLUMN ...] [--quick] [--search]

DATA is the folder with pandalm_train.jsonl. Its exchanges are strung into chats of very unequal lengths. Every column
runs in a process of its own, trains all the weights with AdamW, and takes the same 8 chats in each step, with the same
labels. The first step is a warm-up, and is not timed.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from measure import machine, peak_bytes, run_python

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS_PER_STEP, LEARNING_RATE = 8, 2e-5
_NO_RECOMPUTE = {"activation_checkpointing": False}
_ONE_BY_ONE = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": CHATS_PER_STEP}
#: Each column's changes to its library's defaults. TRL's are bf16 autocast and recompute; sat's are fp32 and none.
COLUMNS = {
    "trl": {},
    "sat-like-trl": {"bf16": True, "checkpoint_activations": True},
    "trl-one-by-one": _NO_RECOMPUTE | _ONE_BY_ONE,
    "trl-one-by-one-fp32": _NO_RECOMPUTE | _ONE_BY_ONE | {"bf16": False},
    "sat-like-best": {"bf16": True},
    "sat": {},
}
#: The other settings of TRL that `--search` tries, which were slower than its two tuned columns above.
CANDIDATES = {
    "trl-no-recompute": _NO_RECOMPUTE,
    "trl-padding-free": _NO_RECOMPUTE | {"padding_free": True},
}


def write_chats(data, folder, count, seq_length):
    """Write chats of one to eight exchanges for sat, and the same as token ids with sat's labels for TRL."""
    from sat.data_utils import language_samples
    from sat.tokenization import get_tokenizer

    tokenizer, chance = get_tokenizer(tokenizer_type=MODEL), random.Random(0)
    pairs = [json.loads(line) for line in (data / "pandalm_train.jsonl").read_text("utf-8").splitlines()]
    answers = {pair["prompt"]: pair["chosen"] for pair in pairs if str(pair["chosen"]).strip()}
    chats = []
    while len(chats) < count:
        messages = []
        for prompt in chance.sample(sorted(answers), chance.choice([1, 1, 1, 1, 1, 2, 4, 8])):
            messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": answers[prompt]}]
        if len(tokenizer.apply_chat_template(messages, tokenize=True)) <= seq_length:  # so that neither side cuts one
            chats.append({"messages": messages})
    (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    options = {"seq_length": seq_length, "vocab_size": len(tokenizer), "tokenizer": tokenizer, "cache_dir": folder}
    samples = language_samples(folder / "chats.jsonl", **options)
    records = [{name: values.tolist() for name, values in sample.items()} for sample in samples]
    (folder / "ids.json").write_text(json.dumps(records))
    return records


def train_sat(folder, steps, settings):
    import sat

    losses = []
    config = {"model": MODEL, "train_data": str(folder / "chats.jsonl"), "batch_size": CHATS_PER_STEP, "shuffle": False}
    config |= {"train_iters": steps, "lr": LEARNING_RATE, "lr_decay_style": "constant", "warmup": 0, "weight_decay": 0}

    class Losses(sat.training.Callback):
        def on_log(self, state):
            losses.append(state.metrics["loss"])

    sat.train(config | {"log_interval": 1, "device": "cpu"} | settings, callbacks=[Losses()])
    return losses, settings.get("bf16", False), settings.get("checkpoint_activations", False)


def train_trl(folder, steps, settings):
    import datasets
    import trl

    fixed = {"max_steps": steps, "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "logging_steps": 1}
    fixed |= {"train_sampling_strategy": "sequential", "save_strategy": "no", "use_cpu": True, "report_to": "none"}
    config = trl.SFTConfig(str(folder / "trl"), **fixed | settings)
    dataset = datasets.Dataset.from_list(json.loads((folder / "ids.json").read_text()))
    trainer = trl.SFTTrainer(MODEL, config, train_dataset=dataset)
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return losses, config.bf16, config.activation_checkpointing


def measure_column(name, folder, steps):
    """Train one column in this process. Both libraries are timed alike, from one optimizer step to the next."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    times = []
    register_optimizer_step_post_hook(lambda *_: times.append((time.perf_counter(), time.process_time())))
    train = train_trl if name.startswith("trl") else train_sat
    losses, is_bf16, recomputes = train(folder, steps, (COLUMNS | CANDIDATES)[name])
    assert len(times) == len(losses) == steps
    seconds, cpu_seconds = (last - first for first, last in zip(times[0], times[-1], strict=True))
    result = {"losses": losses, "bf16": is_bf16, "recomputes": recomputes, "bytes": peak_bytes()}
    print("\n" + json.dumps(result | {"seconds": seconds, "cpu_seconds": cpu_seconds}))


def report(results, trained_tokens):
    rows = {
        "Precision": lambda result: "bf16 autocast" if result["bf16"] else "fp32",
        "Recompute": lambda result: "yes" if result["recomputes"] else "no",
        "Loss at the first step": lambda result: f"{result['losses'][0]:.4f}",
        "Loss at the last step": lambda result: f"{result['losses'][-1]:.4f}",
        "Trained tokens a second": lambda result: f"{trained_tokens / result['seconds']:.1f}",
        "The same, by CPU time": lambda result: f"{trained_tokens / result['cpu_seconds']:.1f}",
        "Peak memory, GB": lambda result: f"{result['bytes'] / 1e9:.2f}",
    }
    if "trl" in results:
        rows["Speed, to trl's"] = lambda result: f"{results['trl']['seconds'] / result['seconds']:.2f}x"
        rows["Memory, to trl's"] = lambda result: f"{result['bytes'] / results['trl']['bytes']:.2f}"
    if of_trl := [name for name in results if name.startswith("trl")]:
        best = min(of_trl, key=lambda name: results[name]["seconds"])
        rows[f"Speed, to TRL's best ({best})"] = lambda result: f"{results[best]['seconds'] / result['seconds']:.2f}x"
    print("", *results, sep=" | ")
    for title, show in rows.items():
        print(title, *map(show, results.values()), sep=" | ")
    for name in results:
        print(f"{name}: {(COLUMNS | CANDIDATES)[name] or 'the defaults'}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="COLUMN", help=f"default: {', '.join(COLUMNS)}")
    parser.add_argument("--quick", action="store_true", help="two steps on short chats, to see that it runs")
    parser.add_argument("--search", action="store_true", help=f"also run {', '.join(CANDIDATES)}")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    steps, seq_length = (2, 160) if args.quick else (3, 768)
    if args.worker:
        measure_column(args.names[0], args.data, steps)
        return

    print(machine("transformers", "trl"))
    with tempfile.TemporaryDirectory() as folder:
        records = write_chats(args.data, Path(folder), steps * CHATS_PER_STEP, seq_length)
        lengths = sorted(len(record["input_ids"]) for record in records)
        trained_tokens = sum(label != -100 for record in records[CHATS_PER_STEP:] for label in record["labels"][1:])
        print(
            f"{len(records)} chats of {lengths[0]} to {lengths[-1]} tokens, with a median of "
            f"{lengths[len(lengths) // 2]}. The timed steps train on {trained_tokens:,} tokens.",
            flush=True,
        )
        results = {}
        for name in [*(args.names or COLUMNS), *(CANDIDATES if args.search else ())]:
            worker = [__file__, folder, name, "--worker", *(["--quick"] if args.quick else [])]
            results[name] = run_python(*worker, env={"SAT_HOME": folder}).result
    report(results, trained_tokens)
    first_losses = [result["losses"][0] for result in results.values()]
    if max(first_losses) > 1.01 * min(first_losses):  # bf16 accounts for less
        raise SystemExit("The first losses differ by over 1%, so the columns did not do the same work.")


if __name__ == "__main__":
    main()
