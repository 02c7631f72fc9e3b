"""The client's end of the protocol: sending a request, and waiting for its reply across restarts of the dispatcher.

A request has the frames [protocol, id, body], and its reply has [protocol, id, status, body]. The status is OK or an
error code. Bodies are MessagePack; that of an error is its message and its hint.
"""

import math
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar, get_args

from msgspec import msgpack

from task_agent.model.errors import InvalidSpec, Unreachable
from task_agent.protocol.errors import error_type
from task_agent.protocol.messages import MAX_MESSAGE_BYTES, OK, PROTOCOL, GetStatistics, Request
from task_agent.protocol.transport import Transport

ReplyT = TypeVar("ReplyT")
TIMEOUT_S = 120.0
POLL_S = 0.25
PING_AFTER_S = 5.0
STALLED_AFTER_S = 10.0


class Connection:
    """Sends one request at a time. It connects on first use, and is not thread-safe.

    Args:
        transport: Carries the messages.
        on_stopped: Called whenever no daemon is running. It may start one, sleep, or raise. Without it, the request
            fails with Unreachable.
        on_stalled: Called with the reason, once for each silence, when a running daemon does not answer.
    """

    def __init__(
        self,
        transport: Transport,
        on_stopped: Callable[[], None] | None = None,
        on_stalled: Callable[[str], None] = lambda reason: None,
    ) -> None:
        self.transport, self._on_stopped, self._on_stalled = transport, on_stopped, on_stalled
        self._is_connected = False
        self._reset_silence()

    def call(self, request: Request[ReplyT], timeout_s: float | None = TIMEOUT_S) -> ReplyT:
        """Send the request and return its reply. It is sent again if the dispatcher restarts before replying.

        Args:
            request: Any request. All are safe to repeat.
            timeout_s: How long to wait. With None, wait without limit, even for a dispatcher that keeps dying.

        Raises:
            Unreachable: No daemon is running, or it did not answer in time.
            InvalidSpec: The request cannot be encoded.
            TaskAgentError: The dispatcher refused the request. The error has the type that it had there.
        """
        request_id, body = os.urandom(8), _encode(request)
        deadline = time.monotonic() + (timeout_s or math.inf)
        is_sent = False
        self._reset_silence()
        while time.monotonic() < deadline:
            self._check_silence(fail_on_crash_loop=timeout_s is not None)
            if not self._is_connected:
                is_sent = False
                self._connect()
                continue
            if not is_sent:
                self.transport.send([PROTOCOL, request_id, body])
                is_sent = True
            try:
                frames = self.transport.receive(POLL_S)
            except ConnectionResetError:
                self.close()
                continue
            if frames:
                self._reset_silence()
                _, replied_to, status, reply = frames
                if replied_to == request_id:  # others answer a ping, or a call that was interrupted
                    return decode_reply(request, status, reply)
        raise Unreachable(f"the daemon did not answer within {timeout_s:g} s", "its log says why")

    def close(self) -> None:
        """Disconnect. The next call connects again."""
        self.transport.close()
        self._is_connected = self._has_pinged = False

    def _connect(self) -> None:
        self._is_connected = self.transport.connect()
        if self._is_connected:
            return
        if self.transport.daemon_is_running():
            time.sleep(0.01)  # its dispatcher is starting
        elif self._on_stopped:
            self._on_stopped()
            self._reset_silence()
        else:
            raise Unreachable("the daemon is not running", f"start it with: {self.transport.start_command}")

    def _reset_silence(self) -> None:
        self._silent_since = time.monotonic()
        self._has_pinged = self._has_reported_stall = False

    def _check_silence(self, fail_on_crash_loop: bool) -> None:
        """Ping a silent dispatcher, and report it if it stays silent. Silence alone is normal: `wait` takes hours."""
        silent_s = time.monotonic() - self._silent_since
        if silent_s < PING_AFTER_S:
            return
        if self._is_connected and not self._has_pinged:
            self.transport.send([PROTOCOL, b"ping", _encode(GetStatistics())])
            self._has_pinged = True
        elif not self._has_reported_stall:
            crash_loop = self.transport.crash_loop()
            if crash_loop and fail_on_crash_loop:
                raise Unreachable(crash_loop, "the daemon keeps trying; running tasks go on")
            if crash_loop or silent_s > STALLED_AFTER_S:
                self._has_reported_stall = True
                self._on_stalled(crash_loop or "the dispatcher does not answer")


def decode_reply(request: Request[ReplyT], status: bytes, body: bytes) -> ReplyT:
    """Return the reply as the type that the request declares, or raise the error that it carries."""
    if status != OK:
        raise error_type(status)(*msgpack.decode(body))
    [reply_type] = get_args(request.__orig_bases__[0])  # type: ignore[attr-defined]
    return msgpack.decode(body, type=reply_type)  # type: ignore[no-any-return]


def _encode(request: Request[Any]) -> bytes:
    try:
        body = msgpack.encode(request)
    except UnicodeEncodeError as error:
        raise InvalidSpec(f"{error.object!r} is not UTF-8 text", "rename it, or pass it in a file") from error
    except OverflowError as error:
        raise InvalidSpec("a number is too large", "give a smaller one") from error
    if len(body) > MAX_MESSAGE_BYTES:
        raise InvalidSpec(f"the request is over {MAX_MESSAGE_BYTES >> 20} MiB", "pass large data as files")
    return body
