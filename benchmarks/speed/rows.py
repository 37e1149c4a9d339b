"""The rows of the table. Each runs its sides in turns, in fresh processes, and checks that they agree."""

import json
import time
from pathlib import Path
from statistics import median

from benchmarks.speed.job import Job, in_turn
from benchmarks.speed.llama_cpp import LlamaCpp, type_of
from benchmarks.speed.report import Result

TIMES, SHARE = "{:.2f}x", "{:.0%}"
DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
#: How a row's title names each of sat's sides.
MODES = {"sat": "", "compiled": ", compiled"}
#: The hidden size at which a step's time is taken to be outside the matmuls. It leaves 1% of their arithmetic, but
#: their calls and their cost for each output stay in both versions' times, so a gain shows as smaller than it is.
NARROW = 8


def rate(side: dict) -> float:
    return median(side["values"])


def speedup(title: str, ours: dict, theirs: dict, at_least: float | None, unit: str = "tokens/s") -> Result:
    detail = f"{rate(ours):.1f} to {rate(theirs):.1f} {unit}"
    return Result(title, rate(ours) / rate(theirs), TIMES, detail, at_least=at_least)


class Rows:
    """Each public method measures one model, and yields `Result`s. Those that need a missing peer are left out."""

    def __init__(self, args, model: str, llama: LlamaCpp | None, scratch: Path):
        self.args, self.llama, self.scratch = args, llama, scratch
        self.decoding = Job("decode", model=model, device=args.device, new_tokens=args.new_tokens, repeats=args.repeats)
        self.narrow = self.decoding.but(width=NARROW, repeats=3 * args.repeats)
        self.step = self.decoding.but(kind="train", batch=4, length=args.length, repeats=min(2, args.repeats))

    def int8(self):
        job = self.decoding.but(bits=8)
        sides = self._decode({"sat": job} | self._compiled("int8", job) | self._llama(job))
        yield from self._over_llama("int8", job, sides, 1.5 if job.model == "gpt2" else 1)
        ours, exact = self._perplexity(job.but(length=1)), self._perplexity(job.but(bits=0, length=512))
        yield Result("int8: perplexity over fp32's", ours / exact, "{:.3f}x", f"{ours:.2f} to {exact:.2f}", None, 1.01)
        peak, imports, weights = (sides["sat"][name] / 1e6 for name in ("peak", "imports", "weights"))
        detail = f"peak {peak:.0f} MB, imports {imports:.0f}, weights {weights:.0f}"
        yield Result("int8: peak less imports, over the weights", (peak - imports) / weights, TIMES, detail, None, 1.3)

    def int4(self):
        job = self.decoding.but(bits=4)
        sides = self._decode({"sat": job, "int8": job.but(bits=8)} | self._llama(job))
        yield speedup("Decode, int4: speed over int8", sides["sat"], sides["int8"], 1.2)
        yield from self._over_llama("int4", job, sides, None)
        ours = self._perplexity(job.but(length=1))
        if self.args.baseline:  # which may have no kernel for decoding, and would then take minutes
            old = self._perplexity(job.but(length=512, checkout=self.args.baseline))
            title = "int4: perplexity over the baseline's"  # to three places: the same codes differ in the fourth
            yield Result(title, round(ours / old, 3), "{:.3f}x", f"{ours:.2f} to {old:.2f}", at_most=1)
        else:
            yield Result("int4: perplexity", ours, "{:.2f}", "through the decoding kernel")

    def fp32(self):
        return self._floats("fp32")

    def bf16(self):
        return self._floats("bf16")

    def batch16(self):
        job = self.decoding.but(batch=16, repeats=min(3, self.args.repeats))
        peers = {"eager": job.but(side="transformers")}
        if self.args.compile_peer != "never":
            peers["compiled"] = job.but(side="transformers", compile=True)
        sides = self._decode({"sat": job} | peers)
        best = max(peers, key=lambda name: rate(sides[name]))
        yield speedup("Decode, batch 16: speed over transformers", sides["sat"], sides[best], 2, f"tokens/s, {best}")

    def eager(self):
        """On a CPU, time the real model's steps and subtract its matmuls."""
        job = self.decoding.but(kind="outside_matmuls") if self.args.device == "cpu" else self.narrow
        return self._outside_matmuls("eager", job, 0.5)

    def compiled(self):
        """A compiled step's matmuls cannot be timed, so time the model at a hidden size of `NARROW`."""
        return self._outside_matmuls("compiled", self.narrow.but(compile=True), 0.25)

    def start(self):
        """Time from the end of `import torch` to the first token, in one process. Each library picks its own dtype."""
        job, runs = self.decoding.but(kind="start", dtype=None), {"sat": [], "transformers": []}
        for turn in range(self.args.repeats + 1):
            for side in runs if turn < 2 else ["sat"]:
                launched = time.time()
                runs[side].append(job.but(side=side).run() | {"launched": launched})
        if runs["sat"][0]["tokens"] != runs["transformers"][0]["tokens"]:
            raise SystemExit("The first tokens differ.")

        def seconds(side, since):  # the first run only brings the files into the page cache
            return median(run["first_token"] - run[since] for run in runs[side][1:])

        detail = f"{seconds('sat', 'launched'):.2f} s in all; transformers {seconds('transformers', 'launched'):.2f}"
        title = "Start-up to the first token, after `import torch`"
        yield Result(title, seconds("sat", "torch_imported"), "{:.2f} s", detail, at_most=0.6)

    def train_fp32(self):
        sides = self._train(self.step, {"limit": self.step.but(kind="matrix_rate")})
        ours, best = rate(sides["sat"]) * sides["sat"]["operations"] / 1e9, rate(sides["limit"]) / 1e9
        title = "Training step, fp32: share of the best matrix rate"
        yield Result(title, ours / best, SHARE, f"{ours:.0f} of {best:.0f} GFLOP/s", at_least=0.8)
        yield from self._training_results("fp32", sides, None)

    def train_bf16(self):
        return self._training_results("bf16", self._train(self.step.but(dtype="bfloat16"), {}), 1.3)

    def lora(self):
        if self.step.model == "gpt2":  # elsewhere PEFT adapts the query, key and value apart, which is other work
            sides = self._train(self.step.but(lora=True), {})
            yield speedup("LoRA step: speed over PEFT", sides["sat"], sides["peer"], None)

    # Decoding

    def _floats(self, name):
        job = self.decoding.but(dtype=DTYPES[name])
        ours = {"sat": job} | self._compiled(name, job)
        sides = self._decode(ours | {"limit": job.but(kind="bandwidth")} | self._llama(job))
        gigabytes, best = sides["sat"]["read"] / 1e9, rate(sides["limit"]) / 1e9
        for side in ours:
            step, with_prefill = gigabytes / median(sides[side]["steps"]), gigabytes * rate(sides[side])
            detail = f"{step:.1f} of {best:.1f} GB/s; {with_prefill / best:.0%} with the prefill"
            title = f"Decode, {name}{MODES[side]}: a step's share of the read bandwidth"
            yield Result(title, step / best, SHARE, detail, at_least=0.8)
        yield from self._over_llama(name, job, sides, 1)

    def _outside_matmuls(self, mode, job, at_most):
        """The baseline is eager in both rows: it stands for what a token cost before."""
        jobs = {"sat": job}
        if self.args.baseline:
            jobs["baseline"] = job.but(checkout=self.args.baseline, compile=False)
        sides = self._in_turn(jobs)
        times = {name: 1000 * median(side["steps"]) for name, side in sides.items()}
        title = f"A token's time outside the matmuls, {mode}"
        if not self.args.baseline:
            yield Result(title, times["sat"], "{:.2f} ms", f"at a hidden size of {job.width}" if job.width else "")
            return
        if sides["sat"]["tokens"] != sides["baseline"]["tokens"]:
            raise SystemExit(f"The baseline gives other tokens: {job}.")
        detail = f"{times['sat']:.2f} to {times['baseline']:.2f} ms"
        yield Result(
            f"{title}, over the eager baseline's", times["sat"] / times["baseline"], TIMES, detail, None, at_most
        )

    def _llama(self, job):
        return {"llama.cpp": job.but(side="llama.cpp")} if self.llama else {}

    def _compiled(self, name, job):
        return {"compiled": job.but(compile=True)} if name in self.args.also_compiled else {}

    def _over_llama(self, name, job, sides, at_least):
        for side in [side for side in MODES if side in sides]:
            if self.llama:
                title = f"Decode, {name}{MODES[side]}: speed over llama.cpp {type_of(job)}"
                yield speedup(title, sides[side], sides["llama.cpp"], at_least)
            else:
                yield Result(f"Decode, {name}{MODES[side]}", rate(sides[side]), "{:.1f}", "tokens/s")

    def _decode(self, jobs):
        """Run the sides, and check their tokens.

        Rounded models may part ways at a near tie, so each choice is judged after that side's own earlier ones.
        """
        sides = self._in_turn(jobs)
        file = self.scratch / "tokens.json"
        file.write_text(json.dumps({name: side["tokens"] for name, side in sides.items() if "tokens" in side}))
        gaps = self.decoding.but(kind="judge", side="transformers", data=str(file)).run()
        for name, gap in gaps.items():
            # GPT-2's logits lie near -100, where bf16 counts in halves. llama.cpp keeps keys and GELU in fp16.
            job = jobs[name]
            is_rounded = job.bits or job.dtype != "float32" or job.side == "llama.cpp"
            if not gap <= (4 if job.bits == 4 else 2 if is_rounded else 0.01):
                raise SystemExit(f"{name} chose a token {gap:.2f} below the best logit: {job}.")
        return sides

    def _perplexity(self, job):
        return job.but(kind="perplexity", data=self.args.text).run()

    # Training

    def _train(self, job, others):
        """Run sat and its peer, and check their losses. `sides["peer"]` is the faster form of the peer."""
        peers = {"eager": job.but(side="transformers")}
        if self.args.compile_peer == "always":
            peers["compiled"] = job.but(side="transformers", compile=True)
        jobs = {"sat": job} | peers
        if self.args.baseline and not job.lora:
            jobs["baseline"] = job.but(checkout=self.args.baseline, repeats=1)
        sides = self._in_turn(jobs | others)
        if len({sides[name]["trained"] for name in ("sat", *peers)}) > 1 and job.lora:
            raise SystemExit("The sides train different numbers of weights.")
        # LoRA starts from other random numbers on each side, so there only the first loss must agree.
        ours, tolerance = sides["sat"]["losses"][: 1 if job.lora else None], 1e-3 if job.dtype == "float32" else 2e-2
        for name in jobs:
            if not all(abs(a / b - 1) <= tolerance for a, b in zip(sides[name]["losses"], ours, strict=False)):
                raise SystemExit(f"The losses of {name} are {sides[name]['losses']}, and sat's {ours}: {job}.")
        return sides | {"peer": max((sides[name] for name in peers), key=rate)}

    def _training_results(self, name, sides, at_least):
        yield speedup(f"Training step, {name}: speed over transformers", sides["sat"], sides["peer"], at_least)
        ours, peers = sides["sat"]["peak"] / 1e6, sides["peer"]["peak"] / 1e6
        if "baseline" in sides:
            old = sides["baseline"]["peak"] / 1e6
            detail = f"{ours:.0f} to {old:.0f} MB; transformers {peers:.0f}"
            yield Result(f"Training step, {name}: peak over the baseline's", ours / old, TIMES, detail, at_most=1)
        else:
            title = f"Training step, {name}: peak over transformers'"
            yield Result(title, ours / peers, TIMES, f"{ours:.0f} to {peers:.0f} MB")

    def _in_turn(self, jobs):
        return in_turn(
            {k: self.llama.turns(job) if job.side == "llama.cpp" else job.turns() for k, job in jobs.items()}
        )
