"""Files that a command writes its results to."""

import os
from pathlib import Path

from hal.errors import HalError


def check_writable(path: Path) -> None:
    """Open it as the run will, but leave it as it was."""
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        raise HalError(f"cannot write {path}: {error.strerror}") from error
    if not existed:
        path.unlink()
