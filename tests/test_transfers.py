"""Moving a batch to an accelerator. The meta device stands in for one."""

import torch

from sat.training.batches import MicroBatch


def test_a_batch_may_hold_a_sparse_tensor():
    batch = MicroBatch({"edges": torch.eye(3, dtype=torch.long).to_sparse()}, 3, 0)
    edges = batch.data_on(torch.device("meta"))["edges"]
    assert edges.is_meta and edges.is_sparse
