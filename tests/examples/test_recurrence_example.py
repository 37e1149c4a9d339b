"""The example's mixins against a loop over the positions, and the work that they do in a cached step."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from recurrence import GatedRecurrence, ShortConvolution, scan
from sat import KVCache
from support import close, ids, randomize, tiny


def test_the_scan_is_the_recurrence():
    keep, new, h = torch.rand(2, 11, 3), torch.randn(2, 11, 3), torch.randn(2, 1, 3)
    for t, found in enumerate(scan(keep, new, h).split(1, 1)):
        close(found, h := keep[:, t : t + 1] * h + new[:, t : t + 1])


def step_flops(model, past):
    cache = KVCache()
    with torch.no_grad():
        model(ids(1, past), kv_cache=cache)
        with FlopCounterMode(display=False) as counter:
            model(ids(1, 1), kv_cache=cache)
    return counter.get_total_flops()


def test_the_mixins_add_the_same_work_to_a_step_at_any_length():
    plain, model = tiny(), tiny()
    model.add_mixin("convolution", randomize(ShortConvolution(2, 32)))
    model.add_mixin("recurrence", randomize(GatedRecurrence(2, 32)))
    early, late = (step_flops(model, past) - step_flops(plain, past) for past in (4, 40))
    assert early == late > 0
