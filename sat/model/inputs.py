"""From the arguments of a call to what its layers are given: positions, masks and keywords."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from sat.errors import InputError
from sat.model.binding import Binding, Hooks
from sat.model.call import check_embeddings, tokens_of
from sat.model.keywords import Keywords, warn_of_slips
from sat.mpu.group import WHOLE
from sat.mpu.layers import VocabParallelEmbedding
from sat.mpu.sharded import shape_of
from sat.ops.mask_arguments import (
    Meaning,
    build_cross_mask,
    build_mask,
    count_positions,
    depends_on_length,
    read_mask,
    token_keywords,
)
from sat.ops.mask_spec import MaskSpec, with_layout
from sat.ops.masks import needs_layout


class PassInputs:
    """One pass's inputs, checked, with what the caller left out filled in.

    The mask comes in a second step, since only the embedding hooks' result shows how many positions there are.
    """

    def __init__(
        self,
        binding: Binding,
        hooks: Hooks,
        input_ids: torch.Tensor | None,
        position_ids: torch.Tensor | None,
        attention_mask: Any,
        extra: Keywords,
    ) -> None:
        check_embeddings(binding.plan, input_ids, extra)
        if extra and not torch.compiler.is_compiling():
            warn_of_slips(tuple(extra), binding.has_added_hooks)
        self._hooks, self._causal, self._mask, self._extra = hooks, binding.causal, attention_mask, extra
        self._batch, self._length = tokens_of(input_ids, extra).shape[:2]
        self._cache = extra.get("kv_cache")
        #: How many positions came before this pass's.
        self.past = 0 if self._cache is None else self._cache.length
        if self._cache is None and binding.reads_mems and extra.get("mems") is not None:
            self.past = extra["mems"].size(2)
        self._given_positions = position_ids
        #: What the mask says. None until that can be told.
        self.meaning: Any = None
        if position_ids is None or not depends_on_length(attention_mask, self._batch, self.past + self._length):
            self.meaning = self._read_mask(self._batch, self._length)
        if self._cache is not None:
            self._cache.begin_pass(self._length, self._batch)
        if position_ids is None:
            position_ids = default_positions(hooks, input_ids, self.meaning, self.past, extra)
        self.position_ids = position_ids

    def check_context(self, table: Any) -> None:
        """On an accelerator a bad index is no exception but the end of the process, so look before it happens."""
        keys = self.past + self._length
        is_stock = isinstance(table, nn.Embedding) and "position_embedding_forward" not in self._hooks
        is_given = self._given_positions is not None
        if is_given or not is_stock or table.weight.numel() == 0:  # another stage or ZeRO-3 may hold it
            return
        may_overrun = keys > len(table.weight) or "position_ids_forward" in self._hooks
        if may_overrun and not torch.compiler.is_compiling() and int(self.position_ids.max()) >= len(table.weight):
            raise InputError(
                f"The input has {keys} positions, numbered up to {int(self.position_ids.max())}, but the context "
                f"length is {len(table.weight)} (max_sequence_length). Shorten it."
            )

    def end(self) -> None:
        """The cache keeps a pass's keys only if this follows."""
        if self._cache is not None:
            self._cache.end_pass()

    def for_tokens(self, x: torch.Tensor) -> Keywords:
        """The keywords that tell a hook which positions of `x` [batch, length, ...] are real, and their documents."""
        meaning = self.meaning
        if meaning is None:  # an embedding hook asks, and may have added the positions that a padding mask covers
            is_padding = self._mask.shape == (len(x), self.past + x.size(1)) and len(x) != x.size(1)
            meaning = MaskSpec(self._mask != 0 if is_padding else None)
        return token_marks(meaning, x, self._extra)

    def for_layers(self, hidden: torch.Tensor) -> tuple[torch.Tensor, Keywords]:
        """The mask, and the keywords that every layer gets, for the embedded input `hidden`."""
        extra, past = self._extra, self.past
        if hidden.size(1) == 0:
            raise InputError(f"input_ids has shape [{self._batch}, {self._length}]. Give it at least one token.")
        if self.meaning is None:
            self.meaning = self._read_mask(hidden.size(0), hidden.size(1))
        documents = self.meaning.documents if isinstance(self.meaning, MaskSpec) else None
        if documents is not None and documents.size(1) != past + hidden.size(1):
            self.meaning = replace(self.meaning, documents=None, layout=None)  # a hook's own kind of position_ids
        mask = build_mask(self.meaning, hidden.size(1), past, hidden)
        key_positions = count_positions(self.meaning, past + hidden.size(1), 0, hidden.device)
        shared = extra | self.for_tokens(hidden)
        shared |= {"position_ids": self.position_ids, "key_positions": key_positions, "known_masks": (mask,)}
        if extra.get("cross_attention_mask") is not None:
            cross = build_cross_mask(extra["cross_attention_mask"], hidden.size(0), hidden.size(1), hidden)
            shared |= {"cross_attention_mask": cross.tensor, "known_masks": (mask, cross)}
        return mask.tensor, shared

    def _read_mask(self, batch: int, queries: int) -> Meaning:
        past, is_cached = self.past, self._cache is not None or self.past > 0
        meaning = read_mask(
            self._mask,
            self._given_positions,
            causal=self._causal,
            batch=batch,
            queries=queries,
            past=past,
            is_cached=is_cached,
        )
        if isinstance(meaning, MaskSpec) and needs_layout(meaning, queries, past + queries):
            return with_layout(meaning)
        return meaning


def token_marks(meaning: Meaning, x: torch.Tensor, extra: Keywords) -> Keywords:
    """`real_tokens` and `document_ids` for `x`. In a batch that is not packed, a caller's own `document_ids` stay."""
    marks = token_keywords(meaning, x)
    if marks["document_ids"] is None:
        marks["document_ids"] = extra.get("document_ids")
    return marks


def default_positions(
    hooks: Hooks, input_ids: torch.Tensor | None, meaning: Meaning, past: int, extra: Keywords
) -> torch.Tensor:
    """The `position_ids` of a call that gives none."""
    tokens = tokens_of(input_ids, extra)
    position_ids = count_positions(meaning, tokens.size(1), past, tokens.device)
    if "position_ids_forward" not in hooks:
        return position_ids
    told = {"input_ids": input_ids} | token_marks(meaning, tokens, extra)
    return hooks["position_ids_forward"](position_ids, **extra | told)


def in_range(ids: torch.Tensor, table: Any) -> torch.Tensor:
    """Raise as the CPU does. On an accelerator a bad index would end the process, before anything could be saved."""
    is_stock = type(table) in (nn.Embedding, VocabParallelEmbedding)
    if is_stock and not (ids.is_cpu or ids.is_meta or torch.compiler.is_compiling()):
        rows = table.num_embeddings if getattr(table, "parallel_group", WHOLE).size > 1 else shape_of(table.weight)[0]
        if bool(((ids < 0) | (ids >= rows)).any()):
            raise IndexError
    return ids
