"""Sampling responses, and what every role makes of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.errors import SatError
from sat.generation.decoder import Decoder
from sat.generation.language_model import Prediction
from sat.generation.loop import decode
from sat.generation.sampling import CallbackStrategy
from sat.model.base_model import BaseModel
from sat.model.stepper import Stepper
from sat.ops.quantized import rounds_inputs
from sat.rlhf import rewards
from sat.rlhf.experience import Experience, log_probs_of, sequences, values_of
from sat.rlhf.maths import response_mask
from sat.rlhf.ppo_config import PPOConfig
from sat.tokenization.tokenizer import pad_rows
from sat.training.run import RewardError, Run
from sat.training.seeding import derive_seed, seed_all


@dataclass(frozen=True)
class Rollouts:
    """Every rank must make the same calls."""

    config: PPOConfig
    run: Run
    reference: BaseModel
    reward: rewards.Function | rewards.Scorer
    stops: tuple[int, ...]

    def collect(self, policy: BaseModel, critic: BaseModel | None, samples: Sequence[Any], name: Any) -> Experience:
        """An episode for each of the prompts in `samples`. Its random numbers follow from `name` and its place there,
        so it is the same whichever rank and chunk have it."""
        layout, size, parts = self.run.layout, self.config.chunk_size, []
        share = -(-len(samples) // layout.data.size)
        own = range(layout.data.rank * share, (layout.data.rank + 1) * share)  # it may run past the end
        for start in range(0, share, size):
            places = own[start : start + size]
            chunk, count = (
                [samples[min(at, len(samples) - 1)] for at in places],
                sum(at < len(samples) for at in places),
            )
            seeds = [derive_seed(self.config.seed, name, at) for at in places]
            parts.append(self._chunk(policy, critic, chunk, seeds, count).rows(range(count)))
        gathered = layout.world.gather_objects(parts if layout.replica.rank == 0 else [])
        return Experience.joined([part for parts in gathered for part in parts])

    def _chunk(
        self, policy: BaseModel, critic: BaseModel | None, samples: list[Any], seeds: list[int], count: int
    ) -> Experience:
        config, infer = self.config, self.run.infer
        queries, prompts = ([sample[key] for sample in samples] for key in ("input_ids", "prompt"))
        columns = self._sample(policy, queries, seeds)
        mask, ended = response_mask(columns["response"], self.stops)
        used = int(mask.sum(1).max())
        batch = sequences(queries, columns["response"][:, :used], mask[:, :used])

        def log_probs(model: BaseModel, with_values: bool = False) -> Any:
            return infer(lambda _, data: log_probs_of(model, data, config.temperature, with_values), batch)

        read = {"reference_log_probs": log_probs(self.reference)[0]}
        # In half precision a cached step rounds otherwise than a whole pass, and the first ratio would not be 1.
        is_rounded = config.bf16 or config.fp16 or rounds_inputs(policy)
        if is_rounded if config.recompute_log_probs is None else config.recompute_log_probs:
            read["log_probs"], read["values"] = log_probs(policy, critic is policy)
        if critic is not None and read.get("values") is None:
            read["values"] = infer(lambda _, data: values_of(critic, data), batch)
        columns |= {key: F.pad(x.cpu(), (0, mask.size(1) - used)) for key, x in read.items() if x is not None}
        texts = [
            _text(policy.tokenizer, query, row[real].tolist())
            for query, row, real in zip(queries, columns["response"], mask, strict=True)
        ]
        seed_all(derive_seed(seeds[0], "reward"))  # a reward function may draw random numbers
        score = self._scores(prompts, texts, count)
        lacking = score - config.missing_eos_penalty if config.missing_eos_score is None else config.missing_eos_score
        columns |= {"mask": mask, "ended": ended, "score": torch.where(ended, score, lacking)}
        return Experience(prompts, queries, texts, columns)

    def _sample(self, policy: BaseModel, queries: list[list[int]], seeds: list[int]) -> dict[str, Tensor]:
        config, layout, steps = self.config, self.run.layout, self.config.max_new_tokens
        draws = torch.stack([torch.rand(steps, generator=torch.Generator().manual_seed(seed)) for seed in seeds], 1)
        ids, real = (x.to(layout.device) for x in pad_rows(queries, 0, left=True))
        # Under ZeRO-3 every pass takes all the replicas.
        is_lockstep = config.zero_stage == 3
        stepper = _Stepper(policy, self.run, is_lockstep)
        if config.bf16 or config.fp16:  # the engine's autocast shows only inside a pass
            stepper.epsilon = max(stepper.epsilon, torch.finfo(torch.bfloat16 if config.bf16 else torch.float16).eps)
        decoder = Decoder(stepper, ids, real, steps, True, {}, skips_rows=not is_lockstep)
        draws = draws.to(layout.device)

        def choose(logits: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
            return draw_tokens(logits, config.temperature, draws[step])

        drawn = list(decode(decoder, CallbackStrategy(choose, self.stops, steps, layout.data if is_lockstep else None)))
        columns = (F.pad(torch.stack(column, 1).cpu(), (0, steps - len(drawn))) for column in zip(*drawn, strict=True))
        return dict(zip(("response", "log_probs", "entropy"), columns, strict=True))

    def _scores(self, prompts: list[Any], texts: list[str], count: int) -> Tensor:
        """Only each replica's first rank has the function's scores, and only for the `count` real episodes."""
        reward, layout = self.reward, self.run.layout
        asked = [""] * len(texts) if self.config.reward_text == "response" else prompts
        if isinstance(reward, rewards.Scorer):
            batch = self._agreed(lambda: reward.encode(asked, texts))
            values = self.run.infer(lambda _, data: reward(data), batch).tolist()[:count]
        else:
            is_caller = layout.replica.rank == 0 and count > 0
            values = self._agreed(
                lambda: rewards.called(reward, prompts[:count], texts[:count]) if is_caller else [0] * count
            )
        scores = self._agreed(lambda: rewards.checked(values, prompts[:count], texts[:count]))
        return F.pad(torch.tensor(scores, dtype=torch.float32), (0, len(texts) - count))

    def _agreed(self, action: Callable[[], Any]) -> Any:
        try:
            return self.run.layout.world.together(action)
        except SatError as error:
            raise RewardError(str(error)) from error.__cause__


def draw_tokens(logits: Tensor, temperature: float, draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For `draws` [batch] from [0, 1): each row's token, its log-probability, and the row's entropy."""
    log_probs = (logits if temperature == 1 else logits / temperature).log_softmax(-1).clamp_(min=-1e30)
    probabilities = log_probs.exp()
    entropy = -torch.linalg.vecdot(probabilities, log_probs)
    sums = probabilities.cumsum_(-1)
    # The first sum that is above the draw, so never that of a token with no chance.
    points = torch.minimum(draws[:, None] * sums[:, -1:], sums[:, -1:].nextafter(sums.new_zeros(())))
    token = torch.searchsorted(sums, points, right=True)
    return token[:, 0], log_probs.gather(1, token)[:, 0], entropy


class _Stepper(Stepper):
    """Takes each step through the engine, which may have spread the model over ranks."""

    def __init__(self, model: BaseModel, run: Run, is_lockstep: bool) -> None:
        super().__init__(model)
        self._infer, self.device, self.group = run.infer, run.layout.device, run.layout.replica
        self.can_retry = run.layout.pipe.size == 1
        self._in_step = run.layout.world if is_lockstep else run.layout.replica

    def on_all_ranks(self, condition: bool) -> bool:
        return all(self._in_step.gather_objects(condition))

    def _run(self, one_pass: Callable[[], Prediction]) -> Prediction:
        run = super()._run
        return self._infer(lambda *_: run(one_pass), None)


def _text(tokenizer: Any, query: list[int], response: list[int]) -> str:
    """How a token reads can depend on those before it, as with a leading space."""
    before, whole = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (query[-6:], query[-6:] + response))
    return str(
        whole[len(before) :] if whole.startswith(before) else tokenizer.decode(response, skip_special_tokens=True)
    )
