"""The interface through which generation runs a model. `sat.model.stepper` implements it for sat's models."""

from collections.abc import Mapping, MutableSet, Sequence
from typing import Any, Protocol

import torch

from sat.config import TransformerConfig
from sat.images import ImageInput
from sat.mpu.groups import Group
from sat.ops.fixed_cache import FixedCache
from sat.ops.kv_cache import KVCache

#: For the last `count` positions of a pass: the logits [batch, count, vocabulary], and what `outputs` would return.
Prediction = tuple[torch.Tensor, torch.Tensor]


class TextCodec(Protocol):
    """The part of a tokenizer that generation needs."""

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class LanguageModel(Protocol):
    """A model as one generation call sees it: its forward passes, and which fast paths its hooks allow.

    In each method `input_ids` is [batch, length], and `keywords` go to the hooks. `real` is [batch, cached length +
    length] and false at padding, or None if there is no padding.
    """

    config: TransformerConfig
    tokenizer: TextCodec | None
    device: torch.device
    #: The ranks that run this model together, and so must choose the same tokens.
    group: Group
    #: None if a hook embeds the ids, since it may accept ids beyond the vocabulary.
    vocab_size: int | None
    #: Why the model cannot use the KV cache, if that is known beforehand.
    cache_refusal: str | None
    #: Why the model cannot decode speculatively, if it cannot.
    draft_refusal: str | None
    #: Why different requests cannot be decoded in one batch, if that is known beforehand.
    batch_refusal: str | None
    #: Whether the prompt's tokens see one another in both directions, as in the first ChatGLM.
    is_prefix_lm: bool
    #: Whether a hook relies on seeing every row, so that finished or repeated rows must not be skipped.
    needs_all_rows: bool
    #: The lengths past which the longest text changes the results at all positions, so that a cache goes stale.
    refill_lengths: Sequence[int]
    #: The names of the hooks and modules that have not declared themselves right with the cache.
    undeclared: Sequence[str]
    #: Whether only the architecture's own code runs, so that the compiled step needs no check.
    is_architecture_only: bool
    #: The modules in whose attributes hooks might keep state. The first is the model itself.
    hook_owners: Sequence[torch.nn.Module]
    #: For each of the model's transformers, the set of calls that must finish before its modules change.
    open_calls: Sequence[MutableSet[Any]]
    #: The machine epsilon of the coarsest type that the model computes in.
    epsilon: float
    #: False if other ranks would still be waiting in a pass that has failed here, as a pipeline's stages do.
    can_retry: bool
    #: The token that an encoder-decoder's decoder starts from. None for a model without an encoder.
    start_token: int | None
    #: The content of a `generation_config.json` that gives the options their defaults. For most models it is empty.
    generation_settings: Mapping[str, Any]
    #: How the model takes images. None if it reads only text.
    image_input: ImageInput | None

    def run_encoder(self, input_ids: torch.Tensor, real: torch.Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
        """Encode the prompts, and return `keywords` with what the decoder needs to attend to them.

        It is called only if the model has a `start_token`.
        """
        ...

    def encode_images(self, input_ids: torch.Tensor, real: torch.Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
        """Return `keywords` with any `image` replaced by its features, which have a row for each of the padded prompts.

        It is called only if the model has an `image_input`.
        """
        ...

    def predict(
        self,
        input_ids: torch.Tensor,
        real: torch.Tensor | None,
        cache: KVCache | None,
        keywords: dict[str, Any],
        count: int,
    ) -> Prediction:
        """Run the ids that `cache` lacks, and return the prediction after each of the last `count` of them."""
        ...

    def compile_refusal(self) -> str | None:
        """Return why this machine cannot compile a step, or None if it can."""
        ...

    def fixed_cache(self, capacity: int) -> FixedCache:
        """Return an empty cache for `predict_compiled`, in the buffers of an earlier call if those are free."""
        ...

    def predict_compiled(
        self, input_ids: torch.Tensor, real: torch.Tensor | None, cache: FixedCache, keywords: dict[str, Any]
    ) -> Prediction:
        """Do what `predict` does for one new id in each row, through a compiled graph of fixed shapes."""
        ...

    def expect_changes(self) -> None:
        """Note that the caller's code has run since the last step, and may have changed what the hooks read."""
        ...

    def outputs(
        self, input_ids: torch.Tensor, real: torch.Tensor | None, keywords: dict[str, Any], count: int
    ) -> torch.Tensor:
        """Run an uncached pass, and return what verification compares at the last `count` ids: [batch, count, width].

        That is the last hidden states if the head treats each position alone, which spares the logits. Otherwise it is
        the logits.
        """
        ...

    def undeclared_for_padding(self) -> list[str]:
        """Return the names of the hooks and modules that might treat a token differently in a padded row."""
        ...

    def named_keywords(self) -> set[str]:
        """Return the keywords that the model or one of its hooks is known to read."""
        ...

    def on_all_ranks(self, condition: bool) -> bool:
        """Return whether `condition` holds on every rank that must make the same passes. All of them must call it."""
        ...
