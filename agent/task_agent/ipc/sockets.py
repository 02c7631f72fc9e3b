"""Addresses and sockets. The modes of their folders are the access control."""

import fcntl
import os
import socket
import struct
from functools import cache
from pathlib import Path

import zmq

from task_agent.host.paths import Paths

MAX_MESSAGE_BYTES = 64 << 20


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
    """After a fork."""
    _short.cache_clear()


def endpoint(path: Path) -> str:
    return f"ipc://{_short(path)}"


def new_socket(kind: int) -> zmq.Socket[bytes]:
    made: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    made.linger = 0
    made.reconnect_ivl = 20
    made.reconnect_ivl_max = 250
    return made


def listener(path: Path) -> tuple[int, int] | None:
    """Tells one listener at `path` from the next; None if there is none. ZeroMQ itself would just keep trying."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(_short(path))
        status = path.stat()
    except (FileNotFoundError, ConnectionError):
        return None
    return status.st_ino, status.st_mtime_ns


def supervisor_pid(paths: Paths) -> int | None:
    """Asks who holds the lock, without taking it."""
    layout = "hhqqi"  # struct flock
    try:
        with pid_file(paths).open() as file:
            answer = fcntl.fcntl(file, fcntl.F_GETLK, struct.pack(layout, fcntl.F_WRLCK, 0, 0, 0, 0))
    except FileNotFoundError:
        return None
    kind, *_, pid = struct.unpack(layout, answer)
    return None if kind == fcntl.F_UNLCK else int(pid)
