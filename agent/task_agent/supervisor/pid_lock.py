"""The lock on the pid file, by which there is one daemon for a state folder."""

import fcntl
import os
from contextlib import suppress

from task_agent.node.paths import Paths
from task_agent.protocol.sockets import pid_file


class PidLock:
    """Nothing else in this process may open the file: closing any descriptor of it would release the lock."""

    def __init__(self, paths: Paths) -> None:
        self._path = pid_file(paths)
        self._descriptor: int | None = None

    def take(self) -> bool:
        """Returns whether it is ours. Once it is, another call takes it again if the file was deleted or replaced."""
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
        """An empty file tells clients that the daemon was stopped, and did not crash."""
        assert self._descriptor is not None
        os.ftruncate(self._descriptor, 0)
