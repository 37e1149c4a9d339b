"""The built-in architectures."""

from typing import TYPE_CHECKING

from sat._lazy import lazy_exports

if TYPE_CHECKING:
    from sat.model.official.gpt2_model import GPT2Model

__all__ = ["GPT2Model"]

__getattr__ = lazy_exports(__name__, {"sat.model.official.gpt2_model": ["GPT2Model"]})
