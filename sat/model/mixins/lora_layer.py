"""A linear layer with a low-rank update, divided among ranks as the layer itself is."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from sat.errors import MixinError
from sat.model.mixins.targets import innermost
from sat.mpu import collectives
from sat.mpu.eval_mode import Dropout
from sat.mpu.groups import WHOLE
from sat.mpu.layers import VocabParallelHead
from sat.mpu.random import per_rank_rng
from sat.mpu.sharded import ShardedList, ShardedModule, is_skipping_init, shape_of
from sat.ops.quantized import QuantizedWeight
from sat.sharding import ShardSpec


class LoraLinear(ShardedModule):
    """`original(x) + scaling * x @ A.T @ B.T`, with a pair of matrices for each of `parts`.

    With `parts=None`, one pair serves all the outputs.
    """

    cacheable = True

    def __init__(
        self,
        original: nn.Module,
        r: int,
        scaling: float,
        dropout: float = 0.0,
        parts: Sequence[int] | None = None,
        dora: bool = False,
    ) -> None:
        super().__init__()
        self.original, self.r, self.scaling = original, r, scaling
        self.lora_dropout = Dropout(dropout)
        base = innermost(original)
        self.spec: ShardSpec | None = getattr(base, "shard_specs", {}).get("weight")
        outputs, inputs = self.spec.whole_shape(shape_of(base.weight)) if self.spec else shape_of(base.weight)
        by_output = self.spec if self.spec and self.spec.dim == 0 else None
        specs: list[ShardSpec | None] = [by_output]
        if parts is not None and by_output and len(by_output.segments) > 1:
            specs = [ShardSpec(0, (size,), by_output.unit) for size in by_output.segments]
        self.parts, self.part_specs, self._outputs = tuple(parts or (0,)), specs, outputs
        self.matrix_A, self.matrix_B = ShardedList(), ShardedList()
        self.magnitude = ShardedList() if dora else None
        for module in (self, self.matrix_A, self.matrix_B, self.magnitude):
            if module is not None:
                module.parallel_group = getattr(base, "parallel_group", module.parallel_group)
        for part in self.parts:
            spec = specs[part]
            rows = spec.size if spec else outputs
            first = nn.init.kaiming_uniform_(base.weight.new_zeros(r, inputs), a=math.sqrt(5))
            self.matrix_A.register_sharded(str(part), first, None if by_output else self.spec)
            self.matrix_B.register_sharded(str(part), base.weight.new_zeros(rows, r), spec)
            if self.magnitude is not None:
                self.magnitude.register_sharded(str(part), base.weight.new_zeros(rows), spec)
        self.lengths_are_stale = False
        if dora:
            self.reset_magnitude()
            self.register_load_state_dict_post_hook(_refresh_lengths)

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "bias", "input_size", "output_size", "in_features", "out_features", "stride"):
            if name == "weight":  # code that multiplies by the weight itself must not lose the update
                return self.merged_weight()
            return getattr(self.original, name)
        return super().__getattr__(name)

    def forward(self, x: torch.Tensor, parallel_output: bool = False) -> torch.Tensor:
        base, group = innermost(self.original), self.parallel_group if self.spec else WHOLE
        by_input = self.spec is not None and self.spec.dim == 1
        output, dropped = self.original(x), x
        if self.training and self.lora_dropout.p:
            with per_rank_rng(x.device, group) if by_input and base.input_is_parallel else nullcontext():
                dropped = self.lora_dropout(x)
        first, second = (matrix.to(x.dtype) for matrix in self.matrices())
        gain = None if self.magnitude is None else self._gain()
        if by_input:
            own = dropped if base.input_is_parallel else collectives.scatter_to_model_parallel_region(dropped, group)
            low = collectives.reduce_from_model_parallel_region(F.linear(own, first), group)
        elif group.size > 1 and getattr(base, "gather_output", True):
            low, second = F.linear(dropped, first), self._gathered(second.T).T
            gain = None if gain is None else self._gathered(gain)
        else:
            low = collectives.copy_to_model_parallel_region(F.linear(dropped, first), group)
        if gain is None:
            flat = torch.addmm(
                output.flatten(0, -2) if x.dim() > 1 else output[None],
                low.reshape(-1, low.size(-1)),
                second.T,
                alpha=self.scaling,
            )
            output = flat.view(output.shape)
        else:
            plain = output if dropped is x else self.original(dropped)
            if base.bias is not None:
                plain = plain - (base.bias if len(base.bias) == len(gain) else self._gathered(base.bias))
            output = (output + (gain - 1) * plain + gain * self.scaling * F.linear(low, second)).to(output.dtype)
        return base.own_slice(output) if parallel_output and isinstance(base, VocabParallelHead) else output

    def matrices(self) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's A [rank, inputs] and B [outputs, rank] for the whole layer: the parts' B on a diagonal."""
        if len(self.part_specs) == 1:
            return self.matrix_A[0], self.matrix_B[0]
        blocks, total = [], self.r * len(self.parts)
        for part, rows in enumerate(self._own_rows()):
            if part in self.parts:
                before = self.r * self.parts.index(part)
                blocks.append(F.pad(self.matrix_B[part], (before, total - before - self.r)))
            else:
                blocks.append(self.matrix_B[self.parts[0]].new_zeros(rows, total))
        return torch.cat([self.matrix_A[part] for part in self.parts]), torch.cat(blocks)

    def merged_weight(self) -> torch.Tensor:
        """This rank's weight with the update folded in."""
        weight = self._updated(self._effective(self.original))
        return (weight if self.magnitude is None else weight * self._gain()[:, None]).to(innermost(self).weight.dtype)

    @torch.no_grad()
    def whole_matrices(self) -> list[torch.Tensor]:
        """A, B and any DoRA lengths for the whole layer. A part that is not adapted keeps its length."""
        tensors = [*self.matrices(), *([] if self.magnitude is None else [self._gain() * self._norms()])]
        for i, tensor in enumerate(tensors):
            if self.spec is not None and self.spec.dim == (i == 0):
                tensors[i] = self.spec.join(self.parallel_group.all_gather(tensor))
        return [tensor.to(tensors[0].dtype) for tensor in tensors]

    def own_parameters(self) -> list[nn.Parameter]:
        """The matrices and any DoRA magnitudes, without the wrapped layer's parameters."""
        return [*self.matrix_A, *self.matrix_B, *(self.magnitude or ())]

    def widen(self) -> None:
        """Keep the matrices in fp32 on a half-precision layer, as PEFT does. In bf16, small steps round away."""
        for parameter in self.own_parameters():
            if parameter.dtype.itemsize < 4 and not hasattr(parameter, "ds_shape"):  # ZeRO-3 keeps its own fp32 copy
                parameter.data, parameter.grad = parameter.data.float(), None

    def take_over(self, earlier: "LoraLinear") -> None:
        """Use the very parameters of another wrapper."""
        for name in ("matrix_A", "matrix_B", "magnitude"):
            own, theirs = getattr(self, name), getattr(earlier, name)
            if own is not None and [p.shape for p in own] != [p.shape for p in theirs]:
                raise MixinError("This LoraMixin holds weights of other sizes than this model needs. Make a new one.")
            if own is not None:
                like = next(iter(own))
                setattr(self, name, theirs.to(like.device, like.dtype))

    def reset_magnitude(self) -> None:
        """While the update is zero, DoRA's lengths are those of the weight."""
        if self.magnitude is not None and not is_skipping_init() and self._is_untrained():
            norms = self._norms().split(self._own_rows())
            for part in self.parts:
                self.magnitude[part].data.copy_(norms[part])

    def extra_repr(self) -> str:
        return f"r={self.r}, scaling={self.scaling:g}"

    def _is_untrained(self) -> bool:
        if any(second.is_meta for second in self.matrix_B):
            return False
        return not any(self.parallel_group.gather_objects(any(bool(second.any()) for second in self.matrix_B)))

    def _own_rows(self) -> list[int]:
        return [sum(spec.shares(self.parallel_group.size)) if spec else self._outputs for spec in self.part_specs]

    def _gathered(self, x: torch.Tensor) -> torch.Tensor:
        return collectives.gather_from_model_parallel_region(x, self.parallel_group, self.spec)

    def _updated(self, weight: torch.Tensor) -> torch.Tensor:
        precise = torch.promote_types(weight.dtype, torch.float32)
        first, second = (matrix.to(precise) for matrix in self.matrices())
        with torch.autocast(weight.device.type, enabled=False) if not weight.is_meta else nullcontext():
            return (second @ first).mul_(self.scaling).add_(weight)  # not addmm, which rounds unlike PEFT's merge

    def _norms(self) -> torch.Tensor:
        """The length of each updated row. As in the DoRA paper, no gradient flows through it."""
        with torch.no_grad():
            squares = self._updated(self._effective(self.original)).square().sum(1)
            return (self.parallel_group.all_reduce(squares) if self.spec and self.spec.dim == 1 else squares).sqrt()

    def _gain(self) -> torch.Tensor:
        assert self.magnitude is not None
        norms = self._norms().split(self._own_rows())
        # A row of zeros, such as the vocabulary's padding, has no direction to scale.
        gains = [
            torch.where(norm > 0, self.magnitude[part] / norm.clamp(min=1e-30), 1)
            if part in self.parts
            else torch.ones_like(norm)
            for part, norm in enumerate(norms)
        ]
        return torch.cat(gains)

    @staticmethod
    def _effective(module: nn.Module) -> torch.Tensor:
        if isinstance(module, LoraLinear):
            return module.merged_weight()
        if module is not innermost(module):
            raise MixinError(
                f"LoRA cannot tell the weight of a layer inside a {type(module).__name__}. "
                "Add LoRA before that wrapper."
            )
        weight = innermost(module).weight
        return weight.dense() if isinstance(weight, QuantizedWeight) else weight

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in ("weight", "bias"):  # a checkpoint from before LoRA was added
            if prefix + name in state_dict:
                state_dict[f"{prefix}original.{name}"] = state_dict.pop(prefix + name)
        self.lengths_are_stale = not any(key.startswith(f"{prefix}magnitude.") for key in state_dict)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _refresh_lengths(layer: LoraLinear, report: object) -> None:
    if layer.lengths_are_stale:
        layer.reset_magnitude()
