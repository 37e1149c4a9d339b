"""Cross entropy over logits that stay divided among the ranks."""

import torch
import torch.distributed as dist

from sat.errors import InputError
from sat.mpu.initialize import current_group
from sat.mpu.mappings import reduce_from_model_parallel_region


def vocab_parallel_cross_entropy(vocab_parallel_logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """The loss [...] of each `target` [...] under this rank's logits [..., vocabulary / ranks]. -100 gives 0."""
    group, logits = current_group(), vocab_parallel_logits.float()
    width, skipped = logits.size(-1), target == -100
    if not torch.compiler.is_compiling() and bool((~skipped & ((target < 0) | (target >= width * group.size))).any()):
        raise InputError(f"A target is outside the vocabulary of {width * group.size}. Use -100 to skip a position.")
    logits = logits - group.all_reduce(logits.detach().amax(-1, keepdim=True), dist.ReduceOp.MAX)
    local = target - group.rank * width
    own = (local >= 0) & (local < width)
    chosen = logits.gather(-1, local.clamp(0, width - 1)[..., None]).squeeze(-1).masked_fill(~own, 0)
    total, chosen = reduce_from_model_parallel_region(torch.stack([logits.exp().sum(-1), chosen]), group)
    return (total.log() - chosen).masked_fill(skipped, 0)
