"""`sat serve`: models, with their mixins, behind OpenAI's API."""

from typing import TYPE_CHECKING

from sat._lazy import lazy_exports

if TYPE_CHECKING:
    from sat.serving.server import Server, serve

__all__ = ["Server", "serve"]

__getattr__ = lazy_exports(__name__, {"sat.serving.server": ["Server", "serve"]})
