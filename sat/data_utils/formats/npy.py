"""Token ids in NumPy's `.npy` format."""

import math
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from sat.data_utils.formats.text import is_gzip
from sat.data_utils.storage.arrays import MappedArray
from sat.data_utils.storage.cache import Cache
from sat.data_utils.storage.token_store import Documents
from sat.errors import DataError


class NpyDocuments(Documents):
    """A memory-mapped `.npy` file of integers. A 1-D array is one document, and a 2-D array has one in each row."""

    def __init__(self, path: Path) -> None:
        if is_gzip(path):
            raise DataError(f"{path} is a gzipped .npy, which cannot be memory-mapped. Unpack it with gunzip.")
        with open(path, "rb") as file:
            try:
                read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
                shape, fortran_order, dtype = read_header(file)
            except (ValueError, SyntaxError, TokenError) as error:
                raise DataError(f"{path} has a damaged .npy header ({error}). Save it again.") from None
            offset = file.tell()
        if dtype.kind not in "iu" or len(shape) not in (1, 2) or min(shape) < 0:
            raise DataError(
                f"{path} holds {dtype} of shape {shape}. Token ids are whole numbers, in one or two dimensions. "
                "For documents of different lengths, use JSONL or a pickled list."
            )
        if fortran_order and len(shape) == 2 and min(shape) > 1:
            raise DataError(f"{path} is stored column by column. Save np.ascontiguousarray(ids) instead.")
        size = offset + math.prod(shape) * dtype.itemsize
        if path.stat().st_size != size:
            raise DataError(
                f"{path} has {path.stat().st_size:,} bytes, but its header says {size:,}. "
                "It is truncated, or holds more than one array: save it again."
            )
        self.path, self.tokens = path, MappedArray(path, dtype, offset, math.prod(shape))
        self._rows, self._width = shape if len(shape) == 2 else (1, *shape)

    def __len__(self) -> int:
        return int(self._rows)

    def edges(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop + 1, dtype=np.int64) * self._width

    def digest(self, cache: Cache) -> str:
        return cache.digest(self.path)
