"""A process's main thread: it waits for sockets, timers, and calls that other threads hand in."""

import logging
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
    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._thread = threading.get_ident()
        self._calls: deque[Callable[[], object]] = deque()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller = zmq.Poller()
        self._poller.register(self._bell, zmq.POLLIN)
        self._readers: dict[zmq.Socket[bytes], Callable[[list[zmq.Frame]], None]] = {}
        self._timers: dict[Callable[[], object], tuple[float, float]] = {}
        self._busy: set[str] = set()
        self._last_complaint = ""

    def on_message(self, socket: zmq.Socket[bytes], handle: Callable[[list[bytes]], None]) -> None:
        self.on_frames(socket, lambda frames: handle([frame.bytes for frame in frames]))

    def on_frames(self, socket: zmq.Socket[bytes], handle: Callable[[list[zmq.Frame]], None]) -> None:
        """For a handler that needs a frame's properties, such as who sent it."""
        self._readers[socket] = handle
        self._poller.register(socket, zmq.POLLIN)

    def every(self, period_s: float, action: Callable[[], object]) -> None:
        self._timers[action] = (0.0, period_s)

    def soon(self, action: Callable[[], object]) -> None:
        """From any thread, or from a signal handler."""
        self._calls.append(action)
        os.eventfd_write(self._bell, 1)

    def call(self, action: Callable[[], T]) -> T:
        """From any thread: runs it on this one, and waits for its result."""
        if threading.get_ident() == self._thread:
            return action()
        result: Future[T] = Future()
        self.soon(lambda: run_into_future(result, action))
        return result.result()

    def background(self, work: Callable[[], T], then: Callable[[Future[T]], None]) -> None:
        """Does slow work on a thread of its own; `then` gets the result on this one."""
        in_background(work).add_done_callback(lambda done: self.soon(lambda: then(done)))

    def one_at_a_time(self, name: str, work: Callable[[], T], then: Callable[[T], None] = lambda result: None) -> None:
        """As `background`, unless the last work of this name has yet to end."""

        def finish(result: Future[T]) -> None:
            self._busy.discard(name)
            then(result.result())

        if name not in self._busy:
            self._busy.add(name)
            self.background(work, finish)

    def turn(self, at_most_s: float) -> None:
        """Waits until something happens, and deals with it."""
        next_timer = min((due for due, _ in self._timers.values()), default=float("inf"))
        ready = dict(self._poller.poll(int(max(min(at_most_s, next_timer - self._now()), 0) * 1000 + 0.999)))
        if self._bell in ready:
            os.eventfd_read(self._bell)
        for _ in range(len(self._calls)):
            self.guarded(self._calls.popleft())
        for socket, handle in self._readers.items():
            for _ in range(100):  # a flood on one socket must not shut out the rest
                if not socket.poll(0):
                    break
                self.guarded(handle, socket.recv_multipart(copy=False))
        for action, (due, period_s) in self._timers.items():
            if due <= self._now():
                self._timers[action] = (self._now() + period_s, period_s)
                self.guarded(action)

    def guarded(self, action: Callable[..., object], *arguments: object) -> bool:
        """One failure, such as a write to a full disk, must not end the rest. State is compared again later."""
        try:
            action(*arguments)
        except Exception as error:
            if repr(error) != self._last_complaint:
                self._last_complaint = repr(error)
                log.error("%s", error, exc_info=not isinstance(error, TaskAgentError | OSError))
            return False
        return True
