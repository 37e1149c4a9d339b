"""From logits [batch, vocabulary] to tokens, as pure functions."""

import torch


def penalize_repetition(
    logits: torch.Tensor, tokens: torch.Tensor, real: torch.Tensor | None, penalty: float
) -> torch.Tensor:
    """Lower the score of each of `tokens` [batch, length] that is `real`."""
    if penalty == 1:
        return logits
    counted = tokens < logits.size(-1) if real is None else real & (tokens < logits.size(-1))
    counts = torch.zeros_like(logits).scatter_add_(1, tokens * counted, counted.to(logits.dtype))
    return torch.where(counts > 0, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def keep_top_k(logits: torch.Tensor, k: int | None) -> torch.Tensor:
    if not k or k >= logits.size(-1):
        return logits
    values, indices = logits.topk(k)
    return torch.full_like(logits, -torch.inf).scatter_(-1, indices, values)


def keep_top_p(logits: torch.Tensor, p: float | None) -> torch.Tensor:
    """Keep the fewest most likely tokens whose probabilities reach `p`."""
    if not p or p >= 1:
        return logits
    ordered, indices = logits.sort(descending=True)
    probabilities = ordered.softmax(-1)
    beyond = probabilities.cumsum(-1) - probabilities >= p
    return logits.masked_fill(beyond.scatter(-1, indices, beyond), -torch.inf)


def sample(
    logits: torch.Tensor,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    generator: torch.Generator | None,
) -> torch.Tensor:
    """One token [batch] from each row."""
    scaled = (logits - logits.amax(-1, keepdim=True)) / max(temperature or 1.0, 1e-20)
    probabilities = keep_top_p(keep_top_k(scaled, top_k), top_p).softmax(-1)
    return torch.multinomial(probabilities, 1, generator=generator).squeeze(-1)
