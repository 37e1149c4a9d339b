"""The pause that a save causes with `async_save`, as a ratio to that of a save that waits.

python benchmarks/async_save.py [--saves 4] [--layers 4] [--folder SCRATCH]

One run for each workload takes both kinds of save in turn, with the same tensors and the same disk. Each save begins
when the one before is committed. The pause is the time from the end of a step to the start of the next.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import sat
from measure import machine, spread
from sat.training import Callback, LanguageTask
from sat.training.savers import AsyncSaver, Saver

MODEL = {"model_class": "GPT2Model", "hidden_size": 512, "num_attention_heads": 8, "vocab_size": 32000}
RUN = {"task": "timed", "train_data": "generated:1000", "seq_length": 16, "batch_size": 1, "train_iters": 100_000}
RUN |= {"async_save": True, "keep_last": 1, "log_interval": 100_000, "tensorboard": False}
WORKLOADS = {"all weights": {}, "LoRA": {"mixins": {"lora": {"class": "LoraMixin"}}, "train_only": "lora"}}


class TimedTask(LanguageTask):
    name = "timed"
    step_began = 0.0

    def updates(self, batches):
        TimedTask.step_began = time.perf_counter()
        return super().updates(batches)


class Alternator(Callback):
    """Asks for a save whenever none is under way, and has every second one written while training waits."""

    def __init__(self, num_saves):
        self.num_saves, self.pauses = num_saves, {True: [], False: []}
        self.in_background, self.is_saving, self.asked_at = False, False, None

    def on_step_end(self, state):
        if self.asked_at is not None:
            self.pauses[self.in_background].append(TimedTask.step_began - self.asked_at)
            self.asked_at = None
        if self.is_saving:
            return
        if len(self.pauses[False]) > self.num_saves:
            state.stop()
            return
        self.in_background, self.is_saving = not self.in_background, True
        for name, method in BACKGROUND_METHODS.items():
            setattr(AsyncSaver, name, method if self.in_background else getattr(Saver, name))
        state.save()
        self.asked_at = time.perf_counter()

    def on_save(self, state):
        self.is_saving = False


BACKGROUND_METHODS = {"save": AsyncSaver.save, "committed": AsyncSaver.committed}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--saves", type=int, default=4, help="of each kind, after a first one")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--folder", help="where to save")
    args, rows = parser.parse_args(), []
    for name, settings in WORKLOADS.items():
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            alternator = Alternator(args.saves)
            model = MODEL | {"num_layers": args.layers}
            sat.train(RUN | settings | {"model": model, "save": folder}, callbacks=[alternator])
            size = sum(path.stat().st_size for path in Path(folder).rglob("*.safetensors"))
        (first, *background), (_, *waiting) = alternator.pauses[True], alternator.pauses[False]
        ratio = statistics.median(background) / statistics.median(waiting)
        figures = [f"{size / 1e6:.0f} MB", spread(waiting, 3), spread(background, 3), f"{ratio:.2f}", f"{first:.3f}"]
        rows.append(f"| {name} | {' | '.join(figures)} |")
    print(f"{machine('xxhash')}\nSeconds of pause:")
    print("| Trained | Checkpoint | Waiting | async_save | Ratio | First async_save |\n" + "|---" * 6 + "|")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
