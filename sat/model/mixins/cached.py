"""SwissArmyTransformer's KV cache, in which the caller keeps all earlier keys and values in one tensor, `mems`.

sat's own generation uses `KVCache` instead, and needs no mixin.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sat.errors import CacheError, MixinError
from sat.hooks.marks import Stage, mark
from sat.model.base_model import BaseModel
from sat.model.edits import Editor
from sat.model.mixin import BaseMixin
from sat.model.transformer import BaseTransformer

_at_cache = partial(mark, wrapper=True, stage=Stage.CACHE)


class CachedAutoregressiveMixin(BaseMixin):
    """Attends to the earlier keys and values in the keyword `mems`, and reports each layer's new ones as `mem_kv`.

    `mem_kv` is [batch, length, 2 * key heads * head size], with all key heads first. `mems` is [layers, batch or 1,
    cached length, the same width]. In a call with `kv_cache=`, this mixin does nothing.
    """

    cacheable = supports_packing = supports_sequence_parallelism = ignores_weights = True

    def attach(self, edit: Editor) -> None:
        for name, mixin in edit.model.mixins.items():
            if mixin is not self and isinstance(mixin, CachedAutoregressiveMixin):
                raise MixinError(
                    f"The model already has the cache mixin {name!r}, and a second would read mems twice. "
                    f"Leave this one out, or del_mixin({name!r}) first."
                )

    @_at_cache
    def attention_fn(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor,
        dropout_fn: Any = None,
        *args: Any,
        old_impl: Callable[..., torch.Tensor],
        **kw_args: Any,
    ) -> torch.Tensor:
        """Report the new `k` and `v` [batch, heads, length, head size], and attend to them after those in `mems`."""
        mems, report = kw_args.get("mems"), kw_args.get("output_this_layer", {})
        if kw_args.get("kv_cache") is not None:
            if mems is not None:
                raise CacheError("mems and kv_cache both hold the earlier positions. Pass only one of them.")
        elif kw_args.get("cross_attention"):
            report["mem_cross"] = tuple(x.detach() for x in kw_args.get("mem_cross", (k, v)))
        else:
            new = torch.cat([x.detach().transpose(1, 2).flatten(2) for x in (k, v)], -1)
            # There is room for one set of keys, so a layer that attends twice has nothing right to report.
            report["mem_kv"] = None if "mem_kv" in report else new
            if mems is not None:
                _check_mems_shape(mems, new, len(self.transformer.layers))
                k, v = _with_past(mems[int(kw_args["layer_id"])], k, v)
        return old_impl(q, k, v, mask, dropout_fn, *args, **kw_args)


class CachedAutoregressiveModel(BaseModel):
    """A `BaseModel` that starts with a `CachedAutoregressiveMixin` under the name "auto-regressive"."""

    def __init__(
        self,
        args: Any,
        transformer: BaseTransformer | None = None,
        params_dtype: torch.dtype = torch.float,
        **kwargs: Any,
    ) -> None:
        super().__init__(args, transformer, params_dtype, **kwargs)
        self.add_mixin("auto-regressive", CachedAutoregressiveMixin())


def _check_mems_shape(mems: torch.Tensor, new: torch.Tensor, layers: int) -> None:
    batch, _, width = new.shape
    if mems.dim() != 4 or len(mems) != layers or mems.size(1) not in (1, batch) or mems.size(3) != width:
        raise CacheError(
            f"mems has shape {list(mems.shape)}, but this call needs [{layers}, {batch} or 1, cached length, {width}]. "
            "Build it from this model's mem_kv with update_mems."
        )


def _with_past(past: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Prepend the cached `past` [batch or 1, cached length, width] to `k` and `v` [batch, heads, length, head size]."""
    halves = past.expand(len(k), -1, -1).split_with_sizes([x.size(1) * x.size(3) for x in (k, v)], -1)
    k, v = (
        torch.cat([half.unflatten(-1, (x.size(1), x.size(3))).transpose(1, 2).to(x), x], 2)
        for half, x in zip(halves, (k, v), strict=True)
    )
    return k, v
