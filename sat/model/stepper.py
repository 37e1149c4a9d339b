"""Runs a model's forward passes for generation, by implementing `sat.generation.language_model.LanguageModel`."""

import functools
from collections.abc import Callable, Hashable, Mapping, MutableSet, Sequence
from contextlib import nullcontext
from types import MappingProxyType
from typing import Any

import torch

from sat import torch_private
from sat.errors import InputError, warn
from sat.generation.compiled_step import CompiledStep, compile_refusal, fixed_cache
from sat.generation.language_model import Prediction
from sat.generation.options import keywords_named_in
from sat.generation.verification import epsilon_of
from sat.hooks.marks import promises
from sat.model import fast_paths
from sat.model.binding import open_calls
from sat.model.core import HookedModel
from sat.model.image_tokens import image_input_of, image_mixin_of
from sat.model.loss import checked_logits, full_pass
from sat.model.settings import live_config
from sat.mpu.eval_mode import Evaluation
from sat.ops.cache_slots import StateSlot
from sat.ops.fixed_cache import FixedCache, FixedSlot, FixedStep
from sat.ops.kv_cache import KVCache
from sat.ops.masks import MaskSpec
from sat.transformer_defaults import unwrapped_part


def is_headless(model: HookedModel) -> bool:
    """Whether the model's output is its hidden states, as that of an encoder-decoder's encoder is."""
    chain = model.binding.plan.chain("final_forward")
    mixin = dict(model.mixins.items()).get(chain.provider.owner) if chain.provider else None
    return getattr(mixin, "returns_hidden_states", False) and all(link.traits.is_backbone for link in chain.links)


def _hook_owners(model: HookedModel) -> list[torch.nn.Module]:
    """Return the modules in whose attributes hooks might keep state: the model, its mixins and their added modules."""
    owners = [model, *model.mixins.modules()]
    for name, entry in model.mixin_stack.entries.items():
        if name in model.mixins and not promises(model.mixins[name], "cacheable"):
            owners += entry.journal.added_modules()
    return owners


def _predict(
    model: HookedModel,
    needs_all_positions: bool,
    input_ids: torch.Tensor,
    real: torch.Tensor | None,
    cache: KVCache | None,
    keywords: dict[str, Any],
    count: int,
    needs_logits: bool = True,
) -> Prediction:
    """Run one pass, and return the prediction at its last `count` positions.

    The head runs only on those, unless it `needs_all_positions`, and not at all without `needs_logits`.
    """
    transformer = model.transformer
    extra = keywords if cache is None else keywords | {"kv_cache": cache}
    positions, mask = model.complete_inputs(input_ids, None, MaskSpec(real, causal=True), extra)
    if needs_all_positions:
        logits = full_pass(model, input_ids, positions, mask, extra)[0][:, -count:]
        return logits, logits

    def last_positions() -> Prediction:
        hidden = transformer.encode(input_ids, positions, mask, extra)[0][:, -count:]
        if not needs_logits:
            return hidden, hidden
        return checked_logits(model, transformer.head(hidden, extra | {"parallel_output": False})), hidden

    return transformer.run_pass(model.binding, last_positions)


def _fixed_step(
    model: HookedModel,
    needs_all_positions: bool,
    input_ids: torch.Tensor,
    real: torch.Tensor,
    places: list[torch.Tensor],
    slots: dict[Hashable, FixedSlot],
    states: dict[Hashable, StateSlot],
    keywords: dict[str, Any],
) -> Prediction:
    """Run one token for each row over a cache of fixed size. This is the function that `compile=True` compiles."""
    cache = FixedStep(real.size(1), slots, places, states)
    return _predict(model, needs_all_positions, input_ids, real, cache, keywords, 1)


def _named_keywords(model: HookedModel) -> set[str]:
    """Return the keywords that appear in the code of the model's hooks, or of its own `forward`."""
    functions = [link.function for link in model.binding.plan.links]
    if fast_paths.own_forward(model):
        functions.append(model.forward)
    names = {"encoder_outputs", "cross_attention_mask"} if model.config.is_decoder else set()
    return names.union(*map(keywords_named_in, functions))


class Stepper:
    """Runs the forward passes of one generation call, without dropout and with the hooks that the model has now.

    `LanguageModel` documents its attributes and methods. A model that gives hidden states is refused if the caller
    `needs_logits`.
    """

    start_token: int | None = None
    generation_settings: Mapping[str, Any] = MappingProxyType({})
    can_retry = True

    def __init__(self, model: HookedModel, *, needs_logits: bool = True) -> None:
        if needs_logits and is_headless(model):
            raise InputError(
                "This model gives hidden states, not logits. Generate with the whole model, or add a head."
            )
        self._model, self.config, self.tokenizer = model, model.config, model.tokenizer
        self.device, self.group = model.first_weight().device, model.transformer.parallel_group
        self.image_input = image_input_of(model)
        paths = fast_paths.of(model)
        self.cache_refusal, self.draft_refusal = paths.cache_refusal, paths.draft_refusal
        self.batch_refusal, self.is_prefix_lm = paths.batch_refusal, model.is_prefix_lm
        self.needs_all_rows, self.is_architecture_only = bool(paths.needs_all_rows), paths.is_architecture_only
        self.undeclared: Sequence[str] = paths.undeclared
        self.refill_lengths: Sequence[int] = paths.refill_lengths
        self.hook_owners: Sequence[torch.nn.Module] = _hook_owners(model)
        self.open_calls: Sequence[MutableSet[Any]] = [open_calls(model.transformer)]
        has_own_embedding = (
            fast_paths.own_forward(model)
            or fast_paths.embeds_for_itself(model)
            or "word_embedding_forward" in model.hooks
        )
        self.vocab_size = None if has_own_embedding else live_config(model).vocab_size
        self._binding = model.binding
        self.epsilon = epsilon_of(model, model.first_weight())
        self._needs_all_positions = bool(paths.needs_all_positions)
        # Evaluation mode lasts for one pass at a time, so that the model is unchanged between a stream's steps.
        self._evaluation = Evaluation(model)
        self._compiled_step = CompiledStep(_fixed_step, model, self._needs_all_positions)

    def run_encoder(self, input_ids: torch.Tensor, real: torch.Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
        return keywords

    def encode_images(self, input_ids: torch.Tensor, real: torch.Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
        mixin = image_mixin_of(self._model)
        assert mixin is not None
        with torch.no_grad(), self._evaluation.mode():
            return self._model.transformer.running(self._binding, mixin.encode_prompts, input_ids, real, keywords)

    def predict(
        self,
        input_ids: torch.Tensor,
        real: torch.Tensor | None,
        cache: KVCache | None,
        keywords: dict[str, Any],
        count: int,
    ) -> Prediction:
        if self.is_architecture_only and not self._needs_all_positions and count < input_ids.size(1):
            keywords = keywords | {"needed_positions": count}  # an architecture's last layers may skip the others
        return self._run(
            lambda: _predict(self._model, self._needs_all_positions, input_ids, real, cache, keywords, count)
        )

    def outputs(
        self, input_ids: torch.Tensor, real: torch.Tensor | None, keywords: dict[str, Any], count: int
    ) -> torch.Tensor:
        inputs = (input_ids, real, None, keywords, count)
        return self._run(lambda: _predict(self._model, self._needs_all_positions, *inputs, needs_logits=False))[1]

    def compile_refusal(self) -> str | None:
        return compile_refusal(self.device)

    def fixed_cache(self, capacity: int) -> FixedCache:
        return fixed_cache(self._model.first_weight(), capacity)

    def predict_compiled(
        self, input_ids: torch.Tensor, real: torch.Tensor | None, cache: FixedCache, keywords: dict[str, Any]
    ) -> Prediction:
        inputs = (input_ids, real, cache, keywords)
        with self._evaluation.mode():
            return self._model.transformer.running(self._binding, self._compiled_step, *inputs)

    def expect_changes(self) -> None:
        self._compiled_step.expect_changes()

    def undeclared_for_padding(self) -> list[str]:
        return [] if self.is_architecture_only else fast_paths.undeclared_for_packing(self._model)

    def named_keywords(self) -> set[str]:
        return _named_keywords(self._model)

    def on_all_ranks(self, condition: bool) -> bool:
        return all(self.group.gather_objects(condition))

    def _run(self, one_pass: Callable[[], Prediction]) -> Prediction:
        self.expect_changes()
        # Without user hooks, torch need not track views and in-place edits, which takes 5% of a small model's step.
        skips_tracking = self.is_architecture_only and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        tracking = torch_private.without_view_tracking if skips_tracking else nullcontext
        with self._evaluation.mode(), tracking():
            return self._model.transformer.running(self._binding, one_pass)


class EncoderDecoderStepper(Stepper):
    """The `Stepper` of an encoder-decoder: it runs the encoder once on the prompts, and then steps the decoder."""

    def __init__(self, model: Any) -> None:
        super().__init__(model.decoder)
        self._composite, self.tokenizer, self.start_token = model, model.tokenizer, model.start_token()
        self._evaluation = Evaluation(model)
        encoder = Stepper(model.encoder, needs_logits=False)
        self.vocab_size, self._encoder_binding = encoder.vocab_size, model.encoder.binding
        self.hook_owners = [*self.hook_owners, *encoder.hook_owners]
        self.open_calls = [*self.open_calls, *encoder.open_calls]
        trusted_class = type(model) if promises(model, "cacheable") else HookedModel
        reason = fast_paths.own_forward(model, like=trusted_class)
        if reason:
            warn(f"{reason}, but generation calls only its encode and its decoder.")

    def named_keywords(self) -> set[str]:
        return super().named_keywords() | _named_keywords(self._composite.encoder)

    def run_encoder(self, input_ids: torch.Tensor, real: torch.Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
        layers, plan = self._model.transformer.layers, self._binding.plan
        encode = functools.partial(self._composite.encode, input_ids, attention_mask=real, **keywords)
        with torch.no_grad(), self._evaluation.mode():
            states = self._composite.encoder.transformer.running(self._encoder_binding, encode)
            # Cross attention's keys and values are the same at every step, so project them once, unless a hook might
            # read the encoder's output itself.
            if not any(plan.chain(point).links for point in ("layer_forward", "cross_attention_forward")):
                crosses = [unwrapped_part(layer, "cross_attention") for layer in layers]
                if all(crosses):
                    states = [cross.keys_and_values(states) for cross in crosses]
        return keywords | {"encoder_outputs": states, "cross_attention_mask": real[:, None, None]}
