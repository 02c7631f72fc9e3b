"""Addresses and sockets. The modes of their folders are the access control."""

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
    """Locked while a supervisor lives. It is emptied by a stop, and not by a crash."""
    return paths.run / "supervisor.pid"


@cache
def _short(path: Path) -> str:
    """A socket's path is limited to 107 bytes, so this process reaches its folder through a descriptor."""
    return f"/proc/self/fd/{os.open(path.parent, os.O_PATH)}/{path.name}"


def forget_descriptors() -> None:
    """After a fork, or when a folder was replaced."""
    _short.cache_clear()


def endpoint(path: Path) -> str:
    return f"ipc://{_short(path)}"


class Binding:
    """Binds a socket to a path, and can do so again if its file is deleted or replaced."""

    def __init__(self, bind: Callable[[str], object], path: Path, mode: int = 0o600, is_bound: bool = False) -> None:
        self._bind, self._path, self._mode = bind, path, mode
        self._bound = _identity(path) if is_bound else None
        self.restore()

    def restore(self) -> None:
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
    made: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    made.linger = 0
    made.reconnect_ivl = 20
    made.reconnect_ivl_max = 250
    return made


def listener_identity(path: Path) -> tuple[int, int] | None:
    """Tells one listener at `path` from the next; None if there is none. ZeroMQ itself would just keep trying."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(_short(path))
    except (FileNotFoundError, ConnectionError):
        return None
    return _identity(path)


def supervisor_pid(paths: Paths) -> int | None:
    """Asks who holds the lock, without taking it."""
    layout = "hhqqi"  # struct flock
    try:
        with pid_file(paths).open() as file:
            answer = fcntl.fcntl(file, fcntl.F_GETLK, struct.pack(layout, fcntl.F_WRLCK, 0, 0, 0, 0))
    except (FileNotFoundError, IsADirectoryError):
        return None
    kind, *_, pid = struct.unpack(layout, answer)
    return None if kind == fcntl.F_UNLCK else int(pid)
