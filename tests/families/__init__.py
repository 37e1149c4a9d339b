"""A small random transformers model of each family and variant, with inputs for it and for ours.

Each other file of this folder but `case.py` holds the cases of some related families, as `FAMILIES` and `VARIANTS`.
"""

import functools
import importlib
import pkgutil

from families.case import T5, VOCABULARY, WINDOW, for_transformers

__all__ = ["CASES", "FAMILIES", "T5", "VOCABULARY", "WINDOW", "for_transformers", "gradient_of", "saved"]

_FILES = [
    importlib.import_module(f"families.{file.name}") for file in pkgutil.iter_modules(__path__) if file.name != "case"
]
#: One of each family. Every check runs on these.
FAMILIES = {name: case for file in _FILES for name, case in file.FAMILIES.items()}
#: Other options and heads. These are checked against transformers, in both directions.
VARIANTS = {name: case for file in _FILES for name, case in file.VARIANTS.items()}
CASES = FAMILIES | VARIANTS


@functools.cache
def saved(name, root):
    """The folder that transformers wrote for this case. It is shared, so copy it before any edit."""
    CASES[name].build().save_pretrained(root / name)
    return root / name


def gradient_of(model, output):
    model.zero_grad()
    output.sin().mean().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
