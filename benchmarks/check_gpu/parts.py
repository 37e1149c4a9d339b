"""The parts that put sat beside transformers. As a program, this runs one of them."""

import gc
import platform
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F

from benchmarks.check_gpu.__main__ import NO_GPU
from benchmarks.check_gpu.weights import SIZES, Size, write_random_model
from benchmarks.speed import sides
from benchmarks.speed.job import Job
from benchmarks.speed.limits import timed

SIDES = ("sat", "transformers")
PACKAGES = ("transformers", "huggingface_hub", "tokenizers", "safetensors", "numpy", "triton", "deepspeed")
TRAIN_BATCH = 4
#: Timed runs, of which the median counts.
REPEATS = 3


@dataclass
class Measurement:
    #: The median of the timed runs.
    seconds: float
    warm_up_seconds: float
    #: The most bytes of tensors on the GPU during the timed runs, weights included. None on the CPU.
    peak: int | None
    #: What each run returned, the warm-up's first.
    outputs: list


class Check:
    def __init__(self, device: str, size: Size, scratch: Path):
        self.device, self.size, self.scratch = device, size, scratch
        self.failures = []
        #: Bytes on the GPU before the latest model was loaded, which do not count towards its peak.
        self.held_before = 0

    # The parts

    def machine(self):
        self.say(f"Python {platform.python_version()} at {sys.executable}; torch {torch.__version__}")
        self.say(", ".join(f"{name} {installed_version(name)}" for name in PACKAGES))
        if self.device == "cpu":
            self.say("Device: the CPU. This checks the command, and its figures say nothing of speed.")
            return
        if not torch.cuda.is_available():
            self.say("torch sees no CUDA device.")
            sys.exit(NO_GPU)
        free, total = torch.cuda.mem_get_info()
        self.say(
            f"Device: {torch.cuda.get_device_name()} (1 of {torch.cuda.device_count()}), CUDA {torch.version.cuda}, "
            f"{free / 1e9:.0f} of {total / 1e9:.0f} GB free"
        )

    @torch.no_grad()
    def agreement(self):
        """transformers in fp32 is the reference. In bf16, sat may stray from it twice as far as transformers does."""
        ids = self.random_ids(2, self.size.prompt_length)
        expected_logits, expected_loss = self.logits_and_loss("transformers", "float32", ids)

        logits, loss = self.logits_and_loss("sat", "float32", ids)
        error = relative_error(logits, expected_logits)
        self.expect(error <= 1e-3, f"Logits, fp32: sat is {error:.1e} from transformers (at most 1e-3)")
        self.expect_close("Loss, fp32", loss, expected_loss, 1e-4)

        errors, losses = {}, {}
        for side in SIDES:
            logits, losses[side] = self.logits_and_loss(side, "bfloat16", ids)
            errors[side] = relative_error(logits, expected_logits)
        ratio = errors["sat"] / errors["transformers"]
        self.expect(
            ratio <= 2,
            f"Logits, bf16, distance from fp32: sat {errors['sat']:.1e}, transformers {errors['transformers']:.1e}, "
            f"ratio {ratio:.2f} (at most 2)",
        )
        self.expect_close("Loss, bf16", losses["sat"], losses["transformers"], 1e-2)

    def decoding(self):
        for batch in (1, 16):
            self.compare_decoding(f"Decoding, batch {batch}", batch, compile=False)

    def compiled(self):
        self.compare_decoding("Compiled decoding, batch 1", 1, compile=True)

    def training(self):
        """AdamW steps on one batch, with fp32 weights under bf16 autocast, as `sat train bf16=true` takes them."""
        ids = self.random_ids(TRAIN_BATCH, self.size.train_length)
        title = f"Training step, {TRAIN_BATCH} x {self.size.train_length} tokens"
        found, gradient_norms = {}, {}
        for side in SIDES:
            found[side], gradient_norms[side] = self.train(side, ids)
            losses = " ".join(f"{loss:.3f}" for loss in found[side].outputs)
            print(f"  {side}: {found[side].seconds * 1000:.1f} ms a step; losses {losses}")
        self.compare(f"{title}, ms", {side: found[side].seconds * 1000 for side in SIDES})
        self.compare_peaks(title, found)

        losses, expected = (found[side].outputs for side in SIDES)
        self.expect_close("First loss", losses[0], expected[0], 1e-2)
        self.expect_close("First gradient norm", gradient_norms["sat"], gradient_norms["transformers"], 5e-2)
        self.expect_close(f"Fall in the loss over {len(losses)} steps", fall(losses), fall(expected), 0.1)

    # The work of one side. Its model lives only inside the method, so that one at a time is on the device.

    def load(self, side, kind, dtype="bfloat16", compile=False):
        folder = self.scratch / "model"
        if not folder.exists():
            count = write_random_model(self.size, self.device, folder)
            self.say(f"Model: a LLaMA of {count:,} random weights")
        gc.collect()  # a model has reference cycles, so the one before may still hold its memory
        if self.device == "cuda":
            ones = torch.ones(8, 8, device="cuda")
            F.linear(ones, ones)  # cuBLAS keeps a workspace from its first call on, which is neither side's
            self.held_before = torch.cuda.memory_allocated()
        return sides.load(Job(kind, side, str(folder), self.device, dtype, compile=compile, hooked=False))

    def logits_and_loss(self, side, dtype, ids):
        model = self.load(side, "decode", dtype)
        return model.logits(ids).float(), model.loss(ids).item()

    def decode(self, side, prompts, compile):
        model = self.load(side, "decode", compile=compile)
        # The warm-up is as long as the timed runs: some attention kernels are built anew for each length.
        # CUDA graphs are recorded in the run after the one that compiles.
        return self.measure(lambda: model.generate(prompts, self.size.new_tokens), warm_ups=2 if compile else 1)

    def train(self, side, ids):
        """Return the steps' measurement, and the norm of the first gradient."""
        model = self.load(side, "train")
        parameters = list(model.model.train().parameters())
        optimizer = torch.optim.AdamW(parameters, self.size.learning_rate, fused=True)

        def backward():
            with torch.autocast(self.device, torch.bfloat16):
                loss = model.loss(ids)
            loss.backward()
            return loss.detach()

        def step():
            loss = backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        backward()
        gradient_norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters]).item()
        optimizer.zero_grad()
        # The first step makes the optimizer's state, and in the second the allocator finds room beside it.
        return self.measure(step, warm_ups=2), gradient_norm

    def measure(self, work, warm_ups):
        warm_up_runs = [timed(work, self.device) for _ in range(warm_ups)]
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        runs = [timed(work, self.device) for _ in range(REPEATS)]
        return Measurement(
            seconds=median(seconds for seconds, _ in runs),
            warm_up_seconds=sum(seconds for seconds, _ in warm_up_runs),
            peak=torch.cuda.max_memory_allocated() - self.held_before if self.device == "cuda" else None,
            outputs=[output for _, output in warm_up_runs + runs],
        )

    def random_ids(self, batch, length):
        generator = torch.Generator().manual_seed(0)
        return torch.randint(3, self.size.config["vocab_size"], (batch, length), generator=generator).to(self.device)

    # Comparing the sides

    def compare_decoding(self, title, batch, compile):
        prompts = self.random_ids(batch, self.size.prompt_length)
        found, speeds = {}, {}
        for side in SIDES:
            found[side] = self.decode(side, prompts, compile)
            speeds[side] = batch * self.size.new_tokens / found[side].seconds
            print(f"  {side}: {speeds[side]:.1f} tokens/s, after {found[side].warm_up_seconds:.1f} s of warm-up")
        self.compare(f"{title}, tokens/s", speeds)
        if not compile:  # the memory that a CUDA graph works in is not counted as allocated
            self.compare_peaks(title, found)

        judge = self.load("transformers", "decode", "float32")
        gaps = {side: self.worst_choice(judge, found[side].outputs[-1]) for side in SIDES}
        self.expect(
            gaps["sat"] <= 0.5,
            f"{title}, worst token's gap to the best fp32 logit: sat {gaps['sat']:.2f}, "
            f"transformers {gaps['transformers']:.2f} standard deviations (at most 0.5)",
        )

    @torch.no_grad()
    def worst_choice(self, judge, tokens):
        """How far the worst new token's logit lies below the best one, in standard deviations of the logits.

        The sides may part at a near tie in bf16, so each is judged on its own text. A wrong token scores about 3 or 4.
        """
        prompt_length = self.size.prompt_length
        if tokens.size(1) != prompt_length + self.size.new_tokens:
            raise SystemExit(f"Decoding gave {tokens.size(1) - prompt_length} tokens, not {self.size.new_tokens}.")
        logits = judge.logits(tokens)[:, prompt_length - 1 : -1]
        spread = logits.std()
        logits[..., judge.model.config.eos_token_id] = -torch.inf  # neither side may stop early
        chosen = logits.gather(-1, tokens[:, prompt_length:, None])[..., 0]
        return ((logits.amax(-1) - chosen).max() / spread).item()

    def compare(self, title, figures):
        ratio = figures["sat"] / figures["transformers"]
        self.say(f"{title}: sat {figures['sat']:.1f}, transformers {figures['transformers']:.1f}, ratio {ratio:.2f}")

    def compare_peaks(self, title, found):
        if self.device == "cuda":
            self.compare(f"{title}, peak MB", {side: found[side].peak / 1e6 for side in SIDES})

    def expect_close(self, title, value, expected, tolerance):
        self.expect(
            abs(value - expected) <= tolerance * abs(expected),
            f"{title}: sat {value:.4f}, transformers {expected:.4f} (within {tolerance * 100:g}%)",
        )

    def expect(self, holds, line):
        """A wrong result fails the part, but only at its end, so that the other figures still arrive."""
        self.say(f"{line}: {'ok' if holds else 'WRONG'}")
        if not holds:
            self.failures.append(line)

    def say(self, line):
        print(line, flush=True)
        with open(self.scratch / "results.txt", "a", encoding="utf-8") as results:
            print(line, file=results)


def installed_version(name):
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "absent"


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def fall(losses):
    return losses[0] - losses[-1]


def main(part, device, size, scratch):
    check = Check(device, SIZES[size], Path(scratch))
    getattr(check, part)()
    return 1 if check.failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
