"""File locks among the processes that share a cache."""

import fcntl
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, Iterator


@contextmanager
def locked(path: Path, shared: bool = False, pause: "Callable[[float], None] | None" = time.sleep) -> "Iterator[bool]":
    """Lock the file, and yield whether that succeeded.

    `pause` is called between tries, and may raise. With None there is only one try, so only then can it fail.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+") as file:
        held = _try_lock(file.fileno(), shared)
        while pause and not held:
            pause(0.02)
            held = _try_lock(file.fileno(), shared)
        yield held


def _try_lock(descriptor: int, shared: bool) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
