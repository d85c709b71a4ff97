"""Taking turns on the GPU, among all of this user's runs of the benchmark."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LOCK = Path(tempfile.gettempdir(), f"hal-serving-{os.getuid()}.lock")


@contextmanager
def turn(*, alone: bool) -> Iterator[None]:
    """Work that is timed runs alone, and any other runs side by side."""
    with LOCK.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
