"""Linear layers, embeddings and output heads whose weights are sharded across the tensor-parallel ranks.

The constructors take full sizes, and accept SwissArmyTransformer's arguments, of which `keep_master_weight_for_test`
and `final_bias` have no effect.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from sat.kernels import linear
from sat.mpu.collectives import (
    copy_to_model_parallel_region,
    gather_from_model_parallel_region,
    reduce_from_model_parallel_region,
    scatter_to_model_parallel_region,
)
from sat.mpu.sharded import ShardedModule, is_skipping_init, weight_ready_callback
from sat.mpu.token_rows import TokenRows
from sat.sharding import ShardSpec, segments_by_stride, vocabulary_spec
from sat.torch_private import member

__all__ = ["ColumnParallelLinear", "RowParallelLinear", "VocabParallelEmbedding", "VocabParallelHead"]

#: Fills a weight in place. It also gets `module=` and `name=` if it takes them.
InitMethod = Callable[..., Any]
Device = torch.device | str | int | None


def normal_init(weight: torch.Tensor, std: float = 0.02) -> None:
    """Fill `weight` in place from a normal distribution with mean 0."""
    weight.normal_(std=std)


def initializer(method: InitMethod | None, skip: bool, **context: Any) -> Callable[[torch.Tensor], Any] | None:
    """Return the function that fills a weight, or None if `skip`. `method` gets what it accepts of `context`."""
    if skip:
        return None
    method = method or normal_init
    try:
        parameters = inspect.signature(method).parameters
    except ValueError:  # a built-in, such as `Tensor.normal_`
        return method
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return partial(method, **{key: value for key, value in context.items() if takes_any or key in parameters})


class ParallelLinear(ShardedModule):
    """The base class of the linear layers whose weights are sharded."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        self.input_size, self.output_size = input_size, output_size
        #: The matmul, called like `F.linear`. A mixin may replace it.
        self.product: Callable[..., torch.Tensor] = linear

    def _add_bias(self, wanted: bool, spec: ShardSpec | None) -> None:
        if wanted:
            self.register_sharded("bias", self.weight.new_zeros(self.output_size), spec)
        else:
            self.register_parameter("bias", None)

    def _report_weight_ready(self, init: object) -> None:
        on_ready = weight_ready_callback()
        if on_ready is not None and init is not None and not is_skipping_init():
            on_ready(self.weight)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.output_size}, bias={self.bias is not None}"


class ColumnParallelLinear(ParallelLinear):
    """A linear layer whose output features are sharded across the ranks.

    `stride` splits the outputs into that many equal parts, or by a list of ratios, as for a fused Q, K and V. Each part
    is sharded separately, and a rank's share of it is a multiple of `unit`. LoRA gives each part a pair of matrices,
    unless `adapts_as_one` is set.
    """

    cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        gather_output: bool = True,
        init_method: InitMethod | None = None,
        stride: int | Sequence[int] = 1,
        keep_master_weight_for_test: bool = False,
        params_dtype: torch.dtype = torch.float,
        module: nn.Module | None = None,
        name: str | None = None,
        skip_init: bool = False,
        device: Device = None,
        *,
        unit: int = 1,
        adapts_as_one: bool = False,
    ) -> None:
        super().__init__(input_size, output_size)
        self.gather_output, self.stride, self.adapts_as_one = gather_output, stride, adapts_as_one
        spec = ShardSpec(0, segments_by_stride(output_size, stride), unit)
        init = initializer(init_method, skip_init, module=module, name=name)
        self._add_weight((output_size, input_size), spec, init, dtype=params_dtype, device=device)
        self._add_bias(bias, spec)
        self._report_weight_ready(init)

    @property
    def output_size_per_partition(self) -> int:
        return self.output_size // self.parallel_group.size

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Map [..., input] to [..., output], or to this rank's shard of it if `gather_output` is off."""
        group = self.parallel_group
        if group.size == 1:
            return self.product(x, member(self, "weight"), member(self, "bias"))
        y = self.product(copy_to_model_parallel_region(x, group), self.weight, self.bias)
        return gather_from_model_parallel_region(y, group, self.shard_specs["weight"]) if self.gather_output else y


class RowParallelLinear(ParallelLinear):
    """A linear layer whose input features are sharded across the ranks, which sum their partial results.

    The bias is replicated, and is added once, after the sum.
    """

    cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        init_method: InitMethod | None = None,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
        params_dtype: torch.dtype = torch.float,
        module: nn.Module | None = None,
        name: str | None = None,
        skip_init: bool = False,
        device: Device = None,
        final_bias: bool = True,
        *,
        unit: int = 1,
    ) -> None:
        super().__init__(input_size, output_size)
        self.input_is_parallel = input_is_parallel
        spec = ShardSpec(1, (input_size,), unit)
        init = initializer(init_method, skip_init, module=module, name=name)
        self._add_weight((output_size, input_size), spec, init, dtype=params_dtype, device=device)
        self._add_bias(bias, None)
        self._report_weight_ready(init)

    @property
    def input_size_per_partition(self) -> int:
        return self.input_size // self.parallel_group.size

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Map [..., input] to [..., output]. With `input_is_parallel`, `x` is already this rank's shard."""
        group = self.parallel_group
        if group.size == 1:
            return self.product(x, member(self, "weight"), member(self, "bias"))
        if not self.input_is_parallel:
            x = scatter_to_model_parallel_region(x, group)
        y = reduce_from_model_parallel_region(self.product(x, self.weight), group)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class VocabularyModule(ShardedModule):
    """The base of embeddings and output heads: a matrix with one row for each token.

    It is padded and sharded by row, unless it has fewer than 1000 rows, when it is replicated.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    vocab_size: int
    whole_in_pt = False
    #: The trainable rows that replace some of the weight's, if any. They are a mixin's, so a tuple keeps them from
    #: becoming a child of this module.
    token_rows: tuple[TokenRows, ...] = ()

    def __init__(self) -> None:
        super().__init__()
        #: The matmul, called like `F.linear`. A mixin may replace it.
        self.product: Callable[..., torch.Tensor] = linear

    @property
    def vocab_range(self) -> tuple[int, int]:
        """The range (start, stop) of token ids whose rows this rank holds. Any further rows are padding."""
        group = self.group_of("weight")
        if group.size == 1:
            return 0, len(self.weight)
        # Not a slice of the named tuple, which torch 2.8 cannot compile.
        start, stop, _ = self.shard_specs["weight"].ranges(group.rank, group.size)[0]
        return start, stop

    def local_token_rows(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the `token_rows` [tokens, hidden] that fall in this rank's shard, and their indices in it."""
        return self.token_rows[0].in_shard(*self.vocab_range, self.group_of("weight"))

    def with_token_rows(self, weight: torch.Tensor) -> torch.Tensor:
        """Return this rank's `weight` [rows, hidden] as the module uses it: with any `token_rows` in their places."""
        if not self.token_rows:
            return weight
        rows, indices = self.local_token_rows()
        return weight.index_copy(0, indices, rows.to(weight.dtype))

    def project(self, hidden_states: torch.Tensor, parallel_output: bool = False) -> torch.Tensor:
        """Map hidden states [..., hidden] to logits [..., vocabulary].

        With `parallel_output`, return only this rank's shard of the logits, padded with -inf.
        """
        group = self.group_of("weight")
        hidden_states = copy_to_model_parallel_region(hidden_states, group)
        logits = self.product(hidden_states, self.weight, self.bias)
        if self.token_rows:
            rows, indices = self.local_token_rows()
            own = F.linear(
                hidden_states, rows.to(hidden_states.dtype), None if self.bias is None else self.bias[indices]
            )
            logits = logits.index_copy(-1, indices, own.to(logits.dtype))
        if not parallel_output:
            return gather_from_model_parallel_region(logits, group, self.shard_specs.get("weight"))
        if group.size == 1:
            return self.own_slice(logits)
        start, stop = self.vocab_range
        padding = logits.size(-1) - (stop - start)
        return F.pad(logits[..., : stop - start], (0, padding), value=-torch.inf) if padding else logits

    def own_slice(self, logits: torch.Tensor) -> torch.Tensor:
        """Return this rank's shard of full logits [..., vocabulary], padded with -inf."""
        group = self.parallel_group
        if group.size == 1:
            return logits
        return scatter_to_model_parallel_region(
            F.pad(logits, (0, -logits.size(-1) % group.size), value=-torch.inf), group
        )


class VocabParallelEmbedding(VocabularyModule):
    """An embedding table whose rows are sharded across the ranks."""

    cacheable = supports_packing = supports_sequence_parallelism = True
    #: Multiplies the rows that are looked up, after being rounded to their dtype, as in Gemma. A tied head ignores it.
    scale = 1.0

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        params_dtype: torch.dtype = torch.float,
        init_method: InitMethod | None = None,
        skip_init: bool = False,
        device: Device = None,
        *,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings = self.vocab_size = num_embeddings
        self.embedding_dim = embedding_dim
        self.lookup: Callable[..., torch.Tensor] = F.embedding
        self.padding_idx = None if padding_idx is None else range(num_embeddings)[padding_idx]
        init = initializer(init_method, skip_init, module=self, name="word_embeddings")
        spec = vocabulary_spec(num_embeddings)
        self._add_weight((num_embeddings, embedding_dim), spec, init, dtype=params_dtype, device=device)
        self.register_parameter("bias", None)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        """Map token ids [...] to embeddings [..., hidden], summing what each rank finds in its own rows."""
        embeddings = self._look_up(input_ids)
        if self.token_rows:
            embeddings = self.token_rows[0].replace_embeddings(input_ids, embeddings)
        return embeddings if self.scale == 1 else embeddings * embeddings.new_full((), self.scale)

    def _look_up(self, input_ids: torch.Tensor) -> torch.Tensor:
        group = self.group_of("weight")
        if group.size == 1:
            return self.lookup(input_ids, self.weight, self.padding_idx)
        start, stop = self.vocab_range
        elsewhere = (input_ids < start) | (input_ids >= stop)
        # An id that no rank holds must fail on all of them, as it does on a whole table.
        unknown = (input_ids < 0) | (input_ids >= self.num_embeddings)
        local_ids = (input_ids - start).masked_fill(elsewhere, 0).masked_fill(unknown, -1)
        padding = None
        if self.padding_idx is not None and start <= self.padding_idx < stop:
            padding = self.padding_idx - start
        rows = self.lookup(local_ids, self.weight, padding).masked_fill(elsewhere[..., None], 0)
        return reduce_from_model_parallel_region(rows, group)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class VocabParallelHead(VocabularyModule):
    """A projection to the vocabulary that is sharded like `VocabParallelEmbedding`, so the two can share a weight."""

    cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(
        self,
        input_size: int,
        vocab_size: int,
        bias: bool = False,
        *,
        init_method: InitMethod | None = None,
        params_dtype: torch.dtype = torch.float,
        skip_init: bool = False,
        device: Device = None,
        whole_in_pt: bool = False,
    ) -> None:
        super().__init__()
        self.input_size, self.whole_in_pt = input_size, whole_in_pt
        self.output_size = self.vocab_size = vocab_size
        spec = vocabulary_spec(vocab_size, whole_in_pt=whole_in_pt)
        init = initializer(init_method, skip_init, module=self, name="lm_head")
        self._add_weight((vocab_size, input_size), spec, init, dtype=params_dtype, device=device)
        if bias:
            self.register_sharded("bias", self.weight.new_zeros(vocab_size), spec)
        else:
            self.register_parameter("bias", None)

    def forward(self, hidden_states: torch.Tensor, parallel_output: bool = False) -> torch.Tensor:
        """Map [..., hidden] to logits [..., vocabulary], or to this rank's shard of them with `parallel_output`."""
        return self.project(hidden_states, parallel_output)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.vocab_size}, bias={self.bias is not None}"
