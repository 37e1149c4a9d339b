"""The commands `sat` and `sat-split-mp`. They import torch only once their arguments have parsed."""

from sat.cli.runner import main, split_main

__all__ = ["main", "split_main"]
