"""File locks between processes. The kernel releases one when the last process that holds it ends."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def try_lock(descriptor: int, shared: bool = False) -> bool:
    """Lock an open file without waiting, and return whether that worked."""
    try:
        fcntl.flock(descriptor, _mode(shared) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def locked(path: Path, shared: bool = False, wait: Callable[[], None] | None = None) -> Iterator[int]:
    """Hold a lock on a file, and yield its descriptor. The holder of an exclusive lock may delete the file.

    Args:
        path: The lock file. It is created if need be, with its folders.
        shared: Allow other holders of a shared lock.
        wait: Is called between tries. It should sleep, and may raise to give up. Without it, the call blocks.
    """
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if wait is None:
                fcntl.flock(descriptor, _mode(shared))
            while wait and not try_lock(descriptor, shared):
                wait()
            if os.fstat(descriptor).st_nlink:  # else whoever comes next would lock another file of the same name
                yield descriptor
                return
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a tool left a daemon behind
            os.close(descriptor)


def _mode(shared: bool) -> int:
    return fcntl.LOCK_SH if shared else fcntl.LOCK_EX
