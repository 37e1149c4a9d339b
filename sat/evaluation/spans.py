"""The log-probability of the end of a run of tokens, given its start. Every language metric is built on this."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Unpack

import torch

from sat.errors import InputError
from sat.evaluation.batches import Running, device_of, run_batches
from sat.evaluation.checks import check_causal, check_numbers
from sat.model import fast_paths
from sat.model.base_model import BaseModel
from sat.model.loss import check_targets, checked_logits, full_pass
from sat.ops.log_probs import chunk_spans
from sat.ops.mask_spec import MaskSpec
from sat.ops.precision import at_least_fp32
from sat.tokenization.tokenizer import pad_rows


class Span(NamedTuple):
    """Token ids, of which the last `scored` are predicted. The model reads all but the very last."""

    ids: Sequence[int]
    scored: int


class Score(NamedTuple):
    #: The sum over the scored tokens.
    log_prob: float
    #: Whether each of them is the model's first choice.
    is_greedy: bool


def score_spans(model: BaseModel, spans: Sequence[Span], **running: Unpack[Running]) -> list[Score]:
    check_causal(model)
    return run_batches(model, spans, [len(span.ids) - 1 for span in spans], partial(_score_batch, model), **running)


def sliding_windows(ids: Sequence[int], window: int, stride: int) -> Iterator[Span]:
    """Windows that start every `stride` tokens. Each scores the tokens that no earlier one held, but for its first."""
    done = 0
    for start in range(0, len(ids), stride):
        end = min(start + window, len(ids))
        if scored := end - max(done, start + 1):
            yield Span(ids[start:end], scored)
        if (done := end) == len(ids):
            return


def encode_pair(encode: Callable[[str], list[int]], context: str, continuation: str) -> tuple[list[int], list[int]]:
    """The ids of both, divided as lm-eval-harness divides them.

    Tokenizers attach a space to the word after it, and some add one to the start of a text. So the context's last
    spaces go to the continuation, which is encoded in its place and not alone.
    """
    start = encode(context.rstrip())
    return start, encode(context + continuation)[len(start) :]


def continuation_span(context: list[int], continuation: list[int], window: int) -> Span:
    """The context loses its start if the model would have to read more than `window` tokens."""
    if len(continuation) > window:
        raise InputError(f"{len(continuation)} tokens are to be predicted, but the window holds {window}. Widen it.")
    return Span((context + continuation)[-window - 1 :], len(continuation))


def _score_batch(model: BaseModel, spans: list[Span]) -> list[Score]:
    ids, real = (x.to(device_of(model)) for x in pad_rows([span.ids for span in spans], 0, left=False))
    counts, reads = [span.scored for span in spans], real[:, 1:]
    left_to_read = reads.flip(1).cumsum(1).flip(1)
    scored = reads & (left_to_read <= ids.new_tensor(counts)[:, None])
    padding = MaskSpec(None if reads.all() else reads, causal=True)
    values, hits = _predict(model, ids[:, :-1], padding, scored, ids[:, 1:][scored])
    check_numbers(model, values)
    rows = zip(values.cpu().double().split(counts), hits.cpu().split(counts), strict=True)
    return [Score(float(row.sum()), bool(right.all())) for row, right in rows]


def _predict(
    model: BaseModel, ids: torch.Tensor, padding: MaskSpec, scored: torch.Tensor, targets: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each target's log-probability, and whether it is the first choice. Only `scored` positions are projected.

    `model.log_probs` would not tell the first choice, and would spend a place of the context on the last target.
    """
    transformer = model.transformer

    def pick(states: torch.Tensor, head: Callable[[torch.Tensor], torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        if states.size(1) != ids.size(1):
            raise InputError(f"The model gives {states.size(1)} positions for {ids.size(1)} tokens, not one for each.")
        states, values, hits = states[scored], [], []
        for rows in chunk_spans(len(states), model.config.vocab_size, states.device) or [slice(0)]:
            logits, wanted = at_least_fp32(head(states[rows])), targets[rows]
            check_targets(wanted, logits.size(-1))
            values.append(logits.log_softmax(-1).gather(1, wanted[:, None])[:, 0])
            hits.append(logits.argmax(-1) == wanted)
        return torch.cat(values), torch.cat(hits)

    def project(hidden: torch.Tensor) -> torch.Tensor:
        return checked_logits(model, transformer.head(hidden[None], {"parallel_output": False}))[0]

    if fast_paths.needs_all_positions(model):
        return pick(full_pass(model, ids, None, padding, {})[0], lambda logits: logits)
    return transformer.run_pass(
        model.mixin_stack.binding, lambda: pick(transformer.encode(ids, None, padding, {})[0], project)
    )
