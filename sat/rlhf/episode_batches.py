"""Lays sampled episodes out as a model's inputs, and reads each response token's log-probability or value back."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sat.model import loss as scoring
from sat.model.base_model import BaseModel
from sat.rlhf.roles import VALUE
from sat.tokenization.tokenizer import pad_rows

#: What `episode_batch` or `shared_prompt_batch` returns, and any columns of the `Rollouts` that a task adds to it.
Batch = dict[str, Any]

#: The longest row of a `shared_prompt_batch`, whose mask is a square of that size.
_MAX_SHARED_LENGTH = 4096


def episode_batch(
    queries: list[list[int]], response: Tensor, mask: Tensor, real: Tensor, query_width: int | None = None
) -> Batch:
    """Join queries, padded on the left, and their responses into a model's inputs.

    `response`, `mask` and `real` are [episodes, tokens], as in `Rollouts`. The result has `input_ids`, `attention_mask`
    and `labels` [episodes, query_width + tokens], and `mask`. By default `query_width` is the longest query's length.
    """
    query_ids, is_query = pad_rows(queries, 0, left=True)
    if query_width is not None:
        padding = (query_width - query_ids.size(1), 0)
        query_ids, is_query = F.pad(query_ids, padding), F.pad(is_query, padding)
    labels = [torch.full_like(query_ids, scoring.IGNORED), response.masked_fill(~mask, scoring.IGNORED)]
    return {
        "input_ids": torch.cat([query_ids, response * real], 1),
        "attention_mask": torch.cat([is_query, real], 1),
        "labels": torch.cat(labels, 1),
        "mask": mask,
    }


def shared_prompt_batch(
    queries: list[list[int]], response: Tensor, mask: Tensor, real: Tensor, hidden_size: int
) -> Batch | None:
    """Give neighbouring episodes with the same query one row: the query once, and then each response as a branch.

    A branch sees the query and itself, and its positions go on from the query's. It starts with the query's last token,
    which predicts its first. `places` [episodes, tokens] says where each token is predicted, counting through the rows.
    Returns None if this would be more work than an `episode_batch`, as it is for long responses.
    """
    lengths, starts = real.sum(1).tolist(), []
    rows: list[list[tuple[int, ...]]] = []
    for query, episodes in itertools.groupby(range(len(queries)), queries.__getitem__):
        # A row has four values for each position: its token, its label, its position and its branch.
        row: list[tuple[int, ...]] = [(token, scoring.IGNORED, at, 0) for at, token in enumerate(query[:-1])]
        for episode in episodes:
            starts.append((len(rows), len(row)))
            tokens = response[episode, : lengths[episode]]
            labels = tokens.masked_fill(~mask[episode, : len(tokens)], scoring.IGNORED)
            branch = zip([query[-1], *tokens.tolist()], [scoring.IGNORED, *labels.tolist()], strict=True)
            row += [(*pair, position, episode + 1) for position, pair in enumerate(branch, len(query) - 1)]
        rows.append(row)
    length, plain_length = max(map(len, rows)), max(map(len, queries)) + response.size(1)
    if length > _MAX_SHARED_LENGTH or _work(len(rows), length, hidden_size) > _work(
        len(queries), plain_length, hidden_size
    ):
        return None
    padded = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=scoring.IGNORED)
    input_ids, labels, positions, branches = (x.contiguous() for x in padded.unbind(2))
    is_seen = (branches[:, None] == 0) | (branches[:, None] == branches[:, :, None])
    first_places = torch.tensor([row * (length - 1) + start for row, start in starts])
    return {
        "input_ids": input_ids.clamp(min=0),
        "position_ids": positions.clamp(min=0),
        "attention_mask": is_seen.tril()[:, None],
        "labels": labels,
        "mask": mask,
        "places": (first_places[:, None] + torch.arange(response.size(1))) * real,
    }


def _work(rows: int, length: int, hidden_size: int) -> float:
    """Estimate the work of a pass, in units of one token's matmuls. Attention adds to that in step with the length."""
    return rows * length * (1 + length / (6 * hidden_size))


def response_log_probs(model: BaseModel, batch: Batch, temperature: float) -> Tensor:
    """Return the log-probability of each response token in a batch of either kind: [episodes, tokens]."""
    inputs = (batch["input_ids"], batch["labels"], batch.get("position_ids"), batch["attention_mask"])
    log_probs = scoring.log_probs(model, *inputs, {}, False, temperature)
    return log_probs.flatten()[batch["places"]] if "places" in batch else log_probs[:, -batch["mask"].size(1) :]


def response_values(model: BaseModel, batch: Batch) -> Tensor:
    """Return the value head's estimate just before each response token in an `episode_batch`: [episodes, tokens]."""
    heads = model.side_heads(batch["input_ids"], attention_mask=batch["attention_mask"])
    return heads[VALUE][:, -batch["mask"].size(1) - 1 : -1].float()


def response_log_probs_and_values(model: BaseModel, batch: Batch, temperature: float) -> tuple[Tensor, Tensor]:
    """Return `response_log_probs` and `response_values` from one forward pass, for a policy with a value head."""
    inputs = (batch["input_ids"], batch["labels"], None, batch["attention_mask"])
    log_probs, heads = scoring.log_probs(model, *inputs, {}, True, temperature)
    length = batch["mask"].size(1)
    return log_probs[:, -length:], heads[VALUE][:, -length - 1 : -1].float()
