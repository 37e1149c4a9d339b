"""A model as generation sees it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F

from sat.errors import CacheError, InputError, listing, warn
from sat.hooks.traits import promises
from sat.model import fast_paths
from sat.model.core import HookedModel
from sat.model.loss import checked_logits, full_pass
from sat.model.pretrained import settings
from sat.ops.kv_cache import FixedStep, KVCache
from sat.ops.masks import Padding
from sat.ops.quantized import rounds_inputs
from sat.transformer_defaults import stock_part


def is_headless(model: HookedModel) -> bool:
    """Whether the model's output is its hidden states, as that of an encoder-decoder's encoder is."""
    chain = model.binding.plan.chain("final_forward")
    mixin = dict(model.mixins.items()).get(chain.provider.owner) if chain.provider else None
    return getattr(mixin, "returns_hidden_states", False) and all(link.traits.is_backbone for link in chain.links)


def _last_logits(
    model: HookedModel,
    projects_all: bool,
    input_ids: torch.Tensor,
    real: torch.Tensor | None,
    cache: KVCache | None,
    keywords: dict[str, Any],
    count: int,
) -> torch.Tensor:
    transformer, padding = model.transformer, Padding(real, causal=True)
    extra = keywords if cache is None else keywords | {"kv_cache": cache}
    if projects_all:
        return full_pass(model, input_ids, None, padding, extra)[0][:, -count:]

    def last_positions() -> torch.Tensor:
        hidden = transformer.encode(input_ids, None, padding, extra)[0]
        return checked_logits(model, transformer.head(hidden[:, -count:], extra | {"parallel_output": False}))

    return transformer.run_pass(model.binding, last_positions)


def _fixed_step(
    model: HookedModel,
    projects_all: bool,
    input_ids: torch.Tensor,
    real: torch.Tensor,
    slots: list[list[torch.Tensor]],
    place: torch.Tensor,
    keywords: dict[str, Any],
) -> torch.Tensor:
    return _last_logits(model, projects_all, input_ids, real, FixedStep(slots, place), keywords, 1)


@functools.cache
def _compiled_step(on_cuda: bool) -> Callable[..., torch.Tensor]:
    return torch.compile(_fixed_step, mode="reduce-overhead" if on_cuda else None)


class Stepper:
    """Implements `sat.generation.protocol.LanguageModel`."""

    start_token: int | None = None

    def __init__(self, model: HookedModel, *, only_reads: bool = False) -> None:
        if not only_reads and is_headless(model):
            raise InputError(
                "This model gives hidden states, not logits. Generate with the whole model, or add a head."
            )
        self._model, self.config, self.tokenizer = model, model.config, model.tokenizer
        self.device, self.group = model.first_weight().device, model.transformer.parallel_group
        self._paths = fast_paths.of(model)
        self.cache_refusal = self._paths.cache_refusal
        has_own_forward = bool(fast_paths.own_forward(model))
        self.takes_keywords = bool(model.config.is_decoder) or has_own_forward or model.binding.has_added_hooks
        has_own_words = (
            has_own_forward or fast_paths.embeds_for_itself(model) or "word_embedding_forward" in model.hooks
        )
        self.vocab_size = None if has_own_words else settings.current_config(model).vocab_size
        self.is_unwatched = not self._paths.needs_all_rows
        self.is_architecture_only = self._paths.is_architecture_only
        self.is_rounded = rounds_inputs(model)
        self._projects_all = bool(fast_paths.needs_all_positions(model))
        self._whole: Any = model
        self._training = [module for module in model.modules() if module.training]

    def read(self, input_ids: torch.Tensor, real: torch.Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
        return keywords

    def last_logits(
        self,
        input_ids: torch.Tensor,
        real: torch.Tensor | None,
        cache: KVCache | None,
        keywords: dict[str, Any],
        count: int,
    ) -> torch.Tensor:
        # Our own code needs no record of views and edits, and keeping one is a twentieth of a small model's step.
        is_bare = self.is_architecture_only and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        with self._evaluating(), torch._C._AutoDispatchBelowADInplaceOrView() if is_bare else nullcontext():
            return _last_logits(self._model, self._projects_all, input_ids, real, cache, keywords, count)

    def compiled_logits(
        self, input_ids: torch.Tensor, real: torch.Tensor | None, cache: KVCache, keywords: dict[str, Any]
    ) -> torch.Tensor:
        if real is None:
            real = input_ids.new_ones(len(input_ids), cache.length + 1, dtype=torch.bool)
        real = F.pad(real, (cache.capacity - real.size(1), 0))
        place, step = input_ids.new_full((1,), cache.length), _compiled_step(self.device.type == "cuda")
        if self.device.type == "cuda":  # CUDA graphs write in place only to buffers that stay where they are
            for buffer in (buffer for slot in cache._slots for buffer in slot):
                torch._dynamo.mark_static_address(buffer, guard=False)
            torch.compiler.cudagraph_mark_step_begin()
        # Each model and stack of mixins is a further graph of the one function.
        limits = torch._dynamo.config.patch(recompile_limit=256, capture_dynamic_output_shape_ops=True)
        with self._evaluating(), limits:
            logits = step(self._model, self._projects_all, input_ids, real, cache._slots, place, keywords).clone()
        cache.length += 1
        return logits

    def draft_refusal(self) -> str | None:
        return self._paths.draft_refusal

    def cache_doubt(self, cache: KVCache) -> str | None:
        suspects = fast_paths.cache_suspects(self._model)
        if not suspects:
            return None
        # A wrapper that passed everything on unchanged only watches, and should see each token once.
        seen = {""}.union(*self.group.gather_objects(cache._seen))
        doubtful = dict.fromkeys(
            f"{link.owner!r} ({link.place})" for sign in suspects if sign in seen for link in suspects[sign]
        )
        if "in place" in seen:
            raise CacheError(
                f"Cached keys or values were edited in place under {listing(doubtful)}. Edit a copy, or use @pre_cache."
            )
        return listing(doubtful) or None

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Dropout is off for each step only, so that the caller finds the model as it was between a stream's steps."""
        if self._training or self._whole.training:
            self._training = [module for module in self._whole.modules() if module.training]
        for module in self._training:
            vars(module)["training"] = False
        try:
            yield
        finally:
            for module in self._training:
                vars(module)["training"] = True


class EncoderDecoderStepper(Stepper):
    """Runs the encoder once, and then steps the decoder."""

    def __init__(self, model: Any) -> None:
        super().__init__(model.decoder)
        self._whole, self.tokenizer, self.start_token = model, model.tokenizer, model.start_token()
        self._training = [module for module in model.modules() if module.training]
        source = Stepper(model.encoder, only_reads=True)
        self.vocab_size = source.vocab_size
        self.takes_keywords = source.takes_keywords or model.decoder.binding.has_added_hooks
        if reason := fast_paths.own_forward(model, like=type(model) if promises(model, "cacheable") else HookedModel):
            warn(f"{reason}, but generation calls only its encode and its decoder.")

    def read(self, input_ids: torch.Tensor, real: torch.Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
        layers, plan = self._model.transformer.layers, self._model.binding.plan
        with torch.no_grad(), self._evaluating():
            states = self._whole.encode(input_ids, attention_mask=real, **keywords)
            # Each layer's keys and values are the same at every step. But a hook may want the states themselves.
            if not any(plan.chain(point).links for point in ("layer_forward", "cross_attention_forward")):
                crosses = [stock_part(layer, "cross_attention") for layer in layers]
                states = [cross.keys_and_values(states) for cross in crosses] if all(crosses) else states
        return keywords | {"encoder_outputs": states, "cross_attention_mask": real[:, None, None]}
