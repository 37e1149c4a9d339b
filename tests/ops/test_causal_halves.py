"""Causal attention in two halves, as a CPU trains on a few hundred positions, against torch's single call."""

import pytest
import torch
import torch.nn.functional as F

from sat.kernels.attention import attention
from support import Operations, close


@pytest.mark.parametrize(("length", "key_heads"), [(385, 4), (512, 2)])
def test_the_result_and_the_gradients_equal_torchs(length, key_heads):
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, length, 8, requires_grad=True) for heads in (4, key_heads, key_heads)]
    with Operations() as operations:
        output = attention(*inputs, None, 0.0, True, 0.3)
    assert operations.count("scaled_dot_product") == 2
    expected = F.scaled_dot_product_attention(*inputs, is_causal=True, scale=0.3, enable_gqa=True)
    close(*([y, *torch.autograd.grad(y.sin().sum(), inputs)] for y in (output, expected)), 1e-4)
