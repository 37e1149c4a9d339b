"""Small disk chores."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from sat.errors import DownloadError


def require_space(folder: Path, size: int, purpose: str) -> None:
    """Refuse at the start a write that would fill the disk at the end."""
    free = shutil.disk_usage(folder).free
    if size > free:
        raise DownloadError(
            f"{purpose} needs {size / 1e6:,.0f} MB, but {folder} has {free / 1e6:,.0f} MB free. "
            "Free some space, or point SAT_HOME at a larger disk."
        )
