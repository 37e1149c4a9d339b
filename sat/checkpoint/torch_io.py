"""`torch.save` files as tensor sources, read without running any code from them."""

import argparse
import mmap
import pickle
import re
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from sat.checkpoint import block_checksums
from sat.checkpoint.safetensors_io import damage_hint
from sat.checkpoint.source import LazyTensor, TensorSource
from sat.errors import CheckpointError, listing


class _Unread:
    """Stands in for the NumPy objects in a training save, which loading weights has no use for."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


_NUMPY_NAMES = ["numpy.ndarray", "numpy.dtype"] + [
    f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")
]
_ALLOWED: list[Any] = [argparse.Namespace, *((_Unread, name) for name in _NUMPY_NAMES)]


def read_torch(path: Path, key: str | None = None, fix: str | None = None) -> dict[str, LazyTensor]:
    """The tensors in the file, or under its `key`.

    Pass `fix`, the advice for damage, for a file that `write_torch` wrote. They are then checked as they are read.
    """
    content = _load(path)
    table = content.get(block_checksums.KEY) if isinstance(content, dict) else None
    if key is not None:
        if not isinstance(content, dict) or key not in content:
            raise CheckpointError(f"{path} has no {key!r} entry. Save it as torch.save({{{key!r}: state_dict}}, ...).")
        content = content[key]
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} holds a {type(content).__name__} where a state dict should be.")
    if odd := [
        name for name, value in content.items() if not isinstance(value, torch.Tensor) or not isinstance(name, str)
    ]:
        raise CheckpointError(f"{path} is not a plain state dict: {listing(odd)} should be tensors.")
    tensors = {name: LazyTensor.of(tensor) for name, tensor in content.items()}
    return tensors if fix is None else block_checksums.checked(tensors, table, path, fix)


def write_torch(tensors: TensorSource, path: Path, extra: Mapping[str, Any]) -> None:
    """Write `{"module": tensors, **extra}` and checksums. Names with the same lazy tensor share their storage."""
    # torch.save wants all tensors at once. Spooling them to a mapped file keeps them out of private memory.
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        offsets: dict[int, int] = {}
        checksums: dict[int, str] = {}
        for tensor in tensors.values():
            if id(tensor) not in offsets:
                offsets[id(tensor)] = spool.tell()
                checksums[id(tensor)] = block_checksums.stream(tensor, spool.write)
                spool.write(bytes(64 - spool.tell() % 64))
        spool.write(b"\0")
        spool.flush()
        pages = mmap.mmap(spool.fileno(), 0)
        views = {id(tensor): _view(pages, offsets[id(tensor)], tensor) for tensor in tensors.values()}
        module = {name: views[id(tensor)] for name, tensor in tensors.items()}
        table = block_checksums.to_text({name: checksums[id(tensor)] for name, tensor in tensors.items()})
        with open(path, "xb") as file:
            try:
                torch.save({"module": module, **extra, block_checksums.KEY: table}, file)
            except RuntimeError as error:  # it tries to end the archive after a failed write, and reports only that
                raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def _view(pages: mmap.mmap, offset: int, tensor: LazyTensor) -> torch.Tensor:
    if tensor.numel == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel, offset=offset).view(tensor.shape)


def _load(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals(_ALLOWED):
            # Files from before torch 1.6 are not archives and cannot be mapped.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (PermissionError, FileNotFoundError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        found = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if found:
            raise CheckpointError(
                f"{path} holds a Python object, {found[1]}, and loading that could run code. If you trust the file, "
                "open it yourself with torch.load(weights_only=False) and save only its tensors."
            ) from None
        raise CheckpointError(
            f"{path} is not a whole torch file ({type(error).__name__}). {damage_hint(path)}"
        ) from error
