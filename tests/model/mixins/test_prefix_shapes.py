"""Prefix tuning on layers whose heads differ."""

import pytest
import torch

from sat import AutoModel, BaseMixin, KVCache, post_cache
from sat.errors import MixinError
from sat.model.mixins import PrefixTuningMixin
from support import close, ids, randomize


class PrefixWrittenOut(BaseMixin):
    def __init__(self, prefixes):
        super().__init__()
        self.prefixes = [prefix.detach() for prefix in prefixes]

    @post_cache
    def attention_fn(self, q, k, v, mask, dropout_fn, old_impl, **kw_args):
        keys, values = self.prefixes[kw_args["layer_id"]][:, None].expand(-1, len(k), -1, -1, -1)
        mask = torch.nn.functional.pad(mask, (keys.size(2), 0), value=1)
        k, v = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        return old_impl(q, k, v, mask, dropout_fn, **kw_args)


@torch.no_grad()
def test_a_prefix_fits_each_layer_and_is_cached_and_saved(published, tmp_path):
    model, cache = AutoModel.from_pretrained(published("gemma4"))[0].eval(), KVCache()
    with pytest.raises(MixinError, match=r"head sizes \[8, 16, 8, 16\] and the heads \[2, 2, 2, 2\]"):
        model.add_mixin("prefix", PrefixTuningMixin(4, 8, 2, 3))
    prefix = randomize(PrefixTuningMixin(4, [8, 16, 8, 16], 2, 3))
    with model.using(plain=PrefixWrittenOut(prefix.prefix)):
        expected = model(ids())[0]
    model.add_mixin("prefix", prefix)
    model.save_pretrained(tmp_path)
    again, _ = AutoModel.from_pretrained(tmp_path)
    close(torch.cat([again(part, kv_cache=cache)[0] for part in ids().split(3, 1)], 1), expected, 1e-4)
