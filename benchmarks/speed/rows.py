"""The rows of the tables: each runs its sides in turn, in fresh processes, and checks that they agree."""

import json
import time
from pathlib import Path
from statistics import mean

from benchmarks.measure import run_python
from benchmarks.speed import ppo, resharding
from benchmarks.speed.job import ENV, Job, in_turn
from benchmarks.speed.llama_cpp import LlamaCpp

SMOL, BERT, VIT = "HuggingFaceTB/SmolLM2-135M-Instruct", "bert-base-uncased", "google/vit-base-patch16-224"
TOKENS = "tokens/s"


class Rows:
    """Each public method gives rows: a title, a unit, and for each side the results of its processes."""

    def __init__(self, args, scratch: Path, threads: int):
        self.args, self.scratch = args, scratch
        self.llama = args.llama_cpp and LlamaCpp(Path(args.llama_cpp), scratch, threads, args.device)
        self.decoding = Job("decode", device=args.device)
        self.step = Job("train", device=args.device, batch=4, length=512)

    def decode(self):
        for dtype, name in (("float32", "fp32"), ("bfloat16", "bf16")):
            yield self._beside_peers(f"Decode, batch 1, {name}", self.decoding.but(dtype=dtype), llama=True)
            yield self._beside_peers(f"Decode, batch 16, {name}", self.decoding.but(dtype=dtype, batch=16, repeats=1))

    def int8(self):
        job = self.decoding.but(bits=8)
        row = self._row("Decode, batch 1, int8", {"sat": job} | self._llama(job))
        scoring = job.but(kind="perplexity", data=self.args.text)
        exact, eight, four = (scoring.but(bits=bits).run() for bits in (0, 8, 4))
        yield row | {"note": f"Perplexity is {exact:.2f} in fp32, {eight:.2f} in 8 bits and {four:.2f} in 4."}

    def train(self):
        stock = {"as loaded": self.step.but(side="transformers", tuned=False, repeats=1)}
        yield self._beside_peers("Training step, fp32", self.step, once=stock)
        yield self._beside_peers("Training step, bf16", self.step.but(dtype="bfloat16", repeats=1))
        stock = {"as loaded": stock["as loaded"].but(lora=True)}
        yield self._beside_peers("LoRA step", self.step.but(lora=True), once=stock)

    def ppo(self):
        episodes, runs = self.args.episodes, {}
        for side in ("trl", "separate", "shared"):
            count = episodes // 2 if side == "separate" else episodes
            options = ["--side", side, "--episodes", count, "--device", self.args.device]
            env = ENV | {"THP_MEM_ALLOC_ENABLE": "1"}
            python = {"python": self.args.trl_python} if side == "trl" else {}
            runs[side] = run_python("-m", ppo.__name__, self.args.sentences, *options, env=env, **python).result
        rates = {
            side: [{"values": [ppo.BATCH / seconds for seconds in run["seconds"]], "peak": run["peak"]}]
            for side, run in runs.items()
        }
        span = slice(max(0, len(runs["separate"]["kls"]) - 4), len(runs["separate"]["kls"]))
        ours, theirs = ([mean(runs[side][key][span]) for key in ("rewards", "kls")] for side in ("separate", "trl"))
        if not abs(ours[0] - theirs[0]) < 0.2:  # they draw different samples, so this is a few times the noise
            raise SystemExit(f"PPO's reward and KL are {ours}, and TRL's {theirs}.")
        sides = {"sat": rates["separate"], "TRL": rates["trl"]}
        note = (
            f"Over rounds {span.start + 1} to {span.stop}, separate models have a reward of {ours[0]:.2f} at a KL of "
            f"{ours[1]:.1f}, and TRL {theirs[0]:.2f} at {theirs[1]:.1f}."
        )
        yield {"title": "PPO, separate models", "unit": "episodes/s", "sides": sides, "note": note}
        goal = mean(runs["trl"]["rewards"][-4:])
        sides, rounds = {}, {}
        for name, run in (("sat", runs["shared"]), ("TRL", runs["trl"])):
            ends = range(min(4, len(run["rewards"])), len(run["rewards"]) + 1)
            rounds[name] = next((n for n in ends if mean(run["rewards"][max(0, n - 4) : n]) >= goal), None)
            seconds = sum(run["seconds"][: rounds[name]]) if rounds[name] else float("inf")
            sides[name] = [{"values": [seconds], "peak": run["peak"]}]
        kl = mean(runs["shared"]["kls"][: rounds["sat"]][-4:])
        note = (
            f"The mean of four rounds reaches TRL's last, {goal:.2f} at a KL of {mean(runs['trl']['kls'][-4:]):.1f}, "
            f"after {rounds['TRL']} of TRL's. The shared side, a LoRA at a rate of {ppo.LORA_RATE}, "
            f"takes {rounds['sat']}, at a KL of {kl:.1f}."
        )
        yield {"title": "PPO, shared, to TRL's reward", "unit": "s", "sides": sides, "note": note}

    def start(self):
        sides = {"sat": [], "transformers": [], "import torch": []}
        for _ in range(2 * self.args.rounds + 1):
            for side, results in sides.items():
                job, began = Job("start", side, device=self.args.device, tuned=side == "sat"), time.time()
                bare = ("-c", "import time, torch; print('{\"at\": %f}' % time.time())")
                result = run_python(*bare).result if side == "import torch" else job.run()
                results.append(result | {"values": [result["at"] - began]})
        if sides["sat"][0]["tokens"] != sides["transformers"][0]["tokens"]:
            raise SystemExit("The first tokens differ.")
        yield {"title": "Start-up to first token", "unit": "s", "sides": {k: v[1:] for k, v in sides.items()}}

    def reshard(self):
        size, sides = resharding.measure(self.scratch, self.args.gigabytes, self.args.rounds)
        yield {"title": f"Resharding {size / 1e9:.1f} GB, 1 to 4", "unit": "s", "sides": sides}

    def families(self):
        step, decoding = self.step.but(repeats=2), self.decoding.but(model=SMOL, new_tokens=32, repeats=2)
        for title, job in {
            "SmolLM2-135M: decode, batch 1": decoding,
            "SmolLM2-135M: decode, batch 16": decoding.but(batch=16),
            "SmolLM2-135M: step, 2 x 512": step.but(model=SMOL, batch=2),
            "BERT-base: step, 8 x 128": step.but(model=BERT, batch=8, length=128),
            "ViT-base: step, 4 images": step.but(model=VIT),
            "GPT-2: step with dropout, 2 x 512": step.but(dropout=True, batch=2),
        }.items():
            row = self._row(title, {}, once={"sat": job, "transformers": job.but(side="transformers")})
            yield row | ({"unit": "images/s"} if job.model == VIT else {})

    def options(self):
        changes = {"sat": {}, "no user's hook": {"hooked": False}, "compile=True": {"compile": True}}
        changes |= {'draft="prompt"': {"draft": "prompt"}, "distilgpt2 as draft": {"draft": "distilbert/distilgpt2"}}
        jobs = {name: self.decoding.but(**change) for name, change in changes.items()}
        jobs["4 bits"] = self.decoding.but(bits=4, new_tokens=16, repeats=1)
        yield self._row("Decode, batch 1, fp32", {}, once=jobs) | {"is_ours": True}
        for title, job, changes in (
            ("Decode, batch 16, fp32", self.decoding.but(batch=16, repeats=1), {"SAT_MATMUL=torch": {"tuned": False}}),
            ("Training step, fp32", self.step.but(repeats=1), {"compile: true": {"compile": True}}),
        ):
            jobs = {"sat": job} | {name: job.but(**change) for name, change in changes.items()}
            yield self._row(title, {}, once=jobs) | {"is_ours": True}

    def growth(self):
        step = self.step.but(batch=1, length=100, repeats=1)
        for title, job, field in (
            ("Decode, batch 2 and 20", self.decoding.but(batch=2, new_tokens=32, repeats=1), "batch"),
            ("Decode, 48 and 480 new tokens", self.decoding.but(new_tokens=48, repeats=1), "new_tokens"),
            ("Step, 1 and 10 rows of 100", step, "batch"),
            ("Step, a row of 100 and of 1000", step, "length"),
        ):
            jobs = {"sat": job, "ten times": job.but(**{field: 10 * getattr(job, field)})}
            sides = {name: [found] for name, found in in_turn({k: job.turns() for k, job in jobs.items()}).items()}
            yield {"title": title, "unit": TOKENS, "sides": sides, "is_ours": True}
        size, sides = resharding.measure(self.scratch, self.args.gigabytes / 10, 1)
        yield {"title": f"Resharding {size / 1e9:.1f} GB", "unit": "s", "sides": {"sat": sides["sat"]}, "is_ours": True}

    def _llama(self, job):
        return {"llama.cpp": job.but(side="llama.cpp")} if self.llama else {}

    def _beside_peers(self, title, job, llama=False, once=None):
        peer = job.but(side="transformers")
        jobs = {"sat": job, "PEFT" if job.lora else "transformers": peer} | (self._llama(job) if llama else {})
        compiled = {} if self.args.no_compile else {"compiled": peer.but(compile=True)}
        return self._row(title, jobs, compiled | (once or {}))

    def _row(self, title, jobs, once=None):
        """`jobs` alternate for all the rounds. Those in `once` run only after the first."""
        everything = jobs | (once or {})
        sides = {name: [] for name in everything}
        for turn in range(self.args.rounds):
            turns = {
                name: self.llama.turns(job) if job.side == "llama.cpp" else job.turns()
                for name, job in (jobs if turn else everything).items()
            }
            for name, result in in_turn(turns).items():
                sides[name].append(result)
        agreement = (self._check_tokens if everything["sat"].kind == "decode" else _check_losses)(everything, sides)
        return {"title": title, "unit": TOKENS, "sides": sides, "agreement": agreement}

    def _check_tokens(self, jobs, sides):
        """Rounded models may part ways at a near tie, so each choice is judged after that side's own earlier ones."""
        tokens = {name: [result.pop("tokens") for result in results] for name, results in sides.items()}
        if any(other != runs[0] for name, runs in tokens.items() if jobs[name].side == "sat" for other in runs):
            raise SystemExit("sat's tokens differ from run to run.")
        file = self.scratch / "tokens.json"
        file.write_text(json.dumps({name: runs[0] for name, runs in tokens.items()}))
        judge = jobs["sat"].but(kind="judge", side="transformers", dtype="float32", compile=False, data=str(file))
        gaps = judge.run()
        for name, job in jobs.items():
            # GPT-2's logits lie near -100, where bf16 counts in halves. llama.cpp keeps keys and GELU in fp16.
            is_rounded = job.bits or job.dtype != "float32" or job.side == "llama.cpp"
            if not gaps[name] <= (4 if job.bits == 4 else 2 if is_rounded else 0.01):
                raise SystemExit(f"{name} chose a token {gaps[name]:.2f} below the best logit: {job}.")
        return gaps


def _check_losses(jobs, sides):
    """LoRA starts from other random numbers on each side, so there only the first loss must agree."""
    if jobs["sat"].lora and len({results[0]["trained"] for results in sides.values()}) > 1:
        raise SystemExit("The sides train different numbers of weights.")
    ours, count = sides["sat"][0]["losses"], 1 if jobs["sat"].lora else None
    gaps = {
        name: max(abs(a / b - 1) for result in results for a, b in zip(result["losses"][:count], ours, strict=False))
        for name, results in sides.items()
    }
    if not all(gap <= (1e-3 if jobs["sat"].dtype == "float32" else 2e-2) for gap in gaps.values()):
        raise SystemExit(f"The losses differ, by these shares: {gaps}.")
    return gaps
