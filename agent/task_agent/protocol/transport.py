"""How a client's messages reach the dispatcher. `Connection` needs nothing but a `Transport`."""

import time
from contextlib import suppress
from typing import Protocol

import zmq

from task_agent.node.paths import Paths
from task_agent.protocol.sockets import control_socket, endpoint, listener_identity, new_socket, supervisor_pid


class Transport(Protocol):
    """Carries messages, each a list of frames, to one dispatcher process at a time."""

    @property
    def start_command(self) -> str:
        """What a user types to start the daemon."""

    def connect(self) -> bool:
        """Connect, and return True. Return False if no dispatcher is listening."""

    def send(self, frames: list[bytes]) -> None:
        """Send a message. It is lost if the dispatcher has gone, which `receive` then reports."""

    def receive(self, timeout_s: float) -> list[bytes] | None:
        """Return the next message, or None after the timeout. Raises ConnectionResetError if the dispatcher is gone."""

    def close(self) -> None:
        """Disconnect, if connected. `connect` may be called again."""

    def daemon_is_running(self) -> bool:
        """Return whether there is a supervisor, whose dispatcher may still be starting."""

    def crash_loop(self) -> str | None:
        """Return a message if the dispatcher keeps dying."""


class IpcTransport:
    """The control socket of the daemon on this machine."""

    _socket: zmq.Socket[bytes]

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._listener: tuple[int, int] | None = None

    @property
    def start_command(self) -> str:
        return self._paths.start_command

    def connect(self) -> bool:
        self._listener = listener_identity(control_socket(self._paths))
        if self._listener is None:
            return False
        self._socket = new_socket(zmq.DEALER)
        self._socket.connect(endpoint(control_socket(self._paths)))
        return True

    def send(self, frames: list[bytes]) -> None:
        self._socket.send_multipart(frames)

    def receive(self, timeout_s: float) -> list[bytes] | None:
        if self._socket.poll(round(timeout_s * 1000)):
            return self._socket.recv_multipart()
        with suppress(PermissionError):  # a task has closed the state folder, and the daemon is about to reopen it
            if listener_identity(control_socket(self._paths)) != self._listener:
                raise ConnectionResetError("the dispatcher has gone")
        return None

    def close(self) -> None:
        if self._listener:
            self._socket.close()
        self._listener = None

    def daemon_is_running(self) -> bool:
        return supervisor_pid(self._paths) is not None

    def crash_loop(self) -> str | None:
        from task_agent.protocol.restarts import crash_loop

        return crash_loop(self._paths, "dispatcher", time.monotonic())
