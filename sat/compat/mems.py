"""The model's passes for `filling_sequence`: cached in `mems` where that is right, and plain where it is not."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from sat.compat.strategies import Mems, check_number
from sat.errors import InputError, listing, warn
from sat.generation.decoder import logits_agree
from sat.model import fast_paths
from sat.model.base_model import BaseModel
from sat.model.binding import unmarked_behind_cache
from sat.model.loss import checked_logits
from sat.model.mixins.cached import CachedAutoregressiveMixin
from sat.model.modes import evaluating
from sat.ops.precision import at_least_fp32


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

    def caching(self) -> AbstractContextManager[Any]:
        """A cache mixin that is added last stands where the KV cache does."""
        if self.core.mixin_stack.binding.reads_mems:
            return nullcontext()
        return self.core.using(**{"filling-sequence-cache": CachedAutoregressiveMixin()})

    def __call__(self, **keywords: Any) -> tuple[torch.Tensor, list[dict[str, Any]]]:
        if keywords.get("parallel_output") and self.group.size > 1:
            raise InputError("Choosing a token needs the whole vocabulary's logits. Leave out parallel_output=True.")
        if self.core.transformer.parallel_output:
            keywords["parallel_output"] = False
        with torch.no_grad(), evaluating(self.core):
            output = self._called(**keywords)
        logits, *layers = [output] if isinstance(output, torch.Tensor) else output
        return checked_logits(self.core, logits), [layer if isinstance(layer, dict) else {} for layer in layers]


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
        #: For each position that has run, the first key that was still in memory.
        self._oldest: list[int] = []
        self._caching, binding = True, model.core.mixin_stack.binding
        # Whoever adds the mixin has chosen its place. Where we add it, unmarked hooks may not expect a cache.
        self._doubtful = [] if binding.reads_mems else unmarked_behind_cache(binding.plan)
        # A hook or a forward that reads encoder_outputs would not expect keys and values in their place.
        self._reuses_cross = not fast_paths.own_forward(model.core) and all(
            link.point not in ("layer_forward", "cross_attention_forward")
            and (link.traits.is_backbone or link.point == "attention_fn")
            for link in binding.plan.links
        )
        if reason := fast_paths.cache_refusal(model.core):
            self._drop_cache(reason)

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
        self._oldest = [0] * length
        return mems[:, :, max(0, length - self._memory) :].to(self.model.device)

    def catch_up(self, tokens: torch.Tensor, mems: Mems) -> Mems:
        """The cache of all but the last token, which given tokens at the end have left behind."""
        if not self._caching:
            return None
        return self.step(tokens[:, :-1], mems)[1] if len(self._oldest) < tokens.size(1) - 1 else mems

    def step(self, tokens: torch.Tensor, mems: Mems) -> tuple[torch.Tensor, Mems]:
        """The logits [batch, vocabulary] after `tokens` [batch, length], and the cache of them all."""
        start = len(self._oldest)
        self._oldest += [max(0, start - self._memory)] * (tokens.size(1) - start)
        rows = max(len(tokens), 1 if start else _rows(self._encoded), 1 if mems is None else mems.size(1))
        tokens = tokens.expand(rows, -1)
        if self._caching and start and (mems is None or mems.size(2) > start):
            self._drop_cache("The strategy did not return the mems that it was given.")
        if not self._caching:
            return self._uncached(tokens), None
        if self._doubtful and start:
            return self._verified(tokens, start, mems)
        return self._cached(tokens, start, mems)

    def _cached(self, tokens: torch.Tensor, start: int, mems: Mems) -> tuple[torch.Tensor, Mems]:
        queries, keys = (
            slice(start, tokens.size(1)),
            slice(start - (0 if mems is None else mems.size(2)), tokens.size(1)),
        )
        with self.model.caching():
            logits, layers = self._call(tokens, queries, keys, self._mask[..., queries, keys], mems)
        new: list[Any] = [layer.get("mem_kv") for layer in layers]
        if reason := _unusable(new, tokens.size(1) - start):
            self._drop_cache(reason)
            return self._uncached(tokens) if start else logits, None
        if self._reuses_cross and isinstance(self._encoded, torch.Tensor):
            self._encoded = [layer.get("mem_cross") for layer in layers]
        return logits, update_mems(new, mems, self._memory)

    def _uncached(self, tokens: torch.Tensor) -> torch.Tensor:
        whole = slice(0, tokens.size(1))
        mask = self._mask[..., whole, whole]
        if self._oldest[-1]:  # hide what a cache would have forgotten
            mask = mask * (torch.arange(whole.stop, device=mask.device) >= tokens.new_tensor(self._oldest)[:, None])
        return self._call(tokens, whole, whole, mask, None)[0]

    def _verified(self, tokens: torch.Tensor, start: int, mems: Mems) -> tuple[torch.Tensor, Mems]:
        """A hook can be right on the prompt and wrong on one query against many keys. One plain pass tells."""
        expected, doubtful, self._doubtful = self._uncached(tokens), self._doubtful, []
        try:
            logits, mems = self._cached(tokens, start, mems)
            if not self._caching or logits_agree(logits, expected):
                return logits, mems
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, InputError):
            pass
        hooks = listing(f"{link.owner!r} ({link.place})" for link in doubtful)
        self._drop_cache(
            f"The result changes with the cache under {hooks}. Mark a wrapper that works on new positions @pre_cache."
        )
        return expected, None

    def _call(
        self, tokens: torch.Tensor, queries: slice, keys: slice, mask: torch.Tensor, mems: Mems
    ) -> tuple[torch.Tensor, list[dict[str, Any]]]:
        logits, layers = self.model(
            input_ids=tokens[:, queries].contiguous(),
            position_ids=self._positions[..., queries],
            attention_mask=mask,
            mems=mems,
            log_attention_weights=None if self._bias is None else self._bias[..., queries, keys],
            **self._keywords | {"encoder_outputs": _for_rows(self._encoded, len(tokens))},
        )
        return at_least_fp32(logits[:, -1]), layers

    def _drop_cache(self, reason: str) -> None:
        warn(f"Generating without the cache, which is slower, and mems is neither read nor returned. {reason}")
        self._caching = False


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
