"""Each micro-batch has a seed of its own, which follows from its place in the data.

So a checkpoint needs no random state, and the dropout is the same whichever rank gets the micro-batch.
"""

import hashlib
import random

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**64)
