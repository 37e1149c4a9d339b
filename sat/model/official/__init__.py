"""The built-in model families, one to a file. `sat.model.families` lists them, and `blocks` holds what they share."""

from sat._lazy import lazy_exports
from sat.model.families import FAMILY_MODULES

_EXPORTS = {"sat.model.mixins.cached": ["CachedAutoregressiveModel"]}
for _name, _module in FAMILY_MODULES.items():
    _EXPORTS.setdefault(_module, []).append(_name)

__all__ = sorted(name for names in _EXPORTS.values() for name in names)
__getattr__ = lazy_exports(__name__, _EXPORTS)
