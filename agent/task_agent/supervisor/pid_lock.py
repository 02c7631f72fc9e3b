"""The lock on the pid file, which allows only one daemon for each state folder."""

import fcntl
import os
from contextlib import suppress

from task_agent.node.paths import Paths
from task_agent.protocol.sockets import pid_file


class PidLock:
    """A POSIX lock. Nothing else in this process may open the file: closing any descriptor of it would release it."""

    def __init__(self, paths: Paths) -> None:
        self._path = pid_file(paths)
        self._descriptor: int | None = None

    def take(self) -> bool:
        """Try to take the lock, and return whether we hold it. Call it again to restore a deleted or replaced file."""
        with suppress(FileNotFoundError):
            if self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), self._path.stat()):
                return True
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o644)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            return False
        self._descriptor = descriptor
        self.clear()
        with suppress(OSError):  # a full disk
            os.write(descriptor, f"{os.getpid()}\n".encode())
        return True

    def clear(self) -> None:
        """Empty the file, which tells clients that the daemon was stopped and did not crash."""
        assert self._descriptor is not None
        os.ftruncate(self._descriptor, 0)
