"""Checks the arguments of a model call, and derives what the layers get: positions, masks and keywords."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from sat.config import misspellings
from sat.errors import InputError, warn
from sat.hooks.chain import HookPlan
from sat.model.binding import Binding, Hooks
from sat.mpu.groups import SINGLE_RANK
from sat.mpu.layers import VocabParallelEmbedding
from sat.mpu.sharded import shape_of
from sat.ops.mask_arguments import (
    ParsedMask,
    build_cross_mask,
    build_mask,
    count_positions,
    depends_on_length,
    numbered_documents,
    read_mask,
    token_keywords,
    with_documents,
)
from sat.ops.masks import MaskSpec, needs_layout, with_layout
from sat.ops.rotary import RotaryEmbedding
from sat.transfers import are_below, send, with_bounds

Keywords = dict[str, Any]
#: The keywords of a call that the built-in models read.
_KNOWN_KEYWORDS = (
    *("attention_mask", "position_ids", "labels", "output_hidden_states", "kv_cache", "token_type_ids"),
    *("enc_attention_mask", "dec_attention_mask", "decoder_attention_mask", "cross_attention_mask"),
    *("output_attentions", "inputs_embeds", "shift_labels", "document_ids"),
)
#: Keywords that change the result in transformers and are ignored here, each with what to use instead.
_UNSUPPORTED_KEYWORDS = {"past_key_values": "Pass kv_cache=sat.KVCache()."}

#: The keywords whose tensors are moved to the model's device. Masks are moved later, because reading one on the CPU
#: avoids a device sync. Any other keyword belongs to a hook, which may want it where it is.
_MOVED_KEYWORDS = (
    *("labels", "shift_labels", "inputs_embeds", "decoder_inputs_embeds", "token_type_ids"),
    *("image", "pixel_values", "encoder_outputs"),
)


@dataclass(frozen=True)
class Call:
    """The arguments of one call of a model's `forward`. `keywords` holds those that go to the hooks."""

    input_ids: torch.Tensor | None
    position_ids: torch.Tensor | None
    attention_mask: Any
    keywords: dict[str, Any]
    output_hidden_states: bool


def to_device(value: Any, device: torch.device) -> Any:
    """Move a CPU tensor, or the known tensor inputs in a dict of keywords, to `device`. Return anything else as is."""
    if isinstance(value, dict):
        return {key: to_device(item, device) if key in _MOVED_KEYWORDS else item for key, item in value.items()}
    return send(value, device) if isinstance(value, torch.Tensor) and value.is_cpu else value


def tokens_of(input_ids: object, keywords: dict[str, Any]) -> torch.Tensor:
    """Return the tensor that gives a call's batch size and length: `input_ids`, or else `inputs_embeds`."""
    if input_ids is None and (embeddings := keywords.get("inputs_embeds")) is not None:
        if not isinstance(embeddings, torch.Tensor) or embeddings.dim() != 3 or not embeddings.is_floating_point():
            raise InputError("inputs_embeds must be a tensor of floats, of shape [batch, length, hidden_size].")
        return embeddings
    if not isinstance(input_ids, torch.Tensor):
        raise InputError(
            f"input_ids must be a tensor of shape [batch, length], but it is a {type(input_ids).__name__}."
        )
    if input_ids.dim() < 2 or input_ids.size(0) == 0:
        raise InputError(
            f"input_ids must be a tensor of shape [batch, length], but it has shape {list(input_ids.shape)}."
        )
    return input_ids


def has_embedding_hook(plan: HookPlan) -> bool:
    """Return whether an added mixin hooks the embeddings, and so may combine `inputs_embeds` with `input_ids`."""
    links = (link for point in ("word_embedding_forward", "embedding_forward") for link in plan.chain(point).links)
    return any(not link.traits.is_backbone for link in links)


def _check_embeddings(plan: HookPlan, input_ids: object, keywords: dict[str, Any]) -> None:
    if input_ids is not None and keywords.get("inputs_embeds") is not None and not has_embedding_hook(plan):
        raise InputError(
            "This call has both input_ids and inputs_embeds, and no word_embedding_forward hook that could combine "
            "them. Pass only one."
        )


def _check_images(binding: Binding, keywords: dict[str, Any]) -> None:
    may_read_them = not binding.causal or binding.has_added_hooks or binding.names_pixel_values
    if keywords.get("pixel_values") is not None and not may_read_them:
        raise InputError(
            "This model reads only text, so it would ignore pixel_values. docs/vision-language.md lists the models "
            "that read images. If a hook of your architecture reads them, make pixel_values one of its parameters."
        )


def _warn_of_ignored_keywords(keywords: tuple[str, ...], has_added_hooks: bool) -> None:
    """Warn about keywords that look misspelt, and about those of transformers that nothing here would read."""
    # Generation passes names that record each lookup. Use plain strings, so that this check is not recorded.
    keywords = tuple(map(str, keywords))
    if not has_added_hooks:
        for key in _UNSUPPORTED_KEYWORDS.keys() & keywords:
            warn(
                f"The model ignores the keyword {key!r}, and has no hook of yours that could read it. "
                f"{_UNSUPPORTED_KEYWORDS[key]}"
            )
    for key, match in _misspelt(keywords).items():
        warn(f"The keyword {key!r} goes to the hooks, and the model itself ignores it. Did you mean {match!r}?")


@lru_cache(maxsize=64)
def _misspelt(keywords: tuple[str, ...]) -> dict[str, str]:
    return misspellings(keywords, _KNOWN_KEYWORDS)


class PassInputs:
    """Checks the inputs of one forward pass, and fills in the positions and the mask that the caller left out.

    The constructor provides `position_ids`. The mask comes later, from `for_layers`, because embedding hooks may change
    the number of positions.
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
        _check_embeddings(binding.plan, input_ids, extra)
        _check_images(binding, extra)
        if extra and not torch.compiler.is_compiling():
            _warn_of_ignored_keywords(tuple(extra), binding.has_added_hooks)
        self._hooks, self._causal, self._mask, self._extra = hooks, binding.causal, attention_mask, extra
        self._batch, self._length = tokens_of(input_ids, extra).shape[:2]
        self._cache = extra.get("kv_cache")
        #: The number of earlier positions, which are in the KV cache or in `mems`.
        self.past = 0 if self._cache is None else self._cache.length
        if self._cache is None and binding.reads_mems and extra.get("mems") is not None:
            self.past = extra["mems"].size(2)
        self._given_positions = position_ids
        #: The mask spec, or the caller's own mask pattern. It is None until the length that it covers is known.
        self.mask_spec: Any = None
        if position_ids is None or not depends_on_length(attention_mask, self._batch, self.past + self._length):
            self.mask_spec = self._read_mask(self._batch, self._length)
        if self._cache is not None:
            self._cache.begin_pass(self._length, self._batch)
        if position_ids is None:
            position_ids = default_positions(hooks, input_ids, self.mask_spec, self.past, extra)
        self.position_ids = position_ids

    def check_context(self, table: Any) -> None:
        """Raise if the input is longer than the position `table`. On a GPU, a bad index would kill the process.

        For rotary positions, raise if the input outgrows the frequencies that the cache was filled with.
        """
        if isinstance(table, RotaryEmbedding):
            is_plain = isinstance(self.mask_spec, MaskSpec) and self.mask_spec.real is None
            table.check_cache(self.past, self.position_ids, is_padded=not is_plain)
        keys = self.past + self._length
        is_plain_table = isinstance(table, nn.Embedding) and "position_embedding_forward" not in self._hooks
        is_given = self._given_positions is not None
        # The table is empty if another pipeline stage holds it, or ZeRO-3 has partitioned it.
        if is_given or not is_plain_table or table.weight.numel() == 0:
            return
        may_overrun = keys > len(table.weight) or "position_ids_forward" in self._hooks
        if not may_overrun or torch.compiler.is_compiling():
            return
        if are_below(self.position_ids, len(table.weight)):
            with_bounds(self.position_ids, 0, len(table.weight) - 1)  # so that `in_range` need not read them again
            return
        last, rows = int(self.position_ids.max()), len(table.weight)
        if last >= rows:
            raise InputError(
                f"The input has {keys} positions, numbered up to {last}, but the context length is {rows} "
                f"(max_sequence_length). Shorten it by {last + 1 - rows}."
            )

    def end(self) -> None:
        """Commit this pass to the KV cache. Without this call, as after an error, the cache drops the pass's keys."""
        if self._cache is not None:
            self._cache.end_pass()

    def for_tokens(self, x: torch.Tensor) -> Keywords:
        """Return the keywords `real_tokens` and `document_ids` that hooks get with `x` [batch, length, ...]."""
        mask_spec = self.mask_spec
        # The mask is not parsed yet while the embedding hooks run, since they may change the length.
        if mask_spec is None:
            is_padding = self._mask.shape == (len(x), self.past + x.size(1)) and len(x) != x.size(1)
            mask_spec = MaskSpec(self._mask != 0 if is_padding else None)
        return token_marks(mask_spec, x, self._extra)

    def for_layers(self, hidden: torch.Tensor) -> tuple[torch.Tensor, Keywords]:
        """Return the attention mask and the keywords that every layer gets, given the embeddings `hidden`."""
        extra, past = self._extra, self.past
        if hidden.size(1) == 0:
            raise InputError(f"input_ids has shape [{self._batch}, {self._length}]. Give it at least one token.")
        if self.mask_spec is None:
            self.mask_spec = self._read_mask(hidden.size(0), hidden.size(1))
        documents = self.mask_spec.documents if isinstance(self.mask_spec, MaskSpec) else None
        if documents is not None and documents.size(1) != past + hidden.size(1):
            if numbered_documents(extra.get("document_ids")) is not None:
                raise InputError("A hook changes the number of positions, so document_ids cannot mark their documents.")
            # These position_ids do not match the sequence, so they cannot mark packed documents.
            self.mask_spec = replace(self.mask_spec, documents=None, layout=None)
        mask = build_mask(self.mask_spec, hidden.size(1), past, hidden)
        key_positions = count_positions(self.mask_spec, past + hidden.size(1), 0, hidden.device)
        shared = extra | self.for_tokens(hidden)
        shared |= {"position_ids": self.position_ids, "key_positions": key_positions, "known_masks": (mask,)}
        if extra.get("cross_attention_mask") is not None:
            cross = build_cross_mask(extra["cross_attention_mask"], hidden.size(0), hidden.size(1), hidden)
            shared |= {"cross_attention_mask": cross.tensor, "known_masks": (mask, cross)}
        return mask.tensor, shared

    def _read_mask(self, batch: int, queries: int) -> ParsedMask:
        past, is_cached = self.past, self._cache is not None or self.past > 0
        mask_spec = read_mask(
            self._mask,
            self._given_positions,
            causal=self._causal,
            batch=batch,
            queries=queries,
            past=past,
            is_cached=is_cached,
        )
        mask_spec = with_documents(mask_spec, self._extra.get("document_ids"), batch, queries, is_cached)
        if isinstance(mask_spec, MaskSpec) and needs_layout(mask_spec, queries, past + queries):
            return with_layout(mask_spec)
        return mask_spec


def token_marks(mask_spec: ParsedMask, x: torch.Tensor, extra: Keywords) -> Keywords:
    """Return the keywords `real_tokens` and `document_ids` for `x` [batch, length, ...], derived from the mask.

    If the mask shows no documents, the caller's own `document_ids` are passed on.
    """
    marks = token_keywords(mask_spec, x)
    if marks["document_ids"] is None:
        marks["document_ids"] = extra.get("document_ids")
    return marks


def default_positions(
    hooks: Hooks, input_ids: torch.Tensor | None, mask_spec: ParsedMask, past: int, extra: Keywords
) -> torch.Tensor:
    """Return position ids for a call that gives none: count the real tokens, and then run `position_ids_forward`."""
    tokens = tokens_of(input_ids, extra)
    if isinstance(mask_spec, torch.Tensor) and not past:  # a mask pattern does not say where documents start
        counted: ParsedMask = MaskSpec(documents=numbered_documents(extra.get("document_ids")))
    else:
        counted = mask_spec
    position_ids = count_positions(counted, tokens.size(1), past, tokens.device)
    if "position_ids_forward" not in hooks:
        return position_ids
    keywords = {"input_ids": input_ids} | token_marks(mask_spec, tokens, extra)
    return hooks["position_ids_forward"](position_ids, **extra | keywords)


def in_range(ids: torch.Tensor, table: Any) -> torch.Tensor:
    """Return `ids`, or raise IndexError if one is outside the embedding `table`.

    The CPU raises this by itself. On a GPU a bad index would kill the process before anything could be saved. Ids that
    came from the host were looked at there, so checking them costs no host sync.
    """
    is_plain_table = type(table) in (nn.Embedding, VocabParallelEmbedding)
    if is_plain_table and not (ids.is_cpu or ids.is_meta or torch.compiler.is_compiling()):
        rows = (
            table.num_embeddings
            if getattr(table, "parallel_group", SINGLE_RANK).size > 1
            else shape_of(table.weight)[0]
        )
        if not are_below(ids, rows):
            raise IndexError
    return ids
