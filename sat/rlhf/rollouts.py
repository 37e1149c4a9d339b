"""Sampling responses from a policy inside a training run, and the table that holds a round's episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.generation.decoder import Decoder
from sat.generation.language_model import Prediction
from sat.generation.loop import decode
from sat.generation.sampling import CallbackStrategy
from sat.model.base_model import BaseModel
from sat.model.stepper import Stepper
from sat.rlhf.config import OnPolicyConfig
from sat.rlhf.reward_functions import Prompt, Response
from sat.tokenization import Tokenizer
from sat.tokenization.tokenizer import pad_rows
from sat.training import Run


@dataclass(frozen=True)
class Rollouts:
    """A table of episodes, each a prompt with one sampled response. It is on the CPU, and the same on every rank.

    `rollouts[name]` is a column, with a row for each episode:

        [episodes, tokens]    response, real, mask, log_probs, entropy; with a reference, reference_log_probs
        [episodes]            ended; with rewards, score; with tools, tool_calls and failed_calls

    `real` is true for the tokens of the episode, which come first. `mask` is true for those that the policy sampled,
    which are all of them but a tool's results.
    """

    prompts: list[Prompt]
    #: The token ids of each prompt.
    queries: list[list[int]]
    #: Each response as text.
    texts: list[Response]
    columns: dict[str, Tensor]

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, column: str) -> Tensor:
        return self.columns[column]

    def select(self, rows: Sequence[int]) -> Self:
        """Return a new table with these episodes, in this order."""
        return type(self)(
            [self.prompts[row] for row in rows],
            [self.queries[row] for row in rows],
            [self.texts[row] for row in rows],
            {name: column[list(rows)] for name, column in self.columns.items()},
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return one table with the episodes of all `parts`."""
        return cls(
            [prompt for part in parts for prompt in part.prompts],
            [query for part in parts for query in part.queries],
            [text for part in parts for text in part.texts],
            {name: torch.cat([part[name] for part in parts]) for name in parts[0].columns},
        )

    def metrics(self) -> dict[str, float]:
        """Return the means to log. `kl` is in nats for a whole response, and `entropy` in nats for a token.

        A column [episodes] with a slash in its name, such as "reward/exact_match", is logged too.
        """
        mask, num_tokens, found = self["mask"], self["mask"].sum(), {}
        if "score" in self.columns:
            found["reward"] = self["score"].double().mean()
        found |= {name: column.double().mean() for name, column in self.columns.items() if "/" in name}
        if "reference_log_probs" in self.columns:
            own, reference = (self[name][mask].double().sum() for name in ("log_probs", "reference_log_probs"))
            found["kl"] = (own - reference) / len(self)
        found["entropy"] = self["entropy"][mask].double().sum() / num_tokens
        found |= {"length": num_tokens / len(self), "ended": self["ended"].double().mean()}
        if "tool_calls" in self.columns:
            calls = self["tool_calls"].double().sum()
            found |= {"tool_calls": calls / len(self), "tool_errors": self["failed_calls"].sum() / calls.clamp(min=1)}
        return {name: float(value) for name, value in found.items()}


# Sampling


def sample_responses(
    policy: BaseModel,
    queries: list[list[int]],
    seeds: list[int],
    stop_tokens: tuple[int, ...],
    config: OnPolicyConfig,
    run: Run,
) -> dict[str, Tensor]:
    """Sample a response to each query. Returns `response`, `log_probs` and `entropy`, each [queries, max_new_tokens].

    Each response has a seed of its own, so it is the same whichever batch and rank it is sampled in. Every rank must
    call this.
    """
    layout, num_steps = run.layout, config.max_new_tokens
    draws = [torch.rand(num_steps, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    draws_by_step = torch.stack(draws, 1).to(layout.device)
    input_ids, real = (tensor.to(layout.device) for tensor in pad_rows(queries, 0, left=True))

    stepper = _EngineStepper(policy, run)
    if config.bf16 or config.fp16:  # the stepper cannot see the engine's autocast, which is on only inside a pass
        stepper.epsilon = max(stepper.epsilon, torch.finfo(torch.bfloat16 if config.bf16 else torch.float16).eps)
    # If the parameters are sharded, all data-parallel ranks must make the same passes, and stop together.
    lockstep_group = layout.data if run.shards_parameters else None
    decoder = Decoder(stepper, input_ids, real, num_steps, True, {}, skips_rows=not run.shards_parameters)

    def choose(logits: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        return draw_tokens(logits, config.temperature, draws_by_step[step])

    steps = list(decode(decoder, CallbackStrategy(choose, stop_tokens, num_steps, lockstep_group)))
    columns = {}
    for name, values in zip(("response", "log_probs", "entropy"), zip(*steps, strict=True), strict=True):
        columns[name] = F.pad(torch.stack(values, 1).cpu(), (0, num_steps - len(steps)))
    return columns


def draw_tokens(logits: Tensor, temperature: float, draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sample from `logits` [batch, vocabulary] by inverting their CDF at `draws` [batch], which are uniform in [0, 1).

    Returns each row's token, that token's log-probability, and the entropy of the row's distribution, all [batch].
    """
    log_probs = (logits if temperature == 1 else logits / temperature).log_softmax(-1).clamp_(min=-1e30)
    probabilities = log_probs.exp()
    entropy = -torch.linalg.vecdot(probabilities, log_probs)
    cdf = probabilities.cumsum_(-1)
    total = cdf[:, -1:]
    # Take the first token whose CDF is strictly above the point, which is never one with a probability of 0.
    points = torch.minimum(draws[:, None] * total, total.nextafter(cdf.new_zeros(())))
    # The clamp is for logits that are not finite. On a GPU the decoder reports those only when it reads the tokens.
    tokens = torch.searchsorted(cdf, points, right=True).clamp_(max=cdf.size(1) - 1)
    return tokens[:, 0], log_probs.gather(1, tokens)[:, 0], entropy


class _EngineStepper(Stepper):
    """Runs each decoding step through the trainer's engine, which may have sharded the model or cut it into stages."""

    def __init__(self, model: BaseModel, run: Run) -> None:
        super().__init__(model)
        self._infer, self.device, self.group = run.infer, run.layout.device, run.layout.replica
        self.can_retry = run.layout.pipe.size == 1
        self._lockstep_group = run.layout.world if run.shards_parameters else run.layout.replica

    def on_all_ranks(self, condition: bool) -> bool:
        return all(self._lockstep_group.gather_objects(condition))

    def _run(self, one_pass: Callable[[], Prediction]) -> Prediction:
        run = super()._run
        return self._infer(lambda *_: run(one_pass), None)


def response_text(tokenizer: Tokenizer, query: list[int], response: list[int]) -> str:
    """Decode a response after the end of its query, since a token's text, such as a leading space, depends on that."""
    context = query[-6:]
    before = tokenizer.decode(context, skip_special_tokens=True)
    whole = tokenizer.decode(context + response, skip_special_tokens=True)
    if whole.startswith(before):
        return str(whole[len(before) :])
    return str(tokenizer.decode(response, skip_special_tokens=True))
