"""Rotary positions."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from sat.errors import ConfigError, listing
from sat.mpu.eval_mode import ThreadModeModule

__all__ = ["RotaryEmbedding"]

_TRAINED = "original_max_position_embeddings"
#: For each way of stretching the context, the keys that it needs and those that it also takes.
_SCALINGS = {
    "linear": (("factor",), (_TRAINED,)),
    "dynamic": (("factor", _TRAINED), ()),
    "llama3": (("factor", _TRAINED, "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (("factor", _TRAINED), ("attention_factor", "beta_fast", "beta_slow", "truncate")),
}


class RotaryEmbedding(ThreadModeModule):
    """Rotates the first `dim` elements of each head. Element i pairs with i + dim/2, or i + 1 if `interleaved`.

    `scaling` is like the `rope_scaling` of transformers, with a `rope_type` of linear, dynamic, llama3 or yarn.
    """

    cacheable = True
    inv_freq: torch.Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000,
        interleaved: bool = False,
        *,
        scaling: Mapping[str, Any] | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.interleaved, self.scaling = dim, interleaved, dict(scaling or {})
        self.register_buffer("inv_freq", frequencies(dim, base, scaling, device))
        self._kind, self._gain = self.scaling.get("rope_type"), 1.0
        if self._kind == "yarn":
            self._gain = self.scaling.get("attention_factor", 1 + 0.1 * math.log(max(1, self.scaling["factor"])))

    @classmethod
    def from_config(cls, config: Any, device: Any = None) -> "RotaryEmbedding":
        return cls(
            config.rotary_size,
            config.rotary_base,
            config.rotary_interleaved,
            scaling=config.rotary_scaling,
            device=device,
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "RotaryEmbedding":
        # Half-precision frequencies put far positions at the wrong angle, so a cast only moves them.
        frequencies = self.inv_freq
        super()._apply(fn, recurse)
        if self.inv_freq.dtype != torch.float32:
            self.inv_freq = frequencies.to(self.inv_freq.device)
        return self

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        position_ids: torch.Tensor,
        max_seqlen: Any = None,
        layer_id: Any = 0,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Rotate query and key [batch, heads, length, size] by `position_ids` [batch or 1, length]."""
        rates = self._stretched(position_ids) if self._kind == "dynamic" else self.inv_freq
        angles = position_ids[:, None, :, None].float() * rates
        cos, sin = angles.cos(), angles.sin()
        if self._gain != 1:
            cos, sin = cos * self._gain, sin * self._gain
        cos, sin = cos.to(query.dtype), sin.to(query.dtype)
        return self._rotate(query, cos, sin), self._rotate(key, cos, sin)

    def follows_length(self, context: int) -> bool:
        """Whether, within so many positions (0 is any number), the angles depend on how far a pass reaches."""
        return self._kind == "dynamic" and not 0 < context <= self.scaling[_TRAINED]

    def _stretched(self, position_ids: torch.Tensor) -> torch.Tensor:
        """Past the trained length, the base grows with the furthest position of the call."""
        excess = ((position_ids.max() + 1) / self.scaling[_TRAINED] - 1).clamp(min=0)
        exponents = torch.arange(0, self.dim, 2, device=excess.device) / max(1, self.dim - 2)
        return self.inv_freq / (1 + self.scaling["factor"] * excess) ** exponents

    def _rotate(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        turning = x[..., : self.dim]
        a, b = (turning[..., 0::2], turning[..., 1::2]) if self.interleaved else turning.chunk(2, dim=-1)
        pair = (a * cos - b * sin, b * cos + a * sin)
        turned = torch.stack(pair, dim=-1).flatten(-2) if self.interleaved else torch.cat(pair, dim=-1)
        return turned if self.dim == x.size(-1) else torch.cat([turned, x[..., self.dim :]], dim=-1)


def frequencies(dim: int, base: float, scaling: Mapping[str, Any] | None = None, device: Any = None) -> torch.Tensor:
    """The angle [dim / 2] by which each pair turns from one position to the next."""
    pairs = torch.arange(dim // 2, dtype=torch.float32, device=device)
    plain = 1 / base ** (2 * pairs / dim)
    if not scaling:
        return plain
    check_scaling(scaling)
    if scaling["rope_type"] == "dynamic":
        return plain
    # Pairs that turn often within the trained length keep their rate. The others slow down by the factor.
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
    kind = scaling.get("rope_type")
    if not isinstance(kind, str) or kind not in _SCALINGS:
        raise ConfigError(
            f"{name} has the rope_type {kind!r}, which sat does not implement. It has {listing(_SCALINGS)}."
        )
    needed, optional = _SCALINGS[kind]
    if unknown := [key for key in scaling if key not in ("rope_type", *needed, *optional)]:
        raise ConfigError(f"{name} sets {listing(unknown)}, which sat does not implement for {kind}.")
    for key in (*needed, *(key for key in optional if key in scaling and key != "truncate")):
        if not (type(scaling.get(key)) in (int, float) and 0 < scaling[key] < math.inf):
            raise ConfigError(f"{name} of the type {kind} needs a positive {key}, but has {scaling.get(key)!r}.")


def rotary_settings(config: Any) -> tuple[Any, ...]:
    """All that `RotaryEmbedding.from_config` reads. Layers that agree in these can share one."""
    return config.rotary_size, config.rotary_base, config.rotary_interleaved, config.rotary_scaling
