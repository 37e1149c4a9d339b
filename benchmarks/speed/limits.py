"""What the machine can do. A shared one drifts, so each process measures this right after its work."""

import statistics
import time

import torch
import torch.nn.functional as F


def timed(function, device):
    """Seconds, and the result."""
    wait = torch.get_device_module(device).synchronize
    wait()
    start, result = time.perf_counter(), function()
    wait()
    return time.perf_counter() - start, result


def _fastest(candidates, device, repeats):
    """The median seconds of the fastest candidate."""
    return min(statistics.median(timed(f, device)[0] for _ in range(repeats)) for f in candidates)


def bandwidth(device):
    """Bytes a second, reading a matrix far larger than any cache."""
    from sat.kernels.memory import empty_weight

    matrix = empty_weight((1 << (17 if device == "cpu" else 19), 1024), torch.float32, torch.device(device)).fill_(1)
    return matrix.nbytes / _fastest([matrix.sum, lambda: matrix @ matrix[0]], device, 9)


def matrix_rate(device, dtype):
    """Operations a second in the best product that could serve `dtype`: its own, or that of fp32."""
    rows, inputs, outputs = (1024, 768, 3072) if device == "cpu" else (8192, 8192, 8192)
    candidates = []
    for kind in {dtype, torch.float32}:
        x, weight = (torch.randn(n, inputs, device=device).to(kind) for n in (rows, outputs))
        candidates.append(lambda x=x, weight=weight: F.linear(x, weight))
        if device == "cpu" and kind is torch.float32 and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
            candidates.append(lambda x=x, w=weight: torch.ops.mkldnn._linear_pointwise(x, w, None, "none", [], ""))
    return 2 * rows * inputs * outputs / _fastest(candidates, device, 15)
