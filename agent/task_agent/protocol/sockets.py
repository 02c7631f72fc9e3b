"""The paths of the daemon's Unix sockets, and binding and probing them. Their folders' modes control access."""

import fcntl
import os
import socket
import stat
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path

import zmq

from task_agent.node.paths import Paths


def control_socket(paths: Paths) -> Path:
    return paths.run / "control"


def workers_socket(paths: Paths) -> Path:
    return paths.internal / "workers"


def circus_socket(paths: Paths) -> Path:
    return paths.internal / "circus"


def pid_file(paths: Paths) -> Path:
    """Return the file that a running supervisor keeps locked. A stop empties it, and a crash does not."""
    return paths.run / "supervisor.pid"


@cache
def _short_path(path: Path) -> str:
    """Return a path to the socket through a descriptor of its folder, since a socket's path may have only 107 bytes."""
    return f"/proc/self/fd/{os.open(path.parent, os.O_PATH)}/{path.name}"


def forget_descriptors() -> None:
    """Forget the descriptors of the sockets' folders. Call it after a fork, or when a folder was replaced."""
    _short_path.cache_clear()


def endpoint(path: Path) -> str:
    """Return the ZeroMQ address of a socket. It is valid only in this process."""
    return f"ipc://{_short_path(path)}"


class Binding:
    """Binds a socket to a path, and can do so again if its file is deleted or replaced."""

    def __init__(self, bind: Callable[[str], object], path: Path, mode: int = 0o600, is_bound: bool = False) -> None:
        self._bind, self._path, self._mode = bind, path, mode
        self._bound = _identity(path) if is_bound else None
        self.restore()

    def restore(self) -> None:
        """Bind again if the socket's file is no longer ours, and reset its mode."""
        if self._bound is None or _identity(self._path) != self._bound:
            self._path.unlink(missing_ok=True)
            forget_descriptors()  # its folder may be a new one too
            self._bind(endpoint(self._path))
            self._bound = _identity(self._path)
        if stat.S_IMODE(self._path.stat().st_mode) != self._mode:
            self._path.chmod(self._mode)


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


def new_socket(kind: int) -> zmq.Socket[bytes]:
    created: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    created.linger = 0
    created.reconnect_ivl = 20
    created.reconnect_ivl_max = 250
    return created


def listener_identity(path: Path) -> tuple[int, int] | None:
    """Return a value that differs for each listener at `path`, or None if there is none. ZeroMQ would not tell."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(_short_path(path))
    except (FileNotFoundError, ConnectionError):
        return None
    return _identity(path)


def supervisor_pid(paths: Paths) -> int | None:
    """Return the running supervisor's pid, or None. It asks who holds the pid file's lock, without taking it."""
    layout = "hhqqi"  # struct flock
    try:
        with pid_file(paths).open() as file:
            answer = fcntl.fcntl(file, fcntl.F_GETLK, struct.pack(layout, fcntl.F_WRLCK, 0, 0, 0, 0))
    except (FileNotFoundError, IsADirectoryError):
        return None
    kind, *_, pid = struct.unpack(layout, answer)
    return None if kind == fcntl.F_UNLCK else int(pid)
