"""What generation needs of a model."""

from collections.abc import MutableSet, Sequence
from typing import Any, Protocol

import torch

from sat.config import TransformerConfig
from sat.mpu.groups import Group
from sat.ops.kv_cache import KVCache

#: For some last positions: the logits [batch, count, vocabulary], and the `outputs` that they come from.
Prediction = tuple[torch.Tensor, torch.Tensor]


class TextCodec(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class LanguageModel(Protocol):
    config: TransformerConfig
    tokenizer: TextCodec | None
    device: torch.device
    group: Group
    #: None if a hook embeds the ids, and may know others.
    vocab_size: int | None
    #: Why the model cannot be cached, if that is known beforehand.
    cache_refusal: str | None
    #: Why several new tokens in one pass might give other logits than one at a time, if they might.
    draft_refusal: str | None
    #: Whether something counts on seeing every row, so that none may be dropped or shared.
    needs_all_rows: bool
    #: The hooks and modules that have not promised to be right with the cache.
    undeclared: Sequence[str]
    #: Whether only the architecture's own code runs, so that the compiled step needs no check.
    is_architecture_only: bool
    #: The modules in whose attributes hooks might keep something.
    hook_owners: Sequence[torch.nn.Module]
    #: For each of its transformers, the calls that must finish before its modules change.
    open_calls: Sequence[MutableSet[Any]]
    #: The relative precision of the coarsest type that it computes in.
    epsilon: float
    #: False if other ranks would still be waiting in a pass that has failed here, as a pipeline's stages do.
    can_retry: bool
    #: For a model that reads the prompt with an encoder: the token that its decoder starts from.
    start_token: int | None

    def read(self, input_ids: torch.Tensor, real: torch.Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
        """With a `start_token`: the keywords through which the decoder sees these prompts."""
        ...

    def predict(
        self,
        input_ids: torch.Tensor,
        real: torch.Tensor | None,
        cache: KVCache | None,
        keywords: dict[str, Any],
        count: int,
    ) -> Prediction:
        """What follows each of the last `count` ids. `real` is false for pads, cached ones too."""
        ...

    def predict_compiled(
        self, input_ids: torch.Tensor, real: torch.Tensor | None, cache: KVCache, keywords: dict[str, Any]
    ) -> Prediction:
        """The same for one id in each row, from a graph of fixed shapes."""
        ...

    def outputs(
        self, input_ids: torch.Tensor, real: torch.Tensor | None, keywords: dict[str, Any], count: int
    ) -> torch.Tensor:
        """What verification compares, from an uncached pass: [batch, count, width] at the last `count` ids.

        That is the head's input if the head treats each position alone, and otherwise the logits.
        """
        ...

    def named_keywords(self) -> set[str]:
        """The keywords that the model or a hook is known to read."""
        ...

    def on_all_ranks(self, condition: bool) -> bool:
        """Whether `condition` holds on every rank that must make the same passes."""
        ...
