"""A window that reaches both ways, computed in blocks, against the mask written out."""

import random

import pytest
import torch

from sat.ops import with_window
from sat.ops.attention import attention
from sat.ops.masks import MaskSpec, mask_from
from support import close


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.quick_cases(8)
def test_blocks_give_what_the_band_gives(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    length, window = draw.choice([9, 700, 1100]), draw.choice([1, 4, 65, 300])
    index = torch.arange(length)
    real = draw.choice([None, index < torch.tensor([[length], [length // 3]]), (index >= 5).expand(2, -1)])
    documents = draw.choice([None, (index > length // 2).long()[None]])
    lazy = mask_from(MaskSpec(real, False, documents), length, length, torch.float32, torch.device("cpu")).tensor
    band = ((index[:, None] - index).abs() < window).expand(2, 1, -1, -1)
    if documents is not None:
        band = band & (documents == documents.T)
    if real is not None:
        band = band & real[:, None, None]
    inputs = torch.randn(3, 2, 2, length, 4, generator=generator, requires_grad=True)
    windowed = with_window(lazy, window, length, length, two_sided=True)
    outputs = [attention(*inputs, mask).transpose(1, 2) for mask in (windowed, band)]
    ours, expected = (output if real is None else output[real] for output in outputs)
    close(ours, expected)
    close(*(torch.autograd.grad(output.sin().sum(), inputs) for output in (ours, expected)), 1e-4)
    if length > 1024:
        assert windowed.description.values is None  # the whole mask was never built

    built = with_window(torch.ones(length, length), window, length, length, two_sided=True)
    assert torch.equal(built.bool(), (index[:, None] - index).abs() < window)
