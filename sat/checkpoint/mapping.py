"""Lets a model use weights where they lie in the page cache, for the files where that is safe.

The mapping is private, so training or editing a weight copies the page and never changes the file. Deleting the file
or renaming another over it does no harm either. But a program that rewrote it in place would change the weights of a
living model, and one that truncated it would end the process. So only the hub cache's files are mapped: they are named
after their content, and so nothing has a reason to write to one.
"""

import ctypes
import mmap
import os
import re
import sys
import weakref
from pathlib import Path
from typing import Any

import torch

_HUB_BLOB = re.compile(r".*/models--[^/]+/blobs/[0-9a-f]{64}")
#: Marks the folder to which huggingface_hub moves a blob that came by Xet, so that repositories can share it.
_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"
#: These keep a deleted file for as long as it is mapped. A network file system does not, if another host deletes it.
_LOCAL_FILE_SYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay", "tmpfs"}

_LIBC: Any = None
if sys.platform == "linux":
    # Python's own `mmap` keeps a file descriptor open for each mapping, and a model has hundreds.
    _LIBC = ctypes.CDLL(None)
    _LIBC.mmap.restype = ctypes.c_ssize_t
    _LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    _LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def is_safe_to_map(path: Path) -> bool:
    """Return whether `path` leads to a file of the hub's cache, on a local disk under Linux."""
    file = path.resolve()
    is_in_cache = bool(_HUB_BLOB.fullmatch(str(file))) or os.path.isfile(file.parent.parent / _SHARED_BLOBS_MARKER)
    return _LIBC is not None and is_in_cache and _is_on_local_disk(file)


def _is_on_local_disk(path: Path) -> bool:
    device = path.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    try:
        mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()]
    except OSError:
        return False
    # The third field is the device, and the file system follows a dash.
    return any(fields[2] == number and fields[fields.index("-") + 1] in _LOCAL_FILE_SYSTEMS for fields in mounts)


def is_aligned(offset: int, dtype: torch.dtype) -> bool:
    """Return whether a tensor at this byte of a file computes exactly as a copy of it would.

    In fp32 and fp64, the order in which MKL adds depends on the address, unless it is a multiple of 64 like torch's.
    """
    return offset % (64 if dtype in (torch.float32, torch.float64) else dtype.itemsize) == 0


def map_bytes(path: Path, offset: int, size: int) -> torch.Tensor | None:
    """Map `size` bytes of a file as a uint8 tensor with a storage of its own. Return None if the system refuses.

    The pages leave the process when that storage is freed.
    """
    lead = offset % mmap.PAGESIZE
    with open(path, "rb") as file:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _LIBC.mmap(None, lead + size, access, mmap.MAP_PRIVATE, file.fileno(), offset - lead)
    if address == -1:
        return None
    pages = (ctypes.c_char * size).from_address(address + lead)
    weakref.finalize(pages, _LIBC.munmap, address, lead + size).atexit = False
    return torch.frombuffer(pages, dtype=torch.uint8)
