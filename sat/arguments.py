"""Command-line settings and seeding, for scripts."""

import argparse
import os
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sat.config import TransformerConfig, warn_of_misspellings
from sat.errors import ConfigError
from sat.model.settings import with_full_paths
from sat.textfiles import read_json

__all__ = [
    "add_model_config_args",
    "overwrite_args_by_dict",
    "reset_random_seed",
    "set_random_seed",
    "update_args_with_file",
]

_last_seed: int | None = None


def add_model_config_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the transformer's flags."""
    return TransformerConfig.add_flags(parser)


def update_args_with_file(args: argparse.Namespace, path: str | os.PathLike[str]) -> argparse.Namespace:
    """A copy of `args` with the settings of a JSON file. Those named `*_path` are relative to that file."""
    return argparse.Namespace(**vars(args) | with_full_paths(read_json(Path(path)), Path(path).parent))


def overwrite_args_by_dict(
    args: argparse.Namespace, overwrite_args: Mapping[str, Any] | None = None
) -> argparse.Namespace:
    """Set each entry on `args`, and return it."""
    warn_of_misspellings(overwrite_args or (), [*vars(args), *TransformerConfig.field_names()])
    vars(args).update(overwrite_args or {})
    return args


def set_random_seed(seed: int | None) -> None:
    """Seed Python, NumPy and torch. None leaves them alone."""
    global _last_seed
    if seed is not None:
        _last_seed = seed
        _seed_all(seed)


def reset_random_seed(scale: int = 1) -> None:
    """Seed again with the last `set_random_seed`'s seed times `scale`."""
    if _last_seed is None:
        raise ConfigError("There is no seed to go back to. Call set_random_seed first.")
    _seed_all(_last_seed * scale)


def _seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**64)
