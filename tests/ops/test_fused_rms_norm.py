"""The RMS norm's kernels for a CPU, against torch's own."""

import pytest
import torch
import torch.nn.functional as F

from sat.ops.layernorm import rms_norm
from support import close


@pytest.mark.parametrize("trains_gain", [True, False])
@pytest.mark.parametrize("by_head", [True, False])
def test_the_result_and_two_derivatives_equal_torchs(by_head, trains_gain):
    torch.manual_seed(0)
    x = (torch.randn(2, 130, 5, 64) + 1).requires_grad_()
    gain, grad = torch.randn(64, requires_grad=trains_gain), torch.randn(2, 4, 130, 64)
    inputs = [x, gain] if trains_gain else [x]

    def results(norm):
        heads = x[:, :, :4].transpose(1, 2)
        y = norm(heads if by_head else heads.contiguous())
        first = torch.autograd.grad(y, inputs, grad, retain_graph=True)
        second = torch.autograd.grad(torch.autograd.grad(y, x, grad, create_graph=True)[0].square().mean(), inputs)
        return y, first, second

    ours, expected = results(lambda x: rms_norm(x, gain, 1e-3)), results(lambda x: gain * F.rms_norm(x, [64], eps=1e-3))
    assert "RMSNorm" in ours[0].grad_fn.name() and torch.equal(ours[0], expected[0])
    close(ours[1], expected[1], 1e-4)
    close(ours[2], expected[2], 1e-5)


@pytest.mark.parametrize("size", [0, 1e-2, 1, 1e4])
@torch.no_grad()
def test_one_position_equals_torchs(size):
    x, gain = torch.randn(2, 1, 6, 64).transpose(1, 2)[:, :4] * size, torch.randn(64)
    close(rms_norm(x, gain, 1e-3), gain * F.rms_norm(x, [64], eps=1e-3), 2e-6)
