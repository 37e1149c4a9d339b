"""The order of samples, and batches."""

import collections
import json
import pickle
import random

import numpy as np
import pytest
from torch.utils.data import DataLoader

from sat.data_utils import Stream, collate, language_samples
from sat.errors import ConfigError, DataError
from support import SHARED


def take(stream, start, stop):
    return [stream[position] for position in range(start, stop)]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 255, 1000])
def test_each_sample_comes_once_in_each_epoch(size):
    stream = Stream([range(size), range(size, size + 5)], seed=size)
    epochs = [take(stream, n * stream.epoch_size, (n + 1) * stream.epoch_size) for n in (0, 1, 10**15)]
    assert all(sorted(epoch) == list(range(size + 5)) for epoch in epochs) and epochs[0] != epochs[1]


def test_the_order_is_well_mixed_and_follows_the_seed():
    order = take(Stream(range(2000), seed=1), 0, 2000)
    assert abs(np.corrcoef(order, range(2000))[0, 1]) < 0.1 and abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.1
    assert take(pickle.loads(pickle.dumps(Stream(range(2000), seed=1))), 0, 50) == order[:50]
    assert take(Stream(range(2000), seed=2), 0, 50) != order[:50]
    orders = collections.Counter(tuple(take(Stream(range(3), seed=seed), 0, 3)) for seed in range(600))
    assert len(orders) == 6 and min(orders.values()) > 70
    assert take(Stream(["ab", "c"], seed=1, shuffle=False), 0, 5) == list("abcab")


def test_the_order_never_changes_because_resumed_runs_rely_on_it():
    assert take(Stream(range(10), seed=1234), 0, 10) == [9, 4, 0, 6, 1, 3, 8, 5, 7, 2]


@pytest.mark.parametrize("seed", range(6))
def test_weighted_sources_are_evenly_spread_and_have_their_own_epochs(seed):
    rng = random.Random(seed)
    weights = [0.3, *rng.choices([0, 0.1, 1, 2.5, 1 / 3], k=seed)]
    sizes = [rng.randint(1, 30) for _ in weights]
    stream, drawn = Stream([range(size) for size in sizes], weights, seed=seed), [[] for _ in sizes]
    for position in range(600):
        source, index, epoch = stream.locate(position)
        assert epoch == len(drawn[source]) // sizes[source]
        drawn[source].append(index)
        assert all(abs(len(d) - (position + 1) * w / sum(weights)) <= 1.5 for d, w in zip(drawn, weights, strict=True))
    for indexes, size, weight in zip(drawn, sizes, weights, strict=True):
        assert bool(indexes) == bool(weight)
        for start in range(0, len(indexes) - size + 1, size):
            assert sorted(indexes[start : start + size]) == list(range(size))


def test_a_dataset_may_ask_for_the_epoch():
    class Augmented(list):
        def sample(self, index, epoch):
            return index, epoch

    assert take(Stream([Augmented("ab")], seed=0, shuffle=False), 1, 4) == [(1, 0), (0, 1), (1, 1)]


def test_streams_that_cannot_be_made():
    for weights in ([1], [0, 0], [1, -1], [1, float("nan")], [1, "2"]):
        with pytest.raises(ConfigError, match="weights"):
            Stream(["a", "b"], weights, seed=0)
    with pytest.raises(DataError, match="Source 1 has no samples"):
        Stream(["a", ""], seed=0)


def epoch_over_two_ranks(path, cache, workers):
    dataset = language_samples(path, seq_length=2048, vocab_size=50257, packing=False, cache_dir=cache)
    stream = Stream(dataset, seed=0)
    options = {"batch_size": None, "num_workers": workers}
    loaders = [
        DataLoader(stream, sampler=range(rank, stream.epoch_size, 2), collate_fn=dict, **options) for rank in (0, 1)
    ]
    return [sample["input_ids"].tolist() for loader in loaders for sample in loader]


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize(("workers", "indexed"), [(0, True), (0, False), (2, True), (2, False)])
def test_each_record_comes_once_whatever_the_ranks_workers_and_index(tmp_path, workers, indexed):
    path = SHARED / "data/tfrecord/shakespeare_gpt2.tfrecord"
    if not path.is_file():
        pytest.skip(f"needs {path}, written by TensorFlow")
    expected = json.loads((SHARED / "data/expected.json").read_text())["tfrecord/shakespeare_gpt2.tfrecord"]
    if not indexed:
        (tmp_path / "alone").write_bytes(path.read_bytes())
    seen = epoch_over_two_ranks(path if indexed else tmp_path / "alone", tmp_path, workers)
    assert (len(seen), sum(map(len, seen)), sum(map(sum, seen))) == (600, expected["tokens"], expected["token_sum"])


def test_a_real_end_token_counts_when_it_is_also_the_padding():
    batch = collate([{"input_ids": ids, "labels": ids} for ids in ([5, 6, 9], [5, 6, 7, 8, 9])], pad_token_id=9)
    assert batch["input_ids"].tolist() == [[5, 6, 9, 9, 9], [5, 6, 7, 8, 9]]
    assert batch["labels"].tolist() == [[5, 6, 9, -100, -100], [5, 6, 7, 8, 9]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0, 0], [1] * 5]


def test_batches_of_classes_and_of_a_fixed_length():
    samples = [{"input_ids": [4, 5], "token_type_ids": [0, 1], "labels": 2}, {"input_ids": [6], "labels": 0}]
    assert {name: tensor.tolist() for name, tensor in collate(samples, 7, length=3).items()} == {
        "input_ids": [[4, 5, 7], [6, 7, 7]],
        "attention_mask": [[1, 1, 0], [1, 0, 0]],
        "labels": [2, 0],
        "token_type_ids": [[0, 1, 0], [0, 0, 0]],
    }
    with pytest.raises(DataError, match="2 tokens"):
        collate(samples, 7, length=1)
    with pytest.raises(DataError, match="line up"):
        collate([{"input_ids": [1, 2], "labels": [1]}], 0)
