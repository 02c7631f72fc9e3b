"""Asking the dispatcher. A request is [protocol, id, body]; its reply is [protocol, id, "ok" or "error", body]."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, get_args

import msgspec
import zmq

from task_agent.model.errors import InvalidSpec, TaskAgentError, Unreachable
from task_agent.node.paths import Paths
from task_agent.protocol.messages import PROTOCOL, GetStatistics, Request
from task_agent.protocol.sockets import (
    MAX_MESSAGE_BYTES,
    control_socket,
    endpoint,
    listener,
    new_socket,
    supervisor_pid,
)

ReplyT = TypeVar("ReplyT")
TIMEOUT_S = 120.0
PING_AFTER_S = 5.0
STALLED_AFTER_S = 10.0


class Client:
    """`absent` is called whenever no daemon is found. It may start one, let the client wait, or raise.

    `stalled` is told, once, why a daemon that is there does not answer.
    """

    def __init__(
        self, paths: Paths, absent: Callable[[], None] | None = None, stalled: Callable[[str], None] = lambda why: None
    ) -> None:
        self.paths = paths
        self._absent = absent or self._refuse
        self._stalled = stalled
        self._socket: zmq.Socket[bytes] | None = None
        self._peer: tuple[int, int] | None = None
        self._heard_at = 0.0
        self._has_pinged = self._has_told = False

    def call(self, request: Request[ReplyT], timeout_s: float | None = TIMEOUT_S) -> ReplyT:
        """Sends it again if the dispatcher restarts before replying. The dispatcher's errors are raised here."""
        try:
            id, body = os.urandom(8), msgspec.msgpack.encode(request)
        except UnicodeEncodeError as error:
            raise InvalidSpec(f"{error.object!r} is not UTF-8 text", "rename it, or pass it in a file") from error
        except OverflowError as error:
            raise InvalidSpec("a number is too large", "give a smaller one") from error
        if len(body) > MAX_MESSAGE_BYTES:
            raise InvalidSpec(f"the request is over {MAX_MESSAGE_BYTES >> 20} MiB", "pass large data as files")
        deadline = time.monotonic() + (timeout_s or float("inf"))
        sent = False
        self._note_sign_of_life()
        while time.monotonic() < deadline:
            self._look_into_silence(gives_up=timeout_s is not None)
            if self._socket is None:
                sent = False
                self._connect()
                continue
            if not sent:
                self._socket.send_multipart([PROTOCOL, id, body])
                sent = True
            if self._socket.poll(250):
                _, replied_to, kind, reply = self._socket.recv_multipart()
                self._note_sign_of_life()
                if replied_to == id and kind == b"ok":
                    return msgspec.msgpack.decode(reply, type=_reply_type(request))  # type: ignore[no-any-return]
                if replied_to == id:
                    raise TaskAgentError(*msgspec.msgpack.decode(reply))
            else:
                with suppress(PermissionError):  # a task has closed the state folder, which the daemon undoes
                    if listener(control_socket(self.paths)) != self._peer:
                        self.close()
        raise Unreachable(f"the daemon did not answer within {timeout_s:g} s", "its log says why")

    def _note_sign_of_life(self) -> None:
        self._heard_at, self._has_pinged, self._has_told = time.monotonic(), False, False

    def _look_into_silence(self, gives_up: bool) -> None:
        """Some replies take hours, so it takes an unanswered ping to show that the dispatcher is in trouble."""
        quiet_s = time.monotonic() - self._heard_at
        if quiet_s < PING_AFTER_S:
            return
        if self._socket and not self._has_pinged:
            self._socket.send_multipart([PROTOCOL, b"ping", msgspec.msgpack.encode(GetStatistics())])
            self._has_pinged = True
        elif not self._has_told:
            from task_agent.protocol.restarts import crash_loop

            problem = crash_loop(self.paths, "dispatcher", time.monotonic())
            if problem and gives_up:
                raise Unreachable(problem, "the daemon keeps trying; running tasks go on")
            if problem or quiet_s > STALLED_AFTER_S:
                self._has_told = True
                self._stalled(problem or "the dispatcher does not answer")

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket, self._has_pinged = None, False

    def _connect(self) -> None:
        self._peer = listener(control_socket(self.paths))
        if self._peer:
            self._socket = new_socket(zmq.DEALER)
            self._socket.connect(endpoint(control_socket(self.paths)))
        elif supervisor_pid(self.paths) is None:
            self._absent()
            self._note_sign_of_life()
        else:
            time.sleep(0.01)  # the dispatcher is starting

    def _refuse(self) -> None:
        raise Unreachable("the daemon is not running", f"start it with: {self.paths.start_command}")


def _reply_type(request: Request[Any]) -> Any:
    return get_args(request.__orig_bases__[0])[0]  # type: ignore[attr-defined]
