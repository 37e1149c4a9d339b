"""Rotary position embeddings (RoPE), with the scalings that extend a model's context, such as YaRN and LongRoPE."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.types import Device

from sat.config import TransformerConfig
from sat.errors import CacheError, ConfigError, listing
from sat.kernels import native
from sat.mpu.eval_mode import ThreadModeModule
from sat.ops.sequence_share import sequence_group
from sat.torch_private import member

__all__ = ["RotaryEmbedding"]

_TRAINED = "original_max_position_embeddings"
#: For each `rope_type`, its required keys and its optional ones.
_SCALINGS = {
    "linear": (("factor",), (_TRAINED,)),
    "dynamic": (("factor", _TRAINED), ()),
    "llama3": (("factor", _TRAINED, "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (("factor", _TRAINED), ("attention_factor", "beta_fast", "beta_slow", "truncate")),
    "longrope": (("factor", _TRAINED, "short_factor", "long_factor"), ("attention_factor",)),
    "proportional": (("partial_rotary_factor",), ("factor",)),
}
#: The keys of longrope that hold a divisor for each frequency.
_LISTS = ("short_factor", "long_factor")


class RotaryEmbedding(ThreadModeModule):
    """Applies rotary position embeddings to the first `dim` elements of each query and key head.

    Element i is rotated together with element i + dim/2, or with i + 1 if `interleaved`.
    `scaling` is like the `rope_scaling` of transformers, with a `rope_type` of linear, dynamic, llama3, yarn, longrope
    or proportional. The frequencies are part of the state dict only if `persistent` is set.
    """

    cacheable = supports_packing = supports_sequence_parallelism = True
    inv_freq: torch.Tensor
    long_inv_freq: torch.Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000,
        interleaved: bool = False,
        *,
        scaling: Mapping[str, Any] | None = None,
        device: Device = None,
        persistent: bool = True,
    ) -> None:
        super().__init__()
        self.dim, self.interleaved, self.scaling = dim, interleaved, dict(scaling or {})
        self.register_buffer("inv_freq", frequencies(dim, base, scaling, device), persistent)
        self._kind, self._gain = self.scaling.get("rope_type"), 1.0
        if self._kind == "yarn":
            self._gain = self.scaling.get("attention_factor", 1 + 0.1 * math.log(max(1, self.scaling["factor"])))
        elif self._kind == "longrope":
            long = frequencies(dim, base, self.scaling | {"short_factor": self.scaling["long_factor"]}, device)
            self.register_buffer("long_inv_freq", long, persistent=False)
            stretch = math.log(max(1, self.scaling["factor"])) / math.log(max(2, self.scaling[_TRAINED]))
            self._gain = self.scaling.get("attention_factor", math.sqrt(1 + stretch))

    @classmethod
    def from_config(
        cls, config: TransformerConfig, device: Device = None, persistent: bool = True
    ) -> "RotaryEmbedding":
        """Build the embedding from a config's `rotary_*` settings."""
        return cls(
            config.rotary_size,
            config.rotary_base,
            config.rotary_interleaved,
            scaling=config.rotary_scaling,
            device=device,
            persistent=persistent,
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "RotaryEmbedding":
        # Half-precision frequencies put far positions at the wrong angle, so a cast only moves them.
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, exact in before.items():
            moved = self.get_buffer(name)
            if moved.dtype != torch.float32:
                setattr(self, name, exact.to(moved.device))
        return self

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        position_ids: torch.Tensor,
        max_seqlen: Any = None,
        layer_id: Any = 0,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Rotate query and key [batch, heads, length, size] by `position_ids` [batch or 1, length].

        `max_seqlen` and `layer_id` are ignored. Code for SwissArmyTransformer passes them.
        """
        inv_freq = member(self, "inv_freq")
        if self._kind == "dynamic":
            inv_freq = self._dynamic_frequencies(position_ids)
        elif self._kind == "longrope":
            inv_freq = torch.where(_furthest(position_ids) >= self.scaling[_TRAINED], self.long_inv_freq, inv_freq)
        if (rotated := native.rotate(query, key, position_ids, inv_freq, self._gain, self.interleaved)) is not None:
            return rotated
        angles = position_ids[:, None, :, None].float() * inv_freq
        cos, sin = angles.cos(), angles.sin()
        if self._gain != 1:
            cos, sin = cos * self._gain, sin * self._gain
        cos, sin = cos.to(query.dtype), sin.to(query.dtype)
        if not self.interleaved and query.size(-1) == key.size(-1) == self.dim:  # the same in fewer operations
            cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
            return _rotate_halves(query, cos, sin), _rotate_halves(key, cos, sin)
        return self._rotate(query, cos, sin), self._rotate(key, cos, sin)

    def follows_length(self, context: int) -> bool:
        """Whether dynamic scaling makes the angles depend on a pass's length, within a `context` (0 is unlimited)."""
        return self._kind == "dynamic" and not 0 < context <= self.scaling[_TRAINED]

    @property
    def switch_length(self) -> int | None:
        """Under longrope, the length past which all positions of a pass get other frequencies. Otherwise None."""
        return self.scaling[_TRAINED] if self._kind == "longrope" else None

    def check_cache(self, cached: int, position_ids: torch.Tensor, is_padded: bool) -> None:
        """Raise if these positions switch the frequencies under which the `cached` earlier positions were computed.

        It reads the positions only in a pass that may switch. With padding, that is any from the trained length on.
        """
        switch = self.switch_length
        if switch is None or cached == 0 or torch.compiler.is_compiling():
            return
        if cached + position_ids.size(-1) <= switch or (cached > switch and not is_padded):
            return
        if bool((position_ids[:, 0].max() <= switch) & (position_ids.max() >= switch)):
            raise CacheError(
                f"Past {switch} positions, longrope changes the frequencies of all positions, so the cache no longer "
                "fits. Run the whole text again with a new cache, as generate does."
            )

    def _dynamic_frequencies(self, position_ids: torch.Tensor) -> torch.Tensor:
        """Return `inv_freq` under dynamic scaling, where the base grows with the positions past the trained length."""
        excess = ((_furthest(position_ids) + 1) / self.scaling[_TRAINED] - 1).clamp(min=0)
        exponents = torch.arange(0, self.dim, 2, device=excess.device) / max(1, self.dim - 2)
        return self.inv_freq / (1 + self.scaling["factor"] * excess) ** exponents

    def _rotate(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        rotary_part = x[..., : self.dim]
        a, b = (rotary_part[..., 0::2], rotary_part[..., 1::2]) if self.interleaved else rotary_part.chunk(2, dim=-1)
        pair = (a * cos - b * sin, b * cos + a * sin)
        rotated = torch.stack(pair, dim=-1).flatten(-2) if self.interleaved else torch.cat(pair, dim=-1)
        return rotated if self.dim == x.size(-1) else torch.cat([rotated, x[..., self.dim :]], dim=-1)


def _furthest(position_ids: torch.Tensor) -> torch.Tensor:
    """Return the furthest position of the pass, which under sequence parallelism may be in another rank's share."""
    group, furthest = sequence_group(), position_ids.max()
    return furthest if group.size == 1 else group.all_reduce(furthest, dist.ReduceOp.MAX)


def _rotate_halves(x: torch.Tensor, cos: torch.Tensor, signed_sin: torch.Tensor) -> torch.Tensor:
    """Rotate whole heads, given the cosines and the sines at their full width, with the first half's sines negated."""
    if x.size(1) == 0:  # a layer that shares another's keys has none to rotate
        return x
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([second, first], -1) * signed_sin


def frequencies(dim: int, base: float, scaling: Mapping[str, Any] | None = None, device: Device = None) -> torch.Tensor:
    """Return `inv_freq` [dim / 2]: the angle by which each pair of elements rotates from one position to the next."""
    pairs = torch.arange(dim // 2, dtype=torch.float32, device=device)
    plain = 1 / base ** (2 * pairs / dim)
    if not scaling:
        return plain
    check_scaling(scaling)
    if scaling["rope_type"] == "dynamic":
        return plain
    if scaling["rope_type"] == "longrope":  # these are the frequencies within the trained length
        if any(len(scaling[key]) != dim // 2 for key in _LISTS):
            raise ConfigError(f"short_factor and long_factor need {dim // 2} numbers each, one for each rotated pair.")
        return 1 / (pairs.new_tensor(scaling["short_factor"]) * base ** (2 * pairs / dim))
    if scaling["rope_type"] == "proportional":  # only the fastest pairs rotate
        return plain * (pairs < int(scaling["partial_rotary_factor"] * dim // 2)) / scaling.get("factor", 1)
    # Pairs that turn often within the trained length keep their frequency. The others' is divided by the factor.
    kept: torch.Tensor | float = 0.0
    if scaling["rope_type"] == "llama3":
        turns, low = plain * scaling[_TRAINED] / math.tau, scaling["low_freq_factor"]
        kept = ((turns - low) / max(scaling["high_freq_factor"] - low, 1e-9)).clamp(0, 1)
    elif scaling["rope_type"] == "yarn":
        limits = (scaling.get("beta_fast", 32), scaling.get("beta_slow", 1))
        first, last = (dim / 2 * math.log(scaling[_TRAINED] / (math.tau * turns), base) for turns in limits)
        if scaling.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, dim - 1)
        kept = 1 - ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
    return plain * kept + plain / scaling["factor"] * (1 - kept)


def check_scaling(scaling: Mapping[str, Any], name: str = "rotary_scaling") -> None:
    """Raise unless `scaling` has a known `rope_type` and exactly the keys for it. `name` is used in the message."""
    kind = scaling.get("rope_type")
    if not isinstance(kind, str) or kind not in _SCALINGS:
        raise ConfigError(
            f"{name} has the rope_type {kind!r}, which sat does not implement. It has {listing(_SCALINGS)}."
        )
    needed, optional = _SCALINGS[kind]
    unknown = [key for key in scaling if key not in ("rope_type", *needed, *optional)]
    if unknown:
        raise ConfigError(f"{name} sets {listing(unknown)}, which sat does not implement for {kind}.")
    optional_numbers = [key for key in optional if key in scaling and key != "truncate"]
    for key in (*needed, *optional_numbers):
        value = scaling.get(key)
        if key in _LISTS:
            if not (isinstance(value, list | tuple) and all(map(_is_positive, value))):
                raise ConfigError(f"{name} of the type {kind} needs positive numbers as {key}, but has {value!r}.")
        elif not _is_positive(value):
            raise ConfigError(f"{name} of the type {kind} needs a positive {key}, but has {value!r}.")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def rotary_settings(config: TransformerConfig) -> tuple[Any, ...]:
    """Return the settings that `RotaryEmbedding.from_config` reads. Layers that agree in them can share one."""
    return config.rotary_size, config.rotary_base, config.rotary_interleaved, config.rotary_scaling
