"""Lets a hook carry state from earlier positions to later ones, in a way that also works with the KV cache.

A cached step shows a hook only the new positions. A token shift, a convolution or a recurrence therefore keeps what
it needs of earlier ones in `layer_state`, or gets it from `last_positions`.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from sat.errors import CacheError, InputError, MixinError
from sat.ops.kv_cache import KVCache
from sat.ops.sequence_share import share_in

__all__ = ["last_positions", "layer_state"]


class StateInMemsError(CacheError):
    """Raised when a hook uses `layer_state` in a pass that is cached in `mems`, which cannot hold such state."""


class LayerStates:
    """The dicts behind `layer_state` in one layer of one pass. Hooks pass it on as the keyword `layer_states`.

    A hook may run twice in a pass: in a looped layer, or when a checkpoint recomputes it. Its first run leaves the
    state at the end of the sequence, so each further run gets a branch, which starts from the same state as the first.
    """

    def __init__(self, path: tuple[Hashable, ...], inherited: dict[Hashable, dict[Any, Any]] | None = None) -> None:
        #: The layer, and then each repeated run that leads here. It is the same in every pass.
        self._path = path
        self._inherited = inherited or {}
        self._dicts: dict[Hashable, dict[Any, Any]] = {}
        #: For each hook that has run here: how often, and the entries before its first run.
        self._runs: dict[Hashable, tuple[int, dict[Hashable, dict[Any, Any]]]] = {}
        #: The (dict, key, value) entries that this branch took over from `inherited`.
        self._borrowed: list[tuple[dict[Any, Any], Any, Any]] = []

    def dict_of(self, owner: object, layer_id: int | None, cache: KVCache | None) -> dict[Any, Any]:
        """Return the state dict of `owner` in this layer. With a `cache` it lives there, and so outlasts the pass."""
        name = (id(owner), layer_id)
        if name not in self._dicts:
            state = self._dicts[name] = {} if cache is None else cache.state(owner, layer_id, self._path)
            for key, value in self._inherited.get(name, {}).items():
                if key not in state:
                    state[key] = value
                    self._borrowed.append((state, key, value))
        return self._dicts[name]

    def branch_for(self, hook: Hashable) -> "LayerStates | None":
        """Count a run of `hook`. Its first run uses these dicts and gets None; a later one gets a new branch."""
        if hook not in self._runs:
            before = self._inherited
            if self._dicts:
                before = before | {name: dict(state) for name, state in self._dicts.items()}
            self._runs[hook] = (1, before)
            return None
        count, before = self._runs[hook]
        self._runs[hook] = (count + 1, before)
        return LayerStates((*self._path, hook, count), before)

    def end_branch(self) -> None:
        """Remove the inherited entries that this branch did not change, so that the next pass inherits fresh ones."""
        for state, key, value in self._borrowed:
            if key in state and state[key] is value:
                del state[key]


def run_with_own_state(
    name: str, function: Callable[..., Any], old_impl: Callable[..., Any] | None, /, *args: Any, **kw_args: Any
) -> Any:
    """Call the hook `function` so that it does not see `layer_state` left by its own earlier runs in this pass.

    `name` identifies the hook within its layer. `old_impl` is the rest of the chain for a wrapper, and otherwise None.
    """
    if old_impl is not None:
        kw_args.setdefault("old_impl", old_impl)
    # This runs around every hook in every layer, so the usual case, a first run, does as little as it can.
    states, layer_id = kw_args.get("layer_states"), kw_args.get("layer_id")
    if states is None:  # outside the layers, each chain has its own
        states = kw_args["layer_states"] = LayerStates((name,))
    if type(layer_id) is not int:
        layer_id = _layer_of(kw_args)
    expert = kw_args.get("expert_id")  # which experts run differs from pass to pass, so each is counted alone
    branch = states.branch_for((name, layer_id, expert if type(expert) is int else None))
    if branch is None:
        return function(*args, **kw_args)
    kw_args["layer_states"] = branch
    result = function(*args, **kw_args)
    branch.end_branch()
    return result


def layer_state(owner: object, kw_args: Mapping[str, Any]) -> dict[Any, Any]:
    """Return a dict in which `owner`, a mixin or a module, can keep state from earlier positions. Each layer has one.

    It is empty at the start of a sequence, and in every pass without a cache. With a cache it lasts from pass to pass.
    Its tensors must have the batch first. They then follow beams, repeated prompts, dropped rows and drafts.
    A hook that runs several times in one layer and pass has a dict for each run.
    """
    if share_in(kw_args) is not None:
        raise MixinError(
            f"{type(owner).__name__} uses layer_state, which does not reach from one rank's share of the positions "
            "to the next. Take @tokenwise and supports_sequence_parallelism off it, and it gets the whole sequence."
        )
    cache = kw_args.get("kv_cache")
    if cache is None and kw_args.get("mems") is not None:
        raise StateInMemsError(
            f"{type(owner).__name__} uses layer_state, which mems cannot carry. Use model.generate, or kv_cache=."
        )
    states = kw_args.get("layer_states") or LayerStates(())
    return states.dict_of(owner, _layer_of(kw_args), cache)


def last_positions(owner: object, x: Tensor, k: int, kw_args: Mapping[str, Any], name: str = "") -> Tensor:
    """Return a window of the last `k` positions of `x` [batch, length, ...] at each position: [batch, length, k, ...].

    A position's own entry is last. Padding is skipped, and there are zeros before the start of a document. Positions of
    earlier passes come from `layer_state`. Several calls in one layer are told apart by their order, so only a call
    that some passes leave out needs a `name`.
    """
    if type(k) is not int or k < 1:
        raise InputError(f"last_positions needs a whole number of positions from 1, but k is {k!r}.")
    if kw_args.get("expert_id") is not None:
        raise InputError("An expert sees only the tokens routed to it. Call last_positions from layer_forward.")
    real, documents = kw_args.get("real_tokens"), kw_args.get("document_ids")
    lengths = [marks.size(1) for marks in (real, documents) if marks is not None]
    if x.dim() < 2 or any(length != x.size(1) for length in lengths):
        raise InputError(
            f"last_positions needs x as [batch, {lengths[0] if lengths else 'length'}, ...], but it has shape "
            f"{list(x.shape)}. Put the positions second."
        )
    share = share_in(kw_args)
    if share is not None:  # padding may put a position's neighbours in any earlier share
        return share.cut(last_positions(owner, share.gather(x), k, share.whole_marks(kw_args), name))
    state, cache = layer_state(owner, kw_args), kw_args.get("kv_cache")
    if k == 1:
        return x[:, :, None]
    entry, history = None, None
    if cache is not None:
        entry = ("last_positions", name, cache.count_call((id(owner), _layer_of(kw_args), name)))
        history = state.get(entry)
    if history is None:
        history = x.new_zeros(len(x), k - 1, *x.shape[2:])

    if real is None and documents is None:
        joined = torch.cat([history, x], 1)
        windows, history = joined.unfold(1, k, 1).movedim(-1, 2), joined[:, x.size(1) :]
    else:
        earlier = _earlier_positions(history, x, real, documents)
        windows, history = torch.cat([earlier[:, :-1], x[:, :, None]], 2), earlier[:, -1]
    if entry is not None:
        state[entry] = history.detach().clone()  # a view would keep the whole prompt's tensor alive
    return windows


def _earlier_positions(history: Tensor, x: Tensor, real: Tensor | None, documents: Tensor | None) -> Tensor:
    """Return the k - 1 real positions before each position of `x`, as [batch, length + 1, k - 1, ...].

    `history` [batch, k - 1, ...] precedes `x`. The extra, last entry of the result is the next pass's history.
    """
    batch, length = x.shape[:2]
    count = history.size(1)
    real = x.new_ones(batch, length, dtype=torch.bool) if real is None else real.expand(batch, -1)
    rows = torch.arange(batch, device=x.device)[:, None]
    real_first = (~real).int().argsort(dim=1, stable=True)
    # A position with n real ones before it finds those that it needs at n to n + count, behind the history.
    before = torch.nn.functional.pad(real.cumsum(1), (1, 0))
    places = before[:, :, None] + torch.arange(count, device=x.device)
    earlier = torch.cat([history, x[rows, real_first]], 1)[rows[:, :, None], places]
    if documents is None:
        return earlier
    documents = documents.expand(batch, -1)
    of_real = documents[rows, real_first]
    # The cached positions belong to the first document.
    of_real = torch.cat([of_real[:, :1].expand(-1, count), of_real], 1)
    own = torch.cat([documents, of_real[rows, places[:, -1, -1:]]], 1)  # the next pass continues the last document
    is_same = of_real[rows[:, :, None], places] == own[:, :, None]
    return torch.where(is_same.view(*is_same.shape, *[1] * (x.dim() - 2)), earlier, 0)


def _layer_of(kw_args: Mapping[str, Any]) -> int | None:
    layer_id = kw_args.get("layer_id")
    return None if layer_id is None else int(layer_id)
