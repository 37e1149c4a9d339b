"""Token mixers whose state has a fixed size: a gated short convolution, and Gated DeltaNet.

A model's `layer_spec` puts them in the place of attention. They keep their state in `layer_state`, skip padding, start
again at each packed document, and are sharded by channel or by head under tensor parallelism. Under sequence
parallelism the ranks exchange positions for channels or heads, as they do around attention.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sat.errors import ConfigError, InputError
from sat.model.layer_spec import LayerBuilder
from sat.model.layers import TokenMixer
from sat.mpu.collectives import copy_to_model_parallel_region
from sat.mpu.eval_mode import Dropout
from sat.mpu.sharded import ShardedModule
from sat.ops.delta_rule import chunked_delta_rule, delta_rule_step
from sat.ops.layer_state import layer_state
from sat.ops.layernorm import RMSNorm
from sat.ops.lazy_tensor import can_read
from sat.ops.mask_arguments import numbered_documents
from sat.ops.masks import described_mask
from sat.ops.precision import at_least_fp32
from sat.ops.sequence_share import SequenceShare, share_in, whole_length
from sat.ops.short_conv import causal_conv
from sat.sharding import ShardSpec


class CausalConvolution(ShardedModule):
    """Filters each channel over its last `kernel_size` positions. Call it with a hook's or a mixer's `**kw_args`.

    `spec` says how the channels are sharded. Without it, every rank has them all.
    """

    cacheable = supports_packing = supports_sequence_parallelism = True
    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, channels: int, kernel_size: int, bias: bool = False, spec: ShardSpec | None = None) -> None:
        super().__init__()
        _check_sizes(self, channels=channels, kernel_size=kernel_size)
        bound = kernel_size**-0.5
        self.register_sharded("weight", torch.empty(channels, 1, kernel_size).uniform_(-bound, bound), spec)
        if bias:
            self.register_sharded("bias", torch.zeros(channels), spec)
        else:
            self.register_parameter("bias", None)

    def forward(self, x: Tensor, **kw_args: Any) -> Tensor:
        """Map this rank's channels [batch, length, channels] to as many."""
        share = share_in(kw_args)
        if share is not None:
            return self._on_share(x, share, share.whole_marks(kw_args))
        state, cache = layer_state(self, kw_args), kw_args.get("kv_cache")
        # Several calls in one layer are told apart by their order. Without a cache, none has a history.
        call = None if cache is None else cache.count_call((id(self), int(kw_args.get("layer_id", -1))))
        real, documents = kw_args.get("real_tokens"), numbered_documents(kw_args.get("document_ids"))
        x, history = causal_conv(x, self.weight, self.bias, state.get(call), real_tokens=real, document_ids=documents)
        if call is not None:
            state[call] = history.detach()
        return x

    def _on_share(self, x: Tensor, share: SequenceShare, marks: dict[str, Any]) -> Tensor:
        """Filter all positions of some channels, and return all channels of this rank's positions."""
        weight, bias = share.own_heads(self.weight, 0), None if self.bias is None else share.own_heads(self.bias, 0)
        real, documents = marks.get("real_tokens"), numbered_documents(marks.get("document_ids"))
        output, _ = causal_conv(share.to_heads(x, 2, 1), weight, bias, real_tokens=real, document_ids=documents)
        return share.from_heads(output, 2, 1, x.size(2))


class GatedShortConvolution(TokenMixer):
    """LFM2's token mixer: a causal convolution of `kernel_size` taps, with a gate before it and a gate after it."""

    cacheable = supports_packing = supports_sequence_parallelism = True
    has_attention = False

    def __init__(self, build: LayerBuilder, kernel_size: int = 3, bias: bool = False) -> None:
        super().__init__(build)
        width = build.config.hidden_size
        self.in_proj = build.column(self, "in_proj", width, 3 * width, stride=3, adapts_as_one=True, bias=bias)
        self.conv = CausalConvolution(width, kernel_size, bias, ShardSpec(0, (width,)))
        self.out_proj = build.row(self, "out_proj", width, bias=bias)
        self.output_dropout = Dropout(build.config.hidden_dropout)

    def compute(self, hidden_states: Tensor, mask: Tensor, **kw_args: Any) -> Tensor:
        _check_mask(self, hidden_states, mask, kw_args)
        input_gate, output_gate, x = self.in_proj(hidden_states).chunk(3, -1)
        output = self.out_proj(output_gate * self.conv(input_gate * x, **kw_args))
        return self.output_dropout(output) if self.training else output


class GatedDeltaNet(TokenMixer):
    """The linear attention of Qwen3-Next and Qwen3.5: a short convolution, the gated delta rule, and a gated norm.

    The sizes default to those of the layer's attention. `key_heads` must divide `heads`. The projections have the names
    of the paper's symbols: z gates the output, b gives beta, and a gives the decay, with `A_log` and `dt_bias`.
    """

    cacheable = supports_packing = supports_sequence_parallelism = True
    has_attention = False
    A_log: nn.Parameter
    dt_bias: nn.Parameter

    def __init__(
        self,
        build: LayerBuilder,
        heads: int | None = None,
        key_heads: int | None = None,
        key_size: int | None = None,
        value_size: int | None = None,
        kernel_size: int = 4,
    ) -> None:
        super().__init__(build)
        config = build.config
        self.heads = config.num_attention_heads if heads is None else heads
        self.key_heads = self.heads if key_heads is None else key_heads
        self.key_size = config.head_size if key_size is None else key_size
        self.value_size = config.head_size if value_size is None else value_size
        _check_sizes(self, **{name: getattr(self, name) for name in ("heads", "key_heads", "key_size", "value_size")})
        if self.heads % self.key_heads:
            raise ConfigError(f"GatedDeltaNet's {self.key_heads} key heads must divide its {self.heads} value heads.")
        keys, values = self.key_heads * self.key_size, self.heads * self.value_size
        # The heads that share a key stay on one rank.
        group = self.heads // self.key_heads
        by_head = ShardSpec(0, (self.heads,), group)
        self.register_sharded("A_log", torch.empty(self.heads).uniform_(1, 16).log(), by_head)
        steps = torch.empty(self.heads).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.register_sharded("dt_bias", steps.expm1().log(), by_head)  # the inverse of softplus
        self.add_projections(build)
        self.conv = CausalConvolution(2 * keys + values, kernel_size, spec=ShardSpec(0, (keys, keys, values)))
        self.activation = build.activation
        self.norm = RMSNorm(self.value_size, config.layernorm_epsilon)
        self.out_proj = build.row(self, "out_proj", values, unit=self.value_size, bias=False)
        self.output_dropout = Dropout(config.hidden_dropout)

    def add_projections(self, build: LayerBuilder) -> None:
        """Create the input projections. To lay them out in another way, override this and `project`."""
        width, keys, values = build.config.hidden_size, self.key_heads * self.key_size, self.heads * self.value_size
        parts = [keys, keys, values]
        self.in_proj_qkv = build.column(
            self, "in_proj_qkv", width, sum(parts), stride=parts, adapts_as_one=True, bias=False
        )
        self.in_proj_z = build.column(self, "in_proj_z", width, values, unit=self.value_size, bias=False)
        self.in_proj_b = build.column(self, "in_proj_b", width, self.heads, bias=False)
        self.in_proj_a = build.column(self, "in_proj_a", width, self.heads, bias=False)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return for this rank's heads, each as [batch, length, features]: Q, K and V side by side, z, b and a."""
        return self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_b(x), self.in_proj_a(x)

    def compute(self, hidden_states: Tensor, mask: Tensor, **kw_args: Any) -> Tensor:
        _check_mask(self, hidden_states, mask, kw_args)
        mixed, gate, b, a = self.project(hidden_states)
        query, key, value = self._split_heads(self.activation(self.conv(mixed, **kw_args)))
        log_decay = -at_least_fp32(self.A_log).exp() * F.softplus(at_least_fp32(a) + self.dt_bias)
        inputs, share = (query, key, value, log_decay, at_least_fp32(b).sigmoid()), share_in(kw_args)
        if share is None:
            output = self._recur(inputs, kw_args)
        else:
            heads = value.size(2)
            output = self._recur([share.to_heads(x, 2, 1, heads) for x in inputs], share.whole_marks(kw_args))
            output = share.from_heads(output, 2, 1, heads)
        output = self.out_proj(self._normed(output).flatten(2) * F.silu(gate))
        return self.output_dropout(output) if self.training else output

    def _recur(self, projections: Sequence[Tensor], kw_args: dict[str, Any]) -> Tensor:
        """Run the delta rule on Q, K, V, the log of the decay and beta. It skips padding, and restarts at documents."""
        query, key, value, log_decay, beta = projections
        real, documents = kw_args.get("real_tokens"), numbered_documents(kw_args.get("document_ids"))
        if real is not None:
            log_decay, beta = torch.where(real[..., None], log_decay, 0), torch.where(real[..., None], beta, 0)
        if documents is not None:
            starts = documents.diff(dim=1, prepend=documents[:, :1]) != 0
            log_decay = log_decay.masked_fill(starts[..., None], -torch.inf)

        state, has_gradients = layer_state(self, kw_args), torch.is_grad_enabled()
        inputs = (query, key, value, log_decay, beta, state.get("memory"))
        if value.size(1) == 1:
            output, memory = delta_rule_step(*inputs, in_place=not has_gradients)
        else:
            output, memory = chunked_delta_rule(*inputs)
        # A later step may overwrite it, and this pass's graph must not see that.
        state["memory"] = memory.detach().clone() if has_gradients else memory
        return output

    def _split_heads(self, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split into Q, K and V [batch, length, heads, size]. K gets the length 1, and Q the length 1 / sqrt(size)."""
        keys = self.key_heads // self.parallel_group.size * self.key_size
        pairs, value = mixed.split_with_sizes((2 * keys, mixed.size(-1) - 2 * keys), -1)
        pairs = at_least_fp32(pairs).unflatten(-1, (2, -1, self.key_size))
        query, key = (pairs * ((pairs * pairs).sum(-1, keepdim=True) + 1e-6).rsqrt()).unbind(2)
        return query * self.key_size**-0.5, key, value.unflatten(-1, (-1, self.value_size))

    def _normed(self, x: Tensor) -> Tensor:
        if self.parallel_group.size == 1:
            return self.norm(x)
        # Each rank has the whole gain but only some heads, so the gain's gradient needs summing.
        return self.norm.normalize(x, copy_to_model_parallel_region(self.norm.weight, self.parallel_group))


def _check_sizes(module: nn.Module, **sizes: int) -> None:
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise ConfigError(f"{type(module).__name__}'s {name} must be a whole number from 1, but it is {size!r}.")


def _check_mask(mixer: TokenMixer, hidden_states: Tensor, mask: Tensor, kw_args: dict[str, Any]) -> None:
    """Raise unless `mask` is causal, apart from padding and documents. A recurrence would ignore any other pattern."""
    length, share = whole_length(hidden_states.size(1), kw_args), share_in(kw_args)
    if length == 1:
        return
    known = described_mask(mask, kw_args.get("known_masks", ()))
    if known is not None:
        can_follow = known.spec.causal
    else:
        marks = kw_args if share is None else share.whole_marks(kw_args)
        can_follow = not can_read(mask) or _is_causal_pattern(mask, length, marks)
    if not can_follow:
        raise InputError(
            f"Layer {mixer.layer_id} is a {type(mixer).__name__}, which reads its tokens in order and cannot follow "
            "this attention mask. Pass a [batch, length] mask for padding, and document_ids for packed documents. To "
            "mask only the layers that attend, change the mask in an attention_fn hook."
        )


def _is_causal_pattern(mask: Tensor, length: int, kw_args: dict[str, Any]) -> bool:
    """Return whether each of the `length` new tokens, if real, sees just the real ones before it in its document."""
    expected = torch.ones(1, length, length, dtype=torch.bool, device=mask.device).tril()
    real, documents = kw_args.get("real_tokens"), numbered_documents(kw_args.get("document_ids"))
    if documents is not None:
        expected = expected & (documents[:, :, None] == documents[:, None])
    differs = (mask[..., -length:] != 0) != expected[:, None]
    if real is not None:
        differs = differs & (real[:, :, None] & real[:, None])[:, None]
    return not bool(differs.any())
