"""The options of `generate` and `stream`."""

from dataclasses import dataclass
from typing import Any

from sat.config import Config, setting
from sat.errors import ConfigError

__all__ = ["GenerationOptions"]

DEFAULT_NEW_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(Config):
    """Decoding is greedy unless `temperature`, `top_k` or `top_p` is given."""

    max_new_tokens: int | None = setting(None, f"most new tokens (default: {DEFAULT_NEW_TOKENS}, or what fits)", low=0)
    min_new_tokens: int = setting(0, "new tokens before a row may stop", low=0)
    temperature: float | None = setting(None, "divides the logits; 0 is greedy", low=0)
    top_k: int | None = setting(None, "sample from this many most likely tokens; 0 is all", low=0)
    top_p: float | None = setting(None, "sample from the most likely tokens that hold this probability", low=0, high=1)
    seed: int | None = setting(None, "seed for sampling (default: drawn from torch's generator)", low=0, high=2**63)
    repetition_penalty: float = setting(1.0, "above 1, discourages tokens that have appeared", low=1e-6)
    num_beams: int = setting(1, "width of the beam search", low=1)
    length_penalty: float = setting(1.0, "a beam's score is divided by its length to this power")
    stop: str | int | tuple[str | int | tuple[int, ...], ...] = setting(
        (), "strings, ids or id sequences that end a row", flag=False
    )
    eos_token_id: int | tuple[int, ...] | None = setting(None, "in place of the model's; [] for none", flag=False)
    pad_token_id: int | None = setting(None, "fills finished rows (default: the model's, or its end)", flag=False)
    use_cache: bool = setting(True, "keep keys and values between steps")
    draft: Any = setting(
        None, 'guesses at the next tokens come from this smaller model, or from the "prompt"', flag=False
    )
    draft_tokens: int = setting(4, "guesses that the model checks in one pass", low=1)
    compile: bool = setting(False, "compile the decoding step, which takes a while the first time")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_p == 0:
            raise ConfigError("top_p must be above 0. Leave it out to sample from every token.")
        if self.samples and self.num_beams > 1:
            raise ConfigError("Beam search is deterministic. Leave out temperature, top_k and top_p, or num_beams.")
        if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
            raise ConfigError(f"min_new_tokens {self.min_new_tokens} is above max_new_tokens {self.max_new_tokens}.")
        if self.draft is not None and self.num_beams > 1:
            raise ConfigError("Beam search takes no draft. Leave out draft or num_beams.")
        if not self.use_cache and (self.draft is not None or self.compile):
            raise ConfigError("draft and compile work on the KV cache. Leave them out, or keep use_cache on.")
        if "" in self.stops or () in self.stops:
            raise ConfigError("An entry of stop is empty.")

    @property
    def samples(self) -> bool:
        return self.temperature != 0 and (self.temperature, self.top_k, self.top_p) != (None, None, None)

    @property
    def stops(self) -> tuple[str | int | tuple[int, ...], ...]:
        return self.stop if isinstance(self.stop, tuple) else (self.stop,)
