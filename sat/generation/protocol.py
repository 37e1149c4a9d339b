"""What generation needs of a model."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from sat.config import TransformerConfig
from sat.mpu.group import Group
from sat.ops.kv_cache import KVCache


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
    #: Whether any code that is not ours could read further keywords.
    takes_keywords: bool
    #: Why the model cannot be cached, if that is known beforehand.
    cache_refusal: str | None
    #: Whether nothing but our own code sees the rows and the steps, so that those may be dropped, shared or joined.
    is_unwatched: bool
    #: Whether only the architecture's own code runs, so that drafts and the compiled step need no check.
    is_architecture_only: bool
    #: Whether a step may round as half precision does, whatever the logits' type.
    is_rounded: bool
    #: For a model that reads the prompt with an encoder: the token that its decoder starts from.
    start_token: int | None

    def read(self, input_ids: torch.Tensor, real: torch.Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
        """With a `start_token`: the keywords through which the decoder sees these prompts."""
        ...

    def last_logits(
        self,
        input_ids: torch.Tensor,
        real: torch.Tensor | None,
        cache: KVCache | None,
        keywords: dict[str, Any],
        count: int,
    ) -> torch.Tensor:
        """Logits [batch, count, vocabulary] after the last ids. `real` is false for pads, cached ones too."""
        ...

    def compiled_logits(
        self, input_ids: torch.Tensor, real: torch.Tensor | None, cache: KVCache, keywords: dict[str, Any]
    ) -> torch.Tensor:
        """The same for one id in each row, from a graph of fixed shapes."""
        ...

    def draft_refusal(self) -> str | None:
        """Why several new tokens in one pass might give other logits than one at a time, if they might."""
        ...

    def cache_doubt(self, cache: KVCache) -> str | None:
        """After a prefill: the hooks, if any, that may assume as many queries as keys. The same on every rank."""
        ...
