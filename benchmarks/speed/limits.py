"""What the machine can do: how fast it reads memory, and how fast it multiplies matrices."""

import statistics
import time

import torch
import torch.nn.functional as F


def timed(function, device):
    """Return the seconds that `function` takes, and its result."""
    wait = torch.get_device_module(device).synchronize
    wait()
    start, result = time.perf_counter(), function()
    wait()
    return time.perf_counter() - start, result


def _fastest(candidates, device, repeats):
    """Return the median seconds of the fastest candidate."""
    return min(statistics.median(timed(f, device)[0] for _ in range(repeats)) for f in candidates)


def bandwidth_probe(device):
    """Return a function that measures bytes a second, for the fastest way to read a matrix far larger than any cache.

    The ways are torch's sum and matrix-vector product, and sat's own matmul on short and long rows in fp32 and bf16.
    """
    from sat.kernels import linear
    from sat.kernels.memory import empty_weight

    matrix = empty_weight((1 << (17 if device == "cpu" else 19), 1024), torch.float32, torch.device(device)).fill_(1)
    candidates = [matrix.sum, lambda: matrix @ matrix[0]]
    for dtype in (torch.float32, torch.bfloat16):
        for inputs in (1024, 8192):
            weight = matrix.view(dtype).view(-1, inputs)
            candidates.append(torch.no_grad()(lambda weight=weight: linear(weight[:1], weight)))
    return lambda: matrix.nbytes / _fastest(candidates, device, 3)


def matrix_rate_probe(device, dtype):
    """Return a function that measures operations a second, for the fastest large matmul in `dtype`.

    The candidates are torch's default and, on a CPU, oneDNN's, which is twice as fast as MKL on some of AMD's.
    """
    rows, inputs, outputs = (2048, 768, 3072) if device == "cpu" else (8192, 8192, 8192)
    x, weight = (torch.randn(n, inputs, device=device).to(dtype) for n in (rows, outputs))
    candidates = [lambda: F.linear(x, weight)]
    if device == "cpu" and dtype is torch.float32 and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        candidates.append(lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""))
    return lambda: 2 * rows * inputs * outputs / _fastest(candidates, device, 5)
