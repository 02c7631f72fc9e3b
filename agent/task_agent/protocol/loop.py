"""The event loop of the dispatcher and of a worker: sockets, timers, and calls from other threads."""

import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import zmq

from task_agent.model.errors import TaskAgentError
from task_agent.threads import in_background, run_into_future

T = TypeVar("T")
log = logging.getLogger(__name__)


class Loop:
    """Its owner calls `turn` repeatedly, and can act on its state between turns. An exception in a callback is logged.

    Only `soon`, `call` and `run_guarded` may be used from other threads.
    """

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._thread = threading.get_ident()
        self._calls: deque[Callable[[], object]] = deque()
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller = zmq.Poller()
        self._poller.register(self._wakeup, zmq.POLLIN)
        self._readers: dict[zmq.Socket[bytes], Callable[[list[zmq.Frame]], None]] = {}
        self._timers: dict[Callable[[], object], tuple[float, float]] = {}
        self._busy: set[str] = set()
        self._last_error: str | None = None

    def on_message(self, socket: zmq.Socket[bytes], handle: Callable[[list[bytes]], None]) -> None:
        self.on_frames(socket, lambda frames: handle([frame.bytes for frame in frames]))

    def on_frames(self, socket: zmq.Socket[bytes], handle: Callable[[list[zmq.Frame]], None]) -> None:
        """Like `on_message`, for a handler that needs a frame's properties, such as who sent it."""
        self._readers[socket] = handle
        self._poller.register(socket, zmq.POLLIN)

    def every(self, period_s: float, action: Callable[[], object]) -> None:
        """Run the action in the next turn, and from then on at this period."""
        self._timers[action] = (0.0, period_s)

    def soon(self, action: Callable[[], object]) -> None:
        """Run the action in the next turn. Safe to call from any thread, and from a signal handler."""
        self._calls.append(action)
        os.eventfd_write(self._wakeup, 1)

    def call(self, action: Callable[[], T]) -> T:
        """Run the action on the loop's thread, wait for it, and return its result."""
        if threading.get_ident() == self._thread:
            return action()
        result: Future[T] = Future()
        self.soon(lambda: run_into_future(result, action))
        return result.result()

    def background(self, work: Callable[[], T], then: Callable[[Future[T]], None]) -> None:
        """Run slow work on a thread of its own, and pass the result to `then` on the loop's thread."""
        in_background(work).add_done_callback(lambda done: self.soon(lambda: then(done)))

    def one_at_a_time(self, name: str, work: Callable[[], T], then: Callable[[T], None] = lambda result: None) -> None:
        """Like `background`, but do nothing while earlier work of this name is still running."""

        def finish(result: Future[T]) -> None:
            self._busy.discard(name)
            then(result.result())

        if name not in self._busy:
            self._busy.add(name)
            self.background(work, finish)

    def turn(self, at_most_s: float) -> None:
        """Wait up to `at_most_s` for an event, and run the callbacks that are ready."""
        next_timer = min((due for due, _ in self._timers.values()), default=math.inf)
        wait_s = max(0, min(at_most_s, next_timer - self._now()))
        ready = dict(self._poller.poll(math.ceil(wait_s * 1000)))
        if self._wakeup in ready:
            os.eventfd_read(self._wakeup)
        for _ in range(len(self._calls)):
            self.run_guarded(self._calls.popleft())
        for socket, handle in self._readers.items():
            for _ in range(100):  # a flood on one socket must not shut out the rest
                if not socket.poll(0):
                    break
                self.run_guarded(handle, socket.recv_multipart(copy=False))
        for action, (due, period_s) in self._timers.items():
            if due <= self._now():
                self._timers[action] = (self._now() + period_s, period_s)
                self.run_guarded(action)

    def run_guarded(self, action: Callable[..., object], *arguments: object) -> None:
        """Run the action now, and only log what it raises. One failure, as on a full disk, must not end the rest."""
        try:
            action(*arguments)
        except Exception as error:
            if repr(error) != self._last_error:
                self._last_error = repr(error)
                log.error("%s", error, exc_info=not isinstance(error, TaskAgentError | OSError))
