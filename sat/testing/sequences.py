"""The checks of how a mixin treats a sequence of tokens.

Each compares a position's outputs with those of one plain pass over its own text. The cached ones drive a `KVCache`
themselves, because `generate` would notice a fault and hide it by going without the cache.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sat.model.base_model import BaseModel
from sat.ops.kv_cache import KVCache
from sat.testing import samples
from sat.testing.trial import Trial

Outputs = dict[str, Tensor]


class Reader:
    """Runs a model with one transformer on parts of a sample batch."""

    def __init__(self, trial: Trial, model: BaseModel) -> None:
        self.model, self.compare = model, trial.compare
        self.ids, self.real = samples.token_batch(model)
        self.length = self.ids.size(1)
        #: They differ from `ids` at every position.
        self.other_ids = (self.ids + 1) % model.config.vocab_size
        self.keywords = samples.source_for(model) | dict(trial.keywords)
        # A head that gives one row for a sequence can have the length as its width by chance.
        whole, shorter = self._outputs(self.ids, 0, (0, 1)), self._outputs(self.ids[:, 1:], 1, (0, 1))
        self._by_position = [
            name
            for name, x in whole.items()
            if x.shape[:2] == self.ids.shape and shorter[name].size(1) == self.length - 1
        ]
        self._by_row = [name for name, x in whole.items() if x.shape[:1] == (2,) and x.shape == shorter[name].shape]

    def read(self, ids: Tensor, start: int = 0, rows: Sequence[int] = (0, 1), **arguments: Any) -> Outputs:
        """The outputs that have an entry for each position. `ids` stand in `rows` of the batch, from `start` on."""
        outputs = self._outputs(ids, start, rows, **arguments)
        return {name: outputs[name] for name in self._by_position}

    def pool(self, ids: Tensor, start: int = 0, **arguments: Any) -> Outputs:
        """The outputs that have one entry for each row."""
        outputs = self._outputs(ids, start, (0, 1), **arguments)
        return {name: outputs[name] for name in self._by_row}

    def step(self, cache: KVCache, ids: Tensor, real: Tensor, end: int, rows: Sequence[int] = (0, 1)) -> Outputs:
        """A cached pass over the positions before `end` that the cache lacks."""
        return self.read(ids[:, cache.length : end], cache.length, rows, attention_mask=real[:, :end], kv_cache=cache)

    def check_step(
        self, cache: KVCache, ids: Tensor, real: Tensor, end: int, rows: Sequence[int], expected: Outputs
    ) -> None:
        span = slice(cache.length, end)
        found = self.step(cache, ids, real, end, rows)
        self.compare(at(found, real[:, span]), at(at(expected, (slice(None), span)), real[:, span]))

    def _outputs(self, ids: Tensor, start: int, rows: Sequence[int], **arguments: Any) -> Outputs:
        keywords = {
            key: self._part(key, value, rows, slice(start, start + ids.size(1))) for key, value in self.keywords.items()
        }
        output = self.model(ids, **keywords | arguments | {"output_hidden_states": True})
        values = {"out[0]": output[0], **getattr(output, "heads", {})}
        if isinstance(output, list) and isinstance(output[-1], dict):
            values["the last layer's output"] = output[-1].get("hidden_states")
        return {name: x for name, x in values.items() if isinstance(x, Tensor)}

    def _part(self, key: str, value: Any, rows: Sequence[int], span: slice) -> Any:
        """A keyword with an entry for each row, or for each position, follows the ids."""
        if not isinstance(value, Tensor) or value.shape[:1] != (2,):
            return value
        is_by_position = value.shape[:2] == self.ids.shape and key not in ("encoder_outputs", "cross_attention_mask")
        return value[list(rows), span] if is_by_position else value[list(rows)]


def at(outputs: Outputs, index: Any) -> Outputs:
    return {name: x[index] for name, x in outputs.items()}


def readers(trial: Trial, applies: Callable[[BaseModel], Any] = lambda _: True) -> Iterator[Reader]:
    for model in trial.text_models(trial.build()):
        if applies(model):
            yield Reader(trial, model)


def cached_readers(trial: Trial) -> Iterator[Reader]:
    if trial.new_mixin(trial.base).cacheable is not False:
        yield from readers(trial, lambda model: model.config.is_causal)


@torch.no_grad()
def causality(trial: Trial) -> None:
    """A position may read only itself and earlier ones. A mean or a norm over the length reads them all."""
    for reader in readers(trial, lambda model: model.config.is_causal):
        expected = reader.read(reader.ids)
        for cut in range(1, reader.length):
            changed = torch.cat([reader.ids[:, :cut], reader.other_ids[:, cut:]], 1)
            before = (slice(None), slice(cut))
            trial.compare(at(reader.read(changed), before), at(expected, before))


@torch.no_grad()
def padding(trial: Trial) -> None:
    """Skip the positions where real_tokens is False, as last_positions does, and take places from position_ids."""
    for reader in readers(trial):
        ids, pads = reader.ids, reader.length // 4
        spans = [slice(0, reader.length - pads)]
        if reader.model.config.is_causal:  # only generation pads on the left
            spans.append(slice(pads, reader.length))
        for span in spans:
            real = torch.ones_like(reader.real)
            real[0] = False
            real[0, span] = True
            for run, place in ((reader.read, (0, span)), (reader.pool, 0)):
                padded = run(ids, attention_mask=real)
                trial.compare(at(padded, place), at(run(ids[:, span], span.start), 0))
                trial.compare(at(padded, 1), at(run(ids), 1))


@torch.no_grad()
def packed_documents(trial: Trial) -> None:
    """Start again wherever document_ids changes, as last_positions does."""
    for reader in readers(trial):
        first = reader.length // 3
        spans = [slice(0, first), slice(first, first + 1), slice(first + 1, reader.length)]
        positions = [torch.arange(span.stop - span.start, device=reader.ids.device).expand(2, -1) for span in spans]
        packed = reader.read(reader.ids, position_ids=torch.cat(positions, 1))
        for span, own in zip(spans, positions, strict=True):
            alone = reader.read(reader.ids[:, span], span.start, position_ids=own)
            trial.compare(at(packed, (slice(None), span)), alone)


@torch.no_grad()
def kv_cache(trial: Trial) -> None:
    """Keep earlier positions in layer_state, obey the mask, mark key changes @pre_cache, or set cacheable = False."""
    for reader in cached_readers(trial):
        half = reader.length // 2
        for real in (torch.ones_like(reader.real), reader.real):
            cache, expected = KVCache(), reader.read(reader.ids, attention_mask=real)
            for end in (half, half + 2, *range(half + 3, reader.length + 1)):
                reader.check_step(cache, reader.ids, real, end, (0, 1), expected)


@torch.no_grad()
def beams(trial: Trial) -> None:
    """Keep state in layer_state, with the batch first. An attribute does not follow rows that are moved or dropped."""
    for reader in cached_readers(trial):
        # The rows change places, then one is repeated and goes two ways, then two are dropped.
        orders, half = [[1, 0], [1, 0, 1], [2, 0, 1], [1]], reader.length // 2
        ids, rows, passes = reader.ids, [0, 1], list[Any]()
        for end, order in zip(range(half + 1, reader.length + 1), orders, strict=False):
            ids, rows = ids[order], [rows[row] for row in order]
            ids[0, end - 1] = (ids[0, end - 1] + 1) % reader.model.config.vocab_size
            real = reader.real[rows]
            passes.append((order, ids, real, end, rows, reader.read(ids, 0, rows, attention_mask=real)))
        cache = KVCache()
        reader.step(cache, reader.ids, reader.real, half)
        for order, *step in passes:
            cache.reorder(order)
            reader.check_step(cache, *step)


@torch.no_grad()
def drafts(trial: Trial) -> None:
    """Keep state in layer_state. An attribute does not go back when a draft's guesses are rejected."""
    if trial.new_mixin(trial.base).observes:  # such a model takes no draft
        return
    for reader in cached_readers(trial):
        ids, real, half = reader.ids, reader.real, reader.length // 2
        cache, expected = KVCache(), reader.read(ids, attention_mask=real)
        reader.step(cache, ids, real, half)
        for end in (half + 2, reader.length):
            snapshot = cache.snapshot()
            reader.step(cache, reader.other_ids, real, end)
            cache.restore(snapshot)
            reader.check_step(cache, ids, real, end, (0, 1), expected)
