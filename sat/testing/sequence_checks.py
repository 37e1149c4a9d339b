"""The checks of how a mixin treats a sequence of tokens: causality, padding, packing and the KV cache.

Each compares a position's outputs with those of one plain pass over its own text. The cached ones drive a `KVCache`
themselves, because `generate` would notice a fault and hide it by going without the cache.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sat.data_utils import collate
from sat.data_utils.packing import join_samples
from sat.model.base_model import BaseModel
from sat.ops.kv_cache import KVCache
from sat.testing.harness import Harness, encoder_inputs, gradients, token_batch

Outputs = dict[str, Tensor]


class SequenceRunner:
    """Runs a model with one transformer on slices of a sample batch, with or without a KV cache."""

    def __init__(self, harness: Harness, model: BaseModel) -> None:
        self.model, self.compare = model, harness.compare
        self.ids, self.real = token_batch(model)
        self.length = self.ids.size(1)
        #: They differ from `ids` at every position.
        self.other_ids = (self.ids + 1) % model.config.vocab_size
        self.keywords = encoder_inputs(model) | dict(harness.keywords)
        # A head that gives one row for a sequence can have the length as its width by chance.
        whole, shorter = self._outputs(self.ids, 0, (0, 1)), self._outputs(self.ids[:, 1:], 1, (0, 1))
        self._by_position = [
            name
            for name, x in whole.items()
            if x.shape[:2] == self.ids.shape and shorter[name].size(1) == self.length - 1
        ]
        #: Whether `out[0]` has a logit for each token at each position.
        self.gives_logits = "out[0]" in self._by_position and whole["out[0]"].shape[2:] == (model.config.vocab_size,)
        self._by_row = [name for name, x in whole.items() if x.shape[:1] == (2,) and x.shape == shorter[name].shape]

    def read(self, ids: Tensor, start: int = 0, rows: Sequence[int] = (0, 1), **arguments: Any) -> Outputs:
        """Run the model, and return the outputs that have an entry for each position.

        `ids` are the `rows` of the sample batch, from position `start` on. Keywords of that shape are sliced to match.
        """
        outputs = self._outputs(ids, start, rows, **arguments)
        return {name: outputs[name] for name in self._by_position}

    def pool(self, ids: Tensor, start: int = 0, **arguments: Any) -> Outputs:
        """Run the model, and return the outputs that have one entry for each row, such as a score head's."""
        outputs = self._outputs(ids, start, (0, 1), **arguments)
        return {name: outputs[name] for name in self._by_row}

    def step(self, cache: KVCache, ids: Tensor, real: Tensor, end: int, rows: Sequence[int] = (0, 1)) -> Outputs:
        """Run a cached pass over the positions from the cache's length up to `end`, and return their outputs."""
        return self.read(ids[:, cache.length : end], cache.length, rows, attention_mask=real[:, :end], kv_cache=cache)

    def check_step(
        self, cache: KVCache, ids: Tensor, real: Tensor, end: int, rows: Sequence[int], expected: Outputs
    ) -> None:
        """Run `step`, and compare its real positions with `expected`, the outputs of one uncached pass."""
        span = slice(cache.length, end)
        found = self.step(cache, ids, real, end, rows)
        self.compare(_index(found, real[:, span]), _index(_index(expected, (slice(None), span)), real[:, span]))

    def _outputs(self, ids: Tensor, start: int, rows: Sequence[int], **arguments: Any) -> Outputs:
        """Run the model on `ids`, and return `out[0]`, the side heads and the last layer's output by name."""
        keywords = {
            key: self._part(key, value, rows, slice(start, start + ids.size(1))) for key, value in self.keywords.items()
        }
        output = self.model(ids, **keywords | arguments | {"output_hidden_states": True})
        values = {"out[0]": output[0], **getattr(output, "heads", {})}
        if isinstance(output, list) and isinstance(output[-1], dict):
            values["the last layer's output"] = output[-1].get("hidden_states")
        return {name: x for name, x in values.items() if isinstance(x, Tensor)}

    def _part(self, key: str, value: Any, rows: Sequence[int], span: slice) -> Any:
        """Slice a keyword that has an entry for each row, or for each position, in the same way as the ids."""
        if not isinstance(value, Tensor) or value.shape[:1] != (2,):
            return value
        is_by_position = value.shape[:2] == self.ids.shape and key not in ("encoder_outputs", "cross_attention_mask")
        return value[list(rows), span] if is_by_position else value[list(rows)]


def _index(outputs: Outputs, index: Any) -> Outputs:
    return {name: x[index] for name, x in outputs.items()}


def _runners(harness: Harness, applies: Callable[[BaseModel], Any] = lambda _: True) -> Iterator[SequenceRunner]:
    """Yield a runner for each text model that the mixin affects and for which `applies` is true."""
    for model in harness.text_models(harness.build()):
        if applies(model):
            yield SequenceRunner(harness, model)


def _cached_runners(harness: Harness) -> Iterator[SequenceRunner]:
    """Yield a runner for each causal model that the mixin affects, unless the mixin has opted out of the cache."""
    if harness.new_mixin(harness.base).cacheable is not False:
        yield from _runners(harness, lambda model: model.config.is_causal)


@torch.no_grad()
def causality(harness: Harness) -> None:
    """Check that no position's outputs change when later tokens do."""
    for runner in _runners(harness, lambda model: model.config.is_causal):
        expected = runner.read(runner.ids)
        for cut in range(1, runner.length):
            changed = torch.cat([runner.ids[:, :cut], runner.other_ids[:, cut:]], 1)
            before = (slice(None), slice(cut))
            harness.compare(_index(runner.read(changed), before), _index(expected, before))


@torch.no_grad()
def padding(harness: Harness) -> None:
    """Check that a padded row gives the same outputs as its text alone, and leaves the other row alone."""
    for runner in _runners(harness):
        ids, pads = runner.ids, runner.length // 4
        spans = [slice(0, runner.length - pads)]
        if runner.model.config.is_causal:  # only generation pads on the left
            spans.append(slice(pads, runner.length))
        for span in spans:
            real = torch.ones_like(runner.real)
            real[0] = False
            real[0, span] = True
            for run, place in ((runner.read, (0, span)), (runner.pool, 0)):
                padded = run(ids, attention_mask=real)
                harness.compare(_index(padded, place), _index(run(ids[:, span], span.start), 0))
                harness.compare(_index(padded, 1), _index(run(ids), 1))


def packed_documents(harness: Harness) -> None:
    """Check that three documents packed into one row give the same outputs, loss and gradients as they do unpacked."""
    for runner in _runners(harness):
        first = runner.length // 3
        spans = [slice(0, first), slice(first, first + 1), slice(first + 1, runner.length)]
        positions = [torch.arange(span.stop - span.start, device=runner.ids.device).expand(2, -1) for span in spans]
        with torch.no_grad():
            packed = runner.read(runner.ids, position_ids=torch.cat(positions, 1))
            for span, own in zip(spans, positions, strict=True):
                alone = runner.read(runner.ids[:, span], span.start, position_ids=own)
                harness.compare(_index(packed, (slice(None), span)), alone)
        # A training run passes no keywords, and trains only a model that continues text.
        model = runner.model
        is_language_model = model.config.is_causal and model.predicts_tokens and runner.gives_logits
        if is_language_model and not runner.keywords:
            _compare_packed_training(harness, runner, spans)


def _compare_packed_training(harness: Harness, runner: SequenceRunner, spans: list[slice]) -> None:
    """Compare the loss and the gradients of packed rows with those of a batch that has a row for each document."""
    rows = [[{"input_ids": ids[span], "labels": ids[span]} for span in spans] for ids in runner.ids.cpu().numpy()]
    del rows[1][0]  # so that one packed row has padding too
    results = []
    for samples in ([join_samples(row) for row in rows], [document for row in rows for document in row]):
        batch: dict[str, Any] = {name: x.to(runner.ids.device) for name, x in collate(samples, 0).items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The loss is holding the full logits")
            loss = runner.model.loss(**batch)
        results.append({"the loss": loss.detach()} | gradients(runner.model, loss))
    harness.compare(*results)


@torch.no_grad()
def kv_cache(harness: Harness) -> None:
    """Check that a series of cached passes gives the outputs of one uncached pass, with and without padding."""
    for runner in _cached_runners(harness):
        half = runner.length // 2
        for real in (torch.ones_like(runner.real), runner.real):
            cache, expected = KVCache(), runner.read(runner.ids, attention_mask=real)
            for end in (half, half + 2, *range(half + 3, runner.length + 1)):
                runner.check_step(cache, runner.ids, real, end, (0, 1), expected)


@torch.no_grad()
def beams(harness: Harness) -> None:
    """Check that cached passes stay right while rows are swapped, repeated and dropped, as in beam search."""
    for runner in _cached_runners(harness):
        # The rows change places, then one is repeated and goes two ways, then two are dropped.
        orders, half = [[1, 0], [1, 0, 1], [2, 0, 1], [1]], runner.length // 2
        ids, rows, passes = runner.ids, [0, 1], list[Any]()
        for end, order in zip(range(half + 1, runner.length + 1), orders, strict=False):
            ids, rows = ids[order], [rows[row] for row in order]
            ids[0, end - 1] = (ids[0, end - 1] + 1) % runner.model.config.vocab_size
            real = runner.real[rows]
            passes.append((order, ids, real, end, rows, runner.read(ids, 0, rows, attention_mask=real)))
        cache = KVCache()
        runner.step(cache, runner.ids, runner.real, half)
        for order, *step in passes:
            cache.reorder(order)
            runner.check_step(cache, *step)


@torch.no_grad()
def drafts(harness: Harness) -> None:
    """Check that cached passes stay right after wrong tokens are rolled back, as in speculative decoding."""
    if harness.new_mixin(harness.base).observes:  # such a model takes no draft
        return
    for runner in _cached_runners(harness):
        ids, real, half = runner.ids, runner.real, runner.length // 2
        cache, expected = KVCache(), runner.read(ids, attention_mask=real)
        runner.step(cache, ids, real, half)
        for end in (half + 2, runner.length):
            snapshot = cache.snapshot()
            runner.step(cache, runner.other_ids, real, end)
            cache.restore(snapshot)
            runner.check_step(cache, ids, real, end, (0, 1), expected)
