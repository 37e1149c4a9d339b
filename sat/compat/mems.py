"""The model's passes for `filling_sequence`: cached in `mems` where that is right, and plain where it is not."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel

from sat.compat.strategies import Mems, Strategy, check_number
from sat.errors import CacheError, InputError, warn
from sat.generation.attributes import SavedAttributes, SavedRandomState
from sat.generation.turns import turns_of
from sat.generation.verification import are_rounding_errors, cache_advice, epsilon_of, fault_of, relative_errors
from sat.hooks.chain import find_links
from sat.hooks.marks import Stage
from sat.model import fast_paths
from sat.model.base_model import BaseModel
from sat.model.binding import Binding, bind
from sat.model.loss import checked_logits
from sat.model.mixins.cached import CachedAutoregressiveMixin
from sat.model.stepper import hook_owners
from sat.mpu.eval_mode import Evaluation
from sat.ops.state import StateInMemsError

_T = TypeVar("_T")


def update_mems(hiddens: Sequence[torch.Tensor] | None, mems: Mems, max_memory_length: int) -> Mems:
    """Append each layer's `mem_kv` [batch, length, width] to `mems`, and keep the last `max_memory_length`."""
    check_number("max_memory_length", max_memory_length, whole=True)
    if hiddens is None:
        return None
    if not len(hiddens) or not all(isinstance(layer, torch.Tensor) for layer in hiddens):
        raise InputError("update_mems needs a mem_kv tensor from every layer. Add CachedAutoregressiveMixin().")
    joined = torch.stack(list(hiddens)).detach()
    if mems is not None:
        layers, batch, _, width = joined.shape
        if mems.dim() != 4 or (len(mems), mems.size(3)) != (layers, width) or mems.size(1) not in (1, batch):
            raise InputError(
                f"mems has shape {list(mems.shape)}, but the new entries need [{layers}, {batch} or 1, cached length, "
                f"{width}]. Pass the mems of the same model and batch, or None."
            )
        joined = torch.cat([mems.detach().expand(-1, batch, -1, -1), joined], 2)
    return joined[:, :, max(0, joined.size(2) - max_memory_length) :]


class Unwrapped:
    """Calls a model, wrapped or not, for whole logits, without gradients or dropout."""

    def __init__(self, model: Any) -> None:
        self._called = model
        while not isinstance(model, BaseModel):
            inner = getattr(model, "_orig_mod", None) or getattr(model, "module", None)
            if inner is None:
                raise InputError(f"Generation needs a BaseModel, not a {type(model).__name__}. Pass the model itself.")
            if isinstance(model, DistributedDataParallel):
                self._called = inner  # its forward waits for all replicas, which stop at different lengths
            model = inner
        if model.part_names:
            model.check_predicts_tokens()
            raise InputError(
                f"{type(model).__name__} has several transformers. Use model.generate or model.log_probs, or pass "
                "model.decoder, with encoder_outputs=model.encode(input_ids)."
            )
        self.core: BaseModel = model
        self.device, self.group = model.first_weight().device, model.transformer.parallel_group
        #: The hooks that the call began with.
        self.binding = model.binding
        self._evaluation = Evaluation(model)

    def __call__(self, binding: Binding, /, **keywords: Any) -> tuple[torch.Tensor, list[dict[str, Any]]]:
        if keywords.get("parallel_output") and self.group.size > 1:
            raise InputError("Choosing a token needs the whole vocabulary's logits. Leave out parallel_output=True.")
        if self.core.transformer.parallel_output:
            keywords["parallel_output"] = False
        with torch.no_grad(), self._evaluation.mode():
            output = self.core.transformer.running(binding, partial(self._called, **keywords))
        logits, *layers = [output] if isinstance(output, torch.Tensor) else output
        return checked_logits(self.core, logits), [layer if isinstance(layer, dict) else {} for layer in layers]


def _with_mems(model: BaseModel) -> Binding:
    """The model's hooks, with a cache mixin where the KV cache stands. The model stays as it is for other calls."""
    binding = model.binding
    if binding.reads_mems:
        return binding
    mixin, chain = CachedAutoregressiveMixin(), binding.plan.chain("attention_fn")
    mixin.set_transformer(model.transformer)
    wrappers = [*chain.wrappers, *((Stage.CACHE, link) for link in find_links("mems", mixin))]
    chain = dataclasses.replace(chain, wrappers=tuple(sorted(wrappers, key=lambda pair: -pair[0])))
    plan = dataclasses.replace(binding.plan, chains=binding.plan.chains | {"attention_fn": chain})
    return bind(plan, model.transformer, binding.causal, binding.owner, binding.recomputed)


class Passes:
    """The forward passes over one growing sequence, cached for as long as that is right."""

    def __init__(
        self,
        model: Unwrapped,
        mask: torch.Tensor,
        positions: torch.Tensor,
        bias: torch.Tensor | None,
        memory: int,
        keywords: dict[str, Any],
    ) -> None:
        self.model, self._mask, self._positions, self._bias, self._memory = model, mask, positions, bias, memory
        self._keywords, self._encoded = keywords, keywords.get("encoder_outputs")
        #: For each position that has run, the keys that its pass could see.
        self._visible: list[range] = []
        self._caching, binding = True, model.binding
        paths = fast_paths.of(model.core)
        self._undeclared = paths.undeclared
        self._with_mems = _with_mems(model.core)
        self._hook_owners = hook_owners(model.core)
        #: Inside `verified`: each cached step's tokens and logits.
        self._log: list[tuple[torch.Tensor, torch.Tensor]] | None = None
        # A hook or a forward that reads encoder_outputs would not expect keys and values in their place.
        self._reuses_cross = not fast_paths.own_forward(model.core) and all(
            link.point not in ("layer_forward", "cross_attention_forward")
            and (link.traits.is_backbone or link.point == "attention_fn")
            for link in binding.plan.links
        )
        if reason := paths.cache_refusal:
            self._drop_cache(reason)

    @property
    def needs_verifying(self) -> bool:
        return self._caching and bool(self._undeclared)

    def resume(self, mems: Mems, prompt_length: int, batch_size: int) -> Mems:
        """Take `mems` as the cache of the prompt's first tokens."""
        if _rows(self._encoded) not in (1, batch_size):
            raise InputError(f"encoder_outputs has {_rows(self._encoded)} rows. Pass one, for the one prompt.")
        if mems is None:
            return None
        if not isinstance(mems, torch.Tensor) or mems.dim() != 4 or mems.size(1) not in (1, batch_size):
            raise InputError(f"mems must be [layers, {batch_size} or 1, cached length, width], as update_mems builds.")
        length = mems.size(2)
        if length >= prompt_length:
            raise InputError(
                f"mems covers {length} positions, but the prompt has only {prompt_length}. Begin seq with the cached "
                "tokens, and at least one more."
            )
        if length == self._memory < prompt_length - 1:
            raise InputError("mems is as long as max_memory_length, so it may have lost its start. Pass mems=None.")
        self._visible = [range(length)] * length
        return mems[:, :, max(0, length - self._memory) :].to(self.model.device)

    def catch_up(self, tokens: torch.Tensor, mems: Mems) -> Mems:
        """The cache of all but the last token, which given tokens at the end have left behind."""
        if not self._caching:
            return None
        return self.step(tokens[:, :-1], mems)[1] if len(self._visible) < tokens.size(1) - 1 else mems

    def step(self, tokens: torch.Tensor, mems: Mems) -> tuple[torch.Tensor, Mems]:
        """The logits [batch, vocabulary] after `tokens` [batch, length], and the cache of them all."""
        start, length = len(self._visible), tokens.size(1)
        self._visible += [range(max(0, start - self._memory), length)] * (length - start)
        rows = max(len(tokens), 1 if start else _rows(self._encoded), 1 if mems is None else mems.size(1))
        tokens = tokens.expand(rows, -1)
        if self._caching and start and (mems is None or mems.size(2) > start):
            self._drop_cache("The strategy did not return the mems that it was given.")
        if not self._caching:
            return self._uncached(tokens), None
        try:
            logits, mems = self._cached(tokens, start, mems)
        except StateInMemsError as error:
            self._drop_cache(str(error))
            return self._uncached(tokens), None
        if self._log is not None and self._caching and start:
            self._log.append((tokens.clone(), logits.clone()))  # a strategy may edit both
        return logits, mems

    def verified(self, fill: Callable[[], _T], strategy: Strategy) -> _T:
        """What `fill`, which takes steps, returns when they are uncached ones.

        One uncached pass checks the cached steps. On a mismatch `fill` runs again without the cache, with the hooks,
        the strategy and torch's random numbers as they were.
        """
        with turns_of(self._hook_owners).alone():
            attributes, start = SavedAttributes([strategy, *self._hook_owners]), len(self._visible)
            random_state, self._log = SavedRandomState(self.model.device), []
            try:
                result = fill()
                if all(self._matches_uncached(self._log[:end]) for end in _ends_of_rows(self._log)):
                    return result
                fault = "gives another result than an uncached pass"
            except CacheError:  # the caller's mems do not fit
                raise
            except Exception as error:  # if the cache is not to blame, the uncached run raises it again
                fault = fault_of(error)
            finally:
                self._log = None
            attributes.restore()
            random_state.restore()
        del self._visible[start:]
        self._caching = False
        result = fill()
        self._drop_cache(cache_advice(fault, self._undeclared))
        return result

    def _matches_uncached(self, log: list[tuple[torch.Tensor, torch.Tensor]]) -> bool:
        tokens, attributes = log[-1][0], SavedAttributes(self._hook_owners)
        whole, keys = slice(0, tokens.size(1)), torch.arange(tokens.size(1), device=tokens.device)
        ends = tokens.new_tensor([visible.stop for visible in self._visible[whole]])
        mask = self._mask_of_memory(tokens) * (keys < ends[:, None])  # a step could not see later tokens
        expected = self._call(self.model.binding, tokens, whole, whole, mask, None, verifying=True)[0]
        attributes.restore()
        epsilon, errors = epsilon_of(self.model.core, self.model.core.first_weight()), []
        for earlier, logits in log:
            # A strategy may have reordered the rows, so each one's earlier self is found by its tokens.
            is_start = (tokens[:, None, : earlier.size(1)] == earlier).all(-1)
            own_row = torch.eye(*is_start.shape, device=tokens.device)
            rows = (is_start * (1 + own_row)).argmax(1)
            place = earlier.size(1) - tokens.size(1) - 1
            errors.append(relative_errors(logits[rows], expected[:, place], epsilon).where(is_start.any(1), torch.inf))
        return all(self.model.group.gather_objects(are_rounding_errors(torch.cat(errors), epsilon)))

    def _cached(self, tokens: torch.Tensor, start: int, mems: Mems) -> tuple[torch.Tensor, Mems]:
        queries, keys = (
            slice(start, tokens.size(1)),
            slice(start - (0 if mems is None else mems.size(2)), tokens.size(1)),
        )
        logits, layers = self._call(self._with_mems, tokens, queries, keys, self._mask[..., queries, keys], mems)
        new: list[Any] = [layer.get("mem_kv") for layer in layers]
        if reason := _unusable(new, tokens.size(1) - start):
            self._drop_cache(reason)
            return self._uncached(tokens) if start else logits[:, -1], None
        if self._reuses_cross and isinstance(self._encoded, torch.Tensor):
            self._encoded = [layer.get("mem_cross") for layer in layers]
        return logits[:, -1], update_mems(new, mems, self._memory)

    def _uncached(self, tokens: torch.Tensor) -> torch.Tensor:
        whole = slice(0, tokens.size(1))
        return self._call(self.model.binding, tokens, whole, whole, self._mask_of_memory(tokens), None)[0][:, -1]

    def _mask_of_memory(self, tokens: torch.Tensor) -> torch.Tensor:
        """The mask over all `tokens`, hiding what a cache would have forgotten."""
        length = tokens.size(1)
        mask, starts = self._mask[..., :length, :length], [visible.start for visible in self._visible[:length]]
        if starts[-1] == 0:
            return mask
        return mask * (torch.arange(length, device=mask.device) >= tokens.new_tensor(starts)[:, None])

    def _call(
        self,
        binding: Binding,
        tokens: torch.Tensor,
        queries: slice,
        keys: slice,
        mask: torch.Tensor,
        mems: Mems,
        **more: Any,
    ) -> tuple[torch.Tensor, list[dict[str, Any]]]:
        with turns_of(self._hook_owners).together():
            return self.model(
                binding,
                input_ids=tokens[:, queries].contiguous(),
                position_ids=self._positions[..., queries],
                attention_mask=mask,
                mems=mems,
                log_attention_weights=None if self._bias is None else self._bias[..., queries, keys],
                **self._keywords | {"encoder_outputs": _for_rows(self._encoded, len(tokens))} | more,
            )

    def _drop_cache(self, reason: str) -> None:
        warn(f"Generating without the cache, which is slower, and mems is neither read nor returned. {reason}")
        self._caching = False


def _ends_of_rows(log: list[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[int]:
    """The numbers of steps after which some row does not go on, as a pruned beam. Each needs a check of its own."""
    for end, ((tokens, _), (later, _)) in enumerate(itertools.pairwise(log), 1):
        if not bool((later[:, None, : tokens.size(1)] == tokens).all(-1).any(0).all()):
            yield end
    if log:
        yield len(log)


def _unusable(reported: list[Any], tokens: int) -> str | None:
    """Why the layers' `mem_kv` cannot be cached, if so."""
    for layer, new in enumerate(reported or [None]):
        if new is None:
            return (
                f"Layer {layer} reports no mem_kv. A hook that replaces attention must call "
                "self.transformer.hooks['attention_fn'] once and pass **kw_args on."
            )
        if new.size(1) != tokens:
            return f"A hook turned {tokens} new tokens into {new.size(1)} keys. Mark one that adds keys @post_cache."
    return None


def _rows(encoded: Any) -> int:
    if isinstance(encoded, list | tuple):
        return max(map(_rows, encoded), default=1)
    return len(encoded) if isinstance(encoded, torch.Tensor) else 1


def _for_rows(encoded: Any, rows: int) -> Any:
    """`encoder_outputs`, a tensor or each layer's keys and values, with a row for each sample."""
    if isinstance(encoded, list | tuple):
        return [_for_rows(part, rows) for part in encoded]
    return encoded[:rows].expand(rows, *encoded.shape[1:]) if isinstance(encoded, torch.Tensor) else encoded
