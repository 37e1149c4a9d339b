"""The wrapper that adds a LoRA or DoRA update to one linear layer, sharded in the same way as that layer."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from sat.errors import MixinError
from sat.model.mixins.targets import innermost
from sat.mpu import collectives
from sat.mpu.eval_mode import Dropout
from sat.mpu.groups import SINGLE_RANK
from sat.mpu.layers import VocabParallelHead
from sat.mpu.random import per_rank_rng
from sat.mpu.sharded import ShardedList, ShardedModule, is_skipping_init, shape_of
from sat.ops.quantized import QuantizedWeight
from sat.sharding import ShardSpec


class _Matrices(ShardedList):
    """A list of a LoRA's matrices, which stay in fp32 when they are added to a half-precision model."""

    keeps_dtype = True


class LoraLinear(ShardedModule):
    """Computes `original(x) + scaling * x @ A.T @ B.T`, where A is [r, inputs] and B is [outputs, r].

    A fused layer, such as query_key_value, has a pair of matrices for each index in `parts`, and its other parts are
    not adapted. With `parts=None`, one pair serves all the outputs. With `dora`, each row of the updated weight is also
    rescaled to a learnt magnitude.

    Under tensor parallelism, B is sharded for a column-parallel layer, and A for a row-parallel one.
    """

    cacheable = supports_packing = supports_sequence_parallelism = True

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
        outputs, inputs = self.spec.full_shape(shape_of(base.weight)) if self.spec else shape_of(base.weight)
        column_spec = self.spec if self.spec and self.spec.dim == 0 else None
        specs: list[ShardSpec | None] = [column_spec]
        if parts is not None and column_spec and len(column_spec.segments) > 1:
            specs = [ShardSpec(0, (size,), column_spec.unit) for size in column_spec.segments]
        self.parts, self.part_specs, self._outputs = tuple(parts or (0,)), specs, outputs
        self.matrix_A, self.matrix_B = _Matrices(), _Matrices()
        self.magnitude = _Matrices() if dora else None
        for module in (self, self.matrix_A, self.matrix_B, self.magnitude):
            if module is not None:
                module.parallel_group = getattr(base, "parallel_group", module.parallel_group)
        like = base.weight.new_zeros(0).to(torch.promote_types(base.weight.dtype, torch.float32))
        for part in self.parts:
            spec = specs[part]
            rows = spec.size if spec else outputs
            lora_a = nn.init.kaiming_uniform_(like.new_zeros(self._pairs() * r, inputs), a=math.sqrt(5))
            self.matrix_A.register_sharded(str(part), lora_a, None if column_spec else self.spec)
            self.matrix_B.register_sharded(str(part), like.new_zeros(rows, r), spec)
            if self.magnitude is not None:
                self.magnitude.register_sharded(str(part), like.new_zeros(rows), spec)
        self.magnitudes_are_stale = False
        if dora:
            self.reset_magnitude()
            self.register_load_state_dict_post_hook(_refresh_magnitudes)

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "bias", "input_size", "output_size", "in_features", "out_features", "stride"):
            if name == "weight":  # code that multiplies by the weight itself must not lose the update
                return self.merged_weight()
            return getattr(self.original, name)
        return super().__getattr__(name)

    def forward(self, x: torch.Tensor, parallel_output: bool = False) -> torch.Tensor:
        """Map `x` [..., inputs] to [..., outputs]. With `parallel_output`, a head gives this rank's logits only."""
        base, group = innermost(self.original), self.parallel_group if self.spec else SINGLE_RANK
        is_row_parallel = self.spec is not None and self.spec.dim == 1
        output, dropped = self.original(x), x
        if self.training and self.lora_dropout.p:
            with per_rank_rng(x.device, group) if is_row_parallel and base.input_is_parallel else nullcontext():
                dropped = self.lora_dropout(x)
        lora_a, lora_b = (matrix.to(x.dtype) for matrix in self.matrices())
        gain = None if self.magnitude is None else self._gain()
        # `low` is x @ A.T, [..., rank].
        if is_row_parallel:
            own = dropped if base.input_is_parallel else collectives.scatter_to_model_parallel_region(dropped, group)
            low = collectives.reduce_from_model_parallel_region(F.linear(own, lora_a), group)
        elif group.size > 1 and getattr(base, "gather_output", True):
            low, lora_b = F.linear(dropped, lora_a), self._gathered(lora_b.T).T
            gain = None if gain is None else self._gathered(gain)
        else:
            low = collectives.copy_to_model_parallel_region(F.linear(dropped, lora_a), group)
        if gain is None:
            flat = torch.addmm(
                output.flatten(0, -2) if x.dim() > 1 else output[None],
                low.reshape(-1, low.size(-1)),
                lora_b.T,
                alpha=self.scaling,
            )
            output = flat.view(output.shape)
        else:
            # DoRA rescales the matmul with the base weight too, but not the bias.
            plain = output if dropped is x else self.original(dropped)
            if base.bias is not None:
                plain = plain - (base.bias if len(base.bias) == len(gain) else self._gathered(base.bias))
            output = (output + (gain - 1) * plain + gain * self.scaling * F.linear(low, lora_b)).to(output.dtype)
        return base.own_slice(output) if parallel_output and isinstance(base, VocabParallelHead) else output

    def matrices(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return this rank's A [rank, inputs] and B [outputs, rank] for all the parts together.

        The parts' A are concatenated, and their B form a block diagonal with zeros for the parts that are not adapted.
        """
        if len(self.part_specs) == 1:
            return self.matrix_A[0], self.matrix_B[0]
        blocks, total = [], self.r * len(self.parts)
        for part, rows in enumerate(self._local_rows()):
            if part in self.parts:
                before = self.r * self.parts.index(part)
                blocks.append(F.pad(self.matrix_B[part], (before, total - before - self.r)))
            else:
                blocks.append(self.matrix_B[self.parts[0]].new_zeros(rows, total))
        return torch.cat([self.matrix_A[part] for part in self.parts]), torch.cat(blocks)

    def merged_weight(self) -> torch.Tensor:
        """Return this rank's weight [outputs, inputs] with the update added, computed in fp32 and rounded once."""
        weight = self._updated(self._effective_weight(self.original))
        return (weight if self.magnitude is None else weight * self._gain()[:, None]).to(innermost(self).weight.dtype)

    @torch.no_grad()
    def unsharded_matrices(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Gather the full A, B and, for DoRA, magnitudes [outputs]. Every rank must call this.

        For a part that is not adapted, the magnitudes are the norms of the weight's rows.
        """
        lora_a, lora_b = self.matrices()
        magnitude = None if self.magnitude is None else (self._gain() * self._row_norms()).to(lora_a.dtype)
        if self.spec is not None and self.spec.dim == 1:
            lora_a = self.spec.join(self.parallel_group.all_gather(lora_a))
        elif self.spec is not None:
            lora_b = self.spec.join(self.parallel_group.all_gather(lora_b))
            if magnitude is not None:
                magnitude = self.spec.join(self.parallel_group.all_gather(magnitude))
        return lora_a, lora_b.to(lora_a.dtype), magnitude

    def own_parameters(self) -> list[nn.Parameter]:
        """Return the LoRA matrices and any DoRA magnitudes, without the wrapped layer's parameters."""
        return [*self.matrix_A, *self.matrix_B, *(self.magnitude or ())]

    def widen(self) -> None:
        """Cast half-precision LoRA matrices up to fp32, as PEFT does, since small updates would round away in bf16."""
        for parameter in self.own_parameters():
            if parameter.dtype.itemsize < 4 and not hasattr(parameter, "ds_shape"):  # ZeRO-3 keeps its own fp32 copy
                parameter.data, parameter.grad = parameter.data.float(), None

    def resize_outputs(self, size: int, spec: ShardSpec | None, resized: Callable[..., nn.Parameter]) -> None:
        """Follow a head that has grown to `size` tokens. `resized(parameter, fill)` gives a parameter the new rows."""
        self.spec, self.part_specs, self._outputs = spec, [spec], size
        lists = [(self.matrix_B, 0)] if self.magnitude is None else [(self.matrix_B, 0), (self.magnitude, torch.nan)]
        for matrices, fill in lists:
            matrices.register_parameter("0", resized(matrices[0], fill))
            if spec is not None:
                matrices.shard_specs["0"] = spec
        if self.magnitude is not None:  # a new row, marked by NaN above, starts at its own norm
            magnitude = self.magnitude[0]
            magnitude.data = torch.where(magnitude.isnan(), self._row_norms(), magnitude)

    def take_over(self, earlier: "LoraLinear") -> None:
        """Replace this wrapper's new parameters by the very objects that an `earlier` wrapper has trained."""
        for name in ("matrix_A", "matrix_B", "magnitude"):
            new, learnt = getattr(self, name), getattr(earlier, name)
            if new is None:
                continue
            if [p.shape for p in new] != [p.shape for p in learnt]:
                raise MixinError("This LoraMixin holds weights of other sizes than this model needs. Make a new one.")
            like = next(iter(new))
            setattr(self, name, learnt.to(like.device, like.dtype))

    def reset_magnitude(self) -> None:
        """Set DoRA's magnitudes to the norms of the weight's rows, unless the update has already been trained."""
        if self.magnitude is not None and not is_skipping_init() and self._is_untrained():
            norms = self._row_norms().split(self._local_rows())
            for part in self.parts:
                self.magnitude[part].data.copy_(norms[part])

    def extra_repr(self) -> str:
        return f"r={self.r}, scaling={self.scaling:g}"

    def _is_untrained(self) -> bool:
        """Return whether B is still zero on every rank."""
        if any(lora_b.is_meta for lora_b in self.matrix_B):
            return False
        return not any(self.parallel_group.gather_objects(any(bool(lora_b.any()) for lora_b in self.matrix_B)))

    def _local_rows(self) -> list[int]:
        """Return the number of output rows that each part has on this rank."""
        return [sum(spec.shares(self.parallel_group.size)) if spec else self._outputs for spec in self.part_specs]

    def _gathered(self, x: torch.Tensor) -> torch.Tensor:
        return collectives.gather_from_model_parallel_region(x, self.parallel_group, self.spec)

    def _pairs(self) -> int:
        """Return how many pairs of matrices are stacked in each A and B. A layer of experts has one for each."""
        return 1

    def _low_rank_product(self, lora_a: torch.Tensor, lora_b: torch.Tensor) -> torch.Tensor:
        return lora_b @ lora_a

    def _updated(self, weight: torch.Tensor) -> torch.Tensor:
        """Return `weight + scaling * B @ A`, in at least fp32. `addmm` would round unlike PEFT's merge."""
        precise = torch.promote_types(weight.dtype, torch.float32)
        lora_a, lora_b = (matrix.to(precise) for matrix in self.matrices())
        with torch.autocast(weight.device.type, enabled=False) if not weight.is_meta else nullcontext():
            return self._low_rank_product(lora_a, lora_b).mul_(self.scaling).add_(weight)

    def _row_norms(self) -> torch.Tensor:
        """Return the norm of each row of the updated weight. As in the DoRA paper, no gradient flows through it."""
        with torch.no_grad():
            squares = self._updated(self._effective_weight(self.original)).square().sum(1)
            return (self.parallel_group.all_reduce(squares) if self.spec and self.spec.dim == 1 else squares).sqrt()

    def _gain(self) -> torch.Tensor:
        """Return DoRA's factor for each of this rank's output rows: the learnt magnitude over the row's norm."""
        assert self.magnitude is not None
        norms = self._row_norms().split(self._local_rows())
        # A row of zeros, such as the vocabulary's padding, has no direction to scale.
        gains = [
            torch.where(norm > 0, self.magnitude[part] / norm.clamp(min=1e-30), 1)
            if part in self.parts
            else torch.ones_like(norm)
            for part, norm in enumerate(norms)
        ]
        return torch.cat(gains)

    @staticmethod
    def _effective_weight(module: nn.Module) -> torch.Tensor:
        """Return the weight that `module` multiplies by, with an inner LoRA merged or a quantised weight expanded."""
        if isinstance(module, LoraLinear):
            return module.merged_weight()
        if module is not innermost(module):
            raise MixinError(
                f"LoRA cannot tell the weight of a layer inside a {type(module).__name__}. "
                "Add LoRA before that wrapper."
            )
        weight = innermost(module).weight
        weight = weight.dense() if isinstance(weight, QuantizedWeight) else weight
        return module.with_token_rows(weight) if isinstance(module, VocabParallelHead) else weight

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in ("weight", "bias"):  # a checkpoint from before LoRA was added
            if prefix + name in state_dict:
                state_dict[f"{prefix}original.{name}"] = state_dict.pop(prefix + name)
        self.magnitudes_are_stale = not any(key.startswith(f"{prefix}magnitude.") for key in state_dict)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _refresh_magnitudes(layer: LoraLinear, report: object) -> None:
    """Recompute DoRA's magnitudes after `load_state_dict` has brought new base weights but no magnitudes."""
    if layer.magnitudes_are_stale:
        layer.reset_magnitude()
