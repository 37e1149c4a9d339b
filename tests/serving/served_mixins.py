"""The users' mixins that the tests' servers load with `--import`."""

import time
import warnings

import torch
import torch.nn.functional as F

from sat import BaseMixin, non_conflict, tokenwise
from user_mixins import Recurrence

__all__ = ["Faulty", "Recurrence", "Script", "Slow", "Steer"]


class Steer(BaseMixin):
    def __init__(self, width):
        super().__init__()
        self.vector = torch.nn.Parameter(torch.randn(width))

    @tokenwise
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) + self.vector


class Script(BaseMixin):
    """Makes a model write these tokens, which must all differ: each token's embedding says which comes next."""

    def __init__(self, tokens):
        super().__init__()
        self.tokens = tokens

    @tokenwise
    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        embedded = old_impl(input_ids, **kw_args)
        step = sum((input_ids == token) * (number + 1) for number, token in enumerate(self.tokens[:-1]))
        return embedded + 1e4 * F.one_hot(step, embedded.size(-1))

    @tokenwise
    @non_conflict
    def final_forward(self, logits, old_impl, **kw_args):
        scores, wanted = old_impl(logits, **kw_args), torch.tensor(self.tokens)
        return scores + 100 * F.one_hot(wanted[logits[..., : len(wanted)].argmax(-1)], scores.size(-1))


class Slow(BaseMixin):
    """It takes minutes to fill the context, so a request lasts until a test ends it."""

    @tokenwise
    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        time.sleep(0.02)
        return old_impl(input_ids, **kw_args)


class Faulty(BaseMixin):
    """Warns and raises with `message` when it reads one token, and ends the scheduler's thread at another."""

    def __init__(self, raises_at, exits_at, message):
        super().__init__()
        self.raises_at, self.exits_at, self.message = raises_at, exits_at, message

    @tokenwise
    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        if (input_ids == self.raises_at).any():
            warnings.warn(self.message, stacklevel=1)
            raise ValueError(self.message)
        if (input_ids == self.exits_at).any():
            raise SystemExit(self.message)
        return old_impl(input_ids, **kw_args)
