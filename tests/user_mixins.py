"""Users' mixins of each kind that generation must get right."""

import torch
import torch.nn.functional as F

from sat import BaseMixin, last_positions, layer_state, non_conflict, tokenwise


class CausalFilter(BaseMixin):
    cacheable = True

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        windows = last_positions(self, hidden_states, 3, kw_args)
        return old_impl((windows * torch.tensor([[0.5], [-0.8], [1.0]]).to(windows)).sum(2), **kw_args)


class Recurrence(BaseMixin):
    """It edits its state in place, as a snapshot must allow for."""

    cacheable = True

    @non_conflict
    def attention_forward(self, hidden_states, mask, old_impl, **kw_args):
        state, real, sums = layer_state(self, kw_args), kw_args["real_tokens"], []
        total = state.setdefault("total", torch.zeros_like(hidden_states[:, 0]))
        for at, x in enumerate(hidden_states.unbind(1)):
            total.mul_(0.8).add_(x if real is None else x * real[:, at, None])
            sums.append(total.clone())
        return old_impl(hidden_states, mask, **kw_args) + torch.stack(sums, 1)


def _wave(x):
    return torch.arange(x.size(-1)).sin().to(x)


def _shift(x, by):
    return F.pad(x, (0, 0, by, 0))[:, : x.size(1)]


def _add_to_first_two(mixin, x, kw_args):
    x = x.clone()
    x[:, :2] += _wave(x)
    return x


def _count_passes(mixin, x, kw_args):
    mixin.passes += kw_args.get("layer_id", 0) == 0
    return x + (mixin.passes < 5) * _wave(x)


def _running_sum(mixin, x, kw_args):
    state, real = layer_state(mixin, kw_args), kw_args.get("real_tokens")
    sums = state.get("sum", 0) + (x if real is None else x * real[..., None]).cumsum(1)
    state["sum"] = sums[:, -1:]
    return x + 0.3 * sums


def _own_memory(mixin, x, kw_args):
    """Written for a cache, but its memory follows neither rows nor guesses."""
    key = kw_args.get("layer_id")
    earlier = mixin.memory[key] if x.size(1) == 1 else torch.zeros_like(x[:, :1])
    mixin.memory[key] = x[:, -1:]
    return x + torch.cat([earlier, x[:, :-1]], 1)


#: What a hook does to hidden states [batch, length, width]. Those of the first two tables may be declared.
TOKENWISE = {
    "halve": lambda mixin, x, kw_args: 0.5 * x,
    "steer": lambda mixin, x, kw_args: x + _wave(x),
    "by position": lambda mixin, x, kw_args: x + kw_args["position_ids"][..., None].cos() * _wave(x),
}
STATEFUL = {
    "convolution": lambda mixin, x, kw_args: last_positions(mixin, x, 3, kw_args).sum(2),
    "running sum": _running_sum,
}
NOT_CACHEABLE = {
    "shift": lambda mixin, x, kw_args: x + _shift(x, 1),
    "far shift": lambda mixin, x, kw_args: x + _shift(x, 14),
    "mean": lambda mixin, x, kw_args: x + x.mean(1, keepdim=True),
    "first two": _add_to_first_two,
    "last": lambda mixin, x, kw_args: torch.cat([x[:, :-1], x[:, -1:] + _wave(x)], 1),
    "by index": lambda mixin, x, kw_args: x + torch.arange(x.size(1))[:, None].cos() * _wave(x),
    "when long": lambda mixin, x, kw_args: x + (x.size(1) > 15) * _wave(x),
    "second position": lambda mixin, x, kw_args: x + x[:, 1, None],
    "counter": _count_passes,
}
#: Right with a cache that has every row, a token at a time.
PLAINLY_CACHEABLE = {
    "by row": lambda mixin, x, kw_args: x + torch.arange(len(x))[:, None, None] * _wave(x),
    "across rows": lambda mixin, x, kw_args: x + x.mean(0),
    "own memory": _own_memory,
}
CHANGES = TOKENWISE | STATEFUL | NOT_CACHEABLE | PLAINLY_CACHEABLE


class Changes(BaseMixin):
    """Applies one of `CHANGES` to the result at `point`. `declared` is None, "cacheable" or "tokenwise"."""

    def __init__(self, change, point="mlp_forward", declared=None):
        super().__init__()
        self.passes, self.memory = 0, {}
        self.cacheable = True if declared == "cacheable" else None

        @non_conflict
        def hook(*args, old_impl, **kw_args):
            return CHANGES[change](self, old_impl(*args, **kw_args), kw_args)

        setattr(self, point, tokenwise(hook) if declared == "tokenwise" else hook)
