"""Runs a model for `filling_sequence`, with SwissArmyTransformer's `mems` tensor as the cache.

Unlike a `KVCache`, `mems` is one plain tensor [layers, batch, cached length, width] that passes through the caller's
hands at each step. `CachedAutoregressiveMixin` reads it, and reports each layer's new entries as `mem_kv`.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sat.compat.strategies import Mems, check_number
from sat.errors import CacheError, InputError, warn
from sat.generation.verification import BaseDecoder, cache_advice, describe_fault
from sat.hooks.chain import find_links
from sat.hooks.marks import Stage
from sat.model import fast_paths
from sat.model.base_model import BaseModel
from sat.model.binding import Binding, bind
from sat.model.loss import checked_logits
from sat.model.mixins.cached import CachedAutoregressiveMixin
from sat.model.stepper import Stepper
from sat.mpu.eval_mode import Evaluation
from sat.ops.layer_state import StateInMemsError

_WITHOUT_CACHE = "Generating without the cache, which is slower, and mems is neither read nor returned."


def update_mems(hiddens: Sequence[Tensor] | None, mems: Mems, max_memory_length: int) -> Mems:
    """Append each layer's `mem_kv` [batch, length, width] to `mems`, and keep the last `max_memory_length` positions.

    `mems` is [layers, batch or 1, cached length, width], or None at the start.
    """
    check_number("max_memory_length", max_memory_length, whole=True)
    if hiddens is None:
        return None
    if not len(hiddens) or not all(isinstance(layer, Tensor) for layer in hiddens):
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


class ModelCaller:
    """Calls a model as SwissArmyTransformer's generation does: through any wrappers, without gradients or dropout.

    `model` is the `BaseModel` inside wrappers such as `torch.compile` or a DeepSpeed engine.
    """

    def __init__(self, wrapped: nn.Module) -> None:
        self._callable = wrapped
        model: Any = wrapped
        while not isinstance(model, BaseModel):
            inner = getattr(model, "_orig_mod", None) or getattr(model, "module", None)
            if inner is None:
                raise InputError(f"Generation needs a BaseModel, not a {type(model).__name__}. Pass the model itself.")
            if isinstance(model, DistributedDataParallel):
                self._callable = inner  # DDP's forward waits for all replicas, which stop at different lengths
            model = inner
        if model.part_names:
            model.check_predicts_tokens()
            raise InputError(
                f"{type(model).__name__} has several transformers. Use model.generate or model.log_probs, or pass "
                "model.decoder, with encoder_outputs=model.encode(input_ids)."
            )
        self.model: BaseModel = model
        self.device = model.first_weight().device
        #: The hooks that the model had when the call began.
        self.binding = model.binding
        self._evaluation = Evaluation(model)

    def __call__(self, binding: Binding, /, **keywords: Any) -> tuple[Tensor, list[dict[str, Any]]]:
        """Run the model with the hooks of `binding`. Returns the full logits, and each layer's `output_this_layer`."""
        transformer = self.model.transformer
        if keywords.get("parallel_output") and transformer.parallel_group.size > 1:
            raise InputError("Choosing a token needs the whole vocabulary's logits. Leave out parallel_output=True.")
        if transformer.parallel_output:
            keywords["parallel_output"] = False
        with torch.no_grad(), self._evaluation.mode():
            output = transformer.running(binding, partial(self._callable, **keywords))
        logits, *layers = [output] if isinstance(output, Tensor) else output
        return checked_logits(self.model, logits), [layer if isinstance(layer, dict) else {} for layer in layers]


class MemsDecoder(BaseDecoder):
    """The decoder under `filling_sequence`: it gives the logits after its `tokens`, and keeps their cache in `mems`.

    `mask` and `bias` are [batch or 1, heads or 1, T, T] and `positions` [..., T], for the full length T. Each pass
    takes its slice of them. If the model's hooks cannot be cached, it warns, and `mems` is None from then on.
    """

    def __init__(
        self,
        caller: ModelCaller,
        prompt: Tensor,
        mems: Mems,
        *,
        mask: Tensor,
        positions: Tensor,
        bias: Tensor | None,
        max_memory_length: int,
        keywords: dict[str, Any],
    ) -> None:
        super().__init__(Stepper(caller.model, needs_logits=False))
        self._caller = caller
        self._mask, self._positions, self._bias = mask, positions, bias
        self._max_memory_length = max_memory_length
        self._keywords = keywords
        self._encoder_outputs = keywords.get("encoder_outputs")
        self._caching_binding = _with_cache_mixin(caller.model)
        self._reuses_cross_keys = _can_reuse_cross_keys(caller.model)

        cached_length = 0 if mems is None else mems.size(2)
        #: For each position that has run, the key positions that its pass could see.
        self._visible_keys = [range(cached_length)] * cached_length
        self.mems = None if mems is None else mems[:, :, max(0, cached_length - max_memory_length) :].to(caller.device)
        # The prompt runs once for all samples, unless they already differ in their mems or their encoder's output.
        self._tokens = prompt.expand(max(count_rows(self._encoder_outputs), self._mems_rows()), -1)
        self._is_cached = True
        if self.model.cache_refusal:
            self._drop_cache(self.model.cache_refusal)

    @property
    def tokens(self) -> Tensor:
        return self._tokens

    @property
    def is_cached(self) -> bool:
        return self._is_cached

    def advance(self, tokens: Tensor, mems: Mems) -> None:
        """Take the longer `tokens` [batch, length] and the `mems` that a strategy has returned.

        The strategy may have reordered, repeated or dropped rows. To verify them, each is traced by its tokens.
        """
        if self._log:
            continues = (tokens[:, None, : self._tokens.size(1)] == self._tokens).all(-1)  # [new rows, old rows]
            # Among equal rows, a row prefers itself as its parent.
            is_same_row = torch.eye(*continues.shape, device=tokens.device)
            parents = (continues * (1 + is_same_row)).argmax(1).masked_fill(~continues.any(1), -1)
            on_host = parents.tolist()
            if -1 not in on_host:
                self._log_reorder(parents, on_host)
            else:  # the strategy rewrote earlier tokens, so verify the steps so far while that is still possible
                self._verify()
                self._log.clear()
        self._tokens, self.mems = tokens, mems

    def catch_up(self) -> None:
        """Extend `mems` to all tokens but the last, in case the sequence ends with given tokens that have not run."""
        if not self._is_cached:
            self.mems = None
        elif len(self._visible_keys) < self._tokens.size(1) - 1:
            with self.lock.shared():
                self._run_to(self._tokens.size(1) - 1)

    def snapshot(self) -> tuple[Tensor, Mems, int]:
        return self._tokens, self.mems, len(self._visible_keys)

    def restore(self, snapshot: tuple[Tensor, Mems, int]) -> None:
        self._tokens, self.mems, length = snapshot
        del self._visible_keys[length:]

    def fall_back(self, error: Exception) -> str:
        if isinstance(error, CacheError):  # the caller's mems do not fit the model
            raise error
        advice = cache_advice(describe_fault(error), self.model.undeclared)
        self._is_cached = False
        return f"{_WITHOUT_CACHE} {advice}"

    def _uncached_outputs(self, rows: Tensor | None, length: int, count: int) -> Tensor:
        tokens = self._tokens[:, :length]  # run all rows, because the caller's keywords cannot be cut down to a subset
        ends = tokens.new_tensor([visible.stop for visible in self._visible_keys[:length]])
        had_run = torch.arange(length, device=tokens.device) < ends[:, None]  # a step could not see later tokens
        return self._uncached_pass(tokens, self._memory_mask(length) * had_run, verifying=True)[:, -count:]

    def _next_logits(self) -> Tensor:
        return self._run_to(self._tokens.size(1))

    def _run_to(self, length: int) -> Tensor:
        """Run the tokens up to `length` that have not run yet, and return the logits [batch, vocabulary] after them."""
        start = len(self._visible_keys)
        self._visible_keys += [range(max(0, start - self._max_memory_length), length)] * (length - start)
        tokens = self._tokens[:, :length].expand(max(len(self._tokens), self._mems_rows()), -1)
        if self._is_cached and start and (self.mems is None or self.mems.size(2) > start):
            self._drop_cache("The strategy did not return the mems that it was given.")
        if self._is_cached and self._is_stale(start, length):
            self._verify()  # no longer pass could reproduce the steps so far
            self._log.clear()
            if self._visible_keys[-1].start == 0:
                self.mems, start = None, 0
            else:
                self._drop_cache("The rotary frequencies have changed, and max_memory_length has dropped the start.")
        if self._is_cached:
            try:
                logits = self._cached_pass(tokens, start)
            except StateInMemsError as error:
                self._drop_cache(str(error))
            else:
                if start == 0:  # a prefill is an uncached pass itself, so it is right even if the cache is not
                    return logits
                if self._is_cached:
                    self._log_step(length, logits)
                    return logits
        self.mems = None
        return self._uncached_pass(tokens, self._memory_mask(length))[:, -1]

    def _is_stale(self, start: int, length: int) -> bool:
        """Whether the positions from `start` to `length` change the keys and values of those before them."""
        if not (start and self.model.refill_lengths):
            return False
        before, after = (int(self._positions[..., :end].max()) for end in (start, length))
        return any(before < limit <= after for limit in self.model.refill_lengths)

    def _cached_pass(self, tokens: Tensor, start: int) -> Tensor:
        """Run the tokens from `start` on over `mems`, add their entries to it, and return the last logits."""
        length = tokens.size(1)
        queries = slice(start, length)
        keys = slice(start - (0 if self.mems is None else self.mems.size(2)), length)
        logits, layers = self._call(
            self._caching_binding, tokens, queries, keys, self._mask[..., queries, keys], self.mems
        )
        entries: list[Any] = [layer.get("mem_kv") for layer in layers]
        reason = _why_not_cacheable(entries, length - start)
        if reason:
            self._drop_cache(reason)
            self.mems = None
        else:
            self.mems = update_mems(entries, self.mems, self._max_memory_length)
            if self._reuses_cross_keys and isinstance(self._encoder_outputs, Tensor):
                self._encoder_outputs = [layer.get("mem_cross") for layer in layers]
        return logits[:, -1]

    def _uncached_pass(self, tokens: Tensor, mask: Tensor, **more_keywords: Any) -> Tensor:
        whole = slice(0, tokens.size(1))
        return self._call(self._caller.binding, tokens, whole, whole, mask, None, **more_keywords)[0]

    def _call(
        self,
        binding: Binding,
        tokens: Tensor,
        queries: slice,
        keys: slice,
        mask: Tensor,
        mems: Mems,
        **more_keywords: Any,
    ) -> tuple[Tensor, list[dict[str, Any]]]:
        encoder_outputs = _expand_rows(self._encoder_outputs, len(tokens))
        return self._caller(
            binding,
            input_ids=tokens[:, queries].contiguous(),
            position_ids=self._positions[..., queries],
            attention_mask=mask,
            mems=mems,
            log_attention_weights=None if self._bias is None else self._bias[..., queries, keys],
            **self._keywords | {"encoder_outputs": encoder_outputs} | more_keywords,
        )

    def _memory_mask(self, length: int) -> Tensor:
        """Return the mask for an uncached pass, which hides the keys that `max_memory_length` would have dropped."""
        mask = self._mask[..., :length, :length]
        if self._visible_keys[length - 1].start == 0:
            return mask
        starts = torch.tensor([visible.start for visible in self._visible_keys[:length]], device=mask.device)
        return mask * (torch.arange(length, device=mask.device) >= starts[:, None])

    def _mems_rows(self) -> int:
        return 1 if self.mems is None else self.mems.size(1)

    def _drop_cache(self, reason: str) -> None:
        warn(f"{_WITHOUT_CACHE} {reason}")
        self._is_cached = False


def _with_cache_mixin(model: BaseModel) -> Binding:
    """Return the model's hooks, plus a `CachedAutoregressiveMixin` in the KV cache's place if it has none.

    The mixin is not added to the model, so other calls do not see it.
    """
    binding = model.binding
    if binding.reads_mems:
        return binding
    mixin = CachedAutoregressiveMixin()
    mixin.set_transformer(model.transformer)
    chain = binding.plan.chain("attention_fn")
    wrappers = [*chain.wrappers, *((Stage.CACHE, link) for link in find_links("mems", mixin))]
    chain = dataclasses.replace(chain, wrappers=tuple(sorted(wrappers, key=lambda pair: -pair[0])))
    plan = dataclasses.replace(binding.plan, chains=binding.plan.chains | {"attention_fn": chain})
    return bind(plan, model.transformer, binding.causal, binding.owner, binding.recomputed)


def _can_reuse_cross_keys(model: BaseModel) -> bool:
    """Whether later steps may pass each layer's cross-attention keys and values in place of `encoder_outputs`.

    That saves projecting them again, but a user's hook or `forward` that reads `encoder_outputs` would not expect it.
    """
    if fast_paths.own_forward(model):
        return False
    for link in model.binding.plan.links:
        if link.point in ("layer_forward", "cross_attention_forward"):
            return False
        if not (link.traits.is_backbone or link.point == "attention_fn"):
            return False
    return True


def _why_not_cacheable(entries: list[Tensor | None], new_tokens: int) -> str | None:
    """Return why the layers' `mem_kv` entries cannot go into `mems`, or None if they can."""
    for layer, entry in enumerate(entries or [None]):
        if entry is None:
            return (
                f"Layer {layer} reports no mem_kv. A hook that replaces attention must call "
                "self.transformer.hooks['attention_fn'] once and pass **kw_args on. If the layer is a recurrence "
                "or a convolution, use model.generate, whose cache can hold its state."
            )
        if entry.size(1) != new_tokens:
            return (
                f"A hook turned {new_tokens} new tokens into {entry.size(1)} keys. Mark one that adds keys @post_cache."
            )
    return None


def count_rows(encoder_outputs: object) -> int:
    """Return the batch size of `encoder_outputs`, which is a tensor, each layer's keys and values, or None."""
    if isinstance(encoder_outputs, list | tuple):
        return max(map(count_rows, encoder_outputs), default=1)
    return len(encoder_outputs) if isinstance(encoder_outputs, Tensor) else 1


def _expand_rows(encoder_outputs: Any, rows: int) -> Any:
    """Return `encoder_outputs` with the batch size `rows`, by repeating its one row or dropping its last ones."""
    if isinstance(encoder_outputs, list | tuple):
        return [_expand_rows(part, rows) for part in encoder_outputs]
    if isinstance(encoder_outputs, Tensor):
        return encoder_outputs[:rows].expand(rows, *encoder_outputs.shape[1:])
    return encoder_outputs
